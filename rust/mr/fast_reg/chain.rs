// SPDX-License-Identifier: GPL-2.0

//! The MRs of one I/O, from their get to their put. The calls of both languages are these steps.
//!
//! ```text
//! cover -> bind -> registrations -> [registered] -> [remote_invalidated]
//!       -> begin_invalidating -> invalidation_requests -> settle -> put
//! ```
//!
//! Each step checks the MRs' states, and changes all of them or none. [`MrChain::revoke`] ends an
//! I/O from any state. Whoever owns the queue posts the work requests.

use super::{
    mr::{
        state::{BOUND, DEAD, IDLE, INVALIDATING, MAPPED, REGISTERING, VALID},
        too_few_mrs, Mr, MrOps,
    },
    options::MapParams,
};
use crate::{
    mr::cursor::Cursor,
    object::Resource,
    pool::EntryBatch,
    sys::{callback::Callback, context, log::log_err},
    verbs::{
        mr::{Source, UserMemory},
        queue::QueueInner,
        wr::{BadWrs, SendWr, WorkCompletion},
    },
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
    task::might_sleep,
};

/// MRs, linked through their private parts. Dropping it, in any context, puts idle ones back.
pub(crate) struct MrChain(Option<Mr>);

impl MrChain {
    #[inline]
    pub(super) const fn empty() -> Self {
        Self(None)
    }

    /// How many MRs there are.
    pub(crate) fn count(&self) -> usize {
        self.iter().count()
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Mr> {
        core::iter::successors(self.0.as_ref(), |mr| mr.next())
    }

    #[inline]
    pub(super) fn first_mut(&mut self) -> Option<&mut Mr> {
        self.0.as_mut()
    }

    /// The first MR, which keeps the others linked behind it.
    #[inline]
    pub(crate) fn into_first(mut self) -> Option<Mr> {
        self.0.take()
    }

    /// Fails with `EINVAL` unless there is exactly one MR.
    pub(crate) fn only_mut(&mut self) -> Result<&mut Mr> {
        self.first_mut()
            .filter(|mr| mr.next().is_none())
            .ok_or(EINVAL)
    }

    #[inline]
    pub(crate) fn is_on_iwarp(&self) -> bool {
        self.0
            .as_ref()
            .is_some_and(|mr| mr.shared().domain.adapter.is_iwarp())
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Mr> {
        let mut first = self.0.take()?;
        // The place is empty, so there is nothing to drop.
        core::mem::forget(core::mem::replace(&mut self.0, first.next_mut().take()));
        Some(first)
    }

    pub(super) fn from_batch(batch: EntryBatch<MrOps>) -> Self {
        let mut chain = Self::empty();
        let mut end = &mut chain.0;
        for entry in batch {
            end = end.insert(Mr(entry)).next_mut();
        }
        chain
    }

    /// Spreads `cursor` over as many of the idle MRs as it takes, and puts the others back.
    /// Returns the bytes covered. After an error the set is as it was.
    ///
    /// # Safety
    ///
    /// As for [`Mr::map`].
    #[inline]
    pub(crate) unsafe fn cover(
        &mut self,
        mut cursor: Cursor<'_>,
        params: MapParams,
    ) -> Result<usize> {
        if self.iter().any(|mr| mr.mapping().is_some()) {
            return Err(EINVAL);
        }
        let (total, mut used) = (cursor.left(), 0);
        let mut next = self.first_mut();
        let error = loop {
            let Some(mr) = next else { break EINVAL };
            let address = params
                .address
                .map(|first| first.wrapping_add((total - cursor.left()) as u64));
            // SAFETY: By this function's contract.
            if let Err(error) = unsafe { mr.map(&mut cursor, params.permissions, address) } {
                break error;
            }
            used += 1;
            match (cursor.left(), mr.next().is_some()) {
                (1.., true) => next = mr.next_mut().as_mut(),
                (1.., false) if !params.prefix => break too_few_mrs(),
                (left, _) => {
                    drop(mr.next_mut().take().map(MrChain::from));
                    return Ok(total - left);
                }
            }
        };
        for mr in self.iter().take(used) {
            // It fails only in another phase.
            let _ = mr.cancel();
        }
        Err(error)
    }

    /// Like [`MrChain::cover`]. It pins no more than the MRs could cover. Sleeps.
    pub(crate) fn cover_user(
        &mut self,
        memory: UserMemory<'_>,
        offset: usize,
        len: Option<usize>,
        params: MapParams,
    ) -> Result<usize> {
        might_sleep();
        // A ULP can take that risk for its own memory, but unpinned pages may go to anybody.
        if self.iter().any(|mr| mr.shared().features.lazy_remote) {
            return Err(log_err!(
                EINVAL,
                "a pool that leaves keys open to peers cannot map user memory"
            ));
        }
        // SAFETY: It is only measured.
        let wanted = Cursor::new(unsafe { Source::outline(memory) }, offset, len)?.left();
        let shapes = self.iter().map(|mr| mr.0.free_list().class().shape);
        let reach = shapes
            .map(|shape| {
                (shape.pages as usize).saturating_mul(PAGE_SIZE.max(shape.page_size as usize))
            })
            .fold(0, usize::saturating_add);
        if wanted > reach && !params.prefix {
            return Err(too_few_mrs());
        }
        let pins = memory.pin(offset, wanted.min(reach), params.permissions.writes())?;
        // SAFETY: Each MR keeps the pins, and the kernel makes no references to user memory.
        unsafe { self.cover(Cursor::new(Source::pinned(&pins), 0, None)?, params) }
    }

    /// Binds all of the mapped MRs to `queue`, or none.
    #[inline]
    pub(crate) fn bind(&mut self, queue: &QueueInner) -> Result {
        let (mut count, mut next) = (0, self.first_mut());
        while let Some(mr) = next {
            if let Err(error) = mr.bind(queue) {
                self.iter().take(count).for_each(Mr::unbind);
                return Err(error);
            }
            (count, next) = (count + 1, mr.next_mut().as_mut());
        }
        Ok(())
    }

    /// How many requests [`MrChain::registrations`] gives.
    #[inline]
    pub(crate) fn registration_count(&self) -> u32 {
        self.iter().map(Mr::registration_requests).sum()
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
            if mr.entry().state.retreat(REGISTERING, VALID).is_ok() {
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
            let seen = mr.entry().state.read();
            if seen.is(BOUND)
                && mr.entry().queue.load(Relaxed) == queue.node().id()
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
        self.iter().next().is_some_and(Mr::is_writable)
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
        if !self
            .iter()
            .any(|mr| mr.entry().state.read().is(INVALIDATING))
        {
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
            let seen = mr.entry().state.read();
            if !seen.is(IDLE | REGISTERING | VALID) {
                return Err(log_err!(EINVAL, "an MR to invalidate is not registered"));
            }
        }
        for mr in self.iter().filter(|mr| mr.needs_invalidation()) {
            if mr
                .entry()
                .state
                .advance(REGISTERING | VALID, INVALIDATING)
                .is_err()
            {
                self.iter().for_each(Mr::withdraw_invalidation);
                return Err(ENODEV);
            }
            mr.trace(c"invalidating");
        }
        Ok(())
    }

    /// Gives `push` the requests that [`MrChain::begin_invalidating`] announced.
    #[inline]
    pub(crate) fn invalidation_requests(&self, mut push: impl FnMut(SendWr)) {
        for mr in self
            .iter()
            .filter(|mr| mr.entry().state.read().is(INVALIDATING))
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
        let ready = |mr: &Mr| {
            let seen = mr.entry().state.read();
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
            let seen = mr.entry().state.read();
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
            if unposted.registers(&mr.entry().raw) && mr.deferred_key().is_none_or(invalidates) {
                mr.unbind();
            }
        }
        self.iter()
            .filter(|mr| mr.entry().state.read().is(BOUND))
            .count() as u32
    }

    /// Gives back MRs that are idle, mapped or dead, or else returns the set unchanged.
    ///
    /// The inner result is `EIO` if the device kept a dead one's key.
    #[inline]
    pub(crate) fn put(mut self) -> Result<Result, Self> {
        if !self
            .iter()
            .all(|mr| mr.entry().state.read().is(IDLE | MAPPED | DEAD))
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

    /// Kills the keys and unmaps the memory, in whatever state the MRs are. Sleeps.
    ///
    /// A queue on which one of them may still be named is stopped first. Fails with `EIO` if the
    /// device kept a key: the memory must then never be used again.
    pub(crate) fn revoke(mut self) -> Result {
        let mut outcome = Ok(());
        while let Some(mr) = self.pop() {
            outcome = outcome.and(mr.revoke());
        }
        outcome
    }

    /// [`MrChain::revoke`] for a ULP. After `EDEADLK` the revocation goes on in the background.
    pub(crate) fn revoke_checked(self) -> Result {
        let stop_queues = || {
            context::may_wait()?;
            self.iter()
                .filter(|mr| !mr.is_harmless())
                .filter_map(|mr| mr.entry().seize(mr.shared()))
                .try_for_each(|queue| queue.stop_checked())
        };
        if let Err(error) = stop_queues() {
            self.revoke_then(None);
            return Err(error);
        }
        self.revoke()
    }

    /// Like [`MrChain::revoke`], in any context. `done` gets the outcome, perhaps within this call.
    pub(crate) fn revoke_then(self, done: Option<Callback>) {
        let Some(mut first) = self.into_first() else {
            return done.into_iter().for_each(Callback::call);
        };
        first.pending().done = done;
        let shared = first.0.free_list().class().shared.clone();
        let mut backlog = shared.backlog.lock();
        if backlog.closed {
            drop(backlog);
            return finish_revocation(first);
        }
        backlog.waiting.push(first);
        shared.revoker.schedule();
    }
}

/// The set that starts with this MR.
impl From<Mr> for MrChain {
    #[inline]
    fn from(first: Mr) -> Self {
        Self(Some(first))
    }
}

impl Drop for MrChain {
    #[inline]
    fn drop(&mut self) {
        match self.0.take() {
            Some(first) if !first.is_alone_and_idle() => give_all_back(first),
            usual => drop(usual),
        }
    }
}

/// One at a time: dropping the first would recurse once for each MR.
#[inline(never)]
fn give_all_back(first: Mr) {
    let mut next = Some(first);
    while let Some(mut mr) = next {
        next = mr.next_mut().take();
        mr.give_back();
    }
}

/// Ends a revocation. If its keys are dead already, only `done` can make this wait.
pub(super) fn finish_revocation(mut first: Mr) {
    let done = first.pending().done.take();
    let outcome = MrChain::from(first).revoke();
    if let Some(done) = done {
        done.call_with(outcome);
    }
}

/// MRs that are mapped and not bound. Dropping them unmaps them and puts them back.
pub(crate) struct MappedChain(pub(crate) MrChain);

impl MappedChain {
    /// Hands over MRs that were bound.
    #[inline]
    pub(crate) fn into_bound(mut self) -> MrChain {
        let bound = core::mem::replace(&mut self.0, MrChain::empty());
        core::mem::forget(self);
        bound
    }
}

impl Drop for MappedChain {
    fn drop(&mut self) {
        for mr in self.0.iter() {
            // It fails only in another phase.
            let _ = mr.cancel();
        }
    }
}
