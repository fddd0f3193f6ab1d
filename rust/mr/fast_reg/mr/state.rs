// SPDX-License-Identifier: GPL-2.0

//! An MR's state, in one word that its holder and a revoker can race for.
//!
//! The holder moves the MR from phase to phase in any context, and never waits. A revoker, which
//! may sleep, *seizes* it for good: from then on the holder can only give it up.

use kernel::{
    sync::atomic::{Acquire, Atomic, Full, Release},
    time::{delay::fsleep, Delta},
};

/// Covers no memory. The device may still hold a key whose invalidation was deferred.
pub(crate) const IDLE: u32 = 1 << 0;
/// Covers memory, but no work request names it.
pub(crate) const MAPPED: u32 = 1 << 1;
/// Bound to a queue, on which its registration may be waiting or yet to be posted.
pub(crate) const REGISTERING: u32 = 1 << 2;
/// Bound and registered, and no work request names it.
pub(crate) const VALID: u32 = 1 << 3;
/// Bound, and its invalidation may be waiting or yet to be posted.
pub(crate) const INVALIDATING: u32 = 1 << 4;

const PHASES: u32 = 0xff;
/// The phases in which a work request that names the MR can still run.
pub(crate) const IN_FLIGHT: u32 = REGISTERING | INVALIDATING;
/// The phases in which the MR has a queue, and a key may lead to the memory.
pub(crate) const BOUND: u32 = IN_FLIGHT | VALID;
/// The phases in which no key leads to the memory.
pub(crate) const UNREACHABLE: u32 = IDLE | MAPPED;

/// The holder is working on the MR or its page list, and does not sleep.
const CLAIMED: u32 = 1 << 8;
pub(crate) const SEIZED: u32 = 1 << 9;
/// Seized, and then destroyed.
pub(crate) const DEAD: u32 = 1 << 10;
/// Dead, but the device would not let go, so the memory can never be given back.
pub(crate) const LEAKED: u32 = 1 << 11;

/// A claim is short, and waking a revoker would cost every one of them.
const CLAIM_POLL: Delta = Delta::from_micros(100);

/// The bits from here up count the bindings, so that two of them never look alike.
const BINDING: u32 = 1 << 12;

/// A value of a [`State`].
#[derive(Clone, Copy)]
pub(crate) struct Seen(u32);

impl Seen {
    /// Whether it is in one of the phases, or has one of the flags.
    #[inline]
    pub(crate) fn is(self, any: u32) -> bool {
        self.0 & any != 0
    }

    #[inline]
    fn in_phase(self, phase: u32) -> u32 {
        (self.0 & !PHASES) | phase
    }
}

/// # Invariants
///
/// Exactly one phase is set. `CLAIMED` and `SEIZED` are never both set, and while `CLAIMED` is,
/// only the one [`Claim`] changes the word.
pub(crate) struct State(Atomic<u32>);

impl State {
    pub(crate) const fn new() -> Self {
        Self(Atomic::new(IDLE))
    }

    /// Orders nothing.
    #[inline]
    pub(crate) fn read(&self) -> Seen {
        // SAFETY: The pointer is valid and aligned, and the kernel's memory model makes a volatile
        // read of a word atomic.
        Seen(unsafe { self.0.as_ptr().read_volatile() })
    }

    /// Changes a word that is in a phase of `from` and has no flag of `unless`, fully ordered.
    #[inline]
    fn update(&self, from: u32, unless: u32, new: impl Fn(Seen) -> u32) -> Result<Seen, Seen> {
        let mut seen = self.read();
        while seen.is(from) && !seen.is(unless | CLAIMED) {
            match self.0.cmpxchg(seen.0, new(seen), Full) {
                Ok(_) => return Ok(seen),
                Err(actual) => seen = Seen(actual),
            }
        }
        Err(seen)
    }

    /// Moves an MR that is not seized from a phase of `from` to `to`.
    #[inline]
    pub(crate) fn advance(&self, from: u32, to: u32) -> Result<Seen, Seen> {
        self.update(from, SEIZED, |seen| seen.in_phase(to))
    }

    /// Moves an MR that is mapped and not seized to `REGISTERING`.
    #[inline]
    pub(crate) fn bind(&self) -> Result<Seen, Seen> {
        self.update(MAPPED, SEIZED, |seen| {
            seen.in_phase(REGISTERING).wrapping_add(BINDING)
        })
    }

    /// Like [`State::advance`], but also if it is seized. No new work request may follow from it.
    #[inline]
    pub(crate) fn retreat(&self, from: u32, to: u32) -> Result<Seen, Seen> {
        self.update(from, 0, |seen| seen.in_phase(to))
    }

    /// Keeps revokers off an MR that is in a phase of `from`, and is not seized.
    #[inline]
    pub(crate) fn claim(&self, from: u32) -> Result<Claim<'_>, Seen> {
        let seen = self.update(from, SEIZED, |seen| seen.0 | CLAIMED)?;
        Ok(Claim { state: self, seen })
    }

    /// Sets `SEIZED`, and returns the state before. Sleeps.
    pub(crate) fn seize(&self) -> Seen {
        loop {
            match self.update(PHASES, 0, |seen| seen.0 | SEIZED) {
                Ok(seen) => return seen,
                Err(_) => fsleep(CLAIM_POLL),
            }
        }
    }

    /// Seizes a bound MR if `wanted`, which is asked within the one binding, agrees. Sleeps.
    pub(crate) fn seize_bound_if(&self, wanted: impl Fn() -> bool) -> bool {
        loop {
            let seen = Seen(self.0.load(Acquire));
            if !seen.is(BOUND) || !wanted() {
                return false;
            }
            if seen.is(CLAIMED) {
                fsleep(CLAIM_POLL);
            } else if self.0.cmpxchg(seen.0, seen.0 | SEIZED, Full).is_ok() {
                return true;
            }
        }
    }

    /// Adds `flags` to a state that is seized, and so cannot be claimed.
    pub(crate) fn mark(&self, flags: u32) {
        let _ = self.update(SEIZED, 0, |seen| seen.0 | flags);
    }
}

/// Exclusive access to an MR and its page list.
#[must_use]
pub(crate) struct Claim<'a> {
    state: &'a State,
    seen: Seen,
}

impl Claim<'_> {
    #[inline]
    pub(crate) fn end(self, phase: u32) {
        self.state.0.store(self.seen.in_phase(phase), Release);
    }
}
