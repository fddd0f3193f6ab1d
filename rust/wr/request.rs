// SPDX-License-Identifier: GPL-2.0

//! [`Queue::post`], the steps that it takes each [`Request`] through, and chains.
//!
//! Every step that can fail comes before the first work request is posted, so a refusal changes
//! nothing. The request then moves into the closure of its completion, and so does its mapping.

use crate::verbs::{
    IbalQp, OnFailure, PostGuard, Queue, QueueInner, Refused, SendGuard, WorkCompletion, WrChain,
};
use core::convert::identity;
use kernel::{prelude::*, sync::Arc};

/// What [`Queue::post`] takes: the result of a function of [`wr`](crate::wr), or a pair of requests.
///
/// The two of a pair run in order. The second waits for a read or an atomic operation in the first.
#[allow(private_bounds)]
pub trait Request: Steps<<Self as Request>::Memory, <Self as Request>::Output> {
    /// What a refusal gives back.
    type Memory;
    /// What the closure gets. It is the same, except for [`expose`](crate::wr::expose()).
    type Output;
}

/// The queue that a request is mapped for. It does not stop while this exists.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(super) queue: &'a Arc<QueueInner>,
    pub(super) qp: &'a IbalQp,
}

impl<'a> Target<'a> {
    #[inline(always)]
    fn of(queue: &'a Queue, guard: &SendGuard<'a>) -> Self {
        Self {
            queue: queue.0.arc(),
            qp: guard.qp(),
        }
    }
}

/// A chain that is being built, and the send-queue entries that are reserved for it.
pub(crate) struct Posting<'a> {
    pub(super) target: Target<'a>,
    pub(super) guard: PostGuard<'a, true>,
    pub(super) chain: &'a mut WrChain,
}

/// The steps of a request: `map`, and then either `cancel`, or `push` and `complete`.
pub(crate) trait Steps<Memory, Output>: Send + Sized + 'static {
    type Mapping: Send + 'static;

    /// Checks the request against the queue, and prepares its memory for the device.
    ///
    /// # Safety
    ///
    /// Before the queue stops, the result must go to [`Steps::cancel`] or [`Steps::complete`] of
    /// this request, unless both are leaked.
    unsafe fn map(&mut self, target: Target<'_>) -> Result<Self::Mapping>;

    /// # Safety
    ///
    /// `mapping` must be from this request's `map`, and must not have been pushed.
    unsafe fn cancel(&mut self, mapping: Self::Mapping);

    fn into_memory(self) -> Memory;

    /// The send-queue entries to reserve. A transfer brings its own for all but one request.
    #[inline(always)]
    fn entries(&self) -> u32 {
        1
    }

    #[inline(always)]
    fn on_failure(_mapping: &Self::Mapping) -> OnFailure {
        OnFailure::Call
    }

    /// Appends at least one work request to the chain.
    ///
    /// # Safety
    ///
    /// `mapping` must be from this request's `map` for the same queue, and its entries must be
    /// reserved. The chain must be posted, with a closure that owns the request and the mapping.
    unsafe fn push(&self, mapping: &mut Self::Mapping, posting: &mut Posting<'_>);

    /// Returns `None` if the device may still access the memory, which is then leaked.
    ///
    /// # Safety
    ///
    /// `wc` must be the completion of the chain that the request was pushed to with `mapping`. A
    /// failure must be reported as [`Steps::on_failure`] asks.
    unsafe fn complete(self, mapping: Self::Mapping, wc: &WorkCompletion) -> Option<Output>;
}

/// The [`Steps`] but `map` and `push`, for a request whose memory is the payload `P` in `$field`.
macro_rules! payload_steps {
    ($field:ident, $direction:ident) => {
        type Mapping = P::Mapping;

        #[inline(always)]
        unsafe fn cancel(&mut self, mapping: P::Mapping) {
            // SAFETY: The mapping is the payload's, and no work request names it.
            unsafe { self.$field.unmap(mapping, $direction) }
        }

        #[inline(always)]
        fn into_memory(self) -> P {
            self.$field
        }

        #[inline(always)]
        unsafe fn complete(
            mut self,
            mapping: P::Mapping,
            _: &$crate::verbs::WorkCompletion,
        ) -> Option<P> {
            // SAFETY: The mapping is the payload's, and its work requests have ended.
            unsafe { self.$field.unmap(mapping, $direction) };
            Some(self.$field)
        }
    };
}
pub(super) use payload_steps;

impl<A: Request, B: Request> Request for (A, B) {
    type Memory = (A::Memory, B::Memory);
    type Output = (A::Output, B::Output);
}

impl<A: Request, B: Request> Steps<(A::Memory, B::Memory), (A::Output, B::Output)> for (A, B) {
    type Mapping = (A::Mapping, B::Mapping);

    #[inline(always)]
    unsafe fn map(&mut self, target: Target<'_>) -> Result<Self::Mapping> {
        // SAFETY: Each mapping is cancelled here, or goes where the caller takes the pair.
        unsafe {
            let first = self.0.map(target)?;
            match self.1.map(target) {
                Ok(second) => Ok((first, second)),
                Err(error) => {
                    self.0.cancel(first);
                    Err(error)
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn cancel(&mut self, mapping: Self::Mapping) {
        // SAFETY: Each mapping is its request's, and was not pushed.
        unsafe {
            self.0.cancel(mapping.0);
            self.1.cancel(mapping.1);
        }
    }

    #[inline(always)]
    fn into_memory(self) -> (A::Memory, B::Memory) {
        (self.0.into_memory(), self.1.into_memory())
    }

    #[inline(always)]
    fn entries(&self) -> u32 {
        self.0.entries().saturating_add(self.1.entries())
    }

    #[inline(always)]
    fn on_failure(mapping: &Self::Mapping) -> OnFailure {
        match A::on_failure(&mapping.0) {
            OnFailure::Call => B::on_failure(&mapping.1),
            OnFailure::Defer => OnFailure::Defer,
        }
    }

    #[inline(always)]
    unsafe fn push(&self, mapping: &mut Self::Mapping, posting: &mut Posting<'_>) {
        // SAFETY: Each mapping is its request's, and the entries of both are reserved.
        unsafe {
            self.0.push(&mut mapping.0, posting);
            posting.guard.separate(posting.chain);
            self.1.push(&mut mapping.1, posting);
        }
    }

    #[inline(always)]
    unsafe fn complete(
        self,
        mapping: Self::Mapping,
        wc: &WorkCompletion,
    ) -> Option<(A::Output, B::Output)> {
        // SAFETY: Both were in the chain, whose failure is deferred if either asked for that.
        let both = unsafe {
            (
                self.0.complete(mapping.0, wc),
                self.1.complete(mapping.1, wc),
            )
        };
        Some((both.0?, both.1?))
    }
}

impl Queue {
    /// Posts a request, or a chain of them, from [`wr`](crate::wr). Any context.
    ///
    /// `done` gets the result of the whole, and the memory of each. A chain has one completion, and
    /// one doorbell for each ten work requests. It takes a send-queue slot for each request.
    ///
    /// Besides the errors of every operation and those of each request, it is refused with:
    ///
    /// - `EMSGSIZE` for more bytes than the port's largest message, or on a datagram queue its MTU;
    /// - `EINVAL` for a request that is for the other type of queue, for a
    ///   [`Message`](crate::Message) of another domain, or for scattered memory on a queue without
    ///   [`transfers`](crate::QueueBuilder::transfers);
    /// - `E2BIG` for more parts than [`send_sges`](crate::QueueBuilder::send_sges), or for more
    ///   bytes or fragments than a transfer takes;
    /// - `EAGAIN` while all transfers are in use, and `ENOSPC` for a chain longer than the queue;
    /// - `ENOMEM` if the memory cannot be DMA-mapped.
    #[inline]
    pub fn post<R: Request>(
        &self,
        mut request: R,
        done: impl FnOnce(Result, R::Output) + Send + 'static,
    ) -> Result<(), Refused<R::Memory>> {
        let refuse = |error, request: R| Err(Refused::new(error, request.into_memory()));
        let mut guard = match self.0.begin_send() {
            Ok(guard) => guard,
            Err(error) => return refuse(error, request),
        };
        let target = Target::of(self, &guard);
        // SAFETY: The mapping is cancelled below, under `guard`, or moves into the closure, which
        // runs before the queue stops or is leaked.
        let mut mapping = match unsafe { request.map(target) } {
            Ok(mapping) => mapping,
            Err(error) => return refuse(error, request),
        };
        if let Err(error) = guard.reserve(request.entries()) {
            // SAFETY: The mapping is this request's, and was not pushed.
            unsafe { request.cancel(mapping) };
            return refuse(error, request);
        }
        let mut posting = Posting {
            target,
            // SAFETY: The entries were just reserved.
            guard: unsafe { guard.reserved() },
            chain: &mut WrChain::new(),
        };
        // SAFETY: The entries are reserved, and `complete` takes the request and its mapping.
        unsafe { request.push(&mut mapping, &mut posting) };
        let on_failure = R::on_failure(&mapping);
        let complete = identity(
            #[inline(always)]
            move |wc: &WorkCompletion| {
                // SAFETY: `wc` is the completion of the chain, which is posted with `on_failure`.
                if let Some(output) = unsafe { request.complete(mapping, wc) } {
                    done(wc.status(), output);
                }
            },
        );
        // SAFETY: The chain is not empty, `map` has checked that it suits the queue, and `complete`
        // owns all that it names.
        unsafe {
            posting
                .guard
                .post_chain(posting.chain, on_failure, complete)
        };
        Ok(())
    }
}
