// SPDX-License-Identifier: GPL-2.0

//! How pools and shelves begin and end.

use super::{
    entry_bytes,
    magazine::Magazines,
    state::{FreeListState, Phase, PoolState, HOME},
    Compatibility, FreeList, Pool, PoolLimits, PoolOps,
};
use crate::sys::{
    memory::LargeVec,
    reclaim::{self, Budget, NoIo},
    shrinker::Shrinker,
    work::{DelayedWork, Workqueue},
};
use kernel::{
    alloc::flags::__GFP_NOWARN,
    prelude::*,
    sync::{new_condvar, new_mutex, new_spinlock_irq, Arc},
    task::might_sleep,
};

/// The largest `max`. It keeps every sum of counts far from overflow.
const MAX_ENTRIES: usize = 1 << 24;

impl PoolLimits {
    /// Roughly what `count` entries take.
    pub(super) fn bytes<S: PoolOps>(&self, count: usize) -> usize {
        count.saturating_mul(entry_bytes::<S>().saturating_add(self.extra_bytes))
    }
}

impl<S: PoolOps> Pool<S> {
    /// Makes a pool without shelves; its first shelf brings the `min` entries. Sleeps.
    ///
    /// `EINVAL` unless `min <= max`, `grow > 0`, and `max` is from 1 to 2^24.
    pub(crate) fn new(ops: S, mut limits: PoolLimits) -> Result<Arc<Self>> {
        if !(1..=MAX_ENTRIES).contains(&limits.max) || limits.min > limits.max || limits.grow == 0 {
            return Err(EINVAL);
        }
        limits.grow = limits.grow.min(limits.max);
        reclaim::check_mem_available(limits.bytes::<S>(limits.min.max(limits.grow)))?;

        let threads = ops.callback_threads();
        let pool = Arc::pin_init(
            try_pin_init!(Self {
                ops,
                limits,
                state <- new_spinlock_irq!(PoolState::new(), "ibal::Pool::ledger"),
                made <- new_condvar!("ibal::Pool::made"),
                upkeep <- new_mutex!((), "ibal::Pool::upkeep"),
                called <- new_condvar!("ibal::Pool::called"),
                shrinker <- new_mutex!(None, "ibal::Pool::shrinker"),
                resize_work: DelayedWork::new(Workqueue::Upkeep)?,
                callback_work: DelayedWork::parallel(threads)?,
                idle_work: DelayedWork::new(Workqueue::Upkeep)?,
            }),
            GFP_KERNEL,
        )?;
        pool.start().inspect_err(|_| pool.release())?;
        Ok(pool)
    }

    fn start(self: &Arc<Self>) -> Result {
        self.resize_work.start(self, |pool| pool.keep())?;
        self.callback_work
            .start(self, |pool| pool.run_callbacks())?;
        self.idle_work.start(self, |pool| pool.sweep())?;
        if self.limits.min < self.limits.max {
            let shrinker = Shrinker::register(c"ibal-pool", self.clone())?;
            *self.shrinker.lock() = Some(shrinker);
        }
        Ok(())
    }

    /// Adds a shelf that always has `floor` entries of its own, and makes them. Sleeps.
    ///
    /// With `grows_on`, the shelf is a fixed reserve: a shortage on it grows that other shelf,
    /// which must fit it and outlive it. `EINVAL` if the floors would add up to more than `max`,
    /// and `EBUSY` if the entries that would have to make room are out.
    pub(crate) fn add_free_list(
        self: &Arc<Self>,
        class: S::Class,
        floor: usize,
        grows_on: Option<&FreeList<S>>,
    ) -> Result<Arc<FreeList<S>>> {
        let upkeep = self.upkeep.lock();
        let no_io = NoIo::new();
        let index = self.vacancy(floor)?;
        reclaim::check_mem_available(self.limits.bytes::<S>(floor))?;
        let entries = grows_on.map_or(self.limits.max, |_| floor);
        let free_list = FreeList {
            magazines: Magazines::new(&self.limits, entries)?,
            class,
            pool: self.clone(),
            index,
        };
        let free_list = Arc::new(free_list, GFP_KERNEL)?;

        let mut state = self.state.lock();
        if state.phase != Phase::Open {
            return Err(ENODEV);
        }
        let grows_on = grows_on.map_or(index, |other| other.index);
        *state.bins.get_mut(index).ok_or(EINVAL)? =
            Some(FreeListState::new(free_list.clone(), floor, grows_on));
        state.serve();
        drop(state);

        let filled = free_list.fill(floor);
        drop((no_io, upkeep));
        filled.inspect_err(|_| free_list.release())?;
        Ok(free_list)
    }

    /// Finds or makes a gap in the ledger for a shelf with `floor`. The caller holds `upkeep`.
    fn vacancy(&self, floor: usize) -> Result<usize> {
        let mut state = self.state.lock();
        let floors: usize = state.bins().map(|bin| bin.floor).sum();
        if floor > self.limits.max - floors {
            return Err(EINVAL);
        }
        if let Some(index) = state.bins.iter().position(Option::is_none) {
            return Ok(index);
        }
        let len = state.bins.len();
        drop(state);

        let room = (2 * len).max(1);
        let mut bins = LargeVec::with_capacity(room, GFP_KERNEL)?;
        for _ in 0..room {
            bins.push(None, GFP_KERNEL)?;
        }
        let mut state = self.state.lock();
        for (new, old) in bins.iter_mut().zip(state.bins.iter_mut()) {
            *new = old.take();
        }
        core::mem::swap(&mut state.bins, &mut bins);
        Ok(len)
    }

    /// Visits the item of every entry, idle or out, at least once. Sleeps, and so may `visit`,
    /// but it must not wait for the pool. No item is retired meanwhile; those discarded before
    /// the end are retired when this returns.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&S::Item, &S::Class)) {
        let _upkeep = self.upkeep.lock();
        let _no_io = NoIo::new();
        let bins = self.state.lock().bins.len();
        for index in 0..bins {
            let owned = self.state.lock().at(index).map_or(0, |bin| bin.owned);
            for _ in 0..owned {
                // Rotating the roster needs no cursor that a removal could spoil.
                let next = self.state.lock().at(index).and_then(|bin| {
                    let listed = bin.all_entries.pop_front()?;
                    let entry = listed.clone_arc();
                    bin.all_entries.push_back(listed);
                    Some((entry, bin.free_list.clone()))
                });
                let Some((entry, free_list)) = next else {
                    break;
                };
                visit(&entry.item, &free_list.class);
                might_sleep();
            }
        }
        while self.retire_one() {}
    }

    /// Fails all gets and waiters with `ENODEV` from now on. Any context.
    pub(crate) fn refuse(&self) {
        self.state.lock().close(Phase::Closed);
    }

    /// As [`Pool::refuse`] if nothing is out; otherwise returns `false`. Any context.
    pub(crate) fn try_close(&self) -> bool {
        let mut state = self.state.lock();
        state.end_retry();
        let whole = state.is_whole();
        match whole {
            true => state.close(Phase::Closed),
            false => state.serve(),
        }
        whole
    }

    /// As [`Pool::refuse`], and returns whether nothing is out. If something is,
    /// [`PoolOps::drained`] follows, unless the pool is refused first. Any context.
    pub(crate) fn close_when_idle(&self) -> bool {
        let mut state = self.state.lock();
        state.end_retry();
        let whole = state.is_whole();
        state.close(if whole {
            Phase::Closed
        } else {
            Phase::Abandoned
        });
        whole
    }

    /// Refuses, ends the background work, and runs the waiters' last callbacks. Sleeps.
    pub(crate) fn stop(&self) {
        self.refuse();
        let shrinker = self.shrinker.lock().take();
        drop(shrinker);
        self.idle_work.stop();
        self.run_callbacks();
        self.callback_work.stop();
        // One that was due behind its waiter's running callback may be left.
        self.run_callbacks();
    }

    /// Stops, and releases every shelf. Sleeps. Calling it again does nothing.
    pub(crate) fn release(&self) {
        self.stop();
        // Up to here discarded entries were still retired in the background.
        self.resize_work.stop();
        loop {
            let last = self.state.lock().bins().last().map(|b| b.free_list.clone());
            let Some(free_list) = last else { break };
            free_list.release();
        }
        // Another thread may be in the midst of releasing a shelf.
        self.reap();
    }
}

impl<S: PoolOps> FreeList<S> {
    /// Makes the entries of a new shelf. The caller holds `upkeep`.
    fn fill(self: &Arc<Self>, floor: usize) -> Result {
        let pool = &*self.pool;
        let min = if self.index == HOME {
            pool.limits.min
        } else {
            0
        };
        let budget = Budget::new(pool.limits.bytes::<S>(floor.max(min)));
        loop {
            while pool.retire_one() {}
            let mut state = pool.state.lock();
            let below_min = state.live < min;
            let bin = state.open_bin(self)?;
            if bin.owned >= bin.floor && !below_min {
                return Ok(());
            }
            budget.check()?;
            if !state.make_room(self, 1, true) {
                return Err(EBUSY);
            }
            if state.reserve(pool) {
                drop(state);
                self.make_reserved(GFP_KERNEL | __GFP_NOWARN)?;
            }
        }
    }

    /// Closes the shelf in the phase that `decide` picks, given whether nothing is out, and
    /// returns the latter.
    fn close(&self, decide: impl FnOnce(bool) -> Option<Phase>) -> bool {
        let mut state = self.pool.state.lock();
        state.end_retry();
        let whole = state.bin(self).is_none_or(|bin| {
            let whole = bin.is_whole();
            bin.phase = decide(whole).unwrap_or(bin.phase);
            whole
        });
        state.serve();
        whole
    }

    /// [`Pool::refuse`] for this shelf alone.
    pub(crate) fn refuse(&self) {
        self.close(|_| Some(Phase::Closed));
    }

    /// [`Pool::try_close`] for this shelf alone.
    pub(crate) fn try_close(&self) -> bool {
        self.close(|whole| whole.then_some(Phase::Closed))
    }

    /// [`Pool::close_when_idle`] for this shelf alone.
    pub(crate) fn close_when_idle(&self) -> bool {
        self.close(|whole| match whole {
            true => Some(Phase::Closed),
            false => Some(Phase::Abandoned),
        })
    }

    /// Refuses, and retires every entry of the shelf, but for idle ones that can be refitted for
    /// the pool's first shelf. Sleeps. Calling it again does nothing.
    ///
    /// Entries that are out stay in memory, and count towards `max`, until they are put.
    pub(crate) fn release(&self) {
        let pool = &*self.pool;
        self.refuse();
        let _upkeep = pool.upkeep.lock();
        let _no_io = NoIo::new();
        let mut state = pool.state.lock();
        while state.making > 0 {
            pool.made.wait(&mut state);
        }
        drop(state);
        while self.migrate_one() {
            might_sleep();
        }

        let mut state = pool.state.lock();
        if state.bin(self).is_none() {
            return;
        }
        let Some(mut bin) = state.bins.get_mut(self.index).and_then(Option::take) else {
            return;
        };
        state.past.add_counters(&bin.stats());
        state.live -= bin.depot.len();
        // An entry that is put meanwhile must not make room before it is retired.
        state.in_transit += bin.owned;
        drop(state);

        while bin.depot.pop().is_some() {}
        while let Some(entry) = bin.all_entries.pop_front() {
            pool.ops.destroy(&entry.item, &self.class);
            might_sleep();
        }
        while pool.retire_one() {}

        let mut state = pool.state.lock();
        state.in_transit -= bin.owned;
        state.serve();
        pool.resize_work.schedule();
    }

    /// Moves one idle entry to the first shelf. Returns whether to go on.
    fn migrate_one(&self) -> bool {
        let mut state = self.pool.state.lock();
        let heir = state.at(HOME).filter(|home| {
            home.phase == Phase::Open
                && self
                    .pool
                    .ops
                    .compatibility(&self.class, &home.free_list.class)
                    == Compatibility::Convert
        });
        let Some(heir) = heir.map(|home| home.free_list.clone()) else {
            return false;
        };
        let Some(token) = state.bin(self).and_then(FreeListState::pop) else {
            return false;
        };
        if let Ok(token) = state.convert(token, &heir) {
            state.put_free(token);
        }
        true
    }
}
