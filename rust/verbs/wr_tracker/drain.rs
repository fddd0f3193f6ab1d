// SPDX-License-Identifier: GPL-2.0

//! Draining a send queue, like `ib_drain_sq` but with a timeout.
//!
//! siw can flush an RDMA READ twice. So after a failure, the CQ may still hold a completion that
//! points into the tracker even though every operation has ended. The completion of one last work
//! request proves that it does not.

use crate::{
    bindings,
    sys::Completion,
    verbs::wr::{post_send, SendWr},
};
use core::ptr::{from_ref, null};
use kernel::prelude::*;

#[repr(C)]
#[pin_data]
pub(crate) struct DrainWr {
    /// Must be first: `wr_cqe` is cast to the `DrainWr`.
    cqe: bindings::ib_cqe,
    #[pin]
    done: Completion,
}

impl DrainWr {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            cqe: bindings::ib_cqe {
                done: Some(Self::completed),
            },
            done <- Completion::new(),
        })
    }

    /// Posts an empty RDMA write, and returns the event of its completion unless that failed.
    ///
    /// # Safety
    ///
    /// Must be called only once, with a valid RC QP in the error state. Until that event,
    /// `self` must stay allocated for as long as the QP's CQ is polled.
    pub(crate) unsafe fn post(&self, qp: *mut bindings::ib_qp) -> Option<&Completion> {
        let mut chain = [SendWr::new(bindings::IB_WR_RDMA_WRITE, None)];
        let first = SendWr::link(&mut chain, Some(from_ref(self).cast_mut().cast()));
        // SAFETY: `qp` is valid. The request names no memory, and `self` outlives its completion.
        let errno = unsafe { post_send(qp, first, &mut null()) };
        (errno == 0).then_some(&self.done)
    }

    /// # Safety
    ///
    /// `wc` must be a valid completion whose `wr_cqe` is the `cqe` of a live `DrainWr`.
    unsafe extern "C" fn completed(_cq: *mut bindings::ib_cq, wc: *mut bindings::ib_wc) {
        // SAFETY: `wc` is valid, and `wr_cqe` points to the first field of a live `repr(C)`
        // `DrainWr`.
        let drain_wr = unsafe { &*(*wc).__bindgen_anon_1.wr_cqe.cast::<Self>() };
        drain_wr.done.complete_all();
    }
}
