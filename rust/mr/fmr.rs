// SPDX-License-Identifier: GPL-2.0

//! FMRs: MRs whose keys are valid as soon as the map call returns.
//!
//! Linux has no FMR verb, so a map posts `IB_WR_REG_MR` on a [`RegQp`](super::reg_qp::RegQp) and
//! waits for the completion. The entry points are [`Fmr`] and [`FmrPool`](pool::FmrPool). Both map
//! either [`FmrPages`] or the caller's own DMA addresses.
//!
//! The hardware state is in an [`FmrMr`]. An operation moves that out of its FMR or pool and puts
//! it back at the end, so it has exclusive access without holding a lock.
//!
//! Lock order: a pool's `releasing`, its `state`, and then the `lists` of [`AsyncOps`]. No work
//! request is submitted under those spinlocks. No lock is taken under the mutex of an [`FmrPages`].

pub(crate) mod builder;
mod mr;
pub(crate) mod pages;
pub(crate) mod pool;
pub(crate) mod request;

use crate::{
    object::{impl_destroy, Handle, Kind, Node, Resource},
    sys::{log_err, NoIo},
    verbs::{kinds, Domain, Remote},
};
use builder::FmrBuilder;
use kernel::{
    fmt,
    prelude::*,
    sync::{Arc, SpinLockIrq},
    types::ScopeGuard,
};
use mr::{AsyncOps, FmrMr, FmrMrOwner, FmrShared, OpCallback, OpResult};
use pages::FmrPages;
use request::MapRequest;

/// The address range and the keys of an FMR's mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FmrMapping {
    /// The I/O address of the first byte.
    pub address: u64,
    /// The length in bytes.
    pub size: u64,
    /// The local key.
    pub lkey: u32,
    /// The remote key.
    pub rkey: u32,
}

impl FmrMapping {
    /// Returns the address and the rkey to send to a peer.
    pub fn remote(&self) -> Remote {
        let (address, rkey) = (self.address, self.rkey);
        Remote { address, rkey }
    }
}

/// Identifies a lease in its pool. The default, with serial 0, matches no lease.
#[derive(Clone, Copy, Default)]
pub(crate) struct FmrLeaseId {
    pub(crate) slot: u32,
    pub(crate) serial: u64,
}

/// The result of a map. Dropping it releases nothing.
#[derive(Clone, Copy)]
pub(crate) struct RawFmrLease {
    pub(crate) mapping: FmrMapping,
    pub(crate) id: FmrLeaseId,
}

impl RawFmrLease {
    fn unpooled(mapping: FmrMapping) -> Self {
        let id = FmrLeaseId::default();
        Self { mapping, id }
    }

    /// Converts the result of a map, which has a lease if it succeeded.
    #[inline]
    fn from_result(result: &OpResult) -> Result<Self> {
        result.and_then(|lease| lease.ok_or(EIO))
    }
}

/// The tree object behind an [`Fmr`].
#[pin_data]
pub(crate) struct FmrInner {
    node: Arc<Node>,
    shared: Arc<FmrShared>,
    /// `None` during a map or an unmap, and after [`Resource::release`].
    #[pin]
    mr: SpinLockIrq<Option<KBox<FmrMr>>>,
}

impl FmrInner {
    /// Takes the MR out, with an active reference, until the result is dropped.
    fn take(&self) -> Result<ScopeGuard<KBox<FmrMr>, impl FnOnce(KBox<FmrMr>) + '_>> {
        let active = self.node.enter()?;
        let mr = self.mr.lock().take().ok_or(EBUSY)?;
        Ok(ScopeGuard::new_with_data(mr, move |mr| {
            *self.mr.lock() = Some(mr);
            drop(active);
        }))
    }

    /// [`FmrInner::take`] for an unmap.
    fn take_mapped(&self) -> Result<ScopeGuard<KBox<FmrMr>, impl FnOnce(KBox<FmrMr>) + '_>> {
        let mr = match self.take() {
            // `ENODEV` would tell the caller that the teardown revokes the key.
            Err(error) if error == ENODEV => self.shared.check_leaks().and(Err(error)),
            taken => taken,
        }?;
        if !mr.is_mapped() {
            return Err(log_err!(EINVAL, "{} is not mapped", &*self.node));
        }
        Ok(mr)
    }

    pub(crate) fn map(&self, request: MapRequest<'_>) -> Result<RawFmrLease> {
        self.node.check_may_wait()?;
        let mut mr = self.take()?;
        mr.prepare_map(request)?;
        mr.run()?;
        mr.mapping().map(RawFmrLease::unpooled).ok_or(EIO)
    }

    pub(crate) fn unmap(&self) -> Result {
        self.node.check_may_wait()?;
        FmrMr::unmap_all(&mut [self.take_mapped()?])
    }

    pub(crate) fn unmap_all<'a>(fmrs: impl Iterator<Item = Result<&'a Self>>) -> Result {
        let mut mrs = KVVec::new();
        let mut domain = None;
        for fmr in fmrs {
            let fmr = fmr?;
            fmr.node.check_may_wait()?;
            if !Arc::ptr_eq(domain.get_or_insert(&fmr.shared.domain), &fmr.shared.domain) {
                return Err(log_err!(EINVAL, "a batch of FMRs spans two domains"));
            }
            let _no_io = NoIo::new();
            mrs.push(fmr.take_mapped()?, GFP_KERNEL)?;
        }
        FmrMr::unmap_all(&mut mrs)
    }

    /// Any context. `done` is called if and only if this succeeds.
    #[inline]
    pub(crate) fn map_async(
        self: &Arc<Self>,
        request: MapRequest<'_>,
        done: impl FnOnce(Result<RawFmrLease>) + Send + 'static,
    ) -> Result {
        let done = |result: &OpResult| done(RawFmrLease::from_result(result));
        self.start_map(request, &mut Some(done))
    }

    /// Any context. `done` is called if and only if this succeeds.
    #[inline]
    pub(crate) fn unmap_async(
        self: &Arc<Self>,
        done: impl FnOnce(Result) + Send + 'static,
    ) -> Result {
        self.start_unmap(&mut Some(|result: &OpResult| done(result.map(drop))))
    }

    #[inline(never)]
    fn start_map(self: &Arc<Self>, request: MapRequest<'_>, done: &mut dyn OpCallback) -> Result {
        let mut mr = self.take()?;
        let guard = self.shared.ops.enter()?;
        mr.prepare_map(request)?;
        done.attach(&mut mr);
        AsyncOps::start(mr.dismiss(), self.clone(), guard, None);
        Ok(())
    }

    #[inline(never)]
    fn start_unmap(self: &Arc<Self>, done: &mut dyn OpCallback) -> Result {
        let mut mr = self.take_mapped()?;
        let guard = self.shared.ops.enter()?;
        mr.prepare_unmap();
        done.attach(&mut mr);
        AsyncOps::start(mr.dismiss(), self.clone(), guard, None);
        Ok(())
    }
}

impl FmrMrOwner for FmrInner {
    fn put_back(&self, mr: KBox<FmrMr>) -> OpResult {
        let mapping = mr.result.map(|()| mr.mapping());
        *self.mr.lock() = Some(mr);
        Ok(mapping?.map(RawFmrLease::unpooled))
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
        self.shared.close(|| {
            // Deregistering sleeps, so the lock must be dropped first.
            let mr = self.mr.lock().take();
            drop(mr);
        });
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shared.describe(f)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.shared.counters(report);
    }
}

/// An MR that maps whole pages at an I/O address that the caller chooses.
///
/// A key is *revoked* once it has been invalidated or its MR has been deregistered. Unmapping,
/// mapping again and tearing the FMR down each revoke the current key. `ENOTRECOVERABLE` means that
/// the device failed both to invalidate the key and to deregister the MR: the key may still be
/// valid, and its [`FmrPages`] are never freed.
///
/// An FMR does one map or unmap at a time. A call that overlaps another fails with `EBUSY`.
///
/// The `_async` methods work in any context but NMI, and the others sleep. If an `_async` method
/// returns `Ok`, it calls `done` exactly once, at the latest during the FMR's teardown. Otherwise
/// it never calls `done`. `done` runs in one of the client's callback threads, or in the teardown.
/// It may sleep and use the FMR again, and may capture up to 128 bytes.
///
/// # Examples
///
/// Map two pages at an I/O address of the ULP's choice, for the peer to write:
///
/// ```
/// # let (domain, queue) = (&rig.domain, loopback(rig)?);
/// use kernel::page::PAGE_SIZE;
///
/// let fmr = Fmr::builder(domain).local_write().remote_write().build()?;
/// let pages = FmrPages::new(2, PAGE_SIZE as u32)?;
/// let mapping = fmr.map(&pages, 0x10_0000)?;
/// assert_eq!(mapping.address, 0x10_0000);
///
/// // The peer is sent `mapping.remote()`, and writes "ping" there.
/// # rdma_write(&queue, mapping.remote(), b"ping")?;
///
/// fmr.unmap()?;
/// let mut header = [0; 4];
/// pages.read(0, &mut header)?;
/// assert_eq!(&header, b"ping");
/// ```
#[derive(Clone)]
pub struct Fmr(pub(crate) Handle<FmrInner>);

impl_destroy!(Fmr);

impl Fmr {
    /// Returns a builder for an FMR in `domain`.
    ///
    /// By default, the FMR maps up to 64 pages of `PAGE_SIZE` and allows only local reads.
    pub fn builder(domain: &Domain) -> FmrBuilder<'_> {
        FmrBuilder::new(domain.0.arc())
    }

    /// Maps `pages` at `address`. If the FMR is mapped already, its old key is revoked first.
    ///
    /// These errors leave the old mapping as it is:
    ///
    /// - `E2BIG`: there are too many pages.
    /// - `EINVAL`: the page size is not the FMR's, `address` is misaligned, or the range wraps.
    /// - `EXDEV`: the pages are mapped on another device.
    ///
    /// After a device error the FMR may be unmapped, but it is still usable.
    pub fn map(&self, pages: &FmrPages, address: u64) -> Result<FmrMapping> {
        Ok(self.0.map(MapRequest::owned(pages, address))?.mapping)
    }

    /// Like [`Fmr::map`], but takes the DMA address of each page.
    ///
    /// Also fails with `EINVAL` if `pages` is empty or has a misaligned address.
    ///
    /// # Safety
    ///
    /// Until the key is revoked, the pages must stay DMA-mapped on the FMR's device, and no Rust
    /// reference to their bytes may conflict with the FMR's access rights.
    pub unsafe fn map_addresses(&self, pages: &[u64], address: u64) -> Result<FmrMapping> {
        // SAFETY: The caller keeps the pages DMA-mapped, without a conflicting reference, until the
        // key is revoked.
        let request = unsafe { MapRequest::raw(pages, address) };
        Ok(self.0.map(request)?.mapping)
    }

    /// Starts [`Fmr::map`]. `done` gets the mapping, whose keys are valid by then, or the error.
    pub fn map_async(
        &self,
        pages: &FmrPages,
        address: u64,
        done: impl FnOnce(Result<FmrMapping>) + Send + 'static,
    ) -> Result {
        let request = MapRequest::owned(pages, address);
        let done = |lease: Result<RawFmrLease>| done(lease.map(|lease| lease.mapping));
        self.0.arc().map_async(request, done)
    }

    /// Starts [`Fmr::map_addresses`]. The list `pages` is copied before this returns.
    ///
    /// # Safety
    ///
    /// The requirements of [`Fmr::map_addresses`] apply from this call on.
    pub unsafe fn map_addresses_async(
        &self,
        pages: &[u64],
        address: u64,
        done: impl FnOnce(Result<FmrMapping>) + Send + 'static,
    ) -> Result {
        // SAFETY: The caller keeps the pages DMA-mapped, without a conflicting reference, until the
        // key is revoked.
        let request = unsafe { MapRequest::raw(pages, address) };
        let done = |lease: Result<RawFmrLease>| done(lease.map(|lease| lease.mapping));
        self.0.arc().map_async(request, done)
    }

    /// Revokes the key. Fails with `EINVAL` if the FMR is not mapped.
    pub fn unmap(&self) -> Result {
        self.0.unmap()
    }

    /// Starts [`Fmr::unmap`]. `done` gets `Ok` once the key is revoked, or `ENOTRECOVERABLE`.
    pub fn unmap_async(&self, done: impl FnOnce(Result) + Send + 'static) -> Result {
        self.0.arc().unmap_async(done)
    }

    /// Revokes the keys of several FMRs of one domain, with one doorbell.
    ///
    /// Fails with `EINVAL` if an FMR is not mapped or is in another domain, and with `EBUSY` if one
    /// is listed twice. No FMR is unmapped then.
    pub fn unmap_all<'a>(fmrs: impl IntoIterator<Item = &'a Self>) -> Result {
        FmrInner::unmap_all(fmrs.into_iter().map(|fmr| Ok(&*fmr.0)))
    }
}
