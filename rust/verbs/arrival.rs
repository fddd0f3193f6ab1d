// SPDX-License-Identifier: GPL-2.0

//! What a work completion says of a received datagram.

use super::wr::WorkCompletion;
use crate::bindings;
use kernel::prelude::*;

/// What RoCE needs beside the GRH to find the local address that a datagram was sent to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Framing {
    vlan: Option<u16>,
    /// An `rdma_network_type`.
    network: Option<u8>,
}

/// Where a datagram came from.
pub(crate) struct Arrival {
    pub(crate) qpn: u32,
    pub(crate) lid: u32,
    pub(crate) pkey_index: u16,
    pub(crate) service_level: u8,
    pub(crate) path_bits: u8,
    pub(crate) has_grh: bool,
    pub(crate) framing: Framing,
}

impl Arrival {
    /// A completion with all that the core reads to find the way back.
    pub(super) fn to_raw(&self) -> bindings::ib_wc {
        let Framing { vlan, network } = self.framing;
        let flag =
            |present: bool, flag: bindings::ib_wc_flags| c_int::from(present) * flag as c_int;
        bindings::ib_wc {
            slid: self.lid,
            sl: self.service_level,
            dlid_path_bits: self.path_bits,
            vlan_id: vlan.unwrap_or(0),
            network_hdr_type: network.unwrap_or(0),
            wc_flags: flag(self.has_grh, bindings::IB_WC_GRH)
                | flag(vlan.is_some(), bindings::IB_WC_WITH_VLAN)
                | flag(network.is_some(), bindings::IB_WC_WITH_NETWORK_HDR_TYPE),
            ..pin_init::zeroed()
        }
    }
}

impl WorkCompletion {
    /// `None` unless this is a successful receive.
    pub(crate) fn arrival(&self) -> Option<Arrival> {
        let wc = &self.0;
        let received =
            wc.status == bindings::IB_WC_SUCCESS && wc.opcode & bindings::IB_WC_RECV != 0;
        let has = |flag: bindings::ib_wc_flags| wc.wc_flags & flag as c_int != 0;
        received.then_some(Arrival {
            qpn: wc.src_qp,
            lid: wc.slid,
            pkey_index: wc.pkey_index,
            service_level: wc.sl,
            path_bits: wc.dlid_path_bits,
            has_grh: has(bindings::IB_WC_GRH),
            framing: Framing {
                vlan: has(bindings::IB_WC_WITH_VLAN).then_some(wc.vlan_id),
                network: has(bindings::IB_WC_WITH_NETWORK_HDR_TYPE).then_some(wc.network_hdr_type),
            },
        })
    }
}
