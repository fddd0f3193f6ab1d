// SPDX-License-Identifier: GPL-2.0

//! Killing a remote key, and waiting for that.
//!
//! A key is invalidated if it can be, so that its entry keeps its pins, its DMA mapping and its MR.
//! Otherwise the MR is destroyed, and the entry leaves the cache. Neither takes `reaping`, so no
//! revocation waits for an eviction. Whoever waits for a destruction that is only queued runs it.

use super::{
    ledger::{KeyState, Ledger, Revocations},
    CacheInner,
};
use crate::{
    mr::reg_qp::{RegOwner, RegRequest},
    sys::{
        flags_lock::FlagsGuard,
        work::{DelayedWork, Workqueue},
    },
    verbs::wr::SendWr,
};
use kernel::{prelude::*, sync::Arc, task::might_sleep};

/// An entry's request to invalidate its key. It is made with the entry, and reused for each key.
pub(super) struct Invalidation {
    request: RegRequest,
    cache: Arc<CacheInner>,
    slot: u32,
}

impl Invalidation {
    pub(super) fn new(cache: &Arc<CacheInner>, slot: u32) -> Result<KBox<Self>> {
        let (request, cache) = (RegRequest::new(), cache.clone());
        let this = Self {
            request,
            cache,
            slot,
        };
        Ok(KBox::new(this, GFP_KERNEL)?)
    }
}

impl RegOwner for Invalidation {
    fn request(&mut self) -> &mut RegRequest {
        &mut self.request
    }

    fn done(this: KBox<Self>, outcome: Result) {
        let (cache, slot) = (this.cache.clone(), this.slot);
        let mut ledger = cache.ledger.lock();
        if let Some(entry) = ledger.entry(slot) {
            entry.invalidation = Some(this);
        }
        match outcome {
            // SAFETY: This is the outcome of the request that `start_invalidation` made.
            Ok(()) => unsafe { cache.end_invalidation(ledger, slot) },
            Err(_) => cache.destroy_later(ledger, slot),
        }
    }
}

/// The jobs that destroy MRs for callers that cannot sleep.
pub(super) struct DeregJobs {
    /// Writeback may wait for it.
    fast_reg: DelayedWork,
    /// The provider unpins the pages in the same verb, and so waits for page locks.
    user: DelayedWork,
}

impl DeregJobs {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            fast_reg: DelayedWork::new(Workqueue::Teardown)?,
            user: DelayedWork::new(Workqueue::Background)?,
        })
    }

    pub(super) fn start(&self, cache: &Arc<CacheInner>) -> Result {
        self.fast_reg
            .start(cache, |cache| cache.destroy_all_queued(false))?;
        self.user
            .start(cache, |cache| cache.destroy_all_queued(true))
    }

    pub(super) fn stop(&self) {
        self.fast_reg.stop();
        self.user.stop();
    }

    fn job(&self, pinned_by_provider: bool) -> &DelayedWork {
        match pinned_by_provider {
            true => &self.user,
            false => &self.fast_reg,
        }
    }
}

impl CacheInner {
    fn destroy_all_queued(&self, pinned_by_provider: bool) {
        loop {
            might_sleep();
            let ledger = self.ledger.lock();
            let Some(slot) = ledger.oldest_queued(pinned_by_provider) else {
                return;
            };
            // A failure is logged, counted, and given to the release's callback.
            let _ = self.destroy_queued(ledger, slot);
        }
    }

    /// Kills `rkey`, of a slot that is [`KeyState::Invalidating`]. Sleeps.
    ///
    /// Fails with `ENOTRECOVERABLE` if the device will not destroy the MR either.
    pub(super) fn invalidate(&self, slot: u32, rkey: u32) -> Result {
        let queue = self.tools.lock().queue.clone();
        let invalidated = queue.is_some_and(|queue| {
            // SAFETY: The key's hold keeps the MR until the revocation is ended below.
            unsafe { queue.arc().run(SendWr::invalidate(rkey), 0) }.is_ok()
        });
        let mut ledger = self.ledger.lock();
        if invalidated {
            // SAFETY: The request above had the slot's key, and succeeded.
            unsafe { self.end_invalidation(ledger, slot) };
            return Ok(());
        }
        ledger.queue_destruction(slot);
        self.destroy_queued(ledger, slot)
    }

    /// Like [`CacheInner::invalidate`], in any context.
    pub(super) fn start_invalidation(
        &self,
        mut ledger: FlagsGuard<'_, Ledger>,
        slot: u32,
        rkey: u32,
    ) {
        let entry = ledger.entry(slot);
        let invalidation = entry.and_then(|entry| entry.invalidation.take());
        drop(ledger);
        let queue = self.tools.lock().queue.clone();
        let (Some(invalidation), Some(queue)) = (invalidation, queue) else {
            return self.destroy_later(self.ledger.lock(), slot);
        };
        let request = SendWr::invalidate(rkey);
        // SAFETY: The key's hold keeps the MR until `Invalidation::done` is called.
        unsafe { queue.arc().submit(invalidation, request, 0) };
    }

    /// Has the MR of a slot that is held destroyed in the background. Any context.
    pub(super) fn destroy_later(&self, mut ledger: FlagsGuard<'_, Ledger>, slot: u32) {
        ledger.queue_destruction(slot);
        let entry = ledger.entry(slot);
        let pinned_by_provider = entry.is_some_and(|entry| entry.is_pinned_by_provider());
        drop(ledger);
        self.dereg_jobs.job(pinned_by_provider).schedule();
        self.key_changed.notify_all();
    }

    /// Destroys the MR of `slot`, if its key is [`KeyState::Queued`]. Sleeps.
    ///
    /// Fails with `ENOTRECOVERABLE`.
    pub(super) fn destroy_queued(&self, mut ledger: FlagsGuard<'_, Ledger>, slot: u32) -> Result {
        let Some(mut registration) = ledger.begin_destruction(slot) else {
            return Ok(());
        };
        drop(ledger);
        // SAFETY: Our own request has ended. The slot has no lease, or its owner is being released
        // and has settled its transfers.
        let outcome = unsafe { registration.destroy_mr(&self.domain) };
        if outcome.is_err() {
            self.leaked.set(true);
        }
        let mut ledger = self.ledger.lock();
        ledger.restore(slot, registration);
        self.end_revocation(ledger, slot, outcome);
        outcome
    }

    /// # Safety
    ///
    /// The device has completed our own invalidation of the slot's present key.
    unsafe fn end_invalidation(&self, mut ledger: FlagsGuard<'_, Ledger>, slot: u32) {
        if let Some(registration) = ledger.entry(slot).and_then(|it| it.registration.as_mut()) {
            // SAFETY: The slot has had no other key since, because the key held it.
            unsafe { registration.set_invalidated() };
        }
        self.end_revocation(ledger, slot, Ok(()));
    }

    fn end_revocation(&self, mut ledger: FlagsGuard<'_, Ledger>, slot: u32, outcome: Result) {
        let owner = ledger.end_revocation(slot, outcome);
        self.wake_reaper(ledger);
        self.key_changed.notify_all();
        if let Some(owner) = owner {
            owner.callback_job.schedule();
        }
    }

    /// Returns once `pending` names no slot. Each that it names has a key that is on its way out.
    pub(super) fn wait_for_keys(&self, pending: impl Fn(&Ledger) -> Option<u32>) {
        let mut has_run = None;
        loop {
            might_sleep();
            let mut ledger = self.ledger.lock();
            let Some(slot) = pending(&ledger) else {
                return;
            };
            match ledger.key_state(slot) {
                // The caller learns of a failure from `leaked`.
                Some(KeyState::Queued) => _ = self.destroy_queued(ledger, slot),
                // The slot is doomed, and its key dies with its entry.
                Some(KeyState::Lazy | KeyState::Leased) => {
                    drop(ledger);
                    self.reap();
                }
                Some(KeyState::Invalidating) if has_run.replace(slot) != Some(slot) => {
                    drop(ledger);
                    self.run_lent();
                }
                _ => self.key_changed.wait(&mut ledger),
            }
        }
    }

    /// Comes before a wait for a work request: see `RegQp::run_lent`. Sleeps.
    pub(super) fn run_lent(&self) {
        let queue = self.tools.lock().queue.clone();
        if let Some(queue) = queue {
            queue.run_lent();
        }
    }

    /// Returns once those of `which` that began before the call have ended. Sleeps.
    pub(super) fn wait_for_revocations(&self, which: Revocations) {
        let started = self.ledger.lock().revocations_started();
        self.wait_for_keys(|ledger| ledger.oldest_revocation(which, started));
    }

    /// Kills every remote key of an owner that is being released, leased or not. Sleeps.
    ///
    /// The MRs are destroyed, which needs no QP and no other thread.
    pub(super) fn revoke_keys_of(&self, owner: u64) {
        let mut from = 0;
        loop {
            might_sleep();
            let mut ledger = self.ledger.lock();
            let Some((serial, slot)) = ledger.live_key(owner, from) else {
                break;
            };
            from = serial.wrapping_add(1);
            ledger.take_key_away(slot, owner);
            // A later release or flush learns of a failure from `leaked`.
            let _ = self.destroy_queued(ledger, slot);
        }
        self.wait_for_keys(|ledger| Some(ledger.live_key(owner, 0)?.1));
    }
}
