// SPDX-License-Identifier: GPL-2.0

//! The RDMA core's `ib_mr_pool` calls, and what the drop-in for them reads from a ULP's QP.

use super::{RawMr, RawPd};
use crate::bindings;
use core::ptr::NonNull;
use kernel::{prelude::*, str::CStrExt};

/// Identifies an MR list, even if an earlier one in another PD had the same address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct MrListId {
    address: usize,
    /// The device's index and the PD's restrack ID. Unlike addresses, these are not soon reused.
    pd: (u32, u32),
}

impl MrListId {
    pub(crate) fn differs_only_in_pd(self, other: Self) -> bool {
        self.address == other.address && self.pd != other.pd
    }
}

/// A QP and a list head, as the `ib_mr_pool` calls take them.
///
/// # Invariants
///
/// While this value is in use, both pointers are valid, and the QP's `mr_lock` protects the list.
#[derive(Clone, Copy)]
pub(crate) struct MrList {
    qp: *mut bindings::ib_qp,
    head: NonNull<bindings::list_head>,
}

impl MrList {
    /// Returns `None` if either pointer is null.
    ///
    /// # Safety
    ///
    /// Otherwise both are valid while the result is in use, and the QP's `mr_lock` protects the
    /// list.
    #[inline]
    pub(crate) unsafe fn new(
        qp: *mut bindings::ib_qp,
        head: *mut bindings::list_head,
    ) -> Option<Self> {
        let head = NonNull::new(head)?;
        (!qp.is_null()).then_some(Self { qp, head })
    }

    /// Visits the lists that `ib_destroy_qp()` would empty. It empties none if the QP is in use.
    ///
    /// # Safety
    ///
    /// `qp` is null, or valid during the call.
    pub(crate) unsafe fn for_each_of_qp(qp: *mut bindings::ib_qp, visit: fn(Self)) {
        // SAFETY: `qp` is valid if it is not null, and `usecnt` is an `atomic_t`.
        if qp.is_null() || unsafe { bindings::atomic_read(&raw const (*qp).usecnt) } != 0 {
            return;
        }
        // SAFETY: `qp` is valid, so the fields are within its allocation.
        let heads = unsafe { [&raw mut (*qp).sig_mrs, &raw mut (*qp).rdma_mrs] };
        for head in heads.into_iter().filter_map(NonNull::new) {
            // INVARIANT: The list is the QP's own.
            visit(Self { qp, head });
        }
    }

    #[inline]
    pub(crate) fn address(self) -> NonNull<c_void> {
        self.head.cast()
    }

    #[inline]
    pub(crate) fn id(self) -> MrListId {
        // SAFETY: The QP holds its PD, and the PD its device.
        let pd_id = |RawPd(pd)| unsafe { ((*(*pd).device).index, (*pd).res.id) };
        MrListId {
            address: self.head.addr().get(),
            // No device has this index.
            pd: self.pd().map_or((u32::MAX, 0), pd_id),
        }
    }

    /// Whether the list head is a field of the QP.
    pub(crate) fn is_in_qp(self) -> bool {
        self.head.addr().get().wrapping_sub(self.qp.addr()) < size_of::<bindings::ib_qp>()
    }

    /// The device's index and the QP number, as the `rdma` tool shows them.
    pub(crate) fn qp_id(self) -> (u32, u32) {
        // SAFETY: The QP is valid, and holds its device.
        unsafe { ((*(*self.qp).device).index, (*self.qp).qp_num) }
    }

    /// The `max_fast_reg_page_list_len` of the QP's device.
    pub(crate) fn max_pages(self) -> u32 {
        // SAFETY: The QP is valid, and holds its device.
        unsafe { (*(*self.qp).device).attrs.max_fast_reg_page_list_len }
    }

    /// The QP's PD. An XRC target QP has none.
    #[inline]
    pub(crate) fn pd(self) -> Option<RawPd> {
        // SAFETY: The QP is valid.
        let pd = unsafe { (*self.qp).pd };
        (!pd.is_null()).then_some(RawPd(pd))
    }

    /// The name of the module that allocated the PD.
    pub(crate) fn pd_owner(&self) -> Option<&CStr> {
        // SAFETY: The QP holds its PD.
        let name = unsafe { (*self.pd()?.0).res.kern_name };
        // SAFETY: `kern_name` is null, or a C string that lasts as long as the PD.
        (!name.is_null()).then(|| unsafe { CStr::from_char_ptr(name) })
    }

    /// `ib_mr_pool_get()`.
    #[cold]
    pub(crate) fn get(self) -> Option<RawMr> {
        // SAFETY: The QP and the list are valid, and the QP's lock protects the list.
        RawMr::from_raw(unsafe { bindings::ib_mr_pool_get(self.qp, self.head.as_ptr()) })
    }

    /// `ib_mr_pool_put()`.
    ///
    /// # Safety
    ///
    /// `mr` is valid and on no list, and the caller gives it up.
    #[cold]
    pub(crate) unsafe fn put(self, mr: RawMr) {
        // SAFETY: All three are valid, the QP's lock protects the list, and `mr` is on no list.
        unsafe { bindings::ib_mr_pool_put(self.qp, self.head.as_ptr(), mr.as_raw()) }
    }

    /// Adds `count` to the QP's `mrs_used`, so that the core expects that many MRs back.
    pub(crate) fn add_mrs_used(self, count: usize) {
        // SAFETY: The QP is valid.
        unsafe { bindings::ibal_helper_qp_add_mrs_used(self.qp, count as c_int) }
    }

    /// `ib_mr_pool_destroy()`. Sleeps.
    pub(crate) fn destroy(self) {
        // SAFETY: The QP and the list are valid, and the QP's lock protects the list.
        unsafe { bindings::ib_mr_pool_destroy(self.qp, self.head.as_ptr()) }
    }
}
