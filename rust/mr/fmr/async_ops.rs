// SPDX-License-Identifier: GPL-2.0

//! Maps and unmaps that nobody sleeps for.
//!
//! The window leaves its owner, and each completion takes it a step further. A step that must sleep
//! goes to a work item, and the ULP's callback to a thread of its client's. The window has all the
//! space that this needs.

use super::{
    setup::Setup,
    window::{Step, Window},
    Grant,
};
use crate::{
    mr::reg_qp::{RegBatch, RegOwner, RegRequest},
    object::{Node, Owner},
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
pub(super) type Outcome = Result<Option<Grant>>;

/// The FMR or pool that a window goes back to.
pub(super) trait WindowOwner: Send + Sync {
    /// Takes back a window that has reached its goal. Any context.
    fn put_back(&self, window: KBox<Window>) -> Outcome;

    /// The key that a window had when it joined `batch` is dead, or is counted as leaked.
    fn leave_batch(&self, _batch: u64) {}
}

/// A window's part in an operation.
#[derive(Default)]
pub(super) struct OpState {
    owner: Option<Arc<dyn WindowOwner>>,
    done: Option<InlineFn<Outcome>>,
    next: Option<KBox<Window>>,
    /// It came too late for a work request, so the MR is destroyed instead.
    late: bool,
    /// The rest is a pool's: the window's slot, and whether that counts as in use.
    pub(super) slot: u32,
    pub(super) busy: bool,
    pub(super) batch: Option<u64>,
    /// Of the request that it maps.
    pub(super) hash: u64,
}

impl OpState {
    #[inline]
    pub(super) fn set_callback(&mut self, done: impl FnOnce(&Outcome) + Send + 'static) {
        self.done.insert(InlineFn::empty()).put(done);
    }
}

/// Windows in the order of their arrival.
#[derive(Default)]
struct WindowList {
    newest_first: Option<KBox<Window>>,
    oldest_first: Option<KBox<Window>>,
}

impl WindowList {
    fn is_empty(&self) -> bool {
        self.newest_first.is_none() && self.oldest_first.is_none()
    }

    fn push(&mut self, mut window: KBox<Window>) {
        window.op.next = self.newest_first.take();
        self.newest_first = Some(window);
    }

    fn pop(&mut self) -> Option<KBox<Window>> {
        if self.oldest_first.is_none() {
            while let Some(mut window) = self.newest_first.take() {
                self.newest_first =
                    core::mem::replace(&mut window.op.next, self.oldest_first.take());
                self.oldest_first = Some(window);
            }
        }
        let mut window = self.oldest_first.take()?;
        self.oldest_first = window.op.next.take();
        Some(window)
    }
}

#[derive(Default)]
struct Lists {
    /// Their next step sleeps.
    deferred: WindowList,
    /// They wait for their callback.
    finished: WindowList,
}

/// The operations of one FMR or pool.
///
/// # Invariants
///
/// A window has a detached pass of `in_flight` from the start of its operation until [`finish`].
#[pin_data]
pub(super) struct AsyncOps {
    /// Unlike the node's gate, it stays open until the release: a ULP may give mappings back from
    /// the callback that stops its queue.
    #[pin]
    in_flight: ActiveRef,
    /// Held by `callback_work` from when it takes a window until its owner has that back.
    #[pin]
    returning: ActiveRef,
    #[pin]
    lists: SpinLockIrq<Lists>,
    step_work: DelayedWork,
    callback_work: DelayedWork,
}

impl AsyncOps {
    pub(super) fn new(client: &Owner) -> Result<Pin<KBox<Self>>> {
        let init = try_pin_init!(Self {
            in_flight <- ActiveRef::new(),
            returning <- ActiveRef::new(),
            lists <- new_spinlock_irq!(Lists::default(), "ibal::AsyncOps"),
            step_work: DelayedWork::new(Workqueue::Upkeep)?,
            callback_work: DelayedWork::parallel(client.threads().callbacks())?,
        });
        KBox::pin_init(init, GFP_KERNEL)
    }

    /// Starts the work items, which run until [`AsyncOps::close`].
    pub(super) fn open(setup: &Arc<Setup>, node: &Arc<Node>) -> Result {
        let (ops, target) = (&setup.ops, (setup.clone(), node.clone()));
        ops.step_work
            .start(setup, |setup| setup.ops.run_deferred())?;
        ops.callback_work.start(&target, |(setup, node)| {
            node.callback(|| setup.ops.run_callback())
        })
    }

    /// Keeps the owner's MRs, and its QP, from being released. Fails with `ENODEV`.
    pub(super) fn enter(&self) -> Result<ActiveGuard<'_>> {
        self.in_flight.enter()
    }

    /// Starts `window` on its goal. Any context.
    pub(super) fn start(
        mut window: KBox<Window>,
        owner: Arc<dyn WindowOwner>,
        guard: ActiveGuard<'_>,
    ) {
        // INVARIANT: The pass now belongs to the window.
        guard.detach();
        window.op.owner = Some(owner);
        drive(window, false);
    }

    /// Like [`AsyncOps::start`] for an unmap, whose request joins `batch` for the window's own QP.
    pub(super) fn start_unmap(
        mut window: KBox<Window>,
        owner: Arc<dyn WindowOwner>,
        guard: ActiveGuard<'_>,
        batch: &mut RegBatch,
    ) {
        // INVARIANT: The pass now belongs to the window.
        guard.detach();
        (window.op.owner, window.outcome) = (Some(owner), Ok(()));
        match window.invalidate() {
            // SAFETY: The MR is of the QP's domain, and travels with the request.
            Some(wr) => unsafe { batch.push(window, wr) },
            None => finish(window),
        }
    }

    /// Has the key of `window` killed just before its callback, once [`AsyncOps::enter`] fails.
    ///
    /// It must come before the `destroy_mrs` of [`AsyncOps::close`] has returned.
    pub(super) fn unmap_late(&self, mut window: KBox<Window>, owner: Arc<dyn WindowOwner>) {
        (window.op.owner, window.op.late, window.outcome) = (Some(owner), true, Ok(()));
        self.queue_callback(window);
    }

    /// Waits out the operations, has the owner `destroy_mrs`, and makes the last callbacks. Sleeps.
    pub(super) fn close(&self, destroy_mrs: impl FnOnce()) {
        self.in_flight.drain();
        self.step_work.stop();
        // The keys do not wait for a callback that is asleep.
        self.returning.drain();
        destroy_mrs();
        let mut retired = WindowList::default();
        while let Some((mut window, _)) = self.next_finished() {
            if window.is_mapped() && !window.op.late {
                window.outcome = window.outcome.and(Err(ENODEV));
            }
            window.op.late = false;
            window.outcome = window.retire().and(window.outcome);
            retired.push(window);
        }
        while let Some(window) = retired.pop() {
            call_back(window, None);
        }
        self.callback_work.stop();
    }

    fn queue_callback(&self, window: KBox<Window>) {
        self.lists.lock().finished.push(window);
        self.callback_work.schedule();
    }

    /// Also returns whether there are more.
    fn next_finished(&self) -> Option<(KBox<Window>, bool)> {
        let finished = &mut self.lists.lock().finished;
        Some((finished.pop()?, !finished.is_empty()))
    }
}

impl RegOwner for Window {
    fn request(&mut self) -> &mut RegRequest {
        &mut self.request
    }

    fn done(mut this: KBox<Self>, outcome: Result) {
        this.completed(outcome);
        drive(this, false);
    }
}

/// A request that fails at once comes back here only once: the step after a failure sleeps.
fn drive(mut window: KBox<Window>, can_sleep: bool) {
    // The window may be gone as soon as it is handed on.
    let setup = window.setup.clone();
    match window.step(can_sleep) {
        // SAFETY: The MR is of the QP's domain, and travels with the request.
        Step::Post(wr, retries) => unsafe { setup.queue.submit(window, wr, retries) },
        Step::Sleep => {
            setup.ops.lists.lock().deferred.push(window);
            setup.ops.step_work.schedule();
        }
        Step::Done => finish(window),
    }
}

fn finish(mut window: KBox<Window>) {
    let (setup, batch) = (window.setup.clone(), window.op.batch.take());
    // SAFETY: By the invariant of `AsyncOps`, the window has a detached pass until now.
    let _guard = unsafe { setup.ops.in_flight.reattach() };
    let Some(owner) = window.op.owner.take() else {
        return;
    };
    if window.op.done.is_some() {
        window.op.owner = Some(owner.clone());
        setup.ops.queue_callback(window);
    } else {
        // A key that survives is counted, which is what a flush reports.
        let _ = owner.put_back(window);
    }
    if let Some(batch) = batch {
        owner.leave_batch(batch);
    }
}

/// The window goes back first, so that the callback can use it again. Sleeps.
fn call_back(mut window: KBox<Window>, returning: Option<ActiveGuard<'_>>) {
    if core::mem::take(&mut window.op.late) {
        window.outcome = window.retire().and(window.outcome);
    }
    if let (Some(owner), Some(mut done)) = (window.op.owner.take(), window.op.done.take()) {
        let outcome = owner.put_back(window);
        drop(returning);
        // SAFETY: `done` is a local, which nothing else reaches.
        unsafe { InlineFn::run(&raw mut done, &outcome, &|| ()) };
    }
}

impl AsyncOps {
    fn run_deferred(&self) {
        let next = || self.lists.lock().deferred.pop();
        while let Some(window) = next() {
            drive(window, true);
        }
    }

    fn run_callback(&self) {
        let Ok(returning) = self.returning.enter() else {
            return;
        };
        if let Some((window, more)) = self.next_finished() {
            if more {
                self.callback_work.schedule();
            }
            call_back(window, Some(returning));
        }
    }
}
