// SPDX-License-Identifier: GPL-2.0

//! Counts the users of a resource, so that its owner can shut them out and wait for them.

use super::completion::Completion;
use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Atomic, Full, Relaxed},
};

const CLOSED: usize = 1;
const USER: usize = 2;

/// A gate that closes once, for good. Only the waits sleep.
///
/// # Invariants
///
/// The count never rises once `CLOSED` is set, so exactly one caller sees it reach zero and sets
/// `empty`. That is the last access to the gate by any user.
#[pin_data]
pub(crate) struct ActiveRef {
    state: Atomic<usize>,
    #[pin]
    empty: Completion,
}

/// Proof that a [`ActiveRef`] has not drained. Its holder may sleep.
#[must_use]
pub(crate) struct ActiveGuard<'a>(&'a ActiveRef);

impl ActiveRef {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { state: Atomic::new(0), empty <- Completion::new() })
    }

    /// Fails with `ENODEV` once the gate is closed.
    #[inline]
    pub(crate) fn enter(&self) -> Result<ActiveGuard<'_>> {
        // Guessing an empty gate saves a load in the usual case.
        let mut state = 0;
        while state & CLOSED == 0 {
            let next = state.checked_add(USER).ok_or(EOVERFLOW)?;
            match self.state.cmpxchg(state, next, Acquire) {
                Ok(_) => return Ok(ActiveGuard(self)),
                Err(actual) => state = actual,
            }
        }
        Err(ENODEV)
    }

    /// Takes back a pass that [`ActiveGuard::detach`] let go.
    ///
    /// # Safety
    ///
    /// Each call must pair with its own earlier `detach` on this gate.
    #[inline]
    pub(crate) unsafe fn reattach(&self) -> ActiveGuard<'_> {
        ActiveGuard(self)
    }

    pub(crate) fn close(&self) {
        let mut state = 0;
        while state & CLOSED == 0 {
            match self.state.cmpxchg(state, state | CLOSED, Full) {
                Ok(0) => return self.empty.complete_all(),
                Ok(_) => return,
                Err(actual) => state = actual,
            }
        }
    }

    /// Closes the gate only if nobody is inside, and returns whether it is closed and empty.
    pub(crate) fn try_close(&self) -> bool {
        match self.state.cmpxchg(0, CLOSED, Full) {
            Ok(_) => {
                self.empty.complete_all();
                true
            }
            Err(state) => state == CLOSED,
        }
    }

    pub(crate) fn users(&self) -> usize {
        self.state.load(Relaxed) / USER
    }

    /// Closes the gate, and waits until everybody has left.
    pub(crate) fn drain(&self) {
        self.close();
        self.empty.wait();
    }

    /// Like [`ActiveRef::drain`], but returns `false` if that takes longer than `msecs`.
    pub(crate) fn drain_for(&self, msecs: u32) -> bool {
        self.close();
        self.empty.wait_timeout(msecs)
    }
}

impl ActiveGuard<'_> {
    /// Stays inside the gate beyond this scope, until [`ActiveRef::reattach`].
    #[inline]
    pub(crate) fn detach(self) {
        core::mem::forget(self);
    }
}

impl Drop for ActiveGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.0.state.fetch_sub(USER, Full) == USER | CLOSED {
            self.0.empty.complete_all();
        }
    }
}
