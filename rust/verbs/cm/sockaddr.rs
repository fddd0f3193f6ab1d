// SPDX-License-Identifier: GPL-2.0

//! Converts between `SocketAddr` and the kernel's socket addresses.

use crate::bindings;
use core::net::{Ipv4Addr, SocketAddr, SocketAddrV6};
use kernel::prelude::*;

/// A `sockaddr_in` or a `sockaddr_in6`. The port and the addresses are in network byte order.
#[repr(C)]
pub(super) struct SockAddr {
    family: u16,
    port: [u8; 2],
    /// The IPv4 address, or IPv6's flow label.
    v4: [u8; 4],
    v6: [u8; 16],
    scope: u32,
}

impl SockAddr {
    pub(super) fn as_raw(&mut self) -> *mut bindings::sockaddr {
        core::ptr::from_mut(self).cast()
    }

    pub(super) fn decode(&self) -> Result<SocketAddr> {
        let port = u16::from_be_bytes(self.port);
        match self.family.into() {
            bindings::AF_INET => Ok((Ipv4Addr::from(self.v4), port).into()),
            bindings::AF_INET6 => {
                let mut address = SocketAddrV6::new(self.v6.into(), port, 0, 0);
                // The CM also fills in the scope of addresses that need none.
                if address.ip().is_unicast_link_local() {
                    address.set_scope_id(self.scope);
                }
                Ok(address.into())
            }
            _ => Err(EAFNOSUPPORT),
        }
    }
}

impl From<SocketAddr> for SockAddr {
    fn from(address: SocketAddr) -> Self {
        let (family, v4, v6, scope) = match address {
            SocketAddr::V4(v4) => (bindings::AF_INET, v4.ip().octets(), [0; 16], 0),
            SocketAddr::V6(v6) => (bindings::AF_INET6, [0; 4], v6.ip().octets(), v6.scope_id()),
        };
        Self {
            family: family as u16,
            port: address.port().to_be_bytes(),
            v4,
            v6,
            scope,
        }
    }
}
