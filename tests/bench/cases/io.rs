// SPDX-License-Identifier: GPL-2.0

//! The cycles of `io.c`, on a loopback queue of ibal's own.

use crate::harness::{timed, Args, Fixture, Loop, Outcome, Thread};
use ibal::{Access, Buffer, Client, Cq, Device, Domain, Exposed, FastRegPool, Poll, Queue, Remote};
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex},
};

pub(crate) const LOOPS: &[Loop] = &[
    timed!(c"rust/io_cycle", Io, cycles),
    timed!(c"rust/io_lazy", Io, lazy_cycles),
    Loop::END,
];

const MESSAGE_BYTES: usize = 16;

struct Io {
    queue: Queue,
    pool: FastRegPool,
    /// Made beforehand, so that a run times only its cycles.
    buffers: Pin<KBox<Mutex<Option<[Buffer; 4]>>>>,
}

impl Fixture for Io {
    fn new(_: &Client, device: &Device, [len, ..]: Args) -> Result<Self> {
        let (domain, cq) = (Domain::new(device)?, Cq::new(device, 16, Poll::Softirq)?);
        let (large, small) = (
            || Buffer::new(len.try_into()?),
            || Buffer::new(MESSAGE_BYTES),
        );
        let buffers = Some([large()?, large()?, small()?, small()?]);
        Ok(Self {
            queue: Queue::builder(&domain)
                .cq(&cq)
                .send_depth(8)
                .recv_depth(8)
                .loopback(1)?,
            pool: FastRegPool::builder(&domain).min(2).max(2).build()?,
            buffers: KBox::pin_init(new_mutex!(buffers), GFP_KERNEL)?,
        })
    }
}

impl Io {
    /// Registers `memory` and sends `message`. Returns both small buffers too.
    fn expose(
        &self,
        memory: Buffer,
        message: Buffer,
        inbox: Buffer,
    ) -> Result<(Exposed<Buffer>, Remote, [Buffer; 2])> {
        let mapped = self.pool.get(0)?.map(memory, Access::PeerWrite)?;
        let (remote, _) = mapped.remotes().next().ok_or(EIO)?;
        let mut sent = None;
        let inbox = Outcome::wait(|received| {
            self.queue.recv(inbox, |_, inbox| received.give(inbox))?;
            sent = Some(Outcome::wait(|done| {
                Ok(self
                    .queue
                    .send_exposing(mapped, message, |exposed, message| {
                        done.give((exposed, message))
                    })?)
            }));
            Ok(())
        })?;
        let (exposed, message) = sent.ok_or(EIO)??;
        Ok((exposed?, remote, [message, inbox]))
    }

    fn cycles(&self, _: &Thread, count: u64) -> Result {
        let [mut memory, mut peer, mut message, mut inbox] =
            self.buffers.lock().take().ok_or(EIO)?;
        for _ in 0..count {
            let (exposed, remote);
            (exposed, remote, [message, inbox]) = self.expose(memory, message, inbox)?;
            peer = Outcome::wait(|done| {
                Ok(self.queue.write(peer, remote, |written, peer| {
                    done.give(written.map(|()| peer))
                })?)
            })??;
            memory = Outcome::wait(|done| Ok(exposed.finish(|memory| done.give(memory))?))??;
        }
        *self.buffers.lock() = Some([memory, peer, message, inbox]);
        Ok(())
    }

    fn lazy_cycles(&self, _: &Thread, count: u64) -> Result {
        let [mut memory, peer, message, inbox] = self.buffers.lock().take().ok_or(EIO)?;
        let (target, remote, [message, inbox]) = self.expose(peer, message, inbox)?;
        for _ in 0..count {
            let mapped = self.pool.get(0)?.map(memory, Access::WriteFrom)?;
            memory = Outcome::wait(|done| {
                Ok(self
                    .queue
                    .write_from(mapped, remote, |memory| done.give(memory))?)
            })??;
        }
        let peer = Outcome::wait(|done| Ok(target.finish(|peer| done.give(peer))?))??;
        *self.buffers.lock() = Some([memory, peer, message, inbox]);
        Ok(())
    }
}
