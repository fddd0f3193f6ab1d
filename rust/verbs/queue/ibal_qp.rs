// SPDX-License-Identifier: GPL-2.0

//! A QP that ibal creates, posts to and destroys.
//!
//! The builder calls [`IbalQp::create_qp`], and the queue's teardown calls [`IbalQp::stop`].

use super::{
    caps::QpCaps, drain::move_to_error, fence_mr::FenceMr, srq::SrqInner, transfer::Transfers,
};
use crate::{
    bindings,
    sys::{leak_on_purpose, log_err, ReadOnce, TIMEOUTS},
    verbs::{
        adapter::Adapter,
        cm::CmIdInner,
        cq::CqInner,
        end_reason::EndReason,
        restrack::KernName,
        wr_tracker::{QpType, WrTracker},
        DriverQuirks,
    },
};
use core::ptr::null_mut;
use kernel::{
    error::{from_err_ptr, to_result},
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, SetOnce,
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

/// The partition that a ULP chose, and where the port's P_Key table had it.
#[derive(Clone, Copy)]
pub(super) struct Partition {
    pub(super) port: u32,
    pub(super) index: u16,
    pub(super) pkey: u16,
}

pub(crate) struct IbalQp {
    pub(super) transport: Transport,
    pub(super) partition: Option<Partition>,
    pub(super) cq: Arc<CqInner>,
    pub(super) tracker: Arc<WrTracker>,
    /// The QP can register integrity MRs.
    pub(crate) integrity: bool,
    /// The entries that are reserved in `cq`, which `stop` returns.
    pub(super) cq_entries: Atomic<u32>,
    pub(super) srq: Option<Arc<SrqInner>>,
    pub(crate) transfers: Option<Arc<Transfers>>,
    pub(crate) caps: QpCaps,
    pub(super) fence_mr: SetOnce<FenceMr>,
    /// The longest message, and the longest that goes inline. They are set with the QP.
    pub(crate) max_len: ReadOnce<u32>,
    pub(crate) max_inline: ReadOnce<u32>,
    /// The peer serves reads and atomic operations. rxe would keep one waiting for ever otherwise.
    pub(super) can_read: ReadOnce<bool>,
    /// A post failed, so a flush would not complete every operation.
    pub(super) post_failed: ReadOnce<bool>,
}

impl IbalQp {
    #[inline]
    pub(crate) fn is_datagram(&self) -> bool {
        self.tracker.qp_type == QpType::Datagram
    }

    /// Fails with `EINVAL` on a datagram queue.
    #[inline]
    pub(crate) fn check_reliable(&self) -> Result {
        if self.is_datagram() {
            return Err(EINVAL);
        }
        Ok(())
    }

    /// Fails with `EOPNOTSUPP` if the peer has granted no responder resources.
    #[inline]
    pub(crate) fn check_can_read(&self) -> Result {
        if !self.can_read.get() {
            return Err(log_err!(
                EOPNOTSUPP,
                "the peer serves no reads or atomic operations"
            ));
        }
        Ok(())
    }

    /// Fails with `EOPNOTSUPP` if the driver cannot take a read without an SGE.
    #[cold]
    pub(crate) fn check_can_read_nothing(&self) -> Result {
        if !self.caps.empty_reads {
            return Err(log_err!(EOPNOTSUPP, "the driver has no empty reads"));
        }
        Ok(())
    }

    /// Fails with `EMSGSIZE` if one work request cannot move `len` bytes on the QP's port.
    #[inline]
    pub(crate) fn check_len(&self, len: u64) -> Result<u32> {
        if len > self.max_len.get().into() {
            return Err(EMSGSIZE);
        }
        Ok(len as u32)
    }

    /// Whether the queue has ended because of its own work requests, and not by a teardown.
    pub(crate) fn has_failed(&self) -> bool {
        self.post_failed.get() || self.tracker.has_failed()
    }

    /// The reason for a queue that is no longer live. The first call settles it. Any context.
    pub(super) fn end_reason(&self, adapter: &Adapter) -> EndReason {
        let cm = self.transport.cm_id();
        let srq_failed = self.srq.as_ref().is_some_and(|srq| srq.failed.get());
        let reason = match cm.and_then(|cm| cm.end_reason()) {
            Some(reason) => reason,
            None if self.cq.failed.get() || srq_failed => EndReason::Fatal,
            None if adapter.removing.load(Relaxed) => EndReason::DeviceRemoved,
            None if !self.tracker.was_flushed.get() => EndReason::Destroyed,
            // An iWARP QP is flushed when its socket closes, before the CM reports that.
            None if self.caps.iwarp => EndReason::Disconnected,
            None => EndReason::Fatal,
        };
        self.tracker.end_reason_or(reason)
    }

    pub(crate) fn has_failed_post(&self) -> bool {
        self.post_failed.get()
    }

    /// Creates the QP, which reports its events to `event_handler`, with the tracker.
    ///
    /// # Safety
    ///
    /// `pd` must be valid, and the caller must hold active references on the CQ, the SRQ and the CM
    /// ID. All four must outlive the QP.
    pub(super) unsafe fn create_qp(
        &self,
        pd: *mut bindings::ib_pd,
        port: u32,
        event_handler: unsafe extern "C" fn(*mut bindings::ib_event, *mut c_void),
    ) -> Result<*mut bindings::ib_qp> {
        let mut attr = bindings::ib_qp_init_attr {
            event_handler: Some(event_handler),
            qp_context: Arc::as_ptr(&self.tracker).cast_mut().cast(),
            send_cq: self.cq.cq.get(),
            recv_cq: self.cq.cq.get(),
            srq: self.srq.as_ref().map_or(null_mut(), |srq| srq.srq.get()),
            cap: bindings::ib_qp_cap {
                max_send_wr: self.caps.sq_size.saturating_add(self.caps.fence_wrs),
                max_recv_wr: self.tracker.rq.depth,
                max_send_sge: self.caps.send_sges,
                max_recv_sge: self.caps.recv_sges,
                max_inline_data: self.max_inline.get(),
                ..pin_init::zeroed()
            },
            sq_sig_type: if self.caps.signal_all {
                bindings::IB_SIGNAL_ALL_WR
            } else {
                bindings::IB_SIGNAL_REQ_WR
            },
            qp_type: match self.transport {
                Transport::Datagram => bindings::IB_QPT_UD,
                _ => bindings::IB_QPT_RC,
            },
            port_num: port,
            create_flags: u32::from(self.integrity) * bindings::IB_QP_CREATE_INTEGRITY_EN as u32,
            ..pin_init::zeroed()
        };
        let qp = match self.transport.cm_id() {
            // SAFETY: The caller holds an active reference on the ID, and the PD, the CQ and the
            // SRQ outlive the QP.
            Some(cm) => unsafe { cm.create_qp(pd, &mut attr) }?,
            // SAFETY: The PD, the CQ, the SRQ and the name are valid, and outlive the QP.
            None => unsafe { bindings::ib_create_qp_kernel(pd, &mut attr, KernName::get()) },
        };
        // mlx4 grants a kernel QP no inline data, whatever it asks for.
        self.max_inline
            .set(self.max_inline.get().min(attr.cap.max_inline_data));
        from_err_ptr(qp)
    }

    /// Whether a message may have reached the QP.
    fn has_had_peer(&self) -> bool {
        let cm = self.transport.cm_id();
        self.tracker.can_send.read() || cm.is_some_and(|cm| cm.has_sent_qp_number())
    }

    /// Moves the QP to the error state, and returns whether its CQ has no completion of it left.
    ///
    /// # Safety
    ///
    /// Must be called only once, with the queue's valid QP. Unless it returns `true`, the tracker
    /// must stay allocated for as long as the CQ is polled.
    unsafe fn drain(&self, qp: *mut bindings::ib_qp) -> bool {
        // SAFETY: `qp` is valid.
        let modified = unsafe { move_to_error(qp) };
        let flushing = modified.is_ok() && !self.post_failed.get();
        let msecs = TIMEOUTS.flush.msecs();
        // SAFETY: The CQ is released after the queue.
        let wait = |msecs, wait: &dyn Fn(u32) -> bool| unsafe { self.cq.wait_for(msecs, wait) };
        let tracker = &self.tracker;
        let drain_sq = || {
            // SAFETY: `qp` is an RC QP in the error state, and each path calls this at most once.
            // Without the event, `drain` returns `false`.
            let posted = unsafe { tracker.drain_wr.post(qp) };
            posted.is_some_and(|done| wait(msecs, &|msecs| done.wait_timeout(msecs)))
        };
        // SAFETY: `qp` is valid.
        let must_poll_all = unsafe { DriverQuirks::of_qp(qp) }.cqes_outlast_qp;
        // An operation whose post failed never ends, and such a driver's QP would leak for it.
        let is_plain_rc = self.srq.is_none() && !self.is_datagram();
        if must_poll_all && self.post_failed.get() && modified.is_ok() && is_plain_rc {
            return drain_sq() && wait(msecs, &|msecs| tracker.rq.wait_until_idle(msecs));
        }
        let ended = wait(msecs * u32::from(flushing || must_poll_all), &|msecs| {
            tracker.in_flight.drain_for(msecs)
        });
        // Without a peer, a QP has taken no receive from its SRQ. It may also still be in the reset
        // state, from which there is no way to the error state.
        if self.srq.is_none() || !self.has_had_peer() {
            // Only a failed send can leave a completion that belongs to no operation.
            if !ended || self.is_datagram() || !tracker.has_failed_send.get() {
                return ended;
            }
            if !flushing {
                return false;
            }
        } else {
            // An operation whose post failed never ends, but that is no reason to lose the SRQ.
            // siw has no such event, and flushes a receive that it has taken at once.
            let has_stopped = || self.caps.iwarp || tracker.last_wqe.wait_timeout(msecs);
            if modified.is_err() || (flushing && !ended) || !has_stopped() {
                return false;
            }
        }
        drain_sq()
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
        // SAFETY: `qp` is valid until it is destroyed below. If the drain fails, the tracker is
        // kept allocated below.
        let drained = unsafe { self.drain(qp) };
        if let Some(srq) = self.srq.as_ref().filter(|_| !drained) {
            srq.abandon();
        }
        let destroy = || {
            // SAFETY: `qp` is valid.
            if !drained && unsafe { DriverQuirks::of_qp(qp) }.cqes_outlast_qp {
                return Err(EBUSY);
            }
            // SAFETY: The queue owns `qp`, and nothing uses it after this.
            to_result(unsafe { bindings::ib_destroy_qp_user(qp, null_mut()) })
        };
        let destroyed = match self.transport.cm_id() {
            // SAFETY: The ID created `qp`, and is released after the queue, which has drained.
            Some(cm) => unsafe { cm.destroy_qp(destroy) },
            None => destroy(),
        };
        match destroyed {
            Ok(()) => {
                if drained {
                    self.cq.unreserve(cq_entries);
                } else {
                    // Late completions may still take up CQ entries, and point into the tracker.
                    self.cq.defer_free(self.tracker.clone());
                }
                // SAFETY: The QP is destroyed.
                unsafe { self.tracker.cancel_all() };
                if let Some(fence_mr) = self.fence_mr.as_ref() {
                    // SAFETY: The QP is destroyed, and `stop` runs once.
                    unsafe { fence_mr.destroy() };
                }
            }
            Err(error) => {
                // SAFETY: The QP still exists. The core tests the handler before it calls it.
                unsafe { (&raw mut (*qp).registered_event_handler).write_volatile(None) };
                let operations = self.tracker.leak_all();
                if !drained {
                    leak_on_purpose(self.tracker.clone());
                }
                adapter.count_leaked_queue(operations);
                let queue = &*self.tracker.queue;
                log_err!(error, "{queue} leaks its QP and {operations} operations");
            }
        }
        self.tracker.in_flight.drain();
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
