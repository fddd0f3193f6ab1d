// SPDX-License-Identifier: GPL-2.0

//! Ending a lease: at once, or with the revocation of its key.

use super::CacheOwnerInner;
use crate::{
    mr::cache::state::{CacheState, Revocation},
    sys::inline_fn::InlineFn,
};
use kernel::{prelude::*, sync::Arc, task::might_sleep};

/// Set in the serial of a lease whose key does not outlive it. No slot's serial has it, so such a
/// lease fails the test that the short path makes anyway.
pub(super) const REVOCABLE: u64 = 1 << 63;

impl CacheOwnerInner {
    /// Ends a lease that is local or lazy. Returns `false`, and does nothing, for anything else.
    #[inline(always)]
    pub(crate) fn give_back(&self, slot: u32, serial: u64) -> bool {
        let mut state = self.cache.state.lock();
        let Some(ended) = self.take_lease(&mut state, slot, serial) else {
            return false;
        };
        if ended && state.slots.release(slot) {
            self.cache.wake_reaper(state);
        }
        true
    }

    /// Takes a lease off the count, and returns whether that ends a hold.
    #[inline(always)]
    fn take_lease(&self, state: &mut CacheState, slot: u32, serial: u64) -> Option<bool> {
        state.is_cached(slot, serial)?;
        self.held.access_mut(state).as_mut()?.take(slot)
    }

    /// Ends a lease that [`CacheOwnerInner::give_back`] did not, and tells what is left to do.
    fn end_lease(
        &self,
        state: &mut CacheState,
        slot: u32,
        serial: u64,
    ) -> Result<Option<Revocation>> {
        let ended = self.take_lease(state, slot, serial & !REVOCABLE);
        let revocation = match ended {
            Some(true) => state.leave_key(slot),
            _ => None,
        };
        match revocation {
            Some(_) => Ok(revocation),
            None if self.node.is_live() => ended.map(|_| None).ok_or(EINVAL),
            None if serial & REVOCABLE == 0 => Ok(None),
            // The teardown forgets a lease only after it has dealt with the key.
            None => self.cache.check_leaks().map(|()| None),
        }
    }

    /// Ends a lease that [`CacheOwnerInner::give_back`] did not. Sleeps if its key dies with it.
    ///
    /// Fails with `EINVAL` for a lease that the owner does not have, unless the owner is going, and
    /// with `ENOTRECOVERABLE` if the key could not be killed. After `EDEADLK` the key dies in the
    /// background.
    #[cold]
    #[inline(never)]
    pub(crate) fn revoke(self: &Arc<Self>, slot: u32, serial: u64) -> Result {
        if serial & REVOCABLE != 0 && self.node.may_wait().is_err() {
            let started = self.revoke_async(slot, serial, None);
            return started.map_err(|error| if error == EINPROGRESS { EDEADLK } else { error });
        }
        let cache = &self.cache;
        let mut state = cache.state.lock();
        match self.end_lease(&mut state, slot, serial) {
            Ok(Some(Revocation::Invalidate { rkey })) => {
                drop(state);
                cache.invalidate(slot, rkey)
            }
            Ok(Some(Revocation::Destroy)) => cache.destroy_queued(state, slot),
            Ok(Some(Revocation::UnderWay)) => {
                drop(state);
                let serial = serial & !REVOCABLE;
                cache.wait_for_keys(|state| {
                    (state.live_key(self.node.id(), serial)? == (serial, slot)).then_some(slot)
                });
                cache.check_leaks()
            }
            outcome => {
                cache.wake_reaper(state);
                outcome.map(drop)
            }
        }
    }

    /// Ends any lease, in any context, and has `done` called with the outcome: within this call if
    /// there is nothing to wait for. Fails with `EINVAL`, and then does not call it.
    pub(crate) fn release_async(
        self: &Arc<Self>,
        slot: u32,
        serial: u64,
        done: &mut InlineFn<Result>,
    ) -> Result {
        let outcome = match self.give_back(slot, serial) {
            true => Ok(()),
            false => self.revoke_async(slot, serial, Some(done)),
        };
        if outcome == Err(EINVAL) {
            return outcome;
        }
        // SAFETY: `&mut` gives exclusive access. If the ledger took the closure, this does nothing.
        unsafe { InlineFn::run(done, &outcome, &|| ()) };
        Ok(())
    }

    /// Like [`CacheOwnerInner::revoke`], in any context. Fails with `EINPROGRESS` if the key has yet to
    /// die, and has then taken `done`, to be called with the outcome.
    #[cold]
    #[inline(never)]
    pub(crate) fn revoke_async(
        self: &Arc<Self>,
        slot: u32,
        serial: u64,
        done: Option<&mut InlineFn<Result>>,
    ) -> Result {
        let cache = &self.cache;
        let mut state = cache.state.lock();
        let ended = self.end_lease(&mut state, slot, serial);
        let Ok(Some(revocation)) = ended else {
            cache.wake_reaper(state);
            return ended.map(drop);
        };
        if let Some(done) = done {
            let id = (self.node.id(), serial & !REVOCABLE);
            state.call_when_dead(id, &self.callback_job, done);
        }
        match revocation {
            Revocation::Invalidate { rkey } => cache.start_invalidation(state, slot, rkey),
            Revocation::Destroy => cache.destroy_later(state, slot),
            Revocation::UnderWay => {}
        }
        Err(EINPROGRESS)
    }

    /// Calls the callbacks that are due. One that is slow delays only this owner's others.
    pub(super) fn run_callbacks(&self) {
        loop {
            might_sleep();
            let Some(node) = self.cache.state.lock().take_dead_key(self.node.id()) else {
                return;
            };
            let (_, mut key) = node.to_key_value();
            // SAFETY: `key` is a local, so nobody else has access to the closure.
            unsafe { InlineFn::run(&raw mut key.done, &key.outcome, &|| ()) };
        }
    }
}
