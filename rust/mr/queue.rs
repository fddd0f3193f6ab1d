// SPDX-License-Identifier: GPL-2.0

//! The methods of [`Queue`] that take registered memory. The rest are in [`crate::verbs::queue`].
//!
//! Each takes send-queue slots, posts a chain, and moves the memory into the closure that gets the
//! chain's completion. So the memory is out of the ULP's reach while the device may use it.

use super::{
    access::Permissions,
    cursor::MAX_LEN,
    failed::Failed,
    fast_reg::{chain::MappedChain, exposed::Exposed, options::Access, outcome::end, set::Mapped},
    transfers::{Registered, RegisteredView},
};
use crate::{
    object::Resource,
    sys::log::log_err,
    verbs::{
        buffer::Buffer,
        queue::{PostGuard, Queue, QueueInner, Refused, WrChain},
        wr::{Remote, SendWr, Sge, WorkCompletion},
    },
};
use core::ops::Range;
use kernel::{dma::DataDirection, prelude::*, sync::Arc};

/// An operation takes up to three send-queue slots for each MR, and gives one completion.
///
/// These work in any context. They refuse memory that was mapped for something else or in another
/// domain with `EINVAL`, and a chain that is longer than the queue with `ENOSPC`. A failure tears
/// the queue down, and has the MRs replaced.
impl Queue {
    /// Registers `mapped` for the peer, and sends `message`, with one doorbell and one completion.
    ///
    /// `message` carries [`Mapped::remotes`] to the peer, whose answer may come before `done` is
    /// called. Any context. This takes one send-queue slot, and up to three for each MR, of which
    /// one stays taken for the invalidation. It is refused, and fails, like [`Queue::read_into`].
    pub fn send_exposing<M: Send + 'static>(
        &self,
        mut mapped: Mapped<M>,
        message: Buffer,
        done: impl FnOnce(Result<Exposed<M>, Failed<M>>, Buffer) + Send + 'static,
    ) -> Result<(), Refused<(Mapped<M>, Buffer)>> {
        let (queue, mrs) = (self.0.arc(), &mut mapped.mrs.0);
        let mut prepare = || {
            if !mapped.access.is_for_peers() {
                return Err(mapped_for_another_use());
            }
            self.check_kind(false)?;
            let requests = mrs.registration_count().saturating_add(1);
            let (ticket, room) = queue.reserve_send_and_more(requests, mrs.count() as u32)?;
            // SAFETY: The closure drops the mapping before the message, and before the queue stops.
            let mapping = unsafe { self.map(&message, message.size(), DataDirection::ToDevice) }?;
            mrs.bind(queue)?;
            Ok((mapping, ticket, room))
        };
        let ((mapping, segment), ticket, room) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => return Err(Refused::new(error, (mapped, message))),
        };
        let mut chain = WrChain::new();
        // SAFETY: These are the requests that were reserved, and the closure keeps what they name.
        let mut push = |request| unsafe { ticket.push(&mut chain, request) };
        let epoch = ticket.next_epoch();
        mrs.registrations(&mut push);
        push(SendWr::send(segment, None));

        let (mrs, memory) = (mapped.mrs.into_bound(), mapped.memory);
        let complete = move |completion: &WorkCompletion| {
            drop(mapping);
            let outcome = match completion.status() {
                Ok(()) => {
                    // SAFETY: The send came after the registrations, and has completed.
                    unsafe { mrs.registered() };
                    Ok(Exposed::new(mrs, memory, room, epoch))
                }
                // SAFETY: This is the completion of the chain, and a failure may sleep.
                Err(_) => Err(unsafe { end(mrs, completion, |_| false) }.failure(memory)),
            };
            done(outcome, message);
        };
        // SAFETY: The closure owns all that the chain names.
        unsafe { ticket.post_chain(&mut chain, complete) };
        Ok(())
    }

    /// Registers `mapped`, and fills it from the peer's memory. It needs [`Access::ReadInto`].
    #[inline]
    pub fn read_into<M: Send + 'static>(
        &self,
        mapped: Mapped<M>,
        from: Remote,
        done: impl FnOnce(Result<M, Failed<M>>) + Send + 'static,
    ) -> Result<(), Refused<Mapped<M>>> {
        self.transfer_mapped(mapped, Access::ReadInto, from, done)
    }

    /// Registers `mapped`, and writes it to the peer's memory. It needs [`Access::WriteFrom`].
    #[inline]
    pub fn write_from<M: Send + 'static>(
        &self,
        mapped: Mapped<M>,
        into: Remote,
        done: impl FnOnce(Result<M, Failed<M>>) + Send + 'static,
    ) -> Result<(), Refused<Mapped<M>>> {
        self.transfer_mapped(mapped, Access::WriteFrom, into, done)
    }

    #[inline]
    fn transfer_mapped<M: Send + 'static>(
        &self,
        mut mapped: Mapped<M>,
        access: Access,
        remote: Remote,
        done: impl FnOnce(Result<M, Failed<M>>) + Send + 'static,
    ) -> Result<(), Refused<Mapped<M>>> {
        if mapped.access != access {
            return Err(Refused::new(mapped_for_another_use(), mapped));
        }
        let mut chain = WrChain::new();
        // SAFETY: The closure below takes the MRs and the memory, and is posted.
        let ticket = match unsafe { begin(&self.0, &mut chain, &mut mapped.mrs, access, remote) } {
            Ok(ticket) => ticket,
            Err(error) => return Err(Refused::new(error, mapped)),
        };
        let (mrs, memory) = (mapped.mrs.into_bound(), mapped.memory);
        let complete = move |completion: &WorkCompletion| {
            // SAFETY: This is the completion of the chain, and may sleep if it is a failure. A key
            // with remote rights died with its read.
            done(unsafe { end(mrs, completion, |mr| !mr.is_remote()) }.with(memory));
        };
        // SAFETY: `begin` built the chain, and the closure owns all that it names.
        unsafe { ticket.post_chain(&mut chain, complete) };
        Ok(())
    }
}

#[cold]
fn mapped_for_another_use() -> Error {
    log_err!(EINVAL, "memory was mapped for another use")
}

/// Binds `mrs` to `queue`, and adds their requests to `chain`.
///
/// # Safety
///
/// On success the caller posts the chain, and keeps the MRs and their memory for [`end`].
unsafe fn begin<'a>(
    queue: &'a QueueInner,
    chain: &mut WrChain,
    mrs: &mut MappedChain,
    access: Access,
    mut remote: Remote,
) -> Result<PostGuard<'a, true>> {
    if queue.ibal_qp()?.is_datagram() {
        return Err(EINVAL);
    }
    let requests = mrs.0.iter().map(|mr| mr.registration_requests() + 1);
    let ticket = queue.reserve_send(requests.sum())?;
    mrs.0.bind(queue)?;
    // SAFETY: These are the requests that were reserved, and the caller keeps what they name.
    let mut push = |request| unsafe { ticket.push(chain, request) };
    for mr in mrs.0.iter() {
        if let Some(request) = mr.overdue_invalidation() {
            push(request);
        }
        push(mr.register());
        let segment = mr.segment();
        push(match access {
            Access::WriteFrom => SendWr::write(segment, remote),
            // Only iWARP gives a sink remote rights, and there a read can take them away again.
            _ if mr.is_remote() => SendWr::read_and_invalidate(segment, remote),
            _ => SendWr::read(segment, remote),
        });
        remote.address = remote.address.wrapping_add(segment.len.into());
    }
    Ok(ticket)
}

/// Operations on a [`Region`](crate::Region) or a [`CacheLease`](crate::CacheLease).
///
/// These work in any context, on a reliable queue of the memory's domain, and take one slot of it.
/// They refuse another queue with `EINVAL`, a `part` that is not within the memory with `ERANGE`,
/// more than 2 GiB with `EMSGSIZE`, and memory that is torn down with `ENODEV`. The first use of a
/// region or an owner on a further queue may allocate, and so give `ENOMEM`.
impl Queue {
    /// Writes `part` of `memory` to the peer's memory.
    pub fn write_registered<M: Registered>(
        &self,
        memory: M,
        part: Range<u64>,
        into: Remote,
        done: impl FnOnce(Result, M) + Send + 'static,
    ) -> Result<(), Refused<M>> {
        let request = |from| SendWr::write(from, into);
        self.transfer_registered(memory, part, Permissions::LOCAL_READ, request, done)
    }

    /// Fills `part` of `memory` from the peer's memory.
    ///
    /// Gives `EACCES` without [`Permissions::LOCAL_WRITE`], or on iWARP without
    /// [`Permissions::REMOTE_WRITE`].
    pub fn read_registered<M: Registered>(
        &self,
        memory: M,
        part: Range<u64>,
        from: Remote,
        done: impl FnOnce(Result, M) + Send + 'static,
    ) -> Result<(), Refused<M>> {
        let needed = match self.0.domain.adapter.is_iwarp() {
            true => Permissions::REMOTE_WRITE,
            false => Permissions::LOCAL_WRITE,
        };
        self.transfer_registered(memory, part, needed, |into| SendWr::read(into, from), done)
    }

    /// `request` makes a read or a write of the segment that it is given.
    fn transfer_registered<M: Registered>(
        &self,
        memory: M,
        part: Range<u64>,
        needed: Permissions,
        request: impl FnOnce(Sge) -> SendWr,
        done: impl FnOnce(Result, M) + Send + 'static,
    ) -> Result<(), Refused<M>> {
        let access = memory.view().0;
        let begun = self.segment(&access, part, needed).and_then(|segment| {
            let ticket = self.0.reserve_send(1)?;
            access.transfers.begin(access.node, self.0.node())?;
            Ok((ticket, segment))
        });
        let (ticket, segment) = match begun {
            Ok(begun) => begun,
            Err(error) => return Err(Refused::new(error, memory)),
        };
        let queue = self.0.node().id();
        let complete = move |completion: &WorkCompletion| {
            // SAFETY: The transfer began above, and this is its one completion.
            unsafe { memory.view().0.transfers.end(queue) };
            done(completion.status(), memory);
        };
        // SAFETY: The queue is reliable. By the invariant of `Access`, the key works while the
        // closure has the memory and the transfer has not ended.
        unsafe { ticket.post(&mut [request(segment)], complete) };
        Ok(())
    }

    fn segment(
        &self,
        access: &RegisteredView<'_>,
        part: Range<u64>,
        needed: Permissions,
    ) -> Result<Sge> {
        self.check_kind(false)?;
        if !Arc::ptr_eq(access.domain, &self.0.domain) {
            return Err(log_err!(EINVAL, "the memory is of another domain"));
        }
        access.node.is_live().then_some(()).ok_or(ENODEV)?;
        access
            .permissions
            .contains(needed)
            .then_some(())
            .ok_or(EACCES)?;
        let len = part.end.checked_sub(part.start);
        let len = len
            .filter(|_| part.end <= access.extent.size)
            .ok_or(ERANGE)?;
        Ok(Sge {
            address: access.extent.address.wrapping_add(part.start),
            len: u32::try_from(len)
                .ok()
                .filter(|&len| len <= MAX_LEN)
                .ok_or(EMSGSIZE)?,
            lkey: access.extent.lkey,
        })
    }
}
