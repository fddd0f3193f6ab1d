// SPDX-License-Identifier: GPL-2.0

//! One free list: get and put.

use super::{
    entry::{OwnedEntry, Stack},
    magazine::Magazines,
    state::{Phase, PoolState},
    EntryBatch, EntryGuard, Pool, PoolOps, PoolStats,
};
use kernel::{
    alloc::flags::{GFP_NOWAIT, __GFP_NOWARN},
    prelude::*,
    sync::{Arc, SpinLockIrqGuard},
};

/// A free list of a [`Pool`]. Gets and puts work in any context but NMI.
pub(crate) struct FreeList<S: PoolOps> {
    pub(super) magazines: Magazines<S>,
    pub(super) class: S::Class,
    pub(super) pool: Arc<Pool<S>>,
    /// Where its bin is in the ledger.
    pub(super) index: usize,
}

impl<S: PoolOps> FreeList<S> {
    #[inline]
    pub(crate) fn class(&self) -> &S::Class {
        &self.class
    }

    #[inline]
    pub(crate) fn pool(&self) -> &Arc<Pool<S>> {
        &self.pool
    }

    /// Its own figures, which are all zero once it is released.
    pub(crate) fn stats(&self) -> PoolStats {
        let mut state = self.pool.state.lock();
        state.bin(self).map(|bin| bin.stats()).unwrap_or_default()
    }

    /// Gets an entry without waiting.
    ///
    /// `EAGAIN` means that no shelf has one to give, or that it is the waiters' turn; growth
    /// has then been started if `max` allows it. A closed shelf gives `ENODEV`.
    #[inline]
    pub(crate) fn get(self: &Arc<Self>) -> Result<EntryGuard<S>> {
        match self.get_fast() {
            Some(entry) => Ok(entry),
            None => self.get_one_locked(),
        }
    }

    /// The lock-free part of [`FreeList::get`], whose failure says nothing about the pool.
    #[inline]
    pub(crate) fn get_fast(&self) -> Option<EntryGuard<S>> {
        self.magazines.pop().map(EntryGuard::new)
    }

    #[cold]
    #[inline(never)]
    fn get_one_locked(self: &Arc<Self>) -> Result<EntryGuard<S>> {
        self.get_locked(1)?.next().ok_or(EAGAIN)
    }

    /// As [`FreeList::get`], for `count` entries or none. `EINVAL` if there can never be that many.
    pub(crate) fn get_many(self: &Arc<Self>, count: usize) -> Result<EntryBatch<S>> {
        match self.get_cached(count) {
            Some(batch) => Ok(batch),
            None if count == 0 => Err(EINVAL),
            None => self.get_locked(count),
        }
    }

    /// Gets `count` entries from this CPU's magazine alone.
    pub(super) fn get_cached(&self, count: usize) -> Option<EntryBatch<S>> {
        if count == 0 || count > self.magazines.local_estimate() {
            return None;
        }
        let mut batch = EntryBatch(Stack::new());
        for _ in 0..count {
            batch.0.push(self.magazines.pop()?);
        }
        Some(batch)
    }

    fn get_locked(self: &Arc<Self>, count: usize) -> Result<EntryBatch<S>> {
        loop {
            let mut state = self.pool.state.lock();
            if let Some(taken) = state.request(self, count)? {
                return Ok(EntryBatch(taken));
            }
            if state.queue.has_waiting() {
                return state.take_turn(self, count).map(EntryBatch).ok_or(EAGAIN);
            }
            if !S::ALLOCS_ATOMICALLY || !state.reserve_growth(&self.pool) {
                return Err(EAGAIN);
            }
            drop(state);
            // Each round adds an entry, so `max` ends the loop.
            self.make_reserved(GFP_NOWAIT | __GFP_NOWARN)
                .map_err(|_| EAGAIN)?;
        }
    }

    #[inline]
    pub(super) fn put(token: OwnedEntry<S>) {
        if let Err(token) = Magazines::push(token) {
            Self::put_locked(token);
        }
    }

    #[cold]
    #[inline(never)]
    fn put_locked(token: OwnedEntry<S>) {
        // Once the entry is back, nothing else keeps the shelf and the lock alive.
        let free_list = token.free_list().clone();
        let mut state = free_list.pool.state.lock();
        let orphan = state.put_free(token);
        if orphan.is_some() {
            free_list.pool.resize_work.schedule();
        }
        state.serve();
        state.relax(&free_list, true);
        free_list.unlock_after_return(state);
    }

    pub(super) fn discard(token: OwnedEntry<S>) {
        let free_list = token.free_list().clone();
        let mut state = free_list.pool.state.lock();
        let _orphan = match state.bin(&free_list) {
            Some(bin) => {
                bin.counts.discards += 1;
                bin.wanted += 1;
                state.mark_for_free(token);
                None
            }
            None => state.put_free(token),
        };
        free_list.pool.resize_work.schedule();
        state.serve();
        free_list.unlock_after_return(state);
    }

    /// Unlocks, and tells the stock if an abandoned shelf or pool now has nothing out.
    fn unlock_after_return(&self, mut state: SpinLockIrqGuard<'_, PoolState<S>>) {
        let mut shelf_drained = false;
        if let Some(bin) = state.bin(self) {
            if bin.phase == Phase::Abandoned && bin.is_whole() {
                bin.phase = Phase::Closed;
                shelf_drained = true;
            }
        }
        let pool_drained = state.phase == Phase::Abandoned && state.is_whole();
        if pool_drained {
            state.phase = Phase::Closed;
        }
        drop(state);
        if shelf_drained {
            self.pool.ops.drained(Some(&self.class));
        }
        if pool_drained {
            self.pool.ops.drained(None);
        }
    }
}
