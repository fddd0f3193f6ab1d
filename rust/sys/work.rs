// SPDX-License-Identifier: GPL-2.0

//! ibal's workqueues, and work that can be cancelled.

use crate::bindings;
use core::ptr::null_mut;
use kernel::{
    container_of,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        new_spinlock_irq, Arc, SpinLockIrq,
    },
    time::msecs_to_jiffies,
    types::Opaque,
    workqueue::Queue,
};

/// A workqueue. Work in one lane may wait for work in another, so the first two each have a rescuer.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    /// Asynchronous teardown.
    Teardown,
    /// Growing, shrinking and replacing what pools hold. Never waits for `Teardown`.
    Upkeep,
    /// ULP callbacks and other work that may allocate and wait freely, so not on the reclaim path.
    Callbacks,
}

static QUEUES: [Atomic<*mut bindings::workqueue_struct>; 3] =
    [const { Atomic::new(null_mut()) }; 3];

/// Bounds the threads that a burst of sleeping work items can start.
const MAX_ACTIVE: c_int = 64;

/// Owns the workqueues. It is the first thing that the module makes, and the last that it drops.
pub(crate) struct Lanes(());

impl Lanes {
    /// # Safety
    ///
    /// Only one `Lanes` exists at a time, and no [`Lane`] is used outside its life.
    pub(crate) unsafe fn new() -> Result<Self> {
        const RECLAIM: u32 = bindings::wq_flags_WQ_MEM_RECLAIM;
        let lanes = Self(());
        let kinds = [
            (c"ibal_teardown", RECLAIM),
            (c"ibal_upkeep", RECLAIM),
            (c"ibal_callbacks", 0),
        ];
        for (slot, (name, flags)) in QUEUES.iter().zip(kinds) {
            let flags = flags | bindings::wq_flags_WQ_UNBOUND;
            // SAFETY: `name` is a C string.
            let queue = unsafe {
                bindings::ibal_helper_alloc_workqueue(name.as_char_ptr(), flags, MAX_ACTIVE)
            };
            if queue.is_null() {
                return Err(ENOMEM);
            }
            slot.store(queue, Release);
        }
        Ok(lanes)
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        for slot in &QUEUES {
            let queue = slot.load(Acquire);
            if !queue.is_null() {
                // SAFETY: `new` made the queue, and nothing uses it after this.
                unsafe { bindings::destroy_workqueue(queue) };
            }
        }
    }
}

impl Lane {
    fn as_raw(self) -> *mut bindings::workqueue_struct {
        QUEUES[self as usize].load(Acquire)
    }

    pub(crate) fn queue(self) -> &'static Queue {
        // SAFETY: Lanes are used only while `Lanes` keeps their queues.
        unsafe { Queue::from_raw(self.as_raw()) }
    }
}

/// What a [`Job`] does.
pub(crate) trait Run: Send + Sync + 'static {
    fn run(&self);
}

/// Work that runs whenever it is scheduled between `start` and `stop`, never twice at once.
pub(crate) struct Job(Arc<JobInner>);

/// # Invariants
///
/// `work` is enabled, pending or running only while `running` is set, which keeps it allocated.
#[pin_data]
struct JobInner {
    #[pin]
    work: Opaque<bindings::delayed_work>,
    lane: Lane,
    #[pin]
    running: SpinLockIrq<Option<Running>>,
}

type Running = (Arc<JobInner>, Arc<dyn Run>);

// SAFETY: Any thread may use a work item.
unsafe impl Send for JobInner {}
// SAFETY: The workqueue code serialises access to `work`.
unsafe impl Sync for JobInner {}

impl Job {
    pub(crate) fn new(lane: Lane) -> Result<Self> {
        let inner = pin_init!(JobInner {
            // INVARIANT: The work starts disabled.
            work <- Opaque::ffi_init(|slot| {
                // SAFETY: `slot` is valid for writes, and pinned.
                unsafe { bindings::ibal_helper_init_delayed_work(slot, Some(Self::run)) };
                // SAFETY: The work was just initialised.
                unsafe { bindings::disable_delayed_work(slot) };
            }),
            lane,
            running <- new_spinlock_irq!(None),
        });
        Ok(Self(Arc::pin_init(inner, GFP_KERNEL)?))
    }

    /// Holds `target` until [`Job::stop`]. A second start does nothing.
    pub(crate) fn start(&self, target: Arc<dyn Run>) {
        let mut running = self.0.running.lock();
        if running.is_none() {
            *running = Some((self.0.clone(), target));
            // SAFETY: The work is initialised, and `running` now keeps it allocated.
            unsafe { bindings::enable_delayed_work(self.0.work.get()) };
        }
    }

    /// Runs the job soon, even if it was scheduled for later. Any context.
    pub(crate) fn schedule(&self) {
        // SAFETY: The work is initialised; while it is disabled, this does nothing.
        unsafe {
            bindings::ibal_helper_mod_delayed_work(self.0.lane.as_raw(), self.0.work.get(), 0)
        };
    }

    /// Runs the job after `msecs`, unless it is scheduled already. Any context.
    pub(crate) fn schedule_in(&self, msecs: u32) {
        let (queue, delay) = (self.0.lane.as_raw(), msecs_to_jiffies(msecs));
        // SAFETY: The work is initialised; while it is disabled, this does nothing.
        unsafe { bindings::ibal_helper_queue_delayed_work(queue, self.0.work.get(), delay) };
    }

    /// Cancels the job for good, waits out a run, and drops the target. Not from the job itself.
    pub(crate) fn stop(&self) {
        // SAFETY: The work is initialised.
        unsafe { bindings::disable_delayed_work_sync(self.0.work.get()) };
        // INVARIANT: The work is idle. A later `start` undoes at most the disabling in `new`.
        let running = self.0.running.lock().take();
        drop(running);
    }

    /// # Safety
    ///
    /// `work` is that of a `JobInner`, run by its workqueue.
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: `work` is embedded so, and by the invariant the `JobInner` is allocated.
        let inner = unsafe {
            let delayed = container_of!(work, bindings::delayed_work, work);
            &*container_of!(Opaque::cast_from(delayed), JobInner, work)
        };
        let target = inner.running.lock().as_ref().map(|(_, run)| run.clone());
        if let Some(target) = target {
            target.run();
        }
    }
}

/// Runs `body`. If it has not returned after `msecs`, another thread calls `overdue`, once.
pub(crate) fn with_watchdog(msecs: u32, overdue: &(dyn Fn() + Sync), body: impl FnOnce()) {
    #[repr(C)]
    struct Watchdog<'a> {
        work: Opaque<bindings::delayed_work>,
        overdue: &'a (dyn Fn() + Sync),
    }

    /// # Safety
    ///
    /// `work` starts a live `Watchdog`.
    unsafe extern "C" fn bark(work: *mut bindings::work_struct) {
        // SAFETY: By this function's contract.
        (unsafe { (*work.cast::<Watchdog<'_>>()).overdue })();
    }

    let watchdog = Watchdog {
        work: Opaque::uninit(),
        overdue,
    };
    let work = (&raw const watchdog).cast_mut().cast();
    let (queue, delay) = (Lane::Callbacks.as_raw(), msecs_to_jiffies(msecs));
    // SAFETY: `watchdog` stays in place until the work is cancelled below; nothing unwinds.
    unsafe {
        bindings::ibal_helper_init_delayed_work_onstack(work, Some(bark));
        bindings::ibal_helper_queue_delayed_work(queue, work, delay);
    }
    body();
    // SAFETY: The work was initialised above.
    unsafe {
        bindings::cancel_delayed_work_sync(work);
        bindings::ibal_helper_destroy_delayed_work_on_stack(work);
    }
}
