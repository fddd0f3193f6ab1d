// SPDX-License-Identifier: GPL-2.0

//! A QP that a ULP lends to ibal.
//!
//! The ULP keeps posting to the QP and polling its CQs. ibal only stops it, before the memory that
//! its work requests may name is released.

use super::{
    drain::{check_can_drain, prepare_drain},
    recv_order::CompletionOrder,
};
use crate::{
    bindings,
    sys::{log_err, ReadOnce},
    verbs::domain::{DomainInner, PdOwner},
};
use kernel::prelude::*;

/// How to stop a lent QP: with the ULP's callback, or else with `ib_drain_qp`.
pub(super) struct UlpQp {
    stop: Option<unsafe extern "C" fn(*mut c_void)>,
    context: ReadOnce<*mut c_void>,
    pub(super) order: CompletionOrder,
}

impl UlpQp {
    /// Checks that `attr.qp` can be lent in `domain`.
    ///
    /// # Safety
    ///
    /// `attr` must meet the requirements of [`QueueInner::lend`](super::QueueInner::lend).
    pub(super) unsafe fn new(
        domain: &DomainInner,
        attr: &bindings::ibal_queue_attr,
    ) -> Result<Self> {
        let qp = attr.qp;
        // SAFETY: The ULP keeps `qp` valid until the queue has stopped.
        let (pd, cqs) = unsafe { ((*qp).pd, [(*qp).send_cq, (*qp).recv_cq]) };
        if !matches!(domain.origin, PdOwner::Ulp) || pd != domain.as_raw_pd() {
            return Err(log_err!(
                EINVAL,
                "a lent QP must be in its domain's lent PD"
            ));
        }
        if attr.stop.is_none() {
            // SAFETY: The ULP keeps `qp` valid until the queue has stopped.
            unsafe { check_can_drain(qp, "a QP without a stop") }?;
        }
        let in_order = attr.flags & bindings::IBAL_QUEUE_IN_ORDER != 0;
        Ok(Self {
            stop: attr.stop,
            context: ReadOnce::new(attr.context),
            order: match (in_order, cqs) {
                (false, _) => CompletionOrder::Unordered,
                (true, [send, recv]) if send == recv => CompletionOrder::AllInOrder,
                (true, _) => CompletionOrder::ReceivesInOrder,
            },
        })
    }

    /// # Safety
    ///
    /// Must be called only once, with the queue's QP, after the queue's active references have
    /// drained.
    pub(super) unsafe fn stop(&self, qp: Option<*mut bindings::ib_qp>) {
        match (qp, self.stop) {
            (None, _) => {}
            // SAFETY: The ULP allows one call of `stop(context)`, from any thread, and this is it.
            (_, Some(stop)) => unsafe { stop(self.context.get()) },
            // SAFETY: `qp` is valid, and meets the needs of `ib_drain_qp`. The ULP posts only with
            // an active reference, and those have drained.
            (Some(qp), None) => unsafe { bindings::ib_drain_qp(prepare_drain(qp)) },
        }
    }
}
