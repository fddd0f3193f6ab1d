// SPDX-License-Identifier: GPL-2.0

//! An owner, and its count of leases on each entry.

mod release;

pub(crate) use super::ledger::Grant;

use super::{
    holds::Holds,
    index::{Query, Request},
    ledger::{KeyMemory, Ledger},
    miss::Made,
    CacheInner, CacheRange,
};
use crate::{
    mr::lasting::{
        registration::{Registration, Target},
        transfer::Transfers,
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
enum Snag {
    Absent,
    /// The owner's table must grow beyond this capacity first.
    Cramped(usize),
    Closed,
}

#[pin_data]
pub(crate) struct CacheOwnerInner {
    pub(super) node: Arc<Node>,
    pub(super) cache: Arc<CacheInner>,
    /// `None` once the owner is released.
    held: LockedBy<Option<Holds>, Ledger>,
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
                held: LockedBy::new(&cache.ledger, Some(Holds::new()?)),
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
    fn query(&self, range: CacheRange, flags: u32) -> Result<Query> {
        let query = range.query(flags)?;
        self.node.is_live().then_some(query).ok_or(ENODEV)
    }

    /// Counts one more lease on `slot`, and returns whether that makes a new hold.
    #[inline(always)]
    fn hold(&self, ledger: &mut Ledger, slot: u32) -> Result<bool, Snag> {
        let held = self.held.access_mut(ledger).as_mut().ok_or(Snag::Closed)?;
        held.add(slot).ok_or_else(|| Snag::Cramped(held.capacity()))
    }

    fn share(
        &self,
        ledger: &mut Ledger,
        slot: Option<u32>,
        part: AddrRange,
    ) -> Result<Grant, Snag> {
        let slot = slot.ok_or(Snag::Absent)?;
        let first = self.hold(ledger, slot)?;
        let found = ledger.enter(slot, first).ok_or(Snag::Absent)?;
        Ok(found.grant(slot, Some(part)))
    }

    fn hit(&self, request: &Request) -> Result<Grant, Snag> {
        let ledger = &mut *self.cache.ledger.lock();
        let slot = ledger.find(request, self.node.id(), None);
        let grant = self.share(ledger, slot, request.range);
        ledger.counts.hits += u64::from(grant.is_ok());
        let may_rekey = self.cache.limits.revokes(request.permissions);
        ledger.counts.misses += u64::from(slot.is_none() && !may_rekey);
        grant
    }

    /// Gives the lease to `deliver`, which may run under the cache's lock.
    #[inline(always)]
    pub(crate) fn lease<T>(
        &self,
        range: CacheRange,
        flags: u32,
        deliver: impl FnOnce(Grant) -> T,
    ) -> Result<T> {
        let query = self.query(range, flags)?;
        if flags & (REMOTE_READ | REMOTE_WRITE) != 0 {
            return self.lease_remote(query.space, query.start, query.len, flags, deliver);
        }
        self.lease_exact(query, |ledger| ledger.find_local(query), deliver)
    }

    /// Out of line, so that a local lease pays nothing for the owner's check.
    #[inline(never)]
    fn lease_remote<T>(
        &self,
        space: MmId,
        start: usize,
        len: usize,
        flags: u32,
        deliver: impl FnOnce(Grant) -> T,
    ) -> Result<T> {
        let query = Query {
            space,
            start,
            len,
            flags,
        };
        let find = |ledger: &Ledger| ledger.find_lazy(query, self.node.id());
        self.lease_exact(query, find, deliver)
    }

    /// An exact hit on a key that works is on its own here, so that it stays short.
    #[inline(always)]
    fn lease_exact<T>(
        &self,
        query: Query,
        find: impl FnOnce(&Ledger) -> Option<u32>,
        deliver: impl FnOnce(Grant) -> T,
    ) -> Result<T> {
        let mut ledger = self.cache.ledger.lock();
        if let Some(slot) = find(&ledger) {
            let first = self.hold(&mut ledger, slot).ok();
            if let Some(found) = first.and_then(|first| ledger.enter(slot, first)) {
                let grant = found.grant(slot, None);
                ledger.counts.hits = ledger.counts.hits.wrapping_add(1);
                return Ok(deliver(grant));
            }
        }
        drop(ledger);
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
        deliver: impl FnOnce(Grant) -> T,
    ) -> Result<T> {
        let request = Request::new(Query {
            space,
            start,
            len,
            flags,
        })?;
        Ok(deliver(self.marked(self.obtain(&request)?, &request)))
    }

    fn marked(&self, mut grant: Grant, request: &Request) -> Grant {
        if self.cache.limits.revokes(request.permissions) {
            grant.serial |= REVOCABLE;
        }
        grant
    }

    fn obtain(&self, request: &Request) -> Result<Grant> {
        loop {
            let found = match self.hit(request) {
                Err(Snag::Absent) if self.cache.limits.revokes(request.permissions) => {
                    self.node.may_wait()?;
                    self.rekey(request, KeyMemory::new(GFP_KERNEL)?)
                }
                found => found,
            };
            match found {
                Ok(grant) => return Ok(grant),
                Err(Snag::Absent) => return self.node.may_wait().and_then(|()| self.miss(request)),
                Err(Snag::Cramped(capacity)) => self.grow(capacity)?,
                Err(Snag::Closed) => return Err(ENODEV),
            }
        }
    }

    fn grow(&self, capacity: usize) -> Result {
        context::may_wait()?;
        let mut larger = Holds::spare(capacity)?;
        let mut ledger = self.cache.ledger.lock();
        let held = self.held.access_mut(&mut ledger).as_mut();
        held.ok_or(ENODEV).map(|held| held.grow_into(&mut larger))
    }

    /// Gives a cached entry whose last key is dead a fresh one. Sleeps.
    ///
    /// If that fails, the entry goes, and a miss has to find out why.
    fn rekey(&self, request: &Request, memory: KeyMemory) -> Result<Grant, Snag> {
        let _guard = self.node.enter().map_err(|_| Snag::Closed)?;
        let cache = &self.cache;
        cache.run_lent();
        let mut ledger = cache.ledger.lock();
        let slot = loop {
            match ledger.find_invalid(request) {
                Some(slot) => break slot,
                // That ends sooner than a second entry could be made.
                None if ledger.is_invalidating(request) => cache.key_changed.wait(&mut ledger),
                None => {
                    ledger.counts.misses += 1;
                    return Err(Snag::Absent);
                }
            }
        };
        self.hold(&mut ledger, slot)?;
        let (mut registration, permissions) = ledger.begin_rekey(slot).ok_or(Snag::Absent)?;
        drop(ledger);
        let rekey = |registration: &mut Registration| {
            // SAFETY: The cache ends all its entries when it is released, before the domain is.
            let target = unsafe { Target::new(&cache.domain, permissions, false) }?;
            // SAFETY: The slot was idle, with its last key invalidated, and these are its rights.
            unsafe { target.rekey(registration, cache.queue()?.arc()) }
        };
        let rekeyed = rekey(&mut registration);

        let mut ledger = cache.ledger.lock();
        ledger.restore(slot, registration);
        if rekeyed.is_ok() {
            ledger.counts.hits += 1;
            let grant = ledger.issue_key(slot, request, self.node.id(), memory);
            return grant.ok_or(Snag::Absent);
        }
        ledger.counts.misses += 1;
        ledger.queue_destruction(slot);
        if let Some(held) = self.held.access_mut(&mut ledger) {
            held.take(slot);
        }
        ledger.leave(slot);
        // Nobody was given the key, so a failure concerns only a later flush.
        let _ = cache.destroy_queued(ledger, slot);
        Err(Snag::Absent)
    }

    fn miss(&self, request: &Request) -> Result<Grant> {
        let _guard = self.node.enter()?;
        let is_remote = request.permissions.remote() != 0;
        let memory = is_remote.then(|| KeyMemory::new(GFP_KERNEL)).transpose()?;
        // SAFETY: The cache outlasts its owner's gate, and every path below publishes or ends it.
        let Made { slot, entry, seed } = unsafe { CacheInner::make(&self.cache, request) }?;
        let error = loop {
            let mut ledger = self.cache.ledger.lock();
            let held = self.hold(&mut ledger, slot);
            if held.is_ok() {
                let grant = ledger.publish(slot, entry, seed);
                let issue = |memory| ledger.issue_key(slot, request, self.node.id(), memory);
                return memory.map_or(grant, issue).ok_or(EINVAL);
            }
            drop(ledger);
            let Err(Snag::Cramped(capacity)) = held else {
                break ENODEV;
            };
            if let Err(error) = self.grow(capacity) {
                break error;
            }
        };
        // SAFETY: Nobody has seen the keys.
        unsafe { self.cache.end(slot, entry) };
        Err(error)
    }

    pub(crate) fn find(&self, range: CacheRange, flags: u32) -> Result<Grant> {
        let request = &Request::new(self.query(range, flags)?)?;
        let ledger = &mut *self.cache.ledger.lock();
        let held = self.held.access(ledger).as_ref().ok_or(ENODEV)?;
        let slot = ledger.find(request, self.node.id(), Some(held));
        self.share(ledger, slot, request.range)
            .map(|grant| self.marked(grant, request))
            .map_err(|snag| match snag {
                Snag::Closed => ENODEV,
                Snag::Absent | Snag::Cramped(_) => ENOENT,
            })
    }

    pub(crate) fn is_stale(&self, slot: u32, serial: u64) -> bool {
        let serial = serial & !REVOCABLE;
        !self.node.is_live() || self.cache.ledger.lock().is_cached(slot, serial) != Some(true)
    }

    fn end_holds(&self) {
        // The holds stay in place until each ends, so that a lease which is released meanwhile
        // has ended by the time that a flush follows.
        let mut place = 0;
        loop {
            might_sleep();
            let mut ledger = self.cache.ledger.lock();
            let held = self.held.access_mut(&mut ledger);
            let Some(holds) = held.as_mut().filter(|holds| !holds.is_empty()) else {
                let _emptied = held.take();
                return self.cache.wake_reaper(ledger);
            };
            match holds.end_at(place) {
                Some(slot) => _ = ledger.leave(slot),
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
        let mut ledger = self.cache.ledger.lock();
        let held = self.held.access_mut(&mut ledger);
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
