// SPDX-License-Identifier: GPL-2.0

//! Posting to a QP that ibal owns.
//!
//! Posting has two steps, so that the caller can prepare its memory in between. First
//! [`QueueInner::reserve_send`] or [`QueueInner::reserve_recv`] returns a [`PostGuard`], or fails
//! with no effect. Then the guard posts the operation, which cannot fail.

use super::{IbalQp, QueueInner};
use crate::{
    bindings,
    sys::{cold_path, ActiveGuard},
    verbs::{
        queue::received::Received,
        wr::{post_recv, post_recv_with, SendWr, Sge, WorkCompletion, MAX_SGES},
        wr_tracker::{OnFailure, WrReservation, WrTracker},
    },
};
use core::{convert::identity, mem::MaybeUninit};
use kernel::{prelude::*, sync::Arc};

/// The most requests per doorbell. A longer chain takes several, but still has one completion.
const BATCH: usize = 10;

/// The unposted requests of an operation. It lets a chain of any length be built on the stack.
///
/// # Invariants
///
/// The first `len` elements of `requests` are initialised, and `len` is at most `BATCH`. Each
/// points to the next, and may point into `sges`, so the chain must not move once it has any.
pub(crate) struct WrChain {
    len: usize,
    sges_used: usize,
    /// Later requests must wait for the reads and atomic operations before them.
    fence: bool,
    /// Posting an earlier batch failed, so the rest must not be posted.
    failed: bool,
    requests: MaybeUninit<[SendWr; BATCH]>,
    sges: MaybeUninit<[Sge; MAX_SGES]>,
}

impl WrChain {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        // A constant would be written as a whole, with a `memset()` of the requests.
        let mut chain = MaybeUninit::<Self>::uninit();
        // SAFETY: The fields are within `chain`, and the arrays may stay uninitialised.
        unsafe {
            (&raw mut (*chain.as_mut_ptr()).len).write(0);
            (&raw mut (*chain.as_mut_ptr()).sges_used).write(0);
            (&raw mut (*chain.as_mut_ptr()).fence).write(false);
            (&raw mut (*chain.as_mut_ptr()).failed).write(false);
            chain.assume_init()
        }
    }

    /// Makes each later request wait for the reads and atomic operations before it. One fence would
    /// not do: some drivers ignore it on a registration.
    #[inline(always)]
    pub(crate) fn fence(&mut self) {
        self.fence = true;
    }

    /// Ends the batch, whose last request is signalled if there is a `cqe`. Returns its first.
    ///
    /// # Safety
    ///
    /// The batch must not be empty.
    #[inline(always)]
    unsafe fn end(&mut self, cqe: Option<*mut bindings::ib_cqe>) -> *mut bindings::ib_send_wr {
        let first = self.requests.as_mut_ptr().cast::<SendWr>();
        // SAFETY: The first `len` elements are initialised, and that is at least one.
        unsafe { (*first.add(self.len.wrapping_sub(1))).end_chain(cqe) };
        first.cast()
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
        let first = SendWr::link(chain, Some(self.reservation.fill(done, OnFailure::Call)));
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
    pub(crate) unsafe fn push(&self, chain: &mut WrChain, mut request: SendWr) {
        if chain.len == BATCH {
            // SAFETY: The batch has requests, each pushed under the same requirements.
            unsafe { self.post_batch(chain) };
        }
        let slot = chain
            .requests
            .as_mut_ptr()
            .cast::<SendWr>()
            .wrapping_add(chain.len);
        // siw refuses a fenced read. iWARP has no atomic operations, and keeps reads in order.
        let fence = chain.fence && !(self.own.caps.iwarp && request.is_read());
        let unsignalled = self.own.tracker.unsignalled_cqe();
        // SAFETY: The batch is not full, so the slot is within `requests`.
        unsafe {
            slot.write(request.fenced(fence));
            (*slot).link_to(slot.add(1), unsignalled);
        }
        // INVARIANT: The request was just written.
        chain.len = chain.len.wrapping_add(1);
    }

    /// Call this between two requests of a chain. On rxe, it stands in for [`WrChain::fence`].
    ///
    /// # Safety
    ///
    /// The caller must end the chain with [`PostGuard::post_chain`], and must have reserved an entry
    /// for the request before this call.
    #[inline(always)]
    pub(crate) unsafe fn separate(&self, chain: &mut WrChain) {
        if let Some(fence_mr) = chain.fence.then(|| self.own.fence_mr.as_ref()).flatten() {
            chain.fence = false;
            // SAFETY: The QP has room for one such request for each entry, and the MR outlives it.
            unsafe { self.push(chain, fence_mr.request()) };
        }
    }

    /// Like [`PostGuard::push`], and gives `request` the first `count` SGEs that `list` yields.
    ///
    /// # Safety
    ///
    /// As for [`PostGuard::push`]. The QP must allow `count` SGEs, and `list` must yield that many.
    #[inline(always)]
    pub(crate) unsafe fn push_with_sges(
        &self,
        chain: &mut WrChain,
        request: SendWr,
        count: usize,
        list: impl FnOnce(&mut dyn FnMut(Sge)),
    ) {
        let count = count.min(MAX_SGES);
        if chain.len == BATCH || count > MAX_SGES.wrapping_sub(chain.sges_used) {
            // SAFETY: The batch has requests, each pushed under the same requirements.
            unsafe { self.post_batch(chain) };
        }
        let first = chain
            .sges
            .as_mut_ptr()
            .cast::<Sge>()
            .wrapping_add(chain.sges_used);
        let mut len = 0;
        list(&mut |sge| {
            if len < count {
                // SAFETY: `sges` has room for `count` more from `first` on.
                unsafe { first.add(len).write(sge) };
                len += 1;
            }
        });
        chain.sges_used = chain.sges_used.wrapping_add(len);
        // SAFETY: That many were just written. They stay in place until the batch is posted.
        unsafe {
            self.push(
                chain,
                request.with_sges(core::slice::from_raw_parts(first, len)),
            )
        };
    }

    /// # Safety
    ///
    /// `chain` must have requests, which meet the requirements of [`PostGuard::push`].
    #[inline(always)]
    unsafe fn post_batch(&self, chain: &mut WrChain) {
        cold_path();
        // SAFETY: The batch is not empty.
        let first = unsafe { chain.end(None) };
        // SAFETY: `self` holds an active reference. The requests are linked and reserved, and what
        // they name stays valid until the chain completes.
        chain.failed = chain.failed || !unsafe { self.queue.post_send(self.own, first) };
        (chain.len, chain.sges_used) = (0, 0);
    }

    /// Posts the rest of `chain`, like [`PostGuard::post`]. If an earlier request fails, `done`
    /// gets its status.
    ///
    /// # Safety
    ///
    /// `chain` must not be empty, and all the requests that were pushed to it must meet the
    /// requirements of [`PostGuard::post`].
    #[inline(always)]
    pub(crate) unsafe fn post_chain(
        self,
        chain: &mut WrChain,
        on_failure: OnFailure,
        done: impl FnOnce(&WorkCompletion) + Send + 'static,
    ) {
        // SAFETY: A push leaves its request in the batch, so that is not empty.
        let first = unsafe { chain.end(Some(self.reservation.fill(done, on_failure))) };
        if !chain.failed {
            // SAFETY: `self` holds an active reference. The chain is linked and reserved, and the
            // caller keeps what it names valid until `done`.
            unsafe { self.queue.post_send(self.own, first) };
        }
    }

    /// Takes `requests` of the reserved entries away from this operation, for a later one.
    ///
    /// # Safety
    ///
    /// `queue` must be this guard's, and the operation must keep at least one entry.
    #[inline]
    pub(crate) unsafe fn split(&mut self, queue: &Arc<QueueInner>, requests: u32) -> SqReservation {
        self.reservation.requests = self.reservation.requests.wrapping_sub(requests);
        // INVARIANT: That many entries are reserved, and the guard no longer owns them.
        SqReservation {
            queue: queue.clone(),
            requests,
        }
    }

    /// Starts a new epoch, and returns it. Any receive handled from now on sees it or a later one.
    #[inline]
    pub(crate) fn next_epoch(&self) -> u64 {
        self.own.tracker.epoch.fetch_add(1).wrapping_add(1)
    }
}

impl PostGuard<'_, false> {
    #[inline]
    pub(crate) fn max_sges(&self) -> u32 {
        self.own.caps.recv_sges
    }

    /// Posts a receive. `done` gets its completion, possibly before this returns.
    ///
    /// # Safety
    ///
    /// The QP must allow that many `sges`. Until `done` is called, they must stay valid, and no
    /// reference to their bytes may exist.
    #[inline(always)]
    pub(crate) unsafe fn post(
        self,
        sges: &[Sge],
        done: impl FnOnce(&WorkCompletion) + Send + 'static,
    ) {
        let cqe = self.reservation.fill(done, OnFailure::Call);
        // SAFETY: The QP is valid while `self` holds its active reference, and the caller keeps
        // the SGEs valid until `done`.
        let errno = post_recv_with(sges, cqe, |wr, bad| unsafe {
            post_recv(self.queue.qp.get(), wr, bad)
        });
        if errno != 0 {
            self.queue.fail_post(self.own, errno);
        }
    }

    /// Like [`PostGuard::post`], for a closure that takes a [`Received`].
    ///
    /// # Safety
    ///
    /// As for [`PostGuard::post`].
    #[inline(always)]
    pub(crate) unsafe fn receive(
        self,
        sges: &[Sge],
        done: impl FnOnce(Result<Received>) + Send + 'static,
    ) {
        // SAFETY: The closure is stored in this tracker, which is allocated whenever that runs.
        let tracker: &'static WrTracker = unsafe { &*Arc::as_ptr(&self.own.tracker) };
        let done = identity(
            #[inline(always)]
            move |wc: &WorkCompletion| done(wc.status().map(|()| Received::new(wc, tracker))),
        );
        // SAFETY: The QP allows the SGEs, and the caller keeps them valid until `done`.
        unsafe { self.post(sges, done) };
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
    #[inline]
    pub(crate) fn queue(&self) -> &Arc<QueueInner> {
        &self.queue
    }
}

impl Drop for SqReservation {
    #[inline]
    fn drop(&mut self) {
        if let (1.., Ok(own)) = (self.requests, self.queue.ibal_qp()) {
            own.tracker.sq.unreserve(self.requests);
        }
    }
}

/// A [`PostGuard`] that has no entries yet.
pub(crate) struct SendGuard<'a>(pub(super) PostGuard<'a, true>);

impl<'a> SendGuard<'a> {
    #[inline]
    pub(crate) fn qp(&self) -> &'a IbalQp {
        self.0.own
    }

    /// Reserves entries for `requests`, once. Fails with `EAGAIN` while the queue is full, or
    /// `ENOSPC` if they can never fit.
    #[inline]
    pub(crate) fn reserve(&mut self, requests: u32) -> Result {
        self.0.reservation.reserve(requests)
    }

    /// # Safety
    ///
    /// [`SendGuard::reserve`] must have succeeded.
    #[inline]
    pub(crate) unsafe fn reserved(self) -> PostGuard<'a, true> {
        self.0
    }

    /// # Safety
    ///
    /// `reserved` must be for the same queue, and must not be empty.
    #[inline(always)]
    pub(crate) unsafe fn with_reservation(
        mut self,
        mut reserved: SqReservation,
    ) -> PostGuard<'a, true> {
        self.0.reservation.requests = core::mem::take(&mut reserved.requests);
        self.0
    }
}
