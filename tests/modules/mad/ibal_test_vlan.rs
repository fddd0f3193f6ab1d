// SPDX-License-Identifier: GPL-2.0

//! As it loads, has an endpoint answer a MAD along the newest address of the device under test.

#[path = "../common/rig.rs"]
mod rig;

use rig::*;

test_module!(
    "ibal_test_vlan",
    "Test ULP for ibal's MAD endpoints on a VLAN",
    () = answer()
);

fn answer() -> Result {
    let rig = Rig::open(c"vlan", env().device())?;
    let (key, path, inbox) = (rig.pool_key()?, rig.path()?, Mailbox::new()?);
    let post = inbox.sender();
    let endpoint = MadEndpoint::builder(&key, PORT, QKEY).open(move |_, mad| post(mad))?;

    let mut mad = key.get()?;
    MadHeader::of_mut(mad.bytes_mut())?.set_base_version(1);
    let info = mad.info_mut();
    (info.remote_qpn, info.remote_qkey) = (endpoint.number(), QKEY);
    endpoint.send(mad, &Address::new(&rig.domain, &path)?, |_, _| ())?;

    let mut mad = inbox.take()?;
    let sender = endpoint.sender_of(&mad)?;
    mad.info_mut().remote_qkey = QKEY;
    endpoint.send(mad, &sender, |_, _| ())?;
    inbox.take()?;
    pr_info!("answered at {:?}\n", path.gid);
    Ok(())
}
