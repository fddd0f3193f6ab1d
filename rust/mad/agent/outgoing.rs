// SPDX-License-Identifier: GPL-2.0

//! The send record: one element on its way out, and the wait for its response.
//!
//! In a flow-controlled class `ib_mad` may queue a request, and does not tell when it leaves. There
//! `ib_mad` times each try, and each retry joins its queue as a new request. All other waits end at
//! the record's `deadline`.

use super::Retry;
use crate::{
    mad::{
        element::Mad,
        rmpp::{self, Acked, Fault, Sender, FRAME_BYTES},
    },
    verbs::mad::{Frame, Listening, Route, Source},
};
use kernel::{prelude::*, sync::Arc};

/// The frames of one send that `ib_mad` has at a time, whatever window the peer offers.
const BURST: u32 = 16;

/// Milliseconds since the agent was made.
pub(super) type Time = i64;
pub(super) const NEVER: Time = Time::MAX;

/// How a send ended, with the response if it was a request.
pub(crate) type Outcome = Result<Option<Mad>>;

/// A completion callback. `KBox<dyn FnOnce>` cannot be called.
pub(super) trait Done: Send {
    fn call(&mut self, outcome: Outcome, mad: Mad);
}

impl<F: FnOnce(Outcome, Mad) + Send> Done for Option<F> {
    fn call(&mut self, outcome: Outcome, mad: Mad) {
        if let Some(done) = self.take() {
            done(outcome, mad);
        }
    }
}

/// One direction of a transaction with one remote port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Flow {
    pub(super) tid: u64,
    pub(super) remote: Source,
    pub(super) is_response: bool,
}

impl Flow {
    pub(super) fn reversed(mut self) -> Self {
        self.is_response = !self.is_response;
        self
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// It expects no response.
    Send,
    Request,
    /// What the agent's handler returned.
    Reply,
}

/// All that a send needs but its element.
pub(super) struct Order {
    pub(super) route: Arc<Route>,
    pub(super) retry: Retry,
    pub(super) purpose: Purpose,
    pub(super) flow_controlled: bool,
    pub(super) done: KBox<dyn Done>,
}

impl Order {
    pub(super) fn wants_response(&self) -> bool {
        self.purpose == Purpose::Request
    }
}

pub(super) struct Outgoing {
    pub(super) id: u64,
    pub(super) flow: Flow,
    pub(super) deadline: Time,
    order: Order,
    mad: Mad,
    rmpp: Option<Sender>,
    retries_left: u32,
    /// The length of the present wait, with its delays.
    wait_msecs: u32,
    /// A delay came too late for `ib_mad`, so its next time-out does not count.
    late_delay: bool,
    listening: Option<Listening>,
    /// Frames that `ib_mad` has. The send completes only at zero, so records bound those too.
    posted: u32,
    outcome: Option<Outcome>,
}

impl Outgoing {
    pub(super) fn new(id: u64, flow: Flow, order: Order, mad: Mad, rmpp: Option<Sender>) -> Self {
        Self {
            id,
            flow,
            deadline: NEVER,
            retries_left: order.retry.retries,
            wait_msecs: 0,
            late_delay: false,
            order,
            mad,
            rmpp,
            listening: None,
            posted: 0,
            outcome: None,
        }
    }

    pub(super) fn route(&self) -> &Arc<Route> {
        &self.order.route
    }

    /// Whether the outcome is still open and depends on the peer.
    pub(super) fn awaits_peer(&self) -> bool {
        self.outcome.is_none() && (self.order.wants_response() || self.rmpp.is_some())
    }

    pub(super) fn awaits_response(&self) -> bool {
        self.outcome.is_none() && self.order.wants_response()
    }

    pub(super) fn is_complete(&self) -> bool {
        self.outcome.is_some() && self.posted == 0
    }

    pub(super) fn is_failed_reply(&self) -> bool {
        self.order.purpose == Purpose::Reply && matches!(self.outcome, Some(Err(_)))
    }

    /// The whole MAD, unless it goes by RMPP.
    pub(super) fn single_frame(&self) -> Option<Frame> {
        self.rmpp.is_none().then(|| {
            let mut frame = [0; FRAME_BYTES];
            rmpp::copy(&mut frame, self.mad.bytes());
            frame
        })
    }

    /// The frame whose time-out `ib_mad` runs, in place of `deadline`.
    fn timed_frame(&self) -> Option<&Listening> {
        self.listening
            .as_ref()
            .filter(|_| self.order.flow_controlled)
    }

    /// Sends what has no ACK yet, and starts a wait.
    pub(super) fn attempt(&mut self, now: Time) {
        self.wait_msecs = self.order.retry.timeout_msecs;
        self.transmit(now);
    }

    fn transmit(&mut self, now: Time) {
        self.start_wait(now);
        if let Some(sender) = &mut self.rmpp {
            sender.rewind();
            self.pump();
        } else if let Some(frame) = self.single_frame().filter(|_| self.posted < BURST) {
            self.post(&frame, true);
        }
    }

    fn start_wait(&mut self, now: Time) {
        if self.awaits_peer() {
            self.deadline = now.saturating_add(self.wait_msecs.into());
        }
    }

    fn pump(&mut self) {
        while self.posted < BURST && self.outcome.is_none() {
            let next = self.rmpp.as_mut().and_then(|s| s.next(self.mad.bytes()));
            let Some((frame, first, last)) = next else {
                break;
            };
            // Only a frame that listens waits its turn. If that were the last, the peer could give
            // up on the segments before it.
            self.post(
                &frame,
                if self.order.flow_controlled {
                    first
                } else {
                    last
                },
            );
        }
    }

    /// Posts `frame`. With `listen`, a request's frame lets a response through.
    fn post(&mut self, frame: &Frame, listen: bool) {
        let posted = if listen && self.order.wants_response() && self.listening.is_none() {
            self.post_and_listen(frame)
        } else {
            self.order.route.post(frame, self.id)
        };
        match posted {
            Ok(()) => self.posted += 1,
            Err(error) => self.fail(error, Fault::Unspecified),
        }
    }

    fn post_and_listen(&mut self, frame: &Frame) -> Result {
        let mut timeout_msecs = u32::MAX;
        if self.order.flow_controlled {
            (timeout_msecs, self.deadline) = (self.wait_msecs, NEVER);
        }
        self.listening = Some(
            self.route()
                .post_and_listen(frame, self.id, timeout_msecs)?,
        );
        Ok(())
    }

    /// `ib_mad` has finished with one frame. A retry makes up for one that failed.
    pub(super) fn sent(&mut self, status: Result, now: Time) {
        self.posted = self.posted.saturating_sub(1);
        if let Some(error) = self.timed_frame().and_then(Listening::error) {
            self.listening = None;
            match (error == ETIMEDOUT, core::mem::take(&mut self.late_delay)) {
                (true, false) => self.deadline = now - 1,
                (true, true) => self.transmit(now),
                (false, _) => self.start_wait(now),
            }
        } else if self.awaits_peer() {
            self.pump();
        } else {
            self.finish(status.map(|()| None));
        }
    }

    /// A MAD has used up the listening frame.
    pub(super) fn heard(&mut self, now: Time) {
        if self.timed_frame().is_some() {
            self.late_delay = false;
            self.start_wait(now);
        }
        self.listening = None;
    }

    /// Makes the present wait longer. One that `ib_mad` times also starts again.
    pub(super) fn delay(&mut self, msecs: u32) {
        self.wait_msecs = self.wait_msecs.saturating_add(msecs);
        self.deadline = self.deadline.saturating_add(msecs.into());
        if let Some(frame) = self.timed_frame().filter(|_| msecs != 0) {
            self.late_delay |= frame.set_timeout(self.wait_msecs).is_err();
        }
    }

    fn renew_wait(&mut self, now: Time) {
        let deadline = now.saturating_add(self.order.retry.timeout_msecs.into());
        self.deadline = self.deadline.max(deadline);
    }

    /// The peer has moved the exchange on, so it gets its full time and all retries again.
    pub(super) fn progressed(&mut self, now: Time) {
        self.renew_wait(now);
        self.retries_left = self.order.retry.retries;
    }

    /// Takes in an ACK. Returns whether it made sense.
    pub(super) fn acked(&mut self, number: u32, window: u32, now: Time) -> bool {
        let Some(sender) = &mut self.rmpp else {
            return false;
        };
        let acked = sender.ack(number, window);
        let (done, headers) = (sender.is_done(), sender.headers);
        match acked {
            Ok(Acked::NewSegments) => self.progressed(now),
            // Retries that renewed themselves would never end.
            Ok(Acked::RepeatedSegments) => self.renew_wait(now),
            _ => {}
        }
        match acked {
            Err(fault) => self.fail(EPROTO, fault),
            Ok(_) if done && !self.order.wants_response() => self.finish(Ok(None)),
            // This ACK turns the transfer round. It also listens in place of the last segment,
            // and must do so before `ib_mad` looks at the next MAD.
            Ok(_) if done && self.posted <= BURST => self.post(&headers.ack(0, 1), true),
            Ok(_) => self.pump(),
        }
        acked.is_ok()
    }

    /// The deadline has passed. Returns whether there was a retry left.
    pub(super) fn expire(&mut self, now: Time) -> bool {
        let Some(left) = self.retries_left.checked_sub(1) else {
            self.fail(ETIMEDOUT, Fault::TooManyRetries);
            return false;
        };
        self.retries_left = left;
        self.attempt(now);
        true
    }

    pub(super) fn is_open(&self) -> bool {
        self.outcome.is_none()
    }

    /// Ends the send, and tells a peer that has part of it.
    pub(super) fn fail(&mut self, error: Error, fault: Fault) {
        let unfinished = |sender: &&Sender| self.outcome.is_none() && !sender.is_done();
        if let Some(sender) = self.rmpp.as_ref().filter(unfinished) {
            self.order.route.notify(&sender.headers.end(fault));
        }
        self.finish(Err(error));
    }

    /// Only the first outcome counts.
    pub(super) fn finish(&mut self, outcome: Outcome) {
        self.outcome.get_or_insert(outcome);
        self.listening = None;
        self.deadline = NEVER;
    }

    /// Calls the callback.
    pub(super) fn complete(mut self) {
        let outcome = self.outcome.unwrap_or(Err(ENODEV));
        self.mad.info_mut().status = outcome.as_ref().map_or_else(|e| e.to_errno(), |_| 0);
        self.order.done.call(outcome, self.mad);
    }
}
