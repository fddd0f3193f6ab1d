// SPDX-License-Identifier: GPL-2.0

//! Growing and shrinking.

use super::{
    entry::Token,
    ledger::{Ledger, Phase, HOME},
    Pool, Shelf, Stock,
};
use crate::sys::{
    reclaim::{self, NoIo},
    shrinker::Shrink,
    work::Run,
};
use kernel::{
    alloc::{flags::__GFP_NOWARN, Flags},
    prelude::*,
    sync::Arc,
};

/// How soon growth is tried again after a failure.
const RETRY_MSECS: u32 = 100;

/// One of a pool's jobs.
pub(super) struct Chore<S: Stock> {
    pub(super) pool: Arc<Pool<S>>,
    pub(super) run: fn(&Pool<S>),
}

impl<S: Stock> Run for Chore<S> {
    fn run(&self) {
        (self.run)(&self.pool);
    }
}

impl<S: Stock> Ledger<S> {
    /// Counts an entry against `max` before it is made, if there is room.
    pub(super) fn reserve(&mut self, pool: &Pool<S>) -> bool {
        let room = self.live + self.in_transit < pool.limits.max;
        self.in_transit += usize::from(room);
        self.making += usize::from(room);
        room
    }

    /// As [`Ledger::reserve`], if memory can also stand more entries above the reserves.
    pub(super) fn reserve_growth(&mut self, pool: &Pool<S>) -> bool {
        let (mut floors, mut owed) = (0, false);
        for bin in self.bins() {
            floors += bin.floor;
            owed |= bin.owned < bin.floor;
        }
        let above = self.live.saturating_sub(pool.limits.min.max(floors));
        (owed || reclaim::afford_more(pool.limits.bytes::<S>(above)).is_ok()) && self.reserve(pool)
    }

    /// The shelf that most needs an entry: reserves first, then that of the first waiter.
    fn neediest(&mut self, pool: &Pool<S>) -> Option<Arc<Shelf<S>>> {
        if self.live >= pool.limits.max {
            self.bins().for_each(|bin| bin.wanted = 0);
            return None;
        }
        let below_min = self.live < pool.limits.min;
        let first = self.queue.first_shelf();
        let first = first.and_then(|index| Some(self.at(index)?.grows_on));
        let mut best = None;
        for bin in self.bins() {
            let index = bin.shelf.index;
            let rank = match bin.wanted {
                _ if bin.phase != Phase::Open => continue,
                _ if bin.owned < bin.floor => 0,
                1.. if first == Some(index) => 1,
                1.. => 2,
                0 if below_min && index == HOME => 3,
                0 => continue,
            };
            if best.is_none_or(|(least, _)| rank < least) {
                best = Some((rank, &bin.shelf));
            }
        }
        best.map(|(_, shelf)| shelf.clone())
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
            self.doom(token);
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
                idle += bin.shelf.magazines.estimate();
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
            pool.sweeper.schedule_in(pool.limits.idle_msecs);
        }
    }
}

impl<S: Stock> Shelf<S> {
    /// Makes the entry for which [`Ledger::reserve`] kept room.
    ///
    /// Making may use the label's hardware, so a release of the shelf waits for it.
    pub(super) fn make_reserved(self: &Arc<Self>, flags: Flags) -> Result {
        let pool = &*self.pool;
        let made = Token::make(self, flags);
        let mut ledger = pool.ledger.lock();
        ledger.in_transit -= 1;
        ledger.making -= 1;
        if ledger.making == 0 {
            pool.made.notify_all();
        }
        let (token, listed) = made?;
        let bin = ledger.bin(self).ok_or(ENODEV)?;
        bin.enrol(listed);
        bin.depot.push(token);
        bin.wanted = bin.wanted.saturating_sub(1);
        ledger.live += 1;
        ledger.watch_idle(pool);
        ledger.serve();
        Ok(())
    }
}

impl<S: Stock> Pool<S> {
    /// Retires one doomed entry, if there is one. The caller holds `upkeep`.
    pub(super) fn retire_one(&self) -> bool {
        let doomed = self.ledger.lock().doomed.pop();
        let Some(token) = doomed else { return false };
        self.stock
            .retire(&token.entry().item, token.shelf().label());
        drop(token);
        self.ledger.lock().in_transit -= 1;
        kernel::task::might_sleep();
        true
    }

    /// Returns once every entry discarded before the call has been retired. Sleeps.
    pub(crate) fn reap(&self) {
        let _upkeep = self.upkeep.lock();
        let _no_io = NoIo::enter();
        while self.retire_one() {}
    }

    /// The keeper's job: retires, trims and grows until nothing is left to do.
    pub(super) fn keep(&self) {
        loop {
            let _upkeep = self.upkeep.lock();
            let _no_io = NoIo::enter();
            self.ledger.lock().trim(self);
            if self.retire_one() {
                continue;
            }
            let mut ledger = self.ledger.lock();
            let Some(shelf) = ledger.neediest(self) else {
                return;
            };
            // Without room, memory is short, or a get is making the last entry and may yet fail to.
            let room = ledger.reserve_growth(self);
            drop(ledger);
            if !room || shelf.make_reserved(GFP_KERNEL | __GFP_NOWARN).is_err() {
                return self.back_off();
            }
        }
    }

    /// Drops the orders that nobody waits for, and tries the others later.
    fn back_off(&self) {
        let mut ledger = self.ledger.lock();
        if !ledger.queue.has_waiting() && ledger.making == 0 {
            ledger.bins().for_each(|bin| bin.wanted = 0);
        }
        self.keeper.schedule_in(RETRY_MSECS);
    }

    /// The sweeper's job: marks the entries that nobody has needed since its last run.
    pub(super) fn sweep(&self) {
        let mut ledger = self.ledger.lock();
        for bin in ledger.bins() {
            let gets = bin.gets();
            let unused = core::mem::replace(&mut bin.gets_at_sweep, gets) == gets;
            let low_water = core::mem::replace(&mut bin.low_water, bin.depot.len());
            // Lending shows only in the depot, so an unused shelf gives up just its magazines.
            let cached = match bin.sealed {
                None if unused => bin.shelf.magazines.count(),
                _ => 0,
            };
            bin.unwanted = (low_water + cached).min(bin.above_floor());
        }
        ledger.sweeping = false;
        ledger.watch_idle(self);
        self.keeper.schedule();
    }
}

impl<S: Stock> Shrink for Pool<S> {
    fn count(&self) -> usize {
        self.ledger.lock().surplus(self, 0)
    }

    fn scan(&self, count: usize) -> usize {
        let marked = self.ledger.lock().surplus(self, count).min(count);
        if marked > 0 {
            self.keeper.schedule();
        }
        marked
    }
}
