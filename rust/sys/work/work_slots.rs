// SPDX-License-Identifier: GPL-2.0

//! Workqueues for the RDMA core's CQ polling work, which runs ULP code and so may sleep.
//!
//! Each work item first takes a slot with [`WorkSlots::reserve`]. A workqueue has fewer slots than
//! its `max_active`, so no item waits for the others, however many of them sleep.

use crate::{bindings, sys::read_once::ReadOnce};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, Arc, Mutex, UniqueArc,
    },
};

const MAX_ACTIVE: c_int = bindings::wq_consts_WQ_MAX_ACTIVE as c_int;
/// `max_active` is divided among the NUMA nodes, and all items may be on a small node.
const SLOTS: c_int = MAX_ACTIVE / 16;
/// The flags of the RDMA core's completion workqueues, and `__WQ_LEGACY` as in
/// `create_workqueue()`: with that, items may flush ordinary work although there is a rescuer.
const FLAGS: u32 = bindings::wq_flags_WQ_HIGHPRI
    | bindings::wq_flags_WQ_MEM_RECLAIM
    | bindings::wq_flags___WQ_LEGACY;

struct SlotWorkqueue {
    /// Valid until the [`WorkSlots`] is dropped.
    raw: ReadOnce<*mut bindings::workqueue_struct>,
    used: Atomic<c_int>,
}

/// A set of workqueues that grows when all their slots are taken. Dropping it sleeps.
#[pin_data(PinnedDrop)]
pub(crate) struct WorkSlots {
    #[pin]
    queues: Mutex<KVec<Arc<SlotWorkqueue>>>,
}

/// A reservation for one work item on a workqueue. It may be dropped in any context.
pub(crate) struct WorkSlot(Arc<SlotWorkqueue>);

impl WorkSlots {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self { queues <- new_mutex!(KVec::new()) })
    }

    /// Sleeps; fails with `ENOMEM`.
    pub(crate) fn reserve(&self) -> Result<WorkSlot> {
        let mut queues = self.queues.lock();
        let queue = match queues.iter().find(|queue| queue.used.load(Relaxed) < SLOTS) {
            Some(queue) => queue.clone(),
            None => Self::add_queue(&mut queues)?,
        };
        queue.used.add(1, Relaxed);
        Ok(WorkSlot(queue))
    }

    fn add_queue(queues: &mut KVec<Arc<SlotWorkqueue>>) -> Result<Arc<SlotWorkqueue>> {
        // Allocate first, so that nothing can fail once the workqueue exists.
        let queue = UniqueArc::new_uninit(GFP_KERNEL)?;
        queues.reserve(1, GFP_KERNEL)?;
        let queue = Arc::from(queue.write(SlotWorkqueue {
            raw: ReadOnce::new(super::alloc_workqueue(c"ibal_cq", FLAGS, MAX_ACTIVE)?),
            used: Atomic::new(0),
        }));
        let _ = queues.push_within_capacity(queue.clone());
        Ok(queue)
    }
}

#[pinned_drop]
impl PinnedDrop for WorkSlots {
    fn drop(self: Pin<&mut Self>) {
        for queue in self.queues.lock().iter() {
            // SAFETY: `add_queue` allocated the workqueue, and the CQs that used it are destroyed.
            unsafe { bindings::destroy_workqueue(queue.raw.get()) };
        }
    }
}

impl WorkSlot {
    /// The workqueue, which is valid until the [`WorkSlots`] is dropped.
    pub(crate) fn workqueue(&self) -> *mut bindings::workqueue_struct {
        self.0.raw.get()
    }
}

impl Drop for WorkSlot {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Relaxed);
    }
}
