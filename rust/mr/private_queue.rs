// SPDX-License-Identifier: GPL-2.0

//! Registering and invalidating while the caller waits, without a connection of the ULP's.
//!
//! Chains take turns, so that one that fails flushes nobody else's requests.

use crate::{
    object::{Handle, Kind, Node, Place, Resource},
    sys::{
        hint::Hint, latch::Latch, log::explain, memory::AnyVec, reclaim::NoIo, timeout::TIMEOUTS,
    },
    verbs::{
        domain::DomainInner,
        kinds,
        queue::{Own, Queue, QueueBuilder, QueueInner, Ticket},
        wr::{Completion, Runner, SendWr},
    },
};
use core::ptr::NonNull;
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, new_mutex, Arc, Mutex},
    time::{delay::fsleep, Delta},
};

/// The most requests for one doorbell.
const DEPTH: u32 = 256;

/// A queue that the ULP supplies, as it must on iWARP. It is not held, so it may end at any time.
pub(crate) struct Supplied {
    pub(crate) queue: Arc<QueueInner>,
    /// For a lent queue: how to post, and the longest chain that it takes.
    pub(crate) runner: Option<(Runner, u32)>,
}

/// The requests for the next doorbell.
struct Chain(AnyVec<SendWr>);

// SAFETY: The pointers in the requests are followed only by the thread that put them there.
unsafe impl Send for Chain {}

struct Turn {
    /// `None` after a failure, until the next chain needs it, and if a queue is supplied.
    loopback: Option<Queue>,
    chain: Chain,
}

#[pin_data]
pub(crate) struct PrivateQueue {
    node: Arc<Node>,
    domain: Arc<DomainInner>,
    supplied: Option<Supplied>,
    #[pin]
    turn: Mutex<Turn>,
}

impl PrivateQueue {
    /// A queue in `domain`, which others share unless it is `supplied`. Sleeps.
    ///
    /// The user's object must be placed [`Place::using`] it. Fails with `EOPNOTSUPP` on iWARP if
    /// none is supplied, and with `EINVAL` for a supplied one that does not suit.
    pub(crate) fn get(
        domain: &Arc<DomainInner>,
        supplied: Option<Supplied>,
    ) -> Result<Handle<Self>> {
        match &supplied {
            Some(supplied) => supplied.check(domain)?,
            None if domain.adapter.is_iwarp() => {
                let why = "an iWARP QP cannot connect to itself: supply a connected queue";
                return Err(explain(EOPNOTSUPP, fmt!("{}", why)));
            }
            None => {
                let known = domain.node().find_below(domain.private_queue.load(Relaxed));
                if let Some(shared) = known
                    .filter(|node| node.is_live())
                    .and_then(|node| node.handle())
                {
                    return Ok(shared);
                }
            }
        }
        let chain = Chain(AnyVec::with_capacity(DEPTH as usize, GFP_KERNEL)?);
        let turn = Turn {
            loopback: None,
            chain,
        };
        let init = |node| {
            try_pin_init!(Self {
                node,
                domain: domain.clone(),
                supplied,
                turn <- new_mutex!(turn, "ibal::PrivateQueue"),
            })
        };
        Place::under(domain.node()).create(init, |this| {
            if this.supplied.is_none() {
                this.turn.lock().loopback = Some(this.connect()?);
                domain.private_queue.store(this.node.id(), Relaxed);
            }
            Ok(())
        })
    }

    /// Makes a loopback queue on the first port that allows it.
    fn connect(&self) -> Result<Queue> {
        let _no_io = NoIo::enter();
        let mut made = Err(ENODEV);
        for port in self.domain.adapter.ports() {
            let builder = QueueBuilder::new(&self.domain).send_depth(DEPTH);
            made = made.or_else(|_| builder.recv_depth(1).loopback(port));
        }
        made
    }

    /// Runs `requests` in order, with one doorbell and one completion for as many as fit. Sleeps.
    ///
    /// On return none of them can still run. After a failure, any of them may have.
    ///
    /// # Safety
    ///
    /// The requests register or invalidate MRs of the domain, which stay valid during the call.
    pub(crate) unsafe fn run(&self, requests: impl Iterator<Item = SendWr>) -> Result {
        let _pass = self.node.enter()?;
        let mut requests = requests.fuse();
        let Turn { loopback, chain } = &mut *self.turn.lock();
        loop {
            chain.0.clear();
            for request in requests.by_ref().take(DEPTH as usize) {
                chain.0.push_within_capacity(request)?;
            }
            if chain.0.is_empty() {
                return Ok(());
            }
            match &self.supplied {
                // SAFETY: By this function's contract.
                Some(supplied) => unsafe { supplied.run(&mut chain.0) }?,
                None => {
                    let queue = loopback.take().map_or_else(|| self.connect(), Ok)?;
                    // SAFETY: By this function's contract.
                    let outcome = unsafe { run_on(&queue.0, &mut chain.0) };
                    outcome.inspect_err(|_| queue.0.node().destroy())?;
                    *loopback = Some(queue);
                }
            }
        }
    }
}

impl Resource for PrivateQueue {
    fn kind() -> Kind {
        kinds::PRIVATE_QUEUE
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn release(&self) {
        let loopback = self.turn.lock().loopback.take();
        if let Some(queue) = loopback {
            queue.0.node().destroy();
        }
    }
}

impl Supplied {
    pub(crate) fn own(queue: &Queue) -> Self {
        let (queue, runner) = (queue.0.arc().clone(), None);
        Self { queue, runner }
    }

    fn check(&self, domain: &Arc<DomainInner>) -> Result {
        if !Arc::ptr_eq(&self.queue.domain, domain) {
            return Err(explain(EINVAL, fmt!("the queue is of another domain")));
        }
        match (self.queue.own(), &self.runner) {
            (Ok(own), None) if !own.is_datagram() => {}
            (Err(_), Some(_)) => {}
            _ => {
                let why = "the queue must be reliable, and have a run callback just if it is lent";
                return Err(explain(EINVAL, fmt!("{}", why)));
            }
        }
        self.queue.node().enter().map(drop)
    }

    /// # Safety
    ///
    /// As for [`PrivateQueue::run`].
    unsafe fn run(&self, chain: &mut [SendWr]) -> Result {
        let Some((runner, depth)) = &self.runner else {
            // SAFETY: By this function's contract.
            return unsafe { run_on(&self.queue, chain) };
        };
        let _pass = self.queue.node().enter()?;
        let mut parts = chain.chunks_mut((*depth as usize).max(1));
        // SAFETY: We are inside the gate, and the caller vouches for the requests.
        parts.try_for_each(|part| unsafe { runner.run(part) })
    }
}

/// Takes room for as many of `wanted` requests as the ULP's own traffic leaves.
fn reserve(queue: &QueueInner, mut wanted: usize) -> Result<(Ticket<'_, true>, usize)> {
    for _ in 0..TIMEOUTS.registration.msecs() {
        match queue.reserve_send(wanted as u32) {
            Ok(ticket) => return Ok((ticket, wanted)),
            Err(error) if error != EAGAIN && error != ENOSPC => return Err(error),
            Err(_) if wanted > 1 => wanted /= 2,
            Err(_) => fsleep(Delta::from_millis(1)),
        }
    }
    Err(ETIMEDOUT)
}

/// Where a completion closure leaves its outcome for the thread that waits.
struct Reply(NonNull<Latch>, NonNull<Hint<bool>>);

// SAFETY: Both targets are `Sync`.
unsafe impl Send for Reply {}

impl Reply {
    /// # Safety
    ///
    /// Both targets are valid until the latch is set.
    unsafe fn send(self, completion: &Completion) {
        // SAFETY: By this function's contract.
        unsafe { self.1.as_ref() }.set(completion.status().is_ok());
        // SAFETY: As above. A waiter does not return while the completion's lock is held.
        unsafe { self.0.as_ref() }.set();
    }
}

/// Runs `chain` on a reliable queue of ibal's own, and stops that if it does not answer.
///
/// # Safety
///
/// As for [`PrivateQueue::run`].
unsafe fn run_on(queue: &QueueInner, mut chain: &mut [SendWr]) -> Result {
    while !chain.is_empty() {
        let (ticket, count) = reserve(queue, chain.len())?;
        let (part, rest) = chain.split_at_mut_checked(count).ok_or(EINVAL)?;
        pin_init::stack_pin_init!(let done = Latch::new());
        let succeeded = Hint::new(false);
        let reply = Reply(NonNull::from(&*done), NonNull::from(&succeeded));
        // SAFETY: Every path below waits for the latch, or stops the queue, after which the
        // closure has returned or will never run.
        let complete = move |completion: &Completion| unsafe { reply.send(completion) };
        // SAFETY: That much was reserved, and the caller keeps the MRs while we wait.
        unsafe { ticket.post(part, complete) };
        let answered = queue.node().is_live() && done.wait_for(TIMEOUTS.registration.msecs());
        // Asked before our own stop, so that only a teardown by others passes for one.
        let torn_down = !queue.node().is_live() && !queue.own().is_ok_and(Own::has_lost_a_post);
        if !answered {
            queue.node().stop();
        }
        if !succeeded.get() {
            return Err(if torn_down { ENODEV } else { EIO });
        }
        chain = rest;
    }
    Ok(())
}
