// SPDX-License-Identifier: GPL-2.0

//! The sending end of a transfer.

use super::{copy, Fault, Headers, DATA, FIRST, LAST};
use crate::verbs::mad::Frame;

/// What an ACK covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Acked {
    NothingNew,
    NewSegments,
    /// More segments of a transfer that was complete once, and has been started again.
    RepeatedSegments,
}

/// # Invariants
///
/// `acked` and `sent` are at most `total`, which is at least 1.
/// An element's largest size keeps all counts and lengths within 32 bits.
pub(crate) struct Sender {
    pub(crate) headers: Headers,
    total: u32,
    sent: u32,
    acked: u32,
    /// The last segment that the receiver has room for.
    window: u32,
    /// The transfer was complete once, and has been started again.
    restarted: bool,
}

impl Sender {
    pub(crate) fn new(mad: &[u8], header_bytes: usize) -> Self {
        let headers = Headers::of(mad, header_bytes);
        let data = mad.len().saturating_sub(headers.len);
        Self {
            headers,
            total: data.div_ceil(headers.room()).max(1) as u32,
            sent: 0,
            acked: 0,
            window: 1,
            restarted: false,
        }
    }

    /// The next segment of `mad` that the window allows, and whether it is the first and the last.
    pub(crate) fn next(&mut self, mad: &[u8]) -> Option<(Frame, bool, bool)> {
        if self.sent >= self.total.min(self.window) {
            return None;
        }
        let headers = &self.headers;
        let start = headers.len + self.sent as usize * headers.room();
        let rest = mad.get(start..).unwrap_or(&[]);
        self.sent += 1;
        let (first, last) = (self.sent == 1, self.sent == self.total);
        // The first and the last segment each state the payload from themselves to the end.
        let segments_left = (self.total - self.sent + 1) as usize;
        let length = match first || last {
            true => rest.len() + segments_left * headers.overhead(),
            false => 0,
        };
        let flags = if first { FIRST } else { 0 } | if last { LAST } else { 0 };
        let mut frame = headers.frame(DATA, flags, 0, self.sent, length as u32);
        copy(frame.get_mut(headers.len..)?, rest);
        Some((frame, first, last))
    }

    pub(crate) fn ack(&mut self, number: u32, window: u32) -> Result<Acked, Fault> {
        // A receiver that still has the transfer answers a restart with its last segment.
        if number > self.total || (number > self.window && !self.restarted) {
            return Err(Fault::SegmentTooBig);
        }
        let acked = match (number > self.acked, self.restarted) {
            (false, _) => Acked::NothingNew,
            (true, false) => Acked::NewSegments,
            (true, true) => Acked::RepeatedSegments,
        };
        self.acked = self.acked.max(number);
        self.sent = self.sent.max(number);
        self.window = self.window.max(window);
        Ok(acked)
    }

    /// Goes back to the first segment without an ACK.
    ///
    /// If all have had one, the transfer starts again: the receiver may have forgotten it, and
    /// takes a new one only from its first segment.
    pub(crate) fn rewind(&mut self) {
        self.restarted |= self.is_done();
        if self.restarted {
            (self.acked, self.window) = (0, 1);
        }
        self.sent = self.acked;
    }

    pub(crate) fn is_done(&self) -> bool {
        self.acked == self.total
    }
}
