// SPDX-License-Identifier: GPL-2.0

//! The root of the object tree, which is the parent of all adapters and clients.
//!
//! [`ROOT`](static@ROOT) is held while an adapter or a client is added and its devices are created,
//! so that each pair of a client and an adapter gets exactly one device. No ULP callback runs under
//! it.

use super::kinds;
use crate::object::{Handle, Kind, Node, NodeBuilder, Owner, Resource};
use kernel::{
    prelude::*,
    sync::{global_lock, Arc},
};

global_lock! {
    // SAFETY: `RootOwner::new` initialises it before any other use.
    pub(super) unsafe(uninit) static ROOT: Mutex<Option<Arc<Node>>> = None;
}

/// The root node, or `None` while the module is being loaded or unloaded. Sleeps.
pub(crate) fn root() -> Option<Arc<Node>> {
    ROOT.lock().clone()
}

struct TreeRoot(Arc<Node>);

impl Resource for TreeRoot {
    fn kind() -> Kind {
        kinds::ROOT
    }

    fn node(&self) -> &Arc<Node> {
        &self.0
    }
}

/// Publishes the root in `ROOT`. Dropping it destroys the whole tree.
pub(super) struct RootOwner(Handle<TreeRoot>);

impl RootOwner {
    /// # Safety
    ///
    /// Must be called only once, before any other use of `ROOT`.
    pub(super) unsafe fn new() -> Result<Self> {
        // SAFETY: This is the only call, and nothing has used `ROOT` yet.
        unsafe { ROOT.init() };
        let builder = NodeBuilder::root(Owner::new(c"ibal", None)?);
        let root = builder.create(|node| Ok(TreeRoot(node)), |_| Ok(()))?;
        *ROOT.lock() = Some(root.0.clone());
        Ok(Self(root))
    }
}

impl Drop for RootOwner {
    fn drop(&mut self) {
        *ROOT.lock() = None;
        self.0.node().destroy();
    }
}
