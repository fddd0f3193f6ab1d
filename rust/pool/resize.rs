// SPDX-License-Identifier: GPL-2.0

//! Growing and shrinking a [`Pool`].
//!
//! Gets, the shrinker and the idle scan may not sleep or allocate freely, so they only set targets:
//! a list's `nr_to_alloc` and `nr_to_destroy`, and the pool's `to_destroy`. [`Pool::resize`] then
//! does the work on a workqueue. An entry is charged against `max` before it is allocated, and
//! uncharged after it is destroyed.

use super::{
    state::{PoolPhase, PoolState, Stack, FIRST_LIST},
    FreeList, Pool, PoolOps,
};
use crate::sys::{reclaim, NoIo, Shrink};
use kernel::{
    prelude::*,
    sync::{Arc, MutexGuard},
};

/// The delay after a failure to grow.
const RETRY_MSECS: u32 = 100;

impl<S: PoolOps> FreeList<S> {
    /// Charges a new entry against `max`, if it fits. [`FreeList::alloc_charged`] must follow.
    pub(super) fn try_charge(&self, state: &mut PoolState<S>) -> bool {
        if !self.is_reserve() && state.nr_entries + state.nr_in_transit >= self.pool.limits.max {
            return false;
        }
        state.nr_in_transit += self.charge();
        state.nr_allocating += 1;
        true
    }

    /// Like [`FreeList::try_charge`], but beyond the minimums it also fails if memory is short.
    pub(super) fn try_charge_growth(&self, state: &mut PoolState<S>) -> bool {
        let limits = &self.pool.limits;
        let min = limits.min.max(state.sum_of_mins());
        let grown = limits.bytes::<S>(state.nr_entries.saturating_sub(min));
        let below_min = self.is_reserve() || state.iter().any(|list| list.len < list.min);
        (below_min || reclaim::check_mem_growth(grown).is_ok()) && self.try_charge(state)
    }
}

impl<S: PoolOps> Pool<S> {
    /// Takes `resize_lock`. Its holder is in `memalloc_noio`, since reclaim I/O may need this pool.
    pub(super) fn lock_resize(&self) -> (NoIo, MutexGuard<'_, ()>) {
        let guard = self.resize_lock.lock();
        (NoIo::new(), guard)
    }

    /// The function of `resize_work`: destroys and allocates entries until all targets are met.
    pub(super) fn resize(&self) {
        loop {
            let _resize_guard = self.lock_resize();
            self.shrink_one();
            if self.destroy_one() {
                continue;
            }
            let mut state = self.state.lock();
            // A reserve's entries are not charged, so only this keeps it within its size.
            if state.to_destroy.len() != 0 {
                continue;
            }
            let Some(free_list) = self.next_to_grow(&mut state) else {
                return;
            };
            // The charge fails if memory is short, or if a get is allocating the last entry. That
            // allocation may fail too, so retry in either case.
            let charged = free_list.try_charge_growth(&mut state);
            drop(state);
            if !charged || free_list.alloc_charged(GFP_KERNEL).is_err() {
                return self.back_off();
            }
        }
    }

    /// Picks the list for the next new entry: one below its minimum, then the first waiter's, then
    /// any that is to grow, and last the first list if the pool is below its minimum.
    fn next_to_grow(&self, state: &mut PoolState<S>) -> Option<Arc<FreeList<S>>> {
        while let Some(index) = state.reserves.top(Stack::ToRefill) {
            match state.at(index) {
                Some(list) if list.phase == PoolPhase::Open && list.len < list.min => {
                    return Some(list.free_list.clone());
                }
                _ => state.reserves.pop(Stack::ToRefill),
            };
        }
        if state.nr_entries >= self.limits.max {
            state.iter().for_each(|list| list.nr_to_alloc = 0);
            return None;
        }
        let below_min = state.nr_entries < self.limits.min;
        let waited_on = state.waiters.first_grows_on();
        let mut best = None;
        for list in state.iter() {
            let index = list.free_list.index;
            let rank = match list.nr_to_alloc {
                _ if list.phase != PoolPhase::Open => continue,
                _ if list.len < list.min => 0,
                1.. if waited_on == Some(index) => 1,
                1.. => 2,
                0 if below_min && index == FIRST_LIST => 3,
                0 => continue,
            };
            if best.is_none_or(|(least, _)| rank < least) {
                best = Some((rank, &list.free_list));
            }
        }
        best.map(|(_, free_list)| free_list.clone())
    }

    /// Retries later, and cancels the growth that nobody is waiting for.
    fn back_off(&self) {
        let mut state = self.state.lock();
        if !state.waiters.has_waiting() && state.nr_allocating == 0 {
            state.iter().for_each(|list| list.nr_to_alloc = 0);
        }
        self.resize_work.schedule_in(RETRY_MSECS);
    }

    /// Moves one entry to `to_destroy`, from a list that is to shrink and can still spare one.
    fn shrink_one(&self) {
        let mut state = self.state.lock();
        let may_shrink = state.nr_entries > self.limits.min && !state.waiters.has_waiting();
        let mut victim = None;
        for list in state.iter().filter(|list| list.nr_to_destroy > 0) {
            victim = if may_shrink { list.pop_excess() } else { None };
            if victim.is_some() {
                list.nr_to_destroy -= 1;
                break;
            }
            list.nr_to_destroy = 0;
        }
        if let Some(entry) = victim {
            state.queue_destroy(entry);
        }
    }

    /// Destroys one entry of `to_destroy`, if there is one. The caller holds `resize_lock`.
    pub(super) fn destroy_one(&self) -> bool {
        let entry = self.state.lock().to_destroy.pop();
        let Some(entry) = entry else { return false };
        let (class, charge) = (entry.free_list().class(), entry.free_list().charge());
        self.ops.destroy(&entry.entry().item, class);
        drop(entry);
        self.state.lock().nr_in_transit -= charge;
        kernel::task::might_sleep();
        true
    }

    /// Returns once every entry that was discarded before the call is destroyed. Sleeps.
    pub(crate) fn flush_discards(&self) {
        let _resize_guard = self.lock_resize();
        while self.destroy_one() {}
    }

    /// Counts the free entries above the minimums that are not yet in `nr_to_destroy`, and adds up
    /// to `to_destroy` of them to it.
    fn scan_excess(&self, mut to_destroy: usize) -> usize {
        let mut state = self.state.lock();
        let marked: usize = state.iter().map(|list| list.nr_to_destroy).sum();
        let allowed = state.nr_entries.saturating_sub(self.limits.min + marked);
        let mut found = 0;
        for list in state.iter() {
            let mut free = list.depot.len();
            if list.disabled_for.is_none() {
                free += list.free_list.magazines.estimate();
            }
            let spare = free.min(list.excess()).saturating_sub(list.nr_to_destroy);
            let spare = spare.min(allowed - found);
            found += spare;
            list.nr_to_destroy += spare.min(to_destroy);
            to_destroy = to_destroy.saturating_sub(spare);
        }
        found
    }

    /// Schedules [`Pool::scan_idle`] if the pool is above its minimums.
    pub(super) fn arm_idle_scan(&self, state: &mut PoolState<S>) {
        let Some(work) = &self.idle_work else { return };
        let may_shrink = state.nr_entries > self.limits.min;
        if may_shrink && !state.idle_scan_armed && state.iter().any(|list| list.excess() > 0) {
            state.idle_scan_armed = true;
            work.schedule_in(self.limits.idle_msecs);
        }
    }

    /// The function of `idle_work`: has the entries freed that were not needed since its last run.
    pub(super) fn scan_idle(&self) {
        let mut state = self.state.lock();
        for list in state.iter() {
            let gets = list.gets();
            let unused = core::mem::replace(&mut list.gets_at_scan, gets) == gets;
            let low_water = core::mem::replace(&mut list.low_water, list.depot.len());
            // `low_water` entries of the depot went unused, and without any get so did those in the
            // magazines. Borrowing by other lists lowers `low_water`, but is not counted in `gets`.
            let cached = match list.disabled_for {
                None if unused => list.free_list.magazines.count(),
                _ => 0,
            };
            list.nr_to_destroy = (low_water + cached).min(list.excess());
        }
        state.idle_scan_armed = false;
        self.arm_idle_scan(&mut state);
        self.resize_work.schedule();
    }
}

impl<S: PoolOps> Shrink for Pool<S> {
    fn count(&self) -> usize {
        self.scan_excess(0)
    }

    fn scan(&self, count: usize) -> usize {
        let marked = self.scan_excess(count).min(count);
        if marked > 0 {
            self.resize_work.schedule();
        }
        marked
    }
}
