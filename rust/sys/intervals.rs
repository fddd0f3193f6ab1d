// SPDX-License-Identifier: GPL-2.0

//! The kernel's interval trees, for a fixed number of members that are known by their indices.

use super::memory::LargeVec;
use crate::bindings;
use core::ptr::NonNull;
use kernel::{
    prelude::*,
    rbtree::{Entry, RBTree, RBTreeNodeReservation},
    types::Opaque,
};

type Root = Opaque<bindings::rb_root_cached>;

/// The memory for a tree that [`IntervalTrees::insert`] may have to start.
pub(crate) type RootMemory<K> = RBTreeNodeReservation<K, Root>;

/// One tree for each key in use. Nothing but [`IntervalTrees::new`] allocates.
///
/// # Invariants
///
/// A node is linked into the tree of a key just if its entry in `keys` is that key. No tree is
/// empty. `nodes` is never reallocated, and nothing points to a root, which may therefore move.
pub(crate) struct IntervalTrees<K> {
    nodes: LargeVec<Opaque<bindings::interval_tree_node>>,
    keys: LargeVec<Option<K>>,
    roots: RBTree<K, Root>,
    /// What the last insertion did not need, which spares the next an allocation.
    pub(crate) spare: Option<RootMemory<K>>,
}

// SAFETY: The pointers lead only into `nodes`, which moves with them.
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
        let (node, root) = (
            self.nodes.get(member as usize)?,
            self.roots.get(&key)?.get(),
        );
        // SAFETY: By the invariant, the node is in this tree.
        let emptied = unsafe {
            bindings::interval_tree_remove(node.get(), root);
            (*root).rb_root.rb_node.is_null()
        };
        if emptied {
            self.roots.remove_node(&key);
        }
        Some(())
    }

    /// The members of `key` that share a point with `first` to `last`. Each step is logarithmic.
    pub(crate) fn overlapping(
        &self,
        key: K,
        first: usize,
        last: usize,
    ) -> impl Iterator<Item = u32> + '_ {
        let start = self.roots.get(&key).map(|root| {
            // SAFETY: The tree is sound, and `&self` keeps it unchanged while the iterator lives.
            unsafe { bindings::interval_tree_iter_first(root.get(), first, last) }
        });
        let nodes = core::iter::successors(start.and_then(NonNull::new), move |node| {
            // SAFETY: As above, and the same search found `node`.
            NonNull::new(unsafe { bindings::interval_tree_iter_next(node.as_ptr(), first, last) })
        });
        let base = self.nodes.as_ptr().addr();
        const SIZE: usize = size_of::<bindings::interval_tree_node>();
        nodes.map(move |node| (node.addr().get().wrapping_sub(base) / SIZE) as u32)
    }

    /// The members of `key` that have all of `first` to `last`.
    pub(crate) fn covering(
        &self,
        key: K,
        first: usize,
        last: usize,
    ) -> impl Iterator<Item = u32> + '_ {
        // The search is for members that end at or after one bound and start at or before the other.
        self.overlapping(key, last, first)
    }
}
