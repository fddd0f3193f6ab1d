// SPDX-License-Identifier: GPL-2.0

//! An MR's state: one atomic word, with a phase and some flags.
//!
//! Only the holder changes the phase. It does so in any context, and never waits. The labels are
//! methods of [`Mr`](super::Mr):
//!
//! ```text
//!           map              bind                set_registered
//!   IDLE --------> MAPPED ----------> REGISTERING -------------------> VALID
//!   ^  ^            |  ^               |  |    |                        |  |
//!   |  +-- cancel --+  +--- unbind ----+  |    +--- start_invalidate ---+  |
//!   |                                     |                |               |
//!   |                                     |                v               |
//!   |                                     |          INVALIDATING          |
//!   |                                     |                |               |
//!   +-------------- complete -------------+----------------+---------------+
//! ```
//!
//! An MR skips `INVALIDATING` if the peer or an iWARP read invalidated its key, or if the
//! invalidation is deferred to its next registration. `cancel_invalidate` takes it back to the
//! phase from which it entered `INVALIDATING`.
//!
//! The flags decide the race between the holder and a revocation, which may start in any phase:
//!
//! ```text
//!   LOCKED <---> (none) ---> REVOKING --+--> REVOKING | DESTROYED
//!                                       +--> REVOKING | DESTROYED | LEAKED
//! ```
//!
//! `REVOKING` is never cleared. Once it is set, the MR cannot be mapped or get a new work request.

use crate::sys::InlineAtomic;
use kernel::time::{delay::fsleep, Delta};

/// No memory is mapped. The device may still hold a key whose invalidation was deferred.
pub(crate) const IDLE: u32 = 1 << 0;
/// Memory is mapped, but no work request names the MR.
pub(crate) const MAPPED: u32 = 1 << 1;
/// Bound to a queue. The registration may be outstanding, or not posted yet.
pub(crate) const REGISTERING: u32 = 1 << 2;
/// Bound and registered, and no outstanding work request names the MR.
pub(crate) const VALID: u32 = 1 << 3;
/// Bound. The invalidation may be outstanding, or not posted yet.
pub(crate) const INVALIDATING: u32 = 1 << 4;

const PHASE_MASK: u32 = 0xff;
/// The phases in which a work request that names the MR can still run.
pub(super) const IN_FLIGHT: u32 = REGISTERING | INVALIDATING;
/// The phases in which the MR has a queue, and a key may give access to the memory.
pub(crate) const BOUND: u32 = IN_FLIGHT | VALID;

/// The holder is using the `ib_mr` or its mapping, and does not sleep until it is done.
const LOCKED: u32 = 1 << 8;
/// A revocation has started. The holder can only unmap the MR and give it up.
pub(super) const REVOKING: u32 = 1 << 9;
/// The `ib_mr` has been passed to `ib_dereg_mr()`, and must not be used again.
pub(crate) const DESTROYED: u32 = 1 << 10;
/// That call failed while a key may be valid, so the memory stays mapped for good.
pub(super) const LEAKED: u32 = 1 << 11;

/// The pool has integrity MRs. This and the next two never change, and are here to save each step
/// three dependent loads.
pub(super) const INTEGRITY: u32 = 1 << 12;
/// The pool defers the invalidation of keys with remote access too.
pub(crate) const LAZY_REMOTE: u32 = 1 << 13;
/// On a ULP's queue, only a local invalidation may end a binding.
pub(super) const MUST_INVALIDATE: u32 = 1 << 14;

/// The bits from here up count the bindings, so that a `cmpxchg` cannot mistake one for the next.
const GENERATION: u32 = 1 << 15;

/// A revocation polls `LOCKED`: the bit is held briefly, and a wake-up would slow every unlock.
const LOCK_POLL: Delta = Delta::from_micros(100);

/// A value read from an [`MrState`].
#[derive(Clone, Copy)]
pub(crate) struct StateBits(u32);

impl StateBits {
    /// Whether any of the phases or flags in `mask` is set.
    #[inline]
    pub(crate) fn is(self, mask: u32) -> bool {
        self.0 & mask != 0
    }

    /// Whether the MR is bound and not destroyed. It then counts in its queue's `bound_mrs`.
    #[inline]
    pub(super) fn holds_queue(self) -> bool {
        self.is(BOUND) && !self.is(DESTROYED)
    }

    #[inline]
    fn with_phase(self, phase: u32) -> u32 {
        (self.0 & !PHASE_MASK) | phase
    }
}

/// # Invariants
///
/// Exactly one phase is set. `LOCKED` and `REVOKING` are never both set. While `LOCKED` is set,
/// only the one [`MrStateGuard`] changes the word.
pub(super) struct MrState(InlineAtomic<u32>);

impl MrState {
    /// `kind` may have `INTEGRITY`, `LAZY_REMOTE` and `MUST_INVALIDATE`.
    pub(super) const fn new(kind: u32) -> Self {
        Self(InlineAtomic::new(IDLE | kind))
    }

    #[inline]
    pub(super) fn read(&self) -> StateBits {
        StateBits(self.0.read())
    }

    #[inline]
    pub(super) fn read_acquire(&self) -> StateBits {
        StateBits(self.0.read_acquire())
    }

    /// Changes the word, fully ordered, if it has a bit of `from` and is not locked. Returns the
    /// old value either way.
    fn update(&self, from: u32, new: impl Fn(StateBits) -> u32) -> Result<StateBits, StateBits> {
        let mut old = self.read();
        while old.is(from) && !old.is(LOCKED) {
            match self.0.cmpxchg(old.0, new(old)) {
                Ok(_) => return Ok(old),
                Err(actual) => old = StateBits(actual),
            }
        }
        Err(old)
    }

    /// The holder's step from `old`, which it has read, to `new`. It fails only if a revocation has
    /// started, since nothing else changes the word behind the holder's back.
    #[inline]
    fn step(&self, old: StateBits, new: u32) -> bool {
        !old.is(REVOKING | LOCKED) && self.0.cmpxchg(old.0, new).is_ok()
    }

    /// Goes from `old`, which is `MAPPED`, to `REGISTERING`, unless a revocation has started.
    /// Returns whether it did.
    #[inline]
    pub(super) fn bind(&self, old: StateBits) -> bool {
        self.step(old, old.with_phase(REGISTERING).wrapping_add(GENERATION))
    }

    /// Goes from `old` to `INVALIDATING`, unless it is in another phase than `REGISTERING` or
    /// `VALID`, or a revocation has started. Returns whether it did.
    #[inline]
    pub(super) fn start_invalidate(&self, old: StateBits) -> bool {
        old.is(REGISTERING | VALID) && self.step(old, old.with_phase(INVALIDATING))
    }

    /// Goes from a phase in `from` to `to`, and returns the old value if it did. This also works
    /// during a revocation, so it must not lead to a new work request.
    #[inline]
    pub(super) fn set_phase(&self, from: u32, to: u32) -> Option<StateBits> {
        self.update(from, |old| old.with_phase(to)).ok()
    }

    /// Sets `LOCKED`, if the word is still `old` and no revocation has started.
    #[inline]
    pub(super) fn try_lock(&self, old: StateBits) -> Option<MrStateGuard<'_>> {
        self.step(old, old.0 | LOCKED)
            .then_some(MrStateGuard { state: self, old })
    }

    /// Waits for `LOCKED` to clear, sets `REVOKING`, and returns the old value. Sleeps.
    pub(super) fn start_revoke(&self) -> StateBits {
        loop {
            match self.update(PHASE_MASK, |old| old.0 | REVOKING) {
                Ok(old) => return old,
                Err(_) => fsleep(LOCK_POLL),
            }
        }
    }

    /// Sets `REVOKING` if the MR is bound and `matches` returns true during that same binding.
    /// Returns whether it did. Sleeps.
    pub(super) fn start_revoke_if_bound(&self, matches: impl Fn() -> bool) -> bool {
        loop {
            let old = self.read_acquire();
            if !old.holds_queue() || !matches() {
                return false;
            }
            if old.is(LOCKED) {
                fsleep(LOCK_POLL);
            } else if self.0.cmpxchg(old.0, old.0 | REVOKING).is_ok() {
                return true;
            }
        }
    }

    /// Sets `flags`. Does nothing unless `REVOKING` is set.
    pub(super) fn finish_revoke(&self, flags: u32) {
        let _ = self.update(REVOKING, |old| old.0 | flags);
    }
}

/// Exclusive access to an `ib_mr` and its mapping. Dropping it does not unlock.
#[must_use]
pub(super) struct MrStateGuard<'a> {
    state: &'a MrState,
    old: StateBits,
}

impl MrStateGuard<'_> {
    /// Clears `LOCKED`, and stays in the same phase.
    #[inline]
    pub(super) fn restore(self) {
        self.state.0.set_release(self.old.0);
    }

    /// Clears `LOCKED` and enters `phase`, with one store.
    #[inline]
    pub(super) fn unlock(self, phase: u32) {
        self.state.0.set_release(self.old.with_phase(phase));
    }
}
