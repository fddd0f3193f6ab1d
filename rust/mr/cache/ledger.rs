// SPDX-License-Identifier: GPL-2.0

//! Where each of a cache's slots is. It never allocates once it is made.
//!
//! A slot is *free*, *reserved* by a miss, *cached* or *removed*. The last two may be leased. If not,
//! a cached one is idle, and a removed one is doomed or away with whoever holds `reaping`.

mod keys;

pub(super) use keys::{KeyMemory, KeyState, Revocation, Revocations};

use super::{
    holds::Holds,
    index::{Index, Query, Request, Seed},
    lists::{List, Lists},
    miss::Entry,
};
use crate::{
    mr::lasting::terms::{Extent, Permissions},
    sys::{addr_range::AddrRange, address_space::MmId, memory::LargeVec, random},
    verbs::mr::SgTable,
};
use kernel::{page::PAGE_SIZE, prelude::*};
use keys::Keys;

/// How many of the oldest entries are searched for one of a given process.
const OLDEST: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) entries: u32,
    pub(super) bytes: usize,
    pub(super) covering: bool,
    pub(super) lazy_remote: bool,
}

impl Limits {
    /// Whether the key of a lease with `permissions` dies with its owner's last lease on it.
    pub(super) fn revokes(&self, permissions: Permissions) -> bool {
        permissions.remote() != 0 && !self.lazy_remote
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    Reserved,
    Cached,
    Removed,
}

pub(super) struct Slot {
    request: Request,
    extent: Extent,
    state: State,
    key: KeyState,
    pinned_by_provider: bool,
    /// The holds that owners have on it, and one while its key is being revoked.
    holds: u32,
    /// Tells this use of the slot, or this key of it, from all others of this cache.
    serial: u64,
    /// The ID of the owner that has, or last had, its remote key.
    owner: u64,
    /// The number of its last revocation.
    revocation: u64,
    entry: Option<Entry>,
}

/// One lease, as it is handed out.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub(crate) extent: Extent,
    pub(crate) slot: u32,
    pub(crate) serial: u64,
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

pub(super) struct Ledger {
    slots: LargeVec<Slot>,
    lists: Lists,
    index: Index,
    keys: Keys,
    /// The pages of all slots that are not free.
    bytes: usize,
    last_serial: u64,
    limits: Limits,
    pub(super) counts: Counts,
}

impl Ledger {
    /// About what each slot takes.
    pub(super) const SLOT_BYTES: usize = size_of::<Slot>() + 160;

    pub(super) fn new(limits: Limits) -> Result<Self> {
        let count = limits.entries as usize;
        let mut slots = LargeVec::with_capacity(count, GFP_KERNEL)?;
        let request = Request {
            space: MmId::KERNEL,
            range: AddrRange::new(0, 1)?,
            permissions: Permissions::LOCAL_READ,
        };
        for _ in 0..count {
            slots.push_within_capacity(Slot {
                request,
                extent: Extent::EMPTY,
                state: State::Free,
                key: KeyState::Local,
                pinned_by_provider: false,
                holds: 0,
                serial: 0,
                owner: 0,
                revocation: 0,
                entry: None,
            })?;
        }
        Ok(Self {
            slots,
            lists: Lists::new(limits.entries)?,
            index: Index::new(count)?,
            keys: Keys::default(),
            bytes: 0,
            // A lease of another cache should match nothing here.
            last_serial: u64::from(random::next_u32()) << 30,
            limits,
            counts: Counts::default(),
        })
    }

    pub(super) fn counters(&self) -> [(&'static str, u64); 8] {
        let entries = self.slots.len() - self.lists.len(List::Free);
        [
            ("entries", entries as u64),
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
        let entries = self.slots.len() - self.lists.len(List::Free);
        let pages = (self.bytes / PAGE_SIZE).checked_div(entries).unwrap_or(0);
        entries.saturating_mul(SgTable::bytes_with_mr(pages))
    }

    pub(super) fn idle(&self) -> usize {
        self.lists.len(List::Idle)
    }

    pub(super) fn doomed(&self) -> usize {
        self.lists.len(List::Doomed)
    }

    /// A cached slot for exactly `query` that `wanted` accepts.
    #[inline(always)]
    fn find_exact(&self, query: Query, wanted: impl Fn(u32, &Slot) -> bool) -> Option<u32> {
        self.index.exact(query, |slot| {
            let found = self.slots.get(slot as usize);
            found.is_some_and(|found| found.request.query() == query && wanted(slot, found))
        })
    }

    /// A cached slot for exactly `query`, which has no remote rights.
    #[inline(always)]
    pub(super) fn find_local(&self, query: Query) -> Option<u32> {
        self.find_exact(query, |_, _| true)
    }

    /// A cached slot for exactly `query` that has a lazy key of `owner`.
    #[inline(always)]
    pub(super) fn find_lazy(&self, query: Query, owner: u64) -> Option<u32> {
        self.find_exact(query, |_, slot| {
            slot.key == KeyState::Lazy && slot.owner == owner
        })
    }

    /// Any cached slot whose key may serve `request` of `owner`, and that is among those `held`, if
    /// that is given.
    pub(super) fn find(&self, request: &Request, owner: u64, held: Option<&Holds>) -> Option<u32> {
        self.search(request, held, |slot| {
            slot.key == KeyState::Local || slot.has_key_of(owner)
        })
    }

    /// Any cached slot with the range and rights for `request` that is `usable`, and among those
    /// `held`, if that is given.
    fn search(
        &self,
        request: &Request,
        held: Option<&Holds>,
        usable: impl Fn(&Slot) -> bool,
    ) -> Option<u32> {
        let wanted = |index, slot: &Slot| usable(slot) && held.is_none_or(|held| held.has(index));
        let (mut query, asked, covering) =
            (request.query(), request.permissions, self.limits.covering);
        if let Some(slot) = self.find_exact(query, wanted) {
            return Some(slot);
        }
        if asked.remote() != 0 && !covering {
            // With the same remote rights, only local write can be more.
            query.flags |= Permissions::LOCAL_WRITE.flags();
            return self.find_exact(query, wanted);
        }
        // A local lease never holds a remote key, whose life it would prolong.
        let suit = move |has: Permissions| {
            has.contains(asked) && (has.remote() == 0) == (asked.remote() == 0)
        };
        let serves = |&slot: &u32| {
            self.slots.get(slot as usize).is_some_and(|slot| {
                let has = &slot.request;
                slot.state == State::Cached
                    && has.space == request.space
                    && has.range.covers(request.range)
                    && suit(has.permissions)
                    && usable(slot)
            })
        };
        // A match is both larger and held, so the search can end with the shorter of those lists.
        let mut places = held.map(Holds::places);
        for has in Permissions::ALL.into_iter().filter(|&has| suit(has)) {
            for slot in self.index.covering(request, has) {
                let found = self.slots.get(slot as usize);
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

    /// Counts a lease on a slot. `first` tells that it makes a new hold.
    #[inline(always)]
    pub(super) fn enter(&mut self, index: u32, first: bool) -> Option<&Slot> {
        let slot = self.slots.get_mut(index as usize)?;
        if slot.holds == 0 {
            self.lists.remove(List::Idle, index);
        }
        // Each owner is an allocation and has two holds at most, so 32 bits do not run out.
        slot.holds = slot.holds.wrapping_add(first.into());
        Some(slot)
    }

    /// Whether the slot is in the use that `serial` names, and whether it is still cached.
    #[inline]
    pub(super) fn is_cached(&self, slot: u32, serial: u64) -> Option<bool> {
        let slot = self.slots.get(slot as usize)?;
        (slot.serial == serial).then_some(slot.state == State::Cached)
    }

    /// A hold on the slot has ended. Returns whether that dooms it.
    #[inline(always)]
    pub(super) fn leave(&mut self, index: u32) -> bool {
        let Some(slot) = self.slots.get_mut(index as usize) else {
            return false;
        };
        slot.holds = slot.holds.wrapping_sub(1);
        match (slot.holds, slot.state) {
            (0, State::Cached) => self.lists.push(List::Idle, index),
            (0, _) => return self.lists.push(List::Doomed, index).is_some(),
            _ => None,
        };
        false
    }

    /// Takes a slot, and its share of the bytes, if both are within the limits.
    pub(super) fn reserve(&mut self, request: &Request) -> Option<u32> {
        let bytes = self.bytes.checked_add(request.range.whole_pages().size());
        let bytes = bytes.filter(|&bytes| bytes <= self.limits.bytes)?;
        let index = self.lists.pop(List::Free)?;
        let slot = self.slots.get_mut(index as usize)?;
        (self.bytes, self.last_serial) = (bytes, self.last_serial.wrapping_add(1));
        (slot.request, slot.state, slot.serial) = (*request, State::Reserved, self.last_serial);
        Some(index)
    }

    /// Whether the memory of a reserved slot has changed.
    pub(super) fn is_spoilt(&self, index: u32) -> bool {
        let slot = self.slots.get(index as usize);
        slot.is_some_and(|slot| slot.state == State::Removed)
    }

    /// Leases a reserved slot to one owner, and caches it unless it is spoilt. A remote key still
    /// has to be issued.
    pub(super) fn publish(&mut self, index: u32, entry: Entry, seed: Seed) -> Option<Grant> {
        let slot = self.slots.get_mut(index as usize)?;
        (slot.extent, slot.holds) = (entry.extent(), 1);
        slot.pinned_by_provider = entry.is_pinned_by_provider();
        slot.entry = Some(entry);
        if slot.state == State::Reserved {
            slot.state = State::Cached;
            self.index.insert(index, &slot.request, seed);
        }
        Some(slot.grant(index, None))
    }

    /// Frees a slot that is reserved or away, and whose watch has ended.
    pub(super) fn free(&mut self, index: u32) {
        self.forget_key(index);
        if let Some(slot) = self.slots.get_mut(index as usize) {
            (slot.state, slot.serial) = (State::Free, 0);
            self.bytes -= slot.request.range.whole_pages().size();
            self.lists.push(List::Free, index);
        }
    }

    /// Keeps a slot from serving again. Returns whether it was cached.
    pub(super) fn remove(&mut self, index: u32) -> bool {
        let Some(slot) = self.slots.get_mut(index as usize) else {
            return false;
        };
        if core::mem::replace(&mut slot.state, State::Removed) != State::Cached {
            return false;
        }
        self.index.remove(index, &slot.request);
        if slot.holds == 0 {
            self.lists.remove(List::Idle, index);
            self.lists.push(List::Doomed, index);
        }
        true
    }

    pub(super) fn first_overlapping(&self, space: MmId, range: AddrRange) -> Option<u32> {
        self.index
            .overlapping(space, range.start(), range.last())
            .next()
    }

    /// Dooms the least recently used entry, or an old one of `space`. Returns whether there was one.
    pub(super) fn evict(&mut self, space: Option<MmId>) -> bool {
        let suits = |&index: &u32| {
            self.slots.get(index as usize).is_some_and(|slot| {
                slot.holds == 0 && space.is_none_or(|space| space == slot.request.space)
            })
        };
        let old = self.lists.iter(List::Idle).take(OLDEST).find(suits);
        let victim = old.or_else(|| self.index.overlapping(space?, 0, usize::MAX).find(suits));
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
    pub(super) fn take_doomed(&mut self) -> Option<(u32, Entry)> {
        let index = self.lists.pop(List::Doomed)?;
        Some((index, self.slots.get_mut(index as usize)?.entry.take()?))
    }
}

impl Slot {
    /// A lease of `part` of the slot, or else of all.
    #[inline(always)]
    pub(super) fn grant(&self, slot: u32, part: Option<AddrRange>) -> Grant {
        let mut extent = self.extent;
        if let Some(part) = part {
            let skipped = part.start().wrapping_sub(self.request.range.start());
            extent.address = extent.address.wrapping_add(skipped as u64);
            extent.size = part.size() as u64;
        }
        let serial = self.serial;
        Grant {
            extent,
            slot,
            serial,
        }
    }
}
