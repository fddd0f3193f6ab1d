// SPDX-License-Identifier: GPL-2.0

//! Doubly linked lists of slot indices, in one array. A slot is on at most one list.

use crate::sys::LargeVec;
use kernel::prelude::*;

#[derive(Clone, Copy)]
pub(crate) enum SlotList {
    Free,
    /// Cached and without users, the least recently used first.
    Idle,
    /// Out of the cache and without users, but it still has its MR.
    Unused,
    /// Its key is being revoked. The oldest revocation is first.
    Revoking,
}

const LISTS: u32 = 4;

#[derive(Clone, Copy)]
struct SlotLink {
    prev: u32,
    next: u32,
}

/// Circular lists, like `list_head`. The first `LISTS` links are the heads, and slot `n` has link
/// `n + LISTS`.
pub(super) struct SlotLists {
    links: LargeVec<SlotLink>,
    lengths: [usize; LISTS as usize],
}

impl SlotLists {
    /// All slots start in [`SlotList::Free`].
    pub(super) fn new(slots: u32) -> Result<Self> {
        let count = slots.checked_add(LISTS).ok_or(E2BIG)?;
        let mut links = LargeVec::with_capacity(count as usize, GFP_KERNEL)?;
        for next in 0..count {
            links.push_within_capacity(SlotLink { prev: next, next })?;
        }
        let lengths = [0; LISTS as usize];
        let mut lists = Self { links, lengths };
        for slot in 0..slots {
            lists.push(SlotList::Free, slot);
        }
        Ok(lists)
    }

    #[inline]
    pub(super) fn len(&self, list: SlotList) -> usize {
        self.lengths[list as usize]
    }

    /// Appends a slot that is in no list.
    #[inline(always)]
    pub(super) fn push(&mut self, list: SlotList, slot: u32) -> Option<()> {
        let (links, next, this) = (&mut self.links[..], list as u32, slot.wrapping_add(LISTS));
        let prev = core::mem::replace(&mut links.get_mut(next as usize)?.prev, this);
        links.get_mut(prev as usize)?.next = this;
        *links.get_mut(this as usize)? = SlotLink { prev, next };
        self.lengths[list as usize] = self.len(list).wrapping_add(1);
        Some(())
    }

    /// Takes out a slot that is in `list`.
    #[inline(always)]
    pub(super) fn remove(&mut self, list: SlotList, slot: u32) -> Option<()> {
        let links = &mut self.links[..];
        let SlotLink { prev, next } = *links.get(slot.wrapping_add(LISTS) as usize)?;
        links.get_mut(prev as usize)?.next = next;
        links.get_mut(next as usize)?.prev = prev;
        self.lengths[list as usize] = self.len(list).wrapping_sub(1);
        Some(())
    }

    pub(super) fn newest(&self, list: SlotList) -> Option<u32> {
        self.links.get(list as usize)?.prev.checked_sub(LISTS)
    }

    /// The slots of `list`, oldest first.
    pub(super) fn iter(&self, list: SlotList) -> impl Iterator<Item = u32> + '_ {
        let mut at = list as u32;
        core::iter::from_fn(move || {
            at = self.links.get(at as usize)?.next;
            at.checked_sub(LISTS)
        })
    }
}
