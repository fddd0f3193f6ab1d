// SPDX-License-Identifier: GPL-2.0

//! [`Io`]: one request, in the ULP's memory, and the ways in which it ends.
//!
//! The MRs have their own states, as in any [`MrChain`]. A request's state only says which events
//! it still awaits, and so who has the chain:
//!
//! ```text
//!   idle --map--> UNSENT --send--> AWAIT_REPLY --finish, cancel--> AWAIT_INV --> idle
//!                                  [AWAIT_SEND] ----- the send completes ------/
//! ```
//!
//! Whoever clears the last of these bits ends the request: it calls the ULP's `done`, or wakes the
//! caller of [`Io::cancel`].

use super::{Conn, MrChain};
use crate::{
    sys::{context, log_err, Completion, InlineAtomic, ReadOnce, TIMEOUTS},
    verbs::{Cqe, IntegrityStatus},
};
use core::{cell::UnsafeCell, ptr::from_ref};
use kernel::prelude::*;
use pin_init::stack_pin_init;

pub(super) const IDLE: u32 = 0;
/// The request has a connection, and perhaps mappings. No other bit is set.
pub(super) const UNSENT: u32 = 1 << 0;
/// This is cleared only under `Conn::open`, and whoever does so gets the MRs.
pub(super) const AWAIT_REPLY: u32 = 1 << 1;
/// ibal has signalled the ULP's last work request.
pub(super) const AWAIT_SEND: u32 = 1 << 2;
/// The keys are being invalidated or revoked.
pub(super) const AWAIT_INV: u32 = 1 << 3;
/// [`Io::cancel`] has yet to set `waiter`.
const AWAIT_CANCEL: u32 = 1 << 4;
const PENDING: u32 = AWAIT_REPLY | AWAIT_SEND | AWAIT_INV | AWAIT_CANCEL;

/// The ULP is owed a call of `done`.
pub(super) const FINISHED: u32 = 1 << 5;
/// [`Io::cancel`] ends the request.
const CANCELLED: u32 = 1 << 6;
pub(super) const FAILED: u32 = 1 << 7;
/// A key may still be valid, so the memory must never be used again.
pub(super) const LEAKED: u32 = 1 << 8;

/// A `struct ibal_io`. All zeroes is an idle request.
///
/// # Invariants
///
/// - Unless it is idle, the request stays in place, and owns one of the `refs` of `conn`.
/// - `mrs` and the fields below it belong to the ULP's caller while it is `UNSENT`, and to whoever
///   owns `AWAIT_INV` after that. `mrs` is empty while it is idle.
#[repr(C)]
pub(crate) struct Io {
    pub(super) state: InlineAtomic<u32>,
    pub(super) conn: ReadOnce<*mut Conn>,
    /// The completion that [`Io::cancel`] waits for.
    waiter: ReadOnce<*mut Completion>,
    mrs: UnsafeCell<MrChain>,
    /// Where the ULP wants the status of an integrity MR, or null for plain MRs.
    pub(super) status: ReadOnce<*mut IntegrityStatus>,
    /// After `EAGAIN`, the number of MRs that all mappings so far need. Otherwise 0.
    pub(super) wanted: ReadOnce<u32>,
    /// A remote invalidation was not trusted, so the MR is to rest after this request.
    pub(super) distrusted: ReadOnce<bool>,
    pub(super) sent: Cqe,
    pub(super) invalidated: Cqe,
}

impl Io {
    /// # Safety
    ///
    /// The request is the caller's and `UNSENT`, or the caller owns `AWAIT_INV`. The result is not
    /// used once that ends.
    #[allow(clippy::mut_from_ref)]
    #[inline]
    pub(super) unsafe fn mrs(&self) -> &mut MrChain {
        // SAFETY: The caller has exclusive access.
        unsafe { &mut *self.mrs.get() }
    }

    #[inline]
    pub(super) fn is_on(&self, conn: &Conn) -> bool {
        core::ptr::eq(self.conn.get(), conn)
    }

    /// Makes an idle request `UNSENT` on `conn`, or checks that it is so already.
    #[inline(always)]
    pub(super) fn attach(&self, conn: &Conn) -> Result {
        match self.state.read_acquire() {
            IDLE => {
                conn.get();
                self.conn.set(from_ref(conn).cast_mut());
                self.status.set(core::ptr::null_mut());
                self.wanted.set(0);
                self.distrusted.set(false);
                // INVARIANT: The request owns that reference.
                self.state.set(UNSENT);
                Ok(())
            }
            UNSENT if self.is_on(conn) => Ok(()),
            state => Err(cannot_attach(state)),
        }
    }

    /// Clears the bits of `event` and sets `flags`, unless the request does not await that event.
    /// If it then awaits nothing, it ends, and may be gone when this returns.
    #[inline(always)]
    pub(super) fn clear(&self, event: u32, flags: u32) {
        let mut old = self.state.read_acquire();
        let (conn, left) = loop {
            if old & event == 0 {
                return;
            }
            // Once the request is idle, its memory is the ULP's.
            let (conn, left) = (self.conn.get(), (old & !event) | flags);
            let new = if left & (PENDING | CANCELLED) == 0 {
                IDLE
            } else {
                left
            };
            match self.state.cmpxchg(old, new) {
                Ok(_) => break (conn, left),
                Err(actual) => old = actual,
            }
        };
        if left & (PENDING | CANCELLED) == 0 {
            // SAFETY: The request has just become idle, and its reference is ours.
            unsafe { Self::end(self, conn, left) };
        } else if left & PENDING == 0 {
            // SAFETY: `cancel` set this before it cleared `AWAIT_CANCEL`, and waits for this call.
            unsafe { &*self.waiter.get() }.complete();
        }
    }

    /// Calls `done` if `state` says that it is owed, and drops the reference to `conn`.
    ///
    /// # Safety
    ///
    /// `this` has just become idle from `state`, and the caller owns its reference to `conn`.
    #[inline(always)]
    unsafe fn end(this: *const Self, conn: *const Conn, state: u32) {
        if state & FINISHED != 0 {
            // SAFETY: The reference keeps `conn` allocated, and the call is owed.
            unsafe { (*conn).qp.done(this.cast(), result_of(state)) };
        }
        // SAFETY: The caller owns this reference.
        unsafe { Conn::put(conn) };
    }

    /// Ends a request that is unsent, or whose connection has stopped. Any context.
    #[inline]
    pub(crate) fn release(&self) -> Result {
        match self.state.read_acquire() {
            IDLE => Ok(()),
            state => self.release_from(state),
        }
    }

    #[inline(never)]
    fn release_from(&self, state: u32) -> Result {
        let raw = self.conn.get();
        // SAFETY: The request was not idle, so it had a reference. If a completion has ended it
        // since, the connection has not stopped, and so the ULP still has its own.
        let conn = unsafe { &*raw };
        if state != UNSENT && (state & CANCELLED != 0 || !conn.has_stopped()) {
            return Err(log_err!(
                EBUSY,
                "a request is released while it is in flight"
            ));
        }
        // SAFETY: The request is unsent, or nothing else can reach it: the QP is drained.
        let result = unsafe { self.put_mrs() };
        match (self.wanted.get(), &conn.integrity) {
            (0, _) => {}
            (count, Some(pool)) if !self.status.get().is_null() => conn.wake_when_free(pool, count),
            (count, _) => conn.wake_when_free(&conn.plain, count),
        }
        self.state.set_release(IDLE);
        // SAFETY: The request owned this reference.
        unsafe { Conn::put(raw) };
        result
    }

    /// Puts back MRs that are idle, mapped or destroyed. Fails with `EIO` if memory was leaked.
    ///
    /// # Safety
    ///
    /// The caller must meet the requirements of [`Io::mrs`].
    pub(super) unsafe fn put_mrs(&self) -> Result {
        // SAFETY: The caller has the MRs.
        let mrs = core::mem::take(unsafe { self.mrs() });
        mrs.put().unwrap_or_else(|bound| {
            // No caller has bound MRs. If one had, its memory would not be safe yet.
            bound.revoke_async(None);
            Err(EIO)
        })
    }

    /// Ends a request in any state, and waits until no peer can reach its memory. Sleeps if it has
    /// been sent.
    pub(crate) fn cancel(&self) -> Result {
        let mut old = self.state.read_acquire();
        loop {
            if old & CANCELLED != 0 {
                return Err(log_err!(EBUSY, "a request is cancelled twice at once"));
            }
            if old & PENDING == 0 {
                return self.release();
            }
            context::check_may_wait()?;
            match self.state.cmpxchg(old, old | CANCELLED | AWAIT_CANCEL) {
                Ok(_) => break,
                Err(actual) => old = actual,
            }
        }
        let raw = self.conn.get();
        // SAFETY: Nobody else ends a `CANCELLED` request, so it keeps its reference.
        let conn = unsafe { &*raw };
        let waited = conn.domain().run_wait(|| self.wait_for_end(conn));
        waited.inspect_err(|_| self.clear(CANCELLED | AWAIT_CANCEL, 0))?;

        let mut state = self.state.read_acquire();
        if state & PENDING != 0 {
            // SAFETY: The domain is destroyed, so no handler or revocation has the MRs.
            state |= FAILED | flags_of(unsafe { self.put_mrs() });
        }
        self.state.set_release(IDLE);
        // SAFETY: The request has just become idle, and its reference is ours.
        unsafe { Self::end(self, raw, state) };
        result_of(state & LEAKED)
    }

    /// Returns once the request awaits nothing, or its domain is destroyed.
    fn wait_for_end(&self, conn: &Conn) {
        stack_pin_init!(let ended = Completion::new());
        self.waiter.set(from_ref(&*ended).cast_mut());
        // This fails if the reply has been first, which ends the request just as well.
        let _ = conn.stop_awaiting(self, None, 0);
        // A device that does not flush leaves a completion outstanding even after the stop.
        if conn.has_stopped() {
            return;
        }
        self.clear(AWAIT_CANCEL, 0);
        if !ended.wait_timeout(TIMEOUTS.registration.msecs()) {
            conn.abort(ETIMEDOUT, "a cancelled request does not complete");
            conn.domain().destroy();
        }
    }
}

/// The flags for the `result` of putting or revoking a request's MRs.
pub(super) fn flags_of(result: Result) -> u32 {
    result.map_or(LEAKED, |()| 0)
}

#[inline]
fn result_of(state: u32) -> Result {
    match state & (FAILED | LEAKED) {
        0 => Ok(()),
        FAILED => Err(ECONNABORTED),
        _ => Err(EIO),
    }
}

#[cold]
fn cannot_attach(state: u32) -> Error {
    if state == UNSENT {
        return log_err!(EINVAL, "a request is mapped on another connection");
    }
    log_err!(EBUSY, "a request is used again before it has ended")
}
