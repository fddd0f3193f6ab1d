// SPDX-License-Identifier: GPL-2.0

//! Workqueues for work items that are not ours, but that run a ULP's code: the RDMA core's for CQs.
//!
//! Each item reserves a slot beforehand, and a workqueue has fewer slots than its `max_active`. So
//! an item never waits for the others, however many of those sleep.

use super::read_once::ReadOnce;
use crate::bindings;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, Arc, Mutex,
    },
};

const MAX_ACTIVE: c_int = bindings::wq_consts_WQ_MAX_ACTIVE as c_int;
/// `max_active` is divided among the NUMA nodes, and all items may be on a small one.
const SLOTS: c_int = MAX_ACTIVE / 16;
/// As for the core's own. The last flag is that of `create_workqueue()`: the queue keeps its
/// rescuer, and its items may flush ordinary work.
const FLAGS: u32 = bindings::wq_flags_WQ_UNBOUND
    | bindings::wq_flags_WQ_HIGHPRI
    | bindings::wq_flags_WQ_MEM_RECLAIM
    | bindings::wq_flags___WQ_LEGACY;

struct SlotQueue {
    /// Valid until the [`WorkSlots`] is dropped.
    raw: ReadOnce<*mut bindings::workqueue_struct>,
    used: Atomic<c_int>,
}

/// As many workqueues as the slots have ever needed. Dropping it sleeps.
#[pin_data(PinnedDrop)]
pub(crate) struct WorkSlots {
    #[pin]
    queues: Mutex<KVec<Arc<SlotQueue>>>,
}

/// The right to have one work item on a workqueue. It may be dropped in any context.
pub(crate) struct WorkSlot(Arc<SlotQueue>);

impl WorkSlots {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self { queues <- new_mutex!(KVec::new()) })
    }

    /// Sleeps; fails with `ENOMEM`.
    pub(crate) fn reserve(&self) -> Result<WorkSlot> {
        let mut queues = self.queues.lock();
        let vacant = queues.iter().find(|queue| queue.used.load(Relaxed) < SLOTS);
        let queue = match vacant {
            Some(queue) => queue.clone(),
            None => Self::add_queue(&mut queues)?,
        };
        queue.used.add(1, Relaxed);
        Ok(WorkSlot(queue))
    }

    fn add_queue(queues: &mut KVec<Arc<SlotQueue>>) -> Result<Arc<SlotQueue>> {
        let queue = SlotQueue {
            raw: ReadOnce::new(core::ptr::null_mut()),
            used: Atomic::new(0),
        };
        let queue = Arc::new(queue, GFP_KERNEL)?;
        queues.reserve(1, GFP_KERNEL)?;
        let name = c"ibal_cq".as_char_ptr();
        // SAFETY: `name` is a C string.
        let raw = unsafe { bindings::ibal_helper_alloc_workqueue(name, FLAGS, MAX_ACTIVE) };
        if raw.is_null() {
            return Err(ENOMEM);
        }
        queue.raw.set(raw);
        let _ = queues.push_within_capacity(queue.clone());
        Ok(queue)
    }
}

#[pinned_drop]
impl PinnedDrop for WorkSlots {
    fn drop(self: Pin<&mut Self>) {
        for queue in self.queues.lock().iter() {
            // SAFETY: `add_queue` made the workqueue, and its items have ended with their objects.
            unsafe { bindings::destroy_workqueue(queue.raw.get()) };
        }
    }
}

impl WorkSlot {
    /// Valid for as long as the [`WorkSlots`].
    pub(crate) fn workqueue(&self) -> *mut bindings::workqueue_struct {
        self.0.raw.get()
    }
}

impl Drop for WorkSlot {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Relaxed);
    }
}
