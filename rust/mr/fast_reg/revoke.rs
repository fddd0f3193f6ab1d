// SPDX-License-Identifier: GPL-2.0

//! Taking MRs back by force: some that a holder gives up, those of a dead queue, or all.

use super::{
    lease::Lease,
    set::MrSet,
    state::{DEAD, UNREACHABLE},
    stock::{Class, Commons, MrStock},
};
use crate::{
    object::Node,
    pool::Pool,
    sys::{callback::Callback, work::Run},
};
use kernel::{prelude::*, sync::Arc};

/// How many queues one pass over the pool finds to stop.
const QUEUES_PER_PASS: usize = 16;

/// Revocations that wait for the pool's job. They are linked through their first MRs.
#[derive(Default)]
pub(super) struct Backlog {
    newest: Option<Lease>,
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
    /// Sleeps, unless the MR is dead or no work request ever named it.
    fn revoke(self) -> Result {
        let seen = self.mr().state.peek();
        if seen.is(UNREACHABLE | DEAD) && !self.is_open_to_peers() {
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

    /// Like [`MrSet::revoke`], in any context. `done` gets the outcome, perhaps within this call.
    pub(crate) fn revoke_then(self, done: Option<Callback>) {
        let Some(mut first) = self.into_first() else {
            return done.into_iter().for_each(Callback::call);
        };
        let commons = first.0.shelf().label().commons.clone();
        let mut backlog = commons.backlog.lock();
        if backlog.closed {
            drop(backlog);
            return finish(first, done);
        }
        let older = backlog.newest.take();
        *first.pending() = Pending { done, older };
        backlog.newest = Some(first);
        commons.revoker.schedule();
    }
}

fn finish(first: Lease, done: Option<Callback>) {
    let outcome = MrSet::from(first).revoke();
    if let Some(done) = done {
        done.call_with(outcome);
    }
}

impl Run for Commons {
    fn run(&self) {
        let mut next = self.backlog.lock().newest.take();
        while let Some(mut first) = next {
            let Pending { done, older } = core::mem::take(first.pending());
            next = older;
            finish(first, done);
        }
    }
}

impl Commons {
    /// Ends the revocations that still wait, once the pool has destroyed all its MRs. Sleeps.
    pub(super) fn close_backlog(&self) {
        self.revoker.stop();
        self.backlog.lock().closed = true;
        self.run();
    }
}

/// Takes from their holders the MRs of the classes that `covers`, and stops the queues on which one
/// may still be named.
pub(super) fn seize_all(engine: &Pool<MrStock>, covers: impl Fn(&Class) -> bool) {
    loop {
        let mut queues = [const { None::<Arc<Node>> }; QUEUES_PER_PASS];
        engine.for_each(|mr, class| {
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
        let stopped = queues.iter().flatten().map(|queue| queue.stop()).count();
        if stopped < QUEUES_PER_PASS {
            return;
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
