// SPDX-License-Identifier: GPL-2.0

//! Tracks the operations in flight on a QP that ibal owns.
//!
//! An operation is one receive, or a chain of send work requests (WRs) whose last is signalled.
//! [`WrTracker::reserve`] accounts for its WRs, and [`WrReservation::fill`] stores its closure in a
//! preallocated slot, whose `ib_cqe` goes into the last WR. Neither allocates or takes a lock.
//!
//! ```text
//! FREE -> OWNED -> POSTED -> OWNED -> FREE        the closure runs
//!                            OWNED -> DEFERRED    it runs once the QP is destroyed
//! ```
//!
//! Completions point into the tracker, so it must stay allocated until its CQ has none of them
//! left.

mod drain;
mod failure;

pub(super) use failure::QpType;

use super::{end_reason::EndReason, wr::WorkCompletion};
use crate::{
    bindings,
    object::Node,
    sys::{
        cold_path, ActiveGuard, ActiveRef, ClosureBuf, Completion, InlineAtomic, LargeVec, ReadOnce,
    },
};
use core::{
    cell::UnsafeCell,
    mem::ManuallyDrop,
    ptr::{from_ref, null, null_mut},
};
use drain::DrainWr;
use failure::UnsignalledCqe;
use kernel::{
    io::poll::read_poll_timeout,
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
    time::Delta,
};

/// An estimate of a provider's memory for each work request, including its rounding of the depth.
pub(super) const ENTRY_BYTES: usize = 512;

// The values of `WrSlot::state`.
const FREE: u32 = 0;
/// One thread is filling or emptying the slot.
const OWNED: u32 = 1;
const POSTED: u32 = 2;
/// The operation has failed, and its closure waits for the queue to stop.
const DEFERRED: u32 = 3;

/// # Invariants
///
/// - The thread that moved `state` to `OWNED` has exclusive access to `operation`.
/// - While `POSTED`, `operation` is filled in, and owns a detached active reference on its
///   tracker's `in_flight`.
/// - While `DEFERRED`, it is filled in, and owns no such reference.
/// - `cqe` is [`WrSlot::completed`] for the type of the closure that was filled in last.
#[repr(C)]
struct WrSlot {
    /// An `ib_cqe`. It must be first: `wr_cqe` is cast to the slot.
    cqe: ReadOnce<*mut ()>,
    state: InlineAtomic<u32>,
    operation: UnsafeCell<Operation>,
}

static_assert!(size_of::<bindings::ib_cqe>() == size_of::<*mut ()>());

struct Operation {
    /// The number of WRs to return to `wq.avail`.
    requests: u32,
    wq: *const WorkQueue,
    tracker: *const WrTracker,
    /// `Some` if the closure may sleep on failure, and so must be deferred. A failure stores its
    /// status here.
    defer_error: Option<bindings::ib_wc_status>,
    /// The ULP's 64 bytes, and the memory and mappings of a chain.
    done: ClosureBuf<32>,
}

// SAFETY: The closure is `Send`, and the pointers point into the tracker that owns the slot.
unsafe impl Send for WrSlot {}
// SAFETY: Only the thread that moved `state` to `OWNED` accesses `operation`, and `state` passes it
// on with release and acquire ordering.
unsafe impl Sync for WrSlot {}

/// The accounting and the slots of a send queue or a receive queue.
///
/// # Invariants
///
/// At least `avail` slots are free, in addition to one for each [`WrReservation`] that has WRs.
pub(super) struct WorkQueue {
    avail: InlineAtomic<u32>,
    pub(super) depth: u32,
    /// Where to look for a free slot. Operations complete in order, so it is usually right.
    next: ReadOnce<usize>,
    slots: LargeVec<WrSlot>,
}

impl WorkQueue {
    fn new(depth: u32) -> Result<Self> {
        let mut slots = LargeVec::with_capacity(depth as usize, GFP_KERNEL)?;
        for _ in 0..depth {
            slots.push_within_capacity(WrSlot {
                cqe: ReadOnce::new(null_mut()),
                state: InlineAtomic::new(FREE),
                operation: UnsafeCell::new(Operation {
                    requests: 0,
                    wq: null(),
                    tracker: null(),
                    defer_error: None,
                    done: ClosureBuf::new(),
                }),
            })?;
        }
        Ok(Self {
            avail: InlineAtomic::new(depth),
            depth,
            next: ReadOnce::new(0),
            slots,
        })
    }

    #[inline]
    fn reserve(&self, requests: u32) -> Result {
        if requests == 0 {
            return Err(ENOSPC);
        }
        let mut avail = self.avail.read();
        loop {
            let Some(left) = avail.checked_sub(requests) else {
                cold_path();
                return Err(if requests > self.depth {
                    ENOSPC
                } else {
                    EAGAIN
                });
            };
            match self.avail.cmpxchg(avail, left) {
                Ok(_) => return Ok(()),
                Err(actual) => avail = actual,
            }
            cold_path();
        }
    }

    #[inline]
    pub(super) fn unreserve(&self, requests: u32) {
        self.avail.fetch_add(requests);
    }

    /// Returns whether every operation has completed within `msecs`. Sleeps.
    pub(super) fn wait_until_idle(&self, msecs: u32) -> bool {
        let (step, limit) = (Delta::from_millis(1), Delta::from_millis(msecs.into()));
        let avail = || Ok(self.avail.read());
        read_poll_timeout(avail, |&avail| avail == self.depth, step, limit).is_ok()
    }

    /// Takes a free slot. The caller must have reserved at least one WR, which guarantees that
    /// there is one.
    #[inline]
    fn take_slot(&self) -> &WrSlot {
        let mut index = self.next.get();
        loop {
            let Some(slot) = self.slots.get(index) else {
                cold_path();
                index = 0;
                continue;
            };
            index += 1;
            if slot.state.cmpxchg(FREE, OWNED).is_ok() {
                self.next.set(index);
                return slot;
            }
            cold_path();
        }
    }
}

impl WrSlot {
    /// The handler of a slot whose closure is an `F`. This is the closure's only caller, so that it
    /// is inlined, and a ULP has one copy of it.
    ///
    /// # Safety
    ///
    /// `wc` must be a valid completion whose `wr_cqe` is the `cqe` of a slot that is still
    /// allocated. `cq` must be null only in the call from [`WrSlot::report`].
    unsafe extern "C" fn completed<F: FnOnce(&WorkCompletion)>(
        cq: *mut bindings::ib_cq,
        wc: *mut bindings::ib_wc,
    ) {
        // SAFETY: The caller keeps `wc` valid and unchanged during the handler.
        let wc = unsafe { WorkCompletion::from_raw(wc) };
        // SAFETY: `wr_cqe` points to the first field of a live `repr(C)` slot.
        let slot = unsafe { &*wc.cqe().cast::<Self>() };
        let mut _guard = None;
        if !cq.is_null() {
            // A failure can be reported twice, and so belong to an earlier closure of another type.
            if wc.0.status != bindings::IB_WC_SUCCESS {
                return slot.fail(wc.0.status, Some(wc));
            }
            if slot.state.cmpxchg(POSTED, OWNED).is_err() {
                return;
            }
            // SAFETY: The slot is ours, and was `POSTED`, so it owned a detached reference on the
            // tracker that contains it. Dropping the guard is the last access to that.
            _guard = Some(unsafe { (*(*slot.operation.get()).tracker).in_flight.reattach() });
        }
        // SAFETY: This thread moved the slot to `OWNED`, so it has exclusive access.
        let operation = unsafe { &*slot.operation.get() };
        // SAFETY: `fill` pointed it into the tracker that contains this slot.
        let (wq, requests) = (unsafe { &*operation.wq }, operation.requests);
        // SAFETY: This is the handler that `fill` set with the closure: `report` has just read it,
        // and an operation succeeds once, before its slot is refilled.
        let done = unsafe { operation.done.read::<F>() };
        // Return the WRs before the closure runs, so that it can post again.
        slot.state.set_release(FREE);
        wq.unreserve(requests);
        done(wc);
    }

    /// Frees the slot, and runs its closure with the failure `status` on `qp`.
    ///
    /// # Safety
    ///
    /// The slot must be filled in, and this thread must have moved it to `OWNED`.
    unsafe fn report(&self, status: bindings::ib_wc_status, qp: *mut bindings::ib_qp) {
        let cqe = from_ref(self).cast_mut().cast::<bindings::ib_cqe>();
        let mut wc = WorkCompletion::with_status(status).0;
        (wc.qp, wc.__bindgen_anon_1.wr_cqe) = (qp, cqe);
        // SAFETY: The slot starts with an `ib_cqe`, which only its owner changes.
        if let Some(completed) = unsafe { (*cqe).done } {
            // SAFETY: `wc` names this slot, which this thread owns.
            unsafe { completed(null_mut(), &mut wc) };
        }
    }

    /// Runs or defers the closure of a failed operation. Does nothing unless the slot is `POSTED`.
    #[cold]
    fn fail(&self, mut status: bindings::ib_wc_status, wc: Option<&WorkCompletion>) {
        if self.state.cmpxchg(POSTED, OWNED).is_err() {
            return;
        }
        let operation = self.operation.get();
        // SAFETY: This thread moved the slot to `OWNED`, so it has exclusive access. `fill` pointed
        // both into the tracker that contains the slot.
        let (wq, tracker) = unsafe { (&*(*operation).wq, &*(*operation).tracker) };
        // SAFETY: The slot was `POSTED`, so it owned a detached reference. Dropping the guard is
        // the last access to the tracker.
        let _guard = unsafe { tracker.in_flight.reattach() };
        if core::ptr::eq(wq, &tracker.sq) {
            status = tracker.send_failed(status);
        } else {
            tracker.recv_failed(status);
        }
        // SAFETY: The slot is still `OWNED` by this thread.
        if let Some(deferred) = unsafe { &mut (*operation).defer_error } {
            *deferred = status;
            self.state.set_release(DEFERRED);
            return tracker.queue.destroy_async();
        }
        // SAFETY: The slot was `POSTED`, and so is filled in. This thread still owns it.
        unsafe { self.report(status, wc.map_or(null_mut(), |wc| wc.0.qp)) };
    }
}

/// When the closure of a failed operation runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnFailure {
    /// With its completion.
    Call,
    /// Once the QP is destroyed, in a context that may sleep.
    Defer,
}

/// The operations in flight on one QP or SRQ. It is a QP's `qp_context`.
#[repr(C)]
#[pin_data]
pub(super) struct WrTracker {
    /// Must be first: `wr_cqe` is cast to the tracker.
    unsignalled: UnsignalledCqe,
    /// The queue's node.
    pub(super) queue: Arc<Node>,
    /// A copy of that node's ID, for receive handlers.
    pub(super) queue_id: u64,
    pub(super) number: ReadOnce<u32>,
    pub(super) qp_type: QpType,
    /// The QP is ready to send. Posting a send earlier would fail, and tear the queue down.
    /// Set with release ordering, so that a poster also sees the driver's state of the QP.
    pub(super) can_send: InlineAtomic<bool>,
    /// Orders receive handlers against registrations, since rkeys repeat.
    pub(super) epoch: InlineAtomic<u64>,
    pub(super) sq: WorkQueue,
    pub(super) rq: WorkQueue,
    /// Each operation holds a reference from its reservation until its closure has returned.
    #[pin]
    pub(super) in_flight: ActiveRef,
    /// A send-queue operation has failed. Read it only after `in_flight` has drained.
    pub(super) has_failed_send: ReadOnce<bool>,
    /// An operation was flushed while the queue was live.
    pub(super) was_flushed: ReadOnce<bool>,
    #[pin]
    end_reason: SpinLockIrq<Option<EndReason>>,
    /// The QP is in the error state, and takes no more receives from its SRQ.
    #[pin]
    pub(super) last_wqe: Completion,
    #[pin]
    pub(super) drain_wr: DrainWr,
    /// The link in the CQ's list of undrained trackers.
    #[pin]
    pub(super) next_undrained: SpinLockIrq<Option<Arc<WrTracker>>>,
}

impl WrTracker {
    pub(super) fn new(
        queue: Arc<Node>,
        qp_type: QpType,
        send_depth: u32,
        recv_depth: u32,
    ) -> Result<Arc<Self>> {
        let tracker = try_pin_init!(Self {
            unsignalled: UnsignalledCqe::new(),
            queue_id: queue.id(),
            queue,
            number: ReadOnce::new(0),
            qp_type,
            can_send: InlineAtomic::new(false),
            epoch: InlineAtomic::new(0),
            sq: WorkQueue::new(send_depth)?,
            rq: WorkQueue::new(recv_depth)?,
            in_flight <- ActiveRef::new(),
            has_failed_send: ReadOnce::new(false),
            was_flushed: ReadOnce::new(false),
            end_reason <- new_spinlock_irq!(None, "ibal::WrTracker::end_reason"),
            last_wqe <- Completion::new(),
            drain_wr <- DrainWr::new(),
            next_undrained <- new_spinlock_irq!(None),
        });
        Arc::pin_init(tracker, GFP_KERNEL)
    }

    /// A send-queue reservation of no WRs. Set its `requests`, from WRs that were reserved earlier,
    /// before calling [`WrReservation::fill`].
    #[inline]
    pub(super) fn reserve_empty(&self) -> Result<WrReservation<'_>> {
        Ok(WrReservation {
            tracker: self,
            wq: &self.sq,
            requests: 0,
            _guard: self.in_flight.enter()?,
        })
    }

    /// Reserves `requests` entries of `wq`, which is `sq` or `rq`, for one operation.
    ///
    /// Fails with `EAGAIN` while too few are free, and `ENOSPC` if they can never fit.
    #[inline]
    pub(super) fn reserve<'a>(
        &'a self,
        wq: &'a WorkQueue,
        requests: u32,
    ) -> Result<WrReservation<'a>> {
        let guard = self.in_flight.enter()?;
        wq.reserve(requests)?;
        Ok(WrReservation {
            tracker: self,
            wq,
            requests,
            _guard: guard,
        })
    }

    /// Completes every operation that is still posted with `IB_WC_WR_FLUSH_ERR`.
    ///
    /// # Safety
    ///
    /// The QP or SRQ must be destroyed, so that the device cannot access the memory of any operation.
    pub(super) unsafe fn cancel_all(&self) {
        if self.in_flight.users() == 0 {
            return;
        }
        for slot in self.slots() {
            slot.fail(bindings::IB_WC_WR_FLUSH_ERR, None);
        }
    }

    /// Leaks the operations that are still posted, and returns their number.
    pub(super) fn leak_all(&self) -> u64 {
        let mut count = 0;
        for slot in self.slots() {
            // The slot stays `OWNED` forever, so a late completion does nothing.
            if slot.state.cmpxchg(POSTED, OWNED).is_ok() {
                // SAFETY: The slot was `POSTED`, so it owned a detached reference.
                drop(unsafe { self.in_flight.reattach() });
                count += 1;
            }
        }
        count
    }

    fn slots(&self) -> impl Iterator<Item = &WrSlot> {
        Iterator::chain(self.sq.slots.iter(), &self.rq.slots)
    }

    /// Runs the closures of the `DEFERRED` slots. Call it after `in_flight` has drained. Sleeps.
    pub(super) fn run_deferred(&self) {
        for slot in &self.sq.slots {
            if slot.state.cmpxchg(DEFERRED, OWNED).is_err() {
                continue;
            }
            // SAFETY: This thread moved the slot to `OWNED`, so it has exclusive access.
            let status = unsafe { (*slot.operation.get()).defer_error };
            // SAFETY: The slot was `DEFERRED`, and so is filled in. This thread still owns it.
            unsafe { slot.report(status.unwrap_or(bindings::IB_WC_WR_FLUSH_ERR), null_mut()) };
        }
    }
}

/// The reserved WRs of one operation. Dropping it returns them.
pub(super) struct WrReservation<'a> {
    tracker: &'a WrTracker,
    wq: &'a WorkQueue,
    pub(super) requests: u32,
    _guard: ActiveGuard<'a>,
}

impl WrReservation<'_> {
    /// Reserves `requests` WRs for a reservation that is empty. Fails like [`WrTracker::reserve`].
    #[inline]
    pub(super) fn reserve(&mut self, requests: u32) -> Result {
        self.wq.reserve(requests)?;
        self.requests = requests;
        Ok(())
    }

    /// Stores `done`, and returns the `wr_cqe` for the operation's last work request.
    #[inline(always)]
    pub(super) fn fill<F: FnOnce(&WorkCompletion) + Send + 'static>(
        self,
        done: F,
        on_failure: OnFailure,
    ) -> *mut bindings::ib_cqe {
        // The slot takes over the WRs and the active reference.
        let this = ManuallyDrop::new(self);
        let slot = this.wq.take_slot();
        // SAFETY: `take_slot` moved the slot to `OWNED`, so this thread has exclusive access.
        let operation = unsafe { &mut *slot.operation.get() };
        operation.requests = this.requests;
        operation.wq = this.wq;
        operation.tracker = this.tracker;
        operation.defer_error = (on_failure == OnFailure::Defer).then_some(bindings::IB_WC_SUCCESS);
        operation.done.write(done);
        slot.cqe.set(WrSlot::completed::<F> as *mut ());
        // INVARIANT: The operation is filled in, and `_guard` is never dropped.
        slot.state.set_release(POSTED);
        from_ref(slot).cast_mut().cast()
    }
}

impl Drop for WrReservation<'_> {
    #[inline]
    fn drop(&mut self) {
        self.wq.unreserve(self.requests);
    }
}
