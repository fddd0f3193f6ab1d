// SPDX-License-Identifier: GPL-2.0

//! `rdma/ibal_mr_pool.h`: the drop-in for the `ib_mr_pool` calls. The logic is in [`drop_in`].

use super::{check_prototypes, errno};
use crate::{
    bindings::{self, ib_mr, ib_mr_type, ib_qp, ib_udata, list_head, rdma_cm_id},
    mr::drop_in,
    verbs::{MrInitAttr, MrList, RawMr},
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
    mr_type: ib_mr_type,
    max_sg: c_uint,
    max_meta_sg: c_uint,
) -> c_int {
    let attr = MrInitAttr::new(mr_type, max_sg, max_meta_sg);
    // For a negative number, the core allocates nothing and succeeds.
    let count = usize::try_from(nr).unwrap_or(0);
    // SAFETY: The caller passes a valid QP and its MR list, and frees the PD only after the MRs.
    errno(|| unsafe { drop_in::init(MrList::new(qp, list).ok_or(EINVAL)?, count, attr) })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_pool_get(qp: *mut ib_qp, list: *mut list_head) -> *mut ib_mr {
    // SAFETY: The caller passes a valid QP and its MR list.
    let mr = unsafe { MrList::new(qp, list) }.and_then(drop_in::get);
    mr.map_or(null_mut(), |mr| mr.as_raw())
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_pool_put(qp: *mut ib_qp, list: *mut list_head, mr: *mut ib_mr) {
    // SAFETY: The caller passes a valid QP and its MR list.
    if let (Some(list), Some(mr)) = (unsafe { MrList::new(qp, list) }, RawMr::from_raw(mr)) {
        // SAFETY: The caller gives up a valid MR that is on no list. Only `get` sets a context.
        unsafe { drop_in::put(list, mr) };
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_pool_destroy(qp: *mut ib_qp, list: *mut list_head) {
    // SAFETY: The caller passes a valid QP and its MR list.
    if let Some(list) = unsafe { MrList::new(qp, list) } {
        drop_in::destroy(list);
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_pool_destroy_qp(qp: *mut ib_qp, udata: *mut ib_udata) -> c_int {
    // SAFETY: The caller passes a valid QP, and gives it up.
    unsafe {
        MrList::for_each_of_qp(qp, drop_in::destroy);
        bindings::ib_destroy_qp_user(qp, udata)
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_pool_destroy_cm_qp(id: *mut rdma_cm_id) {
    // SAFETY: The caller passes a valid ID, and gives up its QP.
    unsafe {
        MrList::for_each_of_qp((*id).qp, drop_in::destroy);
        bindings::rdma_destroy_qp(id);
    }
}
