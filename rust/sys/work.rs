// SPDX-License-Identifier: GPL-2.0

//! ibal's workqueues and kernel threads, and delayed work that runs on either.
//!
//! [`Workqueues`] creates and destroys all of them, [`Workqueue`] selects one, and [`DelayedWork`]
//! is the work item.
//!
//! ibal's workqueues never run or wait for ULP code, so that no ULP can exhaust their `max_active`
//! or occupy their rescuers. Such work runs on a [`ThreadPool`] from [`ClientThreads`].

mod client_threads;
pub(crate) mod threads;
pub(crate) mod work_slots;

pub(crate) use client_threads::ClientThreads;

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
use threads::{ThreadPool, ThreadWork, ThreadWorkLink};

/// Where a work item runs.
///
/// `Teardown` and `Upkeep` are on the reclaim path. The first may wait for the second, so they are
/// separate `WQ_MEM_RECLAIM` workqueues, each with its own rescuer.
#[derive(Clone, Copy)]
pub(crate) enum Workqueue {
    /// Revocations and time-outs. This work must not wait for a ULP, so it stops queues and
    /// destroys objects only asynchronously.
    Teardown,
    /// Allocating and freeing pool entries. This work must not wait for `Teardown` or a ULP.
    Upkeep,
    /// Work that is not on the reclaim path. It may allocate freely and wait for a page lock, but
    /// must not wait for a ULP.
    Background,
    /// Starting the threads of a [`ThreadPool`].
    Spawn,
    /// Not a workqueue: the callback threads that all clients share. A callback that I/O depends on
    /// belongs on its client's own threads instead: see [`DelayedWork::on`].
    Callbacks,
}

/// Indexed by [`Workqueue`].
static QUEUES: [Atomic<*mut bindings::workqueue_struct>; 4] =
    [const { Atomic::new(null_mut()) }; 4];

/// Allocates an unbound workqueue. A `max_active` of 0 selects the default.
fn alloc_workqueue(
    name: &CStr,
    flags: u32,
    max_active: c_int,
) -> Result<*mut bindings::workqueue_struct> {
    let flags = flags | bindings::wq_flags_WQ_UNBOUND;
    // SAFETY: `name` is a C string, which the call copies.
    let raw =
        unsafe { bindings::ibal_helper_alloc_workqueue(name.as_char_ptr(), flags, max_active) };
    if raw.is_null() {
        return Err(ENOMEM);
    }
    Ok(raw)
}

/// Owns the workqueues and the threads. The module creates it first and drops it last.
pub(crate) struct Workqueues(());

impl Workqueues {
    /// # Safety
    ///
    /// - Only one `Workqueues` exists at a time.
    /// - [`Workqueue`] and [`ClientThreads`] are used only while it exists.
    /// - Before it is dropped, every object is released and every [`DelayedWork`] stopped.
    pub(crate) unsafe fn new() -> Result<Self> {
        const RECLAIM: u32 = bindings::wq_flags_WQ_MEM_RECLAIM;
        // On failure, dropping this destroys what has been allocated.
        let this = Self(());
        let kinds = [
            (c"ibal_teardown", RECLAIM),
            (c"ibal_upkeep", RECLAIM),
            (c"ibal_background", 0),
            (c"ibal_spawn", 0),
        ];
        for (slot, (name, flags)) in QUEUES.iter().zip(kinds) {
            slot.store(alloc_workqueue(name, flags, 0)?, Release);
        }
        client_threads::init_shared()?;
        Ok(this)
    }
}

impl Drop for Workqueues {
    fn drop(&mut self) {
        // SAFETY: Every object is released and every `DelayedWork` stopped, as `new` requires. So
        // only work that is still on the threads can queue more, to its own or the shared set.
        unsafe { client_threads::destroy_all() };
        for slot in &QUEUES {
            let queue = slot.load(Acquire);
            if !queue.is_null() {
                // SAFETY: `new` allocated the workqueue, and nothing uses it after this drop.
                unsafe { bindings::destroy_workqueue(queue) };
            }
        }
    }
}

impl Workqueue {
    /// `Callbacks` borrows the workqueue of `Teardown`, only to time its delays.
    pub(super) fn as_raw(self) -> *mut bindings::workqueue_struct {
        let fallback = &QUEUES[Self::Teardown as usize];
        QUEUES.get(self as usize).unwrap_or(fallback).load(Acquire)
    }
}

/// The workqueue of [`Workqueue::Background`].
pub(crate) fn background() -> &'static Queue {
    // SAFETY: The workqueue is valid while `Workqueues` exists, which outlasts all of its users.
    unsafe { Queue::from_raw(Workqueue::Background.as_raw()) }
}

type WorkFn = Arc<dyn Fn() + Send + Sync>;

/// A `delayed_work` that can run on a workqueue or on a [`ThreadPool`].
///
/// Scheduling has an effect only between [`start`](Self::start) and [`stop`](Self::stop). The work
/// function is not reentered, unless the work was created with [`parallel`](Self::parallel).
#[derive(Clone)]
pub(crate) struct DelayedWork(Arc<WorkInner>);

/// # Invariants
///
/// `work` is initialised. It is enabled, pending or running only while `state.started` is set,
/// which keeps this allocated.
#[pin_data]
struct WorkInner {
    /// With `threads`, this only times the delay, and then queues the work on them.
    #[pin]
    work: Opaque<bindings::delayed_work>,
    wq: Workqueue,
    threads: Option<&'static ThreadPool>,
    parallel: bool,
    link: ThreadWorkLink,
    #[pin]
    state: SpinLockIrq<WorkState>,
    /// Signalled when `state.nr_running` falls to zero.
    #[pin]
    idle: CondVar,
}

#[derive(Default)]
struct WorkState {
    /// A reference to the work itself, and its function. Set from `start` to `stop`.
    started: Option<(Arc<WorkInner>, WorkFn)>,
    stopped: bool,
    /// The pool threads that are running the function.
    nr_running: usize,
    /// The work was scheduled while it ran, and is queued again when that run ends.
    requeue: bool,
}

// SAFETY: A `delayed_work` is not tied to a thread, and the other fields are `Send`.
unsafe impl Send for WorkInner {}
// SAFETY: The workqueue code serialises access to `work`, and the other fields are `Sync`.
unsafe impl Sync for WorkInner {}

impl DelayedWork {
    pub(crate) fn new(wq: Workqueue) -> Result<Self> {
        match wq {
            Workqueue::Callbacks => Self::on(ClientThreads::shared().callbacks()),
            _ => Self::alloc(wq, None, false),
        }
    }

    /// Creates work that runs on `threads`, and so may call a ULP.
    pub(crate) fn on(threads: &'static ThreadPool) -> Result<Self> {
        Self::alloc(Workqueue::Callbacks, Some(threads), false)
    }

    /// Like [`DelayedWork::on`], but scheduling the work while it runs starts a concurrent run.
    ///
    /// This suits a list of callbacks: remove one, schedule the work if more remain, then call it.
    pub(crate) fn parallel(threads: &'static ThreadPool) -> Result<Self> {
        Self::alloc(Workqueue::Callbacks, Some(threads), true)
    }

    fn alloc(wq: Workqueue, threads: Option<&'static ThreadPool>, parallel: bool) -> Result<Self> {
        let inner = pin_init!(WorkInner {
            // INVARIANT: The work starts disabled.
            work <- Opaque::ffi_init(|slot| {
                // SAFETY: `slot` is valid for writes, and pinned.
                unsafe { bindings::ibal_helper_init_delayed_work(slot, Some(WorkInner::work_fn)) };
                // SAFETY: The work was just initialised.
                unsafe { bindings::disable_delayed_work(slot) };
            }),
            wq,
            threads,
            parallel,
            link: ThreadWorkLink::new(),
            state <- new_spinlock_irq!(WorkState::default(), "ibal::DelayedWork"),
            idle <- new_condvar!(),
        });
        Ok(Self(Arc::pin_init(inner, GFP_KERNEL)?))
    }

    /// Enables the work with `run(target)` as its function. Keeps a clone of `target` until
    /// [`DelayedWork::stop`]. Sleeps; fails with `ENOMEM`.
    ///
    /// Does nothing if the work has been started or stopped before.
    pub(crate) fn start<T: Clone + Send + Sync + 'static>(
        &self,
        target: &T,
        run: fn(&T),
    ) -> Result {
        let target = target.clone();
        self.enable(Arc::new(move || run(&target), GFP_KERNEL)?);
        Ok(())
    }

    fn enable(&self, func: WorkFn) {
        let mut state = self.0.state.lock();
        if state.started.is_none() && !state.stopped {
            state.started = Some((self.0.clone(), func));
            // SAFETY: The work is initialised, and `started` keeps it allocated while enabled.
            unsafe { bindings::enable_delayed_work(self.0.work.get()) };
        }
    }

    /// Queues the work at once, even if it is pending with a delay. Any context.
    pub(crate) fn schedule(&self) {
        let work = self.0.work.get();
        if self.0.threads.is_some() {
            // SAFETY: The work is initialised.
            unsafe { bindings::cancel_delayed_work(work) };
            return self.0.queue_on_threads(&mut self.0.state.lock());
        }
        // SAFETY: The work is initialised; while it is disabled, this does nothing.
        unsafe { bindings::ibal_helper_mod_delayed_work(self.0.wq.as_raw(), work, 0) };
    }

    /// Queues the work after `msecs`, unless it is pending already. Any context.
    pub(crate) fn schedule_in(&self, msecs: u32) {
        let delay = msecs_to_jiffies(msecs);
        let work = self.0.work.get();
        // SAFETY: The work is initialised; while it is disabled, this does nothing.
        unsafe { bindings::ibal_helper_queue_delayed_work(self.0.wq.as_raw(), work, delay) };
    }

    /// Disables the work permanently, waits until it is not running, and drops its target.
    ///
    /// Must not be called from the work function.
    pub(crate) fn stop(&self) {
        // SAFETY: The work is initialised.
        unsafe { bindings::disable_delayed_work_sync(self.0.work.get()) };
        let mut state = self.0.state.lock();
        state.stopped = true;
        // INVARIANT: `work` is idle and disabled, and `stopped` keeps it so.
        let started = state.started.take();
        while state.nr_running != 0 {
            self.0.idle.wait(&mut state);
        }
        drop(state);
        drop(started);
    }
}

impl WorkInner {
    /// # Safety
    ///
    /// `work` is embedded in `WorkInner::work`, and a workqueue is running it.
    unsafe extern "C" fn work_fn(work: *mut bindings::work_struct) {
        // SAFETY: `work` is embedded in a `WorkInner`, which `started` keeps allocated while the
        // work runs.
        let this = unsafe {
            let delayed = container_of!(work, bindings::delayed_work, work);
            &*container_of!(Opaque::cast_from(delayed), Self, work)
        };
        let mut state = this.state.lock();
        if this.threads.is_some() {
            this.queue_on_threads(&mut state);
        } else if let Some((_, func)) = &state.started {
            let func = func.clone();
            drop(state);
            func();
        }
    }

    /// Returns whether a run may start now. If not, the current run requeues the work when it ends.
    fn may_run(&self, state: &mut WorkState) -> bool {
        state.requeue = state.nr_running != 0 && !self.parallel;
        !state.requeue
    }

    fn queue_on_threads(&self, state: &mut WorkState) {
        if self.may_run(state) {
            if let (Some(threads), Some((this, _))) = (self.threads, &state.started) {
                threads.queue(this.clone());
            }
        }
    }
}

impl ThreadWork for WorkInner {
    fn link(&self) -> &ThreadWorkLink {
        &self.link
    }

    fn run(self: Arc<Self>) {
        let mut state = self.state.lock();
        let func = match (self.may_run(&mut state), &state.started) {
            (true, Some((_, func))) => func.clone(),
            _ => return,
        };
        state.nr_running += 1;
        drop(state);
        func();
        // The function may own a ULP's closure, whose destructor must run before `stop` returns.
        drop(func);
        let mut state = self.state.lock();
        state.nr_running -= 1;
        if state.requeue {
            self.queue_on_threads(&mut state);
        }
        if state.nr_running == 0 {
            self.idle.notify_all();
        }
    }
}
