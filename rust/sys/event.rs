// SPDX-License-Identifier: GPL-2.0

//! A completion that can be waited for killably, with a time-out, and more than once.

use kernel::{
    bindings,
    prelude::*,
    time::{msecs_to_jiffies, Delta, Jiffies},
    types::Opaque,
};

/// `MAX_SCHEDULE_TIMEOUT`.
const FOREVER: Jiffies = c_long::MAX as Jiffies;

/// A time-out in whole milliseconds, rounded up.
pub(crate) fn msecs(delta: Delta) -> u32 {
    delta.as_millis_ceil().clamp(0, u32::MAX.into()) as u32
}

/// The time left for a series of waits.
pub(crate) struct Patience(Jiffies);

impl Patience {
    /// `None` never runs out.
    pub(crate) fn new(msecs: Option<u32>) -> Self {
        Self(msecs.map_or(FOREVER, msecs_to_jiffies))
    }
}

/// Each signal ends one wait, present or future.
#[pin_data]
pub(crate) struct Event {
    #[pin]
    inner: Opaque<bindings::completion>,
}

// SAFETY: A completion is not tied to a thread.
unsafe impl Send for Event {}
// SAFETY: A completion does its own locking.
unsafe impl Sync for Event {}

impl Event {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `slot` is valid for writes, and pinned.
            inner <- Opaque::ffi_init(|slot| unsafe { bindings::init_completion(slot) }),
        })
    }

    /// Any context.
    pub(crate) fn signal(&self) {
        // SAFETY: The completion is initialised.
        unsafe { bindings::complete(self.inner.get()) };
    }

    /// Ends all waits, present and future. Any context.
    pub(super) fn signal_for_good(&self) {
        // SAFETY: The completion is initialised.
        unsafe { bindings::complete_all(self.inner.get()) };
    }

    /// Returns whether a signal came before `patience` ran out.
    pub(super) fn wait(&self, patience: Patience) -> bool {
        // SAFETY: The completion is initialised.
        unsafe { bindings::wait_for_completion_timeout(self.inner.get(), patience.0) != 0 }
    }

    /// Fails with `ETIMEDOUT` when `patience` runs out, and with `EINTR` on a fatal signal.
    pub(crate) fn wait_killable(&self, patience: &mut Patience) -> Result {
        // SAFETY: The completion is initialised.
        match unsafe {
            bindings::wait_for_completion_killable_timeout(self.inner.get(), patience.0)
        } {
            0 => Err(ETIMEDOUT),
            ..0 => Err(EINTR),
            left => {
                patience.0 = left.unsigned_abs();
                Ok(())
            }
        }
    }
}
