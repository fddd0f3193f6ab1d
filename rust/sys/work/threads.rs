// SPDX-License-Identifier: GPL-2.0

//! A pool of kernel threads, for work that runs ULP code or waits for it.
//!
//! A workqueue does not suit such work: sleeping items exhaust its `max_active`, which has an upper
//! limit, and with `WQ_MEM_RECLAIM` they must not flush ordinary work. A [`ThreadPool`] has no
//! limit. It always keeps at least one thread, so it makes progress when memory is short.
//!
//! [`ThreadPool::queue`] takes any [`ThreadWork`]. Most users go through [`DelayedWork::on`].

use super::{DelayedWork, Workqueue};
use crate::{bindings, sys::reclaim};
use core::{cell::UnsafeCell, ptr};
use kernel::{
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{Atomic, Full},
        new_condvar, new_spinlock_irq, Arc, CondVar, SpinLockIrq,
    },
    task::{might_sleep, Task},
    time::{delay::fsleep, Delta},
};

/// How many threads are started without delay. More follow only if the work items are slow.
const BURST: usize = 16;
/// The interval over which finished items are counted, to tell whether they are slow.
const SAMPLE: Delta = Delta::from_millis(10);
/// Idle threads that never exit: one for the next item, and a spare in case that one sleeps.
const KEEP_IDLE: usize = 2;
/// Other idle threads exit after this long.
const IDLE_MSECS: u32 = 5000;
/// The delay after a failure to start a thread.
const RETRY_MSECS: u32 = 100;
/// An estimate of a thread's stack and `task_struct`.
const THREAD_BYTES: usize = 32 << 10;

/// A work item for a [`ThreadPool`]. If it is queued while it runs, the two runs may overlap.
pub(crate) trait ThreadWork: Send + Sync + 'static {
    fn link(&self) -> &ThreadWorkLink;

    fn run(self: Arc<Self>);
}

/// Links a [`ThreadWork`] into a pool's list of pending work.
///
/// # Invariants
///
/// Only the list that set `queued` accesses `next`, until it clears `queued`.
pub(crate) struct ThreadWorkLink {
    queued: Atomic<bool>,
    next: UnsafeCell<Option<Arc<dyn ThreadWork>>>,
}

// SAFETY: `queued` gives one list at a time access to `next`, whose value is `Send`.
unsafe impl Sync for ThreadWorkLink {}

impl ThreadWorkLink {
    pub(crate) const fn new() -> Self {
        Self {
            queued: Atomic::new(false),
            next: UnsafeCell::new(None),
        }
    }
}

/// Pending work, oldest first.
#[derive(Default)]
struct ThreadWorkList {
    first: Option<Arc<dyn ThreadWork>>,
    last: Option<Arc<dyn ThreadWork>>,
    len: usize,
}

impl ThreadWorkList {
    /// Does nothing if `work` is queued already.
    fn push(&mut self, work: &Arc<dyn ThreadWork>) {
        if work.link().queued.xchg(true, Full) {
            return;
        }
        match self.last.replace(work.clone()) {
            // SAFETY: `last` is on this list, which is borrowed exclusively.
            Some(last) => unsafe { *last.link().next.get() = Some(work.clone()) },
            None => self.first = Some(work.clone()),
        }
        self.len += 1;
    }

    fn pop(&mut self) -> Option<Arc<dyn ThreadWork>> {
        let work = self.first.take()?;
        // SAFETY: `work` is on this list, which is borrowed exclusively.
        self.first = unsafe { (*work.link().next.get()).take() };
        if self.first.is_none() {
            self.last = None;
        }
        self.len -= 1;
        work.link().queued.xchg(false, Full);
        Some(work)
    }
}

#[derive(Default)]
struct ThreadPoolState {
    pending: ThreadWorkList,
    nr_threads: usize,
    /// Threads that run no work item, including those that have yet to start.
    nr_idle: usize,
    /// Work items that have returned. It wraps.
    nr_finished: usize,
    /// The manager is adding threads, or is scheduled to.
    growing: bool,
    /// Idle threads beyond [`KEEP_IDLE`] are to exit.
    shrinking: bool,
    closed: bool,
    /// The thread that exited last. Each exiting thread joins the one before it.
    exited: Option<ARef<Task>>,
}

impl ThreadPoolState {
    /// Whether the pending work would leave no thread idle. One is kept in hand, since memory may
    /// be short when the next item arrives.
    fn needs_thread(&self) -> bool {
        self.nr_idle <= self.pending.len
    }
}

/// Starts work items in FIFO order, adding threads so that none waits for another to return.
///
/// The owner must call [`ThreadPool::close`].
#[pin_data]
pub(crate) struct ThreadPool {
    name: &'static CStr,
    index: u32,
    #[pin]
    state: SpinLockIrq<ThreadPoolState>,
    /// Idle threads wait here.
    #[pin]
    more_work: CondVar,
    /// Signalled when all threads are idle, and when one exits.
    #[pin]
    quiescent: CondVar,
    manager: DelayedWork,
}

impl ThreadPool {
    /// Creates a pool with one thread. Its threads are named `name/index`. Sleeps.
    pub(super) fn new(name: &'static CStr, index: u32) -> Result<Arc<Self>> {
        let pool = try_pin_init!(Self {
            name,
            index,
            state <- new_spinlock_irq!(ThreadPoolState::default(), "ibal::ThreadPool"),
            more_work <- new_condvar!(),
            quiescent <- new_condvar!(),
            manager: DelayedWork::new(Workqueue::Spawn)?,
        });
        let pool = Arc::pin_init(pool, GFP_KERNEL)?;
        // Until `close`, the manager's reference keeps the pool allocated for its threads.
        pool.manager.start(&pool, |pool| pool.manage())?;
        pool.spawn().inspect_err(|_| pool.manager.stop())?;
        Ok(pool)
    }

    /// Queues `work`, unless it is queued already. Any context; does not allocate.
    pub(crate) fn queue(&self, work: Arc<dyn ThreadWork>) {
        let mut state = self.state.lock();
        state.pending.push(&work);
        state.shrinking = false;
        self.more_work.notify_one();
        if state.needs_thread() && !core::mem::replace(&mut state.growing, true) {
            self.manager.schedule();
        }
    }

    /// Drains the pool, and waits until its threads have left this module's code. Sleeps.
    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        while state.pending.len != 0 || state.nr_idle != state.nr_threads {
            self.quiescent.wait(&mut state);
        }
        drop(state);
        self.manager.stop();

        let mut state = self.state.lock();
        state.closed = true;
        self.more_work.notify_all();
        while state.nr_threads != 0 {
            self.quiescent.wait(&mut state);
        }
        let last = state.exited.take();
        drop(state);
        join(last);
    }

    fn spawn(&self) -> Result {
        let mut state = self.state.lock();
        state.nr_threads += 1;
        state.nr_idle += 1;
        drop(state);
        let pool = ptr::from_ref(self).cast_mut().cast();
        let name = self.name.as_char_ptr();
        // SAFETY: `name` is a C string, and the pool stays allocated until `close` has joined the
        // thread.
        if unsafe { bindings::ibal_helper_kthread_run(Some(Self::main), pool, name, self.index) }
            < 0
        {
            let mut state = self.state.lock();
            state.nr_threads -= 1;
            state.nr_idle -= 1;
            return Err(ENOMEM);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `pool` is a `ThreadPool` that counts this thread, and stays allocated until it is joined.
    unsafe extern "C" fn main(pool: *mut c_void) -> c_int {
        // SAFETY: The pool stays allocated until `close` has joined this thread.
        unsafe { &*pool.cast::<Self>() }.process_work();
        0
    }

    fn process_work(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(work) = state.pending.pop() {
                state.nr_idle -= 1;
                drop(state);
                work.run();
                might_sleep();
                state = self.state.lock();
                state.nr_idle += 1;
                state.nr_finished = state.nr_finished.wrapping_add(1);
                if state.nr_idle == state.nr_threads {
                    self.quiescent.notify_all();
                }
            } else if state.closed || (state.shrinking && state.nr_idle > KEEP_IDLE) {
                break;
            } else {
                // Kernel threads ignore signals. Interruptible sleep does not count as load.
                let _ = self.more_work.wait_interruptible(&mut state);
            }
        }
        state.nr_idle -= 1;
        state.nr_threads -= 1;
        let previous = state.exited.replace(ARef::from(&**current!()));
        self.quiescent.notify_all();
        drop(state);
        join(previous);
    }

    /// Adds threads until each pending item has one, and one more is idle.
    fn grow(&self) -> Result {
        let (mut added, mut allowed) = (0, BURST);
        loop {
            let mut state = self.state.lock();
            if !state.needs_thread() {
                state.growing = false;
                return Ok(());
            }
            let (nr_threads, before) = (state.nr_threads, state.nr_finished);
            drop(state);
            if added < allowed {
                reclaim::check_mem_growth(nr_threads.saturating_mul(THREAD_BYTES))?;
                self.spawn()?;
                added += 1;
                continue;
            }
            // More threads help if items sleep, but not with a backlog of short ones.
            fsleep(SAMPLE);
            if self.state.lock().nr_finished.wrapping_sub(before) < allowed / 2 {
                allowed = allowed.saturating_mul(2);
            }
        }
    }

    /// The manager's work function: adds threads if needed, and otherwise has idle ones exit.
    fn manage(&self) {
        let mut state = self.state.lock();
        let growing = state.growing;
        if !growing {
            state.shrinking = true;
            self.more_work.notify_all();
        }
        let busy = state.nr_idle != state.nr_threads;
        drop(state);
        if growing && self.grow().is_err() {
            self.manager.schedule_in(RETRY_MSECS);
        } else if growing || busy {
            self.manager.schedule_in(IDLE_MSECS);
        }
    }
}

fn join(thread: Option<ARef<Task>>) {
    if let Some(thread) = thread {
        // SAFETY: The reference keeps the task, which is a kernel thread that nobody else stops.
        unsafe { bindings::kthread_stop(thread.as_ptr()) };
    }
}
