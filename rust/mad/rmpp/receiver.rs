// SPDX-License-Identifier: GPL-2.0

//! The receiving end of a transfer. It takes segments only in order.

use super::{clear_header, copy, Fault, Headers, Segment, PAYLOAD_BYTES};
use crate::{mad::element::Mad, verbs::mad::Frame};

/// The segments between ACKs: a sixteenth of the receive queue that `ib_mad` has by default.
const WINDOW: u32 = 32;

/// What a segment did.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    /// One before it is missing, so the sender will repeat both.
    Early,
    Repeated,
    Stored,
    WindowFull,
    Complete,
}

pub(crate) struct Receiver {
    /// Those of the packets that this end sends.
    headers: Headers,
    received: u32,
    window: u32,
    /// The size of the whole, if the first segment stated it.
    declared: Option<usize>,
}

impl Receiver {
    pub(crate) fn new(first: &Frame, header_bytes: usize) -> Self {
        Self {
            headers: Headers::of(first, header_bytes).reversed(),
            received: 0,
            window: 1,
            declared: None,
        }
    }

    /// Adds a segment to `mad`, which never grows beyond `max_size`. Sleeps.
    pub(crate) fn accept(
        &mut self,
        segment: Segment,
        frame: &Frame,
        mad: &mut Mad,
        max_size: usize,
    ) -> Result<Progress, Fault> {
        if segment.number <= self.received {
            return Ok(Progress::Repeated);
        }
        if segment.number - 1 != self.received {
            return Ok(Progress::Early);
        }
        let (header_bytes, length) = (self.headers.len, segment.length as usize);
        let mut data = frame.get(header_bytes..).unwrap_or(&[]);
        if segment.last {
            let len = length.checked_sub(self.headers.overhead());
            data = len
                .and_then(|len| data.get(..len))
                .ok_or(Fault::BadLength)?;
        } else if segment.number == 1 && length != 0 {
            let overhead = length.div_ceil(PAYLOAD_BYTES) * self.headers.overhead();
            let data_bytes = length.checked_sub(overhead).ok_or(Fault::BadLength)?;
            self.declared = Some(data_bytes.saturating_add(header_bytes));
        }

        // The segments so far fitted in `max_size`, so this does not overflow.
        let start = header_bytes + self.received as usize * self.headers.room();
        let end = start + data.len();
        let size = self.declared.unwrap_or(end);
        if end > size || (segment.last && end != size) {
            return Err(Fault::BadLength);
        }
        if size > max_size {
            return Err(Fault::NoResources);
        }
        let held = mad.bytes().len();
        let wanted = match self.declared {
            None if !segment.last && end <= held => held,
            None if !segment.last => (end * 2).min(max_size),
            _ => size,
        };
        if wanted != held {
            mad.resize(wanted).map_err(|_| Fault::NoResources)?;
        }
        if segment.number == 1 {
            copy(mad.bytes_mut(), frame);
            clear_header(mad.bytes_mut());
        } else {
            copy(mad.bytes_mut().get_mut(start..).unwrap_or(&mut []), data);
        }

        self.received = segment.number;
        Ok(if segment.last {
            Progress::Complete
        } else if self.received == self.window {
            self.window += WINDOW;
            Progress::WindowFull
        } else {
            Progress::Stored
        })
    }

    pub(crate) fn ack(&self) -> Frame {
        self.headers.ack(self.received, self.window)
    }

    pub(crate) fn end(&self, fault: Fault) -> Frame {
        self.headers.end(fault)
    }
}
