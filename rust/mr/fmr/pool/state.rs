// SPDX-License-Identifier: GPL-2.0

//! What an FMR pool's spinlock guards: its [`Slots`], and the flush that is due.
//!
//! | The slot is | Its FMR is                                                     |
//! | ----------- | -------------------------------------------------------------- |
//! | free        | not allocated                                                  |
//! | unused      | *clean*: not mapped                                            |
//! | reserved    | out of the slot, while it is mapped or its key is killed       |
//! | cached      | leased, or else *dirty*: released, with a key that still works |

use super::batches::Batches;
use crate::mr::{
    fmr::{mr::FmrMr, pages::Loan, request::MapRequest, FmrMapping, RawFmrLease},
    reg::Reg,
    slots::{SlotList, Slots},
};
use kernel::prelude::*;

#[derive(Default)]
struct FmrSlot {
    mr: Option<KBox<FmrMr>>,
    /// The teardown could not kill its key.
    leaked: bool,
}

/// When the flush work is due to run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Due {
    Never,
    AtAgeLimit,
    Now,
}

pub(super) enum Claim {
    /// The slot is now busy, and this is its FMR if it had one.
    Slot(u32, Option<KBox<FmrMr>>),
    /// A flush will make a slot clean.
    AfterFlush,
    Nothing,
    Closed,
}

pub(super) struct FmrPoolState {
    slots: Slots<FmrSlot>,
    /// Mappings are hashed, so that a later request can share them.
    cache: bool,
    watermark: usize,
    /// The slots that are leased, or are being mapped.
    pub(super) busy: usize,
    pub(super) due: Due,
    pub(super) batches: Batches,
    pub(super) closed: bool,
    /// The teardown has deregistered the MRs of all slots.
    pub(super) released: bool,
    pub(super) hits: u64,
    pub(super) misses: u64,
}

impl FmrPoolState {
    pub(super) fn new(size: u32, watermark: u32, cache: bool) -> Result<Self> {
        Ok(Self {
            slots: Slots::new(size, FmrSlot::default)?,
            cache,
            watermark: watermark as usize,
            busy: 0,
            due: Due::Never,
            batches: Batches::default(),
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

    /// Shares a cached mapping, whether that is leased or dirty.
    #[inline(always)]
    pub(super) fn hit(&mut self, request: MapRequest<'_>) -> Option<RawFmrLease> {
        let serves = |slot: &FmrSlot| slot.mr.as_ref().is_some_and(|mr| mr.serves(request));
        let index = self.slots.find(request.hash(), |_, slot| serves(slot))?;
        let slot = self.slots.acquire(index, 1)?;
        self.hits = self.hits.wrapping_add(1);
        self.busy = self.busy.wrapping_add(usize::from(slot.users() == 1));
        Some(RawFmrLease {
            mapping: slot.mr.as_ref()?.mapping()?,
            slot: index,
            serial: slot.serial(),
        })
    }

    /// The leases on a slot. Fails with `EINVAL` unless it has one with `serial`.
    #[inline(always)]
    fn leases(&self, index: u32, serial: u64) -> Result<u64> {
        match self.slots.get(index) {
            Some(slot) if slot.serial() == serial && slot.users() != 0 => Ok(slot.users()),
            _ => Err(EINVAL),
        }
    }

    /// Ends a lease lazily. Returns when to flush, if that is sooner than was planned.
    #[inline(always)]
    pub(super) fn release(&mut self, index: u32, serial: u64) -> Result<Due> {
        let is_last = self.leases(index, serial)? == 1;
        self.slots.release(index);
        self.busy = self.busy.wrapping_sub(usize::from(is_last));
        let due = if self.dirty() >= self.watermark {
            Due::Now
        } else {
            Due::AtAgeLimit
        };
        if !is_last || due <= self.due {
            return Ok(Due::Never);
        }
        self.due = due;
        Ok(due)
    }

    /// Reserves a slot, and takes its FMR out.
    fn take(&mut self, index: u32, busy: bool) -> Option<KBox<FmrMr>> {
        let mut mr = self.slots.take(index)?.mr.take()?;
        mr.op.slot = index;
        mr.op.busy = busy;
        Some(mr)
    }

    /// Ends the only lease on a slot, in a pool that is not lazy. The slot stays busy.
    pub(super) fn take_leased(&mut self, index: u32, serial: u64) -> Result<KBox<FmrMr>> {
        self.leases(index, serial)?;
        self.take(index, true).ok_or(EINVAL)
    }

    /// Takes out the oldest dirty FMR.
    pub(super) fn take_dirty(&mut self) -> Option<KBox<FmrMr>> {
        let index = self.slots.iter(SlotList::Idle).next()?;
        self.take(index, false)
    }

    /// Takes out a clean FMR and frees its slot, if the pool has more than `min`.
    pub(super) fn take_surplus(&mut self, min: usize) -> Option<KBox<FmrMr>> {
        let index = self
            .slots
            .newest(SlotList::Unused)
            .filter(|_| self.allocated() > min)?;
        let mr = self.take(index, false);
        self.slots.free(index);
        mr
    }

    /// Reserves a slot for a new FMR.
    pub(super) fn reserve(&mut self) -> Option<u32> {
        self.slots.reserve()
    }

    /// Finds a slot for a new mapping: a clean one, or if `may_grow` a free one.
    pub(super) fn claim(&mut self, may_grow: bool) -> Claim {
        if self.closed {
            return Claim::Closed;
        }
        let claim = if let Some(index) = self.slots.newest(SlotList::Unused) {
            Claim::Slot(index, self.take(index, true))
        } else if let Some(index) = may_grow.then(|| self.reserve()).flatten() {
            Claim::Slot(index, None)
        } else if self.allocated() > self.busy {
            return Claim::AfterFlush;
        } else {
            return Claim::Nothing;
        };
        self.busy += 1;
        claim
    }

    /// Gives back a claimed slot that got no mapping.
    pub(super) fn unclaim(&mut self, index: u32, mr: Option<KBox<FmrMr>>) {
        self.busy -= 1;
        self.put_back(index, mr);
    }

    /// Leases a claimed slot, whose FMR now has `mapping`.
    pub(super) fn publish(&mut self, mr: KBox<FmrMr>, mapping: FmrMapping) -> Option<RawFmrLease> {
        let (index, hash) = (mr.op.slot, self.cache.then_some(mr.op.hash));
        let slot = self.slots.publish(index, hash)?;
        slot.mr = Some(mr);
        Some(RawFmrLease {
            mapping,
            slot: index,
            serial: slot.serial(),
        })
    }

    /// Makes a reserved slot clean or, without an MR, free.
    pub(super) fn put_back(&mut self, index: u32, mr: Option<KBox<FmrMr>>) {
        match (self.slots.get_mut(index), mr.filter(|mr| mr.has_mr())) {
            (Some(slot), Some(mr)) => {
                slot.mr = Some(mr);
                self.slots.put_unused(index);
            }
            _ => self.slots.free(index),
        }
    }

    /// For the teardown. A leased slot keeps its FMR, as space for the callback of its release.
    pub(super) fn take_reg(&mut self, index: u32) -> Option<Reg<Loan>> {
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

    /// Fails with `ENOTRECOVERABLE` after [`FmrPoolState::set_leaked`].
    pub(super) fn check_leaked(&self, index: u32) -> Result {
        match self.slots.get(index) {
            Some(slot) if slot.leaked => Err(ENOTRECOVERABLE),
            _ => Ok(()),
        }
    }
}
