// SPDX-License-Identifier: GPL-2.0

//! The methods of [`Queue`] that take registered memory. The rest are in [`crate::verbs::queue`].
//!
//! Each reserves send-queue slots, posts a chain of work requests, and moves the memory into the
//! closure that gets the chain's completion. So the ULP cannot access the memory while the device
//! may. Every step that can fail comes before the first post, so a refusal changes nothing.

use super::{
    access::Permissions,
    cursor::MAX_LEN,
    failed::Failed,
    fast_reg::{chain::MrChain, exposed::Exposed, io_status::end_io, options::Access, set::Mapped},
    transfers::{Registered, RegisteredView},
};
use crate::{
    object::Resource,
    sys::log_err,
    verbs::{
        Buffer, PostGuard, Queue, QueueInner, Refused, Remote, SendWr, Sge, WorkCompletion, WrChain,
    },
};
use core::ops::Range;
use kernel::{dma::DataDirection, prelude::*, sync::Arc};

/// Operations on memory that is [`Mapped`] into the MRs of a [`FastRegPool`](crate::FastRegPool).
///
/// These work in any context. Each takes up to three send-queue slots for each MR, and has one
/// completion. They are refused with `EINVAL` if the memory was mapped with another [`Access`] or
/// in another domain, and with `ENOSPC` if they need more slots than the queue has. If an operation
/// fails, the queue is torn down and the pool replaces the MRs.
impl Queue {
    /// Registers `mapped` for the peer and sends `message`, in one chain of work requests.
    ///
    /// `mapped` needs [`Access::PeerRead`], [`Access::PeerWrite`] or [`Access::PeerReadWrite`], and
    /// `message` should carry its [`Mapped::remotes`]. `done` is called when the send completes.
    /// The peer's reply may arrive before that.
    ///
    /// The send takes one more send-queue slot. Of each MR's slots, one stays reserved for
    /// [`Exposed::finish`].
    pub fn send_exposing<M: Send + 'static>(
        &self,
        mut mapped: Mapped<M>,
        message: Buffer,
        done: impl FnOnce(Result<Exposed<M>, Failed<M>>, Buffer) + Send + 'static,
    ) -> Result<(), Refused<(Mapped<M>, Buffer)>> {
        let (queue, mrs) = (self.0.arc(), &mut mapped.mrs);
        let mut prepare = || {
            if matches!(mapped.access, Access::WriteFrom | Access::ReadInto) {
                return Err(wrong_access());
            }
            self.check_qp_type(false)?;
            let wr_count = mrs.reg_wr_count().saturating_add(1);
            let (guard, slots) = queue.reserve_send_split(wr_count, mrs.iter().count() as u32)?;
            // SAFETY: The mapping is dropped first: here after an error, and otherwise in
            // `complete`, which owns the message and runs before the queue has stopped.
            let mapping = unsafe { self.map(&message, message.size(), DataDirection::ToDevice) }?;
            mrs.bind(queue)?;
            Ok((mapping, guard, slots))
        };
        let ((mapping, sge), guard, slots) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => return Err(Refused::new(error, (mapped, message))),
        };
        let mut chain = WrChain::new();
        // SAFETY: `guard` has a slot for each of these work requests, and the chain is posted below
        // with a closure that owns all that they name.
        let mut push = |wr| unsafe { guard.push(&mut chain, wr) };
        let epoch = guard.next_epoch();
        mrs.push_reg_wrs(&mut push);
        push(SendWr::send(sge, None));

        let Mapped { mrs, memory, .. } = mapped;
        let complete = move |wc: &WorkCompletion| {
            drop(mapping);
            let result = match wc.status() {
                // SAFETY: The send followed the registrations, so they have succeeded, and nothing
                // else names the MRs. `slots` has a slot for each, and `epoch` began after `bind`.
                Ok(()) => unsafe {
                    mrs.set_registered();
                    Ok(Exposed::new(mrs, memory, slots, epoch))
                },
                // SAFETY: `wc` is the completion of the whole chain, and `post_chain` reports a
                // failure in a context that may sleep.
                Err(_) => Err(unsafe { end_io(mrs, wc, |_| false) }.into_failed(memory)),
            };
            done(result, message);
        };
        // SAFETY: `complete` owns the MRs, the memory and the message, which is all that the chain
        // names. The queue is not a datagram queue.
        unsafe { guard.post_chain(&mut chain, complete) };
        Ok(())
    }

    /// Registers `mapped`, and fills it from the peer's memory with RDMA reads.
    ///
    /// `mapped` needs [`Access::ReadInto`].
    #[inline]
    pub fn read_into<M: Send + 'static>(
        &self,
        mapped: Mapped<M>,
        from: Remote,
        done: impl FnOnce(Result<M, Failed<M>>) + Send + 'static,
    ) -> Result<(), Refused<Mapped<M>>> {
        self.rdma_mapped(mapped, Access::ReadInto, from, done)
    }

    /// Registers `mapped`, and copies it to the peer's memory with RDMA writes.
    ///
    /// `mapped` needs [`Access::WriteFrom`].
    #[inline]
    pub fn write_from<M: Send + 'static>(
        &self,
        mapped: Mapped<M>,
        into: Remote,
        done: impl FnOnce(Result<M, Failed<M>>) + Send + 'static,
    ) -> Result<(), Refused<Mapped<M>>> {
        self.rdma_mapped(mapped, Access::WriteFrom, into, done)
    }

    #[inline]
    fn rdma_mapped<M: Send + 'static>(
        &self,
        mut mapped: Mapped<M>,
        access: Access,
        remote: Remote,
        done: impl FnOnce(Result<M, Failed<M>>) + Send + 'static,
    ) -> Result<(), Refused<Mapped<M>>> {
        if mapped.access != access {
            return Err(Refused::new(wrong_access(), mapped));
        }
        let mut chain = WrChain::new();
        // SAFETY: On success the chain is posted below, with a closure that owns the MRs and
        // memory.
        let guard = match unsafe { push_rdma(&self.0, &mut chain, &mut mapped.mrs, access, remote) }
        {
            Ok(guard) => guard,
            Err(error) => return Err(Refused::new(error, mapped)),
        };
        let Mapped { mrs, memory, .. } = mapped;
        let complete = move |wc: &WorkCompletion| {
            // As in `rdma_rw`, the key of an integrity MR is deferred too: the device has finished
            // its checks when the read or write completes.
            // SAFETY: `wc` is the completion of the whole chain. A key with remote access is that
            // of an iWARP sink, which its read has invalidated. `post_chain` reports a failure in a
            // context that may sleep.
            let status = unsafe { end_io(mrs, wc, |mr| !mr.permissions().is_remote()) };
            done(status.into_result(memory));
        };
        // SAFETY: `push_rdma` filled the slots that it reserved, on a reliable queue. `complete`
        // owns the MRs and the memory, which is all that the chain names.
        unsafe { guard.post_chain(&mut chain, complete) };
        Ok(())
    }
}

#[cold]
fn wrong_access() -> Error {
    log_err!(EINVAL, "memory was mapped for another use")
}

/// Binds `mrs` to `queue`, and pushes a registration and an RDMA read or write for each to `chain`.
///
/// # Safety
///
/// On success the caller must post `chain` with the returned guard, and must keep the MRs and their
/// memory until its completion.
unsafe fn push_rdma<'a>(
    queue: &'a QueueInner,
    chain: &mut WrChain,
    mrs: &mut MrChain,
    access: Access,
    mut remote: Remote,
) -> Result<PostGuard<'a, true>> {
    if queue.ibal_qp()?.is_datagram() {
        return Err(EINVAL);
    }
    let guard = queue.reserve_send(mrs.iter().map(|mr| mr.reg_wr_count() + 1).sum())?;
    mrs.bind(queue)?;
    // SAFETY: `guard` has a slot for each of these work requests. The caller posts the chain, and
    // keeps the MRs and their memory until it completes.
    let mut push = |wr| unsafe { guard.push(chain, wr) };
    for mr in mrs.iter() {
        mr.push_reg_wrs(&mut push);
        let sge = mr.sge();
        push(match access {
            Access::WriteFrom => SendWr::write(sge, remote),
            // Only an iWARP sink has remote access, and iWARP has `IB_WR_RDMA_READ_WITH_INV`.
            _ if mr.permissions().is_remote() => SendWr::read_and_invalidate(sge, remote),
            _ => SendWr::read(sge, remote),
        });
        remote.address = remote.address.wrapping_add(sge.len.into());
    }
    Ok(guard)
}

/// Operations on a [`Region`](crate::Region) or a [`CacheLease`](crate::CacheLease).
///
/// These work in any context, and take one send-queue slot. They are refused with:
///
/// - `EINVAL` unless the queue is reliable and in the memory's domain;
/// - `ERANGE` if `part` is not within the memory;
/// - `EMSGSIZE` if `part` is longer than 2 GiB;
/// - `ENODEV` if the memory has been torn down;
/// - `ENOMEM`, because the first use of a region or a cache owner on each further queue may
///   allocate.
impl Queue {
    /// Copies the bytes in `part` of `memory` to the peer's memory, with an RDMA write.
    pub fn write_registered<M: Registered>(
        &self,
        memory: M,
        part: Range<u64>,
        into: Remote,
        done: impl FnOnce(Result, M) + Send + 'static,
    ) -> Result<(), Refused<M>> {
        let make_wr = |from| SendWr::write(from, into);
        self.rdma_registered(memory, part, Permissions::LOCAL_READ, make_wr, done)
    }

    /// Fills the bytes in `part` of `memory` from the peer's memory, with an RDMA read.
    ///
    /// It is refused with `EACCES` unless the memory has [`Permissions::LOCAL_WRITE`] or, on iWARP,
    /// [`Permissions::REMOTE_WRITE`].
    pub fn read_registered<M: Registered>(
        &self,
        memory: M,
        part: Range<u64>,
        from: Remote,
        done: impl FnOnce(Result, M) + Send + 'static,
    ) -> Result<(), Refused<M>> {
        let needs = Access::ReadInto.permissions(self.0.domain.adapter.is_iwarp());
        self.rdma_registered(memory, part, needs, |into| SendWr::read(into, from), done)
    }

    /// `make_wr` returns an RDMA read or write with the given SGE.
    fn rdma_registered<M: Registered>(
        &self,
        memory: M,
        part: Range<u64>,
        needs: Permissions,
        make_wr: impl FnOnce(Sge) -> SendWr,
        done: impl FnOnce(Result, M) + Send + 'static,
    ) -> Result<(), Refused<M>> {
        let view = memory.view().0;
        let prepared = self.sge(&view, part, needs).and_then(|sge| {
            let guard = self.0.reserve_send(1)?;
            view.transfers.begin(view.node, self.0.node())?;
            Ok((guard, sge))
        });
        let (guard, sge) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return Err(Refused::new(error, memory)),
        };
        let queue = self.0.node().id();
        let complete = move |wc: &WorkCompletion| {
            // SAFETY: `begin` succeeded above for this queue, and this closure runs only once.
            unsafe { memory.view().0.transfers.end(queue) };
            done(wc.status(), memory);
        };
        // SAFETY: One slot is reserved, and the queue is reliable. The lkey stays valid while
        // `complete` owns the memory and the transfer has not ended, or until the queue has
        // stopped.
        unsafe { guard.post(&mut [make_wr(sge)], complete) };
        Ok(())
    }

    /// Checks that this queue may access `part` of the memory, and returns the SGE for it.
    fn sge(&self, view: &RegisteredView<'_>, part: Range<u64>, needs: Permissions) -> Result<Sge> {
        self.check_qp_type(false)?;
        if !Arc::ptr_eq(view.domain, &self.0.domain) {
            return Err(log_err!(EINVAL, "the memory is of another domain"));
        }
        if !view.node.is_live() {
            return Err(ENODEV);
        }
        if !view.permissions.contains(needs) {
            return Err(EACCES);
        }
        if part.start > part.end || part.end > view.extent.size {
            return Err(ERANGE);
        }
        let len = u32::try_from(part.end - part.start).ok();
        Ok(Sge {
            address: view.extent.address.wrapping_add(part.start),
            len: len.filter(|&len| len <= MAX_LEN).ok_or(EMSGSIZE)?,
            lkey: view.extent.lkey,
        })
    }
}
