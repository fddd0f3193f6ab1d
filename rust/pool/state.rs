// SPDX-License-Identifier: GPL-2.0

//! What a pool's lock guards: where every entry is.

use super::{
    entry::{Entry, OwnedEntry, Stack},
    queue::Queue,
    turn::Turns,
    FreeList, PoolOps, PoolStats,
};
use crate::sys::memory::LargeVec;
use kernel::{
    list::{List, ListArc},
    prelude::*,
    sync::Arc,
};

/// The shelf on which a pool's `min` is made, and which inherits from released shelves.
pub(super) const HOME: usize = 0;

/// How far a pool or a shelf has come towards its end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// Closed, and the stock is to be told when the last entry is back.
    Abandoned,
    Closed,
}

/// The locked half of a shelf.
///
/// # Invariants
///
/// `all_entries` lists the `owned` entries that name `free_list` and are not doomed.
pub(super) struct FreeListState<S: PoolOps> {
    pub(super) free_list: Arc<FreeList<S>>,
    pub(super) phase: Phase,
    pub(super) depot: Stack<S>,
    pub(super) all_entries: List<Entry<S>>,
    pub(super) owned: usize,
    /// Entries that neither shrinking nor another shelf's need takes away.
    pub(super) floor: usize,
    /// The bin that grows when this one is short.
    pub(super) grows_on: usize,
    /// Entries still to be made.
    pub(super) wanted: usize,
    /// Idle entries still to be destroyed.
    pub(super) unwanted: usize,
    /// While sealed, the untroubled operations left until it is unsealed.
    pub(super) sealed: Option<usize>,
    /// Its idle entries are kept for a waiter.
    pub(super) claimed: bool,
    /// A waiter on this shelf was passed over, so those behind it are too.
    pub(super) blocked: bool,
    /// The least that the depot has held since the last sweep.
    pub(super) low_water: usize,
    pub(super) gets_at_sweep: u64,
    /// Only the counters are kept up, and without the magazines' gets.
    pub(super) counts: PoolStats,
}

impl<S: PoolOps> FreeListState<S> {
    pub(super) fn new(free_list: Arc<FreeList<S>>, floor: usize, grows_on: usize) -> Self {
        Self {
            free_list,
            phase: Phase::Open,
            depot: Stack::new(),
            all_entries: List::new(),
            owned: 0,
            floor,
            grows_on,
            wanted: 0,
            unwanted: 0,
            sealed: None,
            claimed: false,
            blocked: false,
            low_water: 0,
            gets_at_sweep: 0,
            counts: PoolStats::default(),
        }
    }

    /// Brings all idle entries to the depot, and keeps them coming there for a while.
    pub(super) fn seal(&mut self) {
        let magazines = &self.free_list.magazines;
        if self.sealed.replace(magazines.slot_count()).is_none() {
            magazines.seal(&mut self.depot);
        }
    }

    /// Whether no entry is out, for certain.
    pub(super) fn is_whole(&mut self) -> bool {
        self.seal();
        self.depot.len() == self.owned
    }

    pub(super) fn above_floor(&self) -> usize {
        self.owned.saturating_sub(self.floor)
    }

    pub(super) fn pop(&mut self) -> Option<OwnedEntry<S>> {
        let token = self.depot.pop();
        self.low_water = self.low_water.min(self.depot.len());
        token
    }

    pub(super) fn add(&mut self, listed: ListArc<Entry<S>>) {
        self.all_entries.push_back(listed);
        self.owned += 1;
    }

    /// Takes the entry of `token` off the roster, if it is of this shelf. The caller then dooms
    /// it or enrols it elsewhere.
    pub(super) fn remove(&mut self, token: &OwnedEntry<S>) -> Option<ListArc<Entry<S>>> {
        if !Arc::ptr_eq(token.free_list(), &self.free_list) {
            return None;
        }
        // SAFETY: The entry names this shelf, so it is on this roster or, if doomed, on none.
        let listed = unsafe { self.all_entries.remove(token.entry()) }?;
        self.owned -= 1;
        Some(listed)
    }

    pub(super) fn gets(&self) -> u64 {
        self.counts
            .gets
            .wrapping_add(self.free_list.magazines.gets())
    }

    pub(super) fn stats(&self) -> PoolStats {
        let idle = self.depot.len() + self.free_list.magazines.count();
        PoolStats {
            allocated: self.owned,
            out: self.owned.saturating_sub(idle),
            gets: self.gets(),
            ..self.counts
        }
    }
}

/// The locked half of a pool. `live + in_transit` is what `max` bounds.
pub(super) struct PoolState<S: PoolOps> {
    pub(super) phase: Phase,
    /// Indexed by [`FreeList::index`]. A released shelf leaves a gap for a later one.
    pub(super) bins: LargeVec<Option<FreeListState<S>>>,
    /// Entries that are idle or out, those of released shelves included.
    pub(super) live: usize,
    /// Entries being made or retired.
    pub(super) in_transit: usize,
    /// Those of `in_transit` that are being made.
    pub(super) making: usize,
    /// Entries to be retired.
    pub(super) doomed: Stack<S>,
    pub(super) queue: Queue<S>,
    pub(super) turns: Turns<S>,
    /// The sweeper is scheduled.
    pub(super) sweeping: bool,
    /// The counters of released shelves.
    pub(super) past: PoolStats,
}

// Nothing is pinned in place: entries and waiters do not point back at their lists.
impl<S: PoolOps> Unpin for PoolState<S> {}

impl<S: PoolOps> PoolState<S> {
    pub(super) fn new() -> Self {
        Self {
            phase: Phase::Open,
            bins: LargeVec::new(),
            live: 0,
            in_transit: 0,
            making: 0,
            doomed: Stack::new(),
            queue: Queue::new(),
            turns: Turns::new(),
            sweeping: false,
            past: PoolStats::default(),
        }
    }

    pub(super) fn at(&mut self, index: usize) -> Option<&mut FreeListState<S>> {
        self.bins.get_mut(index)?.as_mut()
    }

    /// The bin of `free_list`, unless that was released.
    pub(super) fn bin(&mut self, free_list: &FreeList<S>) -> Option<&mut FreeListState<S>> {
        self.at(free_list.index)
            .filter(|bin| core::ptr::eq(&*bin.free_list, free_list))
    }

    /// The bin of `free_list`, if it still serves gets.
    pub(super) fn open_bin(&mut self, free_list: &FreeList<S>) -> Result<&mut FreeListState<S>> {
        self.bin(free_list)
            .filter(|bin| bin.phase == Phase::Open)
            .ok_or(ENODEV)
    }

    pub(super) fn bins(&mut self) -> impl Iterator<Item = &mut FreeListState<S>> {
        self.bins.iter_mut().flatten()
    }

    /// Whether no entry is out, for certain.
    pub(super) fn is_whole(&mut self) -> bool {
        let mut idle = 0;
        for bin in self.bins() {
            bin.seal();
            idle += bin.depot.len();
        }
        idle == self.live
    }

    /// Queues an entry of a shelf that has not been released for retirement.
    pub(super) fn mark_for_free(&mut self, mut token: OwnedEntry<S>) {
        self.turns.returned(&mut token);
        if let Some(bin) = self.bin(token.free_list()) {
            bin.remove(&token);
        }
        self.live -= 1;
        self.in_transit += 1;
        self.doomed.push(token);
    }

    /// Returns an entry to its depot, or hands it back if its shelf was released.
    pub(super) fn put_free(&mut self, mut token: OwnedEntry<S>) -> Option<OwnedEntry<S>> {
        self.turns.returned(&mut token);
        match self.bin(token.free_list()) {
            Some(bin) => {
                bin.depot.push(token);
                None
            }
            None => {
                self.live -= 1;
                Some(token)
            }
        }
    }

    /// Moves an entry from its depot to the shelf `to`, or dooms it if it cannot be converted.
    pub(super) fn convert(
        &mut self,
        mut token: OwnedEntry<S>,
        to: &Arc<FreeList<S>>,
    ) -> Result<OwnedEntry<S>> {
        let pool = to.pool();
        let (item, from) = (&token.entry().item, token.free_list());
        if let Err(error) = pool.ops.convert(item, from.class(), to.class()) {
            self.mark_for_free(token);
            pool.resize_work.schedule();
            return Err(error);
        }
        let listed = self.bin(from).and_then(|bin| bin.remove(&token));
        if let (Some(listed), Some(bin)) = (listed, self.bin(to)) {
            // INVARIANT: The entry changes roster and shelf together.
            bin.add(listed);
            token.set_shelf(to.clone());
        }
        Ok(token)
    }

    /// Ends a locked get or put: gives the next ones their lock-free path back, if it is time.
    pub(super) fn relax(&mut self, free_list: &FreeList<S>, after_put: bool) {
        if self.queue.has_waiting() {
            return;
        }
        let Ok(bin) = self.open_bin(free_list) else {
            return;
        };
        if let Some(left) = bin.sealed {
            bin.sealed = left.checked_sub(1);
            if bin.sealed.is_some() {
                return;
            }
            free_list.magazines.unseal();
        }
        free_list.magazines.level(&mut bin.depot, after_put);
        bin.low_water = bin.low_water.min(bin.depot.len());
    }

    pub(super) fn stats(&mut self) -> PoolStats {
        let mut sum = PoolStats {
            allocated: self.live,
            out: self.live,
            ..self.past
        };
        for bin in self.bins() {
            let stats = bin.stats();
            sum.out = sum.out.saturating_sub(stats.allocated - stats.out);
            sum.add_counters(&stats);
        }
        sum
    }
}

impl PoolStats {
    pub(super) fn add_counters(&mut self, other: &Self) {
        self.gets = self.gets.wrapping_add(other.gets);
        self.misses += other.misses;
        self.discards += other.discards;
    }
}
