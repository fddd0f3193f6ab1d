// SPDX-License-Identifier: GPL-2.0

//! A request's work requests and their completions.
//!
//! [`Conn::send`] posts the registrations, and [`Conn::finish`] the invalidations. If those cannot
//! be posted, or fail, the connection ends and the MRs are revoked instead.
//!
//! Once a post has succeeded, its completion can end the request at any time. So nothing here uses
//! the request after its last post.

use super::{
    io::{flags_of, Io, AWAIT_INV, AWAIT_REPLY, AWAIT_SEND, FAILED, FINISHED, UNSENT},
    Conn, MrChain,
};
use crate::{
    mr::fast_reg::mr::Mr,
    sys::{cold_path, log_err, Callback, FlagsGuard},
    verbs::{ChainEnd, Cqe, CqeHandler, PostError, SendWr, UlpWrChain, UlpWrs, WorkCompletion},
};
use core::ptr::{from_ref, NonNull};
use kernel::{container_of, error::to_result, prelude::*, sync::rcu};

/// The most work requests of ibal's own for one doorbell. They are on the stack.
const BATCH: usize = 16;

/// Shows that `Conn::open` is locked.
type OpenGuard<'a> = FlagsGuard<'a, bool>;

impl From<Error> for PostError {
    fn from(error: Error) -> Self {
        let partial = false;
        Self { error, partial }
    }
}

impl Conn {
    /// Posts the registrations of `io`, and then `wrs`. Any context.
    ///
    /// # Safety
    ///
    /// The caller is the request's only user. What `wrs` names is valid until they complete.
    #[inline(always)]
    pub(crate) unsafe fn send(&self, io: &Io, wrs: UlpWrs) -> Result {
        io.attach(self)?;
        let (unclaimed, mut awaited) = (wrs.unclaimed(), AWAIT_REPLY);
        if let Some(wr) = unclaimed {
            // SAFETY: The request is the caller's and unsent, so it has no work request.
            unsafe { io.sent.set::<Sent>() };
            wr.claim(io.sent.as_raw());
            awaited |= AWAIT_SEND;
        }
        let open = self.open.lock();
        // A reply waits for the lock, so the request is still ours.
        io.state.set_release(awaited);
        // SAFETY: The request has not been posted, and what `wrs` names outlives them.
        let result = unsafe { self.post_registrations(&open, io.mrs(), wrs) };
        // Under the lock, because `wrs` may be a part of the request.
        if let Some(wr) = unclaimed {
            wr.unclaim();
        }
        result.or_else(|failure| self.send_failed(open, io, failure))
    }

    /// # Safety
    ///
    /// What `wrs` names is valid until they complete.
    #[inline(always)]
    unsafe fn post_registrations(
        &self,
        open: &OpenGuard<'_>,
        mrs: &mut MrChain,
        wrs: UlpWrs,
    ) -> Result<(), PostError> {
        if !**open {
            return Err(ENODEV.into());
        }
        let end = ChainEnd::Ulp(wrs);
        if let Some(wr) = mrs
            .single_mut()
            .ok()
            .and_then(|mr| mr.try_register(&self.queue))
        {
            // SAFETY: The connection is open, and the MR is bound to its queue.
            return unsafe { self.post_one(&wr?, end) };
        }
        if mrs.is_empty() {
            // SAFETY: The connection is open, and what `wrs` names outlives them.
            return unsafe { self.qp.post::<0>(&self.unsignalled, |_| (), end) };
        }
        cold_path();
        mrs.bind(&self.queue)?;
        // These MRs never have a deferred invalidation, so each has one work request.
        let build =
            |mr: &Mr, chain: &mut UlpWrChain<'_>| mr.push_reg_wrs(&mut |wr| chain.push(&wr));
        // SAFETY: The connection is open, and the MRs are bound to its queue.
        unsafe { self.post_each(mrs.iter(), build, end) }
    }

    #[cold]
    #[inline(never)]
    fn send_failed(&self, open: OpenGuard<'_>, io: &Io, failure: PostError) -> Result {
        if failure.partial {
            // The send is the last of the chain, and so will never complete. The request cannot end
            // here, since it still awaits its reply.
            io.clear(AWAIT_SEND, FAILED);
            drop(open);
            self.abort(failure.error, "its device took only a part of a request");
            return Ok(());
        }
        // SAFETY: Nothing was posted, and a reply waits for the lock.
        unsafe { io.mrs() }.iter().for_each(Mr::unbind);
        io.state.set(UNSENT);
        Err(failure.error)
    }

    /// Posts `wrs`, which belong to no request. Any context.
    ///
    /// # Safety
    ///
    /// What `wrs` names is valid until they complete.
    pub(crate) unsafe fn send_alone(&self, wrs: UlpWrs) -> Result {
        if wrs.unclaimed().is_some() {
            return Err(log_err!(EINVAL, "a send without a request needs a wr_cqe"));
        }
        let open = self.open.lock();
        // SAFETY: What `wrs` names outlives them.
        let result = unsafe { self.post_registrations(&open, &mut MrChain::default(), wrs) };
        drop(open);
        result.or_else(|PostError { error, partial }| {
            let abort = || self.abort(error, "its device took only a part of a chain");
            partial.then(abort).ok_or(error)
        })
    }

    /// # Safety
    ///
    /// `open` is locked and true. What `wr` and `end` name is valid until they complete.
    #[inline(always)]
    unsafe fn post_one(&self, wr: &SendWr, end: ChainEnd<'_>) -> Result<(), PostError> {
        // SAFETY: The queue has not begun to stop, and the connection outlives its drain.
        unsafe {
            self.qp
                .post::<1>(&self.unsignalled, |chain| chain.push(wr), end)
        }
    }

    /// Posts the one work request that `build` makes for each of `mrs`, and then `end`.
    ///
    /// # Safety
    ///
    /// The requirements of [`Conn::post_one`] apply to each.
    #[inline(never)]
    unsafe fn post_each<'a>(
        &self,
        mrs: impl Iterator<Item = &'a Mr>,
        build: fn(&Mr, &mut UlpWrChain<'_>),
        end: ChainEnd<'_>,
    ) -> Result<(), PostError> {
        let (mut mrs, mut posted) = (mrs.peekable(), false);
        loop {
            let batch: [_; BATCH] = core::array::from_fn(|_| mrs.next());
            let is_last = mrs.peek().is_none();
            let end = if is_last {
                end
            } else {
                ChainEnd::Ulp(UlpWrs::NONE)
            };
            let fill = |chain: &mut UlpWrChain<'_>| {
                for mr in batch.into_iter().flatten() {
                    build(mr, chain);
                }
            };
            // SAFETY: The queue has not begun to stop, and the connection outlives its drain.
            let result = unsafe { self.qp.post::<BATCH>(&self.unsignalled, fill, end) };
            if is_last || result.is_err() {
                return result.map_err(|failure| PostError {
                    partial: failure.partial || posted,
                    ..failure
                });
            }
            posted = true;
        }
    }

    /// Takes the `reply` to a request, and returns the number of invalidations that it has posted.
    /// Any context.
    ///
    /// # Safety
    ///
    /// `reply` comes from the device, and the caller is its handler.
    #[inline(always)]
    pub(crate) unsafe fn finish(&self, io: &Io, reply: Option<&WorkCompletion>) -> Result<u32> {
        if reply.is_some_and(|wc| !wc.is_receive() || !self.queue.is_source_of(wc)) {
            return Err(log_err!(
                EINVAL,
                "a reply is no successful receive of its QP"
            ));
        }
        let rkey = reply.and_then(WorkCompletion::invalidated);
        self.stop_awaiting(io, rkey, FINISHED)
            .ok_or_else(no_reply_awaited)
    }

    /// Takes the MRs of a request that awaits its reply, sets `flags`, and gets rid of its keys.
    /// The receive that the caller is handling has invalidated `rkey`.
    #[inline(always)]
    pub(super) fn stop_awaiting(&self, io: &Io, rkey: Option<u32>, flags: u32) -> Option<u32> {
        let mut open = self.open.lock();
        if io.state.read_acquire() & AWAIT_REPLY == 0 || !io.is_on(self) {
            return None;
        }
        io.state.fetch_add(flags + AWAIT_INV - AWAIT_REPLY);
        // SAFETY: We own `AWAIT_INV`.
        let mrs = unsafe { io.mrs() };
        if rkey.is_some() || mrs.is_empty() {
            // Unmapping can take long.
            drop(open);
            // SAFETY: The queue has received this invalidation, and the caller is its handler,
            // which cannot have found the request before it was bound.
            let remote = |rkey| unsafe { mrs.remote_invalidated(&self.queue, rkey) };
            if let Err(error) = rkey.map_or(Ok(()), remote) {
                self.abort(error, "a remote invalidation is refused");
                // SAFETY: We own `AWAIT_INV`, and have posted nothing.
                unsafe { revoke(io) };
                return Some(0);
            }
            if mrs.iter().all(Mr::is_idle) {
                // SAFETY: We own `AWAIT_INV`, and the MRs are idle.
                unsafe { self.invalidated(io) };
                return Some(0);
            }
            if let (Some(counter), Ok(_)) = (&self.recv_counter, mrs.single_mut()) {
                // SAFETY: There is a key, so the caller handles its receive. A request takes only
                // one reply.
                unsafe { counter.count(&self.queue.recv_order) };
                io.distrusted.set(true);
            }
            open = self.open.lock();
        }
        // SAFETY: We own `AWAIT_INV`, so the request has no invalidation outstanding.
        unsafe { io.invalidated.set::<Invalidated>() };
        let posted = self.post_invalidations(&open, mrs, &io.invalidated);
        drop(open);
        Some(posted.unwrap_or_else(|error| {
            // SAFETY: We own `AWAIT_INV`, since the signalled invalidation was not posted.
            unsafe { self.invalidation_failed(io, error) };
            0
        }))
    }

    /// At least one of `mrs` is bound. Returns the number of invalidations.
    #[inline(always)]
    fn post_invalidations(
        &self,
        open: &OpenGuard<'_>,
        mrs: &mut MrChain,
        cqe: &Cqe,
    ) -> Result<u32> {
        if !**open {
            return Err(ENODEV);
        }
        let (address, end) = (cqe.as_raw().addr(), ChainEnd::Signal(cqe));
        let (count, result) = match mrs
            .single_mut()
            .ok()
            .and_then(|mr| mr.try_invalidate(address))
        {
            // SAFETY: The connection is open, and the request stays until its `cqe` completes.
            Some(wr) => (1, unsafe { self.post_one(&wr, end) }),
            None => {
                cold_path();
                let count = mrs.inv_wr_count();
                mrs.start_invalidate()?;
                mrs.set_expected_cqe(address);
                // A ULP may have used the lkey as the sink of an RDMA read.
                let build = |mr: &Mr, chain: &mut UlpWrChain<'_>| {
                    chain.push(&SendWr::invalidate(mr.rkey()).fenced(mr.permissions().writes()));
                };
                let bound = mrs.iter().filter(|mr| !mr.is_idle());
                // SAFETY: The connection is open, and the request stays until its `cqe` completes.
                (count, unsafe { self.post_each(bound, build, end) })
            }
        };
        result.map(|()| count).map_err(|failure| failure.error)
    }

    /// # Safety
    ///
    /// The caller owns `AWAIT_INV`, and gives it up.
    #[cold]
    #[inline(never)]
    unsafe fn invalidation_failed(&self, io: &Io, error: Error) {
        if self.node.is_live() {
            self.abort(error, "a key cannot be invalidated");
        }
        // SAFETY: The caller gives up `AWAIT_INV`.
        unsafe { revoke(io) };
    }

    /// Puts back the request's MRs, which are all idle.
    ///
    /// # Safety
    ///
    /// The caller owns `AWAIT_INV`, and gives it up.
    #[inline(always)]
    unsafe fn invalidated(&self, io: &Io) {
        // SAFETY: The caller owns `AWAIT_INV`.
        let mrs = unsafe { io.mrs() };
        let is_plain = |mr: &mut Mr| mr.is_single_and_idle() && io.status.get().is_null();
        if mrs.single_mut().is_ok_and(is_plain) {
            match mrs.pop() {
                // Its key would wrap before the count ends, if it were used again at once.
                Some(mr) if io.distrusted.get() => mr.0.put_in_depot(),
                mr => drop(mr),
            }
        } else if !mrs.is_empty() {
            // SAFETY: The caller gives up `AWAIT_INV`.
            return unsafe { self.invalidated_slow(io) };
        }
        io.clear(AWAIT_INV, 0);
    }

    /// # Safety
    ///
    /// The caller must meet the requirements of [`Conn::invalidated`].
    #[inline(never)]
    unsafe fn invalidated_slow(&self, io: &Io) {
        let mut flags = 0;
        // SAFETY: The caller owns `AWAIT_INV`.
        let first = unsafe { io.mrs() }.iter().next();
        if let (Some(mr), Some(status)) = (first, NonNull::new(io.status.get())) {
            match mr.integrity_status() {
                // SAFETY: The ULP keeps `status` valid until the request has ended.
                Ok(value) => unsafe { status.write(value) },
                // Unchecked data must not pass for good, nor for bad.
                Err(error) => {
                    self.abort(error, "an integrity MR has no status");
                    flags = FAILED;
                }
            }
        }
        // SAFETY: The caller owns `AWAIT_INV`.
        io.clear(AWAIT_INV, flags | flags_of(unsafe { io.put_mrs() }));
    }
}

/// Has the request's MRs destroyed in the background, once the send queue is drained.
///
/// # Safety
///
/// The caller owns `AWAIT_INV`, and gives it up.
#[cold]
unsafe fn revoke(io: &Io) {
    /// # Safety
    ///
    /// `io` is a request whose `AWAIT_INV` the caller owns, and gives up.
    unsafe extern "C" fn revoked(io: *mut c_void, errno: c_int) {
        // So that a ULP can wait for `done` here as it does in a softirq.
        let _rcu = rcu::read_lock();
        // SAFETY: The context is a request, which stays until `AWAIT_INV` is cleared.
        unsafe { &*io.cast::<Io>() }.clear(AWAIT_INV, FAILED | flags_of(to_result(errno)));
    }
    // SAFETY: Any thread may call `revoked` once, since the revocation owns `AWAIT_INV`.
    let done = unsafe { Callback::from_c_with_status(revoked, from_ref(io).cast_mut().cast()) };
    // SAFETY: The caller owns `AWAIT_INV`.
    core::mem::take(unsafe { io.mrs() }).revoke_async(Some(done));
}

/// The handler of `Io::sent`.
struct Sent;

impl CqeHandler for Sent {
    #[inline(always)]
    unsafe fn done(cqe: *mut Cqe, wc: &WorkCompletion) {
        // SAFETY: Only `sent` has this handler, and its request stays until `AWAIT_SEND` is cleared.
        let io = unsafe { &*container_of!(cqe, Io, sent) };
        if wc.status().is_ok() {
            return io.clear(AWAIT_SEND, 0);
        }
        // SAFETY: The request is not idle, so it keeps its connection allocated.
        unsafe { &*io.conn.get() }.fail(wc);
        io.clear(AWAIT_SEND, FAILED);
    }
}

/// The handler of `Io::invalidated`.
struct Invalidated;

impl CqeHandler for Invalidated {
    #[inline(always)]
    unsafe fn done(cqe: *mut Cqe, wc: &WorkCompletion) {
        // SAFETY: Only `invalidated` has this handler. It owns `AWAIT_INV`, so the request stays,
        // keeps its connection allocated, and its MRs are ours.
        let (io, conn, mrs) = unsafe {
            let io = &*container_of!(cqe, Io, invalidated);
            (io, &*io.conn.get(), io.mrs())
        };
        // SAFETY: `wc` comes from the device.
        let try_complete = |mr: &mut Mr| unsafe { mr.try_complete(wc) };
        if !mrs.single_mut().is_ok_and(try_complete) {
            cold_path();
            // SAFETY: `wc` comes from the device, and the chain has invalidations.
            if unsafe { mrs.complete(Some(wc)) }.is_err() {
                conn.fail(wc);
                // SAFETY: We own `AWAIT_INV`.
                return unsafe { revoke(io) };
            }
        }
        // SAFETY: We own `AWAIT_INV`, and the MRs are idle.
        unsafe { conn.invalidated(io) };
    }
}

#[cold]
fn no_reply_awaited() -> Error {
    log_err!(EINVAL, "a reply is for a request that awaits none")
}
