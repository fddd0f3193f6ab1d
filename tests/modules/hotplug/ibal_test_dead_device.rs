// SPDX-License-Identifier: GPL-2.0

//! Keeps receives posted on a mock device, and logs what `dead_device.sh` then brings about.

#[path = "../common/rig.rs"]
mod rig;

use rig::*;

test_module!(
    "ibal_test_dead_device",
    "Test ULP for ibal on a device that fails",
    (Option<MadEndpoint>, Client) = start()
);

/// Sends once on its queue when the device has failed.
struct Mourner(Mailbox<Queue>);

impl ClientOps for Mourner {
    fn event(&self, device: &Device, event: Event) {
        if event != Event::Fatal || !is_named(device, MOCK_IOMMU) {
            return;
        }
        pr_info!("{} is dead\n", device);
        if let (Some(queue), Ok(buffer)) = (self.0.try_take(), Buffer::new(64)) {
            let _ = queue.send(buffer, |sent, _| pr_info!("the send ends: {:?}\n", sent));
        }
    }
}

fn start() -> Result<(Option<MadEndpoint>, Client)> {
    let queues = Mailbox::new()?;
    let client = open_client(c"dead_device", Mourner(queues.clone()))?;
    // Behind the IOMMU, the device notices memory that is no longer mapped.
    let domain = Domain::new(&find_device(&client, MOCK_IOMMU).ok_or(ENODEV)?)?;

    let queue = Queue::builder(&domain).loopback(1)?;
    queue.recv(Buffer::new(64)?, |received, _| {
        pr_info!("the receive ends: {:?}\n", received.map(drop));
    })?;
    queues.post(queue);

    let key = PoolKey::new(&MadPool::builder(&client).build()?, &domain)?;
    let endpoint = MadEndpoint::builder(&key, 1, 1).recv_depth(4);
    match endpoint.open(|_, _| pr_info!("a MAD arrives\n")) {
        // qedr has no endpoints.
        Err(EOPNOTSUPP) => Ok((None, client)),
        endpoint => Ok((Some(endpoint?), client)),
    }
}
