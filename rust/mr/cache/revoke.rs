// SPDX-License-Identifier: GPL-2.0

//! Killing a remote key, and waiting for that.
//!
//! A key is invalidated if it can be, so that its entry keeps its pins, its DMA mapping and its MR.
//! Otherwise the MR is destroyed, and the entry leaves the cache. Neither takes `reaping`, so no
//! revocation waits for an eviction. Whoever waits for a destruction that is only queued runs it.

use super::{
    state::{CacheState, KeyState, Revocations},
    CacheInner,
};
use crate::{sys::flags_lock::FlagsGuard, verbs::wr::SendWr};
use kernel::{prelude::*, task::might_sleep};

impl CacheInner {
    pub(super) fn destroy_all_queued(&self, is_user_mr: bool) {
        loop {
            might_sleep();
            let state = self.state.lock();
            let Some(slot) = state.oldest_queued(is_user_mr) else {
                return;
            };
            // A failure is logged, counted, and given to the release's callback.
            let _ = self.destroy_queued(state, slot);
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
        let mut state = self.state.lock();
        if invalidated {
            // SAFETY: The request above had the slot's key, and succeeded.
            unsafe { self.end_invalidation(state, slot) };
            return Ok(());
        }
        state.queue_destruction(slot);
        self.destroy_queued(state, slot)
    }

    /// Like [`CacheInner::invalidate`], in any context.
    pub(super) fn start_invalidation(
        &self,
        mut state: FlagsGuard<'_, CacheState>,
        slot: u32,
        rkey: u32,
    ) {
        let entry = state.entry(slot);
        let invalidation = entry.and_then(|entry| entry.invalidation.take());
        drop(state);
        let queue = self.tools.lock().queue.clone();
        let (Some(invalidation), Some(queue)) = (invalidation, queue) else {
            return self.destroy_later(self.state.lock(), slot);
        };
        let request = SendWr::invalidate(rkey);
        // SAFETY: The key's hold keeps the MR until `Invalidation::done` is called.
        unsafe { queue.arc().submit(invalidation, request, 0) };
    }

    /// Has the MR of a slot that is held destroyed in the background. Any context.
    pub(super) fn destroy_later(&self, mut state: FlagsGuard<'_, CacheState>, slot: u32) {
        state.queue_destruction(slot);
        let is_user_mr = state.slots.get(slot).is_some_and(|slot| slot.is_user_mr);
        drop(state);
        if is_user_mr {
            self.user_dereg_work.schedule();
        } else {
            self.dereg_work.schedule();
        }
        self.key_changed.notify_all();
    }

    /// Destroys the MR of `slot`, if its key is [`KeyState::Queued`]. Sleeps.
    ///
    /// Fails with `ENOTRECOVERABLE`.
    pub(super) fn destroy_queued(
        &self,
        mut state: FlagsGuard<'_, CacheState>,
        slot: u32,
    ) -> Result {
        let Some(mut reg) = state.begin_destruction(slot) else {
            return Ok(());
        };
        drop(state);
        // SAFETY: Our own request has ended. The slot has no lease, or its owner is being released
        // and has settled its transfers.
        let outcome = unsafe { reg.dereg(&self.domain) };
        if outcome.is_err() {
            self.leaked.set(true);
        }
        let mut state = self.state.lock();
        state.restore(slot, reg);
        self.end_revocation(state, slot, outcome);
        outcome
    }

    /// # Safety
    ///
    /// The device has completed our own invalidation of the slot's present key.
    pub(super) unsafe fn end_invalidation(&self, mut state: FlagsGuard<'_, CacheState>, slot: u32) {
        if let Some(reg) = state.entry(slot).and_then(|it| it.reg.as_mut()) {
            // SAFETY: The slot has had no other key since, because the key held it.
            unsafe { reg.set_invalidated() };
        }
        self.end_revocation(state, slot, Ok(()));
    }

    fn end_revocation(&self, mut state: FlagsGuard<'_, CacheState>, slot: u32, outcome: Result) {
        let callback_work = state.end_revocation(slot, outcome);
        self.wake_reaper(state);
        self.key_changed.notify_all();
        if let Some(work) = callback_work {
            work.schedule();
        }
    }

    /// Returns once `pending` names no slot. Each that it names has a key that is on its way out.
    pub(super) fn wait_for_keys(&self, pending: impl Fn(&CacheState) -> Option<u32>) {
        let mut has_run = None;
        loop {
            might_sleep();
            let mut state = self.state.lock();
            let Some(slot) = pending(&state) else {
                return;
            };
            match state.key_state(slot) {
                // The caller learns of a failure from `leaked`.
                Some(KeyState::Queued) => _ = self.destroy_queued(state, slot),
                // The slot is doomed, and its key dies with its entry.
                Some(KeyState::Lazy | KeyState::Leased) => {
                    drop(state);
                    self.reap();
                }
                Some(KeyState::Invalidating) if has_run.replace(slot) != Some(slot) => {
                    drop(state);
                    self.run_lent();
                }
                _ => self.key_changed.wait(&mut state),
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
        let started = self.state.lock().revocations_started();
        self.wait_for_keys(|state| state.oldest_revocation(which, started));
    }

    /// Kills every remote key of an owner that is being released, leased or not. Sleeps.
    ///
    /// The MRs are destroyed, which needs no QP and no other thread.
    pub(super) fn revoke_keys_of(&self, owner: u64) {
        let mut from = 0;
        loop {
            might_sleep();
            let mut state = self.state.lock();
            let Some((serial, slot)) = state.live_key(owner, from) else {
                break;
            };
            from = serial.wrapping_add(1);
            state.take_key_away(slot, owner);
            // A later release or flush learns of a failure from `leaked`.
            let _ = self.destroy_queued(state, slot);
        }
        self.wait_for_keys(|state| Some(state.live_key(owner, 0)?.1));
    }
}
