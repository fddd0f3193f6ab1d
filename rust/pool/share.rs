// SPDX-License-Identifier: GPL-2.0

//! Who gets which entries when a magazine cannot help: borrowing, making room, and fairness.
//!
//! Waiters are served in order. One that cannot be served yet *claims* the shelves that could
//! help it, and nobody behind it takes from those. Other shelves, such as a reserve, carry on.
//! Gets that cannot wait take [turns](super::turn) with them.

use super::{
    entry::Stack,
    state::{FreeListState, Phase, PoolState, HOME},
    Compatibility, FreeList, PoolOps,
};
use crate::sys::reclaim;
use kernel::{prelude::*, sync::Arc};

fn compatibility<S: PoolOps>(from: &FreeListState<S>, to: &FreeList<S>) -> Compatibility {
    if from.free_list.index == to.index {
        return Compatibility::AsIs;
    }
    to.pool()
        .ops
        .compatibility(from.free_list.class(), to.class())
}

/// Why a request was not met.
pub(super) enum Refusal {
    /// It lacks this many entries.
    Short(usize),
    Failed(Error),
}

impl<S: PoolOps> PoolState<S> {
    /// The indices of all bins, starting with that of `free_list`.
    fn sources(&self, free_list: &FreeList<S>) -> impl Iterator<Item = usize> {
        let own = free_list.index;
        let others = (0..self.bins.len()).filter(move |&index| index != own);
        Iterator::chain(core::iter::once(own), others)
    }

    /// Refuses a `count` that `free_list` could never supply.
    pub(super) fn check_count(&mut self, free_list: &FreeList<S>, count: usize) -> Result {
        self.open_bin(free_list)?;
        let barred = self
            .bins()
            .filter(|bin| compatibility(bin, free_list) == Compatibility::No);
        let barred: usize = barred.map(|bin| bin.floor).sum();
        let limits = free_list.pool().limits();
        let fits = count <= self.live || reclaim::fits_in_ram(limits.bytes::<S>(count));
        if count == 0 || count > limits.max.saturating_sub(barred) || !fits {
            return Err(EINVAL);
        }
        Ok(())
    }

    /// Brings `count` entries for `free_list` into depots, and returns how many it could not find.
    fn gather(&mut self, free_list: &FreeList<S>, count: usize) -> usize {
        let mut short = count;
        for index in self.sources(free_list) {
            let Some(bin) = self.at(index) else { continue };
            if bin.claimed || compatibility(bin, free_list) == Compatibility::No {
                continue;
            }
            if bin.depot.len() < short {
                bin.seal();
            }
            short = short.saturating_sub(bin.depot.len());
            if short == 0 {
                break;
            }
        }
        short
    }

    /// Takes `count` entries for `free_list`, or none.
    pub(super) fn take(
        &mut self,
        free_list: &Arc<FreeList<S>>,
        count: usize,
    ) -> Result<Stack<S>, Refusal> {
        self.open_bin(free_list).map_err(Refusal::Failed)?;
        let short = self.gather(free_list, count);
        if short > 0 {
            return Err(Refusal::Short(short));
        }
        let mut taken = Stack::new();
        for index in self.sources(free_list) {
            if let Err(error) = self.draw(index, free_list, count, &mut taken) {
                while let Some(token) = taken.pop() {
                    self.put_free(token);
                }
                return Err(Refusal::Failed(error));
            }
            if taken.len() == count {
                break;
            }
        }
        if let Some(bin) = self.bin(free_list) {
            bin.counts.gets = bin.counts.gets.wrapping_add(count as u64);
        }
        Ok(taken)
    }

    /// Adds entries for `free_list` from the depot at `index`, until `taken` has `count`.
    fn draw(
        &mut self,
        index: usize,
        free_list: &Arc<FreeList<S>>,
        count: usize,
        taken: &mut Stack<S>,
    ) -> Result {
        let how = match self.at(index) {
            Some(bin) if !bin.claimed && bin.depot.len() > 0 => compatibility(bin, free_list),
            _ => Compatibility::No,
        };
        if how == Compatibility::No {
            return Ok(());
        }
        while taken.len() < count {
            let Some(mut token) = self.at(index).and_then(FreeListState::pop) else {
                break;
            };
            if how == Compatibility::Convert {
                token = self.convert(token, free_list)?;
            }
            taken.push(token);
        }

        // Living off another shelf is slow, so grow out of it while there is room.
        let target = self
            .bin(free_list)
            .map_or(free_list.index, |bin| bin.grows_on);
        let drained = index != HOME && self.at(index).is_some_and(|bin| bin.depot.len() == 0);
        if index != free_list.index && index != target && (how == Compatibility::AsIs || drained) {
            self.order(free_list, 1);
        }
        Ok(())
    }

    /// Asks for `short` new entries for `free_list`, in whole steps, if `max` leaves any room.
    fn order(&mut self, free_list: &FreeList<S>, short: usize) {
        let pool = free_list.pool();
        if self.live >= pool.limits.max {
            return;
        }
        let target = self.bin(free_list).map(|bin| bin.grows_on);
        let Some(bin) = target.and_then(|index| self.at(index)) else {
            return;
        };
        bin.unwanted = 0;
        if bin.wanted < short {
            let more = short - bin.wanted;
            bin.wanted += more
                .checked_next_multiple_of(pool.limits.grow)
                .unwrap_or(more);
            pool.resize_work.schedule();
        }
    }

    /// Dooms idle entries that are of no use to `free_list` until `count` more fit under `max`.
    /// Returns whether they do.
    pub(super) fn make_room(
        &mut self,
        free_list: &FreeList<S>,
        count: usize,
        any_fit: bool,
    ) -> bool {
        let pool = free_list.pool();
        for index in self.sources(free_list).skip(1) {
            while self.live + count > pool.limits.max {
                let victim = self.at(index).and_then(|bin| {
                    let useless = any_fit || compatibility(bin, free_list) == Compatibility::No;
                    if bin.claimed || bin.above_floor() == 0 || !useless {
                        return None;
                    }
                    if bin.depot.len() == 0 {
                        bin.seal();
                    }
                    bin.pop()
                });
                let Some(token) = victim else { break };
                self.mark_for_free(token);
                pool.resize_work.schedule();
            }
        }
        self.live + count <= pool.limits.max
    }

    /// Starts whatever can supply the `short` entries that `free_list` lacks. Returns whether growth
    /// alone will do.
    pub(super) fn provide(&mut self, free_list: &FreeList<S>, short: usize) -> bool {
        let fits = self.make_room(free_list, short, false);
        self.order(free_list, short);
        fits
    }

    /// As [`PoolState::take`] for a newcomer, with `None` if it has to wait or try again.
    pub(super) fn request(
        &mut self,
        free_list: &Arc<FreeList<S>>,
        count: usize,
    ) -> Result<Option<Stack<S>>> {
        match self.take(free_list, count) {
            Ok(taken) => {
                self.relax(free_list, false);
                Ok(Some(taken))
            }
            Err(Refusal::Failed(error)) => Err(error),
            Err(Refusal::Short(short)) => {
                self.check_count(free_list, count)?;
                self.open_bin(free_list)?.counts.misses += 1;
                self.provide(free_list, short);
                Ok(None)
            }
        }
    }

    /// Answers the waiters that can be answered, and renews the claims of the rest. It follows
    /// every change to the queue, and every one that could help a waiter.
    pub(super) fn serve(&mut self) {
        if !self.queue.take_attention() {
            return;
        }
        // No put may pass a waiter unseen.
        self.bins().for_each(FreeListState::seal);
        self.drop_claims();
        self.turns.first_short = 0;
        self.serve_retry();
        let mut blocked = 0;
        let mut cursor = self.queue.first();
        while let Some(place) = cursor {
            // SAFETY: `place` is from this queue, and only `answer` below has removed any since.
            let (free_list, count, next) = unsafe { self.queue.read(place) };
            cursor = next;
            if self.bin(&free_list).is_some_and(|bin| bin.blocked) {
                continue;
            }
            let answer = match self.take(&free_list, count) {
                Ok(taken) => Ok(taken),
                Err(Refusal::Failed(error)) => Err(error),
                // A reserve that was added meanwhile can put a request out of reach.
                Err(Refusal::Short(short)) => match self.check_count(&free_list, count) {
                    Err(error) => Err(error),
                    Ok(()) => {
                        if self.queue.first() == Some(place) {
                            self.turns.first_short = short;
                        }
                        self.claim(&free_list, short);
                        blocked += 1;
                        if blocked == self.bins().count() {
                            break;
                        }
                        continue;
                    }
                },
            };
            // SAFETY: As above.
            unsafe { self.queue.answer(place, answer) };
            // A waiter that passes the first one does not move the line.
            if blocked == 0 && self.queue.has_waiting() {
                self.turns.line_moved();
                self.serve_retry();
            }
        }
        if !self.queue.has_waiting() {
            self.end_turns();
        }
    }

    pub(super) fn drop_claims(&mut self) {
        for bin in self.bins() {
            (bin.claimed, bin.blocked) = (false, false);
        }
    }

    pub(super) fn claim(&mut self, free_list: &FreeList<S>, short: usize) {
        let needs_room = !self.provide(free_list, short);
        for bin in self.bins() {
            bin.claimed |= compatibility(bin, free_list) != Compatibility::No
                || (needs_room && bin.above_floor() > 0);
            bin.blocked |= bin.free_list.index == free_list.index;
        }
    }

    /// Moves the pool and all its shelves out of [`Phase::Open`], and fails the waiters.
    pub(super) fn close(&mut self, phase: Phase) {
        self.phase = phase;
        for bin in self.bins() {
            bin.seal();
            if bin.phase == Phase::Open {
                bin.phase = Phase::Closed;
            }
        }
        self.serve();
    }
}
