// SPDX-License-Identifier: GPL-2.0

//! Requests for a [`RegQp`](super::RegQp). They are embedded in their owners, so that queuing one
//! allocates nothing.

use crate::{sys::completion::Completion, verbs::wr::SendWr};
use core::ptr::{from_ref, null_mut, NonNull};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Full, Relaxed},
};

/// How often a registration is tried again on a new QP.
const MAX_RETRIES: u32 = 3;

/// Space for one work request, and its place in a queue.
pub(crate) struct RegRequest {
    next: Option<NonNull<Self>>,
    pub(super) wr: SendWr,
    pub(super) retries: u32,
    /// The number of the chain that it was posted in.
    pub(super) chain: u64,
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
            chain: 0,
            owner: null_mut(),
            done: |_, _| (),
        }
    }

    /// Makes a failure of this try final.
    pub(super) fn forbid_retry(&mut self) {
        self.retries = MAX_RETRIES;
    }

    /// Whether the owner should try again, now that the QP has failed with `error`.
    ///
    /// A first try shares the QP, so any error may be another's. A retry has it to itself.
    pub(super) fn may_retry(&self, error: Error) -> bool {
        self.retries == 0 || (error == ECANCELED && self.retries < MAX_RETRIES)
    }
}

/// What has a [`RegRequest`] in it, and hears how that ended.
pub(crate) trait RegOwner: Send + Sized + 'static {
    fn request(&mut self) -> &mut RegRequest;

    /// Called once for each submission, in any context. It must not sleep or call a ULP.
    ///
    /// The request can no longer run. After an error its MR's state is unknown, so the MR must be
    /// replaced. `ECANCELED` asks for a registration to be submitted again, with a new MR.
    fn done(this: KBox<Self>, outcome: Result);
}

/// Requests in the order of their arrival. Dropping it leaks their owners.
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

// SAFETY: The owners are `Send`.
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
        // SAFETY: By the invariant, each request is valid while the list is borrowed.
        let follow = |link: Option<NonNull<RegRequest>>| link.map(|at| unsafe { at.as_ref() });
        core::iter::successors(follow(self.first), move |request| follow(request.next))
    }

    pub(super) fn for_each(&mut self, mut change: impl FnMut(&mut RegRequest)) {
        let mut link = self.first;
        while let Some(mut at) = link {
            // SAFETY: By the invariant, the list has exclusive access to the request.
            let request = unsafe { at.as_mut() };
            change(request);
            link = request.next;
        }
    }

    /// # Safety
    ///
    /// `request` meets the type's invariant until its `done` is called.
    unsafe fn push(&mut self, mut request: NonNull<RegRequest>) {
        // SAFETY: The caller has given us exclusive access.
        unsafe { request.as_mut() }.next = None;
        self.append(Self {
            first: Some(request),
            last: Some(request),
            len: 1,
        });
    }

    /// Splits off the first request.
    fn pop(&mut self) -> Option<NonNull<RegRequest>> {
        let request = self.first?;
        self.first = self.first().and_then(|first| first.next);
        self.last = self.last.filter(|_| self.first.is_some());
        self.len -= 1;
        Some(request)
    }

    pub(super) fn append(&mut self, other: Self) {
        match self.last {
            // SAFETY: By the invariant, the list has exclusive access to the request.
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
            // SAFETY: The request has just left a list.
            unsafe { taken.push(request) };
        }
        taken
    }

    /// Splits off the requests of one chain, from a list that is sorted by chain.
    pub(super) fn take_chain(&mut self, chain: u64) -> Self {
        let earlier = self.iter().take_while(|at| at.chain < chain).count();
        let mut rest = self.take_first(earlier);
        let count = self.iter().take_while(|at| at.chain == chain).count();
        let taken = self.take_first(count);
        rest.append(core::mem::take(self));
        *self = rest;
        taken
    }

    /// Hands each request back to its owner.
    pub(super) fn finish(mut self, outcome_of: impl Fn(&RegRequest) -> Result) {
        while let Some(request) = self.pop() {
            // SAFETY: The request is valid until its `done` is called.
            let request = unsafe { request.as_ref() };
            let (done, owner, outcome) = (request.done, request.owner, outcome_of(request));
            // SAFETY: By the invariant. The request has left the list, so this is the only call.
            unsafe { done(owner, outcome) };
        }
    }
}

/// Requests for one doorbell.
#[derive(Default)]
#[must_use]
pub(crate) struct RegBatch(pub(super) RequestList);

impl RegBatch {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    /// # Safety
    ///
    /// As for [`RegQp::submit`](super::RegQp::submit), on the QP that gets the batch.
    pub(crate) unsafe fn push<T: RegOwner>(&mut self, owner: KBox<T>, wr: SendWr) {
        // SAFETY: The caller vouches for `wr`.
        unsafe { self.push_retry(owner, wr, 0) };
    }

    /// # Safety
    ///
    /// As for [`RegBatch::push`].
    pub(super) unsafe fn push_retry<T: RegOwner>(
        &mut self,
        owner: KBox<T>,
        wr: SendWr,
        retries: u32,
    ) {
        /// # Safety
        ///
        /// `owner` came from `KBox::<T>::into_raw`, and is given up.
        unsafe fn done<T: RegOwner>(owner: *mut (), outcome: Result) {
            // SAFETY: `owner` is from `KBox::<T>::into_raw`, and nothing else uses it.
            T::done(unsafe { KBox::from_raw(owner.cast()) }, outcome);
        }

        let owner = KBox::into_raw(owner);
        // SAFETY: The box was just given up, so nothing else refers to it.
        let request = unsafe { &mut *owner }.request();
        (request.wr, request.retries) = (wr, retries);
        (request.owner, request.done) = (owner.cast(), done::<T>);
        // SAFETY: Only `done` makes the box again.
        unsafe { self.0.push(request.into()) };
    }

    /// # Safety
    ///
    /// As for [`RegBatch::push`]. `request` and `waiter` stay in place, and `request` unused, until
    /// the waiter is done. No request of the waiter is submitted yet.
    pub(super) unsafe fn push_awaited(&mut self, request: &mut RegRequest, waiter: &Waiter) {
        waiter.left.add(1, Relaxed);
        (request.owner, request.done) = (from_ref(waiter).cast_mut().cast(), Waiter::done);
        // SAFETY: The caller keeps the request and its owner for us.
        unsafe { self.0.push(request.into()) };
    }
}

/// The owner of the requests that a task sleeps for.
#[pin_data]
pub(super) struct Waiter {
    left: Atomic<usize>,
    errno: Atomic<i32>,
    #[pin]
    pub(super) completion: Completion,
}

impl Waiter {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self { left: Atomic::new(0), errno: Atomic::new(0), completion <- Completion::new() })
    }

    /// Once the latch is set: the error of any request that failed.
    pub(super) fn outcome(&self) -> Result {
        kernel::error::to_result(self.errno.load(Relaxed))
    }

    /// # Safety
    ///
    /// `this` is a waiter that counts this request in `left`.
    unsafe fn done(this: *mut (), outcome: Result) {
        // SAFETY: The waiter stays until its latch is set, and its task does not return while the
        // completion's lock is held.
        let this = unsafe { &*this.cast::<Self>() };
        if let Err(error) = outcome {
            this.errno.store(error.to_errno(), Relaxed);
        }
        if this.left.fetch_sub(1, Full) == 1 {
            this.completion.complete_all();
        }
    }
}
