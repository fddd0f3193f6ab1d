// SPDX-License-Identifier: GPL-2.0

//! Taking MRs back by force: some that a holder gives up, those of a dead queue, or all.
//!
//! In the background, the pool's revoker kills the keys. It only starts the stop of a queue, and
//! leaves `done` to other threads, so that no ULP's callback delays another revocation.

use super::{
    lease::Lease,
    set::MrSet,
    state::{DEAD, UNREACHABLE, VALID},
    stock::{Class, Commons, Mr, MrStock},
    FastRegInner,
};
use crate::{
    object::{Node, Resource},
    pool::Pool,
    sys::{callback::Callback, context, timeout::TIMEOUTS, watchdog::with_watchdog},
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
    task::might_sleep,
};

/// How many queues one pass over the pool finds to stop.
const QUEUES_PER_PASS: usize = 16;

/// Revocations, newest first. They are linked through their first MRs.
#[derive(Default)]
struct Revocations(Option<Lease>);

impl Revocations {
    fn push(&mut self, mut first: Lease) {
        first.pending().older = self.0.take();
        self.0 = Some(first);
    }

    fn pop(&mut self) -> Option<Lease> {
        let mut first = self.0.take()?;
        self.0 = first.pending().older.take();
        Some(first)
    }

    fn is_empty(&self) -> bool {
        self.0.is_none()
    }
}

/// What the pool's jobs have to do.
#[derive(Default)]
pub(super) struct Backlog {
    /// For the revoker, or for a queue to stop.
    waiting: Revocations,
    /// Their keys are dead, and their callbacks are due.
    ended: Revocations,
    /// The revoker is to destroy the MRs of a teardown that has stalled.
    closed_classes: bool,
    revoking: bool,
    /// Every MR of the pool is dead, so a revocation needs no job.
    closed: bool,
}

/// What a revocation that waits keeps in its first MR.
#[derive(Default)]
pub(super) struct Pending {
    done: Option<Callback>,
    older: Option<Lease>,
}

impl Lease {
    /// Whether the MR is dead, or no work request ever named it.
    fn is_harmless(&self) -> bool {
        self.mr().state.peek().is(UNREACHABLE | DEAD) && !self.is_open_to_peers()
    }

    /// Sleeps, unless the MR is harmless.
    fn revoke(self) -> Result {
        if self.is_harmless() {
            let cancelled = self.cancel_if_mapped();
            self.give_back();
            return cancelled;
        }
        if let Some(queue) = self.mr().seize(self.commons()) {
            queue.stop();
        }
        // SAFETY: The MR is seized, and the queue that could still name it has stopped.
        unsafe { self.scrap() }
    }
}

impl MrSet {
    /// Kills the keys and unmaps the memory, in whatever state the MRs are. Sleeps.
    ///
    /// A queue on which one of them may still be named is stopped first. Fails with `EIO` if the
    /// device kept a key: the memory must then never be used again.
    pub(crate) fn revoke(mut self) -> Result {
        let mut outcome = Ok(());
        while let Some(mr) = self.pop() {
            outcome = outcome.and(mr.revoke());
        }
        outcome
    }

    /// [`MrSet::revoke`] for a ULP. After `EDEADLK` the revocation goes on in the background.
    pub(crate) fn revoke_checked(self) -> Result {
        let stop_queues = || {
            context::may_wait()?;
            self.iter()
                .filter(|mr| !mr.is_harmless())
                .filter_map(|mr| mr.mr().seize(mr.commons()))
                .try_for_each(|queue| queue.stop_checked())
        };
        if let Err(error) = stop_queues() {
            self.revoke_then(None);
            return Err(error);
        }
        self.revoke()
    }

    /// Like [`MrSet::revoke`], in any context. `done` gets the outcome, perhaps within this call.
    pub(crate) fn revoke_then(self, done: Option<Callback>) {
        let Some(mut first) = self.into_first() else {
            return done.into_iter().for_each(Callback::call);
        };
        first.pending().done = done;
        let commons = first.0.free_list().class().commons.clone();
        let mut backlog = commons.backlog.lock();
        if backlog.closed {
            drop(backlog);
            return finish(first);
        }
        backlog.waiting.push(first);
        commons.revoker.schedule();
    }
}

/// Ends a revocation. If its keys are dead already, only `done` can make this wait.
fn finish(mut first: Lease) {
    let done = first.pending().done.take();
    let outcome = MrSet::from(first).revoke();
    if let Some(done) = done {
        done.call_with(outcome);
    }
}

impl Mr {
    /// Seizes and destroys the MR, or else has its queue stopped. Returns whether it is dead.
    /// Sleeps, but not for a ULP.
    fn try_destroy(&self, commons: &Commons) -> bool {
        if let Some(queue) = self.seize(commons) {
            queue.stop_async();
            return false;
        }
        // SAFETY: The MR is seized, and no queue that runs has a request for it. A failure is
        // counted, and is reported to the holder.
        let _ = unsafe { self.destroy(commons) };
        true
    }

    /// Whether it is bound to a queue that is on its way out, but has yet to stop.
    fn is_on_stopping_queue(&self, commons: &Commons) -> bool {
        let queue = || {
            commons
                .domain
                .node()
                .find_dependent(self.queue.load(Relaxed))
        };
        self.state.peek().is(VALID)
            && queue().is_some_and(|queue| !queue.is_live() && !queue.has_stopped())
    }
}

/// The revoker. It runs again whenever a queue has stopped.
impl FastRegInner {
    pub(super) fn run_revocations(&self) {
        let commons = self.commons();
        let mut backlog = commons.backlog.lock();
        let mut waiting = core::mem::take(&mut backlog.waiting);
        let closed_classes = core::mem::take(&mut backlog.closed_classes);
        // A queue that stops from now on may come too late for this run.
        backlog.revoking = true;
        drop(backlog);

        while let Some(mut first) = waiting.pop() {
            let mrs = core::iter::successors(Some(&first), |mr| mr.next());
            let alive = mrs.filter(|mr| !mr.is_harmless() && !mr.mr().try_destroy(commons));
            if alive.count() != 0 {
                commons.backlog.lock().waiting.push(first);
            } else if first.pending().done.is_none() {
                finish(first);
            } else {
                commons.backlog.lock().ended.push(first);
                commons.revoked_work.schedule();
            }
            might_sleep();
        }
        let more = closed_classes && !self.destroy_closed_classes();
        let mut backlog = commons.backlog.lock();
        backlog.closed_classes |= more;
        backlog.revoking = false;
    }
}

/// Calls `done` for the revocations that have ended.
impl Commons {
    pub(super) fn run_callbacks(&self) {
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
            finish(first);
        }
    }
}

impl Commons {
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
    /// Returns whether none of their MRs is left.
    fn destroy_closed_classes(&self) -> bool {
        let mut all = true;
        self.shelves.engine.for_each(|mr, class| {
            let closed = |node: &Arc<Node>| !node.is_live();
            if closed(&self.node) || class.reserve.as_ref().is_some_and(closed) {
                // Where a queue goes too, its ULP had no chance to end the requests with the lkey.
                all &= !mr.is_on_stopping_queue(&class.commons) && mr.try_destroy(&class.commons);
            }
        });
        all
    }

    /// Takes from their holders the MRs of the classes that `covers`, and stops the queues on which
    /// one may still be named.
    pub(super) fn seize_all(&self, covers: impl Fn(&Class) -> bool) {
        loop {
            let mut queues = [const { None::<Arc<Node>> }; QUEUES_PER_PASS];
            self.shelves.engine.for_each(|mr, class| {
                let Some(queue) = covers(class).then(|| mr.seize(&class.commons)).flatten() else {
                    return;
                };
                let place = queues
                    .iter_mut()
                    .find(|place| place.as_ref().is_none_or(|node| Arc::ptr_eq(node, &queue)));
                if let Some(place) = place {
                    *place = Some(queue);
                }
            });
            // Stopping runs a ULP's callbacks, so it is not done under the engine's lock.
            for queue in queues.iter().flatten() {
                let stalled = || self.commons().revoke_closed_classes();
                with_watchdog(TIMEOUTS.stall.msecs(), &stalled, || queue.stop());
            }
            if queues.iter().any(Option::is_none) {
                return;
            }
        }
    }
}

/// Destroys the MRs that are bound to a queue. Their holders can then only give them up.
///
/// # Safety
///
/// The queue with that ID has stopped.
pub(super) unsafe fn destroy_bound_to(engine: &Pool<MrStock>, queue: u64) {
    engine.for_each(|mr, class| {
        if mr.seize_if_bound_to(queue) {
            // SAFETY: The MR is seized, and its queue has stopped. A failure is counted, and is
            // reported to the holder.
            let _ = unsafe { mr.destroy(&class.commons) };
        }
    });
}
