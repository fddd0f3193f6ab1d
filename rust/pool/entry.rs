// SPDX-License-Identifier: GPL-2.0

//! Pool entries, and the types that own them.
//!
//! A [`PoolEntry`] has exactly one owner at a time, represented by its [`OwnedEntry`]. That is in a
//! magazine or an [`EntryStack`] while the entry is free, and in an [`EntryGuard`] or an
//! [`EntryBatch`] while it is out.

use super::{FreeList, PoolOps};
use core::{
    cell::UnsafeCell,
    mem::{self, offset_of, ManuallyDrop},
    ptr::NonNull,
};
use kernel::{
    alloc::Flags,
    list::{impl_list_arc_safe, impl_list_item, ListArc, ListLinks},
    prelude::*,
    sync::Arc,
};

/// The size of an entry without its item and private part, if those are at most word-aligned.
pub(crate) const ENTRY_OVERHEAD: usize = size_of::<ListLinks>() + 4 * size_of::<usize>();

/// The size of an entry's allocation. The item is at its end.
pub(crate) const fn entry_bytes<S: PoolOps>() -> usize {
    Arc::<PoolEntry<S>>::DATA_OFFSET + size_of::<PoolEntry<S>>()
}

/// An entry. Its free list's `all_entries` has one reference to it, and its [`OwnedEntry`] another.
#[pin_data]
#[repr(C)]
pub(super) struct PoolEntry<S: PoolOps> {
    #[pin]
    links: ListLinks,
    data: UnsafeCell<EntryData<S>>,
    #[pin]
    pub(super) item: S::Item,
}

/// The part of an entry that only its [`OwnedEntry`] accesses.
struct EntryData<S: PoolOps> {
    free_list: Arc<FreeList<S>>,
    next: Option<OwnedEntry<S>>,
    private: S::Private,
    /// The generation in which a get stole the entry from a waiter, or 0: see `state::fairness`.
    steal_gen: usize,
}

// SAFETY: Every part is `Send`, by the bounds of `PoolOps`.
unsafe impl<S: PoolOps> Send for PoolEntry<S> {}
// SAFETY: `data` is accessed only by borrowing the entry's single `OwnedEntry`, and every part
// is `Send` and `Sync`.
unsafe impl<S: PoolOps> Sync for PoolEntry<S> {}

impl_list_arc_safe! {
    impl{S: PoolOps} ListArcSafe<0> for PoolEntry<S> { untracked; }
}
impl_list_item! {
    impl{S: PoolOps} ListItem<0> for PoolEntry<S> { using ListLinks { self.links }; }
}

/// The ownership of an entry. Dropping it does not put the entry back.
///
/// # Invariants
///
/// An entry has at most one `OwnedEntry`, which owns a reference from `Arc::into_raw`. It points to
/// the entry's `item`, as a C handle does, so that no get or put has to adjust the pointer.
pub(super) struct OwnedEntry<S: PoolOps>(NonNull<S::Item>);

// SAFETY: It is an `Arc<PoolEntry<S>>` with exclusive access to `data`, and both are `Send`.
unsafe impl<S: PoolOps> Send for OwnedEntry<S> {}
// SAFETY: `&self` gives only shared access to the entry and to `data`, and both are `Sync`.
unsafe impl<S: PoolOps> Sync for OwnedEntry<S> {}

impl<S: PoolOps> Drop for OwnedEntry<S> {
    fn drop(&mut self) {
        // SAFETY: `self` owns a reference from `Arc::into_raw`.
        drop(unsafe { Arc::from_raw(self.entry_ptr()) });
    }
}

impl<S: PoolOps> OwnedEntry<S> {
    /// Allocates an entry for `free_list`, and returns it with the reference for `all_entries`.
    pub(super) fn alloc(
        free_list: &Arc<FreeList<S>>,
        flags: Flags,
    ) -> Result<(Self, ListArc<PoolEntry<S>>)> {
        let init = try_pin_init!(PoolEntry::<S> {
            links <- ListLinks::new(),
            data: UnsafeCell::new(EntryData {
                free_list: free_list.clone(),
                next: None,
                private: S::Private::default(),
                steal_gen: 0,
            }),
            item <- free_list.pool().ops.alloc(free_list.class(), flags),
        });
        let list_arc = ListArc::pin_init::<Error>(init, flags)?;
        let entry = Arc::into_raw(list_arc.clone_arc());
        // SAFETY: The entry is allocated, so the pointer to its field is not null.
        let item = unsafe { NonNull::new_unchecked((&raw const (*entry).item).cast_mut()) };
        // INVARIANT: The entry is new.
        let mut this = Self(item);
        let (item, data) = this.split();
        S::init_private(item, &mut data.private);
        Ok((this, list_arc))
    }

    #[inline]
    fn entry_ptr(&self) -> *const PoolEntry<S> {
        // SAFETY: `self.0` points to the `item` of an entry, so this stays in its allocation.
        unsafe { self.0.byte_sub(offset_of!(PoolEntry<S>, item)) }
            .as_ptr()
            .cast()
    }

    #[inline]
    pub(super) fn entry(&self) -> &PoolEntry<S> {
        // SAFETY: `self` owns a reference to the entry.
        unsafe { &*self.entry_ptr() }
    }

    #[inline]
    fn data(&self) -> &EntryData<S> {
        // SAFETY: Only `self` accesses `data`, and it is borrowed.
        unsafe { &*self.entry().data.get() }
    }

    #[inline]
    fn split(&mut self) -> (&S::Item, &mut EntryData<S>) {
        let entry = self.entry();
        // SAFETY: Only `self` accesses `data`, and it is borrowed exclusively.
        (&entry.item, unsafe { &mut *entry.data.get() })
    }

    #[inline]
    pub(super) fn free_list(&self) -> &Arc<FreeList<S>> {
        &self.data().free_list
    }

    pub(super) fn steal_gen(&mut self) -> &mut usize {
        &mut self.split().1.steal_gen
    }

    pub(super) fn set_free_list(&mut self, free_list: Arc<FreeList<S>>) {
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
        // SAFETY: `raw` is from `into_raw`, so it is not null.
        // INVARIANT: `into_raw` consumed the previous `OwnedEntry`.
        Self(unsafe { NonNull::new_unchecked(raw.cast()) })
    }
}

/// An intrusive LIFO list of entries.
pub(super) struct EntryStack<S: PoolOps> {
    top: Option<OwnedEntry<S>>,
    len: usize,
}

impl<S: PoolOps> EntryStack<S> {
    pub(super) const fn new() -> Self {
        Self { top: None, len: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn push(&mut self, mut entry: OwnedEntry<S>) {
        // Outside a stack `next` is `None`, so skip the drop that an assignment would generate.
        mem::forget(mem::replace(&mut entry.split().1.next, self.top.take()));
        self.top = Some(entry);
        self.len += 1;
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<OwnedEntry<S>> {
        let mut entry = self.top.take()?;
        self.top = entry.split().1.next.take();
        self.len -= 1;
        Some(entry)
    }
}

impl<S: PoolOps> Drop for EntryStack<S> {
    fn drop(&mut self) {
        // The default drop would recurse once for each entry.
        while self.pop().is_some() {}
    }
}

/// An entry that is out. Dropping it, in any context, puts it back.
#[repr(transparent)]
pub(crate) struct EntryGuard<S: PoolOps>(ManuallyDrop<OwnedEntry<S>>);

impl<S: PoolOps> EntryGuard<S> {
    #[inline]
    pub(super) fn new(entry: OwnedEntry<S>) -> Self {
        Self(ManuallyDrop::new(entry))
    }

    #[inline]
    fn into_owned(self) -> OwnedEntry<S> {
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
        &self.0.data().private
    }

    /// The item, the private part and the free list's class at once.
    #[inline]
    pub(crate) fn parts(&mut self) -> (&S::Item, &mut S::Private, &S::Class) {
        let (item, data) = self.0.split();
        (item, &mut data.private, data.free_list.class())
    }

    /// The free list that the entry is put on. For a borrowed entry, it is not the one of the get.
    #[inline]
    pub(crate) fn free_list(&self) -> &Arc<FreeList<S>> {
        self.0.free_list()
    }

    /// Puts the entry back behind those in this CPU's magazine, which are then used first.
    pub(crate) fn put_in_depot(self) {
        FreeList::put_locked(self.into_owned(), false);
    }

    /// Has the entry destroyed and replaced in the background. Any context.
    pub(crate) fn discard(self) {
        FreeList::discard(self.into_owned());
    }

    /// Converts the guard to a pointer to the item, which never moves.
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
        // SAFETY: `raw` is from `into_raw`, which gave up the `OwnedEntry` with that pointer.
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
pub(crate) struct EntryBatch<S: PoolOps>(pub(super) EntryStack<S>);

impl<S: PoolOps> Default for EntryBatch<S> {
    fn default() -> Self {
        Self(EntryStack::new())
    }
}

impl<S: PoolOps> EntryBatch<S> {
    /// Adds an entry, which is the next to be taken. This allocates nothing.
    pub(crate) fn push(&mut self, entry: EntryGuard<S>) {
        self.0.push(entry.into_owned());
    }
}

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
