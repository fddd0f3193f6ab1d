// SPDX-License-Identifier: GPL-2.0

//! Wrappers for `struct ib_mr`, and for the memory that an MR covers.
//!
//! [`RawMr`] has the verbs on an MR. It tracks no state: that is left to its users in `mr`. To map
//! memory, they walk a [`Source`], copy its fragments to an [`SgTable`], DMA-map that, and pass it
//! to [`RawMr::map_sg`].

mod caps;
mod dif;
mod fragments;
mod list;
mod sg_table;
mod source;
mod user;

pub(crate) use caps::{node_possible, MrCaps};
pub use dif::{Dif, DifField, Integrity, Mismatch};
pub(crate) use dif::{IntegrityStatus, PiSgLists};
pub(crate) use list::{MrList, MrListId};
pub(crate) use sg_table::{CoherentSgTable, SgTable};
pub(crate) use source::SourceIter;
pub use source::{Memory, Source};
pub(crate) use user::IoPins;
pub use user::UserMemory;

use super::{domain::DomainInner, wr::SendWr, DriverQuirks};
use crate::{
    bindings,
    sys::{log_err, AddrRange},
};
use core::{
    marker::PhantomData,
    ptr::{null_mut, without_provenance_mut, NonNull},
};
use fragments::SgIter;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
};

pub(crate) const LOCAL_WRITE: u32 = bindings::IB_ACCESS_LOCAL_WRITE;
pub(crate) const REMOTE_ATOMIC: u32 = bindings::IB_ACCESS_REMOTE_ATOMIC;
pub(crate) const REMOTE_READ: u32 = bindings::IB_ACCESS_REMOTE_READ;
pub(crate) const REMOTE_WRITE: u32 = bindings::IB_ACCESS_REMOTE_WRITE;
pub(crate) const RELAXED_ORDERING: u32 = bindings::IB_ACCESS_RELAXED_ORDERING;

/// A range of physical addresses, or of DMA addresses if its source is already DMA-mapped.
#[derive(Clone, Copy, Default)]
pub(crate) struct PhysRange {
    pub(crate) address: u64,
    pub(crate) len: usize,
}

impl PhysRange {
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.address.wrapping_add(self.len as u64)
    }
}

/// A scatterlist, and the number of its entries that have DMA addresses.
type MappedSg = (*mut bindings::scatterlist, c_int);

/// A scatterlist that its ULP has DMA-mapped.
///
/// # Invariants
///
/// The list is valid and unchanged for `'a`, and has as many DMA-mapped entries as it says.
#[derive(Clone, Copy)]
pub(crate) struct DmaList<'a>(SgIter, PhantomData<&'a ()>);

impl<'a> DmaList<'a> {
    /// # Safety
    ///
    /// `list` must meet the invariants.
    #[inline]
    unsafe fn new(list: SgIter) -> Self {
        Self(list, PhantomData)
    }

    #[inline]
    pub(crate) fn count(&self) -> u32 {
        self.0.left
    }

    /// The DMA address and length of each entry.
    #[inline]
    pub(crate) fn entries(mut self) -> impl Iterator<Item = PhysRange> + 'a {
        core::iter::from_fn(move || self.0.next_dma())
    }

    /// The length of the first entry, or 0.
    #[inline(always)]
    pub(crate) fn first_len(mut self) -> usize {
        self.0.next_dma().map_or(0, |entry| entry.len)
    }

    /// The largest of the page `sizes` that has no gap of the list inside a page, but no more than
    /// twice the list's length. A larger one would save nothing.
    #[inline(never)]
    pub(crate) fn largest_page_size(mut self, sizes: u32) -> Option<u32> {
        let first = self.0.next_dma()?;
        let (mut sizes, mut end, mut len) = (u64::from(sizes), first.end(), first.len as u64);
        while let Some(next) = self.0.next_dma().filter(|_| sizes != 0) {
            if next.address != end {
                let gap = end | next.address;
                sizes &= gap ^ gap.wrapping_sub(1);
            }
            (end, len) = (next.end(), len.wrapping_add(next.len as u64));
        }
        let useful = sizes & (u64::MAX >> len.leading_zeros().saturating_sub(1));
        Some(1 << useful.checked_ilog2()?)
    }

    /// Whether no entry is empty or missing. `ib_sg_to_pages()` gives an empty one a whole page.
    #[inline]
    pub(crate) fn is_well_formed(mut self) -> bool {
        (0..self.count()).all(|_| self.0.next_dma().is_some_and(|entry| entry.len != 0))
    }
}

/// The keys of one registration.
#[derive(Clone, Copy, Default)]
pub(crate) struct MrKeys {
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
}

/// The arguments of `ib_alloc_mr()` or `ib_alloc_mr_integrity()`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct MrInitAttr {
    mr_type: bindings::ib_mr_type,
    pub(crate) max_sg: u32,
    /// Used only with `IB_MR_TYPE_INTEGRITY`.
    max_meta_sg: u32,
}

impl MrInitAttr {
    pub(crate) fn new(mr_type: bindings::ib_mr_type, max_sg: u32, max_meta_sg: u32) -> Self {
        Self {
            mr_type,
            max_sg,
            max_meta_sg,
        }
    }

    /// An estimate of the memory that a driver allocates for such an MR.
    pub(crate) fn mr_bytes(&self) -> usize {
        let integrity = self.mr_type == bindings::IB_MR_TYPE_INTEGRITY;
        let meta_sg = if integrity { self.max_meta_sg } else { 0 };
        RawMr::bytes((self.max_sg as usize).saturating_add(meta_sg as usize))
    }

    /// The MR type, as debugfs shows it.
    pub(crate) fn type_name(&self) -> &'static str {
        match self.mr_type {
            bindings::IB_MR_TYPE_MEM_REG => "mem_reg",
            bindings::IB_MR_TYPE_SG_GAPS => "sg_gaps",
            bindings::IB_MR_TYPE_INTEGRITY => "integrity",
            _ => "other",
        }
    }
}

/// A pointer to an `ib_pd`. It holds no reference.
#[derive(Clone, Copy)]
pub(crate) struct RawPd(*mut bindings::ib_pd);

// SAFETY: A PD is not tied to a thread.
unsafe impl Send for RawPd {}
// SAFETY: Any number of threads may allocate MRs in a PD at once.
unsafe impl Sync for RawPd {}

/// A pointer to an `ib_mr`. It holds no reference and frees nothing on drop.
///
/// The MR is *valid* below from its allocation until [`RawMr::destroy`], whatever its keys' state.
pub(crate) struct RawMr(NonNull<bindings::ib_mr>);

// SAFETY: An MR is not tied to a thread.
unsafe impl Send for RawMr {}
// SAFETY: Each method that follows the pointer is unsafe, and requires the exclusion that it needs.
unsafe impl Sync for RawMr {}

impl RawMr {
    /// An estimate of the memory that a driver allocates for an MR of `pages` pages.
    fn bytes(pages: usize) -> usize {
        pages.saturating_mul(16).saturating_add(768)
    }

    #[inline]
    pub(crate) fn from_raw(mr: *mut bindings::ib_mr) -> Option<Self> {
        NonNull::new(mr).map(Self)
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut bindings::ib_mr {
        self.0.as_ptr()
    }

    /// `ib_alloc_mr()`, or `ib_alloc_mr_integrity()` for that type. Sleeps.
    ///
    /// # Safety
    ///
    /// `pd` is valid until the MR is destroyed.
    pub(crate) unsafe fn new(RawPd(pd): RawPd, mut attr: MrInitAttr) -> Result<Self> {
        // SAFETY: `pd` is valid, so its device is registered.
        if unsafe { DriverQuirks::of((*pd).device) }.rounds_up_pages && attr.max_sg != 0 {
            attr.max_sg = attr.max_sg.checked_next_power_of_two().ok_or(EINVAL)?;
        }
        // SAFETY: `pd` is valid. The core and the driver check the other arguments.
        let mr = unsafe {
            if attr.mr_type == bindings::IB_MR_TYPE_INTEGRITY {
                bindings::ib_alloc_mr_integrity(pd, attr.max_sg, attr.max_meta_sg)
            } else {
                bindings::ib_alloc_mr(pd, attr.mr_type, attr.max_sg)
            }
        };
        Self::from_raw(from_err_ptr(mr)?).ok_or(ENOMEM)
    }

    /// Allocates an MR for `pages` pages, or with `gaps` for that many fragments. Sleeps.
    ///
    /// # Safety
    ///
    /// `domain` is not released until the MR is destroyed.
    pub(crate) unsafe fn allocate(domain: &DomainInner, pages: u32, gaps: bool) -> Result<Self> {
        let mut attr = MrInitAttr::new(bindings::IB_MR_TYPE_MEM_REG, pages, 0);
        if gaps {
            attr.mr_type = bindings::IB_MR_TYPE_SG_GAPS;
        }
        // SAFETY: The PD is valid until `domain` is released, which the MR does not outlast.
        unsafe { Self::new(RawPd(domain.as_raw_pd()), attr) }
    }

    /// Allocates an integrity MR for `pages` data entries, and as many protection entries. Sleeps.
    ///
    /// # Safety
    ///
    /// `domain` is not released until the MR is destroyed.
    pub(crate) unsafe fn allocate_integrity(domain: &DomainInner, pages: u32) -> Result<Self> {
        let attr = MrInitAttr::new(bindings::IB_MR_TYPE_INTEGRITY, pages, pages);
        // SAFETY: The PD is valid until `domain` is released, which the MR does not outlast.
        unsafe { Self::new(RawPd(domain.as_raw_pd()), attr) }
    }

    /// `ib_reg_user_mr()`: the driver pins `range` of the calling process, and registers it with
    /// the user address as its I/O address. Sleeps.
    ///
    /// # Safety
    ///
    /// `domain` is not released until the MR is destroyed, and its driver has
    /// [`has_user_mrs`](super::DriverQuirks::has_user_mrs).
    pub(crate) unsafe fn reg_user(
        domain: &DomainInner,
        range: AddrRange,
        access: u32,
    ) -> Result<(Self, MrKeys)> {
        let (pd, start) = (domain.as_raw_pd(), range.start() as u64);
        let len = range.size() as u64;
        // SAFETY: The PD is valid, and its driver accepts the null `udata` that this passes.
        let mr = unsafe { bindings::ib_reg_user_mr(pd, start, len, start, access as c_int) };
        let mr = Self::from_raw(from_err_ptr(mr)?).ok_or(ENOMEM)?;
        // SAFETY: The MR is new, so it is valid and nobody else uses it.
        let (lkey, rkey) = unsafe { ((*mr.as_raw()).lkey, (*mr.as_raw()).rkey) };
        Ok((mr, MrKeys { lkey, rkey }))
    }

    /// `ib_map_mr_sg()`. Returns the number of bytes that were mapped, and the offset of the first
    /// in its page. The MR must not be registered unless that is all of `table`.
    ///
    /// # Safety
    ///
    /// The MR is valid, nobody else uses it, and no work request that names it is queued.
    #[inline(always)]
    pub(crate) unsafe fn map_sg(&self, table: &SgTable, page_size: u32) -> Result<(u64, u32)> {
        // SAFETY: The MR is valid and ours alone, and no work request names it.
        let (_, iova, length) = unsafe { self.map_entries(table.mapped(), page_size) }?;
        Ok((length, iova as u32 & page_size.wrapping_sub(1)))
    }

    /// Like [`RawMr::map_sg`], but fails with `E2BIG` unless the MR takes all of `list`, whatever
    /// the reason.
    ///
    /// # Safety
    ///
    /// The MR is valid, nobody else uses it, and no work request that names it is queued.
    #[inline(always)]
    pub(crate) unsafe fn map_all(&self, list: DmaList<'_>, page_size: u32) -> Result<(u64, u32)> {
        let (sg, nents) = (list.0.next, list.0.left as c_int);
        // SAFETY: The MR is valid and ours alone, and no work request names it.
        let result = unsafe { self.map_entries((sg, nents), page_size) };
        // An MR of one page reports a longer first entry with the driver's own errno.
        let (mapped, iova, length) = result.map_err(|_| E2BIG)?;
        if mapped != nents {
            return Err(E2BIG);
        }
        Ok((length, iova as u32 & page_size.wrapping_sub(1)))
    }

    /// Returns the number of whole entries that were mapped, and the MR's address and length.
    ///
    /// # Safety
    ///
    /// The MR is valid, nobody else uses it, and no work request that names it is queued. `sg` has
    /// `nents` DMA-mapped entries.
    #[inline(always)]
    unsafe fn map_entries(&self, (sg, nents): MappedSg, size: u32) -> Result<(c_int, u64, u64)> {
        let (mr, mut offset) = (self.as_raw(), 0);
        // SAFETY: The MR is valid and ours alone, and `sg` has `nents` DMA-mapped entries.
        let mapped = unsafe { bindings::ib_map_mr_sg(mr, sg, nents, &mut offset, size) };
        if mapped <= 0 {
            // SAFETY: The MR is valid.
            unsafe { self.check_partly_mapped(mapped, offset) }?;
        }
        // SAFETY: The MR is valid and ours alone.
        Ok(unsafe { (mapped, (*mr).iova, (*mr).length) })
    }

    /// Fails unless `ib_map_mr_sg()`, which returned `mapped`, has mapped a part of the first entry.
    ///
    /// # Safety
    ///
    /// The MR is valid.
    #[cold]
    unsafe fn check_partly_mapped(&self, mapped: c_int, offset: u32) -> Result {
        to_result(mapped)?;
        // SAFETY: The MR is valid, so its device is registered.
        let quirks = unsafe { DriverQuirks::of((*self.as_raw()).device) };
        // This is how hns fails. It leaves the length and the pages of the previous mapping.
        if offset == 0 && !quirks.ignores_sg_offset {
            return Err(log_err!(ENOMEM, "the device mapped nothing"));
        }
        Ok(())
    }

    /// The I/O address that the last mapping or [`RawMr::set_iova_and_key`] has set.
    ///
    /// # Safety
    ///
    /// The MR is valid, and nobody else uses it.
    pub(crate) unsafe fn iova(&self) -> u64 {
        // SAFETY: The MR is valid, and no write races with this read.
        unsafe { (*self.as_raw()).iova }
    }

    /// `ib_map_mr_sg_pi()`. Returns the I/O address and the length that the device chose.
    ///
    /// # Safety
    ///
    /// The MR is a valid integrity MR, nobody else uses it, and no work request that names it is
    /// queued.
    pub(crate) unsafe fn map_sg_pi(
        &self,
        lists: &PiSgLists<'_>,
        page_size: u32,
    ) -> Result<(u64, u64)> {
        let (mr, null) = (self.as_raw(), null_mut());
        let ((data, nents), (meta, meta_nents)) = (lists.data, lists.protection);
        // SAFETY: The MR is ours alone, and an integrity MR has `sig_attrs`. They are set first,
        // since the mapping adds to them. Each list has that many DMA-mapped entries.
        to_result(unsafe {
            *(*mr).sig_attrs = lists.attrs;
            bindings::ib_map_mr_sg_pi(mr, data, nents, null, meta, meta_nents, null, page_size)
        })?;
        // SAFETY: The MR is valid and ours alone.
        Ok(unsafe { ((*mr).iova, (*mr).length) })
    }

    /// Sets the I/O address and the low byte of the keys for the next registration.
    ///
    /// # Safety
    ///
    /// The MR is valid, nobody else uses it, and no work request that names it is queued.
    #[inline]
    pub(crate) unsafe fn set_iova_and_key(&self, iova: u64, key: u8) -> MrKeys {
        let mr = self.as_raw();
        let with_key = |old: u32| (old & !0xff) | u32::from(key);
        // SAFETY: The MR is valid and ours alone.
        let (lkey, rkey) = unsafe { (with_key((*mr).lkey), with_key((*mr).rkey)) };
        // SAFETY: The MR is valid and ours alone, and its consumer may set these fields.
        unsafe { ((*mr).iova, (*mr).lkey, (*mr).rkey) = (iova, lkey, rkey) };
        MrKeys { lkey, rkey }
    }

    /// An `IB_WR_REG_MR` for the current mapping. `access` has `ib_access_flags`.
    #[inline]
    pub(crate) fn register(&self, keys: MrKeys, access: u32) -> SendWr {
        let mut request = SendWr::new(bindings::IB_WR_REG_MR, None);
        request.wr.reg.mr = self.as_raw();
        request.wr.reg.key = keys.rkey;
        request.wr.reg.access = access as c_int;
        request
    }

    /// An `IB_WR_REG_MR_INTEGRITY` for the current mapping.
    #[inline]
    pub(crate) fn register_integrity(&self, keys: MrKeys, access: u32) -> SendWr {
        let mut request = self.register(keys, access);
        request.wr.plain.opcode = bindings::IB_WR_REG_MR_INTEGRITY;
        request
    }

    /// # Safety
    ///
    /// The MR is valid, and nobody is changing its keys.
    pub(crate) unsafe fn rkey(&self) -> u32 {
        // SAFETY: The MR is valid, and no write races with this read.
        unsafe { (*self.as_raw()).rkey }
    }

    /// # Safety
    ///
    /// The MR is valid.
    pub(crate) unsafe fn restrack_id(&self) -> u32 {
        // SAFETY: The MR is valid, and its ID never changes.
        unsafe { (*self.as_raw()).res.id }
    }

    /// `ib_check_mr_status()`.
    ///
    /// # Safety
    ///
    /// The MR is valid, and nobody else uses it.
    pub(crate) unsafe fn integrity_status(&self) -> Result<IntegrityStatus> {
        let (mut status, check) = (pin_init::zeroed(), bindings::IB_MR_CHECK_SIG_STATUS);
        // SAFETY: The MR is valid and ours alone, and `status` is valid for writes.
        to_result(unsafe { bindings::ib_check_mr_status(self.as_raw(), check, &mut status) })?;
        Ok(status)
    }

    /// Stores `context` in the MR's `qp_entry`, beside its complement. No list link looks like
    /// that, so [`RawMr::context`] can tell whether the field has since been used as a link.
    ///
    /// # Safety
    ///
    /// The MR is valid, is on no list, and nobody else uses it.
    #[inline]
    pub(crate) unsafe fn set_context(&self, context: NonNull<c_void>) {
        let next = context.as_ptr().cast::<bindings::list_head>();
        let prev = without_provenance_mut(!next.addr());
        // SAFETY: The MR is valid and ours alone, and no list uses its `qp_entry`.
        unsafe { self.qp_entry().write(bindings::list_head { next, prev }) };
    }

    /// What [`RawMr::set_context`] stored, unless it has been overwritten.
    ///
    /// # Safety
    ///
    /// The MR is valid, and nobody else uses it.
    #[inline]
    pub(crate) unsafe fn context(&self) -> Option<NonNull<c_void>> {
        // SAFETY: The MR is valid, and no write races with this read.
        let link = unsafe { self.qp_entry().read() };
        NonNull::new(link.next.cast()).filter(|_| link.prev.addr() == !link.next.addr())
    }

    /// # Safety
    ///
    /// The MR is valid.
    #[inline]
    unsafe fn qp_entry(&self) -> *mut bindings::list_head {
        // SAFETY: The MR is valid, so the field is within its allocation.
        unsafe { (&raw mut (*self.as_raw()).__bindgen_anon_1.qp_entry).cast() }
    }

    /// `ib_dereg_mr()`: revokes the MR's keys, in any state, and frees it. Sleeps.
    ///
    /// # Safety
    ///
    /// The MR is valid, and is not used again. No work request that names it can still be posted
    /// or run.
    pub(crate) unsafe fn destroy(&self) -> Result {
        // SAFETY: The MR is valid, and this is its last use.
        to_result(unsafe { bindings::ib_dereg_mr_user(self.as_raw(), null_mut()) })
    }
}
