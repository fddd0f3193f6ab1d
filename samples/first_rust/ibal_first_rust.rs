// SPDX-License-Identifier: GPL-2.0

//! The manual's first ULP in Rust: it lets `rping -s -v` read a greeting from kernel memory.

#![forbid(unsafe_code)]

use core::net::Ipv4Addr;
use ibal::{Access, Buffer, Client, CmId, Domain, Exposed, FastRegPool, Mapped, Queue};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc},
};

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

/// Unloading drops these, which ends the connection.
struct First {
    _queue: Queue,
    _client: Client,
}

impl kernel::Module for First {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = Client::open(module, c"first_rust", ())?;
        let id = CmId::resolve(&client, SERVER.into())?;
        let domain = Domain::new(&id.device()?)?;
        let queue = Queue::builder(&domain).connected(&id)?;
        let pool = FastRegPool::builder(&domain).build()?;

        greet(&queue, &pool)?;
        Ok(Self {
            _queue: queue,
            _client: client,
        })
    }
}

fn greet(queue: &Queue, pool: &FastRegPool) -> Result {
    let mut greeting = Buffer::new(GREETING.len())?;
    greeting.copy_from_slice(GREETING);
    let mapped = pool.get(1)?.map(greeting, Access::PeerRead)?;
    let request = describe(&mapped)?;

    let loan = Arc::pin_init(new_mutex!(Loan(None)), GFP_KERNEL)?;
    let until_reply = loan.clone();
    queue.recv(Buffer::new(MESSAGE_LEN)?, move |_, _| drop(until_reply))?;
    queue.connect(&[])?;
    Ok(queue.send_exposing(mapped, request, move |sent, _| loan.lock().0 = sent.ok())?)
}

/// Memory that the peer can reach. The send and its reply both hold it, since either can
/// complete first.
struct Loan(Option<Exposed<Buffer>>);

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(exposed) = self.0.take() else {
            return pr_warn!("nothing was sent\n");
        };
        // A refusal drops `exposed`, which revokes the key.
        let _ = exposed.finish(|outcome| match outcome {
            Ok(buffer) => pr_info!("the key is dead, and {} bytes are back\n", buffer.len()),
            Err(failed) => pr_warn!("the invalidation failed: {:?}\n", failed),
        });
    }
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
