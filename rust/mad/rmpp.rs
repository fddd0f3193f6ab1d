// SPDX-License-Identifier: GPL-2.0

//! The reliable multi-packet protocol: its packets, and the state at each end. No I/O, no timers.

mod receiver;
mod sender;

pub(super) use receiver::{Progress, Receiver};
pub(super) use sender::{Acked, Sender};

use super::header::{MadHeader, RmppHeader};
use crate::verbs::mad::Frame;

pub(super) const FRAME_BYTES: usize = size_of::<Frame>();
/// Where the RMPP header ends. Payload lengths count from here, in every segment.
const PAYLOAD_START: usize = size_of::<MadHeader>() + size_of::<RmppHeader>();
const PAYLOAD_BYTES: usize = FRAME_BYTES - PAYLOAD_START;

pub(super) const RESPONSE_BIT: u8 = 0x80;
const VERSION: u8 = 1;
const NO_RESPONSE_TIME: u8 = 0x1f;

const ACTIVE: u8 = 1;
const FIRST: u8 = 2;
const LAST: u8 = 4;

const DATA: u8 = 1;
const ACK: u8 = 2;
const STOP: u8 = 3;
const ABORT: u8 = 4;

/// Why a transfer ends early, as the status on the wire.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    NoResources = 1,
    TookTooLong = 118,
    BadLength = 119,
    BadFirst = 120,
    BadType = 121,
    WindowTooSmall = 122,
    SegmentTooBig = 123,
    BadStatus = 124,
    BadVersion = 125,
    TooManyRetries = 126,
    Unspecified = 127,
}

#[derive(Clone, Copy)]
pub(crate) struct Segment {
    /// From 1.
    pub(super) number: u32,
    last: bool,
    length: u32,
}

impl Segment {
    pub(super) fn is_first_or_last(&self) -> bool {
        self.number == 1 || self.last
    }
}

#[derive(Clone, Copy)]
pub(super) enum Packet {
    Data(Segment),
    Ack {
        number: u32,
        window: u32,
    },
    /// The peer has stopped or aborted the transfer.
    End,
    Malformed(Fault),
}

impl Packet {
    /// `None` if `mad`, which is of a class that has RMPP, does not use it.
    pub(super) fn parse(mad: &[u8]) -> Option<Self> {
        let header = RmppHeader::of(mad).ok()?;
        let (flags, number, word) = (header.flags(), header.segment(), header.length_or_window());
        (flags & ACTIVE != 0).then_some(match header.packet_type() {
            _ if header.version() != VERSION => Self::Malformed(Fault::BadVersion),
            STOP | ABORT => Self::End,
            DATA | ACK if header.status() != 0 => Self::Malformed(Fault::BadStatus),
            DATA if number == 0 || (number == 1) != (flags & FIRST != 0) => {
                Self::Malformed(Fault::BadFirst)
            }
            DATA => Self::Data(Segment {
                number,
                last: flags & LAST != 0,
                length: word,
            }),
            ACK if word < number => Self::Malformed(Fault::WindowTooSmall),
            ACK => Self::Ack {
                number,
                window: word,
            },
            _ => Self::Malformed(Fault::BadType),
        })
    }
}

/// Copies as much as both have room for.
pub(super) fn copy(to: &mut [u8], from: &[u8]) {
    let len = to.len().min(from.len());
    to[..len].copy_from_slice(&from[..len]);
}

/// Zeroes the RMPP header of `mad`.
pub(super) fn clear_header(mad: &mut [u8]) {
    if let Some(header) = mad.get_mut(size_of::<MadHeader>()..PAYLOAD_START) {
        header.fill(0);
    }
}

const MAX_HEADER_BYTES: usize = 64;

/// The headers that every packet of a transfer repeats, and that the data follows.
///
/// # Invariants
///
/// `len` is from `PAYLOAD_START` to `MAX_HEADER_BYTES`.
#[derive(Clone, Copy)]
pub(crate) struct Headers {
    bytes: [u8; MAX_HEADER_BYTES],
    len: usize,
}

impl Headers {
    /// The first `len` bytes of `mad`.
    pub(super) fn of(mad: &[u8], len: usize) -> Self {
        let len = len.clamp(PAYLOAD_START, MAX_HEADER_BYTES);
        let mut bytes = [0; MAX_HEADER_BYTES];
        copy(&mut bytes[..len], mad);
        clear_header(&mut bytes);
        Self { bytes, len }
    }

    /// The headers of packets that go against the data.
    pub(super) fn reversed(mut self) -> Self {
        if let Ok(header) = MadHeader::of_mut(&mut self.bytes) {
            header.set_method(header.method() ^ RESPONSE_BIT);
        }
        self
    }

    /// The data in a full segment.
    fn room(&self) -> usize {
        FRAME_BYTES - self.len
    }

    /// The part of each segment's payload that is the class's header.
    fn overhead(&self) -> usize {
        self.len - PAYLOAD_START
    }

    fn frame(&self, kind: u8, flags: u8, status: u8, number: u32, word: u32) -> Frame {
        let mut frame = [0; FRAME_BYTES];
        copy(&mut frame, &self.bytes);
        if let Ok(header) = RmppHeader::of_mut(&mut frame) {
            header
                .set_version(VERSION)
                .set_packet_type(kind)
                .set_response_time(NO_RESPONSE_TIME)
                .set_flags(ACTIVE | flags)
                .set_status(status)
                .set_segment(number)
                .set_length_or_window(word);
        }
        frame
    }

    pub(super) fn ack(&self, number: u32, window: u32) -> Frame {
        self.frame(ACK, 0, 0, number, window)
    }

    pub(super) fn end(&self, fault: Fault) -> Frame {
        let kind = match fault {
            Fault::NoResources => STOP,
            _ => ABORT,
        };
        self.frame(kind, 0, fault as u8, 0, 0)
    }
}
