// SPDX-License-Identifier: GPL-2.0

//! A completion with the timed waits that the kernel crate's lacks.

use crate::bindings;
use kernel::{prelude::*, time::msecs_to_jiffies, types::Opaque};

/// An event that happens once, and stays happened.
#[pin_data]
pub(crate) struct Latch {
    #[pin]
    inner: Opaque<bindings::completion>,
}

// SAFETY: A completion is not tied to a task.
unsafe impl Send for Latch {}
// SAFETY: A completion has its own lock.
unsafe impl Sync for Latch {}

impl Latch {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `slot` is valid for writes, and pinned.
            inner <- Opaque::ffi_init(|slot| unsafe { bindings::init_completion(slot) }),
        })
    }

    /// Wakes all waiters, present and future. Any context.
    pub(crate) fn set(&self) {
        // SAFETY: The completion is initialised.
        unsafe { bindings::complete_all(self.inner.get()) }
    }

    pub(crate) fn wait(&self) {
        // SAFETY: The completion is initialised.
        unsafe { bindings::wait_for_completion(self.inner.get()) }
    }

    /// Returns whether the event came in time.
    pub(crate) fn wait_for(&self, msecs: u32) -> bool {
        let timeout = msecs_to_jiffies(msecs);
        // SAFETY: The completion is initialised.
        unsafe { bindings::wait_for_completion_timeout(self.inner.get(), timeout) != 0 }
    }

    /// Fails with `ETIMEDOUT`, or with `EINTR` on a fatal signal.
    pub(crate) fn wait_killable(&self, msecs: u32) -> Result {
        let timeout = msecs_to_jiffies(msecs);
        // SAFETY: The completion is initialised.
        match unsafe { bindings::wait_for_completion_killable_timeout(self.inner.get(), timeout) } {
            0 => Err(ETIMEDOUT),
            1.. => Ok(()),
            _ => Err(EINTR),
        }
    }
}
