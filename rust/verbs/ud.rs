// SPDX-License-Identifier: GPL-2.0

//! The source of a received datagram, copied from its `ib_wc` so that a reply can be addressed
//! later.

use crate::bindings;
use kernel::prelude::*;

/// What RoCE needs, besides the GRH, to find the local GID that a datagram was sent to.
#[derive(Clone, Copy, Default)]
pub(crate) struct RoceInfo {
    pub(super) vlan: Option<u16>,
    /// An `rdma_network_type`.
    pub(super) network: Option<u8>,
}

/// The address fields of a UD receive completion.
pub(crate) struct UdSource {
    pub(crate) qpn: u32,
    pub(crate) lid: u32,
    pub(crate) pkey_index: u16,
    pub(crate) service_level: u8,
    pub(crate) path_bits: u8,
    pub(crate) has_grh: bool,
    pub(crate) framing: RoceInfo,
}

impl UdSource {
    /// Rebuilds the fields of the completion that `ib_create_ah_from_wc` reads.
    pub(super) fn to_raw(&self) -> bindings::ib_wc {
        let RoceInfo { vlan, network } = self.framing;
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
