// SPDX-License-Identifier: GPL-2.0

//! RDMA writes and reads of any memory.
//!
//! As in `rdma_rw`, they use the local DMA lkey, with as many work requests as their SGEs take.
//! Only a read on iWARP needs MRs, which come from a fast-registration pool of the queue's own.

use super::{
    payload::{Parts, Payload},
    request::{payload_steps, Posting, Request, Steps, Target},
    send::check_immediate,
};
use crate::{
    mr::fast_reg::{
        builder::FastRegBuilder,
        chain::MrChain,
        io_status::end_rdma,
        options::{Access, Demand, MapOptions},
        FastRegInner,
    },
    object::{AnyHandle, Resource},
    sys::log_err,
    verbs::{
        DomainInner, Memory, MemoryMapping, OnFailure, QueueBuilder, Remote, SendWr, Sge, Source,
        TransferAttr, TransferGuard, WorkCompletion,
    },
};
use kernel::{
    dma::DataDirection::{FromDevice, ToDevice},
    prelude::*,
    sync::Arc,
};

impl QueueBuilder<'_> {
    /// Provides for `count` operations at once on scattered memory, of up to `max_len` bytes each.
    ///
    /// Memory is scattered unless it is one physically contiguous range. On iWARP, every
    /// [`read`] counts as such an operation. Their send-queue slots come on top of the
    /// [`send_depth`](Self::send_depth), and each takes about 48 bytes for each page.
    pub fn transfers(mut self, count: u32, max_len: usize) -> Self {
        self.transfers = Some(TransferAttr {
            count,
            max_len,
            create_mrs,
        });
        self
    }
}

fn create_mrs(domain: &Arc<DomainInner>, count: u32, pages: u32) -> Result<AnyHandle> {
    let builder = FastRegBuilder::new(domain).for_one_queue();
    let pool = builder.min(count).max(count).max_pages(pages).build()?;
    pool.0.node().any_handle().ok_or(ENODEV)
}

/// Fails with `EMSGSIZE` or `E2BIG` unless the queue can read or write all of `payload`.
#[inline(always)]
fn check_size<P: Parts>(payload: &P, mapping: &P::Mapping, target: Target<'_>) -> Result {
    match P::transfer_sges(mapping) {
        Some(_) => target.qp.check_len(payload.measure(mapping).1).map(drop),
        None => payload.check_fits(mapping, target),
    }
}

/// Appends a work request for each `limit` of `sges`. `request` makes it, and is told the last.
///
/// # Safety
///
/// `sges` must be those of a transfer, `limit` must be the QP's for such a request, and the
/// requirements of [`Steps::push`] must hold.
#[inline]
unsafe fn push_split(
    (sges, limit): (&[Sge], u32),
    mut remote: Remote,
    posting: &mut Posting<'_>,
    request: impl Fn(Remote, bool) -> SendWr,
) {
    let mut rest = sges;
    while !rest.is_empty() {
        let part;
        (part, rest) = rest.split_at(rest.len().min(limit as usize));
        // SAFETY: The transfer has entries for these requests, and keeps its SGEs in place.
        unsafe {
            posting.guard.push(
                posting.chain,
                request(remote, rest.is_empty()).with_sges(part),
            )
        };
        for sge in part {
            remote.address = remote.address.wrapping_add(sge.len.into());
        }
    }
}

/// An RDMA write. See [`write()`].
#[must_use]
pub struct WriteWr<P> {
    payload: P,
    into: Remote,
    immediate: Option<u32>,
}

/// Copies `payload` to the peer's memory. The [module](crate::wr) has an example.
#[inline]
pub fn write<P: Payload>(payload: P, into: Remote) -> WriteWr<P> {
    WriteWr {
        payload,
        into,
        immediate: None,
    }
}

impl<P> WriteWr<P> {
    /// Tells the peer, once all bytes are written, by completing one of its receives with this
    /// immediate data. iWARP has none, and refuses the request with `EOPNOTSUPP`.
    #[inline]
    pub fn immediate(self, data: u32) -> Self {
        let immediate = Some(data);
        Self { immediate, ..self }
    }
}

impl<P: Payload> Request for WriteWr<P> {
    type Memory = P;
    type Output = P;
}

impl<P: Payload> Steps<P, P> for WriteWr<P> {
    payload_steps!(payload, ToDevice);

    #[inline(always)]
    unsafe fn map(&mut self, target: Target<'_>) -> Result<P::Mapping> {
        target.qp.check_reliable()?;
        if self.immediate.is_some() {
            check_immediate(target)?;
        }
        // SAFETY: `cancel` or `complete` unmaps it before the queue stops.
        unsafe {
            self.payload.map_checked(target, ToDevice, |it, mapping| {
                check_size(it, mapping, target)
            })
        }
    }

    #[inline(always)]
    unsafe fn push(&self, mapping: &mut P::Mapping, posting: &mut Posting<'_>) {
        let request = |into, last: bool| match self.immediate.filter(|_| last) {
            Some(data) => SendWr::write(Sge::EMPTY, into).with_immediate(data),
            None => SendWr::write(Sge::EMPTY, into),
        };
        let limit = posting.target.qp.caps.send_sges;
        match P::transfer_sges(mapping) {
            // SAFETY: They are a transfer's SGEs, and that is the limit for a write.
            Some(sges) => unsafe { push_split((sges, limit), self.into, posting, request) },
            // SAFETY: `map` has checked that the payload fits.
            None => unsafe {
                self.payload
                    .push(mapping, request(self.into, true), posting)
            },
        }
    }
}

/// An RDMA read. See [`read`].
#[must_use]
pub struct ReadWr<M> {
    memory: M,
    from: Remote,
}

/// Fills `memory` from the peer's memory. [`Storage`](crate::Storage) has an example.
///
/// It is refused with `EOPNOTSUPP` if the peer has granted no responder resources, and on some
/// drivers if it is empty.
///
/// iWARP reads only into an MR. There it is refused with `EOPNOTSUPP` on a queue without
/// [`transfers`](QueueBuilder::transfers), and with `EINVAL` if it is empty. If the device then
/// fails to deregister that MR after an error, the memory is leaked and the closure is dropped.
#[inline]
pub fn read<M: Memory>(memory: M, from: Remote) -> ReadWr<M> {
    ReadWr { memory, from }
}

/// The sink of a read.
pub(crate) enum Sink {
    Lkey(MemoryMapping),
    /// The MRs are bound to the queue. They go back before the transfer, which stands for them.
    Mrs(MrChain, TransferGuard),
}

impl Sink {
    /// # Safety
    ///
    /// `source` must stay allocated and unreferenced for as long as the MRs map it.
    #[inline(never)]
    unsafe fn register(source: Source<'_>, target: Target<'_>) -> Result<Self> {
        let missing = || log_err!(EOPNOTSUPP, "a read on iWARP needs a queue with transfers");
        let len = target.qp.check_len(source.len() as u64)?;
        let transfer = target
            .qp
            .transfers
            .as_ref()
            .ok_or_else(missing)?
            .get(len as usize)?;
        let (pool, count) = transfer.mrs().ok_or_else(missing)?;
        let pool = pool.downcast::<FastRegInner>().ok_or(ENODEV)?;
        let mut mrs = pool.get_many(Demand { count, pages: 0 })?;
        let params = MapOptions::from(Access::ReadInto).params(mrs.is_on_iwarp());
        // SAFETY: The memory stays allocated and unreferenced for as long as the MRs map it.
        unsafe { mrs.map(source, (0, None), params) }?;
        mrs.bind(target.queue)?;
        Ok(Self::Mrs(mrs, transfer))
    }
}

impl<M: Memory> Request for ReadWr<M> {
    type Memory = M;
    type Output = M;
}

impl<M: Memory> Steps<M, M> for ReadWr<M> {
    type Mapping = Sink;

    #[inline(always)]
    unsafe fn map(&mut self, target: Target<'_>) -> Result<Sink> {
        target.qp.check_reliable()?;
        target.qp.check_can_read()?;
        if target.qp.caps.iwarp {
            // SAFETY: `cancel` and `complete` give the memory up only after the MRs are unmapped.
            return unsafe { Sink::register(self.memory.source(), target) };
        }
        let check = |it: &M, mapping: &_| match mapping {
            MemoryMapping::Empty => target.qp.check_can_read_nothing(),
            _ => check_size(it, mapping, target),
        };
        // SAFETY: `cancel` or `complete` drops the mapping before the queue stops.
        unsafe { self.memory.map_checked(target, FromDevice, check) }.map(Sink::Lkey)
    }

    #[inline(always)]
    unsafe fn cancel(&mut self, mut sink: Sink) {
        if let Sink::Mrs(mrs, _) = &mut sink {
            mrs.unbind();
        }
    }

    #[inline(always)]
    fn into_memory(self) -> M {
        self.memory
    }

    #[inline(always)]
    fn on_failure(sink: &Sink) -> OnFailure {
        match sink {
            Sink::Lkey(_) => OnFailure::Call,
            Sink::Mrs(..) => OnFailure::Defer,
        }
    }

    #[inline(always)]
    unsafe fn push(&self, sink: &mut Sink, posting: &mut Posting<'_>) {
        let request = |from, _last| SendWr::read(Sge::EMPTY, from);
        let limit = posting.target.qp.caps.read_sges;
        match sink {
            Sink::Lkey(mapping) => match mapping.transfer_sges() {
                // SAFETY: They are a transfer's SGEs, and that is the limit for a read.
                Some(sges) => unsafe { push_split((sges, limit), self.from, posting, request) },
                // SAFETY: Memory without a transfer has at most one SGE.
                None => unsafe {
                    Parts::push(&self.memory, mapping, request(self.from, true), posting)
                },
            },
            Sink::Mrs(mrs, _) => {
                // SAFETY: The transfer has entries for the work requests of all its MRs.
                let push = |request| unsafe { posting.guard.push(posting.chain, request) };
                mrs.push_rdma_wrs(Access::ReadInto, self.from, push);
            }
        }
        posting.chain.fence();
    }

    #[inline(always)]
    unsafe fn complete(self, sink: Sink, wc: &WorkCompletion) -> Option<M> {
        let Sink::Mrs(mrs, _transfer) = sink else {
            drop(sink);
            return Some(self.memory);
        };
        // SAFETY: `wc` is the completion of the whole chain, and a failure is deferred.
        let result = unsafe { end_rdma(mrs, wc) }.into_result(self.memory);
        result.map_or_else(|failed| failed.memory, Some)
    }
}
