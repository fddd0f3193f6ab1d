// SPDX-License-Identifier: GPL-2.0

//! The receiving end of an RMPP transfer. It accepts segments only in order.

use super::{clear_header, HeaderTemplate, RmppSegment, RmppStatus, PAYLOAD_BYTES};
use crate::{
    mad::{copy_prefix, element::Mad},
    verbs::MadBytes,
};

/// The segments between ACKs: a sixteenth of `ib_mad`'s default receive queue.
const WINDOW: u32 = 32;

/// What became of a segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SegmentResult {
    /// An earlier one is missing, so the sender will repeat both.
    OutOfOrder,
    Duplicate,
    Stored,
    /// It was stored, and the sender waits for an ACK.
    WindowFull,
    Complete,
}

pub(crate) struct RmppReceiver {
    /// For the packets that this end sends.
    pub(crate) headers: HeaderTemplate,
    received: u32,
    /// The last segment that the sender may send.
    window: u32,
    /// The size of the reassembled MAD, if the first segment stated it.
    declared_size: Option<usize>,
}

impl RmppReceiver {
    pub(crate) fn new(first: &MadBytes, data_offset: usize) -> Self {
        Self {
            headers: HeaderTemplate::new(first, data_offset).reversed(),
            received: 0,
            window: 1,
            declared_size: None,
        }
    }

    /// Appends the data in `packet` to `mad`, which never grows beyond `max_size`. Sleeps.
    pub(crate) fn process_segment(
        &mut self,
        segment: RmppSegment,
        packet: &MadBytes,
        mad: &mut Mad,
        max_size: usize,
    ) -> Result<SegmentResult, RmppStatus> {
        if segment.number <= self.received {
            return Ok(SegmentResult::Duplicate);
        }
        if segment.number - 1 != self.received {
            return Ok(SegmentResult::OutOfOrder);
        }
        let headers = &self.headers;
        let payload_len = segment.payload_len as usize;
        let mut data = packet.get(headers.len..).unwrap_or(&[]);
        if segment.is_last {
            let len = payload_len.checked_sub(headers.class_header_len());
            let last = len.and_then(|len| data.get(..len));
            data = last.ok_or(RmppStatus::BadLength)?;
        } else if segment.number == 1 && payload_len != 0 {
            let overhead = payload_len.div_ceil(PAYLOAD_BYTES) * headers.class_header_len();
            let total = payload_len.checked_sub(overhead);
            let total = total.ok_or(RmppStatus::BadLength)?;
            self.declared_size = Some(total.saturating_add(headers.len));
        }

        // The segments so far fitted in `max_size`, so this does not overflow.
        let start = headers.len + self.received as usize * headers.data_len();
        let end = start + data.len();
        let size = self.declared_size.unwrap_or(end);
        if end > size || (segment.is_last && end != size) {
            return Err(RmppStatus::BadLength);
        }
        if size > max_size {
            return Err(RmppStatus::NoResources);
        }
        // Without a declared size, grow by doubling, and trim at the last segment.
        let old_size = mad.bytes().len();
        let new_size = match self.declared_size {
            None if !segment.is_last && end <= old_size => old_size,
            None if !segment.is_last => (end * 2).min(max_size),
            _ => size,
        };
        if new_size != old_size {
            mad.resize(new_size).map_err(|_| RmppStatus::NoResources)?;
        }
        if segment.number == 1 {
            copy_prefix(mad.bytes_mut(), packet);
            clear_header(mad.bytes_mut());
        } else {
            copy_prefix(mad.bytes_mut().get_mut(start..).unwrap_or(&mut []), data);
        }

        self.received = segment.number;
        Ok(if segment.is_last {
            SegmentResult::Complete
        } else if self.received == self.window {
            self.window += WINDOW;
            SegmentResult::WindowFull
        } else {
            SegmentResult::Stored
        })
    }

    pub(crate) fn ack(&self) -> MadBytes {
        self.headers.ack(self.received, self.window)
    }
}
