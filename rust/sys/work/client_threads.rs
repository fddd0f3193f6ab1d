// SPDX-License-Identifier: GPL-2.0

//! Per-client thread pools and CQ workqueues.
//!
//! When memory is short, a [`ThreadPool`] has only the threads that it started before. So each
//! client takes its own set with [`ClientThreads::claim`], and no other client's callbacks can
//! occupy it. A set is kept for the next client until the module exits, since a client's last
//! reference may be dropped in any context, even on one of the set's threads.

use super::{threads::ThreadPool, work_slots::WorkSlots};
use core::ptr::null_mut;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed},
        Arc,
    },
};

/// Clients share sets once all of these are in use.
const MAX_SETS: usize = 64;
/// The set for work that belongs to no client, or that writeback does not depend on.
const SHARED: usize = 0;

/// A teardown may wait for a callback, and a callback for a completion, so they share no thread.
struct ThreadSet {
    teardown: Arc<ThreadPool>,
    callbacks: Arc<ThreadPool>,
    completions: Pin<KBox<WorkSlots>>,
}

impl ThreadSet {
    fn new(index: u32) -> Result<KBox<Self>> {
        let set = KBox::new_uninit(GFP_KERNEL)?;
        let completions = KBox::pin_init(WorkSlots::new(), GFP_KERNEL)?;
        let teardown = ThreadPool::new(c"ibal_teardown", index)?;
        let callbacks =
            ThreadPool::new(c"ibal_callback", index).inspect_err(|_| teardown.close())?;
        Ok(set.write(Self {
            teardown,
            callbacks,
            completions,
        }))
    }
}

impl Drop for ThreadSet {
    fn drop(&mut self) {
        self.teardown.close();
        self.callbacks.close();
    }
}

/// # Invariants
///
/// `set` is null or from `KBox::into_raw`. Once populated, it changes only in [`destroy_all`].
struct ThreadSetSlot {
    set: Atomic<*mut ThreadSet>,
    users: Atomic<usize>,
}

static SLOTS: [ThreadSetSlot; MAX_SETS] = [const {
    ThreadSetSlot {
        set: Atomic::new(null_mut()),
        users: Atomic::new(0),
    }
}; MAX_SETS];

impl ThreadSetSlot {
    fn populate(&self, index: usize) -> Result {
        if self.set.load(Acquire).is_null() {
            let set = KBox::into_raw(ThreadSet::new(index as u32)?);
            if self.set.cmpxchg(null_mut(), set, Full).is_err() {
                // SAFETY: The pointer is from `KBox::into_raw`, and was not published.
                drop(unsafe { KBox::from_raw(set) });
            }
        }
        Ok(())
    }
}

/// A counted reference to one set of threads.
///
/// # Invariants
///
/// The slot is populated, and counts this in `users`.
pub(crate) struct ClientThreads(&'static ThreadSetSlot);

impl ClientThreads {
    /// Takes an unused set, or else the one with the fewest users. Sleeps; fails with `ENOMEM`.
    pub(crate) fn claim() -> Result<Self> {
        loop {
            let slots = SLOTS.iter().enumerate().skip(SHARED + 1);
            let counted = slots.map(|(index, slot)| (slot.users.load(Relaxed), index, slot));
            let (users, index, slot) = counted.min_by_key(|&(users, ..)| users).ok_or(ENOMEM)?;
            slot.populate(index)?;
            if slot.users.cmpxchg(users, users + 1, Relaxed).is_ok() {
                return Ok(Self(slot));
            }
        }
    }

    /// The set that all clients share. Any context.
    pub(crate) fn shared() -> Self {
        let slot = &SLOTS[SHARED];
        slot.users.add(1, Relaxed);
        // INVARIANT: `Workqueues::new` has called `init_shared`.
        Self(slot)
    }

    fn set(&self) -> &'static ThreadSet {
        // SAFETY: The slot is populated, and its set is freed only when `Workqueues` is dropped,
        // after the last user.
        unsafe { &*self.0.set.load(Acquire) }
    }

    /// The threads for asynchronous teardowns.
    pub(crate) fn teardown(&self) -> &'static ThreadPool {
        &self.set().teardown
    }

    /// The threads for callbacks that I/O depends on.
    pub(crate) fn callbacks(&self) -> &'static ThreadPool {
        &self.set().callbacks
    }

    /// The workqueues that poll CQs.
    pub(crate) fn completions(&self) -> &'static WorkSlots {
        &self.set().completions
    }
}

impl Drop for ClientThreads {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Relaxed);
    }
}

pub(super) fn init_shared() -> Result {
    SLOTS[SHARED].populate(SHARED)
}

/// Drains and frees every set, the shared one last.
///
/// # Safety
///
/// From this call on, a client's set is used only by work that runs on that set, and the shared set
/// only by work that runs on any set.
pub(super) unsafe fn destroy_all() {
    for slot in SLOTS.iter().rev() {
        // Running work still uses the set, so it is drained through a shared reference.
        // SAFETY: The pointer is null, or the slot owns a valid set.
        if let Some(set) = unsafe { slot.set.load(Acquire).as_ref() } {
            set.teardown.close();
            set.callbacks.close();
            // SAFETY: The pointer is from `KBox::into_raw`, and the set's last users have returned.
            drop(unsafe { KBox::from_raw(slot.set.xchg(null_mut(), Relaxed)) });
        }
    }
}
