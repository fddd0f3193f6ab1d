// SPDX-License-Identifier: GPL-2.0

//! The part of an MR that the pool can reach even while the MR is out.
//!
//! Revoking an [`MrEntry`] takes up to three steps: [`MrEntry::start_revoke`], stopping the queue
//! that it returns, and [`MrEntry::destroy`]. Several threads may do that at once, while the holder
//! is still using the MR.

use super::{
    mapping::MrMapping,
    shared::{PoolShared, SizeClass},
    state::{
        MrState, MrStateGuard, StateBits, BOUND, DESTROYED, IDLE, INTEGRITY, IN_FLIGHT,
        LAZY_REMOTE, LEAKED, MAPPED, MUST_INVALIDATE, REVOKING, VALID,
    },
};
use crate::{
    mr::reg::dereg_or_leak,
    object::{Node, Resource},
    sys::{cold_path, log_err, trace, NoIo, ReadOnce},
    verbs::{QueueInner, RawMr, SgTable, Timestamp},
};
use core::cell::UnsafeCell;
use kernel::{
    alloc::Flags,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// An `ib_mr`, its state, and its mapping. Methods that take a [`PoolShared`] need the MR's own.
///
/// # Invariants
///
/// - `raw` is valid, and its domain is not released, until [`MrEntry::destroy`] deregisters it.
///   That sets `REVOKING` first, so `raw` is valid while `state` is locked.
/// - `mapping` is accessed only with `state` locked or, once `REVOKING` is set, under
///   `PoolShared::mapping_lock`.
/// - While the MR is bound and not destroyed, `queue` points to the only queue whose work requests
///   may name it, and the MR has a detached reference in that queue's `bound_mrs`. That ends only
///   with `state` locked or under `mapping_lock`.
#[repr(C)]
pub(crate) struct MrEntry {
    /// Comes first, because every pointer that C gets points to a type tag.
    pub(crate) tag: ReadOnce<u32>,
    pub(super) state: MrState,
    queue: ReadOnce<*mut QueueInner>,
    pub(super) raw: RawMr,
    pub(super) allocated: Timestamp,
    mapping: UnsafeCell<Option<KBox<MrMapping>>>,
}

// SAFETY: `mapping` is `Send`, and is accessed only with `state` locked or under `mapping_lock`,
// which never apply at the same time. All other fields are `Sync`.
unsafe impl Sync for MrEntry {}

impl MrEntry {
    pub(super) fn new(class: &SizeClass, flags: Flags) -> Result<Self> {
        let SizeClass {
            shared, geometry, ..
        } = class;
        let (domain, kind, pages) = (&shared.domain, shared.kind, geometry.pages);
        let table = || SgTable::new(&domain.adapter, pages, flags, kind.numa_node);
        let mut mapping = None;
        if shared.has_mappings {
            let mapping = mapping.insert(KBox::new(MrMapping::new(table()?), flags)?);
            if kind.integrity {
                mapping.protection = Some(KBox::new(table()?, flags)?);
            }
        }
        let raw = if kind.integrity {
            // SAFETY: The pool is released before its domain, and destroys all its MRs then.
            unsafe { RawMr::allocate_integrity(domain, geometry.mr_pages()) }?
        } else {
            // SAFETY: The pool is released before its domain, and destroys all its MRs then.
            unsafe { RawMr::allocate(domain, geometry.mr_pages(), geometry.gaps) }?
        };
        let flag = |flag, set| flag * u32::from(set);
        Ok(Self {
            tag: ReadOnce::new(0),
            state: MrState::new(
                flag(INTEGRITY, kind.integrity)
                    | flag(LAZY_REMOTE, kind.lazy_remote)
                    | flag(MUST_INVALIDATE, kind.must_invalidate),
            ),
            queue: ReadOnce::new(core::ptr::null_mut()),
            raw,
            allocated: Timestamp::now(),
            mapping: UnsafeCell::new(mapping),
        })
    }

    /// Locks an idle MR for a call that is, or is not, meant for `integrity` MRs.
    ///
    /// Fails with `ENODEV` if it is being revoked, or `EINVAL` if it is not idle or not that kind.
    #[inline(always)]
    pub(super) fn lock_idle(&self, integrity: bool) -> Result<MrStateGuard<'_>> {
        let state = self.state.read();
        if state.is(IDLE) && state.is(INTEGRITY) == integrity {
            if let Some(guard) = self.state.try_lock(state) {
                return Ok(guard);
            }
        }
        Err(self.why_not_idle(integrity))
    }

    #[cold]
    #[inline(never)]
    fn why_not_idle(&self, integrity: bool) -> Error {
        let state = self.state.read();
        if state.is(INTEGRITY) != integrity {
            return log_err!(EINVAL, "integrity MRs and plain MRs have different calls");
        }
        if state.is(REVOKING) {
            return ENODEV;
        }
        EINVAL
    }

    /// The MR's own scatterlists and pins, if it has any.
    ///
    /// # Safety
    ///
    /// The caller must have exclusive access to `mapping` while it uses the result.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub(super) unsafe fn mapping(&self) -> Option<&mut MrMapping> {
        // SAFETY: The caller has exclusive access.
        unsafe { &mut *self.mapping.get() }.as_deref_mut()
    }

    /// Undoes whatever a mapping has done before its `error`, and unlocks the MR.
    #[cold]
    #[inline(never)]
    pub(super) fn fail_map(&self, guard: MrStateGuard<'_>, error: Error) -> Error {
        // SAFETY: The state is locked, which gives exclusive access to `mapping`.
        if let Some(mapping) = unsafe { self.mapping() } {
            mapping.clear();
        }
        guard.restore();
        error
    }

    /// Goes from `old`, which is `MAPPED`, to `REGISTERING` on `queue`. Fails with `ENODEV` if the
    /// MR is being revoked, or the queue torn down.
    #[inline(always)]
    pub(super) fn bind(&self, old: StateBits, queue: &QueueInner) -> Result {
        let reference = queue.bound_mrs.enter()?;
        // The fully ordered change of phase publishes this to revocations.
        self.queue.set(core::ptr::from_ref(queue).cast_mut());
        if !self.state.bind(old) {
            cold_path();
            return Err(ENODEV);
        }
        // INVARIANT: The MR is bound, and keeps the reference.
        reference.detach();
        Ok(())
    }

    /// Whether the last binding was to a queue at this address.
    #[inline]
    pub(super) fn was_bound_to(&self, queue: usize) -> bool {
        self.queue.get().addr() == queue
    }

    /// Locks an MR whose state is `old`, if that is bound, unless a revocation has started.
    #[inline(always)]
    pub(super) fn try_lock_bound(&self, old: StateBits) -> Option<BoundGuard<'_>> {
        let guard = self.state.try_lock(old.is(BOUND).then_some(old)?)?;
        Some(BoundGuard {
            entry: self,
            guard,
            // SAFETY: The MR is bound and locked, and so not destroyed: it has its queue.
            queue: unsafe { &*self.queue.get() },
        })
    }

    /// Unmaps an MR that is `MAPPED`, and makes it idle. Fails like [`MrEntry::leave`].
    pub(super) fn cancel(&self, shared: &PoolShared) -> Result {
        let old = self.state.read();
        let Some(guard) = old.is(MAPPED).then(|| self.state.try_lock(old)).flatten() else {
            return self.leave_revoking((MAPPED, IDLE), shared, &mut |_| true);
        };
        // SAFETY: The state is locked, which gives exclusive access to `mapping`.
        unsafe { self.clear_mapping() };
        guard.unlock(IDLE);
        Ok(())
    }

    /// Takes a bound MR from a phase in `from` to `MAPPED` or, unmapping it, to `IDLE`. `last_use`
    /// is called if the MR still has its queue, and can refuse. Any context.
    ///
    /// Fails with `EINVAL` in another phase or if it refuses, or with `EIO` if the memory was
    /// leaked.
    #[inline(always)]
    pub(super) fn leave(
        &self,
        (from, to): (u32, u32),
        shared: &PoolShared,
        mut last_use: impl FnMut(&QueueInner) -> bool,
    ) -> Result {
        let old = self.state.read();
        let bound = if old.is(from) {
            self.try_lock_bound(old)
        } else {
            None
        };
        let Some(bound) = bound else {
            cold_path();
            // Only a copy gets an address, so that the usual path can inline the closure.
            return self.leave_revoking((from, to), shared, &mut { last_use });
        };
        if !last_use(bound.queue) {
            bound.restore();
            return Err(EINVAL);
        }
        bound.leave(to);
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn leave_revoking(
        &self,
        (from, to): (u32, u32),
        shared: &PoolShared,
        last_use: &mut dyn FnMut(&QueueInner) -> bool,
    ) -> Result {
        let _guard = shared.mapping_lock.lock();
        self.check_not_leaked()?;
        let old = self.state.read();
        if !old.is(from) || !old.is(REVOKING) {
            return Err(EINVAL);
        }
        // SAFETY: The MR has its queue, and under `mapping_lock` nobody else can change that.
        let queue = old.holds_queue().then(|| unsafe { &*self.queue.get() });
        if !queue.is_none_or(last_use) {
            return Err(EINVAL);
        }
        if to == IDLE {
            // SAFETY: `REVOKING` is set, so `mapping_lock` gives exclusive access to `mapping`.
            unsafe { self.clear_mapping() };
        }
        self.state.set_phase(from, to);
        if let Some(queue) = queue {
            // SAFETY: The MR had this reference, and is no longer bound.
            drop(unsafe { queue.bound_mrs.reattach() });
        }
        Ok(())
    }

    /// Unmaps the memory, if ibal has DMA-mapped it.
    ///
    /// # Safety
    ///
    /// The caller must have exclusive access to `mapping`.
    #[inline(always)]
    unsafe fn clear_mapping(&self) {
        // SAFETY: The caller has exclusive access.
        if let Some(mapping) = unsafe { self.mapping() }.filter(|it| it.data.has_pages()) {
            mapping.clear();
        }
    }

    /// The holder reuses its memory after this. If another thread has destroyed the MR, the acquire
    /// orders that after the unmap in [`MrEntry::finish_destroy`].
    pub(super) fn check_not_leaked(&self) -> Result {
        if self.state.read_acquire().is(LEAKED) {
            return Err(EIO);
        }
        Ok(())
    }

    /// Starts a revocation. Returns the old state, and the MR's queue unless that has stopped.
    /// Sleeps.
    fn start_revoke_and_find_queue(&self, shared: &PoolShared) -> (StateBits, Option<Arc<Node>>) {
        let old = self.state.start_revoke();
        if !old.holds_queue() {
            return (old, None);
        }
        let guard = shared.mapping_lock.lock();
        // SAFETY: `REVOKING` is set, so under `mapping_lock` an MR that has its queue keeps it.
        let node = || unsafe { &*self.queue.get() }.node().clone();
        let queue = self.state.read().holds_queue().then(node);
        drop(guard);
        (old, queue.filter(|queue| !queue.has_stopped()))
    }

    /// Prevents new work requests for the MR. Returns the queue that may still have one, and so
    /// must be stopped before the MR is destroyed. Sleeps.
    pub(crate) fn start_revoke(&self, shared: &PoolShared) -> Option<Arc<Node>> {
        let (old, queue) = self.start_revoke_and_find_queue(shared);
        queue.filter(|_| old.is(IN_FLIGHT))
    }

    /// Starts a revocation. Returns whether the MR is `VALID` on a queue that is being torn down,
    /// but has not stopped yet, so that destroying it should wait. Sleeps.
    pub(crate) fn start_revoke_must_wait(&self, shared: &PoolShared) -> bool {
        let (old, queue) = self.start_revoke_and_find_queue(shared);
        old.is(VALID) && queue.is_some_and(|queue| !queue.is_live())
    }

    /// Starts a revocation if the MR is bound to the queue at this address. Returns whether it did.
    /// Sleeps.
    pub(crate) fn start_revoke_if_bound_to(&self, queue: usize) -> bool {
        self.state
            .start_revoke_if_bound(|| self.was_bound_to(queue))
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
        let mapping = unsafe { self.mapping() };
        let bound = self.state.read().holds_queue();
        // In a lazy pool, even an idle MR may have a valid remote key.
        let leak = dereg_failed && (bound || shared.kind.lazy_remote);
        match mapping {
            Some(mapping) if leak => mapping.leak(),
            Some(mapping) => mapping.clear(),
            None => {}
        }
        // Set both at once, so that a holder that has got `EIO` can put the MR.
        self.state
            .finish_revoke(DESTROYED | if leak { LEAKED } else { 0 });
        if bound {
            // SAFETY: The MR had its queue, and this reference, until it was destroyed just now.
            drop(unsafe { (*self.queue.get()).bound_mrs.reattach() });
        }
        drop(guard);
        shared.revoked.add(u64::from(bound), Relaxed);
        shared.leaked.add(u64::from(leak), Relaxed);
        leak
    }
}

/// A bound MR that is locked, and its queue. Dropping it does not unlock.
#[must_use]
pub(super) struct BoundGuard<'a> {
    entry: &'a MrEntry,
    guard: MrStateGuard<'a>,
    /// Valid only while the MR is locked, which `'a` may outlast.
    queue: &'a QueueInner,
}

impl BoundGuard<'_> {
    #[inline]
    pub(super) fn queue(&self) -> &QueueInner {
        self.queue
    }

    /// Unlocks, and changes nothing.
    #[inline]
    pub(super) fn restore(self) {
        self.guard.restore();
    }

    /// Ends the binding, and unlocks in the phase `MAPPED` or, having unmapped the MR, `IDLE`.
    #[inline(always)]
    pub(super) fn leave(self, to: u32) {
        if to == IDLE {
            // SAFETY: The state is locked, which gives exclusive access to `mapping`.
            unsafe { self.entry.clear_mapping() };
        }
        self.guard.unlock(to);
        // SAFETY: The MR had this reference, and is no longer bound.
        drop(unsafe { self.queue.bound_mrs.reattach() });
    }
}
