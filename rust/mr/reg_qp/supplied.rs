// SPDX-License-Identifier: GPL-2.0

//! A ULP's queue in place of the loopback QP, as iWARP requires: [`SuppliedQueue`].
//!
//! If the queue is lent, ibal cannot post on it, and [`RegQp::run_lent`] has the ULP do so.

use super::{RegQp, SQ_DEPTH};
use crate::{
    object::Resource,
    sys::log_err,
    verbs::{DomainInner, Queue, QueueInner, UlpPoster},
};
use kernel::{
    prelude::*,
    sync::{
        lock::{Backend, Guard},
        Arc, CondVar,
    },
    time::{delay::fsleep, Delta},
};

/// How often [`RegQp::wait`] looks for a request that another task is about to submit.
const LENT_POLL: Delta = Delta::from_millis(1);

/// A queue that the ULP supplies. This is not a handle, so the queue may be torn down at any time.
pub(crate) struct SuppliedQueue {
    pub(crate) queue: Arc<QueueInner>,
    /// For a lent queue: the ULP's `run` callback, and the longest chain that it accepts.
    pub(crate) poster: Option<(UlpPoster, u32)>,
}

impl SuppliedQueue {
    pub(crate) fn from_queue(queue: &Queue) -> Self {
        let (queue, poster) = (queue.0.arc().clone(), None);
        Self { queue, poster }
    }

    pub(super) fn check(&self, domain: &Arc<DomainInner>) -> Result {
        if !Arc::ptr_eq(&self.queue.domain, domain) {
            return Err(log_err!(EINVAL, "the queue is of another domain"));
        }
        let suitable = match self.queue.ibal_qp() {
            Ok(qp) => self.poster.is_none() && !qp.is_datagram(),
            Err(_) => self.poster.is_some(),
        };
        if !suitable {
            let why = "the queue must be reliable, and only a lent one has a run callback";
            return Err(log_err!(EINVAL, "{}", why));
        }
        self.queue.node().enter().map(drop)
    }
}

impl RegQp {
    pub(super) fn is_lent(&self) -> bool {
        self.supplied.as_ref().is_some_and(|it| it.poster.is_some())
    }

    /// Unlocks, and sleeps until a request of another task may have ended, which signals `ended`.
    /// The caller then checks again.
    ///
    /// On a lent queue this polls, since the caller may have to run the request itself once the
    /// other task has submitted it: see [`RegQp::run_lent`].
    pub(crate) fn wait<T, B: Backend>(&self, ended: &CondVar, mut guard: Guard<'_, T, B>) {
        if !self.is_lent() {
            return ended.wait(&mut guard);
        }
        drop(guard);
        if self.state.lock().pending.is_empty() {
            fsleep(LENT_POLL);
        }
        self.run_lent();
    }

    /// Has the ULP run the pending requests on its lent queue, if there is one. Sleeps.
    ///
    /// A task must call this before it waits for a request. While memory is short, it may be its
    /// client's only callback thread, and then the work item cannot run.
    pub(crate) fn run_lent(&self) {
        let Some(SuppliedQueue {
            queue,
            poster: Some((poster, max_chain)),
        }) = &self.supplied
        else {
            return;
        };
        let mut wrs = self.qp_mutex.lock();
        // Requests that arrive meanwhile are left to their own submitters.
        let mut left = self.state.lock().pending.len();
        while left != 0 {
            let count = left.min((*max_chain).clamp(1, SQ_DEPTH) as usize);
            let requests = self.state.lock().pending.take_first(count);
            left -= count;
            let outcome = queue.node().enter().and_then(|_guard| {
                // SAFETY: We hold an active reference on the queue, and the owners keep their MRs.
                unsafe { poster.run(wrs.fill(&requests)) }
            });
            self.finish(requests, |_| outcome);
        }
    }
}
