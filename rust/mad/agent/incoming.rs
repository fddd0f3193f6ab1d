// SPDX-License-Identifier: GPL-2.0

//! The part of the protocol that received MADs drive, and the reassembly record.

use super::{
    class::is_response,
    engine::{Engine, INBOX},
    outgoing::{Flow, Outgoing, Time},
};
use crate::{
    mad::{
        element::Mad,
        header::MadHeader,
        rmpp::{self, Fault, Packet, Progress, Receiver, Segment, FRAME_BYTES},
    },
    sys::timeout::TIMEOUTS,
    verbs::mad::{Arrival, Frame, MadPeer, Route},
};
use kernel::{prelude::*, sync::Arc};

pub(super) struct Incoming {
    flow: Flow,
    queue: u32,
    pub(super) deadline: Time,
    route: Arc<Route>,
    receiver: Receiver,
    /// `None` once it is complete and handed on.
    mad: Option<Mad>,
    /// The single MAD that answered it, for the requester's retries.
    response: Option<Frame>,
}

impl Incoming {
    /// Whether this is the complete request that `response`, sent to the QP `queue`, answers.
    fn is_answered_by(&self, response: Flow, queue: u32) -> bool {
        self.mad.is_none() && self.flow == response.reversed() && self.queue == queue
    }
}

/// Why a MAD was dropped.
enum Dropped {
    Short,
    Malformed,
    Unsolicited,
    Oversized,
    /// For want of an element, a record, room in the inbox, or a way back.
    Overrun,
}

impl From<Error> for Dropped {
    fn from(_: Error) -> Self {
        Self::Overrun
    }
}

impl Engine {
    pub(super) fn receive(&mut self, arrival: &Arrival<'_>) {
        let now = self.now();
        if let Some(send) = arrival.answers.and_then(|id| self.by_id(id)) {
            send.heard(now);
        }
        if let Err(dropped) = self.dispatch(arrival) {
            *match dropped {
                Dropped::Short => &mut self.counters.short,
                Dropped::Malformed => &mut self.counters.malformed,
                Dropped::Unsolicited => &mut self.counters.unsolicited,
                Dropped::Oversized => &mut self.counters.oversized,
                Dropped::Overrun => &mut self.counters.overruns,
            } += 1;
        }
    }

    fn dispatch(&mut self, arrival: &Arrival<'_>) -> Result<(), Dropped> {
        if arrival.is_short() {
            return Err(Dropped::Short);
        }
        let (class, header) = (self.settings.class, MadHeader::of(arrival.frame)?);
        if !class.covers(header) {
            return Err(Dropped::Malformed);
        }
        let flow = Flow {
            tid: header.transaction_id(),
            remote: arrival.source(),
            is_response: is_response(header),
        };
        let Some((header_bytes, packet)) =
            (class.rmpp_header_bytes()).zip(Packet::parse(arrival.frame))
        else {
            return self.single(flow, arrival);
        };
        let same = |transfer: &Incoming, _: &[KBox<Outgoing>]| {
            transfer.flow == flow && transfer.queue == arrival.queue() && transfer.mad.is_some()
        };
        let now = self.now();
        match packet {
            Packet::Data(segment) => self.segment(flow, segment, header_bytes, arrival),
            Packet::Ack { number, window } => match self.answered_by(flow) {
                Some(send) => {
                    (send.acked(number, window, now).then_some(())).ok_or(Dropped::Malformed)
                }
                // The requester turns the transfer round before the response has started.
                None if number == 0 && !flow.is_response => Ok(()),
                None => Err(Dropped::Unsolicited),
            },
            Packet::End => {
                let ended = self.end_transfers(None, same);
                let send = self.answered_by(flow);
                let aborted = send.map(|send| send.finish(Err(ECONNABORTED)));
                aborted.or(ended.then_some(())).ok_or(Dropped::Unsolicited)
            }
            Packet::Malformed(fault) => {
                self.end_transfers(Some(fault), same);
                if let Some(send) = self.answered_by(flow) {
                    send.fail(EPROTO, fault);
                }
                Err(Dropped::Malformed)
            }
        }
    }

    /// The send that waits for packets of `flow`.
    fn answered_by(&mut self, flow: Flow) -> Option<&mut Outgoing> {
        let mut sends = self.sends.iter_mut().map(|send| &mut **send);
        sends.find(|send| send.awaits_peer() && send.flow == flow.reversed())
    }

    /// The request that `flow` is the response to.
    fn request_of(&mut self, flow: Flow) -> Result<&mut Outgoing, Dropped> {
        let send = self.answered_by(flow).filter(|send| send.awaits_response());
        send.ok_or(Dropped::Unsolicited)
    }

    /// An element with the addressing of `arrival`.
    fn element(&self, arrival: &Arrival<'_>) -> Result<Mad> {
        let mut mad = self.key.get()?;
        mad.complete(Some(arrival.completion))?;
        if mad.info().has_grh {
            *mad.grh_mut() = *arrival.grh;
        }
        Ok(mad)
    }

    fn single(&mut self, flow: Flow, arrival: &Arrival<'_>) -> Result<(), Dropped> {
        let known = match flow.is_response {
            true => Some(self.request_of(flow)?.route().peer),
            false if self.inbox.len() >= INBOX => return Err(Dropped::Overrun),
            false => None,
        };
        let mut mad = self.element(arrival)?;
        rmpp::copy(mad.bytes_mut(), arrival.frame);
        self.deliver(flow, mad, known.map_or_else(|| arrival.peer(), Ok)?)
    }

    fn deliver(&mut self, flow: Flow, mad: Mad, from: MadPeer) -> Result<(), Dropped> {
        if flow.is_response {
            self.request_of(flow)?.finish(Ok(Some(mad)));
        } else {
            let pushed = self.inbox.push_within_capacity((mad, from));
            pushed.map_err(|_| Dropped::Overrun)?;
        }
        self.counters.received += 1;
        Ok(())
    }

    /// Makes the record for a transfer that `arrival` starts, and returns its index.
    fn begin(
        &mut self,
        flow: Flow,
        header_bytes: usize,
        arrival: &Arrival<'_>,
    ) -> Result<usize, Dropped> {
        let known = if flow.is_response {
            Some(self.request_of(flow)?.route().clone())
        } else {
            let growing = |t: &&KBox<Incoming>| !t.flow.is_response && t.mad.is_some();
            let large = |(mad, _): &&(Mad, MadPeer)| mad.bytes().len() > FRAME_BYTES;
            let growing = self.transfers.iter().filter(growing).count();
            if growing + self.inbox.iter().filter(large).count() >= self.settings.max_transfers {
                return Err(Dropped::Overrun);
            }
            None
        };
        let mad = self.element(arrival)?;
        if self.transfers.len() >= self.settings.max_rmpp_records() {
            let complete = self.transfers.iter().position(|old| old.mad.is_none());
            drop(self.transfers.remove(complete.ok_or(Dropped::Overrun)?));
        }
        let record = KBox::new_uninit(GFP_KERNEL).map_err(Error::from)?;
        let route = match known {
            Some(route) => route,
            None => Route::deferred(&self.registration.wire, &arrival.peer()?)?,
        };
        let transfer = record.write(Incoming {
            flow,
            queue: arrival.queue(),
            deadline: self.now() + Time::from(TIMEOUTS.reassembly.msecs()),
            route,
            receiver: Receiver::new(arrival.frame, header_bytes),
            mad: Some(mad),
            response: None,
        });
        let (index, pushed) = (
            self.transfers.len(),
            self.transfers.push_within_capacity(transfer),
        );
        pushed.map(|()| index).map_err(|_| Dropped::Overrun)
    }

    fn segment(
        &mut self,
        flow: Flow,
        segment: Segment,
        header_bytes: usize,
        arrival: &Arrival<'_>,
    ) -> Result<(), Dropped> {
        // What gets its last ACK must also get delivered.
        if !flow.is_response && self.inbox.len() >= INBOX {
            return Err(Dropped::Overrun);
        }
        let same = |t: &KBox<Incoming>| t.flow == flow && t.queue == arrival.queue();
        let index = match self.transfers.iter().position(same) {
            Some(index) => index,
            None if segment.number == 1 => self.begin(flow, header_bytes, arrival)?,
            None => return Err(Dropped::Unsolicited),
        };
        let (now, max_size) = (self.now(), self.settings.max_size);
        let transfer = &mut **self.transfers.get_mut(index).ok_or(Dropped::Unsolicited)?;
        let progress = match &mut transfer.mad {
            Some(mad) => (transfer.receiver).accept(segment, arrival.frame, mad, max_size),
            None => Ok(Progress::Repeated),
        };
        let progress = match progress {
            Ok(progress) => progress,
            Err(fault) => return Err(self.reject(index, flow, fault)),
        };
        if !matches!(progress, Progress::Early | Progress::Stored) {
            transfer.route.notify(&transfer.receiver.ack());
        }
        let deadline = now + Time::from(TIMEOUTS.reassembly.msecs());
        if transfer.mad.is_none() {
            // While the requester retries, the record keeps the request from being delivered again.
            transfer.deadline = deadline;
            if let Some(response) = transfer.response.filter(|_| segment.is_first_or_last()) {
                transfer.route.notify(&response);
            }
        }
        if matches!(progress, Progress::Early | Progress::Repeated) {
            return Ok(());
        }
        transfer.deadline = deadline;
        let from = transfer.route.peer;
        match transfer.mad.take_if(|_| progress == Progress::Complete) {
            Some(mad) => self.deliver(flow, mad, from),
            None if flow.is_response => self.request_of(flow).map(|send| send.progressed(now)),
            None => Ok(()),
        }
    }

    /// Ends the transfer at `index` over a segment that it cannot take, and its request with it.
    fn reject(&mut self, index: usize, flow: Flow, fault: Fault) -> Dropped {
        if let Ok(transfer) = self.transfers.remove(index) {
            transfer.route.notify(&transfer.receiver.end(fault));
        }
        let (error, dropped) = match fault {
            Fault::NoResources => (EMSGSIZE, Dropped::Oversized),
            _ => (EPROTO, Dropped::Malformed),
        };
        if let Ok(request) = self.request_of(flow) {
            request.finish(Err(error));
        }
        dropped
    }

    /// Keeps a copy of a single response with its request, if that came by RMPP.
    pub(super) fn keep_response(&mut self, response: &Outgoing) {
        let (flow, queue) = (response.flow, response.route().peer.queue);
        let mut transfers = self.transfers.iter_mut();
        if let Some(request) = transfers.find(|it| it.is_answered_by(flow, queue)) {
            request.response = response.single_frame();
        }
    }

    /// The handler's reply was refused or has failed.
    ///
    /// Unless there is a copy, the request is forgotten, so that a retry reaches the handler.
    pub(super) fn unanswered(&mut self, tid: u64, to: &MadPeer) {
        self.counters.unanswered += 1;
        let flow = Flow {
            tid,
            remote: self.registration.wire.source_of(to),
            is_response: true,
        };
        (self.transfers).retain(|it| it.response.is_some() || !it.is_answered_by(flow, to.queue));
    }

    /// Drops the responses whose requests have ended.
    pub(super) fn end_orphans(&mut self) {
        self.end_transfers(Some(Fault::NoResources), |transfer, sends| {
            let request = transfer.flow.reversed();
            let wants = |send: &KBox<Outgoing>| send.awaits_response() && send.flow == request;
            transfer.flow.is_response && transfer.mad.is_some() && !sends.iter().any(wants)
        });
    }

    /// Drops the transfers that `ends` picks, and returns whether there were any. The senders of
    /// incomplete ones are told of `fault`.
    pub(super) fn end_transfers(
        &mut self,
        fault: Option<Fault>,
        ends: impl Fn(&Incoming, &[KBox<Outgoing>]) -> bool,
    ) -> bool {
        let before = self.transfers.len();
        self.transfers.retain(|transfer| {
            let ends = ends(transfer, &self.sends);
            if ends && transfer.mad.is_some() {
                self.counters.abandoned += 1;
                if let Some(fault) = fault {
                    transfer.route.notify(&transfer.receiver.end(fault));
                }
            }
            !ends
        });
        self.transfers.len() < before
    }
}
