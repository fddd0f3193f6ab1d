// SPDX-License-Identifier: GPL-2.0

//! Making an object, and linking it into the tree.

use super::{node::Phase, Handle, Kind, Node, Owner, Resource};
use crate::sys::active_ref::ActiveGuard;
use core::any::TypeId;
use kernel::{prelude::*, rbtree::RBTreeNode, sync::Arc};

/// Bounds every recursion over the tree, and so the stack that it takes.
const MAX_DEPTH: u8 = 8;
const MAX_ABOVE: usize = 5;

/// Where a new object goes.
pub(crate) struct NodeBuilder<'a> {
    owner: Arc<Owner>,
    above: [Option<&'a Arc<Node>>; MAX_ABOVE],
    crowded: bool,
}

impl<'a> NodeBuilder<'a> {
    /// The top of a new tree.
    pub(crate) fn root(owner: Arc<Owner>) -> Self {
        Self {
            owner,
            above: [None; MAX_ABOVE],
            crowded: false,
        }
    }

    /// A child of `parent`, with the same owner.
    pub(crate) fn under(parent: &'a Arc<Node>) -> Self {
        Self::root(parent.owner.clone()).using(parent)
    }

    pub(crate) fn owned_by(self, owner: Arc<Owner>) -> Self {
        Self { owner, ..self }
    }

    /// The object also holds `other`, and goes before it, as with its parent.
    pub(crate) fn using(mut self, other: &'a Arc<Node>) -> Self {
        let mut slots = self.above.iter_mut();
        match slots.find(|slot| slot.is_none_or(|node| Arc::ptr_eq(node, other))) {
            Some(slot) => *slot = Some(other),
            None => self.crowded = true,
        }
        self
    }

    /// Allocates the object with `init`, makes its hardware with `start`, and links it.
    ///
    /// Both run inside the gates of the object and of those above it. If anything fails after
    /// `init`, the object is stopped and released before this returns. Fails with `ENODEV` if an
    /// object above is going away.
    pub(crate) fn create<T: Resource, I: PinInit<T, Error>>(
        self,
        init: impl FnOnce(Arc<Node>) -> I,
        start: impl FnOnce(&Arc<T>) -> Result,
    ) -> Result<Handle<T>> {
        let _guards = self.enter()?;
        let node = self.new_node(T::kind(), TypeId::of::<T>())?;
        let resource = Arc::pin_init(init(node.clone()), GFP_KERNEL).inspect_err(|_| {
            node.above.iter().for_each(|above| above.drop_hold());
        })?;
        node.adopt(resource.clone());
        let handle = Handle::adopt(resource);
        let started = node.enter().and_then(|_guard| {
            if let Some(above) = node.above.iter().find(|above| above.is_polled()) {
                node.share_pollers(above)?;
            }
            start(handle.arc())?;
            node.link()
        });
        started.inspect_err(|_| node.destroy())?;
        Ok(handle)
    }

    fn enter(&self) -> Result<[Option<ActiveGuard<'a>>; MAX_ABOVE]> {
        let mut guards = [const { None }; MAX_ABOVE];
        for (guard, node) in guards.iter_mut().zip(self.above.into_iter().flatten()) {
            *guard = Some(node.enter()?);
        }
        Ok(guards)
    }

    /// Makes the node, with a hold on each node above.
    fn new_node(self, kind: Kind, type_id: TypeId) -> Result<Arc<Node>> {
        let wanted = self.above.into_iter().flatten();
        let depth = wanted.clone().map(|node| node.depth + 1).max().unwrap_or(0);
        if self.crowded || depth > MAX_DEPTH {
            return Err(EMLINK);
        }
        let mut above = KVec::with_capacity(wanted.clone().count(), GFP_KERNEL)?;
        for node in wanted {
            above.push(node.clone(), GFP_KERNEL)?;
        }
        let node = Node::new(kind, type_id, self.owner, above, depth)?;
        let held = node.above.iter().take_while(|node| node.try_hold()).count();
        if held < node.above.len() {
            node.above
                .iter()
                .take(held)
                .for_each(|node| node.drop_hold());
            return Err(ENODEV);
        }
        Ok(node)
    }
}

impl Node {
    fn link(self: &Arc<Self>) -> Result {
        for above in &self.above {
            let link = RBTreeNode::new(self.id, self.clone(), GFP_KERNEL)?;
            let mut state = above.state.lock();
            if state.phase != Phase::Live {
                return Err(ENODEV);
            }
            state.below.insert(link);
        }
        Ok(())
    }
}
