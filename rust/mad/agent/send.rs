// SPDX-License-Identifier: GPL-2.0

//! One send of an agent: posting its packets, retrying, and waiting for ACKs and the response.
//!
//! `ib_mad` delivers a single response only while a [`PendingRequest`] matches it. So one packet of
//! a request is posted as such, and whenever that has been used up, the next suitable one is.
//!
//! A wait normally ends at the record's `deadline`. In a flow-controlled class, though, `ib_mad`
//! may queue a request, and does not report when it leaves the queue. There `ib_mad` times each
//! attempt, and each retry joins its queue as a new request.

use crate::{
    mad::{
        element::Mad,
        header::MadHeader,
        rmpp::{AckResult, RmppSender, RmppStatus},
        zero_padded,
    },
    sys::{msecs, TIMEOUTS},
    verbs::{MadAh, MadBytes, PendingRequest, PortAddr, RawMadAgent},
};
use kernel::{prelude::*, sync::Arc, time::Delta};

/// How many packets of one send are posted at a time, whatever window the peer offers.
const MAX_POSTED: u32 = 16;
const DEFAULT_TIMEOUT_MSECS: u32 = 1000;
/// The pause after the first BUSY answer. It doubles with each one, up to the send's timeout.
const FIRST_PAUSE_MSECS: u32 = 100;

/// A point in time, in milliseconds since the agent was created.
pub(super) type Millis = i64;
pub(super) const NEVER: Millis = Millis::MAX;

/// How long a send waits for an ACK or a response. By default 1 s, with three retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    timeout_msecs: u32,
    retries: u32,
}

impl Retry {
    /// Waits for `timeout`, or 1 s if that is zero, and sends again up to `retries` times.
    ///
    /// Both are reset whenever an RMPP transfer makes progress. The time that a request spends
    /// queued behind others does not count.
    ///
    /// A response with the BUSY status also takes a retry, after a pause of 100 ms that doubles each
    /// time, up to `timeout`. When none is left, it is the request's response.
    pub fn new(timeout: Delta, retries: u32) -> Self {
        let timeout_msecs = match msecs(timeout) {
            0 => DEFAULT_TIMEOUT_MSECS,
            msecs => msecs,
        };
        Self {
            timeout_msecs,
            retries,
        }
    }

    /// For the response that a handler returns.
    pub(super) fn for_reply() -> Self {
        let attempts = TIMEOUTS.response.msecs() / DEFAULT_TIMEOUT_MSECS;
        Self::new(Delta::ZERO, attempts.saturating_sub(1))
    }
}

impl Default for Retry {
    fn default() -> Self {
        Self::new(Delta::ZERO, 3)
    }
}

/// How a send ended, with the response if it was a request.
pub(crate) type SendResult = Result<Option<Mad>>;

/// A send's completion callback. It is a trait because a `KBox<dyn FnOnce>` cannot be called.
pub(super) trait SendCallback: Send {
    fn call(&mut self, result: SendResult, mad: Mad);
}

impl<F: FnOnce(SendResult, Mad) + Send> SendCallback for Option<F> {
    fn call(&mut self, result: SendResult, mad: Mad) {
        if let Some(done) = self.take() {
            done(result, mad);
        }
    }
}

/// Identifies one direction of a transaction with one remote port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Transaction {
    pub(super) tid: u64,
    pub(super) remote: PortAddr,
    pub(super) is_response: bool,
}

impl Transaction {
    pub(super) fn reversed(mut self) -> Self {
        self.is_response = !self.is_response;
        self
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SendKind {
    /// Expects no response.
    Send,
    /// Completes with its response.
    Request,
    /// The response that the agent's handler returned.
    Reply,
}

/// Everything that a send needs, apart from its element.
pub(super) struct SendParams {
    pub(super) ah: Arc<MadAh>,
    pub(super) retry: Retry,
    pub(super) kind: SendKind,
    pub(super) flow_controlled: bool,
    pub(super) done: KBox<dyn SendCallback>,
}

impl SendParams {
    pub(super) fn is_request(&self) -> bool {
        self.kind == SendKind::Request
    }
}

/// A send, from its start until its callback.
pub(super) struct SendRecord {
    pub(super) id: u64,
    pub(super) txn: Transaction,
    pub(super) deadline: Millis,
    pub(super) params: SendParams,
    mad: Mad,
    rmpp: Option<RmppSender>,
    retries_left: u32,
    /// The length of the current wait, including delays.
    wait_msecs: u32,
    /// A delay came too late for `ib_mad`, so its next timeout does not use up a retry.
    late_delay: bool,
    /// The peer has answered BUSY, and nothing is posted or accepted until `deadline`.
    paused: bool,
    pause_msecs: u32,
    request: Option<PendingRequest>,
    /// The packets that `ib_mad` has. A send completes only at zero, so `max_sends` limits them.
    posted: u32,
    result: Option<SendResult>,
}

impl SendRecord {
    pub(super) fn new(
        id: u64,
        txn: Transaction,
        params: SendParams,
        mad: Mad,
        rmpp: Option<RmppSender>,
    ) -> Self {
        Self {
            id,
            txn,
            deadline: NEVER,
            retries_left: params.retry.retries,
            wait_msecs: 0,
            late_delay: false,
            paused: false,
            pause_msecs: FIRST_PAUSE_MSECS,
            params,
            mad,
            rmpp,
            request: None,
            posted: 0,
            result: None,
        }
    }

    /// Returns whether the send has no result yet.
    pub(super) fn is_pending(&self) -> bool {
        self.result.is_none()
    }

    /// Returns whether the send is waiting for an ACK or a response.
    pub(super) fn awaits_peer(&self) -> bool {
        self.is_pending() && !self.paused && (self.params.is_request() || self.rmpp.is_some())
    }

    pub(super) fn awaits_response(&self) -> bool {
        self.awaits_peer() && self.params.is_request()
    }

    pub(super) fn is_paused(&self) -> bool {
        self.paused
    }

    pub(super) fn can_retry(&self) -> bool {
        self.retries_left != 0
    }

    /// Returns whether the callback is due.
    pub(super) fn is_complete(&self) -> bool {
        !self.is_pending() && self.posted == 0
    }

    pub(super) fn is_failed_reply(&self) -> bool {
        self.params.kind == SendKind::Reply && matches!(self.result, Some(Err(_)))
    }

    /// Returns the whole MAD, unless it is sent by RMPP.
    pub(super) fn single_packet(&self) -> Option<MadBytes> {
        self.rmpp.is_none().then(|| zero_padded(self.mad.bytes()))
    }

    /// Returns the pending request if `ib_mad` times it, in place of `deadline`.
    fn timed_request(&self) -> Option<&PendingRequest> {
        let request = self.request.as_ref();
        request.filter(|_| self.params.flow_controlled)
    }

    /// Sends whatever is not acknowledged yet, and waits for the full timeout.
    pub(super) fn start_attempt(&mut self, now: Millis) {
        self.wait_msecs = self.params.retry.timeout_msecs;
        self.transmit(now);
    }

    fn transmit(&mut self, now: Millis) {
        self.start_wait(now);
        if let Some(sender) = &mut self.rmpp {
            sender.rewind();
            self.post_segments();
        } else if self.posted < MAX_POSTED {
            self.post(&zero_padded(self.mad.bytes()), true);
        }
    }

    fn start_wait(&mut self, now: Millis) {
        if self.awaits_peer() {
            self.deadline = now.saturating_add(self.wait_msecs.into());
        }
    }

    fn post_segments(&mut self) {
        let flow_controlled = self.params.flow_controlled;
        while self.posted < MAX_POSTED && self.is_pending() {
            let sender = self.rmpp.as_mut();
            let next = sender.and_then(|sender| sender.next_segment(self.mad.bytes()));
            let Some((packet, first, last)) = next else {
                break;
            };
            // Flow control queues only the packet that is posted as the request. If that were the
            // last segment, the peer could time out on the transfer meanwhile.
            self.post(&packet, if flow_controlled { first } else { last });
        }
    }

    /// Posts `packet`. With `as_request`, it becomes the pending request, if one is needed.
    fn post(&mut self, packet: &MadBytes, as_request: bool) {
        let ah = &self.params.ah;
        let posted = if as_request && self.params.is_request() && self.request.is_none() {
            let mut timeout_msecs = u32::MAX;
            if self.params.flow_controlled {
                timeout_msecs = self.wait_msecs;
                self.deadline = NEVER;
            }
            let request = ah.post_request(packet, self.id, timeout_msecs);
            request.map(|request| self.request = Some(request))
        } else {
            ah.post(packet, self.id)
        };
        match posted {
            Ok(()) => self.posted += 1,
            Err(error) => self.abort(error, RmppStatus::Unspecified),
        }
    }

    /// Handles the completion of one packet. While the peer is awaited, a retry covers a failure.
    pub(super) fn packet_done(&mut self, status: Result, now: Millis) {
        self.posted = self.posted.saturating_sub(1);
        if let Some(error) = self.timed_request().and_then(PendingRequest::error) {
            self.request = None;
            match (error == ETIMEDOUT, core::mem::take(&mut self.late_delay)) {
                (true, false) => self.deadline = now - 1,
                (true, true) => self.transmit(now),
                (false, _) => self.start_wait(now),
            }
        } else if self.awaits_peer() {
            self.post_segments();
        } else if !self.paused {
            self.finish(status.map(|()| None));
        }
    }

    /// Records that `ib_mad` has matched a received MAD to the pending request, which ends it.
    pub(super) fn request_matched(&mut self, now: Millis) {
        if self.timed_request().is_some() {
            self.late_delay = false;
            self.start_wait(now);
        }
        self.request = None;
    }

    /// Extends the current wait. If `ib_mad` times it, the extended wait starts again from now.
    pub(super) fn delay(&mut self, msecs: u32) {
        self.wait_msecs = self.wait_msecs.saturating_add(msecs);
        self.deadline = self.deadline.saturating_add(msecs.into());
        if let Some(request) = self.timed_request().filter(|_| msecs != 0) {
            self.late_delay |= request.set_timeout(self.wait_msecs).is_err();
        }
    }

    pub(super) fn reset_timeout(&mut self, now: Millis) {
        let deadline = now.saturating_add(self.params.retry.timeout_msecs.into());
        self.deadline = self.deadline.max(deadline);
    }

    /// Gives a peer that has made progress the full timeout and all retries again.
    pub(super) fn reset_retries(&mut self, now: Millis) {
        self.reset_timeout(now);
        self.retries_left = self.params.retry.retries;
    }

    /// Handles an RMPP ACK. Fails with `EPROTO` if it does not fit this send.
    pub(super) fn process_ack(&mut self, number: u32, window: u32, now: Millis) -> Result {
        let sender = self.rmpp.as_mut().ok_or(EPROTO)?;
        let acked = sender.process_ack(number, window);
        let (done, headers) = (sender.is_done(), sender.headers);
        match acked {
            Ok(AckResult::NewSegments) => self.reset_retries(now),
            // If a retry could reset the retries, they would never end.
            Ok(AckResult::RepeatedSegments) => self.reset_timeout(now),
            Ok(AckResult::NothingNew) => {}
            Err(status) => {
                self.abort(EPROTO, status);
                return Err(EPROTO);
            }
        }
        if done && !self.params.is_request() {
            self.finish(Ok(None));
        } else if done && self.posted <= MAX_POSTED {
            // This ACK switches the transfer's direction. It also replaces the last segment as the
            // pending request, and must do so before `ib_mad` looks at the next MAD.
            self.post(&headers.ack(0, 1), true);
        } else {
            self.post_segments();
        }
        Ok(())
    }

    /// Waits before the next attempt, because the peer is busy.
    pub(super) fn pause(&mut self, now: Millis) {
        let msecs = self.pause_msecs.min(self.params.retry.timeout_msecs);
        self.pause_msecs = msecs.saturating_mul(2);
        self.deadline = now.saturating_add(msecs.into());
        self.paused = true;
        // Progress must not give this retry back, or a busy peer would be asked for ever.
        self.params.retry.retries = self.params.retry.retries.saturating_sub(1);
        self.request = None;
    }

    /// Makes the next attempt a new transaction.
    pub(super) fn renew_tid(&mut self, tid: u64) {
        self.txn.tid = tid;
        if let Ok(header) = MadHeader::of_mut(self.mad.bytes_mut()) {
            header.set_transaction_id(tid);
        }
        self.restart_rmpp();
    }

    fn restart_rmpp(&mut self) {
        if let Some(sender) = &mut self.rmpp {
            sender.restart(self.mad.bytes());
        }
    }

    /// Follows the SM, or the agent's partition, to where the port has it now.
    fn readdress(&mut self, agent: &Arc<RawMadAgent>) -> Result {
        let peer = agent.refresh(&self.params.ah.peer)?;
        if peer != self.params.ah.peer {
            // Only InfiniBand gets here, where this does not wait for the network.
            self.params.ah = MadAh::new(agent, &peer)?;
            self.request = None;
            let old = core::mem::replace(&mut self.txn.remote, agent.addr_of(&peer));
            if old != self.txn.remote {
                self.restart_rmpp();
            }
        }
        Ok(())
    }

    /// Uses up a retry, and starts the next attempt.
    pub(super) fn retry(&mut self, agent: &Arc<RawMadAgent>, now: Millis) {
        self.retries_left = self.retries_left.saturating_sub(1);
        self.paused = false;
        match self.readdress(agent) {
            Ok(()) => self.start_attempt(now),
            Err(error) => self.finish(Err(error)),
        }
    }

    /// Fails the send with `error`, and sends `status` to the peer of an unfinished transfer.
    pub(super) fn abort(&mut self, error: Error, status: RmppStatus) {
        let unfinished = |sender: &&RmppSender| self.is_pending() && !sender.is_done();
        if let Some(sender) = self.rmpp.as_ref().filter(unfinished) {
            let packet = sender.headers.stop_or_abort(status);
            self.params.ah.post_untracked(&packet);
        }
        self.finish(Err(error));
    }

    /// Sets the result, unless there is one already.
    pub(super) fn finish(&mut self, result: SendResult) {
        self.result.get_or_insert(result);
        self.request = None;
        self.deadline = NEVER;
    }

    /// Calls the callback.
    pub(super) fn complete(mut self) {
        let result = self.result.unwrap_or(Err(ENODEV));
        self.mad.info_mut().status = result.as_ref().map_or_else(|e| e.to_errno(), |_| 0);
        self.params.done.call(result, self.mad);
    }
}
