// SPDX-License-Identifier: GPL-2.0

//! The manual's first ULP in Rust: it lets `rping -s -v` read a greeting from kernel memory.

#![forbid(unsafe_code)]

use core::net::Ipv4Addr;
use ibal::{Access, Buffer, Client, CmId, Domain, Exposed, FastRegPool, Mapped, Pending, Queue};
use kernel::{prelude::*, time::Delta};

module! {
    type: First,
    name: "ibal_first_rust",
    description: "A first ULP on ibal, in Rust",
    license: "GPL",
}

const SERVER: (Ipv4Addr, u16) = (Ipv4Addr::new(192, 0, 2, 1), 7174);
const GREETING: &[u8] = b"hello from Rust\0";
/// rping's messages: an address, a key and a length, all big-endian.
const MESSAGE_LEN: usize = 16;
const TIMEOUT: Option<Delta> = Some(Delta::from_secs(10));

struct First;

impl kernel::Module for First {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = Client::open(module, c"first_rust", ())?;
        let id = CmId::resolve(&client, SERVER.into())?;
        let domain = Domain::new(&id.device()?)?;
        let queue = Queue::builder(&domain).connected(&id)?;
        let pool = FastRegPool::builder(&domain).build()?;

        let (promise, reply) = Pending::new()?;
        let inbox = Buffer::new(MESSAGE_LEN)?;
        queue.recv(inbox, |received, _| promise.keep(received))?;
        queue.connect(&[])?;

        let exposed = expose(&queue, &pool, GREETING.try_into()?)?;
        reply.wait(TIMEOUT)??;
        let greeting = take_back(exposed)?;
        pr_info!("the key is dead, and {} bytes are back\n", greeting.len());
        Ok(Self)
    }
}

fn expose(queue: &Queue, pool: &FastRegPool, memory: Buffer) -> Result<Exposed<Buffer>> {
    let mapped = pool.get(1)?.map(memory, Access::PeerRead)?;
    let request = describe(&mapped)?;

    let (promise, sent) = Pending::new()?;
    queue.send_exposing(mapped, request, |exposed, _| promise.keep(exposed))?;
    Ok(sent.wait(TIMEOUT)??)
}

fn take_back(exposed: Exposed<Buffer>) -> Result<Buffer> {
    let (promise, invalidated) = Pending::new()?;
    exposed.finish(|memory| promise.keep(memory))?;
    Ok(invalidated.wait(TIMEOUT)??)
}

/// The message that tells the peer where to read.
fn describe(mapped: &Mapped<Buffer>) -> Result<Buffer> {
    let (remote, len) = mapped.remotes().next().ok_or(EINVAL)?;
    let mut message = Buffer::new(MESSAGE_LEN)?;
    message[..8].copy_from_slice(&remote.address.to_be_bytes());
    message[8..12].copy_from_slice(&remote.rkey.to_be_bytes());
    message[12..].copy_from_slice(&len.to_be_bytes());
    Ok(message)
}
