// SPDX-License-Identifier: GPL-2.0

//! The lock-free, per-CPU front of a shelf.
//!
//! An entry changes hands by one compare-and-exchange on a slot, so nothing here depends on
//! staying on a CPU or on not being interrupted. A race can only make `top` wrong, which sends an
//! operation to the locked path, where [`Magazines::level`] mends it.

use super::{
    entry::{Stack, Token},
    Limits, Stock,
};
use crate::sys::{cpu, hint::Hint, slot::Slot};
use core::{marker::PhantomData, ptr};
use kernel::{cpu::nr_cpu_ids, prelude::*};

const MAX_SLOTS: usize = 64;
const CACHE_LINE: usize = 64;

const EMPTY: *mut c_void = ptr::null_mut();
/// Neither empty nor an entry, so both get and put fail on it.
const SEALED: *mut c_void = ptr::without_provenance_mut(1);

#[inline]
fn is_entry(value: *mut c_void) -> bool {
    value.addr() > SEALED.addr()
}

#[repr(align(64))]
struct Magazine {
    /// How many slots, from the first, are probably full.
    top: Hint<usize>,
    gets: Hint<usize>,
    slots: KVec<Slot>,
}

/// # Invariants
///
/// Each slot holds `EMPTY`, `SEALED`, or a raw `Token<S>` that it owns.
pub(super) struct Magazines<S: Stock> {
    all: KVec<Magazine>,
    cpu_mask: u32,
    depth: usize,
    _tokens: PhantomData<fn(S) -> S>,
}

impl<S: Stock> Magazines<S> {
    /// Makes magazines that together hold at most half of `entries`, or one entry each.
    pub(super) fn new(limits: &Limits, entries: usize) -> Result<Self> {
        let (count, cpu_mask, depth) = if limits.per_cpu {
            let cpus = nr_cpu_ids() as usize;
            (cpus, u32::MAX, entries.checked_div(2 * cpus).unwrap_or(0))
        } else {
            (1, 0, entries)
        };
        let depth = depth.clamp(1, MAX_SLOTS);
        // `kmalloc` aligns a power of two to its size, so no two CPUs share a line.
        let capacity = depth
            .next_power_of_two()
            .max(CACHE_LINE / size_of::<Slot>());

        let mut all = KVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            let mut slots = KVec::with_capacity(capacity, GFP_KERNEL)?;
            for _ in 0..depth {
                slots.push(Slot::new(EMPTY), GFP_KERNEL)?;
            }
            let (top, gets) = (Hint::new(0), Hint::new(0));
            all.push(Magazine { top, gets, slots }, GFP_KERNEL)?;
        }
        // INVARIANT: All slots are empty.
        Ok(Self {
            all,
            cpu_mask,
            depth,
            _tokens: PhantomData,
        })
    }

    #[inline]
    fn local(&self) -> Option<&Magazine> {
        self.all.get((cpu::current_hint() & self.cpu_mask) as usize)
    }

    #[inline]
    fn take(slot: &Slot) -> Option<Token<S>> {
        let seen = slot.peek();
        if !is_entry(seen) {
            return None;
        }
        let raw = slot.replace(seen, EMPTY)?;
        // SAFETY: The slot owned this token, and the exchange made it ours.
        Some(unsafe { Token::from_raw(raw) })
    }

    #[inline]
    fn give(slot: &Slot, token: Token<S>) -> Result<(), Token<S>> {
        let raw = token.into_raw();
        // INVARIANT: On success the slot owns the token.
        match slot.replace(EMPTY, raw) {
            Some(_) => Ok(()),
            // SAFETY: The slot did not take it, so it is still ours.
            None => Err(unsafe { Token::from_raw(raw) }),
        }
    }

    #[inline]
    pub(super) fn pop(&self) -> Option<Token<S>> {
        let magazine = self.local()?;
        let top = magazine.top.get().wrapping_sub(1);
        let token = Self::take(magazine.slots.get(top)?)?;
        magazine.top.set(top);
        magazine.gets.set(magazine.gets.get().wrapping_add(1));
        Some(token)
    }

    /// Puts `token` in a magazine of its own shelf, or hands it back.
    #[inline]
    pub(super) fn push(token: Token<S>) -> Result<(), Token<S>> {
        let Some(slot) = token.shelf().magazines.advance().map(ptr::from_ref) else {
            return Err(token);
        };
        // SAFETY: The entry keeps its shelf alive until the exchange gives the entry away, and
        // that is the last access.
        Self::give(unsafe { &*slot }, token)
    }

    /// Moves `top` past the next slot, ahead of filling it: afterwards the shelf may be gone.
    #[inline]
    fn advance(&self) -> Option<&Slot> {
        let magazine = self.local()?;
        let top = magazine.top.get();
        let slot = magazine.slots.get(top)?;
        magazine.top.set(top.wrapping_add(1));
        Some(slot)
    }

    /// Trades with `depot` until this CPU's magazine is half full, and one more after a put.
    pub(super) fn level(&self, depot: &mut Stack<S>, after_put: bool) {
        let Some(magazine) = self.local() else { return };
        let level = self.depth / 2 + usize::from(after_put);
        for token in magazine.slots.iter().skip(level).filter_map(Self::take) {
            depot.push(token);
        }
        let mut top = 0;
        for (index, slot) in magazine.slots.iter().take(level).enumerate() {
            if slot.peek() == EMPTY {
                let Some(token) = depot.pop() else { continue };
                if let Err(token) = Self::give(slot, token) {
                    depot.push(token);
                }
            }
            top = index + 1;
        }
        magazine.top.set(top);
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.all.iter().flat_map(|magazine| magazine.slots.iter())
    }

    /// Moves every entry to `depot`, and makes `pop` and `push` fail until `unseal`.
    pub(super) fn seal(&self, depot: &mut Stack<S>) {
        for slot in self.slots() {
            let raw = slot.swap(SEALED);
            if is_entry(raw) {
                // SAFETY: The slot owned this token, and the exchange made it ours.
                depot.push(unsafe { Token::from_raw(raw) });
            }
        }
    }

    pub(super) fn unseal(&self) {
        for magazine in &self.all {
            magazine.top.set(0);
        }
        for slot in self.slots() {
            slot.replace(SEALED, EMPTY);
        }
    }

    pub(super) fn slot_count(&self) -> usize {
        self.all.len() * self.depth
    }

    /// Counts the entries, slot by slot.
    pub(super) fn count(&self) -> usize {
        let mut count = 0;
        for slot in self.slots() {
            count += usize::from(is_entry(slot.peek()));
        }
        count
    }

    /// Guesses the number of entries in unsealed magazines, with one read for each CPU.
    pub(super) fn estimate(&self) -> usize {
        self.all.iter().map(|magazine| magazine.top.get()).sum()
    }

    /// Guesses the number of entries in this CPU's magazine.
    pub(super) fn local_estimate(&self) -> usize {
        self.local().map_or(0, |magazine| magazine.top.get())
    }

    pub(super) fn gets(&self) -> u64 {
        let each = self.all.iter().map(|magazine| magazine.gets.get() as u64);
        each.fold(0, u64::wrapping_add)
    }
}
