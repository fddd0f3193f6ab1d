// SPDX-License-Identifier: GPL-2.0

//! Where ibal's background work runs, and work that can be cancelled.
//!
//! No workqueue runs a ULP's code or waits for it, so no ULP can use up a queue's `max_active` or
//! its rescuer. Such work goes to a [`ThreadPool`].

use super::{
    client_threads::{self, ClientThreads},
    threads::{Task, TaskLink, ThreadPool},
};
use crate::bindings;
use core::ptr::null_mut;
use kernel::{
    container_of,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        new_condvar, new_spinlock_irq, Arc, CondVar, SpinLockIrq,
    },
    time::msecs_to_jiffies,
    types::Opaque,
    workqueue::Queue,
};

/// Where work runs. Work in one lane may wait for work in another, so the first two each have a
/// rescuer.
#[derive(Clone, Copy)]
pub(crate) enum Workqueue {
    /// Revocations and time-outs. Never waits for a ULP, so it stops no queue and destroys no
    /// object but with the asynchronous forms.
    Teardown,
    /// Growing, shrinking and replacing what pools hold. Never waits for `Teardown` or a ULP.
    Upkeep,
    /// Work that may allocate freely or wait for a page lock, so not on the reclaim path. Never
    /// waits for a ULP.
    Background,
    /// Starting the threads of a [`ThreadPool`].
    Spawn,
    /// ULP callbacks, on threads that all clients share. A callback that I/O waits for belongs on
    /// its client's own threads instead: see [`DelayedWork::on`].
    Callbacks,
}

static QUEUES: [Atomic<*mut bindings::workqueue_struct>; 4] =
    [const { Atomic::new(null_mut()) }; 4];

/// Owns the workqueues and the threads. It is the first thing that the module makes, and the last
/// that it drops.
pub(crate) struct Workqueues(());

impl Workqueues {
    /// # Safety
    ///
    /// Only one `Workqueues` exists at a time, and no [`Workqueue`] or [`ClientThreads`] is used outside its
    /// life. When it is dropped, every object is released and every job stopped.
    pub(crate) unsafe fn new() -> Result<Self> {
        const RECLAIM: u32 = bindings::wq_flags_WQ_MEM_RECLAIM;
        let lanes = Self(());
        let kinds = [
            (c"ibal_teardown", RECLAIM),
            (c"ibal_upkeep", RECLAIM),
            (c"ibal_background", 0),
            (c"ibal_spawn", 0),
        ];
        for (slot, (name, flags)) in QUEUES.iter().zip(kinds) {
            let flags = flags | bindings::wq_flags_WQ_UNBOUND;
            // SAFETY: `name` is a C string.
            let queue =
                unsafe { bindings::ibal_helper_alloc_workqueue(name.as_char_ptr(), flags, 0) };
            if queue.is_null() {
                return Err(ENOMEM);
            }
            slot.store(queue, Release);
        }
        client_threads::open_shared()?;
        Ok(lanes)
    }
}

impl Drop for Workqueues {
    fn drop(&mut self) {
        // SAFETY: By the contract of `new`, only the last tasks can still queue others.
        unsafe { client_threads::close_all() };
        for slot in &QUEUES {
            let queue = slot.load(Acquire);
            if !queue.is_null() {
                // SAFETY: `new` made the queue, and nothing uses it after this.
                unsafe { bindings::destroy_workqueue(queue) };
            }
        }
    }
}

impl Workqueue {
    /// The lane's workqueue. `Callbacks` needs one only to time its delays.
    pub(super) fn as_raw(self) -> *mut bindings::workqueue_struct {
        let slot = QUEUES.get(self as usize);
        slot.unwrap_or(&QUEUES[Self::Teardown as usize])
            .load(Acquire)
    }
}

/// The workqueue of [`Workqueue::Background`].
pub(crate) fn background() -> &'static Queue {
    // SAFETY: Lanes are used only while `Workqueues` keeps their queues.
    unsafe { Queue::from_raw(Workqueue::Background.as_raw()) }
}

type WorkFn = Arc<dyn Fn() + Send + Sync>;

/// Work that runs whenever it is scheduled between `start` and `stop`: never twice at once, unless
/// it is [`DelayedWork::parallel`].
#[derive(Clone)]
pub(crate) struct DelayedWork(Arc<WorkInner>);

/// # Invariants
///
/// `work` is enabled, pending or running only while `state.running` is set, which keeps it
/// allocated.
#[pin_data]
struct WorkInner {
    /// With `threads`, it only hands the job to those after a delay.
    #[pin]
    work: Opaque<bindings::delayed_work>,
    lane: Workqueue,
    threads: Option<&'static ThreadPool>,
    parallel: bool,
    link: TaskLink,
    #[pin]
    state: SpinLockIrq<WorkState>,
    /// Signalled when `state.runs` falls to zero.
    #[pin]
    idle: CondVar,
}

#[derive(Default)]
struct WorkState {
    running: Option<(Arc<WorkInner>, WorkFn)>,
    stopped: bool,
    /// The threads that are in the target.
    runs: usize,
    /// The job was scheduled during a run, and follows it.
    again: bool,
}

// SAFETY: Any thread may use a work item.
unsafe impl Send for WorkInner {}
// SAFETY: The workqueue code serialises access to `work`.
unsafe impl Sync for WorkInner {}

impl DelayedWork {
    pub(crate) fn new(lane: Workqueue) -> Result<Self> {
        match lane {
            Workqueue::Callbacks => Self::on(ClientThreads::shared().callbacks()),
            _ => Self::make(lane, None, false),
        }
    }

    /// A job that calls a ULP, on `threads`.
    pub(crate) fn on(threads: &'static ThreadPool) -> Result<Self> {
        Self::make(Workqueue::Callbacks, Some(threads), false)
    }

    /// Like [`DelayedWork::on`], but scheduling it during a run starts another run beside that one.
    ///
    /// It suits a list of callbacks: take one, schedule the job if there are more, and call it.
    pub(crate) fn parallel(threads: &'static ThreadPool) -> Result<Self> {
        Self::make(Workqueue::Callbacks, Some(threads), true)
    }

    fn make(lane: Workqueue, threads: Option<&'static ThreadPool>, parallel: bool) -> Result<Self> {
        let inner = pin_init!(WorkInner {
            // INVARIANT: The work starts disabled.
            work <- Opaque::ffi_init(|slot| {
                // SAFETY: `slot` is valid for writes, and pinned.
                unsafe { bindings::ibal_helper_init_delayed_work(slot, Some(Self::run)) };
                // SAFETY: The work was just initialised.
                unsafe { bindings::disable_delayed_work(slot) };
            }),
            lane,
            threads,
            parallel,
            link: TaskLink::new(),
            state <- new_spinlock_irq!(WorkState::default(), "ibal::Job"),
            idle <- new_condvar!(),
        });
        Ok(Self(Arc::pin_init(inner, GFP_KERNEL)?))
    }

    /// Makes `run(target)` the work function, and holds `target` until [`DelayedWork::stop`]. Sleeps.
    ///
    /// A second start, or one after the stop, does nothing. Fails with `ENOMEM`.
    pub(crate) fn start<T: Clone + Send + Sync + 'static>(
        &self,
        target: &T,
        run: fn(&T),
    ) -> Result {
        let target = target.clone();
        self.enable(Arc::new(move || run(&target), GFP_KERNEL)?);
        Ok(())
    }

    fn enable(&self, target: WorkFn) {
        let mut state = self.0.state.lock();
        if state.running.is_none() && !state.stopped {
            state.running = Some((self.0.clone(), target));
            // SAFETY: The work is initialised, and `running` now keeps it allocated.
            unsafe { bindings::enable_delayed_work(self.0.work.get()) };
        }
    }

    /// Runs the job soon, even if it was scheduled for later. Any context.
    pub(crate) fn schedule(&self) {
        let work = self.0.work.get();
        if self.0.threads.is_some() {
            // SAFETY: The work is initialised.
            unsafe { bindings::cancel_delayed_work(work) };
            return self.0.hand_to_threads(&mut self.0.state.lock());
        }
        // SAFETY: The work is initialised; while it is disabled, this does nothing.
        unsafe { bindings::ibal_helper_mod_delayed_work(self.0.lane.as_raw(), work, 0) };
    }

    /// Runs the job after `msecs`, unless it is scheduled already. Any context.
    pub(crate) fn schedule_in(&self, msecs: u32) {
        let (queue, delay) = (self.0.lane.as_raw(), msecs_to_jiffies(msecs));
        // SAFETY: The work is initialised; while it is disabled, this does nothing.
        unsafe { bindings::ibal_helper_queue_delayed_work(queue, self.0.work.get(), delay) };
    }

    /// Cancels the job for good, waits out its runs, and drops the target. Not from the job itself.
    pub(crate) fn stop(&self) {
        // SAFETY: The work is initialised.
        unsafe { bindings::disable_delayed_work_sync(self.0.work.get()) };
        let mut state = self.0.state.lock();
        state.stopped = true;
        // INVARIANT: The work is idle, and disabled for good.
        let running = state.running.take();
        while state.runs != 0 {
            self.0.idle.wait(&mut state);
        }
        drop(state);
        drop(running);
    }

    /// # Safety
    ///
    /// `work` is that of a `WorkInner`, run by its workqueue.
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: `work` is embedded so, and by the invariant the `WorkInner` is allocated.
        let inner = unsafe {
            let delayed = container_of!(work, bindings::delayed_work, work);
            &*container_of!(Opaque::cast_from(delayed), WorkInner, work)
        };
        let mut state = inner.state.lock();
        if inner.threads.is_some() {
            return inner.hand_to_threads(&mut state);
        }
        let target = state.running.as_ref().map(|(_, run)| run.clone());
        drop(state);
        if let Some(target) = target {
            target();
        }
    }
}

impl WorkInner {
    /// Returns whether a run may start now. If not, one follows the run that is under way.
    fn may_run(&self, state: &mut WorkState) -> bool {
        state.again = state.runs != 0 && !self.parallel;
        !state.again
    }

    fn hand_to_threads(&self, state: &mut WorkState) {
        if let (true, Some(threads), Some((this, _))) =
            (self.may_run(state), self.threads, &state.running)
        {
            threads.queue(this.clone());
        }
    }
}

impl Task for WorkInner {
    fn link(&self) -> &TaskLink {
        &self.link
    }

    fn run(self: Arc<Self>) {
        let mut state = self.state.lock();
        let target = match (self.may_run(&mut state), &state.running) {
            (true, Some((_, target))) => target.clone(),
            _ => return,
        };
        state.runs += 1;
        drop(state);
        target();
        // The target may own a ULP's closure, whose destructor must not outlast `stop`.
        drop(target);
        let mut state = self.state.lock();
        state.runs -= 1;
        if state.again {
            self.hand_to_threads(&mut state);
        }
        if state.runs == 0 {
            self.idle.notify_all();
        }
    }
}
