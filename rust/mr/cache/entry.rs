// SPDX-License-Identifier: GPL-2.0

//! What a cache slot holds: a registration, its MMU notifier, and a request to invalidate its key.

use super::CacheInner;
use crate::{
    mr::{
        reg_qp::{RegOwner, RegRequest},
        umem::Umem,
        umem_reg::UmemReg,
    },
    sys::{
        address_space::{IntervalNotifier, IntervalOps, MmId},
        intervals::RootMemory,
    },
};
use kernel::{prelude::*, sync::Arc};

/// Names an interval tree: an address space, and the flags of a set of permissions.
pub(super) type TreeKey = (MmId, u32);

/// It must end in [`CacheInner::destroy_entry`].
pub(super) struct CacheEntry {
    /// `None` while a thread gives it a new key, or deregisters its MR.
    pub(super) reg: Option<UmemReg>,
    /// The user pages of a fast registration, for the entries of other owners to share.
    pub(super) pins: Option<Arc<Umem>>,
    /// `None` while it is submitted, and if no release invalidates the key.
    pub(super) invalidation: Option<KBox<Invalidation>>,
    pub(super) notifier: Option<IntervalNotifier<SlotRef>>,
    /// Until the entry is published, which must not allocate.
    pub(super) tree_root: Option<RootMemory<TreeKey>>,
}

pub(super) struct SlotRef {
    pub(super) cache: Arc<CacheInner>,
    pub(super) slot: u32,
}

/// Takes the slot out of the cache when its user memory changes.
impl IntervalOps for SlotRef {
    fn changed(&self) {
        let mut state = self.cache.state.lock();
        if state.remove(self.slot) {
            state.counts.invalidations += 1;
            self.cache.wake_reaper(state);
        }
    }
}

/// An entry's request to invalidate its key. It is made with the entry, and reused for each key.
pub(super) struct Invalidation {
    request: RegRequest,
    of: SlotRef,
}

impl Invalidation {
    pub(super) fn new(of: SlotRef) -> Result<KBox<Self>> {
        let request = RegRequest::new();
        Ok(KBox::new(Self { request, of }, GFP_KERNEL)?)
    }
}

impl RegOwner for Invalidation {
    fn request(&mut self) -> &mut RegRequest {
        &mut self.request
    }

    fn done(this: KBox<Self>, outcome: Result) {
        let (cache, slot) = (this.of.cache.clone(), this.of.slot);
        let mut state = cache.state.lock();
        if let Some(entry) = state.entry(slot) {
            entry.invalidation = Some(this);
        }
        match outcome {
            // SAFETY: This is the outcome of the request that `start_invalidation` made for the
            // slot's current key.
            Ok(()) => unsafe { cache.end_invalidation(state, slot) },
            Err(_) => cache.destroy_later(state, slot),
        }
    }
}
