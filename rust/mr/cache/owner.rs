// SPDX-License-Identifier: GPL-2.0

//! An owner, and its count of leases on each entry.

pub(crate) use super::ledger::Grant;

use super::{index::Request, ledger::Ledger, miss::Made, CacheInner, CacheRange};
use crate::{
    mr::lasting::{terms::Permissions, transfer::Transfers},
    object::{Handle, Kind, Node, Place, Resource},
    sys::{
        address_space::SpaceId,
        span::Span,
        table::{Spot, Table},
    },
    verbs::kinds,
};
use kernel::{
    prelude::*,
    sync::{Arc, LockedBy},
    task::might_sleep,
};

/// How many entries a new owner can lease before its table grows.
const FIRST_ROOM: usize = 8;

/// Spreads slot numbers over a table, and is undone by `UNSPREAD`.
const SPREAD: u32 = 0x9e37_79b1;
const UNSPREAD: u32 = 0x0e8b_2f51;
static_assert!(SPREAD.wrapping_mul(UNSPREAD) == 1);

/// Where `held` has, or would have, the number of leases on `slot`.
#[inline]
fn spot_of(held: &Table, slot: u32) -> Spot {
    held.find(slot.wrapping_mul(SPREAD).swap_bytes(), |_| true)
}

/// Why an attempt under the lock gave no lease.
enum Snag {
    Absent,
    /// The owner's table must grow beyond this capacity first.
    Cramped(usize),
    Failed(Error),
}

#[pin_data]
pub(crate) struct OwnerInner {
    pub(super) node: Arc<Node>,
    pub(super) cache: Arc<CacheInner>,
    /// The number of leases on each slot; `None` once the owner is released.
    held: LockedBy<Option<Table>, Ledger>,
    #[pin]
    pub(super) transfers: Transfers,
}

impl OwnerInner {
    pub(crate) fn create(cache: &Arc<CacheInner>) -> Result<Handle<Self>> {
        let init = |node| {
            try_pin_init!(Self {
                node,
                cache: cache.clone(),
                held: LockedBy::new(&cache.ledger, Some(Table::new(FIRST_ROOM)?)),
                transfers <- Transfers::new(),
            })
        };
        Place::under(&cache.node).create(init, |_| Ok(()))
    }

    #[inline(always)]
    fn request(&self, range: CacheRange, permissions: Permissions) -> Result<Request> {
        self.node.is_live().then_some(()).ok_or(ENODEV)?;
        let (space, span) = range.locate()?;
        Ok(Request {
            space,
            span,
            permissions,
        })
    }

    /// Counts one more lease on `slot`, and returns whether it is the owner's first there.
    #[inline(always)]
    fn hold(&self, ledger: &mut Ledger, slot: u32) -> Result<bool, Snag> {
        let held = self
            .held
            .access_mut(ledger)
            .as_mut()
            .ok_or(Snag::Failed(ENODEV))?;
        let spot = spot_of(held, slot);
        match held.set(
            spot,
            spot.value.checked_add(1).ok_or(Snag::Failed(EOVERFLOW))?,
        ) {
            true => Ok(spot.value == 0),
            false => Err(Snag::Cramped(held.capacity())),
        }
    }

    #[inline(always)]
    fn share(
        &self,
        ledger: &mut Ledger,
        slot: Option<u32>,
        request: &Request,
    ) -> Result<Grant, Snag> {
        let slot = slot.ok_or(Snag::Absent)?;
        let first = self.hold(ledger, slot)?;
        ledger.grant(slot, request.span, first).ok_or(Snag::Absent)
    }

    /// The usual case on its own, so that it stays short.
    #[inline(always)]
    fn hit_exactly(&self, request: &Request) -> Option<Grant> {
        let ledger = &mut *self.cache.ledger.lock();
        let slot = ledger.find_exact(request, |_| true)?;
        let grant = self.share(ledger, Some(slot), request).ok()?;
        ledger.counts.hits = ledger.counts.hits.wrapping_add(1);
        Some(grant)
    }

    fn hit(&self, request: &Request) -> Result<Grant, Snag> {
        let ledger = &mut *self.cache.ledger.lock();
        let slot = ledger.find(request, |_| true);
        let grant = self.share(ledger, slot, request);
        ledger.counts.hits += u64::from(grant.is_ok());
        ledger.counts.misses += u64::from(slot.is_none());
        grant
    }

    #[inline(always)]
    pub(crate) fn lease(&self, range: CacheRange, permissions: Permissions) -> Result<Grant> {
        let request = self.request(range, permissions)?;
        match self.hit_exactly(&request) {
            Some(grant) => Ok(grant),
            None => self.persist(request.space, request.span, permissions),
        }
    }

    /// Takes the request in parts, which the caller then need not put in memory.
    #[cold]
    #[inline(never)]
    fn persist(&self, space: SpaceId, span: Span, permissions: Permissions) -> Result<Grant> {
        let request = &Request {
            space,
            span,
            permissions,
        };
        loop {
            match self.hit(request) {
                Ok(grant) => return Ok(grant),
                Err(Snag::Absent) => return self.miss(request),
                Err(Snag::Cramped(capacity)) => self.grow(capacity)?,
                Err(Snag::Failed(error)) => return Err(error),
            }
        }
    }

    fn grow(&self, capacity: usize) -> Result {
        let mut larger = Table::new(capacity.saturating_mul(2))?;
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

    pub(crate) fn find(&self, range: CacheRange, permissions: Permissions) -> Result<Grant> {
        let request = &self.request(range, permissions)?;
        let ledger = &mut *self.cache.ledger.lock();
        let held = self.held.access(ledger).as_ref().ok_or(ENODEV)?;
        let ours = |slot| spot_of(held, slot).value != 0;
        let slot = ledger.find(request, ours);
        self.share(ledger, slot, request)
            .map_err(|snag| match snag {
                Snag::Failed(error) => error,
                Snag::Absent | Snag::Cramped(_) => ENOENT,
            })
    }

    /// Fails with `EINVAL` for a lease that the owner does not have, unless it is released.
    #[inline(always)]
    pub(crate) fn give_back(&self, slot: u32, serial: u64) -> Result {
        let mut ledger = self.cache.ledger.lock();
        let current = ledger.is_cached(slot, serial).is_some();
        let Some(held) = self.held.access_mut(&mut ledger) else {
            return Ok(());
        };
        let spot = spot_of(held, slot);
        match spot
            .value
            .checked_sub(1)
            .filter(|_| current)
            .ok_or(EINVAL)?
        {
            0 => held.remove(spot),
            left => return held.set(spot, left).then_some(()).ok_or(EINVAL),
        }
        if ledger.leave(slot) {
            self.cache.wake_reaper(ledger);
        }
        Ok(())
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
        if !held.as_ref().is_none_or(Table::is_empty) || !self.node.gate().try_close() {
            return false;
        }
        // Hits do not pass the gate.
        *held = None;
        true
    }

    fn release(&self) {
        self.transfers.settle();
        let held = self.held.access_mut(&mut self.cache.ledger.lock()).take();
        for (hash, _) in held.iter().flat_map(Table::iter) {
            self.cache
                .ledger
                .lock()
                .leave(hash.swap_bytes().wrapping_mul(UNSPREAD));
            might_sleep();
        }
        self.cache.wake_reaper(self.cache.ledger.lock());
    }
}
