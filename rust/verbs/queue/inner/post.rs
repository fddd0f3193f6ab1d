// SPDX-License-Identifier: GPL-2.0

//! Posting to a QP that ibal owns.
//!
//! Posting has two steps, so that the caller can prepare its memory in between. First
//! [`QueueInner::reserve_send`] or [`QueueInner::reserve_recv`] returns a [`PostGuard`], or fails
//! with no effect. Then the guard posts the operation, which cannot fail.

use super::{IbalQp, QueueInner};
use crate::{
    bindings,
    sys::ActiveGuard,
    verbs::{
        wr::{SendWr, Sge, WorkCompletion},
        wr_tracker::WrReservation,
    },
};
use core::{mem::MaybeUninit, ptr::null};
use kernel::sync::Arc;

/// The most requests per doorbell. A longer chain takes several, but still has one completion.
const BATCH: usize = 8;

/// The unposted requests of an operation. It lets a chain of any length be built on the stack.
///
/// # Invariants
///
/// The first `len` elements of `requests` are initialised, and `len` is at most `BATCH`.
pub(crate) struct WrChain {
    len: usize,
    /// Posting an earlier batch failed, so the rest must not be posted.
    failed: bool,
    requests: MaybeUninit<[SendWr; BATCH]>,
}

impl WrChain {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        // A constant would be written as a whole, with a `memset()` of the requests.
        let mut chain = MaybeUninit::<Self>::uninit();
        // SAFETY: The fields are within `chain`, and the third may stay uninitialised.
        unsafe {
            (&raw mut (*chain.as_mut_ptr()).len).write(0);
            (&raw mut (*chain.as_mut_ptr()).failed).write(false);
            chain.assume_init()
        }
    }

    #[inline]
    fn batch(&mut self) -> &mut [SendWr] {
        // SAFETY: The first `len` elements are initialised, and `self` is borrowed mutably.
        unsafe { core::slice::from_raw_parts_mut(self.requests.as_mut_ptr().cast(), self.len) }
    }
}

/// Reserved work requests for one operation on the send queue (`SEND`) or the receive queue.
///
/// It holds an active reference, so neither the queue nor anything above it can stop. Posting
/// returns no error: if the device rejects the post, the queue is torn down, which completes the
/// operation with `ECANCELED`.
pub(crate) struct PostGuard<'a, const SEND: bool> {
    pub(super) queue: &'a QueueInner,
    pub(super) own: &'a IbalQp,
    pub(super) reservation: WrReservation<'a>,
    pub(super) _guard: ActiveGuard<'a>,
}

impl PostGuard<'_, true> {
    /// Posts `chain`. `done` gets the completion of its last request, possibly before this returns.
    ///
    /// # Safety
    ///
    /// `chain` must have no more requests than were reserved, and they must suit the queue's
    /// transport. Until `done` is called, everything that they name must stay valid, and no
    /// reference may exist to memory that the device can write.
    #[inline]
    pub(crate) unsafe fn post(
        self,
        chain: &mut [SendWr],
        done: impl FnOnce(&WorkCompletion) + Send + 'static,
    ) {
        let first = SendWr::link(chain, Some(self.reservation.fill(done, false)));
        // SAFETY: `self` holds an active reference. The chain is linked and reserved, and the
        // caller keeps what it names valid until `done`.
        unsafe { self.queue.post_send(self.own, first) };
    }

    /// Appends `request` to `chain`. If the batch is full, it is posted first.
    ///
    /// # Safety
    ///
    /// The caller must end the chain with [`PostGuard::post_chain`]. The requirements of
    /// [`PostGuard::post`] apply to `request` from this call on.
    #[inline(always)]
    pub(crate) unsafe fn push(&self, chain: &mut WrChain, request: SendWr) {
        if chain.len == BATCH {
            // SAFETY: Each request in `chain` was pushed under the same requirements.
            unsafe { self.post_batch(chain) };
        }
        let slot = chain
            .requests
            .as_mut_ptr()
            .cast::<SendWr>()
            .wrapping_add(chain.len);
        // SAFETY: The batch is not full, so the slot is within `requests`.
        unsafe { slot.write(request) };
        // INVARIANT: The request was just written.
        chain.len = chain.len.wrapping_add(1);
    }

    /// # Safety
    ///
    /// The requests in `chain` must meet the requirements of [`PostGuard::push`].
    #[cold]
    unsafe fn post_batch(&self, chain: &mut WrChain) {
        let first = SendWr::link(chain.batch(), None);
        // SAFETY: `self` holds an active reference. The requests are linked and reserved, and what
        // they name stays valid until the chain completes.
        chain.failed = chain.failed || !unsafe { self.queue.post_send(self.own, first) };
        chain.len = 0;
    }

    /// Posts the rest of `chain`, like [`PostGuard::post`]. A failed completion also tears the
    /// queue down, and `done` gets it only after the QP is destroyed, in a context that may sleep.
    ///
    /// # Safety
    ///
    /// All the requests that were pushed to `chain` must meet the requirements of
    /// [`PostGuard::post`].
    #[inline]
    pub(crate) unsafe fn post_chain(
        self,
        chain: &mut WrChain,
        done: impl FnOnce(&WorkCompletion) + Send + 'static,
    ) {
        let first = SendWr::link(chain.batch(), Some(self.reservation.fill(done, true)));
        if !chain.failed {
            // SAFETY: `self` holds an active reference. The chain is linked and reserved, and the
            // caller keeps what it names valid until `done`.
            unsafe { self.queue.post_send(self.own, first) };
        }
    }

    /// Starts a new epoch, and returns it. Any receive handled from now on sees it or a later one.
    #[inline]
    pub(crate) fn next_epoch(&self) -> u64 {
        self.own.tracker.epoch.fetch_add(1).wrapping_add(1)
    }
}

impl PostGuard<'_, false> {
    /// Posts a receive. `done` gets its completion, possibly before this returns.
    ///
    /// # Safety
    ///
    /// Until `done` is called, `into` must stay valid, and no reference to its bytes may exist.
    #[inline]
    pub(crate) unsafe fn post(
        self,
        into: Sge,
        done: impl FnOnce(&WorkCompletion) + Send + 'static,
    ) {
        let mut sge = into.to_raw();
        let mut wr: bindings::ib_recv_wr = pin_init::zeroed();
        wr.__bindgen_anon_1.wr_cqe = self.reservation.fill(done, false);
        wr.sg_list = &mut sge;
        wr.num_sge = 1;
        let mut bad = null();
        // SAFETY: The QP is valid while `self` holds its active reference, and the caller keeps
        // `into` valid until `done`.
        let errno =
            unsafe { bindings::ibal_helper_ib_post_recv(self.queue.qp.get(), &wr, &mut bad) };
        if errno != 0 {
            self.queue.fail_post(self.own, errno);
        }
    }
}

/// Send-queue entries that are reserved for a later operation.
///
/// Unlike a [`PostGuard`], it holds no active reference, so the queue can stop meanwhile.
///
/// # Invariants
///
/// `queue` has an [`IbalQp`], on whose send queue `requests` entries are reserved.
pub(crate) struct SqReservation {
    pub(super) queue: Arc<QueueInner>,
    pub(super) requests: u32,
}

impl SqReservation {
    pub(crate) fn queue(&self) -> &Arc<QueueInner> {
        &self.queue
    }
}

impl Drop for SqReservation {
    fn drop(&mut self) {
        if let Ok(own) = self.queue.ibal_qp() {
            own.tracker.sq.unreserve(self.requests);
        }
    }
}

/// A [`PostGuard`] that still needs the entries of a [`SqReservation`].
pub(crate) struct SendGuard<'a>(pub(super) PostGuard<'a, true>);

impl<'a> SendGuard<'a> {
    /// # Safety
    ///
    /// `reserved` must be for the same queue, and must not be empty.
    pub(crate) unsafe fn with_reservation(
        mut self,
        mut reserved: SqReservation,
    ) -> PostGuard<'a, true> {
        self.0.reservation.requests = core::mem::take(&mut reserved.requests);
        self.0
    }
}
