// SPDX-License-Identifier: GPL-2.0

//! A port's attributes, and its GID and P_Key tables. [`Device::query_port`] is the entry point.

use super::{adapter::Adapter, device::Device};
use crate::{bindings, object::Resource};
use core::net::Ipv6Addr;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::rcu,
};

/// The longest message that InfiniBand allows.
const MAX_MESSAGE: u32 = 1 << 31;

/// The active MTU in bytes, or 0 if the driver reports none.
pub(super) fn mtu_bytes(attr: &bindings::ib_port_attr) -> u32 {
    match attr.active_mtu {
        mtu @ bindings::IB_MTU_256..=bindings::IB_MTU_4096 => 128 << mtu,
        _ => 0,
    }
}

/// The most bytes in one send, RDMA read or RDMA write.
pub(super) fn max_message_size(attr: &bindings::ib_port_attr) -> u32 {
    match attr.max_msg_sz {
        // Some drivers leave it unset.
        0 | MAX_MESSAGE.. => MAX_MESSAGE,
        bytes => bytes,
    }
}

/// The logical state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, which the subnet manager has yet to configure.
    Init,
    /// The subnet manager has configured the port, and has yet to activate it.
    Armed,
    /// The port can carry traffic.
    Active,
}

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    /// An InfiniBand or Omni-Path fabric.
    InfiniBand,
    /// Ethernet, for RoCE or iWARP.
    Ethernet,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gid {
    /// Its place in the table, for [`Path::source_gid_index`](crate::Path::source_gid_index).
    pub index: u8,
    /// The GID. An IPv4 address is given in its mapped form.
    pub address: Ipv6Addr,
    /// Whether it is for RoCE v2. A port that also has RoCE v1 lists each address twice.
    pub roce_v2: bool,
    /// False for the address of an interface in a network namespace other than the initial one.
    pub in_init_net: bool,
}

/// A snapshot of a port, from [`Device::query_port`].
///
/// [`ClientOps::event`](crate::ClientOps::event) reports when to take a new one.
///
/// # Examples
///
/// Find the index of the default partition's P_Key, on a port that is up:
///
/// ```
/// # let (device, port) = (&rig.device, PORT);
/// let attr = device.query_port(port)?;
/// assert_eq!(attr.state, PortState::Active);
/// assert!(attr.mtu >= 256 && !attr.gids.is_empty());
///
/// let pkey_index = attr.pkeys.iter().position(|pkey| pkey & 0x7fff == 0x7fff);
/// assert!(pkey_index.is_some());
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct PortAttr {
    /// The logical state.
    pub state: PortState,
    /// The link layer.
    pub link_layer: LinkLayer,
    /// The active MTU in bytes, which is also the size limit of a datagram.
    pub mtu: u32,
    /// The size limit of one send, RDMA read or RDMA write, in bytes. At most 2 GiB.
    pub max_message_size: u32,
    /// The base LID on InfiniBand, and 0 on Ethernet.
    pub lid: u32,
    /// The valid entries among the first 256 of the GID table.
    pub gids: KVec<Gid>,
    /// The P_Key table, in which a free entry is 0. iWARP has none.
    pub pkeys: KVec<u16>,
}

/// The namespace of a GID's interface, only for comparing. `None` if the GID has no interface, or
/// has been deleted.
///
/// # Safety
///
/// `entry` must be a GID entry that has a reference for the duration of the call.
pub(super) unsafe fn net_of_gid(entry: *const bindings::ib_gid_attr) -> Option<*mut bindings::net> {
    let _rcu = rcu::read_lock();
    // SAFETY: `entry` is valid, and the RCU read lock is held.
    let netdev = from_err_ptr(unsafe { bindings::rdma_read_gid_attr_ndev_rcu(entry) }).ok()?;
    // SAFETY: `netdev` is valid while the RCU read lock is held.
    Some(unsafe { bindings::ibal_helper_dev_net_rcu(netdev) })
}

impl Adapter {
    /// Calls `visit` for each valid GID of `port`, whose attributes are `attr`, until that fails.
    pub(super) fn for_each_gid(
        &self,
        port: u32,
        attr: &bindings::ib_port_attr,
        visit: &mut dyn FnMut(Gid) -> Result,
    ) -> Result {
        for index in (0..=u8::MAX).take(attr.gid_tbl_len.try_into()?) {
            let read = |entry: *const bindings::ib_gid_attr| {
                // SAFETY: `with_gid_entry` passes a valid entry, and any 16 bytes are a valid GID.
                let (raw, gid_type) = unsafe { ((*entry).gid.raw, (*entry).gid_type) };
                // SAFETY: `with_gid_entry` holds a reference on the entry.
                let net = unsafe { net_of_gid(entry) };
                Ok(Gid {
                    index,
                    address: raw.into(),
                    roce_v2: gid_type == bindings::IB_GID_TYPE_ROCE_UDP_ENCAP,
                    in_init_net: net.is_none_or(|net| net == &raw mut bindings::init_net),
                })
            };
            if let Ok(gid) = self.with_gid_entry(port, index, read) {
                visit(gid)?;
            }
        }
        Ok(())
    }
}

impl Device {
    /// Reads the current state of `port`. Sleeps.
    ///
    /// Fails with `EINVAL` for no such port, `ENOMEM`, `ENODEV`, or an error of the driver's.
    pub fn query_port(&self, port: u32) -> Result<PortAttr> {
        let (adapter, _guard) = (&self.0.adapter, self.0.node().enter()?);
        let (device, attr) = (adapter.as_raw(), adapter.query_port(port)?);

        let mut gids = KVec::new();
        adapter.for_each_gid(port, &attr, &mut |gid| Ok(gids.push(gid, GFP_KERNEL)?))?;
        let mut pkeys = KVec::from_elem(0, attr.pkey_tbl_len.into(), GFP_KERNEL)?;
        for (index, pkey) in (0..).zip(&mut pkeys) {
            // SAFETY: The device is valid while the active reference is held. The core checks
            // `port` and `index`.
            to_result(unsafe { bindings::ib_get_cached_pkey(device, port, index, pkey) })?;
        }
        // SAFETY: The device is valid while the active reference is held, and has that port.
        let link_layer = unsafe { bindings::rdma_port_get_link_layer(device, port) };
        Ok(PortAttr {
            state: match attr.state {
                bindings::IB_PORT_INIT => PortState::Init,
                bindings::IB_PORT_ARMED => PortState::Armed,
                bindings::IB_PORT_ACTIVE | bindings::IB_PORT_ACTIVE_DEFER => PortState::Active,
                _ => PortState::Down,
            },
            link_layer: match link_layer {
                bindings::IB_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::InfiniBand,
            },
            mtu: mtu_bytes(&attr),
            max_message_size: max_message_size(&attr),
            lid: attr.lid,
            gids,
            pkeys,
        })
    }
}
