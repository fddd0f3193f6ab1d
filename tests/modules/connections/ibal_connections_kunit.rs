// SPDX-License-Identifier: GPL-2.0

//! Tests of connections: their set-up, their options, their events, and what a device tells.

mod devices;
mod events;
mod handshake;
mod options;
mod pair;
#[path = "../common/rig.rs"]
mod rig;
mod shim;
mod srq_failures;

use core::net::{IpAddr, SocketAddr};
use pair::*;
use rig::*;

test_module!("ibal_connections_kunit", "Tests of ibal's connections");

fn on_both_transports(test: impl Fn(&Rig) -> Result) -> Result {
    on_devices(&[env().device(), env().siw_device()], &test)
}

fn ip_of(rig: &Rig) -> Result<IpAddr> {
    let ip = match rig.is_siw() {
        true => env().siw_ip4(),
        false => env().ip4(),
    };
    ip.ok_or(EADDRNOTAVAIL)
}

/// Port 0 on the rig's device.
fn any_port(rig: &Rig) -> Result<SocketAddr> {
    Ok((ip_of(rig)?, 0).into())
}

fn defaults(rig: &Rig) -> CmBuilder<'_> {
    CmId::builder(&rig.client)
}

fn connected(rig: &Rig) -> Result<Pair> {
    Server::new(defaults(rig), any_port(rig)?)?.connect(defaults(rig))
}

/// A listener whose requests the test answers.
fn listen_by_hand(rig: &Rig) -> Result<(Listener, Mailbox<CmId>)> {
    let requests = Mailbox::new()?;
    let post = requests.sender();
    let listener = Listener::bind(&rig.client, any_port(rig)?, move |request| {
        post(request);
        Ok(())
    })?;
    Ok((listener, requests))
}

/// Connects on another thread. The result arrives in the mailbox.
fn start_connect(rig: &Rig, to: &Listener) -> Result<(End, Mailbox<Result>)> {
    let end = End::new(CmId::resolve(&rig.client, to.local_addr())?)?;
    let queue = end.queue.clone();
    Ok((end, spawn(move || queue.connect(&[]))?))
}
