// SPDX-License-Identifier: GPL-2.0

//! Maps and unmaps that nobody sleeps for.
//!
//! The window leaves its owner, and each completion takes it a step further. A step that must sleep
//! goes to a work item, and the ULP's callback to a thread of its client's. The window has all the
//! space that this needs.

use super::{FmrMr, Step};
use crate::{
    mr::{
        fmr::RawFmrLease,
        reg_qp::{RegBatch, RegOwner, RegRequest},
    },
    object::Owner,
    sys::{
        active_ref::{ActiveGuard, ActiveRef},
        inline_fn::InlineFn,
        work::{DelayedWork, Workqueue},
    },
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

/// What a callback is told. There is a grant if the window is mapped.
pub(crate) type OpResult = Result<Option<RawFmrLease>>;

/// The FMR or pool that a window goes back to.
pub(crate) trait FmrMrOwner: Send + Sync {
    /// Takes back a window that has reached its goal. Any context.
    fn put_back(&self, mr: KBox<FmrMr>) -> OpResult;

    /// The key that a window had when it joined `batch` is dead, or is counted as leaked.
    fn leave_batch(&self, _batch: u64) {}
}

/// A window's part in an operation.
#[derive(Default)]
pub(crate) struct OpState {
    owner: Option<Arc<dyn FmrMrOwner>>,
    done: Option<InlineFn<OpResult>>,
    next: Option<KBox<FmrMr>>,
    /// It came too late for a work request, so the MR is destroyed instead.
    late: bool,
    /// The rest is a pool's: the window's slot, and whether that counts as in use.
    pub(crate) slot: u32,
    pub(crate) busy: bool,
    pub(crate) batch: Option<u64>,
    /// Of the request that it maps.
    pub(crate) hash: u32,
}

impl OpState {
    #[inline]
    pub(crate) fn set_callback(&mut self, done: impl FnOnce(&OpResult) + Send + 'static) {
        self.done.insert(InlineFn::empty()).put(done);
    }
}

/// Windows in the order of their arrival.
#[derive(Default)]
struct FmrMrList {
    newest_first: Option<KBox<FmrMr>>,
    oldest_first: Option<KBox<FmrMr>>,
}

impl FmrMrList {
    fn is_empty(&self) -> bool {
        self.newest_first.is_none() && self.oldest_first.is_none()
    }

    fn push(&mut self, mut mr: KBox<FmrMr>) {
        mr.op.next = self.newest_first.take();
        self.newest_first = Some(mr);
    }

    fn pop(&mut self) -> Option<KBox<FmrMr>> {
        if self.oldest_first.is_none() {
            while let Some(mut mr) = self.newest_first.take() {
                self.newest_first = core::mem::replace(&mut mr.op.next, self.oldest_first.take());
                self.oldest_first = Some(mr);
            }
        }
        let mut mr = self.oldest_first.take()?;
        self.oldest_first = mr.op.next.take();
        Some(mr)
    }
}

#[derive(Default)]
struct Lists {
    /// Their next step sleeps.
    deferred: FmrMrList,
    /// They wait for their callback.
    finished: FmrMrList,
}

/// The operations of one FMR or pool.
///
/// # Invariants
///
/// A window has a detached pass of `in_flight` from the start of its operation until [`finish`].
#[pin_data]
pub(crate) struct AsyncOps {
    /// Unlike the node's gate, it stays open until the release: a ULP may give mappings back from
    /// the callback that stops its queue.
    #[pin]
    in_flight: ActiveRef,
    /// Held by `callback_work` from when it takes a window until its owner has that back.
    #[pin]
    returning: ActiveRef,
    #[pin]
    lists: SpinLockIrq<Lists>,
    pub(crate) step_work: DelayedWork,
    pub(crate) callback_work: DelayedWork,
}

impl AsyncOps {
    pub(crate) fn new(client: &Owner) -> Result<Pin<KBox<Self>>> {
        let init = try_pin_init!(Self {
            in_flight <- ActiveRef::new(),
            returning <- ActiveRef::new(),
            lists <- new_spinlock_irq!(Lists::default(), "ibal::AsyncOps"),
            step_work: DelayedWork::new(Workqueue::Upkeep)?,
            callback_work: DelayedWork::parallel(client.threads().callbacks())?,
        });
        KBox::pin_init(init, GFP_KERNEL)
    }

    /// Keeps the owner's MRs, and its QP, from being released. Fails with `ENODEV`.
    pub(crate) fn enter(&self) -> Result<ActiveGuard<'_>> {
        self.in_flight.enter()
    }

    /// Starts `mr` on its goal. Any context.
    pub(crate) fn start(mut mr: KBox<FmrMr>, owner: Arc<dyn FmrMrOwner>, guard: ActiveGuard<'_>) {
        // INVARIANT: The pass now belongs to the window.
        guard.detach();
        mr.op.owner = Some(owner);
        drive(mr, false);
    }

    /// Like [`AsyncOps::start`] for an unmap, whose request joins `batch` for the window's own QP.
    pub(crate) fn start_unmap(
        mut mr: KBox<FmrMr>,
        owner: Arc<dyn FmrMrOwner>,
        guard: ActiveGuard<'_>,
        batch: &mut RegBatch,
    ) {
        // INVARIANT: The pass now belongs to the window.
        guard.detach();
        (mr.op.owner, mr.outcome) = (Some(owner), Ok(()));
        match mr.invalidate() {
            // SAFETY: The MR is of the QP's domain, and travels with the request.
            Some(wr) => unsafe { batch.push(mr, wr) },
            None => finish(mr),
        }
    }

    /// Has the key of `mr` killed just before its callback, once [`AsyncOps::enter`] fails.
    ///
    /// It must come before the `destroy_mrs` of [`AsyncOps::close`] has returned.
    pub(crate) fn unmap_late(&self, mut mr: KBox<FmrMr>, owner: Arc<dyn FmrMrOwner>) {
        (mr.op.owner, mr.op.late, mr.outcome) = (Some(owner), true, Ok(()));
        self.queue_callback(mr);
    }

    /// Waits out the operations, has the owner `destroy_mrs`, and makes the last callbacks. Sleeps.
    pub(crate) fn close(&self, destroy_mrs: impl FnOnce()) {
        self.in_flight.drain();
        self.step_work.stop();
        // The keys do not wait for a callback that is asleep.
        self.returning.drain();
        destroy_mrs();
        let mut retired = FmrMrList::default();
        while let Some((mut mr, _)) = self.next_finished() {
            if mr.is_mapped() && !mr.op.late {
                mr.outcome = mr.outcome.and(Err(ENODEV));
            }
            mr.op.late = false;
            mr.outcome = mr.retire().and(mr.outcome);
            retired.push(mr);
        }
        while let Some(mr) = retired.pop() {
            call_back(mr, None);
        }
        self.callback_work.stop();
    }

    fn queue_callback(&self, mr: KBox<FmrMr>) {
        self.lists.lock().finished.push(mr);
        self.callback_work.schedule();
    }

    /// Also returns whether there are more.
    fn next_finished(&self) -> Option<(KBox<FmrMr>, bool)> {
        let finished = &mut self.lists.lock().finished;
        Some((finished.pop()?, !finished.is_empty()))
    }

    pub(crate) fn run_deferred(&self) {
        let next = || self.lists.lock().deferred.pop();
        while let Some(mr) = next() {
            drive(mr, true);
        }
    }

    pub(crate) fn run_callback(&self) {
        let Ok(returning) = self.returning.enter() else {
            return;
        };
        if let Some((mr, more)) = self.next_finished() {
            if more {
                self.callback_work.schedule();
            }
            call_back(mr, Some(returning));
        }
    }
}

impl RegOwner for FmrMr {
    fn request(&mut self) -> &mut RegRequest {
        &mut self.request
    }

    fn done(mut this: KBox<Self>, outcome: Result) {
        this.completed(outcome);
        drive(this, false);
    }
}

/// A request that fails at once comes back here only once: the step after a failure sleeps.
fn drive(mut mr: KBox<FmrMr>, can_sleep: bool) {
    // The window may be gone as soon as it is handed on.
    let shared = mr.shared.clone();
    match mr.step(can_sleep) {
        // SAFETY: The MR is of the QP's domain, and travels with the request.
        Step::Post(wr, retries) => unsafe { shared.queue.submit(mr, wr, retries) },
        Step::Sleep => {
            shared.ops.lists.lock().deferred.push(mr);
            shared.ops.step_work.schedule();
        }
        Step::Done => finish(mr),
    }
}

fn finish(mut mr: KBox<FmrMr>) {
    let (shared, batch) = (mr.shared.clone(), mr.op.batch.take());
    // SAFETY: By the invariant of `AsyncOps`, the window has a detached pass until now.
    let _guard = unsafe { shared.ops.in_flight.reattach() };
    let Some(owner) = mr.op.owner.take() else {
        return;
    };
    if mr.op.done.is_some() {
        mr.op.owner = Some(owner.clone());
        shared.ops.queue_callback(mr);
    } else {
        // A key that survives is counted, which is what a flush reports.
        let _ = owner.put_back(mr);
    }
    if let Some(batch) = batch {
        owner.leave_batch(batch);
    }
}

/// The window goes back first, so that the callback can use it again. Sleeps.
fn call_back(mut mr: KBox<FmrMr>, returning: Option<ActiveGuard<'_>>) {
    if core::mem::take(&mut mr.op.late) {
        mr.outcome = mr.retire().and(mr.outcome);
    }
    if let (Some(owner), Some(mut done)) = (mr.op.owner.take(), mr.op.done.take()) {
        let outcome = owner.put_back(mr);
        drop(returning);
        // SAFETY: `done` is a local, which nothing else reaches.
        unsafe { InlineFn::run(&raw mut done, &outcome, &|| ()) };
    }
}
