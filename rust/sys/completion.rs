// SPDX-License-Identifier: GPL-2.0

//! `struct completion`, with the timed and killable waits that the kernel crate's wrapper lacks.

use kernel::{
    bindings,
    prelude::*,
    time::{msecs_to_jiffies, Delta, Jiffies},
    types::Opaque,
};

const MAX_SCHEDULE_TIMEOUT: Jiffies = c_long::MAX as Jiffies;

/// Converts a time-out to whole milliseconds, rounded up.
pub(crate) fn msecs(delta: Delta) -> u32 {
    delta.as_millis_ceil().clamp(0, u32::MAX.into()) as u32
}

/// The time left for a series of waits.
pub(crate) struct Timeout(Jiffies);

impl Timeout {
    /// `None` never expires.
    pub(crate) fn new(msecs: Option<u32>) -> Self {
        Self(msecs.map_or(MAX_SCHEDULE_TIMEOUT, msecs_to_jiffies))
    }
}

/// A `struct completion`.
///
/// # Invariants
///
/// `inner` is initialised.
#[pin_data]
pub(crate) struct Completion {
    #[pin]
    inner: Opaque<bindings::completion>,
}

// SAFETY: A completion is not tied to a thread.
unsafe impl Send for Completion {}
// SAFETY: A completion does its own locking.
unsafe impl Sync for Completion {}

impl Completion {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `slot` is valid for writes, and pinned.
            inner <- Opaque::ffi_init(|slot| unsafe { bindings::init_completion(slot) }),
        })
    }

    /// Wakes one waiter, present or future. Any context.
    pub(crate) fn complete(&self) {
        // SAFETY: The completion is initialised.
        unsafe { bindings::complete(self.inner.get()) };
    }

    /// Wakes all waiters, present and future. Any context.
    pub(crate) fn complete_all(&self) {
        // SAFETY: The completion is initialised.
        unsafe { bindings::complete_all(self.inner.get()) };
    }

    pub(crate) fn wait(&self) {
        // SAFETY: The completion is initialised.
        unsafe { bindings::wait_for_completion(self.inner.get()) };
    }

    /// Returns whether it was completed within `msecs`.
    pub(crate) fn wait_timeout(&self, msecs: u32) -> bool {
        let jiffies = msecs_to_jiffies(msecs);
        // SAFETY: The completion is initialised.
        unsafe { bindings::wait_for_completion_timeout(self.inner.get(), jiffies) != 0 }
    }

    /// Fails with `ETIMEDOUT` when `timeout` runs out, and with `EINTR` on a fatal signal.
    pub(crate) fn wait_killable(&self, timeout: &mut Timeout) -> Result {
        let completion = self.inner.get();
        // SAFETY: The completion is initialised.
        match unsafe { bindings::wait_for_completion_killable_timeout(completion, timeout.0) } {
            0 => Err(ETIMEDOUT),
            ..0 => Err(EINTR),
            left => {
                timeout.0 = left.unsigned_abs();
                Ok(())
            }
        }
    }
}
