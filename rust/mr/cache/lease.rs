// SPDX-License-Identifier: GPL-2.0

//! The Rust API for owners and leases, which wraps [`CacheOwnerInner`] and [`RawLease`].

use super::{owner::CacheOwnerInner, state::RawLease, Cache, CacheRange};
use crate::{
    mr::{
        access::Permissions,
        extent::Extent,
        transfers::{Registered, RegisteredView, SealedView},
    },
    object::{impl_destroy, Handle, Unsealed},
    sys::InlineFn,
};
use core::mem::ManuallyDrop;
use kernel::{prelude::*, sync::Arc};

/// One user of a [`Cache`], such as a connection or a socket.
///
/// Tearing the owner down releases all its leases and revokes all its rkeys, lazy ones too. A lease
/// keeps its owner alive only during a transfer, but makes
/// [`Destroy::try_destroy`](crate::Destroy::try_destroy) fail with `EBUSY`.
///
/// # Examples
///
/// Each connection has an owner in `cache`. Closing one ends its leases on `range`, and no others:
///
/// ```
/// # let (_mapping, start, len) = user_memory(b"hello")?;
/// # let (cache, range) = (Cache::builder(&rig.domain).build()?, CacheRange::user(start, len));
/// let (first, second) = (CacheOwner::new(&cache)?, CacheOwner::new(&cache)?);
/// let first_lease = first.lease(range, Permissions::LOCAL_READ)?;
/// let second_lease = second.lease(range, Permissions::LOCAL_READ)?;
///
/// first.destroy();
/// assert!(first_lease.is_stale());
/// assert!(!second_lease.is_stale());
/// ```
#[derive(Clone)]
pub struct CacheOwner(pub(crate) Handle<CacheOwnerInner>);

impl_destroy!(CacheOwner);

impl CacheOwner {
    /// Creates an owner in `cache`. Sleeps. Fails with `ENOMEM` or `ENODEV`.
    pub fn new(cache: &Cache) -> Result<Self> {
        CacheOwnerInner::create(cache.0.arc()).map(Self)
    }

    /// Leases a registration of `range`, and registers the memory if none is cached. Sleeps.
    ///
    /// Fails like [`RegionBuilder::user`](crate::RegionBuilder::user), and also with `E2BIG` if the
    /// range exceeds the cache's byte limit, or `ENOSPC` if leased entries fill the cache.
    #[inline]
    pub fn lease(&self, range: CacheRange, permissions: Permissions) -> Result<CacheLease> {
        let wrap = |raw| self.wrap(raw, permissions);
        self.0.lease(range, permissions.flags(), wrap)
    }

    /// Takes another lease on an entry that this owner has leased already. Does not sleep.
    ///
    /// The entry must be one that [`CacheOwner::lease`] could hit, so not a stale one. Fails with
    /// `ENOENT` if there is none.
    pub fn find(&self, range: CacheRange, permissions: Permissions) -> Result<CacheLease> {
        let raw = self.0.find(range, permissions.flags())?;
        Ok(self.wrap(raw, permissions))
    }

    #[inline]
    fn wrap(&self, raw: RawLease, permissions: Permissions) -> CacheLease {
        // INVARIANT: The owner counted `raw` when it gave it out.
        CacheLease {
            owner: ManuallyDrop::new(self.0.arc().clone()),
            raw,
            permissions,
        }
    }
}

/// One use of a cached registration, which keeps it from being evicted.
///
/// Dropping the lease releases it, in any context but NMI. If that revokes an rkey, the
/// invalidation starts at once, and the memory stays pinned and mapped until it completes. To learn
/// when the peer has lost access, use [`CacheLease::release`] or [`CacheLease::release_async`].
///
/// # Invariants
///
/// Until `owner` is released, `raw` is one of the leases that it counts.
///
/// # Examples
///
/// Let the peer read the `len` bytes at the user address `start`, for one request:
///
/// ```
/// # let (_mapping, start, len) = user_memory(b"hello")?;
/// # let owner = CacheOwner::new(&Cache::builder(&rig.domain).build()?)?;
/// let lease = owner.lease(CacheRange::user(start, len), Permissions::REMOTE_READ)?;
/// assert_eq!(lease.extent().size, len as u64);
/// let remote = lease.extent().remote();
///
/// // The peer is sent `remote`, reads from there, and replies.
/// # assert_eq!(&*rdma_read(&loopback(rig)?, remote, len)?, b"hello");
///
/// // This returns when the rkey is invalid.
/// assert_eq!(lease.release(), Ok(()));
/// ```
pub struct CacheLease {
    /// Taken out by the release.
    owner: ManuallyDrop<Arc<CacheOwnerInner>>,
    raw: RawLease,
    permissions: Permissions,
}

impl CacheLease {
    /// The I/O address and size of the requested range, and keys that cover it. Any context.
    #[inline]
    pub fn extent(&self) -> Extent {
        self.raw.extent
    }

    /// Whether the entry was flushed, its memory may have been remapped, or the owner is being torn
    /// down. Any context.
    ///
    /// While the owner lives, the keys of a stale lease still map the original pages.
    pub fn is_stale(&self) -> bool {
        self.owner.is_stale(self.raw.slot, self.raw.serial)
    }

    /// Releases the lease. On success its rkey is invalid, unless another lease of the same owner
    /// has that key, or the cache is [lazy](crate::CacheBuilder::lazy_remote).
    ///
    /// Sleeps if the lease has remote permissions and the cache is not lazy. In a context that
    /// cannot wait, it releases the lease as a drop does, and fails with `EDEADLK`.
    ///
    /// Fails with `ENOTRECOVERABLE` if the device refuses to revoke the key. The memory then stays
    /// pinned and mapped for good.
    #[inline]
    pub fn release(self) -> Result {
        let (owner, raw) = self.into_parts();
        owner.release_sync(raw.slot, raw.serial)
    }

    /// Like [`CacheLease::release`], but calls `done` with the result instead of waiting. Any
    /// context but NMI. It allocates nothing, so `done` may capture at most 192 bytes.
    ///
    /// If there is nothing to wait for, `done` runs within this call. Otherwise it runs in a thread
    /// that may sleep, before the owner's teardown ends.
    pub fn release_async(self, done: impl FnOnce(Result) + Send + 'static) {
        let mut callback = InlineFn::empty();
        callback.put(move |result: &Result| done(*result));
        let (owner, raw) = self.into_parts();
        // This fails only for a lease that a live owner does not count.
        let _ = owner.release_async(raw.slot, raw.serial, &mut callback);
    }

    #[inline]
    fn into_parts(self) -> (Arc<CacheOwnerInner>, RawLease) {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped, so `owner` is not used again.
        (unsafe { ManuallyDrop::take(&mut this.owner) }, this.raw)
    }
}

impl Drop for CacheLease {
    // This is one call, with the `Arc` and the other arguments in registers. So it is inlined
    // everywhere, and the caller need not build the lease in memory.
    #[inline]
    fn drop(&mut self) {
        // SAFETY: The lease is being dropped, so `owner` is not used again.
        let owner = unsafe { ManuallyDrop::take(&mut self.owner) };
        owner.release_nowait(self.raw.slot, self.raw.serial);
    }
}

#[allow(private_interfaces)]
impl SealedView for CacheLease {
    fn view(&self) -> Unsealed<RegisteredView<'_>> {
        // INVARIANT: The owner's teardown ends its transfers before it releases its leases.
        Unsealed(RegisteredView {
            node: &self.owner.node,
            domain: &self.owner.cache.domain,
            transfers: &self.owner.transfers,
            extent: self.raw.extent,
            permissions: self.permissions,
        })
    }
}

impl Registered for CacheLease {}
