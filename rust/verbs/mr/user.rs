// SPDX-License-Identifier: GPL-2.0

//! User memory in an `iov_iter`, and pins on its pages for the length of one I/O.

use super::PhysRange;
use crate::{
    bindings,
    sys::{
        addr_range::AddrRange, log::log_err, memory::LargeVec, page::page_parts,
        pinning::PinnedPages, reclaim::Budget, work,
    },
};
use kernel::{
    iov::{IovIterDest, IovIterSource},
    prelude::*,
    sync::Arc,
    workqueue::{impl_has_work, new_work, Work, WorkItem},
};

/// A position of its own in the memory of somebody else's `iov_iter`.
pub(super) struct IterCopy(pub(super) bindings::iov_iter);

impl IterCopy {
    pub(super) fn of(iter: &bindings::iov_iter) -> Self {
        // SAFETY: An `iov_iter` owns nothing, and C copies it by assignment too.
        Self(unsafe { core::ptr::read(iter) })
    }

    pub(super) fn len(&self) -> usize {
        // SAFETY: The helper only reads a field of the iterator.
        unsafe { bindings::ibal_helper_iov_iter_count(&self.0) }
    }

    /// Takes the rest of the current segment, up to `limit(address)` bytes: its address and length.
    ///
    /// # Safety
    ///
    /// The iterator is over user memory, and the vector behind it is valid.
    pub(super) unsafe fn next_user_segment(
        &mut self,
        limit: impl FnOnce(usize) -> usize,
    ) -> Option<(usize, usize)> {
        let left = Some(self.len()).filter(|left| *left != 0)?;
        // SAFETY: The iterator is valid and not used up, so it has a segment once advancing by 0
        // has stepped over the empty ones.
        let (address, len) = unsafe {
            bindings::iov_iter_advance(&mut self.0, 0);
            (
                bindings::ibal_helper_iter_iov_addr(&self.0),
                bindings::ibal_helper_iter_iov_len(&self.0),
            )
        };
        let len = len.min(left).min(limit(address));
        // SAFETY: The iterator is valid, and has at least `len` bytes left.
        unsafe { bindings::iov_iter_advance(&mut self.0, len) };
        (len != 0).then_some((address, len))
    }
}

impl Clone for IterCopy {
    fn clone(&self) -> Self {
        Self::of(&self.0)
    }
}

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
    pub(crate) fn pin(self, offset: usize, len: usize, write: bool) -> Result<Arc<IoPins>> {
        // Only a destination is pinned for writing, which breaks sharing and checks the mapping.
        if write && self.0.data_source {
            return Err(log_err!(
                EINVAL,
                "a device may not write to user memory that is a source"
            ));
        }
        let flags = (u32::from(!self.0.data_source) * bindings::FOLL_WRITE)
            | (u32::from(self.0.nofault) * bindings::FOLL_NOFAULT);
        let mut iter = self.iter();
        // SAFETY: The iterator is valid, and these calls keep within its end.
        let count = unsafe {
            bindings::iov_iter_advance(&mut iter.0, offset);
            bindings::ibal_helper_iov_iter_truncate(&mut iter.0, len);
            bindings::iov_iter_npages(&iter.0, c_int::MAX)
        }
        .try_into()?;
        let mut pages = PinnedPages::with_capacity(count)?;
        let mut ranges = LargeVec::with_capacity(count, GFP_KERNEL)?;
        let budget = Budget::new(len);
        // SAFETY: The iterator is valid, and over user memory.
        while let Some((start, len)) = unsafe { iter.next_user_segment(|_| usize::MAX) } {
            let range = AddrRange::new(start, len).map_err(|_| EFAULT)?;
            let pinned = pages.pin(range, flags, &budget)?;
            for (page, offset, part) in page_parts(pinned, range.offset(), len) {
                let (address, len) = (page.physical() + offset as u64, part.len());
                ranges.push_within_capacity(PhysRange { address, len })?;
            }
        }
        let unpin = pin_init!(UnpinWork { pages, work <- new_work!("ibal::Pins") });
        let mut unpin = KBox::pin_init(unpin, GFP_KERNEL)?;
        // Set last, so that a failure dirties no page: that takes the page lock, which the caller
        // of a `nofault` iterator may hold.
        unpin.as_mut().project().pages.writable = write;
        let unpin = Some(unpin);
        Ok(Arc::new(IoPins { ranges, unpin }, GFP_KERNEL)?)
    }
}

/// Drops pages where it may sleep.
#[pin_data]
struct UnpinWork {
    pages: PinnedPages,
    #[pin]
    work: Work<Self>,
}

impl_has_work! {
    impl HasWork<Self> for UnpinWork { self.work }
}

impl WorkItem for UnpinWork {
    type Pointer = Pin<KBox<Self>>;

    fn run(_this: Pin<KBox<Self>>) {}
}

/// User pages that stay in place while this exists. It may be dropped in any context but NMI.
pub(crate) struct IoPins {
    /// In the order of the iterator.
    pub(super) ranges: LargeVec<PhysRange>,
    unpin: Option<Pin<KBox<UnpinWork>>>,
}

impl Drop for IoPins {
    fn drop(&mut self) {
        let must_sleep =
            |unpin: &mut Pin<KBox<UnpinWork>>| !unpin.as_mut().project().pages.try_unpin();
        if let Some(unpin) = self.unpin.take_if(must_sleep) {
            work::background().enqueue(unpin);
        }
    }
}
