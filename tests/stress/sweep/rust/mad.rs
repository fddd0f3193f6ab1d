// SPDX-License-Identifier: GPL-2.0

//! Stories of MAD pools, endpoints and agents.

use crate::{rig::*, sweeper::*};
use kernel::sync::new_mutex;

const GET: u8 = 1;
const SEND: u8 = 3;
const UNSERVED: u8 = 0x10;

pub(crate) fn sweep_all() {
    sweep(c"rust_mad_pools", c"mock_bounce", pools);
    sweep(c"rust_elements", c"mock_iommu", elements);
    sweep(c"rust_endpoints", c"mock_bounce", endpoints);
    sweep(c"rust_mad_traffic", c"mock_bounce", traffic);
    sweep(c"rust_management", c"mock_bounce", management);
    sweep(c"rust_agents", env().device(), agents);
    sweep(c"rust_requests", env().device(), requests);
}

fn key(rig: &Rig, min: u32) -> Result<PoolKey> {
    let pool = MadPool::builder(&rig.client).min(min).grow(1).build()?;
    PoolKey::new(&pool, &rig.domain)
}

fn pools(rig: &Rig) -> Result {
    let pool = swept(c"MadPoolBuilder::build", c"memory", || {
        MadPool::builder(&rig.client).min(2).max(2).build()
    })?;
    let key = swept(c"PoolKey::new", c"memory", || {
        PoolKey::new(&pool, &rig.domain)
    })?;
    let _first = swept(c"PoolKey::get", c"dma_map", || key.get())?;
    let _second = swept(c"PoolKey::get_wait", c"dma_map", || key.get_wait(limit()))?;
    ensure!(pool.allocated() == 2 && key.outstanding() == 2);
    Ok(())
}

/// The pools start empty, so each get makes one grow.
fn elements(rig: &Rig) -> Result {
    let (key, other) = (key(rig, 0)?, key(rig, 0)?);
    let mut mad = swept(c"PoolKey::get", c"memory", || key.get())?;
    swept(c"PoolKey::get_wait", c"background", || {
        other.get_wait(limit())
    })?;
    mad.bytes_mut().fill(FILL);
    swept(c"Mad::resize", c"memory", || mad.resize(400))?;
    ensure!(mad.bytes().len() == 400 && mad.bytes().get(..256).is_some_and(is_filled));
    Ok(())
}

/// Sends a MAD to `endpoint` itself, and returns how that ended.
fn send_to_self(key: &PoolKey, endpoint: &MadEndpoint, address: &Address) -> Result {
    let mut mad = key.get_wait(limit())?;
    MadHeader::of_mut(mad.bytes_mut())?.set_base_version(1);
    mad.info_mut().remote_qpn = endpoint.number();
    mad.info_mut().remote_qkey = QKEY;
    wait(|promise| endpoint.send(mad, address, move |sent, _| promise.keep(sent)))?
}

fn own_address(rig: &Rig) -> Result<Address> {
    Address::new(&rig.domain, &rig.path()?)
}

fn endpoints(rig: &Rig) -> Result {
    let (key, inbox) = (key(rig, 4)?, Arc::pin_init(new_mutex!(None), GFP_KERNEL)?);
    let endpoint = swept(c"MadEndpointBuilder::open", c"memory", || {
        let (builder, inbox) = (MadEndpoint::builder(&key, 1, QKEY), inbox.clone());
        builder
            .send_depth(1)
            .recv_depth(2)
            .open(move |_, mad| *inbox.lock() = Some(mad))
    })?;
    // An endpoint whose pool failed it has no receive for a while, and drops what comes.
    let arrival = |address: &Address| -> Result<Mad> {
        *inbox.lock() = None;
        eventually(|| inbox.lock().is_some() || send_to_self(&key, &endpoint, address).is_err());
        inbox.lock().take().ok_or(ETIMEDOUT)
    };
    let mad = arrival(&own_address(rig)?)?;
    let sender = swept(c"MadEndpoint::sender_of", c"memory create_ah", || {
        endpoint.sender_of(&mad)
    })?;
    arrival(&sender).map(drop)
}

/// A refused post ends its endpoint, so each try has a new one.
fn traffic(rig: &Rig) -> Result {
    static ARRIVALS: Counter = Counter::new();
    let (key, address) = (key(rig, 4)?, own_address(rig)?);
    let open = || {
        ARRIVALS.set(0);
        let builder = MadEndpoint::builder(&key, 1, QKEY)
            .send_depth(1)
            .recv_depth(1);
        builder.open(|_, _| _ = ARRIVALS.bump())
    };
    let endpoint = swept_after(c"MadEndpoint::send", c"send_wr", open, |endpoint| {
        send_to_self(&key, &endpoint, &address).map(|()| endpoint)
    })?;
    ensure!(eventually(|| ARRIVALS.get() == 1 || !endpoint.is_live()));
    Ok(())
}

fn agent<'a>(rig: &'a Rig, key: &'a PoolKey) -> MadAgentBuilder<'a> {
    MadAgent::builder(&rig.device, 1, key, 0x33).oui(0x02ba13)
}

fn with_method(key: &PoolKey, method: u8) -> Result<Mad> {
    let mut mad = key.get_wait(limit())?;
    MadHeader::of_mut(mad.bytes_mut())?.set_method(method);
    Ok(mad)
}

fn agents(rig: &Rig) -> Result {
    let (key, peer) = (key(rig, 4)?, MadPeer::new(rig.path()?));
    let agent = swept(c"MadAgentBuilder::build", c"memory", || {
        agent(rig, &key).build()
    })?;
    swept_after(
        c"MadAgent::send",
        c"memory",
        || with_method(&key, SEND),
        |mad| {
            wait(|promise| {
                agent.send(mad, &peer, retry_every(100), move |sent, _| {
                    promise.keep(sent)
                })
            })?
        },
    )?;
    let ((promise, outcome), mad) = (Pending::new()?, with_method(&key, UNSERVED)?);
    let id = agent.request(mad, &peer, retry_every(100), move |got, _| {
        promise.keep(got.err())
    })?;
    swept(c"MadAgent::delay", c"none", || {
        agent.delay(id, Delta::from_secs(10))
    })?;
    swept(c"MadAgent::cancel", c"none", || agent.cancel(id))?;
    ensure!(outcome.wait(limit())? == Some(ECANCELED));
    Ok(())
}

fn requests(rig: &Rig) -> Result {
    let (key, peer) = (key(rig, 4)?, MadPeer::new(rig.path()?));
    let agent = swept(c"MadAgentBuilder::serve", c"memory", || {
        // It captures something, and so takes an allocation.
        agent(rig, &key).serve(&[GET], move |mad, from| {
            (from.path.port == peer.path.port).then_some(mad)
        })
    })?;
    let response = swept_after(
        c"MadAgent::request",
        c"memory",
        || with_method(&key, GET),
        |mad| {
            wait(|promise| {
                agent.request(mad, &peer, retry_every(100), move |got, _| {
                    promise.keep(got)
                })
            })?
        },
    )?;
    ensure!(MadHeader::of(response.bytes())?.method() == 0x80 | GET);
    Ok(())
}

fn management(rig: &Rig) -> Result {
    let (device, mut mad) = (&rig.device, [0; 256]);
    let attr = device.query_port(PORT)?;
    let record = PathRecord::of_mut(&mut mad)?.set_pkey(0x8001);
    let gid = attr.gids.first().ok_or(ENOENT)?.address.to_bits();
    record.set_slid(attr.lid as u16).set_sgid(gid);
    let index = swept(c"Device::find_pkey", c"none", || device.find_pkey(PORT, 1))?;
    let peer = swept(c"MadPeer::for_path", c"query_port", || {
        MadPeer::for_path(device, PORT, record)
    })?;
    ensure!(peer.pkey_index == index);
    // This port has no SA, which shows only after the call's one verb.
    swept(c"MadPeer::sa", c"query_port", || {
        match MadPeer::sa(device, PORT) {
            Err(EOPNOTSUPP) => Ok(()),
            other => other.and(Err(EEXIST)),
        }
    })
}
