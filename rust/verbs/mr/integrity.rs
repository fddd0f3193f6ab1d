// SPDX-License-Identifier: GPL-2.0

//! MRs that generate or check protection information.

use super::{Integrity, RawMr, SgTable};
use crate::{bindings, verbs::domain::DomainInner};
use core::{
    marker::PhantomData,
    ptr::{null_mut, NonNull},
};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
};

/// The outcome of an integrity MR's checks.
pub(crate) type IntegrityStatus = bindings::ib_mr_status;

/// DMA-mapped data, its protection information, and what to do with that.
///
/// # Invariants
///
/// The lists have that many mapped entries, and `protection` may be empty.
pub(crate) struct Protected<'a> {
    data: (*mut bindings::scatterlist, c_int),
    protection: (*mut bindings::scatterlist, c_int),
    attrs: bindings::ib_sig_attrs,
    _lists: PhantomData<&'a SgTable>,
}

impl<'a> Protected<'a> {
    /// # Safety
    ///
    /// The lists meet the type's invariant for `'a`.
    pub(crate) unsafe fn new(
        data: (*mut bindings::scatterlist, c_int),
        protection: (*mut bindings::scatterlist, c_int),
        attrs: bindings::ib_sig_attrs,
    ) -> Self {
        Self {
            data,
            protection,
            attrs,
            _lists: PhantomData,
        }
    }

    pub(crate) fn of(data: &'a SgTable, protection: &'a SgTable, integrity: Integrity) -> Self {
        // SAFETY: The lists are borrowed, and tell their own mapped entries.
        unsafe { Self::new(data.mapped(), protection.mapped(), integrity.to_raw()) }
    }
}

impl RawMr {
    /// Allocates an MR for `pages` entries of data, and as many of protection. Sleeps.
    ///
    /// # Safety
    ///
    /// As for [`RawMr::allocate`].
    pub(crate) unsafe fn allocate_integrity(domain: &DomainInner, pages: u32) -> Result<Self> {
        // SAFETY: The PD is valid, by this function's contract.
        let mr = unsafe { bindings::ib_alloc_mr_integrity(domain.as_raw_pd(), pages, pages) };
        NonNull::new(from_err_ptr(mr)?).map(Self).ok_or(ENOMEM)
    }

    /// Returns the I/O address and the length that the device chose.
    ///
    /// # Safety
    ///
    /// As for [`RawMr::map_sg`], and the MR is from [`RawMr::allocate_integrity`].
    pub(crate) unsafe fn map_sg_pi(
        &self,
        memory: &Protected<'_>,
        page_size: u32,
    ) -> Result<(u64, u64)> {
        let mr = self.0.as_ptr();
        let ((data, count), (protection, protection_count)) = (memory.data, memory.protection);
        // SAFETY: The MR is ours, and an integrity MR has attributes. Mapping adds to them.
        unsafe { *(*mr).sig_attrs = memory.attrs };
        // SAFETY: The MR is ours, and the lists are mapped.
        to_result(unsafe {
            bindings::ib_map_mr_sg_pi(
                mr,
                data,
                count,
                null_mut(),
                protection,
                protection_count,
                null_mut(),
                page_size,
            )
        })?;
        // SAFETY: The MR is ours.
        Ok(unsafe { ((*mr).iova, (*mr).length) })
    }

    /// # Safety
    ///
    /// The MR is not destroyed, and nobody else uses it.
    pub(crate) unsafe fn integrity_status(&self) -> Result<IntegrityStatus> {
        let (mut status, check) = (pin_init::zeroed(), bindings::IB_MR_CHECK_SIG_STATUS);
        // SAFETY: By this function's contract.
        to_result(unsafe { bindings::ib_check_mr_status(self.0.as_ptr(), check, &mut status) })?;
        Ok(status)
    }
}
