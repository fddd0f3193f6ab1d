// SPDX-License-Identifier: GPL-2.0

//! The exchanges of `message.c`, with a message pool on a queue of ibal's own.

use crate::harness::{timed, without_softirqs, Args, Fixture, Loop, Thread, Unlocked};
use core::cell::Cell;
use ibal::{wr, Client, Cq, Device, Domain, Message, MessagePool, Poll, Queue};
use kernel::{prelude::*, task::might_sleep};

pub(crate) const LOOPS: &[Loop] = &[
    timed!(c"rust/message", Messages, run_pooled),
    timed!(c"rust/message_unpooled", Messages, run_unpooled),
    Loop::END,
];

const DEPTH: u32 = 32;
const BYTES: [u8; 16] = *b"sixteen bytes...";

/// Each is empty while ibal has it, or after a failure.
struct Request {
    inbox: Cell<Option<Message>>,
    outbox: Cell<Option<Message>>,
}

struct Messages {
    queue: Queue,
    pool: MessagePool,
    requests: KVec<Request>,
}

// SAFETY: Only one thread runs the loop, and `Unlocked` says how its closures keep out of its way.
unsafe impl Sync for Messages {}

impl Fixture for Messages {
    fn new(_: &Client, device: &Device, _: Args) -> Result<Self> {
        let (domain, cq) = (
            Domain::new(device)?,
            Cq::new(device, 4 * DEPTH, Poll::Softirq)?,
        );
        let pool = MessagePool::builder(&domain, BYTES.len())
            .min(3 * DEPTH)
            .build()?;
        let mut requests = KVec::new();
        for _ in 0..DEPTH {
            let request = Request {
                inbox: Some(pool.get()?).into(),
                outbox: Some(pool.get()?).into(),
            };
            requests.push(request, GFP_KERNEL)?;
        }
        let queue = Queue::builder(&domain)
            .cq(&cq)
            .send_depth(DEPTH)
            .recv_depth(DEPTH)
            .loopback(1)?;
        Ok(Self {
            queue,
            pool,
            requests,
        })
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        ibal::Destroy::destroy(&self.queue);
    }
}

impl Messages {
    /// Fails with `EIO` if the request's last exchange has not ended well.
    #[inline(always)]
    fn exchange<const POOLED: bool>(&self, request: &Request) -> Result {
        // SAFETY: The closures run in this CPU's softirq, and the queue is destroyed first.
        let this = unsafe { Unlocked::new(request) };
        self.queue
            .recv(request.inbox.take().ok_or(EIO)?, move |received, inbox| {
                if received.is_ok() && inbox.len() == BYTES.len() {
                    this.inbox.set(Some(inbox));
                }
            })?;
        let mut message = if POOLED {
            self.pool.get()?
        } else {
            request.outbox.take().ok_or(EIO)?
        };
        message.set_len(0)?;
        message.extend_from_slice(&BYTES)?;
        Ok(self.queue.post(wr::send(message), move |sent, message| {
            if !POOLED && sent.is_ok() {
                this.outbox.set(Some(message));
            }
        })?)
    }

    #[inline(always)]
    fn run<const POOLED: bool>(&self, count: u64) -> Result {
        let last = self.requests.last().ok_or(EINVAL)?;
        let has_ended = || {
            let inbox = last.inbox.take();
            let ended = inbox.is_some();
            last.inbox.set(inbox);
            ended
        };
        for _ in 0..count {
            without_softirqs(|| {
                self.requests
                    .iter()
                    .try_for_each(|it| self.exchange::<POOLED>(it))
            })?;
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

    fn run_pooled(&self, _: &Thread, count: u64) -> Result {
        self.run::<true>(count)
    }

    fn run_unpooled(&self, _: &Thread, count: u64) -> Result {
        self.run::<false>(count)
    }
}
