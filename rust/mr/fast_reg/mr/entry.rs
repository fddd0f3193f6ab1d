// SPDX-License-Identifier: GPL-2.0

//! The part of an MR that the pool can reach even while the MR is out, and what all MRs share.
//!
//! [`MrOps`] allocates an [`MrEntry`] for the free list. Revoking one takes up to three steps:
//! [`MrEntry::start_revoke`], stopping the queue that it returns, and [`MrEntry::destroy`]. Several
//! threads may do that at once, while the holder is still using the MR.

use super::{
    mapping::MrMapping,
    revoke_queue::RevokeQueue,
    state::{MrState, MrStateGuard, BOUND, DESTROYED, IDLE, IN_FLIGHT, LEAKED, REVOKING, VALID},
    MrPrivate,
};
use crate::{
    mr::{cursor::MrGeometry, reg::dereg_or_leak},
    object::{Node, Resource},
    pool::{entry_bytes, Compatibility, PoolOps},
    sys::{log_err, trace, DelayedWork, NoIo, ReadOnce, ThreadPool, Workqueue},
    verbs::{DomainInner, QueueInner, RawMr, SgTable, Timestamp},
};
use core::cell::UnsafeCell;
use kernel::{
    alloc::{Flags, NumaNode},
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, new_spinlock_irq, Arc, Mutex, SpinLockIrq,
    },
};

// One more byte would take each MR from the 256-byte slab to the 512-byte one.
static_assert!(entry_bytes::<MrOps>() <= 256);

/// What the MRs of a pool and of its reserves share.
#[pin_data]
pub(crate) struct PoolShared {
    pub(crate) domain: Arc<DomainInner>,
    /// The pool's object ID, for tracepoints.
    pub(super) id: u64,
    /// Where the scatterlists are allocated.
    numa_node: NumaNode,
    pub(super) integrity: bool,
    /// The invalidation of keys with remote access is deferred too.
    pub(crate) lazy_remote: bool,
    #[pin]
    pub(crate) revoke_queue: SpinLockIrq<RevokeQueue>,
    /// Destroys MRs. It never waits for a ULP.
    pub(crate) revoke_work: DelayedWork,
    /// Runs the callbacks of completed revocations.
    pub(crate) revoke_done_work: DelayedWork,
    /// Held to destroy an MR, so that a second thread that revokes it waits for the first.
    #[pin]
    destroy_lock: Mutex<()>,
    /// Protects the mappings of all MRs that have `REVOKING` set.
    #[pin]
    mapping_lock: SpinLockIrq<()>,
    /// Counts the MRs that were destroyed while bound.
    revoked: Atomic<u64>,
    /// Counts the MRs whose key could not be revoked.
    leaked: Atomic<u64>,
}

impl PoolShared {
    pub(crate) fn new(
        domain: Arc<DomainInner>,
        id: u64,
        numa_node: NumaNode,
        integrity: bool,
        lazy_remote: bool,
    ) -> Result<Arc<Self>> {
        let threads = domain.node().owner().threads().callbacks();
        let shared = try_pin_init!(Self {
            domain,
            id,
            numa_node,
            integrity,
            lazy_remote,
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

/// An `ib_mr`, its state, and its mapping. Methods that take a [`PoolShared`] need the MR's own.
///
/// # Invariants
///
/// - `raw` is valid, and its domain is not released, until [`MrEntry::destroy`] deregisters it.
///   That sets `REVOKING` first, so `raw` is valid while `state` is locked.
/// - `mapping` is accessed only with `state` locked or, once `REVOKING` is set, under
///   `PoolShared::mapping_lock`.
/// - While the MR is bound, `queue` is the ID of the only queue whose work requests may name it.
#[repr(C)]
pub(crate) struct MrEntry {
    /// Comes first, because every pointer that C gets points to a type tag.
    pub(crate) tag: ReadOnce<u32>,
    pub(super) state: MrState,
    pub(super) queue: Atomic<u64>,
    pub(super) raw: RawMr,
    pub(super) allocated: Timestamp,
    pub(super) mapping: UnsafeCell<MrMapping>,
}

// SAFETY: `mapping` is `Send`, and is accessed only with `state` locked or under `mapping_lock`,
// which never apply at the same time. All other fields are `Sync`.
unsafe impl Sync for MrEntry {}

impl MrEntry {
    fn new(class: &SizeClass, flags: Flags) -> Result<Self> {
        let SizeClass {
            shared, geometry, ..
        } = class;
        let table = || {
            SgTable::new(
                &shared.domain.adapter,
                geometry.pages,
                flags,
                shared.numa_node,
            )
        };
        let mut mapping = MrMapping::new(table()?);
        let raw = if shared.integrity {
            mapping.protection = Some(KBox::new(table()?, flags)?);
            // SAFETY: The pool is released before its domain, and destroys all its MRs then.
            unsafe { RawMr::allocate_integrity(&shared.domain, geometry.pages) }?
        } else {
            // SAFETY: The pool is released before its domain, and destroys all its MRs then.
            unsafe { RawMr::allocate(&shared.domain, geometry.pages, geometry.gaps) }?
        };
        Ok(Self {
            tag: ReadOnce::new(0),
            state: MrState::new(),
            queue: Atomic::new(0),
            raw,
            allocated: Timestamp::now(),
            mapping: UnsafeCell::new(mapping),
        })
    }

    /// Locks an idle MR for a call that is, or is not, meant for `integrity` MRs.
    ///
    /// Fails with `ENODEV` if it is being revoked, or `EINVAL` if it is not idle or not that kind.
    #[inline]
    pub(super) fn lock_idle(
        &self,
        shared: &PoolShared,
        integrity: bool,
    ) -> Result<MrStateGuard<'_>> {
        if shared.integrity != integrity {
            return Err(log_err!(
                EINVAL,
                "integrity MRs and plain MRs have different calls"
            ));
        }
        let locked = self.state.try_lock(IDLE);
        locked.map_err(|state| if state.is(REVOKING) { ENODEV } else { EINVAL })
    }

    /// Unmaps the memory of an MR whose phase is in `from`, and makes it idle. Any context.
    ///
    /// Fails with `EINVAL` in another phase, or with `EIO` if the memory was leaked.
    #[inline]
    pub(super) fn unmap(&self, from: u32, shared: &PoolShared) -> Result {
        match self.state.try_lock(from) {
            Ok(guard) => {
                // SAFETY: The state is locked, which gives exclusive access to `mapping`.
                unsafe { &mut *self.mapping.get() }.clear();
                guard.unlock(IDLE);
                Ok(())
            }
            // SAFETY: `REVOKING` is set, and is never cleared.
            Err(state) if state.is(REVOKING) => unsafe { self.unmap_revoking(from, shared) },
            Err(_) => Err(EINVAL),
        }
    }

    /// # Safety
    ///
    /// `REVOKING` must be set.
    #[cold]
    unsafe fn unmap_revoking(&self, from: u32, shared: &PoolShared) -> Result {
        let _guard = shared.mapping_lock.lock();
        self.check_not_leaked()?;
        if !self.state.set_phase(from, IDLE) {
            return Err(EINVAL);
        }
        // SAFETY: `REVOKING` is set, so `mapping_lock` gives exclusive access to `mapping`.
        unsafe { &mut *self.mapping.get() }.clear();
        Ok(())
    }

    pub(super) fn check_not_leaked(&self) -> Result {
        if self.state.read().is(LEAKED) {
            return Err(EIO);
        }
        Ok(())
    }

    /// The queue that the MR was last bound to, unless that has stopped.
    fn running_queue(&self, shared: &PoolShared) -> Option<Arc<Node>> {
        let id = self.queue.load(Relaxed);
        let queue = shared.domain.node().find_dependent(id);
        queue.filter(|queue| !queue.has_stopped())
    }

    /// Whether the MR is `VALID` on a queue that is being torn down, but has not stopped yet.
    pub(crate) fn is_on_stopping_queue(&self, shared: &PoolShared) -> bool {
        let is_stopping = |queue: Arc<Node>| !queue.is_live();
        self.state.read().is(VALID) && self.running_queue(shared).is_some_and(is_stopping)
    }

    /// Prevents new work requests for the MR. Returns the queue that may still have one, and so
    /// must be stopped before the MR is destroyed. Sleeps.
    pub(crate) fn start_revoke(&self, shared: &PoolShared) -> Option<Arc<Node>> {
        let old = self.state.start_revoke();
        if !old.is(IN_FLIGHT) || old.is(DESTROYED) {
            return None;
        }
        self.running_queue(shared)
    }

    /// Starts a revocation if the MR is bound to the queue with this ID. Returns whether it did.
    /// Sleeps.
    pub(crate) fn start_revoke_if_bound_to(&self, queue: u64) -> bool {
        let matches = || self.queue.load(Relaxed) == queue;
        self.state.start_revoke_if_bound(matches)
    }

    /// Destroys the MR and returns true, or starts to stop its queue and returns false. Sleeps, but
    /// never waits for a ULP.
    pub(crate) fn try_destroy(&self, shared: &PoolShared) -> bool {
        if let Some(queue) = self.start_revoke(shared) {
            queue.stop_async();
            return false;
        }
        // SAFETY: The revocation has started, and no running queue has a work request for the MR.
        let _ = unsafe { self.destroy(shared) };
        true
    }

    /// Deregisters the MR and unmaps its memory, or waits for the thread that is doing so. Sleeps.
    ///
    /// Fails with `EIO` if the key may still be valid: the memory must then never be used again.
    /// Only the holder needs that result. The failure is logged and counted here, and `LEAKED`
    /// reports it to the holder's next call.
    ///
    /// # Safety
    ///
    /// No work request that names the MR can still run, or be posted later.
    pub(crate) unsafe fn destroy(&self, shared: &PoolShared) -> Result {
        let _guard = shared.destroy_lock.lock();
        let _no_io = NoIo::new();
        if !self.state.start_revoke().is(DESTROYED) {
            // SAFETY: `raw` is valid: the MR is not destroyed, and we hold `destroy_lock`. The
            // holder cannot change it, because `REVOKING` is set.
            trace::mr(shared.id, unsafe { self.raw.rkey() }, c"destroyed");
            // SAFETY: `REVOKING` was set above.
            let finish = |dereg_failed| unsafe { self.finish_destroy(shared, dereg_failed) };
            // SAFETY: No work request names the MR. `REVOKING` keeps the holder from using `raw`,
            // and `DESTROYED`, which is set before `destroy_lock` is released, keeps other callers
            // away.
            let _ = unsafe { dereg_or_leak(&self.raw, || finish(true)) };
            if !self.state.read().is(DESTROYED) {
                finish(false);
            }
        }
        self.check_not_leaked()
    }

    /// Sets `DESTROYED`, and unmaps or leaks the memory. Returns whether it leaked it.
    ///
    /// # Safety
    ///
    /// `REVOKING` must be set.
    unsafe fn finish_destroy(&self, shared: &PoolShared, dereg_failed: bool) -> bool {
        // Decide under the lock: the holder may see its invalidation complete, and unmap the MR.
        let guard = shared.mapping_lock.lock();
        // SAFETY: `REVOKING` is set, so `mapping_lock` gives exclusive access to `mapping`.
        let mapping = unsafe { &mut *self.mapping.get() };
        let bound = self.state.read().is(BOUND);
        // In a lazy pool, even an idle MR may have a valid remote key.
        let leak = dereg_failed && (bound || shared.lazy_remote);
        if leak {
            mapping.leak();
            // Set both at once, so that a holder that has got `EIO` can put the MR.
            self.state.finish_revoke(DESTROYED | LEAKED);
        } else {
            mapping.clear();
            self.state.finish_revoke(DESTROYED);
        }
        drop(guard);
        shared.revoked.add(u64::from(bound), Relaxed);
        shared.leaked.add(u64::from(leak), Relaxed);
        leak
    }
}

/// Allocates and destroys MRs for [`crate::pool`].
pub(crate) struct MrOps {
    /// The pool's tree node.
    pub(crate) node: Arc<Node>,
}

impl PoolOps for MrOps {
    type Item = MrEntry;
    type Private = MrPrivate;
    type Class = SizeClass;

    fn alloc(&self, class: &SizeClass, flags: Flags) -> impl PinInit<MrEntry, Error> {
        MrEntry::new(class, flags)
    }

    fn destroy(&self, entry: &MrEntry, class: &SizeClass) {
        // SAFETY: Either the MR was put back, which happens only after its last work request, or
        // the pool has stopped, which started the MR's revocation and stopped its queue.
        let _ = unsafe { entry.destroy(&class.shared) };
    }

    fn compatibility(&self, from: &SizeClass, to: &SizeClass) -> Compatibility {
        if from.reserve.is_none() && from.geometry.pages >= to.geometry.pages {
            Compatibility::AsIs
        } else {
            Compatibility::No
        }
    }

    fn callback_threads(&self) -> &'static ThreadPool {
        self.node.owner().threads().callbacks()
    }

    fn drained(&self, class: Option<&SizeClass>) {
        if let Some(node) = class.map_or(Some(&self.node), |class| class.reserve.as_ref()) {
            node.destroy_async();
        }
    }
}
