// SPDX-License-Identifier: GPL-2.0

//! Operations on MADs.

use crate::*;

const CLASS: u8 = 0x36;
const OUI: u32 = 0x02ba15;
const GET: u8 = 0x01;
const HEADERS: usize = 40;

/// A request of `size` bytes, and its data.
fn new_request(session: &mut Session<'_>, size: usize) -> Result<(Mad, Buffer)> {
    let mut mad = session.key.get_wait(limit())?;
    let data = session.random_bytes(size - HEADERS)?;
    mad.resize(size)?;
    MadHeader::of_mut(mad.bytes_mut())?
        .set_base_version(1)
        .set_method(GET);
    mad.bytes_mut()[HEADERS..].copy_from_slice(&data);
    Ok((mad, data))
}

pub(crate) fn endpoint(session: &mut Session<'_>) -> Result<bool> {
    let ((mut mad, data), inbox) = (new_request(session, 256)?, Mailbox::new()?);
    let (builder, post) = (
        MadEndpoint::builder(&session.key, PORT, QKEY),
        inbox.sender(),
    );
    let endpoint = (builder.send_depth(1).recv_depth(1)).open(move |_, mad| post(mad))?;
    let address = Address::new(&session.domain, &Path::loopback(&session.device, PORT)?)?;
    mad.info_mut().remote_qpn = endpoint.number();
    mad.info_mut().remote_qkey = QKEY;
    wait(|done| endpoint.send(mad, &address, |sent, _| done.keep(sent)))??;
    let arrived = session.removal.wait_for(|| inbox.try_take())?;
    ensure!(arrived.bytes()[HEADERS..] == *data);
    Ok(true)
}

/// Half of them go by RMPP.
pub(crate) fn request(session: &mut Session<'_>) -> Result<bool> {
    let size = 256 * (1 + session.random.below(2));
    let (mad, data) = new_request(session, size)?;
    let peer = MadPeer::new(Path::loopback(&session.device, PORT)?);
    let agent = MadAgent::builder(&session.device, PORT, &session.key, CLASS).oui(OUI);
    let agent = agent.serve(&[GET], |mad, _| Some(mad))?;
    let retry = retry_every(1000);
    let response = wait(|done| agent.request(mad, &peer, retry, |got, _| done.keep(got)));
    // The next agent needs the method.
    agent.destroy();
    ensure!(response??.bytes()[HEADERS..] == *data);
    Ok(true)
}
