// SPDX-License-Identifier: GPL-2.0

//! Entries, and the ways to own them.

use super::{Shelf, Stock};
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
pub(crate) const fn entry_bytes<S: Stock>() -> usize {
    Arc::<Entry<S>>::DATA_OFFSET + size_of::<Entry<S>>()
}

/// One pooled thing. Its shelf's roster has one reference to it, and its [`Token`] another.
#[pin_data]
#[repr(C)]
pub(super) struct Entry<S: Stock> {
    #[pin]
    links: ListLinks,
    owned: UnsafeCell<Owned<S>>,
    #[pin]
    pub(super) item: S::Item,
}

struct Owned<S: Stock> {
    shelf: Arc<Shelf<S>>,
    next: Option<Token<S>>,
    private: S::Private,
    /// For [`Turns`](super::turn::Turns).
    mark: usize,
}

// SAFETY: Every part is `Send`, by the bounds of `Stock`.
unsafe impl<S: Stock> Send for Entry<S> {}
// SAFETY: `owned` is reached only through the entry's one token, under the borrow rules, and every
// part is `Send` and `Sync`.
unsafe impl<S: Stock> Sync for Entry<S> {}

impl_list_arc_safe! {
    impl{S: Stock} ListArcSafe<0> for Entry<S> { untracked; }
}
impl_list_item! {
    impl{S: Stock} ListItem<0> for Entry<S> { using ListLinks { self.links }; }
}

/// The ownership of an entry. Dropping it does not put the entry back.
///
/// # Invariants
///
/// An entry has at most one token, which owns a reference to it. It points to the item, as the
/// handles of C do, so that no get or put has to convert it.
pub(super) struct Token<S: Stock>(NonNull<S::Item>);

// SAFETY: It stands for an `Arc` of an entry, which is `Send` and `Sync`.
unsafe impl<S: Stock> Send for Token<S> {}
// SAFETY: As for `Send`.
unsafe impl<S: Stock> Sync for Token<S> {}

impl<S: Stock> Drop for Token<S> {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the token owns a reference from `Arc::into_raw`.
        drop(unsafe { Arc::from_raw(self.entry_ptr()) });
    }
}

impl<S: Stock> Token<S> {
    /// Makes an entry for `shelf`, and returns it with the reference for the roster.
    pub(super) fn make(shelf: &Arc<Shelf<S>>, flags: Flags) -> Result<(Self, ListArc<Entry<S>>)> {
        let listed = ListArc::pin_init::<Error>(
            try_pin_init!(Entry::<S> {
                links <- ListLinks::new(),
                owned: UnsafeCell::new(Owned {
                    shelf: shelf.clone(),
                    next: None,
                    private: S::Private::default(),
                    mark: 0,
                }),
                item <- shelf.pool().stock.make(shelf.label(), flags),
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
    pub(super) fn shelf(&self) -> &Arc<Shelf<S>> {
        &self.owned().shelf
    }

    pub(super) fn mark(&mut self) -> &mut usize {
        &mut self.split().1.mark
    }

    pub(super) fn set_shelf(&mut self, shelf: Arc<Shelf<S>>) {
        self.split().1.shelf = shelf;
    }

    #[inline]
    pub(super) fn into_raw(self) -> *mut c_void {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// # Safety
    ///
    /// `raw` came from [`Token::into_raw`] for the same `S`, and the caller owns it.
    #[inline]
    pub(super) unsafe fn from_raw(raw: *mut c_void) -> Self {
        // SAFETY: `raw` was a token, so it is not null.
        // INVARIANT: The token that became `raw` is gone.
        Self(unsafe { NonNull::new_unchecked(raw.cast()) })
    }
}

/// Tokens, linked through their entries.
pub(super) struct Stack<S: Stock> {
    top: Option<Token<S>>,
    len: usize,
}

impl<S: Stock> Stack<S> {
    pub(super) const fn new() -> Self {
        Self { top: None, len: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn push(&mut self, mut token: Token<S>) {
        // A token outside a stack has no successor, so there is nothing to drop.
        core::mem::forget(core::mem::replace(
            &mut token.split().1.next,
            self.top.take(),
        ));
        self.top = Some(token);
        self.len += 1;
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Token<S>> {
        let mut token = self.top.take()?;
        self.top = token.split().1.next.take();
        self.len -= 1;
        Some(token)
    }
}

impl<S: Stock> Drop for Stack<S> {
    fn drop(&mut self) {
        // The default would recurse once for each entry.
        while self.pop().is_some() {}
    }
}

/// An entry that is out. Dropping it, in any context, puts it back.
#[repr(transparent)]
pub(crate) struct Held<S: Stock>(ManuallyDrop<Token<S>>);

impl<S: Stock> Held<S> {
    #[inline]
    pub(super) fn new(token: Token<S>) -> Self {
        Self(ManuallyDrop::new(token))
    }

    #[inline]
    fn into_token(self) -> Token<S> {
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
    pub(crate) fn parts(&mut self) -> (&S::Item, &mut S::Private, &S::Label) {
        let (item, owned) = self.0.split();
        (item, &mut owned.private, owned.shelf.label())
    }

    /// The shelf that it returns to. After [`super::Fit::AsIs`] that is not the one asked.
    #[inline]
    pub(crate) fn shelf(&self) -> &Arc<Shelf<S>> {
        self.0.shelf()
    }

    /// Has the entry retired and replaced in the background. Any context.
    pub(crate) fn discard(self) {
        Shelf::discard(self.into_token());
    }

    /// Gives up ownership for a pointer to the item, which is the same for all of an entry's life.
    #[inline]
    pub(crate) fn into_raw(self) -> NonNull<c_void> {
        ManuallyDrop::new(self).0 .0.cast()
    }

    /// What [`Held::into_raw`] would return.
    #[inline]
    pub(crate) fn as_raw(&self) -> *mut c_void {
        self.0 .0.as_ptr().cast()
    }

    /// # Safety
    ///
    /// `raw` came from [`Held::into_raw`] for the same `S`, and the caller owns it.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: NonNull<c_void>) -> Self {
        // SAFETY: By this function's contract.
        Self::new(unsafe { Token::from_raw(raw.as_ptr()) })
    }
}

impl<S: Stock> Drop for Held<S> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: The field is not used again.
        Shelf::put(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// Entries that are out. Dropping it puts back those that were not taken from it.
pub(crate) struct Batch<S: Stock>(pub(super) Stack<S>);

impl<S: Stock> Iterator for Batch<S> {
    type Item = Held<S>;

    #[inline]
    fn next(&mut self) -> Option<Held<S>> {
        self.0.pop().map(Held::new)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.0.len(), Some(self.0.len()))
    }
}

impl<S: Stock> ExactSizeIterator for Batch<S> {}

impl<S: Stock> Drop for Batch<S> {
    fn drop(&mut self) {
        self.for_each(drop);
    }
}
