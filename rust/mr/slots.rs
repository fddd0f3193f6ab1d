// SPDX-License-Identifier: GPL-2.0

//! The keyed cache engine, under the registration cache and FMR pools.
//!
//! [`SlotTable`] is a fixed array with a hash table over it, a use count for each slot, and LRU
//! lists. It allocates only in [`SlotTable::new`], so its owner can keep it under a spinlock. The
//! owner supplies the hashes and each slot's value, and registers and deregisters MRs outside its
//! lock.
//!
//! ```text
//!       reserve            publish           remove
//! Free ---------> Reserved -------> Cached ---------> Removed
//!   ^              |    ^             |                  |
//!   +---- free ----+    +--- take ----+------------------+
//! ```
//!
//! A reserved slot can be removed too, if its memory changes while it is being registered. It then
//! stays on no list, and is not cached when it is published.
//!
//! A cached or removed slot may have users. Without any, a cached slot is on [`SlotList::Idle`] and
//! a removed one on [`SlotList::Unused`]: the cache then destroys its entry, and an FMR pool keeps
//! it as a clean FMR. A lease names its slot by index and serial number, so a stale lease, or one
//! from another cache, matches no slot.

mod lists;

pub(crate) use lists::SlotList;

use crate::sys::{random, HashTable, LargeVec};
use core::ops::{Deref, DerefMut};
use kernel::prelude::*;
use lists::SlotLists;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SlotState {
    Free,
    /// One thread owns it, and is registering or deregistering its MR.
    Reserved,
    /// It can serve new users.
    Cached,
    /// It serves only the users that it has.
    Removed,
}

/// One entry of [`SlotTable`]. It dereferences to the owner's value.
pub(crate) struct TableSlot<T> {
    value: T,
    state: SlotState,
    /// Its hash, while it is in the table.
    hash: Option<u32>,
    /// This and `serial` cannot overflow 64 bits, so they skip the overflow checks.
    users: u64,
    serial: u64,
}

impl<T> TableSlot<T> {
    #[inline]
    pub(crate) fn state(&self) -> SlotState {
        self.state
    }

    #[inline]
    pub(crate) fn users(&self) -> u64 {
        self.users
    }

    /// Identifies this use of the slot. It is below 2^63, and is 0 until the slot is published.
    #[inline]
    pub(crate) fn serial(&self) -> u64 {
        self.serial
    }
}

impl<T> Deref for TableSlot<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for TableSlot<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

pub(crate) struct SlotTable<T> {
    slots: LargeVec<TableSlot<T>>,
    lists: SlotLists,
    /// Each value is a slot's index plus one.
    table: HashTable,
    last_serial: u64,
}

impl<T> SlotTable<T> {
    /// Makes `count` free slots, each with a `value()`.
    pub(crate) fn new(count: u32, value: impl Fn() -> T) -> Result<Self> {
        let mut slots = LargeVec::with_capacity(count as usize, GFP_KERNEL)?;
        for _ in 0..count {
            slots.push_within_capacity(TableSlot {
                value: value(),
                state: SlotState::Free,
                hash: None,
                users: 0,
                serial: 0,
            })?;
        }
        Ok(Self {
            slots,
            lists: SlotLists::new(count)?,
            // The spare room keeps the probe sequences short.
            table: HashTable::new((count as usize).saturating_mul(2))?,
            // A random start keeps another cache's leases from matching.
            last_serial: u64::from(random::next_u32()) << 30,
        })
    }

    #[inline(always)]
    pub(crate) fn get(&self, index: u32) -> Option<&TableSlot<T>> {
        self.slots.get(index as usize)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, index: u32) -> Option<&mut TableSlot<T>> {
        self.slots.get_mut(index as usize)
    }

    /// How many slots are not free.
    pub(crate) fn allocated(&self) -> usize {
        self.slots.len() - self.lists.len(SlotList::Free)
    }

    #[inline]
    pub(crate) fn count(&self, list: SlotList) -> usize {
        self.lists.len(list)
    }

    /// The slots on `list`, oldest first.
    pub(crate) fn iter(&self, list: SlotList) -> impl Iterator<Item = u32> + '_ {
        self.lists.iter(list)
    }

    pub(crate) fn newest(&self, list: SlotList) -> Option<u32> {
        self.lists.newest(list)
    }

    /// A cached slot with `hash` that `wanted` accepts.
    #[inline(always)]
    pub(crate) fn find(
        &self,
        hash: u32,
        wanted: impl Fn(u32, &TableSlot<T>) -> bool,
    ) -> Option<u32> {
        let accepts = |index| self.get(index).is_some_and(|slot| wanted(index, slot));
        let probe = self.table.find(hash, |value| accepts(value - 1));
        probe.value.checked_sub(1)
    }

    /// Adds `users` to a slot that is cached or has users already.
    #[inline(always)]
    pub(crate) fn acquire(&mut self, index: u32, users: u64) -> Option<&mut TableSlot<T>> {
        let slot = self.slots.get_mut(index as usize)?;
        if slot.users == 0 {
            self.lists.remove(SlotList::Idle, index);
        }
        slot.users = slot.users.wrapping_add(users);
        Some(slot)
    }

    /// Drops one user of a slot that has any. Returns whether that put it on [`SlotList::Unused`].
    #[inline(always)]
    pub(crate) fn release(&mut self, index: u32) -> bool {
        let Some(slot) = self.slots.get_mut(index as usize) else {
            return false;
        };
        slot.users = slot.users.wrapping_sub(1);
        match (slot.users, slot.state) {
            (0, SlotState::Cached) => self.lists.push(SlotList::Idle, index),
            (0, _) => return self.lists.push(SlotList::Unused, index).is_some(),
            _ => None,
        };
        false
    }

    /// Puts a slot that is cached or has users on [`SlotList::Revoking`], which counts as a user.
    pub(crate) fn begin_revoking(&mut self, index: u32) {
        self.acquire(index, 1);
        self.lists.push(SlotList::Revoking, index);
    }

    pub(crate) fn end_revoking(&mut self, index: u32) {
        self.lists.remove(SlotList::Revoking, index);
        self.release(index);
    }

    /// Reserves a free slot.
    pub(crate) fn reserve(&mut self) -> Option<u32> {
        let index = self.iter(SlotList::Free).next()?;
        self.lists.remove(SlotList::Free, index);
        self.get_mut(index)?.state = SlotState::Reserved;
        Some(index)
    }

    /// Gives a slot a new serial, which no earlier lease matches.
    pub(crate) fn renew_serial(&mut self, index: u32) -> Option<&mut TableSlot<T>> {
        let slot = self.slots.get_mut(index as usize)?;
        self.last_serial = self.last_serial.wrapping_add(1);
        slot.serial = self.last_serial;
        Some(slot)
    }

    /// Gives a reserved slot its first user, and caches it unless it was removed meanwhile.
    ///
    /// Without a `hash`, [`SlotTable::find`] does not find it.
    pub(crate) fn publish(&mut self, index: u32, hash: Option<u32>) -> Option<&mut TableSlot<T>> {
        let slot = self.slots.get_mut(index as usize)?;
        slot.users = 1;
        if slot.state == SlotState::Reserved {
            slot.state = SlotState::Cached;
            slot.hash = hash;
            if let Some(hash) = hash {
                // The table has room for every slot.
                self.table.set(self.table.find(hash, |_| false), index + 1);
            }
        }
        self.renew_serial(index)
    }

    /// Keeps a slot that is not free from being found or cached. Returns whether it was cached.
    pub(crate) fn remove(&mut self, index: u32) -> bool {
        let Some(slot) = self.slots.get_mut(index as usize) else {
            return false;
        };
        if core::mem::replace(&mut slot.state, SlotState::Removed) != SlotState::Cached {
            return false;
        }
        if let Some(hash) = slot.hash.take() {
            let probe = self.table.find(hash, |value| value == index + 1);
            self.table.remove(probe);
        }
        if slot.users == 0 {
            self.lists.remove(SlotList::Idle, index);
            self.lists.push(SlotList::Unused, index);
        }
        true
    }

    /// Reserves a slot that is idle or unused, or whose only user is the caller.
    pub(crate) fn take(&mut self, index: u32) -> Option<&mut TableSlot<T>> {
        self.remove(index);
        let slot = self.slots.get_mut(index as usize)?;
        if core::mem::take(&mut slot.users) == 0 {
            self.lists.remove(SlotList::Unused, index);
        }
        slot.state = SlotState::Reserved;
        Some(slot)
    }

    /// Puts a reserved slot on [`SlotList::Unused`].
    pub(crate) fn put_unused(&mut self, index: u32) {
        self.remove(index);
        self.lists.push(SlotList::Unused, index);
    }

    /// Frees a slot that was reserved.
    pub(crate) fn free(&mut self, index: u32) {
        if let Some(slot) = self.slots.get_mut(index as usize) {
            slot.state = SlotState::Free;
            slot.serial = 0;
            self.lists.push(SlotList::Free, index);
        }
    }
}
