// SPDX-License-Identifier: GPL-2.0

//! Requests for a [`RegQp`](super::RegQp), and the lists that hold them.
//!
//! A [`RegRequest`] is embedded in its owner, like an `ib_cqe`, so queuing one allocates nothing.
//! The owner is a [`RegOwner`], whose box the request holds until it is done, or a [`RegWaiter`] on
//! the stack of a sleeping task. Requests are submitted in a [`RegBatch`].

use crate::{sys::Completion, verbs::SendWr};
use core::ptr::{from_ref, null_mut, NonNull};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Full, Relaxed},
};

/// How many times a registration is retried on a new QP.
const MAX_RETRIES: u32 = 3;

/// One work request, its list link, and its completion callback.
pub(crate) struct RegRequest {
    next: Option<NonNull<Self>>,
    pub(super) wr: SendWr,
    pub(super) retries: u32,
    /// The chain that it was posted in.
    pub(super) chain_id: u64,
    owner: *mut (),
    done: unsafe fn(*mut (), Result),
}

// SAFETY: The pointers are followed only while the request is on a `RequestList`, which owns it.
unsafe impl Send for RegRequest {}
// SAFETY: No method on `&self` follows a pointer.
unsafe impl Sync for RegRequest {}

impl RegRequest {
    pub(crate) fn new() -> Self {
        Self {
            next: None,
            wr: SendWr::invalidate(0),
            retries: 0,
            chain_id: 0,
            owner: null_mut(),
            done: |_, _| (),
        }
    }

    /// Makes a failure of this attempt final.
    pub(super) fn forbid_retry(&mut self) {
        self.retries = MAX_RETRIES;
    }

    /// Whether the owner should retry after a work completion with `error`.
    ///
    /// A first attempt shares the QP, so another request may have caused any error. A retry is
    /// alone on the QP, so it is at fault unless it was flushed.
    pub(super) fn may_retry(&self, error: Error) -> bool {
        self.retries == 0 || (error == ECANCELED && self.retries < MAX_RETRIES)
    }
}

/// An object that embeds a [`RegRequest`], and is told its outcome.
pub(crate) trait RegOwner: Send + Sized + 'static {
    fn request(&mut self) -> &mut RegRequest;

    /// Called once for each submission, in any context. It must not sleep or call a ULP.
    ///
    /// The request cannot run any more. After an error its MR's state is unknown, so the MR must
    /// be replaced. `ECANCELED` asks for a registration to be submitted again, with a new MR.
    fn done(this: KBox<Self>, outcome: Result);
}

/// A singly linked FIFO of requests. Dropping it leaks their owners.
///
/// # Invariants
///
/// The list has exclusive access to the `len` requests from `first` to `last`, and may call the
/// `done` of each once, with its `owner`.
#[derive(Default)]
pub(super) struct RequestList {
    first: Option<NonNull<RegRequest>>,
    last: Option<NonNull<RegRequest>>,
    len: usize,
}

// SAFETY: The list owns its requests. Each owner is `Send`, or is a `RegWaiter`, which is `Sync`.
unsafe impl Send for RequestList {}

impl RequestList {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn first(&self) -> Option<&RegRequest> {
        self.iter().next()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &RegRequest> {
        // SAFETY: The list owns each request, and is borrowed for as long as the reference.
        let follow = |link: Option<NonNull<RegRequest>>| link.map(|at| unsafe { at.as_ref() });
        core::iter::successors(follow(self.first), move |request| follow(request.next))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut RegRequest> {
        // SAFETY: The list owns each request and is mutably borrowed, and each is yielded once.
        let follow = |link: Option<NonNull<RegRequest>>| link.map(|mut at| unsafe { at.as_mut() });
        core::iter::successors(follow(self.first), move |request| follow(request.next))
    }

    /// # Safety
    ///
    /// `request` is valid, and nothing else uses it, until its `done` is called. That may be called
    /// once, with its `owner`.
    unsafe fn push(&mut self, mut request: NonNull<RegRequest>) {
        // SAFETY: `request` is valid, and nothing else uses it.
        unsafe { request.as_mut() }.next = None;
        self.append(Self {
            first: Some(request),
            last: Some(request),
            len: 1,
        });
    }

    /// Unlinks the first request, which the caller then owns.
    fn pop(&mut self) -> Option<NonNull<RegRequest>> {
        let request = self.first?;
        self.first = self.first()?.next;
        self.last = self.last.filter(|_| self.first.is_some());
        self.len -= 1;
        Some(request)
    }

    pub(super) fn append(&mut self, other: Self) {
        match self.last {
            // SAFETY: The list owns its last request, and is mutably borrowed.
            Some(mut last) => unsafe { last.as_mut() }.next = other.first,
            None => self.first = other.first,
        }
        self.last = other.last.or(self.last);
        self.len += other.len;
    }

    /// Splits off the first `count` requests, or all if there are fewer.
    pub(super) fn take_first(&mut self, count: usize) -> Self {
        let mut taken = Self::default();
        for request in core::iter::from_fn(|| self.pop()).take(count) {
            // SAFETY: `pop` has passed this list's ownership of the request to us.
            unsafe { taken.push(request) };
        }
        taken
    }

    /// Splits off the requests of one chain, from a list that is sorted by chain ID.
    pub(super) fn take_chain(&mut self, id: u64) -> Self {
        let earlier = self.iter().take_while(|it| it.chain_id < id).count();
        let mut rest = self.take_first(earlier);
        let count = self.iter().take_while(|it| it.chain_id == id).count();
        let taken = self.take_first(count);
        rest.append(core::mem::take(self));
        *self = rest;
        taken
    }

    /// Calls the `done` of each request, which returns it to its owner.
    pub(super) fn finish(mut self, outcome_of: impl Fn(&RegRequest) -> Result) {
        while let Some(request) = self.pop() {
            // SAFETY: The request is valid until its `done` is called.
            let request = unsafe { request.as_ref() };
            let (done, owner, outcome) = (request.done, request.owner, outcome_of(request));
            // SAFETY: `owner` was stored with `done`. The request has left the list, so this is the
            // only call.
            unsafe { done(owner, outcome) };
        }
    }
}

/// Requests to post with one doorbell.
#[derive(Default)]
#[must_use]
pub(crate) struct RegBatch {
    pub(super) requests: RequestList,
    /// The earlier attempts of each request.
    pub(super) retries: u32,
}

impl RegBatch {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    /// Adds `wr`. [`RegOwner::done`] gets `owner` back.
    ///
    /// # Safety
    ///
    /// `wr` registers or invalidates an MR of the domain whose QP gets the batch. The MR stays
    /// valid until `done`.
    pub(crate) unsafe fn push<T: RegOwner>(&mut self, owner: KBox<T>, wr: SendWr) {
        /// # Safety
        ///
        /// `owner` is from `KBox::<T>::into_raw`, and the caller gives it up.
        unsafe fn done<T: RegOwner>(owner: *mut (), outcome: Result) {
            // SAFETY: `owner` is from `KBox::<T>::into_raw`, and nothing else uses it.
            T::done(unsafe { KBox::from_raw(owner.cast()) }, outcome);
        }

        let owner = KBox::into_raw(owner);
        // SAFETY: `owner` is valid, and nothing else refers to it.
        let request = unsafe { &mut *owner }.request();
        (request.wr, request.retries) = (wr, self.retries);
        (request.owner, request.done) = (owner.cast(), done::<T>);
        // SAFETY: The request is part of the box, which nothing uses or frees until `done`.
        unsafe { self.requests.push(request.into()) };
    }

    /// Adds `wr`, for `waiter` to wait for.
    ///
    /// # Safety
    ///
    /// `wr` registers or invalidates an MR of the domain whose QP gets the batch. The MR, `request`
    /// and `waiter` stay valid, and `request` unused, until the waiter's completion is done. No
    /// request of the waiter has been submitted yet.
    pub(super) unsafe fn push_waited(
        &mut self,
        request: &mut RegRequest,
        wr: SendWr,
        waiter: &RegWaiter,
    ) {
        waiter.left.add(1, Relaxed);
        (request.wr, request.retries) = (wr, self.retries);
        (request.owner, request.done) = (from_ref(waiter).cast_mut().cast(), RegWaiter::done);
        // SAFETY: The request and the waiter stay valid until `done`, and `left` counts it.
        unsafe { self.requests.push(request.into()) };
    }
}

/// The owner of the requests that a task is waiting for.
#[pin_data]
pub(super) struct RegWaiter {
    /// The requests that are not done.
    left: Atomic<usize>,
    errno: Atomic<i32>,
    #[pin]
    pub(super) completion: Completion,
}

impl RegWaiter {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            left: Atomic::new(0),
            errno: Atomic::new(0),
            completion <- Completion::new(),
        })
    }

    /// The error of any request that failed. Call it once `completion` is done.
    pub(super) fn outcome(&self) -> Result {
        kernel::error::to_result(self.errno.load(Relaxed))
    }

    /// # Safety
    ///
    /// `this` is a waiter that counts this request in `left`.
    unsafe fn done(this: *mut (), outcome: Result) {
        // SAFETY: The waiter is valid until the last request has completed `completion`. Its task
        // cannot return while `complete_all` holds the completion's lock.
        let this = unsafe { &*this.cast::<Self>() };
        if let Err(error) = outcome {
            this.errno.store(error.to_errno(), Relaxed);
        }
        if this.left.fetch_sub(1, Full) == 1 {
            this.completion.complete_all();
        }
    }
}
