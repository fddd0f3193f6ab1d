// SPDX-License-Identifier: GPL-2.0

//! What an FMR pool's spinlock protects: its [`SlotTable`], its counters, and the state of its
//! flushes.
//!
//! | Slot                | FMR                                                     |
//! | ------------------- | ------------------------------------------------------- |
//! | free                | not allocated                                           |
//! | unused              | *clean*: not mapped                                     |
//! | reserved            | out of the slot, while it is mapped or unmapped         |
//! | cached, with users  | *leased*                                                |
//! | cached and idle     | *dirty*: released, but its key is still valid           |
//!
//! The `take_*` methods move an FMR out of its slot. It comes back through
//! [`FmrPoolState::publish`] if it is mapped, and otherwise through [`FmrPoolState::put_back`].
//!
//! Nothing here sleeps: an FMR is dropped under the lock only if it has no MR.

use super::batches::FlushBatches;
use crate::mr::{
    fmr::{mr::FmrMr, pages::PagesDmaRef, request::MapRequest, FmrLeaseId, RawFmrLease},
    reg::Reg,
    slots::{SlotList, SlotTable, TableSlot},
};
use kernel::prelude::*;

#[derive(Default)]
struct FmrSlot {
    mr: Option<KBox<FmrMr>>,
    /// The pool's teardown could not revoke the key.
    leaked: bool,
}

/// Describes a lease on the slot at `index`, which has a mapped FMR.
#[inline(always)]
fn lease_on(index: u32, slot: &TableSlot<FmrSlot>) -> Option<RawFmrLease> {
    let (mapping, serial) = (slot.mr.as_ref()?.mapping()?, slot.serial());
    let id = FmrLeaseId {
        slot: index,
        serial,
    };
    Some(RawFmrLease { mapping, id })
}

/// How the flush work is scheduled, from the least urgent to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FlushSchedule {
    None,
    AtAgeLimit,
    Now,
}

pub(super) struct FmrPoolState {
    slots: SlotTable<FmrSlot>,
    /// The number of slots that are leased, or whose FMR is out with `op.busy` set. A flush makes
    /// every other allocated FMR clean, so a map can wait for those.
    pub(super) busy: usize,
    /// The number of FMRs that the shrinker has asked the flush work to free.
    pub(super) nr_to_free: usize,
    pub(super) scheduled: FlushSchedule,
    pub(super) batches: FlushBatches,
    /// The teardown has begun, so maps fail.
    pub(super) closed: bool,
    /// The teardown has deregistered the MRs of all slots.
    pub(super) released: bool,
    pub(super) hits: u64,
    pub(super) misses: u64,
}

impl FmrPoolState {
    pub(super) fn new(size: u32) -> Result<Self> {
        Ok(Self {
            slots: SlotTable::new(size, FmrSlot::default)?,
            busy: 0,
            nr_to_free: 0,
            scheduled: FlushSchedule::None,
            batches: FlushBatches::default(),
            closed: false,
            released: false,
            hits: 0,
            misses: 0,
        })
    }

    pub(super) fn allocated(&self) -> usize {
        self.slots.allocated()
    }

    #[inline]
    pub(super) fn dirty(&self) -> usize {
        self.slots.count(SlotList::Idle)
    }

    /// Adds a lease to the cached mapping of `request`, which may be leased or dirty.
    #[inline(always)]
    pub(super) fn lookup(&mut self, request: MapRequest<'_>) -> Option<RawFmrLease> {
        let matches = |slot: &FmrSlot| slot.mr.as_ref().is_some_and(|mr| mr.matches(request));
        let index = self.slots.find(request.hash(), |_, slot| matches(slot))?;
        let slot = self.slots.acquire(index, 1)?;
        self.hits = self.hits.wrapping_add(1);
        self.busy = self.busy.wrapping_add(usize::from(slot.users() == 1));
        lease_on(index, slot)
    }

    /// The number of leases on the slot of `id`. Fails with `EINVAL` if `id` is not one of them.
    #[inline(always)]
    fn leases(&self, id: FmrLeaseId) -> Result<u64> {
        match self.slots.get(id.slot) {
            Some(slot) if slot.serial() == id.serial && slot.users() != 0 => Ok(slot.users()),
            _ => Err(EINVAL),
        }
    }

    /// Ends a lease in a lazy pool. Returns how the caller must schedule the flush work, which is
    /// not at all if that is scheduled soon enough already.
    #[inline(always)]
    pub(super) fn release(&mut self, id: FmrLeaseId, watermark: u32) -> Result<FlushSchedule> {
        let is_last = self.leases(id)? == 1;
        self.slots.release(id.slot);
        self.busy = self.busy.wrapping_sub(usize::from(is_last));
        let needed = if self.dirty() >= watermark as usize {
            FlushSchedule::Now
        } else {
            FlushSchedule::AtAgeLimit
        };
        if !is_last || needed <= self.scheduled {
            return Ok(FlushSchedule::None);
        }
        self.scheduled = needed;
        Ok(needed)
    }

    /// Reserves a slot and takes its FMR out. With `busy`, the slot is busy until the FMR is back.
    fn take(&mut self, index: u32, busy: bool) -> Option<KBox<FmrMr>> {
        let mut mr = self.slots.take(index)?.mr.take()?;
        mr.op.slot = index;
        mr.op.busy = busy;
        self.busy += usize::from(busy);
        Some(mr)
    }

    /// Ends a lease in a pool that is not lazy, where it is the slot's only one.
    pub(super) fn take_leased(&mut self, id: FmrLeaseId, busy: bool) -> Result<KBox<FmrMr>> {
        self.leases(id)?;
        self.busy -= 1;
        self.take(id.slot, busy).ok_or(EINVAL)
    }

    /// Takes the most recently used clean FMR.
    pub(super) fn take_clean(&mut self, busy: bool) -> Option<KBox<FmrMr>> {
        self.take(self.slots.newest(SlotList::Unused)?, busy)
    }

    /// Takes the least recently used dirty FMR.
    pub(super) fn take_dirty(&mut self, busy: bool) -> Option<KBox<FmrMr>> {
        let index = self.slots.iter(SlotList::Idle).next()?;
        self.take(index, busy)
    }

    /// Takes a clean FMR that the shrinker has asked for, and frees its slot. Keeps `min` FMRs.
    pub(super) fn take_to_free(&mut self, min: usize) -> Option<KBox<FmrMr>> {
        if self.nr_to_free == 0 || self.allocated() <= min {
            self.nr_to_free = 0;
            return None;
        }
        let Some(mr) = self.take_clean(false) else {
            // Only the end of a batch would make more FMRs clean.
            if self.batches.is_idle() {
                self.nr_to_free = 0;
            }
            return None;
        };
        self.nr_to_free -= 1;
        self.slots.free(mr.op.slot);
        Some(mr)
    }

    /// Reserves a free slot for a new FMR, and counts it as busy.
    pub(super) fn reserve(&mut self) -> Option<u32> {
        self.slots.reserve().inspect(|_| self.busy += 1)
    }

    /// Undoes [`FmrPoolState::reserve`].
    pub(super) fn unreserve(&mut self, index: u32) {
        self.busy -= 1;
        self.slots.free(index);
    }

    /// Puts a mapped FMR back with its first lease. Its slot stays busy.
    pub(super) fn publish(&mut self, mr: KBox<FmrMr>) -> Option<RawFmrLease> {
        let index = mr.op.slot;
        let slot = self.slots.publish(index, mr.op.hash)?;
        slot.mr = Some(mr);
        lease_on(index, slot)
    }

    /// Puts an unmapped FMR back as clean. If it has lost its MR, frees it and its slot instead.
    pub(super) fn put_back(&mut self, mr: KBox<FmrMr>) {
        let index = mr.op.slot;
        self.busy -= usize::from(mr.op.busy);
        match self.slots.get_mut(index) {
            Some(slot) if mr.has_mr() => {
                slot.mr = Some(mr);
                self.slots.put_unused(index);
            }
            _ => self.slots.free(index),
        }
    }

    /// Takes a slot's MR for the teardown to deregister.
    ///
    /// A leased slot keeps its [`FmrMr`], which stores the callback of an asynchronous release.
    pub(super) fn take_reg(&mut self, index: u32) -> Option<Reg<PagesDmaRef>> {
        let slot = self.slots.get_mut(index)?;
        let reg = slot.mr.as_mut()?.take_reg();
        if slot.users() == 0 {
            slot.mr = None;
        }
        Some(reg)
    }

    pub(super) fn set_leaked(&mut self, index: u32) {
        if let Some(slot) = self.slots.get_mut(index) {
            slot.leaked = true;
        }
    }

    /// Fails with `ENOTRECOVERABLE` if the teardown could not revoke the slot's key.
    pub(super) fn check_leaked(&self, index: u32) -> Result {
        match self.slots.get(index) {
            Some(slot) if slot.leaked => Err(ENOTRECOVERABLE),
            _ => Ok(()),
        }
    }
}
