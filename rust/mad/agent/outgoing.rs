// SPDX-License-Identifier: GPL-2.0

//! The send record: one element on its way out, and the wait for its response.

use super::Retry;
use crate::{
    mad::{
        element::Mad,
        rmpp::{self, Fault, Sender, FRAME_BYTES},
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

pub(super) struct Callback(pub(super) KBox<dyn Done>);

// SAFETY: A shared reference gives no access: `call` needs an exclusive one.
unsafe impl Sync for Callback {}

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

/// All that a send needs but its element.
pub(super) struct Order {
    pub(super) route: Arc<Route>,
    pub(super) retry: Retry,
    pub(super) wants_response: bool,
    pub(super) done: Callback,
}

pub(super) struct Outgoing {
    pub(super) id: u64,
    pub(super) flow: Flow,
    pub(super) deadline: Time,
    order: Order,
    mad: Mad,
    rmpp: Option<Sender>,
    retries_left: u32,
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
        self.outcome.is_none() && (self.order.wants_response || self.rmpp.is_some())
    }

    pub(super) fn awaits_response(&self) -> bool {
        self.outcome.is_none() && self.order.wants_response
    }

    pub(super) fn is_complete(&self) -> bool {
        self.outcome.is_some() && self.posted == 0
    }

    /// Sends what has no ACK yet, and starts a wait.
    pub(super) fn attempt(&mut self, now: Time) {
        if self.awaits_peer() {
            self.deadline = now.saturating_add(self.order.retry.timeout_msecs.into());
        }
        if let Some(sender) = &mut self.rmpp {
            sender.rewind();
            self.pump();
        } else if self.posted < BURST {
            let mut frame = [0; FRAME_BYTES];
            rmpp::copy(&mut frame, self.mad.bytes());
            self.post(&frame, true);
        }
    }

    fn pump(&mut self) {
        while self.posted < BURST && self.outcome.is_none() {
            let next = self.rmpp.as_mut().and_then(|s| s.next(self.mad.bytes()));
            let Some((frame, last)) = next else { break };
            self.post(&frame, last);
        }
    }

    /// Posts `frame`; after the `last`, the response may come.
    fn post(&mut self, frame: &Frame, last: bool) {
        let route = &self.order.route;
        let posted = if last && self.order.wants_response && self.listening.is_none() {
            let listening = route.post_and_listen(frame, self.id);
            listening.map(|listening| self.listening = Some(listening))
        } else {
            route.post(frame, self.id)
        };
        match posted {
            Ok(()) => self.posted += 1,
            Err(error) => self.fail(error, Fault::Unspecified),
        }
    }

    /// `ib_mad` has finished with one frame. A retry makes up for one that failed.
    pub(super) fn sent(&mut self, status: Result) {
        self.posted = self.posted.saturating_sub(1);
        if self.awaits_peer() {
            self.pump();
        } else {
            self.finish(status.map(|()| None));
        }
    }

    /// A MAD has used up the listening frame.
    pub(super) fn heard(&mut self) {
        self.listening = None;
    }

    /// The peer has moved the exchange on, so it gets its full time and all retries again.
    pub(super) fn progressed(&mut self, now: Time) {
        let deadline = now.saturating_add(self.order.retry.timeout_msecs.into());
        self.deadline = self.deadline.max(deadline);
        self.retries_left = self.order.retry.retries;
    }

    /// Takes in an ACK. Returns whether it made sense.
    pub(super) fn acked(&mut self, number: u32, window: u32, now: Time) -> bool {
        let Some(sender) = &mut self.rmpp else {
            return false;
        };
        let news = sender.ack(number, window);
        let (done, headers) = (sender.is_done(), sender.headers);
        match news {
            Err(fault) => self.fail(EPROTO, fault),
            Ok(_) if done && !self.order.wants_response => self.finish(Ok(None)),
            // This ACK turns the transfer round. It also listens in place of the last segment,
            // and must do so before `ib_mad` looks at the next MAD.
            Ok(_) if done && self.posted <= BURST => self.post(&headers.ack(0, 1), true),
            Ok(_) => self.pump(),
        }
        if news == Ok(true) {
            self.progressed(now);
        }
        news.is_ok()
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
        self.order.done.0.call(outcome, self.mad);
    }
}
