// SPDX-License-Identifier: GPL-2.0

//! What the examples take for granted.

use crate::rig::*;
use core::net::SocketAddr;
use kernel::{
    bindings,
    iov::IovIterSource,
    uaccess::{UserPtr, UserSlice},
};

pub(crate) fn this_module() -> &'static ThisModule {
    kernel::module::this_module::<crate::LocalModule>()
}

/// Stands for a function of the ULP's, and keeps what that is called with.
pub(crate) fn callback<T: Unpin>() -> Result<(impl Fn(T), Mailbox<T>)> {
    Mailbox::new().map(|calls| (calls.sender(), calls))
}

/// A queue that is its own peer.
pub(crate) fn loopback(rig: &Rig) -> Result<Queue> {
    rig.queue().send_depth(12).loopback(PORT)
}

/// The same, with a receive posted for one short message.
pub(crate) fn receiving_loopback(rig: &Rig) -> Result<Queue> {
    let queue = loopback(rig)?;
    queue.recv(Buffer::new(64)?, |_, _| ())?;
    Ok(queue)
}

/// A pool of MRs with four pages each.
pub(crate) fn mr_pool(rig: &Rig) -> Result<FastRegPool> {
    let builder = FastRegPool::builder(&rig.domain);
    builder.min(4).max(4).max_pages(4).build()
}

/// A domain on a device that has integrity MRs.
pub(crate) fn mock_domain(rig: &Rig) -> Result<Domain> {
    Domain::new(&find_device(&rig.client, MOCK_IOMMU).ok_or(ENODEV)?)
}

/// A copy of `bytes` that the queues of the rig's domain can read and write, and its key.
pub(crate) fn peer_memory(rig: &Rig, bytes: &[u8]) -> Result<(Region, Remote)> {
    let permissions = Permissions::REMOTE_READ | Permissions::REMOTE_WRITE;
    let region = Region::builder(&rig.domain, permissions).kernel(buffer_of(bytes)?)?;
    let remote = region.extent().remote();
    Ok((region, remote))
}

pub(crate) fn unused_address(rig: &Rig) -> Result<SocketAddr> {
    Ok((rig.own_ip()?, fresh_port()).into())
}

/// Accepts each connection into the rig's domain, with the private data "welcome".
pub(crate) fn listen(rig: &Rig) -> Result<(Listener, SocketAddr)> {
    let (domain, address) = (rig.domain.clone(), unused_address(rig)?);
    let keep = Mailbox::new()?.sender();
    let listener = Listener::bind(&rig.client, address, move |request| {
        let queue = Queue::builder(&domain).connected(&request)?;
        queue.accept(b"welcome").map(|()| keep(queue))
    })?;
    Ok((listener, address))
}

/// A copy of `bytes` in the calling process, with its start and length.
pub(crate) fn user_memory(bytes: &[u8]) -> Result<(UserMapping, UserPtr, usize)> {
    let mapping = UserMapping::new(bytes.len(), false)?;
    let (start, len) = (mapping.at(0), bytes.len());
    UserSlice::new(start, len).writer().write_slice(bytes)?;
    Ok((mapping, start, len))
}

/// Calls `write_iter` as write(2) of `bytes` would.
pub(crate) fn user_writes<T>(
    bytes: &[u8],
    write_iter: impl FnOnce(&mut IovIterSource<'_>) -> Result<T>,
) -> Result<T> {
    let (mapping, _, len) = user_memory(bytes)?;
    let mut iter = mapping.iter(0, len, bindings::ITER_SOURCE)?;
    // SAFETY: `iter` is a valid source iterator, which nothing else uses during the call.
    write_iter(unsafe { IovIterSource::from_raw(&mut iter) })
}
