// SPDX-License-Identifier: GPL-2.0

//! Registering mapped memory for the peer, as a part of a chain.

use super::request::{Posting, Request, Steps, Target};
use crate::{
    mr::{
        failed::Failed,
        fast_reg::{exposed::Exposed, io_status::end_failed_io, options::Access, set::Mapped},
    },
    verbs::{OnFailure, Remote, SendWr, Sge, SqReservation, WorkCompletion},
};
use kernel::prelude::*;

/// A fast registration. See [`expose()`].
#[must_use]
pub struct ExposeWr<M>(Mapped<M>);

/// Registers `mapped` for the peer. Chain it before the send that carries its
/// [`remotes`](Mapped::remotes).
///
/// It is refused with `EINVAL` unless the memory was mapped in the queue's domain, with
/// [`Access::PeerRead`], [`Access::PeerWrite`] or [`Access::PeerReadWrite`]. It takes up to three
/// send-queue slots for each MR, of which one stays reserved for [`Exposed::finish`], and
/// one more for an integrity MR. The peer's reply may arrive before the chain completes.
///
/// # Examples
///
/// Offer a buffer for the peer to fill, with a request from a pool of messages:
///
/// ```
/// # let (pool, queue, timeout) = (mr_pool(rig)?, loopback(rig)?, limit());
/// # let messages = MessagePool::builder(&rig.domain, 16).build()?;
/// # queue.recv(messages.get()?, |_, _| ())?;
/// let mapped = pool.get(1)?.map(Buffer::new(512)?, Access::PeerWrite)?;
/// let mut request = messages.get()?;
/// for (remote, _len) in mapped.remotes() {
///     request.extend_from_slice(&remote.address.to_be_bytes())?;
///     request.extend_from_slice(&remote.rkey.to_be_bytes())?;
/// }
///
/// let (promise, sent) = Pending::new()?;
/// let chain = (wr::expose(mapped), wr::send(request));
/// queue.post(chain, |_, (exposed, _request)| promise.keep(exposed))?;
/// assert_eq!(sent.wait(timeout)??.revoke()?.len(), 512);
/// ```
#[inline]
pub fn expose<M: Send + 'static>(mapped: Mapped<M>) -> ExposeWr<M> {
    ExposeWr(mapped)
}

impl<M> ExposeWr<M> {
    #[inline]
    fn mr_count(&self) -> u32 {
        self.0.mrs.count()
    }
}

impl<M: Send + 'static> Request for ExposeWr<M> {
    type Memory = Mapped<M>;
    type Output = Result<Exposed<M>, Failed<M>>;
}

impl<M: Send + 'static> Steps<Mapped<M>, Result<Exposed<M>, Failed<M>>> for ExposeWr<M> {
    /// Once it is pushed: the entries for the invalidations, and the epoch of the registration.
    type Mapping = Option<(SqReservation, u64)>;

    #[inline(always)]
    unsafe fn map(&mut self, target: Target<'_>) -> Result<Self::Mapping> {
        if matches!(self.0.access, Access::WriteFrom | Access::ReadInto) {
            return Err(Access::wrong());
        }
        target.qp.check_reliable()?;
        self.0.mrs.bind(target.queue)?;
        Ok(None)
    }

    #[inline(always)]
    unsafe fn cancel(&mut self, _: Self::Mapping) {
        self.0.mrs.unbind();
    }

    #[inline(always)]
    fn into_memory(self) -> Mapped<M> {
        self.0
    }

    #[inline(always)]
    fn entries(&self) -> u32 {
        let registrations = self.0.mrs.reg_wr_count() + u32::from(self.0.mrs.is_integrity());
        registrations.saturating_add(self.mr_count())
    }

    #[inline(always)]
    fn on_failure(_: &Self::Mapping) -> OnFailure {
        OnFailure::Defer
    }

    #[inline(always)]
    unsafe fn push(&self, pushed: &mut Self::Mapping, posting: &mut Posting<'_>) {
        // SAFETY: The guard is this queue's, and keeps the entries for the registrations.
        let slots = unsafe { posting.guard.split(posting.target.queue, self.mr_count()) };
        *pushed = Some((slots, posting.guard.next_epoch()));
        self.0.mrs.push_reg_wrs(
            #[inline(always)]
            // SAFETY: The entries are reserved, and `self` owns the MRs and their memory.
            |request| unsafe { posting.guard.push(posting.chain, request) },
        );
        // mlx5 completes a signalled integrity registration twice, so that must not end the chain.
        if self.0.mrs.is_integrity() {
            let nowhere = Remote {
                address: 0,
                rkey: 0,
            };
            // SAFETY: The entry is reserved, and an empty write names no memory.
            unsafe {
                posting
                    .guard
                    .push(posting.chain, SendWr::write(Sge::EMPTY, nowhere))
            };
        }
    }

    #[inline(always)]
    unsafe fn complete(
        self,
        pushed: Self::Mapping,
        wc: &WorkCompletion,
    ) -> Option<Result<Exposed<M>, Failed<M>>> {
        // SAFETY: The request was pushed with this mapping, which set it.
        let (slots, epoch) = unsafe { pushed.unwrap_unchecked() };
        let Mapped { mrs, memory, .. } = self.0;
        Some(match wc.status() {
            // SAFETY: The registrations have succeeded with their chain, and nothing else names the
            // MRs. `slots` has an entry for each, and `epoch` began after `bind`.
            Ok(()) => unsafe {
                mrs.set_registered();
                Ok(Exposed::new(mrs, memory, slots, epoch))
            },
            // SAFETY: The whole chain has completed, and its failure was deferred.
            Err(error) => Err(unsafe { end_failed_io(mrs, error) }.into_failed(memory)),
        })
    }
}
