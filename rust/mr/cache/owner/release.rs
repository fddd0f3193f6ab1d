// SPDX-License-Identifier: GPL-2.0

//! Releasing a lease, and revoking its rkey if it was the owner's last lease on that.
//!
//! There are three entry points, which wait for the revocation, report it to a callback, or only
//! start it. Each begins with the same fast path, for a local or lazy lease.
//!
//! A lease from C may be released already, or be another owner's, so each release checks it against
//! the slot's serial and the owner's counts. Once the owner's teardown has begun, an unknown lease
//! is not an error, because the teardown may have released it.

use super::CacheOwnerInner;
use crate::mr::cache::state::{CacheState, ReleaseFn, RevokeAction, REVOCABLE};
use kernel::{prelude::*, sync::Arc, task::might_sleep};

impl CacheOwnerInner {
    /// Releases a lease, and sleeps if its key has to be revoked.
    ///
    /// Fails with `EINVAL` for an unknown lease, and with `ENOTRECOVERABLE` if the key could not be
    /// revoked. After `EDEADLK`, the revocation goes on in the background.
    #[inline(always)]
    pub(crate) fn release_sync(&self, slot: u32, serial: u64) -> Result {
        if self.release_fast(slot, serial) {
            return Ok(());
        }
        self.revoke(slot, serial)
    }

    /// Releases a lease, and only starts the revocation of its key. Any context.
    #[inline(never)]
    pub(crate) fn release_nowait(self: Arc<Self>, slot: u32, serial: u64) {
        if !self.release_fast(slot, serial) {
            // A key that cannot be revoked is logged and counted, and fails a later flush.
            let _ = self.revoke_async(slot, serial, None);
        }
    }

    /// Releases a lease, and has `done` called with the result. Any context.
    ///
    /// If there is nothing to wait for, `done` runs within this call. Fails with `EINVAL` for an
    /// unknown lease, and then does not call it.
    pub(crate) fn release_async(&self, slot: u32, serial: u64, done: &mut ReleaseFn) -> Result {
        let mut result = Ok(());
        if !self.release_fast(slot, serial) {
            result = self.revoke_async(slot, serial, Some(done));
        }
        if result == Err(EINVAL) {
            return result;
        }
        // If the revocation has taken the closure, this does nothing.
        done.run(&result);
        Ok(())
    }

    /// Releases a local or lazy lease. Returns `false`, and does nothing, for any other.
    #[inline(always)]
    fn release_fast(&self, slot: u32, serial: u64) -> bool {
        let mut state = self.cache.state.lock();
        let Some(was_last) = self.uncount(&mut state, slot, serial) else {
            return false;
        };
        if was_last && state.slots.release(slot) {
            self.cache.schedule_destroy(state);
        }
        true
    }

    /// Returns whether the lease was the last of its counter, or `None` if it is unknown.
    #[inline(always)]
    fn uncount(&self, state: &mut CacheState, slot: u32, serial: u64) -> Option<bool> {
        if state.slots.get(slot)?.serial() != serial {
            return None;
        }
        self.leases.access_mut(state).remove(slot)
    }

    /// Releases a lease that the fast path did not, and returns what is left to do about its key.
    fn release_slow(
        &self,
        state: &mut CacheState,
        slot: u32,
        serial: u64,
    ) -> Result<Option<RevokeAction>> {
        let was_last = self.uncount(state, slot, serial & !REVOCABLE);
        if was_last == Some(true) {
            if let Some(action) = state.release_key(slot) {
                return Ok(Some(action));
            }
        }
        if self.node.is_live() {
            was_last.ok_or(EINVAL)?;
        } else if serial & REVOCABLE != 0 {
            // The teardown revokes the keys before it releases the leases, so its result is known.
            state.check_leaks()?;
        }
        Ok(None)
    }

    #[cold]
    #[inline(never)]
    fn revoke(&self, slot: u32, serial: u64) -> Result {
        if serial & REVOCABLE != 0 && self.node.check_may_wait().is_err() {
            let started = self.revoke_async(slot, serial, None);
            return started.map_err(|error| if error == EINPROGRESS { EDEADLK } else { error });
        }
        let cache = &self.cache;
        let mut state = cache.state.lock();
        match self.release_slow(&mut state, slot, serial) {
            Ok(Some(RevokeAction::Invalidate(rkey))) => cache.invalidate(state, slot, rkey),
            Ok(Some(RevokeAction::Dereg)) => cache.dereg(state, slot),
            Ok(Some(RevokeAction::Wait)) => {
                drop(state);
                let id = (self.node.id(), serial & !REVOCABLE);
                cache.wait_for_keys(|state| state.live_key_slot(id));
                cache.state.lock().check_leaks()
            }
            result => {
                cache.schedule_destroy(state);
                result.map(drop)
            }
        }
    }

    /// Fails with `EINPROGRESS` if the key is still being revoked. It has then taken `done`, which
    /// will be called with the result.
    #[cold]
    #[inline(never)]
    fn revoke_async(&self, slot: u32, serial: u64, done: Option<&mut ReleaseFn>) -> Result {
        let cache = &self.cache;
        let mut state = cache.state.lock();
        let result = self.release_slow(&mut state, slot, serial);
        let Ok(Some(action)) = result else {
            cache.schedule_destroy(state);
            return result.map(drop);
        };
        if let Some(done) = done {
            let id = (self.node.id(), serial & !REVOCABLE);
            state.set_callback(id, &self.callback_work, done);
        }
        match action {
            RevokeAction::Invalidate(rkey) => cache.invalidate_async(state, slot, rkey),
            RevokeAction::Dereg => cache.dereg_async(state, slot),
            RevokeAction::Wait => {}
        }
        Err(EINPROGRESS)
    }

    /// Runs the callbacks that are due. A slow one delays only the others of this owner.
    pub(super) fn run_callbacks(&self) {
        loop {
            might_sleep();
            let Some(node) = self.cache.state.lock().take_revoked_key(self.node.id()) else {
                return;
            };
            let (_, mut key) = node.to_key_value();
            key.done.run(&key.result);
        }
    }
}
