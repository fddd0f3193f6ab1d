// SPDX-License-Identifier: GPL-2.0

//! How many leases one owner has on each slot.
//!
//! The counts let a release be checked, and let the owner's teardown release what is left. Each
//! *counter* covers one or more leases, and is one user of its slot. Nothing but
//! [`LeaseCounts::new`] allocates, so the counts can live under the cache's spinlock.

use crate::sys::{HashTable, Probe};
use kernel::prelude::*;

const INITIAL_CAPACITY: usize = 8;

/// The table stores only hashes and counts, so the hash of a slot's index has to be reversible.
const MULTIPLIER: u32 = 0x9e37_79b1;
const INVERSE: u32 = 0x0e8b_2f51;
static_assert!(MULTIPLIER.wrapping_mul(INVERSE) == 1);

fn unhash(hash: u32) -> u32 {
    hash.swap_bytes().wrapping_mul(INVERSE)
}

/// Values of `single` that are not the index of a slot.
const VACANT: u32 = u32::MAX;
const CLOSED: u32 = u32::MAX - 1;

/// A slot may have two counters: one in `single`, and one in `table`.
pub(super) struct LeaseCounts {
    /// The slot of one counter, so that an owner with one buffer in use never needs the table.
    single: u32,
    /// The leases on that slot beyond the first. 64 bits do not overflow.
    extra: u64,
    table: HashTable,
}

impl LeaseCounts {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            single: VACANT,
            extra: 0,
            table: HashTable::new(INITIAL_CAPACITY)?,
        })
    }

    #[inline]
    fn probe(&self, slot: u32) -> Probe {
        let hash = slot.wrapping_mul(MULTIPLIER).swap_bytes();
        self.table.find(hash, |_| true)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.single >= CLOSED && self.table.is_empty()
    }

    pub(super) fn contains(&self, slot: u32) -> bool {
        self.single == slot || self.probe(slot).value != 0
    }

    /// Makes every later [`LeaseCounts::add`] fail. The counts must be empty.
    pub(super) fn close(&mut self) {
        self.single = CLOSED;
    }

    pub(super) fn is_closed(&self) -> bool {
        self.single == CLOSED
    }

    pub(super) fn capacity(&self) -> usize {
        self.table.capacity()
    }

    /// Swaps the table for `larger`, unless it has grown as much meanwhile.
    pub(super) fn grow_into(&mut self, larger: &mut HashTable) {
        self.table.grow_into(larger);
    }

    /// Counts a lease, and returns whether that took a new counter.
    ///
    /// Returns `None` if the counts are closed, or there is no room for a new counter.
    #[inline(always)]
    pub(super) fn add(&mut self, slot: u32) -> Option<bool> {
        if self.single == VACANT {
            self.single = slot;
            return Some(true);
        }
        self.add_slow(slot)
    }

    #[inline(never)]
    fn add_slow(&mut self, slot: u32) -> Option<bool> {
        if self.is_closed() {
            return None;
        }
        if self.single == slot {
            self.extra = self.extra.wrapping_add(1);
            return Some(false);
        }
        let probe = self.probe(slot);
        // A counter that saturates stays until the owner is torn down.
        let counted = self.table.set(probe, probe.value.saturating_add(1));
        counted.then_some(probe.value == 0)
    }

    /// Uncounts a lease on a valid `slot`, and returns whether that was the last of its counter.
    ///
    /// Returns `None` if there is no such lease.
    #[inline(always)]
    pub(super) fn remove(&mut self, slot: u32) -> Option<bool> {
        if self.single == slot && self.extra == 0 {
            self.single = VACANT;
            return Some(true);
        }
        self.remove_slow(slot)
    }

    #[inline(never)]
    fn remove_slow(&mut self, slot: u32) -> Option<bool> {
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

    /// For `single` and then each bucket of the table, the slot of the counter that is there.
    pub(super) fn buckets(&self) -> impl Iterator<Item = Option<u32>> + '_ {
        let single = core::iter::once((self.single < CLOSED).then_some(self.single));
        let table = self.table.buckets().map(|cell| Some(unhash(cell?.0)));
        Iterator::chain(single, table)
    }

    /// Removes the counter in `single`, or else the one in `bucket`, and returns its slot.
    pub(super) fn pop(&mut self, bucket: usize) -> Option<u32> {
        if self.single >= CLOSED {
            return self.table.remove_at(bucket).map(unhash);
        }
        self.extra = 0;
        Some(core::mem::replace(&mut self.single, VACANT))
    }
}
