// SPDX-License-Identifier: GPL-2.0

//! The addresses of the remote end of a MAD exchange.

use crate::{
    bindings,
    object::Resource,
    sys::log_err,
    verbs::{adapter::Adapter, address::Path, device::Device, port::DEFAULT_PKEY},
};
use core::net::Ipv6Addr;
use kernel::prelude::*;

/// The interface ID that stands for the SA in a GRH.
const SA_WELL_KNOWN_GUID: u128 = 0x0200_0000_0000_0002;

/// The remote end of a MAD exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MadPeer {
    /// The path to its port.
    pub path: Path,
    /// Its QP number.
    pub queue: u32,
    /// The index in the local port's P_Key table.
    pub pkey_index: u16,
    /// The low bits of the local LID.
    pub path_bits: u8,
    /// Set by [`MadPeer::sa`]: each attempt to send takes the other fields from the port anew.
    pub follows_sm: bool,
}

impl MadPeer {
    /// Addresses QP1 at the end of `path`, with P_Key index 0.
    pub const fn new(path: Path) -> Self {
        Self {
            path,
            queue: 1,
            pkey_index: 0,
            path_bits: 0,
            follows_sm: false,
        }
    }

    /// Addresses the subnet administrator (SA) of `port`, in the default partition. Sleeps.
    ///
    /// The peer stays right when the subnet manager moves, and so do the retries of an open request.
    /// Fails with `EOPNOTSUPP` on Ethernet, `ENETDOWN` until a subnet manager has activated the
    /// port, `ENOENT` if the port is not in that partition, `EINVAL` or `ENODEV`.
    pub fn sa(device: &Device, port: u32) -> Result<Self> {
        let _guard = device.0.node().enter()?;
        Self::sa_on(&device.0.adapter, port)
    }

    pub(super) fn sa_on(adapter: &Adapter, port: u32) -> Result<Self> {
        let attr = adapter.query_port(port)?;
        if !adapter.port_has(port, bindings::RDMA_CORE_CAP_IB_SA)? {
            let name = adapter.name();
            return Err(log_err!(EOPNOTSUPP, "port {port} of {} has no SA", name));
        }
        if attr.state < bindings::IB_PORT_ACTIVE || attr.sm_lid == 0 {
            return Err(ENETDOWN);
        }
        let gid = u128::from(attr.subnet_prefix) << 64 | SA_WELL_KNOWN_GUID;
        let path = Path {
            gid: adapter.needs_grh(port)?.then_some(gid.into()),
            lid: attr.sm_lid,
            service_level: attr.sm_sl,
            ..Path::from_port(port)
        };
        Ok(Self {
            pkey_index: adapter.require_pkey(port, DEFAULT_PKEY)?,
            follows_sm: true,
            ..Self::new(path)
        })
    }
}

/// Identifies a remote port: by GID on RoCE, and by LID elsewhere.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PortAddr {
    Gid(Ipv6Addr),
    Lid(u32),
}

impl PortAddr {
    pub(super) fn new(is_roce: bool, gid: Option<Ipv6Addr>, lid: u32) -> Self {
        gid.filter(|_| is_roce).map_or(Self::Lid(lid), Self::Gid)
    }
}
