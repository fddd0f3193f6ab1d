// SPDX-License-Identifier: GPL-2.0

//! An owner, and its count of leases on each entry.

mod release;

use super::{
    holds::Holds,
    query::{LeaseKey, LeaseRequest},
    state::{CacheState, KeyMemory, RawLease},
    CacheInner, CacheRange,
};
use crate::{
    mr::{
        transfers::Transfers,
        umem_reg::{RegParams, UmemReg},
    },
    object::{Handle, Kind, Node, NodeBuilder, Resource},
    sys::{addr_range::AddrRange, address_space::MmId, context, work::DelayedWork},
    verbs::{
        kinds,
        mr::{REMOTE_READ, REMOTE_WRITE},
    },
};
use kernel::{
    prelude::*,
    sync::{Arc, LockedBy},
    task::might_sleep,
};
use release::REVOCABLE;

/// Why an attempt under the lock gave no lease.
enum LookupError {
    Absent,
    /// The owner's table must grow beyond this capacity first.
    TableFull(usize),
    Closed,
}

#[pin_data]
pub(crate) struct CacheOwnerInner {
    pub(super) node: Arc<Node>,
    pub(super) cache: Arc<CacheInner>,
    /// `None` once the owner is released.
    held: LockedBy<Option<Holds>, CacheState>,
    /// Calls the callbacks of releases.
    pub(super) callback_job: DelayedWork,
    #[pin]
    pub(super) transfers: Transfers,
}

impl CacheOwnerInner {
    pub(crate) fn create(cache: &Arc<CacheInner>) -> Result<Handle<Self>> {
        let init = |node| {
            try_pin_init!(Self {
                node,
                cache: cache.clone(),
                held: LockedBy::new(&cache.state, Some(Holds::new()?)),
                callback_job: DelayedWork::on(cache.node.owner().threads().callbacks())?,
                transfers <- Transfers::new(),
            })
        };
        NodeBuilder::under(&cache.node).create(init, |owner| {
            owner
                .callback_job
                .start(owner, |owner| owner.node.callback(|| owner.run_callbacks()))
        })
    }

    #[inline(always)]
    fn query(&self, range: CacheRange, flags: u32) -> Result<LeaseKey> {
        let query = range.query(flags)?;
        self.node.is_live().then_some(query).ok_or(ENODEV)
    }

    /// Counts one more lease on `slot`, and returns whether that makes a new hold.
    #[inline(always)]
    fn hold(&self, state: &mut CacheState, slot: u32) -> Result<bool, LookupError> {
        let held = self
            .held
            .access_mut(state)
            .as_mut()
            .ok_or(LookupError::Closed)?;
        held.add(slot)
            .ok_or_else(|| LookupError::TableFull(held.capacity()))
    }

    fn share(
        &self,
        state: &mut CacheState,
        slot: Option<u32>,
        part: AddrRange,
    ) -> Result<RawLease, LookupError> {
        let slot = slot.ok_or(LookupError::Absent)?;
        let first = self.hold(state, slot)?;
        let found = state.slots.acquire(slot, first.into());
        Ok(RawLease::new(
            slot,
            found.ok_or(LookupError::Absent)?,
            Some(part),
        ))
    }

    fn hit(&self, request: &LeaseRequest) -> Result<RawLease, LookupError> {
        let state = &mut *self.cache.state.lock();
        let slot = state.find(request, self.node.id(), None);
        let grant = self.share(state, slot, request.range);
        state.counts.hits += u64::from(grant.is_ok());
        let may_rekey = self.cache.limits.revokes(request.permissions);
        state.counts.misses += u64::from(slot.is_none() && !may_rekey);
        grant
    }

    /// Gives the lease to `deliver`, which may run under the cache's lock.
    #[inline(always)]
    pub(crate) fn lease<T>(
        &self,
        range: CacheRange,
        flags: u32,
        deliver: impl FnOnce(RawLease) -> T,
    ) -> Result<T> {
        let query = self.query(range, flags)?;
        if flags & (REMOTE_READ | REMOTE_WRITE) != 0 {
            return self.lease_remote(query.space, query.start, query.len, flags, deliver);
        }
        self.lease_exact(query, |state| state.find_local(query), deliver)
    }

    /// Out of line, so that a local lease pays nothing for the owner's check.
    #[inline(never)]
    fn lease_remote<T>(
        &self,
        space: MmId,
        start: usize,
        len: usize,
        flags: u32,
        deliver: impl FnOnce(RawLease) -> T,
    ) -> Result<T> {
        let query = LeaseKey {
            space,
            start,
            len,
            flags,
        };
        let find = |state: &CacheState| state.find_lazy(query, self.node.id());
        self.lease_exact(query, find, deliver)
    }

    /// An exact hit on a key that works is on its own here, so that it stays short.
    #[inline(always)]
    fn lease_exact<T>(
        &self,
        query: LeaseKey,
        find: impl FnOnce(&CacheState) -> Option<u32>,
        deliver: impl FnOnce(RawLease) -> T,
    ) -> Result<T> {
        let mut state = self.cache.state.lock();
        if let Some(slot) = find(&state) {
            let first = self.hold(&mut state, slot).ok();
            if let Some(found) = first.and_then(|first| state.slots.acquire(slot, first.into())) {
                let grant = RawLease::new(slot, found, None);
                state.counts.hits = state.counts.hits.wrapping_add(1);
                return Ok(deliver(grant));
            }
        }
        drop(state);
        self.persist(query.space, query.start, query.len, query.flags, deliver)
    }

    /// Takes the query in parts, which the caller then need not put in memory.
    #[cold]
    #[inline(never)]
    fn persist<T>(
        &self,
        space: MmId,
        start: usize,
        len: usize,
        flags: u32,
        deliver: impl FnOnce(RawLease) -> T,
    ) -> Result<T> {
        let request = LeaseRequest::new(LeaseKey {
            space,
            start,
            len,
            flags,
        })?;
        Ok(deliver(self.marked(self.obtain(&request)?, &request)))
    }

    fn marked(&self, mut grant: RawLease, request: &LeaseRequest) -> RawLease {
        if self.cache.limits.revokes(request.permissions) {
            grant.serial |= REVOCABLE;
        }
        grant
    }

    fn obtain(&self, request: &LeaseRequest) -> Result<RawLease> {
        loop {
            let found = match self.hit(request) {
                Err(LookupError::Absent) if self.cache.limits.revokes(request.permissions) => {
                    self.node.may_wait()?;
                    self.rekey(request, KeyMemory::new(GFP_KERNEL)?)
                }
                found => found,
            };
            match found {
                Ok(grant) => return Ok(grant),
                Err(LookupError::Absent) => {
                    return self.node.may_wait().and_then(|()| self.miss(request))
                }
                Err(LookupError::TableFull(capacity)) => self.grow(capacity)?,
                Err(LookupError::Closed) => return Err(ENODEV),
            }
        }
    }

    fn grow(&self, capacity: usize) -> Result {
        context::may_wait()?;
        let mut larger = Holds::spare(capacity)?;
        let mut state = self.cache.state.lock();
        let held = self.held.access_mut(&mut state).as_mut();
        held.ok_or(ENODEV).map(|held| held.grow_into(&mut larger))
    }

    /// Gives a cached entry whose last key is dead a fresh one. Sleeps.
    ///
    /// If that fails, the entry goes, and a miss has to find out why.
    fn rekey(&self, request: &LeaseRequest, memory: KeyMemory) -> Result<RawLease, LookupError> {
        let _guard = self.node.enter().map_err(|_| LookupError::Closed)?;
        let cache = &self.cache;
        cache.run_lent();
        let mut state = cache.state.lock();
        let slot = loop {
            match state.find_invalid(request) {
                Some(slot) => break slot,
                // That ends sooner than a second entry could be made.
                None if state.is_invalidating(request) => cache.key_changed.wait(&mut state),
                None => {
                    state.counts.misses += 1;
                    return Err(LookupError::Absent);
                }
            }
        };
        self.hold(&mut state, slot)?;
        let (mut reg, permissions) = state.begin_rekey(slot).ok_or(LookupError::Absent)?;
        drop(state);
        let rekey = |reg: &mut UmemReg| {
            // SAFETY: The cache ends all its entries when it is released, before the domain is.
            let params = unsafe { RegParams::new(&cache.domain, permissions, false) }?;
            // SAFETY: The slot was idle, with its last key invalidated, and these are its rights.
            unsafe { params.rekey(reg, cache.queue()?.arc()) }
        };
        let rekeyed = rekey(&mut reg);

        let mut state = cache.state.lock();
        state.restore(slot, reg);
        if rekeyed.is_ok() {
            state.counts.hits += 1;
            let grant = state.issue_key(slot, request, self.node.id(), memory);
            return grant.ok_or(LookupError::Absent);
        }
        state.counts.misses += 1;
        state.queue_destruction(slot);
        if let Some(held) = self.held.access_mut(&mut state) {
            held.take(slot);
        }
        state.slots.release(slot);
        // Nobody was given the key, so a failure concerns only a later flush.
        let _ = cache.destroy_queued(state, slot);
        Err(LookupError::Absent)
    }

    fn miss(&self, request: &LeaseRequest) -> Result<RawLease> {
        let _guard = self.node.enter()?;
        let is_remote = request.permissions.is_remote();
        let memory = is_remote.then(|| KeyMemory::new(GFP_KERNEL)).transpose()?;
        // SAFETY: The cache outlasts its owner's gate, and every path below publishes or ends it.
        let (slot, entry) = unsafe { CacheInner::make(&self.cache, request) }?;
        let error = loop {
            let mut state = self.cache.state.lock();
            let held = self.hold(&mut state, slot);
            if held.is_ok() {
                let grant = state.publish(slot, entry);
                let issue = |memory| state.issue_key(slot, request, self.node.id(), memory);
                return memory.map_or(grant, issue).ok_or(EINVAL);
            }
            drop(state);
            let Err(LookupError::TableFull(capacity)) = held else {
                break ENODEV;
            };
            if let Err(error) = self.grow(capacity) {
                break error;
            }
        };
        // SAFETY: Nobody has seen the keys.
        unsafe { self.cache.destroy_entry(slot, entry) };
        Err(error)
    }

    pub(crate) fn find(&self, range: CacheRange, flags: u32) -> Result<RawLease> {
        let request = &LeaseRequest::new(self.query(range, flags)?)?;
        let state = &mut *self.cache.state.lock();
        let held = self.held.access(state).as_ref().ok_or(ENODEV)?;
        let slot = state.find(request, self.node.id(), Some(held));
        self.share(state, slot, request.range)
            .map(|grant| self.marked(grant, request))
            .map_err(|error| match error {
                LookupError::Closed => ENODEV,
                LookupError::Absent | LookupError::TableFull(_) => ENOENT,
            })
    }

    pub(crate) fn is_stale(&self, slot: u32, serial: u64) -> bool {
        let serial = serial & !REVOCABLE;
        !self.node.is_live() || self.cache.state.lock().is_cached(slot, serial) != Some(true)
    }

    fn end_holds(&self) {
        // The holds stay in place until each ends, so that a lease which is released meanwhile
        // has ended by the time that a flush follows.
        let mut place = 0;
        loop {
            might_sleep();
            let mut state = self.cache.state.lock();
            let held = self.held.access_mut(&mut state);
            let Some(holds) = held.as_mut().filter(|holds| !holds.is_empty()) else {
                let _emptied = held.take();
                return self.cache.wake_reaper(state);
            };
            match holds.end_at(place) {
                Some(slot) => _ = state.slots.release(slot),
                None => place = place.wrapping_add(1),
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
        let held = self.held.access_mut(&mut state);
        if !held.as_ref().is_none_or(Holds::is_empty) || !self.node.active().try_close() {
            return false;
        }
        // Hits do not pass the gate.
        *held = None;
        true
    }

    fn release(&self) {
        self.transfers.settle();
        self.cache.revoke_keys_of(self.node.id());
        self.end_holds();
        // With no key left, no further callback can come due.
        self.callback_job.stop();
        self.run_callbacks();
    }
}
