// SPDX-License-Identifier: GPL-2.0

//! One MR that is out of the pool, and the steps that its holder takes.
//!
//! An [`Mr`] owns a pool entry, which has two parts. [`MrPrivate`] is the holder's alone, and needs
//! no lock. [`MrEntry`] is also reached by revocations from other threads, and its [`state`] word
//! decides every race with them. That module has a picture of the steps.
//!
//! A key without remote access is not invalidated at the end of its I/O. The `IB_WR_LOCAL_INV` is
//! *deferred*: it is posted ahead of the MR's next `IB_WR_REG_MR`, which saves a completion. The
//! page list changes while that key is valid, as in `rdma_rw`, but no work request uses the key.
//!
//! An MR is *bound* from when it is assigned to a queue until its I/O is over. That has nothing to
//! do with memory windows.

mod entry;
mod history;
mod integrity;
mod mapping;
mod private;
mod revoke_queue;
mod shared;
pub(super) mod state;

pub(super) use entry::MrEntry;
pub(crate) use private::MrDesc;
pub(super) use shared::{MrKind, PoolShared, SizeClass};

use crate::{
    mr::{access::Permissions, cursor::Cursor},
    object::Node,
    pool::{entry_bytes, Compatibility, EntryGuard, PoolOps},
    sys::{log_err, trace, ThreadPool},
    verbs::{BadWrs, QueueInner, RawMr, SendWr, Sge, Source, WorkCompletion},
};
use history::KeyHistory;
use kernel::{alloc::Flags, prelude::*, sync::Arc};
use mapping::{map_dma_list, map_part, MrMapping};
use private::{Deferred, IoAddress, MrPrivate};
use state::{
    StateBits, BOUND, DESTROYED, IDLE, INTEGRITY, INVALIDATING, LAZY_REMOTE, MAPPED,
    MUST_INVALIDATE, REGISTERING, REVOKING, VALID,
};

// One more byte would take each MR from the 192-byte slab to the 256-byte one.
static_assert!(entry_bytes::<MrOps>() <= 192);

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

    fn init_private(entry: &MrEntry, private: &mut MrPrivate) {
        // SAFETY: The MR is new, so it is allocated and nobody changes its keys.
        private.history = KeyHistory::new(unsafe { entry.raw.rkey() });
        // SAFETY: The MR is new, so it is allocated.
        private.id = unsafe { entry.raw.restrack_id() };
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

/// An MR that is out. Drop it only if [`Mr::is_single_and_idle`]; otherwise put or revoke it.
#[repr(transparent)]
pub(crate) struct Mr(pub(crate) EntryGuard<MrOps>);

impl Mr {
    #[inline]
    pub(crate) fn entry(&self) -> &MrEntry {
        self.0.item()
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<PoolShared> {
        &self.0.free_list().class().shared
    }

    #[inline]
    pub(super) fn private(&self) -> &MrPrivate {
        self.0.private()
    }

    #[inline]
    pub(super) fn private_mut(&mut self) -> &mut MrPrivate {
        self.0.parts().1
    }

    #[inline]
    pub(super) fn state(&self) -> StateBits {
        self.entry().state.read()
    }

    #[inline(always)]
    fn trace(&self, state: &CStr) {
        if trace::mr_enabled() {
            trace::mr(self.shared().id, self.rkey(), state);
        }
    }

    #[inline]
    pub(crate) fn next(&self) -> Option<&Mr> {
        self.private().next.as_ref()
    }

    #[inline]
    pub(super) fn is_integrity(&self) -> bool {
        self.state().is(INTEGRITY)
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.state().is(IDLE)
    }

    /// Whether dropping this MR is all that it takes to put its chain back.
    #[inline]
    pub(crate) fn is_single_and_idle(&self) -> bool {
        self.next().is_none() && !self.state().is(MAPPED | BOUND | REVOKING)
    }

    /// The I/O address, length and lkey of the last mapping.
    #[inline]
    pub(crate) fn sge(&self) -> Sge {
        Sge {
            address: self.private().address,
            len: self.private().len,
            lkey: self.private().keys.lkey,
        }
    }

    #[inline]
    pub(crate) fn desc(&self) -> MrDesc {
        self.private().desc()
    }

    #[inline]
    pub(crate) fn rkey(&self) -> u32 {
        self.private().keys.rkey
    }

    #[inline]
    pub(crate) fn permissions(&self) -> Permissions {
        self.private().permissions
    }

    /// A shortcut for [`Mr::map`], which maps all of a `range` of `source` into this idle MR.
    /// `E2BIG` means that the caller has to use [`Mr::map`], which also diagnoses a bad range.
    ///
    /// # Safety
    ///
    /// The memory must meet the requirement of [`Mr::map`].
    #[inline(always)]
    pub(crate) unsafe fn map_whole(
        &mut self,
        source: &Source<'_>,
        range: (usize, Option<usize>),
        permissions: Permissions,
        address: Option<u64>,
    ) -> Result<u32> {
        let (entry, private, class) = self.0.parts();
        let (guard, geometry) = (entry.lock_idle(false)?, &class.geometry);
        private.permissions = permissions;
        // SAFETY: The state is locked, which gives exclusive access to `mapping`.
        let extent = match (source.dma_list(), unsafe { entry.mapping() }) {
            // A pool for DMA-mapped lists relies on them as `ib_map_mr_sg()` does.
            (Some(list), mapping)
                if range.0 == 0 && (mapping.is_none() || list.is_well_formed()) =>
            {
                // SAFETY: The MR is idle and locked.
                unsafe { map_dma_list(&entry.raw, geometry, list, range.1, address.is_none()) }
            }
            // SAFETY: The MR is idle and locked, and the memory outlives the mapping.
            (None, Some(mapping)) if !class.shared.kind.dma_mapped => unsafe {
                mapping.map_whole(
                    &entry.raw,
                    geometry,
                    source,
                    range,
                    permissions,
                    address.is_none(),
                )
            },
            _ => Err(E2BIG),
        };
        let mapped = extent.and_then(
            #[inline(always)]
            |extent| Ok((IoAddress::new(address, extent, class)?, extent.len)),
        );
        private.end_map(entry, guard, mapped)?;
        self.trace(c"mapped");
        Ok(self.private().len)
    }

    /// Maps as much from the front of `cursor` as this idle MR can hold, under a new key. Without
    /// an `address`, the mapping also gets a new I/O address.
    ///
    /// # Safety
    ///
    /// The memory must stay allocated, with no reference to it, until the MR has been unmapped or
    /// destroyed without an error.
    pub(super) unsafe fn map(
        &mut self,
        cursor: &mut Cursor<'_>,
        permissions: Permissions,
        address: Option<u64>,
    ) -> Result<u32> {
        self.map_with(false, permissions, |raw, mapping, class| {
            let (shared, dma_mapped) = (&class.shared, cursor.is_mapped());
            if shared.kind.dma_mapped && !dma_mapped {
                return Err(log_err!(EINVAL, "the pool is only for DMA-mapped lists"));
            }
            let pins = cursor.pins().cloned();
            let mut map = |table: &mut _| {
                // SAFETY: `map_with` has locked the idle MR. Unless the memory is DMA-mapped, the
                // table is the MR's own, and the memory outlives the mapping.
                let extent = unsafe { map_part(raw, class.geometry, table, cursor, permissions) };
                // The driver has copied the addresses.
                if dma_mapped {
                    table.clear();
                }
                extent
            };
            let extent = match mapping {
                Some(mapping) => {
                    mapping.pins = pins;
                    map(&mut mapping.data)
                }
                None => map((*shared.spare_table.lock()).as_mut().ok_or(EINVAL)?),
            }?;
            Ok((IoAddress::new(address, extent, class)?, extent.len))
        })
    }

    /// Locks an idle MR, calls `map`, and sets the next key. `map` returns the I/O address, and the
    /// length, which this passes on.
    fn map_with(
        &mut self,
        integrity: bool,
        permissions: Permissions,
        map: impl FnOnce(&RawMr, Option<&mut MrMapping>, &SizeClass) -> Result<(IoAddress, u32)>,
    ) -> Result<u32> {
        let (entry, private, class) = self.0.parts();
        let guard = entry.lock_idle(integrity)?;
        private.permissions = permissions;
        // SAFETY: The state is locked, which gives exclusive access to `mapping`.
        let mapped = map(&entry.raw, unsafe { entry.mapping() }, class);
        private.end_map(entry, guard, mapped)?;
        self.trace(c"mapped");
        Ok(self.private().len)
    }

    /// Undoes [`Mr::map`]. Fails with `EINVAL` unless the phase is `MAPPED`.
    pub(super) fn cancel(&self) -> Result {
        self.entry().cancel(self.shared())?;
        self.trace(c"idle");
        Ok(())
    }

    /// Binds a mapped MR to the queue that will get its work requests. Fails with `EINVAL`, or with
    /// `ENODEV` if the MR is being revoked or the queue torn down.
    pub(super) fn bind(&mut self, queue: &QueueInner) -> Result {
        let state = self.state();
        if !self.shared().has_domain_of(queue) {
            return Err(log_err!(EINVAL, "an MR's queue is of another domain"));
        }
        if state.is(INTEGRITY) && queue.ibal_qp().is_ok_and(|qp| !qp.integrity) {
            return Err(log_err!(EINVAL, "the queue is not for integrity MRs"));
        }
        if !state.is(MAPPED) {
            return Err(EINVAL);
        }
        self.bind_checked(state, queue)?;
        self.trace(c"registering");
        Ok(())
    }

    /// [`Mr::bind`] for an MR that is not an integrity MR, and suits `queue`. Returns `None`, having
    /// done nothing, in any other case and while MRs are traced.
    #[inline(always)]
    pub(super) fn try_bind(&mut self, queue: &QueueInner) -> Option<Result> {
        let state = self.state();
        let plain = state.is(MAPPED) && !state.is(INTEGRITY);
        if !plain || !self.shared().has_domain_of(queue) || trace::mr_enabled() {
            return None;
        }
        Some(self.bind_checked(state, queue))
    }

    /// [`Mr::try_bind`] for an MR whose only work request is the registration that this returns.
    #[inline(always)]
    pub(crate) fn try_register(&mut self, queue: &QueueInner) -> Option<Result<SendWr>> {
        if self.reg_wr_count() != 1 {
            return None;
        }
        if let Err(error) = self.try_bind(queue)? {
            return Some(Err(error));
        }
        let (keys, access) = (self.private().keys, self.permissions().flags());
        Some(Ok(self.entry().raw.register(keys, access)))
    }

    /// The MR's `state` is `MAPPED`, and it suits `queue`.
    #[inline(always)]
    fn bind_checked(&mut self, state: StateBits, queue: &QueueInner) -> Result {
        let (entry, private, _) = self.0.parts();
        private.was_valid.set(false);
        private.history.bind(&queue.recv_order);
        entry.bind(state, queue)
    }

    /// Undoes [`Mr::bind`]. None of the MR's work requests may have been posted.
    pub(super) fn unbind(&self) {
        let phases = (REGISTERING, MAPPED);
        if self.entry().leave(phases, self.shared(), |_| true).is_ok() {
            self.trace(c"mapped");
        }
    }

    #[inline]
    fn deferred_rkey(&self) -> Option<u32> {
        let low_byte = self.private().deferred.low_byte()?;
        Some((self.rkey() & !0xff) | u32::from(low_byte))
    }

    /// The number of work requests from [`Mr::push_reg_wrs`].
    #[inline]
    pub(crate) fn reg_wr_count(&self) -> u32 {
        1 + u32::from(self.private().deferred.low_byte().is_some())
    }

    /// Passes `push` the deferred invalidation, if there is one, and then the registration.
    #[inline(always)]
    pub(crate) fn push_reg_wrs(&self, push: &mut impl FnMut(SendWr)) {
        if let Some(rkey) = self.deferred_rkey() {
            push(SendWr::invalidate(rkey));
        }
        let (keys, access) = (self.private().keys, self.permissions().flags());
        push(if self.state().is(INTEGRITY) {
            self.entry().raw.register_integrity(keys, access)
        } else {
            self.entry().raw.register(keys, access)
        });
    }

    /// # Safety
    ///
    /// The registration must have succeeded. No work request that names the MR may be outstanding
    /// or be posted later, other than its invalidation.
    #[inline(always)]
    pub(super) unsafe fn set_registered(&self) {
        // The MR is idle already if the peer has invalidated its key.
        if self.entry().state.set_phase(REGISTERING, VALID).is_some() {
            self.private().was_valid.set(true);
            self.trace(c"valid");
        }
    }

    /// Undoes the steps whose work requests are among `unposted`.
    pub(super) fn post_failed(&self, unposted: BadWrs<'_>) {
        let invalidates = |rkey| unposted.invalidates(rkey);
        if invalidates(self.rkey()) {
            self.cancel_invalidate();
        }
        // If only the deferred invalidation was posted, the device's state is unknown: stay bound.
        if unposted.registers(self.entry().raw.as_raw())
            && self.deferred_rkey().is_none_or(invalidates)
        {
            self.unbind();
        }
    }

    /// Whether the last binding was to `queue`, and gave a peer access through `rkey`.
    #[inline]
    pub(super) fn has_rkey_on(&self, queue: &QueueInner, rkey: u32) -> bool {
        self.entry().was_bound_to(queue.address())
            && self.permissions().is_remote()
            && self.rkey() == rkey
    }

    /// Makes the MR idle, if the remote invalidation is certain to be for this registration.
    ///
    /// # Safety
    ///
    /// The MR must be bound, and meet the requirements of [`KeyHistory::remote_invalidated`].
    #[inline]
    pub(super) unsafe fn remote_invalidated(&mut self, queue: &QueueInner) -> Result {
        // siw checks neither the key's low byte nor that it is valid, so a peer that guesses the
        // key could have invalidated it ahead of its registration.
        if queue.domain.adapter.is_iwarp() || self.state().is(MUST_INVALIDATE) {
            return Ok(());
        }
        // A destroyed MR needs no evidence, and its queue may have been freed, and the address
        // reused for `queue`.
        let destroyed = self.state().is(DESTROYED);
        let (entry, MrPrivate { history, .. }, _) = self.0.parts();
        // SAFETY: The MR is bound to `queue` with remote access, a message there has invalidated
        // its key, and no local invalidation is posted.
        if !destroyed && !unsafe { history.remote_invalidated(entry.allocated, &queue.recv_order) }
        {
            return Ok(());
        }
        // SAFETY: The MR is destroyed, or the invalidation is trusted: the registration has run,
        // and the key is invalid.
        unsafe { self.complete(false, None) }
    }

    /// Whether the key may stay valid until the MR's next registration.
    #[inline]
    pub(super) fn may_defer(&self, state: StateBits) -> bool {
        !state.is(INTEGRITY | MUST_INVALIDATE)
            && (state.is(LAZY_REMOTE) || !self.permissions().is_remote())
    }

    #[inline]
    pub(super) fn needs_invalidate(&self) -> bool {
        let state = self.state();
        state.is(BOUND) && !self.may_defer(state)
    }

    /// Call this before posting the invalidation. Fails with `ENODEV` if the MR is being revoked.
    #[inline(always)]
    pub(super) fn start_invalidate(&self) -> Result {
        if !self.entry().state.start_invalidate(self.state()) {
            return Err(ENODEV);
        }
        self.trace(c"invalidating");
        Ok(())
    }

    /// [`Mr::start_invalidate`] for the only MR of a ULP's set, if it needs the invalidation that
    /// this returns. Returns `None`, having done nothing, in any other case and while MRs are
    /// traced.
    #[inline(always)]
    pub(crate) fn try_invalidate(&mut self, cqe: usize) -> Option<SendWr> {
        let state = self.state();
        if self.may_defer(state)
            || trace::mr_enabled()
            || !self.entry().state.start_invalidate(state)
        {
            return None;
        }
        self.private_mut().set_expected_cqe(cqe);
        Some(SendWr::invalidate(self.rkey()).fenced(self.permissions().writes()))
    }

    /// Undoes [`Mr::start_invalidate`]. The invalidation must not have been posted.
    pub(super) fn cancel_invalidate(&self) {
        let (phase, name) = if self.private().was_valid.get() {
            (VALID, c"valid")
        } else {
            (REGISTERING, c"registering")
        };
        if self.entry().state.set_phase(INVALIDATING, phase).is_some() {
            self.trace(name);
        }
    }

    /// Unmaps a bound MR and makes it idle. With `defer`, its next registration invalidates the
    /// key. Fails with `EINVAL` if `wc` is given, and is from another QP than the MR's.
    ///
    /// # Safety
    ///
    /// All work requests that name the MR must have succeeded. The key must be invalid, unless
    /// `defer` is set and either the key has no remote access or the pool is `lazy_remote`.
    #[inline(always)]
    pub(super) unsafe fn complete(&mut self, defer: bool, wc: Option<&WorkCompletion>) -> Result {
        let (entry, private, class) = self.0.parts();
        entry.leave(
            (BOUND, IDLE),
            &class.shared,
            #[inline(always)]
            move |queue| {
                // SAFETY: The work requests have succeeded, and the key is invalid unless `defer`
                // is set.
                unsafe { private.end_binding(queue, defer, wc) }
            },
        )?;
        self.trace(c"idle");
        Ok(())
    }

    /// [`Mr::complete`] for the only MR of a ULP's set, if `wc` is the successful completion of its
    /// invalidation. Returns `false`, having done nothing, in any other case, and if the key's
    /// history or a trace needs more.
    ///
    /// # Safety
    ///
    /// `wc` must come from the device.
    #[inline(always)]
    pub(crate) unsafe fn try_complete(&mut self, wc: &WorkCompletion) -> bool {
        let (entry, private, _) = self.0.parts();
        let state = entry.state.read();
        if !state.is(INVALIDATING) || !wc.is_invalidation(private.expected_cqe()) {
            return false;
        }
        if private.history.has_work() || trace::mr_enabled() {
            return false;
        }
        let Some(bound) = entry.try_lock_bound(state) else {
            return false;
        };
        if !bound.queue().is_source_of(wc) {
            bound.restore();
            return false;
        }
        private.deferred = Deferred::None;
        bound.leave(IDLE);
        true
    }

    /// Returns an idle or destroyed MR to the pool, which replaces it if it was revoked.
    #[inline(always)]
    pub(super) fn put(self) {
        if self.state().is(REVOKING) {
            self.0.discard();
        }
    }

    /// Like [`Mr::put`], but also for a mapped MR. Fails with `EIO` if the memory was leaked.
    #[inline]
    pub(super) fn cancel_and_put(self) -> Result {
        let result = if self.state().is(MAPPED) {
            self.cancel()
        } else {
            self.entry().check_not_leaked()
        };
        self.put();
        result
    }

    /// Whether revoking the MR means destroying it: it is bound, or has a deferred remote key.
    pub(super) fn needs_destroy(&self) -> bool {
        let state = self.state();
        let deferred_remote = matches!(self.private().deferred, Deferred::Remote(_));
        !state.is(DESTROYED) && (state.is(BOUND) || deferred_remote)
    }

    /// Destroys the MR, in any phase, and has the pool replace it. Sleeps.
    ///
    /// Fails with `EIO` if the key may still be valid: the memory must then never be used again.
    ///
    /// # Safety
    ///
    /// No work request that names the MR can still run, or be posted later.
    pub(super) unsafe fn destroy(self) -> Result {
        // SAFETY: No work request that names the MR can still run, or be posted later.
        let result = unsafe { self.entry().destroy(self.shared()) };
        self.0.discard();
        result
    }

    /// Gives up an MR in any phase, and first stops its queue if that may have a work request for
    /// it. Sleeps only if [`Mr::needs_destroy`]. Fails like [`Mr::destroy`].
    pub(super) fn revoke(self) -> Result {
        if !self.needs_destroy() {
            return self.cancel_and_put();
        }
        if let Some(queue) = self.entry().start_revoke(self.shared()) {
            queue.stop();
        }
        // SAFETY: The revocation has started, and no running queue has a work request for the MR.
        unsafe { self.destroy() }
    }
}

#[cold]
pub(super) fn too_few_mrs() -> Error {
    log_err!(
        E2BIG,
        "memory is too long, or has too many gaps, for the MRs that are to map it"
    )
}
