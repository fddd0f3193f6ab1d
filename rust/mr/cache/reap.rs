// SPDX-License-Identifier: GPL-2.0

//! Removing entries: by flush, by eviction, under memory pressure, and once they have gone stale.

use super::{
    query::LeaseRequest,
    state::{CacheState, Revocations},
    CacheInner, CacheRange,
};
use crate::sys::{
    address_space::MmId, flags_lock::FlagsGuard, pin_caches::PinCache, shrinker::Shrink,
};
use kernel::{prelude::*, task::might_sleep};

impl CacheInner {
    /// Has the doomed entries ended in the background. Any context; allocates nothing.
    #[cold]
    #[inline(never)]
    pub(super) fn wake_reaper(&self, state: FlagsGuard<'_, CacheState>) {
        let wanted = state.doomed() != 0;
        drop(state);
        if wanted {
            self.reaper.schedule_in(0);
        }
    }

    /// Ends the entry that `choose` leaves first among the doomed. Returns whether there was one.
    pub(super) fn reap_one(&self, choose: impl FnOnce(&mut CacheState)) -> bool {
        might_sleep();
        let _reaping = self.reaping.lock();
        let mut state = self.state.lock();
        choose(&mut state);
        let Some((slot, entry)) = state.take_doomed() else {
            return false;
        };
        drop(state);
        // SAFETY: The slot has no lease, and a lease outlasts the requests with its keys.
        unsafe { self.destroy_entry(slot, entry) };
        true
    }

    /// Returns once all that was doomed before the call is dead.
    pub(super) fn reap(&self) {
        let doomed = self.state.lock().doomed();
        // The extra turn waits for an entry that somebody else has taken.
        (0..=doomed).all(|_| self.reap_one(|_| ()));
    }

    /// Ends up to `count` entries: doomed ones, or else idle ones.
    /// Returns whether anybody has ended an entry meanwhile. Sleeps.
    pub(super) fn evict(&self, count: usize) -> bool {
        let before = self.state.lock().counts.ended;
        self.wait_for_revocations(Revocations::All);
        (0..count).all(|_| self.reap_one(CacheState::doom_one));
        self.state.lock().counts.ended != before
    }

    pub(crate) fn flush(&self, range: CacheRange) -> Result<usize> {
        let LeaseRequest { space, range, .. } = LeaseRequest::new(range.query(0)?)?;
        self.node.may_wait()?;
        // It does not enter the gate, so that the keys are dead even if it gives `ENODEV`. The
        // cache's release takes `reaping` too, and leaves no entry.
        let remove_one = || {
            might_sleep();
            let mut state = self.state.lock();
            let slot = state.first_overlapping(space, range)?;
            state.counts.flushed += 1;
            Some(state.remove(slot))
        };
        let removed = core::iter::from_fn(remove_one).count();
        self.wait_for_revocations(Revocations::Removed);
        self.reap();
        self.check_leaks()?;
        self.node.is_live().then_some(removed).ok_or(ENODEV)
    }

    pub(super) fn check_leaks(&self) -> Result {
        (!self.leaked.get()).then_some(()).ok_or(ENOTRECOVERABLE)
    }
}

// Neither needs the gate: the cache's release takes `reaping` too, and leaves no entry.
impl PinCache for CacheInner {
    fn settle(&self, space: MmId) {
        // The caller may be another client's, and must not wait for this ULP's queue.
        self.wait_for_revocations(match self.node.is_polled() {
            true => Revocations::DestructionsOf(space),
            false => Revocations::Of(space),
        });
        self.reap();
    }

    fn unpin_one(&self, space: MmId) -> bool {
        let evicted = self.state.lock().evict(Some(space));
        if evicted {
            self.reap();
        }
        evicted
    }
}

impl Shrink for CacheInner {
    fn count(&self) -> usize {
        self.state.lock().idle()
    }

    fn scan(&self, count: usize) -> usize {
        let evicted = (0..count)
            .take_while(|_| self.state.lock().evict(None))
            .count();
        self.wake_reaper(self.state.lock());
        evicted
    }
}
