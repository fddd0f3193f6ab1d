// SPDX-License-Identifier: GPL-2.0

//! Registering each kind of memory as a region.

use super::{lkeys, shared::Sharing, Holdings, Region, RegionInner};
use crate::{
    mr::{
        access::Permissions,
        failed::Failed,
        reg_qp::{RegQp, Supplied},
        transfers::Transfers,
        umem::{OwnedMemory, Umem},
        umem_reg::RegParams,
    },
    object::{NodeBuilder, Resource},
    sys::{addr_range::AddrRange, log::log_err, read_once::ReadOnce},
    verbs::{
        domain::DomainInner,
        mr::{Memory, Source},
        queue::Queue,
    },
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc},
    uaccess::UserPtr,
};

/// The settings for a new [`Region`].
///
/// The calls that make the region sleep. Beside their own errors, all of them can give `ENODATA`
/// for no bytes, `EOVERFLOW` for addresses that wrap, `E2BIG` past the device's limit, `EOPNOTSUPP`
/// with a log line that says why, `ENOMEM` and `ENODEV`. A failure leaves nothing pinned.
#[must_use]
pub struct RegionBuilder<'a> {
    domain: &'a Arc<DomainInner>,
    permissions: Permissions,
    pub(crate) relaxed: bool,
    pub(crate) sharing: Option<Sharing<'a>>,
    pub(crate) supplied: Option<Supplied>,
}

impl<'a> RegionBuilder<'a> {
    pub(crate) fn new(domain: &'a Arc<DomainInner>, permissions: Permissions) -> Self {
        Self {
            domain,
            permissions,
            relaxed: false,
            sharing: None,
            supplied: None,
        }
    }

    /// Allows relaxed ordering. [`Extent::ordering`](crate::Extent::ordering) tells what came of it.
    pub fn relaxed(self) -> Self {
        let relaxed = true;
        Self { relaxed, ..self }
    }

    /// Like [`RegionBuilder::join`], but makes the entry if there is none. Those who join it later
    /// get at most `allowed`.
    pub fn share(self, cookie: &'a [u8], allowed: Permissions) -> Self {
        let allowed = Some(allowed);
        let sharing = Some(Sharing { cookie, allowed });
        Self { sharing, ..self }
    }

    /// Joins the entry that the client has for `cookie`, of 1 to 40 bytes, on the domain's device.
    ///
    /// Registering then fails with `ENOENT` without one, `EEXIST` if the entry is of other memory,
    /// `EACCES` if it allows less than is asked, and `EINVAL` or `ENAMETOOLONG` for the cookie.
    pub fn join(self, cookie: &'a [u8]) -> Self {
        let allowed = None;
        let sharing = Some(Sharing { cookie, allowed });
        Self { sharing, ..self }
    }

    /// Uses `queue` for a fast registration, as [`FmrBuilder::queue`](crate::FmrBuilder::queue)
    /// does. The region outlives it.
    pub fn queue(self, queue: &Queue) -> Self {
        let supplied = Some(Supplied::own(queue));
        Self { supplied, ..self }
    }

    /// Registers kernel memory, of as many pages as one fast registration takes.
    ///
    /// The memory is dropped, in a context that may sleep, once no key leads to it. Fails with
    /// `EINVAL` if it has a gap within a page.
    pub fn kernel<M: Memory>(self, memory: M) -> Result<Region, Failed<M>> {
        let owned = OwnedMemory::new(memory).map_err(|memory| Failed::new(ENOMEM, Some(memory)))?;
        RegParams::max_pages(self.domain)
            .and_then(|pages| owned.umem(pages))
            .and_then(|umem| self.register(&umem))
            .map_err(|error| Failed::new(error, owned.into_inner()))
    }

    /// Registers `len` bytes of `source` from `skip` on.
    ///
    /// # Safety
    ///
    /// As for [`Umem::from_source`], until this region and all that are made from it are released.
    pub(crate) unsafe fn source(
        self,
        source: Source<'_>,
        skip: usize,
        len: usize,
    ) -> Result<Region> {
        let max_pages = RegParams::max_pages(self.domain)?;
        // SAFETY: By this function's contract.
        self.register(&unsafe { Umem::from_source(source, skip, len, max_pages, None) }?)
    }

    /// Registers linear or `vmalloc` memory.
    ///
    /// # Safety
    ///
    /// As for [`RegionBuilder::source`].
    pub(crate) unsafe fn virtual_range(self, start: usize, len: usize) -> Result<Region> {
        let (range, max_pages) = (
            AddrRange::new(start, len)?,
            RegParams::max_pages(self.domain)?,
        );
        // SAFETY: By this function's contract.
        self.register(&unsafe { Umem::kernel(range, max_pages) }?)
    }

    /// Pins memory of the calling process, and charges it to the locked-memory limit.
    ///
    /// The region keeps these pages, whatever the process maps there later. Fails with `EFAULT` for
    /// a range that is not mapped, `EACCES` for one that lacks the rights, `EDQUOT` past the limit,
    /// `ESRCH` in a kernel thread, and `ESTALE` if it keeps changing. A fatal signal gives `EINTR`,
    /// and so can any signal during a process's first registration.
    pub fn user(self, start: UserPtr, len: usize) -> Result<Region> {
        let range = AddrRange::new(start.as_const_ptr().addr(), len)?;
        // SAFETY: Nothing is registered with it.
        unsafe { RegParams::new(self.domain, self.permissions, false) }?.check_user_size(range)?;
        let write = self.permissions.writes();
        self.register(&Umem::user(range, write)?)
    }

    /// Registers the very pages of `original`, which is of the same client (`EXDEV`). The new region
    /// outlives it.
    ///
    /// Write permissions for user memory need a region that was first made with them (`EACCES`).
    /// User memory beyond a fast registration gives `ESTALE` once its process has remapped it, and
    /// `E2BIG` for any other caller.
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
        let join = |sharing: Sharing<'_>| sharing.join(&domain.parent, umem, permissions);
        let membership = self.sharing.map(join).transpose()?;

        let (shares_queue, mut kept) = (self.supplied.is_none(), None);
        let mut queue = || {
            let queue = RegQp::get(domain, self.supplied.take())?;
            kept = shares_queue.then(|| queue.clone());
            Ok(queue)
        };
        // SAFETY: The registration ends below, inside the gate, or with a child of the domain.
        let params = unsafe { RegParams::new(domain, permissions, self.relaxed) }?;
        let reg = params.register(umem, &mut queue)?;

        let extent = reg.extent;
        let init = |node| {
            try_pin_init!(RegionInner {
                node,
                domain: domain.clone(),
                extent,
                permissions,
                user: umem.user_pages().is_some(),
                leaked: ReadOnce::new(false),
                holdings <- new_spinlock_irq!(None, "ibal::Region"),
                transfers <- Transfers::new(),
            })
        };
        let mut holdings = Some(Holdings {
            reg,
            membership,
            _queue: kept,
        });
        let mut heir = None;
        let made = NodeBuilder::under(domain.node()).create(init, |region| {
            *region.holdings.lock() = holdings.take();
            heir = Some(region.clone());
            region.node.publish()?;
            lkeys::list(region)
        });
        if let Some(orphaned) = holdings {
            // SAFETY: Nobody has seen the keys.
            unsafe { orphaned.end(domain) }?;
        }
        match heir.is_some_and(|region| region.leaked.get()) {
            true => Err(ENOTRECOVERABLE),
            false => made.map(Region),
        }
    }
}
