// SPDX-License-Identifier: GPL-2.0

//! How pools and shelves begin and end.

use super::{
    entry_bytes,
    ledger::{Bin, Ledger, Phase, HOME},
    magazine::Magazines,
    upkeep::Chore,
    Fit, Limits, Pool, Shelf, Stock,
};
use crate::sys::{
    memory::AnyVec,
    reclaim::{self, Budget, NoIo},
    shrinker::Shrinker,
    work::{Job, Lane},
};
use kernel::{
    alloc::flags::__GFP_NOWARN,
    prelude::*,
    sync::{new_condvar, new_mutex, new_spinlock_irq, Arc},
    task::might_sleep,
};

/// The largest `max`. It keeps every sum of counts far from overflow.
const MAX_ENTRIES: usize = 1 << 24;

impl Limits {
    /// Roughly what `count` entries take.
    pub(super) fn bytes<S: Stock>(&self, count: usize) -> usize {
        count.saturating_mul(entry_bytes::<S>().saturating_add(self.extra_bytes))
    }
}

impl<S: Stock> Pool<S> {
    /// Makes a pool without shelves; its first shelf brings the `min` entries. Sleeps.
    ///
    /// `EINVAL` unless `min <= max`, `grow > 0`, and `max` is from 1 to 2^24.
    pub(crate) fn new(stock: S, mut limits: Limits) -> Result<Arc<Self>> {
        if !(1..=MAX_ENTRIES).contains(&limits.max) || limits.min > limits.max || limits.grow == 0 {
            return Err(EINVAL);
        }
        limits.grow = limits.grow.min(limits.max);
        reclaim::afford(limits.bytes::<S>(limits.min.max(limits.grow)))?;

        let threads = stock.callback_threads();
        let pool = Arc::pin_init(
            try_pin_init!(Self {
                stock,
                limits,
                ledger <- new_spinlock_irq!(Ledger::new(), "ibal::Pool::ledger"),
                made <- new_condvar!("ibal::Pool::made"),
                upkeep <- new_mutex!((), "ibal::Pool::upkeep"),
                called <- new_condvar!("ibal::Pool::called"),
                shrinker <- new_mutex!(None, "ibal::Pool::shrinker"),
                keeper: Job::new(Lane::Upkeep)?,
                herald: Job::parallel(threads)?,
                sweeper: Job::new(Lane::Upkeep)?,
            }),
            GFP_KERNEL,
        )?;
        let chore = |run| {
            let pool = pool.clone();
            Arc::new(Chore { pool, run }, GFP_KERNEL)
        };
        let keep = chore(Self::keep)?;
        let call = chore(Self::run_callbacks)?;
        let sweep = chore(Self::sweep)?;
        if limits.min < limits.max {
            let shrinker = Shrinker::register(c"ibal-pool", pool.clone())?;
            *pool.shrinker.lock() = Some(shrinker);
        }
        pool.keeper.start(keep);
        pool.herald.start(call);
        pool.sweeper.start(sweep);
        Ok(pool)
    }

    /// Adds a shelf that always has `floor` entries of its own, and makes them. Sleeps.
    ///
    /// With `grows_on`, the shelf is a fixed reserve: a shortage on it grows that other shelf,
    /// which must fit it and outlive it. `EINVAL` if the floors would add up to more than `max`,
    /// and `EBUSY` if the entries that would have to make room are out.
    pub(crate) fn add_shelf(
        self: &Arc<Self>,
        label: S::Label,
        floor: usize,
        grows_on: Option<&Shelf<S>>,
    ) -> Result<Arc<Shelf<S>>> {
        let upkeep = self.upkeep.lock();
        let no_io = NoIo::enter();
        let index = self.vacancy(floor)?;
        reclaim::afford(self.limits.bytes::<S>(floor))?;
        let entries = grows_on.map_or(self.limits.max, |_| floor);
        let shelf = Shelf {
            magazines: Magazines::new(&self.limits, entries)?,
            label,
            pool: self.clone(),
            index,
        };
        let shelf = Arc::new(shelf, GFP_KERNEL)?;

        let mut ledger = self.ledger.lock();
        if ledger.phase != Phase::Open {
            return Err(ENODEV);
        }
        let grows_on = grows_on.map_or(index, |other| other.index);
        *ledger.bins.get_mut(index).ok_or(EINVAL)? = Some(Bin::new(shelf.clone(), floor, grows_on));
        ledger.serve();
        drop(ledger);

        let filled = shelf.fill(floor);
        drop((no_io, upkeep));
        filled.inspect_err(|_| shelf.release())?;
        Ok(shelf)
    }

    /// Finds or makes a gap in the ledger for a shelf with `floor`. The caller holds `upkeep`.
    fn vacancy(&self, floor: usize) -> Result<usize> {
        let mut ledger = self.ledger.lock();
        let floors: usize = ledger.bins().map(|bin| bin.floor).sum();
        if floor > self.limits.max - floors {
            return Err(EINVAL);
        }
        if let Some(index) = ledger.bins.iter().position(Option::is_none) {
            return Ok(index);
        }
        let len = ledger.bins.len();
        drop(ledger);

        let room = (2 * len).max(1);
        let mut bins = AnyVec::with_capacity(room, GFP_KERNEL)?;
        for _ in 0..room {
            bins.push(None, GFP_KERNEL)?;
        }
        let mut ledger = self.ledger.lock();
        for (new, old) in bins.iter_mut().zip(ledger.bins.iter_mut()) {
            *new = old.take();
        }
        core::mem::swap(&mut ledger.bins, &mut bins);
        Ok(len)
    }

    /// Visits the item of every entry, idle or out, at least once. Sleeps, and so may `visit`,
    /// but it must not wait for the pool. No item is retired meanwhile; those discarded before
    /// the end are retired when this returns.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&S::Item, &S::Label)) {
        let _upkeep = self.upkeep.lock();
        let _no_io = NoIo::enter();
        let bins = self.ledger.lock().bins.len();
        for index in 0..bins {
            let owned = self.ledger.lock().at(index).map_or(0, |bin| bin.owned);
            for _ in 0..owned {
                // Rotating the roster needs no cursor that a removal could spoil.
                let next = self.ledger.lock().at(index).and_then(|bin| {
                    let listed = bin.roster.pop_front()?;
                    let entry = listed.clone_arc();
                    bin.roster.push_back(listed);
                    Some((entry, bin.shelf.clone()))
                });
                let Some((entry, shelf)) = next else { break };
                visit(&entry.item, &shelf.label);
                might_sleep();
            }
        }
        while self.retire_one() {}
    }

    /// Fails all gets and waiters with `ENODEV` from now on. Any context.
    pub(crate) fn refuse(&self) {
        self.ledger.lock().close(Phase::Closed);
    }

    /// As [`Pool::refuse`] if nothing is out; otherwise returns `false`. Any context.
    pub(crate) fn try_close(&self) -> bool {
        let mut ledger = self.ledger.lock();
        ledger.end_retry();
        let whole = ledger.is_whole();
        match whole {
            true => ledger.close(Phase::Closed),
            false => ledger.serve(),
        }
        whole
    }

    /// As [`Pool::refuse`], and returns whether nothing is out. If something is,
    /// [`Stock::drained`] follows, unless the pool is refused first. Any context.
    pub(crate) fn abandon(&self) -> bool {
        let mut ledger = self.ledger.lock();
        ledger.end_retry();
        let whole = ledger.is_whole();
        ledger.close(if whole {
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
        self.sweeper.stop();
        self.run_callbacks();
        self.herald.stop();
        // One that was due behind its waiter's running callback may be left.
        self.run_callbacks();
    }

    /// Stops, and releases every shelf. Sleeps. Calling it again does nothing.
    pub(crate) fn release(&self) {
        self.stop();
        // Up to here discarded entries were still retired in the background.
        self.keeper.stop();
        loop {
            let last = self.ledger.lock().bins().last().map(|b| b.shelf.clone());
            let Some(shelf) = last else { break };
            shelf.release();
        }
        // Another thread may be in the midst of releasing a shelf.
        self.reap();
    }
}

impl<S: Stock> Shelf<S> {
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
            let mut ledger = pool.ledger.lock();
            let below_min = ledger.live < min;
            let bin = ledger.open_bin(self)?;
            if bin.owned >= bin.floor && !below_min {
                return Ok(());
            }
            budget.check()?;
            if !ledger.make_room(self, 1, true) {
                return Err(EBUSY);
            }
            if ledger.reserve(pool) {
                drop(ledger);
                self.make_reserved(GFP_KERNEL | __GFP_NOWARN)?;
            }
        }
    }

    /// Closes the shelf in the phase that `decide` picks, given whether nothing is out, and
    /// returns the latter.
    fn close(&self, decide: impl FnOnce(bool) -> Option<Phase>) -> bool {
        let mut ledger = self.pool.ledger.lock();
        ledger.end_retry();
        let whole = ledger.bin(self).is_none_or(|bin| {
            let whole = bin.is_whole();
            bin.phase = decide(whole).unwrap_or(bin.phase);
            whole
        });
        ledger.serve();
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

    /// [`Pool::abandon`] for this shelf alone.
    pub(crate) fn abandon(&self) -> bool {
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
        let _no_io = NoIo::enter();
        let mut ledger = pool.ledger.lock();
        while ledger.making > 0 {
            pool.made.wait(&mut ledger);
        }
        drop(ledger);
        while self.bequeath_one() {
            might_sleep();
        }

        let mut ledger = pool.ledger.lock();
        if ledger.bin(self).is_none() {
            return;
        }
        let Some(mut bin) = ledger.bins.get_mut(self.index).and_then(Option::take) else {
            return;
        };
        ledger.past.add_counters(&bin.stats());
        ledger.live -= bin.depot.len();
        // An entry that is put meanwhile must not make room before it is retired.
        ledger.in_transit += bin.owned;
        drop(ledger);

        while bin.depot.pop().is_some() {}
        while let Some(entry) = bin.roster.pop_front() {
            pool.stock.retire(&entry.item, &self.label);
            might_sleep();
        }
        while pool.retire_one() {}

        let mut ledger = pool.ledger.lock();
        ledger.in_transit -= bin.owned;
        ledger.serve();
        pool.keeper.schedule();
    }

    /// Moves one idle entry to the first shelf. Returns whether to go on.
    fn bequeath_one(&self) -> bool {
        let mut ledger = self.pool.ledger.lock();
        let heir = ledger.at(HOME).filter(|home| {
            home.phase == Phase::Open
                && self.pool.stock.fit(&self.label, &home.shelf.label) == Fit::Refit
        });
        let Some(heir) = heir.map(|home| home.shelf.clone()) else {
            return false;
        };
        let Some(token) = ledger.bin(self).and_then(Bin::pop) else {
            return false;
        };
        if let Ok(token) = ledger.refit(token, &heir) {
            ledger.shelve(token);
        }
        true
    }
}
