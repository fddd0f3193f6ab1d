// SPDX-License-Identifier: GPL-2.0

//! Taking MRs back by force: some that a holder gives up, those of a dead queue, or all.
//!
//! In the background, the pool's revoker kills the keys. It only starts the stop of a queue, and
//! leaves `done` to other threads, so that no ULP's callback delays another revocation.

use super::FastRegInner;
use crate::{
    mr::fast_reg::{
        chain::finish_revocation,
        mr::{MrOps, PoolShared, SizeClass},
    },
    object::Node,
    pool::Pool,
    verbs::inflight::stop_queues,
};
use kernel::{sync::Arc, task::might_sleep};

impl PoolShared {
    /// Calls `done` for the revocations that have ended.
    pub(crate) fn run_callbacks(&self) {
        loop {
            let mut backlog = self.backlog.lock();
            let Some(first) = backlog.ended.pop() else {
                return;
            };
            // This one may sleep, so the others get another thread.
            if !backlog.ended.is_empty() {
                self.revoked_work.schedule();
            }
            drop(backlog);
            finish_revocation(first);
        }
    }

    /// A queue has stopped, which a revocation may have waited for. Any context.
    pub(super) fn resume_revocations(&self) {
        let backlog = self.backlog.lock();
        if backlog.revoking || backlog.closed_classes || !backlog.waiting.is_empty() {
            self.revoker.schedule();
        }
    }

    /// Has the MRs of a pool or reserve that is being torn down destroyed ahead of its release,
    /// each as soon as its own queue allows. Any context.
    pub(super) fn revoke_closed_classes(&self) {
        self.backlog.lock().closed_classes = true;
        self.revoker.schedule();
    }

    /// Ends the revocations that still wait, once the pool has destroyed all its MRs. Sleeps.
    pub(super) fn close_backlog(&self) {
        self.revoker.stop();
        self.backlog.lock().closed = true;
        loop {
            let mut backlog = self.backlog.lock();
            let Some(first) = backlog.waiting.pop() else {
                break;
            };
            backlog.ended.push(first);
        }
        self.run_callbacks();
        self.revoked_work.stop();
    }
}

impl FastRegInner {
    /// Runs again whenever a queue has stopped.
    pub(crate) fn run_revocations(&self) {
        let shared = self.shared();
        let mut backlog = shared.backlog.lock();
        let mut waiting = core::mem::take(&mut backlog.waiting);
        let closed_classes = core::mem::take(&mut backlog.closed_classes);
        // A queue that stops from now on may come too late for this run.
        backlog.revoking = true;
        drop(backlog);

        while let Some(mut first) = waiting.pop() {
            let mrs = core::iter::successors(Some(&first), |mr| mr.next());
            let alive = mrs.filter(|mr| !mr.is_harmless() && !mr.entry().try_destroy(shared));
            if alive.count() != 0 {
                shared.backlog.lock().waiting.push(first);
            } else if first.pending().done.is_none() {
                finish_revocation(first);
            } else {
                shared.backlog.lock().ended.push(first);
                shared.revoked_work.schedule();
            }
            might_sleep();
        }
        let more = closed_classes && !self.destroy_closed_classes();
        let mut backlog = shared.backlog.lock();
        backlog.closed_classes |= more;
        backlog.revoking = false;
    }

    /// Returns whether none of their MRs is left.
    fn destroy_closed_classes(&self) -> bool {
        let mut all = true;
        self.free_lists.engine.for_each(|mr, class| {
            let closed = |node: &Arc<Node>| !node.is_live();
            if closed(&self.node) || class.reserve.as_ref().is_some_and(closed) {
                // Where a queue goes too, its ULP had no chance to end the requests with the lkey.
                all &= !mr.is_on_stopping_queue(&class.shared) && mr.try_destroy(&class.shared);
            }
        });
        all
    }

    /// Takes from their holders the MRs of the classes that `covers`, and stops the queues on which
    /// one may still be named.
    pub(super) fn seize_all(&self, covers: impl Fn(&SizeClass) -> bool + Sync) {
        let scan = |visit: &mut dyn FnMut(Arc<Node>)| {
            self.free_lists.engine.for_each(|mr, class| {
                if let Some(queue) = covers(class).then(|| mr.seize(&class.shared)).flatten() {
                    visit(queue);
                }
            });
        };
        stop_queues(&scan, || self.shared().revoke_closed_classes());
    }
}

/// Destroys the MRs that are bound to a queue. Their holders can then only give them up.
///
/// # Safety
///
/// The queue with that ID has stopped.
pub(super) unsafe fn destroy_bound_to(engine: &Pool<MrOps>, queue: u64) {
    engine.for_each(|mr, class| {
        if mr.seize_if_bound_to(queue) {
            // SAFETY: The MR is seized, and its queue has stopped. A failure is counted, and is
            // reported to the holder.
            let _ = unsafe { mr.destroy(&class.shared) };
        }
    });
}
