// SPDX-License-Identifier: GPL-2.0

//! Tables, errors and subscriptions of the SA, from the far end.

use crate::*;

const REPORT: u8 = 0x06;
const NOTICE: u16 = 0x02;
const INFORM_INFO: u16 = 0x03;
const SERVICE_RECORD: u16 = 0x31;
const MEMBER_RECORD: u16 = 0x38;

/// Each fills most of a segment, so the table takes six windows.
const SERVICES: u64 = 200;
const SERVICE_BYTES: usize = 176;
const TRAP_GROUP_CREATED: u16 = 66;
const MGID: u128 = 0xff15_0000_0000_0000_0000_0000_0000_ba15;

impl End {
    pub(crate) fn sa_agent(&self) -> MadAgentBuilder<'_> {
        self.agent(SaHeader::CLASS).version(SaHeader::VERSION)
    }

    /// A query whose record has each of `fields` at its offset.
    fn query(&self, method: u8, id: u16, mask: u64, fields: &[(usize, &[u8])]) -> Result<Mad> {
        let mut mad = self.mad(method, id)?;
        SaHeader::of_mut(mad.bytes_mut())?.set_component_mask(mask);
        for (offset, bytes) in fields {
            mad.bytes_mut()[56 + offset..][..bytes.len()].copy_from_slice(bytes);
        }
        Ok(mad)
    }

    pub(crate) fn ask_sa(&self, agent: &MadAgent, query: Mad) -> Result<Mad> {
        let sa = MadPeer::sa(&self.rig.device, PORT)?;
        ask(agent, query, &sa, retry_every(500))
    }

    /// Returns once the SA has taken the record.
    fn set(&self, agent: &MadAgent, id: u16, mask: u64, fields: &[(usize, &[u8])]) -> Result {
        let sa = MadPeer::sa(&self.rig.device, PORT)?;
        let response = ask(agent, self.query(SET, id, mask, fields)?, &sa, no_retry())?;
        ensure!(SaHeader::records(response.bytes(), id, 8)?.count() == 1);
        Ok(())
    }
}

pub(crate) fn register_services(fabric: &Fabric, _: Output<'_, '_>) -> Result {
    let (far, agent) = (&fabric.far, fabric.far.sa_agent().build()?);
    for id in 1..=SERVICES {
        let (id, gid) = ((id * id).to_be_bytes(), far.gid()?.to_be_bytes());
        // The ID, the GID, the P_Key, and a lease without end.
        let fields = [(0, &id[..]), (8, &gid), (24, &[0xff; 2]), (28, &[0xff; 4])];
        far.set(&agent, SERVICE_RECORD, 0b1_0111, &fields)?;
    }
    Ok(())
}

pub(crate) fn list_services(fabric: &Fabric, f: Output<'_, '_>) -> Result {
    let (far, agent) = (&fabric.far, fabric.far.sa_agent().build()?);
    let table = far.ask_sa(&agent, far.mad(SaHeader::GET_TABLE, SERVICE_RECORD)?)?;
    for record in SaHeader::records(table.bytes(), SERVICE_RECORD, SERVICE_BYTES)? {
        ensure!(record[8..24] == far.gid()?.to_be_bytes());
        let id = u64::from_be_bytes(*record.first_chunk().ok_or(EPROTO)?);
        writeln!(f, "{id:#018x}")?;
    }
    Ok(())
}

pub(crate) fn errors(fabric: &Fabric, _: Output<'_, '_>) -> Result {
    let (far, agent) = (&fabric.far, fabric.far.sa_agent().build()?);
    let nodes = |method, lid: u16| {
        let lid = [(0, &lid.to_be_bytes()[..])];
        let query = far.query(method, NodeRecord::ATTRIBUTE_ID, NodeRecord::LID, &lid)?;
        far.ask_sa(&agent, query)
    };
    let own_lid = far.rig.device.query_port(PORT)?.lid as u16;
    for method in [GET, SaHeader::GET_TABLE] {
        ensure!(NodeRecord::table(nodes(method, 999)?.bytes())?.count() == 0);
        let found = nodes(method, own_lid)?;
        ensure!(NodeRecord::table(found.bytes())?
            .map(NodeRecord::lid)
            .eq([own_lid]));
        ensure!(PathRecord::table(found.bytes()).err() == Some(EINVAL));
        let too_long = SaHeader::records(found.bytes(), NodeRecord::ATTRIBUTE_ID, 201);
        ensure!(too_long.err() == Some(EPROTO));
    }
    // More than one node matches.
    let refusal = far.ask_sa(&agent, far.mad(GET, NodeRecord::ATTRIBUTE_ID)?)?;
    ensure!(NodeRecord::table(refusal.bytes()).err() == Some(EREMOTEIO));
    Ok(())
}

/// Subscribes to the creation of multicast groups, and creates one.
pub(crate) fn subscribe_and_hear(fabric: &Fabric, _: Output<'_, '_>) -> Result {
    let (far, reports) = (&fabric.far, Mailbox::new()?);
    let post = reports.sender();
    let agent = far.sa_agent().serve(&[REPORT], move |mad, from| {
        post((mad.bytes().first_chunk::<256>().copied(), from.path.lid));
        Some(mad)
    })?;
    let trap = TRAP_GROUP_CREATED.to_be_bytes();
    // Any LID; generic, and subscribe; any type; the trap; QP1; any producer.
    let subscription = [
        (16, &[0xff; 2][..]),
        (22, &[1, 1, 0xff, 0xff]),
        (26, &trap),
        (28, &[0, 0, 1, 18]),
        (33, &[0xff; 3]),
    ];
    far.set(&agent, INFORM_INFO, 0, &subscription)?;

    let (mgid, gid) = (MGID.to_be_bytes(), far.gid()?.to_be_bytes());
    // The MGID, the port's GID, the Q_Key, the P_Key, and a full member of a site-local group.
    let member = [
        (0, &mgid[..]),
        (16, &gid),
        (35, &[1]),
        (40, &[0xff; 2]),
        (48, &[0x51]),
    ];
    far.set(&agent, MEMBER_RECORD, 0x1_30c7, &member)?;

    let (report, from) = reports.take()?;
    let report = report.ok_or(EPROTO)?;
    ensure!(from == far.rig.device.query_port(PORT)?.sm_lid);
    ensure!(MadHeader::of(&report)?.attribute_id() == NOTICE);
    ensure!(report[56 + 4..][..2] == trap && report[56 + 16..][..16] == mgid);
    // The agent runs one callback at a time, so the ReportResp has left once this is answered.
    far.ask_sa(
        &agent,
        far.mad(SaHeader::GET_TABLE, NodeRecord::ATTRIBUTE_ID)?,
    )?;
    agent.destroy();
    Ok(())
}
