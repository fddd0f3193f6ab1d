// SPDX-License-Identifier: GPL-2.0

//! Owners and leases, as ULPs in Rust see them.

use super::{owner::CacheOwnerInner, state::RawLease, Cache, CacheRange};
use crate::{
    mr::{
        access::Permissions,
        extent::Extent,
        transfers::{Registered, RegisteredView, SealedView},
    },
    object::{impl_destroy, Handle, Unsealed},
    sys::inline_fn::InlineFn,
};
use core::mem::ManuallyDrop;
use kernel::{prelude::*, sync::Arc};

/// A connection's or a socket's share in a [`Cache`]. Tearing it down releases all its leases,
/// and kills all its remote keys.
///
/// Leases hold it only during a transfer, and make
/// [`Destroy::try_destroy`](crate::Destroy::try_destroy) fail.
#[derive(Clone)]
pub struct CacheOwner(pub(crate) Handle<CacheOwnerInner>);

impl_destroy!(CacheOwner);

impl CacheOwner {
    /// Makes an owner without leases. Sleeps.
    pub fn new(cache: &Cache) -> Result<Self> {
        CacheOwnerInner::create(cache.0.arc()).map(Self)
    }

    /// Leases a cached registration of `range`, or makes one. Sleeps.
    ///
    /// Fails as [`RegionBuilder::user`](crate::RegionBuilder::user) does, with `E2BIG` also past the
    /// cache's limit, and with `ENOSPC` while leases fill the cache.
    #[inline]
    pub fn lease(&self, range: CacheRange, permissions: Permissions) -> Result<CacheLease> {
        self.0.lease(range, permissions.flags(), |grant| {
            self.wrap(grant, permissions)
        })
    }

    /// Gives one more lease on an entry that this owner has one on, and that would be a hit.
    ///
    /// Fails with `ENOENT` if there is none, or it is stale. Does not sleep.
    pub fn find(&self, range: CacheRange, permissions: Permissions) -> Result<CacheLease> {
        let grant = self.0.find(range, permissions.flags())?;
        Ok(self.wrap(grant, permissions))
    }

    #[inline]
    fn wrap(&self, grant: RawLease, permissions: Permissions) -> CacheLease {
        let owner = self.0.arc().clone();
        CacheLease {
            owner,
            grant,
            permissions,
        }
    }
}

/// One use of a cache's entry.
///
/// Dropping it, in any context but NMI, releases it. A remote key's invalidation then starts at
/// once, and the memory stays pinned and mapped until that ends. To know when the peer is shut out,
/// use [`CacheLease::release`] or [`CacheLease::release_async`].
///
/// # Invariants
///
/// Until the owner is released, this is one of the leases that it counts.
pub struct CacheLease {
    owner: Arc<CacheOwnerInner>,
    grant: RawLease,
    permissions: Permissions,
}

impl CacheLease {
    /// The bytes that were asked for, and keys that have at least those. Any context.
    #[inline]
    pub fn extent(&self) -> Extent {
        self.grant.extent
    }

    /// Whether the entry was flushed, its memory may have been remapped, or the owner is going.
    ///
    /// While the owner lives, the keys still lead to the pages that they had. Any context.
    pub fn is_stale(&self) -> bool {
        self.owner.is_stale(self.grant.slot, self.grant.serial)
    }

    /// Releases the lease. On success its remote key is dead, unless another lease of the same
    /// owner has it, or the cache is [lazy](crate::CacheBuilder::lazy_remote).
    ///
    /// Sleeps with remote permissions, in a cache that is not lazy. Fails with `ENOTRECOVERABLE` if
    /// the device will not kill the key; the memory then stays pinned and mapped for good. Where it
    /// cannot wait it does what a drop does, and fails with `EDEADLK`.
    #[inline]
    pub fn release(self) -> Result {
        let (owner, RawLease { slot, serial, .. }) = self.into_parts();
        match owner.give_back(slot, serial) {
            true => Ok(()),
            false => owner.revoke(slot, serial),
        }
    }

    /// Like [`CacheLease::release`], in any context but NMI. It allocates nothing.
    ///
    /// `done` gets the outcome: within this call if there is nothing to wait for, and otherwise in
    /// a thread that may sleep, before the owner is released. It may capture up to 192 bytes.
    pub fn release_async(self, done: impl FnOnce(Result) + Send + 'static) {
        let mut place = InlineFn::empty();
        place.put(move |outcome: &Result| done(*outcome));
        self.release_then(&mut place);
    }

    #[inline(never)]
    fn release_then(self, done: &mut InlineFn<Result>) {
        let (owner, RawLease { slot, serial, .. }) = self.into_parts();
        // By the invariant, the owner has the lease or is released.
        let _ = owner.release_async(slot, serial, done);
    }

    #[inline]
    fn into_parts(self) -> (Arc<CacheOwnerInner>, RawLease) {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped, so the reference moves out of it.
        (unsafe { core::ptr::read(&this.owner) }, this.grant)
    }
}

impl Drop for CacheLease {
    #[inline]
    fn drop(&mut self) {
        let RawLease { slot, serial, .. } = self.grant;
        if !self.owner.give_back(slot, serial) {
            // A key that cannot be killed is logged and counted, and fails a later flush.
            let _ = self.owner.revoke_async(slot, serial, None);
        }
    }
}

#[allow(private_interfaces)]
impl SealedView for CacheLease {
    fn view(&self) -> Unsealed<RegisteredView<'_>> {
        // INVARIANT: The owner gives its leases up only after the transfers have settled.
        Unsealed(RegisteredView {
            node: &self.owner.node,
            domain: &self.owner.cache.domain,
            transfers: &self.owner.transfers,
            extent: self.grant.extent,
            permissions: self.permissions,
        })
    }
}

impl Registered for CacheLease {}
