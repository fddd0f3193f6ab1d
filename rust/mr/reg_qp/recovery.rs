// SPDX-License-Identifier: GPL-2.0

//! What a [`RegQp`] must sleep for: replacing its loopback QP, and ending requests that are stuck.

use super::{request::RegRequest, RegQp, State, DEPTH, POLL_MSECS};
use crate::{
    object::Resource,
    sys::{log::log_err, reclaim::NoIo, timeout::TIMEOUTS},
    verbs::queue::{Queue, QueueBuilder, QueueInner},
};
use core::mem::take;
use kernel::{prelude::*, sync::Arc};

impl State {
    fn is_overdue(&self) -> bool {
        self.progress.elapsed().as_millis() >= TIMEOUTS.registration.msecs().into()
    }

    /// Whether posted requests have timed out. They are not tried again.
    fn time_out(&mut self) -> bool {
        let overdue = !self.posted.is_empty() && self.is_overdue();
        if overdue {
            self.posted.for_each(RegRequest::forbid_retry);
            log_err!(ETIMEDOUT, "a registration does not complete");
        }
        overdue
    }
}

impl RegQp {
    /// Makes a loopback queue on the first port that allows it.
    pub(super) fn connect(&self) -> Result<Queue> {
        let _no_io = NoIo::new();
        let mut made = Err(ENODEV);
        for port in self.domain.adapter.ports() {
            let builder = QueueBuilder::new(&self.domain).send_depth(DEPTH);
            made = made.or_else(|_| builder.recv_depth(1).loopback(port));
        }
        made
    }

    /// Gets requests moving again, or ends them. Sleeps, but never waits for a ULP.
    ///
    /// The work item and the tasks that wait all call it, so none of them depends on another.
    pub(super) fn recover(self: &Arc<Self>) {
        match &self.supplied {
            None => self.recover_loopback(),
            Some(_) if self.is_lent() => {}
            Some(supplied) => self.check_supplied(&supplied.queue),
        }
        let mut state = self.state.lock();
        let posted = match self.node.is_live() {
            false => Err(ENODEV),
            true if self.is_lent() => return,
            true => self.post(&mut state),
        };
        let failure = match posted {
            Ok(()) => None,
            Err(error) if error == EAGAIN => state.is_overdue().then_some(ETIMEDOUT),
            // The loopback QP has failed again since it was checked.
            Err(_) if self.supplied.is_none() && self.node.is_live() => None,
            Err(error) => Some(error),
        };
        let failed = failure.map(|error| (take(&mut state.pending), error));
        if !state.pending.is_empty() && posted.is_err() {
            self.recovery_work.schedule_in(1);
        } else if !state.posted.is_empty() {
            self.recovery_work.schedule_in(POLL_MSECS);
        }
        drop(state);
        if let Some((requests, error)) = failed {
            self.finish(requests, |_| Err(error));
        }
    }

    fn recover_loopback(&self) {
        let _turn = self.turn.lock();
        let dead = {
            let mut state = self.state.lock();
            // A teardown must not wait for a device that has stopped answering.
            let cut_off = !self.node.is_live() && !state.posted.is_empty();
            let failed = state.time_out() || state.failed || cut_off;
            let is_dead = |queue: &mut Queue| failed || !queue.0.node().is_live();
            state.loopback.take_if(is_dead)
        };
        if let Some(queue) = dead {
            queue.0.node().destroy();
            self.fail_posted();
        }
        {
            let state = self.state.lock();
            if state.loopback.is_some() || state.pending.is_empty() || !self.node.is_live() {
                return;
            }
        }
        let made = self.connect();
        let mut state = self.state.lock();
        match made {
            Ok(queue) => (state.loopback, state.failed) = (Some(queue), false),
            Err(error) => {
                let requests = take(&mut state.pending);
                drop(state);
                self.finish(requests, |_| Err(error));
            }
        }
    }

    fn check_supplied(&self, queue: &QueueInner) {
        if queue.node().has_stopped() {
            self.fail_posted();
        } else if self.state.lock().time_out() {
            // Only the end of the QP shows that they can no longer run.
            queue.node().stop_async();
        }
    }

    /// Ends what a queue that has stopped has not completed, because the device kept the QP.
    fn fail_posted(&self) {
        let requests = take(&mut self.state.lock().posted);
        self.finish(requests, |_| Err(EIO));
    }
}
