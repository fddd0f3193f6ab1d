// SPDX-License-Identifier: GPL-2.0

//! Taking entries out of the cache: by a flush, for a miss, for the shrinker, or for a process at
//! its locked-memory limit.
//!
//! A published entry is destroyed only under `destroy_lock`, so a thread that takes that lock has
//! waited for whoever was destroying one. Nothing here needs an active reference: the cache's
//! release takes the lock too, and leaves no entry behind.

use super::{
    entry::CacheEntry,
    request::LeaseRequest,
    state::{CacheGuard, CacheState, KeyState},
    CacheInner, CacheRange,
};
use crate::{
    mr::slots::{SlotList, SlotState},
    sys::{MmId, PinCache, Shrink},
};
use kernel::{prelude::*, task::might_sleep};

impl CacheInner {
    /// Unlocks, and has any unused entries destroyed in the background. Any context.
    #[cold]
    #[inline(never)]
    pub(super) fn schedule_destroy(&self, state: CacheGuard<'_>) {
        let unused = state.slots.count(SlotList::Unused);
        drop(state);
        if unused != 0 {
            self.destroy_work.schedule_in(0);
        }
    }

    /// Destroys the entry of a reserved slot, and frees the slot. Sleeps.
    ///
    /// It returns with the lock held, so that a miss can reserve the room that it has made.
    ///
    /// # Safety
    ///
    /// No work request that names the entry's keys can still be posted or run.
    #[inline]
    pub(super) unsafe fn destroy_entry(&self, slot: u32, entry: CacheEntry) -> CacheGuard<'_> {
        // SAFETY: No work request names the keys.
        let result = unsafe { entry.destroy(&self.domain) };
        let mut state = self.state.lock();
        state.free(slot);
        state.leaked |= result.is_err();
        state.stats.destroyed += 1;
        state
    }

    /// Destroys the entries that `take` gives, up to `count` of them. Sleeps.
    fn destroy_batch(&self, count: usize, take: fn(&mut CacheState) -> Option<(u32, CacheEntry)>) {
        for _ in 0..count {
            let _guard = self.destroy_lock.lock();
            let Some((slot, entry)) = take(&mut self.state.lock()) else {
                return;
            };
            // SAFETY: The slot has no lease, so no work request names its MR: in Rust a request's
            // closure owns the lease, and a C ULP releases one only after its requests.
            drop(unsafe { self.destroy_entry(slot, entry) });
        }
    }

    /// Returns once every entry that was unused before the call is destroyed. Sleeps.
    pub(super) fn destroy_unused(&self) {
        let unused = self.state.lock().slots.count(SlotList::Unused);
        // The extra round waits for an entry that another thread has taken.
        self.destroy_batch(unused + 1, CacheState::take_unused);
    }

    /// Destroys up to `count` entries, unused ones before idle ones. Sleeps.
    ///
    /// Returns whether any thread has destroyed an entry meanwhile.
    pub(super) fn evict(&self, count: usize) -> bool {
        let before = self.state.lock().stats.destroyed;
        self.wait_for_revocations(|_| true);
        self.destroy_batch(count, CacheState::take_unused_or_lru);
        self.state.lock().stats.destroyed != before
    }

    /// See [`Cache::flush`](super::Cache::flush).
    pub(crate) fn flush(&self, range: CacheRange) -> Result<usize> {
        let LeaseRequest { mm, range, .. } = LeaseRequest::new(range.request(0)?)?;
        self.node.check_may_wait()?;
        let mut removed = 0;
        while self.state.lock().flush_one(mm, range) {
            removed += 1;
            might_sleep();
        }
        self.wait_for_revocations(|slot| slot.state() == SlotState::Removed);
        self.destroy_unused();
        self.state.lock().check_leaks()?;
        // Checked last, because the keys must be invalid even after `ENODEV`.
        self.node.is_live().then_some(removed).ok_or(ENODEV)
    }
}

impl PinCache for CacheInner {
    fn wait_for_unused(&self, mm: MmId) {
        // The caller may be another client's, and must not wait for a completion on this ULP's CQ.
        let may_wait_for_cq = !self.node.is_polled();
        self.wait_for_revocations(|slot| {
            slot.request.mm == mm && (may_wait_for_cq || slot.key != KeyState::Invalidating)
        });
        self.destroy_unused();
    }

    fn unpin_one(&self, mm: MmId) -> bool {
        let evicted = self.state.lock().evict_from(mm);
        if evicted {
            self.destroy_unused();
        }
        evicted
    }
}

impl Shrink for CacheInner {
    fn count(&self) -> usize {
        self.state.lock().slots.count(SlotList::Idle)
    }

    fn scan(&self, count: usize) -> usize {
        let mut evicted = 0;
        while evicted < count && self.state.lock().evict_lru() {
            evicted += 1;
        }
        self.schedule_destroy(self.state.lock());
        evicted
    }
}
