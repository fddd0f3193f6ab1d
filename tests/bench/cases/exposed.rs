// SPDX-License-Identifier: GPL-2.0

//! The I/Os of `request.c`, on a queue of ibal's own.

use crate::harness::{timed, without_softirqs, Args, Fixture, Loop, Thread};
use core::cell::Cell;
use ibal::{Access, Buffer, Client, Cq, Device, Domain, Exposed, FastRegPool, Poll, Queue};
use kernel::{page::PAGE_SIZE, prelude::*, task::might_sleep};

pub(crate) const LOOPS: &[Loop] = &[timed!(c"rust/exposed", Io, run), Loop::END];

const DEPTH: u32 = 32;
const MESSAGE_BYTES: usize = 16;

/// What a ULP keeps for one I/O. Each is empty while ibal has it, or after a failure.
struct Request {
    memory: Cell<Option<Buffer>>,
    message: Cell<Option<Buffer>>,
    inbox: Cell<Option<Buffer>>,
    exposed: Cell<Option<Exposed<Buffer>>>,
}

/// Like the baseline, a closure reaches its request without a reference count or a lock.
#[derive(Clone, Copy)]
struct RequestPtr(*const Request);

// SAFETY: The closures run in a softirq on the CPU of `Io::run`, which has softirqs disabled
// whenever it uses a request.
unsafe impl Send for RequestPtr {}

impl RequestPtr {
    #[inline(always)]
    fn get(&self) -> &Request {
        // SAFETY: The requests outlive the queue, and so its closures.
        unsafe { &*self.0 }
    }
}

struct Io {
    queue: Queue,
    pool: FastRegPool,
    requests: KVec<Request>,
}

// SAFETY: Only one thread runs the loop, and `RequestPtr` says how its closures keep out of its
// way.
unsafe impl Sync for Io {}

impl Fixture for Io {
    fn new(_: &Client, device: &Device, _: Args) -> Result<Self> {
        let (domain, cq) = (
            Domain::new(device)?,
            Cq::new(device, 4 * DEPTH, Poll::Softirq)?,
        );
        let mut requests = KVec::new();
        for _ in 0..DEPTH {
            let request = Request {
                memory: Some(Buffer::new(PAGE_SIZE)?).into(),
                message: Some(Buffer::new(MESSAGE_BYTES)?).into(),
                inbox: Some(Buffer::new(MESSAGE_BYTES)?).into(),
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
        let this = RequestPtr(request);
        let memory = request.memory.take().ok_or(EIO)?;
        let mapped = self.pool.get(0)?.map(memory, Access::PeerWrite)?;
        core::hint::black_box(mapped.remotes().next());

        // The null provider completes the send before the reply.
        let inbox = request.inbox.take().ok_or(EIO)?;
        self.queue.recv(inbox, move |reply, inbox| {
            this.get().inbox.set(Some(inbox));
            let (Ok(reply), Some(mut exposed)) = (reply, this.get().exposed.take()) else {
                return;
            };
            if exposed.note(&reply).is_ok() {
                let _ = exposed.finish(move |memory| this.get().memory.set(memory.ok()));
            }
        })?;
        let message = request.message.take().ok_or(EIO)?;
        self.queue
            .send_exposing(mapped, message, move |exposed, message| {
                this.get().message.set(Some(message));
                this.get().exposed.set(exposed.ok());
            })?;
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
