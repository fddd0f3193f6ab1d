// SPDX-License-Identifier: GPL-2.0

//! A hash table of small numbers that never allocates once it is made, and so fits under a spinlock.

use super::memory::LargeVec;
use kernel::prelude::*;

#[derive(Clone, Copy, Default)]
struct Cell {
    hash: u32,
    /// 0 in an empty cell.
    value: u32,
}

/// Maps hashes to values other than 0, by linear probing. A hash may have several values.
///
/// # Invariants
///
/// The cells are a power of two, and at least half of them are empty.
pub(crate) struct HashTable {
    cells: LargeVec<Cell>,
    room: usize,
}

/// Where [`HashTable::find`] stopped. It is good until the table changes.
#[derive(Clone, Copy)]
pub(crate) struct Probe {
    index: usize,
    hash: u32,
    /// The value that was found, or 0.
    pub(crate) value: u32,
}

impl HashTable {
    /// Has room for at least `values`.
    pub(crate) fn new(values: usize) -> Result<Self> {
        let room = values.checked_next_power_of_two().ok_or(E2BIG)?;
        let count = room.checked_mul(2).ok_or(E2BIG)?;
        let cells = LargeVec::from_elem(Cell::default(), count, GFP_KERNEL)?;
        Ok(Self { cells, room })
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.cells.len() / 2
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.room == self.capacity()
    }

    #[inline]
    fn wrap(&self, index: usize) -> usize {
        index & self.cells.len().wrapping_sub(1)
    }

    #[inline]
    fn cell(&self, index: usize) -> Cell {
        self.cells.get(index).copied().unwrap_or_default()
    }

    /// Finds a value of `hash` that `wanted` accepts, or else the place for a new one.
    #[inline(always)]
    pub(crate) fn find(&self, hash: u32, mut wanted: impl FnMut(u32) -> bool) -> Probe {
        let mut index = self.wrap(hash as usize);
        loop {
            let Cell { hash: held, value } = self.cell(index);
            if value == 0 || (held == hash && wanted(value)) {
                return Probe { index, hash, value };
            }
            index = self.wrap(index.wrapping_add(1));
        }
    }

    /// Adds or changes the value at `probe`. Returns `false`, and does nothing, without room.
    #[inline]
    pub(crate) fn set(&mut self, probe: Probe, value: u32) -> bool {
        if probe.value == 0 {
            let Some(room) = self.room.checked_sub(1) else {
                return false;
            };
            self.room = room;
        }
        let hash = probe.hash;
        self.put(probe.index, Cell { hash, value });
        true
    }

    #[inline]
    fn put(&mut self, index: usize, cell: Cell) {
        if let Some(place) = self.cells.get_mut(index) {
            *place = cell;
        }
    }

    /// Removes the value at `probe`, if there is one, and closes the gap in its run.
    #[inline]
    pub(crate) fn remove(&mut self, probe: Probe) {
        if probe.value == 0 {
            return;
        }
        let (mut gap, mut index) = (probe.index, probe.index);
        loop {
            index = self.wrap(index.wrapping_add(1));
            let cell = self.cell(index);
            if cell.value == 0 {
                break;
            }
            let from_home = self.wrap(index.wrapping_sub(cell.hash as usize));
            if from_home >= self.wrap(index.wrapping_sub(gap)) {
                self.put(gap, cell);
                gap = index;
            }
        }
        self.put(gap, Cell::default());
        self.room = self.room.wrapping_add(1);
    }

    /// Removes what is in the cell at `index`, which may wrap, and returns its hash.
    pub(crate) fn remove_at(&mut self, index: usize) -> Option<u32> {
        let index = self.wrap(index);
        let Cell { hash, value } = self.cell(index);
        self.remove(Probe { index, hash, value });
        (value != 0).then_some(hash)
    }

    /// For each cell, its hash and value if it is in use.
    pub(crate) fn cells(&self) -> impl Iterator<Item = Option<(u32, u32)>> + '_ {
        let used = |cell: &Cell| (cell.value != 0).then_some((cell.hash, cell.value));
        self.cells.iter().map(used)
    }

    /// Moves into the empty table `larger`, if that is larger, and leaves the unused cells in it.
    pub(crate) fn grow_into(&mut self, larger: &mut Self) {
        if larger.capacity() > self.capacity() {
            for (hash, value) in self.cells().flatten() {
                larger.set(larger.find(hash, |_| false), value);
            }
            core::mem::swap(self, larger);
        }
    }
}
