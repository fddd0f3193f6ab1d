// SPDX-License-Identifier: GPL-2.0

//! Noticing, from another thread, that a call takes long.
//!
//! What a watchdog calls runs in [`Workqueue::Teardown`], and keeps that lane's rules.

use super::{read_once::ReadOnce, work::Workqueue};
use crate::bindings;
use kernel::{time::msecs_to_jiffies, types::Opaque};

/// Counts the steps of a call that is watched.
pub(crate) struct Progress(ReadOnce<usize>);

impl Progress {
    pub(crate) const fn new() -> Self {
        Self(ReadOnce::new(0))
    }

    pub(crate) fn step(&self) {
        self.0.set(self.0.get().wrapping_add(1));
    }
}

#[repr(C)]
struct Watchdog<'a> {
    work: Opaque<bindings::delayed_work>,
    msecs: u32,
    progress: Progress,
    /// The progress at the last look.
    seen: ReadOnce<usize>,
    stalled: &'a (dyn Fn() + Sync),
}

impl Watchdog<'_> {
    /// # Safety
    ///
    /// The work is initialised, and is cancelled before the watchdog moves.
    unsafe fn arm(&self) {
        let (queue, delay) = (Workqueue::Teardown.as_raw(), msecs_to_jiffies(self.msecs));
        let work = core::ptr::from_ref(self).cast_mut().cast();
        // SAFETY: `work` is the first field, and the caller vouches for it.
        unsafe { bindings::ibal_helper_queue_delayed_work(queue, work, delay) };
    }

    /// # Safety
    ///
    /// `work` starts a live `Watchdog`.
    unsafe extern "C" fn look(work: *mut bindings::work_struct) {
        // SAFETY: `work` is the first field of a watchdog, which outlives its work.
        let this = unsafe { &*work.cast::<Watchdog<'_>>() };
        let steps = this.progress.0.get();
        if steps == this.seen.get() {
            return (this.stalled)();
        }
        this.seen.set(steps);
        // SAFETY: The cancellation that waits for this call also covers what it queues.
        unsafe { this.arm() };
    }
}

/// Runs `body`. If that makes no step for `msecs`, another thread calls `stalled`, once.
pub(crate) fn watch_progress(
    msecs: u32,
    stalled: &(dyn Fn() + Sync),
    body: impl FnOnce(&Progress),
) {
    let watchdog = Watchdog {
        work: Opaque::uninit(),
        msecs,
        progress: Progress::new(),
        seen: ReadOnce::new(0),
        stalled,
    };
    let work = watchdog.work.get();
    // SAFETY: `watchdog` stays in place until the work is cancelled below; nothing unwinds.
    unsafe {
        bindings::ibal_helper_init_delayed_work_onstack(work, Some(Watchdog::look));
        watchdog.arm();
    }
    body(&watchdog.progress);
    // SAFETY: The work was initialised above.
    unsafe {
        bindings::cancel_delayed_work_sync(work);
        bindings::ibal_helper_destroy_delayed_work_on_stack(work);
    }
}

/// Runs `body`. If it has not returned after `msecs`, another thread calls `overdue`, once.
pub(crate) fn with_watchdog(msecs: u32, overdue: &(dyn Fn() + Sync), body: impl FnOnce()) {
    watch_progress(msecs, overdue, |_| body());
}
