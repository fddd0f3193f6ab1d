// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.
//!
//! [`Queue`] is the Rust API for a QP that ibal owns, and [`QueueBuilder`] creates one. The methods
//! that post to it are in [`crate::wr`], or for registered memory in [`crate::mr`]. [`QueueInner`]
//! is the tree object, which also represents a QP that a C ULP lends.
//!
//! An operation's closure owns its memory and its DMA mapping. A queue stops only when each closure
//! has run or been leaked, so memory is never freed or unmapped under a work request.

mod builder;
mod caps;
mod connect;
mod drain;
mod events;
mod fence_mr;
mod ibal_qp;
mod inner;
mod received;
mod recv_order;
mod srq;
mod transfer;
mod ulp_qp;

pub use builder::QueueBuilder;
pub(super) use drain::{check_can_drain, prepare_drain};
pub(crate) use ibal_qp::IbalQp;
pub(crate) use inner::{PostGuard, QueueInner, SendGuard, SqReservation, WrChain};
pub use received::Received;
pub(crate) use recv_order::{RecvCounter, RecvOrder, Timestamp};
pub use srq::Srq;
pub(crate) use transfer::{MemoryMapping, TransferAttr, TransferGuard};

use super::{domain::Domain, end_reason::EndReason};
use crate::object::{impl_destroy, Handle};
use kernel::{fmt, prelude::*};

/// The error of an operation that was not started. It returns the memory; the closure was dropped.
///
/// The error is `EAGAIN` while the queue is full, `ENOTCONN` before it is connected, and `ENODEV`
/// once it is torn down.
///
/// # Examples
///
/// A full queue hands the buffer back, to be posted later. `?` would keep only the error.
///
/// ```
/// # let (domain, port) = (&rig.domain, PORT);
/// let queue = Queue::builder(domain).recv_depth(2).loopback(port)?;
/// queue.recv(Buffer::new(64)?, |_, _| ())?;
/// queue.recv(Buffer::new(64)?, |_, _| ())?;
///
/// let third = queue.recv(Buffer::new(512)?, |_, _| ());
/// let refused = third.err().ok_or(EINVAL)?;
/// assert_eq!(refused.error, EAGAIN);
/// assert_eq!(refused.memory.capacity(), 512);
/// ```
#[non_exhaustive]
pub struct Refused<T> {
    /// The reason.
    pub error: Error,
    /// The memory that was passed to the operation.
    pub memory: T,
}

impl<T> Refused<T> {
    pub(crate) fn new(error: Error, memory: T) -> Self {
        Self { error, memory }
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

/// A queue pair: a reliable connection (RC), or a datagram endpoint (UD).
///
/// An operation takes its memory and a closure, and may be started in any context. If it is
/// accepted, the closure is called exactly once, with the result and the memory: in the CQ's
/// [`Poll`](crate::Poll) context, or by the task that tears the queue down. A closure may capture
/// up to 64 bytes.
///
/// A queue ends when its QP fails or its connection ends, and [`Queue::end_reason`] tells why. Its
/// other operations then complete with `ECANCELED`, and new ones are refused. Closures and memory
/// are leaked only if the device neither flushes nor destroys the QP.
///
/// # Examples
///
/// Send a message over a queue that is connected to itself:
///
/// ```
/// # let (domain, port, timeout) = (&rig.domain, PORT, limit());
/// let queue = Queue::builder(domain).loopback(port)?;
///
/// let (promise, arrival) = Pending::new()?;
/// queue.recv(Buffer::new(64)?, |received, buffer| {
///     promise.keep(received.map(|_| buffer))
/// })?;
///
/// let message = Buffer::try_from(b"ping".as_slice())?;
/// queue.send(message, |sent, _message| {
///     if let Err(error) = sent {
///         pr_warn!("the send failed: {:?}\n", error);
///     }
/// })?;
/// assert_eq!(&*arrival.wait(timeout)??, b"ping");
/// ```
#[derive(Clone)]
pub struct Queue(pub(crate) Handle<QueueInner>);

impl_destroy!(Queue);

impl Queue {
    /// Returns a builder for a queue in `domain`. By default both depths are 64, and the queue gets
    /// a CQ of its own, which a workqueue polls.
    pub fn builder(domain: &Domain) -> QueueBuilder<'_> {
        QueueBuilder::new(domain.0.arc()).with_chains()
    }

    /// The QP number.
    pub fn number(&self) -> u32 {
        self.0.number()
    }

    /// Why the queue has ended, or `None` while it is live. Any context.
    ///
    /// The answer is ready by the time that any closure gets an error which ends the queue.
    /// [`Object::when_released`](crate::Object::when_released) tells an idle ULP when to ask.
    pub fn end_reason(&self) -> Option<EndReason> {
        self.0.end_reason()
    }
}
