// SPDX-License-Identifier: GPL-2.0

//! [`Payload`]: the local memory of a work request, and its SGEs.

use super::request::{Posting, Target};
use crate::{
    message::Message,
    sys::log_err,
    verbs::{Memory, MemoryMapping, SendWr, Sge, MAX_SGES},
};
use kernel::{dma::DataDirection, prelude::*};

/// The bytes of a send or an RDMA write: a [`Message`], any [`Memory`], or a pair of payloads.
///
/// A message is mapped already. Other memory is DMA-mapped for as long as its operation lasts.
#[allow(private_bounds)]
pub trait Payload: Parts {}

/// How the SGEs of a payload name its bytes.
#[derive(Clone, Copy)]
pub(crate) enum Addressing {
    /// By DMA address, under this local DMA lkey.
    Dma(u32),
    /// By CPU address, for inline data. Only for payloads that [`Parts::CAN_INLINE`].
    Inline,
}

pub(crate) trait Parts: Send + 'static {
    type Mapping: Send + 'static;

    const CAN_INLINE: bool = false;

    /// # Safety
    ///
    /// Before the queue stops, the result must go to [`Parts::unmap`] of this payload, unless both
    /// are leaked. The bytes must not be accessed until then.
    unsafe fn map(&mut self, target: Target<'_>, direction: DataDirection)
        -> Result<Self::Mapping>;

    /// # Safety
    ///
    /// `mapping` must be from this payload's `map` in `direction`, and no work request may name it.
    unsafe fn unmap(&mut self, mapping: Self::Mapping, direction: DataDirection);

    /// Calls `visit` with each SGE that is not empty.
    fn for_each_sge(
        &self,
        mapping: &Self::Mapping,
        addressing: Addressing,
        visit: &mut impl FnMut(Sge),
    );

    /// All the SGEs, if they are those of one transfer, and so may take several work requests.
    #[inline(always)]
    fn transfer_sges(_mapping: &Self::Mapping) -> Option<&[Sge]> {
        None
    }

    /// The number of SGEs, and of bytes.
    #[inline(always)]
    fn measure(&self, mapping: &Self::Mapping) -> (usize, u64) {
        let (mut count, mut len) = (0usize, 0u64);
        self.for_each_sge(mapping, Addressing::Dma(0), &mut |sge| {
            (count, len) = (count.wrapping_add(1), len.wrapping_add(sge.len.into()));
        });
        (count, len)
    }

    /// Like [`Parts::map`], but undoes it unless `check` accepts the mapping.
    ///
    /// # Safety
    ///
    /// As for [`Parts::map`].
    #[inline(always)]
    unsafe fn map_checked(
        &mut self,
        target: Target<'_>,
        direction: DataDirection,
        check: impl FnOnce(&Self, &Self::Mapping) -> Result,
    ) -> Result<Self::Mapping> {
        // SAFETY: The mapping is undone below, or by the caller.
        let mapping = unsafe { self.map(target, direction) }?;
        if let Err(error) = check(self, &mapping) {
            // SAFETY: The mapping was just made, and nothing was posted.
            unsafe { self.unmap(mapping, direction) };
            return Err(error);
        }
        Ok(mapping)
    }

    /// Fails with `EMSGSIZE` or `E2BIG` unless the payload fits one work request of the queue.
    #[inline(always)]
    fn check_fits(&self, mapping: &Self::Mapping, target: Target<'_>) -> Result {
        let (count, len) = self.measure(mapping);
        target.qp.check_len(len)?;
        if count > 1 && count > MAX_SGES.min(target.qp.caps.send_sges as usize) {
            return Err(too_many_parts(count));
        }
        Ok(())
    }

    /// Appends `request` with the payload's SGEs. Short messages go inline.
    ///
    /// # Safety
    ///
    /// The payload must fit one work request, and the requirements of
    /// [`Steps::push`](super::request::Steps::push) must hold.
    #[inline(always)]
    unsafe fn push(&self, mapping: &Self::Mapping, mut request: SendWr, posting: &mut Posting<'_>) {
        let (Target { queue, qp }, (count, len)) = (posting.target, self.measure(mapping));
        let mut addressing = Addressing::Dma(queue.domain.dma_lkey());
        let is_short = || len.wrapping_sub(1) < qp.max_inline.get().into();
        if Self::CAN_INLINE && is_short() && request.can_inline(qp.caps.iwarp) {
            (request, addressing) = (request.inline(), Addressing::Inline);
        }
        if count <= 1 {
            let mut only = Sge::EMPTY;
            self.for_each_sge(mapping, addressing, &mut |sge| only = sge);
            // SAFETY: The caller has reserved an entry, and keeps the payload until the completion.
            return unsafe { posting.guard.push(posting.chain, request.with_sge(only)) };
        }
        let list =
            |mut visit: &mut dyn FnMut(Sge)| self.for_each_sge(mapping, addressing, &mut visit);
        // SAFETY: The caller has reserved an entry, and keeps the payload until the completion. The
        // QP allows that many SGEs.
        unsafe {
            posting
                .guard
                .push_with_sges(posting.chain, request, count, list)
        };
    }
}

#[cold]
fn too_many_parts(count: usize) -> Error {
    log_err!(E2BIG, "the queue's work requests cannot have {count} SGEs")
}

impl<M: Memory> Payload for M {}

impl<M: Memory> Parts for M {
    type Mapping = MemoryMapping;

    #[inline(always)]
    unsafe fn map(
        &mut self,
        target: Target<'_>,
        direction: DataDirection,
    ) -> Result<MemoryMapping> {
        let (domain, transfers) = (&target.queue.domain, target.qp.transfers.as_ref());
        // SAFETY: The mapping is dropped in `unmap`, before the queue stops and so before the
        // adapter is released. Until then the memory is allocated, and is not accessed.
        unsafe { MemoryMapping::new(self.source(), direction, domain, transfers) }
    }

    #[inline(always)]
    unsafe fn unmap(&mut self, mapping: MemoryMapping, _: DataDirection) {
        drop(mapping);
    }

    #[inline(always)]
    fn for_each_sge(
        &self,
        mapping: &MemoryMapping,
        addressing: Addressing,
        visit: &mut impl FnMut(Sge),
    ) {
        if let Addressing::Dma(lkey) = addressing {
            mapping.for_each_sge(lkey, visit);
        }
    }

    #[inline(always)]
    fn transfer_sges(mapping: &MemoryMapping) -> Option<&[Sge]> {
        mapping.transfer_sges()
    }
}

impl Payload for Message {}

impl Parts for Message {
    type Mapping = ();

    const CAN_INLINE: bool = true;

    #[inline(always)]
    unsafe fn map(&mut self, target: Target<'_>, _: DataDirection) -> Result {
        // SAFETY: `unmap` takes the bytes back before the queue stops.
        unsafe { self.give_to_device(&target.queue.domain, self.size()) }
    }

    #[inline(always)]
    unsafe fn unmap(&mut self, (): (), direction: DataDirection) {
        let written = (direction != DataDirection::ToDevice).then_some(self.size());
        // SAFETY: `map` gave the device that many bytes, and no work request names them.
        unsafe { self.take_from_device(written) }
    }

    #[inline(always)]
    fn for_each_sge(&self, (): &(), addressing: Addressing, visit: &mut impl FnMut(Sge)) {
        match addressing {
            _ if self.size() == 0 => {}
            Addressing::Dma(_) => visit(self.sge(self.size())),
            Addressing::Inline => visit(self.inline_sge()),
        }
    }
}

impl<A: Payload, B: Payload> Payload for (A, B) {}

impl<A: Payload, B: Payload> Parts for (A, B) {
    type Mapping = (A::Mapping, B::Mapping);

    const CAN_INLINE: bool = A::CAN_INLINE && B::CAN_INLINE;

    #[inline(always)]
    unsafe fn map(
        &mut self,
        target: Target<'_>,
        direction: DataDirection,
    ) -> Result<Self::Mapping> {
        // SAFETY: Each mapping is undone here, or goes where the caller takes the pair.
        unsafe {
            let first = self.0.map(target, direction)?;
            match self.1.map(target, direction) {
                Ok(second) => Ok((first, second)),
                Err(error) => {
                    self.0.unmap(first, direction);
                    Err(error)
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn unmap(&mut self, mapping: Self::Mapping, direction: DataDirection) {
        // SAFETY: Each mapping is its part's, and no work request names either.
        unsafe {
            self.0.unmap(mapping.0, direction);
            self.1.unmap(mapping.1, direction);
        }
    }

    #[inline(always)]
    fn for_each_sge(
        &self,
        mapping: &Self::Mapping,
        addressing: Addressing,
        visit: &mut impl FnMut(Sge),
    ) {
        self.0.for_each_sge(&mapping.0, addressing, visit);
        self.1.for_each_sge(&mapping.1, addressing, visit);
    }
}
