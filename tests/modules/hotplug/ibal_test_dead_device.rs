// SPDX-License-Identifier: GPL-2.0

//! Keeps receives posted on a mock device, and logs what `dead_device.sh` then brings about.

#[path = "../common/rig.rs"]
mod rig;

use ibal::{
    Buffer, Client, ClientOps, Device, Domain, Event, MadEndpoint, MadPool, PoolKey, Queue,
};
use kernel::{prelude::*, str::CString};
use rig::Mailbox;

module! {
    type: DeadDevice,
    name: "ibal_test_dead_device",
    description: "Test ULP for ibal on a device that fails",
    license: "GPL",
}

struct DeadDevice {
    _endpoint: MadEndpoint,
    _client: Client,
}

/// Sends once on its queue when the device has failed.
struct Mourner(Mailbox<Queue>);

impl ClientOps for Mourner {
    fn event(&self, device: &Device, event: Event) {
        if event != Event::Fatal || !is_chosen(device) {
            return;
        }
        pr_info!("{} is dead\n", device);
        if let (Some(queue), Ok(buffer)) = (self.0.try_take(), Buffer::new(64)) {
            let _ = queue.send(buffer, |sent, _| pr_info!("the send ends: {:?}\n", sent));
        }
    }
}

/// Behind the IOMMU, the device notices memory that is no longer mapped.
fn is_chosen(device: &Device) -> bool {
    CString::try_from_fmt(fmt!("{}", device)).is_ok_and(|name| name.to_bytes() == b"mock_iommu")
}

impl kernel::Module for DeadDevice {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let queues = Mailbox::new()?;
        let client = Client::open(module, c"dead_device", Mourner(queues.clone()))?;
        let domain = Domain::new(&client.devices().find(is_chosen).ok_or(ENODEV)?)?;

        let queue = Queue::builder(&domain).loopback(1)?;
        queue.recv(Buffer::new(64)?, |received, _| {
            pr_info!("the receive ends: {:?}\n", received.map(drop));
        })?;
        queues.post(queue);

        let key = PoolKey::new(&MadPool::builder(&client).build()?, &domain)?;
        let endpoint = MadEndpoint::builder(&key, 1, 1).recv_depth(4);
        Ok(Self {
            _endpoint: endpoint.open(|_, _| pr_info!("a MAD arrives\n"))?,
            _client: client,
        })
    }
}
