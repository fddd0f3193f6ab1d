// SPDX-License-Identifier: GPL-2.0

//! The memory of a user's `iov_iter`, and pins on its pages.

use super::{source::IterCopy, PhysRange};
use crate::{
    bindings,
    sys::{log::log_err, memory::LargeVec, reclaim::Budget, work},
};
use core::ptr::null_mut;
use kernel::{
    iov::{IovIterDest, IovIterSource},
    page::PAGE_SIZE,
    prelude::*,
    sync::Arc,
    workqueue::{impl_has_work, new_work, Work, WorkItem},
};

/// How many pages one call pins.
const PINS_PER_CALL: usize = 32;

/// What is left of an iterator over the current process's memory. The iterator is not advanced.
///
/// The conversions fail with `EINVAL` for an iterator over kernel memory.
// INVARIANT: The iterator is valid, and over user memory.
#[derive(Clone, Copy)]
pub struct UserMemory<'a>(&'a bindings::iov_iter);

impl<'a> TryFrom<&'a mut IovIterSource<'_>> for UserMemory<'a> {
    type Error = Error;

    fn try_from(iter: &'a mut IovIterSource<'_>) -> Result<Self> {
        // SAFETY: The iterator is valid, and stays borrowed.
        unsafe { Self::of(&*iter.as_raw()) }.ok_or(EINVAL)
    }
}

impl<'a> TryFrom<&'a mut IovIterDest<'_>> for UserMemory<'a> {
    type Error = Error;

    fn try_from(iter: &'a mut IovIterDest<'_>) -> Result<Self> {
        // SAFETY: The iterator is valid, and stays borrowed.
        unsafe { Self::of(&*iter.as_raw()) }.ok_or(EINVAL)
    }
}

impl<'a> UserMemory<'a> {
    /// `None` if `iter` is over kernel memory.
    ///
    /// # Safety
    ///
    /// `iter`, and the vector behind it, is valid and unchanged for `'a`.
    pub(crate) unsafe fn of(iter: &'a bindings::iov_iter) -> Option<Self> {
        // SAFETY: `iter` is valid.
        unsafe { bindings::ibal_helper_user_backed_iter(iter) }.then_some(Self(iter))
    }

    pub(super) fn iter(self) -> IterCopy {
        IterCopy::of(self.0)
    }

    /// Pins `len` bytes from `offset` on, for a device to read or also to `write`. Sleeps.
    ///
    /// Fails with `EFAULT` or `ENOMEM`, or with `EINVAL` for writing to a source.
    pub(crate) fn pin(self, offset: usize, len: usize, write: bool) -> Result<Arc<Pins>> {
        // Only a destination is pinned for writing, which breaks sharing and checks the mapping.
        if write && self.0.data_source {
            return Err(log_err!(
                EINVAL,
                "a device may not write to user memory that is a source"
            ));
        }
        // SAFETY: It has no preconditions.
        if !unsafe { bindings::ibal_helper_has_user_memory() } {
            return Err(EFAULT);
        }
        let mut iter = self.iter();
        // SAFETY: By the invariant. These calls keep within the iterator's end.
        let count = unsafe {
            bindings::iov_iter_advance(&mut iter.0, offset);
            bindings::ibal_helper_iov_iter_truncate(&mut iter.0, len);
            bindings::iov_iter_npages(&iter.0, c_int::MAX)
        };
        let mut pages = Pages::with_capacity(count.try_into()?, write)?;
        let (mut left, budget) = (len, Budget::new(len));
        while left != 0 {
            budget.check()?;
            // SAFETY: By the invariant, and the task has user memory.
            let pinned = unsafe { pages.as_mut().pin_next(&mut iter) }?;
            left = left.saturating_sub(pinned);
        }
        Ok(Arc::new(Pins(Some(pages)), GFP_KERNEL)?)
    }
}

/// Dropping it unpins the pages, in any context, without marking them dirty.
///
/// # Invariants
///
/// Each fragment lies within one page, and owns a pin on it.
#[pin_data(PinnedDrop)]
struct Pages {
    fragments: LargeVec<PhysRange>,
    writable: bool,
    #[pin]
    work: Work<Self>,
}

impl Pages {
    fn with_capacity(count: usize, writable: bool) -> Result<Pin<KBox<Self>>> {
        let pages = try_pin_init!(Self {
            fragments: LargeVec::with_capacity(count, GFP_KERNEL)?,
            writable,
            work <- new_work!("ibal::Pins"),
        });
        KBox::pin_init(pages, GFP_KERNEL)
    }

    /// Pins at least one more byte from the front of `iter`, and returns how many.
    ///
    /// # Safety
    ///
    /// `iter` is valid and over user memory, which the current task has.
    unsafe fn pin_next(self: Pin<&mut Self>, iter: &mut IterCopy) -> Result<usize> {
        let fragments = self.project().fragments;
        let room = (fragments.capacity() - fragments.len()).min(PINS_PER_CALL);
        if room == 0 {
            return Err(EFAULT);
        }
        let (mut pages, mut offset) = ([null_mut(); PINS_PER_CALL], 0);
        let (mut list, most) = (pages.as_mut_ptr(), room as c_uint);
        // SAFETY: By this function's contract, and `list` has room for `most` pages.
        let pinned = unsafe {
            bindings::iov_iter_extract_pages(&mut iter.0, &mut list, !0, most, 0, &mut offset)
        };
        let pinned = match pinned {
            ..0 => return Err(Error::from_errno(pinned as c_int)),
            0 => return Err(EFAULT),
            1.. => pinned.unsigned_abs(),
        };
        let mut left = pinned;
        for page in pages {
            let len = left.min(PAGE_SIZE - offset);
            if len == 0 {
                break;
            }
            // SAFETY: The page was just pinned.
            let address = unsafe { bindings::ibal_helper_page_to_phys(page) } + offset as u64;
            // INVARIANT: The fragment takes over the pin. There is room for all `most` of them.
            fragments.push_within_capacity(PhysRange { address, len })?;
            (left, offset) = (left - len, 0);
        }
        Ok(pinned)
    }

    fn page(fragment: &PhysRange) -> *mut bindings::page {
        // SAFETY: It only computes an address.
        unsafe { bindings::ibal_helper_phys_to_page(fragment.address) }
    }

    /// Whether unpinning the pages as they are could lose what a device wrote.
    fn need_dirtying(&self) -> bool {
        // SAFETY: By the invariant, the page is pinned.
        let is_dirty = |at| unsafe { bindings::ibal_helper_page_is_dirty(Self::page(at)) };
        self.writable && !self.fragments.iter().all(is_dirty)
    }
}

impl_has_work! {
    impl HasWork<Self> for Pages { self.work }
}

impl WorkItem for Pages {
    type Pointer = Pin<KBox<Self>>;

    fn run(mut this: Pin<KBox<Self>>) {
        while let Some(fragment) = this.as_mut().project().fragments.pop() {
            // SAFETY: The fragment owned a pin, and a work item may sleep.
            unsafe { bindings::unpin_user_pages_dirty_lock(&mut Self::page(&fragment), 1, true) };
        }
    }
}

#[pinned_drop]
impl PinnedDrop for Pages {
    fn drop(self: Pin<&mut Self>) {
        for fragment in self.fragments.iter() {
            // SAFETY: By the invariant, the fragment owns a pin.
            unsafe { bindings::unpin_user_page(Self::page(fragment)) };
        }
    }
}

/// User pages that stay in place while this exists. It may be dropped in any context but NMI.
pub(crate) struct Pins(Option<Pin<KBox<Pages>>>);

impl Pins {
    /// In the order of the iterator.
    pub(super) fn fragments(&self) -> &[PhysRange] {
        self.0.as_ref().map_or(&[], |pages| &pages.fragments)
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        // Dirtying a page takes its lock.
        if let Some(pages) = self.0.take().filter(|pages| pages.need_dirtying()) {
            work::background().enqueue(pages);
        }
    }
}
