// SPDX-License-Identifier: GPL-2.0

//! Received MADs, and who sent them.

use super::{packet, Frame, Wire};
use crate::{
    bindings,
    verbs::{address::Path, wr::WorkCompletion},
};
use core::{
    net::{Ipv4Addr, Ipv6Addr},
    ptr::null_mut,
};
use kernel::{error::to_result, prelude::*};

const GRH_BYTES: usize = 40;
/// Where a GRH or an IPv6 header has the next header's type.
const NEXT_HEADER: usize = 6;
const UDP: u8 = 17;
/// What the core reports as the VLAN of untagged traffic.
const NO_VLAN: u16 = 0xffff;

/// The other end of an exchange of MADs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MadPeer {
    /// The way to its port.
    pub path: Path,
    /// The number of its queue.
    pub queue: u32,
    /// Where the partition key is in the local port's table.
    pub pkey_index: u16,
    /// The low bits of the local LID.
    pub path_bits: u8,
}

impl MadPeer {
    /// QP1 at the end of `path`, in the port's first partition.
    pub const fn new(path: Path) -> Self {
        Self {
            path,
            queue: 1,
            pkey_index: 0,
            path_bits: 0,
        }
    }
}

/// Tells remote ports apart: by GID on RoCE, and by LID elsewhere.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Gid(Ipv6Addr),
    Lid(u32),
}

impl Wire {
    fn source(&self, gid: Option<Ipv6Addr>, lid: u32) -> Source {
        gid.filter(|_| self.roce)
            .map_or(Source::Lid(lid), Source::Gid)
    }

    /// What [`Arrival::source`] gives for the MADs of `peer`.
    pub(crate) fn source_of(&self, peer: &MadPeer) -> Source {
        self.source(peer.path.gid, peer.path.lid)
    }
}

/// A MAD that has just come in.
///
/// # Invariants
///
/// It exists only during a receive handler of `wire`, when that is registered.
pub(crate) struct Arrival<'a> {
    pub(crate) frame: &'a Frame,
    pub(crate) grh: &'a [u8; GRH_BYTES],
    pub(crate) completion: &'a WorkCompletion,
    /// The cookie of the [`Listening`](super::Listening) that this MAD has used up.
    pub(crate) answers: Option<u64>,
    wc: &'a bindings::ib_wc,
    wire: &'a Wire,
}

impl Arrival<'_> {
    pub(crate) fn is_short(&self) -> bool {
        (self.wc.byte_len as usize) < GRH_BYTES + size_of::<Frame>()
    }

    pub(crate) fn queue(&self) -> u32 {
        self.wc.src_qp
    }

    fn has(&self, flag: bindings::ib_wc_flags) -> bool {
        self.wc.wc_flags & flag as c_int != 0
    }

    fn is_ipv4(&self) -> bool {
        if self.has(bindings::IB_WC_WITH_NETWORK_HDR_TYPE) {
            return u32::from(self.wc.network_hdr_type) == bindings::RDMA_NETWORK_IPV4;
        }
        // SAFETY: The header has its 40 bytes, in a buffer that `ib_mad` aligned.
        let version = unsafe { bindings::ib_get_rdma_header_version(self.grh.as_ptr().cast()) };
        self.wire.roce && version == 4
    }

    fn gid(&self) -> Option<Ipv6Addr> {
        if !self.has(bindings::IB_WC_GRH) {
            None
        } else if self.is_ipv4() {
            Some(Ipv4Addr::from(*self.grh[32..].first_chunk::<4>()?).to_ipv6_mapped())
        } else {
            Some(Ipv6Addr::from(*self.grh[8..].first_chunk::<16>()?))
        }
    }

    pub(crate) fn source(&self) -> Source {
        self.wire.source(self.gid(), self.wc.slid)
    }

    /// The index of the RoCE GID that the MAD was sent to.
    ///
    /// `ib_init_ah_attr_from_wc` finds it too, but then waits for the sender's MAC address.
    fn roce_gid_index(&self) -> Result<u8> {
        let (destination, is_udp) = if self.is_ipv4() {
            let ip = self.grh.last_chunk::<4>().ok_or(EINVAL)?;
            (Ipv4Addr::from(*ip).to_ipv6_mapped(), true)
        } else {
            let is_udp = match self.has(bindings::IB_WC_WITH_NETWORK_HDR_TYPE) {
                true => u32::from(self.wc.network_hdr_type) == bindings::RDMA_NETWORK_IPV6,
                false => self.grh[NEXT_HEADER] == UDP,
            };
            let gid = self.grh.last_chunk::<16>().ok_or(EINVAL)?;
            (Ipv6Addr::from(*gid), is_udp)
        };
        let gid_type = match is_udp {
            true => bindings::IB_GID_TYPE_ROCE_UDP_ENCAP,
            false => bindings::IB_GID_TYPE_ROCE,
        };
        let vlan = match self.has(bindings::IB_WC_WITH_VLAN) {
            true => self.wc.vlan_id,
            false => NO_VLAN,
        };
        let matches = |entry: *const bindings::ib_gid_attr| {
            // SAFETY: The entry is valid during this call, and any bytes are a GID.
            if unsafe { ((*entry).gid.raw, (*entry).gid_type) } != (destination.octets(), gid_type)
            {
                return Ok(false);
            }
            let mut its_vlan = NO_VLAN;
            // SAFETY: The entry is valid during this call, and the MAC address is optional.
            to_result(unsafe {
                bindings::rdma_read_gid_l2_fields(entry, &mut its_vlan, null_mut())
            })?;
            Ok(its_vlan == vlan)
        };
        let Wire { adapter, port, .. } = self.wire;
        let found = |&index: &u8| adapter.with_gid_entry(*port, index, matches) == Ok(true);
        (0..=u8::MAX).find(found).ok_or(ENOENT)
    }

    /// The index of the GID that the MAD was sent to, or 0 if it has no GRH.
    fn gid_index(&self) -> Result<u8> {
        if self.wire.roce {
            return self.gid().ok_or(EINVAL).and_then(|_| self.roce_gid_index());
        }
        let (device, port) = (self.wire.adapter.as_raw(), self.wire.port);
        let mut attr: bindings::rdma_ah_attr = pin_init::zeroed();
        let grh = self.grh.as_ptr().cast();
        // SAFETY: The device is valid while the wire is registered, and the rest is borrowed.
        to_result(unsafe {
            bindings::ib_init_ah_attr_from_wc(device, port, self.wc, grh, &mut attr)
        })?;
        let index = attr.grh.sgid_index;
        // SAFETY: `attr` was just filled in.
        unsafe { bindings::rdma_destroy_ah_attr(&mut attr) };
        Ok(index)
    }

    /// The way back. It reads only local tables, and so never waits for the network.
    pub(crate) fn peer(&self) -> Result<MadPeer> {
        Ok(MadPeer {
            path: Path {
                port: self.wire.port,
                source_gid_index: self.gid_index()?,
                gid: self.gid(),
                lid: self.wc.slid,
                service_level: self.wc.sl,
            },
            queue: self.queue(),
            pkey_index: self.wc.pkey_index,
            path_bits: self.wc.dlid_path_bits,
        })
    }
}

/// # Safety
///
/// `ib_mad` calls this as the receive handler of a [`Wire`].
pub(super) unsafe extern "C" fn received(
    agent: *mut bindings::ib_mad_agent,
    request: *mut bindings::ib_mad_send_buf,
    receive: *mut bindings::ib_mad_recv_wc,
) {
    // SAFETY: The context is the wire. The receive is ours until it is freed below, and its buffer
    // has room for a GRH and a whole MAD, all initialised. A request's send handler comes later.
    let arrival = unsafe {
        Arrival {
            frame: &*(*receive).recv_buf.__bindgen_anon_1.mad.cast(),
            grh: &*(*receive).recv_buf.grh.cast(),
            completion: WorkCompletion::from_raw((*receive).wc),
            answers: packet::cookie_of(request),
            wc: &*(*receive).wc,
            wire: &*(*agent).context.cast(),
        }
    };
    arrival.wire.sink.received(&arrival);
    // SAFETY: The receive is ours, and is not used again.
    unsafe { bindings::ib_free_recv_mad(receive) };
}
