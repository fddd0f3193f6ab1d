// SPDX-License-Identifier: GPL-2.0

//! FMR pools and their leases. A release kills the key at once, or in a lazy pool with the next
//! flush.
//!
//! An idle FMR may still be mapped, and is then found by its pages. So the pool is built on the
//! keyed cache engine, [`Slots`](crate::mr::slots::Slots), and not on the free list.

mod batches;
pub(crate) mod builder;
mod inner;
mod state;

pub(crate) use inner::FmrPoolInner;

use super::{builder::FmrBuilder, pages::FmrPages, request::MapRequest, FmrMapping, RawFmrLease};
use crate::object::{impl_destroy, Handle};
use builder::FmrPoolBuilder;
use core::{mem::ManuallyDrop, ops::Deref};
use kernel::prelude::*;

/// FMRs for any number of mappings at a time.
///
/// Ending a lease kills its remote key, unless the pool is *lazy*: one with a cache, a dirty
/// watermark or an age limit, or without remote rights. There a released key works until the
/// watermark or the age is reached, the pool runs out or is torn down, or [`FmrPool::flush`] is
/// called. Either way the pool keeps the pages until the key is dead.
///
/// The `_async` forms are like those of an [`Fmr`](crate::Fmr), but with nothing to wait for they
/// call `done` before they return, in the caller's context.
#[derive(Clone)]
pub struct FmrPool(pub(crate) Handle<FmrPoolInner>);

impl_destroy!(FmrPool);

impl FmrPool {
    /// Starts on a pool of up to 256 FMRs like `fmr`, whose remote keys die with their leases.
    pub fn builder(fmr: FmrBuilder<'_>) -> FmrPoolBuilder<'_> {
        FmrPoolBuilder::new(fmr)
    }

    /// Maps `pages` at `address`, or with a cache shares the mapping that they have there. Sleeps.
    ///
    /// Fails like [`Fmr::map`](crate::Fmr::map), or with `EAGAIN` while every FMR is leased.
    #[inline]
    pub fn map(&self, pages: &FmrPages, address: u64) -> Result<FmrLease> {
        self.lease(MapRequest::owned(pages, address))
    }

    /// Like [`FmrPool::map`], for the DMA addresses of pages.
    ///
    /// # Safety
    ///
    /// As for [`Fmr::map_addresses`](crate::Fmr::map_addresses). The key outlives a lease that is
    /// dropped, and any lease of a lazy pool, until the next flush.
    #[inline]
    pub unsafe fn map_addresses(&self, pages: &[u64], address: u64) -> Result<FmrLease> {
        // SAFETY: The caller keeps the pages mapped until their key is dead.
        self.lease(unsafe { MapRequest::raw(pages, address) })
    }

    /// Starts [`FmrPool::map`]. `done` gets the lease or the error. Any context but NMI.
    ///
    /// `EAGAIN` also means that the only FMRs left are still being invalidated.
    pub fn map_async(
        &self,
        pages: &FmrPages,
        address: u64,
        done: impl FnOnce(Result<FmrLease>) + Send + 'static,
    ) -> Result {
        self.lease_async(MapRequest::owned(pages, address), done)
    }

    /// Starts [`FmrPool::map_addresses`], and copies `pages`. Any context but NMI.
    ///
    /// # Safety
    ///
    /// As for [`FmrPool::map_addresses`], from this call on.
    pub unsafe fn map_addresses_async(
        &self,
        pages: &[u64],
        address: u64,
        done: impl FnOnce(Result<FmrLease>) + Send + 'static,
    ) -> Result {
        // SAFETY: The caller keeps the pages until the key is dead.
        self.lease_async(unsafe { MapRequest::raw(pages, address) }, done)
    }

    #[inline]
    fn lease(&self, request: MapRequest<'_>) -> Result<FmrLease> {
        let grant = self.0.arc().map(request)?;
        let pool = self.0.clone();
        Ok(FmrLease { pool, grant })
    }

    #[inline]
    fn lease_async(
        &self,
        request: MapRequest<'_>,
        done: impl FnOnce(Result<FmrLease>) + Send + 'static,
    ) -> Result {
        let pool = self.0.clone();
        let done = |grant: Result<RawFmrLease>| done(grant.map(|grant| FmrLease { pool, grant }));
        self.0.arc().map_async(request, done)
    }

    /// Kills every key that has no lease left, or waits for that. Sleeps.
    ///
    /// Fails with `ENOTRECOVERABLE` if any key of the pool could never be killed, or with `ENODEV`.
    pub fn flush(&self) -> Result {
        self.0.arc().flush()
    }
}

/// One use of a pool's mapping. It holds the pool.
///
/// It may be dropped in any context but NMI. Unless the pool is lazy, that starts the invalidation
/// at once, and does not wait for it.
pub struct FmrLease {
    pool: Handle<FmrPoolInner>,
    grant: RawFmrLease,
}

impl FmrLease {
    /// Ends the lease. Unless the pool is lazy, it sleeps until the key is dead.
    ///
    /// It works during and after the pool's teardown, and fails with `ENOTRECOVERABLE`. Where it
    /// cannot wait it does what a drop does, and fails with `EDEADLK`.
    pub fn release(self) -> Result {
        let (pool, grant) = self.into_parts();
        pool.arc().release_grant(grant.slot, grant.serial)
    }

    /// Starts [`FmrLease::release`], whose result `done` gets. Any context but NMI.
    pub fn release_async(self, done: impl FnOnce(Result) + Send + 'static) {
        let (pool, grant) = self.into_parts();
        // The grant is this pool's, and is released only here.
        let _ = pool.arc().release_async(grant.slot, grant.serial, done);
    }

    #[inline]
    fn into_parts(self) -> (Handle<FmrPoolInner>, RawFmrLease) {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped or used again, so the handle moves.
        (unsafe { core::ptr::read(&this.pool) }, this.grant)
    }
}

impl Deref for FmrLease {
    type Target = FmrMapping;

    #[inline]
    fn deref(&self) -> &FmrMapping {
        &self.grant.mapping
    }
}

impl Drop for FmrLease {
    #[inline]
    fn drop(&mut self) {
        let (pool, grant) = (self.pool.arc(), &self.grant);
        // The grant is this pool's, and is released only here.
        let _ = pool.drop_grant(grant.slot, grant.serial);
    }
}
