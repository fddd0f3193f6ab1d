// SPDX-License-Identifier: GPL-2.0

//! A QP that ibal creates, posts to and destroys.
//!
//! The builder calls [`IbalQp::create_qp`], and the queue's teardown calls [`IbalQp::stop`].

use crate::{
    bindings,
    sys::{leak_on_purpose, log_err, ReadOnce, TIMEOUTS},
    verbs::{
        adapter::Adapter, cm::CmIdInner, cq::CqInner, restrack::KernName, wr_tracker::WrTracker,
    },
};
use core::ptr::null_mut;
use kernel::{
    error::to_result,
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// How a queue reaches its peers.
pub(super) enum Transport {
    Connected(Arc<CmIdInner>),
    Loopback,
    Datagram,
}

impl Transport {
    pub(super) fn cm_id(&self) -> Option<&Arc<CmIdInner>> {
        match self {
            Self::Connected(cm) => Some(cm),
            _ => None,
        }
    }
}

pub(crate) struct IbalQp {
    pub(super) transport: Transport,
    pub(super) cq: Arc<CqInner>,
    pub(super) tracker: Arc<WrTracker>,
    /// The QP can register integrity MRs.
    pub(crate) integrity: bool,
    /// The entries that are reserved in `cq`, which `stop` returns.
    pub(super) cq_entries: Atomic<u32>,
    /// The QP is ready to send. Posting a send earlier would fail, and tear the queue down.
    pub(super) can_send: ReadOnce<bool>,
    /// A post failed, so a flush would not complete every operation.
    pub(super) post_failed: ReadOnce<bool>,
}

impl IbalQp {
    pub(crate) fn is_datagram(&self) -> bool {
        matches!(self.transport, Transport::Datagram)
    }

    pub(crate) fn has_failed_post(&self) -> bool {
        self.post_failed.get()
    }

    /// Creates the QP. The result may be an error pointer.
    ///
    /// # Safety
    ///
    /// `pd` must be valid, and the caller must hold active references on the CQ and the CM ID. All
    /// three must outlive the QP.
    pub(super) unsafe fn create_qp(
        &self,
        pd: *mut bindings::ib_pd,
        port: u32,
    ) -> Result<*mut bindings::ib_qp> {
        let mut attr = bindings::ib_qp_init_attr {
            send_cq: self.cq.cq.get(),
            recv_cq: self.cq.cq.get(),
            cap: bindings::ib_qp_cap {
                max_send_wr: self.tracker.sq.depth,
                max_recv_wr: self.tracker.rq.depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                ..pin_init::zeroed()
            },
            sq_sig_type: bindings::IB_SIGNAL_REQ_WR,
            qp_type: match self.transport {
                Transport::Datagram => bindings::IB_QPT_UD,
                _ => bindings::IB_QPT_RC,
            },
            port_num: port,
            create_flags: u32::from(self.integrity) * bindings::IB_QP_CREATE_INTEGRITY_EN as u32,
            ..pin_init::zeroed()
        };
        match self.transport.cm_id() {
            // SAFETY: The caller holds an active reference on the ID, and the PD and the CQ outlive
            // the QP.
            Some(cm) => unsafe { cm.create_qp(pd, &mut attr) },
            // SAFETY: The PD, the CQ and the name are valid, and outlive the QP.
            None => Ok(unsafe { bindings::ib_create_qp_kernel(pd, &mut attr, KernName::get()) }),
        }
    }

    /// Flushes every operation, and destroys the QP. If the device does neither, the operations are
    /// leaked, so that their memory stays allocated and mapped.
    ///
    /// Every operation ends in a signalled request, so moving the QP to the error state completes
    /// them all. Unlike `ib_drain_qp`, this needs no spare queue entries, and can time out on a
    /// dead device.
    ///
    /// # Safety
    ///
    /// Must be called only once, with the queue's QP, after the queue's active references have
    /// drained.
    pub(super) unsafe fn stop(&self, adapter: &Adapter, qp: Option<*mut bindings::ib_qp>) {
        let cq_entries = self.cq_entries.load(Relaxed);
        let Some(qp) = qp else {
            return self.cq.unreserve(cq_entries);
        };
        let mut attr: bindings::ib_qp_attr = pin_init::zeroed();
        attr.qp_state = bindings::IB_QPS_ERR;
        let mask = bindings::IB_QP_STATE as c_int;
        // SAFETY: `qp` is valid until it is destroyed below.
        let modified = to_result(unsafe { bindings::ib_modify_qp(qp, &mut attr, mask) });
        let flushing = modified.is_ok() && !self.post_failed.get();
        let in_flight = &self.tracker.in_flight;
        let flush_msecs = TIMEOUTS.flush.msecs();
        let mut drained = in_flight.drain_for(if flushing { flush_msecs } else { 0 });
        if drained && self.tracker.send_failed.get() && !self.is_datagram() {
            // SAFETY: `qp` is an RC QP in the error state. If the drain fails, the tracker is kept
            // allocated below.
            drained = flushing && unsafe { self.tracker.drain_wr.drain_sq(qp, flush_msecs) };
        }
        let destroyed = match self.transport.cm_id() {
            // SAFETY: The ID created `qp`, and is released after the queue, which has drained.
            Some(cm) => unsafe { cm.destroy_qp(qp) },
            // SAFETY: The queue owns `qp`, and nothing uses it after this.
            None => to_result(unsafe { bindings::ib_destroy_qp_user(qp, null_mut()) }),
        };
        match destroyed {
            Ok(()) if drained => self.cq.unreserve(cq_entries),
            Ok(()) => {
                // Late completions may still take up CQ entries, and point into the tracker.
                self.cq.defer_free(self.tracker.clone());
                // SAFETY: The QP is destroyed.
                unsafe { self.tracker.cancel_all() };
            }
            Err(error) => {
                let operations = self.tracker.leak_all();
                if !drained {
                    leak_on_purpose(self.tracker.clone());
                }
                adapter.count_leaked_queue(operations);
                let queue = &*self.tracker.queue;
                log_err!(error, "{queue} leaks its QP and {operations} operations");
            }
        }
        in_flight.drain();
        self.tracker.run_deferred();
    }

    pub(super) fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.transport {
            Transport::Connected(_) => "connected",
            Transport::Loopback => "loopback",
            Transport::Datagram => "datagram",
        };
        let (send, recv) = (self.tracker.sq.depth, self.tracker.rq.depth);
        write!(f, " qp={kind} send_depth={send} recv_depth={recv}")?;
        write!(f, " in_flight={}", self.tracker.in_flight.users())
    }
}
