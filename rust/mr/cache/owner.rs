// SPDX-License-Identifier: GPL-2.0

//! An owner: taking leases, and its teardown. [`release`] gives leases back.
//!
//! [`CacheOwnerInner::lease`] is the fast path, for an exact hit on a key that outlives its leases.
//! Its slow path tries any other hit, then a new key for a cached entry, and then a miss.
//!
//! A hit takes only the cache's spinlock, and the teardown shuts hits out by closing the owner's
//! [`LeaseCounts`]. Whatever registers memory holds an active reference to the owner.

mod release;

use super::{
    lease_counts::LeaseCounts,
    request::{LeaseRequest, RawRequest},
    state::{CacheGuard, CacheSlot, CacheState, KeyReservation, RawLease, REVOCABLE},
    CacheInner, CacheRange,
};
use crate::{
    mr::{
        transfers::Transfers,
        umem_reg::{RegParams, UmemReg, MAX_PIN_ATTEMPTS},
    },
    object::{Handle, Kind, Node, NodeBuilder, Resource},
    sys::{context, DelayedWork, HashTable},
    verbs::{kinds, REMOTE_READ, REMOTE_WRITE},
};
use kernel::{
    prelude::*,
    sync::{Arc, LockedBy},
    task::might_sleep,
};

#[pin_data]
pub(crate) struct CacheOwnerInner {
    pub(super) node: Arc<Node>,
    pub(super) cache: Arc<CacheInner>,
    leases: LockedBy<LeaseCounts, CacheState>,
    /// Runs the callbacks of asynchronous releases.
    callback_work: DelayedWork,
    #[pin]
    pub(super) transfers: Transfers,
}

impl CacheOwnerInner {
    pub(crate) fn create(cache: &Arc<CacheInner>) -> Result<Handle<Self>> {
        let init = |node| {
            try_pin_init!(Self {
                node,
                cache: cache.clone(),
                leases: LockedBy::new(&cache.state, LeaseCounts::new()?),
                callback_work: DelayedWork::on(cache.node.owner().threads().callbacks())?,
                transfers <- Transfers::new(),
            })
        };
        let run = |this: &Arc<Self>| this.node.run_callback(|| this.run_callbacks());
        NodeBuilder::under(&cache.node).create(init, |this| this.callback_work.start(this, run))
    }

    #[inline(always)]
    fn request(&self, range: CacheRange, access: u32) -> Result<RawRequest> {
        let request = range.request(access)?;
        self.node.is_live().then_some(request).ok_or(ENODEV)
    }

    /// Counts a lease on a cached slot. Returns `None` if [`Self::grow`] has to come first.
    #[inline(always)]
    fn acquire<'a>(&self, state: &'a mut CacheState, slot: u32) -> Option<&'a CacheSlot> {
        let is_new_user = self.leases.access_mut(state).add(slot)?;
        Some(state.slots.acquire(slot, is_new_user.into())?)
    }

    /// Unlocks, and grows the lease counts. Sleeps. Fails with `ENODEV` if they are closed.
    fn grow(&self, state: CacheGuard<'_>) -> Result {
        let leases = self.leases.access(&state);
        if leases.is_closed() {
            return Err(ENODEV);
        }
        let capacity = leases.capacity();
        drop(state);
        context::check_may_wait()?;
        let mut larger = HashTable::new(capacity.saturating_mul(2))?;
        let mut state = self.cache.state.lock();
        self.leases.access_mut(&mut state).grow_into(&mut larger);
        Ok(())
    }

    /// Takes a lease, and passes it to `output`, which may run under the cache's lock.
    ///
    /// That lets a hit copy the lease from its slot straight to where the caller wants it.
    #[inline(always)]
    pub(crate) fn lease<T>(
        &self,
        range: CacheRange,
        access: u32,
        output: impl FnOnce(RawLease) -> T,
    ) -> Result<T> {
        let request = self.request(range, access)?;
        let is_local = access & (REMOTE_READ | REMOTE_WRITE) == 0;
        let mut state = self.cache.state.lock();
        let exact = state.find_exact(request, |_, slot| is_local || slot.is_usable_by(&self.node));
        if let Some(index) = exact.filter(|_| is_local || self.cache.limits.lazy_remote) {
            if let Some(slot) = self.acquire(&mut state, index) {
                let lease = RawLease::new(index, slot);
                state.stats.hits = state.stats.hits.wrapping_add(1);
                return Ok(output(lease));
            }
        }
        self.lease_slow(state, request, exact).map(output)
    }

    /// Goes on from the fast path, under the same lock. `exact` is the slot that it found.
    #[cold]
    #[inline(never)]
    fn lease_slow<'a>(
        &'a self,
        mut state: CacheGuard<'a>,
        raw: RawRequest,
        exact: Option<u32>,
    ) -> Result<RawLease> {
        let request = &LeaseRequest::new(raw)?;
        let usable = |slot: &CacheSlot| slot.is_usable_by(&self.node);
        let mut found = exact.or_else(|| state.find_superset(request, None, usable));
        while let Some(slot) = found {
            if self.acquire(&mut state, slot).is_some() {
                state.stats.hits += 1;
                return state.lease(slot, request);
            }
            self.grow(state)?;
            state = self.cache.state.lock();
            found = state.find(request, None, usable);
        }
        // `rekey` counts its own hits and misses.
        let may_rekey = self.cache.limits.revokes(request.permissions);
        state.stats.misses += u64::from(!may_rekey);
        drop(state);

        self.node.check_may_wait()?;
        let _guard = self.node.enter()?;
        let is_remote = request.permissions.is_remote();
        let key = is_remote.then(|| KeyReservation::new(GFP_KERNEL));
        let key = key.transpose()?;
        let rekeyed = may_rekey.then(|| self.rekey(request)).transpose()?;
        let (mut state, slot) = match rekeyed.flatten() {
            Some(rekeyed) => rekeyed,
            // SAFETY: `_guard` is an active reference to this owner.
            None => unsafe { self.miss(request) }?,
        };
        if let Some(key) = key {
            state.issue_key(slot, self.node.id(), key);
        }
        state.lease(slot, request)
    }

    /// Registers a new key for an idle entry whose last key is invalid, and counts a lease on it.
    /// Sleeps, and returns the slot with the lock held.
    ///
    /// Returns `None` if there is no such entry. It also does so, and removes the entry, if the
    /// registration fails: the miss that follows reports any lasting error.
    fn rekey(&self, request: &LeaseRequest) -> Result<Option<(CacheGuard<'_>, u32)>> {
        let cache = &self.cache;
        let mut state = cache.state.lock();
        let slot = loop {
            match state.find_invalid(request) {
                Some(slot) if self.acquire(&mut state, slot).is_some() => break slot,
                Some(_) => {
                    self.grow(state)?;
                    state = cache.state.lock();
                }
                // An invalidation completes sooner than a second entry could be registered.
                None if state.is_invalidating(request) => {
                    cache.wait_for_invalidation(state);
                    state = cache.state.lock();
                }
                None => {
                    state.stats.misses += 1;
                    return Ok(None);
                }
            }
        };
        let (mut reg, permissions) = state.begin_rekey(slot).ok_or(EINVAL)?;
        drop(state);
        let rekey = |reg: &mut UmemReg| {
            // SAFETY: The cache destroys all its entries when it is released, before the domain is.
            let params = unsafe { RegParams::new(&cache.domain, permissions, false) }?;
            // SAFETY: `reg` is of this domain and these permissions. Its slot was idle, so no work
            // request names it, and its last key was invalidated.
            unsafe { params.rekey(reg, cache.get_reg_qp()?.arc()) }
        };
        let result = rekey(&mut reg);

        let mut state = cache.state.lock();
        state.restore(slot, reg);
        if result.is_ok() {
            state.stats.hits += 1;
            return Ok(Some((state, slot)));
        }
        state.stats.misses += 1;
        state.mark_for_dereg(slot);
        self.leases.access_mut(&mut state).remove(slot);
        state.slots.release(slot);
        // Nobody was given the key, so a failure concerns only a later flush.
        let _ = cache.dereg(state, slot);
        Ok(None)
    }

    /// Creates and publishes an entry, and counts a lease on it. Sleeps, and returns the slot with
    /// the lock held.
    ///
    /// # Safety
    ///
    /// The caller holds an active reference to this owner.
    unsafe fn miss(&self, request: &LeaseRequest) -> Result<(CacheGuard<'_>, u32)> {
        let mut attempts = 1;
        loop {
            // SAFETY: The caller holds an active reference, and the entry is published or destroyed
            // on every path below.
            let (slot, entry) = unsafe { self.cache.create_entry(request) }?;
            let index = slot.index;
            let result = loop {
                let mut state = self.cache.state.lock();
                // If the mapping changed meanwhile, try again. The last try gives a stale lease.
                if attempts < MAX_PIN_ATTEMPTS && state.is_removed(index) {
                    break Ok(());
                }
                if self.leases.access_mut(&mut state).add(index).is_some() {
                    state.publish(slot, request, entry);
                    return Ok((state, index));
                }
                if let Err(error) = self.grow(state) {
                    break Err(error);
                }
            };
            // SAFETY: Nobody has seen the keys, so no work request names them.
            drop(unsafe { self.cache.destroy_entry(index, entry) });
            result?;
            attempts += 1;
        }
    }

    /// See [`CacheOwner::find`](crate::CacheOwner::find).
    pub(crate) fn find(&self, range: CacheRange, access: u32) -> Result<RawLease> {
        let request = &LeaseRequest::new(self.request(range, access)?)?;
        let state = &mut *self.cache.state.lock();
        let leases = self.leases.access(state);
        if leases.is_closed() {
            return Err(ENODEV);
        }
        let slot = state.find(request, Some(leases), |slot| slot.is_usable_by(&self.node));
        let slot = slot.ok_or(ENOENT)?;
        self.acquire(state, slot).ok_or(ENOENT)?;
        state.lease(slot, request)
    }

    /// See [`CacheLease::is_stale`](crate::CacheLease::is_stale).
    pub(crate) fn is_stale(&self, slot: u32, serial: u64) -> bool {
        !self.node.is_live() || !self.cache.state.lock().is_cached(slot, serial & !REVOCABLE)
    }

    /// Releases all leases, and closes the counts. The owner's keys must be revoked already.
    fn release_all(&self) {
        // Each counter stays in place until its slot is released. Otherwise a concurrent release
        // could return while its slot is still in use, and a flush after it would leave the key.
        let mut bucket = 0;
        loop {
            might_sleep();
            let mut state = self.cache.state.lock();
            let leases = self.leases.access_mut(&mut state);
            if leases.is_empty() {
                leases.close();
                return self.cache.schedule_destroy(state);
            }
            match leases.pop(bucket) {
                Some(slot) => _ = state.slots.release(slot),
                None => bucket = bucket.wrapping_add(1),
            }
        }
    }
}

impl Resource for CacheOwnerInner {
    fn kind() -> Kind {
        kinds::CACHE_OWNER
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn try_close(&self) -> bool {
        let mut state = self.cache.state.lock();
        let leases = self.leases.access_mut(&mut state);
        if !leases.is_empty() || !self.node.active().try_close() {
            return false;
        }
        leases.close();
        true
    }

    fn release(&self) {
        self.transfers.drain();
        self.cache.revoke_keys_of(self.node.id());
        self.release_all();
        // With no key left, no further callback can become due.
        self.callback_work.stop();
        self.run_callbacks();
    }
}
