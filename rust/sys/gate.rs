// SPDX-License-Identifier: GPL-2.0

//! Counts the users of a resource, so that its owner can shut them out and wait for them.

use super::latch::Latch;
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
pub(crate) struct Gate {
    state: Atomic<usize>,
    #[pin]
    empty: Latch,
}

/// Proof that a [`Gate`] has not drained. Its holder may sleep.
#[must_use]
pub(crate) struct Pass<'a>(&'a Gate);

impl Gate {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { state: Atomic::new(0), empty <- Latch::new() })
    }

    /// Fails with `ENODEV` once the gate is closed.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Pass<'_>> {
        // Guessing an empty gate saves a load in the usual case.
        let mut state = 0;
        while state & CLOSED == 0 {
            let next = state.checked_add(USER).ok_or(EOVERFLOW)?;
            match self.state.cmpxchg(state, next, Acquire) {
                Ok(_) => return Ok(Pass(self)),
                Err(actual) => state = actual,
            }
        }
        Err(ENODEV)
    }

    /// Takes back a pass that [`Pass::detach`] let go.
    ///
    /// # Safety
    ///
    /// Each call must pair with its own earlier `detach` on this gate.
    #[inline]
    pub(crate) unsafe fn reattach(&self) -> Pass<'_> {
        Pass(self)
    }

    pub(crate) fn close(&self) {
        let mut state = 0;
        while state & CLOSED == 0 {
            match self.state.cmpxchg(state, state | CLOSED, Full) {
                Ok(0) => return self.empty.set(),
                Ok(_) => return,
                Err(actual) => state = actual,
            }
        }
    }

    /// Closes the gate only if nobody is inside, and returns whether it is closed and empty.
    pub(crate) fn try_close(&self) -> bool {
        match self.state.cmpxchg(0, CLOSED, Full) {
            Ok(_) => {
                self.empty.set();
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

    /// Like [`Gate::drain`], but returns `false` if that takes longer than `msecs`.
    pub(crate) fn drain_for(&self, msecs: u32) -> bool {
        self.close();
        self.empty.wait_for(msecs)
    }
}

impl Pass<'_> {
    /// Stays inside the gate beyond this scope, until [`Gate::reattach`].
    #[inline]
    pub(crate) fn detach(self) {
        core::mem::forget(self);
    }
}

impl Drop for Pass<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.0.state.fetch_sub(USER, Full) == USER | CLOSED {
            self.0.empty.set();
        }
    }
}
