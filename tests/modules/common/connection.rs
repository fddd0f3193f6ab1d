// SPDX-License-Identifier: GPL-2.0

//! Both ends of one `rdma_cm` connection, each in a domain of its own.

use crate::rig::Mailbox;
use core::net::SocketAddr;
use ibal::{Client, CmId, Domain, Listener, Queue};
use kernel::prelude::*;

/// Returns the end that connected, and then the one that accepted.
pub(crate) fn connect(client: &Client, address: SocketAddr) -> Result<[(Domain, Queue); 2]> {
    let accepted = Mailbox::new()?;
    let post = accepted.clone();
    let _listener = Listener::bind(client, address, move |request| {
        let domain = Domain::new(&request.device()?)?;
        let queue = Queue::builder(&domain).connected(&request)?;
        queue.accept(&[])?;
        post.post((domain, queue));
        Ok(())
    })?;
    let id = CmId::resolve(client, address)?;
    let domain = Domain::new(&id.device()?)?;
    let queue = Queue::builder(&domain).connected(&id)?;
    queue.connect(&[])?;
    Ok([(domain, queue), accepted.take()?])
}
