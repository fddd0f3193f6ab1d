// SPDX-License-Identifier: GPL-2.0

//! Asynchronous maps and unmaps.
//!
//! [`AsyncOps::start`] takes an [`FmrMr`] with a prepared operation, and each work completion then
//! advances it. A step that may sleep is deferred to `step_work`. At the end the FMR goes back to
//! its [`FmrMrOwner`]: at once if there is no callback, and otherwise from `callback_work`, just
//! before the callback. The list link and the callback are stored in the FMR, so nothing here
//! allocates.
//!
//! [`AsyncOps::close`] ends all operations when the owner is torn down.

use super::{FmrMr, Step};
use crate::{
    mr::{
        fmr::RawFmrLease,
        reg_qp::{RegBatch, RegOwner, RegRequest},
    },
    object::Owner,
    sys::{ActiveGuard, ActiveRef, DelayedWork, InlineFn, Workqueue},
};
use core::mem;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

/// The result of an operation: a lease after a map, and `None` after an unmap.
pub(crate) type OpResult = Result<Option<RawFmrLease>>;

/// The FMR object or the pool that an [`FmrMr`] belongs to.
pub(crate) trait FmrMrOwner: Send + Sync {
    /// Takes `mr` back at the end of its operation, and returns the result. Any context.
    fn put_back(&self, mr: KBox<FmrMr>) -> OpResult;

    /// Called once the key of an FMR in `batch` is revoked, or is counted as leaked. Any context.
    fn leave_batch(&self, _batch: u64) {}
}

/// A ULP's callback that is still on the caller's stack.
///
/// [`InlineFn`] leaks a closure that it never calls. So the closure is attached only once the
/// operation is certain to start, and until then the caller drops it after an error.
pub(crate) trait OpCallback {
    /// Moves the closure into `mr`, to be called at the end of its operation.
    fn attach(&mut self, mr: &mut FmrMr);

    /// Calls the closure now, if there is nothing to wait for.
    fn call(&mut self, result: OpResult);
}

impl<F: FnOnce(&OpResult) + Send + 'static> OpCallback for Option<F> {
    fn attach(&mut self, mr: &mut FmrMr) {
        if let Some(done) = self.take() {
            mr.op.done.insert(InlineFn::empty()).put(done);
        }
    }

    fn call(&mut self, result: OpResult) {
        if let Some(done) = self.take() {
            done(&result);
        }
    }
}

/// What an [`FmrMr`] carries while it is out of its owner. Only pools use the last four fields.
#[derive(Default)]
pub(crate) struct OpState {
    owner: Option<Arc<dyn FmrMrOwner>>,
    done: Option<InlineFn<OpResult>>,
    /// The link in an [`FmrMrList`].
    next: Option<KBox<FmrMr>>,
    /// The index of the FMR's slot.
    pub(crate) slot: u32,
    /// The slot counts as busy until the FMR is back.
    pub(crate) busy: bool,
    /// The batch that the invalidation of the old key belongs to.
    pub(crate) batch: Option<u64>,
    /// The hash to cache the new mapping under, if the pool has a cache.
    pub(crate) hash: Option<u32>,
}

/// A FIFO made of two stacks, which needs no tail pointer and so no `unsafe`.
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
                self.newest_first = mem::replace(&mut mr.op.next, self.oldest_first.take());
                self.oldest_first = Some(mr);
            }
        }
        let mut mr = self.oldest_first.take()?;
        self.oldest_first = mr.op.next.take();
        Some(mr)
    }
}

#[derive(Default)]
struct OpLists {
    /// Waiting for `step_work`.
    deferred: FmrMrList,
    /// Waiting for `callback_work`.
    finished: FmrMrList,
}

/// The asynchronous operations of one FMR or pool.
///
/// # Invariants
///
/// Each operation owns a detached reference on `in_flight`, from [`AsyncOps::start`] until
/// [`finish`].
#[pin_data]
pub(crate) struct AsyncOps {
    /// Unlike the node's active references, these can be taken until the owner is released. A ULP
    /// may release its mappings from the callback that stops its queue.
    #[pin]
    in_flight: ActiveRef,
    /// Held by `callback_work` from before it dequeues an FMR until the owner has that back.
    #[pin]
    returning: ActiveRef,
    #[pin]
    lists: SpinLockIrq<OpLists>,
    pub(super) step_work: DelayedWork,
    pub(super) callback_work: DelayedWork,
}

impl AsyncOps {
    pub(crate) fn new(client: &Owner) -> Result<Pin<KBox<Self>>> {
        let init = try_pin_init!(Self {
            in_flight <- ActiveRef::new(),
            returning <- ActiveRef::new(),
            lists <- new_spinlock_irq!(OpLists::default(), "ibal::AsyncOps"),
            step_work: DelayedWork::new(Workqueue::Upkeep)?,
            callback_work: DelayedWork::parallel(client.threads().callbacks())?,
        });
        KBox::pin_init(init, GFP_KERNEL)
    }

    /// Keeps the owner's MRs and its QP from being released. Fails with `ENODEV`.
    pub(crate) fn enter(&self) -> Result<ActiveGuard<'_>> {
        self.in_flight.enter()
    }

    /// Starts the operation that is prepared in `mr`. Any context.
    ///
    /// `guard` is from the [`AsyncOps::enter`] of `owner`. With a `batch`, the first work request
    /// is only added to that, and the caller submits it to the owner's QP.
    pub(crate) fn start(
        mut mr: KBox<FmrMr>,
        owner: Arc<dyn FmrMrOwner>,
        guard: ActiveGuard<'_>,
        batch: Option<&mut RegBatch>,
    ) {
        // INVARIANT: The operation takes over the reference.
        guard.detach();
        mr.op.owner = Some(owner);
        resume(mr, false, batch);
    }

    /// Unmaps `mr` after [`AsyncOps::enter`] has failed, when it is too late to post a work
    /// request. The MR is deregistered instead, just before the callback. Any context.
    ///
    /// Must be called before the `dereg_mrs` of [`AsyncOps::close`] returns.
    pub(crate) fn unmap_late(&self, mut mr: KBox<FmrMr>, owner: Arc<dyn FmrMrOwner>) {
        mr.op.owner = Some(owner);
        mr.prepare_unmap();
        self.queue_callback(mr);
    }

    /// Waits for the operations in flight, has the owner deregister the MRs that it holds, and then
    /// deregisters the rest and runs their callbacks. Sleeps.
    ///
    /// Every key is revoked before this waits for a callback, which may sleep for a long time.
    pub(super) fn close(&self, dereg_mrs: impl FnOnce()) {
        self.in_flight.drain();
        self.step_work.stop();
        // After this, each FMR is either with its owner or on `finished`.
        self.returning.drain();
        dereg_mrs();
        let mut deregistered = FmrMrList::default();
        while let Some((mut mr, _)) = self.pop_finished() {
            let unmap = mem::take(&mut mr.pending_unmap);
            if mr.is_mapped() && !unmap {
                // The map loses its key before the ULP has seen it.
                mr.result = mr.result.and(Err(ENODEV));
            }
            mr.result = mr.dereg().and(mr.result);
            deregistered.push(mr);
        }
        while let Some(mr) = deregistered.pop() {
            put_back_and_call(mr, None);
        }
        self.callback_work.stop();
    }

    fn queue_callback(&self, mr: KBox<FmrMr>) {
        self.lists.lock().finished.push(mr);
        self.callback_work.schedule();
    }

    /// Also returns whether more FMRs are on the list.
    fn pop_finished(&self) -> Option<(KBox<FmrMr>, bool)> {
        let finished = &mut self.lists.lock().finished;
        Some((finished.pop()?, !finished.is_empty()))
    }

    /// The function of `step_work`.
    pub(super) fn run_deferred(&self) {
        let pop = || self.lists.lock().deferred.pop();
        while let Some(mr) = pop() {
            resume(mr, true, None);
        }
    }

    /// The function of `callback_work`. Each run makes one callback and leaves the others to a
    /// parallel run, so that a callback that sleeps delays no other.
    pub(super) fn run_callback(&self) {
        let Ok(returning) = self.returning.enter() else {
            return;
        };
        if let Some((mr, more)) = self.pop_finished() {
            if more {
                self.callback_work.schedule();
            }
            put_back_and_call(mr, Some(returning));
        }
    }
}

impl RegOwner for FmrMr {
    fn request(&mut self) -> &mut RegRequest {
        &mut self.reg_request
    }

    fn done(mut this: KBox<Self>, status: Result) {
        this.completed(status);
        resume(this, false, None);
    }
}

/// Takes the next step of an operation.
///
/// `submit` may fail a request at once and so call this again. That recursion is one level deep,
/// because the step after a failure is always deferred.
fn resume(mut mr: KBox<FmrMr>, can_sleep: bool, batch: Option<&mut RegBatch>) {
    // `mr` may be freed as soon as it is submitted or queued.
    let shared = mr.shared.clone();
    match mr.step(can_sleep) {
        Step::Post(wr, retries) => match batch {
            // SAFETY: `wr` names the MR of `mr`, which is in the domain of the QP that gets the
            // batch. The request owns `mr` until it is done.
            Some(batch) => unsafe { batch.push(mr, wr) },
            // SAFETY: `wr` names the MR of `mr`, which is in the QP's domain. The request owns `mr`
            // until it is done.
            None => unsafe { shared.reg_qp.submit(mr, wr, retries) },
        },
        Step::Sleep => {
            shared.ops.lists.lock().deferred.push(mr);
            shared.ops.step_work.schedule();
        }
        Step::Done => finish(mr),
    }
}

/// Ends an operation. Any context.
fn finish(mut mr: KBox<FmrMr>) {
    let (shared, batch) = (mr.shared.clone(), mr.op.batch.take());
    // SAFETY: The start of this operation detached a reference on `in_flight`, and an operation
    // finishes only once.
    let _guard = unsafe { shared.ops.in_flight.reattach() };
    let Some(owner) = mr.op.owner.take() else {
        return;
    };
    if mr.op.done.is_some() {
        mr.op.owner = Some(owner.clone());
        shared.ops.queue_callback(mr);
    } else {
        // A key that cannot be revoked is counted in `leaked`, and the next flush reports it.
        let _ = owner.put_back(mr);
    }
    if let Some(batch) = batch {
        owner.leave_batch(batch);
    }
}

/// Returns `mr` to its owner first, so that the callback can use it again. Sleeps.
fn put_back_and_call(mut mr: KBox<FmrMr>, returning: Option<ActiveGuard<'_>>) {
    // Only `unmap_late` queues an FMR whose unmap is still pending.
    if mem::take(&mut mr.pending_unmap) {
        mr.result = mr.dereg();
    }
    if let (Some(owner), Some(mut done)) = (mr.op.owner.take(), mr.op.done.take()) {
        let result = owner.put_back(mr);
        drop(returning);
        done.run(&result);
    }
}
