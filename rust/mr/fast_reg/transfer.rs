// SPDX-License-Identifier: GPL-2.0

//! RDMA reads and writes through MRs, on ibal's own queues.

use super::{
    lease::Lease,
    mapped::{Mapped, Unposted},
    options::Access,
    set::MrSet,
};
use crate::{
    sys::log::log_err,
    verbs::{
        mr::Mismatch,
        queue::{PostGuard, Queue, QueueInner, Refused, WrChain},
        wr::{Remote, SendWr, WorkCompletion},
    },
};
use kernel::{fmt, prelude::*};

/// An operation on mapped memory that was started, and did not succeed.
#[non_exhaustive]
pub struct Failed<M> {
    /// Why. `ECANCELED` means that the queue had failed or was torn down.
    pub error: Error,
    /// The memory, which no device can reach any more. It is missing, and stays allocated for good,
    /// only if the device refused even to destroy its MRs. After `EDEADLK` it is missing too, and is
    /// dropped once its keys are dead.
    pub memory: Option<M>,
    /// With `EILSEQ`, the block that failed an integrity check. The queue is not affected by that.
    pub mismatch: Option<Mismatch>,
}

impl<M> From<Failed<M>> for Error {
    fn from(failed: Failed<M>) -> Self {
        failed.error
    }
}

impl<M> fmt::Debug for Failed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

/// How an operation ended, before its memory is added.
pub(super) struct Outcome {
    pub(super) status: Result,
    /// A device may still reach the memory.
    pub(super) leaks: bool,
    mismatch: Option<Mismatch>,
}

impl Outcome {
    #[inline]
    fn new(status: Result, leaks: bool) -> Self {
        Self {
            status,
            leaks,
            mismatch: None,
        }
    }

    pub(super) fn of_revocation(status: Result) -> Self {
        Self::new(status, status.is_err())
    }

    /// For MRs that are all idle already.
    pub(super) fn of_idle(mrs: MrSet) -> Self {
        let mut outcome = Self::new(Ok(()), false);
        mrs.iter().for_each(|mr| outcome.add_checks(mr));
        outcome
    }

    /// Turns a success into a failure if the checks of the idle `mr` failed, or cannot be read.
    #[inline]
    fn add_checks(&mut self, mr: &Lease) {
        match self.status.and_then(|()| mr.mismatch()) {
            Ok(None) => {}
            Ok(mismatch) => (self.status, self.mismatch) = (Err(EILSEQ), mismatch),
            Err(error) => self.status = Err(error),
        }
    }

    #[inline]
    pub(super) fn with<M>(self, memory: M) -> Result<M, Failed<M>> {
        match self.status.is_ok() && !self.leaks {
            true => Ok(memory),
            false => Err(self.failure(memory)),
        }
    }

    pub(super) fn failure<M>(self, memory: M) -> Failed<M> {
        let memory = core::mem::ManuallyDrop::new(memory);
        Failed {
            error: self.status.err().unwrap_or(EIO),
            memory: (!self.leaks).then(|| core::mem::ManuallyDrop::into_inner(memory)),
            mismatch: self.mismatch,
        }
    }
}

/// An operation takes up to three send-queue slots for each MR, and gives one completion.
///
/// These work in any context. They refuse memory that was mapped for something else or in another
/// domain with `EINVAL`, and a chain that is longer than the queue with `ENOSPC`. A failure tears
/// the queue down, and has the MRs replaced.
impl Queue {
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
pub(super) fn mapped_for_another_use() -> Error {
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
    mrs: &mut Unposted,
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

/// Gives the MRs back, or has them replaced.
///
/// # Safety
///
/// `completion` is that of the last request that names the MRs, and the keys for which
/// `stays_valid` is false are dead if it succeeded. If it is a failure, the caller may sleep.
pub(super) unsafe fn end(
    mut mrs: MrSet,
    completion: &WorkCompletion,
    stays_valid: impl Fn(&Lease) -> bool,
) -> Outcome {
    let status = completion.status();
    let mut outcome = Outcome::new(status, false);
    while let Some(mut mr) = mrs.pop() {
        let released = match status {
            // The peer has invalidated this one.
            _ if mr.mapping().is_none() => Ok(()),
            // SAFETY: By this function's contract.
            Ok(()) => unsafe { mr.settle(stays_valid(&mr)) },
            Err(_) => {
                // SAFETY: The last request that names the MR has completed.
                outcome.leaks |= unsafe { mr.scrap() }.is_err();
                continue;
            }
        };
        outcome.leaks |= released.is_err();
        outcome.add_checks(&mr);
        mr.give_back();
    }
    outcome
}
