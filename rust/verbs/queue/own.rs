// SPDX-License-Identifier: GPL-2.0

//! Posting to, and stopping, a QP of ibal's own.

use super::{
    ring::{Reservation, Ring},
    QueueInner,
};
use crate::{
    bindings,
    sys::{
        active_ref::ActiveGuard, log::log_err, memory::leak_on_purpose, read_once::ReadOnce,
        timeout::TIMEOUTS,
    },
    verbs::{
        adapter::Adapter,
        cm::CmIdInner,
        cq::CqInner,
        wr::{SendWr, Sge, WorkCompletion},
    },
};
use core::ptr::{null, null_mut};
use kernel::{error::to_result, fmt, prelude::*, sync::Arc};

/// How a queue reaches its peers.
pub(crate) enum Transport {
    Connected(Arc<CmIdInner>),
    Loopback,
    Datagram,
}

pub(crate) struct IbalQp {
    pub(super) transport: Transport,
    pub(super) cq: Arc<CqInner>,
    pub(super) ring: Arc<Ring>,
    /// The QP can register integrity MRs.
    pub(crate) integrity: bool,
    /// The CQ entries that `stop` gives back.
    pub(super) claimed: ReadOnce<u32>,
    /// Posting to the send queue any earlier is an error that would end the queue.
    pub(super) can_send: ReadOnce<bool>,
    /// The device refused a post, so a flush would not complete every operation.
    pub(super) lost_post: ReadOnce<bool>,
}

impl IbalQp {
    pub(crate) fn is_datagram(&self) -> bool {
        matches!(self.transport, Transport::Datagram)
    }

    pub(crate) fn has_lost_a_post(&self) -> bool {
        self.lost_post.get()
    }

    pub(super) fn try_close(&self) -> bool {
        self.ring.in_flight.try_close()
    }

    pub(super) fn refuse(&self) {
        if let Transport::Connected(cm) = &self.transport {
            cm.abort_connect();
        }
    }

    /// Completes every operation, and destroys the QP. If the device refuses both, the operations
    /// are leaked, so that their memory stays allocated and mapped.
    ///
    /// Every operation ends in a signalled request, so the flush completes them all. That needs
    /// none of the spare slots that `ib_drain_qp` does, and can give up on a dead device.
    ///
    /// # Safety
    ///
    /// Called once, with the queue's QP, after the queue's gate has drained.
    pub(super) unsafe fn stop(&self, adapter: &Adapter, qp: Option<*mut bindings::ib_qp>) {
        let Some(qp) = qp else {
            return self.cq.unclaim(self.claimed.get());
        };
        // SAFETY: The QP is valid.
        let flushing = unsafe { enter_error_state(qp) }.is_ok() && !self.lost_post.get();
        let in_flight = &self.ring.in_flight;
        let flush_msecs = TIMEOUTS.flush.msecs();
        let mut drained = in_flight.drain_for(if flushing { flush_msecs } else { 0 });
        if drained && self.ring.send_failed.get() && !self.is_datagram() {
            // SAFETY: The QP is reliable and flushing, and an undrained ring is kept below.
            drained = flushing && unsafe { self.ring.marker.pass_through(qp, flush_msecs) };
        }
        // SAFETY: The QP is ours, and nothing uses it after this.
        match unsafe { self.destroy_qp(qp) } {
            Ok(()) if drained => self.cq.unclaim(self.claimed.get()),
            Ok(()) => {
                // Late completions may still take their entries, and point into the ring.
                self.cq.park(self.ring.clone());
                // SAFETY: The QP is destroyed.
                unsafe { self.ring.cancel_all() };
            }
            Err(error) => {
                let operations = self.ring.abandon_all();
                if !drained {
                    leak_on_purpose(self.ring.clone());
                }
                adapter.count_leaked_queue(operations);
                let queue = &*self.ring.queue;
                log_err!(
                    error,
                    "{} leaks its QP and {} operations",
                    queue,
                    operations
                );
            }
        }
        in_flight.drain();
        self.ring.run_postponed();
    }

    /// # Safety
    ///
    /// `qp` is this queue's, and is not used again.
    unsafe fn destroy_qp(&self, qp: *mut bindings::ib_qp) -> Result {
        if let Transport::Connected(cm) = &self.transport {
            // SAFETY: The ID made this QP, and is released after the queue, which uses it.
            return unsafe { cm.destroy_qp(qp) };
        }
        // SAFETY: By this function's contract.
        to_result(unsafe { bindings::ib_destroy_qp_user(qp, null_mut()) })
    }

    pub(super) fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.transport {
            Transport::Connected(_) => "connected",
            Transport::Loopback => "loopback",
            Transport::Datagram => "datagram",
        };
        let (send, recv) = self.ring.depths();
        let in_flight = self.ring.in_flight.users();
        write!(
            f,
            " qp={kind} send_depth={send} recv_depth={recv} in_flight={in_flight}"
        )
    }
}

/// # Safety
///
/// `qp` is valid.
unsafe fn enter_error_state(qp: *mut bindings::ib_qp) -> Result {
    let mut attr = bindings::ib_qp_attr {
        qp_state: bindings::IB_QPS_ERR,
        ..pin_init::zeroed()
    };
    // SAFETY: Both pointers are valid.
    to_result(unsafe { bindings::ib_modify_qp(qp, &mut attr, bindings::IB_QP_STATE as c_int) })
}

/// The right to post one operation. While it exists, the queue and all above it do not stop.
///
/// Posting cannot fail. If the device refuses, the queue is torn down, which completes the
/// operation with `ECANCELED`.
pub(crate) struct PostGuard<'a, const SEND: bool> {
    pub(super) queue: &'a QueueInner,
    pub(super) own: &'a IbalQp,
    pub(super) reservation: Reservation<'a>,
    pub(super) _guard: ActiveGuard<'a>,
}

impl QueueInner {
    /// Takes room for a chain of `requests`. Any context.
    ///
    /// Fails with `ENODEV`, `ENOTCONN`, `EAGAIN` while the queue is full, or `ENOSPC` if the chain
    /// is longer than the queue.
    #[inline]
    pub(crate) fn reserve_send(&self, requests: u32) -> Result<PostGuard<'_, true>> {
        let (own, guard) = (self.ibal_qp()?, self.node.enter()?);
        if !own.can_send.get() {
            return Err(ENOTCONN);
        }
        Ok(PostGuard {
            queue: self,
            own,
            reservation: own.ring.reserve_send(requests)?,
            _guard: guard,
        })
    }

    /// Takes room for one receive. Any context. Fails like [`QueueInner::reserve_send`].
    #[inline]
    pub(crate) fn reserve_recv(&self) -> Result<PostGuard<'_, false>> {
        let (own, guard) = (self.ibal_qp()?, self.node.enter()?);
        Ok(PostGuard {
            queue: self,
            own,
            reservation: own.ring.reserve_recv()?,
            _guard: guard,
        })
    }

    /// Returns whether the device took the requests. If not, the queue is being torn down.
    ///
    /// # Safety
    ///
    /// Called inside the gate, with requests that meet the contract of [`PostGuard::post`].
    #[inline]
    pub(super) unsafe fn post_linked(
        &self,
        own: &IbalQp,
        first: *mut bindings::ib_send_wr,
    ) -> bool {
        let mut bad = null();
        // SAFETY: The QP is valid inside the gate, and the caller vouches for the requests.
        let errno = unsafe { bindings::ibal_helper_ib_post_send(self.qp.get(), first, &mut bad) };
        if errno != 0 {
            self.post_refused(own, errno);
        }
        errno == 0
    }

    #[cold]
    fn post_refused(&self, own: &IbalQp, errno: c_int) {
        log_err!(
            Error::from_errno(errno),
            "{} ends: its device refused a post",
            &*self.node
        );
        own.lost_post.set(true);
        self.node.destroy_async();
    }
}

impl PostGuard<'_, true> {
    /// Posts `chain`; `done` gets the completion of its last request, perhaps before this returns.
    ///
    /// # Safety
    ///
    /// `chain` is as long as was reserved, and suits the queue's transport. All that it names
    /// stays valid, and no reference is made to memory that the device may write, until `done`.
    #[inline]
    pub(crate) unsafe fn post(
        self,
        chain: &mut [SendWr],
        done: impl FnOnce(&WorkCompletion) + Send + 'static,
    ) {
        let first = SendWr::link(chain, Some(self.reservation.fill(done, false)));
        // SAFETY: The ticket has the gate, and the caller vouches for the chain.
        unsafe { self.queue.post_linked(self.own, first) };
    }
}

impl PostGuard<'_, false> {
    /// Posts a receive; `done` gets its completion, perhaps before this returns.
    ///
    /// # Safety
    ///
    /// `into` stays valid, and no reference to its bytes is made, until `done` is called.
    #[inline]
    pub(crate) unsafe fn post(
        self,
        into: Sge,
        done: impl FnOnce(&WorkCompletion) + Send + 'static,
    ) {
        let mut sge = into.to_raw();
        let mut wr: bindings::ib_recv_wr = pin_init::zeroed();
        wr.__bindgen_anon_1.wr_cqe = self.reservation.fill(done, false);
        wr.sg_list = &mut sge;
        wr.num_sge = 1;
        let mut bad = null();
        // SAFETY: The QP is valid inside the gate, and the caller vouches for the segment.
        match unsafe { bindings::ibal_helper_ib_post_recv(self.queue.qp.get(), &wr, &mut bad) } {
            0 => {}
            errno => self.queue.post_refused(self.own, errno),
        }
    }
}
