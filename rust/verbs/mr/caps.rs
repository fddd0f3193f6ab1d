// SPDX-License-Identifier: GPL-2.0

//! What a device can do with MRs, by its attributes.

use crate::{bindings, object::Resource, sys::log_err, verbs::domain::DomainInner};
use kernel::{alloc::NumaNode, page::PAGE_SIZE, prelude::*};

/// A device's limits for fast registration.
pub(crate) struct MrCaps {
    /// The longest page list.
    pub(crate) pages: u32,
    /// One bit for each page size.
    pub(crate) page_sizes: u64,
    /// The longest list of an integrity MR, or 0 if the device has no such MRs.
    pub(crate) integrity_pages: u32,
    /// The device has `IB_MR_TYPE_SG_GAPS`.
    pub(crate) gaps: bool,
    pub(crate) node: NumaNode,
}

impl MrCaps {
    /// Fails with `EOPNOTSUPP` if the device has no fast registration, or with `ENODEV`.
    pub(crate) fn of(domain: &DomainInner) -> Result<Self> {
        let _guard = domain.node().enter()?;
        let device = domain.adapter.as_raw();
        // SAFETY: The device is valid while the active reference on the domain is held, and its
        // attributes do not change once it is registered.
        let attrs = unsafe { &(*device).attrs };
        // SAFETY: The device is valid while the active reference on the domain is held.
        let node = unsafe { bindings::ibal_helper_ibdev_to_node(device) };
        let quirks = domain.adapter.quirks()?;
        let capable = attrs.device_cap_flags & bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64 != 0;
        if !capable || quirks.max_pages == 0 {
            return Err(log_err!(EOPNOTSUPP, "the device has no fast registration"));
        }
        let has = |flag: u32| attrs.kernel_cap_flags & u64::from(flag) != 0;
        let integrity = has(bindings::IBK_INTEGRITY_HANDOVER);
        Ok(Self {
            pages: quirks.max_pages,
            integrity_pages: attrs.max_pi_fast_reg_page_list_len * u32::from(integrity),
            page_sizes: quirks.page_sizes,
            gaps: has(bindings::IBK_SG_GAPS_REG),
            node: NumaNode::new(node).unwrap_or(NumaNode::NO_NODE),
        })
    }

    /// Like [`MrCaps::of`], for MRs that are invalidated and used again.
    pub(crate) fn for_reuse(domain: &DomainInner) -> Result<Self> {
        if !domain.adapter.quirks()?.has_local_inv {
            return Err(log_err!(EOPNOTSUPP, "the driver cannot invalidate a key"));
        }
        Self::of(domain)
    }

    /// Fails with `ENODEV`.
    pub(crate) fn has_atomics(domain: &DomainInner) -> Result<bool> {
        let _guard = domain.node().enter()?;
        // SAFETY: The device is valid while the active reference on the domain is held.
        Ok(unsafe { (*domain.adapter.as_raw()).attrs.atomic_cap } != bindings::IB_ATOMIC_NONE)
    }

    /// The MR page size for a ULP's pages of `size` bytes. Fails with `EINVAL` if there is none.
    ///
    /// The CPU's page may be made of smaller ones: irdma has no size between 4 KiB and 2 MiB.
    pub(crate) fn mr_page_size(&self, size: u32) -> Result<u32> {
        let usable = match size as usize {
            PAGE_SIZE => 2 * u64::from(size) - 1,
            _ => u64::from(size) * u64::from(size.is_power_of_two()),
        };
        let shift = (self.page_sizes & usable).checked_ilog2();
        let shift =
            shift.ok_or_else(|| log_err!(EINVAL, "the device has no MR page size of {size}"))?;
        Ok(1 << shift)
    }

    /// How many pages of `size` bytes fit in one MR. Fails as [`MrCaps::mr_page_size`] does.
    pub(crate) fn pages_of(&self, size: u32) -> Result<u32> {
        Ok(self.pages >> (size.trailing_zeros() - self.mr_page_size(size)?.trailing_zeros()))
    }
}

/// `node_possible()`, or `true` for no node. `NumaNode` itself checks only for `MAX_NUMNODES`.
pub(crate) fn node_possible(node: NumaNode) -> bool {
    let nid = (0..bindings::MAX_NUMNODES as c_int).find(|nid| NumaNode::new(*nid) == Ok(node));
    // SAFETY: `nid` is below `MAX_NUMNODES`.
    nid.is_none_or(|nid| unsafe { bindings::ibal_helper_node_possible(nid) })
}
