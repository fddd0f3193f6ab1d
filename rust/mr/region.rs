// SPDX-License-Identifier: GPL-2.0

//! Regions: memory that stays registered.
//!
//! Nothing is taken under a region's spinlock, or under the locks of the lkeys and the cookies.

pub(crate) mod builder;
pub(crate) mod lkeys;
mod shared;

use super::{
    access::Permissions,
    extent::Extent,
    reg_qp::RegQp,
    transfers::{Registered, RegisteredView, SealedView, Transfers},
    umem::Umem,
    umem_reg::UmemReg,
};
use crate::{
    object::{impl_destroy, Handle, Kind, Node, Resource, Unsealed},
    sys::read_once::ReadOnce,
    verbs::{
        client::Client,
        domain::{Domain, DomainInner},
        kinds,
    },
};
use builder::RegionBuilder;
use kernel::{
    fmt,
    prelude::*,
    sync::{Arc, SpinLockIrq},
};
use shared::Membership;

/// # Safety
///
/// Called once, before any region is made.
pub(crate) unsafe fn init() {
    // SAFETY: By this function's contract.
    unsafe {
        lkeys::init();
        shared::init();
    }
}

/// What a region has until it is released.
struct Holdings {
    reg: UmemReg,
    membership: Option<Membership>,
    /// Spares the next region a QP of its own.
    _queue: Option<Handle<RegQp>>,
}

impl Holdings {
    /// # Safety
    ///
    /// As for [`UmemReg::dereg`].
    unsafe fn end(mut self, domain: &DomainInner) -> Result {
        // An entry compares page addresses, which mean something only while a member has the pages.
        drop(self.membership);
        // SAFETY: The contracts are the same.
        unsafe { self.reg.dereg(domain) }
    }
}

#[pin_data]
pub(crate) struct RegionInner {
    node: Arc<Node>,
    domain: Arc<DomainInner>,
    pub(crate) extent: Extent,
    permissions: Permissions,
    user: bool,
    /// The device refused to kill the keys.
    leaked: ReadOnce<bool>,
    #[pin]
    holdings: SpinLockIrq<Option<Holdings>>,
    #[pin]
    transfers: Transfers,
}

impl RegionInner {
    /// Lends the pages to `borrow`, which must not keep them beyond its client's life. Sleeps.
    fn with_umem<T>(&self, borrow: impl FnOnce(&Arc<Umem>) -> Result<T>) -> Result<T> {
        let _guard = self.node.enter()?;
        let holdings = self.holdings.lock();
        let umem = holdings.as_ref().and_then(|held| held.reg.umem().cloned());
        drop(holdings);
        borrow(&umem.ok_or(ENODEV)?)
    }

    /// Fails with `ENODEV` once the region is going, or `ENOTRECOVERABLE` if its keys outlived it.
    pub(crate) fn status(&self) -> Result {
        match self.node.is_live() {
            true => Ok(()),
            false if self.leaked.get() => Err(ENOTRECOVERABLE),
            false => Err(ENODEV),
        }
    }
}

impl Resource for RegionInner {
    fn kind() -> Kind {
        kinds::REGION
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn try_close(&self) -> bool {
        self.transfers.try_close()
    }

    fn release(&self) {
        lkeys::unlist(self);
        self.transfers.settle();
        let holdings = self.holdings.lock().take();
        // SAFETY: Our transfers have ended, and a ULP in C ends its own before the region.
        let ended = holdings.map_or(Ok(()), |held| unsafe { held.end(&self.domain) });
        self.leaked.set(ended.is_err());
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (extent, access) = (&self.extent, self.permissions.flags());
        let memory = if self.user { "user" } else { "kernel" };
        write!(
            f,
            " memory={memory} size={} access={access:#x}",
            extent.size
        )?;
        write!(f, " ordering={}", extent.ordering.name())
    }
}

/// Memory that stays registered in a domain, with keys that work until the region is torn down.
///
/// A device may reach the memory at any time, so its bytes are only copied in and out. A forced
/// teardown gives the region's transfers a second to end, and then stops their queues.
#[derive(Clone)]
pub struct Region(pub(crate) Handle<RegionInner>);

impl_destroy!(Region);

impl Region {
    /// Starts on a strongly ordered region in `domain`.
    pub fn builder(domain: &Domain, permissions: Permissions) -> RegionBuilder<'_> {
        RegionBuilder::new(domain.0.arc(), permissions)
    }

    /// The address, size and keys. Any context.
    pub fn extent(&self) -> Extent {
        self.0.extent
    }

    /// Copies bytes out, from `offset` on. Sleeps. Fails with `ERANGE` or `ENODEV`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result {
        self.0.with_umem(|umem| umem.read(offset, into))
    }

    /// Copies bytes in, from `offset` on. Sleeps.
    ///
    /// Fails with `ERANGE`, `ENODEV`, or `EACCES` for user memory that was pinned only for reading.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result {
        self.0.with_umem(|umem| umem.write(offset, from))
    }

    /// The live regions of `client` that have `lkey`, on any device, oldest first. Sleeps.
    pub fn with_lkey(client: &Client, lkey: u32) -> impl Iterator<Item = Self> + '_ {
        let mut after = 0;
        core::iter::from_fn(move || {
            let region = lkeys::next_with_lkey(client.0.node(), lkey, after)?;
            after = region.node.id();
            Some(Self(region))
        })
    }
}

#[allow(private_interfaces)]
impl SealedView for Region {
    fn view(&self) -> Unsealed<RegisteredView<'_>> {
        // INVARIANT: `release` kills the keys only after the transfers have settled.
        Unsealed(RegisteredView {
            node: &self.0.node,
            domain: &self.0.domain,
            transfers: &self.0.transfers,
            extent: self.0.extent,
            permissions: self.0.permissions,
        })
    }
}

impl Registered for Region {}
