// SPDX-License-Identifier: GPL-2.0

//! The addresses of the remote end of a MAD exchange.

use crate::verbs::address::Path;
use core::net::Ipv6Addr;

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
}

impl MadPeer {
    /// Addresses QP1 at the end of `path`, with P_Key index 0.
    pub const fn new(path: Path) -> Self {
        Self {
            path,
            queue: 1,
            pkey_index: 0,
            path_bits: 0,
        }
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
