// SPDX-License-Identifier: GPL-2.0

//! A global list of the caches that keep idle user memory pinned.
//!
//! A process has one `RLIMIT_MEMLOCK`, whichever clients and devices its pins are for. A pin that
//! would exceed it therefore walks [`all`] the caches, and has them evict that process's entries.

use super::address_space::MmId;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{global_lock, Arc},
};

/// Both methods sleep, and may still be called after [`remove`].
pub(crate) trait PinCache: Send + Sync {
    /// Waits until each entry of `mm` that has no lease is either idle or unpinned.
    fn wait_for_unused(&self, mm: MmId);

    /// Unpins an idle entry of `mm`, and returns whether there was one.
    fn unpin_one(&self, mm: MmId) -> bool;
}

global_lock! {
    // SAFETY: The module calls `init` before any other use.
    unsafe(uninit) static CACHES: Mutex<Option<RBTree<u64, Arc<dyn PinCache>>>> = None;
}

/// # Safety
///
/// Called once, before any other function of this module.
pub(crate) unsafe fn init() {
    // SAFETY: This is the only call, and nothing has used the lock yet.
    unsafe { CACHES.init() };
}

/// `visit` must not allocate, since a teardown on the reclaim path may wait for it.
fn with_caches<T>(visit: impl FnOnce(&mut RBTree<u64, Arc<dyn PinCache>>) -> T) -> T {
    visit(CACHES.lock().get_or_insert_with(RBTree::new))
}

/// Adds `cache` under its object's `id`. Sleeps.
pub(crate) fn add(id: u64, cache: Arc<dyn PinCache>) -> Result {
    let node = RBTreeNode::new(id, cache, GFP_KERNEL)?;
    with_caches(|caches| caches.insert(node));
    Ok(())
}

/// Sleeps.
pub(crate) fn remove(id: u64) {
    with_caches(|caches| caches.remove_node(&id));
}

/// Each cache, in the order of their IDs. The lock is not held between items.
pub(super) fn all() -> impl Iterator<Item = Arc<dyn PinCache>> {
    let mut from = 0;
    core::iter::from_fn(move || {
        with_caches(|caches| {
            let cursor = caches.cursor_lower_bound(&from)?;
            let (id, cache) = cursor.current();
            from = id.checked_add(1)?;
            Some(cache.clone())
        })
    })
}
