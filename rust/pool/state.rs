// SPDX-License-Identifier: GPL-2.0

//! The state under a pool's spinlock: [`PoolState`], with a [`FreeListState`] for each free list.
//!
//! This file keeps the accounts. [`get`] decides which entries a get or a waiter receives, and
//! [`fairness`] how gets that cannot wait share them with the waiters.
//!
//! An entry of a shared list is counted in exactly one of `nr_entries` and `nr_in_transit`, except
//! that while its list is being released it may be in both. One of a reserve is in `nr_reserved`
//! instead of the first.

mod fairness;
mod get;
mod reserves;

pub(super) use reserves::{Reserves, Stack};

use super::{
    entry::{EntryStack, OwnedEntry, PoolEntry},
    waiter::{ReserveWaiters, WaitQueue},
    Compatibility, FreeList, Pool, PoolOps, PoolStats,
};
use crate::sys::LargeVec;
use fairness::Fairness;
use kernel::{
    list::{List, ListArc},
    prelude::*,
    sync::Arc,
};

/// The index of the list that has the pool's `min` entries, and takes over those of released lists.
pub(super) const FIRST_LIST: usize = 0;

/// Whether a pool or a free list accepts gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PoolPhase {
    Open,
    /// Closed, and [`PoolOps::drained`] is to be called after the last put.
    Draining,
    Closed,
}

/// Why [`PoolState::take`] failed.
enum TakeError {
    /// This many more free entries are needed.
    Short(usize),
    Failed(Error),
}

/// The part of a [`FreeList`] that the pool's spinlock protects.
///
/// # Invariants
///
/// `all_entries` has the `len` entries that belong to `free_list` and are not in `to_destroy`.
pub(super) struct FreeListState<S: PoolOps> {
    pub(super) free_list: Arc<FreeList<S>>,
    pub(super) phase: PoolPhase,
    /// The free entries that are not in a magazine.
    pub(super) depot: EntryStack<S>,
    /// Both the free entries and those that are out.
    pub(super) all_entries: List<PoolEntry<S>>,
    pub(super) len: usize,
    /// Neither shrinking nor eviction takes `len` below this.
    pub(super) min: usize,
    /// How many entries `resize_work` is still to allocate.
    pub(super) nr_to_alloc: usize,
    /// How many free entries `resize_work` is still to destroy.
    pub(super) nr_to_destroy: usize,
    /// While the magazines are disabled, the number of locked operations until they are enabled.
    pub(super) disabled_for: Option<usize>,
    /// The free entries are held for a waiter, so no later get may take them.
    held_for_waiter: bool,
    /// A waiter on this list or its reserves could not be served, so the later ones are skipped.
    blocked: bool,
    /// The number of waiters on this list and its reserves.
    nr_waiters: usize,
    /// If this is a reserve, its waiters. `held_for_waiter`, `blocked` and `nr_waiters` are
    /// only for shared lists.
    own_waiters: ReserveWaiters<S>,
    /// The depot's smallest size since the last idle scan.
    pub(super) low_water: usize,
    /// The value of [`FreeListState::gets`] at the last idle scan.
    pub(super) gets_at_scan: u64,
    /// Only `gets`, `misses` and `discards` are used. The magazines count their own gets.
    pub(super) counters: PoolStats,
}

impl<S: PoolOps> FreeListState<S> {
    pub(super) fn new(free_list: Arc<FreeList<S>>, min: usize) -> Self {
        Self {
            free_list,
            phase: PoolPhase::Open,
            depot: EntryStack::new(),
            all_entries: List::new(),
            len: 0,
            min,
            nr_to_alloc: 0,
            nr_to_destroy: 0,
            disabled_for: None,
            held_for_waiter: false,
            blocked: false,
            nr_waiters: 0,
            own_waiters: ReserveWaiters::EMPTY,
            low_water: 0,
            gets_at_scan: 0,
            counters: PoolStats::default(),
        }
    }

    pub(super) fn is_for(&self, free_list: &FreeList<S>) -> bool {
        core::ptr::eq(&*self.free_list, free_list)
    }

    fn can_supply(&self, to: &FreeList<S>) -> bool {
        self.free_list.compatibility(to) != Compatibility::No
    }

    /// Moves all free entries to the depot. The magazines stay disabled for one locked operation
    /// for each of their slots, which amortises the cost of visiting them all.
    fn disable_magazines(&mut self) {
        let magazines = &self.free_list.magazines;
        if self.disabled_for.replace(magazines.slot_count()).is_none() {
            magazines.disable(&mut self.depot);
        }
    }

    /// Whether no entry is out. Disables the magazines, for an exact answer.
    pub(super) fn is_idle(&mut self) -> bool {
        self.disable_magazines();
        self.depot.len() == self.len
    }

    /// The number of entries above the list's minimum.
    pub(super) fn excess(&self) -> usize {
        self.len.saturating_sub(self.min)
    }

    /// Takes an entry from the depot.
    pub(super) fn pop(&mut self) -> Option<OwnedEntry<S>> {
        let entry = self.depot.pop();
        self.low_water = self.low_water.min(self.depot.len());
        entry
    }

    /// Takes a free entry, from the magazines if need be, unless the list is at its minimum.
    pub(super) fn pop_excess(&mut self) -> Option<OwnedEntry<S>> {
        if self.excess() == 0 {
            return None;
        }
        if self.depot.len() == 0 {
            self.disable_magazines();
        }
        self.pop()
    }

    pub(super) fn add(&mut self, list_arc: ListArc<PoolEntry<S>>) {
        self.all_entries.push_back(list_arc);
        self.len += 1;
    }

    /// Removes `entry` from `all_entries`, if it belongs to this list. The caller then queues it
    /// for destruction, or adds it to another list.
    fn remove(&mut self, entry: &OwnedEntry<S>) -> Option<ListArc<PoolEntry<S>>> {
        if !self.is_for(entry.free_list()) {
            return None;
        }
        // SAFETY: The entry belongs to this free list, so it is on this `all_entries` or on none.
        let list_arc = unsafe { self.all_entries.remove(entry.entry()) }?;
        self.len -= 1;
        Some(list_arc)
    }

    /// Moves the first of `all_entries` to the end, and returns it. A walk by rotation can drop the
    /// lock between steps, since it has no cursor that a removal could invalidate.
    pub(super) fn rotate(&mut self) -> Option<Arc<PoolEntry<S>>> {
        let list_arc = self.all_entries.pop_front()?;
        let entry = list_arc.clone_arc();
        self.all_entries.push_back(list_arc);
        Some(entry)
    }

    pub(super) fn gets(&self) -> u64 {
        let lockless = self.free_list.magazines.gets();
        self.counters.gets.wrapping_add(lockless)
    }

    pub(super) fn stats(&self) -> PoolStats {
        let free = self.depot.len() + self.free_list.magazines.count();
        PoolStats {
            allocated: self.len,
            out: self.len.saturating_sub(free),
            gets: self.gets(),
            ..self.counters
        }
    }
}

/// The part of a pool that its spinlock protects. `max` bounds `nr_entries + nr_in_transit`.
pub(super) struct PoolState<S: PoolOps> {
    pub(super) phase: PoolPhase,
    /// The shared lists, by [`FreeList::index`]. The index of a released list is reused.
    pub(super) lists: LargeVec<Option<FreeListState<S>>>,
    pub(super) reserves: Reserves<S>,
    /// Entries that are free or out, including those that are still out from released lists.
    pub(super) nr_entries: usize,
    /// Entries that are being allocated or destroyed, including `to_destroy`.
    pub(super) nr_in_transit: usize,
    /// Like `nr_entries`, for the reserves.
    nr_reserved: usize,
    /// Entries of any list that are being allocated.
    pub(super) nr_allocating: usize,
    pub(super) to_destroy: EntryStack<S>,
    pub(super) waiters: WaitQueue<S>,
    fairness: Fairness<S>,
    pub(super) idle_scan_armed: bool,
    /// The summed counters of released lists.
    pub(super) released_stats: PoolStats,
}

// Nothing relies on the address: entries and waiters do not point back at their list heads.
impl<S: PoolOps> Unpin for PoolState<S> {}

impl<S: PoolOps> PoolState<S> {
    pub(super) fn new() -> Self {
        Self {
            phase: PoolPhase::Open,
            lists: LargeVec::new(),
            reserves: Reserves::new(),
            nr_reserved: 0,
            nr_entries: 0,
            nr_in_transit: 0,
            nr_allocating: 0,
            to_destroy: EntryStack::new(),
            waiters: WaitQueue::new(),
            fairness: Fairness::new(),
            idle_scan_armed: false,
            released_stats: PoolStats::default(),
        }
    }

    /// The place for the state of the list at `index`.
    #[inline]
    pub(super) fn slot(&mut self, index: usize) -> Option<&mut Option<FreeListState<S>>> {
        self.lists
            .get_mut(index)
            .or_else(|| self.reserves.get(index))
    }

    /// The state of the list at `index`.
    pub(super) fn at(&mut self, index: usize) -> Option<&mut FreeListState<S>> {
        self.slot(index)?.as_mut()
    }

    /// `nr_entries`, or for a reserve `nr_reserved`.
    pub(super) fn nr_entries_of(&mut self, free_list: &FreeList<S>) -> &mut usize {
        if free_list.is_reserve() {
            return &mut self.nr_reserved;
        }
        &mut self.nr_entries
    }

    /// The state of `free_list`, unless that is released.
    pub(super) fn of(&mut self, free_list: &FreeList<S>) -> Option<&mut FreeListState<S>> {
        let list = self.at(free_list.index)?;
        list.is_for(free_list).then_some(list)
    }

    /// The state of `free_list`, or `ENODEV` if that is closed.
    pub(super) fn open(&mut self, free_list: &FreeList<S>) -> Result<&mut FreeListState<S>> {
        let list = self.of(free_list).filter(|l| l.phase == PoolPhase::Open);
        list.ok_or(ENODEV)
    }

    /// The state of each shared list.
    pub(super) fn iter(&mut self) -> impl Iterator<Item = &mut FreeListState<S>> {
        self.lists.iter_mut().flatten()
    }

    /// The state of each shared list, and then of each reserve.
    pub(super) fn iter_all(&mut self) -> impl Iterator<Item = &mut FreeListState<S>> {
        Iterator::chain(self.lists.iter_mut().flatten(), self.reserves.iter())
    }

    pub(super) fn sum_of_mins(&mut self) -> usize {
        self.iter().map(|list| list.min).sum()
    }

    /// Whether no entry is out. Disables all magazines, for an exact answer.
    pub(super) fn is_idle(&mut self) -> bool {
        let mut free = 0;
        for list in self.iter_all() {
            list.disable_magazines();
            free += list.depot.len();
        }
        free == self.nr_entries + self.nr_reserved
    }

    /// Queues `entry` for `resize_work` to destroy. Its list must not be released.
    pub(super) fn queue_destroy(&mut self, mut entry: OwnedEntry<S>) {
        self.fairness.entry_returned(&mut entry);
        if let Some(list) = self.of(entry.free_list()) {
            list.remove(&entry);
        }
        let free_list = entry.free_list();
        *self.nr_entries_of(free_list) -= 1;
        self.nr_in_transit += free_list.charge();
        self.reserves.push(Stack::ToRefill, free_list.index);
        self.to_destroy.push(entry);
    }

    /// Puts `entry` in its depot. If its list is released, returns it for the caller to drop.
    pub(super) fn put_free(&mut self, mut entry: OwnedEntry<S>) -> Option<OwnedEntry<S>> {
        self.fairness.entry_returned(&mut entry);
        let Some(list) = self.of(entry.free_list()) else {
            *self.nr_entries_of(entry.free_list()) -= 1;
            return Some(entry);
        };
        list.depot.push(entry);
        if list.own_waiters.first().is_some() {
            let index = list.free_list.index;
            self.reserves.push(Stack::ToServe, index);
        }
        None
    }

    fn put_all_free(&mut self, mut entries: EntryStack<S>) {
        while let Some(entry) = entries.pop() {
            self.put_free(entry);
        }
    }

    /// Moves `entry`, just taken from its depot, to the list `to`. If [`PoolOps::convert`] fails,
    /// the entry is queued for destruction.
    pub(super) fn convert(
        &mut self,
        mut entry: OwnedEntry<S>,
        to: &Arc<FreeList<S>>,
    ) -> Result<OwnedEntry<S>> {
        let (item, from) = (&entry.entry().item, entry.free_list());
        if let Err(error) = to.pool.ops.convert(item, &from.class, &to.class) {
            self.queue_destroy(entry);
            to.pool.resize_work.schedule();
            return Err(error);
        }
        let list_arc = self.of(from).and_then(|list| list.remove(&entry));
        if let (Some(list_arc), Some(list)) = (list_arc, self.of(to)) {
            // INVARIANT: The entry changes `all_entries` and `free_list` together.
            list.add(list_arc);
            entry.set_free_list(to.clone());
        }
        Ok(entry)
    }

    /// Ends a locked get or put: enables the magazines if that is due, and rebalances this CPU's so
    /// that the next operations are lockless.
    pub(super) fn rebalance(&mut self, free_list: &FreeList<S>, after_put: bool) {
        // A reserve minds only its own waiters, but the put of a stolen entry must be seen.
        if self.waiters.has_waiting() && (!free_list.is_reserve() || self.fairness.has_stolen()) {
            return;
        }
        let list = self.open(free_list).ok();
        let Some(list) = list.filter(|list| list.own_waiters.first().is_none()) else {
            return;
        };
        if let Some(left) = list.disabled_for {
            list.disabled_for = left.checked_sub(1);
            if list.disabled_for.is_some() {
                return;
            }
            free_list.magazines.enable();
        }
        free_list.magazines.rebalance(&mut list.depot, after_put);
        list.low_water = list.low_water.min(list.depot.len());
    }

    /// Moves the pool to `phase`, closes its open lists, and fails the waiters.
    pub(super) fn close(&mut self, phase: PoolPhase) {
        self.phase = phase;
        for list in self.iter_all() {
            list.disable_magazines();
            if list.phase == PoolPhase::Open {
                list.phase = PoolPhase::Closed;
            }
        }
        self.serve_waiters();
    }

    pub(super) fn stats(&mut self) -> PoolStats {
        let mut sum = PoolStats {
            allocated: self.nr_entries + self.nr_reserved,
            out: self.nr_entries + self.nr_reserved,
            ..self.released_stats
        };
        for list in self.iter_all() {
            let stats = list.stats();
            sum.out = sum.out.saturating_sub(stats.allocated - stats.out);
            sum.add_counters(&stats);
        }
        sum
    }
}
