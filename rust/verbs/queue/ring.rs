// SPDX-License-Identifier: GPL-2.0

//! The operations in flight on one of our own QPs, each with the closure that completes it.

use super::marker::Marker;
use crate::{
    bindings,
    object::Node,
    sys::{
        active_ref::{ActiveGuard, ActiveRef},
        inline_fn::InlineFn,
        memory::LargeVec,
        read_once::ReadOnce,
    },
    verbs::wr::WorkCompletion,
};
use core::{cell::UnsafeCell, mem::ManuallyDrop};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Release},
        new_spinlock_irq, Arc, SpinLockIrq,
    },
};

const FREE: u32 = 0;
/// A poster is filling the slot, or a completer is emptying it.
const OWNED: u32 = 1;
const POSTED: u32 = 2;
/// The operation has failed, and its closure waits for the queue to stop.
const POSTPONED: u32 = 3;

/// # Invariants
///
/// Whoever moved `state` to `OWNED` has exclusive access to `operation`. While it is `POSTED`,
/// `operation` is filled in and has a detached pass of its ring's `in_flight`. While it is
/// `POSTPONED`, it is filled in and has none.
#[repr(C)]
struct Slot {
    /// First, so that a work completion leads back to the slot.
    cqe: bindings::ib_cqe,
    state: Atomic<u32>,
    operation: UnsafeCell<Operation>,
}

struct Operation {
    /// The work requests that the operation took out of `side.room`.
    requests: u32,
    side: *const Side,
    ring: *const Ring,
    /// Set if the closure sleeps on a failure, and then to the status of that failure.
    postpone: Option<bindings::ib_wc_status>,
    done: InlineFn<WorkCompletion>,
}

// SAFETY: The closures are `Send`, and the pointers lead into the ring that owns the slot.
unsafe impl Send for Slot {}
// SAFETY: By the invariant, `state` hands `operation` from one thread to the next.
unsafe impl Sync for Slot {}

/// The send queue or the receive queue.
///
/// # Invariants
///
/// At least `room` slots are free, beyond those that reservations are about to take.
struct Side {
    room: Atomic<u32>,
    depth: u32,
    /// Where to look for a free slot. Operations complete in order, so it is usually right.
    next: ReadOnce<usize>,
    slots: LargeVec<Slot>,
}

impl Side {
    fn new(depth: u32) -> Result<Self> {
        let mut slots = LargeVec::with_capacity(depth as usize, GFP_KERNEL)?;
        for _ in 0..depth {
            slots.push_within_capacity(Slot {
                cqe: bindings::ib_cqe {
                    done: Some(Slot::completed),
                },
                state: Atomic::new(FREE),
                operation: UnsafeCell::new(Operation {
                    requests: 0,
                    side: core::ptr::null(),
                    ring: core::ptr::null(),
                    postpone: None,
                    done: InlineFn::empty(),
                }),
            })?;
        }
        Ok(Self {
            room: Atomic::new(depth),
            depth,
            next: ReadOnce::new(0),
            slots,
        })
    }

    #[inline]
    fn take_room(&self, requests: u32) -> Result {
        if !(1..=self.depth).contains(&requests) {
            return Err(ENOSPC);
        }
        let mut room = self.depth;
        loop {
            let left = room.checked_sub(requests).ok_or(EAGAIN)?;
            match self.room.cmpxchg(room, left, Acquire) {
                Ok(_) => return Ok(()),
                Err(actual) => room = actual,
            }
        }
    }

    /// The caller has taken room, so by the invariant the search ends.
    #[inline]
    fn take_slot(&self) -> &Slot {
        let mut index = self.next.get();
        loop {
            let Some(slot) = self.slots.get(index) else {
                index = 0;
                continue;
            };
            index += 1;
            if slot.state.cmpxchg(FREE, OWNED, Acquire).is_ok() {
                self.next.set(index);
                return slot;
            }
        }
    }
}

impl Slot {
    /// # Safety
    ///
    /// `wc` is a valid completion whose `wr_cqe` is that of a slot in a ring that is allocated.
    unsafe extern "C" fn completed(_cq: *mut bindings::ib_cq, wc: *mut bindings::ib_wc) {
        // SAFETY: By this function's contract; `cqe` is the slot's first field.
        let (slot, completion) = unsafe {
            (
                &*(*wc).__bindgen_anon_1.wr_cqe.cast::<Self>(),
                WorkCompletion::from_raw(wc),
            )
        };
        slot.complete(completion);
    }

    /// Runs the closure, unless somebody else has.
    #[inline]
    fn complete(&self, completion: &WorkCompletion) {
        if self.state.cmpxchg(POSTED, OWNED, Acquire).is_err() {
            return;
        }
        let operation = self.operation.get();
        // SAFETY: The slot is ours and was posted, so its pointers lead into its ring.
        let (requests, side, ring) = unsafe {
            (
                (*operation).requests,
                &*(*operation).side,
                &*(*operation).ring,
            )
        };
        // SAFETY: A posted slot has a detached pass. Dropping it is the last use of the ring.
        let _guard = unsafe { ring.in_flight.reattach() };
        if completion.0.status != bindings::IB_WC_SUCCESS {
            if core::ptr::eq(side, &ring.send) {
                ring.send_failed.set(true);
            }
            // SAFETY: The slot is ours.
            if let Some(status) = unsafe { &mut (*operation).postpone } {
                *status = completion.0.status;
                self.state.store(POSTPONED, Release);
                return ring.queue.destroy_async();
            }
        }
        // The room comes back before the closure runs, so that the closure can post again.
        let vacated = || {
            self.state.store(FREE, Release);
            side.room.fetch_add(requests, Full);
        };
        // SAFETY: The slot is ours until `vacated` frees it.
        unsafe { InlineFn::run(&raw mut (*operation).done, completion, &vacated) };
    }
}

#[pin_data]
pub(crate) struct Ring {
    pub(super) queue: Arc<Node>,
    /// Orders the handlers of receives against registrations, whose keys repeat.
    pub(super) epoch: Atomic<u64>,
    send: Side,
    recv: Side,
    /// Each operation is inside from its reservation until its closure has returned.
    #[pin]
    pub(super) in_flight: ActiveRef,
    /// Exact once `in_flight` has drained.
    pub(super) send_failed: ReadOnce<bool>,
    #[pin]
    pub(super) marker: Marker,
    #[pin]
    pub(crate) next_parked: SpinLockIrq<Option<Arc<Ring>>>,
}

impl Ring {
    pub(super) fn new(queue: Arc<Node>, send_depth: u32, recv_depth: u32) -> Result<Arc<Self>> {
        let ring = try_pin_init!(Self {
            queue,
            epoch: Atomic::new(0),
            send: Side::new(send_depth)?,
            recv: Side::new(recv_depth)?,
            in_flight <- ActiveRef::new(),
            send_failed: ReadOnce::new(false),
            marker <- Marker::new(),
            next_parked <- new_spinlock_irq!(None),
        });
        Arc::pin_init(ring, GFP_KERNEL)
    }

    pub(super) fn depths(&self) -> (u32, u32) {
        (self.send.depth, self.recv.depth)
    }

    /// Fails with `EAGAIN` while there is no room, and `ENOSPC` if there never will be.
    #[inline]
    pub(super) fn reserve_send(&self, requests: u32) -> Result<Reservation<'_>> {
        self.reserve(&self.send, requests)
    }

    #[inline]
    pub(super) fn reserve_recv(&self) -> Result<Reservation<'_>> {
        self.reserve(&self.recv, 1)
    }

    /// The caller must give the reservation room before it is filled.
    pub(super) fn reserve_no_room(&self) -> Result<Reservation<'_>> {
        Ok(Reservation {
            ring: self,
            side: &self.send,
            requests: 0,
            _guard: self.in_flight.enter()?,
        })
    }

    pub(super) fn return_send_room(&self, requests: u32) {
        self.send.room.fetch_add(requests, Full);
    }

    #[inline]
    fn reserve<'a>(&'a self, side: &'a Side, requests: u32) -> Result<Reservation<'a>> {
        let guard = self.in_flight.enter()?;
        side.take_room(requests)?;
        Ok(Reservation {
            ring: self,
            side,
            requests,
            _guard: guard,
        })
    }

    /// Completes, as flushed, whatever the device has not.
    ///
    /// # Safety
    ///
    /// The QP is destroyed, so the device no longer uses any operation's memory.
    pub(super) unsafe fn cancel_all(&self) {
        for slot in self.slots() {
            slot.complete(&WorkCompletion::flushed());
        }
    }

    /// Leaks the operations that the device still has, and returns how many they are.
    pub(super) fn abandon_all(&self) -> u64 {
        let mut count = 0;
        for slot in self.slots() {
            // The slot stays owned for good, so a late completion does nothing.
            if slot.state.cmpxchg(POSTED, OWNED, Acquire).is_ok() {
                // SAFETY: A posted slot has a detached pass.
                drop(unsafe { self.in_flight.reattach() });
                count += 1;
            }
        }
        count
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        Iterator::chain(self.send.slots.iter(), &self.recv.slots)
    }

    /// Runs the closures that waited for the queue to stop, once `in_flight` has drained. Sleeps.
    pub(super) fn run_postponed(&self) {
        for slot in &self.send.slots {
            if slot.state.cmpxchg(POSTPONED, OWNED, Acquire).is_err() {
                continue;
            }
            let operation = slot.operation.get();
            // SAFETY: The slot is ours.
            let status = unsafe { (*operation).postpone };
            let failure = status.map_or_else(WorkCompletion::flushed, WorkCompletion::with_status);
            // SAFETY: The slot stays ours.
            unsafe { InlineFn::run(&raw mut (*operation).done, &failure, &|| ()) };
        }
    }
}

/// Room for one operation. Dropping it gives the room back.
pub(super) struct Reservation<'a> {
    ring: &'a Ring,
    side: &'a Side,
    pub(super) requests: u32,
    _guard: ActiveGuard<'a>,
}

impl Reservation<'_> {
    /// Stores `done`, and returns the `wr_cqe` for the operation's last work request.
    ///
    /// With `postpone`, a failure tears the queue down, and is left to [`Ring::run_postponed`].
    #[inline]
    pub(super) fn fill(
        self,
        done: impl FnOnce(&WorkCompletion) + Send + 'static,
        postpone: bool,
    ) -> *mut bindings::ib_cqe {
        // The room and the pass now belong to the slot.
        let this = ManuallyDrop::new(self);
        let slot = this.side.take_slot();
        // SAFETY: `take_slot` made the slot ours.
        let operation = unsafe { &mut *slot.operation.get() };
        operation.requests = this.requests;
        operation.side = this.side;
        operation.ring = this.ring;
        operation.postpone = postpone.then_some(bindings::IB_WC_SUCCESS);
        operation.done.put(done);
        // INVARIANT: The operation is filled in, and `_guard` is never dropped.
        slot.state.store(POSTED, Release);
        core::ptr::from_ref(slot).cast_mut().cast()
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.side.room.fetch_add(self.requests, Full);
    }
}
