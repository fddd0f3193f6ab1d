// SPDX-License-Identifier: GPL-2.0

//! Typed views of the subnet administrator's (SA's) header, and of the records in its tables.
//!
//! `of` and `of_mut` give a MAD's first record, which in a query holds the values to match. `table`
//! gives each record of a response.

use super::header::{view, MadHeader, CLASS_SA};
use crate::{
    object::Resource,
    sys::log_err,
    verbs::{Device, MadPeer, Path, MAX_FLOW_LABEL, METHOD_RESP},
};
use core::net::Ipv6Addr;
use kernel::prelude::*;

/// Where the first record starts.
const DATA_OFFSET: usize = 56;
const GET_RESPONSE: u8 = 0x81;
const DELETE_RESPONSE: u8 = 0x95;
const STATUS_NO_RECORDS: u16 = 3 << 8;

view! {
    /// The header of the SA's class, which follows the [`RmppHeader`](crate::RmppHeader).
    ///
    /// # Examples
    ///
    /// Ask the SA for the nodes of the subnet, on an InfiniBand port:
    ///
    /// ```
    /// fn print_nodes(device: &Device, port: u32, key: &PoolKey) -> Result {
    ///     let builder = MadAgent::builder(device, port, key, SaHeader::CLASS);
    ///     let agent = builder.version(SaHeader::VERSION).build()?;
    ///
    ///     let mut query = key.get_wait(None)?;
    ///     MadHeader::of_mut(query.bytes_mut())?
    ///         .set_method(SaHeader::GET_TABLE)
    ///         .set_attribute_id(NodeRecord::ATTRIBUTE_ID);
    ///     let (sa, (promise, response)) = (MadPeer::sa(device, port)?, Pending::new()?);
    ///     agent.request(query, &sa, Retry::default(), |table, _| promise.keep(table))?;
    ///
    ///     for node in NodeRecord::table(response.wait(None)??.bytes())? {
    ///         pr_info!("LID {} is {:#018x}\n", node.lid(), node.port_guid());
    ///     }
    ///     Ok(())
    /// }
    /// # let (key, sa) = (rig.pool_key()?, MadPeer::sa(&rig.device, PORT));
    /// # assert_eq!(print_nodes(&rig.device, PORT, &key), sa.map(drop));
    /// ```
    SaHeader[36; 20] {
        "key that shows a trusted requester" sm_key, set_sm_key: u64 = 0;
        "distance between records, in units of 8 bytes"
            attribute_offset, set_attribute_offset: u16 = 8;
        "mask with a bit for each field of the record that a query sets"
            component_mask, set_component_mask: u64 = 12;
    }
}

view! {
    /// A NodeRecord of the SA: one port of a node.
    ///
    /// # Examples
    ///
    /// Make `query` ask for the node that has LID 5:
    ///
    /// ```
    /// # let query = &mut [0; 256];
    /// SaHeader::of_mut(query)?.set_component_mask(NodeRecord::LID);
    /// NodeRecord::of_mut(query)?.set_lid(5);
    /// # assert_eq!(query[55..58], [1, 0, 5]);
    /// ```
    NodeRecord[56; 108] {
        "port's base LID" lid, set_lid: u16 = 0;
        "node type: 1 for an adapter, 2 for a switch and 3 for a router"
            node_type, set_node_type: u8 = 6;
        "node's number of ports" ports, set_ports: u8 = 7;
        "node's GUID" node_guid, set_node_guid: u64 = 16;
        "port's GUID" port_guid, set_port_guid: u64 = 24;
        "port's number" port, set_port: u8 = 40;
    }
}

view! {
    /// A PathRecord of the SA. [`MadPeer::for_path`] makes it an address.
    ///
    /// # Examples
    ///
    /// Make `query` ask for the paths from LID 1 to LID 5:
    ///
    /// ```
    /// # let query = &mut [0; 256];
    /// SaHeader::of_mut(query)?.set_component_mask(PathRecord::SLID | PathRecord::DLID);
    /// PathRecord::of_mut(query)?.set_slid(1).set_dlid(5);
    /// # assert_eq!((query[55], &query[96..100]), (0x30, [0, 5, 0, 1].as_slice()));
    /// ```
    PathRecord[56; 64] {
        "destination's GID" dgid, set_dgid: u128 = 8;
        "source's GID" sgid, set_sgid: u128 = 24;
        "destination's LID" dlid, set_dlid: u16 = 40;
        "source's LID" slid, set_slid: u16 = 42;
        "hop limit, which is above 1 if the path leaves the subnet"
            hop_limit, set_hop_limit: u8 = 47;
        "traffic class" traffic_class, set_traffic_class: u8 = 48;
        "P_Key" pkey, set_pkey: u16 = 50;
    }
}

/// Returns the bytes of the records in a response, and the distance between them.
pub(crate) fn find_records(mad: &[u8], attribute_id: u16, size: usize) -> Result<(&[u8], usize)> {
    let header = MadHeader::of(mad)?;
    let (class, id, method) = (header.class(), header.attribute_id(), header.method());
    if class != CLASS_SA || method & METHOD_RESP == 0 || id != attribute_id || size == 0 {
        let why = "a MAD is no response of the SA for the attribute";
        return Err(log_err!(EINVAL, "{} {:#x}", why, attribute_id));
    }
    let data = match header.status() {
        0 => mad.get(DATA_OFFSET..).ok_or(EPROTO)?,
        STATUS_NO_RECORDS => &[],
        _ if header.is_busy() => return Err(EBUSY),
        status => {
            return Err(log_err!(
                EREMOTEIO,
                "the SA answers with status {status:#06x}"
            ))
        }
    };
    if data.is_empty() {
        return Ok((data, size));
    }
    // These have one record, and then padding.
    if matches!(method, GET_RESPONSE | DELETE_RESPONSE) {
        return Ok((data.get(..size).ok_or(EPROTO)?, size));
    }
    let stride = usize::from(SaHeader::of(mad)?.attribute_offset()) * 8;
    if stride < size {
        return Err(EPROTO);
    }
    Ok((data, stride))
}

impl SaHeader {
    /// The SA's management class.
    pub const CLASS: u8 = CLASS_SA;
    /// The version of the class that InfiniBand has today.
    pub const VERSION: u8 = 2;
    /// The method that asks for every record that matches.
    pub const GET_TABLE: u8 = super::header::METHOD_GET_TABLE;

    /// Returns the first `size` bytes of each record in `mad`, a response for `attribute_id`.
    ///
    /// The status "no records" gives none. Fails with `EBUSY` for the status BUSY, `EREMOTEIO` for
    /// any other, `EPROTO` if the records are shorter, or `EINVAL` if `mad` is no such response.
    pub fn records(
        mad: &[u8],
        attribute_id: u16,
        size: usize,
    ) -> Result<impl Iterator<Item = &[u8]>> {
        let (data, stride) = find_records(mad, attribute_id, size)?;
        Ok(data.chunks(stride).filter_map(move |it| it.get(..size)))
    }
}

impl NodeRecord {
    /// The record's attribute ID.
    pub const ATTRIBUTE_ID: u16 = 0x11;
    /// The component mask's bit for the LID.
    pub const LID: u64 = 1 << 0;
    /// The bit for the node's GUID.
    pub const NODE_GUID: u64 = 1 << 7;
    /// The bit for the port's GUID.
    pub const PORT_GUID: u64 = 1 << 8;

    /// Returns the records in the response `mad`. Fails as [`SaHeader::records`] does.
    pub fn table(mad: &[u8]) -> Result<impl Iterator<Item = &Self>> {
        let records = SaHeader::records(mad, Self::ATTRIBUTE_ID, size_of::<Self>())?;
        Ok(records.flat_map(Self::from_prefix))
    }

    /// Returns the node's description, up to the first NUL. The node chooses it: escape it in logs.
    pub fn description(&self) -> &[u8] {
        let text = &self.0[44..];
        text.split(|&byte| byte == 0).next().unwrap_or(text)
    }
}

impl PathRecord {
    /// The record's attribute ID.
    pub const ATTRIBUTE_ID: u16 = 0x35;
    /// The component mask's bit for the destination's GID.
    pub const DGID: u64 = 1 << 2;
    /// The bit for the source's GID.
    pub const SGID: u64 = 1 << 3;
    /// The bit for the destination's LID.
    pub const DLID: u64 = 1 << 4;
    /// The bit for the source's LID.
    pub const SLID: u64 = 1 << 5;
    /// The bit for the traffic class.
    pub const TRAFFIC_CLASS: u64 = 1 << 10;
    /// The bit for the P_Key.
    pub const PKEY: u64 = 1 << 13;
    /// The bit for the service level.
    pub const SERVICE_LEVEL: u64 = 1 << 15;

    /// Returns the records in the response `mad`. Fails as [`SaHeader::records`] does.
    pub fn table(mad: &[u8]) -> Result<impl Iterator<Item = &Self>> {
        let records = SaHeader::records(mad, Self::ATTRIBUTE_ID, size_of::<Self>())?;
        Ok(records.flat_map(Self::from_prefix))
    }

    /// Returns the flow label.
    pub fn flow_label(&self) -> u32 {
        u32::from_be_bytes([0, self.0[44], self.0[45], self.0[46]]) & MAX_FLOW_LABEL
    }

    /// Returns the service level.
    pub fn service_level(&self) -> u8 {
        self.0[53] & 0xf
    }

    /// Sets the service level to the low four bits of `level`.
    pub fn set_service_level(&mut self, level: u8) -> &mut Self {
        self.0[53] = self.0[53] & 0xf0 | level & 0xf;
        self
    }

    /// Returns the MTU in bytes, or 0 for a value that InfiniBand does not define.
    pub fn mtu(&self) -> u32 {
        match self.0[54] & 0x3f {
            code @ 1..=5 => 128 << code,
            _ => 0,
        }
    }

    /// Returns the rate, as `enum ib_rate` encodes it.
    pub fn rate(&self) -> u8 {
        self.0[55] & 0x3f
    }
}

impl MadPeer {
    /// Addresses QP1 at the end of `record`, a path from `port`, in its partition. Sleeps.
    ///
    /// The path has a GID only if it leaves the subnet, or if the port needs one. Fails with
    /// `EADDRNOTAVAIL` if `record` does not start at the port, `ENOENT` if the port is not in its
    /// partition, `EINVAL` or `ENODEV`.
    pub fn for_path(device: &Device, port: u32, record: &PathRecord) -> Result<Self> {
        let (adapter, _guard) = (&device.0.adapter, device.0.node().enter()?);
        let (attr, mut source) = (adapter.query_port(port)?, None);
        adapter.for_each_gid(port, &attr, &mut |gid| {
            source = source.or((gid.address.to_bits() == record.sgid()).then_some(gid.index));
            Ok(())
        })?;
        let path_bits = u32::from(record.slid()).wrapping_sub(attr.lid);
        let Some(source_gid_index) = source.filter(|_| path_bits >> attr.lmc.min(7) == 0) else {
            let why = "a path record has another port's LID or GID as its source";
            return Err(log_err!(EADDRNOTAVAIL, "{}", why));
        };
        let has_grh = record.hop_limit() > 1 || adapter.needs_grh(port)?;
        let path = Path {
            port,
            source_gid_index,
            gid: has_grh.then(|| Ipv6Addr::from_bits(record.dgid())),
            lid: record.dlid().into(),
            service_level: record.service_level(),
            traffic_class: record.traffic_class(),
            flow_label: record.flow_label(),
            rate: record.rate(),
        };
        Ok(Self {
            pkey_index: adapter.require_pkey(port, record.pkey())?,
            path_bits: path_bits as u8,
            ..Self::new(path)
        })
    }
}
