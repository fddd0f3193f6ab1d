// SPDX-License-Identifier: GPL-2.0

//! Operations that move a contiguous [`Buffer`] under the domain's local DMA key.

use super::{Queue, QueueInner};
use crate::{
    sys::log::log_err,
    verbs::{
        address::Destination,
        buffer::Buffer,
        dma::Mapping,
        wr::{Remote, SendWr, Sge, WorkCompletion},
    },
};
use kernel::{
    dma::DataDirection,
    fmt,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// An operation that was not started. Its closure was dropped, and its memory is here.
///
/// The error is `EAGAIN` while the queue is full, `ENOTCONN` before it is connected, and `ENODEV`
/// once it is torn down.
#[non_exhaustive]
pub struct Refused<T> {
    /// Why.
    pub error: Error,
    /// What the operation was given.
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

/// What came with a message, beside its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    invalidated: Option<u32>,
    queue: u64,
    epoch: u64,
}

impl Received {
    /// The local key that the sender invalidated with the message.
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

/// These work in any context. They refuse a buffer that is not contiguous, or that is for the
/// other kind of queue, with `EINVAL`.
impl Queue {
    /// Posts `buffer` for one message of up to its capacity. It comes back with the message's length.
    ///
    /// On a datagram queue, the message follows 40 bytes of routing header.
    pub fn recv(
        &self,
        mut buffer: Buffer,
        done: impl FnOnce(Result<Received>, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        let ticket = or_refuse!(self.0.reserve_recv(), buffer);
        let capacity = buffer.capacity() as u32;
        // SAFETY: The closure drops the mapping before the buffer, and before the queue stops.
        let mapped = unsafe { self.map(&buffer, capacity, DataDirection::FromDevice) };
        let (mapping, segment) = or_refuse!(mapped, buffer);
        let queue = self.0.arc().clone();
        let complete = move |completion: &WorkCompletion| {
            drop(mapping);
            let outcome = completion.status().and_then(|()| {
                buffer.set_len(completion.byte_len() as usize)?;
                Ok(Received {
                    invalidated: completion.invalidated(),
                    queue: queue.node.id(),
                    epoch: queue.ibal_qp()?.ring.epoch.load(Relaxed),
                })
            });
            done(outcome, buffer);
        };
        // SAFETY: The closure owns the buffer and its mapping.
        unsafe { ticket.post(segment, complete) };
        Ok(())
    }

    /// Sends `buffer` over a reliable queue.
    pub fn send(
        &self,
        buffer: Buffer,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        self.reliable(
            buffer,
            DataDirection::ToDevice,
            |from| SendWr::send(from, None),
            done,
        )
    }

    /// Sends `buffer` over a reliable queue, and invalidates the peer's `rkey` with it.
    pub fn send_and_invalidate(
        &self,
        buffer: Buffer,
        rkey: u32,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        self.reliable(
            buffer,
            DataDirection::ToDevice,
            |from| SendWr::send(from, Some(rkey)),
            done,
        )
    }

    /// Writes `buffer` to the peer's memory.
    pub fn write(
        &self,
        buffer: Buffer,
        into: Remote,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        self.reliable(
            buffer,
            DataDirection::ToDevice,
            |from| SendWr::write(from, into),
            done,
        )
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
        self.reliable(
            buffer,
            DataDirection::FromDevice,
            |into| SendWr::read(into, from),
            done,
        )
    }

    /// Sends `buffer` from a datagram queue. The address must be in the queue's domain.
    pub fn send_to(
        &self,
        buffer: Buffer,
        to: &Destination<'_>,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        or_refuse!(self.check_kind(true), buffer);
        if !Arc::ptr_eq(&to.address.0.domain, &self.0.domain) {
            return Err(Refused::new(EINVAL, buffer));
        }
        let address = to.address.clone();
        let done = move |outcome, buffer| {
            drop(address);
            done(outcome, buffer);
        };
        // SAFETY: The queue is for datagrams, and the closure holds the address.
        unsafe {
            self.transfer(
                buffer,
                DataDirection::ToDevice,
                |from| SendWr::datagram(from, to),
                done,
            )
        }
    }

    pub(crate) fn check_kind(&self, datagram: bool) -> Result {
        (self.0.ibal_qp()?.is_datagram() == datagram)
            .then_some(())
            .ok_or(EINVAL)
    }

    /// `request` makes a send, read or write of the segment that it is given.
    fn reliable(
        &self,
        buffer: Buffer,
        direction: DataDirection,
        request: impl FnOnce(Sge) -> SendWr,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        or_refuse!(self.check_kind(false), buffer);
        // SAFETY: The queue is reliable, and those requests name nothing local but the segment.
        unsafe { self.transfer(buffer, direction, request, done) }
    }

    /// # Safety
    ///
    /// The request suits the queue, and `done` keeps whatever it names beside the segment.
    unsafe fn transfer(
        &self,
        buffer: Buffer,
        direction: DataDirection,
        request: impl FnOnce(Sge) -> SendWr,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        let ticket = or_refuse!(self.0.reserve_send(1), buffer);
        // SAFETY: The closure drops the mapping before the buffer, and before the queue stops.
        let mapped = unsafe { self.map(&buffer, buffer.size(), direction) };
        let (mapping, segment) = or_refuse!(mapped, buffer);
        let complete = move |completion: &WorkCompletion| {
            drop(mapping);
            done(completion.status(), buffer);
        };
        // SAFETY: The closure owns the buffer and its mapping; the caller vouches for the rest.
        unsafe { ticket.post(&mut [request(segment)], complete) };
        Ok(())
    }

    /// Maps the first `len` bytes of `buffer`, which has that capacity.
    ///
    /// # Safety
    ///
    /// The mapping is dropped before `buffer` is, and before the queue has stopped.
    pub(crate) unsafe fn map(
        &self,
        buffer: &Buffer,
        len: u32,
        direction: DataDirection,
    ) -> Result<(Mapping, Sge)> {
        if !buffer.is_contiguous() {
            return Err(log_err!(EINVAL, "a paged buffer needs an MR"));
        }
        let domain = &self.0.domain;
        // SAFETY: A contiguous buffer is in the linear map and has at least the one byte that the
        // DMA API needs. The caller vouches for the lifetimes.
        let mapping = unsafe { domain.dma().map(buffer.start(), len.max(1), direction) }?;
        let segment = Sge {
            address: mapping.address(),
            len,
            lkey: domain.dma_lkey(),
        };
        Ok((mapping, segment))
    }
}
