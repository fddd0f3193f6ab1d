// SPDX-License-Identifier: GPL-2.0

//! Requests to the SA, and to the performance agents of other ports.

use crate::module_parameters::{retries, timeout_ms};
use ibal::{
    Device, Domain, Mad, MadAgent, MadHeader, MadPeer, MadPool, NodeRecord, PathRecord, Pending,
    PoolKey, Retry, SaHeader,
};
use kernel::{prelude::*, time::Delta};

const GET: u8 = 0x01;
const PERFORMANCE_CLASS: u8 = 0x04;
const PORT_COUNTERS: u16 = 0x12;
/// Where a performance MAD has its attribute.
const PERFORMANCE_DATA: usize = 64;

/// A local port, with an agent for each of the two classes.
pub(crate) struct Port {
    device: Device,
    number: u32,
    key: PoolKey,
    sa: MadAgent,
    performance: MadAgent,
}

impl Port {
    pub(crate) fn open(device: &Device, number: u32) -> Result<Self> {
        let pool = MadPool::builder_for(device).max(16).build()?;
        let key = PoolKey::new(&pool, &Domain::shared(device)?)?;
        let agent = |class| MadAgent::builder(device, number, &key, class);
        Ok(Self {
            sa: agent(SaHeader::CLASS).version(SaHeader::VERSION).build()?,
            performance: agent(PERFORMANCE_CLASS).build()?,
            device: device.clone(),
            number,
            key,
        })
    }

    fn query(&self, method: u8, attribute_id: u16) -> Result<Mad> {
        let mut mad = self.key.get_wait(None)?;
        let header = MadHeader::of_mut(mad.bytes_mut())?;
        header.set_method(method).set_attribute_id(attribute_id);
        Ok(mad)
    }

    pub(crate) fn nodes(&self) -> Result<Mad> {
        let query = self.query(SaHeader::GET_TABLE, NodeRecord::ATTRIBUTE_ID)?;
        ask(&self.sa, query, &MadPeer::sa(&self.device, self.number)?)
    }

    /// The paths from this port to `dlid`, or to anywhere.
    pub(crate) fn paths(&self, dlid: Option<u16>) -> Result<Mad> {
        let slid = self.device.query_port(self.number)?.lid.try_into()?;
        let mut query = self.query(SaHeader::GET_TABLE, PathRecord::ATTRIBUTE_ID)?;
        let mask = PathRecord::SLID | dlid.map_or(0, |_| PathRecord::DLID);
        SaHeader::of_mut(query.bytes_mut())?.set_component_mask(mask);
        let record = PathRecord::of_mut(query.bytes_mut())?;
        record.set_slid(slid).set_dlid(dlid.unwrap_or(0));
        ask(&self.sa, query, &MadPeer::sa(&self.device, self.number)?)
    }

    /// The attribute PortCounters of the port that `node` describes.
    pub(crate) fn counters(&self, node: &NodeRecord) -> Result<[u8; 44]> {
        let paths = self.paths(Some(node.lid()))?;
        let path = PathRecord::table(paths.bytes())?.next();
        let peer = MadPeer::for_path(&self.device, self.number, path.ok_or(EHOSTUNREACH)?)?;

        let mut query = self.query(GET, PORT_COUNTERS)?;
        let port_select = query.bytes_mut().get_mut(PERFORMANCE_DATA + 1);
        *port_select.ok_or(EMSGSIZE)? = node.port();
        let response = ask(&self.performance, query, &peer)?;
        if MadHeader::of(response.bytes())?.status() != 0 {
            return Err(EREMOTEIO);
        }
        let data = response.bytes().get(PERFORMANCE_DATA..);
        data.and_then(<[u8]>::first_chunk).copied().ok_or(EPROTO)
    }
}

fn ask(agent: &MadAgent, query: Mad, peer: &MadPeer) -> Result<Mad> {
    let retry = Retry::new(
        Delta::from_millis(timeout_ms.value().into()),
        retries.value(),
    );
    let (promise, response) = Pending::new()?;
    agent.request(query, peer, retry, |response, _| promise.keep(response))?;
    response.wait(None)?
}
