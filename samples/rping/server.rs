// SPDX-License-Identifier: GPL-2.0

//! The server, for `rping -c`. It has no thread: each completion starts the next step.

use crate::{Advert, Pools, MAX_PING};
use ibal::{Access, Buffer, CmId, FastRegPool, Mapped, Queue, Remote};
use kernel::prelude::*;

/// One connection. Each step hands it to the next, and a step that fails drops it, which
/// disconnects.
struct Session {
    queue: Queue,
    pool: FastRegPool,
}

/// What the server does with the memory that the client advertises next.
type Step = fn(Session, Mapped<Buffer>, Remote) -> Result;

pub(crate) fn accept(id: &CmId, pools: &Pools) -> Result {
    let (domain, pool) = pools.on(id.device()?)?;
    let queue = Queue::builder(&domain).connected(id)?;
    let session = Session {
        queue: queue.clone(),
        pool,
    };
    session.expect(Buffer::paged(MAX_PING)?, Access::ReadInto, Session::read)?;
    queue.accept(&[])
}

impl Session {
    /// Waits for an advertisement, maps as much of `data` as that names, and takes `step`.
    fn expect(self, mut data: Buffer, access: Access, step: Step) -> Result {
        let queue = self.queue.clone();
        let message = Buffer::new(size_of::<Advert>())?;
        Ok(queue.recv(message, move |received, message| {
            report(|| {
                received?;
                let advert = Advert::read_from_bytes(&message).map_err(|_| EPROTO)?;
                let (address, rkey) = (advert.address.get(), advert.rkey.get());
                data.set_len(advert.len.get() as usize)?;
                let data = self.pool.map_wait(data, access, Some(&self.queue), None)?;
                step(self, data, Remote { address, rkey })
            })
        })?)
    }

    fn read(self, data: Mapped<Buffer>, source: Remote) -> Result {
        let queue = self.queue.clone();
        Ok(queue.read_into(data, source, |data| {
            report(|| self.go_on(data?, Access::WriteFrom, Self::write))
        })?)
    }

    fn write(self, data: Mapped<Buffer>, sink: Remote) -> Result {
        let queue = self.queue.clone();
        Ok(queue.write_from(data, sink, |data| {
            report(|| self.go_on(data?, Access::ReadInto, Self::read))
        })?)
    }

    fn go_on(self, data: Buffer, access: Access, step: Step) -> Result {
        let queue = self.queue.clone();
        let message = Buffer::new(size_of::<Advert>())?;
        self.expect(data, access, step)?;
        Ok(queue.send(message, |_, _| ())?)
    }
}

/// Logs a step's failure, unless it only means that the connection has ended.
fn report(step: impl FnOnce() -> Result) {
    match step() {
        Ok(()) | Err(ECANCELED | ECONNABORTED | ENODEV) => {}
        Err(error) => pr_warn!("a connection failed: {:?}\n", error),
    }
}
