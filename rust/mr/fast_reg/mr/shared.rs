// SPDX-License-Identifier: GPL-2.0

//! What the MRs of one pool, and of one size class in it, have in common.

use super::revoke_queue::RevokeQueue;
use crate::{
    mr::cursor::MrGeometry,
    object::{Node, Resource},
    sys::{DelayedWork, Workqueue},
    verbs::{DomainInner, QueueInner, SgTable},
};
use kernel::{
    alloc::NumaNode,
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, new_spinlock_irq, Arc, Mutex, SpinLockIrq,
    },
};

/// The settings of a pool that each of its MRs depends on.
#[derive(Clone, Copy)]
pub(crate) struct MrKind {
    /// Where the scatterlists are allocated.
    pub(crate) numa_node: NumaNode,
    pub(crate) integrity: bool,
    /// The invalidation of keys with remote access is deferred too.
    pub(crate) lazy_remote: bool,
    /// These two are the driver's [`DriverQuirks`](crate::verbs::DriverQuirks).
    pub(crate) must_invalidate: bool,
    pub(crate) reg_replaces_key: bool,
    /// The ULP DMA-maps all memory itself.
    pub(crate) dma_mapped: bool,
}

/// What the MRs of a pool and of its reserves share.
#[pin_data]
pub(crate) struct PoolShared {
    pub(crate) domain: Arc<DomainInner>,
    /// The pool's object ID, for tracepoints.
    pub(super) id: u64,
    pub(super) kind: MrKind,
    /// MRs without scatterlists borrow this for a DMA-mapped list that has to be cut or split.
    #[pin]
    pub(super) spare_table: SpinLockIrq<Option<SgTable>>,
    /// Each MR has scatterlists of its own, and `spare_table` is empty.
    pub(super) has_mappings: bool,
    #[pin]
    pub(crate) revoke_queue: SpinLockIrq<RevokeQueue>,
    /// Destroys MRs. It never waits for a ULP.
    pub(crate) revoke_work: DelayedWork,
    /// Runs the callbacks of completed revocations.
    pub(crate) revoke_done_work: DelayedWork,
    /// Held to destroy an MR, so that a second thread that revokes it waits for the first.
    #[pin]
    pub(super) destroy_lock: Mutex<()>,
    /// Protects the mappings and the bindings of all MRs that have `REVOKING` set.
    #[pin]
    pub(super) mapping_lock: SpinLockIrq<()>,
    /// Counts the MRs that were destroyed while bound.
    pub(super) revoked: Atomic<u64>,
    /// Counts the MRs whose key could not be revoked.
    pub(super) leaked: Atomic<u64>,
}

impl PoolShared {
    /// The geometry is that of the largest class. The caller holds an active reference to `domain`.
    pub(crate) fn new(
        domain: Arc<DomainInner>,
        id: u64,
        kind: MrKind,
        MrGeometry {
            pages, page_size, ..
        }: MrGeometry,
    ) -> Result<Arc<Self>> {
        let threads = domain.node().owner().threads().callbacks();
        // A driver that sleeps to map cannot be called under the lock of a shared table. rxe does
        // so the first time that an MR gets large pages.
        let may_sleep = page_size as usize > PAGE_SIZE;
        let has_mappings = !kind.dma_mapped || may_sleep;
        let spare_table = (!has_mappings && !kind.integrity)
            .then(|| SgTable::new(&domain.adapter, pages, GFP_KERNEL, kind.numa_node))
            .transpose()?;
        let shared = try_pin_init!(Self {
            domain,
            id,
            kind,
            spare_table <- new_spinlock_irq!(spare_table, "ibal::FastRegPool::spare_table"),
            has_mappings,
            revoke_queue <- new_spinlock_irq!(RevokeQueue::default(), "ibal::RevokeQueue"),
            revoke_work: DelayedWork::new(Workqueue::Teardown)?,
            revoke_done_work: DelayedWork::parallel(threads)?,
            destroy_lock <- new_mutex!((), "ibal::FastRegPool::destroy_lock"),
            mapping_lock <- new_spinlock_irq!((), "ibal::FastRegPool::mapping_lock"),
            revoked: Atomic::new(0),
            leaked: Atomic::new(0),
        });
        Arc::pin_init(shared, GFP_KERNEL)
    }

    /// Whether the pool's MRs can be registered on `queue`.
    #[inline]
    pub(crate) fn has_domain_of(&self, queue: &QueueInner) -> bool {
        Arc::ptr_eq(&queue.domain, &self.domain)
    }

    pub(crate) fn report(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("revoked", self.revoked.load(Relaxed));
        report("leaked", self.leaked.load(Relaxed));
    }
}

/// What the MRs of one free list have in common.
pub(crate) struct SizeClass {
    pub(crate) shared: Arc<PoolShared>,
    pub(crate) geometry: MrGeometry,
    /// The reserve's tree node, if the free list is a reserve.
    pub(crate) reserve: Option<Arc<Node>>,
}
