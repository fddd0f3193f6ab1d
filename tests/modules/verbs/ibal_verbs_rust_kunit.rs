// SPDX-License-Identifier: GPL-2.0

//! Tests of clients, domains, queues and connections, as a ULP in safe Rust. They need an rxe link.

mod connections;
mod lifecycle;
mod promises;
mod queues;
#[path = "../common/rig.rs"]
mod rig;

use ibal::{Buffer, Client, Device, Domain, Path, Queue};
use kernel::prelude::*;
use rig::Mailbox;

module! {
    type: VerbsTest,
    name: "ibal_verbs_rust_kunit",
    description: "Tests of ibal's verbs",
    license: "GPL",
}

struct VerbsTest;

impl kernel::Module for VerbsTest {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}

const PORT: u32 = 1;

fn this_module() -> &'static ThisModule {
    kernel::module::this_module::<VerbsTest>()
}

/// The fields drop in this order.
struct Rig {
    domain: Domain,
    device: Device,
    client: Client,
}

impl Rig {
    fn new() -> Result<Self> {
        let client = Client::open(this_module(), c"verbs_test", ())?;
        let has_loopback = |device: &Device| Path::loopback(device, PORT).is_ok();
        let device = client.devices().filter(has_loopback).last().ok_or(ENODEV)?;
        let domain = Domain::new(&device)?;
        Ok(Self {
            domain,
            device,
            client,
        })
    }

    fn loopback(&self) -> Result<Queue> {
        Queue::builder(&self.domain)
            .send_depth(2)
            .recv_depth(2)
            .loopback(PORT)
    }
}

fn buffer_of(bytes: &[u8]) -> Result<Buffer> {
    bytes.try_into()
}

/// Outcomes of operations, with their buffers.
type Outcomes = Mailbox<(Result, Buffer)>;

fn into<T: 'static>(outcomes: &Outcomes) -> impl FnOnce(Result<T>, Buffer) + Send + 'static {
    let outcomes = outcomes.clone();
    move |outcome, buffer| outcomes.post((outcome.map(drop), buffer))
}

/// Sends `bytes` from one queue to a receive on the other, and tells whether they arrived.
fn carries(from: &Queue, to: &Queue, bytes: &[u8]) -> Result<bool> {
    let (sent, received) = (Outcomes::new()?, Outcomes::new()?);
    to.recv(Buffer::new(bytes.len() + 8)?, into(&received))?;
    from.send(buffer_of(bytes)?, into(&sent))?;
    sent.take()?.0?;
    let (outcome, buffer) = received.take()?;
    outcome.map(|()| *buffer == *bytes)
}
