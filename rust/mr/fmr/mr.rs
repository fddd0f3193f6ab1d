// SPDX-License-Identifier: GPL-2.0

//! One MR, the mapping that it has, and the order in which both change.
//!
//! [`FmrMr::want_map`] and [`FmrMr::want_unmap`] set a goal, and [`FmrMr::step`] works towards
//! it. [`FmrMr::run`] drives that while the caller sleeps, and `async_ops` from completions.

mod async_ops;
mod shared;

pub(super) use async_ops::{AsyncOps, FmrMrOwner, OpResult, OpState};
pub(super) use shared::FmrShared;

use super::{
    pages::{FmrPages, Loan},
    request::{MapPages, MapRequest},
    FmrMapping,
};
use crate::{
    mr::{reg::Reg, reg_qp::RegRequest},
    sys::{memory::LargeVec, reclaim::NoIo},
    verbs::{
        mr::{PhysRange, SgTable},
        wr::SendWr,
    },
};
use core::mem::{replace, take};
use kernel::{
    alloc::{Flags, NumaNode},
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// A mapping that is yet to be registered.
struct NextMapping {
    address: u64,
    size: u64,
    /// `None` for raw addresses, which the window has.
    pages: Option<FmrPages>,
    loan: Option<Loan>,
    retries: u32,
}

/// What the last work request means for the MR.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WrState {
    /// It is valid just if the window is mapped.
    Settled,
    Registering,
    Invalidating,
    /// The key is dead, and the window still has its pages.
    Invalidated,
    Unknown,
}

pub(super) enum Step {
    /// Run this request, with this count of retries, and call [`FmrMr::completed`].
    Post(SendWr, u32),
    /// Step again where sleeping is allowed.
    Sleep,
    /// [`FmrMr::outcome`] is final.
    Done,
}

/// Dropping it sleeps if it has an MR.
///
/// # Invariants
///
/// - The domain is not released while the window has an MR, or a goal that it has not reached.
/// - A work request names `mr` only from a [`Step::Post`] to the next [`FmrMr::completed`].
pub(crate) struct FmrMr {
    pub(super) shared: Arc<FmrShared>,
    /// It has no MR until that is needed, or if no replacement could be had after a failure.
    reg: Reg<Loan>,
    list: Option<SgTable>,
    /// The pages of `next`, or else of `mapping`.
    addresses: LargeVec<u64>,
    /// Set while the key may be valid, and until its pages are released.
    mapping: Option<FmrMapping>,
    state: WrState,
    unmap: bool,
    next: Option<NextMapping>,
    pub(super) outcome: Result,
    pub(super) request: RegRequest,
    pub(super) op: OpState,
}

impl FmrMr {
    /// Makes a window with its MR. Sleeps.
    ///
    /// # Safety
    ///
    /// The window is dropped or retired before the domain of `shared` is released.
    pub(super) unsafe fn new(shared: &Arc<FmrShared>) -> Result<KBox<Self>> {
        let _no_io = NoIo::new();
        // SAFETY: The caller keeps the domain for the window.
        let mut mr = unsafe { Self::without_mr(shared, GFP_KERNEL) }?;
        mr.renew()?;
        Ok(mr)
    }

    /// Makes a window whose first mapping allocates the MR.
    ///
    /// # Safety
    ///
    /// As for [`FmrMr::new`].
    pub(super) unsafe fn without_mr(shared: &Arc<FmrShared>, flags: Flags) -> Result<KBox<Self>> {
        let flags = flags | __GFP_NOWARN;
        let mr = Self {
            shared: shared.clone(),
            reg: Reg::new(None),
            list: None,
            addresses: LargeVec::with_capacity(shared.max_pages as usize, flags)?,
            mapping: None,
            state: WrState::Settled,
            unmap: false,
            next: None,
            outcome: Ok(()),
            request: RegRequest::new(),
            op: OpState::default(),
        };
        Ok(KBox::new(mr, flags)?)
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

    /// Whether the present mapping is the one that `request` asks for.
    #[inline(always)]
    pub(super) fn serves(&self, request: MapRequest<'_>) -> bool {
        self.mapping
            .is_some_and(|mapping| mapping.address == request.address)
            && match (request.pages, self.reg.memory()) {
                (MapPages::Raw(addresses), None) => addresses == self.addresses.as_slice(),
                (MapPages::Owned(pages), Some(loan)) => loan.is_of(pages),
                _ => false,
            }
    }

    /// Sets the goal of mapping `request`, which is copied. Any context.
    pub(super) fn want_map(&mut self, request: MapRequest<'_>) -> Result {
        let size = self.shared.check(request)?;
        let pages = match request.pages {
            MapPages::Raw(addresses) => self.set_addresses(addresses).map(|()| None)?,
            MapPages::Owned(pages) => Some(pages.clone()),
        };
        self.outcome = Ok(());
        self.next = Some(NextMapping {
            address: request.address,
            size,
            pages,
            loan: None,
            retries: 0,
        });
        Ok(())
    }

    /// Sets the goal of killing the key, by invalidating it or else by replacing the MR. That
    /// comes before a new mapping, and fails only with `ENOTRECOVERABLE`.
    pub(super) fn want_unmap(&mut self) {
        (self.unmap, self.outcome) = (true, Ok(()));
    }

    /// Reaches the goal, or fails. Sleeps.
    pub(super) fn run(&mut self) -> Result {
        while let Step::Post(wr, retries) = self.step(true) {
            // SAFETY: The MR is of the QP's domain, and we keep it.
            self.completed(unsafe { self.shared.queue.run(wr, retries) });
        }
        self.outcome
    }

    pub(super) fn map(&mut self, request: MapRequest<'_>) -> Result<FmrMapping> {
        self.want_map(request)?;
        self.run()?;
        self.mapping().ok_or(EIO)
    }

    /// Unmaps mapped windows of one domain with one doorbell. Sleeps.
    pub(super) fn unmap_all<T>(
        owners: &mut [T],
        mr_of: impl Fn(&mut T) -> Option<&mut Self>,
    ) -> Result {
        let Some(first) = owners.first_mut().and_then(&mr_of) else {
            return Ok(());
        };
        let queue = first.shared.queue.clone();
        let requests = owners.iter_mut().filter_map(|owner| {
            let mr = mr_of(owner)?;
            mr.outcome = Ok(());
            mr.invalidate().map(|wr| (&mut mr.request, wr))
        });
        // SAFETY: The MRs are of the QP's domain, and we keep them.
        let invalidated = unsafe { queue.run_all(requests, 0) };
        let mut outcome = Ok(());
        for mr in owners.iter_mut().filter_map(&mr_of) {
            mr.completed(invalidated);
            outcome = outcome.and(mr.run());
        }
        outcome
    }

    pub(super) fn step(&mut self, can_sleep: bool) -> Step {
        loop {
            if !can_sleep && self.must_sleep() {
                return Step::Sleep;
            }
            match self.advance() {
                Ok(Some(step)) => return step,
                Ok(None) => {}
                Err(error) => (self.next, self.outcome) = (None, Err(error)),
            }
        }
    }

    /// Takes the outcome of the last [`Step::Post`]. Any context.
    pub(super) fn completed(&mut self, outcome: Result) {
        let registering = self.state == WrState::Registering;
        self.state = match outcome {
            Ok(()) if registering => WrState::Settled,
            Ok(()) => {
                // SAFETY: The last request was our invalidation of the current key, and has succeeded.
                unsafe { self.reg.set_invalidated() };
                WrState::Invalidated
            }
            Err(_) => WrState::Unknown,
        };
        if !registering {
            return;
        }
        match &mut self.next {
            Some(next) if outcome == Err(ECANCELED) => next.retries += 1,
            // Its loan has moved to `reg`, so this does not sleep.
            _ => (self.next, self.outcome) = (None, outcome),
        }
        self.shared.maps.add(u64::from(outcome.is_ok()), Relaxed);
    }

    /// Whether [`FmrMr::advance`] would.
    fn must_sleep(&self) -> bool {
        let slow = self.reg.is_spent() || self.shared.map_sleeps;
        match (self.state, &self.next) {
            (WrState::Unknown, _) => true,
            (WrState::Invalidated, _) => self.reg.memory().is_some(),
            (_, Some(next)) => !self.unmap && (slow || next.pages.is_some()),
            (_, None) => false,
        }
    }

    /// Returns `None` if there is more to do before the next step.
    fn advance(&mut self) -> Result<Option<Step>> {
        match replace(&mut self.state, WrState::Settled) {
            WrState::Unknown => return self.replace().map(|()| None),
            WrState::Invalidated => {
                self.forget_mapping();
                return Ok(None);
            }
            _ => {}
        }
        if take(&mut self.unmap) {
            return Ok(self.invalidate().map(|wr| Step::Post(wr, 0)));
        }
        if self.next.is_none() {
            return Ok(Some(Step::Done));
        }
        // Whatever can fail without the QP comes first, and leaves an earlier mapping alone.
        self.lend_pages()?;
        if self.reg.is_spent() {
            self.renew()?;
        }
        // A device reads the page list of a valid MR, so the two cannot share a doorbell.
        match self.invalidate() {
            Some(wr) => Ok(Some(Step::Post(wr, 0))),
            None => self.register().map(Some),
        }
    }

    /// Releases the pages of a key that is dead. Sleeps if they are [`FmrPages`].
    fn forget_mapping(&mut self) {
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

    /// DMA-maps the next mapping's [`FmrPages`], if it has any and they are not yet.
    fn lend_pages(&mut self) -> Result {
        let Some(NextMapping {
            pages: Some(pages),
            loan: None,
            ..
        }) = &self.next
        else {
            return Ok(());
        };
        // SAFETY: The loan ends with the goal or with the MR, which the adapter outlasts.
        let loan = unsafe { pages.lend(&self.shared.domain.adapter) }?;
        loan.with_addresses(|addresses| {
            self.shared.check_aligned(addresses)?;
            self.set_addresses(addresses)
        })?;
        if let Some(next) = &mut self.next {
            next.loan = Some(loan);
        }
        Ok(())
    }

    /// The request that kills the key, if there is one.
    pub(super) fn invalidate(&mut self) -> Option<SendWr> {
        let rkey = self.mapping()?.rkey;
        self.state = WrState::Invalidating;
        Some(SendWr::invalidate(rkey))
    }

    /// Loads the next mapping into an MR that is not valid.
    fn register(&mut self) -> Result<Step> {
        let (Some(list), Some(next)) = (&mut self.list, &mut self.next) else {
            return Err(ENOMEM);
        };
        let (address, size, len) = (next.address, next.size, self.shared.page_size as usize);
        list.clear();
        for &address in &self.addresses {
            list.push_mapped(PhysRange { address, len })?;
        }
        // SAFETY: There is no mapping, so the key is not valid, and no request is posted.
        unsafe { self.reg.map_sg(list, self.shared.page_size, size) }?;
        let (permissions, loan) = (self.shared.permissions, next.loan.take());
        // SAFETY: The MR is still invalid and unused. The loan keeps its pages, or else the caller of
        // `MapRequest::raw` does.
        let (keys, wr) = unsafe { self.reg.next_key(address, permissions, loan) }?;
        self.mapping = Some(FmrMapping {
            address,
            size,
            lkey: keys.lkey,
            rkey: keys.rkey,
        });
        self.state = WrState::Registering;
        Ok(Step::Post(wr, next.retries))
    }

    /// Allocates a new MR in place of the old one, or changes nothing if there is no memory for it.
    fn renew(&mut self) -> Result {
        let FmrShared {
            domain,
            max_pages,
            max_maps,
            leaked,
            ..
        } = &*self.shared;
        let no_io = NoIo::new();
        if self.list.is_none() {
            let flags = GFP_KERNEL | __GFP_NOWARN;
            self.list = Some(SgTable::new(
                &domain.adapter,
                *max_pages,
                flags,
                NumaNode::NO_NODE,
            )?);
        }
        let had_mr = self.reg.has_mr();
        // SAFETY: No request is posted, and by the invariant the domain outlasts the new MR.
        let replaced = unsafe {
            self.reg
                .replace_mr(domain, *max_pages, *max_maps as u16, leaked)
        };
        drop(no_io);
        if replaced.is_ok() || replaced == Err(ENOTRECOVERABLE) {
            self.shared.replaced.add(u64::from(had_mr), Relaxed);
            self.forget_mapping();
        }
        replaced
    }

    /// Swaps out an MR whose state is unknown. Without memory, the next mapping tries again.
    #[cold]
    fn replace(&mut self) -> Result {
        match self.renew() {
            Err(error) if error != ENOTRECOVERABLE => {
                self.shared.replaced.add(1, Relaxed);
                self.retire()
            }
            renewed => renewed,
        }
    }

    /// Takes the MR and its pages out, so that they can be deregistered outside a lock.
    pub(super) fn take_reg(&mut self) -> Reg<Loan> {
        self.mapping = None;
        replace(&mut self.reg, Reg::new(None))
    }

    pub(super) fn retire(&mut self) -> Result {
        // SAFETY: Whoever posts a request keeps `self` until it has completed, so none is queued.
        unsafe { self.take_reg().dereg(&self.shared.leaked) }
    }
}

impl Drop for FmrMr {
    fn drop(&mut self) {
        // A failure is logged and counted.
        let _ = self.retire();
    }
}
