// SPDX-License-Identifier: GPL-2.0

//! A set of MRs from its binding to a queue until it is idle again, whoever posts its requests.

use super::{
    lease::Lease,
    set::MrSet,
    state::{BOUND, DEAD, IDLE, INVALIDATING, MAPPED, REGISTERING, VALID},
};
use crate::{
    object::Resource,
    sys::log::log_err,
    verbs::{
        queue::QueueInner,
        wr::{BadWrs, SendWr, WorkCompletion},
    },
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

impl Lease {
    fn needs_invalidation(&self) -> bool {
        self.mr().state.peek().is(BOUND) && !self.may_defer()
    }
}

impl MrSet {
    /// Binds all of the mapped MRs to `queue`, or none.
    #[inline]
    pub(crate) fn bind(&mut self, queue: &QueueInner) -> Result {
        let (mut count, mut next) = (0, self.first_mut());
        while let Some(mr) = next {
            if let Err(error) = mr.bind(queue) {
                self.iter().take(count).for_each(Lease::unbind);
                return Err(error);
            }
            (count, next) = (count + 1, mr.next_mut().as_mut());
        }
        Ok(())
    }

    /// How many requests [`MrSet::registrations`] gives.
    #[inline]
    pub(crate) fn registration_count(&self) -> u32 {
        self.iter().map(Lease::registration_requests).sum()
    }

    /// Gives `push` the requests that register the MRs, in order.
    #[inline]
    pub(crate) fn registrations(&self, mut push: impl FnMut(SendWr)) {
        for mr in self.iter() {
            mr.overdue_invalidation().into_iter().for_each(&mut push);
            push(mr.register());
        }
    }

    /// Lets the MRs be revoked without stopping their queue.
    ///
    /// # Safety
    ///
    /// The registrations have succeeded, and no request that names an MR is queued or will be,
    /// other than its invalidation.
    pub(crate) unsafe fn registered(&self) {
        for mr in self.iter() {
            // One that the peer has invalidated meanwhile is in another phase.
            if mr.mr().state.retreat(REGISTERING, VALID).is_ok() {
                mr.registration().was_valid.set(true);
                mr.trace(c"valid");
            }
        }
    }

    /// Unmaps the MR with `rkey`, unless the invalidation may be about another registration.
    ///
    /// Fails with `ENOKEY` if none that is bound to `queue` has it, or
    /// with `EBUSY` if its invalidation was taken already.
    ///
    /// # Safety
    ///
    /// `queue` received a message that invalidated `rkey`. Unless the queue's reports are
    /// unordered, the receive's handler started after the set was bound.
    pub(crate) unsafe fn remote_invalidated(
        &mut self,
        queue: &Arc<QueueInner>,
        rkey: u32,
    ) -> Result {
        let mut next = self.first_mut();
        while let Some(mr) = next {
            let seen = mr.mr().state.peek();
            if seen.is(BOUND)
                && mr.mr().queue.load(Relaxed) == queue.node().id()
                && mr.is_remote()
                && mr.registration().keys.rkey == rkey
            {
                return match seen.is(INVALIDATING) {
                    true => Err(EBUSY),
                    // SAFETY: The MR is bound to the queue under that key, and is not invalidating.
                    false => unsafe { mr.remote_invalidated(queue) },
                };
            }
            next = mr.next_mut().as_mut();
        }
        Err(log_err!(
            ENOKEY,
            "a peer invalidated key {rkey:#x}, which is not its request's"
        ))
    }

    /// How many of the MRs need a request to invalidate them.
    #[inline]
    pub(crate) fn invalidations(&self) -> u32 {
        self.iter().filter(|mr| mr.needs_invalidation()).count() as u32
    }

    /// Whether a ULP's RDMA read may be under way into the set, whose MRs have the same rights.
    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        self.iter().next().is_some_and(Lease::is_writable)
    }

    /// Records the address of the `ib_cqe` that a ULP gave its invalidations, or 0.
    #[inline]
    pub(crate) fn await_invalidation(&mut self, cqe: usize) {
        if let Some(first) = self.first_mut() {
            first.awaited().cqe = cqe;
        }
    }

    /// Checks what a ULP passes as the set's last completion. Fails with its errno, or with
    /// `EINVAL` if the set has invalidations and this is not their completion.
    #[inline]
    pub(crate) fn check_completion(&self, completion: Option<&WorkCompletion>) -> Result {
        completion.map_or(Ok(()), WorkCompletion::status)?;
        if !self.iter().any(|mr| mr.mr().state.peek().is(INVALIDATING)) {
            return Ok(());
        }
        match self.iter().next().zip(completion) {
            Some((first, completion))
                if completion.is_invalidation(&first.registration().awaited) =>
            {
                Ok(())
            }
            _ => Err(log_err!(
                EINVAL,
                "an invalidation is reported without its completion"
            )),
        }
    }

    /// Marks the MRs that need an invalidation as having one queued, all or none.
    ///
    /// Fails with `ENODEV` if one was revoked, or `EINVAL` if one is not registered.
    #[inline]
    pub(crate) fn begin_invalidating(&self) -> Result {
        for mr in self.iter() {
            let seen = mr.mr().state.peek();
            if !seen.is(IDLE | REGISTERING | VALID) {
                return Err(log_err!(EINVAL, "an MR to invalidate is not registered"));
            }
        }
        for mr in self.iter().filter(|mr| mr.needs_invalidation()) {
            if mr
                .mr()
                .state
                .advance(REGISTERING | VALID, INVALIDATING)
                .is_err()
            {
                self.iter().for_each(Lease::withdraw_invalidation);
                return Err(ENODEV);
            }
            mr.trace(c"invalidating");
        }
        Ok(())
    }

    /// Gives `push` the requests that [`MrSet::begin_invalidating`] announced.
    #[inline]
    pub(crate) fn invalidation_requests(&self, mut push: impl FnMut(SendWr)) {
        for mr in self
            .iter()
            .filter(|mr| mr.mr().state.peek().is(INVALIDATING))
        {
            push(SendWr::invalidate(mr.registration().keys.rkey));
        }
    }

    /// Makes all of the MRs idle. Fails with `EINVAL`, changing nothing, if one is open to peers
    /// and has no invalidation queued, or with `EIO` if the device kept a revoked one's key.
    ///
    /// # Safety
    ///
    /// Every request that names an MR has succeeded.
    #[inline]
    pub(crate) unsafe fn settle(&mut self) -> Result {
        let ready = |mr: &Lease| {
            let seen = mr.mr().state.peek();
            seen.is(IDLE | INVALIDATING | DEAD) || (seen.is(BOUND) && mr.may_defer())
        };
        if !self.iter().all(ready) {
            return Err(log_err!(
                EINVAL,
                "an MR is taken as done before its invalidation"
            ));
        }
        let (mut outcome, mut next) = (Ok(()), self.first_mut());
        while let Some(mr) = next {
            let seen = mr.mr().state.peek();
            if seen.is(BOUND) {
                // SAFETY: The requests have succeeded, and the key is dead or may stay valid.
                outcome = outcome.and(unsafe { mr.settle(!seen.is(INVALIDATING)) });
            }
            next = mr.next_mut().as_mut();
        }
        outcome
    }

    /// Puts each MR back to where it was before those of its requests that are in `unposted`.
    ///
    /// Returns how many are still bound.
    pub(crate) fn post_failed(&self, unposted: BadWrs<'_>) -> u32 {
        for mr in self.iter() {
            let invalidates = |key| unposted.invalidates(key);
            if invalidates(mr.registration().keys.rkey) {
                mr.withdraw_invalidation();
            }
            // If the overdue invalidation went out alone, what the device holds is not known.
            if unposted.registers(&mr.mr().raw) && mr.deferred_key().is_none_or(invalidates) {
                mr.unbind();
            }
        }
        self.iter()
            .filter(|mr| mr.mr().state.peek().is(BOUND))
            .count() as u32
    }

    /// Gives back MRs that are idle, mapped or dead, or else returns the set unchanged.
    ///
    /// The inner result is `EIO` if the device kept a dead one's key.
    #[inline]
    pub(crate) fn put(mut self) -> Result<Result, Self> {
        if !self
            .iter()
            .all(|mr| mr.mr().state.peek().is(IDLE | MAPPED | DEAD))
        {
            return Err(self);
        }
        let mut outcome = Ok(());
        while let Some(mr) = self.pop() {
            outcome = outcome.and(mr.cancel_if_mapped());
            mr.give_back();
        }
        Ok(outcome)
    }
}
