// SPDX-License-Identifier: GPL-2.0

//! [`RegionBuilder`]: creating a region.
//!
//! Each kind of memory first becomes a [`Umem`]. [`RegionBuilder::register`] then joins the cookie,
//! registers the pages, and creates the tree object.

use super::{cookie::CookieRef, lkeys, Region, RegionInner, RegionMr};
use crate::{
    mr::{
        access::Permissions,
        failed::Failed,
        reg_qp::{RegQp, SuppliedQueue},
        transfers::Transfers,
        umem::{OwnedMemory, Umem},
        umem_reg::RegParams,
    },
    object::{NodeBuilder, Resource},
    sys::{log_err, AddrRange},
    verbs::{DomainInner, Memory, Queue, Source},
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_spinlock_irq, Arc,
    },
    uaccess::UserPtr,
};

/// The settings for a new [`Region`].
///
/// The calls that create the region sleep. Besides their own errors, all can fail with `ENODATA`
/// for a length of 0, `EOVERFLOW` for addresses that wrap, `E2BIG` past the device's limit,
/// `EOPNOTSUPP` with a log line that says why, `ENOMEM` or `ENODEV`. A failure leaves nothing
/// pinned.
///
/// # Examples
///
/// In a system call, register the `len` bytes at the user address `start`. Then register the same
/// pages with other permissions:
///
/// ```
/// # let (domain, (_mapping, start, len)) = (&rig.domain, user_memory(b"hello")?);
/// let exposed = Region::builder(domain, Permissions::REMOTE_READ).user(start, len)?;
/// assert_eq!(exposed.extent().size, len as u64);
///
/// let local = Region::builder(domain, Permissions::LOCAL_READ).again(&exposed)?;
/// exposed.destroy();
///
/// let mut bytes = [0; 5];
/// local.read(0, &mut bytes)?;
/// assert_eq!(&bytes, b"hello");
/// ```
#[must_use]
pub struct RegionBuilder<'a> {
    domain: &'a Arc<DomainInner>,
    permissions: Permissions,
    pub(crate) relaxed: bool,
    /// A cookie, and the access to allow others if the region may create its entry.
    cookie: Option<(&'a [u8], Option<Permissions>)>,
    pub(crate) supplied: Option<SuppliedQueue>,
}

impl<'a> RegionBuilder<'a> {
    pub(crate) fn new(domain: &'a Arc<DomainInner>, permissions: Permissions) -> Self {
        Self {
            domain,
            permissions,
            relaxed: false,
            cookie: None,
            supplied: None,
        }
    }

    /// Allows relaxed ordering. [`Extent::ordering`](crate::Extent::ordering) reports the result.
    pub fn relaxed(self) -> Self {
        let relaxed = true;
        Self { relaxed, ..self }
    }

    /// Like [`RegionBuilder::join`], but creates the entry if there is none. Regions that join it
    /// later may then have at most `allowed`.
    pub fn share(self, cookie: &'a [u8], allowed: Permissions) -> Self {
        let cookie = Some((cookie, Some(allowed)));
        Self { cookie, ..self }
    }

    /// Joins the entry that the client has for `cookie`, of 1 to 40 bytes, on the domain's device.
    ///
    /// Registering then fails with `ENOENT` if there is no entry, `EEXIST` if it has other memory,
    /// `EACCES` if it allows less than is requested, or `EINVAL` or `ENAMETOOLONG` for the cookie.
    pub fn join(self, cookie: &'a [u8]) -> Self {
        let cookie = Some((cookie, None));
        Self { cookie, ..self }
    }

    /// Uses `queue` for a fast registration, as [`FmrBuilder::queue`](crate::FmrBuilder::queue)
    /// does. The region may outlive the queue.
    pub fn queue(self, queue: &Queue) -> Self {
        let supplied = Some(SuppliedQueue::from_queue(queue));
        Self { supplied, ..self }
    }

    /// Registers kernel memory, which must fit in one fast registration.
    ///
    /// The memory is dropped, in a context that may sleep, once no key gives access to it. Fails
    /// with `EINVAL` if it has a gap within a page.
    pub fn kernel<M: Memory>(self, memory: M) -> Result<Region, Failed<M>> {
        let owned = OwnedMemory::new(memory).map_err(|memory| Failed::new(ENOMEM, Some(memory)))?;
        RegParams::max_pages(self.domain)
            .and_then(|pages| owned.umem(pages))
            .and_then(|umem| self.register(&umem))
            .map_err(|error| Failed::new(error, owned.into_inner()))
    }

    /// Registers `len` bytes of `source` from offset `skip`.
    ///
    /// # Safety
    ///
    /// `source` is not DMA-mapped. Its bytes stay allocated, without a Rust reference to them,
    /// until this region and all that [`RegionBuilder::again`] makes from it are released.
    pub(crate) unsafe fn source(
        self,
        source: Source<'_>,
        skip: usize,
        len: usize,
    ) -> Result<Region> {
        let max_pages = RegParams::max_pages(self.domain)?;
        // SAFETY: `source` is not DMA-mapped, and its bytes outlast the regions that hold them.
        self.register(&unsafe { Umem::from_source(source, skip, len, max_pages, None) }?)
    }

    /// Registers linear or `vmalloc` memory.
    ///
    /// # Safety
    ///
    /// The bytes stay allocated, without a Rust reference to them, until this region and all that
    /// [`RegionBuilder::again`] makes from it are released.
    pub(crate) unsafe fn virtual_range(self, start: usize, len: usize) -> Result<Region> {
        let range = AddrRange::new(start, len)?;
        let max_pages = RegParams::max_pages(self.domain)?;
        // SAFETY: The bytes outlast the regions that hold them, and have no Rust reference.
        self.register(&unsafe { Umem::kernel(range, max_pages) }?)
    }

    /// Pins memory of the calling process, and charges it to `RLIMIT_MEMLOCK`.
    ///
    /// The region keeps these pages, whatever the process maps there later. Fails with `EFAULT` for
    /// a range that is not mapped, `EACCES` for one that lacks the rights, `EDQUOT` past the limit,
    /// `ESRCH` in a kernel thread, and `ESTALE` if it keeps changing. A fatal signal gives `EINTR`,
    /// and so can any signal during a process's first registration.
    pub fn user(self, start: UserPtr, len: usize) -> Result<Region> {
        let range = AddrRange::new(start.as_const_ptr().addr(), len)?;
        // SAFETY: No `UmemReg` is made with these parameters.
        unsafe { RegParams::new(self.domain, self.permissions, false) }?.check_user_size(range)?;
        let umem = Umem::user(range, self.permissions.writes())?;
        self.register(&umem)
    }

    /// Registers the same pages as `original`. The new region may outlive it.
    ///
    /// Fails with `EXDEV` if `original` belongs to another client, and with `EACCES` for write
    /// access to user memory that was pinned only for reading. User memory that is too large for a
    /// fast registration gives `ESTALE` once its process has remapped it, and `E2BIG` if another
    /// process calls.
    pub fn again(self, original: &Region) -> Result<Region> {
        // The memory may have a destructor in its client's module.
        if !Arc::ptr_eq(original.0.node.owner(), self.domain.node().owner()) {
            return Err(log_err!(EXDEV, "the region is of another client"));
        }
        original.0.with_umem(|umem| self.register(umem))
    }

    fn register(mut self, umem: &Arc<Umem>) -> Result<Region> {
        let (domain, permissions) = (self.domain, self.permissions);
        let _guard = domain.node().enter()?;
        let join = |(it, allowed)| CookieRef::new(&domain.parent, it, allowed, umem, permissions);
        let cookie = self.cookie.map(join).transpose()?;

        let is_shared = self.supplied.is_none();
        let mut shared_qp = None;
        let mut get_qp = || {
            let qp = RegQp::get(domain, self.supplied.take())?;
            shared_qp = is_shared.then(|| qp.clone());
            Ok(qp)
        };
        // SAFETY: The MR is deregistered below, under the active reference on the domain, or else
        // by the region, which is released before its domain.
        let params = unsafe { RegParams::new(domain, permissions, self.relaxed) }?;
        let reg = params.register(umem, &mut get_qp)?;

        let extent = reg.extent;
        let init = |node| {
            try_pin_init!(RegionInner {
                node,
                domain: domain.clone(),
                extent,
                permissions,
                user: umem.user_pages().is_some(),
                leaked: Atomic::new(false),
                mr <- new_spinlock_irq!(None, "ibal::Region"),
                transfers <- Transfers::new(),
            })
        };
        let mut mr = Some(RegionMr {
            reg,
            cookie,
            _reg_qp: shared_qp,
        });
        let mut created = None;
        let result = NodeBuilder::under(domain.node()).create(init, |region| {
            *region.mr.lock() = mr.take();
            created = Some(region.clone());
            region.node.publish()?;
            lkeys::insert(region)
        });
        // After a failure, the MR is still here, or the region's release has deregistered it.
        if let Some(mr) = mr {
            // SAFETY: Nobody has seen the keys, so no work request names them.
            unsafe { mr.dereg(domain) }?;
        }
        if created.is_some_and(|region| region.leaked.load(Relaxed)) {
            return Err(ENOTRECOVERABLE);
        }
        result.map(Region)
    }
}
