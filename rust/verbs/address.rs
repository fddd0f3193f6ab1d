// SPDX-License-Identifier: GPL-2.0

//! Paths, and the address handles (AHs) that datagram queues send to.
//!
//! A [`Path`] is plain data. An [`Address`] is a tree object in a domain. Each send holds its
//! address until it completes, so an AH is never destroyed under a work request.

use super::{
    adapter::Adapter,
    device::Device,
    domain::{Domain, DomainInner},
    kinds,
    port::Gid,
    ud::UdSource,
    IbPtr,
};
use crate::{
    bindings,
    object::{impl_object, Handle, Kind, Node, NodeBuilder, Resource},
    sys::log_err,
};
use core::{net::Ipv6Addr, ptr::null_mut};
use kernel::{error::to_result, prelude::*, sync::Arc};

const HOP_LIMIT: u8 = 64;
pub(crate) const MAX_FLOW_LABEL: u32 = 0xf_ffff;
const MAX_SERVICE_LEVEL: u8 = 15;
/// A path record has six bits for the rate.
const MAX_RATE: u8 = 63;

/// A path from a local port to a destination port.
///
/// # Examples
///
/// Make an address handle for each of a device's own ports:
///
/// ```
/// # let (device, domain) = (&rig.device, &rig.domain);
/// let mut addresses = KVec::new();
/// for port in device.ports() {
///     let path = Path::loopback(device, port)?;
///     assert_eq!(path.port, port);
///     addresses.push(Address::new(domain, &path)?, GFP_KERNEL)?;
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The local port.
    pub port: u32,
    /// The index of the source address in the local port's GID table.
    pub source_gid_index: u8,
    /// The destination's GID, which RoCE requires. An IPv4 address is given in its mapped form.
    pub gid: Option<Ipv6Addr>,
    /// The destination's LID, on InfiniBand.
    pub lid: u32,
    /// The service level.
    pub service_level: u8,
    /// The traffic class. It travels in the GRH, and so only with a `gid`.
    pub traffic_class: u8,
    /// The 20-bit flow label, likewise.
    pub flow_label: u32,
    /// The static rate, as a path record and `enum ib_rate` encode it. 0 is the port's own.
    pub rate: u8,
}

impl Path {
    /// A path from `port`, with all other fields zero or `None`.
    pub const fn from_port(port: u32) -> Self {
        Self {
            port,
            source_gid_index: 0,
            gid: None,
            lid: 0,
            service_level: 0,
            traffic_class: 0,
            flow_label: 0,
            rate: 0,
        }
    }

    /// The path from `port` of `device` back to itself. Sleeps.
    ///
    /// On RoCE, it uses an address of the initial network namespace if the port has one.
    ///
    /// Fails with `EINVAL` for no such port, `EOPNOTSUPP` on iWARP, or `EADDRNOTAVAIL` if a RoCE
    /// port has no address.
    pub fn loopback(device: &Device, port: u32) -> Result<Self> {
        Self::loopback_on(&device.0.adapter, port)
    }

    fn loopback_on(adapter: &Adapter, port: u32) -> Result<Self> {
        let _guard = adapter.node().enter()?;
        let attr = adapter.query_port(port)?;
        let mut path = Self::from_port(port);
        path.lid = attr.lid;
        if adapter.is_iwarp() {
            return Err(log_err!(
                EOPNOTSUPP,
                "iWARP has no paths without a connection"
            ));
        }
        if !adapter.needs_grh(port)? {
            return Ok(path);
        }
        // Prefer other GIDs to the link-local default, which is in the table even if the interface
        // has no such address.
        let rank = |gid: &Ipv6Addr| match gid.to_ipv4_mapped() {
            _ if gid.is_unicast_link_local() => 0,
            Some(_) => 1,
            None => 2,
        };
        // A container's address can go at any time, so it is for a port that has no other.
        let key = |gid: Gid| (gid.in_init_net, rank(&gid.address));
        let mut best = None;
        adapter.for_each_gid(port, &attr, &mut |gid| {
            if best.is_none_or(|best| key(gid) >= key(best)) {
                best = Some(gid);
            }
            Ok(())
        })?;
        let gid = best.ok_or(EADDRNOTAVAIL)?;
        path.source_gid_index = gid.index;
        path.gid = Some(gid.address);
        Ok(path)
    }

    /// The address vector of a loopback QP on `port`.
    ///
    /// It includes the MAC address, which `ib_modify_qp` does not resolve for a kernel caller.
    pub(super) fn loopback_attr(adapter: &Adapter, port: u32) -> Result<bindings::rdma_ah_attr> {
        let path = Self::loopback_on(adapter, port)?;
        let mut attr = path.to_raw(adapter)?;
        if adapter.is_roce(port)? {
            let mut dmac = [0; 6];
            adapter.with_gid_entry(port, path.source_gid_index, |entry| {
                // SAFETY: `with_gid_entry` passes a valid entry, the VLAN pointer may be null, and
                // `dmac` has `ETH_ALEN` bytes.
                to_result(unsafe {
                    bindings::rdma_read_gid_l2_fields(entry, null_mut(), dmac.as_mut_ptr())
                })
            })?;
            attr.__bindgen_anon_1.roce = bindings::roce_ah_attr { dmac };
        }
        Ok(attr)
    }

    /// Drivers would cut a value short, or shift it into the next field.
    fn check(&self, adapter: &Adapter) -> Result {
        adapter.check_port(self.port)?;
        let why = if self.gid.is_none() && adapter.needs_grh(self.port)? {
            "a path from this port needs a GID"
        } else if self.service_level > MAX_SERVICE_LEVEL {
            "a path's service level is above 15"
        } else if self.flow_label > MAX_FLOW_LABEL {
            "a path's flow label has more than 20 bits"
        } else if self.rate > MAX_RATE {
            "a path's rate is no enum ib_rate"
        } else {
            return Ok(());
        };
        Err(log_err!(EINVAL, "{}", why))
    }

    pub(super) fn to_raw(self, adapter: &Adapter) -> Result<bindings::rdma_ah_attr> {
        let _guard = adapter.node().enter()?;
        self.check(adapter)?;
        let mut attr: bindings::rdma_ah_attr = pin_init::zeroed();
        // SAFETY: The device is valid while the active reference is held, and the port was checked.
        let kind = unsafe { bindings::ibal_helper_rdma_ah_find_type(adapter.as_raw(), self.port) };
        attr.type_ = kind;
        attr.port_num = self.port;
        attr.sl = self.service_level;
        attr.static_rate = self.rate;
        // SAFETY: `attr` is initialised, and its `type_` is set.
        unsafe { bindings::ibal_helper_rdma_ah_set_dlid(&mut attr, self.lid) };
        if let Some(gid) = self.gid {
            attr.ah_flags = bindings::IB_AH_GRH as u8;
            attr.grh.dgid.raw = gid.octets();
            attr.grh.sgid_index = self.source_gid_index;
            attr.grh.hop_limit = HOP_LIMIT;
            attr.grh.traffic_class = self.traffic_class;
            attr.grh.flow_label = self.flow_label;
        }
        Ok(attr)
    }
}

pub(crate) struct AddressInner {
    node: Arc<Node>,
    pub(crate) domain: Arc<DomainInner>,
    pub(super) ah: IbPtr<bindings::ib_ah>,
}

impl AddressInner {
    pub(crate) fn create(domain: &Arc<DomainInner>, path: &Path) -> Result<Handle<Self>> {
        // SAFETY: `to_raw` leaves the GID entry null.
        unsafe { Self::from_raw(domain, path.to_raw(&domain.adapter)?) }
    }

    /// # Safety
    ///
    /// `attr.grh.sgid_attr` must be null, or a GID entry that is valid during the call.
    pub(crate) unsafe fn from_raw(
        domain: &Arc<DomainInner>,
        mut attr: bindings::rdma_ah_attr,
    ) -> Result<Handle<Self>> {
        // Unlike `rdma_create_ah`, this resolves a RoCE destination's MAC address. Without udata it
        // creates a kernel AH.
        // SAFETY: `create_with` passes a valid PD, and the GID entry in `attr` is null or valid.
        let verb = |pd| unsafe { bindings::rdma_create_user_ah(pd, &mut attr, null_mut()) };
        Self::create_with(domain, verb)
    }

    /// Creates an AH for replying to a datagram that was received on `port`.
    pub(crate) fn from_wc(
        domain: &Arc<DomainInner>,
        port: u32,
        arrival: &UdSource,
        grh: &[u8; size_of::<bindings::ib_grh>()],
    ) -> Result<Handle<Self>> {
        // On RoCE the core assumes that there is a GRH.
        if !arrival.has_grh && domain.adapter.is_roce(port)? {
            return Err(EINVAL);
        }
        let wc = arrival.to_raw();
        // SAFETY: The array has the size of an `ib_grh`, for which any bytes are valid.
        let grh = unsafe { grh.as_ptr().cast::<bindings::ib_grh>().read_unaligned() };
        domain.adapter.check_port(port)?;
        // SAFETY: `create_with` passes a valid PD, `port` was checked, and `wc` and `grh` outlive
        // the call.
        let verb = |pd| unsafe { bindings::ib_create_ah_from_wc(pd, &wc, &grh, port) };
        Self::create_with(domain, verb)
    }

    /// Calls `verb` with an active reference on the domain. It returns an AH or an error pointer.
    fn create_with(
        domain: &Arc<DomainInner>,
        verb: impl FnOnce(*mut bindings::ib_pd) -> *mut bindings::ib_ah,
    ) -> Result<Handle<Self>> {
        let init = |node| {
            Ok(Self {
                node,
                domain: domain.clone(),
                ah: IbPtr::new(),
            })
        };
        NodeBuilder::under(domain.node()).create(init, |this| this.ah.set(verb(domain.as_raw_pd())))
    }
}

impl Resource for AddressInner {
    fn kind() -> Kind {
        kinds::ADDRESS
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn release(&self) {
        let Some(ah) = self.ah.try_get() else { return };
        let flags = bindings::RDMA_DESTROY_AH_SLEEPABLE;
        // SAFETY: The object owns `ah`, and no work request uses it: each send holds the object
        // until it completes, and a domain's teardown stops its queues before this step.
        let destroyed = unsafe { bindings::rdma_destroy_ah_user(ah, flags, null_mut()) };
        if let Err(error) = to_result(destroyed) {
            log_err!(error, "{} leaks its address handle", &*self.node);
        }
    }
}

/// An address handle: a [`Path`] that the datagram queues of one domain can send to.
///
/// # Examples
///
/// Send a datagram along `path`, which here leads back to the same port:
///
/// ```
/// # let (domain, port, path, timeout) = (&rig.domain, PORT, rig.path()?, limit());
/// const QKEY: u32 = 0x1234;
///
/// let receiver = Queue::builder(domain).datagram(port, QKEY)?;
/// let (promise, arrival) = Pending::new()?;
/// receiver.recv(Buffer::new(256)?, |received, buffer| {
///     promise.keep(received.map(|_| buffer))
/// })?;
///
/// let sender = Queue::builder(domain).datagram(port, QKEY)?;
/// let to = Destination {
///     address: &Address::new(domain, &path)?,
///     queue: receiver.number(),
///     qkey: QKEY,
/// };
/// sender.send_to(b"ping".as_slice().try_into()?, &to, |_, _| ())?;
///
/// // The first 40 bytes are for the GRH.
/// assert_eq!(&arrival.wait(timeout)??[40..], b"ping");
/// ```
#[derive(Clone)]
pub struct Address(pub(crate) Handle<AddressInner>);

impl_object!(Address);

impl Address {
    /// Creates an address handle. Sleeps; on RoCE that includes resolving the destination's MAC.
    pub fn new(domain: &Domain, path: &Path) -> Result<Self> {
        AddressInner::create(domain.0.arc(), path).map(Self)
    }
}

/// The receiver of a datagram.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// The address of the receiver's port.
    pub address: &'a Address,
    /// The receiver's QP number.
    pub queue: u32,
    /// The receiver's Q_Key.
    pub qkey: u32,
}
