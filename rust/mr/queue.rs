// SPDX-License-Identifier: GPL-2.0

//! The methods of [`Queue`] that take registered memory. The rest are in [`crate::wr`].
//!
//! Each reserves send-queue slots, posts a chain of work requests, and moves the memory into the
//! closure that gets the chain's completion. So the ULP cannot access the memory while the device
//! may. Every step that can fail comes before the first post, so a refusal changes nothing.

use super::{
    access::Permissions,
    failed::Failed,
    fast_reg::{chain::MrChain, io_status::end_rdma, options::Access, set::Mapped},
    transfers::{Registered, RegisteredView},
};
use crate::{
    object::Resource,
    sys::log_err,
    verbs::{
        OnFailure, PostGuard, Queue, QueueInner, Refused, Remote, SendWr, Sge, WorkCompletion,
        WrChain,
    },
};
use core::ops::Range;
use kernel::{prelude::*, sync::Arc};

/// Operations on memory that is [`Mapped`] into the MRs of a [`FastRegPool`](crate::FastRegPool).
///
/// These work in any context. Each takes up to three send-queue slots for each MR, and has one
/// completion. They are refused with `EINVAL` if the memory was mapped with another [`Access`] or
/// in another domain, and with `ENOSPC` if they need more slots than the queue has. If an operation
/// fails, the queue is torn down and the pool replaces the MRs.
impl Queue {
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
            return Err(Refused::new(Access::wrong(), mapped));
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
            // SAFETY: `wc` is the completion of the whole chain, and a failure is deferred.
            done(unsafe { end_rdma(mrs, wc) }.into_result(memory));
        };
        // SAFETY: `push_rdma` filled the slots that it reserved, on a reliable queue. `complete`
        // owns the MRs and the memory, which is all that the chain names.
        unsafe { guard.post_chain(&mut chain, OnFailure::Defer, complete) };
        Ok(())
    }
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
    remote: Remote,
) -> Result<PostGuard<'a, true>> {
    let own = queue.ibal_qp()?;
    own.check_reliable()?;
    if access == Access::ReadInto {
        own.check_can_read()?;
    }
    mrs.iter()
        .try_for_each(|mr| own.check_len(mr.sge().len.into()).map(drop))?;
    let guard = queue.reserve_send(mrs.iter().map(|mr| mr.reg_wr_count() + 1).sum())?;
    mrs.bind(queue)?;
    // SAFETY: `guard` has a slot for each of these work requests. The caller posts the chain, and
    // keeps the MRs and their memory until it completes.
    mrs.push_rdma_wrs(access, remote, |wr| unsafe { guard.push(chain, wr) });
    Ok(guard)
}

/// Operations on a [`Region`](crate::Region) or a [`CacheLease`](crate::CacheLease).
///
/// These work in any context, and take one send-queue slot. They are refused with:
///
/// - `EINVAL` unless the queue is reliable and in the memory's domain;
/// - `ERANGE` if `part` is not within the memory;
/// - `EMSGSIZE` if `part` is longer than the port's largest message, at most 2 GiB;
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
    /// [`Permissions::REMOTE_WRITE`]. Some drivers refuse an empty `part`, with `EOPNOTSUPP`.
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
        let own = self.0.ibal_qp()?;
        own.check_reliable()?;
        // Only the sink of a read is written.
        if needs.writes() {
            own.check_can_read()?;
            if part.start == part.end {
                own.check_can_read_nothing()?;
            }
        }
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
        Ok(Sge {
            address: view.extent.address.wrapping_add(part.start),
            len: own.check_len(part.end - part.start)?,
            lkey: view.extent.lkey,
        })
    }
}
