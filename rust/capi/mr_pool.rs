// SPDX-License-Identifier: GPL-2.0

//! `rdma/ibal_mr_pool.h`.

use super::{check_prototypes, errno};
use crate::{
    bindings::{self, ib_mr, ib_mr_type, ib_qp, ib_udata, list_head, rdma_cm_id},
    mr::drop_in,
    verbs::mr::{MrInitAttr, MrList, RawMr},
};
use core::ptr::null_mut;
use kernel::prelude::*;

check_prototypes!(
    ibal_mr_pool_init,
    ibal_mr_pool_get,
    ibal_mr_pool_put,
    ibal_mr_pool_destroy,
    ibal_mr_pool_destroy_qp,
    ibal_mr_pool_destroy_cm_qp,
);

#[no_mangle]
unsafe extern "C" fn ibal_mr_pool_init(
    qp: *mut ib_qp,
    list: *mut list_head,
    nr: c_int,
    kind: ib_mr_type,
    entries: c_uint,
    protection_entries: c_uint,
) -> c_int {
    let recipe = MrInitAttr {
        kind,
        entries,
        protection_entries,
    };
    // The core makes nothing of a negative number, and succeeds.
    let count = usize::try_from(nr).unwrap_or(0);
    // SAFETY: By the header's contract.
    errno(|| unsafe { drop_in::init(MrList::new(qp, list).ok_or(EINVAL)?, count, recipe) })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_pool_get(qp: *mut ib_qp, list: *mut list_head) -> *mut ib_mr {
    // SAFETY: By the header's contract.
    let mr = unsafe { MrList::new(qp, list) }.and_then(drop_in::get);
    mr.map_or(null_mut(), |mr| mr.as_raw())
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_pool_put(qp: *mut ib_qp, list: *mut list_head, mr: *mut ib_mr) {
    // SAFETY: By the header's contract.
    if let (Some(list), Some(mr)) = (unsafe { MrList::new(qp, list) }, RawMr::from_raw(mr)) {
        // SAFETY: By the header's contract.
        unsafe { drop_in::put(list, mr) };
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_pool_destroy(qp: *mut ib_qp, list: *mut list_head) {
    // SAFETY: By the header's contract.
    if let Some(list) = unsafe { MrList::new(qp, list) } {
        drop_in::destroy(list);
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_pool_destroy_qp(qp: *mut ib_qp, udata: *mut ib_udata) -> c_int {
    // SAFETY: The caller passes a valid QP, and gives it up.
    unsafe {
        MrList::ending_with(qp).for_each(drop_in::destroy);
        bindings::ib_destroy_qp_user(qp, udata)
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_pool_destroy_cm_qp(id: *mut rdma_cm_id) {
    // SAFETY: The caller passes a valid ID, and gives up its QP.
    unsafe {
        MrList::ending_with((*id).qp).for_each(drop_in::destroy);
        bindings::rdma_destroy_qp(id);
    }
}
