// SPDX-License-Identifier: GPL-2.0

//! The state machine of one FMR, alone or in a pool.
//!
//! [`FmrMr::prepare_map`] and [`FmrMr::prepare_unmap`] set up an operation, and [`FmrMr::step`]
//! advances it one work request at a time. [`FmrMr::run`] calls that in the caller's task, and
//! [`async_ops`] calls it from completions. A map goes through these steps:
//!
//! 1. DMA-map the [`FmrPages`].
//! 2. Replace the MR if it has used up its keys.
//! 3. Invalidate the old key if there is one, and then drop its pages.
//! 4. Register the new key.
//!
//! After a failed work request the MR's state is unknown, so it is replaced. That revokes its key,
//! and so completes an invalidation. A registration is retried if the QP says `ECANCELED`.

mod async_ops;
mod shared;

pub(super) use async_ops::{AsyncOps, FmrMrOwner, OpCallback, OpResult};
pub(super) use shared::FmrShared;

use super::{
    pages::{FmrPages, PagesDmaRef},
    request::{MapPages, MapRequest},
    FmrMapping,
};
use crate::{
    mr::{reg::Reg, reg_qp::RegRequest},
    sys::{log_err, LargeVec, NoIo},
    verbs::{PhysRange, SendWr, SgTable},
};
use async_ops::OpState;
use core::{mem, ops::DerefMut};
use kernel::{
    alloc::NumaNode,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// A mapping that is not registered yet.
struct PendingMap {
    address: u64,
    size: u64,
    /// `None` for raw addresses, which are in [`FmrMr::addresses`] from the start.
    pages: Option<FmrPages>,
    /// Set from when `pages` are DMA-mapped until the registration is posted.
    dma_ref: Option<PagesDmaRef>,
    retries: u32,
}

/// The state of the MR's last work request.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WrState {
    /// The key is valid if and only if the FMR has a mapping.
    Idle,
    Registering,
    Invalidating,
    /// The key is invalid, but its pages are not dropped yet.
    Invalidated,
    /// The work request failed or was flushed, so the key may or may not be valid.
    Failed,
}

/// What the caller of [`FmrMr::step`] does next.
enum Step {
    /// Submit this work request with this retry count, and then call [`FmrMr::completed`].
    Post(SendWr, u32),
    /// Call it again from a context that can sleep.
    Sleep,
    /// Nothing: [`FmrMr::result`] is final.
    Done,
}

/// The MR of an FMR, its mapping, and the operation in progress.
///
/// Dropping it deregisters the MR, and so sleeps, unless it has none.
///
/// # Invariants
///
/// - The domain is not released while `reg` has an MR or an operation is in progress.
/// - A work request names the MR only between [`Step::Post`] or [`FmrMr::invalidate`] and the next
///   [`FmrMr::completed`]. Meanwhile the value is neither stepped, deregistered nor dropped.
pub(crate) struct FmrMr {
    shared: Arc<FmrShared>,
    /// Has no MR if the FMR was made in atomic context, or if replacing a failed MR ran out of
    /// memory. The next map then allocates one.
    reg: Reg<PagesDmaRef>,
    /// Allocated with the first MR.
    sg_table: Option<SgTable>,
    /// The DMA addresses of the pages of `pending_map`, or else of `mapping`.
    addresses: LargeVec<u64>,
    /// Set from when a registration is posted until its key is revoked and its pages are dropped.
    mapping: Option<FmrMapping>,
    state: WrState,
    pending_unmap: bool,
    pending_map: Option<PendingMap>,
    /// The result of the last operation.
    pub(super) result: Result,
    reg_request: RegRequest,
    pub(super) op: OpState,
}

impl FmrMr {
    /// Allocates an unmapped FMR. Unless `can_sleep`, the MR itself is left to the first map.
    ///
    /// # Safety
    ///
    /// Before the domain of `shared` is released, the last operation must end, and the result must
    /// be dropped or its MR deregistered.
    pub(super) unsafe fn new(shared: &Arc<FmrShared>, can_sleep: bool) -> Result<KBox<Self>> {
        let _no_io = can_sleep.then(NoIo::new);
        let flags = __GFP_NOWARN | if can_sleep { GFP_KERNEL } else { GFP_ATOMIC };
        // INVARIANT: The caller keeps the domain, and no work request exists yet.
        let mr = Self {
            shared: shared.clone(),
            reg: Reg::new(None),
            sg_table: None,
            addresses: LargeVec::with_capacity(shared.max_pages as usize, flags)?,
            mapping: None,
            state: WrState::Idle,
            pending_unmap: false,
            pending_map: None,
            result: Ok(()),
            reg_request: RegRequest::new(),
            op: OpState::default(),
        };
        let mut mr = KBox::new(mr, flags)?;
        if can_sleep {
            mr.replace_mr()?;
        }
        Ok(mr)
    }

    pub(super) fn has_mr(&self) -> bool {
        self.reg.has_mr()
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.mapping.is_some()
    }

    #[inline]
    pub(super) fn mapping(&self) -> Option<FmrMapping> {
        self.mapping
    }

    /// Whether the current mapping has the pages and the I/O address of `request`.
    #[inline(always)]
    pub(super) fn matches(&self, request: MapRequest<'_>) -> bool {
        self.mapping.is_some_and(|it| it.address == request.address)
            && match (request.pages, self.reg.memory()) {
                (MapPages::Raw(addresses), None) => addresses == self.addresses.as_slice(),
                (MapPages::Owned(pages), Some(dma_ref)) => dma_ref.is_for(pages),
                _ => false,
            }
    }

    /// Checks and copies `request`, for the next steps to map. Any context.
    pub(super) fn prepare_map(&mut self, request: MapRequest<'_>) -> Result {
        let size = self.shared.check(request)?;
        let pages = match request.pages {
            MapPages::Raw(addresses) => self.set_addresses(addresses).map(|()| None)?,
            MapPages::Owned(pages) => Some(pages.clone()),
        };
        self.result = Ok(());
        self.pending_map = Some(PendingMap {
            address: request.address,
            size,
            pages,
            dma_ref: None,
            retries: 0,
        });
        Ok(())
    }

    /// Has the next steps revoke the key, ahead of any map. That fails only with `ENOTRECOVERABLE`.
    pub(super) fn prepare_unmap(&mut self) {
        self.pending_unmap = true;
        self.result = Ok(());
    }

    /// Runs the prepared operation to its end. Sleeps.
    pub(super) fn run(&mut self) -> Result {
        while let Step::Post(wr, retries) = self.step(true) {
            // SAFETY: `wr` names our MR, which is in the QP's domain. Nothing can deregister it
            // while `self` is borrowed.
            self.completed(unsafe { self.shared.reg_qp.run(wr, retries) });
        }
        self.result
    }

    /// Unmaps FMRs that are all mapped and in one domain, with one doorbell. Sleeps.
    pub(super) fn unmap_all(mrs: &mut [impl DerefMut<Target = KBox<Self>>]) -> Result {
        let Some(reg_qp) = mrs.first().map(|mr| mr.shared.reg_qp.clone()) else {
            return Ok(());
        };
        let requests = mrs.iter_mut().filter_map(|mr| {
            mr.result = Ok(());
            mr.invalidate().map(|wr| (&mut mr.reg_request, wr))
        });
        // SAFETY: The MRs are all in the QP's domain. Nothing can deregister them while `mrs` is
        // borrowed.
        let status = unsafe { reg_qp.run_all(requests, 0) };
        let mut result = Ok(());
        for mr in mrs {
            mr.completed(status);
            result = result.and(mr.run());
        }
        result
    }

    fn step(&mut self, can_sleep: bool) -> Step {
        while can_sleep || !self.must_sleep() {
            match self.advance() {
                Ok(Some(step)) => return step,
                Ok(None) => {}
                Err(error) => self.end_map(Err(error)),
            }
        }
        Step::Sleep
    }

    /// Records the status of the work request that was posted. Any context.
    fn completed(&mut self, status: Result) {
        let registering = self.state == WrState::Registering;
        self.state = match status {
            Ok(()) if registering => WrState::Idle,
            Ok(()) => {
                // SAFETY: The work request was not a registration, so it was our invalidation of
                // the current key, and it has succeeded.
                unsafe { self.reg.set_invalidated() };
                WrState::Invalidated
            }
            Err(_) => WrState::Failed,
        };
        if !registering {
            return;
        }
        match &mut self.pending_map {
            Some(map) if status == Err(ECANCELED) => map.retries += 1,
            // `register` has moved the DMA reference to `reg`, so this does not sleep.
            _ => self.end_map(status),
        }
        self.shared.maps.add(u64::from(status.is_ok()), Relaxed);
    }

    fn end_map(&mut self, result: Result) {
        self.pending_map = None;
        self.result = result;
    }

    /// Whether the next [`FmrMr::advance`] may sleep.
    fn must_sleep(&self) -> bool {
        let map_sleeps = self.reg.is_spent() || self.shared.map_sleeps;
        match (self.state, &self.pending_map) {
            (WrState::Failed, _) => true,
            (WrState::Invalidated, _) => self.reg.memory().is_some(),
            (_, Some(map)) => !self.pending_unmap && (map_sleeps || map.pages.is_some()),
            (_, None) => false,
        }
    }

    /// Makes one state transition. Returns `None` if another follows without a work request.
    fn advance(&mut self) -> Result<Option<Step>> {
        match mem::replace(&mut self.state, WrState::Idle) {
            WrState::Failed => return self.recover().map(|()| None),
            WrState::Invalidated => {
                self.clear_mapping();
                return Ok(None);
            }
            _ => {}
        }
        if mem::take(&mut self.pending_unmap) {
            return Ok(self.invalidate().map(|wr| Step::Post(wr, 0)));
        }
        if self.pending_map.is_none() {
            return Ok(Some(Step::Done));
        }
        // These two come before the invalidation, so that their failure keeps the old mapping.
        self.dma_map_pages()?;
        if self.reg.is_spent() {
            self.replace_mr()?;
        }
        // Some devices read the page list while the key is valid, and a peer may still use the old
        // key. So the new list is written only once the invalidation has completed.
        match self.invalidate() {
            Some(wr) => Ok(Some(Step::Post(wr, 0))),
            None => self.register().map(Some),
        }
    }

    /// Drops the mapping once its key is revoked. Sleeps if it has [`FmrPages`].
    fn clear_mapping(&mut self) {
        self.mapping = None;
        self.reg.release_memory();
    }

    fn set_addresses(&mut self, addresses: &[u64]) -> Result {
        self.addresses.clear();
        for &address in addresses {
            self.addresses.push_within_capacity(address)?;
        }
        Ok(())
    }

    /// DMA-maps the pending map's [`FmrPages`], if it has any and that is not done yet.
    fn dma_map_pages(&mut self) -> Result {
        let map = self.pending_map.as_ref().filter(|it| it.dma_ref.is_none());
        let Some(pages) = map.and_then(|map| map.pages.as_ref()) else {
            return Ok(());
        };
        // SAFETY: The reference goes when the operation ends or, once it is in `reg`, with the MR
        // at the latest. The domain, and so its adapter, is not released before either.
        let dma_ref = unsafe { pages.dma_map(&self.shared.domain.adapter) }?;
        dma_ref.with_addresses(|addresses| {
            self.shared.check_aligned(addresses)?;
            self.set_addresses(addresses)
        })?;
        if let Some(map) = &mut self.pending_map {
            map.dma_ref = Some(dma_ref);
        }
        Ok(())
    }

    /// Returns the `IB_WR_LOCAL_INV` for the current key, if any. The caller must post it.
    fn invalidate(&mut self) -> Option<SendWr> {
        let rkey = self.mapping?.rkey;
        self.state = WrState::Invalidating;
        Some(SendWr::invalidate(rkey))
    }

    /// Builds the `IB_WR_REG_MR` for the pending map. The FMR must be unmapped.
    fn register(&mut self) -> Result<Step> {
        let (Some(sg_table), Some(map)) = (&mut self.sg_table, &mut self.pending_map) else {
            return Err(ENOMEM);
        };
        let len = self.shared.page_size as usize;
        sg_table.clear();
        for &address in &self.addresses {
            sg_table.push_mapped(PhysRange { address, len })?;
        }
        // SAFETY: There is no mapping, so the key is invalid. The last work request has completed.
        match unsafe {
            self.reg
                .map_sg(sg_table, self.shared.mr_page_size, map.size)
        } {
            Err(EMSGSIZE) => return Err(log_err!(EIO, "an MR took only some of an FMR's pages")),
            mapped => mapped?,
        };
        let (permissions, dma_ref) = (self.shared.permissions, map.dma_ref.take());
        // SAFETY: The key is still invalid, and nothing is posted. `dma_ref` keeps the pages
        // DMA-mapped, or for raw addresses the caller of `MapRequest::raw` does.
        let (keys, wr) = unsafe { self.reg.next_key(map.address, permissions, dma_ref) }?;
        self.mapping = Some(FmrMapping {
            address: map.address,
            size: map.size,
            lkey: keys.lkey,
            rkey: keys.rkey,
        });
        self.state = WrState::Registering;
        Ok(Step::Post(wr, map.retries))
    }

    /// Allocates an MR and deregisters the old one. Keeps the old one if the allocation fails.
    fn replace_mr(&mut self) -> Result {
        let (shared, had_mr) = (&*self.shared, self.reg.has_mr());
        let (domain, pages, keys) = (&shared.domain, shared.max_pages, shared.max_maps as u16);
        let no_io = NoIo::new();
        if self.sg_table.is_none() {
            let flags = GFP_KERNEL | __GFP_NOWARN;
            let sg_table = SgTable::new(&domain.adapter, pages, flags, NumaNode::NO_NODE)?;
            self.sg_table = Some(sg_table);
        }
        // SAFETY: The last work request has completed. The caller of `FmrMr::new` has the MR
        // deregistered before the domain is released.
        let result = unsafe {
            self.reg
                .replace_mr(domain, shared.mr_pages(), keys, &shared.leaked)
        };
        drop(no_io);
        // After `ENOTRECOVERABLE` the old MR is leaked, and the new one is in place.
        if result.is_ok() || result == Err(ENOTRECOVERABLE) {
            shared.replaced.add(u64::from(had_mr), Relaxed);
            self.clear_mapping();
        }
        result
    }

    /// Replaces the MR after a failed work request. If no new MR can be allocated, it only
    /// deregisters the old one, since revoking a key must not depend on free memory.
    #[cold]
    fn recover(&mut self) -> Result {
        match self.replace_mr() {
            Err(error) if error != ENOTRECOVERABLE => {
                self.shared.replaced.add(1, Relaxed);
                self.dereg()
            }
            result => result,
        }
    }

    /// Takes the MR and its pages out, so that the caller can deregister it outside a spinlock.
    pub(super) fn take_reg(&mut self) -> Reg<PagesDmaRef> {
        self.mapping = None;
        mem::replace(&mut self.reg, Reg::new(None))
    }

    /// Deregisters the MR and drops its pages. Sleeps if there is an MR.
    pub(super) fn dereg(&mut self) -> Result {
        // SAFETY: No work request names the MR: while one does, its `RegRequest` owns or borrows
        // `self`, until `completed`.
        unsafe { self.take_reg().dereg(&self.shared.leaked) }
    }
}

impl Drop for FmrMr {
    fn drop(&mut self) {
        // A failure is logged and counted.
        let _ = self.dereg();
    }
}
