// SPDX-License-Identifier: GPL-2.0

//! Growing and shrinking.

use super::{
    entry::OwnedEntry,
    state::{Phase, PoolState, HOME},
    FreeList, Pool, PoolOps,
};
use crate::sys::{
    reclaim::{self, NoIo},
    shrinker::Shrink,
};
use kernel::{
    alloc::{flags::__GFP_NOWARN, Flags},
    prelude::*,
    sync::Arc,
};

/// How soon growth is tried again after a failure.
const RETRY_MSECS: u32 = 100;

impl<S: PoolOps> PoolState<S> {
    /// Counts an entry against `max` before it is made, if there is room.
    pub(super) fn reserve(&mut self, pool: &Pool<S>) -> bool {
        let room = self.live + self.in_transit < pool.limits.max;
        self.in_transit += usize::from(room);
        self.making += usize::from(room);
        room
    }

    /// As [`PoolState::reserve`], if memory can also stand more entries above the reserves.
    pub(super) fn reserve_growth(&mut self, pool: &Pool<S>) -> bool {
        let (mut floors, mut owed) = (0, false);
        for bin in self.bins() {
            floors += bin.floor;
            owed |= bin.owned < bin.floor;
        }
        let above = self.live.saturating_sub(pool.limits.min.max(floors));
        (owed || reclaim::check_mem_growth(pool.limits.bytes::<S>(above)).is_ok())
            && self.reserve(pool)
    }

    /// The shelf that most needs an entry: reserves first, then that of the first waiter.
    fn neediest(&mut self, pool: &Pool<S>) -> Option<Arc<FreeList<S>>> {
        if self.live >= pool.limits.max {
            self.bins().for_each(|bin| bin.wanted = 0);
            return None;
        }
        let below_min = self.live < pool.limits.min;
        let first = self.queue.first_shelf();
        let first = first.and_then(|index| Some(self.at(index)?.grows_on));
        let mut best = None;
        for bin in self.bins() {
            let index = bin.free_list.index;
            let rank = match bin.wanted {
                _ if bin.phase != Phase::Open => continue,
                _ if bin.owned < bin.floor => 0,
                1.. if first == Some(index) => 1,
                1.. => 2,
                0 if below_min && index == HOME => 3,
                0 => continue,
            };
            if best.is_none_or(|(least, _)| rank < least) {
                best = Some((rank, &bin.free_list));
            }
        }
        best.map(|(_, free_list)| free_list.clone())
    }

    /// Dooms one entry that a shrinker or a sweep has marked, if one is still idle and spare.
    fn trim(&mut self, pool: &Pool<S>) {
        let spare = self.live > pool.limits.min && !self.queue.has_waiting();
        let victim = self.bins().filter(|bin| bin.unwanted > 0).find_map(|bin| {
            let mut token = None;
            if spare && bin.above_floor() > 0 {
                if bin.depot.len() == 0 {
                    bin.seal();
                }
                token = bin.pop();
            }
            bin.unwanted = token.as_ref().map_or(0, |_| bin.unwanted - 1);
            token
        });
        if let Some(token) = victim {
            self.mark_for_free(token);
        }
    }

    /// Counts the idle entries above the reserves that are not yet marked, and marks up to `mark`.
    fn surplus(&mut self, pool: &Pool<S>, mut mark: usize) -> usize {
        let marked: usize = self.bins().map(|bin| bin.unwanted).sum();
        let allowed = self.live.saturating_sub(pool.limits.min + marked);
        let mut found = 0;
        for bin in self.bins() {
            let mut idle = bin.depot.len();
            if bin.sealed.is_none() {
                idle += bin.free_list.magazines.estimate();
            }
            let spare = idle.min(bin.above_floor()).saturating_sub(bin.unwanted);
            let spare = spare.min(allowed - found);
            found += spare;
            bin.unwanted += spare.min(mark);
            mark = mark.saturating_sub(spare);
        }
        found
    }

    /// Schedules a sweep if the pool is above its reserves.
    fn watch_idle(&mut self, pool: &Pool<S>) {
        let wanted = !self.sweeping && pool.limits.idle_msecs > 0 && self.live > pool.limits.min;
        if wanted && self.bins().any(|bin| bin.above_floor() > 0) {
            self.sweeping = true;
            pool.idle_work.schedule_in(pool.limits.idle_msecs);
        }
    }
}

impl<S: PoolOps> FreeList<S> {
    /// Makes the entry for which [`PoolState::reserve`] kept room.
    ///
    /// Making may use the label's hardware, so a release of the shelf waits for it.
    pub(super) fn make_reserved(self: &Arc<Self>, flags: Flags) -> Result {
        let pool = &*self.pool;
        let made = OwnedEntry::make(self, flags);
        let mut state = pool.state.lock();
        state.in_transit -= 1;
        state.making -= 1;
        if state.making == 0 {
            pool.made.notify_all();
        }
        let (token, listed) = made?;
        let bin = state.bin(self).ok_or(ENODEV)?;
        bin.add(listed);
        bin.depot.push(token);
        bin.wanted = bin.wanted.saturating_sub(1);
        state.live += 1;
        state.watch_idle(pool);
        state.serve();
        Ok(())
    }
}

impl<S: PoolOps> Pool<S> {
    /// Retires one doomed entry, if there is one. The caller holds `upkeep`.
    pub(super) fn retire_one(&self) -> bool {
        let doomed = self.state.lock().doomed.pop();
        let Some(token) = doomed else { return false };
        self.ops
            .destroy(&token.entry().item, token.free_list().class());
        drop(token);
        self.state.lock().in_transit -= 1;
        kernel::task::might_sleep();
        true
    }

    /// Returns once every entry discarded before the call has been retired. Sleeps.
    pub(crate) fn reap(&self) {
        let _upkeep = self.upkeep.lock();
        let _no_io = NoIo::new();
        while self.retire_one() {}
    }

    /// The keeper's job: retires, trims and grows until nothing is left to do.
    pub(super) fn keep(&self) {
        loop {
            let _upkeep = self.upkeep.lock();
            let _no_io = NoIo::new();
            self.state.lock().trim(self);
            if self.retire_one() {
                continue;
            }
            let mut state = self.state.lock();
            let Some(free_list) = state.neediest(self) else {
                return;
            };
            // Without room, memory is short, or a get is making the last entry and may yet fail to.
            let room = state.reserve_growth(self);
            drop(state);
            if !room || free_list.make_reserved(GFP_KERNEL | __GFP_NOWARN).is_err() {
                return self.back_off();
            }
        }
    }

    /// Drops the orders that nobody waits for, and tries the others later.
    fn back_off(&self) {
        let mut state = self.state.lock();
        if !state.queue.has_waiting() && state.making == 0 {
            state.bins().for_each(|bin| bin.wanted = 0);
        }
        self.resize_work.schedule_in(RETRY_MSECS);
    }

    /// The sweeper's job: marks the entries that nobody has needed since its last run.
    pub(super) fn sweep(&self) {
        let mut state = self.state.lock();
        for bin in state.bins() {
            let gets = bin.gets();
            let unused = core::mem::replace(&mut bin.gets_at_sweep, gets) == gets;
            let low_water = core::mem::replace(&mut bin.low_water, bin.depot.len());
            // Lending shows only in the depot, so an unused shelf gives up just its magazines.
            let cached = match bin.sealed {
                None if unused => bin.free_list.magazines.count(),
                _ => 0,
            };
            bin.unwanted = (low_water + cached).min(bin.above_floor());
        }
        state.sweeping = false;
        state.watch_idle(self);
        self.resize_work.schedule();
    }
}

impl<S: PoolOps> Shrink for Pool<S> {
    fn count(&self) -> usize {
        self.state.lock().surplus(self, 0)
    }

    fn scan(&self, count: usize) -> usize {
        let marked = self.state.lock().surplus(self, count).min(count);
        if marked > 0 {
            self.resize_work.schedule();
        }
        marked
    }
}
