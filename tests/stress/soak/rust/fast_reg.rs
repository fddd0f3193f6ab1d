// SPDX-License-Identifier: GPL-2.0

//! Operations on a fast-registration pool.

use crate::*;
use kernel::page::PAGE_SIZE;

struct Exposure {
    exposed: Exposed<Buffer>,
    remote: Remote,
    /// What the memory holds now.
    bytes: Buffer,
}

fn map(session: &Session<'_>, memory: Buffer, access: Access) -> Result<Mapped<Buffer>> {
    Ok(session.mrs.map_wait(memory, access, None, limit())?)
}

/// Exposes new memory, which the peer then reads and overwrites.
fn start(session: &mut Session<'_>) -> Result<Exposure> {
    let len = 1 + session.random.below(2 * EDGE);
    let (bytes, link) = (session.random_bytes(len)?, session.link()?);
    let mapped = map(session, buffer_of(&bytes)?, Access::PeerReadWrite)?;
    let (remote, _) = mapped.remotes().next().ok_or(EINVAL)?;
    let (arrival, message) = (receive(&link.peer, 8)?, Buffer::new(8)?);
    let send = |done: Promise<_>| (link.ours).send_exposing(mapped, message, |it, _| done.keep(it));
    let exposed = wait(send)??;
    arrival.wait(limit())??;
    Ok(Exposure {
        bytes: session.exchange(remote, &bytes)?,
        exposed,
        remote,
    })
}

fn finish(exposed: Exposed<Buffer>) -> Result<Buffer> {
    Ok(wait(|done| exposed.finish(|memory| done.keep(memory)))??)
}

/// Checks the memory that has come back, and now and then that its key is dead.
fn check(session: &mut Session<'_>, memory: &[u8], bytes: &[u8], remote: Remote) -> Result<bool> {
    ensure!(memory == bytes);
    if session.random.below(3) == 0 {
        session.expect_dead(remote)?;
    }
    Ok(true)
}

pub(crate) fn expose(session: &mut Session<'_>) -> Result<bool> {
    let it = start(session)?;
    check(session, &finish(it.exposed)?, &it.bytes, it.remote)
}

pub(crate) fn invalidate_remotely(session: &mut Session<'_>) -> Result<bool> {
    let (mut it, link) = (start(session)?, session.link()?);
    let (promise, arrival) = Pending::new()?;
    (link.ours).recv(Buffer::new(8)?, |received, _| promise.keep(received))?;
    (link.peer).send_and_invalidate(Buffer::new(8)?, it.remote.rkey, |_, _| ())?;
    it.exposed.note(&arrival.wait(limit())??)?;
    check(session, &finish(it.exposed)?, &it.bytes, it.remote)
}

pub(crate) fn revoke(session: &mut Session<'_>) -> Result<bool> {
    let it = start(session)?;
    let memory = match session.random.below(2) {
        0 => it.exposed.revoke()?,
        _ => wait(|done| it.exposed.revoke_then(|memory| done.keep(memory)))??,
    };
    check(session, &memory, &it.bytes, it.remote)
}

/// Both sides have an MR. The peer's is dropped at the end, and so revoked in the background.
pub(crate) fn transfer(session: &mut Session<'_>) -> Result<bool> {
    let (it, peer) = (start(session)?, session.link()?.peer);
    let bytes = session.random_bytes(it.bytes.len())?;
    let source = map(session, buffer_of(&bytes)?, Access::WriteFrom)?;
    wait(|done| peer.write_from(source, it.remote, |memory| done.keep(memory)))??;
    let sink = map(session, Buffer::new(bytes.len())?, Access::ReadInto)?;
    let read = wait(|done| peer.read_into(sink, it.remote, |memory| done.keep(memory)))??;
    ensure!(*read == *bytes);
    Ok(true)
}

/// The peer writes from storage and sends a pooled message in one chain, and then reads it back.
pub(crate) fn chain(session: &mut Session<'_>) -> Result<bool> {
    let (it, Link { ours, peer }) = (start(session)?, session.link()?);
    let (bytes, first) = (session.random_bytes(it.bytes.len())?, PAGE_SIZE - EDGE);
    let new_slice = || Storage::new(2 * PAGE_SIZE)?.slice(first..first + bytes.len());
    let (source, sink) = (new_slice()?, new_slice()?);
    source.write(0, &bytes)?;
    let messages = MessagePool::builder(&session.domain, 4).min(2).build()?;
    let (mut reply, (promise, arrival)) = (messages.get()?, Pending::new()?);
    reply.extend_from_slice(b"done")?;
    ours.recv(messages.get()?, |got, it| promise.keep(got.map(|_| it)))?;

    let chain = (wr::write(source, it.remote), wr::send(reply));
    wait(|done| peer.post(chain, |sent, _| done.keep(sent)))??;
    ensure!(*arrival.wait(limit())?? == *b"done");
    let read = wr::read(sink.clone(), it.remote);
    wait(|done| peer.post(read, |read, _| done.keep(read)))??;
    let mut copy = Buffer::new(bytes.len())?;
    sink.read(0, &mut copy)?;
    ensure!(*copy == *bytes);
    check(session, &finish(it.exposed)?, &bytes, it.remote)
}
