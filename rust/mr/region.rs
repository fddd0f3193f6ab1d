// SPDX-License-Identifier: GPL-2.0

//! Regions: memory that stays registered until the region is torn down.
//!
//! A [`Region`] is a tree object around one [`UmemReg`]. [`builder`] makes one from each kind of
//! memory. Two global tables index the regions: [`lkeys`] finds them by lkey, and [`cookie`] checks
//! that those which share a cookie have the same pages.
//!
//! No lock is taken under a region's spinlock, or under the mutex of the tables.

pub(crate) mod builder;
mod cookie;
pub(crate) mod lkeys;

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
    verbs::{kinds, Client, Domain, DomainInner},
};
use builder::RegionBuilder;
use kernel::{
    fmt,
    prelude::*,
    rbtree::RBTree,
    sync::{
        atomic::{Atomic, Relaxed},
        global_lock, Arc, SpinLockIrq,
    },
};

#[derive(Default)]
struct RegionTables {
    by_lkey: RBTree<lkeys::LkeyIndex, Arc<Node>>,
    by_cookie: RBTree<cookie::CookieIndex, cookie::CookieEntry>,
}

global_lock! {
    // SAFETY: The module calls `init` before any other use.
    unsafe(uninit) static REGIONS: Mutex<Option<RegionTables>> = None;
}

/// # Safety
///
/// Called once, before any region is made.
pub(crate) unsafe fn init() {
    // SAFETY: This is the only call, and nothing has used the lock yet.
    unsafe { REGIONS.init() };
}

/// `visit` must not allocate, since a teardown on the reclaim path may wait for the lock.
fn with_tables<T>(visit: impl FnOnce(&mut RegionTables) -> T) -> T {
    visit(REGIONS.lock().get_or_insert_with(RegionTables::default))
}

/// A region's MR, and all else that it holds until it is released.
struct RegionMr {
    reg: UmemReg,
    cookie: Option<cookie::CookieRef>,
    /// Keeps the domain's shared QP alive, so that the next region need not create one.
    _reg_qp: Option<Handle<RegQp>>,
}

impl RegionMr {
    /// Deregisters the MR, and releases the memory. Sleeps. Fails with `ENOTRECOVERABLE`.
    ///
    /// # Safety
    ///
    /// No work request of ours that names the keys can still be posted or run.
    unsafe fn dereg(mut self, domain: &DomainInner) -> Result {
        // A cookie's entry compares page pointers, so it must not outlive the pins on them.
        drop(self.cookie);
        // SAFETY: No work request of ours names the keys.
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
    /// The device failed to deregister the MR, so the memory is leaked.
    leaked: Atomic<bool>,
    /// `None` once the region is released.
    #[pin]
    mr: SpinLockIrq<Option<RegionMr>>,
    #[pin]
    transfers: Transfers,
}

impl RegionInner {
    /// Calls `f` with the pages, which it must not keep beyond the client's life. Sleeps.
    fn with_umem<T>(&self, f: impl FnOnce(&Arc<Umem>) -> Result<T>) -> Result<T> {
        let _guard = self.node.enter()?;
        let mr = self.mr.lock();
        let umem = mr.as_ref().and_then(|mr| mr.reg.umem().cloned());
        drop(mr);
        f(&umem.ok_or(ENODEV)?)
    }

    /// Fails with `ENODEV` once the teardown has begun, or `ENOTRECOVERABLE` if that leaked the MR.
    pub(crate) fn status(&self) -> Result {
        if self.node.is_live() {
            Ok(())
        } else if self.leaked.load(Relaxed) {
            Err(ENOTRECOVERABLE)
        } else {
            Err(ENODEV)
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
        lkeys::remove(self);
        self.transfers.drain();
        let mr = self.mr.lock().take();
        // SAFETY: Our transfers have completed or their queues have stopped. The C API requires a
        // ULP's own work requests to complete first.
        let result = mr.map_or(Ok(()), |mr| unsafe { mr.dereg(&self.domain) });
        self.leaked.store(result.is_err(), Relaxed);
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, access) = (self.extent.size, self.permissions.flags());
        let memory = if self.user { "user" } else { "kernel" };
        write!(f, " memory={memory} size={size} access={access:#x}")?;
        write!(f, " ordering={}", self.extent.ordering.name())
    }
}

/// Memory that stays registered in a domain, with keys that work until the region is torn down.
///
/// A device may access the memory at any time, so its bytes are only copied in and out. A forced
/// teardown gives the region's transfers one second to complete, and then stops their queues.
///
/// # Examples
///
/// A ring that the peer writes into for as long as the connection lasts:
///
/// ```
/// # let (domain, queue) = (&rig.domain, loopback(rig)?);
/// let memory = Buffer::paged(64 << 10)?;
/// let ring = Region::builder(domain, Permissions::REMOTE_WRITE).kernel(memory)?;
/// let remote = ring.extent().remote();
///
/// // The peer is sent `remote`, and writes "ping" there.
/// # rdma_write(&queue, remote, b"ping")?;
///
/// let mut header = [0; 4];
/// ring.read(0, &mut header)?;
/// assert_eq!(&header, b"ping");
///
/// ring.destroy();
/// assert_eq!(ring.read(0, &mut header), Err(ENODEV));
/// ```
#[derive(Clone)]
pub struct Region(pub(crate) Handle<RegionInner>);

impl_destroy!(Region);

impl Region {
    /// Returns a builder for a region in `domain`, strongly ordered by default.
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
        // INVARIANT: `release` deregisters the MR only after `Transfers::drain`.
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
