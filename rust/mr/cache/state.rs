// SPDX-License-Identifier: GPL-2.0

//! What a cache's spinlock guards: its [`Slots`], the searches over them, and the limits.
//!
//! The slots' hash table finds an entry by its exact request. An interval tree for each address
//! space and set of permissions finds it by its range, so that no search steps over entries that
//! cannot serve. A slot's users are the holds of owners, and a revocation of its key. Nothing here
//! allocates once the cache is made.

mod keys;

pub(super) use keys::{KeyMemory, KeyState, Revocation, Revocations};

use super::{
    entry::{CacheEntry, TreeKey},
    holds::Holds,
    query::{KeyHasher, LeaseKey, LeaseRequest},
};
use crate::{
    mr::{
        access::Permissions,
        extent::Extent,
        slots::{Slot, SlotList, SlotState, Slots},
    },
    sys::{addr_range::AddrRange, address_space::MmId, intervals::IntervalTrees},
    verbs::mr::SgTable,
};
use kernel::{page::PAGE_SIZE, prelude::*};
use keys::Keys;

/// How many of the oldest entries are searched for one of a given process.
const OLDEST: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct CacheLimits {
    pub(super) entries: u32,
    pub(super) bytes: usize,
    pub(super) covering: bool,
    pub(super) lazy_remote: bool,
}

impl CacheLimits {
    /// Whether the key of a lease with `permissions` dies with its owner's last lease on it.
    pub(super) fn revokes(&self, permissions: Permissions) -> bool {
        permissions.is_remote() && !self.lazy_remote
    }
}

pub(super) struct SlotData {
    request: LeaseRequest,
    extent: Extent,
    key: KeyState,
    pub(super) is_user_mr: bool,
    /// The ID of the owner that has, or last had, its remote key.
    owner: u64,
    /// The number of its last revocation.
    revocation: u64,
    entry: Option<CacheEntry>,
}

type CacheSlot = Slot<SlotData>;

/// One lease, as it is handed out.
#[derive(Clone, Copy)]
pub(crate) struct RawLease {
    pub(crate) extent: Extent,
    pub(crate) slot: u32,
    pub(crate) serial: u64,
}

impl RawLease {
    /// A lease of `part` of a slot, or else of all.
    #[inline(always)]
    pub(super) fn new(index: u32, slot: &CacheSlot, part: Option<AddrRange>) -> Self {
        let mut extent = slot.extent;
        if let Some(part) = part {
            let skipped = part.start().wrapping_sub(slot.request.range.start());
            extent.address = extent.address.wrapping_add(skipped as u64);
            extent.size = part.size() as u64;
        }
        Self {
            extent,
            slot: index,
            serial: slot.serial(),
        }
    }
}

#[derive(Default)]
pub(super) struct Counts {
    pub(super) hits: u64,
    pub(super) misses: u64,
    evictions: u64,
    pub(super) invalidations: u64,
    pub(super) flushed: u64,
    /// Entries whose keys were killed, for whatever reason.
    pub(super) ended: u64,
}

pub(super) struct CacheState {
    pub(super) slots: Slots<SlotData>,
    hasher: KeyHasher,
    pub(super) ranges: IntervalTrees<TreeKey>,
    keys: Keys,
    /// The pages of all slots that are not free.
    bytes: usize,
    limits: CacheLimits,
    pub(super) counts: Counts,
}

impl CacheState {
    /// About what each slot takes.
    pub(super) const SLOT_BYTES: usize = size_of::<CacheSlot>() + 160;

    pub(super) fn new(limits: CacheLimits) -> Result<Self> {
        let request = LeaseRequest {
            space: MmId::KERNEL,
            range: AddrRange::new(0, 1)?,
            permissions: Permissions::LOCAL_READ,
        };
        let free = || SlotData {
            request,
            extent: Extent::EMPTY,
            key: KeyState::Local,
            is_user_mr: false,
            owner: 0,
            revocation: 0,
            entry: None,
        };
        Ok(Self {
            slots: Slots::new(limits.entries, free)?,
            hasher: KeyHasher::new(),
            ranges: IntervalTrees::new(limits.entries as usize)?,
            keys: Keys::default(),
            bytes: 0,
            limits,
            counts: Counts::default(),
        })
    }

    pub(super) fn counters(&self) -> [(&'static str, u64); 8] {
        [
            ("entries", self.slots.allocated() as u64),
            ("idle", self.idle() as u64),
            ("pinned_bytes", self.bytes as u64),
            ("hits", self.counts.hits),
            ("misses", self.counts.misses),
            ("evictions", self.counts.evictions),
            ("invalidations", self.counts.invalidations),
            ("flushed", self.counts.flushed),
        ]
    }

    /// About what the registrations take, beside the memory that they are of.
    pub(super) fn overhead(&self) -> usize {
        let entries = self.slots.allocated();
        let pages = (self.bytes / PAGE_SIZE).checked_div(entries).unwrap_or(0);
        entries.saturating_mul(SgTable::bytes_with_mr(pages))
    }

    pub(super) fn idle(&self) -> usize {
        self.slots.count(SlotList::Idle)
    }

    pub(super) fn doomed(&self) -> usize {
        self.slots.count(SlotList::Unused)
    }

    /// A cached slot for exactly `query` that `wanted` accepts.
    #[inline(always)]
    fn find_exact(&self, query: LeaseKey, wanted: impl Fn(u32, &CacheSlot) -> bool) -> Option<u32> {
        self.slots.find(self.hasher.hash(query), |index, slot| {
            slot.request.query() == query && wanted(index, slot)
        })
    }

    /// A cached slot for exactly `query`, which has no remote rights.
    #[inline(always)]
    pub(super) fn find_local(&self, query: LeaseKey) -> Option<u32> {
        self.find_exact(query, |_, _| true)
    }

    /// A cached slot for exactly `query` that has a lazy key of `owner`.
    #[inline(always)]
    pub(super) fn find_lazy(&self, query: LeaseKey, owner: u64) -> Option<u32> {
        self.find_exact(query, |_, slot| {
            slot.key == KeyState::Lazy && slot.owner == owner
        })
    }

    /// Any cached slot whose key may serve `request` of `owner`, and that is among those `held`, if
    /// that is given.
    pub(super) fn find(
        &self,
        request: &LeaseRequest,
        owner: u64,
        held: Option<&Holds>,
    ) -> Option<u32> {
        self.search(request, held, |slot| {
            slot.key == KeyState::Local || slot.has_key_of(owner)
        })
    }

    /// Any cached slot with the range and rights for `request` that is `usable`, and among those
    /// `held`, if that is given.
    fn search(
        &self,
        request: &LeaseRequest,
        held: Option<&Holds>,
        usable: impl Fn(&CacheSlot) -> bool,
    ) -> Option<u32> {
        let wanted =
            |index, slot: &CacheSlot| usable(slot) && held.is_none_or(|held| held.has(index));
        let (mut query, asked, covering) =
            (request.query(), request.permissions, self.limits.covering);
        if let Some(slot) = self.find_exact(query, wanted) {
            return Some(slot);
        }
        if asked.is_remote() && !covering {
            // With the same remote rights, only local write can be more.
            query.flags |= Permissions::LOCAL_WRITE.flags();
            return self.find_exact(query, wanted);
        }
        // A local lease never holds a remote key, whose life it would prolong.
        let suit =
            move |has: Permissions| has.contains(asked) && has.is_remote() == asked.is_remote();
        let serves = |&slot: &u32| {
            self.slots.get(slot).is_some_and(|slot| {
                let has = &slot.request;
                slot.state() == SlotState::Cached
                    && has.space == request.space
                    && has.range.covers(request.range)
                    && suit(has.permissions)
                    && usable(slot)
            })
        };
        // A match is both larger and held, so the search can end with the shorter of those lists.
        let mut places = held.map(Holds::places);
        for has in Permissions::ALL.into_iter().filter(|&has| suit(has)) {
            let (tree, range) = ((request.space, has.flags()), request.range);
            for slot in self.ranges.covering(tree, range.start(), range.last()) {
                let found = self.slots.get(slot);
                if found.is_some_and(|found| wanted(slot, found)) {
                    return Some(slot);
                }
                if let Some(slot) = places.as_mut()?.next()?.filter(serves) {
                    return Some(slot);
                }
            }
        }
        None
    }

    /// Whether the slot is in the use that `serial` names, and whether it is still cached.
    #[inline]
    pub(super) fn is_cached(&self, slot: u32, serial: u64) -> Option<bool> {
        let slot = self.slots.get(slot)?;
        (slot.serial() == serial).then_some(slot.state() == SlotState::Cached)
    }

    /// Takes a slot, and its share of the bytes, if both are within the limits.
    pub(super) fn reserve(&mut self, request: &LeaseRequest) -> Option<u32> {
        let bytes = self.bytes.checked_add(request.range.whole_pages().size());
        let bytes = bytes.filter(|&bytes| bytes <= self.limits.bytes)?;
        let index = self.slots.reserve()?;
        self.slots.get_mut(index)?.request = *request;
        self.bytes = bytes;
        Some(index)
    }

    /// Whether the memory of a reserved slot has changed.
    pub(super) fn is_invalidated(&self, index: u32) -> bool {
        let slot = self.slots.get(index);
        slot.is_some_and(|slot| slot.state() == SlotState::Removed)
    }

    /// Leases a reserved slot to one owner, and caches it unless it is invalidated. A remote key
    /// still has to be issued.
    pub(super) fn publish(&mut self, index: u32, mut entry: CacheEntry) -> Option<RawLease> {
        let request = self.slots.get(index)?.request;
        let slot = self
            .slots
            .publish(index, Some(self.hasher.hash(request.query())))?;
        if let (SlotState::Cached, Some(root)) = (slot.state(), entry.tree_root.take()) {
            let (tree, range) = ((request.space, request.permissions.flags()), request.range);
            self.ranges
                .insert(index, tree, range.start(), range.last(), root);
        }
        let reg = entry.reg.as_ref()?;
        slot.extent = reg.extent;
        slot.is_user_mr = reg.is_user_mr();
        slot.entry = Some(entry);
        Some(RawLease::new(index, slot, None))
    }

    /// Frees a reserved slot, whose MMU notifier is gone.
    pub(super) fn free(&mut self, index: u32) {
        self.forget_key(index);
        if let Some(slot) = self.slots.get(index) {
            self.bytes -= slot.request.range.whole_pages().size();
            self.slots.free(index);
        }
    }

    /// Keeps a slot from serving again. Returns whether it was cached.
    pub(super) fn remove(&mut self, index: u32) -> bool {
        self.ranges.remove(index);
        self.slots.remove(index)
    }

    fn overlapping(
        &self,
        space: MmId,
        first: usize,
        last: usize,
    ) -> impl Iterator<Item = u32> + '_ {
        let trees = Permissions::ALL.into_iter();
        trees.flat_map(move |has| self.ranges.overlapping((space, has.flags()), first, last))
    }

    pub(super) fn first_overlapping(&self, space: MmId, range: AddrRange) -> Option<u32> {
        self.overlapping(space, range.start(), range.last()).next()
    }

    /// Dooms the least recently used entry, or an old one of `space`. Returns whether there was one.
    pub(super) fn evict(&mut self, space: Option<MmId>) -> bool {
        let suits = |&index: &u32| {
            self.slots.get(index).is_some_and(|slot| {
                slot.users() == 0 && space.is_none_or(|space| space == slot.request.space)
            })
        };
        let old = self.slots.iter(SlotList::Idle).take(OLDEST).find(suits);
        let victim = old.or_else(|| self.overlapping(space?, 0, usize::MAX).find(suits));
        self.counts.evictions += u64::from(victim.is_some());
        victim.is_some_and(|victim| self.remove(victim))
    }

    /// Evicts an entry, unless one is doomed already.
    pub(super) fn doom_one(&mut self) {
        if self.doomed() == 0 {
            self.evict(None);
        }
    }

    /// Takes a doomed slot away.
    pub(super) fn take_doomed(&mut self) -> Option<(u32, CacheEntry)> {
        let index = self.slots.iter(SlotList::Unused).next()?;
        Some((index, self.slots.take(index)?.entry.take()?))
    }
}
