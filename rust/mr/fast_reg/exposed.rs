// SPDX-License-Identifier: GPL-2.0

//! Memory that a peer can reach, on ibal's own queues.

use super::{
    chain::MrChain,
    outcome::{end, Outcome},
};
use crate::{
    mr::failed::Failed,
    sys::{callback::Callback, context, log::log_err},
    verbs::{
        queue::{Received, Refused, SqReservation, WrChain},
        wr::WorkCompletion,
    },
};
use core::mem::ManuallyDrop;
use kernel::prelude::*;

struct Parts<M> {
    mrs: MrChain,
    memory: M,
    /// Kept from the start, so that a full queue can never hold up an invalidation.
    room: SqReservation,
    /// The queue's epoch when the keys were registered.
    epoch: u64,
}

/// Memory whose keys a peer can use. No work request is queued for it.
///
/// Dropping it, in any context, revokes the keys in the background and then drops the memory.
/// That is leaked only if an allocation fails while the queue or the pool is being torn down.
pub struct Exposed<M: Send + 'static>(ManuallyDrop<Parts<M>>);

impl<M: Send + 'static> Exposed<M> {
    /// `room` has a slot for each MR, and `epoch` began after they were bound to its queue.
    pub(crate) fn new(mrs: MrChain, memory: M, room: SqReservation, epoch: u64) -> Self {
        Self(ManuallyDrop::new(Parts {
            mrs,
            memory,
            room,
            epoch,
        }))
    }

    fn into_parts(self) -> Parts<M> {
        // SAFETY: `self` is forgotten, so the parts are taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }

    /// Takes note of the key, if any, that the peer invalidated with a message. Any context.
    ///
    /// Fails with `ENOKEY`, changing nothing, if that is not one of this memory's keys, or the
    /// message came on another queue or before the registration. Where the message could be about
    /// an earlier use of the same key, and always on iWARP, [`Exposed::finish`] still invalidates it.
    pub fn note(&mut self, received: &Received) -> Result {
        let Parts {
            mrs, room, epoch, ..
        } = &mut *self.0;
        let Some(rkey) = received.invalidated() else {
            return Ok(());
        };
        if !received.is_since(room.queue(), *epoch) {
            return Err(log_err!(
                ENOKEY,
                "an invalidation is older than the key, or foreign"
            ));
        }
        // SAFETY: The device reported the invalidation on this queue, to a handler that saw the
        // epoch which began after the binding.
        unsafe { mrs.remote_invalidated(room.queue(), rkey) }
    }

    /// Invalidates the keys that are still valid, with one chain, and gives the memory to `done`.
    ///
    /// Any context. `done` runs where the closures of the [`Queue`](crate::Queue) do, or within this call if no
    /// key is left. It is refused only with `ENODEV`, once the queue or the pool is torn down:
    /// revoke it then.
    pub fn finish(
        self,
        done: impl FnOnce(Result<M, Failed<M>>) + Send + 'static,
    ) -> Result<(), Refused<Self>> {
        if self.0.mrs.invalidations() == 0 {
            let Parts { mrs, memory, .. } = self.into_parts();
            done(Outcome::of_idle(mrs).with(memory));
            return Ok(());
        }
        let queue = self.0.room.queue().clone();
        let begun = queue.enter_to_send().and_then(|entry| {
            self.0.mrs.begin_invalidating()?;
            Ok(entry)
        });
        let entry = match begun {
            Ok(entry) => entry,
            Err(error) => return Err(Refused::new(error, self)),
        };
        let Parts {
            mrs, memory, room, ..
        } = self.into_parts();
        // SAFETY: The room is that queue's.
        let ticket = unsafe { entry.spend(room) };
        let mut chain = WrChain::new();
        // SAFETY: The room has a slot for each MR, and the closure keeps what the requests name.
        mrs.invalidation_requests(|request| unsafe { ticket.push(&mut chain, request) });
        let complete = move |completion: &WorkCompletion| {
            // SAFETY: This is the completion of the chain, and a failure may sleep.
            done(unsafe { end(mrs, completion, |_| false) }.with(memory));
        };
        // SAFETY: The closure owns all that the chain names.
        unsafe { ticket.post_chain(&mut chain, complete) };
        Ok(())
    }

    /// Destroys the MRs that are still valid, and returns the memory. No queue notices. Sleeps.
    ///
    /// Fails with `EIO`, without the memory, if the device refuses. In an interrupt it does what a
    /// drop does, and fails with `EDEADLK`.
    pub fn revoke(self) -> Result<M, Failed<M>> {
        context::may_wait().map_err(|error| Failed::new(error, None))?;
        let Parts { mrs, memory, .. } = self.into_parts();
        Outcome::of_revocation(mrs.revoke()).with(memory)
    }

    /// Like [`Exposed::revoke`], in any context. It is refused only with `ENOMEM`.
    ///
    /// `done` runs within this call if the pool is gone. Otherwise it runs in a callback thread of
    /// the client's or in the pool's teardown, where it may sleep.
    pub fn revoke_then(
        self,
        done: impl FnOnce(Result<M, Failed<M>>) + Send + 'static,
    ) -> Result<(), Refused<Self>> {
        let Ok(place) = KBox::new_uninit(GFP_ATOMIC) else {
            return Err(Refused::new(ENOMEM, self));
        };
        let Parts { mrs, memory, .. } = self.into_parts();
        let finish = move |revoked| done(Outcome::of_revocation(revoked).with(memory));
        mrs.revoke_then(Some(Callback::in_place(place, finish)));
        Ok(())
    }
}

impl<M: Send + 'static> Drop for Exposed<M> {
    fn drop(&mut self) {
        // SAFETY: `self` is not used again.
        let parts = unsafe { ManuallyDrop::take(&mut self.0) };
        let revoking = Self(ManuallyDrop::new(parts)).revoke_then(drop);
        // An invalidation takes longer, but has its room and allocates nothing.
        if let Err(refused) = revoking.or_else(|refused| refused.memory.finish(drop)) {
            // Nothing can hold the memory until its keys are dead, so it is never freed.
            let Parts { mrs, memory, .. } = refused.memory.into_parts();
            core::mem::forget(memory);
            mrs.revoke_then(None);
        }
    }
}
