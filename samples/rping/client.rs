// SPDX-License-Identifier: GPL-2.0

//! The client, for `rping -s`. It runs in its caller's task, and sleeps for each completion.

use crate::{Advert, Pools, MAX_PING};
use core::net::SocketAddr;
use ibal::{Access, Buffer, Client, CmId, Destroy, FastRegPool, Pending, Queue};
use kernel::{prelude::*, time::Delta};

/// A dead server is noticed only when a send times out, so waiting for a reply needs a time-out.
const TIMEOUT: Option<Delta> = Some(Delta::from_secs(20));

pub(crate) struct Command {
    server: SocketAddr,
    size: usize,
    count: usize,
}

impl Command {
    /// Reads "ADDRESS:PORT SIZE COUNT".
    pub(crate) fn parse(line: &[u8]) -> Option<Self> {
        let mut words = core::str::from_utf8(line).ok()?.split_ascii_whitespace();
        let command = Self {
            server: words.next()?.parse().ok()?,
            size: words.next()?.parse().ok()?,
            count: words.next()?.parse().ok()?,
        };
        let sound = (1..=MAX_PING).contains(&command.size) && command.count != 0;
        (sound && words.next().is_none()).then_some(command)
    }

    /// Fails with `EBADMSG` if a byte comes back wrong.
    pub(crate) fn run(&self, client: &Client, pools: &Pools) -> Result {
        let id = CmId::resolve(client, self.server)?;
        let (domain, pool) = pools.on(id.device()?)?;
        let queue = Queue::builder(&domain).connected(&id)?;
        let outcome = queue.connect(&[]).and_then(|()| self.ping(&queue, &pool));
        queue.destroy();
        outcome
    }

    fn ping(&self, queue: &Queue, pool: &FastRegPool) -> Result {
        let (mut source, mut sink) = (Buffer::paged(self.size)?, Buffer::paged(self.size)?);
        for number in 0..self.count {
            // `rping -s` sends back a C string, so the last byte stays zero.
            let letters = (b'a'..=b'z').cycle().skip(number % 26);
            for (byte, letter) in source.iter_mut().take(self.size - 1).zip(letters) {
                *byte = letter;
            }
            sink.fill(b'?');
            source = lend(queue, pool, source, Access::PeerRead)?;
            sink = lend(queue, pool, sink, Access::PeerWrite)?;
            if *source != *sink {
                return Err(EBADMSG);
            }
        }
        Ok(())
    }
}

/// Exposes `data` to the server until it answers. After an error ibal revokes the key, and only
/// then frees the memory.
fn lend(queue: &Queue, pool: &FastRegPool, data: Buffer, access: Access) -> Result<Buffer> {
    let data = pool.map_wait(data, access, Some(queue), TIMEOUT)?;
    let (remote, len) = data.remotes().next().ok_or(EINVAL)?;
    // An advertisement has room for one key.
    if len as usize != data.size() {
        return Err(EMSGSIZE);
    }
    let advert = Advert {
        address: remote.address.into(),
        rkey: remote.rkey.into(),
        len: len.into(),
    };

    let (promise, reply) = Pending::new()?;
    let inbox = Buffer::new(size_of::<Advert>())?;
    queue.recv(inbox, |received, _| promise.keep(received))?;
    let (promise, sent) = Pending::new()?;
    let message = advert.as_bytes().try_into()?;
    queue.send_exposing(data, message, |exposed, _| promise.keep(exposed))?;

    let mut exposed = sent.wait(TIMEOUT)??;
    exposed.note(&reply.wait(TIMEOUT)??)?;
    let (promise, closed) = Pending::new()?;
    exposed.finish(|data| promise.keep(data))?;
    Ok(closed.wait(TIMEOUT)??)
}
