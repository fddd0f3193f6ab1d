// SPDX-License-Identifier: GPL-2.0

//! The slow path of a get, and serving the waiters.
//!
//! [`PoolState::try_get`] takes entries from the list's own depot, then from compatible lists. If
//! there are too few, it asks for the pool to grow, and at `max` evicts incompatible entries.
//!
//! [`PoolState::serve_waiters`] does the same for the waiters, in FIFO order. A waiter that cannot
//! be served yet *holds* the lists that could supply it, and no later get or waiter takes from
//! those. Other lists are unaffected. See [`fairness`](super::fairness) for the exceptions.
//!
//! A waiter on a reserve queues for the shared lists as if it were on the one that it borrows from.
//! Whatever its place there, it is served as soon as the reserve alone has enough.

use super::{
    Compatibility, EntryStack, FreeList, FreeListState, PoolOps, PoolPhase, PoolState, Stack,
    TakeError, FIRST_LIST,
};
use crate::{pool::waiter::WaiterPtr, sys::reclaim};
use kernel::{prelude::*, sync::Arc};

impl<S: PoolOps> PoolState<S> {
    /// Takes `count` entries for a new get. Returns `None` if it has to wait or retry.
    pub(crate) fn try_get(
        &mut self,
        free_list: &Arc<FreeList<S>>,
        count: usize,
    ) -> Result<Option<EntryStack<S>>> {
        // A reserve's waiters hold all of it.
        let taken = match self.open(free_list)?.own_waiters.first() {
            Some(_) => Err(TakeError::Short(count)),
            None => self.take(free_list, count),
        };
        match taken {
            Ok(taken) => {
                self.rebalance(free_list, false);
                Ok(Some(taken))
            }
            Err(TakeError::Failed(error)) => Err(error),
            Err(TakeError::Short(short)) => {
                self.check_count(free_list, count)?;
                self.open(free_list)?.counters.misses += 1;
                self.replenish(free_list, short);
                Ok(None)
            }
        }
    }

    /// The index of `free_list`, and then those of all other shared lists.
    fn search_order(&self, free_list: &FreeList<S>) -> impl Iterator<Item = usize> {
        let own = free_list.index;
        let others = (0..self.lists.len()).filter(move |&index| index != own);
        Iterator::chain(core::iter::once(own), others)
    }

    /// Fails with `EINVAL` if `free_list` could never supply `count` entries at once.
    fn check_count(&mut self, free_list: &FreeList<S>, count: usize) -> Result {
        let own = self.open(free_list)?.min * usize::from(free_list.is_reserve());
        let incompatible = self.iter().filter(|list| !list.can_supply(free_list));
        let unusable: usize = incompatible.map(|list| list.min).sum();
        let limits = &free_list.pool.limits;
        let fits = count <= self.nr_entries + own || reclaim::fits_in_ram(limits.bytes::<S>(count));
        if count == 0 || count > own + limits.max.saturating_sub(unusable) || !fits {
            return Err(EINVAL);
        }
        Ok(())
    }

    /// Empties magazines until the depots have `count` entries that `free_list` may take. Returns
    /// how many are still missing.
    fn gather(&mut self, free_list: &FreeList<S>, count: usize) -> usize {
        let mut short = count;
        for index in self.search_order(free_list) {
            let Some(list) = self.at(index) else { continue };
            if list.held_for_waiter || !list.can_supply(free_list) {
                continue;
            }
            if list.depot.len() < short {
                list.disable_magazines();
            }
            short = short.saturating_sub(list.depot.len());
            if short == 0 {
                break;
            }
        }
        short
    }

    /// Takes `count` entries for `free_list` from lists that no waiter holds, or none.
    pub(super) fn take(
        &mut self,
        free_list: &Arc<FreeList<S>>,
        count: usize,
    ) -> Result<EntryStack<S>, TakeError> {
        self.open(free_list).map_err(TakeError::Failed)?;
        let short = self.gather(free_list, count);
        if short > 0 {
            return Err(TakeError::Short(short));
        }
        let mut taken = EntryStack::new();
        for index in self.search_order(free_list) {
            if let Err(error) = self.take_from(index, free_list, count, &mut taken) {
                self.put_all_free(taken);
                return Err(TakeError::Failed(error));
            }
            if taken.len() == count {
                break;
            }
        }
        if let Some(list) = self.of(free_list) {
            list.counters.gets = list.counters.gets.wrapping_add(count as u64);
        }
        Ok(taken)
    }

    /// Adds entries for `free_list` from the depot at `index`, until `taken` has `count`.
    fn take_from(
        &mut self,
        index: usize,
        free_list: &Arc<FreeList<S>>,
        count: usize,
        taken: &mut EntryStack<S>,
    ) -> Result {
        let how = match self.at(index) {
            Some(list) if !list.held_for_waiter && list.depot.len() > 0 => {
                list.free_list.compatibility(free_list)
            }
            _ => Compatibility::No,
        };
        if how == Compatibility::No {
            return Ok(());
        }
        while taken.len() < count {
            let Some(mut entry) = self.at(index).and_then(FreeListState::pop) else {
                break;
            };
            if how == Compatibility::Convert {
                entry = self.convert(entry, free_list)?;
            }
            taken.push(entry);
        }

        // Using another list's entries always takes the lock, so grow to make later gets lockless:
        // after borrowing an entry, or converting the last free one. The first list and `grows_on`
        // are there to be drawn from.
        let (own, grows_on) = (free_list.index, free_list.grows_on);
        let emptied = index != FIRST_LIST && self.at(index).is_some_and(|l| l.depot.len() == 0);
        if index != own && index != grows_on && (how == Compatibility::AsIs || emptied) {
            self.request_growth(free_list, 1);
        }
        Ok(())
    }

    /// Has `short` entries allocated for `free_list`, rounded up to a multiple of `grow`, unless
    /// the pool is at `max`.
    fn request_growth(&mut self, free_list: &FreeList<S>, short: usize) {
        let limits = &free_list.pool.limits;
        if self.nr_entries >= limits.max {
            return;
        }
        let Some(list) = self.at(free_list.grows_on) else {
            return;
        };
        list.nr_to_destroy = 0;
        if list.nr_to_alloc < short {
            let more = short - list.nr_to_alloc;
            list.nr_to_alloc += more.checked_next_multiple_of(limits.grow).unwrap_or(more);
            free_list.pool.resize_work.schedule();
        }
    }

    /// Evicts free entries of other lists until `count` new ones fit under `max`, and returns
    /// whether they do. Entries that `free_list` could use are evicted only with
    /// `evict_compatible`.
    pub(crate) fn evict_for(
        &mut self,
        free_list: &FreeList<S>,
        count: usize,
        evict_compatible: bool,
    ) -> bool {
        let pool = &free_list.pool;
        for index in self.search_order(free_list).skip(1) {
            while self.nr_entries + count > pool.limits.max {
                let Some(list) = self.at(index) else { break };
                if list.held_for_waiter || (!evict_compatible && list.can_supply(free_list)) {
                    break;
                }
                let Some(entry) = list.pop_excess() else {
                    break;
                };
                self.queue_destroy(entry);
                pool.resize_work.schedule();
            }
        }
        self.nr_entries + count <= pool.limits.max
    }

    /// Starts evicting and allocating, to supply the `short` entries that `free_list` lacks.
    /// Returns whether all of them fit under `max`.
    fn replenish(&mut self, free_list: &FreeList<S>, short: usize) -> bool {
        let fits = self.evict_for(free_list, short, false);
        self.request_growth(free_list, short);
        fits
    }

    /// Completes the waiters that can be served or have failed, and recomputes the holds of
    /// the rest. Call it after every change to the wait queue, and any that could help a waiter.
    pub(crate) fn serve_waiters(&mut self) {
        if !self.waiters.take_needs_service() {
            return;
        }
        // Every put on a shared list must take the lock, so that it sees the waiters.
        self.iter().for_each(FreeListState::disable_magazines);
        self.clear_holds();
        self.fairness.first_short = 0;
        self.serve_handoff();
        let mut cursor = self.waiters.first();
        while let Some(waiter) = cursor {
            // SAFETY: `waiter` was on the waiting list when its pointer was read, and since then
            // the lock has been held and only its predecessor removed.
            let (free_list, count, next) = unsafe { self.waiters.peek(waiter) };
            cursor = next;
            if self.at(free_list.grows_on).is_some_and(|list| list.blocked) {
                continue;
            }
            let is_first = self.waiters.first() == Some(waiter);
            let result = match self.take(&free_list, count) {
                Ok(taken) => Ok(taken),
                Err(TakeError::Failed(error)) => Err(error),
                // The minimum of a list that was added meanwhile can make `count` unreachable.
                Err(TakeError::Short(short)) => match self.check_count(&free_list, count) {
                    Err(error) => Err(error),
                    Ok(()) => {
                        if is_first {
                            self.fairness.first_short = short;
                        }
                        self.hold_for_waiter(&free_list, short);
                        if self.iter().all(|list| list.blocked || list.nr_waiters == 0) {
                            break;
                        }
                        continue;
                    }
                },
            };
            // SAFETY: `waiter` is still on the waiting list, which has not changed since the peek.
            unsafe { self.complete_waiter(waiter, &free_list, result) };
            // Serving a waiter that was not the first does not count as progress.
            if is_first && self.waiters.has_waiting() {
                self.fairness.first_waiter_served();
                self.serve_handoff();
            }
        }
        while let Some(index) = self.reserves.pop(Stack::ToServe) {
            self.serve_reserve(index);
        }
        if !self.waiters.has_waiting() {
            self.end_contention();
        }
    }

    /// Completes the first waiter of the reserve at `index`, if that needs no shared list.
    fn serve_reserve(&mut self, index: usize) -> Option<()> {
        let list = self.at(index)?;
        let (waiter, nr_free) = (list.own_waiters.first()?, list.depot.len());
        let is_open = list.phase == PoolPhase::Open;
        // SAFETY: A reserve's waiters are on the waiting list too.
        let (free_list, count, _) = unsafe { self.waiters.peek(waiter) };
        if is_open && count > nr_free {
            return None;
        }
        let result = match self.take(&free_list, count) {
            Ok(taken) => Ok(taken),
            Err(TakeError::Failed(error)) => Err(error),
            Err(TakeError::Short(_)) => return None,
        };
        // SAFETY: `waiter` is still on the waiting list.
        unsafe { self.complete_waiter(waiter, &free_list, result) };
        Some(())
    }

    /// Counts a waiter that has just joined the waiting list.
    ///
    /// # Safety
    ///
    /// `waiter` is on that list, for `free_list`, and has not been counted.
    pub(crate) unsafe fn waiter_joined(&mut self, waiter: WaiterPtr<S>, free_list: &FreeList<S>) {
        if let Some(shared) = self.at(free_list.grows_on) {
            shared.nr_waiters += 1;
        }
        if let Some(reserve) = self.of(free_list).filter(|_| free_list.is_reserve()) {
            // Every put must take the lock, so that it sees the waiter.
            reserve.disable_magazines();
            // SAFETY: The waiter is valid and pinned while it waits, and is on no reserve's list.
            unsafe { reserve.own_waiters.push(waiter) };
        }
    }

    /// Undoes [`PoolState::waiter_joined`]. A list is closed, which completes its waiters, before
    /// it is released.
    ///
    /// # Safety
    ///
    /// `waiter` is valid, and has been counted for `free_list` and not yet uncounted.
    pub(crate) unsafe fn waiter_left(&mut self, waiter: WaiterPtr<S>, free_list: &FreeList<S>) {
        if let Some(shared) = self.at(free_list.grows_on) {
            shared.nr_waiters = shared.nr_waiters.saturating_sub(1);
        }
        if let Some(reserve) = self.of(free_list).filter(|_| free_list.is_reserve()) {
            // SAFETY: `waiter_joined` put the waiter on this list.
            unsafe { reserve.own_waiters.remove(waiter) };
            self.reserves.push(Stack::ToServe, free_list.index);
        }
    }

    /// # Safety
    ///
    /// `waiter` is on the waiting list, for `free_list`.
    unsafe fn complete_waiter(
        &mut self,
        waiter: WaiterPtr<S>,
        free_list: &FreeList<S>,
        result: Result<EntryStack<S>>,
    ) {
        // SAFETY: A waiter is valid and counted while it is on the waiting list.
        unsafe { self.waiter_left(waiter, free_list) };
        // SAFETY: `waiter` is on the waiting list.
        unsafe { self.waiters.complete(waiter, result) };
    }

    pub(super) fn clear_holds(&mut self) {
        for list in self.iter() {
            list.held_for_waiter = false;
            list.blocked = false;
        }
    }

    /// Holds the lists that can help a waiter on `free_list`, which lacks `short` entries: the
    /// compatible ones, and if the pool is full also those whose entries can be evicted.
    pub(super) fn hold_for_waiter(&mut self, free_list: &FreeList<S>, short: usize) {
        let must_evict = !self.replenish(free_list, short);
        for list in self.iter() {
            list.held_for_waiter |= list.can_supply(free_list) || (must_evict && list.excess() > 0);
            list.blocked |= list.free_list.index == free_list.grows_on;
        }
    }
}
