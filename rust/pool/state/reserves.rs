// SPDX-License-Identifier: GPL-2.0

//! The table of a pool's reserves.
//!
//! A pool may have thousands, so nothing that happens to one looks at another. Those that need
//! attention are on a [`Stack`], which is linked through the table and so never allocates.

use super::{FreeListState, PoolOps};
use crate::sys::LargeVec;
use kernel::prelude::*;

/// The index of the first reserve. Those of the other free lists are all lower.
const FIRST_RESERVE: usize = usize::MAX / 2;

/// A set of indices. `ToRefill` and `ToServe` are hints: whoever pops an index checks its slot.
#[derive(Clone, Copy)]
pub(crate) enum Stack {
    /// The slots that have no reserve.
    Unused,
    /// The reserves that have lost an entry.
    ToRefill,
    /// The reserves whose first waiter may have to be completed.
    ToServe,
}

const NR_STACKS: usize = 3;

pub(crate) struct ReserveSlot<S: PoolOps> {
    list: Option<FreeListState<S>>,
    /// For each stack that the slot is on, the index below it.
    links: [Option<Option<usize>>; NR_STACKS],
}

pub(crate) struct Reserves<S: PoolOps> {
    slots: LargeVec<ReserveSlot<S>>,
    tops: [Option<usize>; NR_STACKS],
}

impl<S: PoolOps> Reserves<S> {
    pub(super) fn new() -> Self {
        Self {
            slots: LargeVec::new(),
            tops: [None; NR_STACKS],
        }
    }

    pub(crate) fn indices(&self) -> core::ops::Range<usize> {
        FIRST_RESERVE..FIRST_RESERVE + self.slots.len()
    }

    fn slot(&mut self, index: usize) -> Option<&mut ReserveSlot<S>> {
        self.slots.get_mut(index.checked_sub(FIRST_RESERVE)?)
    }

    pub(super) fn get(&mut self, index: usize) -> Option<&mut Option<FreeListState<S>>> {
        Some(&mut self.slot(index)?.list)
    }

    pub(super) fn iter(&mut self) -> impl Iterator<Item = &mut FreeListState<S>> {
        self.slots.iter_mut().filter_map(|slot| slot.list.as_mut())
    }

    /// Does nothing if `index` is on the stack already, or is not that of a reserve.
    pub(crate) fn push(&mut self, stack: Stack, index: usize) {
        let top = self.top(stack);
        if let Some(link @ None) = self.slot(index).map(|it| &mut it.links[stack as usize]) {
            *link = Some(top);
            self.tops[stack as usize] = Some(index);
        }
    }

    pub(crate) fn top(&self, stack: Stack) -> Option<usize> {
        self.tops[stack as usize]
    }

    pub(crate) fn pop(&mut self, stack: Stack) -> Option<usize> {
        let index = self.top(stack)?;
        self.tops[stack as usize] = self.slot(index)?.links[stack as usize].take()?;
        Some(index)
    }

    /// Allocates `len` empty slots for [`Reserves::grow`]. Sleeps.
    pub(crate) fn alloc_slots(len: usize) -> Result<LargeVec<ReserveSlot<S>>> {
        let mut slots = LargeVec::with_capacity(len, GFP_KERNEL)?;
        for _ in 0..len {
            let (list, links) = (None, [None; NR_STACKS]);
            slots.push(ReserveSlot { list, links }, GFP_KERNEL)?;
        }
        Ok(slots)
    }

    /// Moves to the longer `slots`, and leaves the old ones there.
    pub(crate) fn grow(&mut self, slots: &mut LargeVec<ReserveSlot<S>>) {
        let first_new = self.indices().end;
        for (new, old) in slots.iter_mut().zip(self.slots.iter_mut()) {
            core::mem::swap(new, old);
        }
        core::mem::swap(&mut self.slots, slots);
        for index in (first_new..self.indices().end).rev() {
            self.push(Stack::Unused, index);
        }
    }
}
