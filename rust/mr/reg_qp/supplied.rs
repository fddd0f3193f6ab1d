// SPDX-License-Identifier: GPL-2.0

//! A ULP's queue in place of the loopback QP, as iWARP requires.

use super::{RegQp, DEPTH};
use crate::{
    object::Resource,
    sys::log::log_err,
    verbs::{
        domain::DomainInner,
        queue::{Queue, QueueInner},
        wr::UlpPoster,
    },
};
use kernel::{prelude::*, sync::Arc};

/// A queue that the ULP supplies. It is not held, so it may end at any time.
pub(crate) struct Supplied {
    pub(crate) queue: Arc<QueueInner>,
    /// For a lent queue: how to post, and the longest chain that it takes.
    pub(crate) runner: Option<(UlpPoster, u32)>,
}

impl Supplied {
    pub(crate) fn own(queue: &Queue) -> Self {
        let (queue, runner) = (queue.0.arc().clone(), None);
        Self { queue, runner }
    }

    pub(super) fn check(&self, domain: &Arc<DomainInner>) -> Result {
        if !Arc::ptr_eq(&self.queue.domain, domain) {
            return Err(log_err!(EINVAL, "the queue is of another domain"));
        }
        match (self.queue.ibal_qp(), &self.runner) {
            (Ok(own), None) if !own.is_datagram() => {}
            (Err(_), Some(_)) => {}
            _ => {
                return Err(log_err!(
                    EINVAL,
                    "the queue must be reliable, and have a run callback just if it is lent"
                ));
            }
        }
        self.queue.node().enter().map(drop)
    }
}

impl RegQp {
    pub(super) fn is_lent(&self) -> bool {
        self.supplied.as_ref().is_some_and(|it| it.runner.is_some())
    }

    /// Has the ULP run what is pending now on its lent queue, if there is one. Sleeps.
    ///
    /// A task that waits for requests calls this, since it may itself be the only callback
    /// thread that its client has while memory is short.
    pub(crate) fn run_lent(&self) {
        let Some(Supplied {
            queue,
            runner: Some((runner, max_chain)),
        }) = &self.supplied
        else {
            return;
        };
        let mut chain = self.turn.lock();
        let mut left = self.state.lock().pending.len();
        while left != 0 {
            let count = left.min((*max_chain).clamp(1, DEPTH) as usize);
            let requests = self.state.lock().pending.take_first(count);
            left -= count;
            let outcome = queue.node().enter().and_then(|_guard| {
                // SAFETY: We are inside the queue's gate, and the owners keep their MRs.
                unsafe { runner.run(chain.fill(&requests)) }
            });
            self.finish(requests, |_| outcome);
        }
    }
}
