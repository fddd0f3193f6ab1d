// SPDX-License-Identifier: GPL-2.0

//! An agent's protocol state, and how sends and timeouts change it. `recv` has the receive path.
//!
//! Everything here runs under the agent's mutex, may sleep, and never calls the ULP. What the ULP
//! must be told waits until [`AgentEngine::take_event`] collects it.

mod recv;

use super::{
    send::{Millis, SendParams, SendRecord, Transaction, NEVER},
    AgentAttr,
};
use crate::{
    mad::{
        element::Mad,
        header::{MadHeader, VendorHeader},
        key::PoolKeyInner,
        rmpp::{RmppPacket, RmppSender, RmppStatus},
    },
    sys::log_err,
    verbs::{MadPeer, MadRegistration, BASE_VERSION, MAD_BYTES},
};
use core::mem::MaybeUninit;
use kernel::{
    prelude::*,
    sync::Arc,
    time::{Instant, Monotonic},
};
use recv::{RmppRecord, DROP_REASONS};

/// How many received requests may wait for the handler.
const MAX_REQUESTS: usize = 256;

/// What `ibal/stats` shows.
#[derive(Default)]
struct AgentCounters {
    sends: u64,
    retries: u64,
    busy: u64,
    timeouts: u64,
    received: u64,
    dropped: [u64; DROP_REASONS.len()],
    abandoned: u64,
    unanswered: u64,
}

/// A send that has passed every check, so that starting it cannot fail.
pub(super) struct PreparedSend {
    record: KBox<MaybeUninit<SendRecord>>,
    txn: Transaction,
    rmpp: Option<RmppSender>,
}

/// A reason to call the ULP.
pub(super) enum AgentEvent {
    SendDone(KBox<SendRecord>),
    Request(Mad, MadPeer),
}

/// The protocol state of one agent. Dropping it sleeps.
///
/// Each vector is allocated for its limit, and never grows.
pub(super) struct AgentEngine {
    attr: AgentAttr,
    key: Arc<PoolKeyInner>,
    counters: AgentCounters,
    /// When the agent's `timeout_work` is due.
    pub(super) next_timeout: Millis,
    epoch: Instant<Monotonic>,
    last_id: u64,
    /// Received requests that wait for the handler, oldest first.
    requests: KVec<(Mad, MadPeer)>,
    sends: KVec<KBox<SendRecord>>,
    transfers: KVec<KBox<RmppRecord>>,
    /// Must be last: its drop waits for the address handles in the records above.
    pub(super) registration: MadRegistration,
}

impl AgentEngine {
    pub(super) fn new(
        attr: AgentAttr,
        key: Arc<PoolKeyInner>,
        registration: MadRegistration,
    ) -> Result<KBox<Self>> {
        let is_server = attr.class.methods != 0;
        let engine = Self {
            attr,
            key,
            counters: AgentCounters::default(),
            next_timeout: NEVER,
            epoch: Instant::now(),
            last_id: 0,
            requests: KVec::with_capacity(if is_server { MAX_REQUESTS } else { 0 }, GFP_KERNEL)?,
            sends: KVec::with_capacity(attr.max_sends, GFP_KERNEL)?,
            transfers: KVec::with_capacity(attr.max_rmpp_records(), GFP_KERNEL)?,
            registration,
        };
        Ok(KBox::new(engine, GFP_KERNEL)?)
    }

    pub(super) fn now(&self) -> Millis {
        self.epoch.elapsed().as_millis()
    }

    /// Checks a send, fills in its headers, and allocates its record.
    pub(super) fn prepare_send(&self, mad: &mut [u8], params: &SendParams) -> Result<PreparedSend> {
        let refuse = |error, why: &str| Err(log_err!(error, "{}", why));
        let class = &self.attr.class;
        let data_offset = class.rmpp_data_offset();
        if mad.len() < data_offset.unwrap_or(size_of::<MadHeader>()) {
            return refuse(EINVAL, "a MAD is shorter than its headers");
        }
        if class.has_oui() {
            VendorHeader::of_mut(mad)?.set_oui(class.oui);
        }
        let is_large = mad.len() > MAD_BYTES;
        let rmpp = data_offset.filter(|_| is_large || RmppPacket::parse(mad).is_some());
        let header = MadHeader::of_mut(mad)?
            .set_base_version(BASE_VERSION)
            .set_class(class.number)
            .set_class_version(class.version);
        let is_response = header.is_response();
        if is_large && rmpp.is_none() {
            return refuse(EMSGSIZE, "a MAD above 256 bytes needs a class with RMPP");
        }
        if params.is_request() && is_response {
            return refuse(EINVAL, "a request has the method of a response");
        }
        if params.is_request() {
            params.ah.check_can_request()?;
        }
        if rmpp.is_some() && is_response && !class.serves(header.method()) {
            let why = "an RMPP response needs its agent to serve its method, which the ACKs have";
            return refuse(EINVAL, why);
        }
        if !is_response && (params.is_request() || rmpp.is_some()) {
            header.set_transaction_id(self.registration.tid(self.last_id));
        }
        let txn = Transaction {
            tid: header.transaction_id(),
            remote: self.registration.agent.addr_of(&params.ah.peer),
            is_response,
        };
        let is_duplicate = |send: &KBox<SendRecord>| send.awaits_peer() && send.txn == txn;
        if rmpp.is_some() && self.sends.iter().any(is_duplicate) {
            return Err(EALREADY);
        }
        if self.sends.len() >= self.attr.max_sends {
            return Err(EAGAIN);
        }
        Ok(PreparedSend {
            record: KBox::new_uninit(GFP_KERNEL)?,
            txn,
            rmpp: rmpp.map(|data_offset| RmppSender::new(mad, data_offset)),
        })
    }

    /// Starts a send that was prepared under the same hold of the mutex, and returns its ID.
    pub(super) fn start_send(&mut self, send: PreparedSend, mad: Mad, params: SendParams) -> u64 {
        let PreparedSend { record, txn, rmpp } = send;
        self.last_id += 1;
        self.counters.sends += 1;
        let mut send = record.write(SendRecord::new(self.last_id, txn, params, mad, rmpp));
        send.start_attempt(self.now());
        if txn.is_response {
            self.save_response(&send);
        }
        // `prepare_send` has checked that there is room.
        let _ = self.sends.push_within_capacity(send);
        self.last_id
    }

    pub(super) fn find_send(&mut self, id: u64) -> Option<&mut SendRecord> {
        Some(self.sends.iter_mut().find(|send| send.id == id)?)
    }

    /// Handles the completion of one packet of the send `id`.
    pub(super) fn send_done(&mut self, id: u64, status: Result) {
        let now = self.now();
        let Some(send) = self.find_send(id) else {
            return;
        };
        send.packet_done(status, now);
        // Retry at once: `ib_mad` drops the response until the request is posted again.
        if send.deadline < now {
            self.expire();
        }
    }

    /// Retries or fails the sends, and drops the transfers, whose deadlines have passed.
    pub(super) fn expire(&mut self) {
        let now = self.now();
        for send in self.sends.iter_mut().filter(|send| send.deadline < now) {
            if !send.can_retry() {
                send.abort(ETIMEDOUT, RmppStatus::TooManyRetries);
                self.counters.timeouts += 1;
                continue;
            }
            if send.is_paused() {
                // BUSY has ended that transaction, and a peer may remember how.
                send.renew_tid(self.registration.tid(self.last_id));
                self.last_id += 1;
            }
            send.retry(&self.registration.agent, now);
            self.counters.retries += 1;
        }
        self.drop_transfers(Some(RmppStatus::TookTooLong), |it, _| it.deadline < now);
    }

    pub(super) fn next_deadline(&self) -> Millis {
        let sends = self.sends.iter().map(|send| send.deadline);
        let transfers = self.transfers.iter().map(|transfer| transfer.deadline);
        Iterator::chain(sends, transfers).min().unwrap_or(NEVER)
    }

    pub(super) fn has_event(&self) -> bool {
        !self.requests.is_empty() || self.sends.iter().any(|send| send.is_complete())
    }

    /// Takes the next event. Completed sends come first, to make room for replies.
    pub(super) fn take_event(&mut self) -> Option<AgentEvent> {
        let Some(index) = self.sends.iter().position(|send| send.is_complete()) else {
            let (mad, from) = self.requests.remove(0).ok()?;
            return Some(AgentEvent::Request(mad, from));
        };
        let send = self.sends.remove(index).ok()?;
        if send.is_failed_reply() {
            self.reply_failed(send.txn.tid, &send.params.ah.peer);
        }
        Some(AgentEvent::SendDone(send))
    }

    /// Ends every transfer and send, and returns the sends for the caller to complete.
    pub(super) fn abort_all(&mut self) -> KVec<KBox<SendRecord>> {
        self.drop_transfers(Some(RmppStatus::NoResources), |_, _| true);
        for send in &mut self.sends {
            send.abort(ENODEV, RmppStatus::Unspecified);
        }
        core::mem::take(&mut self.sends)
    }

    pub(super) fn report(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let counters = &self.counters;
        report("sends", counters.sends);
        report("retries", counters.retries);
        report("busy", counters.busy);
        report("timeouts", counters.timeouts);
        report("received", counters.received);
        for (name, count) in DROP_REASONS.iter().zip(counters.dropped) {
            report(name, count);
        }
        report("abandoned", counters.abandoned);
        report("unanswered", counters.unanswered);
        report("send_records", self.sends.len() as u64);
        report("rmpp_records", self.transfers.len() as u64);
    }
}
