// SPDX-License-Identifier: GPL-2.0

//! An agent's receive handler, and the work completion that it passes on.
//!
//! Nothing here waits for the network, since the handler delays all agents of the port.

use super::{ah, MadBytes, MadPeer, PortAddr, RawMadAgent, GRH_BYTES, MAD_BYTES};
use crate::{
    bindings,
    verbs::{
        address::{Path, MAX_FLOW_LABEL},
        wr::WorkCompletion,
    },
};
use core::{
    net::{Ipv4Addr, Ipv6Addr},
    ptr::null_mut,
};
use kernel::{error::to_result, prelude::*};

/// The offset of the next-header field in a GRH or an IPv6 header.
const NEXT_HEADER: usize = 6;
const UDP: u8 = 17;
/// An IPv4 header takes the second half of the room for a GRH.
const IPV4_TOS: usize = 21;
/// The bits of an IP traffic class that routers set. A reply must not repeat them.
const ECN_BITS: u8 = 3;
/// What the RDMA core reports as the VLAN of untagged traffic.
const NO_VLAN: u16 = 0xffff;

/// A received MAD: a view of a `struct ib_mad_recv_wc`.
///
/// # Invariants
///
/// It exists only during the receive handler of `agent`, so the agent is registered.
pub(crate) struct RecvWc<'a> {
    pub(crate) mad: &'a MadBytes,
    pub(crate) grh: &'a [u8; GRH_BYTES],
    pub(crate) completion: &'a WorkCompletion,
    /// The send ID of the [`PendingRequest`](super::PendingRequest) that this MAD has ended.
    pub(crate) matched_send: Option<u64>,
    wc: &'a bindings::ib_wc,
    agent: &'a RawMadAgent,
}

impl RecvWc<'_> {
    pub(crate) fn is_short(&self) -> bool {
        (self.wc.byte_len as usize) < GRH_BYTES + MAD_BYTES
    }

    /// Returns whether the agent has a partition, and the MAD came in another.
    pub(crate) fn is_of_other_partition(&self) -> bool {
        let RawMadAgent { adapter, port, .. } = self.agent;
        let matches = |pkey| adapter.is_partition(*port, self.wc.pkey_index, pkey) == Ok(true);
        !self.agent.pkey.is_none_or(matches)
    }

    pub(crate) fn src_qp(&self) -> u32 {
        self.wc.src_qp
    }

    pub(crate) fn src_addr(&self) -> PortAddr {
        PortAddr::new(self.agent.is_roce, self.sgid(), self.wc.slid)
    }

    fn has(&self, flag: bindings::ib_wc_flags) -> bool {
        self.wc.wc_flags & flag as c_int != 0
    }

    /// Returns whether the network header is of type `network`, if the device reports that.
    fn network_is(&self, network: u32) -> Option<bool> {
        let reported = self.has(bindings::IB_WC_WITH_NETWORK_HDR_TYPE);
        reported.then_some(u32::from(self.wc.network_hdr_type) == network)
    }

    fn is_ipv4(&self) -> bool {
        if let Some(is_ipv4) = self.network_is(bindings::RDMA_NETWORK_IPV4) {
            return is_ipv4;
        }
        // SAFETY: `grh` has the 40 bytes of an `rdma_network_hdr`, and `ib_mad` has aligned it.
        let version = unsafe { bindings::ib_get_rdma_header_version(self.grh.as_ptr().cast()) };
        self.agent.is_roce && version == 4
    }

    fn sgid(&self) -> Option<Ipv6Addr> {
        if !self.has(bindings::IB_WC_GRH) {
            None
        } else if self.is_ipv4() {
            Some(Ipv4Addr::from(*self.grh[32..].first_chunk::<4>()?).to_ipv6_mapped())
        } else {
            Some(Ipv6Addr::from(*self.grh[8..].first_chunk::<16>()?))
        }
    }

    /// Returns the traffic class and the flow label.
    fn class_and_flow(&self) -> (u8, u32) {
        if !self.has(bindings::IB_WC_GRH) {
            (0, 0)
        } else if self.is_ipv4() {
            (self.grh[IPV4_TOS] & !ECN_BITS, 0)
        } else {
            let word = u32::from_be_bytes(core::array::from_fn(|index| self.grh[index]));
            let ecn = if self.agent.is_roce { ECN_BITS } else { 0 };
            ((word >> 20) as u8 & !ecn, word & MAX_FLOW_LABEL)
        }
    }

    /// Returns the index of the RoCE GID that the MAD was sent to.
    ///
    /// `ib_init_ah_attr_from_wc` finds it too, but then waits for the sender's MAC address.
    fn roce_gid_index(&self) -> Result<u8> {
        let (dgid, is_udp) = if self.is_ipv4() {
            let ip = self.grh.last_chunk::<4>().ok_or(EINVAL)?;
            (Ipv4Addr::from(*ip).to_ipv6_mapped().octets(), true)
        } else {
            let gid = self.grh.last_chunk::<16>().ok_or(EINVAL)?;
            let is_ipv6 = self.network_is(bindings::RDMA_NETWORK_IPV6);
            (*gid, is_ipv6.unwrap_or(self.grh[NEXT_HEADER] == UDP))
        };
        let gid_type = if is_udp {
            bindings::IB_GID_TYPE_ROCE_UDP_ENCAP
        } else {
            bindings::IB_GID_TYPE_ROCE
        };
        let is_tagged = self.has(bindings::IB_WC_WITH_VLAN);
        let vlan = if is_tagged { self.wc.vlan_id } else { NO_VLAN };
        let matches = |entry: *const bindings::ib_gid_attr| {
            // SAFETY: `with_gid_entry` holds `entry` during this call, and any bytes are a GID.
            if unsafe { ((*entry).gid.raw, (*entry).gid_type) } != (dgid, gid_type) {
                return Ok(false);
            }
            let mut entry_vlan = NO_VLAN;
            // SAFETY: `with_gid_entry` holds `entry` during this call. The MAC pointer may be null.
            to_result(unsafe {
                bindings::rdma_read_gid_l2_fields(entry, &mut entry_vlan, null_mut())
            })?;
            Ok(entry_vlan == vlan)
        };
        let RawMadAgent { adapter, port, .. } = self.agent;
        let found = |&index: &u8| adapter.with_gid_entry(*port, index, matches) == Ok(true);
        (0..=u8::MAX).find(found).ok_or(ENOENT)
    }

    /// Returns the index of the GID that the MAD was sent to, or 0 if it has no GRH.
    fn gid_index(&self) -> Result<u8> {
        let RawMadAgent { adapter, port, .. } = self.agent;
        if self.agent.is_roce {
            self.sgid().ok_or(EINVAL)?;
            return self.roce_gid_index();
        }
        let mut attr: bindings::rdma_ah_attr = pin_init::zeroed();
        let grh = self.grh.as_ptr().cast();
        // SAFETY: The device is valid while the agent is registered. The other pointers come from
        // references that outlive the call.
        to_result(unsafe {
            bindings::ib_init_ah_attr_from_wc(adapter.as_raw(), *port, self.wc, grh, &mut attr)
        })?;
        let index = attr.grh.sgid_index;
        // SAFETY: `ib_init_ah_attr_from_wc` has initialised `attr`, which is not used again.
        unsafe { bindings::rdma_destroy_ah_attr(&mut attr) };
        Ok(index)
    }

    /// Returns the address to reply to. It reads only local tables.
    pub(crate) fn peer(&self) -> Result<MadPeer> {
        let (traffic_class, flow_label) = self.class_and_flow();
        Ok(MadPeer {
            path: Path {
                port: self.agent.port,
                source_gid_index: self.gid_index()?,
                gid: self.sgid(),
                lid: self.wc.slid,
                service_level: self.wc.sl,
                traffic_class,
                flow_label,
                rate: 0,
            },
            queue: self.wc.src_qp,
            pkey_index: self.wc.pkey_index,
            path_bits: self.wc.dlid_path_bits,
            follows_sm: false,
        })
    }
}

/// # Safety
///
/// Only `ib_mad` may call this, as the receive handler of a [`RawMadAgent`].
pub(super) unsafe extern "C" fn recv_handler(
    agent: *mut bindings::ib_mad_agent,
    send_buf: *mut bindings::ib_mad_send_buf,
    recv_wc: *mut bindings::ib_mad_recv_wc,
) {
    // SAFETY: The agent's context is its `RawMadAgent`, which outlives its registration.
    let agent: &RawMadAgent = unsafe { &*(*agent).context.cast() };
    // SAFETY: `recv_wc` is ours until it is freed below, and has its own copy of the completion.
    let raw = unsafe { &mut *(*recv_wc).wc };
    raw.byte_len = raw.byte_len.saturating_add(agent.missing_len);
    // qedr does not report the source, which is never QP0.
    raw.src_qp = raw.src_qp.max(1);
    if agent.is_roce {
        // Some drivers leave these as the last completion had them.
        (raw.slid, raw.dlid_path_bits, raw.sl) = (0, 0, raw.sl & 0xf);
    }
    // SAFETY: The buffer of `recv_wc` has an initialised GRH and MAD. `send_buf` is null or the
    // matched request, whose send handler `ib_mad` calls only after this returns.
    let wc = unsafe {
        RecvWc {
            mad: &*(*recv_wc).recv_buf.__bindgen_anon_1.mad.cast(),
            grh: &*(*recv_wc).recv_buf.grh.cast(),
            completion: WorkCompletion::from_raw((*recv_wc).wc),
            matched_send: ah::send_id_of(send_buf),
            wc: &*(*recv_wc).wc,
            agent,
        }
    };
    wc.agent.handlers.recv_done(&wc);
    // SAFETY: `ib_mad` gave us `recv_wc` to free, and `wc`, which borrows it, is not used again.
    unsafe { bindings::ib_free_recv_mad(recv_wc) };
}
