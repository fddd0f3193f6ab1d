// SPDX-License-Identifier: GPL-2.0

//! An agent's receive path: matching responses and ACKs to sends, and RMPP reassembly.
//!
//! [`AgentEngine::recv_done`] is the entry point. Peers control all of its input, so whatever it
//! allocates has a limit, and a MAD beyond that limit is counted and dropped.

use super::{AgentEngine, Millis, SendRecord, Transaction, MAX_REQUESTS};
use crate::{
    mad::{
        copy_prefix,
        element::Mad,
        header::MadHeader,
        rmpp::{RmppPacket, RmppReceiver, RmppSegment, RmppStatus, SegmentResult},
    },
    sys::TIMEOUTS,
    verbs::{MadAh, MadBytes, MadPeer, RecvWc, BASE_VERSION, MAD_BYTES},
};
use kernel::{prelude::*, sync::Arc};

/// An incoming RMPP transfer.
///
/// The record stays until `deadline` even after the transfer is complete, so that a sender's
/// retries are acknowledged and not delivered again.
pub(super) struct RmppRecord {
    txn: Transaction,
    src_qp: u32,
    pub(super) deadline: Millis,
    ah: Arc<MadAh>,
    receiver: RmppReceiver,
    /// The element in reassembly. `None` once it is complete and has been delivered.
    mad: Option<Mad>,
    /// The single MAD that answered this request, to send again if the requester retries.
    response: Option<MadBytes>,
    /// The highest segment that was ever stored. A response can start again.
    furthest: u32,
}

impl RmppRecord {
    /// Returns whether this is the complete request that `response`, sent to `qpn`, answers.
    fn is_answered_by(&self, response: Transaction, qpn: u32) -> bool {
        self.mad.is_none() && self.txn == response.reversed() && self.src_qp == qpn
    }

    /// Sends a STOP or an ABORT to the sender.
    fn abort(&self, status: RmppStatus) {
        let packet = self.receiver.headers.stop_or_abort(status);
        self.ah.post_untracked(&packet);
    }
}

/// Why a MAD was dropped.
enum DropReason {
    Short,
    Malformed,
    Unsolicited,
    Oversized,
    OtherPartition,
    /// There was no element, no record, no room among the requests, or no path back.
    Overrun,
}

/// The name in `ibal/stats` of each [`DropReason`].
pub(super) const DROP_REASONS: [&str; 6] = [
    "short",
    "malformed",
    "unsolicited",
    "oversized",
    "other_partition",
    "overruns",
];

impl From<Error> for DropReason {
    fn from(_: Error) -> Self {
        Self::Overrun
    }
}

type RecvResult<T = ()> = Result<T, DropReason>;

impl AgentEngine {
    pub(crate) fn recv_done(&mut self, wc: &RecvWc<'_>) {
        let now = self.now();
        if let Some(send) = wc.matched_send.and_then(|id| self.find_send(id)) {
            send.request_matched(now);
        }
        if let Err(reason) = self.dispatch(wc) {
            self.counters.dropped[reason as usize] += 1;
        }
    }

    fn dispatch(&mut self, wc: &RecvWc<'_>) -> RecvResult {
        if wc.is_short() {
            return Err(DropReason::Short);
        }
        if wc.is_of_other_partition() {
            return Err(DropReason::OtherPartition);
        }
        let header = MadHeader::of(wc.mad)?;
        // `ib_mad` routes responses by transaction ID alone, so they may be of any class.
        if header.base_version() != BASE_VERSION || header.class() != self.attr.class.number {
            return Err(DropReason::Malformed);
        }
        let txn = Transaction {
            tid: header.transaction_id(),
            remote: wc.src_addr(),
            is_response: header.is_response(),
        };
        let data_offset = self.attr.class.rmpp_data_offset();
        let Some((data_offset, packet)) = data_offset.zip(RmppPacket::parse(wc.mad)) else {
            return self.recv_single(txn, wc);
        };
        let is_ours = |transfer: &RmppRecord, _: &[KBox<SendRecord>]| {
            transfer.txn == txn && transfer.src_qp == wc.src_qp() && transfer.mad.is_some()
        };
        let now = self.now();
        match packet {
            RmppPacket::Data(segment) => self.recv_segment(txn, segment, data_offset, wc),
            RmppPacket::Ack(number, window) => match self.send_awaiting(txn) {
                Some(send) => send
                    .process_ack(number, window, now)
                    .or(Err(DropReason::Malformed)),
                // The requester's direction switch, which has come before the response started.
                None if number == 0 && !txn.is_response => Ok(()),
                None => Err(DropReason::Unsolicited),
            },
            RmppPacket::StopOrAbort => {
                let had_transfer = self.drop_transfers(None, is_ours);
                match self.send_awaiting(txn) {
                    Some(send) => send.finish(Err(ECONNABORTED)),
                    None if had_transfer => {}
                    None => return Err(DropReason::Unsolicited),
                }
                Ok(())
            }
            RmppPacket::Malformed(status) => {
                self.drop_transfers(Some(status), is_ours);
                if let Some(send) = self.send_awaiting(txn) {
                    send.abort(EPROTO, status);
                }
                Err(DropReason::Malformed)
            }
        }
    }

    /// Finds the send that waits for ACKs or a response in `txn`.
    fn send_awaiting(&mut self, txn: Transaction) -> Option<&mut SendRecord> {
        let mut sends = self.sends.iter_mut().map(|send| &mut **send);
        sends.find(|send| send.awaits_peer() && send.txn == txn.reversed())
    }

    /// Finds the request that `txn` is the response to.
    fn request_of(&mut self, txn: Transaction) -> RecvResult<&mut SendRecord> {
        match self.send_awaiting(txn) {
            Some(send) if send.awaits_response() => Ok(send),
            _ => Err(DropReason::Unsolicited),
        }
    }

    /// Gets an element, and fills in the addressing and the GRH of `wc`.
    fn get_element(&self, wc: &RecvWc<'_>) -> Result<Mad> {
        let mut mad = self.key.get()?;
        mad.complete(Some(wc.completion))?;
        if mad.info().has_grh {
            *mad.grh_mut() = *wc.grh;
        }
        Ok(mad)
    }

    /// Receives a MAD that does not use RMPP.
    fn recv_single(&mut self, txn: Transaction, wc: &RecvWc<'_>) -> RecvResult {
        let mut responder = None;
        if txn.is_response {
            responder = Some(self.request_of(txn)?.params.ah.peer);
        } else if self.requests.len() >= MAX_REQUESTS {
            return Err(DropReason::Overrun);
        }
        let mut mad = self.get_element(wc)?;
        copy_prefix(mad.bytes_mut(), wc.mad);
        self.deliver(txn, mad, responder.map_or_else(|| wc.peer(), Ok)?)
    }

    /// Completes the request that `mad` answers, or queues `mad` for the handler.
    fn deliver(&mut self, txn: Transaction, mad: Mad, from: MadPeer) -> RecvResult {
        if txn.is_response {
            let (now, is_busy) = (self.now(), MadHeader::of(mad.bytes())?.is_busy());
            match self.request_of(txn)? {
                request if is_busy && request.can_retry() => request.pause(now),
                request => request.finish(Ok(Some(mad))),
            }
            self.counters.busy += u64::from(is_busy);
        } else if self.requests.push_within_capacity((mad, from)).is_err() {
            return Err(DropReason::Overrun);
        }
        self.counters.received += 1;
        Ok(())
    }

    /// Adds the record for a transfer whose first segment is `wc`, and returns its index.
    fn add_transfer(
        &mut self,
        txn: Transaction,
        offset: usize,
        wc: &RecvWc<'_>,
    ) -> RecvResult<usize> {
        let mut request_ah = None;
        if txn.is_response {
            request_ah = Some(self.request_of(txn)?.params.ah.clone());
        } else if self.rmpp_requests() >= self.attr.max_transfers {
            return Err(DropReason::Overrun);
        }
        let mad = self.get_element(wc)?;
        if self.transfers.len() >= self.attr.max_rmpp_records() {
            // Make room by forgetting the oldest complete transfer.
            let complete = self.transfers.iter().position(|old| old.mad.is_none());
            drop(self.transfers.remove(complete.ok_or(DropReason::Overrun)?));
        }
        let ah = match request_ah {
            Some(ah) => ah,
            None => MadAh::deferred(&self.registration.agent, &wc.peer()?)?,
        };
        let transfer = RmppRecord {
            txn,
            src_qp: wc.src_qp(),
            deadline: self.now() + Millis::from(TIMEOUTS.reassembly.msecs()),
            ah,
            receiver: RmppReceiver::new(wc.mad, offset),
            mad: Some(mad),
            response: None,
            furthest: 0,
        };
        let transfer = KBox::new(transfer, GFP_KERNEL).map_err(Error::from)?;
        let pushed = self.transfers.push_within_capacity(transfer);
        pushed.map_err(|_| DropReason::Overrun)?;
        Ok(self.transfers.len() - 1)
    }

    /// Counts the requests that are in reassembly, and the large ones that wait for the handler.
    fn rmpp_requests(&self) -> usize {
        let partial = |it: &&KBox<RmppRecord>| !it.txn.is_response && it.mad.is_some();
        let large = |(mad, _): &&(Mad, MadPeer)| mad.bytes().len() > MAD_BYTES;
        self.transfers.iter().filter(partial).count() + self.requests.iter().filter(large).count()
    }

    /// Receives an RMPP DATA packet.
    fn recv_segment(
        &mut self,
        txn: Transaction,
        segment: RmppSegment,
        data_offset: usize,
        wc: &RecvWc<'_>,
    ) -> RecvResult {
        // Do not acknowledge a request that could then not be delivered.
        if !txn.is_response && self.requests.len() >= MAX_REQUESTS {
            return Err(DropReason::Overrun);
        }
        let is_ours = |it: &KBox<RmppRecord>| it.txn == txn && it.src_qp == wc.src_qp();
        // A retry can bring a second response, which must not be joined to a part of the first.
        let restarts = txn.is_response && segment.number == 1;
        let mut partial = self.transfers.iter_mut().filter(|it| it.mad.is_some());
        if let Some(old) = partial.find(|it| restarts && is_ours(it)) {
            old.receiver = RmppReceiver::new(wc.mad, data_offset);
        }
        let index = match self.transfers.iter().position(is_ours) {
            Some(index) => index,
            None if segment.number == 1 => self.add_transfer(txn, data_offset, wc)?,
            None => return Err(DropReason::Unsolicited),
        };
        let now = self.now();
        let transfer = &mut **self.transfers.get_mut(index).ok_or(ENOENT)?;
        let receiver = &mut transfer.receiver;
        let result = match &mut transfer.mad {
            Some(mad) => receiver.process_segment(segment, wc.mad, mad, self.attr.max_size),
            None => Ok(SegmentResult::Duplicate),
        };
        let result = match result {
            Ok(result) => result,
            Err(status) => return Err(self.reject_transfer(index, txn, status)),
        };
        if !matches!(result, SegmentResult::OutOfOrder | SegmentResult::Stored) {
            transfer.ah.post_untracked(&receiver.ack());
        }
        let deadline = now + Millis::from(TIMEOUTS.reassembly.msecs());
        if transfer.mad.is_none() {
            // The sender is retrying. Keep the record, so that nothing is delivered twice.
            transfer.deadline = deadline;
            let is_first_or_last = segment.number == 1 || segment.is_last;
            if let Some(response) = transfer.response.filter(|_| is_first_or_last) {
                transfer.ah.post_untracked(&response);
            }
        }
        if matches!(result, SegmentResult::OutOfOrder | SegmentResult::Duplicate) {
            return Ok(());
        }
        transfer.deadline = deadline;
        let is_progress = segment.number > transfer.furthest;
        transfer.furthest = transfer.furthest.max(segment.number);
        let from = transfer.ah.peer;
        if let Some(mad) = transfer.mad.take_if(|_| result == SegmentResult::Complete) {
            self.deliver(txn, mad, from)?;
        } else if txn.is_response && is_progress {
            self.request_of(txn)?.reset_retries(now);
        } else if txn.is_response {
            self.request_of(txn)?.reset_timeout(now);
        }
        Ok(())
    }

    /// Ends the transfer at `index` after a bad segment. If it is a response, its request fails.
    fn reject_transfer(&mut self, index: usize, txn: Transaction, why: RmppStatus) -> DropReason {
        if let Ok(transfer) = self.transfers.remove(index) {
            transfer.abort(why);
        }
        let (error, reason) = match why {
            RmppStatus::NoResources => (EMSGSIZE, DropReason::Oversized),
            _ => (EPROTO, DropReason::Malformed),
        };
        if let Ok(request) = self.request_of(txn) {
            request.finish(Err(error));
        }
        reason
    }

    /// Saves a copy of a single response in the record of its request, if that came by RMPP.
    pub(super) fn save_response(&mut self, response: &SendRecord) {
        let qpn = response.params.ah.peer.queue;
        let mut transfers = self.transfers.iter_mut();
        if let Some(request) = transfers.find(|it| it.is_answered_by(response.txn, qpn)) {
            request.response = response.single_packet();
        }
    }

    /// Records that the handler's reply was refused or has failed.
    ///
    /// Unless a copy was saved, the request is forgotten, so that a retry reaches the handler.
    pub(crate) fn reply_failed(&mut self, tid: u64, to: &MadPeer) {
        self.counters.unanswered += 1;
        let txn = Transaction {
            tid,
            remote: self.registration.agent.addr_of(to),
            is_response: true,
        };
        self.transfers
            .retain(|it| it.response.is_some() || !it.is_answered_by(txn, to.queue));
    }

    /// Stops the reassembly of responses whose requests have ended.
    pub(crate) fn stop_orphaned_responses(&mut self) {
        self.drop_transfers(Some(RmppStatus::NoResources), |transfer, sends| {
            let request = transfer.txn.reversed();
            let awaits = |send: &KBox<SendRecord>| send.awaits_response() && send.txn == request;
            transfer.txn.is_response && transfer.mad.is_some() && !sends.iter().any(awaits)
        });
    }

    /// Drops the transfers for which `matches` is true, and returns whether there were any.
    ///
    /// With a `status`, the senders of incomplete transfers get a STOP or an ABORT.
    pub(super) fn drop_transfers(
        &mut self,
        status: Option<RmppStatus>,
        matches: impl Fn(&RmppRecord, &[KBox<SendRecord>]) -> bool,
    ) -> bool {
        let before = self.transfers.len();
        self.transfers.retain(|transfer| {
            let matched = matches(transfer, &self.sends);
            if matched && transfer.mad.is_some() {
                self.counters.abandoned += 1;
                if let Some(status) = status {
                    transfer.abort(status);
                }
            }
            !matched
        });
        self.transfers.len() < before
    }
}
