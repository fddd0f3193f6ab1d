// SPDX-License-Identifier: GPL-2.0

//! A set of the kernel's interval trees, with preallocated nodes.
//!
//! [`IntervalTrees`] has a fixed number of members, named by index. Each is in at most one tree,
//! and a key selects the tree. No operation allocates, so the set can be used under a spinlock.

use super::memory::LargeVec;
use crate::bindings;
use core::ptr::NonNull;
use kernel::{
    prelude::*,
    rbtree::{Entry, RBTree, RBTreeNodeReservation},
    types::Opaque,
};

type IntervalRoot = Opaque<bindings::rb_root_cached>;

/// Preallocated memory for a root, in case [`IntervalTrees::insert`] must start a new tree.
pub(crate) type RootMemory<K> = RBTreeNodeReservation<K, IntervalRoot>;

/// One interval tree for each key in use.
///
/// # Invariants
///
/// - `nodes[i]` is linked into the tree of a key if and only if `keys[i]` is that key.
/// - No tree is empty.
/// - `nodes` is never reallocated. Nothing points to a root, so roots may move.
pub(crate) struct IntervalTrees<K> {
    nodes: LargeVec<Opaque<bindings::interval_tree_node>>,
    keys: LargeVec<Option<K>>,
    roots: RBTree<K, IntervalRoot>,
    /// Memory that an insertion did not need, for the caller to pass to the next.
    pub(crate) spare: Option<RootMemory<K>>,
}

// SAFETY: The raw pointers point only into `nodes`, which this value owns.
unsafe impl<K: Send> Send for IntervalTrees<K> {}

impl<K> Unpin for IntervalTrees<K> {}

impl<K: Ord + Copy> IntervalTrees<K> {
    pub(crate) fn new(members: usize) -> Result<Self> {
        let mut nodes = LargeVec::with_capacity(members, GFP_KERNEL)?;
        for _ in 0..members {
            nodes.push_within_capacity(Opaque::zeroed())?;
        }
        Ok(Self {
            nodes,
            keys: LargeVec::from_elem(None, members, GFP_KERNEL)?,
            roots: RBTree::new(),
            spare: None,
        })
    }

    /// Puts `member`, which covers `first` to `last` inclusive, in the tree of `key` and no other.
    pub(crate) fn insert(
        &mut self,
        member: u32,
        key: K,
        first: usize,
        last: usize,
        memory: RootMemory<K>,
    ) {
        self.remove(member);
        let index = member as usize;
        let (Some(node), Some(linked)) = (self.nodes.get(index), self.keys.get_mut(index)) else {
            return;
        };
        let root = match self.roots.entry(key) {
            Entry::Occupied(root) => {
                self.spare = Some(memory);
                root.into_mut()
            }
            Entry::Vacant(place) => place.insert(Opaque::zeroed(), memory),
        };
        let node = node.get();
        // SAFETY: The node is in no tree, and all zeroes is an empty root.
        unsafe {
            ((*node).start, (*node).last) = (first, last);
            bindings::interval_tree_insert(node, root.get());
        }
        // INVARIANT: The node was just linked.
        *linked = Some(key);
    }

    /// Takes `member` out of its tree, if it is in one.
    pub(crate) fn remove(&mut self, member: u32) -> Option<()> {
        let key = self.keys.get_mut(member as usize)?.take()?;
        let node = self.nodes.get(member as usize)?;
        let root = self.roots.get(&key)?.get();
        // SAFETY: `keys` had `key` for this node, so it is linked into this tree.
        let emptied = unsafe {
            bindings::interval_tree_remove(node.get(), root);
            (*root).rb_root.rb_node.is_null()
        };
        if emptied {
            self.roots.remove_node(&key);
        }
        Some(())
    }

    /// The members of `key` that overlap `first` to `last`. Each step is logarithmic.
    pub(crate) fn overlapping(
        &self,
        key: K,
        first: usize,
        last: usize,
    ) -> impl Iterator<Item = u32> + '_ {
        let start = self.roots.get(&key).map(|root| {
            // SAFETY: The root is valid, and `&self` keeps it unchanged while the iterator lives.
            unsafe { bindings::interval_tree_iter_first(root.get(), first, last) }
        });
        let nodes = core::iter::successors(start.and_then(NonNull::new), move |node| {
            // SAFETY: The same search found `node`, and `&self` has kept the tree unchanged since.
            NonNull::new(unsafe { bindings::interval_tree_iter_next(node.as_ptr(), first, last) })
        });
        let base = self.nodes.as_ptr().addr();
        const SIZE: usize = size_of::<bindings::interval_tree_node>();
        nodes.map(move |node| (node.addr().get().wrapping_sub(base) / SIZE) as u32)
    }

    /// The members of `key` that contain all of `first` to `last`.
    pub(crate) fn covering(
        &self,
        key: K,
        first: usize,
        last: usize,
    ) -> impl Iterator<Item = u32> + '_ {
        // With the bounds swapped, the overlap test is `start <= first && last <= end`.
        self.overlapping(key, last, first)
    }
}
