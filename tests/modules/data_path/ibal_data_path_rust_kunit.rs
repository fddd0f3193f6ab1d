// SPDX-License-Identifier: GPL-2.0

//! Tests of the data path, as a ULP in safe Rust.

mod atomics;
mod messages;
mod polling;
#[path = "../common/rig.rs"]
mod rig;
mod srqs;
mod transfers;

use rig::*;

test_module!("ibal_data_path_rust_kunit", "Tests of ibal's data path");

const BAD_KEY: Remote = Remote {
    address: 0,
    rkey: 0xdead00,
};

fn on_rxe_and_siw(test: impl Fn(&Rig) -> Result) -> Result {
    on_devices(&[env().device(), env().siw_device()], &test)
}

fn on_all_devices(test: impl Fn(&Rig) -> Result) -> Result {
    on_devices(
        &[env().device(), env().siw_device(), MOCK_BOUNCE, MOCK_IOMMU],
        &test,
    )
}

/// Posts `request`, and waits for its result and its memory.
fn run<R: wr::Request>(queue: &Queue, request: R) -> Result<(Result, R::Output)>
where
    R::Output: Unpin + Send + 'static,
{
    wait(|done| queue.post(request, |result, output| done.keep((result, output))))
}

/// The same, for a request that must succeed.
fn post<R: wr::Request>(queue: &Queue, request: R) -> Result<R::Output>
where
    R::Output: Unpin + Send + 'static,
{
    run(queue, request).and_then(|(result, output)| result.map(|()| output))
}

/// Why the queue refuses `request`, if it does.
fn refusal<R: wr::Request>(queue: &Queue, request: R) -> Option<Error> {
    queue.post(request, |_, _| ()).err().map(Error::from)
}

type Arrival<B> = Pending<(Result<Received>, B)>;

fn expect<B: wr::RecvBuffer + Unpin>(queue: &Queue, buffer: B) -> Result<Arrival<B>> {
    let (done, arrival) = Pending::new()?;
    queue.recv(buffer, |received, buffer| done.keep((received, buffer)))?;
    Ok(arrival)
}

fn message_of(pool: &MessagePool, bytes: &[u8]) -> Result<Message> {
    let mut message = pool.get_wait(limit())?;
    message.extend_from_slice(bytes).map(|()| message)
}

/// Registers `memory` with one MR, for the other end of `queue` to read and write.
fn expose(rig: &Rig, queue: &Queue, memory: Storage) -> Result<(Exposed<Storage>, Remote)> {
    let pool = FastRegPool::builder(&rig.domain).min(1).max(1).build()?;
    let mapped = pool.map_wait(memory, Access::PeerReadWrite, None, limit())?;
    let (remote, _) = mapped.remotes().next().ok_or(EIO)?;
    Ok((post(queue, wr::expose(mapped))??, remote))
}

fn finish(exposed: Exposed<Storage>) -> Result<Storage> {
    Ok(wait(|done| exposed.finish(|memory| done.keep(memory)))??)
}

fn storage_of(bytes: &[u8]) -> Result<Storage> {
    let storage = Storage::new(bytes.len())?;
    storage.write(0, bytes).map(|()| storage)
}

fn bytes_of(storage: &Storage) -> Result<Buffer> {
    let mut bytes = Buffer::paged(storage.len())?;
    storage.read(0, &mut bytes).map(|()| bytes)
}
