// SPDX-License-Identifier: GPL-2.0

//! Finding a client's regions by lkey. Regions on different devices can have the same one.

use super::{with_tables, RegionInner};
use crate::object::{Handle, Node};
use kernel::{prelude::*, rbtree::RBTreeNode, sync::Arc};

/// The address of a client's `Owner`, an lkey, and a region's ID.
pub(super) type LkeyIndex = (usize, u32, u64);

fn index(node: &Node, lkey: u32, id: u64) -> LkeyIndex {
    (Arc::as_ptr(node.owner()).addr(), lkey, id)
}

pub(super) fn insert(region: &RegionInner) -> Result {
    let key = index(&region.node, region.extent.lkey, region.node.id());
    let entry = RBTreeNode::new(key, region.node.clone(), GFP_KERNEL)?;
    with_tables(|tables| tables.by_lkey.insert(entry));
    Ok(())
}

pub(super) fn remove(region: &RegionInner) {
    let key = index(&region.node, region.extent.lkey, region.node.id());
    with_tables(|tables| tables.by_lkey.remove_node(&key));
}

/// The oldest live region of `client` with `lkey` whose ID is above `after`. Sleeps.
pub(crate) fn next_with_lkey(client: &Node, lkey: u32, after: u64) -> Option<Handle<RegionInner>> {
    let mut from = index(client, lkey, after.checked_add(1)?);
    loop {
        let node = with_tables(|tables| {
            let cursor = tables.by_lkey.cursor_lower_bound(&from)?;
            let (found, node) = cursor.current();
            ((found.0, found.1) == (from.0, from.1)).then(|| node.clone())
        })?;
        match node.is_live().then(|| node.handle()).flatten() {
            Some(region) => return Some(region),
            None => from.2 = node.id() + 1,
        }
    }
}
