// SPDX-License-Identifier: GPL-2.0

//! How a domain's pools hear of what happens to its queues.
//!
//! Lock order: a queue's node lock, the watchers' lock, any lock that a [`QueueObserver`] takes.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

pub(crate) trait QueueObserver: Send + Sync {
    /// A queue has stopped taking new work. This runs under a spinlock, and must not drop a handle.
    fn queue_closed(&self);

    /// A queue has stopped. This runs like [`QueueObserver::queue_closed`].
    fn queue_stopped(&self) {}

    /// The queue with this ID is being released. This may sleep.
    ///
    /// # Safety
    ///
    /// The queue has stopped.
    unsafe fn queue_released(&self, queue: u64);
}

/// The watchers of one domain, by object ID.
pub(crate) struct QueueObservers(Pin<KBox<SpinLockIrq<Table>>>);

type Table = RBTree<u64, Arc<dyn QueueObserver>>;

impl QueueObservers {
    pub(super) fn new() -> Result<Self> {
        let table = new_spinlock_irq!(RBTree::new(), "ibal::Watchers");
        KBox::pin_init(table, GFP_KERNEL).map(Self)
    }

    /// Keeps `watcher` until [`QueueObservers::remove`]. Sleeps.
    pub(crate) fn add(&self, id: u64, watcher: Arc<dyn QueueObserver>) -> Result {
        let entry = RBTreeNode::new(id, watcher, GFP_KERNEL)?;
        let _earlier = self.0.lock().insert(entry);
        Ok(())
    }

    pub(crate) fn remove(&self, id: u64) {
        let entry = self.0.lock().remove_node(&id);
        drop(entry);
    }

    /// # Safety
    ///
    /// As for [`QueueObserver::queue_released`].
    pub(super) unsafe fn queue_released(&self, queue: u64) {
        let mut from = 0;
        while let Some((id, watcher)) = self.first_from(from) {
            from = id + 1;
            // SAFETY: The contracts are the same.
            unsafe { watcher.queue_released(queue) };
        }
    }

    fn first_from(&self, id: u64) -> Option<(u64, Arc<dyn QueueObserver>)> {
        let table = self.0.lock();
        let cursor = table.cursor_lower_bound(&id)?;
        let (id, watcher) = cursor.current();
        Some((*id, watcher.clone()))
    }

    pub(super) fn queue_stopped(&self) {
        for watcher in self.0.lock().values() {
            watcher.queue_stopped();
        }
    }

    pub(super) fn queue_closed(&self) {
        for watcher in self.0.lock().values() {
            watcher.queue_closed();
        }
    }
}
