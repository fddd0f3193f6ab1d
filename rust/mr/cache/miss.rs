// SPDX-License-Identifier: GPL-2.0

//! A miss: reserving a slot, evicting to make room, and registering the memory.
//!
//! The entry point is [`CacheInner::create_entry`]. A request that can never succeed must not empty
//! the cache, so its size and its address are checked before anything is evicted.

use super::{
    entry::{CacheEntry, InvalidateRequest, SlotRef},
    request::LeaseRequest,
    state::ReservedSlot,
    CacheInner,
};
use crate::{
    mr::{
        slots::SlotList,
        umem::Umem,
        umem_reg::{RegParams, UmemReg},
    },
    sys::{
        check_mapped, check_memlock_limit, check_pinnable, reclaim, IntervalNotifier, MmId,
        PagePtr, RootMemory,
    },
};
use kernel::{prelude::*, sync::Arc};

/// Whether evicting another `batch` of entries could make `error` go away.
fn is_shortage(error: Error, batch: u32) -> bool {
    // rxe returns `EINVAL` when it is out of MRs. Other drivers mean that the request is bad.
    [ENOMEM, ENOSPC, EAGAIN, EBUSY].contains(&error) || (error == EINVAL && batch == 1)
}

/// Keeps a bad address from evicting entries. `evicted` counts those that `request` has cost.
///
/// Only pinning finds every bad user address, and that is too slow for a miss that evicts just one.
fn check_address(request: &LeaseRequest, evicted: usize) -> Result {
    let (range, write) = (request.range, request.permissions.writes());
    match (request.mm, evicted) {
        (MmId::KERNEL, 0) => PagePtr::of_range(range).try_for_each(|page| page.map(drop)),
        (MmId::KERNEL, _) | (_, 2..) => Ok(()),
        (_, 0) => check_mapped(range, write),
        (_, 1) => check_pinnable(range, write),
    }
}

impl CacheInner {
    /// Reserves a slot for `request` and registers its memory, evicting as needed. Sleeps.
    ///
    /// # Safety
    ///
    /// The caller holds an active reference to one of the cache's owners, until it has passed the
    /// entry to `CacheState::publish` or [`CacheInner::destroy_entry`].
    pub(super) unsafe fn create_entry(
        self: &Arc<Self>,
        request: &LeaseRequest,
    ) -> Result<(ReservedSlot, CacheEntry)> {
        // SAFETY: The active reference keeps the domain until the entry is destroyed or published.
        // The cache destroys the published ones when it is released, which is before the domain is.
        let params = unsafe { RegParams::new(&self.domain, request.permissions, false) }?;
        self.check_size(&params, request)?;
        let mut batch = 1u32;
        loop {
            let mut slot = self.reserve(request)?;
            let error = match self.register(&params, &mut slot, request) {
                Ok(entry) => return Ok((slot, entry)),
                Err(error) => error,
            };
            let mut state = self.state.lock();
            state.free(slot.index);
            state.leaked |= error == ENOTRECOVERABLE;
            drop(state);
            if !is_shortage(error, batch) || !self.evict(batch as usize) {
                return Err(error);
            }
            batch = batch.checked_mul(2).ok_or(error)?;
        }
    }

    /// Refuses what no eviction could make room for.
    fn check_size(&self, params: &RegParams<'_>, request: &LeaseRequest) -> Result {
        let range = request.range;
        if range.whole_pages().size() > self.limits.bytes {
            return Err(E2BIG);
        }
        if request.mm != MmId::KERNEL {
            params.check_user_size(range)?;
            check_memlock_limit(range.pages() as i64)?;
        } else if range.pages() > RegParams::max_pages(&self.domain)? as usize {
            return Err(E2BIG);
        }
        Ok(())
    }

    /// Fails with `ENOSPC` if leased entries fill the cache.
    fn reserve(&self, request: &LeaseRequest) -> Result<ReservedSlot> {
        let mut reserved = self.state.lock().reserve(request);
        let mut evicted = 0usize;
        loop {
            if let Some(slot) = reserved {
                return Ok(slot);
            }
            check_address(request, evicted)?;
            evicted = evicted.saturating_add(1);
            reserved = self.evict_and_reserve(request)?;
        }
    }

    /// Returns `None` if one eviction did not make enough room.
    fn evict_and_reserve(&self, request: &LeaseRequest) -> Result<Option<ReservedSlot>> {
        // Decide on `ENOSPC` under both locks, so that no entry is being destroyed meanwhile.
        let destroy_guard = self.destroy_lock.lock();
        let mut state = self.state.lock();
        if let Some(slot) = state.reserve(request) {
            return Ok(Some(slot));
        }
        if let Some((slot, entry)) = state.take_unused_or_lru() {
            drop(state);
            // SAFETY: The slot has no lease, so no work request names its MR: in Rust a request's
            // closure owns the lease, and a C ULP releases one only after its requests.
            return Ok(unsafe { self.destroy_entry(slot, entry) }.reserve(request));
        }
        if state.slots.count(SlotList::Revoking) == 0 {
            return Err(ENOSPC);
        }
        drop(state);
        drop(destroy_guard);
        self.wait_for_revocations(|_| true);
        Ok(self.state.lock().reserve(request))
    }

    /// Makes the entry for `slot`, and allocates what publishing it will need.
    fn register(
        self: &Arc<Self>,
        params: &RegParams<'_>,
        slot: &mut ReservedSlot,
        request: &LeaseRequest,
    ) -> Result<CacheEntry> {
        reclaim::check_mem_growth(slot.overhead)?;
        if slot.tree_root.is_none() {
            slot.tree_root = Some(RootMemory::new(GFP_KERNEL)?);
        }
        let slot_ref = || SlotRef {
            cache: self.clone(),
            slot: slot.index,
        };
        let revokes = self.limits.revokes(request.permissions);
        let invalidate = revokes.then(|| InvalidateRequest::new(slot_ref()));
        let invalidate = invalidate.transpose()?;
        let mut notifier = None;
        let reg = if request.mm == MmId::KERNEL {
            // SAFETY: A kernel range comes from `CacheRange::kernel`, whose caller keeps the bytes
            // allocated and without a reference until the entry is flushed.
            let umem = unsafe { Umem::kernel(request.range, u32::MAX) }?;
            params.register(&umem, &mut || self.get_reg_qp())
        } else {
            notifier = Some(IntervalNotifier::new(request.range, slot_ref())?);
            self.register_user(params, request)
        }?;
        Ok(CacheEntry {
            umem: reg.umem().filter(|_| notifier.is_some()).cloned(),
            reg: Some(reg),
            invalidate,
            notifier,
        })
    }

    /// Registers the pages that the calling process has now. The MMU notifier must be in place.
    fn register_user(&self, params: &RegParams<'_>, request: &LeaseRequest) -> Result<UmemReg> {
        let (range, permissions) = (request.range, request.permissions);
        let pin = || {
            // An entry that is still cached has seen no change, and our notifier sees later ones.
            let shared = self.state.lock().find_umem(request);
            shared.map_or_else(|| Umem::user(range, permissions.writes()), Ok)
        };
        if !params.has_user_mrs() {
            return params.fast_reg(&pin()?, &mut || self.get_reg_qp());
        }
        // Only a fast registration stays cached when its key is revoked, so prefer that. Without a
        // QP that works, a user MR still serves until the release.
        let has_qp = || !self.domain.adapter.is_iwarp() || self.reg_qp().is_some();
        if self.limits.revokes(permissions) && params.can_fast_reg(range) && has_qp() {
            match params.fast_reg(&pin()?, &mut || self.get_reg_qp()) {
                Err(error) if error != ENOMEM && error != ENOTRECOVERABLE => {}
                result => return result,
            }
        }
        params.reg_user_mr(range, None)
    }
}
