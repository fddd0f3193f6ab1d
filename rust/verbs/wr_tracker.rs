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

use super::wr::WorkCompletion;
use crate::{
    bindings,
    object::Node,
    sys::{ActiveGuard, ActiveRef, InlineAtomic, InlineFn, LargeVec, ReadOnce},
};
use core::{cell::UnsafeCell, mem::ManuallyDrop};
use drain::DrainWr;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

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
#[repr(C)]
struct WrSlot {
    /// Must be first: `wr_cqe` is cast to the slot.
    cqe: bindings::ib_cqe,
    state: InlineAtomic<u32>,
    operation: UnsafeCell<Operation>,
}

struct Operation {
    /// The number of WRs to return to `wq.avail`.
    requests: u32,
    wq: *const WorkQueue,
    tracker: *const WrTracker,
    /// `Some` if the closure may sleep on failure, and so must be deferred. A failure stores its
    /// status here.
    defer_error: Option<bindings::ib_wc_status>,
    done: InlineFn<WorkCompletion>,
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
                cqe: bindings::ib_cqe {
                    done: Some(WrSlot::completed),
                },
                state: InlineAtomic::new(FREE),
                operation: UnsafeCell::new(Operation {
                    requests: 0,
                    wq: core::ptr::null(),
                    tracker: core::ptr::null(),
                    defer_error: None,
                    done: InlineFn::empty(),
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
        if !(1..=self.depth).contains(&requests) {
            return Err(ENOSPC);
        }
        let mut avail = self.avail.read();
        loop {
            let left = avail.checked_sub(requests).ok_or(EAGAIN)?;
            match self.avail.cmpxchg(avail, left) {
                Ok(_) => return Ok(()),
                Err(actual) => avail = actual,
            }
        }
    }

    #[inline]
    pub(super) fn unreserve(&self, requests: u32) {
        self.avail.fetch_add(requests);
    }

    /// Takes a free slot. The caller must have reserved at least one WR, which guarantees that
    /// there is one.
    #[inline]
    fn take_slot(&self) -> &WrSlot {
        let mut index = self.next.get();
        loop {
            let Some(slot) = self.slots.get(index) else {
                index = 0;
                continue;
            };
            index += 1;
            if slot.state.cmpxchg(FREE, OWNED).is_ok() {
                self.next.set(index);
                return slot;
            }
        }
    }
}

impl WrSlot {
    /// # Safety
    ///
    /// `wc` must be a valid completion whose `wr_cqe` is the `cqe` of a slot that is still
    /// allocated.
    unsafe extern "C" fn completed(_cq: *mut bindings::ib_cq, wc: *mut bindings::ib_wc) {
        // SAFETY: `wc` is valid, and `wr_cqe` points to the first field of a live `repr(C)` slot.
        let slot = unsafe { &*(*wc).__bindgen_anon_1.wr_cqe.cast::<Self>() };
        // SAFETY: The core keeps `wc` valid and unchanged during the handler.
        slot.complete(unsafe { WorkCompletion::from_raw(wc) });
    }

    /// Runs or defers the closure. Does nothing unless the slot is `POSTED`.
    #[inline(always)]
    fn complete(&self, completion: &WorkCompletion) {
        if self.state.cmpxchg(POSTED, OWNED).is_err() {
            return;
        }
        let operation = self.operation.get();
        // SAFETY: This thread moved the slot to `OWNED`, so it has exclusive access.
        let requests = unsafe { (*operation).requests };
        // SAFETY: `fill` pointed both into the tracker that contains this slot.
        let (wq, tracker) = unsafe { (&*(*operation).wq, &*(*operation).tracker) };
        // SAFETY: The slot was `POSTED`, so it owned a detached reference. Dropping the guard is
        // the last access to the tracker.
        let _guard = unsafe { tracker.in_flight.reattach() };
        if completion.0.status != bindings::IB_WC_SUCCESS {
            if core::ptr::eq(wq, &tracker.sq) {
                tracker.send_failed.set(true);
            }
            // SAFETY: The slot is still `OWNED` by this thread.
            if let Some(status) = unsafe { &mut (*operation).defer_error } {
                *status = completion.0.status;
                self.state.set_release(DEFERRED);
                return tracker.queue.destroy_async();
            }
        }
        // Return the WRs before the closure runs, so that it can post again.
        let free_slot = || {
            self.state.set_release(FREE);
            wq.unreserve(requests);
        };
        // SAFETY: The slot is `OWNED` by this thread until `free_slot` is called.
        unsafe { InlineFn::run(&raw mut (*operation).done, completion, &free_slot) };
    }
}

/// The operations in flight on one QP.
#[pin_data]
pub(super) struct WrTracker {
    /// The queue's node.
    pub(super) queue: Arc<Node>,
    /// Orders receive handlers against registrations, since rkeys repeat.
    pub(super) epoch: InlineAtomic<u64>,
    pub(super) sq: WorkQueue,
    pub(super) rq: WorkQueue,
    /// Each operation holds a reference from its reservation until its closure has returned.
    #[pin]
    pub(super) in_flight: ActiveRef,
    /// A send-queue operation has failed. Read it only after `in_flight` has drained.
    pub(super) send_failed: ReadOnce<bool>,
    #[pin]
    pub(super) drain_wr: DrainWr,
    /// The link in the CQ's list of undrained trackers.
    #[pin]
    pub(super) next_undrained: SpinLockIrq<Option<Arc<WrTracker>>>,
}

impl WrTracker {
    pub(super) fn new(queue: Arc<Node>, send_depth: u32, recv_depth: u32) -> Result<Arc<Self>> {
        let tracker = try_pin_init!(Self {
            queue,
            epoch: InlineAtomic::new(0),
            sq: WorkQueue::new(send_depth)?,
            rq: WorkQueue::new(recv_depth)?,
            in_flight <- ActiveRef::new(),
            send_failed: ReadOnce::new(false),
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
    /// The QP must be destroyed, so that the device cannot access the memory of any operation.
    pub(super) unsafe fn cancel_all(&self) {
        for slot in self.slots() {
            slot.complete(&WorkCompletion::with_status(bindings::IB_WC_WR_FLUSH_ERR));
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
            let operation = slot.operation.get();
            // SAFETY: This thread moved the slot to `OWNED`, so it has exclusive access.
            let status = unsafe { (*operation).defer_error };
            let wc = WorkCompletion::with_status(status.unwrap_or(bindings::IB_WC_WR_FLUSH_ERR));
            // SAFETY: The slot stays `OWNED` by this thread forever.
            unsafe { InlineFn::run(&raw mut (*operation).done, &wc, &|| ()) };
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
    /// Stores `done`, and returns the `wr_cqe` for the operation's last work request.
    ///
    /// With `defer_error`, a failure tears the queue down, and [`WrTracker::run_deferred`] calls
    /// `done`.
    #[inline]
    pub(super) fn fill(
        self,
        done: impl FnOnce(&WorkCompletion) + Send + 'static,
        defer_error: bool,
    ) -> *mut bindings::ib_cqe {
        // The slot takes over the WRs and the active reference.
        let this = ManuallyDrop::new(self);
        let slot = this.wq.take_slot();
        // SAFETY: `take_slot` moved the slot to `OWNED`, so this thread has exclusive access.
        let operation = unsafe { &mut *slot.operation.get() };
        operation.requests = this.requests;
        operation.wq = this.wq;
        operation.tracker = this.tracker;
        operation.defer_error = defer_error.then_some(bindings::IB_WC_SUCCESS);
        operation.done.put(done);
        // INVARIANT: The operation is filled in, and `_guard` is never dropped.
        slot.state.set_release(POSTED);
        core::ptr::from_ref(slot).cast_mut().cast()
    }
}

impl Drop for WrReservation<'_> {
    fn drop(&mut self) {
        self.wq.unreserve(self.requests);
    }
}
