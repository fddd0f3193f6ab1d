// SPDX-License-Identifier: GPL-2.0

//! One free list: get and put.

use super::{
    entry::{Stack, Token},
    ledger::{Ledger, Phase},
    magazine::Magazines,
    Batch, Held, Pool, Stats, Stock,
};
use kernel::{
    alloc::flags::{GFP_NOWAIT, __GFP_NOWARN},
    prelude::*,
    sync::{Arc, SpinLockIrqGuard},
};

/// A free list of a [`Pool`]. Gets and puts work in any context but NMI.
pub(crate) struct Shelf<S: Stock> {
    pub(super) magazines: Magazines<S>,
    pub(super) label: S::Label,
    pub(super) pool: Arc<Pool<S>>,
    /// Where its bin is in the ledger.
    pub(super) index: usize,
}

impl<S: Stock> Shelf<S> {
    #[inline]
    pub(crate) fn label(&self) -> &S::Label {
        &self.label
    }

    #[inline]
    pub(crate) fn pool(&self) -> &Arc<Pool<S>> {
        &self.pool
    }

    /// Its own figures, which are all zero once it is released.
    pub(crate) fn stats(&self) -> Stats {
        let mut ledger = self.pool.ledger.lock();
        ledger.bin(self).map(|bin| bin.stats()).unwrap_or_default()
    }

    /// Gets an entry without waiting.
    ///
    /// `EAGAIN` means that no shelf has one to give, or that it is the waiters' turn; growth
    /// has then been started if `max` allows it. A closed shelf gives `ENODEV`.
    #[inline]
    pub(crate) fn get(self: &Arc<Self>) -> Result<Held<S>> {
        match self.get_one_cached() {
            Some(entry) => Ok(entry),
            None => self.get_one_locked(),
        }
    }

    /// The lock-free part of [`Shelf::get`], whose failure says nothing about the pool.
    #[inline]
    pub(crate) fn get_one_cached(&self) -> Option<Held<S>> {
        self.magazines.pop().map(Held::new)
    }

    #[cold]
    #[inline(never)]
    fn get_one_locked(self: &Arc<Self>) -> Result<Held<S>> {
        self.get_locked(1)?.next().ok_or(EAGAIN)
    }

    /// As [`Shelf::get`], for `count` entries or none. `EINVAL` if there can never be that many.
    pub(crate) fn get_many(self: &Arc<Self>, count: usize) -> Result<Batch<S>> {
        match self.get_cached(count) {
            Some(batch) => Ok(batch),
            None if count == 0 => Err(EINVAL),
            None => self.get_locked(count),
        }
    }

    /// Gets `count` entries from this CPU's magazine alone.
    pub(super) fn get_cached(&self, count: usize) -> Option<Batch<S>> {
        if count == 0 || count > self.magazines.local_estimate() {
            return None;
        }
        let mut batch = Batch(Stack::new());
        for _ in 0..count {
            batch.0.push(self.magazines.pop()?);
        }
        Some(batch)
    }

    fn get_locked(self: &Arc<Self>, count: usize) -> Result<Batch<S>> {
        loop {
            let mut ledger = self.pool.ledger.lock();
            if let Some(taken) = ledger.request(self, count)? {
                return Ok(Batch(taken));
            }
            if ledger.queue.has_waiting() {
                return ledger.take_turn(self, count).map(Batch).ok_or(EAGAIN);
            }
            if !S::MAKES_ATOMICALLY || !ledger.reserve_growth(&self.pool) {
                return Err(EAGAIN);
            }
            drop(ledger);
            // Each round adds an entry, so `max` ends the loop.
            self.make_reserved(GFP_NOWAIT | __GFP_NOWARN)
                .map_err(|_| EAGAIN)?;
        }
    }

    #[inline]
    pub(super) fn put(token: Token<S>) {
        if let Err(token) = Magazines::push(token) {
            Self::put_locked(token);
        }
    }

    #[cold]
    #[inline(never)]
    fn put_locked(token: Token<S>) {
        // Once the entry is back, nothing else keeps the shelf and the lock alive.
        let shelf = token.shelf().clone();
        let mut ledger = shelf.pool.ledger.lock();
        let orphan = ledger.shelve(token);
        if orphan.is_some() {
            shelf.pool.keeper.schedule();
        }
        ledger.serve();
        ledger.relax(&shelf, true);
        shelf.unlock_after_return(ledger);
    }

    pub(super) fn discard(token: Token<S>) {
        let shelf = token.shelf().clone();
        let mut ledger = shelf.pool.ledger.lock();
        let _orphan = match ledger.bin(&shelf) {
            Some(bin) => {
                bin.counts.discards += 1;
                bin.wanted += 1;
                ledger.doom(token);
                None
            }
            None => ledger.shelve(token),
        };
        shelf.pool.keeper.schedule();
        ledger.serve();
        shelf.unlock_after_return(ledger);
    }

    /// Unlocks, and tells the stock if an abandoned shelf or pool now has nothing out.
    fn unlock_after_return(&self, mut ledger: SpinLockIrqGuard<'_, Ledger<S>>) {
        let mut shelf_drained = false;
        if let Some(bin) = ledger.bin(self) {
            if bin.phase == Phase::Abandoned && bin.is_whole() {
                bin.phase = Phase::Closed;
                shelf_drained = true;
            }
        }
        let pool_drained = ledger.phase == Phase::Abandoned && ledger.is_whole();
        if pool_drained {
            ledger.phase = Phase::Closed;
        }
        drop(ledger);
        if shelf_drained {
            self.pool.stock.drained(Some(&self.label));
        }
        if pool_drained {
            self.pool.stock.drained(None);
        }
    }
}
