// SPDX-License-Identifier: GPL-2.0

//! Queues: QPs that ibal makes and drives, and QPs that a ULP lends it.

mod builder;
mod chain;
mod lent;
mod marker;
mod own;
mod recv_order;
mod ring;
mod room;
mod transfer;

pub use builder::QueueBuilder;
pub(crate) use chain::WrChain;
pub(crate) use lent::UlpQp;
pub(crate) use own::{IbalQp, PostGuard};
pub(crate) use recv_order::{RecvOrder, Timestamp};
pub(crate) use ring::Ring;
pub(crate) use room::SqReservation;
pub use transfer::{Received, Refused};

use super::{domain::DomainInner, kinds, IbPtr};
use crate::{
    bindings,
    object::{impl_destroy, Handle, Kind, Node, Resource},
    sys::read_once::ReadOnce,
};
use core::mem::offset_of;
use kernel::{fmt, prelude::*, sync::Arc};

/// Who posts to a queue, and so who stops it.
pub(crate) enum QpOwner {
    Ibal(IbalQp),
    Ulp(UlpQp),
}

/// # Invariants
///
/// `qp` is a QP in `domain`'s PD until the queue has stopped. Nothing is posted to it outside the
/// queue's gate, unless it is lent and its `stop` has not returned.
pub(crate) struct QueueInner {
    node: Arc<Node>,
    pub(crate) domain: Arc<DomainInner>,
    pub(crate) owner: QpOwner,
    pub(crate) recv_order: RecvOrder,
    qp: IbPtr<bindings::ib_qp>,
    number: ReadOnce<u32>,
}

impl QueueInner {
    fn new(node: Arc<Node>, domain: &Arc<DomainInner>, owner: QpOwner) -> Result<Self> {
        Ok(Self {
            node,
            domain: domain.clone(),
            recv_order: match &owner {
                QpOwner::Ibal(_) => RecvOrder::of_own_qp(),
                QpOwner::Ulp(lent) => RecvOrder::of_lent_qp(lent.reports),
            },
            owner,
            qp: IbPtr::new(),
            number: ReadOnce::new(0),
        })
    }

    /// # Safety
    ///
    /// `qp` is an error pointer, or meets the type's invariant.
    unsafe fn set_qp(&self, qp: *mut bindings::ib_qp) -> Result {
        self.qp.set(qp)?;
        // SAFETY: `qp` is valid.
        self.number.set(unsafe { (*qp).qp_num });
        Ok(())
    }

    /// Lets the tree know the handlers that a stop waits for.
    fn set_cqs(&self, cqs: [*mut bindings::ib_cq; 2]) -> Result {
        // The work item that polls a CQ starts this union.
        let work = offset_of!(bindings::ib_cq, __bindgen_anon_1);
        let pollers = cqs.map(|cq| if cq.is_null() { 0 } else { cq.addr() + work });
        self.node.set_pollers(pollers)
    }

    pub(crate) fn number(&self) -> u32 {
        self.number.get()
    }

    /// The QP's address, to compare with that in a work completion.
    #[inline]
    pub(crate) fn qp_address(&self) -> usize {
        self.qp.get().addr()
    }

    /// Fails with `EOPNOTSUPP` for a lent queue, which ibal never posts to.
    #[inline]
    pub(crate) fn ibal_qp(&self) -> Result<&IbalQp> {
        match &self.owner {
            QpOwner::Ibal(own) => Ok(own),
            QpOwner::Ulp(_) => Err(EOPNOTSUPP),
        }
    }
}

impl Resource for QueueInner {
    fn kind() -> Kind {
        kinds::QUEUE
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn try_close(&self) -> bool {
        match &self.owner {
            QpOwner::Ibal(own) => own.try_close(),
            QpOwner::Ulp(_) => self.node.active().try_close(),
        }
    }

    fn refuse(&self) {
        // A queue that got no QP has no part in its ID's connection.
        if let (QpOwner::Ibal(own), Some(_)) = (&self.owner, self.qp.made()) {
            own.refuse();
        }
        self.domain.observers.queue_closed();
    }

    fn stop(&self) {
        match &self.owner {
            // SAFETY: The queue stops once, after its gate has drained.
            QpOwner::Ibal(own) => unsafe { own.stop(&self.domain.adapter, self.qp.made()) },
            // SAFETY: As above.
            QpOwner::Ulp(lent) => unsafe { lent.stop(self.qp.made()) },
        }
    }

    fn stopped(&self) {
        self.domain.observers.queue_stopped();
    }

    fn release(&self) {
        // SAFETY: An object is released after it has stopped.
        unsafe { self.domain.observers.queue_released(self.node.id()) };
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " qpn={}", self.number.get())?;
        match &self.owner {
            QpOwner::Ibal(own) => own.describe(f),
            QpOwner::Ulp(_) => f.write_str(" qp=lent"),
        }
    }
}

/// A queue pair: a reliable connection, or a datagram endpoint.
///
/// An operation takes its memory and a closure. If it is accepted, the closure is called exactly
/// once, with the outcome and the memory: in the CQ's [`Poll`](crate::Poll) context, or by the
/// task that tears the queue down. A closure may capture up to 64 bytes.
///
/// Once the queue has failed, or its connection has ended, operations end with `ECANCELED`. Only
/// if the device will neither flush nor destroy the QP are their closures and memory leaked.
#[derive(Clone)]
pub struct Queue(pub(crate) Handle<QueueInner>);

impl_destroy!(Queue);

impl Queue {
    /// The QP number.
    pub fn number(&self) -> u32 {
        self.0.number()
    }
}
