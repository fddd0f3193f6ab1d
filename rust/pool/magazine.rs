// SPDX-License-Identifier: GPL-2.0

//! The lock-free, per-CPU front of a shelf.
//!
//! An entry changes hands by one compare-and-exchange on a slot, so nothing here depends on
//! staying on a CPU or on not being interrupted. A race can only make a magazine's top wrong, which
//! sends an operation to the locked path, where [`Magazines::level`] mends it.

use super::{
    entry::{OwnedEntry, Stack},
    rack::{is_entry, take, Magazine, PerCpuMagazines, EMPTY, SEALED},
    PoolLimits, PoolOps,
};
use crate::sys::atomic_ptr::AtomicPtr;
use core::{marker::PhantomData, ptr};
use kernel::prelude::*;

/// # Invariants
///
/// Each slot holds `EMPTY`, `SEALED`, or a raw `OwnedEntry<S>` that it owns.
pub(super) struct Magazines<S: PoolOps> {
    rack: PerCpuMagazines,
    _tokens: PhantomData<fn(S) -> S>,
}

impl<S: PoolOps> Magazines<S> {
    /// Makes magazines that together hold at most half of `entries`, or one entry each.
    pub(super) fn new(limits: &PoolLimits, entries: usize) -> Result<Self> {
        // INVARIANT: All slots are empty.
        Ok(Self {
            rack: PerCpuMagazines::new(limits, entries)?,
            _tokens: PhantomData,
        })
    }

    #[inline]
    fn give(slot: &AtomicPtr, token: OwnedEntry<S>) -> Result<(), OwnedEntry<S>> {
        let raw = token.into_raw();
        // INVARIANT: On success the slot owns the token.
        match slot.cmpxchg(EMPTY, raw) {
            Some(_) => Ok(()),
            // SAFETY: The slot did not take it, so it is still ours.
            None => Err(unsafe { OwnedEntry::from_raw(raw) }),
        }
    }

    #[inline]
    pub(super) fn pop(&self) -> Option<OwnedEntry<S>> {
        let raw = self.rack.local().pop()?;
        // SAFETY: The slot owned this token, and the exchange made it ours.
        Some(unsafe { OwnedEntry::from_raw(raw.as_ptr()) })
    }

    /// Puts `token` in a magazine of its own shelf, or hands it back.
    #[inline]
    pub(super) fn push(token: OwnedEntry<S>) -> Result<(), OwnedEntry<S>> {
        // The top moves first, since the shelf may be gone once the slot is filled.
        let slot = token.free_list().magazines.rack.local().advance();
        let Some(slot) = slot.map(ptr::from_ref) else {
            return Err(token);
        };
        // SAFETY: The entry keeps its shelf alive until the exchange gives the entry away, and
        // that is the last access.
        Self::give(unsafe { &*slot }, token)
    }

    /// Trades with `depot` until this CPU's magazine is half full, and one more after a put.
    pub(super) fn level(&self, depot: &mut Stack<S>, after_put: bool) {
        let magazine = self.rack.local();
        let slots = magazine.slots();
        let level = slots.len() / 2 + usize::from(after_put);
        for raw in slots.iter().skip(level).filter_map(take) {
            // SAFETY: The slot owned this token, and the exchange made it ours.
            depot.push(unsafe { OwnedEntry::from_raw(raw.as_ptr()) });
        }
        let mut height = 0;
        for (index, slot) in slots.iter().take(level).enumerate() {
            if slot.read() == EMPTY {
                let Some(token) = depot.pop() else { continue };
                if let Err(token) = Self::give(slot, token) {
                    depot.push(token);
                }
            }
            height = index + 1;
        }
        magazine.set_height(height);
    }

    fn slots(&self) -> impl Iterator<Item = &AtomicPtr> {
        self.rack.all().flat_map(Magazine::slots)
    }

    /// Moves every entry to `depot`, and makes `pop` and `push` fail until `unseal`.
    pub(super) fn seal(&self, depot: &mut Stack<S>) {
        for slot in self.slots() {
            let raw = slot.xchg(SEALED);
            if is_entry(raw) {
                // SAFETY: The slot owned this token, and the exchange made it ours.
                depot.push(unsafe { OwnedEntry::from_raw(raw) });
            }
        }
    }

    pub(super) fn unseal(&self) {
        self.rack.all().for_each(|magazine| magazine.set_height(0));
        for slot in self.slots() {
            slot.cmpxchg(SEALED, EMPTY);
        }
    }

    pub(super) fn slot_count(&self) -> usize {
        self.rack.slot_count()
    }

    /// Counts the entries, slot by slot.
    pub(super) fn count(&self) -> usize {
        let mut count = 0;
        for slot in self.slots() {
            count += usize::from(is_entry(slot.read()));
        }
        count
    }

    /// Guesses the number of entries in unsealed magazines, with one read for each CPU.
    pub(super) fn estimate(&self) -> usize {
        self.rack.all().map(Magazine::height).sum()
    }

    /// Guesses the number of entries in this CPU's magazine.
    pub(super) fn local_estimate(&self) -> usize {
        self.rack.local().height()
    }

    pub(super) fn gets(&self) -> u64 {
        let each = self.rack.all().map(|magazine| magazine.gets() as u64);
        each.fold(0, u64::wrapping_add)
    }
}
