// SPDX-License-Identifier: GPL-2.0

//! What the holder of one MR can do with it. Both languages' calls are made of these steps.

mod backlog;
mod entry;
mod history;
mod integrity;
mod mapping;
pub(super) mod state;

pub(super) use entry::{Features, MrOps, PoolShared, SizeClass};

use crate::{
    mr::{access::Permissions, cursor::Cursor},
    object::Resource,
    pool::EntryGuard,
    sys::{log::log_err, read_once::ReadOnce, trace},
    verbs::{
        mr::MrKeys,
        queue::QueueInner,
        wr::{ExpectedWc, Remote, SendWr, Sge},
    },
};
use backlog::Revocation;
use entry::MrEntry;
use history::KeyHistory;
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use mapping::MrMapping;
use state::{
    Claim, BOUND, DEAD, IDLE, INVALIDATING, MAPPED, REGISTERING, SEIZED, UNREACHABLE, VALID,
};

/// The part of an MR that only its holder sees.
pub(crate) struct Registration {
    /// The rest of the set that the MR is in.
    next: Option<Mr>,
    pub(crate) address: u64,
    pub(crate) len: u32,
    pub(crate) keys: MrKeys,
    permissions: Permissions,
    history: KeyHistory,
    /// The low byte of an earlier registration's key, which the device holds until the next one.
    deferred: Option<u8>,
    /// That key has remote rights.
    deferred_remote: bool,
    /// This binding has been in the phase `VALID`.
    pub(super) was_valid: ReadOnce<bool>,
    /// In the first MR of a set on a lent queue: the completion that ends its invalidations.
    pub(super) awaited: ExpectedWc,
    pending: Revocation,
}

impl Default for Registration {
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
            awaited: ExpectedWc::default(),
            pending: Revocation::default(),
        }
    }
}

/// An MR that is out. It ends in [`Mr::give_back`] or [`Mr::scrap`].
#[repr(transparent)]
pub(crate) struct Mr(pub(crate) EntryGuard<MrOps>);

impl Mr {
    #[inline]
    pub(super) fn entry(&self) -> &MrEntry {
        self.0.item()
    }

    #[inline]
    pub(super) fn shared(&self) -> &PoolShared {
        &self.0.free_list().class().shared
    }

    #[inline]
    pub(crate) fn registration(&self) -> &Registration {
        self.0.private()
    }

    /// The registration, unless the MR is idle.
    #[inline]
    pub(crate) fn mapping(&self) -> Option<&Registration> {
        Some(self.registration()).filter(|_| !self.entry().state.read().is(IDLE))
    }

    /// Whether dropping this is all that it takes to put its set back.
    #[inline]
    pub(crate) fn is_alone_and_idle(&self) -> bool {
        self.next().is_none() && !self.entry().state.read().is(MAPPED | BOUND | SEIZED)
    }

    pub(super) fn pending(&mut self) -> &mut Revocation {
        &mut self.0.parts().1.pending
    }

    #[inline]
    pub(super) fn awaited(&mut self) -> &mut ExpectedWc {
        &mut self.0.parts().1.awaited
    }

    #[inline]
    pub(super) fn trace(&self, state: &CStr) {
        trace::mr(self.shared().id, self.registration().keys.rkey, state);
    }

    #[inline]
    pub(crate) fn next(&self) -> Option<&Mr> {
        self.registration().next.as_ref()
    }

    #[inline]
    pub(super) fn next_mut(&mut self) -> &mut Option<Mr> {
        &mut self.0.parts().1.next
    }

    /// Covers as much from the front of `cursor` as an idle MR can, under a fresh key and address.
    ///
    /// # Safety
    ///
    /// The memory stays allocated, and no reference to it is made, until the MR is unmapped or
    /// destroyed without an error.
    #[inline]
    pub(super) unsafe fn map(
        &mut self,
        cursor: &mut Cursor<'_>,
        permissions: Permissions,
        address: Option<u64>,
    ) -> Result {
        self.load_with(false, permissions, |mr, mapping, class, serial| {
            // SAFETY: The MR is idle and claimed, and the caller vouches for the memory.
            let (len, offset) = unsafe { mapping.load(&mr.raw, class.shape, cursor, permissions) }?;
            // Keys repeat after 256 mappings, but this address only after 2^32.
            let address = address.unwrap_or((u64::from(serial) << 32) | u64::from(offset));
            let aligned = class.shape.gaps
                || address as u32 & class.shape.page_size.wrapping_sub(1) == offset;
            if !aligned || address.checked_add(len.into()).is_none() {
                let why = "wraps, or is not as far into its page as the memory is";
                return Err(log_err!(EINVAL, "the I/O address {address:#x} {}", why));
            }
            Ok((address, len))
        })
    }

    /// Claims an idle MR for `load`, which is given a number for this mapping and returns the
    /// address and length.
    #[inline]
    fn load_with(
        &mut self,
        integrity: bool,
        permissions: Permissions,
        load: impl FnOnce(&MrEntry, &mut MrMapping, &SizeClass, u32) -> Result<(u64, u32)>,
    ) -> Result {
        let (mr, new, class) = self.0.parts();
        let claim = claim_idle(mr, class, integrity)?;
        // SAFETY: The MR is claimed.
        let rkey = || unsafe { mr.raw.rkey() };
        let mut serial = new.history.next_serial(rkey);
        // Cancelled mappings can bring the key round to the one that the device holds.
        if new.deferred == Some(serial as u8) {
            serial = new.history.next_serial(rkey);
        }
        // SAFETY: We have the claim.
        let mapping = unsafe { &mut *mr.mapping.get() };
        match load(mr, mapping, class, serial) {
            Ok(loaded) => (new.address, new.len) = loaded,
            Err(error) => {
                mapping.clear();
                claim.end(IDLE);
                return Err(error);
            }
        }
        // SAFETY: The MR is idle and claimed.
        new.keys = unsafe { mr.raw.set_iova_and_key(new.address, serial as u8) };
        new.permissions = permissions;
        claim.end(MAPPED);
        self.trace(c"mapped");
        Ok(())
    }

    /// Undoes [`Mr::map`]. Fails with `EINVAL` unless the MR is mapped and not bound.
    #[inline]
    pub(super) fn cancel(&self) -> Result {
        self.entry().unmap(MAPPED, self.shared())?;
        self.trace(c"idle");
        Ok(())
    }

    /// Unmaps an MR that is not bound, or is dead. Fails with `EIO` if a dead one kept its key.
    #[inline]
    pub(super) fn cancel_if_mapped(&self) -> Result {
        match self.entry().state.read().is(MAPPED) {
            true => self.cancel(),
            false => self.entry().check_not_leaked(),
        }
    }

    /// Lets `queue` have the requests of a mapped MR. Fails with `EINVAL` or `ENODEV`.
    #[inline]
    pub(super) fn bind(&mut self, queue: &QueueInner) -> Result {
        if !self.shared().serves(queue) {
            return Err(log_err!(EINVAL, "an MR's queue is of another domain"));
        }
        if self.shared().features.integrity && queue.ibal_qp().is_ok_and(|own| !own.integrity) {
            return Err(log_err!(EINVAL, "the queue is not for integrity MRs"));
        }
        let (mr, new, _) = self.0.parts();
        if !mr.state.read().is(MAPPED) {
            return Err(EINVAL);
        }
        mr.queue.store(queue.node().id(), Relaxed);
        new.was_valid.set(false);
        new.awaited.qp = queue.qp_address();
        new.history.forget_reports();
        if new.permissions.is_remote() {
            new.history.bind_remote(mr.allocated, &queue.recv_order);
        }
        mr.state.bind().map_err(|_| ENODEV)?;
        self.trace(c"registering");
        Ok(())
    }

    /// Undoes [`Mr::bind`], if none of the MR's requests was posted.
    pub(super) fn unbind(&self) {
        if self.entry().state.retreat(REGISTERING, MAPPED).is_ok() {
            self.trace(c"mapped");
        }
    }

    /// Puts an MR whose invalidation was not posted back into the phase before.
    pub(super) fn withdraw_invalidation(&self) {
        let (phase, name) = match self.registration().was_valid.get() {
            true => (VALID, c"valid"),
            false => (REGISTERING, c"registering"),
        };
        if self.entry().state.retreat(INVALIDATING, phase).is_ok() {
            self.trace(name);
        }
    }

    /// How many requests registering takes.
    #[inline]
    pub(crate) fn registration_requests(&self) -> u32 {
        1 + u32::from(self.registration().deferred.is_some())
    }

    /// The request that has to come before the registration, if an invalidation was deferred.
    #[inline]
    pub(crate) fn overdue_invalidation(&self) -> Option<SendWr> {
        self.deferred_key().map(SendWr::invalidate)
    }

    #[inline]
    pub(super) fn deferred_key(&self) -> Option<u32> {
        let Registration { deferred, keys, .. } = *self.registration();
        deferred.map(|low| (keys.rkey & !0xff) | u32::from(low))
    }

    #[inline]
    pub(crate) fn register(&self) -> SendWr {
        let Registration {
            keys, permissions, ..
        } = *self.registration();
        let access = permissions.flags();
        match self.shared().features.integrity {
            true => self.entry().raw.register_integrity(keys, access),
            false => self.entry().raw.register(keys, access),
        }
    }

    #[inline]
    pub(crate) fn is_remote(&self) -> bool {
        self.registration().permissions.is_remote()
    }

    /// Whether an RDMA read can have the MR as its sink.
    #[inline]
    pub(super) fn is_writable(&self) -> bool {
        self.registration().permissions.writes()
    }

    /// Whether the key may stay valid until the MR's next registration.
    #[inline]
    pub(super) fn may_defer(&self) -> bool {
        let features = &self.shared().features;
        !features.integrity && (features.lazy_remote || !self.is_remote())
    }

    /// Whether a key whose invalidation was deferred still lets a peer in.
    pub(super) fn is_open_to_peers(&self) -> bool {
        self.registration().deferred_remote && !self.entry().state.read().is(DEAD)
    }

    pub(super) fn remote(&self) -> (Remote, u32) {
        let Registration {
            address, len, keys, ..
        } = *self.registration();
        (
            Remote {
                address,
                rkey: keys.rkey,
            },
            len,
        )
    }

    #[inline]
    pub(crate) fn segment(&self) -> Sge {
        let now = self.registration();
        Sge {
            address: now.address,
            len: now.len,
            lkey: now.keys.lkey,
        }
    }

    /// Makes the MR idle if the peer's invalidation is certain to be about this registration.
    ///
    /// # Safety
    ///
    /// As for [`KeyHistory::remote_invalidated`], and the key has remote rights.
    #[inline]
    pub(super) unsafe fn remote_invalidated(&mut self, queue: &Arc<QueueInner>) -> Result {
        // siw checks neither the key's low byte nor that it is valid, so a peer that guesses the
        // key could have invalidated it ahead of its registration.
        if self.shared().domain.adapter.is_iwarp() {
            return Ok(());
        }
        // SAFETY: The caller has checked the binding, the queue and the key.
        match unsafe { self.0.parts().1.history.remote_invalidated(queue) } {
            // SAFETY: The registration ran, and then the peer killed its key.
            true => unsafe { self.settle(false) },
            false => Ok(()),
        }
    }

    /// Makes a bound MR idle. If its key is `still_valid`, the next registration invalidates it.
    ///
    /// # Safety
    ///
    /// All requests that name the MR have succeeded, and its key is dead unless it may be deferred.
    #[inline]
    pub(super) unsafe fn settle(&mut self, still_valid: bool) -> Result {
        let (mr, now, class) = self.0.parts();
        mr.unmap(BOUND, &class.shared)?;
        // SAFETY: The registration has succeeded, and so has any local invalidation.
        unsafe { now.history.settle(!still_valid) };
        now.deferred = still_valid.then_some(now.keys.rkey as u8);
        now.deferred_remote = still_valid && now.permissions.is_remote();
        self.trace(c"idle");
        Ok(())
    }

    /// Returns an MR that is idle or dead to the pool, which replaces one that was seized.
    #[inline]
    pub(super) fn give_back(self) {
        if self.entry().state.read().is(SEIZED) {
            self.0.discard();
        }
    }

    /// Destroys the MR, whose state is not known, and has it replaced. Sleeps.
    ///
    /// Fails with `EIO` if its memory must never be used again.
    ///
    /// # Safety
    ///
    /// No work request that names the MR can still run.
    pub(super) unsafe fn scrap(self) -> Result {
        // SAFETY: We hold the MR, and the caller vouches for the queue.
        let destroyed = unsafe { self.entry().destroy(self.shared()) };
        self.0.discard();
        destroyed
    }

    pub(super) fn needs_invalidation(&self) -> bool {
        self.entry().state.read().is(BOUND) && !self.may_defer()
    }

    /// Whether the MR is dead, or no work request ever named it.
    pub(super) fn is_harmless(&self) -> bool {
        self.entry().state.read().is(UNREACHABLE | DEAD) && !self.is_open_to_peers()
    }

    /// Sleeps, unless the MR is harmless.
    pub(super) fn revoke(self) -> Result {
        if self.is_harmless() {
            let cancelled = self.cancel_if_mapped();
            self.give_back();
            return cancelled;
        }
        if let Some(queue) = self.entry().seize(self.shared()) {
            queue.stop();
        }
        // SAFETY: The MR is seized, and the queue that could still name it has stopped.
        unsafe { self.scrap() }
    }
}

/// Fails with `ENODEV` if `mr` is seized, and `EINVAL` if it is not idle or is of the other kind.
#[inline]
pub(super) fn claim_idle<'a>(
    mr: &'a MrEntry,
    class: &SizeClass,
    integrity: bool,
) -> Result<Claim<'a>> {
    if class.shared.features.integrity != integrity {
        return Err(log_err!(
            EINVAL,
            "integrity MRs and plain MRs have different calls"
        ));
    }
    mr.state
        .claim(IDLE)
        .map_err(|seen| if seen.is(SEIZED) { ENODEV } else { EINVAL })
}

#[cold]
pub(super) fn too_few_mrs() -> Error {
    log_err!(
        E2BIG,
        "memory is too long, or has too many gaps, for the MRs that are to map it"
    )
}
