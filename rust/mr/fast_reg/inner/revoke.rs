// SPDX-License-Identifier: GPL-2.0

//! Revocations that the pool carries out: asynchronous ones that a holder asked for, those of the
//! MRs of a released queue, and those of all MRs in a teardown.
//!
//! `revoke_work` destroys MRs. If a queue has to stop first, it only starts that, and runs again
//! once any queue has stopped. It leaves callbacks to `revoke_done_work`. So no ULP's callback can
//! delay another revocation.

use super::FastRegInner;
use crate::{
    mr::fast_reg::{
        chain::finish_revoke_async,
        mr::{MrEntry, SizeClass},
    },
    object::Node,
    verbs::{stop_queues, QueueObserver},
};
use kernel::{sync::Arc, task::might_sleep};

impl FastRegInner {
    /// The work function of `revoke_work`.
    pub(super) fn run_revocations(&self) {
        let shared = self.shared();
        let mut queue = shared.revoke_queue.lock();
        let mut pending = core::mem::take(&mut queue.pending);
        let teardown_stalled = core::mem::take(&mut queue.teardown_stalled);
        // This run may miss a queue that stops from now on, so `queue_stopped` schedules another.
        queue.running = true;
        drop(queue);

        while let Some(first) = pending.pop() {
            let mut destroyed = true;
            for mr in core::iter::successors(Some(&first), |mr| mr.next()) {
                destroyed &= !mr.needs_destroy() || mr.entry().try_destroy(shared);
            }
            if !destroyed {
                shared.revoke_queue.lock().pending.push(first);
            } else if !first.private().has_revoke_done() {
                finish_revoke_async(first);
            } else {
                shared.revoke_queue.lock().completed.push(first);
                shared.revoke_done_work.schedule();
            }
            might_sleep();
        }
        let unfinished = teardown_stalled && !self.destroy_closed_mrs();
        let mut queue = shared.revoke_queue.lock();
        queue.teardown_stalled |= unfinished;
        queue.running = false;
    }

    /// The work function of `revoke_done_work`.
    pub(super) fn run_revoke_callbacks(&self) {
        loop {
            let mut queue = self.shared().revoke_queue.lock();
            let Some(first) = queue.completed.pop() else {
                return;
            };
            // This callback may sleep, so let another thread start on the rest.
            if !queue.completed.is_empty() {
                self.shared().revoke_done_work.schedule();
            }
            drop(queue);
            finish_revoke_async(first);
        }
    }

    /// Starts to revoke all MRs of this pool or reserve, and stops the queues that may have work
    /// requests for them. Sleeps.
    pub(super) fn start_revoke_all(&self) {
        let scan = |visit: &mut dyn FnMut(Arc<Node>)| {
            let revoke = |entry: &MrEntry, class: &SizeClass| {
                if let Some(queue) = entry.start_revoke(&class.shared) {
                    visit(queue);
                }
            };
            match self.reserve() {
                Some(list) => list.for_each(revoke),
                None => self.pool().for_each(revoke),
            }
        };
        stop_queues(&scan, || self.teardown_stalled());
    }

    /// Has the MRs of a pool or reserve in teardown destroyed ahead of its release, each as soon as
    /// its own queue allows. One slow queue then keeps no other queue's keys valid. Any context.
    pub(super) fn teardown_stalled(&self) {
        self.shared().revoke_queue.lock().teardown_stalled = true;
        self.shared().revoke_work.schedule();
    }

    /// Tries to destroy the MRs of every pool or reserve in teardown. Returns whether none is left.
    fn destroy_closed_mrs(&self) -> bool {
        let mut destroyed = true;
        self.pool().for_each(|entry, class| {
            let is_closed = |node: &Arc<Node>| !node.is_live();
            if is_closed(&self.node) || class.reserve.as_ref().is_some_and(is_closed) {
                // If the queue is being torn down too, wait for it to stop: its ULP has had no
                // chance to finish the work requests that use the lkey.
                let shared = &class.shared;
                destroyed &= !entry.start_revoke_must_wait(shared) && entry.try_destroy(shared);
            }
        });
        destroyed
    }

    /// Completes the pending revocations, after the pool has destroyed all its MRs. Sleeps.
    pub(super) fn close_revoke_queue(&self) {
        let shared = self.shared();
        shared.revoke_work.stop();
        shared.revoke_queue.lock().closed = true;
        loop {
            let mut queue = shared.revoke_queue.lock();
            let Some(first) = queue.pending.pop() else {
                break;
            };
            queue.completed.push(first);
        }
        self.run_revoke_callbacks();
        shared.revoke_done_work.stop();
    }
}

impl QueueObserver for FastRegInner {
    fn queue_closed(&self) {
        // A sleeping get may be on behalf of that queue.
        self.pool().wake_waiters();
    }

    fn queue_stopped(&self) {
        let queue = self.shared().revoke_queue.lock();
        if queue.running || queue.teardown_stalled || !queue.pending.is_empty() {
            self.shared().revoke_work.schedule();
        }
    }

    /// Destroys the MRs that are still bound to the queue. Their holders can only give them up.
    unsafe fn queue_released(&self, queue: usize) {
        self.pool().for_each(|entry, class| {
            if entry.start_revoke_if_bound_to(queue) {
                // SAFETY: The revocation has started, and the MR's queue has stopped.
                let _ = unsafe { entry.destroy(&class.shared) };
            }
        });
    }
}
