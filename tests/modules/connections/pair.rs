// SPDX-License-Identifier: GPL-2.0

//! Both ends of a connection within one machine.

#![allow(dead_code)]

use crate::rig::*;
use core::net::SocketAddr;

pub(crate) fn queue_for(id: &CmId) -> Result<Queue> {
    let domain = Domain::new(&id.device()?)?;
    Queue::builder(&domain)
        .send_depth(4)
        .recv_depth(2)
        .connected(id)
}

/// Waits until `queue` has ended, and tells why.
pub(crate) fn end_of(queue: &Queue) -> Option<EndReason> {
    eventually(|| !queue.is_live());
    queue.end_reason()
}

pub(crate) struct End {
    pub(crate) id: CmId,
    pub(crate) queue: Queue,
}

impl End {
    pub(crate) fn new(id: CmId) -> Result<Self> {
        queue_for(&id).map(|queue| Self { id, queue })
    }
}

/// A listener that accepts everybody.
pub(crate) struct Server {
    pub(crate) listener: Listener,
    accepted: Mailbox<End>,
}

pub(crate) struct Pair {
    pub(crate) active: End,
    pub(crate) passive: End,
}

impl Server {
    pub(crate) fn new(options: CmBuilder<'_>, address: SocketAddr) -> Result<Self> {
        let accepted = Mailbox::new()?;
        let post = accepted.sender();
        let listener = options.listen(address, move |request| {
            let end = End::new(request)?;
            end.queue.accept(&[]).map(|()| post(end))
        })?;
        Ok(Self { listener, accepted })
    }

    pub(crate) fn connect(&self, options: CmBuilder<'_>) -> Result<Pair> {
        self.connect_to(options, self.listener.local_addr())
    }

    pub(crate) fn connect_to(&self, options: CmBuilder<'_>, address: SocketAddr) -> Result<Pair> {
        let active = End::new(options.resolve(address)?)?;
        active.queue.connect(&[])?;
        let passive = self.accepted.take()?;
        Ok(Pair { active, passive })
    }
}

impl Pair {
    /// Whether a message gets there, and another one back.
    pub(crate) fn talks(&self) -> Result<bool> {
        let (active, passive) = (&self.active.queue, &self.passive.queue);
        Ok(carries(active, passive, b"there")? && carries(passive, active, b"back")?)
    }
}
