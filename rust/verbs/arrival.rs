// SPDX-License-Identifier: GPL-2.0

//! What a work completion says of a received datagram.

use super::wr::Completion;
use crate::bindings;
use kernel::prelude::*;

/// Where a datagram came from.
pub(crate) struct Arrival {
    pub(crate) qpn: u32,
    pub(crate) lid: u32,
    pub(crate) pkey_index: u16,
    pub(crate) service_level: u8,
    pub(crate) path_bits: u8,
    pub(crate) has_grh: bool,
}

impl Completion {
    /// `None` unless this is a successful receive.
    pub(crate) fn arrival(&self) -> Option<Arrival> {
        let wc = &self.0;
        let received =
            wc.status == bindings::IB_WC_SUCCESS && wc.opcode & bindings::IB_WC_RECV != 0;
        received.then_some(Arrival {
            qpn: wc.src_qp,
            lid: wc.slid,
            pkey_index: wc.pkey_index,
            service_level: wc.sl,
            path_bits: wc.dlid_path_bits,
            has_grh: wc.wc_flags & bindings::IB_WC_GRH as c_int != 0,
        })
    }
}
