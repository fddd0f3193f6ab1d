// SPDX-License-Identifier: GPL-2.0

//! Registering a [`Umem`] for as long as a region or a cache entry lasts.
//!
//! [`RegParams::register`] makes a [`UmemReg`] with one of two verbs:
//!
//! - `ib_reg_user_mr()`, for user memory of any size, if the driver is known to support that call
//!   from the kernel. The driver pins and maps the pages itself.
//! - A fast registration through a [`RegQp`], for all else. Only this kind can be invalidated, and
//!   given a new key with [`RegParams::rekey`].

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
        check_fits_in_ram, check_pinnable, classify_fault, leak_on_purpose, log_err,
        prepare_driver_pin, AddrRange, IntervalNotifier, IntervalOps, MmId, UserPages,
    },
    verbs::{
        CoherentSgTable, DomainInner, DriverQuirks, MrCaps, MrKeys, PhysRange, RawMr, SgTable,
        RELAXED_ORDERING,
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

/// How many times to register user memory whose pages change during the registration. The first
/// pin can itself change them, by breaking COW for example.
pub(crate) const MAX_PIN_ATTEMPTS: usize = 3;

/// One for each value of a key's low byte.
const KEYS_PER_MR: u16 = 256;

/// Returns the QP for a fast registration. It is not called if none is needed.
pub(crate) type GetRegQp<'a> = &'a mut dyn FnMut() -> Result<Handle<RegQp>>;

/// The memory of a [`UmemReg`]. `table` is declared first, so that it is unmapped first.
struct UmemMapping {
    /// `None` for an MR from `ib_reg_user_mr`, whose driver pins and maps the pages too.
    table: Option<CoherentSgTable>,
    /// `None` if only the driver has pinned the pages.
    umem: Option<Arc<Umem>>,
}

// SAFETY: `table` is accessed only through a `&mut UmemReg`, and `umem` is `Sync`.
unsafe impl Sync for UmemMapping {}

impl DmaMapped for UmemMapping {
    fn leak(mut self) {
        if let Some(table) = self.table.take() {
            table.leak();
        }
        if let Some(umem) = self.umem.take() {
            leak_on_purpose(umem);
        }
    }
}

impl Drop for UmemMapping {
    fn drop(&mut self) {
        // Without a table, the driver had pinned and charged the pages too.
        let pinned_twice = self.umem.as_ref().filter(|_| self.table.is_none());
        if let Some(pages) = pinned_twice.and_then(|umem| umem.user_pages()) {
            pages.end_driver_charge();
        }
    }
}

/// A registered [`Umem`]. Dropping it sleeps. Call [`UmemReg::dereg`] first, or the MR is leaked,
/// and the memory too if the key may be valid.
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

    /// Deregisters the MR, and keeps ibal's own pins and DMA mapping. Sleeps.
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

/// A flag that is set once the range's pages have changed.
impl IntervalOps for Atomic<bool> {
    fn range_changed(&self) {
        self.store(true, Relaxed);
    }
}

/// The domain, access flags and ordering for new registrations.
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
    /// Fails with `EOPNOTSUPP` or `ENODEV`.
    ///
    /// # Safety
    ///
    /// `domain` is not released until each [`UmemReg`] from the result is deregistered.
    pub(crate) unsafe fn new(
        domain: &'a DomainInner,
        permissions: Permissions,
        relaxed: bool,
    ) -> Result<Self> {
        let _guard = domain.node().enter()?;
        if permissions.contains(Permissions::REMOTE_ATOMIC) && !MrCaps::has_atomics(domain)? {
            return Err(log_err!(EOPNOTSUPP, "the device has no atomic operations"));
        }
        Ok(Self {
            domain,
            quirks: domain.adapter.quirks()?,
            permissions,
            relaxed: relaxed && !domain.forbids_relaxed.get(),
        })
    }

    /// The most CPU pages in a fast registration. Fails with `EOPNOTSUPP` or `ENODEV`.
    pub(crate) fn max_pages(domain: &DomainInner) -> Result<u32> {
        let pages = MrCaps::of(domain)?.pages_of(PAGE_SIZE as u32);
        Ok(pages.or(Err(EOPNOTSUPP))?.min(MAX_LEN / PAGE_SIZE as u32))
    }

    /// Refuses user memory with `E2BIG`, before it is pinned, if neither verb could register it.
    pub(crate) fn check_user_size(&self, range: AddrRange) -> Result {
        let fits = self.has_user_mrs() || range.pages() <= Self::max_pages(self.domain)? as usize;
        if !fits || range.size() as u64 > self.quirks.max_size {
            return Err(E2BIG);
        }
        check_fits_in_ram(range)
    }

    /// Whether [`RegParams::reg_user_mr`] works on this device.
    pub(crate) fn has_user_mrs(&self) -> bool {
        self.quirks.has_user_mrs
    }

    /// Why the driver cannot fast-register user memory, or kernel memory, with these parameters.
    fn fast_reg_obstacle(&self, is_user: bool) -> Option<&'static str> {
        let is_atomic = self.permissions.contains(Permissions::REMOTE_ATOMIC);
        if !self.quirks.fast_reg_is_ordered && self.domain.forbids_relaxed.get() {
            Some("the domain forbids relaxed ordering, which this driver may choose")
        } else if is_atomic && !self.quirks.fast_reg_has_atomics {
            Some("the driver's fast registration grants no atomic operations")
        } else if is_user && self.quirks.keeps_iova {
            Some("the driver's fast registration cannot have a user address")
        } else {
            None
        }
    }

    /// Whether [`RegParams::fast_reg`] accepts the user memory at `range`, given a QP.
    pub(crate) fn can_fast_reg(&self, range: AddrRange) -> bool {
        self.fast_reg_obstacle(true).is_none()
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
        // A driver can pin only the memory of the calling process.
        let driver_can_pin =
            |it: &&UserPages| self.has_user_mrs() && MmId::current() == Ok(it.mm_id());
        let Some(pages) = umem.user_pages().filter(driver_can_pin) else {
            return self.fast_reg(umem, qp);
        };
        if let Some(reg) = self.reg_user_mr_if_same(umem, pages)? {
            return Ok(reg);
        }
        // The range has been remapped or keeps changing, so only ibal's own pins have the pages.
        match self.fast_reg(umem, qp) {
            Err(error) if error == E2BIG || error == EOPNOTSUPP => Err(ESTALE),
            outcome => outcome,
        }
    }

    /// Registers `umem` with `ib_reg_user_mr()`, or returns `None` if that would pin other pages.
    ///
    /// The driver does not reveal which pages it pins. They are `pages` if the process maps those
    /// just before, and an MMU notifier sees no change from then until the driver has pinned.
    fn reg_user_mr_if_same(&self, umem: &Arc<Umem>, pages: &UserPages) -> Result<Option<UmemReg>> {
        let range = umem.range();
        for _ in 0..MAX_PIN_ATTEMPTS {
            let notifier = IntervalNotifier::new(range, Atomic::new(false))?;
            if !pages.are_mapped_at(range, self.permissions.writes())? {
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

    /// Has the driver pin and register what the calling process maps at `range`. Sleeps.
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
            pages.begin_driver_charge();
        }
        // Dropping this ends the driver charge, on the error paths too.
        let mapping = UmemMapping {
            table: None,
            umem: umem.cloned(),
        };
        let write = self.permissions.writes();
        prepare_driver_pin(range, write)?;
        let (flag, ordering) = if self.relaxed {
            (RELAXED_ORDERING, DmaOrdering::Relaxed)
        } else {
            (0, DmaOrdering::Strong)
        };
        let _guard = self.domain.node().enter()?;
        let access = self.permissions.flags() | flag;
        // SAFETY: The domain outlasts the MR, and `has_user_mrs` was checked above.
        let result = unsafe { RawMr::reg_user(self.domain, range, access) };
        let (mr, keys) = result.map_err(|error| {
            if error == EFAULT {
                return classify_fault(range, write);
            }
            if (error == EIO || error == EREMOTEIO) && self.would_bounce(range) {
                return EOPNOTSUPP;
            }
            // cxgb4 reports any failed pin as `ENOMEM`, on which a cache would evict entries.
            check_pinnable(range, write).err().unwrap_or(error)
        })?;
        Ok(UmemReg {
            extent: extent(range, keys, ordering),
            reg: Reg::from_user_mr(mr, mapping),
        })
    }

    /// Whether the first page of `range` cannot stay mapped, which a driver reports as an I/O error.
    fn would_bounce(&self, range: AddrRange) -> bool {
        let first = AddrRange::new(range.start(), 1)
            .and_then(|first| Umem::user(first, self.permissions.writes()));
        first.and_then(|umem| self.dma_map(&umem)).err() == Some(EOPNOTSUPP)
    }

    /// Fast-registers `umem`, which is writable if the permissions are. Sleeps.
    pub(crate) fn fast_reg(&self, umem: &Arc<Umem>, qp: GetRegQp<'_>) -> Result<UmemReg> {
        if umem.range().pages() > Self::max_pages(self.domain)? as usize {
            return Err(E2BIG);
        }
        if let Some(why) = self.fast_reg_obstacle(umem.user_pages().is_some()) {
            return Err(log_err!(EOPNOTSUPP, "{}", why));
        }
        let ordering = match self.quirks.fast_reg_is_ordered {
            true => DmaOrdering::Strong,
            false => DmaOrdering::DeviceDefined,
        };
        let qp = qp()?;
        let mut retries = 0;
        // Each attempt has a new MR, since a flush leaves the last one in an unknown state.
        loop {
            let _guard = self.domain.node().enter()?;
            let mut reg = UmemReg {
                extent: extent(umem.range(), MrKeys::default(), ordering),
                reg: Reg::new(Some(self.dma_map(umem)?)),
            };
            // SAFETY: `reg` has no MR yet, and we hold an active reference on the domain.
            let result = unsafe { self.register_next_key(&mut reg, qp.arc(), retries) };
            let Err(error) = result else {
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
            // SAFETY: `umem` is dropped after the table. The domain, which outlasts the
            // registration, keeps the adapter.
            table: Some(unsafe { CoherentSgTable::map(table, direction) }?),
            umem: Some(umem.clone()),
        })
    }

    /// Gives `reg` a new key, and for kernel memory a new I/O address. Sleeps.
    ///
    /// After a failure the state of the MR is unknown, and the caller must deregister it.
    ///
    /// # Safety
    ///
    /// `reg` is of this domain and these permissions. Its last key is invalidated, and no work
    /// request that names it can still run.
    pub(crate) unsafe fn rekey(&self, reg: &mut UmemReg, qp: &Arc<RegQp>) -> Result {
        let _guard = self.domain.node().enter()?;
        if !self.quirks.keeps_iova {
            reg.extent.address = reg.umem().ok_or(EINVAL)?.next_iova();
        }
        // SAFETY: The MR is invalid and unused, and we hold an active reference on the domain.
        unsafe { self.register_next_key(reg, qp, 0) }
    }

    /// Replaces the MR, and maps the memory into it with the largest page size that suits.
    ///
    /// The device takes the first page's offset from the I/O address. An IOMMU whose granule is
    /// below the CPU's page keeps only the offset within a granule, so that needs smaller pages.
    ///
    /// # Safety
    ///
    /// The caller holds an active reference on the domain. `reg` is of that domain, and is named by
    /// no work request.
    unsafe fn map_new_mr(&self, reg: &mut UmemReg) -> Result {
        let (domain, range) = (self.domain, reg.umem().ok_or(EINVAL)?.range());
        let (caps, UmemReg { extent, reg }) = (MrCaps::of(domain)?, reg);
        let shifts = (0..=PAGE_SIZE.ilog2()).rev();
        for shift in shifts.filter(|shift| caps.page_sizes >> shift & 1 != 0) {
            let mask = (1 << shift) - 1;
            let pages = ((range.offset() as u64 & mask) + extent.size + mask) >> shift;
            let pages = u32::try_from(pages).ok().filter(|it| *it <= caps.pages);
            let pages = pages.ok_or(E2BIG)?;
            // SAFETY: No work request names the old MR, and the domain outlasts the new one.
            unsafe { reg.replace_mr(domain, pages, KEYS_PER_MR, &domain.leaked) }?;
            let table = reg.memory().and_then(|memory| memory.table.as_ref());
            // SAFETY: The MR is new, so it has no valid key and no work request names it.
            let mapped =
                unsafe { reg.map_sg(table.ok_or(EINVAL)?.table(), 1 << shift, extent.size) };
            match mapped {
                Ok(iova) if self.quirks.keeps_iova => extent.address = iova,
                Ok(iova) if (iova ^ extent.address) & mask == 0 => {}
                // At another offset, the memory may also take one page more.
                Ok(_) | Err(EMSGSIZE) => continue,
                Err(error) => return Err(error),
            }
            return Ok(());
        }
        let why = "the device has no MR page as small as its IOMMU's";
        Err(log_err!(EOPNOTSUPP, "{}", why))
    }

    /// # Safety
    ///
    /// The caller holds an active reference on the domain. `reg` is of that domain, has no valid
    /// key, and is named by no work request.
    unsafe fn register_next_key(&self, reg: &mut UmemReg, qp: &Arc<RegQp>, retries: u32) -> Result {
        if reg.reg.is_spent() {
            // SAFETY: We hold an active reference on the domain, and no work request names the MR.
            unsafe { self.map_new_mr(reg) }?;
        }
        let UmemReg { extent, reg } = reg;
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
