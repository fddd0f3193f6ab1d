// SPDX-License-Identifier: GPL-2.0

//! The QP that registers and invalidates for FMRs, regions and the cache.
//!
//! [`RegQp::submit`] takes a request in any context, and [`RegQp::run`] sleeps for one. Requests
//! are posted at once while the send queue has room, and otherwise as earlier ones complete.
//!
//! A failure flushes everybody's requests, and leaves their MRs in an unknown state. The loopback
//! QP is then replaced, and the owners replace their MRs. That completes an invalidation. A
//! registration is submitted again, and has the new QP to itself, so that only a request that is
//! bad fails for good.
//!
//! Lock order: `turn`, `state`, a tree node's spinlock. Owners are called without `state`.

mod recovery;
mod request;
mod supplied;

pub(crate) use request::{RegBatch, RegOwner, RegRequest};
pub(crate) use supplied::Supplied;

use crate::{
    object::{Handle, Kind, Node, NodeBuilder, Resource},
    sys::{
        log::log_err,
        memory::LargeVec,
        work::{DelayedWork, Workqueue},
    },
    verbs::{
        domain::DomainInner,
        kinds,
        queue::{IbalQp, PostGuard, Queue, QueueInner},
        wr::{SendWr, WorkCompletion},
    },
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, new_mutex, new_spinlock_irq, Arc, Mutex, SpinLockIrq},
    time::{Instant, Monotonic},
};

use request::{RequestList, Waiter};

/// The most requests for one doorbell, and on the loopback QP.
const DEPTH: u32 = 256;

/// How often posted requests are checked for a time-out, or for the end of their queue.
const POLL_MSECS: u32 = 100;

/// Space to link the work requests of one doorbell in.
struct Chain(LargeVec<SendWr>);

// SAFETY: The pointers in the requests are followed only by the thread that put them there.
unsafe impl Send for Chain {}

impl Chain {
    fn new(needed: bool) -> Result<Self> {
        let capacity = if needed { DEPTH as usize } else { 0 };
        Ok(Self(LargeVec::with_capacity(capacity, GFP_KERNEL)?))
    }

    /// Copies the work requests of up to [`DEPTH`] `requests`.
    fn fill(&mut self, requests: &RequestList) -> &mut [SendWr] {
        self.0.clear();
        for request in requests.iter() {
            // SAFETY: A work request is plain data, and owns nothing.
            let copy = unsafe { core::ptr::read(&request.wr) };
            let _ = self.0.push_within_capacity(copy);
        }
        &mut self.0
    }
}

struct State {
    pending: RequestList,
    posted: RequestList,
    /// `None` after a failure, until a request needs it, and if a queue is supplied.
    loopback: Option<Queue>,
    /// A request has failed on `loopback`.
    failed: bool,
    chain: Chain,
    last_chain: u64,
    /// When a request last completed, or found none ahead of it.
    progress: Instant<Monotonic>,
}

/// # Invariants
///
/// Each request that is submitted and not finished has a detached pass of the node's gate.
#[pin_data]
pub(crate) struct RegQp {
    node: Arc<Node>,
    domain: Arc<DomainInner>,
    supplied: Option<Supplied>,
    #[pin]
    state: SpinLockIrq<State>,
    /// Held while the loopback QP is replaced, or a lent queue runs this chain.
    #[pin]
    turn: Mutex<Chain>,
    recovery_work: DelayedWork,
    run_work: DelayedWork,
}

impl RegQp {
    /// A QP in `domain`, which others share unless it is `supplied`. Sleeps.
    ///
    /// The user holds it until its requests are done. Fails with `EOPNOTSUPP` on iWARP if none is
    /// supplied, and with `EINVAL` for a supplied one that does not suit.
    pub(crate) fn get(
        domain: &Arc<DomainInner>,
        supplied: Option<Supplied>,
    ) -> Result<Handle<Self>> {
        match &supplied {
            Some(supplied) => supplied.check(domain)?,
            None if domain.adapter.is_iwarp() => {
                return Err(log_err!(
                    EOPNOTSUPP,
                    "an iWARP QP cannot connect to itself: supply a connected queue"
                ));
            }
            None => {
                let known = domain
                    .node()
                    .find_dependent(domain.private_queue.load(Relaxed));
                if let Some(shared) = known
                    .filter(|node| node.is_live())
                    .and_then(|node| node.handle())
                {
                    return Ok(shared);
                }
            }
        }
        let lent = supplied.as_ref().is_some_and(|it| it.runner.is_some());
        let state = State {
            pending: RequestList::default(),
            posted: RequestList::default(),
            loopback: None,
            failed: false,
            chain: Chain::new(!lent)?,
            last_chain: 0,
            progress: Instant::now(),
        };
        let chain = Chain::new(lent)?;
        let init = |node| {
            try_pin_init!(Self {
                node,
                domain: domain.clone(),
                supplied,
                state <- new_spinlock_irq!(state, "ibal::RegQp::state"),
                turn <- new_mutex!(chain, "ibal::RegQp::turn"),
                recovery_work: DelayedWork::new(Workqueue::Upkeep)?,
                run_work: DelayedWork::on(domain.node().owner().threads().callbacks())?,
            })
        };
        NodeBuilder::under(domain.node()).create(init, |this| {
            if let Some(supplied) = &this.supplied {
                this.node.share_pollers(supplied.queue.node())?;
            }
            this.recovery_work.start(this, Self::recover)?;
            if lent {
                this.run_work.start(this, |this| this.run_lent())?;
            } else if this.supplied.is_none() {
                let loopback = this.connect()?;
                this.state.lock().loopback = Some(loopback);
                domain.private_queue.store(this.node.id(), Relaxed);
            }
            Ok(())
        })
    }

    /// Queues `wr`. [`RegOwner::done`] gets `owner` back, perhaps before this returns.
    ///
    /// `retries` counts the earlier tries that ended with `ECANCELED`. Any context, but not under a
    /// tree node's lock or one that `done` takes.
    ///
    /// # Safety
    ///
    /// `wr` registers or invalidates an MR of the domain, which stays valid until `done`.
    pub(crate) unsafe fn submit<T: RegOwner>(
        self: &Arc<Self>,
        owner: KBox<T>,
        wr: SendWr,
        retries: u32,
    ) {
        let mut batch = RegBatch::new();
        // SAFETY: The caller keeps the MR until `done`.
        unsafe { batch.push_retry(owner, wr, retries) };
        self.submit_all(batch);
    }

    /// Like [`RegQp::submit`], with one doorbell for as many requests as fit.
    pub(crate) fn submit_all(self: &Arc<Self>, batch: RegBatch) {
        if self.enqueue(batch).is_err() {
            self.recovery_work.schedule();
        }
        if self.is_lent() {
            self.run_work.schedule();
        }
    }

    /// Like [`RegQp::submit`], but sleeps for the outcome. It may call a lent queue's `run`, so it
    /// is not for ibal's own work items.
    ///
    /// # Safety
    ///
    /// `wr` registers or invalidates an MR of the domain, which stays valid during the call.
    pub(crate) unsafe fn run(self: &Arc<Self>, wr: SendWr, retries: u32) -> Result {
        let mut request = RegRequest::new();
        // SAFETY: The caller keeps the MR.
        unsafe { self.run_all(core::iter::once((&mut request, wr)), retries) }
    }

    /// Like [`RegQp::run`], with one doorbell for as many as fit. Fails if any of them does.
    ///
    /// # Safety
    ///
    /// As for [`RegQp::run`], for each work request.
    pub(crate) unsafe fn run_all<'a>(
        self: &Arc<Self>,
        requests: impl Iterator<Item = (&'a mut RegRequest, SendWr)>,
        retries: u32,
    ) -> Result {
        self.node.may_wait()?;
        pin_init::stack_pin_init!(let waiter = Waiter::new());
        let mut batch = RegBatch::new();
        for (request, wr) in requests {
            (request.wr, request.retries) = (wr, retries);
            // SAFETY: The request is borrowed for `'a`, and we wait for it below.
            unsafe { batch.push_awaited(request, &waiter) };
        }
        if batch.0.is_empty() {
            return Ok(());
        }
        if self.enqueue(batch).is_err() {
            self.recover();
        }
        self.run_lent();
        while !waiter.completion.wait_timeout(POLL_MSECS) {
            self.recover();
        }
        waiter.outcome()
    }

    /// Fails if the requests will not move until [`RegQp::recover`] is called.
    fn enqueue(self: &Arc<Self>, RegBatch(mut requests): RegBatch) -> Result {
        let mut admitted = RequestList::default();
        while !requests.is_empty() {
            let Ok(guard) = self.node.enter() else {
                break;
            };
            // INVARIANT: `finish` takes the pass back.
            guard.detach();
            admitted.append(requests.take_first(1));
        }
        requests.finish(|_| Err(ENODEV));

        let mut state = self.state.lock();
        if state.pending.is_empty() && state.posted.is_empty() {
            state.progress = Instant::now();
        }
        state.pending.append(admitted);
        match self.is_lent() {
            // The work that `refuse` queued may have missed these.
            true => self.node.is_live().then_some(()).ok_or(ENODEV),
            false => self.post(&mut state),
        }
    }

    /// Posts what is pending, to a queue that is not lent. Fails if no completion will post the
    /// rest: with `EAGAIN` if the ULP's own requests fill the queue.
    fn post(self: &Arc<Self>, state: &mut State) -> Result {
        while let Some(next) = state.pending.first() {
            let queue: &QueueInner = match (&self.supplied, &state.loopback) {
                (Some(supplied), _) => &supplied.queue,
                (None, Some(loopback)) if !state.failed => &loopback.0,
                (None, _) => return Err(ENOTCONN),
            };
            let ahead = state.posted.first();
            if ahead.is_some_and(|ahead| ahead.retries != 0 || next.retries != 0) {
                break;
            }
            let first_tries = state.pending.iter().take_while(|it| it.retries == 0);
            let (ticket, count) = match reserve(queue, first_tries.take(DEPTH as usize).count()) {
                Err(error) if error == EAGAIN && ahead.is_some() => break,
                reserved => reserved?,
            };
            if ahead.is_none() {
                state.progress = Instant::now();
                self.recovery_work.schedule_in(POLL_MSECS);
            }
            state.last_chain += 1;
            let (this, chain) = (self.clone(), state.last_chain);
            let done = move |completion: &WorkCompletion| this.complete(chain, completion.status());
            let mut requests = state.pending.take_first(count);
            // SAFETY: That much was reserved, and the owners keep their MRs until `finish`.
            unsafe { ticket.post(state.chain.fill(&requests), done) };
            let refused = count == 1 && queue.ibal_qp().is_ok_and(IbalQp::has_lost_a_post);
            requests.for_each(|request| {
                request.chain = chain;
                if refused {
                    request.forbid_retry();
                }
            });
            state.posted.append(requests);
        }
        Ok(())
    }

    /// The last request of `chain` has completed. An earlier failure would have flushed it.
    fn complete(self: &Arc<Self>, chain: u64, status: Result) {
        let mut state = self.state.lock();
        let requests = state.posted.take_chain(chain);
        state.progress = Instant::now();
        state.failed |= status.is_err();
        if self.post(&mut state).is_err() || status.is_err() {
            self.recovery_work.schedule();
        }
        drop(state);
        self.finish(requests, |request| {
            status.map_err(|error| self.failure(request, error))
        });
    }

    /// What the owner of `request` is told of a work completion with `error`.
    #[cold]
    fn failure(&self, request: &RegRequest, error: Error) -> Error {
        let ended = |queue: &QueueInner| {
            !queue.node().is_live() && !queue.ibal_qp().is_ok_and(IbalQp::has_lost_a_post)
        };
        match &self.supplied {
            _ if !self.node.is_live() || !self.domain.node().is_live() => ENODEV,
            Some(supplied) if ended(&supplied.queue) && request.may_retry(error) => ENODEV,
            None if request.may_retry(error) => ECANCELED,
            _ => EIO,
        }
    }

    /// Hands back submitted requests that can no longer run.
    fn finish(&self, requests: RequestList, outcome_of: impl Fn(&RegRequest) -> Result) {
        let count = requests.len();
        requests.finish(outcome_of);
        for _ in 0..count {
            // SAFETY: By the invariant, each of those requests had a detached pass.
            drop(unsafe { self.node.active().reattach() });
        }
    }
}

/// Takes send-queue slots for as many of `wanted` requests as fit, and for one at least.
fn reserve(queue: &QueueInner, wanted: usize) -> Result<(PostGuard<'_, true>, usize)> {
    let mut count = wanted.max(1);
    loop {
        match queue.reserve_send(count as u32) {
            Err(error) if count > 1 && (error == EAGAIN || error == ENOSPC) => count /= 2,
            reserved => return reserved.map(|ticket| (ticket, count)),
        }
    }
}

impl Resource for RegQp {
    fn kind() -> Kind {
        kinds::PRIVATE_QUEUE
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn refuse(&self) {
        self.recovery_work.schedule();
    }

    fn stop(&self) {
        self.recovery_work.stop();
        self.run_work.stop();
    }

    fn release(&self) {
        // A task whose request is done may still be replacing the queue.
        let _turn = self.turn.lock();
        let loopback = self.state.lock().loopback.take();
        if let Some(queue) = loopback {
            queue.0.node().destroy();
        }
    }
}
