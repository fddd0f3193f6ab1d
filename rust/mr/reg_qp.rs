// SPDX-License-Identifier: GPL-2.0

//! The QP that registers and invalidates for FMRs, regions and the cache.
//!
//! [`RegQp::submit`] takes a request in any context, and [`RegQp::run`] sleeps for one. Requests
//! are posted at once while the send queue has room, and otherwise as earlier ones complete. They
//! go to one of three kinds of queue:
//!
//! - A loopback QP, which the whole domain shares. This is the default.
//! - A queue of ibal's that the ULP supplies, since an iWARP QP cannot connect to itself.
//! - A lent queue: the ULP's own QP, on which its `run` callback posts and waits for each chain.
//!
//! A failure flushes everybody's requests, and leaves their MRs in an unknown state. The loopback
//! QP is then replaced, and the owners replace their MRs, which is all that an invalidation needs.
//! A registration is submitted again, and is alone on the new QP, so that only a request that is
//! itself bad fails permanently. On a ULP's queue, every failure is final.
//!
//! Lock order: `qp_mutex`, `state`, a tree node's spinlock. Owners are called without `state`,
//! but on a lent queue under `qp_mutex`, which therefore precedes their spinlocks.

mod recovery;
mod request;
mod supplied;

pub(crate) use request::{RegBatch, RegOwner, RegRequest};
pub(crate) use supplied::SuppliedQueue;

use crate::{
    object::{Handle, Kind, Node, NodeBuilder, Resource},
    sys::{log_err, DelayedWork, LargeVec, Workqueue},
    verbs::{kinds, DomainInner, IbalQp, PostGuard, Queue, QueueInner, SendWr, WorkCompletion},
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, new_mutex, new_spinlock_irq, Arc, Mutex, SpinLockIrq},
    time::{Instant, Monotonic},
};
use request::{RegWaiter, RequestList};

/// The send queue depth of the loopback QP, and the most requests in one chain.
const SQ_DEPTH: u32 = 256;

/// How often posted requests are checked for a time-out, or for a queue that has stopped.
const POLL_MSECS: u32 = 100;

/// Space for the work requests of one chain.
struct WrBuffer(LargeVec<SendWr>);

// SAFETY: Only the thread that filled the buffer follows the pointers in the work requests.
unsafe impl Send for WrBuffer {}

impl WrBuffer {
    fn new(needed: bool) -> Result<Self> {
        let capacity = if needed { SQ_DEPTH as usize } else { 0 };
        Ok(Self(LargeVec::with_capacity(capacity, GFP_KERNEL)?))
    }

    /// Copies the work requests of up to [`SQ_DEPTH`] `requests`.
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

struct RegQpState {
    /// Not yet posted.
    pending: RequestList,
    /// Posted and not yet completed, in the order of their chain IDs.
    posted: RequestList,
    /// `None` after a failure, until a request needs it, and if a queue is supplied.
    loopback: Option<Queue>,
    /// A request has failed on `loopback`.
    failed: bool,
    /// Unused with a lent queue.
    wrs: WrBuffer,
    last_chain_id: u64,
    /// When a request last completed, or was queued with none ahead of it. Time-outs count from it.
    last_progress: Instant<Monotonic>,
}

/// # Invariants
///
/// Each request from [`RegQp::enqueue`] holds a detached active reference on `node`, until
/// [`RegQp::finish`]. So a teardown waits for all of them.
#[pin_data]
pub(crate) struct RegQp {
    node: Arc<Node>,
    domain: Arc<DomainInner>,
    supplied: Option<SuppliedQueue>,
    #[pin]
    state: SpinLockIrq<RegQpState>,
    /// Held while the loopback QP is replaced, or while a lent queue runs the chain in this buffer.
    #[pin]
    qp_mutex: Mutex<WrBuffer>,
    /// Calls [`RegQp::recover`].
    recovery_work: DelayedWork,
    /// Calls [`RegQp::run_lent`], on the client's callback threads.
    lent_work: DelayedWork,
}

impl RegQp {
    /// Returns the domain's shared instance, or a new one if a queue is `supplied`. Sleeps.
    ///
    /// The caller must hold the handle until its requests are done. Fails with `EOPNOTSUPP` on
    /// iWARP if no queue is supplied, and with `EINVAL` if the supplied one is unsuitable.
    pub(crate) fn get(
        domain: &Arc<DomainInner>,
        supplied: Option<SuppliedQueue>,
    ) -> Result<Handle<Self>> {
        if let Some(supplied) = &supplied {
            supplied.check(domain)?;
        } else if domain.adapter.is_iwarp() {
            let why = "an iWARP QP cannot connect to itself: supply a connected queue";
            return Err(log_err!(EOPNOTSUPP, "{}", why));
        } else {
            let id = domain.reg_qp_id.load(Relaxed);
            let node = domain.node().find_dependent(id).filter(|it| it.is_live());
            if let Some(shared) = node.and_then(|node| node.handle()) {
                return Ok(shared);
            }
        }
        let lent = supplied.as_ref().is_some_and(|it| it.poster.is_some());
        let state = RegQpState {
            pending: RequestList::default(),
            posted: RequestList::default(),
            loopback: None,
            failed: false,
            wrs: WrBuffer::new(!lent)?,
            last_chain_id: 0,
            last_progress: Instant::now(),
        };
        let lent_wrs = WrBuffer::new(lent)?;
        let init = |node| {
            try_pin_init!(Self {
                node,
                domain: domain.clone(),
                supplied,
                state <- new_spinlock_irq!(state, "ibal::RegQp::state"),
                qp_mutex <- new_mutex!(lent_wrs, "ibal::RegQp::qp_mutex"),
                recovery_work: DelayedWork::new(Workqueue::Upkeep)?,
                lent_work: DelayedWork::on(domain.node().owner().threads().callbacks())?,
            })
        };
        NodeBuilder::under(domain.node()).create(init, |this| {
            if let Some(supplied) = &this.supplied {
                this.node.share_pollers(supplied.queue.node())?;
            }
            this.recovery_work.start(this, Self::recover)?;
            if lent {
                this.lent_work.start(this, |this| this.run_lent())?;
            } else if this.supplied.is_none() {
                let loopback = this.create_loopback()?;
                this.state.lock().loopback = Some(loopback);
                domain.reg_qp_id.store(this.node.id(), Relaxed);
            }
            Ok(())
        })
    }

    /// Queues `wr`. [`RegOwner::done`] gets `owner` back, perhaps before this returns.
    ///
    /// `retries` counts the earlier attempts that ended with `ECANCELED`. Any context, but not
    /// under a tree node's lock or one that `done` takes.
    ///
    /// # Safety
    ///
    /// `wr` registers or invalidates an MR of the domain, which stays allocated until `done`.
    pub(crate) unsafe fn submit<T: RegOwner>(
        self: &Arc<Self>,
        owner: KBox<T>,
        wr: SendWr,
        retries: u32,
    ) {
        let mut batch = RegBatch::new();
        batch.retries = retries;
        // SAFETY: The MR is of this QP's domain, and stays allocated until `done`.
        unsafe { batch.push(owner, wr) };
        self.submit_all(batch);
    }

    /// Like [`RegQp::submit`], with one doorbell for as many requests as fit.
    pub(crate) fn submit_all(self: &Arc<Self>, batch: RegBatch) {
        if self.enqueue(batch).is_err() {
            self.recovery_work.schedule();
        }
        if self.is_lent() {
            self.lent_work.schedule();
        }
    }

    /// Like [`RegQp::submit`], but sleeps for the outcome. It may call a lent queue's `run`, so
    /// ibal's own work items must not call it.
    ///
    /// # Safety
    ///
    /// `wr` registers or invalidates an MR of the domain, which stays valid during the call.
    pub(crate) unsafe fn run(self: &Arc<Self>, wr: SendWr, retries: u32) -> Result {
        let mut request = RegRequest::new();
        // SAFETY: The MR is of this QP's domain, and stays valid during the call.
        unsafe { self.run_all(core::iter::once((&mut request, wr)), retries) }
    }

    /// Like [`RegQp::run`], with one doorbell for as many as fit. Fails if any of them does.
    ///
    /// # Safety
    ///
    /// Each work request registers or invalidates an MR of the domain, which stays valid during the
    /// call.
    pub(crate) unsafe fn run_all<'a>(
        self: &Arc<Self>,
        requests: impl Iterator<Item = (&'a mut RegRequest, SendWr)>,
        retries: u32,
    ) -> Result {
        self.node.check_may_wait()?;
        pin_init::stack_pin_init!(let waiter = RegWaiter::new());
        let mut batch = RegBatch::new();
        batch.retries = retries;
        for (request, wr) in requests {
            // SAFETY: The MR, the request and the waiter outlast this call, which submits the batch
            // only after the loop, and waits for all of it.
            unsafe { batch.push_waited(request, wr, &waiter) };
        }
        if batch.requests.is_empty() {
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

    /// Adds `batch` to the pending requests, and posts what it can. Fails if they will make no
    /// progress until [`RegQp::recover`] is called.
    fn enqueue(self: &Arc<Self>, RegBatch { mut requests, .. }: RegBatch) -> Result {
        let mut admitted = RequestList::default();
        while !requests.is_empty() {
            let Ok(guard) = self.node.enter() else {
                break;
            };
            // INVARIANT: `finish` takes the reference back.
            guard.detach();
            admitted.append(requests.take_first(1));
        }
        requests.finish(|_| Err(ENODEV));

        let mut state = self.state.lock();
        if state.pending.is_empty() && state.posted.is_empty() {
            state.last_progress = Instant::now();
        }
        state.pending.append(admitted);
        if !self.is_lent() {
            return self.post(&mut state);
        }
        // The recovery work that `refuse` scheduled may have run before these were added.
        self.node.is_live().then_some(()).ok_or(ENODEV)
    }

    /// Posts pending requests to a queue that is not lent. Fails if some are left that no later
    /// completion will post, for example with `EAGAIN` if the ULP's own requests fill the queue.
    fn post(self: &Arc<Self>, state: &mut RegQpState) -> Result {
        while let Some(next) = state.pending.first() {
            let queue: &QueueInner = match (&self.supplied, &state.loopback) {
                (Some(supplied), _) => &supplied.queue,
                (None, Some(loopback)) if !state.failed => &loopback.0,
                (None, _) => return Err(ENOTCONN),
            };
            // A retry is alone on the QP, so that a failure can only be its own.
            let ahead = state.posted.first();
            if ahead.is_some_and(|ahead| ahead.retries != 0 || next.retries != 0) {
                break;
            }
            let first_tries = state.pending.iter().take_while(|it| it.retries == 0);
            let wanted = first_tries.take(SQ_DEPTH as usize).count();
            let (post_guard, count) = match reserve_sq(queue, wanted) {
                Err(error) if error == EAGAIN && ahead.is_some() => break,
                reserved => reserved?,
            };
            if ahead.is_none() {
                state.last_progress = Instant::now();
                self.recovery_work.schedule_in(POLL_MSECS);
            }
            state.last_chain_id += 1;
            let (this, chain_id) = (self.clone(), state.last_chain_id);
            let done = move |wc: &WorkCompletion| this.complete(chain_id, wc.status());
            let mut requests = state.pending.take_first(count);
            // SAFETY: `count` slots were reserved, the queue is reliable, and the owners keep their
            // MRs until `finish`.
            unsafe { post_guard.post(state.wrs.fill(&requests), done) };
            // If the driver refused a chain of one, that request is at fault.
            let refused = count == 1 && queue.ibal_qp().is_ok_and(IbalQp::has_failed_post);
            for request in requests.iter_mut() {
                request.chain_id = chain_id;
                if refused {
                    request.forbid_retry();
                }
            }
            state.posted.append(requests);
        }
        Ok(())
    }

    /// Handles the completion of a chain's last request, which an earlier failure would flush.
    fn complete(self: &Arc<Self>, chain_id: u64, status: Result) {
        let mut state = self.state.lock();
        let requests = state.posted.take_chain(chain_id);
        state.last_progress = Instant::now();
        state.failed |= status.is_err();
        if self.post(&mut state).is_err() || status.is_err() {
            self.recovery_work.schedule();
        }
        drop(state);
        self.finish(requests, |request| {
            status.map_err(|error| self.errno_for(request, error))
        });
    }

    /// The errno for the owner of `request`, after a work completion with `error`.
    ///
    /// `ECANCELED` asks for a retry. `ENODEV` means that a teardown caused the flush.
    #[cold]
    fn errno_for(&self, request: &RegRequest, error: Error) -> Error {
        let torn_down = |queue: &QueueInner| {
            !queue.node().is_live() && !queue.ibal_qp().is_ok_and(IbalQp::has_failed)
        };
        match &self.supplied {
            _ if !self.node.is_live() || !self.domain.node().is_live() => ENODEV,
            Some(supplied) if torn_down(&supplied.queue) && request.may_retry(error) => ENODEV,
            None if request.may_retry(error) => ECANCELED,
            _ => EIO,
        }
    }

    /// Returns requests from [`RegQp::enqueue`] to their owners. None of them may still run.
    fn finish(&self, requests: RequestList, outcome_of: impl Fn(&RegRequest) -> Result) {
        let count = requests.len();
        requests.finish(outcome_of);
        for _ in 0..count {
            // SAFETY: `enqueue` detached one reference for each request, and each is finished once.
            drop(unsafe { self.node.active().reattach() });
        }
    }
}

/// Reserves send-queue slots for up to `wanted` requests, and for at least one.
fn reserve_sq(queue: &QueueInner, wanted: usize) -> Result<(PostGuard<'_, true>, usize)> {
    let mut count = wanted.max(1);
    loop {
        match queue.reserve_send(count as u32) {
            Err(error) if count > 1 && (error == EAGAIN || error == ENOSPC) => count /= 2,
            reserved => return reserved.map(|post_guard| (post_guard, count)),
        }
    }
}

impl Resource for RegQp {
    fn kind() -> Kind {
        kinds::REG_QP
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn refuse(&self) {
        self.recovery_work.schedule();
    }

    fn stop(&self) {
        self.recovery_work.stop();
        self.lent_work.stop();
    }

    fn release(&self) {
        // A task whose request is done may still be replacing the loopback QP.
        let _guard = self.qp_mutex.lock();
        let loopback = self.state.lock().loopback.take();
        if let Some(queue) = loopback {
            queue.0.node().destroy();
        }
    }
}
