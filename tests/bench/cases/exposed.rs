// SPDX-License-Identifier: GPL-2.0

//! The I/Os of `request.c`, on a queue of ibal's own.

use crate::harness::{timed, without_softirqs, Args, Fixture, Loop, Thread, Unlocked};
use core::cell::Cell;
use ibal::{
    wr, Access, Buffer, Client, Cq, Device, Domain, Exposed, FastRegPool, Message, MessagePool,
    Poll, Queue,
};
use kernel::{page::PAGE_SIZE, prelude::*, task::might_sleep};

pub(crate) const LOOPS: &[Loop] = &[timed!(c"rust/exposed", Io, run), Loop::END];

const DEPTH: u32 = 32;
const MESSAGE_BYTES: usize = 16;

/// What a ULP keeps for one I/O. Each is empty while ibal has it, or after a failure.
struct Request {
    memory: Cell<Option<Buffer>>,
    message: Cell<Option<Message>>,
    inbox: Cell<Option<Message>>,
    exposed: Cell<Option<Exposed<Buffer>>>,
}

struct Io {
    queue: Queue,
    pool: FastRegPool,
    requests: KVec<Request>,
}

// SAFETY: Only one thread runs the loop, and `Unlocked` says how its closures keep out of its way.
unsafe impl Sync for Io {}

impl Fixture for Io {
    fn new(_: &Client, device: &Device, _: Args) -> Result<Self> {
        let (domain, cq) = (
            Domain::new(device)?,
            Cq::new(device, 4 * DEPTH, Poll::Softirq)?,
        );
        let mut requests = KVec::new();
        let messages = MessagePool::builder(&domain, MESSAGE_BYTES)
            .min(2 * DEPTH)
            .build()?;
        for _ in 0..DEPTH {
            let mut message = messages.get()?;
            message.set_len(MESSAGE_BYTES)?;
            let request = Request {
                memory: Some(Buffer::new(PAGE_SIZE)?).into(),
                message: Some(message).into(),
                inbox: Some(messages.get()?).into(),
                exposed: None.into(),
            };
            requests.push(request, GFP_KERNEL)?;
        }
        let queue = Queue::builder(&domain).cq(&cq);
        let pool = FastRegPool::builder(&domain).max_pages(257);
        Ok(Self {
            queue: queue.send_depth(3 * DEPTH).recv_depth(DEPTH).loopback(1)?,
            pool: pool.min(4 * DEPTH).max(4 * DEPTH).build()?,
            requests,
        })
    }
}

impl Drop for Io {
    fn drop(&mut self) {
        ibal::Destroy::destroy(&self.queue);
    }
}

impl Io {
    /// Fails with `EIO` if the request's last I/O has not ended well.
    #[inline(always)]
    fn start(&self, request: &Request) -> Result {
        // SAFETY: The closures run in this CPU's softirq, and the queue is destroyed first.
        let this = unsafe { Unlocked::new(request) };
        let memory = request.memory.take().ok_or(EIO)?;
        let mapped = self.pool.get(0)?.map(memory, Access::PeerWrite)?;
        core::hint::black_box(mapped.remotes().next());

        // The null provider completes the send before the reply.
        let inbox = request.inbox.take().ok_or(EIO)?;
        self.queue.recv(inbox, move |reply, inbox| {
            this.inbox.set(Some(inbox));
            let (Ok(reply), Some(mut exposed)) = (reply, this.exposed.take()) else {
                return;
            };
            if exposed.note(&reply).is_ok() {
                let _ = exposed.finish(move |memory| this.memory.set(memory.ok()));
            }
        })?;
        let message = request.message.take().ok_or(EIO)?;
        self.queue.post(
            (wr::expose(mapped), wr::send(message)),
            move |_, (exposed, message)| {
                this.message.set(Some(message));
                this.exposed.set(exposed.ok());
            },
        )?;
        Ok(())
    }

    fn run(&self, _: &Thread, count: u64) -> Result {
        let last = self.requests.last().ok_or(EINVAL)?;
        let has_ended = || {
            let memory = last.memory.take();
            let ended = memory.is_some();
            last.memory.set(memory);
            ended
        };
        for _ in 0..count {
            without_softirqs(|| self.requests.iter().try_for_each(|it| self.start(it)))?;
            // The softirq has usually run by now, but may have been left to its thread.
            while !without_softirqs(has_ended) {
                if !ibal::Object::is_live(&self.queue) {
                    return Err(EIO);
                }
                might_sleep();
            }
        }
        Ok(())
    }
}
