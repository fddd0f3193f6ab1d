// SPDX-License-Identifier: GPL-2.0

//! Error recovery for a [`RegQp`]: replacing its loopback QP, and failing requests that are stuck.
//!
//! The entry point is [`RegQp::recover`]. All of this may sleep.

use super::{RegQp, RegQpState, POLL_MSECS, SQ_DEPTH};
use crate::{
    object::Resource,
    sys::{log_err, NoIo, TIMEOUTS},
    verbs::{Queue, QueueBuilder, QueueInner},
};
use core::mem::take;
use kernel::{prelude::*, sync::Arc};

impl RegQpState {
    fn is_overdue(&self) -> bool {
        self.last_progress.elapsed().as_millis() >= TIMEOUTS.registration.msecs().into()
    }

    /// Returns whether the posted requests have timed out, and if so forbids their retry.
    fn check_timeout(&mut self) -> bool {
        let overdue = !self.posted.is_empty() && self.is_overdue();
        if overdue {
            self.posted.iter_mut().for_each(|it| it.forbid_retry());
            log_err!(ETIMEDOUT, "a registration does not complete");
        }
        overdue
    }
}

impl RegQp {
    /// Creates a loopback queue on the first port that allows it.
    pub(super) fn create_loopback(&self) -> Result<Queue> {
        let _no_io = NoIo::new();
        let mut result = Err(ENODEV);
        for port in self.domain.adapter.ports() {
            let builder = QueueBuilder::new(&self.domain).send_depth(SQ_DEPTH);
            result = result.or_else(|_| builder.recv_depth(1).loopback(port));
        }
        result
    }

    /// Posts requests that are stuck, or fails them. Sleeps, but never waits for a ULP.
    ///
    /// The work item and every waiting task call this, so none depends on another for progress.
    pub(super) fn recover(self: &Arc<Self>) {
        match &self.supplied {
            None => self.recover_loopback(),
            Some(_) if self.is_lent() => {}
            Some(supplied) => self.check_supplied(&supplied.queue),
        }
        let mut state = self.state.lock();
        let posted = if !self.node.is_live() {
            Err(ENODEV)
        } else if self.is_lent() {
            return;
        } else {
            self.post(&mut state)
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

    /// Destroys a loopback QP that has failed, and creates a new one if requests are pending.
    fn recover_loopback(&self) {
        let _guard = self.qp_mutex.lock();
        let dead = {
            let mut state = self.state.lock();
            // A teardown must not wait for a device that has stopped answering.
            let closing = !self.node.is_live() && !state.posted.is_empty();
            let failed = state.check_timeout() || state.failed || closing;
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
        let result = self.create_loopback();
        let mut state = self.state.lock();
        match result {
            Ok(queue) => {
                state.loopback = Some(queue);
                state.failed = false;
            }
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
        } else if self.state.lock().check_timeout() {
            // Only stopping the queue ensures that the requests cannot run later.
            queue.node().stop_async();
        }
    }

    /// Fails the requests that a stopped queue never completed, since the device kept its QP.
    fn fail_posted(&self) {
        let requests = take(&mut self.state.lock().posted);
        self.finish(requests, |_| Err(EIO));
    }
}
