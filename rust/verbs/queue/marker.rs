// SPDX-License-Identifier: GPL-2.0

//! A last work request, whose completion shows that the CQ has no earlier one of its send queue.
//!
//! siw can flush an RDMA READ twice. So once a request has failed, the end of every operation does
//! not yet mean that no completion points into their ring.

use crate::{
    bindings,
    sys::completion::Completion,
    verbs::wr::{Remote, SendWr, Sge},
};
use core::ptr::{from_ref, null};
use kernel::prelude::*;

#[repr(C)]
#[pin_data]
pub(super) struct Marker {
    /// First, so that a work completion leads back to the marker.
    cqe: bindings::ib_cqe,
    #[pin]
    passed: Completion,
}

impl Marker {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            cqe: bindings::ib_cqe {
                done: Some(Self::completed),
            },
            passed <- Completion::new(),
        })
    }

    /// Posts the marker, and returns whether it has completed within `msecs`. Sleeps.
    ///
    /// # Safety
    ///
    /// Called once. `qp` is a valid RC QP in the error state. Unless this returns `true`, the
    /// marker stays allocated for as long as the QP's CQ is polled.
    pub(super) unsafe fn pass_through(&self, qp: *mut bindings::ib_qp, msecs: u32) -> bool {
        let nothing = Sge {
            address: 0,
            len: 0,
            lkey: 0,
        };
        let nowhere = Remote {
            address: 0,
            rkey: 0,
        };
        let mut chain = [SendWr::write(nothing, nowhere)];
        let first = SendWr::link(&mut chain, Some(from_ref(self).cast_mut().cast()));
        // SAFETY: The QP is valid, and the request names nothing but the marker.
        let errno = unsafe { bindings::ibal_helper_ib_post_send(qp, first, &mut null()) };
        errno == 0 && self.passed.wait_timeout(msecs)
    }

    /// # Safety
    ///
    /// `wc` is a valid completion whose `wr_cqe` is that of a marker that is allocated.
    unsafe extern "C" fn completed(_cq: *mut bindings::ib_cq, wc: *mut bindings::ib_wc) {
        // SAFETY: By this function's contract; `cqe` is the marker's first field.
        let marker = unsafe { &*(*wc).__bindgen_anon_1.wr_cqe.cast::<Self>() };
        marker.passed.complete_all();
    }
}
