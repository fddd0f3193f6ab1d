// SPDX-License-Identifier: GPL-2.0

//! One MR, the mapping that it has, and the order in which both change.
//!
//! [`Window::want_map`] and [`Window::want_unmap`] set a goal, and [`Window::step`] works towards
//! it. [`Window::run`] drives that while the caller sleeps, and `async_ops` from completions.

use super::{
    async_ops::OpState,
    mr::{DetachedMr, Mr, Open},
    pages::{FmrPages, Loan},
    setup::{Pages, Request, Setup},
    FmrMapping,
};
use crate::{
    mr::reg_qp::RegRequest,
    sys::{log::log_err, memory::LargeVec, reclaim::NoIo},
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
enum MrState {
    /// It is valid just if the window is mapped.
    Settled,
    Registering,
    Invalidating,
    /// The key is dead, and the window still has its pages.
    Invalidated,
    Unknown,
}

pub(super) enum Step {
    /// Run this request, with this count of retries, and call [`Window::completed`].
    Post(SendWr, u32),
    /// Step again where sleeping is allowed.
    Sleep,
    /// [`Window::outcome`] is final.
    Done,
}

/// Dropping it sleeps if it has an MR.
///
/// # Invariants
///
/// - The domain is not released while the window has an MR, or a goal that it has not reached.
/// - A work request names `mr` only from a [`Step::Post`] to the next [`Window::completed`].
pub(super) struct Window {
    pub(super) setup: Arc<Setup>,
    /// `None` until it is needed, or if no replacement could be had after a failure.
    mr: Option<Mr>,
    list: Option<SgTable>,
    /// The pages of `next`, or else of `open`.
    addresses: LargeVec<u64>,
    open: Option<Open>,
    state: MrState,
    unmap: bool,
    next: Option<NextMapping>,
    pub(super) outcome: Result,
    pub(super) request: RegRequest,
    pub(super) op: OpState,
}

impl Window {
    /// Makes a window with its MR. Sleeps.
    ///
    /// # Safety
    ///
    /// The window is dropped or retired before the domain of `setup` is released.
    pub(super) unsafe fn new(setup: &Arc<Setup>) -> Result<KBox<Self>> {
        let _no_io = NoIo::new();
        // SAFETY: The caller keeps the domain for the window.
        let mut window = unsafe { Self::without_mr(setup, GFP_KERNEL) }?;
        window.renew()?;
        Ok(window)
    }

    /// Makes a window whose first mapping allocates the MR.
    ///
    /// # Safety
    ///
    /// As for [`Window::new`].
    pub(super) unsafe fn without_mr(setup: &Arc<Setup>, flags: Flags) -> Result<KBox<Self>> {
        let flags = flags | __GFP_NOWARN;
        let window = Self {
            setup: setup.clone(),
            mr: None,
            list: None,
            addresses: LargeVec::with_capacity(setup.max_pages as usize, flags)?,
            open: None,
            state: MrState::Settled,
            unmap: false,
            next: None,
            outcome: Ok(()),
            request: RegRequest::new(),
            op: OpState::default(),
        };
        Ok(KBox::new(window, flags)?)
    }

    pub(super) fn has_mr(&self) -> bool {
        self.mr.is_some()
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.open.is_some()
    }

    pub(super) fn mapping(&self) -> Option<FmrMapping> {
        self.open.as_ref().map(|open| open.mapping)
    }

    /// The present mapping, if it is the one that `request` asks for.
    #[inline(always)]
    pub(super) fn serves(&self, request: Request<'_>) -> Option<FmrMapping> {
        let open = self.open.as_ref()?;
        let same = open.mapping.address == request.address
            && match (request.pages, &open.loan) {
                (Pages::Raw(addresses), None) => addresses == self.addresses.as_slice(),
                (Pages::Owned(pages), Some(loan)) => loan.is_of(pages),
                _ => false,
            };
        same.then_some(open.mapping)
    }

    /// Sets the goal of mapping `request`, which is copied. Any context.
    pub(super) fn want_map(&mut self, request: Request<'_>) -> Result {
        let size = self.setup.check(request)?;
        let pages = match request.pages {
            Pages::Raw(addresses) => self.set_addresses(addresses).map(|()| None)?,
            Pages::Owned(pages) => Some(pages.clone()),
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
            self.completed(unsafe { self.setup.queue.run(wr, retries) });
        }
        self.outcome
    }

    pub(super) fn map(&mut self, request: Request<'_>) -> Result<FmrMapping> {
        self.want_map(request)?;
        self.run()?;
        self.mapping().ok_or(EIO)
    }

    /// Unmaps mapped windows of one domain with one doorbell. Sleeps.
    pub(super) fn unmap_all<T>(
        owners: &mut [T],
        window_of: impl Fn(&mut T) -> Option<&mut Self>,
    ) -> Result {
        let Some(first) = owners.first_mut().and_then(&window_of) else {
            return Ok(());
        };
        let queue = first.setup.queue.clone();
        let requests = owners.iter_mut().filter_map(|owner| {
            let window = window_of(owner)?;
            window.outcome = Ok(());
            window.invalidate().map(|wr| (&mut window.request, wr))
        });
        // SAFETY: The MRs are of the QP's domain, and we keep them.
        let invalidated = unsafe { queue.run_all(requests, 0) };
        let mut outcome = Ok(());
        for window in owners.iter_mut().filter_map(&window_of) {
            window.completed(invalidated);
            outcome = outcome.and(window.run());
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
        let registering = self.state == MrState::Registering;
        self.state = match outcome {
            Ok(()) if registering => MrState::Settled,
            Ok(()) => MrState::Invalidated,
            Err(_) => MrState::Unknown,
        };
        if !registering {
            return;
        }
        match &mut self.next {
            Some(next) if outcome == Err(ECANCELED) => next.retries += 1,
            // Its loan has moved to `open`, so this does not sleep.
            _ => (self.next, self.outcome) = (None, outcome),
        }
        self.setup.maps.add(u64::from(outcome.is_ok()), Relaxed);
    }

    /// Whether [`Window::advance`] would.
    fn must_sleep(&self) -> bool {
        let slow = self.is_spent() || self.setup.map_sleeps;
        match (self.state, &self.open, &self.next) {
            (MrState::Unknown, ..) => true,
            (MrState::Invalidated, open, _) => open.as_ref().is_some_and(|it| it.loan.is_some()),
            (_, _, Some(next)) => !self.unmap && (slow || next.pages.is_some()),
            (_, _, None) => false,
        }
    }

    /// Returns `None` if there is more to do before the next step.
    fn advance(&mut self) -> Result<Option<Step>> {
        match replace(&mut self.state, MrState::Settled) {
            MrState::Unknown => return self.replace().map(|()| None),
            MrState::Invalidated => {
                self.open = None;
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
        if self.is_spent() {
            self.renew()?;
        }
        // A device reads the page list of a valid MR, so the two cannot share a doorbell.
        match self.invalidate() {
            Some(wr) => Ok(Some(Step::Post(wr, 0))),
            None => self.register().map(Some),
        }
    }

    fn is_spent(&self) -> bool {
        self.mr.as_ref().is_none_or(|mr| mr.maps_left == 0)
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
        let loan = unsafe { pages.lend(&self.setup.domain.adapter) }?;
        loan.with_addresses(|addresses| {
            self.setup.check_aligned(addresses)?;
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
        self.state = MrState::Invalidating;
        Some(SendWr::invalidate(rkey))
    }

    /// Loads the next mapping into an MR that is not valid.
    fn register(&mut self) -> Result<Step> {
        let (Some(mr), Some(list), Some(next)) = (&mut self.mr, &mut self.list, &mut self.next)
        else {
            return Err(ENOMEM);
        };
        let (address, size, len) = (next.address, next.size, self.setup.page_size as usize);
        list.clear();
        for &address in &self.addresses {
            list.push_mapped(PhysRange { address, len })?;
        }
        // SAFETY: By the invariant, the MR is ours, and no request names it.
        let (taken, _) = unsafe { mr.raw.map_sg(list, self.setup.page_size) }?;
        if taken != size {
            return Err(log_err!(EIO, "an MR took {taken} of {size} bytes"));
        }
        (mr.key, mr.maps_left) = (mr.key.wrapping_add(1), mr.maps_left.saturating_sub(1));
        // SAFETY: As above.
        let keys = unsafe { mr.raw.set_iova_and_key(address, mr.key) };
        let mapping = FmrMapping {
            address,
            size,
            lkey: keys.lkey,
            rkey: keys.rkey,
        };
        let loan = next.loan.take();
        (self.open, self.state) = (Some(Open { mapping, loan }), MrState::Registering);
        let wr = mr.raw.register(keys, self.setup.access);
        Ok(Step::Post(wr, next.retries))
    }

    /// Gives the window a new MR, or changes nothing if there is no memory for one.
    fn renew(&mut self) -> Result {
        let setup = &self.setup;
        if self.list.is_none() {
            let (adapter, flags) = (&setup.domain.adapter, GFP_KERNEL | __GFP_NOWARN);
            let _no_io = NoIo::new();
            let list = SgTable::new(adapter, setup.max_pages, flags, NumaNode::NO_NODE)?;
            self.list = Some(list);
        }
        // Made while the old one exists, so that the two cannot have the same number.
        let fresh = Mr::allocate(setup)?;
        setup.replaced.add(u64::from(self.has_mr()), Relaxed);
        let retired = self.retire();
        self.mr = Some(fresh);
        retired
    }

    /// Swaps out an MR whose state is unknown. Without memory, the next mapping tries again.
    #[cold]
    fn replace(&mut self) -> Result {
        match self.renew() {
            Err(error) if error != ENOTRECOVERABLE => {
                self.setup.replaced.add(1, Relaxed);
                self.retire()
            }
            renewed => renewed,
        }
    }

    pub(super) fn detach_mr(&mut self) -> DetachedMr {
        DetachedMr(self.mr.take(), self.open.take())
    }

    pub(super) fn retire(&mut self) -> Result {
        self.detach_mr().destroy(&self.setup)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // A failure is logged and counted.
        let _ = self.retire();
    }
}
