// SPDX-License-Identifier: GPL-2.0

//! Paths between the two ends, in the partitions that `opensm.sh` configures.

use crate::*;

const DEFAULT: u16 = 0xffff;
const SHARED: u16 = 0x8002;
const NEAR_ONLY: u16 = 0x8003;
const CLASS: u8 = 0x09;

/// The SA's path from the near end to the far one.
fn path_in(fabric: &Fabric, pkey: u16) -> Result<MadPeer> {
    let Fabric { near, far, .. } = fabric;
    let mut query = near.mad(SaHeader::GET_TABLE, PathRecord::ATTRIBUTE_ID)?;
    let mask = PathRecord::SGID | PathRecord::DGID | PathRecord::PKEY;
    let mask = mask | PathRecord::SERVICE_LEVEL;
    SaHeader::of_mut(query.bytes_mut())?.set_component_mask(mask);
    let record = PathRecord::of_mut(query.bytes_mut())?;
    record
        .set_sgid(near.gid()?)
        .set_dgid(far.gid()?)
        .set_pkey(pkey);
    record.set_service_level(3);
    let table = near.ask_sa(&near.sa_agent().build()?, query)?;
    // The last one starts at a LID with path bits.
    let record = PathRecord::table(table.bytes())?.max_by_key(|path| path.slid());
    let record = record.ok_or(EHOSTUNREACH)?;
    ensure!(MadPeer::for_path(&far.rig.device, PORT, record) == Err(EADDRNOTAVAIL));
    MadPeer::for_path(&near.rig.device, PORT, record)
}

/// An echo service at the far end, and where each of its requests came from.
fn echo(far: &End, pkey: u16) -> Result<(MadAgent, Mailbox<MadPeer>)> {
    let senders = Mailbox::new()?;
    let post = senders.sender();
    let agent = far
        .agent(CLASS)
        .pkey(pkey)
        .serve(&[GET], move |mad, from| {
            post(*from);
            Some(mad)
        })?;
    Ok((agent, senders))
}

pub(crate) fn agents(fabric: &Fabric, _: Output<'_, '_>) -> Result {
    let Fabric { near, far, .. } = fabric;
    let (shared, default) = (path_in(fabric, SHARED)?, path_in(fabric, DEFAULT)?);
    ensure!(Ok(shared.pkey_index) == near.rig.device.find_pkey(PORT, SHARED & 0x7fff));
    ensure!(shared.pkey_index != default.pkey_index && shared.path_bits != 0);
    ensure!(shared.path.service_level == 3 && shared.path.gid.is_none());
    ensure!(shared.path.rate == 3);
    ensure!(path_in(fabric, NEAR_ONLY) == Err(EHOSTUNREACH));
    ensure!(far.rig.device.find_pkey(PORT, NEAR_ONLY) == Err(ENOENT));
    ensure!(far.rig.device.find_pkey(PORT, 0x8000) == Err(EINVAL));
    ensure!(far.agent(CLASS).pkey(NEAR_ONLY).build().err() == Some(ENOENT));

    let (server, senders) = echo(far, SHARED)?;
    let (open, confined) = (near.agent(CLASS), near.agent(CLASS).pkey(SHARED));
    let (open, confined) = (open.build()?, confined.build()?);
    // The link keeps its order, so the server has dropped this one before it gets the next.
    open.request(near.mad(GET, 0)?, &default, no_retry(), |_, _| ())?;
    ask(&open, near.mad(GET, 0)?, &shared, no_retry())?;
    ask(&confined, near.mad(GET, 0)?, &default, no_retry())?;
    ensure!(senders.count() == 2);
    while let Some(from) = senders.try_take() {
        ensure!(Ok(from.pkey_index) == far.rig.device.find_pkey(PORT, SHARED));
    }
    server.destroy();
    Ok(())
}

pub(crate) fn datagrams(fabric: &Fabric, _: Output<'_, '_>) -> Result {
    let Fabric { near, far, .. } = fabric;
    let address = Address::new(&near.rig.domain, &path_in(fabric, SHARED)?.path)?;
    let endpoint = |pkey| MadEndpoint::builder(&far.key, PORT, QKEY).pkey(pkey);
    ensure!(endpoint(NEAR_ONLY).open(|_, _| ()).err() == Some(ENOENT));
    ensure!(far.rig.queue().pkey(NEAR_ONLY).datagram(PORT, QKEY).err() == Some(ENOENT));

    let arrivals = Mailbox::new()?;
    let post = arrivals.sender();
    let endpoint = endpoint(SHARED).open(move |_, mad| post(mad.bytes()[1]))?;
    for pkey in [0, DEFAULT, NEAR_ONLY, SHARED] {
        let queue = near.rig.queue().pkey(pkey).datagram(PORT, QKEY)?;
        let (mut mad, to) = (filled(256, 1)?, destination(&address, endpoint.number()));
        mad[1] = pkey as u8;
        wait(|done| queue.send_to(mad, &to, |sent, _| done.keep(sent)))??;
    }
    ensure!(arrivals.take()? == SHARED as u8);
    Ok(())
}

/// Returns when the subnet manager has taken the shared partition away.
pub(crate) fn lost_partition(fabric: &Fabric, _: Output<'_, '_>) -> Result {
    let far = &fabric.far;
    let agent = far.agent(CLASS).pkey(SHARED).build()?;
    let kept = far.rig.queue().pkey(DEFAULT).datagram(PORT, QKEY)?;
    let lost = far.rig.queue().pkey(SHARED).datagram(PORT, QKEY)?;
    let endpoint = MadEndpoint::builder(&far.key, PORT, QKEY).pkey(SHARED);
    let endpoint = endpoint.open(|_, _| ())?;
    release_of(&endpoint)?.take()?;
    ensure!(eventually(|| !lost.is_live()) && kept.is_live());
    ensure!(lost.end_reason() == Some(EndReason::AddressChanged));
    let own = MadPeer::new(far.rig.path()?);
    ensure!(ask(&agent, far.mad(GET, 0)?, &own, no_retry()).err() == Some(ENOENT));
    Ok(())
}

pub(crate) fn global_route(fabric: &Fabric, _: Output<'_, '_>) -> Result {
    let Fabric { near, far, .. } = fabric;
    let ((server, senders), client) = (echo(far, 0)?, near.agent(CLASS).build()?);
    let mut peer = path_in(fabric, DEFAULT)?;
    peer.path.gid = Some(far.gid()?.into());
    (peer.path.traffic_class, peer.path.flow_label) = (0xa7, 0xb_cdef);
    let response = ask(&client, near.mad(GET, 0)?, &peer, no_retry())?;
    let from = senders.take()?.path;
    ensure!(from.gid == Some(near.gid()?.into()));
    ensure!((from.traffic_class, from.flow_label) == (0xa7, 0xb_cdef));
    ensure!(response.grh()[..4] == [0x6a, 0x7b, 0xcd, 0xef]);

    let edits: [fn(&mut Path); 3] = [
        |path| path.flow_label = 1 << 20,
        |path| path.service_level = 16,
        |path| path.rate = 64,
    ];
    for edit in edits {
        let mut path = peer.path;
        edit(&mut path);
        ensure!(Address::new(&near.rig.domain, &path).err() == Some(EINVAL));
    }
    server.destroy();
    Ok(())
}
