// SPDX-License-Identifier: GPL-2.0

//! The Reliable Multi-Packet Protocol (RMPP): its packets, and the state at each end.
//!
//! [`RmppPacket::parse`] checks a received packet, [`RmppSender`] splits a MAD into segments, and
//! [`RmppReceiver`] reassembles them. Nothing here does I/O or keeps time: the agent does both.

mod receiver;
mod sender;

pub(super) use receiver::{RmppReceiver, SegmentResult};
pub(super) use sender::{AckResult, RmppSender};

use super::{
    copy_prefix,
    header::{MadHeader, RmppHeader},
    zero_padded,
};
use crate::verbs::{MadBytes, MAD_BYTES, METHOD_RESP};

/// Where the RMPP header ends. Payload lengths count from here, in every segment.
const PAYLOAD_START: usize = size_of::<MadHeader>() + size_of::<RmppHeader>();
const PAYLOAD_BYTES: usize = MAD_BYTES - PAYLOAD_START;
const MAX_HEADER_BYTES: usize = 64;

const VERSION: u8 = 1;
const NO_RESPONSE_TIME: u8 = 0x1f;

// Flags.
const ACTIVE: u8 = 1;
const FIRST: u8 = 2;
const LAST: u8 = 4;

// Packet types.
const DATA: u8 = 1;
const ACK: u8 = 2;
const STOP: u8 = 3;
const ABORT: u8 = 4;

/// The status of a STOP or ABORT packet: why a transfer ends early.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RmppStatus {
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

/// The RMPP header of a DATA packet.
#[derive(Clone, Copy)]
pub(crate) struct RmppSegment {
    /// Counts from 1.
    pub(super) number: u32,
    pub(super) is_last: bool,
    payload_len: u32,
}

#[derive(Clone, Copy)]
pub(super) enum RmppPacket {
    Data(RmppSegment),
    /// The last segment received in order, and the last one that may be sent.
    Ack(u32, u32),
    StopOrAbort,
    Malformed(RmppStatus),
}

impl RmppPacket {
    /// Parses `mad`, whose class has RMPP. Returns `None` if its active flag is clear.
    pub(super) fn parse(mad: &[u8]) -> Option<Self> {
        let header = RmppHeader::of(mad).ok()?;
        let (flags, number, word) = (header.flags(), header.segment(), header.length_or_window());
        (flags & ACTIVE != 0).then_some(match header.packet_type() {
            _ if header.version() != VERSION => Self::Malformed(RmppStatus::BadVersion),
            STOP | ABORT => Self::StopOrAbort,
            DATA | ACK if header.status() != 0 => Self::Malformed(RmppStatus::BadStatus),
            DATA if number == 0 || (number == 1) != (flags & FIRST != 0) => {
                Self::Malformed(RmppStatus::BadFirst)
            }
            DATA => Self::Data(RmppSegment {
                number,
                is_last: flags & LAST != 0,
                payload_len: word,
            }),
            ACK if word < number => Self::Malformed(RmppStatus::WindowTooSmall),
            ACK => Self::Ack(number, word),
            _ => Self::Malformed(RmppStatus::BadType),
        })
    }
}

/// Zeroes the RMPP header of `mad`.
fn clear_header(mad: &mut [u8]) {
    if let Some(header) = mad.get_mut(size_of::<MadHeader>()..PAYLOAD_START) {
        header.fill(0);
    }
}

/// The MAD and class headers that every packet of a transfer repeats before its data.
///
/// # Invariants
///
/// `len` is from `PAYLOAD_START` to `MAX_HEADER_BYTES`.
#[derive(Clone, Copy)]
pub(crate) struct HeaderTemplate {
    bytes: [u8; MAX_HEADER_BYTES],
    len: usize,
}

impl HeaderTemplate {
    /// Takes the first `len` bytes of `mad`.
    fn new(mad: &[u8], len: usize) -> Self {
        let len = len.clamp(PAYLOAD_START, MAX_HEADER_BYTES);
        let mut bytes = [0; MAX_HEADER_BYTES];
        copy_prefix(&mut bytes[..len], mad);
        clear_header(&mut bytes);
        Self { bytes, len }
    }

    /// Returns the headers for the packets that the receiver sends back.
    fn reversed(mut self) -> Self {
        if let Ok(header) = MadHeader::of_mut(&mut self.bytes) {
            header.set_method(header.method() ^ METHOD_RESP);
        }
        self
    }

    /// Returns the length of the data in a full segment.
    fn data_len(&self) -> usize {
        MAD_BYTES - self.len
    }

    /// Returns the length of the class header, which counts as payload in every segment.
    fn class_header_len(&self) -> usize {
        self.len - PAYLOAD_START
    }

    fn packet(&self, packet_type: u8, flags: u8, status: u8, number: u32, word: u32) -> MadBytes {
        let mut packet = zero_padded(&self.bytes);
        if let Ok(header) = RmppHeader::of_mut(&mut packet) {
            header
                .set_version(VERSION)
                .set_packet_type(packet_type)
                .set_response_time(NO_RESPONSE_TIME)
                .set_flags(ACTIVE | flags)
                .set_status(status)
                .set_segment(number)
                .set_length_or_window(word);
        }
        packet
    }

    pub(super) fn ack(&self, number: u32, window: u32) -> MadBytes {
        self.packet(ACK, 0, 0, number, window)
    }

    pub(super) fn stop_or_abort(&self, status: RmppStatus) -> MadBytes {
        match status {
            RmppStatus::NoResources => self.packet(STOP, 0, status as u8, 0, 0),
            _ => self.packet(ABORT, 0, status as u8, 0, 0),
        }
    }
}
