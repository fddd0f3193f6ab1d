// SPDX-License-Identifier: GPL-2.0

//! The Rust API of FMR pools: [`FmrPool`] and [`FmrLease`].
//!
//! A released FMR may stay mapped, and is then looked up by its pages. So the pool is built on the
//! keyed cache engine, [`SlotTable`](crate::mr::slots::SlotTable), and not on the free list.
//!
//! [`inner`] has the tree object, which the C API shares, and [`state`] what its spinlock protects.

mod batches;
pub(crate) mod builder;
mod inner;
mod state;

pub(crate) use inner::FmrPoolInner;

use super::{builder::FmrBuilder, pages::FmrPages, request::MapRequest, FmrMapping, RawFmrLease};
use crate::object::{impl_destroy, Handle};
use builder::FmrPoolBuilder;
use core::{mem, ops::Deref};
use kernel::prelude::*;

/// A pool of FMRs, which gives out an [`FmrLease`] for each mapping.
///
/// Releasing a lease revokes its key, unless the pool is *lazy*. A pool is lazy if it has a cache,
/// a dirty watermark or an age limit, or if it allows no remote access. A released key then stays
/// valid until the watermark or the age limit is reached, the pool runs out of FMRs or is torn
/// down, or [`FmrPool::flush`] is called. In either case, the pool keeps the [`FmrPages`] until the
/// key is revoked.
///
/// The `_async` methods work like those of an [`Fmr`](crate::Fmr). But if there is nothing to wait
/// for, they call `done` before they return, in the caller's context.
///
/// # Examples
///
/// A pool of one FMR serves one mapping at a time, each with a new key:
///
/// ```
/// # let domain = &rig.domain;
/// use kernel::page::PAGE_SIZE;
///
/// let fmr = Fmr::builder(domain).max_pages(4).remote_read();
/// let pool = FmrPool::builder(fmr).size(1).build()?;
/// let pages = FmrPages::new(4, PAGE_SIZE as u32)?;
///
/// let lease = pool.map(&pages, 0x10_0000)?;
/// let old_rkey = lease.rkey;
/// assert_eq!(pool.map(&pages, 0x20_0000).err(), Some(EAGAIN));
///
/// // This returns when the rkey is invalid.
/// lease.release()?;
/// assert!(pool.map(&pages, 0x20_0000)?.rkey != old_rkey);
/// ```
#[derive(Clone)]
pub struct FmrPool(pub(crate) Handle<FmrPoolInner>);

impl_destroy!(FmrPool);

impl FmrPool {
    /// Returns a builder for a pool of FMRs with the settings of `fmr`.
    ///
    /// By default, the pool has up to 256 FMRs, and a release revokes a remote key at once.
    pub fn builder(fmr: FmrBuilder<'_>) -> FmrPoolBuilder<'_> {
        FmrPoolBuilder::new(fmr)
    }

    /// Maps `pages` at `address`. With a cache, it shares such a mapping if one exists. Sleeps.
    ///
    /// Fails like [`Fmr::map`](crate::Fmr::map), or with `EAGAIN` while every FMR is leased.
    #[inline]
    pub fn map(&self, pages: &FmrPages, address: u64) -> Result<FmrLease> {
        self.lease(MapRequest::owned(pages, address))
    }

    /// Like [`FmrPool::map`], but takes the DMA address of each page.
    ///
    /// # Safety
    ///
    /// The requirements of [`Fmr::map_addresses`](crate::Fmr::map_addresses) apply until the key is
    /// revoked. If the lease is dropped, or the pool is lazy, the key outlives the lease: it is
    /// known to be revoked only once a flush has succeeded.
    #[inline]
    pub unsafe fn map_addresses(&self, pages: &[u64], address: u64) -> Result<FmrLease> {
        // SAFETY: The caller keeps the pages DMA-mapped, without a conflicting reference, until the
        // key is revoked.
        self.lease(unsafe { MapRequest::raw(pages, address) })
    }

    /// Starts [`FmrPool::map`]. `done` gets the lease or the error. Any context but NMI.
    ///
    /// It also fails with `EAGAIN` if the only FMRs that are not leased are being invalidated.
    pub fn map_async(
        &self,
        pages: &FmrPages,
        address: u64,
        done: impl FnOnce(Result<FmrLease>) + Send + 'static,
    ) -> Result {
        self.lease_async(MapRequest::owned(pages, address), done)
    }

    /// Starts [`FmrPool::map_addresses`]. Any context but NMI.
    ///
    /// The list `pages` is copied before this returns.
    ///
    /// # Safety
    ///
    /// The requirements of [`FmrPool::map_addresses`] apply from this call on.
    pub unsafe fn map_addresses_async(
        &self,
        pages: &[u64],
        address: u64,
        done: impl FnOnce(Result<FmrLease>) + Send + 'static,
    ) -> Result {
        // SAFETY: The caller keeps the pages DMA-mapped, without a conflicting reference, until the
        // key is revoked.
        self.lease_async(unsafe { MapRequest::raw(pages, address) }, done)
    }

    #[inline]
    fn lease(&self, request: MapRequest<'_>) -> Result<FmrLease> {
        let raw = self.0.arc().map(request)?;
        let pool = self.0.clone();
        Ok(FmrLease { pool, raw })
    }

    #[inline]
    fn lease_async(
        &self,
        request: MapRequest<'_>,
        done: impl FnOnce(Result<FmrLease>) + Send + 'static,
    ) -> Result {
        let pool = self.0.clone();
        let done = |raw: Result<RawFmrLease>| done(raw.map(|raw| FmrLease { pool, raw }));
        self.0.arc().map_async(request, done)
    }

    /// Revokes every key that has no lease left, and waits for revocations in progress. Sleeps.
    ///
    /// Fails with `ENOTRECOVERABLE` if the pool has ever failed to revoke a key, or with `ENODEV`.
    pub fn flush(&self) -> Result {
        self.0.arc().flush()
    }
}

/// One use of a mapping from an [`FmrPool`]. It holds a handle to the pool.
///
/// Dropping it releases the lease, in any context but NMI. Unless the pool is lazy, that starts the
/// invalidation at once, but does not wait for it.
pub struct FmrLease {
    pool: Handle<FmrPoolInner>,
    /// A release resets its ID, so that the drop does not release it again.
    raw: RawFmrLease,
}

impl FmrLease {
    /// Releases the lease. Unless the pool is lazy, it sleeps until the key is revoked.
    ///
    /// It also works during and after the pool's teardown. Fails with `ENOTRECOVERABLE` if the key
    /// cannot be revoked. In a context where it cannot wait, it does what a drop does, and fails
    /// with `EDEADLK`.
    pub fn release(mut self) -> Result {
        self.pool.arc().release_sync(mem::take(&mut self.raw.id))
    }

    /// Starts [`FmrLease::release`], and passes its result to `done`. Any context but NMI.
    pub fn release_async(mut self, done: impl FnOnce(Result) + Send + 'static) {
        let id = mem::take(&mut self.raw.id);
        // This fails only for a lease that the pool does not have.
        let _ = self.pool.arc().release_async(id, done);
    }
}

impl Deref for FmrLease {
    type Target = FmrMapping;

    #[inline]
    fn deref(&self) -> &FmrMapping {
        &self.raw.mapping
    }
}

impl Drop for FmrLease {
    #[inline]
    fn drop(&mut self) {
        if self.raw.id.serial != 0 {
            // This fails only for a lease that the pool does not have.
            let _ = self.pool.arc().release_nowait(self.raw.id);
        }
    }
}
