// SPDX-License-Identifier: GPL-2.0

//! Paths through the fabric, and address handles for datagrams.

use super::{
    adapter::Adapter,
    arrival::Arrival,
    device::Device,
    domain::{Domain, DomainInner},
    kinds,
    wr::{SendWr, Sge},
    IbPtr,
};
use crate::{
    bindings,
    object::{impl_object, Handle, Kind, Node, NodeBuilder, Resource},
    sys::log::log_err,
};
use core::{net::Ipv6Addr, ptr::null_mut};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};

const HOP_LIMIT: u8 = 64;

/// The way from a local port to another port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The local port.
    pub port: u32,
    /// Where the source address is in the local port's GID table.
    pub source_gid_index: u8,
    /// The destination's GID, which RoCE requires. An IPv4 address is given in its mapped form.
    pub gid: Option<Ipv6Addr>,
    /// The destination's LID, on InfiniBand.
    pub lid: u32,
    /// The service level.
    pub service_level: u8,
}

impl Path {
    /// A path from `port` whose other fields are still to be set.
    pub const fn from_port(port: u32) -> Self {
        Self {
            port,
            source_gid_index: 0,
            gid: None,
            lid: 0,
            service_level: 0,
        }
    }

    /// The path from `port` of `device` back to itself. Sleeps.
    ///
    /// Fails with `EINVAL` for no such port, `EOPNOTSUPP` on iWARP, or `EADDRNOTAVAIL` if a RoCE
    /// port has no address.
    pub fn loopback(device: &Device, port: u32) -> Result<Self> {
        Self::loopback_on(&device.0.adapter, port)
    }

    pub(crate) fn loopback_on(adapter: &Adapter, port: u32) -> Result<Self> {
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
        if !adapter.is_roce(port) {
            return Ok(path);
        }
        // The link-local default GID is in the table even if the interface has no such address.
        let rank = |gid: &Ipv6Addr| match gid.to_ipv4_mapped() {
            _ if gid.is_unicast_link_local() => 0,
            Some(_) => 1,
            None => 2,
        };
        let (index, gid) = (0..=u8::MAX)
            .take(attr.gid_tbl_len.try_into()?)
            .filter_map(|index| Some((index, adapter.gid(port, index).ok()?)))
            .max_by_key(|(_, gid)| rank(gid))
            .ok_or(EADDRNOTAVAIL)?;
        path.source_gid_index = index;
        path.gid = Some(gid);
        Ok(path)
    }

    pub(super) fn to_raw(self, adapter: &Adapter) -> Result<bindings::rdma_ah_attr> {
        let _guard = adapter.node().enter()?;
        adapter.check_port(self.port)?;
        let mut attr: bindings::rdma_ah_attr = pin_init::zeroed();
        // SAFETY: The device is valid inside the gate, and has that port.
        let kind = unsafe { bindings::ibal_helper_rdma_ah_find_type(adapter.as_raw(), self.port) };
        attr.type_ = kind;
        attr.port_num = self.port;
        attr.sl = self.service_level;
        // SAFETY: `attr` is valid, and has its type.
        unsafe { bindings::ibal_helper_rdma_ah_set_dlid(&mut attr, self.lid) };
        if let Some(gid) = self.gid {
            attr.ah_flags = bindings::IB_AH_GRH as u8;
            attr.grh.dgid.raw = gid.octets();
            attr.grh.sgid_index = self.source_gid_index;
            attr.grh.hop_limit = HOP_LIMIT;
        }
        Ok(attr)
    }
}

impl Adapter {
    /// Sleeps.
    pub(crate) fn query_port(&self, port: u32) -> Result<bindings::ib_port_attr> {
        let _guard = self.node().enter()?;
        let mut attr = pin_init::zeroed();
        // SAFETY: The device is valid inside the gate, and the core checks the port.
        to_result(unsafe { bindings::ib_query_port(self.as_raw(), port, &mut attr) })?;
        Ok(attr)
    }

    /// Calls `read` with an entry of a port's GID table, which is valid for that call.
    pub(super) fn with_gid_entry<T>(
        &self,
        port: u32,
        index: u8,
        read: impl FnOnce(*const bindings::ib_gid_attr) -> Result<T>,
    ) -> Result<T> {
        let _guard = self.node().enter()?;
        // SAFETY: The device is valid inside the gate, and the core checks the port and index.
        let entry = unsafe { bindings::rdma_get_gid_attr(self.as_raw(), port, index.into()) };
        let value = read(from_err_ptr(entry.cast_mut())?);
        // SAFETY: This pairs with the get above.
        unsafe { bindings::rdma_put_gid_attr(entry) };
        value
    }

    pub(crate) fn gid(&self, port: u32, index: u8) -> Result<Ipv6Addr> {
        // SAFETY: The entry is valid, and any bytes are a GID.
        self.with_gid_entry(port, index, |entry| Ok(unsafe { (*entry).gid.raw }.into()))
    }

    /// The address of `port` itself, for a QP. `ib_modify_qp` resolves no MAC for a kernel caller.
    pub(super) fn loopback_address(&self, port: u32) -> Result<bindings::rdma_ah_attr> {
        let path = Path::loopback_on(self, port)?;
        let mut attr = path.to_raw(self)?;
        if self.is_roce(port) {
            let mut dmac = [0; 6];
            self.with_gid_entry(port, path.source_gid_index, |entry| {
                // SAFETY: The entry is valid, the VLAN is optional, and `dmac` holds a MAC address.
                to_result(unsafe {
                    bindings::rdma_read_gid_l2_fields(entry, null_mut(), dmac.as_mut_ptr())
                })
            })?;
            attr.__bindgen_anon_1.roce = bindings::roce_ah_attr { dmac };
        }
        Ok(attr)
    }

    pub(super) fn is_roce(&self, port: u32) -> bool {
        let valid = self.check_port(port).and_then(|()| self.node().enter());
        // SAFETY: The device is valid inside the gate, and has that port.
        valid.is_ok_and(|_guard| unsafe {
            bindings::ibal_helper_rdma_protocol_roce(self.as_raw(), port)
        })
    }
}

pub(crate) struct AddressInner {
    node: Arc<Node>,
    pub(crate) domain: Arc<DomainInner>,
    ah: IbPtr<bindings::ib_ah>,
}

impl AddressInner {
    pub(crate) fn create(domain: &Arc<DomainInner>, path: &Path) -> Result<Handle<Self>> {
        // SAFETY: The attributes name no GID entry.
        unsafe { Self::from_raw(domain, path.to_raw(&domain.adapter)?) }
    }

    /// # Safety
    ///
    /// The GID entry in `attr` is null, or held for the call.
    pub(crate) unsafe fn from_raw(
        domain: &Arc<DomainInner>,
        mut attr: bindings::rdma_ah_attr,
    ) -> Result<Handle<Self>> {
        // Of the two verbs, only this one finds a RoCE destination's MAC address. Without udata it
        // makes a kernel handle.
        // SAFETY: `make` gives a valid PD, and `attr` is valid.
        Self::make(domain, |pd| unsafe {
            bindings::rdma_create_user_ah(pd, &mut attr, null_mut())
        })
    }

    /// The way back to the sender of a datagram that came in on `port`.
    pub(crate) fn back_to(
        domain: &Arc<DomainInner>,
        port: u32,
        arrival: &Arrival,
        grh: &[u8; size_of::<bindings::ib_grh>()],
    ) -> Result<Handle<Self>> {
        // The core takes this for granted on RoCE.
        if !arrival.has_grh && domain.adapter.is_roce(port) {
            return Err(EINVAL);
        }
        let wc = arrival.to_raw();
        // SAFETY: The sizes are equal, and any bytes are a GRH.
        let grh = unsafe { grh.as_ptr().cast::<bindings::ib_grh>().read_unaligned() };
        domain.adapter.check_port(port)?;
        // SAFETY: `make` gives a valid PD, whose device has that port. The rest is borrowed.
        Self::make(domain, |pd| unsafe {
            bindings::ib_create_ah_from_wc(pd, &wc, &grh, port)
        })
    }

    /// `verb` is called inside the domain's gate, and returns a new handle or an error pointer.
    fn make(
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
        let Some(ah) = self.ah.made() else { return };
        let flags = bindings::RDMA_DESTROY_AH_SLEEPABLE;
        // SAFETY: The handle is ours. A send holds it until it completes, or the domain goes and
        // has stopped its queues.
        let destroyed = unsafe { bindings::rdma_destroy_ah_user(ah, flags, null_mut()) };
        if let Err(error) = to_result(destroyed) {
            log_err!(error, "{} leaks its address handle", &*self.node);
        }
    }
}

/// An address handle: a [`Path`] that datagram queues in one domain can send along.
#[derive(Clone)]
pub struct Address(pub(crate) Handle<AddressInner>);

impl_object!(Address);

impl Address {
    /// Sleeps; on RoCE, while it resolves the destination.
    pub fn new(domain: &Domain, path: &Path) -> Result<Self> {
        AddressInner::create(domain.0.arc(), path).map(Self)
    }
}

/// The receiver of a datagram.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// The way to the receiver's port.
    pub address: &'a Address,
    /// The number of the receiving queue.
    pub queue: u32,
    /// The key that the receiving queue expects.
    pub qkey: u32,
}

impl SendWr {
    /// The request is valid while `to.address` is held and its domain is not released.
    pub(crate) fn datagram(from: Sge, to: &Destination<'_>) -> Self {
        let mut this = Self::send(from, None);
        this.wr.ud.ah = to.address.0.ah.get();
        this.wr.ud.remote_qpn = to.queue;
        this.wr.ud.remote_qkey = to.qkey;
        this
    }
}
