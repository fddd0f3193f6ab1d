// SPDX-License-Identifier: GPL-2.0

//! A port's attributes, and its GID and P_Key tables. [`Device::query_port`] is the entry point.

use super::{adapter::Adapter, device::Device};
use crate::{bindings, object::Resource, sys::log_err};
use core::net::Ipv6Addr;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::rcu,
};

/// The longest message that InfiniBand allows.
const MAX_MESSAGE: u32 = 1 << 31;

/// The partition that every port is in, and that the subnet administrator answers in.
pub(super) const DEFAULT_PKEY: u16 = 0xffff;
/// The bits of a P_Key that name its partition. The top one marks a full member.
const PARTITION_BITS: u16 = 0x7fff;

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
/// Check that a port is up, and is in the default partition:
///
/// ```
/// # let (device, port) = (&rig.device, PORT);
/// let attr = device.query_port(port)?;
/// assert_eq!(attr.state, PortState::Active);
/// assert!(attr.mtu >= 256 && !attr.gids.is_empty());
///
/// let pkey_index = device.find_pkey(port, 0xffff)?;
/// assert_eq!(attr.pkeys[usize::from(pkey_index)] & 0x7fff, 0x7fff);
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
    /// The LID mask control: the port has `1 << lmc` LIDs.
    pub lmc: u8,
    /// The LID of the subnet manager, or 0 if the port has none.
    pub sm_lid: u32,
    /// The service level on which the subnet manager is reached.
    pub sm_sl: u8,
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
    /// See [`Device::find_pkey`].
    pub(crate) fn find_pkey(&self, port: u32, pkey: u16) -> Result<u16> {
        let (_guard, mut index) = (self.node().enter()?, 0);
        self.check_port(port)?;
        // The core would find a free entry.
        if pkey & PARTITION_BITS == 0 {
            return Err(log_err!(EINVAL, "{:#06x} is no P_Key", pkey));
        }
        // SAFETY: The device is valid while the active reference is held, and has that port.
        match unsafe { bindings::ib_find_cached_pkey(self.as_raw(), port, pkey, &mut index) } {
            0 => Ok(index),
            _ => Err(ENOENT),
        }
    }

    /// [`Adapter::find_pkey`], for a caller whose `ENOENT` alone would not name the cause.
    pub(crate) fn require_pkey(&self, port: u32, pkey: u16) -> Result<u16> {
        match self.find_pkey(port, pkey) {
            Err(ENOENT) => Err(log_err!(
                ENOENT,
                "port {} of {} is not in the partition {:#06x}",
                port,
                self.name(),
                pkey
            )),
            found => found,
        }
    }

    /// Whether the entry at `index` of the P_Key table is for the partition of `pkey`, or `ENODEV`.
    pub(super) fn is_partition(&self, port: u32, index: u16, pkey: u16) -> Result<bool> {
        let (_guard, device, mut entry) = (self.node().enter()?, self.as_raw(), 0);
        // SAFETY: The device is valid while the active reference is held. The core checks `port`
        // and `index`.
        let errno = unsafe { bindings::ib_get_cached_pkey(device, port, index.into(), &mut entry) };
        Ok(errno == 0 && (entry ^ pkey) & PARTITION_BITS == 0)
    }

    /// Calls `visit` for each valid GID of `port`, whose attributes are `attr`, until that fails.
    pub(crate) fn for_each_gid(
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
        // A removal hides entries, and is not to look like a port without them.
        self.node().enter().map(drop)
    }
}

impl Device {
    /// Returns the index of a partition in the P_Key table of `port`. Any context.
    ///
    /// The top bit of `pkey` is ignored, and a full membership is preferred to a limited one. Fails
    /// with `ENOENT` if the port is no member, `EINVAL` or `ENODEV`.
    pub fn find_pkey(&self, port: u32, pkey: u16) -> Result<u16> {
        let _guard = self.0.node().enter()?;
        self.0.adapter.find_pkey(port, pkey)
    }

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
            lmc: attr.lmc,
            sm_lid: attr.sm_lid,
            sm_sl: attr.sm_sl,
            gids,
            pkeys,
        })
    }
}
