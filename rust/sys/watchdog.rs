// SPDX-License-Identifier: GPL-2.0

//! Watchdogs for sleeping calls: another thread is told when a call is slow or stops progressing.
//!
//! [`with_watchdog`] limits the whole call, and [`watch_progress`] the time between its steps. The
//! handler runs on [`Workqueue::Teardown`], so it must not wait for a ULP. It has returned by the
//! time that either function does.

use super::work::Workqueue;
use crate::bindings;
use kernel::{
    sync::atomic::{Atomic, Relaxed},
    time::msecs_to_jiffies,
    types::Opaque,
};

#[repr(C)]
struct Watchdog<'a> {
    work: Opaque<bindings::delayed_work>,
    msecs: u32,
    /// The call has made progress since the last check.
    touched: Atomic<bool>,
    handler: &'a (dyn Fn() + Sync),
}

impl Watchdog<'_> {
    /// # Safety
    ///
    /// `work` is initialised, and is cancelled before the watchdog is moved or dropped.
    unsafe fn arm(&self) {
        let delay = msecs_to_jiffies(self.msecs);
        let work = core::ptr::from_ref(self).cast_mut().cast();
        // SAFETY: `work` is the first field. It is initialised, and stays in place while queued.
        unsafe {
            bindings::ibal_helper_queue_delayed_work(Workqueue::Teardown.as_raw(), work, delay)
        };
    }

    /// # Safety
    ///
    /// `work` was queued by [`Watchdog::arm`].
    unsafe extern "C" fn check(work: *mut bindings::work_struct) {
        // SAFETY: `work` is the first field of a watchdog, which outlives its work.
        let this = unsafe { &*work.cast::<Watchdog<'_>>() };
        if !this.touched.xchg(false, Relaxed) {
            return (this.handler)();
        }
        // SAFETY: The work is initialised, and `cancel_delayed_work_sync()` also cancels work that
        // requeues itself.
        unsafe { this.arm() };
    }
}

/// Runs `body`, passing it a function that touches the watchdog. If `msecs` pass without a touch,
/// another thread calls `handler`, once.
pub(crate) fn watch_progress(
    msecs: u32,
    handler: &(dyn Fn() + Sync),
    body: impl FnOnce(&dyn Fn()),
) {
    let watchdog = Watchdog {
        work: Opaque::uninit(),
        msecs,
        touched: Atomic::new(false),
        handler,
    };
    let work = watchdog.work.get();
    // SAFETY: `watchdog` stays in place until the work is cancelled below; nothing unwinds.
    unsafe {
        bindings::ibal_helper_init_delayed_work_onstack(work, Some(Watchdog::check));
        watchdog.arm();
    }
    body(&|| watchdog.touched.store(true, Relaxed));
    // SAFETY: The work was initialised above, and is idle once it is cancelled.
    unsafe {
        bindings::cancel_delayed_work_sync(work);
        bindings::ibal_helper_destroy_delayed_work_on_stack(work);
    }
}

/// Runs `body`. If it has not returned after `msecs`, another thread calls `handler`, once.
pub(crate) fn with_watchdog(msecs: u32, handler: &(dyn Fn() + Sync), body: impl FnOnce()) {
    watch_progress(msecs, handler, |_| body());
}
