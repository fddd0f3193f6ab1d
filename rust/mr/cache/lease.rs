// SPDX-License-Identifier: GPL-2.0

//! Owners and leases, as ULPs in Rust see them.

use super::{
    owner::{Grant, OwnerInner},
    Cache, CacheRange,
};
use crate::{
    mr::lasting::{
        terms::{Extent, Permissions},
        transfer::{Access, Registered, Sealed},
    },
    object::{impl_destroy, Handle, Unsealed},
};
use kernel::{prelude::*, sync::Arc};

/// A connection's or a socket's share in a [`Cache`]. Tearing it down releases all its leases.
///
/// Leases hold it only during a transfer, and make
/// [`Destroy::try_destroy`](crate::Destroy::try_destroy) fail.
#[derive(Clone)]
pub struct CacheOwner(pub(crate) Handle<OwnerInner>);

impl_destroy!(CacheOwner);

impl CacheOwner {
    /// Makes an owner without leases. Sleeps.
    pub fn new(cache: &Cache) -> Result<Self> {
        OwnerInner::create(cache.0.arc()).map(Self)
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
    fn wrap(&self, grant: Grant, permissions: Permissions) -> CacheLease {
        let owner = self.0.arc().clone();
        CacheLease {
            owner,
            grant,
            permissions,
        }
    }
}

/// One use of a cache's entry. Dropping it, in any context but NMI, releases it.
///
/// # Invariants
///
/// Until the owner is released, this is one of the leases that it counts.
pub struct CacheLease {
    owner: Arc<OwnerInner>,
    grant: Grant,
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
}

impl Drop for CacheLease {
    #[inline]
    fn drop(&mut self) {
        // By the invariant, it cannot fail.
        let _ = self.owner.give_back(self.grant.slot, self.grant.serial);
    }
}

#[allow(private_interfaces)]
impl Sealed for CacheLease {
    fn access(&self) -> Unsealed<Access<'_>> {
        // INVARIANT: The owner gives its leases up only after the transfers have settled.
        Unsealed(Access {
            node: &self.owner.node,
            domain: &self.owner.cache.domain,
            transfers: &self.owner.transfers,
            extent: self.grant.extent,
            permissions: self.permissions,
        })
    }
}

impl Registered for CacheLease {}
