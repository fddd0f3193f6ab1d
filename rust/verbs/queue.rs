// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.
//!
//! [`Queue`] is the Rust API for a QP that ibal owns, and [`QueueBuilder`] creates one. Its methods
//! here transfer a contiguous [`Buffer`] with the PD's local DMA lkey; those that take registered
//! memory are in [`crate::mr`]. [`QueueInner`] is the tree object, which also represents a QP that
//! a C ULP lends.
//!
//! An operation's closure owns its memory and its DMA mapping. A queue stops only when each closure
//! has run or been leaked, so memory is never freed or unmapped under a work request.

mod builder;
mod ibal_qp;
mod inner;
mod recv_order;
mod ulp_qp;

pub use builder::QueueBuilder;
pub(crate) use ibal_qp::IbalQp;
pub(crate) use inner::{PostGuard, QueueInner, SqReservation, WrChain};
pub(crate) use recv_order::{RecvCounter, RecvOrder, Timestamp};
pub(super) use {inner::poller_of, ulp_qp::can_drain};

use super::{
    address::Destination,
    buffer::Buffer,
    dma::DmaMapping,
    domain::Domain,
    wr::{Remote, SendWr, Sge, WorkCompletion},
};
use crate::{
    object::{impl_destroy, Handle},
    sys::log_err,
};
use kernel::{dma::DataDirection, fmt, prelude::*, sync::Arc};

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

/// The details of a successful receive.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    invalidated: Option<u32>,
    queue: u64,
    epoch: u64,
}

impl Received {
    /// The rkey that the sender invalidated with the message, if any.
    pub fn invalidated(&self) -> Option<u32> {
        self.invalidated
    }

    /// Whether the receive was on `queue`, and was handled in `epoch` or later.
    pub(crate) fn is_since(&self, queue: &QueueInner, epoch: u64) -> bool {
        self.queue == queue.node.id() && self.epoch >= epoch
    }
}

/// Unwraps a `Result`, or returns its error with `$memory`.
macro_rules! or_refuse {
    ($result:expr, $memory:expr) => {
        match $result {
            Ok(value) => value,
            Err(error) => return Err(Refused::new(error, $memory)),
        }
    };
}

/// A queue pair: a reliable connection (RC), or a datagram endpoint (UD).
///
/// An operation takes its memory and a closure, and may be started in any context. If it is
/// accepted, the closure is called exactly once, with the result and the memory: in the CQ's
/// [`Poll`](crate::Poll) context, or by the task that tears the queue down. A closure may capture
/// up to 64 bytes.
///
/// An operation on a plain [`Buffer`] is refused with `EINVAL` if the buffer is not contiguous, or
/// if the operation is for the other type of queue.
///
/// Once the queue has failed, or its connection has ended, operations complete with `ECANCELED`.
/// Their closures and memory are leaked only if the device neither flushes nor destroys the QP.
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
        QueueBuilder::new(domain.0.arc())
    }

    /// The QP number.
    pub fn number(&self) -> u32 {
        self.0.number()
    }

    /// Accepts the connection request that the queue was created for. Post receives first. Sleeps.
    ///
    /// `data` is the private data for the peer. Fails with `EINVAL` if the queue was not created
    /// for a request.
    pub fn accept(&self, data: &[u8]) -> Result {
        let (own, _guard) = (self.0.ibal_qp()?, self.0.node.enter()?);
        let cm = own.transport.cm_id().ok_or(EINVAL)?;
        // The peer's first message can complete, and be answered, before the accept returns.
        cm.accept(data, || own.can_send.set(true))
    }

    /// Connects to the address that the queue's [`CmId`](crate::CmId) resolved. Sleeps, killably,
    /// until the peer replies.
    ///
    /// `data` is the private data for the peer. Fails with `ECONNREFUSED`, `EHOSTUNREACH` or
    /// `ETIMEDOUT`, which tear the queue down, or with `EINVAL` if the ID is not a resolved one.
    pub fn connect(&self, data: &[u8]) -> Result {
        let (own, _guard) = (self.0.ibal_qp()?, self.0.node.enter()?);
        own.transport.cm_id().ok_or(EINVAL)?.connect(data)?;
        own.can_send.set(true);
        Ok(())
    }

    /// Posts `buffer` to receive one message of up to its capacity. `done` gets the buffer with its
    /// length set to that of the message.
    ///
    /// On a datagram queue, the message follows a 40-byte GRH.
    pub fn recv(
        &self,
        mut buffer: Buffer,
        done: impl FnOnce(Result<Received>, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        let guard = or_refuse!(self.0.reserve_recv(), buffer);
        let capacity = buffer.capacity() as u32;
        // SAFETY: The closure drops the mapping before the buffer, and before the queue stops.
        let mapped = unsafe { self.map(&buffer, capacity, DataDirection::FromDevice) };
        let (mapping, sge) = or_refuse!(mapped, buffer);
        let queue = self.0.arc().clone();
        let complete = move |completion: &WorkCompletion| {
            drop(mapping);
            let outcome = completion.status().and_then(|()| {
                buffer.set_len(completion.byte_len() as usize)?;
                Ok(Received {
                    invalidated: completion.invalidated(),
                    queue: queue.node.id(),
                    epoch: queue.ibal_qp()?.tracker.epoch.read(),
                })
            });
            done(outcome, buffer);
        };
        // SAFETY: The closure owns the buffer and its mapping.
        unsafe { guard.post(sge, complete) };
        Ok(())
    }

    /// Sends `buffer` over a reliable queue.
    pub fn send(
        &self,
        buffer: Buffer,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        let wr = |from| SendWr::send(from, None);
        self.transfer_rc(buffer, DataDirection::ToDevice, wr, done)
    }

    /// Sends `buffer` over a reliable queue, and invalidates the peer's `rkey` with it.
    pub fn send_and_invalidate(
        &self,
        buffer: Buffer,
        rkey: u32,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        let wr = |from| SendWr::send(from, Some(rkey));
        self.transfer_rc(buffer, DataDirection::ToDevice, wr, done)
    }

    /// Writes `buffer` to the peer's memory.
    pub fn write(
        &self,
        buffer: Buffer,
        into: Remote,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        let wr = |from| SendWr::write(from, into);
        self.transfer_rc(buffer, DataDirection::ToDevice, wr, done)
    }

    /// Fills `buffer` from the peer's memory.
    ///
    /// iWARP reads only into an MR, and refuses this with `EOPNOTSUPP`.
    pub fn read(
        &self,
        buffer: Buffer,
        from: Remote,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        if self.0.domain.adapter.is_iwarp() {
            return Err(Refused::new(EOPNOTSUPP, buffer));
        }
        let wr = |into| SendWr::read(into, from);
        self.transfer_rc(buffer, DataDirection::FromDevice, wr, done)
    }

    /// Sends `buffer` from a datagram queue. The address must be in the queue's domain.
    pub fn send_to(
        &self,
        buffer: Buffer,
        to: &Destination<'_>,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        or_refuse!(self.check_qp_type(true), buffer);
        if !Arc::ptr_eq(&to.address.0.domain, &self.0.domain) {
            return Err(Refused::new(EINVAL, buffer));
        }
        let address = to.address.clone();
        let done = move |outcome, buffer| {
            drop(address);
            done(outcome, buffer);
        };
        let wr = |from| SendWr::datagram(from, to);
        // SAFETY: The QP is UD, and `done` holds the address handle that the request names.
        unsafe { self.transfer(buffer, DataDirection::ToDevice, wr, done) }
    }

    /// Fails with `EINVAL` unless the QP is UD if `datagram` is set, and RC if it is not.
    #[inline]
    pub(crate) fn check_qp_type(&self, datagram: bool) -> Result {
        if self.0.ibal_qp()?.is_datagram() != datagram {
            return Err(EINVAL);
        }
        Ok(())
    }

    /// `request` must build a send, a read or a write of the SGE that it is given.
    fn transfer_rc(
        &self,
        buffer: Buffer,
        direction: DataDirection,
        request: impl FnOnce(Sge) -> SendWr,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        or_refuse!(self.check_qp_type(false), buffer);
        // SAFETY: The QP is RC, and those requests name no local resource but the SGE.
        unsafe { self.transfer(buffer, direction, request, done) }
    }

    /// # Safety
    ///
    /// The request must suit the QP's type, and `done` must keep alive whatever it names besides
    /// the SGE.
    unsafe fn transfer(
        &self,
        buffer: Buffer,
        direction: DataDirection,
        request: impl FnOnce(Sge) -> SendWr,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        let guard = or_refuse!(self.0.reserve_send(1), buffer);
        // SAFETY: The closure drops the mapping before the buffer, and before the queue stops.
        let mapped = unsafe { self.map(&buffer, buffer.size(), direction) };
        let (mapping, sge) = or_refuse!(mapped, buffer);
        let complete = move |completion: &WorkCompletion| {
            drop(mapping);
            done(completion.status(), buffer);
        };
        // SAFETY: One request was reserved, and it suits the QP. The closure owns the buffer, its
        // mapping, and through `done` all else that the request names.
        unsafe { guard.post(&mut [request(sge)], complete) };
        Ok(())
    }

    /// DMA-maps the first `len` bytes of `buffer`.
    ///
    /// # Safety
    ///
    /// `len` must not exceed the buffer's capacity. The mapping must be dropped before `buffer` is,
    /// and before the queue has stopped.
    #[inline]
    pub(crate) unsafe fn map(
        &self,
        buffer: &Buffer,
        len: u32,
        direction: DataDirection,
    ) -> Result<(DmaMapping, Sge)> {
        if !buffer.is_contiguous() {
            return Err(log_err!(EINVAL, "a paged buffer needs an MR"));
        }
        let domain = &self.0.domain;
        // SAFETY: A contiguous buffer is in the linear map, and has at least the one byte that the
        // DMA API needs. The mapping is dropped before the buffer, and before the queue stops and
        // so before the adapter is released.
        let mapping = unsafe { domain.dma().map(buffer.start(), len.max(1), direction) }?;
        let sge = Sge {
            address: mapping.address(),
            len,
            lkey: domain.dma_lkey(),
        };
        Ok((mapping, sge))
    }
}
