// SPDX-License-Identifier: GPL-2.0

//! The thread pools of each client.
//!
//! Without memory a pool has only the threads that it has already. So each client has pools of its
//! own, which no other client's callbacks can use up. They are kept for the next client, since a
//! client's last reference may go in any context, even on one of those threads.

use super::{threads::ThreadPool, work_slots::WorkSlots};
use core::ptr::null_mut;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed},
        Arc,
    },
    types::ScopeGuard,
};

/// Clients beyond this many share.
const MAX_SETS: usize = 64;
/// The set for work that belongs to no client, or that no writeback waits for.
const SHARED: usize = 0;

/// A teardown may wait for a callback, and that for a completion, so none of them share a thread.
struct PoolSet {
    teardown: Arc<ThreadPool>,
    callbacks: Arc<ThreadPool>,
    completions: Pin<KBox<WorkSlots>>,
}

impl PoolSet {
    fn new(index: usize) -> Result<KBox<Self>> {
        let place = KBox::new_uninit(GFP_KERNEL)?;
        let completions = KBox::pin_init(WorkSlots::new(), GFP_KERNEL)?;
        let teardown = ThreadPool::new(c"ibal_teardown", index as u32)?;
        let teardown = ScopeGuard::new_with_data(teardown, |pool| pool.close());
        let callbacks = ThreadPool::new(c"ibal_callback", index as u32)?;
        Ok(place.write(Self {
            teardown: teardown.dismiss(),
            callbacks,
            completions,
        }))
    }
}

impl Drop for PoolSet {
    fn drop(&mut self) {
        self.teardown.close();
        self.callbacks.close();
    }
}

/// # Invariants
///
/// `set` is null or from `KBox::into_raw`. Once set, it changes only in [`close_all`].
struct SetSlot {
    set: Atomic<*mut PoolSet>,
    users: Atomic<usize>,
}

static SLOTS: [SetSlot; MAX_SETS] = [const {
    SetSlot {
        set: Atomic::new(null_mut()),
        users: Atomic::new(0),
    }
}; MAX_SETS];

impl SetSlot {
    fn fill(&self, index: usize) -> Result {
        if self.set.load(Acquire).is_null() {
            let set = KBox::into_raw(PoolSet::new(index)?);
            if self.set.cmpxchg(null_mut(), set, Full).is_err() {
                // SAFETY: The pointer is from a box, and was not published.
                drop(unsafe { KBox::from_raw(set) });
            }
        }
        Ok(())
    }
}

/// The use of one set of pools.
///
/// # Invariants
///
/// The slot is filled, and counts this among its users.
pub(crate) struct ClientThreads(&'static SetSlot);

impl ClientThreads {
    /// Takes a set that no other client has, while there is one. Sleeps; fails with `ENOMEM`.
    pub(crate) fn claim() -> Result<Self> {
        loop {
            let slots = SLOTS.iter().enumerate().skip(SHARED + 1);
            let counted = slots.map(|(index, slot)| (slot.users.load(Relaxed), index, slot));
            let (users, index, slot) = counted.min_by_key(|&(users, ..)| users).ok_or(ENOMEM)?;
            slot.fill(index)?;
            if slot.users.cmpxchg(users, users + 1, Relaxed).is_ok() {
                return Ok(Self(slot));
            }
        }
    }

    /// The set that anybody may use. Any context.
    pub(crate) fn shared() -> Self {
        let slot = &SLOTS[SHARED];
        slot.users.add(1, Relaxed);
        // INVARIANT: `Workqueues` has called `open_shared`.
        Self(slot)
    }

    fn set(&self) -> &'static PoolSet {
        // SAFETY: By the invariant the slot is filled, and it stays so for as long as `Workqueues`.
        unsafe { &*self.0.set.load(Acquire) }
    }

    /// For teardowns in the background.
    pub(crate) fn teardown(&self) -> &'static ThreadPool {
        &self.set().teardown
    }

    /// For callbacks that I/O waits for.
    pub(crate) fn callbacks(&self) -> &'static ThreadPool {
        &self.set().callbacks
    }

    /// For the polling of CQs.
    pub(crate) fn completions(&self) -> &'static WorkSlots {
        &self.set().completions
    }
}

impl Drop for ClientThreads {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Relaxed);
    }
}

pub(super) fn open_shared() -> Result {
    SLOTS[SHARED].fill(SHARED)
}

/// Waits for all tasks, and ends the threads.
///
/// # Safety
///
/// From now on, a pool is used only by the tasks of its own set, or if it is the shared set by
/// any task.
pub(super) unsafe fn close_all() {
    for slot in SLOTS.iter().rev() {
        let set = slot.set.load(Acquire);
        if !set.is_null() {
            // SAFETY: The slot owns the set. Its tasks still use it, so it is only borrowed here.
            let pools = unsafe { &*set };
            pools.teardown.close();
            pools.callbacks.close();
            // SAFETY: The pointer is from a box, and the last users have ended.
            drop(unsafe { KBox::from_raw(slot.set.xchg(null_mut(), Relaxed)) });
        }
    }
}
