// SPDX-License-Identifier: GPL-2.0

//! Fairness between waiters and gets that cannot wait.
//!
//! Waiters hold the free entries, so on their own they would starve a caller that only retries
//! after `EAGAIN`. Once such a get has failed, [`PoolState::try_get_contended`] has two ways to let
//! the next one succeed:
//!
//! - *Stealing.* It takes held entries if the first waiter could not be served anyway. Stealing
//!   stops when the waiter lacks only stolen entries, so it delays the waiter by at most one use of
//!   an entry.
//! - *Handoff.* If waiters are served steadily, no entry stays free for long enough to be stolen.
//!   So after the next waiter, the entries that the failed get asked for are set aside for its
//!   retry. They return to the waiters if neither the retry nor the wait queue makes progress in
//!   time.

use super::{EntryStack, FreeList, OwnedEntry, Pool, PoolOps, PoolState, TakeError};
use kernel::{
    sync::Arc,
    time::{Instant, Monotonic},
};

/// How long a handoff may stall the wait queue, for a retry that may never come.
const HANDOFF_MSECS: u32 = 20;
/// After a handoff has expired, no other starts for this long.
const BACKOFF_MSECS: u32 = 10 * HANDOFF_MSECS;
/// If stolen entries are not put within this time, they count as ordinary ones and stealing
/// resumes. The time doubles on each expiry, so that the waiter is served eventually.
const STEAL_PAUSE_MSECS: u32 = 100;

fn has_elapsed(since: Instant<Monotonic>, msecs: u32) -> bool {
    since.elapsed().as_millis() >= msecs.into()
}

/// A failed get whose retry is to receive entries.
struct Handoff<S: PoolOps> {
    free_list: Arc<FreeList<S>>,
    count: usize,
    /// When the handoff or the wait queue last made progress. `None` until the handoff starts,
    /// which is when the first waiter is served.
    progress: Option<Instant<Monotonic>>,
    /// The fewest entries that it has lacked so far.
    short: usize,
    /// All `count` entries, and when they were set aside.
    ready: Option<(EntryStack<S>, Instant<Monotonic>)>,
}

/// Everything but `generation` and `handoff_expired` is reset when the last waiter leaves.
pub(super) struct Fairness<S: PoolOps> {
    handoff: Option<Handoff<S>>,
    /// When a handoff last expired.
    handoff_expired: Option<Instant<Monotonic>>,
    /// A get has failed since the wait queue was last empty.
    get_failed: bool,
    /// How many entries the first waiter lacks.
    pub(super) first_short: usize,
    /// The entries that are out, and whose `steal_gen` is `generation`.
    nr_stolen: usize,
    /// Never zero, which is the `steal_gen` of an entry that is not stolen.
    generation: usize,
    /// Since when the first waiter has lacked only stolen entries.
    steal_paused: Option<Instant<Monotonic>>,
    /// How long that may last.
    steal_pause_msecs: u32,
}

impl<S: PoolOps> Fairness<S> {
    pub(super) fn new() -> Self {
        Self {
            handoff: None,
            handoff_expired: None,
            get_failed: false,
            first_short: 0,
            nr_stolen: 0,
            generation: 1,
            steal_paused: None,
            steal_pause_msecs: STEAL_PAUSE_MSECS,
        }
    }

    pub(super) fn has_stolen(&self) -> bool {
        self.nr_stolen != 0
    }

    pub(super) fn entry_returned(&mut self, entry: &mut OwnedEntry<S>) {
        if core::mem::take(entry.steal_gen()) == self.generation {
            self.nr_stolen = self.nr_stolen.saturating_sub(1);
        }
    }

    /// Notes that the wait queue has made progress, which starts a pending handoff.
    pub(super) fn first_waiter_served(&mut self) {
        self.steal_paused = None;
        self.steal_pause_msecs = STEAL_PAUSE_MSECS;
        let expired = self.handoff_expired;
        let may_start = expired.is_none_or(|at| has_elapsed(at, BACKOFF_MSECS));
        if let Some(handoff) = self.handoff.as_mut().filter(|_| may_start) {
            if handoff.progress.replace(Instant::now()).is_none() {
                let pool = &handoff.free_list.pool;
                pool.callback_work.schedule_in(HANDOFF_MSECS);
            }
        }
    }

    /// Makes the stolen entries count as ordinary ones.
    fn forget_stolen(&mut self) {
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.nr_stolen = 0;
        self.steal_paused = None;
    }

    fn may_steal(&mut self) -> bool {
        if self.nr_stolen != 0 && self.first_short <= self.nr_stolen {
            let since = *self.steal_paused.get_or_insert_with(Instant::now);
            if has_elapsed(since, self.steal_pause_msecs) {
                self.forget_stolen();
                self.steal_pause_msecs = self.steal_pause_msecs.saturating_mul(2);
            }
        }
        // Stealing an entry that the waiter could use raises both counts. So this asks whether it
        // would still be short with all stolen entries back.
        self.get_failed && self.first_short > self.nr_stolen
    }
}

impl<S: PoolOps> PoolState<S> {
    /// Takes entries by handoff or stealing, for a get that cannot wait and has failed while there
    /// are waiters. If neither applies, records the get for a handoff.
    pub(crate) fn try_get_contended(
        &mut self,
        free_list: &Arc<FreeList<S>>,
        count: usize,
    ) -> Option<EntryStack<S>> {
        let taken = self.take_handoff(free_list, count);
        let taken = taken.or_else(|| self.steal(free_list, count));
        if taken.is_none() {
            self.fairness.get_failed = true;
            if let Some(handoff) = &self.fairness.handoff {
                // Replace another get's handoff only if that get has not collected it in time.
                let (_, since) = handoff.ready.as_ref()?;
                if !has_elapsed(*since, HANDOFF_MSECS) {
                    return None;
                }
                self.cancel_handoff();
            }
            self.fairness.handoff = Some(Handoff {
                free_list: free_list.clone(),
                count,
                progress: None,
                short: usize::MAX,
                ready: None,
            });
        }
        self.serve_waiters();
        taken
    }

    /// Takes the entries of a handoff. Any get on the same list for at most as many qualifies.
    fn take_handoff(&mut self, list: &Arc<FreeList<S>>, count: usize) -> Option<EntryStack<S>> {
        let handoff = self.fairness.handoff.as_mut()?;
        let qualifies = Arc::ptr_eq(&handoff.free_list, list) && count <= handoff.count;
        let (entries, _) = handoff.ready.as_mut().filter(|_| qualifies)?;
        let mut taken = EntryStack::new();
        while taken.len() < count {
            taken.push(entries.pop()?);
        }
        self.cancel_handoff();
        Some(taken)
    }

    fn steal(&mut self, free_list: &Arc<FreeList<S>>, count: usize) -> Option<EntryStack<S>> {
        if !self.fairness.may_steal() {
            return None;
        }
        self.clear_holds();
        let Ok(mut entries) = self.take(free_list, count) else {
            // This restores the holds.
            self.serve_waiters();
            return None;
        };
        let mut taken = EntryStack::new();
        while let Some(mut entry) = entries.pop() {
            *entry.steal_gen() = self.fairness.generation;
            taken.push(entry);
        }
        self.fairness.nr_stolen += count;
        self.cancel_handoff();
        Some(taken)
    }

    /// Sets entries aside for a handoff that has started, as if it were the next waiter.
    pub(super) fn serve_handoff(&mut self) {
        let due = |handoff: &mut Handoff<S>| handoff.progress.is_some() && handoff.ready.is_none();
        let Some(mut handoff) = self.fairness.handoff.take_if(due) else {
            return;
        };
        match self.take(&handoff.free_list, handoff.count) {
            Ok(entries) => {
                handoff.progress = Some(Instant::now());
                handoff.ready = Some((entries, Instant::now()));
            }
            Err(TakeError::Short(short)) => {
                if short < handoff.short {
                    handoff.short = short;
                    handoff.progress = Some(Instant::now());
                }
                self.hold_for_waiter(&handoff.free_list, short);
            }
            Err(TakeError::Failed(_)) => return,
        }
        self.fairness.handoff = Some(handoff);
    }

    /// Drops the handoff, and puts back its entries. The caller then serves the waiters.
    pub(crate) fn cancel_handoff(&mut self) {
        if let Some((entries, _)) = self.fairness.handoff.take().and_then(|old| old.ready) {
            self.put_all_free(entries);
        }
    }

    /// Cancels a handoff that has stalled the wait queue for too long, or else checks again later.
    pub(crate) fn expire_handoff(&mut self, pool: &Pool<S>) {
        match self.fairness.handoff.as_ref().and_then(|h| h.progress) {
            Some(progress) if has_elapsed(progress, HANDOFF_MSECS) => {
                self.fairness.handoff_expired = Some(Instant::now());
                self.cancel_handoff();
                self.serve_waiters();
            }
            Some(_) => pool.callback_work.schedule_in(HANDOFF_MSECS),
            None => {}
        }
    }

    /// Called when the last waiter has left.
    pub(super) fn end_contention(&mut self) {
        self.cancel_handoff();
        self.clear_holds();
        self.fairness.forget_stolen();
        self.fairness.get_failed = false;
        self.fairness.steal_pause_msecs = STEAL_PAUSE_MSECS;
    }
}
