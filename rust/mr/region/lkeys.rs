// SPDX-License-Identifier: GPL-2.0

//! Finding regions by lkey, which several may have.

use super::RegionInner;
use crate::object::{Handle, Node};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{global_lock, Arc},
};

/// The address of a client's `Owner`, an lkey, and a region's ID.
type Listing = (usize, u32, u64);

global_lock! {
    // SAFETY: The module calls `init` before any other use.
    unsafe(uninit) static REGIONS: Mutex<Option<RBTree<Listing, Arc<Node>>>> = None;
}

/// # Safety
///
/// Called once, before any region is made.
pub(super) unsafe fn init() {
    // SAFETY: By this function's contract.
    unsafe { REGIONS.init() };
}

/// `visit` must not allocate, since a teardown on the reclaim path may wait for it.
fn with_regions<T>(visit: impl FnOnce(&mut RBTree<Listing, Arc<Node>>) -> T) -> T {
    visit(REGIONS.lock().get_or_insert_with(RBTree::new))
}

fn listing(of: &Node, lkey: u32, id: u64) -> Listing {
    (Arc::as_ptr(of.owner()).addr(), lkey, id)
}

fn listing_of(region: &RegionInner) -> Listing {
    listing(&region.node, region.extent.lkey, region.node.id())
}

pub(super) fn list(region: &RegionInner) -> Result {
    let entry = RBTreeNode::new(listing_of(region), region.node.clone(), GFP_KERNEL)?;
    with_regions(|regions| regions.insert(entry));
    Ok(())
}

pub(super) fn unlist(region: &RegionInner) {
    with_regions(|regions| regions.remove_node(&listing_of(region)));
}

/// The oldest live region of `client` with `lkey` whose ID is above `after`.
pub(crate) fn next_with_lkey(client: &Node, lkey: u32, after: u64) -> Option<Handle<RegionInner>> {
    let mut from = listing(client, lkey, after.checked_add(1)?);
    loop {
        let node = with_regions(|regions| {
            let cursor = regions.cursor_lower_bound(&from)?;
            let (found, node) = cursor.current();
            ((found.0, found.1) == (from.0, from.1)).then(|| node.clone())
        })?;
        match node.is_live().then(|| node.handle()).flatten() {
            Some(region) => return Some(region),
            None => from.2 = node.id() + 1,
        }
    }
}
