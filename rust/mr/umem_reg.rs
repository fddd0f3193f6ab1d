// SPDX-License-Identifier: GPL-2.0

//! Registering a [`Umem`] for as long as a region or a cache entry lasts.
//!
//! [`RegParams`] makes a [`UmemReg`]. A driver that is known to cope registers user memory with
//! `ib_reg_user_mr`, whatever its size. All else gets a fast registration, through a [`RegQp`].
//! Only that kind can be invalidated and given a new key, with [`RegParams::rekey`].

use super::{
    access::Permissions,
    cursor::MAX_LEN,
    extent::{DmaOrdering, Extent},
    reg::{DmaMapped, Reg},
    reg_qp::RegQp,
    umem::Umem,
};
use crate::{
    object::{Handle, Resource},
    sys::{
        addr_range::AddrRange,
        address_space::{classify_fault, IntervalNotifier, IntervalOps, MmId},
        log::log_err,
        memory::leak_on_purpose,
        pinning::{check_pinnable, check_size, make_room, prepare_for_provider, UserPages},
    },
    verbs::{
        domain::DomainInner,
        mr::{
            CoherentSgTable, DriverQuirks, MrCaps, MrKeys, PhysRange, RawMr, SgTable,
            RELAXED_ORDERING,
        },
    },
};
use kernel::{
    alloc::NumaNode,
    dma::DataDirection,
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// How often memory that changes meanwhile is registered. The first pin alone may change it.
pub(crate) const ATTEMPTS: usize = 3;

/// One for each value of a key's low byte.
const KEYS_PER_MR: u16 = 256;

/// Gives the QP for a fast registration, and is not called if none is needed.
pub(crate) type GetRegQp<'a> = &'a mut dyn FnMut() -> Result<Handle<RegQp>>;

/// The fields drop in this order.
struct UmemMapping {
    /// `None` for an MR from `ib_reg_user_mr`, whose driver pins and maps the pages too.
    table: Option<CoherentSgTable>,
    /// `None` if only the driver has the pages.
    umem: Option<Arc<Umem>>,
}

// SAFETY: Only a `&mut UmemReg` reaches `table`, and `umem` is `Sync`.
unsafe impl Sync for UmemMapping {}

impl DmaMapped for UmemMapping {
    fn leak(mut self) {
        self.table
            .take()
            .into_iter()
            .for_each(CoherentSgTable::leak);
        self.umem.take().into_iter().for_each(leak_on_purpose);
    }
}

impl Drop for UmemMapping {
    fn drop(&mut self) {
        let pinned_twice = self.umem.as_ref().filter(|_| self.table.is_none());
        if let Some(pages) = pinned_twice.and_then(|umem| umem.user_pages()) {
            pages.driver_uncharges();
        }
    }
}

/// A registered [`Umem`]. Dropping it sleeps, and leaks the memory unless [`UmemReg::dereg`] came
/// first.
#[must_use]
pub(crate) struct UmemReg {
    pub(crate) extent: Extent,
    reg: Reg<UmemMapping>,
}

impl UmemReg {
    pub(crate) fn umem(&self) -> Option<&Arc<Umem>> {
        self.reg.memory()?.umem.as_ref()
    }

    /// See [`Reg::is_user_mr`].
    pub(crate) fn is_user_mr(&self) -> bool {
        self.reg.is_user_mr()
    }

    /// # Safety
    ///
    /// The device has completed our own invalidation of the current key.
    pub(crate) unsafe fn set_invalidated(&mut self) {
        // SAFETY: The invalidation has completed.
        unsafe { self.reg.set_invalidated() };
    }

    /// Kills the key, and keeps ibal's own pins and mapping. Sleeps.
    ///
    /// Fails with `ENOTRECOVERABLE` if the memory is leaked, by this call or an earlier one.
    ///
    /// # Safety
    ///
    /// No work request of ours that names the key can still be posted or run.
    pub(crate) unsafe fn dereg(&mut self, domain: &DomainInner) -> Result {
        // SAFETY: No work request names the MR.
        unsafe { self.reg.dereg(&domain.leaked) }?;
        self.reg.memory().map(drop).ok_or(ENOTRECOVERABLE)
    }
}

/// Set once the memory has changed.
impl IntervalOps for Atomic<bool> {
    fn changed(&self) {
        self.store(true, Relaxed);
    }
}

/// Where and how to register.
///
/// # Invariants
///
/// The domain is not released until each [`UmemReg`] that is made with this is deregistered.
pub(crate) struct RegParams<'a> {
    domain: &'a DomainInner,
    quirks: DriverQuirks,
    permissions: Permissions,
    relaxed: bool,
}

impl<'a> RegParams<'a> {
    /// Fails with `ENODEV`.
    ///
    /// # Safety
    ///
    /// `domain` is not released until each [`UmemReg`] that is made with the result is deregistered.
    pub(crate) unsafe fn new(
        domain: &'a DomainInner,
        permissions: Permissions,
        relaxed: bool,
    ) -> Result<Self> {
        Ok(Self {
            domain,
            quirks: DriverQuirks::of(domain)?,
            permissions,
            relaxed: relaxed && !domain.forbids_relaxed.get(),
        })
    }

    /// The most pages in a fast registration. Fails with `EOPNOTSUPP` or `ENODEV`.
    pub(crate) fn max_pages(domain: &DomainInner) -> Result<u32> {
        let caps = MrCaps::of(domain)?;
        if caps.page_sizes & PAGE_SIZE as u64 == 0 {
            return Err(log_err!(EOPNOTSUPP, "the device lacks the CPU's page size"));
        }
        Ok(caps.pages.min(MAX_LEN / PAGE_SIZE as u32))
    }

    /// Refuses user memory with `E2BIG`, before it is pinned, if neither verb could register it.
    pub(crate) fn check_user_size(&self, range: AddrRange) -> Result {
        let fits = self.has_user_mrs() || range.pages() <= Self::max_pages(self.domain)? as usize;
        if !fits || range.size() as u64 > self.quirks.max_size {
            return Err(E2BIG);
        }
        check_size(range)
    }

    /// Whether [`RegParams::reg_user_mr`] works on this device.
    pub(crate) fn has_user_mrs(&self) -> bool {
        self.quirks.pins_user_memory
    }

    /// Whether [`RegParams::fast_reg`] takes `range`, if there is a QP for it.
    pub(crate) fn can_fast_reg(&self, range: AddrRange) -> bool {
        (self.quirks.orders_fast_registration || !self.domain.forbids_relaxed.get())
            && Self::max_pages(self.domain).is_ok_and(|pages| range.pages() <= pages as usize)
    }

    /// Registers exactly the pages of `umem`, with whichever verb suits. Sleeps.
    pub(crate) fn register(&self, umem: &Arc<Umem>, qp: GetRegQp<'_>) -> Result<UmemReg> {
        if self.permissions.writes() {
            umem.check_writable()?;
        }
        if umem.range().size() as u64 > self.quirks.max_size {
            return Err(E2BIG);
        }
        let is_callers = |pages: &&UserPages| MmId::current() == Ok(pages.space());
        let pages = umem.user_pages().filter(is_callers);
        let Some(pages) = pages.filter(|_| self.has_user_mrs()) else {
            return self.fast_reg(umem, qp);
        };
        if let Some(reg) = self.reg_user_mr_if_same(umem, pages)? {
            return Ok(reg);
        }
        match self.fast_reg(umem, qp) {
            Err(error) if error == E2BIG || error == EOPNOTSUPP => Err(ESTALE),
            outcome => outcome,
        }
    }

    /// The driver hides the pages that it pins. They are `pages` if the process had those at some
    /// point, and nothing changed from before that until after the driver's pin.
    fn reg_user_mr_if_same(&self, umem: &Arc<Umem>, pages: &UserPages) -> Result<Option<UmemReg>> {
        let range = umem.range();
        for _ in 0..ATTEMPTS {
            let notifier = IntervalNotifier::new(range, Atomic::new(false))?;
            if !pages.are_at(range, self.permissions.writes())? {
                break;
            }
            let mut reg = self.reg_user_mr(range, Some(umem))?;
            if !notifier.target().load(Relaxed) {
                return Ok(Some(reg));
            }
            // SAFETY: Nobody has seen the keys, so no work request names them.
            unsafe { reg.dereg(self.domain) }?;
        }
        Ok(None)
    }

    /// Has the driver pin and register whatever `range` of the calling process has now. Sleeps.
    ///
    /// `umem` is ibal's own pin on that range, if it has one. Fails with `EOPNOTSUPP` unless
    /// [`RegParams::has_user_mrs`].
    pub(crate) fn reg_user_mr(
        &self,
        range: AddrRange,
        umem: Option<&Arc<Umem>>,
    ) -> Result<UmemReg> {
        if !self.has_user_mrs() {
            return Err(EOPNOTSUPP);
        }
        if let Some(pages) = umem.and_then(|umem| umem.user_pages()) {
            pages.driver_charges();
        }
        // Dropping this takes the charge back.
        let mapping = UmemMapping {
            table: None,
            umem: umem.cloned(),
        };
        let write = self.permissions.writes();
        make_room(range, write)?;
        prepare_for_provider(range, write)?;
        let (flag, ordering) = if self.relaxed {
            (RELAXED_ORDERING, DmaOrdering::Relaxed)
        } else {
            (0, DmaOrdering::Strong)
        };
        let _guard = self.domain.node().enter()?;
        // SAFETY: The domain outlasts the MR, and the driver was checked above.
        let made = unsafe { RawMr::of_user(self.domain, range, self.permissions.flags() | flag) };
        let (mr, keys) = made.map_err(|error| {
            if error == EFAULT {
                return classify_fault(range, write);
            }
            // cxgb4 gives `ENOMEM` for any pin that fails, which would pass for a shortage.
            check_pinnable(range, write).err().unwrap_or(error)
        })?;
        Ok(UmemReg {
            extent: extent(range, keys, ordering),
            reg: Reg::from_user_mr(mr, mapping),
        })
    }

    /// Fast-registers `umem`, which is writable if the permissions are. Sleeps.
    pub(crate) fn fast_reg(&self, umem: &Arc<Umem>, qp: GetRegQp<'_>) -> Result<UmemReg> {
        if umem.range().pages() > Self::max_pages(self.domain)? as usize {
            return Err(E2BIG);
        }
        let ordering = if self.quirks.orders_fast_registration {
            DmaOrdering::Strong
        } else if self.domain.forbids_relaxed.get() {
            let why = "the domain forbids relaxed ordering, which this driver may choose";
            return Err(log_err!(EOPNOTSUPP, "{}", why));
        } else {
            DmaOrdering::DeviceDefined
        };
        let (qp, mut retries) = (qp()?, 0);
        // Each try has a new MR, since a flush leaves the last one in an unknown state.
        loop {
            let _guard = self.domain.node().enter()?;
            let mut reg = UmemReg {
                extent: extent(umem.range(), MrKeys::default(), ordering),
                reg: Reg::new(Some(self.dma_map(umem)?)),
            };
            // SAFETY: `reg` has no MR yet, and we hold an active reference to the domain.
            let Err(error) = (unsafe { self.register_next_key(&mut reg, qp.arc(), retries) })
            else {
                return Ok(reg);
            };
            // SAFETY: The QP has finished with the request, and nobody has seen the keys.
            unsafe { reg.dereg(self.domain) }?;
            if error != ECANCELED {
                return Err(error);
            }
            retries += 1;
        }
    }

    fn dma_map(&self, umem: &Arc<Umem>) -> Result<UmemMapping> {
        let (adapter, range) = (&self.domain.adapter, umem.range());
        let mut table = SgTable::new(adapter, range.pages() as u32, GFP_KERNEL, NumaNode::NO_NODE)?;
        for (page, offset, part) in umem.parts(0, range.size())? {
            let (address, len) = (page.physical() + offset as u64, part.len());
            // SAFETY: The range is within one page, which has a `struct page`.
            unsafe { table.push(PhysRange { address, len }) }?;
        }
        let direction = if self.permissions.writes() {
            DataDirection::Bidirectional
        } else {
            DataDirection::ToDevice
        };
        Ok(UmemMapping {
            // SAFETY: `umem` is dropped after the table, and the domain keeps the adapter.
            table: Some(unsafe { CoherentSgTable::map(table, direction) }?),
            umem: Some(umem.clone()),
        })
    }

    /// Gives `reg` a new key, and for kernel memory a new I/O address. Sleeps.
    ///
    /// After a failure the state of its MR is unknown, so that must be deregistered.
    ///
    /// # Safety
    ///
    /// `reg` is of this domain and these permissions. Its last key is invalidated, and no work
    /// request that names it can still run.
    pub(crate) unsafe fn rekey(&self, reg: &mut UmemReg, qp: &Arc<RegQp>) -> Result {
        let _guard = self.domain.node().enter()?;
        reg.extent.address = reg.umem().ok_or(EINVAL)?.next_iova();
        // SAFETY: The MR is invalid and unused, and we hold an active reference to the domain.
        unsafe { self.register_next_key(reg, qp, 0) }
    }

    /// # Safety
    ///
    /// The caller holds an active reference to the domain. `reg` is of that domain, has no valid
    /// key, and is named by no work request.
    unsafe fn register_next_key(&self, reg: &mut UmemReg, qp: &Arc<RegQp>, retries: u32) -> Result {
        let range = reg.umem().ok_or(EINVAL)?.range();
        let UmemReg { extent, reg } = reg;
        if reg.is_spent() {
            let (domain, pages) = (self.domain, range.pages() as u32);
            // SAFETY: No work request names the old MR, and the domain outlasts the new one.
            unsafe { reg.replace_mr(domain, pages, KEYS_PER_MR, &domain.leaked) }?;
            let table = reg.memory().and_then(|memory| memory.table.as_ref());
            let table = table.ok_or(EINVAL)?.list();
            // SAFETY: The MR is new.
            let offset = unsafe { reg.map_sg(table, PAGE_SIZE as u32, extent.size) }?;
            // The device goes by the I/O address's offset in its page, which is the CPU's.
            if offset as usize != range.offset() {
                let why = "the IOMMU maps the memory at another offset in its page";
                return Err(log_err!(EOPNOTSUPP, "{}", why));
            }
        }
        // SAFETY: The MR is invalid and unused, and has the pages of the memory in `reg`.
        let (keys, wr) = unsafe { reg.next_key(extent.address, self.permissions, None) }?;
        (extent.lkey, extent.rkey) = (keys.lkey, keys.rkey);
        // SAFETY: The MR is of the QP's domain, and `reg` keeps it during the call.
        unsafe { qp.run(wr, retries) }
    }
}

fn extent(range: AddrRange, keys: MrKeys, ordering: DmaOrdering) -> Extent {
    Extent {
        address: range.start() as u64,
        size: range.size() as u64,
        lkey: keys.lkey,
        rkey: keys.rkey,
        ordering,
    }
}
