// SPDX-License-Identifier: GPL-2.0

//! QPs that a ULP lends to ibal, and goes on driving itself.

use super::{recv_order::Reports, QpOwner, QueueInner};
use crate::{
    bindings,
    object::{Handle, NodeBuilder, Resource},
    sys::{log::log_err, read_once::ReadOnce},
    verbs::domain::{DomainInner, Origin},
};
use kernel::{prelude::*, sync::Arc};

/// The ULP's way to stop its QP.
pub(crate) struct UlpQp {
    stop: Option<unsafe extern "C" fn(*mut c_void)>,
    context: ReadOnce<*mut c_void>,
    pub(super) reports: Reports,
}

impl UlpQp {
    /// Takes `qp` on loan. Without a `stop`, the QP is stopped by `ib_drain_qp`.
    ///
    /// # Safety
    ///
    /// `qp` is valid until the queue has stopped. Any thread may call `stop(context)` once until
    /// then, and afterwards nothing is queued on `qp` or will be posted to it. Without a `stop`,
    /// the ULP posts only inside the queue's gate, and meets the needs of `ib_drain_qp`. With
    /// `in_order`, the ULP keeps the promise of `IBAL_QUEUE_IN_ORDER`.
    pub(crate) unsafe fn create(
        domain: &Arc<DomainInner>,
        qp: *mut bindings::ib_qp,
        stop: Option<unsafe extern "C" fn(*mut c_void)>,
        context: *mut c_void,
        in_order: bool,
    ) -> Result<Handle<QueueInner>> {
        // SAFETY: `qp` is valid.
        let (pd, cqs) = unsafe { ((*qp).pd, [(*qp).send_cq, (*qp).recv_cq]) };
        if !matches!(domain.origin, Origin::Lent) || pd != domain.as_raw_pd() {
            return Err(log_err!(
                EINVAL,
                "a lent QP must be in its domain's lent PD"
            ));
        }
        // Only `ib_alloc_cq` gives a CQ this array.
        let polled_by_core = |cq: *mut bindings::ib_cq| {
            // SAFETY: The CQs of a valid QP are valid, and the field never changes.
            !cq.is_null() && !unsafe { (*cq).wc }.is_null()
        };
        // SAFETY: `qp` is valid.
        let reliable = unsafe { (*qp).qp_type } == bindings::IB_QPT_RC;
        // `ib_drain_qp` posts an RDMA write.
        if stop.is_none() && !(reliable && cqs.into_iter().all(polled_by_core)) {
            return Err(log_err!(
                EINVAL,
                "a QP needs a stop, unless it is RC on CQs from ib_alloc_cq"
            ));
        }
        let lent = Self {
            stop,
            context: ReadOnce::new(context),
            reports: match (in_order, cqs) {
                (false, _) => Reports::Unordered,
                (true, [send, recv]) if send == recv => Reports::AllInOrder,
                (true, _) => Reports::ReceivesInOrder,
            },
        };
        let init = |node| QueueInner::new(node, domain, QpOwner::Ulp(lent));
        // The QP is set only once nothing can fail, so that a refused loan leaves it running.
        let queue = NodeBuilder::under(domain.node()).create(init, |this| this.set_cqs(cqs))?;
        // A teardown that came first has found no QP to stop.
        let guard = queue.node().enter()?;
        // SAFETY: By this function's contract, and the check above.
        unsafe { queue.set_qp(qp) }?;
        drop(guard);
        Ok(queue)
    }

    /// # Safety
    ///
    /// Called once, with the queue's QP, after the queue's gate has drained.
    pub(super) unsafe fn stop(&self, qp: Option<*mut bindings::ib_qp>) {
        match (qp, self.stop) {
            (None, _) => {}
            // SAFETY: The caller of `create` allowed this one call.
            (_, Some(stop)) => unsafe { stop(self.context.get()) },
            // SAFETY: The QP is valid, and with the gate drained nobody posts to it.
            (Some(qp), None) => unsafe { bindings::ib_drain_qp(qp) },
        }
    }
}
