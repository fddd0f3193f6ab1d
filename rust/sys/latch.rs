// SPDX-License-Identifier: GPL-2.0

//! An event that happens once, and stays happened.

use super::event::{Event, Patience};
use kernel::prelude::*;

/// An [`Event`] that cannot be used up.
#[pin_data]
pub(crate) struct Latch {
    #[pin]
    event: Event,
}

impl Latch {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { event <- Event::new() })
    }

    /// Wakes all waiters, present and future. Any context.
    pub(crate) fn set(&self) {
        self.event.signal_for_good();
    }

    pub(crate) fn wait(&self) {
        self.event.wait(Patience::new(None));
    }

    /// Returns whether the event came in time.
    pub(crate) fn wait_for(&self, msecs: u32) -> bool {
        self.event.wait(Patience::new(Some(msecs)))
    }

    /// Fails with `ETIMEDOUT`, or with `EINTR` on a fatal signal.
    pub(crate) fn wait_killable(&self, msecs: u32) -> Result {
        self.event.wait_killable(&mut Patience::new(Some(msecs)))
    }
}
