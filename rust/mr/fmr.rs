// SPDX-License-Identifier: GPL-2.0

//! FMRs: keys that work as soon as the call returns, on top of fast registration.
//!
//! Whoever works on a [`FmrMr`] moves it out of its owner, so no lock guards the hardware.
//!
//! Lock order: a pool's `releasing`, its ledger, and then the lists of its operations. No request
//! is submitted under those spinlocks, and nothing is taken under the mutex of an [`FmrPages`].

pub(crate) mod builder;
mod mr;
pub(crate) mod pages;
pub(crate) mod pool;
pub(crate) mod request;

use crate::{
    object::{impl_destroy, Handle, Kind, Node, Resource},
    sys::{active_ref::ActiveGuard, log::log_err, reclaim::NoIo},
    verbs::{domain::Domain, kinds, wr::Remote},
};
use builder::FmrBuilder;
use kernel::{
    fmt,
    prelude::*,
    sync::{Arc, SpinLockIrq},
};
use mr::{AsyncOps, FmrMr, FmrMrOwner, FmrShared, OpResult};
use pages::FmrPages;
use request::MapRequest;

/// What an FMR has registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FmrMapping {
    /// The I/O address of the first byte.
    pub address: u64,
    /// The number of bytes.
    pub size: u64,
    /// The local key.
    pub lkey: u32,
    /// The remote key.
    pub rkey: u32,
}

impl FmrMapping {
    /// What a peer needs to reach the first byte.
    pub fn remote(&self) -> Remote {
        let (address, rkey) = (self.address, self.rkey);
        Remote { address, rkey }
    }
}

/// A mapping, and for a pool which use of which slot it is.
#[derive(Clone, Copy)]
pub(crate) struct RawFmrLease {
    pub(crate) mapping: FmrMapping,
    pub(crate) slot: u32,
    pub(crate) serial: u64,
}

impl RawFmrLease {
    pub(crate) fn unpooled(mapping: FmrMapping) -> Self {
        Self {
            mapping,
            slot: 0,
            serial: 0,
        }
    }

    /// What the callback of a map is told.
    #[inline]
    fn of(outcome: &OpResult) -> Result<Self> {
        outcome.and_then(|grant| grant.ok_or(EIO))
    }
}

#[pin_data]
pub(crate) struct FmrInner {
    node: Arc<Node>,
    shared: Arc<FmrShared>,
    /// `None` during a map or an unmap, and after the release.
    #[pin]
    mr: SpinLockIrq<Option<KBox<FmrMr>>>,
}

/// An FMR's window for the length of a call.
struct Taken<'a> {
    fmr: &'a FmrInner,
    mr: Option<KBox<FmrMr>>,
    _guard: ActiveGuard<'a>,
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        if let Some(mr) = self.mr.take() {
            *self.fmr.mr.lock() = Some(mr);
        }
    }
}

impl FmrInner {
    fn take(&self) -> Result<Taken<'_>> {
        let guard = self.node.enter()?;
        let mr = self.mr.lock().take().ok_or(EBUSY)?;
        Ok(Taken {
            fmr: self,
            mr: Some(mr),
            _guard: guard,
        })
    }

    fn take_mapped(&self) -> Result<Taken<'_>> {
        let taken = self.take().or_else(|error| match error == ENODEV {
            true => self.shared.check_leaks().and(Err(error)),
            false => Err(error),
        })?;
        if !taken.mr.as_deref().is_some_and(FmrMr::is_mapped) {
            return Err(log_err!(EINVAL, "{} is not mapped", &*self.node));
        }
        Ok(taken)
    }

    pub(crate) fn map(&self, request: MapRequest<'_>) -> Result<FmrMapping> {
        self.node.may_wait()?;
        self.take()?.mr.as_mut().ok_or(EBUSY)?.map(request)
    }

    pub(crate) fn unmap(&self) -> Result {
        self.node.may_wait()?;
        let taken = &mut [self.take_mapped()?];
        FmrMr::unmap_all(taken, |taken| taken.mr.as_deref_mut())
    }

    /// Any context. `done` is called just if this succeeds.
    #[inline]
    pub(crate) fn map_async(
        self: &Arc<Self>,
        request: MapRequest<'_>,
        done: impl FnOnce(Result<RawFmrLease>) + Send + 'static,
    ) -> Result {
        let (mut mr, guard) = self.prepare(Some(request))?;
        mr.op.set_callback(|outcome| done(RawFmrLease::of(outcome)));
        self.start(mr, guard);
        Ok(())
    }

    /// Any context. `done` is called just if this succeeds.
    #[inline]
    pub(crate) fn unmap_async(
        self: &Arc<Self>,
        done: impl FnOnce(Result) + Send + 'static,
    ) -> Result {
        let (mut mr, guard) = self.prepare(None)?;
        mr.op.set_callback(|outcome| done(outcome.map(drop)));
        self.start(mr, guard);
        Ok(())
    }

    /// Takes the window, with the goal of mapping `request` or else of unmapping.
    #[inline(never)]
    fn prepare(&self, request: Option<MapRequest<'_>>) -> Result<(KBox<FmrMr>, ActiveGuard<'_>)> {
        let mut taken = match request {
            Some(_) => self.take(),
            None => self.take_mapped(),
        }?;
        let guard = self.shared.ops.enter()?;
        let mr = taken.mr.as_mut().ok_or(EBUSY)?;
        match request {
            Some(request) => mr.want_map(request)?,
            None => mr.want_unmap(),
        }
        Ok((taken.mr.take().ok_or(EBUSY)?, guard))
    }

    #[inline(never)]
    fn start(self: &Arc<Self>, mr: KBox<FmrMr>, guard: ActiveGuard<'_>) {
        AsyncOps::start(mr, self.clone(), guard);
    }

    pub(crate) fn unmap_all<'a>(fmrs: impl Iterator<Item = Result<&'a Self>>) -> Result {
        let mut batch = KVVec::<Taken<'_>>::new();
        for fmr in fmrs {
            let fmr = fmr?;
            fmr.node.may_wait()?;
            let first = batch.first().map_or(fmr, |taken| taken.fmr);
            if !Arc::ptr_eq(&first.shared.domain, &fmr.shared.domain) {
                return Err(log_err!(EINVAL, "a batch of FMRs spans two domains"));
            }
            let _no_io = NoIo::new();
            batch.push(fmr.take_mapped()?, GFP_KERNEL)?;
        }
        FmrMr::unmap_all(&mut batch, |taken| taken.mr.as_deref_mut())
    }
}

impl FmrMrOwner for FmrInner {
    fn put_back(&self, mr: KBox<FmrMr>) -> OpResult {
        let outcome = mr.outcome.map(|()| mr.mapping());
        *self.mr.lock() = Some(mr);
        Ok(outcome?.map(RawFmrLease::unpooled))
    }
}

impl Resource for FmrInner {
    fn kind() -> Kind {
        kinds::FMR
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn try_close(&self) -> bool {
        let mr = self.mr.lock();
        mr.as_deref().is_some_and(|mr| !mr.is_mapped()) && self.node.active().try_close()
    }

    fn release(&self) {
        self.shared.queue.run_lent();
        self.shared.ops.close(|| {
            let mr = self.mr.lock().take();
            drop(mr);
        });
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shared.describe(f)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.shared.report(report);
    }
}

/// One MR that maps whole pages at an address of the caller's choice.
///
/// A map or unmap that overlaps another on the same FMR fails with `EBUSY`. Tearing the FMR down
/// kills its key. `ENOTRECOVERABLE` means that the device failed both to invalidate a key and to
/// destroy its MR: the key may live on, and its pages are never freed.
///
/// The `_async` forms work in any context but NMI, and the others sleep. If one returns `Ok`, its
/// `done` is called exactly once, by the end of the FMR's teardown at the latest, and otherwise
/// never. `done` runs in a callback thread of the client's, or in the teardown. It may sleep, may
/// use the FMR again, and may capture up to 128 bytes.
#[derive(Clone)]
pub struct Fmr(pub(crate) Handle<FmrInner>);

impl_destroy!(Fmr);

impl Fmr {
    /// Starts on an FMR in `domain`, for 64 of the CPU's pages and for local reads only.
    pub fn builder(domain: &Domain) -> FmrBuilder<'_> {
        FmrBuilder::new(domain.0.arc())
    }

    /// Maps `pages` at `address`, in place of any earlier mapping, whose key dies first.
    ///
    /// Fails with `E2BIG` for too many pages, `EINVAL` for another page size or an address that is
    /// misaligned or wraps, and `EXDEV` while the pages are mapped on another adapter. These leave
    /// the earlier mapping as it is. After a failure of the device the FMR may be unmapped, but is
    /// still usable.
    pub fn map(&self, pages: &FmrPages, address: u64) -> Result<FmrMapping> {
        self.0.map(MapRequest::owned(pages, address))
    }

    /// Like [`Fmr::map`], for the DMA addresses of pages. `EINVAL` if none, or one is misaligned.
    ///
    /// # Safety
    ///
    /// The pages stay DMA-mapped on the FMR's device, and no reference to their bytes conflicts
    /// with the FMR's rights, until the key is dead.
    pub unsafe fn map_addresses(&self, pages: &[u64], address: u64) -> Result<FmrMapping> {
        // SAFETY: By this function's contract.
        self.0.map(unsafe { MapRequest::raw(pages, address) })
    }

    /// Starts [`Fmr::map`]. `done` gets the mapping, whose keys work by then, or the error.
    pub fn map_async(
        &self,
        pages: &FmrPages,
        address: u64,
        done: impl FnOnce(Result<FmrMapping>) + Send + 'static,
    ) -> Result {
        let done = |grant: Result<RawFmrLease>| done(grant.map(|grant| grant.mapping));
        self.0
            .arc()
            .map_async(MapRequest::owned(pages, address), done)
    }

    /// Starts [`Fmr::map_addresses`], and copies `pages`.
    ///
    /// # Safety
    ///
    /// As for [`Fmr::map_addresses`], from this call on.
    pub unsafe fn map_addresses_async(
        &self,
        pages: &[u64],
        address: u64,
        done: impl FnOnce(Result<FmrMapping>) + Send + 'static,
    ) -> Result {
        // SAFETY: The caller keeps the pages until the key is dead.
        let request = unsafe { MapRequest::raw(pages, address) };
        let done = |grant: Result<RawFmrLease>| done(grant.map(|grant| grant.mapping));
        self.0.arc().map_async(request, done)
    }

    /// Kills the key. Fails with `EINVAL` if nothing is mapped.
    pub fn unmap(&self) -> Result {
        self.0.unmap()
    }

    /// Starts [`Fmr::unmap`]. `done` gets `Ok` once the key is dead, or `ENOTRECOVERABLE`.
    pub fn unmap_async(&self, done: impl FnOnce(Result) + Send + 'static) -> Result {
        self.0.arc().unmap_async(done)
    }

    /// Kills the keys of FMRs of one domain with one doorbell.
    ///
    /// Unmaps none if one is not mapped or of another domain (`EINVAL`), or named twice (`EBUSY`).
    pub fn unmap_all<'a>(fmrs: impl IntoIterator<Item = &'a Self>) -> Result {
        FmrInner::unmap_all(fmrs.into_iter().map(|fmr| Ok(&*fmr.0)))
    }
}
