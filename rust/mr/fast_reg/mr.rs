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
mod revoke_queue;
pub(super) mod state;

pub(super) use entry::{MrOps, PoolShared, SizeClass};

use crate::{
    mr::{
        access::Permissions,
        cursor::{Cursor, MrGeometry},
    },
    object::Resource,
    pool::EntryGuard,
    sys::{log_err, trace, Callback, ReadOnce},
    verbs::{BadWrs, ExpectedWc, MrKeys, QueueInner, SendWr, Sge},
};
use entry::MrEntry;
use history::KeyHistory;
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use mapping::MrMapping;
use state::{
    StateBits, BOUND, DESTROYED, IDLE, INVALIDATING, MAPPED, REGISTERING, REVOKING, VALID,
};

/// The part of an MR that only its holder accesses. It persists from one I/O to the next.
pub(crate) struct MrPrivate {
    /// The next MR of the same I/O.
    pub(super) next: Option<Mr>,
    /// This field and the next three describe the last mapping.
    address: u64,
    len: u32,
    keys: MrKeys,
    permissions: Permissions,
    history: KeyHistory,
    /// The low byte of a key that is still valid, because its invalidation was deferred.
    deferred: Option<u8>,
    /// That key has remote access, which only a `lazy_remote` pool allows.
    deferred_remote: bool,
    /// The current binding has been in the phase `VALID`.
    was_valid: ReadOnce<bool>,
    /// In the first MR of a chain on a lent queue: identifies the completion of its invalidations.
    pub(super) expected_wc: ExpectedWc,
    /// In the first MR of a chain that is revoked asynchronously: the callback, and the list link.
    pub(super) revoke_done: Option<Callback>,
    revoke_next: Option<Mr>,
}

impl Default for MrPrivate {
    fn default() -> Self {
        Self {
            next: None,
            address: 0,
            len: 0,
            keys: MrKeys::default(),
            permissions: Permissions::LOCAL_READ,
            history: KeyHistory::default(),
            deferred: None,
            deferred_remote: false,
            was_valid: ReadOnce::new(false),
            expected_wc: ExpectedWc::default(),
            revoke_done: None,
            revoke_next: None,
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

    #[inline]
    fn trace(&self, state: &CStr) {
        trace::mr(self.shared().id, self.rkey(), state);
    }

    #[inline]
    pub(crate) fn next(&self) -> Option<&Mr> {
        self.private().next.as_ref()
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
    pub(crate) fn rkey(&self) -> u32 {
        self.private().keys.rkey
    }

    #[inline]
    pub(crate) fn permissions(&self) -> Permissions {
        self.private().permissions
    }

    /// Maps as much from the front of `cursor` as this idle MR can hold, under a new key. Without
    /// an `address`, the mapping also gets a new I/O address.
    ///
    /// # Safety
    ///
    /// The memory must stay allocated, with no reference to it, until the MR has been unmapped or
    /// destroyed without an error.
    #[inline]
    pub(super) unsafe fn map(
        &mut self,
        cursor: &mut Cursor<'_>,
        permissions: Permissions,
        address: Option<u64>,
    ) -> Result {
        self.map_with(false, permissions, |entry, mapping, geometry, sequence| {
            // SAFETY: `map_with` has locked the idle MR, and the memory outlives the mapping.
            let mapped = unsafe { mapping.map_sg(&entry.raw, geometry, cursor, permissions) };
            let (len, offset) = mapped?;
            // Keys repeat after 256 mappings, but this address only after 2^32.
            let address = address.unwrap_or((u64::from(sequence) << 32) | u64::from(offset));
            let aligned =
                geometry.gaps || address as u32 & geometry.page_size.wrapping_sub(1) == offset;
            if !aligned || address.checked_add(len.into()).is_none() {
                let why = "wraps, or is not as far into its page as the memory is";
                return Err(log_err!(EINVAL, "the I/O address {address:#x} {}", why));
            }
            Ok((address, len))
        })
    }

    /// Locks an idle MR, calls `map`, and sets the next key. `map` gets the mapping's sequence
    /// number, and returns its I/O address and length.
    #[inline]
    fn map_with(
        &mut self,
        integrity: bool,
        permissions: Permissions,
        map: impl FnOnce(&MrEntry, &mut MrMapping, MrGeometry, u32) -> Result<(u64, u32)>,
    ) -> Result {
        let (entry, private, class) = self.0.parts();
        let guard = entry.lock_idle(&class.shared, integrity)?;
        // SAFETY: The MR is locked, so it is allocated and ours alone.
        let rkey = || unsafe { entry.raw.rkey() };
        let mut sequence = private.history.next_sequence(rkey);
        // After 255 cancelled mappings, the next key would be the one that is still valid.
        if private.deferred == Some(sequence as u8) {
            sequence = private.history.next_sequence(rkey);
        }
        // SAFETY: The state is locked, which gives exclusive access to `mapping`.
        let mapping = unsafe { &mut *entry.mapping.get() };
        match map(entry, mapping, class.geometry, sequence) {
            Ok(mapped) => (private.address, private.len) = mapped,
            Err(error) => {
                mapping.clear();
                guard.unlock(IDLE);
                return Err(error);
            }
        }
        // SAFETY: The MR is locked, so it is allocated and ours alone. No work request names an idle
        // MR.
        private.keys = unsafe { entry.raw.set_iova_and_key(private.address, sequence as u8) };
        private.permissions = permissions;
        guard.unlock(MAPPED);
        self.trace(c"mapped");
        Ok(())
    }

    /// Undoes [`Mr::map`]. Fails with `EINVAL` unless the phase is `MAPPED`.
    #[inline]
    pub(super) fn cancel(&self) -> Result {
        self.entry().unmap(MAPPED, self.shared())?;
        self.trace(c"idle");
        Ok(())
    }

    /// Binds a mapped MR to the queue that will get its work requests. Fails with `EINVAL`, or with
    /// `ENODEV` if the MR is being revoked.
    #[inline]
    pub(super) fn bind(&mut self, queue: &QueueInner) -> Result {
        if !self.shared().has_domain_of(queue) {
            return Err(log_err!(EINVAL, "an MR's queue is of another domain"));
        }
        if self.shared().integrity && queue.ibal_qp().is_ok_and(|qp| !qp.integrity) {
            return Err(log_err!(EINVAL, "the queue is not for integrity MRs"));
        }
        if !self.state().is(MAPPED) {
            return Err(EINVAL);
        }
        let (entry, private, _) = self.0.parts();
        // The fully ordered change of phase publishes this to revocations.
        entry.queue.store(queue.node().id(), Relaxed);
        private.was_valid.set(false);
        private.expected_wc.qp = queue.qp_address();
        private.history.start_binding();
        if private.permissions.is_remote() {
            private
                .history
                .bind_remote(entry.allocated, &queue.recv_order);
        }
        if !entry.state.bind() {
            return Err(ENODEV);
        }
        self.trace(c"registering");
        Ok(())
    }

    /// Undoes [`Mr::bind`]. None of the MR's work requests may have been posted.
    pub(super) fn unbind(&self) {
        if self.entry().state.set_phase(REGISTERING, MAPPED) {
            self.trace(c"mapped");
        }
    }

    #[inline]
    fn deferred_rkey(&self) -> Option<u32> {
        let low_byte = self.private().deferred?;
        Some((self.rkey() & !0xff) | u32::from(low_byte))
    }

    /// The number of work requests from [`Mr::push_reg_wrs`].
    #[inline]
    pub(crate) fn reg_wr_count(&self) -> u32 {
        1 + u32::from(self.private().deferred.is_some())
    }

    /// Passes `push` the deferred invalidation, if there is one, and then the registration.
    #[inline]
    pub(crate) fn push_reg_wrs(&self, push: &mut impl FnMut(SendWr)) {
        if let Some(rkey) = self.deferred_rkey() {
            push(SendWr::invalidate(rkey));
        }
        let (keys, access) = (self.private().keys, self.permissions().flags());
        push(if self.shared().integrity {
            self.entry().raw.register_integrity(keys, access)
        } else {
            self.entry().raw.register(keys, access)
        });
    }

    /// # Safety
    ///
    /// The registration must have succeeded. No work request that names the MR may be outstanding
    /// or be posted later, other than its invalidation.
    pub(super) unsafe fn set_registered(&self) {
        // The MR is idle already if the peer has invalidated its key.
        if self.entry().state.set_phase(REGISTERING, VALID) {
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
        self.entry().queue.load(Relaxed) == queue.node().id()
            && self.permissions().is_remote()
            && self.rkey() == rkey
    }

    /// Makes the MR idle, if the remote invalidation is certain to be for this registration.
    ///
    /// # Safety
    ///
    /// The MR must be bound, and meet the requirements of [`KeyHistory::remote_invalidated`].
    #[inline]
    pub(super) unsafe fn remote_invalidated(&mut self, queue: &Arc<QueueInner>) -> Result {
        // siw checks neither the key's low byte nor that it is valid, so a peer that guesses the
        // key could have invalidated it ahead of its registration.
        if self.shared().domain.adapter.is_iwarp() {
            return Ok(());
        }
        // SAFETY: The MR is bound to `queue` with remote access, a message there has invalidated
        // its key, and no local invalidation is posted.
        if !unsafe { self.private_mut().history.remote_invalidated(queue) } {
            return Ok(());
        }
        // SAFETY: The invalidation is trusted, so the registration has run and the key is invalid.
        unsafe { self.complete(false) }
    }

    /// Whether the key may stay valid until the MR's next registration.
    #[inline]
    pub(super) fn may_defer(&self) -> bool {
        let shared = self.shared();
        !shared.integrity && (shared.lazy_remote || !self.permissions().is_remote())
    }

    pub(super) fn needs_invalidate(&self) -> bool {
        self.state().is(BOUND) && !self.may_defer()
    }

    /// Call this before posting the invalidation. Fails with `ENODEV` if the MR is being revoked.
    #[inline]
    pub(super) fn start_invalidate(&self) -> Result {
        if !self.entry().state.start_invalidate() {
            return Err(ENODEV);
        }
        self.trace(c"invalidating");
        Ok(())
    }

    /// Undoes [`Mr::start_invalidate`]. The invalidation must not have been posted.
    pub(super) fn cancel_invalidate(&self) {
        let (phase, name) = if self.private().was_valid.get() {
            (VALID, c"valid")
        } else {
            (REGISTERING, c"registering")
        };
        if self.entry().state.set_phase(INVALIDATING, phase) {
            self.trace(name);
        }
    }

    /// Unmaps a bound MR and makes it idle. With `defer`, its next registration invalidates the
    /// key.
    ///
    /// # Safety
    ///
    /// All work requests that name the MR must have succeeded. The key must be invalid, unless
    /// `defer` is set and either the key has no remote access or the pool is `lazy_remote`.
    #[inline]
    pub(super) unsafe fn complete(&mut self, defer: bool) -> Result {
        let (entry, private, class) = self.0.parts();
        entry.unmap(BOUND, &class.shared)?;
        // SAFETY: The registration has run. The caller knows that any local invalidation has
        // succeeded, so it has handled that completion.
        unsafe { private.history.complete(!defer) };
        private.deferred = defer.then_some(private.keys.rkey as u8);
        private.deferred_remote = defer && private.permissions.is_remote();
        self.trace(c"idle");
        Ok(())
    }

    /// Returns an idle or destroyed MR to the pool, which replaces it if it was revoked.
    #[inline]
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
        !state.is(DESTROYED) && (state.is(BOUND) || self.private().deferred_remote)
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
