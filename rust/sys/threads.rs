// SPDX-License-Identifier: GPL-2.0

//! A pool of kernel threads, for work that runs a ULP's code or waits for it.
//!
//! A workqueue does not suit such work. Sleeping items use up its `max_active`, which has a
//! ceiling, and with `WQ_MEM_RECLAIM` they may not flush ordinary work. This pool has no ceiling.
//! It always keeps a thread, so that it also runs when there is no memory for another.

use super::{
    reclaim,
    work::{DelayedWork, Workqueue},
};
use crate::bindings;
use core::cell::UnsafeCell;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{Atomic, Full},
        new_condvar, new_spinlock_irq, Arc, CondVar, SpinLockIrq,
    },
    task,
    time::{delay::fsleep, Delta},
};

/// Threads that are started at once. More follow only if the tasks turn out to be slow.
const BURST: usize = 16;
/// How long tasks are watched to tell that.
const SAMPLE: Delta = Delta::from_millis(10);
/// Idle threads that are not ended: one for the next task, and one to spare while that runs.
const KEEP_IDLE: usize = 2;
const IDLE_MSECS: u32 = 5000;
const RETRY_MSECS: u32 = 100;
/// A guess at a thread's stack and `task_struct`.
const THREAD_BYTES: usize = 32 << 10;

/// Work for a [`ThreadPool`]. If it is queued while it runs, the two runs may overlap.
pub(crate) trait Task: Send + Sync + 'static {
    fn link(&self) -> &TaskLink;

    fn run(self: Arc<Self>);
}

/// A task's place in the queue of a pool.
///
/// # Invariants
///
/// `next` belongs to the pool that set `queued`, under its lock, until that clears it.
pub(crate) struct TaskLink {
    queued: Atomic<bool>,
    next: UnsafeCell<Option<Arc<dyn Task>>>,
}

// SAFETY: By the invariant, one thread at a time reaches `next`, which is `Send`.
unsafe impl Sync for TaskLink {}

impl TaskLink {
    pub(crate) const fn new() -> Self {
        Self {
            queued: Atomic::new(false),
            next: UnsafeCell::new(None),
        }
    }
}

/// Tasks, oldest first.
#[derive(Default)]
struct Fifo {
    first: Option<Arc<dyn Task>>,
    last: Option<Arc<dyn Task>>,
    len: usize,
}

impl Fifo {
    /// Does nothing if `task` is queued already.
    fn push(&mut self, task: &Arc<dyn Task>) {
        if task.link().queued.xchg(true, Full) {
            return;
        }
        match self.last.replace(task.clone()) {
            // SAFETY: `last` is on this list, which is borrowed exclusively.
            Some(last) => unsafe { *last.link().next.get() = Some(task.clone()) },
            None => self.first = Some(task.clone()),
        }
        self.len += 1;
    }

    fn pop(&mut self) -> Option<Arc<dyn Task>> {
        let task = self.first.take()?;
        // SAFETY: `task` is on this list, which is borrowed exclusively.
        self.first = unsafe { (*task.link().next.get()).take() };
        if self.first.is_none() {
            self.last = None;
        }
        self.len -= 1;
        task.link().queued.xchg(false, Full);
        Some(task)
    }
}

#[derive(Default)]
struct ThreadPoolState {
    tasks: Fifo,
    threads: usize,
    /// Threads without a task, also those that have yet to start.
    idle: usize,
    /// Tasks that have returned. It wraps.
    finished: usize,
    /// The manager is adding threads, or is scheduled to.
    growing: bool,
    /// Idle threads beyond [`KEEP_IDLE`] are to exit.
    shrinking: bool,
    closed: bool,
    /// The thread that exited last. Each joins the one before it.
    exited: Option<ARef<task::Task>>,
}

impl ThreadPoolState {
    /// A task that falls asleep must leave a thread for the next, which may come without memory.
    fn needs_thread(&self) -> bool {
        self.idle <= self.tasks.len
    }
}

/// Runs each task on a thread of its own, in order of arrival. It ends in [`ThreadPool::close`].
#[pin_data]
pub(crate) struct ThreadPool {
    name: &'static CStr,
    index: u32,
    #[pin]
    state: SpinLockIrq<ThreadPoolState>,
    /// Idle threads wait here.
    #[pin]
    wanted: CondVar,
    /// Signalled when the last task has returned, or the last thread has exited.
    #[pin]
    quiet: CondVar,
    manager: DelayedWork,
}

impl ThreadPool {
    /// Makes a pool with one thread, `name/index`. Sleeps.
    pub(super) fn new(name: &'static CStr, index: u32) -> Result<Arc<Self>> {
        let pool = try_pin_init!(Self {
            name,
            index,
            state <- new_spinlock_irq!(ThreadPoolState::default(), "ibal::ThreadPool"),
            wanted <- new_condvar!(),
            quiet <- new_condvar!(),
            manager: DelayedWork::new(Workqueue::Spawn)?,
        });
        let pool = Arc::pin_init(pool, GFP_KERNEL)?;
        // From here to `close`, the work item keeps the pool allocated for its threads.
        pool.manager.start(&pool, |pool| pool.manage())?;
        pool.spawn().inspect_err(|_| pool.manager.stop())?;
        Ok(pool)
    }

    /// Has `task` run, unless it is queued already. Any context; allocates nothing.
    pub(crate) fn queue(&self, task: Arc<dyn Task>) {
        let mut state = self.state.lock();
        state.tasks.push(&task);
        state.shrinking = false;
        self.wanted.notify_one();
        if state.needs_thread() && !core::mem::replace(&mut state.growing, true) {
            self.manager.schedule();
        }
    }

    /// Waits for the tasks, and for the threads to leave this module's code. Sleeps.
    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        while state.tasks.len != 0 || state.idle != state.threads {
            self.quiet.wait(&mut state);
        }
        drop(state);
        self.manager.stop();

        let mut state = self.state.lock();
        state.closed = true;
        self.wanted.notify_all();
        while state.threads != 0 {
            self.quiet.wait(&mut state);
        }
        let last = state.exited.take();
        drop(state);
        join(last);
    }

    fn spawn(&self) -> Result {
        let mut state = self.state.lock();
        state.threads += 1;
        state.idle += 1;
        drop(state);
        let (pool, name) = (core::ptr::from_ref(self), self.name.as_char_ptr());
        // SAFETY: `name` is a C string, and the pool stays allocated until `close` has joined the
        // thread.
        let errno = unsafe {
            bindings::ibal_helper_kthread_run(
                Some(Self::thread),
                pool.cast_mut().cast(),
                name,
                self.index,
            )
        };
        to_result(errno).map_err(|_| {
            let mut state = self.state.lock();
            state.threads -= 1;
            state.idle -= 1;
            ENOMEM
        })
    }

    /// # Safety
    ///
    /// `pool` is a `ThreadPool` that counts this thread, and stays allocated until it is joined.
    unsafe extern "C" fn thread(pool: *mut c_void) -> c_int {
        // SAFETY: The pool stays allocated until `close` has joined this thread.
        unsafe { &*pool.cast::<Self>() }.serve();
        0
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(task) = state.tasks.pop() {
                state.idle -= 1;
                drop(state);
                task.run();
                task::might_sleep();
                state = self.state.lock();
                state.idle += 1;
                state.finished = state.finished.wrapping_add(1);
                if state.idle == state.threads {
                    self.quiet.notify_all();
                }
            } else if state.closed || (state.shrinking && state.idle > KEEP_IDLE) {
                break;
            } else {
                // A kernel thread ignores signals. Interruptible sleep adds nothing to the load.
                let _ = self.wanted.wait_interruptible(&mut state);
            }
        }
        state.idle -= 1;
        state.threads -= 1;
        let earlier = state.exited.replace(ARef::from(&**current!()));
        self.quiet.notify_all();
        drop(state);
        join(earlier);
    }

    /// Adds threads until each task has one, and one is idle.
    fn grow(&self) -> Result {
        let (mut added, mut allowed) = (0, BURST);
        loop {
            let mut state = self.state.lock();
            if !state.needs_thread() {
                state.growing = false;
                return Ok(());
            }
            let (threads, before) = (state.threads, state.finished);
            drop(state);
            if added < allowed {
                reclaim::check_mem_growth(threads.saturating_mul(THREAD_BYTES))?;
                self.spawn()?;
                added += 1;
                continue;
            }
            // More threads would only crowd a long line of quick tasks.
            fsleep(SAMPLE);
            if self.state.lock().finished.wrapping_sub(before) < allowed / 2 {
                allowed = allowed.saturating_mul(2);
            }
        }
    }

    /// Adds threads while tasks wait, and has idle threads exit otherwise.
    fn manage(&self) {
        let mut state = self.state.lock();
        let growing = state.growing;
        if !growing {
            state.shrinking = true;
            self.wanted.notify_all();
        }
        let busy = state.idle != state.threads;
        drop(state);
        if growing && self.grow().is_err() {
            self.manager.schedule_in(RETRY_MSECS);
        } else if growing || busy {
            self.manager.schedule_in(IDLE_MSECS);
        }
    }
}

fn join(thread: Option<ARef<task::Task>>) {
    if let Some(thread) = thread {
        // SAFETY: The reference keeps the task, which is a kernel thread that nobody else stops.
        unsafe { bindings::kthread_stop(thread.as_ptr()) };
    }
}
