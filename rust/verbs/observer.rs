// SPDX-License-Identifier: GPL-2.0

//! Notifies a domain's MR pools as each of its queues is torn down.
//!
//! A pool adds a [`QueueObserver`] to its domain's [`QueueObservers`], which a queue calls in each
//! pass of its teardown.
//!
//! Lock order: a queue's node lock, the [`QueueObservers`] lock, any lock that an observer takes.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

pub(crate) trait QueueObserver: Send + Sync {
    /// A queue refuses new work. Called under a spinlock, so it must not drop a handle.
    fn queue_closed(&self);

    /// A queue has stopped. Called under a spinlock, so it must not drop a handle.
    fn queue_stopped(&self) {}

    /// The queue at this address is being released, and still has MRs bound to it. This may sleep.
    ///
    /// # Safety
    ///
    /// The queue has stopped.
    unsafe fn queue_released(&self, queue: usize);
}

/// The observers of one domain, by object ID.
pub(crate) struct QueueObservers(Pin<KBox<SpinLockIrq<ObserverTree>>>);

type ObserverTree = RBTree<u64, Arc<dyn QueueObserver>>;

impl QueueObservers {
    pub(super) fn new() -> Result<Self> {
        let tree = new_spinlock_irq!(RBTree::new(), "ibal::QueueObservers");
        KBox::pin_init(tree, GFP_KERNEL).map(Self)
    }

    /// Keeps `observer` until [`QueueObservers::remove`]. Sleeps.
    pub(crate) fn add(&self, id: u64, observer: Arc<dyn QueueObserver>) -> Result {
        let entry = RBTreeNode::new(id, observer, GFP_KERNEL)?;
        let _replaced = self.0.lock().insert(entry);
        Ok(())
    }

    pub(crate) fn remove(&self, id: u64) {
        // The observer is dropped after the lock is released.
        let _removed = self.0.lock().remove_node(&id);
    }

    /// Calls each observer without the lock held. Sleeps.
    ///
    /// # Safety
    ///
    /// The queue at this address has stopped.
    pub(super) unsafe fn queue_released(&self, queue: usize) {
        let mut from = 0;
        while let Some((id, observer)) = self.first_from(from) {
            from = id + 1;
            // SAFETY: The queue has stopped.
            unsafe { observer.queue_released(queue) };
        }
    }

    fn first_from(&self, id: u64) -> Option<(u64, Arc<dyn QueueObserver>)> {
        let tree = self.0.lock();
        let cursor = tree.cursor_lower_bound(&id)?;
        let (id, observer) = cursor.current();
        Some((*id, observer.clone()))
    }

    pub(super) fn queue_stopped(&self) {
        for observer in self.0.lock().values() {
            observer.queue_stopped();
        }
    }

    pub(super) fn queue_closed(&self) {
        for observer in self.0.lock().values() {
            observer.queue_closed();
        }
    }
}
