// SPDX-License-Identifier: GPL-2.0

//! An agent's state, and the part of the protocol that sends and timers drive. It calls no ULP.

use super::{
    class::is_response,
    incoming::Incoming,
    outgoing::{Flow, Order, Outgoing, Time, NEVER},
    Settings,
};
use crate::{
    mad::{
        element::Mad,
        header::MadHeader,
        key::PoolKeyInner,
        rmpp::{Fault, Packet, Sender, FRAME_BYTES},
    },
    sys::log::log_err,
    verbs::mad::{MadPeer, Registration},
};
use core::mem::MaybeUninit;
use kernel::{
    prelude::*,
    sync::Arc,
    time::{Instant, Monotonic},
};

/// The requests that may wait for the handler.
pub(super) const INBOX: usize = 256;

/// What `ibal/stats` shows.
#[derive(Clone, Copy, Default)]
pub(super) struct Counters {
    pub(super) sends: u64,
    pub(super) retries: u64,
    pub(super) timeouts: u64,
    pub(super) received: u64,
    pub(super) short: u64,
    pub(super) malformed: u64,
    pub(super) unsolicited: u64,
    pub(super) oversized: u64,
    pub(super) overruns: u64,
    pub(super) abandoned: u64,
    pub(super) unanswered: u64,
}

/// A send that can no longer be refused.
pub(super) struct Admitted {
    record: KBox<MaybeUninit<Outgoing>>,
    flow: Flow,
    rmpp: Option<Sender>,
}

/// Something to tell the ULP.
pub(super) enum News {
    Completed(KBox<Outgoing>),
    Request(Mad, MadPeer),
}

/// The fields drop in this order, which sleeps. The vectors never grow beyond their first capacity.
pub(super) struct Engine {
    pub(super) settings: Settings,
    pub(super) key: Arc<PoolKeyInner>,
    pub(super) counters: Counters,
    /// When the agent's timer is due.
    pub(super) alarm: Time,
    epoch: Instant<Monotonic>,
    last_id: u64,
    pub(super) inbox: KVec<(Mad, MadPeer)>,
    pub(super) sends: KVec<KBox<Outgoing>>,
    pub(super) transfers: KVec<KBox<Incoming>>,

    pub(super) registration: Registration,
}

impl Engine {
    pub(super) fn new(
        settings: Settings,
        key: Arc<PoolKeyInner>,
        registration: Registration,
    ) -> Result<KBox<Self>> {
        let engine = Self {
            settings,
            key,
            counters: Counters::default(),
            alarm: NEVER,
            epoch: Instant::now(),
            last_id: 0,
            inbox: KVec::with_capacity(
                if settings.class.methods == 0 {
                    0
                } else {
                    INBOX
                },
                GFP_KERNEL,
            )?,
            sends: KVec::with_capacity(settings.max_sends, GFP_KERNEL)?,
            transfers: KVec::with_capacity(settings.max_rmpp_records(), GFP_KERNEL)?,

            registration,
        };
        Ok(KBox::new(engine, GFP_KERNEL)?)
    }

    pub(super) fn now(&self) -> Time {
        self.epoch.elapsed().as_millis()
    }

    /// Starts the send that was just admitted, and returns its ID.
    pub(super) fn send(&mut self, admitted: Admitted, mad: Mad, order: Order) -> u64 {
        let Admitted { record, flow, rmpp } = admitted;
        self.last_id += 1;
        self.counters.sends += 1;
        let mut send = record.write(Outgoing::new(self.last_id, flow, order, mad, rmpp));
        send.attempt(self.now());
        if flow.is_response {
            self.keep_response(&send);
        }
        // There is a place for each record.
        let _ = self.sends.push_within_capacity(send);
        self.last_id
    }

    /// Checks a send, and fills in its headers.
    pub(super) fn admit(&self, mad: &mut [u8], order: &Order) -> Result<Admitted> {
        let refuse = |error, why: &str| Err(log_err!(error, "{}", why));
        let class = &self.settings.class;
        class.stamp(mad)?;
        let large = mad.len() > FRAME_BYTES;
        let rmpp = class.rmpp_header_bytes();
        let rmpp = rmpp.filter(|_| large || Packet::parse(mad).is_some());
        let header = MadHeader::of_mut(mad)?;
        let is_response = is_response(header);
        if large && rmpp.is_none() {
            return refuse(EMSGSIZE, "a MAD above 256 bytes needs a class with RMPP");
        }
        if order.wants_response() && is_response {
            return refuse(EINVAL, "a request has the method of a response");
        }
        if order.wants_response() && !order.route.can_listen() {
            let why = "ib_mad drops responses over IPv4: a request needs an IPv6 GID";
            return refuse(EAFNOSUPPORT, why);
        }
        if rmpp.is_some() && is_response && !class.serves(header.method()) {
            let why = "an RMPP response needs its agent to serve its method, which the ACKs have";
            return refuse(EINVAL, why);
        }
        if !is_response && (order.wants_response() || rmpp.is_some()) {
            let prefix = u64::from(self.registration.tid_prefix);
            header.set_transaction_id((prefix << 32) | u64::from(self.last_id as u32));
        }
        let flow = Flow {
            tid: header.transaction_id(),
            remote: order.route.source(),
            is_response,
        };
        let twin = |send: &KBox<Outgoing>| send.awaits_peer() && send.flow == flow;
        if rmpp.is_some() && self.sends.iter().any(twin) {
            return Err(EALREADY);
        }
        if self.sends.len() >= self.settings.max_sends {
            return Err(EAGAIN);
        }
        Ok(Admitted {
            record: KBox::new_uninit(GFP_KERNEL)?,
            flow,
            rmpp: rmpp.map(|header_bytes| Sender::new(mad, header_bytes)),
        })
    }

    pub(super) fn by_id(&mut self, id: u64) -> Option<&mut Outgoing> {
        let send = self.sends.iter_mut().find(|send| send.id == id);
        send.map(|send| &mut **send)
    }

    pub(super) fn cancel(&mut self, id: u64) -> Result {
        let send = self.by_id(id).filter(|send| send.is_open()).ok_or(ENOENT)?;
        send.fail(ECANCELED, Fault::Unspecified);
        Ok(())
    }

    pub(super) fn delay(&mut self, id: u64, msecs: u32) -> Result {
        let send = self.by_id(id).filter(|send| send.is_open()).ok_or(ENOENT)?;
        send.delay(msecs);
        Ok(())
    }

    /// One frame of the send `id` has completed.
    pub(super) fn sent(&mut self, id: u64, status: Result) {
        let now = self.now();
        let Some(send) = self.by_id(id) else { return };
        send.sent(status, now);
        // At once, since `ib_mad` drops the response until the retry is posted.
        if send.deadline < now {
            self.expire();
        }
    }

    /// Acts on the deadlines that have passed.
    pub(super) fn expire(&mut self) {
        let now = self.now();
        for send in self.sends.iter_mut().filter(|send| send.deadline < now) {
            match send.expire(now) {
                true => self.counters.retries += 1,
                false => self.counters.timeouts += 1,
            }
        }
        self.end_transfers(Some(Fault::TookTooLong), |transfer, _| {
            transfer.deadline < now
        });
    }

    pub(super) fn next_deadline(&self) -> Time {
        let sends = self.sends.iter().map(|send| send.deadline);
        let transfers = self.transfers.iter().map(|transfer| transfer.deadline);
        Iterator::chain(sends, transfers).min().unwrap_or(NEVER)
    }

    pub(super) fn has_news(&self) -> bool {
        !self.inbox.is_empty() || self.sends.iter().any(|send| send.is_complete())
    }

    /// Completions come first, since they free the records that answers need.
    pub(super) fn take_news(&mut self) -> Option<News> {
        let Some(index) = self.sends.iter().position(|send| send.is_complete()) else {
            return (self.inbox.remove(0).ok()).map(|(mad, from)| News::Request(mad, from));
        };
        let send = self.sends.remove(index).ok()?;
        if send.is_failed_reply() {
            self.unanswered(send.flow.tid, &send.route().peer);
        }
        Some(News::Completed(send))
    }

    /// Ends everything, and returns the sends, which are still to be completed.
    pub(super) fn close(&mut self) -> KVec<KBox<Outgoing>> {
        self.end_transfers(Some(Fault::NoResources), |_, _| true);
        for send in &mut self.sends {
            send.fail(ENODEV, Fault::Unspecified);
        }
        core::mem::take(&mut self.sends)
    }

    pub(super) fn report(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let counters = &self.counters;
        report("sends", counters.sends);
        report("retries", counters.retries);
        report("timeouts", counters.timeouts);
        report("received", counters.received);
        report("short", counters.short);
        report("malformed", counters.malformed);
        report("unsolicited", counters.unsolicited);
        report("oversized", counters.oversized);
        report("overruns", counters.overruns);
        report("abandoned", counters.abandoned);
        report("unanswered", counters.unanswered);
        report("send_records", self.sends.len() as u64);
        report("rmpp_records", self.transfers.len() as u64);
    }
}
