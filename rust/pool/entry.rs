// SPDX-License-Identifier: GPL-2.0

//! Entries, and the ways to own them.

use super::{FreeList, PoolOps};
use core::{
    cell::UnsafeCell,
    mem::{offset_of, ManuallyDrop},
    ptr::NonNull,
};
use kernel::{
    alloc::Flags,
    list::{impl_list_arc_safe, impl_list_item, ListArc, ListLinks},
    prelude::*,
    sync::Arc,
};

/// What the engine adds to an entry's item and private part, if neither is aligned beyond a word.
pub(crate) const ENTRY_OVERHEAD: usize = size_of::<ListLinks>() + 4 * size_of::<usize>();

/// The size of an entry's one allocation. The item comes last in it.
pub(crate) const fn entry_bytes<S: PoolOps>() -> usize {
    Arc::<Entry<S>>::DATA_OFFSET + size_of::<Entry<S>>()
}

/// One pooled thing. Its shelf's roster has one reference to it, and its [`OwnedEntry`] another.
#[pin_data]
#[repr(C)]
pub(super) struct Entry<S: PoolOps> {
    #[pin]
    links: ListLinks,
    owned: UnsafeCell<Owned<S>>,
    #[pin]
    pub(super) item: S::Item,
}

struct Owned<S: PoolOps> {
    free_list: Arc<FreeList<S>>,
    next: Option<OwnedEntry<S>>,
    private: S::Private,
    /// For [`Turns`](super::turn::Turns).
    mark: usize,
}

// SAFETY: Every part is `Send`, by the bounds of `PoolOps`.
unsafe impl<S: PoolOps> Send for Entry<S> {}
// SAFETY: `owned` is reached only through the entry's one token, under the borrow rules, and every
// part is `Send` and `Sync`.
unsafe impl<S: PoolOps> Sync for Entry<S> {}

impl_list_arc_safe! {
    impl{S: PoolOps} ListArcSafe<0> for Entry<S> { untracked; }
}
impl_list_item! {
    impl{S: PoolOps} ListItem<0> for Entry<S> { using ListLinks { self.links }; }
}

/// The ownership of an entry. Dropping it does not put the entry back.
///
/// # Invariants
///
/// An entry has at most one token, which owns a reference to it. It points to the item, as the
/// handles of C do, so that no get or put has to convert it.
pub(super) struct OwnedEntry<S: PoolOps>(NonNull<S::Item>);

// SAFETY: It stands for an `Arc` of an entry, which is `Send` and `Sync`.
unsafe impl<S: PoolOps> Send for OwnedEntry<S> {}
// SAFETY: As for `Send`.
unsafe impl<S: PoolOps> Sync for OwnedEntry<S> {}

impl<S: PoolOps> Drop for OwnedEntry<S> {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the token owns a reference from `Arc::into_raw`.
        drop(unsafe { Arc::from_raw(self.entry_ptr()) });
    }
}

impl<S: PoolOps> OwnedEntry<S> {
    /// Makes an entry for `free_list`, and returns it with the reference for the roster.
    pub(super) fn make(
        free_list: &Arc<FreeList<S>>,
        flags: Flags,
    ) -> Result<(Self, ListArc<Entry<S>>)> {
        let listed = ListArc::pin_init::<Error>(
            try_pin_init!(Entry::<S> {
                links <- ListLinks::new(),
                owned: UnsafeCell::new(Owned {
                    free_list: free_list.clone(),
                    next: None,
                    private: S::Private::default(),
                    mark: 0,
                }),
                item <- free_list.pool().ops.alloc(free_list.class(), flags),
            }),
            flags,
        )?;
        let entry = Arc::into_raw(listed.clone_arc());
        // SAFETY: The entry is allocated, so the pointer to its field is not null.
        let item = unsafe { NonNull::new_unchecked((&raw const (*entry).item).cast_mut()) };
        // INVARIANT: The entry is new.
        Ok((Self(item), listed))
    }

    #[inline]
    fn entry_ptr(&self) -> *const Entry<S> {
        // SAFETY: By the invariant, the item is that field of an entry.
        unsafe { self.0.byte_sub(offset_of!(Entry<S>, item)) }
            .as_ptr()
            .cast()
    }

    #[inline]
    pub(super) fn entry(&self) -> &Entry<S> {
        // SAFETY: By the invariant, the token keeps the entry.
        unsafe { &*self.entry_ptr() }
    }

    #[inline]
    fn owned(&self) -> &Owned<S> {
        // SAFETY: Only this token reaches `owned`, and it is borrowed.
        unsafe { &*self.entry().owned.get() }
    }

    #[inline]
    fn split(&mut self) -> (&S::Item, &mut Owned<S>) {
        let entry = self.entry();
        // SAFETY: Only this token reaches `owned`, and it is borrowed exclusively.
        (&entry.item, unsafe { &mut *entry.owned.get() })
    }

    #[inline]
    pub(super) fn free_list(&self) -> &Arc<FreeList<S>> {
        &self.owned().free_list
    }

    pub(super) fn mark(&mut self) -> &mut usize {
        &mut self.split().1.mark
    }

    pub(super) fn set_shelf(&mut self, free_list: Arc<FreeList<S>>) {
        self.split().1.free_list = free_list;
    }

    #[inline]
    pub(super) fn into_raw(self) -> *mut c_void {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// # Safety
    ///
    /// `raw` came from [`OwnedEntry::into_raw`] for the same `S`, and the caller owns it.
    #[inline]
    pub(super) unsafe fn from_raw(raw: *mut c_void) -> Self {
        // SAFETY: `raw` was a token, so it is not null.
        // INVARIANT: The token that became `raw` is gone.
        Self(unsafe { NonNull::new_unchecked(raw.cast()) })
    }
}

/// Tokens, linked through their entries.
pub(super) struct Stack<S: PoolOps> {
    top: Option<OwnedEntry<S>>,
    len: usize,
}

impl<S: PoolOps> Stack<S> {
    pub(super) const fn new() -> Self {
        Self { top: None, len: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn push(&mut self, mut token: OwnedEntry<S>) {
        // A token outside a stack has no successor, so there is nothing to drop.
        core::mem::forget(core::mem::replace(
            &mut token.split().1.next,
            self.top.take(),
        ));
        self.top = Some(token);
        self.len += 1;
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<OwnedEntry<S>> {
        let mut token = self.top.take()?;
        self.top = token.split().1.next.take();
        self.len -= 1;
        Some(token)
    }
}

impl<S: PoolOps> Drop for Stack<S> {
    fn drop(&mut self) {
        // The default would recurse once for each entry.
        while self.pop().is_some() {}
    }
}

/// An entry that is out. Dropping it, in any context, puts it back.
#[repr(transparent)]
pub(crate) struct EntryGuard<S: PoolOps>(ManuallyDrop<OwnedEntry<S>>);

impl<S: PoolOps> EntryGuard<S> {
    #[inline]
    pub(super) fn new(token: OwnedEntry<S>) -> Self {
        Self(ManuallyDrop::new(token))
    }

    #[inline]
    fn into_token(self) -> OwnedEntry<S> {
        // SAFETY: `self` is neither used nor dropped afterwards.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }

    #[inline]
    pub(crate) fn item(&self) -> &S::Item {
        &self.0.entry().item
    }

    /// The private part, as its last holder left it.
    #[inline]
    pub(crate) fn private(&self) -> &S::Private {
        &self.0.owned().private
    }

    /// The item, the private part and the shelf's label at once.
    #[inline]
    pub(crate) fn parts(&mut self) -> (&S::Item, &mut S::Private, &S::Class) {
        let (item, owned) = self.0.split();
        (item, &mut owned.private, owned.free_list.class())
    }

    /// The shelf that it returns to. After [`super::Compatibility::AsIs`] that is not the one asked.
    #[inline]
    pub(crate) fn free_list(&self) -> &Arc<FreeList<S>> {
        self.0.free_list()
    }

    /// Has the entry retired and replaced in the background. Any context.
    pub(crate) fn discard(self) {
        FreeList::discard(self.into_token());
    }

    /// Gives up ownership for a pointer to the item, which is the same for all of an entry's life.
    #[inline]
    pub(crate) fn into_raw(self) -> NonNull<c_void> {
        ManuallyDrop::new(self).0 .0.cast()
    }

    /// What [`EntryGuard::into_raw`] would return.
    #[inline]
    pub(crate) fn as_raw(&self) -> *mut c_void {
        self.0 .0.as_ptr().cast()
    }

    /// # Safety
    ///
    /// `raw` came from [`EntryGuard::into_raw`] for the same `S`, and the caller owns it.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: NonNull<c_void>) -> Self {
        // SAFETY: By this function's contract.
        Self::new(unsafe { OwnedEntry::from_raw(raw.as_ptr()) })
    }
}

impl<S: PoolOps> Drop for EntryGuard<S> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: The field is not used again.
        FreeList::put(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// Entries that are out. Dropping it puts back those that were not taken from it.
pub(crate) struct EntryBatch<S: PoolOps>(pub(super) Stack<S>);

impl<S: PoolOps> Iterator for EntryBatch<S> {
    type Item = EntryGuard<S>;

    #[inline]
    fn next(&mut self) -> Option<EntryGuard<S>> {
        self.0.pop().map(EntryGuard::new)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.0.len(), Some(self.0.len()))
    }
}

impl<S: PoolOps> ExactSizeIterator for EntryBatch<S> {}

impl<S: PoolOps> Drop for EntryBatch<S> {
    fn drop(&mut self) {
        self.for_each(drop);
    }
}
