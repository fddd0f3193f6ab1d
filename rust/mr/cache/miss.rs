// SPDX-License-Identifier: GPL-2.0

//! Making an entry, and the room for it.

use super::{
    entry::{CacheEntry, Invalidation, SlotRef},
    query::LeaseRequest,
    state::Revocations,
    CacheInner,
};
use crate::{
    mr::{
        reg_qp::RegQp,
        umem::Umem,
        umem_reg::{RegParams, UmemReg, ATTEMPTS},
    },
    object::Handle,
    sys::{
        address_space::{check_mapped, IntervalNotifier, MmId},
        intervals::RootMemory,
        page::PagePtr,
        pinning::{check_allowance, check_pinnable},
        reclaim,
    },
};
use kernel::{prelude::*, sync::Arc};

/// Whether evicting another `batch` of entries could make `error` go away.
fn is_shortage(error: Error, batch: u32) -> bool {
    // rxe gives `EINVAL` for the lack of one MR. Others give it for what they will never take.
    [ENOMEM, ENOSPC, EAGAIN, EBUSY].contains(&error) || (error == EINVAL && batch == 1)
}

/// Keeps a bad address from evicting entries. `evicted` counts those that `request` has cost.
///
/// Only a pin finds every bad user address. That is too dear for the one eviction of a usual miss.
fn check_address(request: &LeaseRequest, evicted: usize) -> Result {
    let (range, write) = (request.range, request.permissions.writes());
    match (request.space, evicted) {
        (MmId::KERNEL, 0) => PagePtr::of_range(range).try_for_each(|frame| frame.map(drop)),
        (MmId::KERNEL, _) | (_, 2..) => Ok(()),
        (_, 0) => check_mapped(range, write),
        (_, 1) => check_pinnable(range, write),
    }
}

impl CacheInner {
    /// Registers `request`, and evicts what stands in the way. Sleeps.
    ///
    /// # Safety
    ///
    /// Called inside the cache's gate. The result is published or ended before that is left.
    pub(super) unsafe fn make(
        this: &Arc<Self>,
        request: &LeaseRequest,
    ) -> Result<(u32, CacheEntry)> {
        // SAFETY: The cache deregisters all its entries when it is released, before the domain is.
        let params = unsafe { RegParams::new(&this.domain, request.permissions, false) }?;
        this.check(&params, request)?;
        let (mut batch, mut attempts) = (1u32, 1);
        loop {
            let slot = this.reserve(request)?;
            match Self::register(this, &params, slot, request) {
                Ok(entry) if attempts < ATTEMPTS && this.state.lock().is_invalidated(slot) => {
                    attempts += 1;
                    // SAFETY: Nobody has seen the keys.
                    unsafe { this.destroy_entry(slot, entry) };
                }
                Ok(entry) => return Ok((slot, entry)),
                Err(error) => {
                    this.state.lock().free(slot);
                    if !is_shortage(error, batch) || !this.evict(batch as usize) {
                        return Err(error);
                    }
                    batch = batch.checked_mul(2).ok_or(error)?;
                }
            }
        }
    }

    /// Refuses what no eviction could make room for.
    fn check(&self, params: &RegParams<'_>, request: &LeaseRequest) -> Result {
        let range = request.range;
        if range.whole_pages().size() > self.limits.bytes {
            return Err(E2BIG);
        }
        if request.space == MmId::KERNEL {
            let fits = range.pages() <= RegParams::max_pages(&self.domain)? as usize;
            return fits.then_some(()).ok_or(E2BIG);
        }
        params.check_user_size(range)?;
        check_allowance(range.pages() as i64)
    }

    /// Fails with `ENOSPC` if leases fill the cache.
    fn reserve(&self, request: &LeaseRequest) -> Result<u32> {
        let mut turn = 0usize;
        loop {
            if let Some(slot) = self.state.lock().reserve(request) {
                return Ok(slot);
            }
            check_address(request, turn)?;
            turn = turn.saturating_add(1);
            // The verdict is one step, in which nobody is ending an entry. Between two steps,
            // others could take the room that an ending has made, and leave idle entries in it.
            let (mut slot, mut revoking) = (None, None);
            let made_room = self.reap_one(|state| {
                slot = state.reserve(request);
                revoking = state.oldest_revocation(Revocations::All, u64::MAX);
                if slot.is_none() {
                    state.doom_one();
                }
            });
            if slot.is_some() || (!made_room && revoking.is_none()) {
                return slot.ok_or(ENOSPC);
            }
            if !made_room {
                self.wait_for_revocations(Revocations::All);
            }
        }
    }

    fn register(
        this: &Arc<Self>,
        params: &RegParams<'_>,
        slot: u32,
        request: &LeaseRequest,
    ) -> Result<CacheEntry> {
        let mut state = this.state.lock();
        let (overhead, spare) = (state.overhead(), state.ranges.spare.take());
        drop(state);
        reclaim::check_mem_growth(overhead)?;
        let tree_root = Some(spare.map_or_else(|| RootMemory::new(GFP_KERNEL), Ok)?);
        let slot = || SlotRef {
            cache: this.clone(),
            slot,
        };
        let revokes = this.limits.revokes(request.permissions);
        let invalidation = revokes.then(|| Invalidation::new(slot())).transpose()?;
        let (notifier, reg) = if request.space == MmId::KERNEL {
            // SAFETY: A kernel range comes from `CacheRange::kernel`, whose caller keeps the bytes
            // allocated and without a reference until the entry is flushed.
            let umem = unsafe { Umem::kernel(request.range, u32::MAX) }?;
            (None, params.register(&umem, &mut || this.queue())?)
        } else {
            let notifier = IntervalNotifier::new(request.range, slot())?;
            (Some(notifier), this.register_user(params, request)?)
        };
        Ok(CacheEntry {
            pins: reg.umem().filter(|_| notifier.is_some()).cloned(),
            reg: Some(reg),
            invalidation,
            notifier,
            tree_root,
        })
    }

    /// Registers whatever the calling process has now. The caller is watching the range already.
    fn register_user(&self, params: &RegParams<'_>, request: &LeaseRequest) -> Result<UmemReg> {
        let (range, permissions) = (request.range, request.permissions);
        let pin = || {
            // An entry that is still cached has seen no change, and our watch sees any later one.
            let shared = self.state.lock().pins_for(request);
            shared.map_or_else(|| Umem::user(range, permissions.writes()), Ok)
        };
        if !params.has_user_mrs() {
            return params.fast_reg(&pin()?, &mut || self.queue());
        }
        // Only a fast registration can lose its key and keep its pages. Without a queue that works,
        // the provider's own MR still serves until the release.
        let has_queue = || !self.domain.adapter.is_iwarp() || self.tools.lock().queue.is_some();
        if self.limits.revokes(permissions) && params.can_fast_reg(range) && has_queue() {
            match params.fast_reg(&pin()?, &mut || self.queue()) {
                Err(error) if error != ENOMEM && error != ENOTRECOVERABLE => {}
                outcome => return outcome,
            }
        }
        params.reg_user_mr(range, None)
    }

    pub(super) fn queue(&self) -> Result<Handle<RegQp>> {
        if let Some(queue) = self.tools.lock().queue.clone() {
            return Ok(queue);
        }
        let queue = RegQp::get(&self.domain, None)?;
        let rival = self.tools.lock().queue.replace(queue.clone());
        drop(rival);
        Ok(queue)
    }

    /// Kills the keys of a slot that is reserved or away, and frees it. Sleeps.
    ///
    /// # Safety
    ///
    /// As for [`UmemReg::dereg`].
    pub(super) unsafe fn destroy_entry(&self, slot: u32, entry: CacheEntry) {
        drop(entry.notifier);
        // SAFETY: The caller vouches for the work requests.
        let dereg = |mut reg: UmemReg| unsafe { reg.dereg(&self.domain) };
        if entry.reg.map_or(Ok(()), dereg).is_err() {
            self.leaked.set(true);
        }
        drop((entry.pins, entry.invalidation));
        let mut state = self.state.lock();
        state.free(slot);
        state.counts.ended += 1;
    }
}
