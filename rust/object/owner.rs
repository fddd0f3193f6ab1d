// SPDX-License-Identifier: GPL-2.0

//! [`Owner`]: the ULP that a set of objects belongs to, and the state that they share.
//!
//! It has the ULP's name, its threads, its wait-for graph, and the table in which [`Owner::find`]
//! looks up the IDs from [`Node::publish`].

use super::{deadlock::WaitGraph, Handle, Node, Resource};
use crate::sys::{log_err, ClientThreads, Escaped, ModuleId};
use kernel::{
    prelude::*,
    rbtree::RBTree,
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
    pub(super) wait_graph: WaitGraph,
    /// The published objects, until they are released. An entry is not a count in `Node::refs`.
    #[pin]
    pub(super) ids: SpinLockIrq<RBTree<u64, Arc<Node>>>,
}

impl Owner {
    /// Creates the owner for a ULP's `module`, or with `None` for ibal itself. Only a ULP gets its
    /// own threads, and only its handles keep ibal loaded.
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
            wait_graph <- WaitGraph::new(),
            ids <- new_spinlock_irq!(RBTree::new(), "ibal::ids"),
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
        let node = self.ids.lock().get(&id).cloned();
        node.filter(|node| node.is_live()).ok_or(ENOENT)
    }
}
