// SPDX-License-Identifier: GPL-2.0

//! Receives, on a queue or on an SRQ.

use crate::{
    message::Message,
    sys::log_err,
    verbs::{Buffer, DmaMapping, DomainInner, Queue, Received, Refused, Sge, Srq, MAX_SGES},
};
use core::mem::MaybeUninit;
use kernel::{dma::DataDirection, prelude::*};

/// Room for one message: a [`Message`], a contiguous [`Buffer`], or a pair of such buffers.
///
/// The message fills each part to its capacity before the next, and sets the length of each.
#[allow(private_bounds)]
pub trait RecvBuffer: RecvParts {}

pub(crate) trait RecvParts: Send + 'static {
    type Mapping: Send + 'static;

    const PARTS: usize = 1;

    /// Gives all the capacity to the device, and calls `add` with the SGE of each part.
    ///
    /// # Safety
    ///
    /// Before a queue or SRQ of `domain` stops, the result must go to [`RecvParts::unmap`] of this
    /// buffer, unless both are leaked. The bytes must not be accessed until then.
    unsafe fn map(
        &mut self,
        domain: &DomainInner,
        add: &mut impl FnMut(Sge),
    ) -> Result<Self::Mapping>;

    /// Takes the buffer back. After a receive, its length is as much as it holds of the bytes that
    /// are `left`, and the rest are left for the next part.
    ///
    /// # Safety
    ///
    /// `mapping` must be from this buffer's `map`, and no work request may name it.
    unsafe fn unmap(&mut self, mapping: Self::Mapping, left: &mut Option<u32>);
}

/// Takes up to `capacity` of the bytes that are `left`.
#[inline(always)]
fn take(left: &mut Option<u32>, capacity: usize) -> Option<u32> {
    let left = left.as_mut()?;
    let len = (*left).min(capacity as u32);
    *left = left.wrapping_sub(len);
    Some(len)
}

impl RecvBuffer for Buffer {}

impl RecvParts for Buffer {
    type Mapping = DmaMapping;

    #[inline(always)]
    unsafe fn map(
        &mut self,
        domain: &DomainInner,
        add: &mut impl FnMut(Sge),
    ) -> Result<DmaMapping> {
        if !self.is_contiguous() {
            return Err(log_err!(EINVAL, "a paged buffer cannot take a receive"));
        }
        let len = self.capacity() as u32;
        // SAFETY: A contiguous buffer is in the linear map. The mapping is dropped in `unmap`,
        // before the buffer is, and before the adapter is released.
        let mapping = unsafe {
            domain
                .dma()
                .map(self.start(), len, DataDirection::FromDevice)
        }?;
        add(Sge {
            address: mapping.address(),
            len,
            lkey: domain.dma_lkey(),
        });
        Ok(mapping)
    }

    #[inline(always)]
    unsafe fn unmap(&mut self, mapping: DmaMapping, left: &mut Option<u32>) {
        drop(mapping);
        if let Some(len) = take(left, self.capacity()) {
            // This cannot fail: the length is within the capacity.
            let _ = self.set_len(len as usize);
        }
    }
}

impl RecvBuffer for Message {}

impl RecvParts for Message {
    type Mapping = ();

    #[inline(always)]
    unsafe fn map(&mut self, domain: &DomainInner, add: &mut impl FnMut(Sge)) -> Result {
        let len = self.capacity() as u32;
        // SAFETY: `unmap` takes the bytes back before the queue or SRQ stops.
        unsafe { self.give_to_device(domain, len) }?;
        add(self.sge(len));
        Ok(())
    }

    #[inline(always)]
    unsafe fn unmap(&mut self, (): (), left: &mut Option<u32>) {
        let written = take(left, self.capacity());
        // SAFETY: `map` gave the device the whole capacity, and no work request names it.
        unsafe { self.take_from_device(written) }
    }
}

impl<A: RecvBuffer, B: RecvBuffer> RecvBuffer for (A, B) {}

impl<A: RecvBuffer, B: RecvBuffer> RecvParts for (A, B) {
    type Mapping = (A::Mapping, B::Mapping);

    const PARTS: usize = A::PARTS + B::PARTS;

    #[inline(always)]
    unsafe fn map(
        &mut self,
        domain: &DomainInner,
        add: &mut impl FnMut(Sge),
    ) -> Result<Self::Mapping> {
        // SAFETY: Each mapping is undone here, or goes where the caller takes the pair.
        unsafe {
            let first = self.0.map(domain, add)?;
            match self.1.map(domain, add) {
                Ok(second) => Ok((first, second)),
                Err(error) => {
                    self.0.unmap(first, &mut None);
                    Err(error)
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn unmap(&mut self, mapping: Self::Mapping, left: &mut Option<u32>) {
        // SAFETY: Each mapping is its part's, and no work request names either.
        unsafe {
            self.0.unmap(mapping.0, left);
            self.1.unmap(mapping.1, left);
        }
    }
}

/// The SGEs of a receive. They are on the stack, apart from their count, which would otherwise have
/// them all cleared with it.
///
/// # Invariants
///
/// The first `len` elements of `sges` are initialised.
struct RecvSges<'a> {
    len: usize,
    sges: &'a mut [MaybeUninit<Sge>; MAX_SGES],
}

impl<'a> RecvSges<'a> {
    #[inline(always)]
    fn new(sges: &'a mut [MaybeUninit<Sge>; MAX_SGES]) -> Self {
        Self { len: 0, sges }
    }

    #[inline(always)]
    fn as_slice(&self) -> &[Sge] {
        // SAFETY: The first `len` elements are initialised.
        unsafe { core::slice::from_raw_parts(self.sges.as_ptr().cast(), self.len) }
    }

    /// Maps `buffer` for a receive of up to `limit` SGEs.
    ///
    /// # Safety
    ///
    /// As for [`RecvParts::map`].
    #[inline(always)]
    unsafe fn map<B: RecvBuffer>(
        &mut self,
        buffer: &mut B,
        domain: &DomainInner,
        limit: u32,
    ) -> Result<B::Mapping> {
        if B::PARTS > limit as usize {
            return Err(too_many_parts(B::PARTS, limit));
        }
        let mut add = |sge| {
            if let Some(slot) = self.sges.get_mut(self.len) {
                // INVARIANT: The element is written before it is counted.
                slot.write(sge);
                self.len += 1;
            }
        };
        // SAFETY: The caller unmaps the buffer before the queue or SRQ stops.
        unsafe { buffer.map(domain, &mut add) }
    }
}

/// The closure of a receive, which unmaps `buffer` and calls `done`.
///
/// # Safety
///
/// `mapping` must be that of `buffer`, and the closure must be called only after the receive.
#[inline(always)]
unsafe fn on_receive<B: RecvBuffer>(
    mut buffer: B,
    mapping: B::Mapping,
    done: impl FnOnce(Result<Received>, B) + Send + 'static,
) -> impl FnOnce(Result<Received>) + Send + 'static {
    core::convert::identity(
        #[inline(always)]
        move |received: Result<Received>| {
            // SAFETY: The mapping is the buffer's, and its receive has ended.
            unsafe { buffer.unmap(mapping, &mut received.ok().map(|it| it.len)) };
            done(received, buffer);
        },
    )
}

#[cold]
fn too_many_parts(parts: usize, limit: u32) -> Error {
    log_err!(E2BIG, "a receive has {parts} parts, and room for {limit}")
}

impl Queue {
    /// Posts `buffer` to receive one message of up to its capacity. Any context.
    ///
    /// `done` gets the buffer with its length set to that of the message. On a datagram queue, the
    /// message follows a 40-byte GRH.
    ///
    /// It is refused with `EINVAL` for a paged buffer or a message of another domain, with `E2BIG`
    /// for more parts than [`recv_sges`](crate::QueueBuilder::recv_sges), and with `ENOSPC` if the
    /// queue has an SRQ.
    #[inline]
    pub fn recv<B: RecvBuffer>(
        &self,
        mut buffer: B,
        done: impl FnOnce(Result<Received>, B) + Send + 'static,
    ) -> Result<(), Refused<B>> {
        let guard = match self.0.reserve_recv() {
            Ok(guard) => guard,
            Err(error) => return Err(Refused::new(error, buffer)),
        };
        let mut room = [const { MaybeUninit::uninit() }; MAX_SGES];
        let (mut sges, limit) = (RecvSges::new(&mut room), guard.max_sges());
        // SAFETY: The mapping moves into the closure, which the queue's stop waits for or leaks.
        let mapping = match unsafe { sges.map(&mut buffer, &self.0.domain, limit) } {
            Ok(mapping) => mapping,
            Err(error) => return Err(Refused::new(error, buffer)),
        };
        // SAFETY: The QP allows that many SGEs, and the closure owns their buffer and its mapping.
        unsafe { guard.receive(sges.as_slice(), on_receive(buffer, mapping, done)) };
        Ok(())
    }
}

impl Srq {
    /// Like [`Queue::recv`], for the next message on any of the SRQ's queues.
    ///
    /// If the receive fails, that queue ends and the SRQ does not. So post the buffer again after
    /// any result: the call is refused with `ENODEV` once the SRQ itself is torn down.
    #[inline]
    pub fn recv<B: RecvBuffer>(
        &self,
        mut buffer: B,
        done: impl FnOnce(Result<Received>, B) + Send + 'static,
    ) -> Result<(), Refused<B>> {
        let guard = match self.0.reserve() {
            Ok(guard) => guard,
            Err(error) => return Err(Refused::new(error, buffer)),
        };
        let mut room = [const { MaybeUninit::uninit() }; MAX_SGES];
        let mut sges = RecvSges::new(&mut room);
        // SAFETY: The mapping moves into the closure, which the SRQ's stop waits for or leaks.
        let mapping = match unsafe { sges.map(&mut buffer, &self.0.domain, self.0.sges) } {
            Ok(mapping) => mapping,
            Err(error) => return Err(Refused::new(error, buffer)),
        };
        // SAFETY: The SRQ allows that many SGEs, and the closure owns their buffer and its mapping.
        unsafe { guard.receive(sges.as_slice(), on_receive(buffer, mapping, done)) };
        Ok(())
    }
}
