// SPDX-License-Identifier: GPL-2.0

//! An owner's leases, counted for each slot. Only [`Holds::new`] and [`Holds::spare`] allocate.

use crate::sys::hash_table::{HashTable, Probe};
use kernel::prelude::*;

/// How many holds a new owner has room for.
const FIRST_ROOM: usize = 8;

/// Spreads slot numbers over the table, and is undone by `UNSPREAD`.
const SPREAD: u32 = 0x9e37_79b1;
const UNSPREAD: u32 = 0x0e8b_2f51;
static_assert!(SPREAD.wrapping_mul(UNSPREAD) == 1);

/// No slot has this number.
const VACANT: u32 = u32::MAX;

fn slot_of(hash: u32) -> u32 {
    hash.swap_bytes().wrapping_mul(UNSPREAD)
}

/// A *hold* is one or more leases on a slot. A slot may have one in `single` and one in `table`.
pub(super) struct Holds {
    /// The slot of one hold, so that an owner with one buffer in use never needs the table.
    single: u32,
    /// The leases on that slot beyond the first. 64 bits do not run out.
    extra: u64,
    table: HashTable,
}

impl Holds {
    pub(super) fn new() -> Result<Self> {
        let table = HashTable::new(FIRST_ROOM)?;
        Ok(Self {
            single: VACANT,
            extra: 0,
            table,
        })
    }

    #[inline]
    fn probe(&self, slot: u32) -> Probe {
        self.table
            .find(slot.wrapping_mul(SPREAD).swap_bytes(), |_| true)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.single == VACANT && self.table.is_empty()
    }

    pub(super) fn has(&self, slot: u32) -> bool {
        self.single == slot || self.probe(slot).value != 0
    }

    /// Counts a lease, and returns whether that makes a new hold. `None` if there is no room,
    /// which there always is for a slot that is held.
    #[inline(always)]
    pub(super) fn add(&mut self, slot: u32) -> Option<bool> {
        if self.single == VACANT {
            self.single = slot;
            return Some(true);
        }
        self.add_another(slot)
    }

    #[inline(never)]
    fn add_another(&mut self, slot: u32) -> Option<bool> {
        if self.single == slot {
            self.extra = self.extra.wrapping_add(1);
            return Some(false);
        }
        let probe = self.probe(slot);
        // A count that has stuck at the top keeps its hold until the owner goes.
        let counted = self.table.set(probe, probe.value.saturating_add(1));
        counted.then_some(probe.value == 0)
    }

    /// Takes a lease off, and returns whether that ends a hold. `None` if there is no such lease.
    #[inline(always)]
    pub(super) fn take(&mut self, slot: u32) -> Option<bool> {
        if self.single == slot && self.extra == 0 {
            self.single = VACANT;
            return Some(true);
        }
        self.take_another(slot)
    }

    #[inline(never)]
    fn take_another(&mut self, slot: u32) -> Option<bool> {
        if self.single == slot {
            self.extra -= 1;
            return Some(false);
        }
        let probe = self.probe(slot);
        match probe.value {
            0 => return None,
            1 => self.table.remove(probe),
            u32::MAX => {}
            count => _ = self.table.set(probe, count - 1),
        }
        Some(probe.value == 1)
    }

    /// For each place that a hold can have, the slot of the one that is there.
    pub(super) fn places(&self) -> impl Iterator<Item = Option<u32>> + '_ {
        let single = core::iter::once((self.single != VACANT).then_some(self.single));
        let slots = self.table.cells().map(|cell| Some(slot_of(cell?.0)));
        Iterator::chain(single, slots)
    }

    /// Ends the single hold, or else the one at `place` in the table, and returns its slot.
    pub(super) fn end_at(&mut self, place: usize) -> Option<u32> {
        if self.single == VACANT {
            return self.table.remove_at(place).map(slot_of);
        }
        self.extra = 0;
        Some(core::mem::replace(&mut self.single, VACANT))
    }

    pub(super) fn capacity(&self) -> usize {
        self.table.capacity()
    }

    /// The memory for [`Holds::grow_into`], beyond `capacity`.
    pub(super) fn spare(capacity: usize) -> Result<HashTable> {
        HashTable::new(capacity.saturating_mul(2))
    }

    pub(super) fn grow_into(&mut self, spare: &mut HashTable) {
        self.table.grow_into(spare);
    }
}
