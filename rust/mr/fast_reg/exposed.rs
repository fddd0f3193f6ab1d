// SPDX-License-Identifier: GPL-2.0

//! [`Exposed`]: memory that a peer can access, through keys registered on one of ibal's own queues.
//!
//! [`wr::expose`](crate::wr::expose()) creates it. Its memory is returned or
//! dropped only after every key has been invalidated, or its MR destroyed.

use super::{
    chain::MrChain,
    io_status::{end_io, IoStatus},
};
use crate::{
    mr::failed::Failed,
    object::Resource,
    sys::{context, log_err, Callback},
    verbs::{OnFailure, Received, Refused, SqReservation, WorkCompletion, WrChain},
};
use core::mem::ManuallyDrop;
use kernel::{prelude::*, sync::Arc};

/// # Invariants
///
/// - `mrs` were registered for remote access to `memory`, on the queue of `slots`. No work request
///   that names them is outstanding.
/// - `slots` has one send-queue slot for each MR, so a full queue cannot delay the invalidation.
/// - `epoch` is an epoch of that queue which began after the MRs were bound.
struct ExposedInner<M> {
    mrs: MrChain,
    memory: M,
    slots: SqReservation,
    epoch: u64,
}

/// Memory that a peer can access with its rkeys. No work request is outstanding for it.
///
/// Pass the peer's reply to [`Exposed::note`], and then call [`Exposed::finish`] to get the memory
/// back. To abort the I/O, call [`Exposed::revoke`] or [`Exposed::revoke_then`].
///
/// Dropping it, in any context, revokes the keys in the background and then drops the memory. The
/// memory is leaked if an allocation for that fails while the queue or the pool is being torn down.
///
/// # Examples
///
/// Let the peer write its answer into a buffer:
///
/// ```
/// # let (pool, queue, timeout) = (mr_pool(rig)?, receiving_loopback(rig)?, limit());
/// let mapped = pool.get(1)?.map(Buffer::new(5)?, Access::PeerWrite)?;
/// let (remote, _len) = mapped.remotes().next().ok_or(EINVAL)?;
/// let mut request = Buffer::new(12)?;
/// request[..8].copy_from_slice(&remote.address.to_be_bytes());
/// request[8..].copy_from_slice(&remote.rkey.to_be_bytes());
///
/// let (promise, sent) = Pending::new()?;
/// queue.send_exposing(mapped, request, |exposed, _request| promise.keep(exposed))?;
/// let exposed = sent.wait(timeout)??;
///
/// // The peer writes "hello", and replies.
/// # rdma_write(&queue, remote, b"hello")?;
///
/// // The buffer comes back only once its key is invalid.
/// let (promise, invalidated) = Pending::new()?;
/// exposed.finish(|buffer| promise.keep(buffer))?;
/// assert_eq!(&*invalidated.wait(timeout)??, b"hello");
/// ```
pub struct Exposed<M: Send + 'static>(ManuallyDrop<ExposedInner<M>>);

impl<M: Send + 'static> Exposed<M> {
    /// # Safety
    ///
    /// The arguments must meet the invariants of [`ExposedInner`].
    pub(crate) unsafe fn new(mrs: MrChain, memory: M, slots: SqReservation, epoch: u64) -> Self {
        Self(ManuallyDrop::new(ExposedInner {
            mrs,
            memory,
            slots,
            epoch,
        }))
    }

    #[inline(always)]
    fn into_inner(self) -> ExposedInner<M> {
        // SAFETY: `self` is neither used nor dropped afterwards.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }

    /// Records the remote invalidation that came with a received message, if any. Any context.
    ///
    /// This usually spares [`Exposed::finish`] the local invalidation of that key. It does not if
    /// the message could be for an earlier use of the same key, and never does on iWARP.
    ///
    /// Fails with `ENOKEY`, changing nothing, if the key is not one of this memory's, or if the
    /// message arrived on another queue or before the registration.
    #[inline]
    pub fn note(&mut self, received: &Received) -> Result {
        let inner = &mut *self.0;
        let Some(rkey) = received.invalidated() else {
            return Ok(());
        };
        if !received.is_since(inner.slots.queue().node().id(), inner.epoch) {
            return Err(log_err!(
                ENOKEY,
                "an invalidation is older than the key, or foreign"
            ));
        }
        // SAFETY: The device reported the invalidation on this queue, to a handler that ran in
        // `epoch` or later, and so started after the MRs were bound.
        unsafe { inner.mrs.remote_invalidated(inner.slots.queue(), rkey) }
    }

    /// Invalidates the keys that are still valid, and passes the memory to `done`. Any context.
    ///
    /// The invalidations are posted as one chain, and `done` runs like the other closures of the
    /// [`Queue`](crate::Queue). If no key is still valid, it runs within this call.
    ///
    /// The call is refused only with `ENODEV`, once the queue or the pool is torn down. Revoke the
    /// memory in that case.
    #[inline]
    pub fn finish(
        mut self,
        done: impl FnOnce(Result<M, Failed<M>>) + Send + 'static,
    ) -> Result<(), Refused<Self>> {
        if self.0.mrs.inv_wr_count() == 0 {
            let ExposedInner { mrs, memory, .. } = self.into_inner();
            done(IoStatus::from_idle(mrs).into_result(memory));
            return Ok(());
        }
        // SAFETY: `slots` keeps the queue allocated until it is used up, and then the tree does, for
        // as long as the guard has its active reference.
        let queue = unsafe { &*Arc::as_ptr(self.0.slots.queue()) };
        let started = queue.begin_send().and_then(|entered| {
            self.0.mrs.start_invalidate()?;
            Ok(entered)
        });
        let entered = match started {
            Ok(entered) => entered,
            Err(error) => return Err(Refused::new(error, self)),
        };
        let ExposedInner {
            mrs, memory, slots, ..
        } = self.into_inner();
        // SAFETY: `slots` belongs to `queue`, and has a slot for each MR, so at least one.
        let guard = unsafe { entered.with_reservation(slots) };
        let mut chain = WrChain::new();
        // SAFETY: There is a slot for each MR, and the chain is posted below with a closure that
        // owns the MRs.
        mrs.push_inv_wrs(|wr| unsafe { guard.push(&mut chain, wr) });
        let complete = move |wc: &WorkCompletion| {
            // SAFETY: `wc` is the completion of the chain, which invalidates every key that was
            // still valid. `post_chain` reports a failure in a context that may sleep.
            done(unsafe { end_io(mrs, wc, |_| false) }.into_result(memory));
        };
        // SAFETY: `complete` owns the MRs and the memory, which is all that the chain names.
        unsafe { guard.post_chain(&mut chain, OnFailure::Defer, complete) };
        Ok(())
    }

    /// Destroys the MRs whose keys are still valid, and returns the memory. Sleeps.
    ///
    /// This posts nothing, and stops no queue. Fails with `EIO`, and leaks the memory, if the
    /// device refuses to destroy an MR. In interrupt context it acts like a drop, and fails with
    /// `EDEADLK`.
    pub fn revoke(self) -> Result<M, Failed<M>> {
        context::check_may_wait().map_err(|error| Failed::new(error, None))?;
        let ExposedInner { mrs, memory, .. } = self.into_inner();
        IoStatus::revoked(mrs.revoke()).into_result(memory)
    }

    /// Like [`Exposed::revoke`], but passes the result to `done`. Any context.
    ///
    /// If the pool has been torn down, `done` runs within this call. Otherwise it runs in one of
    /// the client's callback threads or in the pool's teardown, and may sleep. The call is refused
    /// only with `ENOMEM`.
    pub fn revoke_then(
        self,
        done: impl FnOnce(Result<M, Failed<M>>) + Send + 'static,
    ) -> Result<(), Refused<Self>> {
        let Ok(storage) = KBox::new_uninit(GFP_ATOMIC) else {
            return Err(Refused::new(ENOMEM, self));
        };
        let ExposedInner { mrs, memory, .. } = self.into_inner();
        let callback = move |result| done(IoStatus::revoked(result).into_result(memory));
        mrs.revoke_async(Some(Callback::in_place(storage, callback)));
        Ok(())
    }
}

impl<M: Send + 'static> Drop for Exposed<M> {
    fn drop(&mut self) {
        // SAFETY: `self` is not used again.
        let inner = unsafe { ManuallyDrop::take(&mut self.0) };
        let revoking = Self(ManuallyDrop::new(inner)).revoke_then(drop);
        // Without memory for the callback, invalidate instead: slower, but it allocates nothing.
        if let Err(refused) = revoking.or_else(|refused| refused.memory.finish(drop)) {
            // Nothing can hold the memory until the MRs are destroyed, so it must never be freed.
            let ExposedInner { mrs, memory, .. } = refused.memory.into_inner();
            core::mem::forget(memory);
            mrs.revoke_async(None);
        }
    }
}
