// SPDX-License-Identifier: GPL-2.0

//! MRs, as the RDMA core has them. Their states are their users' business.

mod dif;
mod integrity;
mod list;
mod quirks;
mod sg_table;
mod source;
mod user;

pub use dif::{Dif, DifField, Integrity, Mismatch};
pub(crate) use integrity::{IntegrityStatus, Protected};
pub(crate) use list::{ListOwner, MrInitAttr, MrList, RawPd};
pub(crate) use quirks::DriverQuirks;
pub(crate) use sg_table::{CoherentSgTable, SgTable};
pub(crate) use source::SourceIter;
pub use source::{Memory, Source};
pub(crate) use user::IoPins;
pub use user::UserMemory;

use super::{domain::DomainInner, wr::SendWr};
use crate::{
    bindings,
    object::Resource,
    sys::{addr_range::AddrRange, log::log_err},
};
use core::ptr::{null_mut, NonNull};
use kernel::{
    alloc::NumaNode,
    error::{from_err_ptr, to_result},
    page::PAGE_SIZE,
    prelude::*,
};

pub(crate) const LOCAL_WRITE: u32 = bindings::IB_ACCESS_LOCAL_WRITE;
pub(crate) const REMOTE_READ: u32 = bindings::IB_ACCESS_REMOTE_READ;
pub(crate) const REMOTE_WRITE: u32 = bindings::IB_ACCESS_REMOTE_WRITE;
pub(crate) const RELAXED_ORDERING: u32 = bindings::IB_ACCESS_RELAXED_ORDERING;

/// A run of physical addresses, or of DMA addresses if its source is mapped already.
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

/// What a device can do with fast-registration MRs.
pub(crate) struct MrCaps {
    /// The longest page list.
    pub(crate) pages: u32,
    /// One bit for each page size.
    pub(crate) page_sizes: u64,
    /// The longest list of an integrity MR, or 0 if there are none.
    pub(crate) integrity_pages: u32,
    pub(crate) gaps: bool,
    pub(crate) node: NumaNode,
}

impl MrCaps {
    /// Fails with `EOPNOTSUPP` if the device has no fast registration, or with `ENODEV`.
    pub(crate) fn of(domain: &DomainInner) -> Result<Self> {
        let _guard = domain.node().enter()?;
        let device = domain.adapter.as_raw();
        // SAFETY: The device is valid inside the domain's gate.
        let (attrs, node) = unsafe {
            (
                &(*device).attrs,
                bindings::ibal_helper_ibdev_to_node(device),
            )
        };
        let capable = attrs.device_cap_flags & bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64 != 0;
        if !capable || attrs.max_fast_reg_page_list_len == 0 {
            return Err(EOPNOTSUPP);
        }
        Ok(Self {
            pages: attrs.max_fast_reg_page_list_len,
            integrity_pages: match attrs.kernel_cap_flags
                & u64::from(bindings::IBK_INTEGRITY_HANDOVER)
            {
                0 => 0,
                _ => attrs.max_pi_fast_reg_page_list_len,
            },
            page_sizes: attrs.page_size_cap,
            gaps: attrs.kernel_cap_flags & u64::from(bindings::IBK_SG_GAPS_REG) != 0,
            node: NumaNode::new(node).unwrap_or(NumaNode::NO_NODE),
        })
    }

    /// The CPU's page size, or else the next smaller one: irdma has none between 4 KiB and 2 MiB.
    pub(crate) fn default_page_size(&self) -> u32 {
        let fitting = self.page_sizes & (2 * PAGE_SIZE as u64 - 1);
        1 << fitting.checked_ilog2().unwrap_or(PAGE_SIZE.ilog2())
    }
}

/// Whether the allocator may be asked for `node`. `NumaNode` checks only the kernel's maximum.
pub(crate) fn is_possible(node: NumaNode) -> bool {
    let number = (0..bindings::MAX_NUMNODES as c_int).find(|at| NumaNode::new(*at) == Ok(node));
    // SAFETY: The number is below that maximum.
    number.is_none_or(|number| unsafe { bindings::ibal_helper_node_possible(number) })
}

/// The keys of one registration.
#[derive(Clone, Copy, Default)]
pub(crate) struct MrKeys {
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
}

/// An `ib_mr`. It is neither counted nor freed on drop, so most of its methods are `unsafe`.
pub(crate) struct RawMr(NonNull<bindings::ib_mr>);

// SAFETY: An MR is not tied to a thread.
unsafe impl Send for RawMr {}
// SAFETY: The methods that follow the pointer leave exclusion to their callers.
unsafe impl Sync for RawMr {}

impl RawMr {
    /// Allocates an MR for `pages` pages, or with `gaps` for that many fragments. Sleeps.
    ///
    /// # Safety
    ///
    /// `domain` is not released until the MR is destroyed.
    pub(crate) unsafe fn allocate(domain: &DomainInner, pages: u32, gaps: bool) -> Result<Self> {
        let kind = match gaps {
            true => bindings::IB_MR_TYPE_SG_GAPS,
            false => bindings::IB_MR_TYPE_MEM_REG,
        };
        // SAFETY: The PD is valid, by this function's contract.
        let mr = from_err_ptr(unsafe { bindings::ib_alloc_mr(domain.as_raw_pd(), kind, pages) })?;
        NonNull::new(mr).map(Self).ok_or(ENOMEM)
    }

    /// Has the provider pin `range` of the calling process, and register it at its own address.
    /// Sleeps.
    ///
    /// # Safety
    ///
    /// As for [`RawMr::allocate`], and [`DriverQuirks::pins_user_memory`] holds.
    pub(crate) unsafe fn of_user(
        domain: &DomainInner,
        range: AddrRange,
        access: u32,
    ) -> Result<(Self, MrKeys)> {
        let (pd, start, len) = (
            domain.as_raw_pd(),
            range.start() as u64,
            range.size() as u64,
        );
        // SAFETY: The PD is valid, and the provider copes without user data.
        let mr = unsafe { bindings::ib_reg_user_mr(pd, start, len, start, access as c_int) };
        let mr = NonNull::new(from_err_ptr(mr)?).ok_or(ENOMEM)?;
        // SAFETY: The MR was just made.
        let (lkey, rkey) = unsafe { ((*mr.as_ptr()).lkey, (*mr.as_ptr()).rkey) };
        Ok((Self(mr), MrKeys { lkey, rkey }))
    }

    /// Gives the MR the pages of `list`. Returns how many bytes it took, and the offset of the
    /// first one in its page. Unless that is all of them, the MR is not fit to be registered.
    ///
    /// # Safety
    ///
    /// The MR is not destroyed, nobody else uses it, and no work request that names it is queued.
    #[inline]
    pub(crate) unsafe fn map_sg(&self, list: &SgTable, page_size: u32) -> Result<(u64, u32)> {
        let (mr, (entries, count)) = (self.0.as_ptr(), list.mapped());
        let mut offset = 0;
        // SAFETY: The MR is ours, and the list has that many mapped entries.
        let whole = unsafe { bindings::ib_map_mr_sg(mr, entries, count, &mut offset, page_size) };
        to_result(whole)?;
        // hns fails in this way, and leaves the length and the pages of the last mapping.
        if whole == 0 && offset == 0 {
            return Err(log_err!(ENOMEM, "the device mapped nothing"));
        }
        // SAFETY: The MR is ours.
        let (length, iova) = unsafe { ((*mr).length, (*mr).iova) };
        Ok((length, iova as u32 & page_size.wrapping_sub(1)))
    }

    /// Sets the I/O address and the key's low byte for the next registration.
    ///
    /// # Safety
    ///
    /// As for [`RawMr::map_sg`].
    #[inline]
    pub(crate) unsafe fn set_iova_and_key(&self, iova: u64, key: u8) -> MrKeys {
        let mr = self.0.as_ptr();
        let with_key = |old: u32| (old & !0xff) | u32::from(key);
        // SAFETY: The MR is ours.
        let (lkey, rkey) = unsafe { (with_key((*mr).lkey), with_key((*mr).rkey)) };
        // SAFETY: The MR is ours, and these fields are its consumer's to set.
        unsafe { ((*mr).iova, (*mr).lkey, (*mr).rkey) = (iova, lkey, rkey) };
        MrKeys { lkey, rkey }
    }

    /// The request that registers what was loaded, with `ib_access_flags`.
    #[inline]
    pub(crate) fn register(&self, keys: MrKeys, access: u32) -> SendWr {
        let mut request = SendWr::new(bindings::IB_WR_REG_MR, None);
        request.wr.reg.mr = self.0.as_ptr();
        request.wr.reg.key = keys.rkey;
        request.wr.reg.access = access as c_int;
        request
    }

    /// The same for an integrity MR.
    pub(crate) fn register_integrity(&self, keys: MrKeys, access: u32) -> SendWr {
        let mut request = self.register(keys, access);
        request.wr.plain.opcode = bindings::IB_WR_REG_MR_INTEGRITY;
        request
    }

    /// # Safety
    ///
    /// The MR is not destroyed, and nobody is changing it.
    pub(crate) unsafe fn rkey(&self) -> u32 {
        // SAFETY: By this function's contract.
        unsafe { (*self.0.as_ptr()).rkey }
    }

    pub(super) fn is(&self, mr: *mut bindings::ib_mr) -> bool {
        self.0.as_ptr() == mr
    }

    /// Kills the MR's keys, whatever its state, and frees it. Sleeps.
    ///
    /// # Safety
    ///
    /// Called once. Nobody else uses the MR, and no work request that names it can still be
    /// posted or run.
    pub(crate) unsafe fn destroy(&self) -> Result {
        // SAFETY: By this function's contract.
        to_result(unsafe { bindings::ib_dereg_mr_user(self.0.as_ptr(), null_mut()) })
    }
}
