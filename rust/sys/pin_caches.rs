// SPDX-License-Identifier: GPL-2.0

//! The caches that keep user memory pinned while nobody uses it.
//!
//! A process has one locked-memory limit, whichever clients and devices its pins are for. So
//! whoever runs into that limit asks all of them for room.

use super::address_space::MmId;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{global_lock, Arc},
};

/// Both calls sleep, and may also come after [`remove`].
pub(crate) trait PinCache: Send + Sync {
    /// Waits until the entries of `space` that nobody uses are either idle or unpinned.
    fn settle(&self, space: MmId);

    /// Unpins an idle entry of `space`, and returns whether there was one.
    fn unpin_one(&self, space: MmId) -> bool;
}

global_lock! {
    // SAFETY: The module calls `init` before any other use.
    unsafe(uninit) static CACHES: Mutex<Option<RBTree<u64, Arc<dyn PinCache>>>> = None;
}

/// # Safety
///
/// Called once, before any other function of this module.
pub(crate) unsafe fn init() {
    // SAFETY: Nothing has used the lock yet.
    unsafe { CACHES.init() };
}

/// `visit` must not allocate, since a teardown on the reclaim path may wait for it.
fn with_caches<T>(visit: impl FnOnce(&mut RBTree<u64, Arc<dyn PinCache>>) -> T) -> T {
    visit(CACHES.lock().get_or_insert_with(RBTree::new))
}

/// Lists `cache` under the `id` of its object. Sleeps.
pub(crate) fn add(id: u64, cache: Arc<dyn PinCache>) -> Result {
    let node = RBTreeNode::new(id, cache, GFP_KERNEL)?;
    with_caches(|caches| caches.insert(node));
    Ok(())
}

/// Sleeps.
pub(crate) fn remove(id: u64) {
    with_caches(|caches| caches.remove_node(&id));
}

/// No lock is held between the steps.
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
