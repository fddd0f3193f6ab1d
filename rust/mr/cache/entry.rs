// SPDX-License-Identifier: GPL-2.0

//! What a cache slot owns, and the two callbacks that lead back to the slot: its MMU notifier, and
//! the completion of its `IB_WR_LOCAL_INV`.

use super::CacheInner;
use crate::{
    mr::{
        reg_qp::{RegOwner, RegRequest},
        umem::Umem,
        umem_reg::UmemReg,
    },
    sys::{IntervalNotifier, IntervalOps},
    verbs::DomainInner,
};
use kernel::{prelude::*, sync::Arc};

/// A registered range. Dropping it sleeps, and leaks the MR: use [`CacheEntry::destroy`].
pub(super) struct CacheEntry {
    /// `None` while a thread registers a new key, or deregisters the MR, outside the lock.
    pub(super) reg: Option<UmemReg>,
    /// The pinned user pages of a fast registration, for the entries of other owners to share.
    pub(super) umem: Option<Arc<Umem>>,
    /// `None` while it is submitted, and if no release invalidates the key.
    pub(super) invalidate: Option<KBox<InvalidateRequest>>,
    /// `None` for kernel memory.
    pub(super) notifier: Option<IntervalNotifier<SlotRef>>,
}

impl CacheEntry {
    /// Deregisters the MR, and then unmaps and unpins the memory. Sleeps.
    ///
    /// Fails with `ENOTRECOVERABLE` if the memory is leaked instead.
    ///
    /// # Safety
    ///
    /// No work request that names the entry's keys can still be posted or run.
    pub(super) unsafe fn destroy(mut self, domain: &DomainInner) -> Result {
        self.notifier = None;
        // SAFETY: No work request names the keys.
        let dereg = |reg: &mut UmemReg| unsafe { reg.dereg(domain) };
        self.reg.as_mut().map_or(Ok(()), dereg)
    }
}

/// Names a slot. It is part of the slot's entry, so the slot is not reused while it exists.
pub(super) struct SlotRef {
    pub(super) cache: Arc<CacheInner>,
    pub(super) slot: u32,
}

/// Removes the slot from the cache when the mapping of its user memory changes.
impl IntervalOps for SlotRef {
    fn range_changed(&self) {
        let mut state = self.cache.state.lock();
        if state.remove(self.slot) {
            state.stats.invalidations += 1;
            self.cache.schedule_destroy(state);
        }
    }
}

/// The asynchronous invalidation of an entry's key. It is allocated with the entry and reused for
/// each key, so that a release allocates nothing.
pub(super) struct InvalidateRequest {
    request: RegRequest,
    target: SlotRef,
}

impl InvalidateRequest {
    pub(super) fn new(target: SlotRef) -> Result<KBox<Self>> {
        let request = RegRequest::new();
        Ok(KBox::new(Self { request, target }, GFP_KERNEL)?)
    }
}

impl RegOwner for InvalidateRequest {
    fn request(&mut self) -> &mut RegRequest {
        &mut self.request
    }

    fn done(this: KBox<Self>, result: Result) {
        let (cache, slot) = (this.target.cache.clone(), this.target.slot);
        let mut state = cache.state.lock();
        if let Some(entry) = state.entry(slot) {
            entry.invalidate = Some(this);
        }
        match result {
            // SAFETY: The request succeeded, and `invalidate_async` gave it the slot's current key.
            Ok(()) => unsafe { cache.end_invalidation(state, slot) },
            Err(_) => cache.dereg_async(state, slot),
        }
    }
}
