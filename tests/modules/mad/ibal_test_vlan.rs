// SPDX-License-Identifier: GPL-2.0

//! As it loads, has an endpoint answer a MAD along the newest address of the first device.

#[path = "../common/rig.rs"]
mod rig;

use ibal::{Address, Client, Domain, MadEndpoint, MadHeader, MadPool, Path, PoolKey};
use kernel::prelude::*;
use rig::Mailbox;

module! {
    type: Vlan,
    name: "ibal_test_vlan",
    description: "Test ULP for ibal's MAD endpoints on a VLAN",
    license: "GPL",
}

const QKEY: u32 = 0x1234;

struct Vlan;

impl kernel::Module for Vlan {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = Client::open(module, c"vlan", ())?;
        let device = client.devices().next().ok_or(ENODEV)?;
        let domain = Domain::new(&device)?;
        let key = PoolKey::new(&MadPool::builder(&client).build()?, &domain)?;
        let inbox = Mailbox::new()?;
        let post = inbox.clone();
        let endpoint = MadEndpoint::builder(&key, 1, QKEY).open(move |_, mad| post.post(mad))?;

        let path = Path::loopback(&device, 1)?;
        let mut mad = key.get()?;
        MadHeader::of_mut(mad.bytes_mut())?.set_base_version(1);
        let info = mad.info_mut();
        (info.remote_qpn, info.remote_qkey) = (endpoint.number(), QKEY);
        endpoint.send(mad, &Address::new(&domain, &path)?, |_, _| ())?;

        let mut mad = inbox.take()?;
        let sender = endpoint.sender_of(&mad)?;
        mad.info_mut().remote_qkey = QKEY;
        endpoint.send(mad, &sender, |_, _| ())?;
        inbox.take()?;
        pr_info!("answered at {:?}\n", path.gid);
        Ok(Self)
    }
}
