// SPDX-License-Identifier: GPL-2.0

//! User memory in an `iov_iter`, and pins on its pages for one I/O.
//!
//! [`UserMemory::pin`] returns [`IoPins`]. As with direct I/O, these pins are short-term, and are
//! not charged to `RLIMIT_MEMLOCK`.

use super::PhysRange;
use crate::{
    bindings,
    sys::{log_err, page_parts, work, AddrRange, LargeVec, MemBudget, PinnedPages},
};
use kernel::{
    iov::{IovIterDest, IovIterSource},
    prelude::*,
    sync::Arc,
    workqueue::{impl_has_work, new_work, Work, WorkItem},
};

/// A copy of a caller's `iov_iter`, which can be advanced without moving the original.
pub(super) struct IovIterCopy(pub(super) bindings::iov_iter);

impl IovIterCopy {
    pub(super) fn of(iter: &bindings::iov_iter) -> Self {
        // SAFETY: An `iov_iter` owns nothing, and C copies it by assignment too.
        Self(unsafe { core::ptr::read(iter) })
    }

    pub(super) fn len(&self) -> usize {
        // SAFETY: The helper only reads a field of the iterator.
        unsafe { bindings::ibal_helper_iov_iter_count(&self.0) }
    }

    /// Takes up to `limit(address)` bytes of the current segment. Returns their address and length.
    ///
    /// # Safety
    ///
    /// The iterator is over user memory, and the vector behind it is valid.
    pub(super) unsafe fn next_user_segment(
        &mut self,
        limit: impl FnOnce(usize) -> usize,
    ) -> Option<(usize, usize)> {
        let left = Some(self.len()).filter(|left| *left != 0)?;
        // SAFETY: The iterator is valid. Advancing by 0 steps over empty segments.
        unsafe { bindings::iov_iter_advance(&mut self.0, 0) };
        // SAFETY: The iterator is valid and has bytes left, so it has a current segment.
        let address = unsafe { bindings::ibal_helper_iter_iov_addr(&self.0) };
        // SAFETY: The iterator is valid and has a current segment.
        let len = unsafe { bindings::ibal_helper_iter_iov_len(&self.0) };
        let len = len.min(left).min(limit(address));
        // SAFETY: The iterator is valid, and has at least `len` bytes left.
        unsafe { bindings::iov_iter_advance(&mut self.0, len) };
        (len != 0).then_some((address, len))
    }
}

impl Clone for IovIterCopy {
    fn clone(&self) -> Self {
        Self::of(&self.0)
    }
}

/// The remaining bytes of an iterator over the current process's memory, which is not advanced.
///
/// The conversions fail with `EINVAL` for an iterator over kernel memory.
///
/// # Examples
///
/// A file's `write_iter` that writes the caller's bytes to the peer, without a copy:
///
/// ```
/// # let (pool, queue, timeout) = (mr_pool(rig)?, loopback(rig)?, limit());
/// # let (_region, remote) = peer_memory(rig, &[0; 5])?;
/// use kernel::iov::IovIterSource;
///
/// let write_iter = |iter: &mut IovIterSource<'_>| -> Result<usize> {
///     let memory = UserMemory::try_from(iter)?;
///     let demand = pool.demand_user(memory, Access::WriteFrom)?;
///     let mrs = pool.get_wait(demand, Some(&queue), timeout)?;
///     let source = mrs.map_user(memory, Access::WriteFrom)?;
///     let len = source.size();
///
///     let (promise, written) = Pending::new()?;
///     queue.write_from(source, remote, |result| promise.keep(result))?;
///     written.wait(timeout)??;
///     Ok(len)
/// };
/// # assert_eq!(user_writes(b"hello", write_iter), Ok(5));
/// ```
// INVARIANT: The iterator is valid, and over user memory.
#[derive(Clone, Copy)]
pub struct UserMemory<'a>(pub(super) &'a bindings::iov_iter);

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
    #[inline]
    pub(crate) unsafe fn of(iter: &'a bindings::iov_iter) -> Option<Self> {
        let kind = u32::from(iter.iter_type);
        matches!(
            kind,
            bindings::iter_type_ITER_UBUF | bindings::iter_type_ITER_IOVEC
        )
        .then_some(Self(iter))
    }

    /// Pins `len` bytes from `offset` on, for a device to read or also to `write`. Sleeps.
    ///
    /// The iterator must have that many bytes. Fails with `EFAULT`, `EINTR` or `ENOMEM`, or with
    /// `EINVAL` for writing to an `ITER_SOURCE`.
    pub(crate) fn pin(self, offset: usize, len: usize, write: bool) -> Result<Arc<IoPins>> {
        // Only an `ITER_DEST` gets `FOLL_WRITE`, which breaks COW and checks the VMA's rights.
        if write && self.0.data_source {
            let why = "a device may not write to user memory that is a source";
            return Err(log_err!(EINVAL, "{}", why));
        }
        let flags = (u32::from(!self.0.data_source) * bindings::FOLL_WRITE)
            | (u32::from(self.0.nofault) * bindings::FOLL_NOFAULT);
        let mut iter = IovIterCopy::of(self.0);
        // SAFETY: The iterator is valid, and these calls keep within its end.
        let count = unsafe {
            bindings::iov_iter_advance(&mut iter.0, offset);
            bindings::ibal_helper_iov_iter_truncate(&mut iter.0, len);
            bindings::iov_iter_npages(&iter.0, c_int::MAX)
        }
        .try_into()?;
        let mut pages = PinnedPages::with_capacity(count)?;
        let mut ranges = LargeVec::with_capacity(count, GFP_KERNEL)?;
        let budget = MemBudget::new(len);
        // SAFETY: The iterator is valid, and over user memory.
        while let Some((start, len)) = unsafe { iter.next_user_segment(|_| usize::MAX) } {
            let range = AddrRange::new(start, len).map_err(|_| EFAULT)?;
            let pinned = pages.pin(range, flags, &budget)?;
            for (page, offset, part) in page_parts(pinned, range.offset(), len) {
                let (address, len) = (page.physical() + offset as u64, part.len());
                ranges.push_within_capacity(PhysRange { address, len })?;
            }
        }
        let unpin = pin_init!(UnpinWork { pages, work <- new_work!("ibal::IoPins") });
        let mut unpin = KBox::pin_init(unpin, GFP_KERNEL)?;
        // Set last, so that a failure dirties no page: that takes the page lock, which the caller
        // of a `nofault` iterator may hold.
        unpin.as_mut().project().pages.writable = write;
        let unpin = Some(unpin);
        Ok(Arc::new(IoPins { ranges, unpin }, GFP_KERNEL)?)
    }
}

/// Unpins pages from a workqueue, since marking them dirty sleeps.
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

    // Dropping the box unpins the pages.
    fn run(_this: Pin<KBox<Self>>) {}
}

/// The pinned user pages of one I/O. It may be dropped in any context but NMI.
pub(crate) struct IoPins {
    /// In the order of the iterator.
    pub(super) ranges: LargeVec<PhysRange>,
    /// Allocated up front, since `drop` cannot allocate. Only `drop` takes it.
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
