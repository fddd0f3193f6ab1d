// SPDX-License-Identifier: GPL-2.0

//! An owner, and its count of leases on each entry.

pub(crate) use super::ledger::Grant;

use super::{
    holds::Holds,
    index::{Query, Request},
    ledger::Ledger,
    miss::Made,
    CacheInner, CacheRange,
};
use crate::{
    mr::lasting::transfer::Transfers,
    object::{Handle, Kind, Node, Place, Resource},
    sys::{address_space::SpaceId, span::Span},
    verbs::kinds,
};
use kernel::{
    prelude::*,
    sync::{Arc, LockedBy},
    task::might_sleep,
};

/// Why an attempt under the lock gave no lease.
enum Snag {
    Absent,
    /// The owner's table must grow beyond this capacity first.
    Cramped(usize),
    Closed,
}

#[pin_data]
pub(crate) struct OwnerInner {
    pub(super) node: Arc<Node>,
    pub(super) cache: Arc<CacheInner>,
    /// `None` once the owner is released.
    held: LockedBy<Option<Holds>, Ledger>,
    #[pin]
    pub(super) transfers: Transfers,
}

impl OwnerInner {
    pub(crate) fn create(cache: &Arc<CacheInner>) -> Result<Handle<Self>> {
        let init = |node| {
            try_pin_init!(Self {
                node,
                cache: cache.clone(),
                held: LockedBy::new(&cache.ledger, Some(Holds::new()?)),
                transfers <- Transfers::new(),
            })
        };
        Place::under(&cache.node).create(init, |_| Ok(()))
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

    #[inline(always)]
    fn share(
        &self,
        ledger: &mut Ledger,
        slot: Option<u32>,
        part: Option<Span>,
    ) -> Result<Grant, Snag> {
        let slot = slot.ok_or(Snag::Absent)?;
        let first = self.hold(ledger, slot)?;
        ledger.grant(slot, part, first).ok_or(Snag::Absent)
    }

    fn hit(&self, request: &Request) -> Result<Grant, Snag> {
        let ledger = &mut *self.cache.ledger.lock();
        let slot = ledger.find(request, None);
        let grant = self.share(ledger, slot, Some(request.span));
        ledger.counts.hits += u64::from(grant.is_ok());
        ledger.counts.misses += u64::from(slot.is_none());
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
        // An exact hit is on its own here, so that it stays short.
        let mut ledger = self.cache.ledger.lock();
        let slot = ledger.find_exact(query, |_| true);
        if let Ok(grant) = self.share(&mut ledger, slot, None) {
            ledger.counts.hits = ledger.counts.hits.wrapping_add(1);
            return Ok(deliver(grant));
        }
        drop(ledger);
        self.persist(query.space, query.start, query.len, flags, deliver)
    }

    /// Takes the query in parts, which the caller then need not put in memory.
    #[cold]
    #[inline(never)]
    fn persist<T>(
        &self,
        space: SpaceId,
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
        self.obtain(&request).map(deliver)
    }

    fn obtain(&self, request: &Request) -> Result<Grant> {
        loop {
            match self.hit(request) {
                Ok(grant) => return Ok(grant),
                Err(Snag::Absent) => return self.miss(request),
                Err(Snag::Cramped(capacity)) => self.grow(capacity)?,
                Err(Snag::Closed) => return Err(ENODEV),
            }
        }
    }

    fn grow(&self, capacity: usize) -> Result {
        let mut larger = Holds::spare(capacity)?;
        let mut ledger = self.cache.ledger.lock();
        let held = self.held.access_mut(&mut ledger).as_mut();
        held.ok_or(ENODEV).map(|held| held.grow_into(&mut larger))
    }

    fn miss(&self, request: &Request) -> Result<Grant> {
        let _pass = self.node.enter()?;
        // SAFETY: The cache outlasts its owner's gate, and every path below publishes or ends it.
        let Made { slot, entry, seed } = unsafe { CacheInner::make(&self.cache, request) }?;
        let error = loop {
            let mut ledger = self.cache.ledger.lock();
            let held = self.hold(&mut ledger, slot);
            if held.is_ok() {
                return ledger.publish(slot, entry, seed).ok_or(EINVAL);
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
        let slot = ledger.find(request, Some(held));
        self.share(ledger, slot, Some(request.span))
            .map_err(|snag| match snag {
                Snag::Closed => ENODEV,
                Snag::Absent | Snag::Cramped(_) => ENOENT,
            })
    }

    /// Fails with `EINVAL` for a lease that the owner does not have, unless the owner is going.
    #[inline(always)]
    pub(crate) fn give_back(&self, slot: u32, serial: u64) -> Result {
        let mut ledger = self.cache.ledger.lock();
        if ledger.is_cached(slot, serial).is_none() {
            return self.excuse_unknown_lease();
        }
        let held = self.held.access_mut(&mut ledger).as_mut();
        let Some(ended) = held.and_then(|held| held.take(slot)) else {
            return self.excuse_unknown_lease();
        };
        if ended && ledger.leave(slot) {
            self.cache.wake_reaper(ledger);
        }
        Ok(())
    }

    #[cold]
    fn excuse_unknown_lease(&self) -> Result {
        (!self.node.is_live()).then_some(()).ok_or(EINVAL)
    }

    pub(crate) fn is_stale(&self, slot: u32, serial: u64) -> bool {
        !self.node.is_live() || self.cache.ledger.lock().is_cached(slot, serial) != Some(true)
    }
}

impl Resource for OwnerInner {
    fn kind() -> Kind {
        kinds::CACHE_OWNER
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn try_close(&self) -> bool {
        let mut ledger = self.cache.ledger.lock();
        let held = self.held.access_mut(&mut ledger);
        if !held.as_ref().is_none_or(Holds::is_empty) || !self.node.gate().try_close() {
            return false;
        }
        // Hits do not pass the gate.
        *held = None;
        true
    }

    fn release(&self) {
        self.transfers.settle();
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
