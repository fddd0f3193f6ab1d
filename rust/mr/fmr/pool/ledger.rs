// SPDX-License-Identifier: GPL-2.0

//! Where each of a pool's slots is, and the cache. It never allocates once it is made.
//!
//! A slot is *bare* (no window), *clean* (an unmapped one), *busy* (being mapped, or leased),
//! *dirty* (released, with a key that still works), or away while its key is killed.

use super::batches::Batches;
use crate::{
    mr::fmr::{mr::DetachedMr, setup::Request, window::Window, FmrMapping, Grant},
    sys::memory::LargeVec,
};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// Numbers the mappings of all pools, so that a stale or foreign [`Grant`] matches no slot.
static LAST_SERIAL: Atomic<u64> = Atomic::new(0);

#[derive(Default)]
struct Slot {
    window: Option<KBox<Window>>,
    users: u64,
    serial: u64,
    /// Its index in `dirty`, while it is there.
    dirty_at: u32,
    /// While it is cached: its bucket, and the next slot in that.
    bucket: Option<u32>,
    next: Option<u32>,
    /// The teardown could not kill its key.
    leaked: bool,
}

/// When the flusher is due to run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Due {
    Never,
    AtAgeLimit,
    Now,
}

pub(super) enum Claim {
    /// The slot is now busy, and this is its window if it had one.
    Slot(u32, Option<KBox<Window>>),
    /// A flush will make a slot clean.
    AfterFlush,
    Nothing,
    Closed,
}

/// A stack with room for every slot.
struct Indices(LargeVec<u32>);

impl Indices {
    fn new(size: u32) -> Result<Self> {
        Ok(Self(LargeVec::with_capacity(size as usize, GFP_KERNEL)?))
    }

    #[inline]
    fn push(&mut self, index: u32) {
        // A slot is on one stack at most, so there is room.
        let _ = self.0.push_within_capacity(index);
    }
}

pub(super) struct Ledger {
    slots: LargeVec<Slot>,
    bare: Indices,
    clean: Indices,
    dirty: Indices,
    /// A power of two of them, or none without a cache.
    buckets: LargeVec<Option<u32>>,
    watermark: usize,
    pub(super) busy: usize,
    pub(super) due: Due,
    pub(super) batches: Batches,
    pub(super) closed: bool,
    /// The teardown has destroyed the MRs of all slots.
    pub(super) released: bool,
    pub(super) hits: u64,
    pub(super) misses: u64,
}

impl Ledger {
    pub(super) fn new(size: u32, watermark: u32, cache: bool) -> Result<Self> {
        let buckets = size.checked_next_power_of_two().ok_or(EINVAL)? * u32::from(cache);
        let mut ledger = Self {
            slots: LargeVec::with_capacity(size as usize, GFP_KERNEL)?,
            bare: Indices::new(size)?,
            clean: Indices::new(size)?,
            dirty: Indices::new(size)?,
            buckets: LargeVec::from_elem(None, buckets as usize, GFP_KERNEL)?,
            watermark: watermark as usize,
            busy: 0,
            due: Due::Never,
            batches: Batches::default(),
            closed: false,
            released: false,
            hits: 0,
            misses: 0,
        };
        for index in 0..size {
            ledger.slots.push_within_capacity(Slot::default())?;
            ledger.bare.push(index);
        }
        Ok(ledger)
    }

    pub(super) fn allocated(&self) -> usize {
        self.slots.len() - self.bare.0.len()
    }

    pub(super) fn dirty(&self) -> usize {
        self.dirty.0.len()
    }

    /// Without a cache, this is past the end.
    #[inline]
    fn bucket_of(&self, hash: u64) -> usize {
        (hash >> 40) as usize & self.buckets.len().wrapping_sub(1)
    }

    /// Shares a cached mapping, whether that is leased or dirty.
    #[inline(always)]
    pub(super) fn hit(&mut self, request: Request<'_>) -> Option<Grant> {
        let mut index = (*self.buckets.get(self.bucket_of(request.hash()))?)?;
        let (slot, mapping) = loop {
            let slot = self.slots.get_mut(index as usize)?;
            match slot.window.as_ref()?.serves(request) {
                Some(mapping) => break (slot, mapping),
                None => index = slot.next?,
            }
        };
        // 64 bits do not run out.
        slot.users = slot.users.wrapping_add(1);
        self.hits = self.hits.wrapping_add(1);
        let (serial, place) = (slot.serial, slot.dirty_at);
        if slot.users == 1 {
            self.busy = self.busy.wrapping_add(1);
            self.leave_dirty(place);
        }
        Some(Grant {
            mapping,
            slot: index,
            serial,
        })
    }

    /// Fills `place` in the dirty stack with its last slot.
    #[inline]
    fn leave_dirty(&mut self, place: u32) -> Option<()> {
        let last = self.dirty.0.pop()?;
        *self.dirty.0.get_mut(place as usize)? = last;
        self.slots.get_mut(last as usize)?.dirty_at = place;
        Some(())
    }

    /// Ends one use lazily. Returns when to run the flusher, if that is sooner than was planned.
    #[inline(always)]
    pub(super) fn release(&mut self, index: u32, serial: u64) -> Result<Due> {
        let slot = self.slots.get_mut(index as usize);
        let slot = slot.filter(|slot| slot.serial == serial).ok_or(EINVAL)?;
        slot.users = slot.users.checked_sub(1).ok_or(EINVAL)?;
        if slot.users != 0 {
            return Ok(Due::Never);
        }
        slot.dirty_at = self.dirty.0.len() as u32;
        self.dirty.push(index);
        self.busy = self.busy.wrapping_sub(1);
        let due = match self.dirty() >= self.watermark {
            true => Due::Now,
            false => Due::AtAgeLimit,
        };
        if due <= self.due {
            return Ok(Due::Never);
        }
        self.due = due;
        Ok(due)
    }

    /// Ends the only use of a slot, in a pool that is not lazy. The slot stays busy.
    pub(super) fn take_leased(&mut self, index: u32, serial: u64) -> Result<KBox<Window>> {
        let slot = self.slots.get_mut(index as usize);
        let slot = slot.filter(|slot| slot.serial == serial).ok_or(EINVAL)?;
        slot.users = slot.users.checked_sub(1).ok_or(EINVAL)?;
        let mut window = slot.window.take().ok_or(EINVAL)?;
        (window.op.slot, window.op.busy) = (index, true);
        Ok(window)
    }

    /// Finds a slot for a new mapping; a bare one only if `may_grow`.
    pub(super) fn claim(&mut self, may_grow: bool) -> Claim {
        if self.closed {
            return Claim::Closed;
        }
        let clean = self.clean.0.pop();
        match clean.or_else(|| may_grow.then(|| self.bare.0.pop()).flatten()) {
            Some(index) => {
                self.busy += 1;
                Claim::Slot(index, self.take_window(index))
            }
            None if self.allocated() > self.busy => Claim::AfterFlush,
            None => Claim::Nothing,
        }
    }

    /// Gives back a claimed slot that got no mapping.
    pub(super) fn unclaim(&mut self, index: u32, window: Option<KBox<Window>>) {
        self.busy -= 1;
        self.shelve(index, window);
    }

    /// Leases a claimed slot, whose window now has `mapping` for a request with `hash`.
    pub(super) fn publish(
        &mut self,
        index: u32,
        window: KBox<Window>,
        hash: u64,
        mapping: FmrMapping,
    ) -> Grant {
        let serial = LAST_SERIAL.fetch_add(1, Relaxed).wrapping_add(1);
        let bucket = self.bucket_of(hash);
        let head = self.buckets.get_mut(bucket);
        if let Some(slot) = self.slots.get_mut(index as usize) {
            *slot = Slot {
                window: Some(window),
                users: 1,
                serial,
                dirty_at: 0,
                bucket: head.is_some().then_some(bucket as u32),
                next: head.and_then(|head| head.replace(index)),
                leaked: false,
            };
        }
        Grant {
            mapping,
            slot: index,
            serial,
        }
    }

    /// Gives a bare slot `window`, or returns that if there is none.
    pub(super) fn furnish(&mut self, window: KBox<Window>) -> Option<KBox<Window>> {
        let Some(index) = self.bare.0.pop() else {
            return Some(window);
        };
        self.shelve(index, Some(window));
        None
    }

    /// Makes a slot clean or, without an MR, bare.
    pub(super) fn shelve(&mut self, index: u32, window: Option<KBox<Window>>) {
        let window = window.filter(|window| window.has_mr());
        match window {
            Some(_) => self.clean.push(index),
            None => self.bare.push(index),
        }
        if let Some(slot) = self.slots.get_mut(index as usize) {
            slot.window = window;
        }
    }

    pub(super) fn take_window(&mut self, index: u32) -> Option<KBox<Window>> {
        self.slots.get_mut(index as usize)?.window.take()
    }

    /// Takes a dirty slot away, and out of the cache.
    pub(super) fn take_dirty(&mut self) -> Option<KBox<Window>> {
        let index = self.dirty.0.pop()?;
        self.uncache(index);
        let mut window = self.take_window(index)?;
        (window.op.slot, window.op.busy) = (index, false);
        Some(window)
    }

    /// Makes a clean slot bare, if the pool has more than `min` windows.
    pub(super) fn take_surplus(&mut self, min: usize) -> Option<KBox<Window>> {
        let index = (self.allocated() > min).then(|| self.clean.0.pop())??;
        self.bare.push(index);
        self.take_window(index)
    }

    /// For the teardown. A leased slot keeps its window, as space for the callback of its release.
    pub(super) fn detach_mr(&mut self, index: u32) -> Option<DetachedMr> {
        let slot = self.slots.get_mut(index as usize)?;
        let mr = slot.window.as_mut()?.detach_mr();
        if slot.users == 0 {
            slot.window = None;
        }
        Some(mr)
    }

    pub(super) fn set_leaked(&mut self, index: u32) {
        if let Some(slot) = self.slots.get_mut(index as usize) {
            slot.leaked = true;
        }
    }

    /// Fails with `ENOTRECOVERABLE` after [`Ledger::set_leaked`].
    pub(super) fn check_leaked(&self, index: u32) -> Result {
        match self.slots.get(index as usize) {
            Some(slot) if slot.leaked => Err(ENOTRECOVERABLE),
            _ => Ok(()),
        }
    }

    fn uncache(&mut self, index: u32) -> Option<()> {
        let slot = self.slots.get_mut(index as usize)?;
        let (bucket, after) = (slot.bucket.take()?, slot.next.take());
        let mut link = self.buckets.get_mut(bucket as usize)?;
        while let Some(other) = link.filter(|&other| other != index) {
            link = &mut self.slots.get_mut(other as usize)?.next;
        }
        *link = after;
        Some(())
    }
}
