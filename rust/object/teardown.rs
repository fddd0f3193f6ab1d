// SPDX-License-Identifier: GPL-2.0

//! Teardown, in three passes over everything below an object: refuse, stop, release.
//!
//! Each step of each object is run by whichever thread reaches it first, and the others wait for
//! that thread. Nobody waits for work that is merely queued, so a teardown needs no new thread.
//! If it stalls, [`background`](super::background) has other threads go on with the rest.

use super::{
    deadlock::Role,
    node::{Phase, State},
    Node, Resource,
};
use crate::sys::{
    callback::Callback,
    timeout::TIMEOUTS,
    watchdog::{with_watchdog, Progress},
};
use kernel::{prelude::*, sync::Arc, task::might_sleep};

impl Node {
    /// Tears down the object and all below it, and returns when their hardware is released.
    pub(crate) fn destroy(self: &Arc<Self>) {
        might_sleep();
        self.doom();
        self.waiting(|| {
            if let Some(resource) = self.resource() {
                resource.pre_remove();
            }
            self.refuse_below();
            self.spreading(Self::spread_stop, |progress| self.stop_all(progress));
            self.spreading(Self::spread_release, |progress| self.release_all(progress));
        });
    }

    /// Like [`Node::destroy`], but fails with `EBUSY`, changing nothing, if the object is in use.
    /// Likewise with `EDEADLK`.
    pub(crate) fn try_destroy(self: &Arc<Self>) -> Result {
        self.wait_for(|| {
            // What is on its way out already is not a use.
            self.dependents().try_for_each(|node| node.settle())?;
            let mut state = self.state.lock();
            if state.phase == Phase::Live {
                let idle = |resource: &Arc<dyn Resource>| resource.try_close();
                if !state.below.is_empty() || !state.resource.as_ref().is_none_or(idle) {
                    return Err(EBUSY);
                }
                self.refuse(&mut state);
            }
            drop(state);
            self.destroy_checked()
        })
    }

    /// Stops the object and all below it, but leaves them in the tree. Sleeps.
    pub(crate) fn stop(&self) {
        might_sleep();
        self.refuse(&mut self.state.lock());
        self.waiting(|| {
            self.refuse_below();
            self.stop_all(&Progress::new());
        });
    }

    /// Has `release_cb` called once the hardware is released, before any teardown from above goes on.
    ///
    /// Fails with `ENODEV` if it is released already, and `EALREADY` if there is a notice.
    pub(crate) fn when_released(&self, release_cb: Callback) -> Result {
        let mut state = self.state.lock();
        if state.released {
            Err(ENODEV)
        } else if state.release_cb.is_some() {
            Err(EALREADY)
        } else {
            state.release_cb = Some(release_cb);
            Ok(())
        }
    }

    /// Finishes the teardowns that were asked for at or below this object.
    fn settle(self: &Arc<Self>) -> Result {
        self.dependents().try_for_each(|node| node.settle())?;
        if self.state.lock().doomed {
            self.destroy_checked()?;
        }
        Ok(())
    }

    fn waiting(&self, body: impl FnOnce()) {
        self.in_role(Role::Wait, || self.watched(body));
    }

    /// Runs `body`, a part of the object's teardown, and logs if that gets stuck.
    pub(crate) fn watched(&self, body: impl FnOnce()) {
        with_watchdog(TIMEOUTS.stuck.msecs(), &|| self.report_stuck(), body);
    }

    /// Returns whether this is the first request for the release.
    pub(super) fn doom(&self) -> bool {
        let mut state = self.state.lock();
        self.refuse(&mut state);
        !core::mem::replace(&mut state.doomed, true)
    }

    pub(super) fn refuse(&self, state: &mut State) {
        if state.phase == Phase::Live {
            self.advance(state, Phase::Closing);
            self.active.close();
            if let Some(resource) = &state.resource {
                resource.refuse();
            }
        }
    }

    fn refuse_below(&self) {
        for node in self.dependents() {
            node.refuse(&mut node.state.lock());
            node.refuse_below();
        }
    }

    fn stop_all(&self, progress: &Progress) {
        // This also waits for the creators of children, which are inside the gate.
        self.active.drain();
        for node in self.dependents() {
            node.stop_all(progress);
        }
        self.step(Phase::Stopping, Phase::Stopped, |resource| resource.stop());
        progress.step();
    }

    fn release_all(self: &Arc<Self>, progress: &Progress) {
        // Losing its last hold on the way must not queue a second teardown.
        self.doom();
        for node in self.dependents() {
            node.release_all(progress);
        }
        self.step(Phase::Releasing, Phase::Dead, |resource| {
            resource.release();
            self.leave_tree();
        });
        progress.step();
    }

    /// Runs `action` if nobody has, and returns once it has been run.
    fn step(&self, doing: Phase, done: Phase, action: impl FnOnce(&dyn Resource)) {
        let mut state = self.state.lock();
        while state.phase == doing {
            self.advanced.wait(&mut state);
        }
        if state.phase >= done {
            return;
        }
        self.advance(&mut state, doing);
        let resource = state.resource.clone();
        drop(state);

        // The frame ends last, since that wakes the tasks that wait for the new phase.
        self.in_role(Role::Step, || {
            if let Some(resource) = &resource {
                action(&**resource);
            }
            let mut state = self.state.lock();
            self.advance(&mut state, done);
            if done == Phase::Dead {
                // `resource` still counts, so nothing is freed under the lock.
                state.resource = None;
            }
        });
        self.advanced.notify_all();
        if let (Phase::Stopped, Some(resource)) = (done, &resource) {
            resource.stopped();
        }
    }

    fn leave_tree(self: &Arc<Self>) {
        self.owner.withdraw(self.id);
        self.clear_pollers();
        let (release_cb, kept) = {
            let mut state = self.state.lock();
            state.released = true;
            (state.release_cb.take(), core::mem::take(&mut state.kept))
        };
        if let Some(release_cb) = release_cb {
            release_cb.call();
        }
        if kept {
            self.drop_hold();
        }
        // Holds go before links: whoever sees a link gone may count on the module being unpinned.
        self.above.iter().for_each(|above| above.drop_hold());
        for above in &self.above {
            let link = above.state.lock().below.remove_node(&self.id);
            drop(link);
        }
    }
}
