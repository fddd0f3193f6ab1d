// SPDX-License-Identifier: GPL-2.0

//! What a cache's spinlock protects: the slots, the indexes over them, and the byte count.
//!
//! The hash table of [`SlotTable`] finds an entry by its exact request. Interval trees find it by
//! its range. There is one for each address space and set of permissions, so that a search skips no
//! entries of the wrong kind. A slot is in both indexes exactly while it is [`SlotState::Cached`].
//!
//! A slot's users are the owners' lease counters, and a revocation of its key: see [`keys`].
//! Nothing here allocates or sleeps once the cache is created.

mod keys;

pub(super) use keys::{KeyReservation, KeyState, ReleaseFn, RevokeAction};

use super::{
    entry::CacheEntry,
    lease_counts::LeaseCounts,
    request::{LeaseRequest, RawRequest, RequestHasher},
    CacheInner,
};
use crate::{
    mr::{
        access::Permissions,
        extent::Extent,
        reg_qp::RegQp,
        slots::{SlotList, SlotState, SlotTable, TableSlot},
        umem::Umem,
    },
    object::Handle,
    sys::{AddrRange, FlagsGuard, IntervalTrees, MmId, RootMemory, Shrinker},
    verbs::SgTable,
};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};
use keys::KeyTree;

/// How far [`CacheState::evict_from`] walks the LRU list before it turns to the interval trees.
const LRU_SCAN_MAX: usize = 64;

/// Set in the serial of a lease whose release may revoke its key. No slot's serial has this bit, so
/// the serial check of a release's fast path turns such a lease away at no extra cost.
pub(super) const REVOCABLE: u64 = 1 << 63;

pub(super) type CacheGuard<'a> = FlagsGuard<'a, CacheState>;
pub(super) type CacheSlot = TableSlot<SlotData>;

/// Names an interval tree: an address space, and access flags.
type TreeId = (MmId, u32);

#[derive(Clone, Copy)]
pub(super) struct CacheLimits {
    pub(super) entries: u32,
    pub(super) bytes: usize,
    pub(super) covering: bool,
    pub(super) lazy_remote: bool,
}

impl CacheLimits {
    /// Whether an owner's last release of a key with `permissions` revokes it.
    pub(super) fn revokes(&self, permissions: Permissions) -> bool {
        permissions.is_remote() && !self.lazy_remote
    }
}

pub(super) struct SlotData {
    pub(super) request: LeaseRequest,
    pub(super) key: KeyState,
    /// This and `extent` are copies, since the entry's `reg` is sometimes taken out.
    pub(super) is_user_mr: bool,
    extent: Extent,
    /// The ID of the owner that has, or last had, the rkey.
    owner: u64,
    /// The sequence number of its last revocation.
    revocation: u64,
    entry: Option<CacheEntry>,
}

/// A slot that a miss has reserved, and not yet published.
pub(super) struct ReservedSlot {
    pub(super) index: u32,
    /// An estimate of the kernel memory that all entries use for their MRs and scatterlists.
    pub(super) overhead: usize,
    /// For the root of a new interval tree. The miss allocates it if the cache had no spare.
    pub(super) tree_root: Option<RootMemory<TreeId>>,
}

/// A lease, as both APIs hand it out. The slot and the serial identify it in a release.
#[derive(Clone, Copy)]
pub(crate) struct RawLease {
    pub(crate) extent: Extent,
    pub(crate) slot: u32,
    pub(crate) serial: u64,
}

impl RawLease {
    /// A lease of the whole of `slot`, without [`REVOCABLE`].
    #[inline(always)]
    pub(super) fn new(index: u32, slot: &CacheSlot) -> Self {
        Self {
            extent: slot.extent,
            slot: index,
            serial: slot.serial(),
        }
    }
}

/// Whether a search that is limited to `leases`, if that is given, may return the slot.
fn is_in(leases: Option<&LeaseCounts>, index: u32) -> bool {
    leases.is_none_or(|leases| leases.contains(index))
}

#[derive(Default)]
pub(super) struct CacheStats {
    pub(super) hits: u64,
    pub(super) misses: u64,
    evictions: u64,
    pub(super) invalidations: u64,
    flushed: u64,
    /// Entries that were destroyed, for whatever reason.
    pub(super) destroyed: u64,
}

pub(super) struct CacheState {
    pub(super) slots: SlotTable<SlotData>,
    hasher: RequestHasher,
    ranges: IntervalTrees<TreeId>,
    /// The rkeys that may be valid.
    live_keys: KeyTree,
    /// The rkeys that are revoked, and whose callbacks have yet to run.
    revoked_keys: KeyTree,
    /// The sequence number of the last revocation that began.
    pub(super) last_revocation: u64,
    /// The device has refused to revoke some key, whose memory is leaked.
    pub(super) leaked: bool,
    /// The whole pages of all slots that are not free.
    bytes: usize,
    limits: CacheLimits,
    pub(super) stats: CacheStats,
    /// Set by the first miss that needs it, unless the ULP supplied a queue. Like `shrinker`, it
    /// must be dropped outside the lock.
    pub(super) reg_qp: Option<Handle<RegQp>>,
    pub(super) shrinker: Option<Shrinker<CacheInner>>,
}

impl CacheState {
    /// About what each slot takes, with its share of the lists and indexes.
    pub(super) const SLOT_BYTES: usize = size_of::<CacheSlot>() + 160;

    pub(super) fn new(limits: CacheLimits, reg_qp: Option<Handle<RegQp>>) -> Result<Self> {
        let request = LeaseRequest {
            mm: MmId::KERNEL,
            range: AddrRange::new(0, 1)?,
            permissions: Permissions::LOCAL_READ,
        };
        let free = || SlotData {
            request,
            key: KeyState::Local,
            is_user_mr: false,
            extent: Extent::EMPTY,
            owner: 0,
            revocation: 0,
            entry: None,
        };
        Ok(Self {
            slots: SlotTable::new(limits.entries, free)?,
            hasher: RequestHasher::new(),
            ranges: IntervalTrees::new(limits.entries as usize)?,
            live_keys: KeyTree::new(),
            revoked_keys: KeyTree::new(),
            last_revocation: 0,
            leaked: false,
            bytes: 0,
            limits,
            stats: CacheStats::default(),
            reg_qp,
            shrinker: None,
        })
    }

    pub(super) fn counters(&self) -> [(&'static str, u64); 8] {
        [
            ("entries", self.slots.allocated() as u64),
            ("idle", self.slots.count(SlotList::Idle) as u64),
            ("pinned_bytes", self.bytes as u64),
            ("hits", self.stats.hits),
            ("misses", self.stats.misses),
            ("evictions", self.stats.evictions),
            ("invalidations", self.stats.invalidations),
            ("flushed", self.stats.flushed),
        ]
    }

    /// Fails with `ENOTRECOVERABLE` if any key of the cache could not be revoked.
    pub(super) fn check_leaks(&self) -> Result {
        if self.leaked {
            return Err(ENOTRECOVERABLE);
        }
        Ok(())
    }

    pub(super) fn entry(&mut self, index: u32) -> Option<&mut CacheEntry> {
        self.slots.get_mut(index)?.entry.as_mut()
    }

    /// Whether the slot still has `serial`, and is cached.
    pub(super) fn is_cached(&self, index: u32, serial: u64) -> bool {
        let slot = self.slots.get(index);
        slot.is_some_and(|slot| slot.serial() == serial && slot.state() == SlotState::Cached)
    }

    /// Whether an MMU notifier has removed a slot since it was reserved.
    pub(super) fn is_removed(&self, index: u32) -> bool {
        self.slots.get(index).map(TableSlot::state) == Some(SlotState::Removed)
    }

    /// Describes a lease for `request`, which the caller has counted on a slot that covers it.
    pub(super) fn lease(&self, index: u32, request: &LeaseRequest) -> Result<RawLease> {
        let slot = self.slots.get(index).ok_or(EINVAL)?;
        let mut lease = RawLease::new(index, slot);
        let first = slot.request.range.start();
        let offset = request.range.start().wrapping_sub(first);
        lease.extent.address = lease.extent.address.wrapping_add(offset as u64);
        lease.extent.size = request.range.size() as u64;
        if self.limits.revokes(request.permissions) {
            lease.serial |= REVOCABLE;
        }
        Ok(lease)
    }

    /// A cached slot for exactly `request` that is `wanted`.
    #[inline(always)]
    pub(super) fn find_exact(
        &self,
        request: RawRequest,
        wanted: impl Fn(u32, &CacheSlot) -> bool,
    ) -> Option<u32> {
        self.slots.find(self.hasher.hash(request), |index, slot| {
            slot.request.raw() == request && wanted(index, slot)
        })
    }

    /// The pinned pages of a cached entry for exactly `request`, if ibal pinned them itself.
    pub(super) fn find_umem(&self, request: &LeaseRequest) -> Option<Arc<Umem>> {
        let umem = |slot: &CacheSlot| slot.entry.as_ref()?.umem.clone();
        let index = self.find_exact(request.raw(), |_, slot| umem(slot).is_some())?;
        umem(self.slots.get(index)?)
    }

    /// A cached slot that serves `request` and is `usable`, and is in `leases` if that is given.
    pub(super) fn find(
        &self,
        request: &LeaseRequest,
        leases: Option<&LeaseCounts>,
        usable: impl Fn(&CacheSlot) -> bool,
    ) -> Option<u32> {
        let wanted = |index, slot: &CacheSlot| usable(slot) && is_in(leases, index);
        let exact = self.find_exact(request.raw(), wanted);
        exact.or_else(|| self.find_superset(request, leases, usable))
    }

    /// The second half of [`CacheState::find`]: a slot with more bytes or more permissions.
    pub(super) fn find_superset(
        &self,
        request: &LeaseRequest,
        leases: Option<&LeaseCounts>,
        usable: impl Fn(&CacheSlot) -> bool,
    ) -> Option<u32> {
        let wanted = |index, slot: &CacheSlot| usable(slot) && is_in(leases, index);
        let (mut raw, asked, range) = (request.raw(), request.permissions, request.range);
        if asked.is_remote() && !self.limits.covering {
            // The remote permissions must match, so an entry can only add local write.
            raw.access |= Permissions::LOCAL_WRITE.flags();
            return self.find_exact(raw, wanted);
        }
        // A local lease never uses an entry with an rkey, whose revocation it would delay.
        let permits =
            |has: Permissions| has.contains(asked) && has.is_remote() == asked.is_remote();
        let serves = |&index: &u32| {
            self.slots.get(index).is_some_and(|slot| {
                slot.state() == SlotState::Cached
                    && slot.request.mm == request.mm
                    && slot.request.range.covers(range)
                    && permits(slot.request.permissions)
                    && usable(slot)
            })
        };
        // With `leases`, a match is both in the trees and in the counts. Walk the two in step, so
        // that the search ends with the shorter.
        let mut buckets = leases.map(LeaseCounts::buckets);
        for has in Permissions::ALL.into_iter().filter(|&has| permits(has)) {
            let tree = (request.mm, has.flags());
            for index in self.ranges.covering(tree, range.start(), range.last()) {
                if wanted(index, self.slots.get(index)?) {
                    return Some(index);
                }
                if let Some(index) = buckets.as_mut()?.next()?.filter(serves) {
                    return Some(index);
                }
            }
        }
        None
    }

    /// Reserves a slot and the bytes for `request`, if both are within the limits.
    pub(super) fn reserve(&mut self, request: &LeaseRequest) -> Option<ReservedSlot> {
        // A miss in a full cache fails here twice before it evicts, so fail early.
        if self.slots.count(SlotList::Free) == 0 {
            return None;
        }
        let bytes = self.bytes.checked_add(request.range.whole_pages().size());
        let bytes = bytes.filter(|&bytes| bytes <= self.limits.bytes)?;
        let index = self.slots.reserve()?;
        self.slots.get_mut(index)?.request = *request;
        self.bytes = bytes;
        let entries = self.slots.allocated();
        let mean_pages = (bytes / PAGE_SIZE).checked_div(entries).unwrap_or(0);
        Some(ReservedSlot {
            index,
            overhead: entries.saturating_mul(SgTable::bytes_with_mr(mean_pages)),
            tree_root: self.ranges.spare.take(),
        })
    }

    /// Stores `entry` in its slot, which gets one user and is cached unless it has been removed.
    ///
    /// For an rkey, [`CacheState::issue_key`] must follow before the lock is dropped.
    pub(super) fn publish(&mut self, reserved: ReservedSlot, of: &LeaseRequest, entry: CacheEntry) {
        let (index, hash) = (reserved.index, self.hasher.hash(of.raw()));
        let Some(slot) = self.slots.publish(index, Some(hash)) else {
            return;
        };
        if let (SlotState::Cached, Some(root)) = (slot.state(), reserved.tree_root) {
            let tree = (of.mm, of.permissions.flags());
            let (first, last) = (of.range.start(), of.range.last());
            self.ranges.insert(index, tree, first, last, root);
        }
        if let Some(reg) = &entry.reg {
            slot.extent = reg.extent;
            slot.is_user_mr = reg.is_user_mr();
        }
        slot.entry = Some(entry);
    }

    /// Frees a reserved slot, whose MMU notifier is gone.
    pub(super) fn free(&mut self, index: u32) {
        self.forget_key(index);
        if let Some(slot) = self.slots.get(index) {
            self.bytes -= slot.request.range.whole_pages().size();
            self.slots.free(index);
        }
    }

    /// Keeps a slot that is not free from being found or cached. Returns whether it was cached.
    pub(super) fn remove(&mut self, index: u32) -> bool {
        self.ranges.remove(index);
        self.slots.remove(index)
    }

    fn overlapping(&self, mm: MmId, first: usize, last: usize) -> impl Iterator<Item = u32> + '_ {
        let trees = Permissions::ALL.into_iter();
        trees.flat_map(move |has| self.ranges.overlapping((mm, has.flags()), first, last))
    }

    /// Removes an entry that overlaps `range`. Returns whether there was one.
    pub(super) fn flush_one(&mut self, mm: MmId, range: AddrRange) -> bool {
        let index = self.overlapping(mm, range.start(), range.last()).next();
        self.stats.flushed += u64::from(index.is_some());
        index.is_some_and(|index| self.remove(index))
    }

    fn evict(&mut self, victim: Option<u32>) -> bool {
        self.stats.evictions += u64::from(victim.is_some());
        victim.is_some_and(|victim| self.remove(victim))
    }

    /// Removes the least recently used of the idle entries. Returns whether there was one.
    pub(super) fn evict_lru(&mut self) -> bool {
        let victim = self.slots.iter(SlotList::Idle).next();
        self.evict(victim)
    }

    /// Removes an idle entry of `mm`, an old one if possible. Returns whether there was one.
    pub(super) fn evict_from(&mut self, mm: MmId) -> bool {
        let is_victim = |&index: &u32| {
            let slot = self.slots.get(index);
            slot.is_some_and(|slot| slot.users() == 0 && slot.request.mm == mm)
        };
        let idle = self.slots.iter(SlotList::Idle);
        let old = idle.take(LRU_SCAN_MAX).find(is_victim);
        self.evict(old.or_else(|| self.overlapping(mm, 0, usize::MAX).find(is_victim)))
    }

    /// Reserves the oldest unused slot, and takes its entry for the caller to destroy.
    #[inline]
    pub(super) fn take_unused(&mut self) -> Option<(u32, CacheEntry)> {
        let index = self.slots.iter(SlotList::Unused).next()?;
        Some((index, self.slots.take(index)?.entry.take()?))
    }

    /// Like [`CacheState::take_unused`], but evicts an idle entry if no slot is unused.
    #[inline]
    pub(super) fn take_unused_or_lru(&mut self) -> Option<(u32, CacheEntry)> {
        let unused = self.slots.iter(SlotList::Unused).next();
        let index = unused.or_else(|| self.slots.iter(SlotList::Idle).next())?;
        self.stats.evictions += u64::from(unused.is_none());
        self.ranges.remove(index);
        Some((index, self.slots.take(index)?.entry.take()?))
    }
}
