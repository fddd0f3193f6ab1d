// SPDX-License-Identifier: GPL-2.0

//! One MR, the mapping that it has, and the order in which both change.

use super::{
    pages::{FmrPages, Loan},
    FmrMapping,
};
use crate::{
    mr::reg_qp::{RegQp, RegRequest},
    sys::{log::explain, memory::AnyVec, random, reclaim::NoIo},
    verbs::{
        domain::DomainInner,
        mr::{Fragment, PageList, RawMr},
        wr::SendWr,
    },
};
use kernel::{
    alloc::NumaNode,
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// What the windows of one FMR or pool share.
pub(super) struct Setup {
    pub(super) domain: Arc<DomainInner>,
    pub(super) queue: Arc<RegQp>,
    pub(super) max_pages: u32,
    pub(super) page_size: u32,
    /// `ib_access_flags`.
    pub(super) access: u32,
    pub(super) max_maps: u32,
    pub(super) maps: Atomic<u64>,
    /// MRs that were spent, or whose state a failure left unknown.
    pub(super) replaced: Atomic<u64>,
    /// Keys that nothing could kill.
    pub(super) leaked: Atomic<u64>,
}

impl Setup {
    /// About what that many windows take.
    pub(super) fn bytes(&self, windows: usize) -> usize {
        let pages = self.max_pages as usize;
        let own = size_of::<Window>() + pages * size_of::<u64>();
        windows.saturating_mul(own.saturating_add(PageList::bytes_with_mr(pages)))
    }

    /// Returns the size of the mapping.
    pub(super) fn check(&self, request: Request<'_>) -> Result<u64> {
        let (count, page_size) = match request.pages {
            Pages::Raw(addresses) => (addresses.len(), self.page_size),
            Pages::Owned(pages) => (pages.count(), pages.page_size()),
        };
        if count > self.max_pages as usize {
            return Err(E2BIG);
        }
        if count == 0 || page_size != self.page_size {
            let why = "an FMR maps at least one page, of its own page size";
            return Err(explain(EINVAL, fmt!("{}", why)));
        }
        let size = count as u64 * u64::from(page_size);
        if request.address.checked_add(size).is_none() {
            return Err(explain(EINVAL, fmt!("an FMR's addresses wrap")));
        }
        self.check_aligned(&[request.address])?;
        if let Pages::Raw(addresses) = request.pages {
            self.check_aligned(addresses)?;
        }
        Ok(size)
    }

    fn check_aligned(&self, addresses: &[u64]) -> Result {
        let size = self.page_size;
        let mask = u64::from(size.wrapping_sub(1));
        if addresses.iter().any(|address| address & mask != 0) {
            return Err(explain(
                EINVAL,
                fmt!("an FMR's addresses must be multiples of {size}"),
            ));
        }
        Ok(())
    }

    pub(super) fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " page_size={} pages={}", self.page_size, self.max_pages)?;
        write!(f, " access={:#x} max_maps={}", self.access, self.max_maps)
    }

    pub(super) fn report(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("maps", self.maps.load(Relaxed));
        report("replaced", self.replaced.load(Relaxed));
        report("leaked", self.leaked.load(Relaxed));
    }
}

#[derive(Clone, Copy)]
enum Pages<'a> {
    Raw(&'a [u64]),
    Owned(&'a FmrPages),
}

/// Pages that may be given to a device, and the I/O address for them.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pages: Pages<'a>,
    address: u64,
}

impl<'a> Request<'a> {
    #[inline]
    pub(super) fn owned(pages: &'a FmrPages, address: u64) -> Self {
        let pages = Pages::Owned(pages);
        Self { pages, address }
    }

    /// # Safety
    ///
    /// As for [`Fmr::map_addresses`](super::Fmr::map_addresses).
    #[inline]
    pub(crate) unsafe fn raw(pages: &'a [u64], address: u64) -> Self {
        let pages = Pages::Raw(pages);
        Self { pages, address }
    }

    /// Equal for equal requests. Its high bits are the best mixed.
    #[inline]
    pub(super) fn hash(&self) -> u64 {
        /// Odd, and 2^64 divided by the golden ratio.
        const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
        let pages = match self.pages {
            Pages::Raw([first, .., last]) => first ^ last.rotate_left(24),
            Pages::Raw([only]) => *only,
            Pages::Raw([]) => 0,
            Pages::Owned(pages) => pages.identity() as u64,
        };
        (pages ^ self.address.rotate_right(12)).wrapping_mul(MIXER)
    }
}

/// An MR, and how much of its life is left.
struct Mr {
    raw: RawMr,
    maps_left: u32,
    key: u8,
}

impl Mr {
    /// Its [`Window`] destroys it.
    fn allocate(setup: &Setup) -> Result<Self> {
        let _no_io = NoIo::enter();
        Ok(Self {
            // SAFETY: By the window's invariant, it is dropped before the domain is released.
            raw: unsafe { RawMr::allocate(&setup.domain, setup.max_pages, false) }?,
            maps_left: setup.max_maps,
            // A device may give a new MR the number of an old one, whose keys should not return.
            key: random::next_u32() as u8,
        })
    }

    /// # Safety
    ///
    /// No work request that names the MR can still run.
    unsafe fn destroy(self) -> Result {
        let _no_io = NoIo::enter();
        // SAFETY: `self` is consumed, and the caller vouches for the requests.
        unsafe { self.raw.destroy() }
            .map_err(|error| explain(error, fmt!("an FMR cannot be destroyed")))
    }
}

/// A key that may work, and the pages that must stay for as long.
struct Open {
    mapping: FmrMapping,
    loan: Option<Loan>,
}

/// All that changes it, and dropping it, sleeps.
///
/// # Invariants
///
/// - The domain is not released while the window exists.
/// - Between calls no work request names `mr`, and it is valid just if `open` is set.
pub(super) struct Window {
    setup: Arc<Setup>,
    /// `None` if no replacement could be had after a failure.
    mr: Option<Mr>,
    list: PageList,
    /// What `list` has, in a form that is quick to compare.
    addresses: AnyVec<u64>,
    open: Option<Open>,
    request: RegRequest,
}

impl Window {
    /// # Safety
    ///
    /// The window is dropped before the domain of `setup` is released.
    pub(super) unsafe fn new(setup: &Arc<Setup>) -> Result<KBox<Self>> {
        let _no_io = NoIo::enter();
        let (pages, flags) = (setup.max_pages, GFP_KERNEL | __GFP_NOWARN);
        let window = Self {
            setup: setup.clone(),
            mr: None,
            list: PageList::new(&setup.domain.adapter, pages, flags, NumaNode::NO_NODE)?,
            addresses: AnyVec::with_capacity(pages as usize, flags)?,
            open: None,
            request: RegRequest::new(),
        };
        let mut window = KBox::new(window, GFP_KERNEL)?;
        window.mr = Some(Mr::allocate(setup)?);
        Ok(window)
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.open.is_some()
    }

    /// The present mapping, if it is the one that `request` asks for.
    #[inline]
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

    /// Whatever can fail without the queue comes first, and leaves an earlier mapping alone.
    pub(super) fn map(&mut self, request: Request<'_>) -> Result<FmrMapping> {
        let mut retries = 0;
        loop {
            match self.try_map(request, retries) {
                Err(error) if error == ECANCELED => retries += 1,
                outcome => return outcome,
            }
        }
    }

    fn try_map(&mut self, request: Request<'_>, retries: u32) -> Result<FmrMapping> {
        let size = self.setup.check(request)?;
        let loan = match request.pages {
            // SAFETY: The loan ends with the window, which the domain and its adapter outlast.
            Pages::Owned(pages) => Some(unsafe { pages.lend(&self.setup.domain.adapter) }?),
            Pages::Raw(_) => None,
        };
        if let Some(loan) = &loan {
            loan.with_addresses(|addresses| self.setup.check_aligned(addresses))?;
        }
        if self.mr.as_ref().is_none_or(|mr| mr.maps_left == 0) {
            // Made while the old one exists, so that the two cannot have the same number.
            let fresh = Mr::allocate(&self.setup)?;
            let retired = self.retire();
            self.mr = Some(fresh);
            self.setup.replaced.add(1, Relaxed);
            retired?;
        } else {
            // A device reads the page list of a valid MR, so this cannot share a doorbell.
            Self::unmap_all(&mut [&mut *self], |window| Some(window))?;
        }
        match (request.pages, &loan) {
            (Pages::Raw(addresses), _) => self.set_pages(addresses)?,
            (_, Some(loan)) => loan.with_addresses(|addresses| self.set_pages(addresses))?,
            (_, None) => return Err(EINVAL),
        }
        self.register(request.address, size, loan, retries)
    }

    fn set_pages(&mut self, addresses: &[u64]) -> Result {
        let len = self.setup.page_size as usize;
        self.list.clear();
        self.addresses.clear();
        for &address in addresses {
            self.list.push_mapped(Fragment { address, len })?;
            self.addresses.push_within_capacity(address)?;
        }
        Ok(())
    }

    /// Registers the list, in a window that is not mapped.
    fn register(
        &mut self,
        address: u64,
        size: u64,
        loan: Option<Loan>,
        retries: u32,
    ) -> Result<FmrMapping> {
        let (setup, mr) = (&self.setup, self.mr.as_mut().ok_or(ENOMEM)?);
        // SAFETY: By the invariant, the MR is ours, and no request names it.
        let (taken, _) = unsafe { mr.raw.load(&self.list, setup.page_size) }?;
        if taken != size {
            return Err(explain(EIO, fmt!("an MR took {taken} of {size} bytes")));
        }
        (mr.key, mr.maps_left) = (mr.key.wrapping_add(1), mr.maps_left.saturating_sub(1));
        // SAFETY: As above.
        let keys = unsafe { mr.raw.aim(address, mr.key) };
        let mapping = FmrMapping {
            address,
            size,
            lkey: keys.lkey,
            rkey: keys.rkey,
        };
        self.open = Some(Open { mapping, loan });
        let request = mr.raw.register(keys, setup.access);
        // SAFETY: The MR is of the queue's domain, and we keep it.
        if let Err(error) = unsafe { setup.queue.run(request, retries) } {
            self.replace()?;
            return Err(error);
        }
        setup.maps.add(1, Relaxed);
        Ok(mapping)
    }

    /// Kills the keys of windows of one domain, by invalidating them or else by replacing their
    /// MRs. Fails only with `ENOTRECOVERABLE`, and leaves them all unmapped even then.
    pub(super) fn unmap_all<T>(
        owners: &mut [T],
        window_of: impl Fn(&mut T) -> Option<&mut Self>,
    ) -> Result {
        let mut windows = owners.iter_mut().filter_map(&window_of);
        let Some(first) = windows.find(|window| window.is_mapped()) else {
            return Ok(());
        };
        let queue = first.setup.queue.clone();
        let requests = Iterator::chain(core::iter::once(first), windows).filter_map(|window| {
            let rkey = window.open.as_ref()?.mapping.rkey;
            Some((&mut window.request, SendWr::invalidate(rkey)))
        });
        // SAFETY: The MRs are of the queue's domain, and we keep them.
        let invalidated = unsafe { queue.run_all(requests, 0) }.is_ok();

        let mut outcome = Ok(());
        for window in owners.iter_mut().filter_map(&window_of) {
            if invalidated {
                window.open = None;
            } else if window.is_mapped() {
                outcome = outcome.and(window.replace());
            }
        }
        outcome
    }

    /// Swaps out an MR whose state is unknown. Without memory, the next mapping tries again.
    #[cold]
    fn replace(&mut self) -> Result {
        let fresh = Mr::allocate(&self.setup).ok();
        let retired = self.retire();
        self.setup.replaced.add(u64::from(fresh.is_some()), Relaxed);
        self.mr = fresh;
        retired
    }

    /// Destroys the MR, and only then lets go of the pages.
    fn retire(&mut self) -> Result {
        // SAFETY: The queue returns only once no request can still run.
        let destroyed = self.mr.take().map_or(Ok(()), |mr| unsafe { mr.destroy() });
        let (Some(open), Err(_)) = (self.open.take(), destroyed) else {
            return Ok(());
        };
        if let Some(loan) = open.loan {
            loan.forfeit();
        }
        self.setup.leaked.add(1, Relaxed);
        Err(ENOTRECOVERABLE)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // A failure is logged and counted.
        let _ = self.retire();
    }
}
