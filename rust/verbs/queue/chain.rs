// SPDX-License-Identifier: GPL-2.0

//! Chains of any length, posted from a few requests' worth of stack.

use super::PostGuard;
use crate::verbs::wr::{SendWr, WorkCompletion};
use core::mem::MaybeUninit;

/// The requests for one doorbell. A longer chain takes several, but still gives one completion.
const BATCH: usize = 8;

/// The requests of an operation that are not yet posted.
///
/// # Invariants
///
/// The first `len` of `requests` are initialised.
pub(crate) struct WrChain {
    len: usize,
    /// The device refused an earlier batch, on which the rest depends.
    broken: bool,
    requests: [MaybeUninit<SendWr>; BATCH],
}

impl WrChain {
    #[inline]
    pub(crate) const fn new() -> Self {
        Self {
            len: 0,
            broken: false,
            requests: [const { MaybeUninit::uninit() }; BATCH],
        }
    }

    #[inline]
    fn batch(&mut self) -> &mut [SendWr] {
        // SAFETY: By the invariant.
        unsafe { core::slice::from_raw_parts_mut(self.requests.as_mut_ptr().cast(), self.len) }
    }
}

impl PostGuard<'_, true> {
    /// Appends `request` to `chain`, whose earlier requests this may post.
    ///
    /// # Safety
    ///
    /// [`PostGuard::post_chain`] follows, and its contract holds from now on.
    #[inline]
    pub(crate) unsafe fn push(&self, chain: &mut WrChain, request: SendWr) {
        if chain.len == BATCH {
            // SAFETY: By this function's contract.
            unsafe { self.post_batch(chain) };
        }
        if let Some(place) = chain.requests.get_mut(chain.len) {
            place.write(request);
            // INVARIANT: The request was just written.
            chain.len += 1;
        }
    }

    /// # Safety
    ///
    /// As for [`PostGuard::push`].
    #[cold]
    unsafe fn post_batch(&self, chain: &mut WrChain) {
        let first = SendWr::link(chain.batch(), None);
        // SAFETY: By this function's contract.
        chain.broken = chain.broken || !unsafe { self.queue.post_linked(self.own, first) };
        chain.len = 0;
    }

    /// Like [`PostGuard::post`], but a failure tears the queue down, and `done` gets it only once the
    /// QP is gone, in a context that may sleep.
    ///
    /// # Safety
    ///
    /// As for [`PostGuard::post`], for all that was pushed to `chain`.
    #[inline]
    pub(crate) unsafe fn post_chain(
        self,
        chain: &mut WrChain,
        done: impl FnOnce(&WorkCompletion) + Send + 'static,
    ) {
        let first = SendWr::link(chain.batch(), Some(self.reservation.fill(done, true)));
        if !chain.broken {
            // SAFETY: The ticket has the gate, and the caller vouches for the chain.
            unsafe { self.queue.post_linked(self.own, first) };
        }
    }
}
