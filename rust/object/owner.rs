// SPDX-License-Identifier: GPL-2.0

//! Who a subtree belongs to, and the IDs that it has handed out.

use super::{deadlock::WaitGraph, Handle, Node, Resource};
use crate::sys::{
    client_threads::ClientThreads,
    log::{log_err, Escaped},
    module::ModuleId,
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    str::CString,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

const MAX_NAME_LEN: usize = 63;

/// A ULP, or ibal itself.
#[pin_data]
pub(crate) struct Owner {
    name: CString,
    module: Option<ModuleId>,
    threads: ClientThreads,
    #[pin]
    pub(super) waits: WaitGraph,
    #[pin]
    published: SpinLockIrq<RBTree<u64, Arc<Node>>>,
}

impl Owner {
    /// Handles to the objects of an owner with a `module` keep ibal loaded. Only such an owner
    /// has callbacks, and so threads of its own.
    ///
    /// The name appears in logs, debugfs and traces, so it must be one plain word.
    pub(crate) fn new(name: &CStr, module: Option<ModuleId>) -> Result<Arc<Self>> {
        let bytes = name.to_bytes();
        if bytes.len() > MAX_NAME_LEN {
            return Err(ENAMETOOLONG);
        }
        let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.:".contains(byte);
        if bytes.is_empty() || !bytes.iter().all(plain) {
            return Err(log_err!(
                EINVAL,
                "'{}' is not a name: use letters, digits, '_', '-', '.' and ':'",
                Escaped(bytes)
            ));
        }
        let name = CString::try_from(name)?;
        let threads = match module {
            Some(_) => ClientThreads::claim()?,
            None => ClientThreads::shared(),
        };
        let owner = pin_init!(Self {
            name,
            module,
            threads,
            waits <- WaitGraph::new(),
            published <- new_spinlock_irq!(RBTree::new(), "ibal::ids"),
        });
        Arc::pin_init(owner, GFP_KERNEL)
    }

    pub(crate) fn name(&self) -> &CStr {
        &self.name
    }

    pub(crate) fn module(&self) -> Option<ModuleId> {
        self.module
    }

    pub(crate) fn threads(&self) -> &ClientThreads {
        &self.threads
    }

    /// A new handle for the live `T` that this owner published as `id`, or `ENOENT`. Any context.
    pub(crate) fn find<T: Resource>(&self, id: u64) -> Result<Handle<T>> {
        self.published(id)?.handle().ok_or(ENOENT)
    }

    /// The live object of any type that this owner published as `id`, or `ENOENT`.
    pub(crate) fn published(&self, id: u64) -> Result<Arc<Node>> {
        let node = self.published.lock().get(&id).cloned();
        node.filter(|node| node.is_live()).ok_or(ENOENT)
    }

    pub(super) fn withdraw(&self, id: u64) {
        let entry = self.published.lock().remove_node(&id);
        drop(entry);
    }
}

impl Node {
    /// Lets [`Owner::find`] find the object, and returns its ID. The ID does not hold it.
    pub(crate) fn publish(self: &Arc<Self>) -> Result<u64> {
        let entry = RBTreeNode::new(self.id, self.clone(), GFP_KERNEL)?;
        // Inside the gate, the entry cannot come after its withdrawal.
        let _guard = self.enter()?;
        let _earlier = self.owner.published.lock().insert(entry);
        Ok(self.id)
    }
}
