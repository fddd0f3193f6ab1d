// SPDX-License-Identifier: GPL-2.0

//! Revoking an rkey, and waiting for revocations. `state::keys` has the states of a key.
//!
//! A key is invalidated if possible, so that its entry keeps its pins, its DMA mapping and its MR.
//! Otherwise the MR is deregistered, and the entry leaves the cache. Neither takes `destroy_lock`,
//! so no revocation waits for an eviction. A thread that waits for a deregistration that is still
//! pending does it itself.
//!
//! A function that takes a [`CacheGuard`] unlocks it.

use super::{
    state::{CacheGuard, CacheSlot, CacheState, KeyState},
    CacheInner,
};
use crate::{mr::reg_qp::RegQp, object::Handle, verbs::SendWr};
use kernel::{prelude::*, task::might_sleep};

impl CacheInner {
    /// The QP for registrations and invalidations, if the cache has one yet. Any context.
    pub(super) fn reg_qp(&self) -> Option<Handle<RegQp>> {
        self.state.lock().reg_qp.clone()
    }

    /// Like [`CacheInner::reg_qp`], but gets the domain's QP if there is none. Sleeps.
    pub(super) fn get_reg_qp(&self) -> Result<Handle<RegQp>> {
        if let Some(qp) = self.reg_qp() {
            return Ok(qp);
        }
        let qp = RegQp::get(&self.domain, None)?;
        // Another miss may have raced with us. Its handle must be dropped outside the lock.
        let _old = self.state.lock().reg_qp.replace(qp.clone());
        Ok(qp)
    }

    /// Without one, a key is revoked by deregistering its MR.
    fn invalidating_qp(&self, state: &CacheGuard<'_>) -> Option<Handle<RegQp>> {
        let lacks_verb = self
            .domain
            .adapter
            .quirks()
            .is_ok_and(|it| !it.has_local_inv);
        state.reg_qp.as_ref().filter(|_| !lacks_verb).cloned()
    }

    /// Invalidates `rkey`, the key of a slot that is [`KeyState::Invalidating`]. Sleeps.
    ///
    /// If that fails it deregisters the MR, and if that fails too it returns `ENOTRECOVERABLE`.
    pub(super) fn invalidate(&self, state: CacheGuard<'_>, slot: u32, rkey: u32) -> Result {
        let qp = self.invalidating_qp(&state);
        drop(state);
        // SAFETY: The revocation is a user of the slot, which keeps the MR until it ends below.
        let run = |qp: Handle<RegQp>| unsafe { qp.arc().run(SendWr::invalidate(rkey), 0) };
        let result = qp.map(run);
        let mut state = self.state.lock();
        if result != Some(Ok(())) {
            state.mark_for_dereg(slot);
            return self.dereg(state, slot);
        }
        // SAFETY: The work request above named the slot's current key, and succeeded.
        unsafe { self.end_invalidation(state, slot) };
        Ok(())
    }

    /// Like [`CacheInner::invalidate`], but does not wait. Any context.
    pub(super) fn invalidate_async(&self, mut state: CacheGuard<'_>, slot: u32, rkey: u32) {
        let request = state.entry(slot).and_then(|entry| entry.invalidate.take());
        let qp = self.invalidating_qp(&state);
        drop(state);
        let (Some(request), Some(qp)) = (request, qp) else {
            return self.dereg_async(self.state.lock(), slot);
        };
        // SAFETY: The revocation is a user of the slot, which keeps the MR until the request's
        // `done` is called.
        unsafe { qp.arc().submit(request, SendWr::invalidate(rkey), 0) };
    }

    /// # Safety
    ///
    /// The device has completed our own invalidation of the slot's current key.
    pub(super) unsafe fn end_invalidation(&self, mut state: CacheGuard<'_>, slot: u32) {
        if let Some(reg) = state.entry(slot).and_then(|entry| entry.reg.as_mut()) {
            // SAFETY: The invalidation has completed, and a slot with users gets no new key.
            unsafe { reg.set_invalidated() };
        }
        self.end_revocation(state, slot, Ok(()));
    }

    /// Deregisters the MR of `slot`, if its key is [`KeyState::DeregPending`]. Sleeps.
    ///
    /// Fails with `ENOTRECOVERABLE`. A caller may ignore that: it is logged, passed to the callback
    /// of the release, and remembered for [`CacheState::check_leaks`].
    pub(super) fn dereg(&self, mut state: CacheGuard<'_>, slot: u32) -> Result {
        let Some(mut reg) = state.begin_dereg(slot) else {
            return Ok(());
        };
        drop(state);
        // SAFETY: Our own work request has ended. The slot has no lease, or else its owner is being
        // released and has ended its transfers.
        let result = unsafe { reg.dereg(&self.domain) };
        let mut state = self.state.lock();
        state.leaked |= result.is_err();
        state.restore(slot, reg);
        self.end_revocation(state, slot, result);
        result
    }

    /// Has the MR of a slot that is being revoked deregistered in the background. Any context.
    pub(super) fn dereg_async(&self, mut state: CacheGuard<'_>, slot: u32) {
        state.mark_for_dereg(slot);
        let is_user_mr = state.slots.get(slot).is_some_and(|slot| slot.is_user_mr);
        drop(state);
        if is_user_mr {
            self.user_dereg_work.schedule();
        } else {
            self.dereg_work.schedule();
        }
        self.key_changed.notify_all();
    }

    /// Does the pending deregistrations of either user MRs or fast-registration MRs. Sleeps.
    pub(super) fn dereg_all(&self, user_mrs: bool) {
        self.wait_for_keys(|state| {
            state.oldest_revocation(u64::MAX, |slot| {
                slot.key == KeyState::DeregPending && slot.is_user_mr == user_mrs
            })
        });
    }

    fn end_revocation(&self, mut state: CacheGuard<'_>, slot: u32, result: Result) {
        let callback_work = state.end_revocation(slot, result);
        self.schedule_destroy(state);
        self.key_changed.notify_all();
        if let Some(work) = callback_work {
            work.schedule();
        }
    }

    /// Unlocks, and sleeps until an invalidation may have ended.
    pub(super) fn wait_for_invalidation(&self, mut state: CacheGuard<'_>) {
        match state.reg_qp.clone() {
            Some(qp) => qp.wait(&self.key_changed, state),
            None => self.key_changed.wait(&mut state),
        }
    }

    /// Returns once `next` gives no slot. Sleeps.
    ///
    /// Each slot that it gives must be unused, or have a key that is being revoked.
    pub(super) fn wait_for_keys(&self, next: impl Fn(&CacheState) -> Option<u32>) {
        loop {
            might_sleep();
            let mut state = self.state.lock();
            let Some(slot) = next(&state) else {
                return;
            };
            match state.slots.get(slot).map(|slot| slot.key) {
                Some(KeyState::DeregPending) => _ = self.dereg(state, slot),
                // The slot is unused, and destroying its entry revokes the key.
                Some(KeyState::Lazy | KeyState::Leased) => {
                    drop(state);
                    self.destroy_unused();
                }
                Some(KeyState::Invalidating) => self.wait_for_invalidation(state),
                _ => self.key_changed.wait(&mut state),
            }
        }
    }

    /// Waits for the revocations that began before the call, of the slots that are `wanted`.
    pub(super) fn wait_for_revocations(&self, wanted: impl Fn(&CacheSlot) -> bool) {
        let last = self.state.lock().last_revocation;
        self.wait_for_keys(|state| state.oldest_revocation(last, &wanted));
    }

    /// Revokes every rkey of an owner that is being released, leased or not. Sleeps.
    ///
    /// It deregisters the MRs, which needs no QP and no other thread.
    pub(super) fn revoke_keys_of(&self, owner: u64) {
        let mut from = 0;
        loop {
            might_sleep();
            let mut state = self.state.lock();
            let Some((serial, slot)) = state.first_live_key(owner, from) else {
                break;
            };
            from = serial.wrapping_add(1);
            state.force_dereg(slot);
            let _ = self.dereg(state, slot);
        }
        self.wait_for_keys(|state| Some(state.first_live_key(owner, 0)?.1));
    }
}
