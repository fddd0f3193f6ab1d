// SPDX-License-Identifier: GPL-2.0

//! The MRs of one I/O, from get to put. The C calls and the Rust types are both built on this.
//!
//! ```text
//! map -> bind -> push_reg_wrs -> [set_registered] -> [remote_invalidated]
//!     -> start_invalidate -> push_inv_wrs -> complete -> put
//! ```
//!
//! The methods of [`MrChain`] are in that order. A step that finds an MR in the wrong phase changes
//! none of them. Most I/Os have one MR, and for those the C calls first try a shortcut of [`Mr`].
//! [`MrChain::revoke`] ends an I/O at any point. Nothing here posts a work request: that is left to
//! the ULP or [`conn`](super::conn) on a lent queue, and to [`crate::mr::queue`] on ibal's own.

use super::{
    mr::{
        state::{BOUND, DESTROYED, IDLE, INVALIDATING, LAZY_REMOTE, MAPPED, REGISTERING, VALID},
        too_few_mrs, Mr, MrOps,
    },
    options::{Access, MapParams},
};
use crate::{
    mr::cursor::Cursor,
    pool::EntryBatch,
    sys::{cold_path, context, log_err, Callback},
    verbs::{BadWrs, QueueInner, Remote, SendWr, Source, UserMemory, WorkCompletion},
};
use kernel::{page::PAGE_SIZE, prelude::*, task::might_sleep};

/// A singly linked list of MRs, in the order of the memory that they map. The API calls it a set.
///
/// Dropping it, in any context, unmaps the MRs and puts them back. It must not be dropped while
/// they are bound: complete or revoke it first.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct MrChain(Option<Mr>);

impl MrChain {
    pub(super) fn from_batch(batch: EntryBatch<MrOps>) -> Self {
        let mut chain = Self(None);
        let mut tail = &mut chain.0;
        for entry in batch {
            tail = &mut tail.insert(Mr(entry)).private_mut().next;
        }
        chain
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Mr> {
        core::iter::successors(self.0.as_ref(), |mr| mr.next())
    }

    #[inline]
    pub(crate) fn count(&self) -> u32 {
        self.iter().fold(0, |count, _| count.wrapping_add(1))
    }

    /// The first MR, with the others still linked behind it.
    #[inline]
    pub(crate) fn into_first(mut self) -> Option<Mr> {
        self.0.take()
    }

    /// Fails with `EINVAL` unless there is exactly one MR.
    #[inline]
    pub(crate) fn single_mut(&mut self) -> Result<&mut Mr> {
        let single = self.0.as_mut().filter(|mr| mr.next().is_none());
        single.ok_or(EINVAL)
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Mr> {
        let mut first = self.0.take()?;
        let rest = first.private_mut().next.take();
        // An assignment would test `self.0` for a value to drop, although it is `None`.
        core::mem::forget(core::mem::replace(&mut self.0, rest));
        Some(first)
    }

    /// Puts `mr`, which has no successor, in front of the others.
    #[inline]
    pub(super) fn push(&mut self, mut mr: Mr) {
        // An assignment would test each place for a value to drop, although both are `None`.
        core::mem::forget(core::mem::replace(
            &mut mr.private_mut().next,
            self.0.take(),
        ));
        core::mem::forget(self.0.replace(mr));
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Calls a rare `step` on a moved chain, so that the usual steps can keep this one in a register.
    #[inline(always)]
    fn out_of_line<R>(&mut self, step: impl FnOnce(&mut Self) -> R) -> R {
        cold_path();
        let mut moved = core::mem::take(self);
        let result = step(&mut moved);
        core::mem::forget(core::mem::replace(self, moved));
        result
    }

    #[inline]
    pub(crate) fn is_integrity(&self) -> bool {
        self.0.as_ref().is_some_and(Mr::is_integrity)
    }

    #[inline]
    pub(crate) fn is_on_iwarp(&self) -> bool {
        let is_on_iwarp = |mr: &Mr| mr.shared().domain.adapter.is_iwarp();
        self.0.as_ref().is_some_and(is_on_iwarp)
    }

    /// Maps a `range` of `source` into as many of the idle MRs as it needs, and puts the others
    /// back. The range is an offset, and a length unless it goes to the end.
    ///
    /// Returns the number of bytes mapped. After an error the chain is as it was.
    ///
    /// # Safety
    ///
    /// The memory must stay allocated, with no reference to it, until all the MRs have been
    /// unmapped or destroyed without an error.
    #[inline(always)]
    pub(crate) unsafe fn map(
        &mut self,
        source: Source<'_>,
        range: (usize, Option<usize>),
        params: MapParams,
    ) -> Result<usize> {
        if let Ok(mr) = self.single_mut() {
            // SAFETY: The memory stays allocated and unreferenced for as long as the MR maps it.
            match unsafe { mr.map_whole(&source, range, params.permissions, params.address) } {
                Err(error) if error == E2BIG => {}
                result => return result.map(|len| len as usize),
            }
        }
        // SAFETY: The memory stays allocated and unreferenced for as long as the MRs map it.
        self.out_of_line(|chain| unsafe { chain.map_in_parts(source, range, params) })
    }

    /// [`MrChain::map`], without first trying [`Mr::map_whole`].
    ///
    /// # Safety
    ///
    /// The memory must meet the requirement of [`MrChain::map`].
    #[inline(never)]
    pub(crate) unsafe fn map_in_parts(
        &mut self,
        source: Source<'_>,
        (offset, len): (usize, Option<usize>),
        params: MapParams,
    ) -> Result<usize> {
        let mut cursor = Cursor::new(source, offset, len)?;
        if self.iter().any(|mr| !mr.is_idle()) {
            return Err(EINVAL);
        }
        let total = cursor.left();
        let mut used = 0;
        let mut next = self.0.as_mut();
        let error = loop {
            let Some(mr) = next else { break EINVAL };
            let address = params
                .address
                .map(|first| first.wrapping_add((total - cursor.left()) as u64));
            // SAFETY: The memory stays allocated and unreferenced for as long as the MRs map it.
            if let Err(error) = unsafe { mr.map(&mut cursor, params.permissions, address) } {
                break error;
            }
            used += 1;
            let rest = &mut mr.private_mut().next;
            match (cursor.left(), rest.is_some()) {
                (1.., true) => next = rest.as_mut(),
                (1.., false) if !params.prefix => break too_few_mrs(),
                (left, _) => {
                    drop(Self(rest.take()));
                    return Ok(total - left);
                }
            }
        };
        for mr in self.iter().take(used) {
            // This cannot fail: the MR was just mapped.
            let _ = mr.cancel();
        }
        Err(error)
    }

    /// Pins user memory and maps it, like [`MrChain::map`]. Sleeps.
    ///
    /// It pins no more than the MRs can hold.
    pub(crate) fn map_user(
        &mut self,
        memory: UserMemory<'_>,
        offset: usize,
        len: Option<usize>,
        params: MapParams,
    ) -> Result<usize> {
        might_sleep();
        // A ULP can take that risk for its own memory, but unpinned pages may go to anybody.
        if self.iter().any(|mr| mr.state().is(LAZY_REMOTE)) {
            return Err(log_err!(
                EINVAL,
                "a pool that leaves keys open to peers cannot map user memory"
            ));
        }
        // SAFETY: Only the length of this source is used.
        let len = Cursor::new(unsafe { Source::user_layout(memory) }, offset, len)?.left();
        let capacity = self.iter().fold(0, |bytes: usize, mr| {
            let geometry = mr.0.free_list().class().geometry;
            let page_size = PAGE_SIZE.max(geometry.page_size as usize);
            bytes.saturating_add(page_size.saturating_mul(geometry.pages as usize))
        });
        if len > capacity && !params.prefix {
            return Err(too_few_mrs());
        }
        let pins = memory.pin(offset, len.min(capacity), params.permissions.writes())?;
        // SAFETY: Each MR holds the pins while it maps the pages, and the kernel makes no
        // references to user memory.
        unsafe { self.map_in_parts(Source::pinned(&pins), (0, None), params) }
    }

    /// Binds all of the mapped MRs to `queue`, or none. Fails like [`Mr::bind`].
    #[inline(always)]
    pub(crate) fn bind(&mut self, queue: &QueueInner) -> Result {
        match self.single_mut().ok().and_then(|mr| mr.try_bind(queue)) {
            Some(result) => result,
            None => self.out_of_line(|chain| chain.bind_each(queue)),
        }
    }

    fn bind_each(&mut self, queue: &QueueInner) -> Result {
        let mut bound = 0;
        let mut next = self.0.as_mut();
        while let Some(mr) = next {
            if let Err(error) = mr.bind(queue) {
                self.iter().take(bound).for_each(Mr::unbind);
                return Err(error);
            }
            bound += 1;
            next = mr.private_mut().next.as_mut();
        }
        Ok(())
    }

    /// The number of work requests from [`MrChain::push_reg_wrs`].
    #[inline]
    pub(crate) fn reg_wr_count(&self) -> u32 {
        self.iter().map(Mr::reg_wr_count).fold(0, u32::wrapping_add)
    }

    /// Passes `push` the work requests that register the MRs, in order.
    #[inline(always)]
    pub(crate) fn push_reg_wrs(&self, mut push: impl FnMut(SendWr)) {
        for mr in self.iter() {
            mr.push_reg_wrs(&mut push);
        }
    }

    /// Like [`MrChain::push_reg_wrs`], but follows each registration with an RDMA read or write.
    pub(crate) fn push_rdma_wrs(
        &self,
        access: Access,
        mut remote: Remote,
        mut push: impl FnMut(SendWr),
    ) {
        for mr in self.iter() {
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
    }

    /// Undoes [`MrChain::bind`]. None of the work requests may have been posted.
    #[inline(always)]
    pub(crate) fn unbind(&mut self) {
        self.out_of_line(|chain| chain.iter().for_each(Mr::unbind));
    }

    /// Undoes, for each MR, the steps whose work requests are among `unposted`.
    ///
    /// Returns the number of MRs that are still bound.
    pub(crate) fn post_failed(&self, unposted: BadWrs<'_>) -> u32 {
        self.iter().for_each(|mr| mr.post_failed(unposted));
        self.iter().filter(|mr| mr.state().is(BOUND)).count() as u32
    }

    /// Marks the MRs `VALID`, so that revoking them does not stop their queue.
    ///
    /// # Safety
    ///
    /// The registrations must have succeeded. No work request that names one of the MRs may be
    /// outstanding or be posted later, other than its invalidation.
    #[inline(always)]
    pub(crate) unsafe fn set_registered(&self) {
        for mr in self.iter() {
            // SAFETY: The registration has succeeded, and only an invalidation will name the MR.
            unsafe { mr.set_registered() };
        }
    }

    /// Unmaps the MR with `rkey`, unless the invalidation may be for an earlier registration.
    ///
    /// Fails with `ENOKEY` if no MR is bound to `queue` with that key, or with `EBUSY` after
    /// [`MrChain::start_invalidate`].
    ///
    /// # Safety
    ///
    /// `queue` must have received a message that invalidated `rkey`. If the queue reports its
    /// receives in order, the receive's handler must have started after the chain was bound.
    #[inline]
    pub(crate) unsafe fn remote_invalidated(&mut self, queue: &QueueInner, rkey: u32) -> Result {
        let mut next = self.0.as_mut();
        while let Some(mr) = next {
            let state = mr.state();
            if state.is(BOUND) && mr.has_rkey_on(queue, rkey) {
                if state.is(INVALIDATING) {
                    return Err(EBUSY);
                }
                // SAFETY: The MR is bound to `queue` with remote access, under the key that the
                // message invalidated. It is not `INVALIDATING`, so no local invalidation is
                // posted.
                return unsafe { mr.remote_invalidated(queue) };
            }
            next = mr.private_mut().next.as_mut();
        }
        Err(log_err!(
            ENOKEY,
            "a peer invalidated key {rkey:#x}, which is not its request's"
        ))
    }

    /// The number of MRs that need a local invalidation.
    #[inline]
    pub(crate) fn inv_wr_count(&self) -> u32 {
        self.iter().filter(|mr| mr.needs_invalidate()).count() as u32
    }

    /// Marks all the MRs that need a local invalidation as `INVALIDATING`, or none.
    ///
    /// Fails with `EINVAL` if one is only mapped or is invalidating already, or with `ENODEV` if
    /// one is being revoked.
    #[inline(always)]
    pub(crate) fn start_invalidate(&mut self) -> Result {
        match &self.0 {
            Some(mr) if mr.next().is_none() && mr.state().is(VALID) && mr.needs_invalidate() => {
                mr.start_invalidate()
            }
            _ => self.out_of_line(|chain| chain.start_invalidate_each()),
        }
    }

    fn start_invalidate_each(&self) -> Result {
        let is_ready = |mr: &Mr| mr.state().is(IDLE | REGISTERING | VALID);
        if !self.iter().all(is_ready) {
            return Err(log_err!(EINVAL, "an MR to invalidate is not registered"));
        }
        for mr in self.iter().filter(|mr| mr.needs_invalidate()) {
            mr.start_invalidate()
                .inspect_err(|_| self.iter().for_each(Mr::cancel_invalidate))?;
        }
        Ok(())
    }

    /// Passes `push` an `IB_WR_LOCAL_INV` for each MR that is `INVALIDATING`.
    #[inline(always)]
    pub(crate) fn push_inv_wrs(&self, mut push: impl FnMut(SendWr)) {
        for mr in self.iter().filter(|mr| mr.state().is(INVALIDATING)) {
            push(SendWr::invalidate(mr.rkey()));
        }
    }

    /// Records the address of the `ib_cqe` that a ULP has chosen for the invalidations, or 0.
    #[inline]
    pub(crate) fn set_expected_cqe(&mut self, cqe: usize) {
        if let Some(first) = &mut self.0 {
            first.private_mut().set_expected_cqe(cqe);
        }
    }

    /// Unmaps all the MRs and makes them idle. `wc` is what a ULP reports as their last completion.
    ///
    /// Fails with its errno, or with `EINVAL` if the chain has invalidations and it is not theirs,
    /// or if an MR is only mapped or still needs an invalidation. That changes no MR but those that
    /// are destroyed, which need no evidence. Fails with `EIO` if the memory of one was leaked.
    ///
    /// # Safety
    ///
    /// `wc` must come from the device. Without invalidations, all work requests that name the MRs
    /// must have succeeded unless it is a failure.
    pub(crate) unsafe fn complete(&mut self, wc: Option<&WorkCompletion>) -> Result {
        wc.map_or(Ok(()), WorkCompletion::status)?;
        let not_theirs = || log_err!(EINVAL, "an invalidation is reported without its completion");
        let mut invalidation = None;
        if self.iter().any(|mr| mr.state().is(INVALIDATING)) {
            let cqe = self.0.as_ref().map_or(0, |mr| mr.private().expected_cqe());
            let theirs = wc.filter(|wc| wc.is_invalidation(cqe));
            invalidation = Some(theirs.ok_or_else(not_theirs)?);
        }
        let is_ready = |mr: &Mr| {
            let state = mr.state();
            state.is(IDLE | INVALIDATING | DESTROYED) || (state.is(BOUND) && mr.may_defer(state))
        };
        if !self.iter().all(is_ready) {
            return Err(log_err!(
                EINVAL,
                "an MR is taken as done before its invalidation"
            ));
        }
        let mut result = Ok(());
        let mut next = self.0.as_mut();
        while let Some(mr) = next {
            let state = mr.state();
            if state.is(BOUND) {
                // SAFETY: The work requests have succeeded, if `invalidation` is from their QP.
                // Without one, `is_ready` has checked that it may be deferred, or that the MR is
                // destroyed.
                match unsafe { mr.complete(!state.is(INVALIDATING), invalidation) } {
                    // All have the same QP, so this is the first MR that is not destroyed.
                    Err(error) if error == EINVAL => return result.and(Err(not_theirs())),
                    completed => result = result.and(completed),
                }
            }
            next = mr.private_mut().next.as_mut();
        }
        result
    }

    /// Puts back MRs that are all idle, mapped or destroyed. Otherwise returns the chain unchanged.
    ///
    /// The inner result is `EIO` if the memory of a destroyed MR was leaked.
    #[inline]
    pub(crate) fn put(self) -> Result<Result, Self> {
        let is_ready = |mr: &Mr| mr.state().is(IDLE | MAPPED | DESTROYED);
        if !self.iter().all(is_ready) {
            return Err(self);
        }
        Ok(self.into_first().map_or(Ok(()), put_all))
    }

    /// Gives up the MRs in any phase, so that no key gives access to the memory. Sleeps.
    ///
    /// A queue that may have a work request for one of them is stopped first. Fails with `EIO` if a
    /// key may still be valid: the memory must then never be used again.
    pub(super) fn revoke(mut self) -> Result {
        let mut result = Ok(());
        while let Some(mr) = self.pop() {
            result = result.and(mr.revoke());
        }
        result
    }

    /// Like [`MrChain::revoke`], for a ULP that may be in a callback which stopping a queue would
    /// wait for. It then fails with `EDEADLK`, and the revocation continues in the background.
    pub(crate) fn revoke_checked(self) -> Result {
        let stop_queues = || {
            context::check_may_wait()?;
            self.iter()
                .filter(|mr| mr.needs_destroy())
                .filter_map(|mr| mr.entry().start_revoke(mr.shared()))
                .try_for_each(|queue| queue.stop_checked())
        };
        if let Err(error) = stop_queues() {
            self.revoke_async(None);
            return Err(error);
        }
        self.revoke()
    }

    /// Like [`MrChain::revoke`], in any context. `done` gets the result, within this call if the
    /// pool has been released.
    pub(crate) fn revoke_async(self, done: Option<Callback>) {
        let Some(mut first) = self.into_first() else {
            return done.map_or((), Callback::call);
        };
        if let Some(done) = done {
            first.private_mut().set_revoke_done(done);
        }
        let shared = first.shared().clone();
        let mut queue = shared.revoke_queue.lock();
        if queue.closed {
            drop(queue);
            return finish_revoke_async(first);
        }
        queue.pending.push(first);
        shared.revoke_work.schedule();
    }
}

/// The chain that starts with this MR.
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
            Some(first) if !first.is_single_and_idle() => _ = put_all(first),
            single => drop(single),
        }
    }
}

/// Unmaps and puts the MRs of a chain one by one. Dropping `first` would recurse for each MR.
#[inline(never)]
fn put_all(first: Mr) -> Result {
    let mut result = Ok(());
    let mut next = Some(first);
    while let Some(mut mr) = next {
        next = mr.private_mut().next.take();
        result = result.and(mr.cancel_and_put());
    }
    result
}

/// Puts back the chain that starts with `first`, and calls the callback of its revocation.
///
/// No MR of the chain still needs to be destroyed, so only the callback can sleep.
pub(super) fn finish_revoke_async(mut first: Mr) {
    let done = first.private_mut().take_revoke_done();
    let result = MrChain::from(first).revoke();
    if let Some(done) = done {
        done.call_with(result);
    }
}
