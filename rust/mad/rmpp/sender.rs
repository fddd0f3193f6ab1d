// SPDX-License-Identifier: GPL-2.0

//! The sending end of an RMPP transfer.

use super::{HeaderTemplate, RmppStatus, DATA, FIRST, LAST};
use crate::{mad::copy_prefix, verbs::MadBytes};

/// Which segments an ACK has acknowledged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AckResult {
    NothingNew,
    NewSegments,
    /// More segments of a transfer that had completed, and was restarted.
    RepeatedSegments,
}

/// # Invariants
///
/// `acked` and `sent` are at most `total`, which is at least 1. `Mad::MAX_SIZE` keeps all counts
/// and lengths within 32 bits.
pub(crate) struct RmppSender {
    pub(crate) headers: HeaderTemplate,
    total: u32,
    sent: u32,
    acked: u32,
    /// The last segment that the receiver has room for.
    window: u32,
    /// The transfer had completed, and was restarted by [`RmppSender::rewind`].
    restarted: bool,
}

impl RmppSender {
    pub(crate) fn new(mad: &[u8], data_offset: usize) -> Self {
        let headers = HeaderTemplate::new(mad, data_offset);
        let data_len = mad.len().saturating_sub(headers.len);
        Self {
            headers,
            total: data_len.div_ceil(headers.data_len()).max(1) as u32,
            sent: 0,
            acked: 0,
            window: 1,
            restarted: false,
        }
    }

    /// Starts over as a new transfer, with the headers that `mad` has now.
    pub(crate) fn restart(&mut self, mad: &[u8]) {
        *self = Self::new(mad, self.headers.len);
    }

    /// Returns the next segment of `mad` within the window, whether it is the first, and whether it
    /// is the last.
    pub(crate) fn next_segment(&mut self, mad: &[u8]) -> Option<(MadBytes, bool, bool)> {
        if self.sent >= self.total.min(self.window) {
            return None;
        }
        let headers = &self.headers;
        let start = headers.len + self.sent as usize * headers.data_len();
        let rest = mad.get(start..).unwrap_or(&[]);
        // The first and the last segment each state the payload from themselves to the end.
        let left = rest.len() + (self.total - self.sent) as usize * headers.class_header_len();
        self.sent += 1;
        let (first, last) = (self.sent == 1, self.sent == self.total);
        let payload_len = if first || last { left as u32 } else { 0 };
        let flags = if first { FIRST } else { 0 } | if last { LAST } else { 0 };
        let mut packet = headers.packet(DATA, flags, 0, self.sent, payload_len);
        copy_prefix(packet.get_mut(headers.len..)?, rest);
        Some((packet, first, last))
    }

    pub(crate) fn process_ack(
        &mut self,
        number: u32,
        window: u32,
    ) -> Result<AckResult, RmppStatus> {
        // A receiver that still has the transfer answers a restart by acknowledging all of it.
        if number > self.total || (number > self.window && !self.restarted) {
            return Err(RmppStatus::SegmentTooBig);
        }
        let result = match (number > self.acked, self.restarted) {
            (false, _) => AckResult::NothingNew,
            (true, false) => AckResult::NewSegments,
            (true, true) => AckResult::RepeatedSegments,
        };
        self.acked = self.acked.max(number);
        self.sent = self.sent.max(number);
        self.window = self.window.max(window);
        Ok(result)
    }

    /// Goes back to the first unacknowledged segment.
    ///
    /// If all were acknowledged, the transfer restarts: the receiver may have forgotten it, and
    /// accepts a new transfer only from its first segment.
    pub(crate) fn rewind(&mut self) {
        self.restarted |= self.is_done();
        if self.restarted {
            self.acked = 0;
            self.window = 1;
        }
        self.sent = self.acked;
    }

    pub(crate) fn is_done(&self) -> bool {
        self.acked == self.total
    }
}
