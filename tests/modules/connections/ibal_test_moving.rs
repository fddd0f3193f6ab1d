// SPDX-License-Identifier: GPL-2.0

//! Listens on 198.18.0.1 and connects to itself, while a script moves that address or deletes its
//! device. As it unloads, it logs what became of both, and connects again.

mod pair;
#[path = "../common/rig.rs"]
mod rig;

use core::net::{Ipv4Addr, SocketAddr};
use pair::*;
use rig::*;

test_module!(
    "ibal_test_moving",
    "Test ULP for an address that moves",
    Ulp = Ulp::new(),
    params: {
        busy: bool {
            default: false,
            description: "Also keep a request waiting for a busy handler, on port 7301",
        },
    },
);

const IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

struct Logger;

impl ClientOps for Logger {
    fn event(&self, device: &Device, event: Event) {
        if let Event::PortDown(port) | Event::PortChanged(port) = event {
            let attr = device.query_port(port);
            let has_ip = |gid: &Gid| gid.address == IP.to_ipv6_mapped();
            let state = attr.map(|attr| (attr.state, attr.gids.iter().any(has_ip)));
            pr_info!("{} has changed: {:?}\n", device, state);
        }
    }
}

struct Ulp {
    old: Pair,
    server: Server,
    /// The busy listener, and what lets its handler return.
    busy: Option<(Listener, Mailbox<()>)>,
    client: Client,
}

impl Ulp {
    fn new() -> Result<Self> {
        let client = open_client(c"moving", Logger)?;
        let server = Server::new(CmId::builder(&client), (IP, 0).into())?;
        let old = server.connect(CmId::builder(&client))?;
        ensure!(old.talks()?);
        pr_info!("listening on {}\n", server.listener.local_addr().port());
        let busy = module_parameters::busy.value();
        Ok(Self {
            busy: busy.then(|| Self::keep_busy(&client)).transpose()?,
            old,
            server,
            client,
        })
    }

    fn keep_busy(client: &Client) -> Result<(Listener, Mailbox<()>)> {
        let go = Mailbox::new()?;
        let (gate, any) = (go.clone(), (Ipv4Addr::UNSPECIFIED, 7301).into());
        let listener = Listener::bind(client, any, move |_| {
            while gate.count() == 0 {
                sleep_ms(10);
            }
            Ok(())
        })?;
        for _ in 0..2 {
            let queue = queue_for(&CmId::resolve(client, SocketAddr::from((IP, 7301)))?)?;
            spawn(move || queue.connect(&[]))?;
        }
        Ok((listener, go))
    }

    fn connect_again(&self) -> Result {
        let new = self.server.connect(CmId::builder(&self.client))?;
        ensure!(new.talks()?);
        pr_info!("connected again on {}\n", new.passive.id.device()?);
        Ok(())
    }
}

impl Drop for Ulp {
    fn drop(&mut self) {
        if let Some((_, go)) = &self.busy {
            go.post(());
        }
        let reasons = [&self.old.active, &self.old.passive].map(|end| end.queue.end_reason());
        pr_info!("the old connection: {:?}\n", reasons);
        if !self.server.listener.is_live() {
            pr_info!("the listener has ended\n");
        } else if let Err(error) = self.connect_again() {
            pr_info!("no new connection: {:?}\n", error);
        }
    }
}
