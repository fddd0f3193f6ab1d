// SPDX-License-Identifier: GPL-2.0

//! Getting MRs from Rust, one or several at a time.

use super::{lease::Lease, options::MapOptions, stock::MrStock, FastRegInner, FastRegPool};
use crate::{
    mr::cursor::{Cursor, Shape, MAX_LEN},
    object::Resource,
    pool::EntryBatch,
    verbs::{
        mr::Memory,
        queue::{Queue, QueueInner},
    },
};
use kernel::{prelude::*, time::Delta};

/// How many MRs an I/O needs, and how large.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// How many MRs.
    pub count: u32,
    /// The pages that each must hold; 0 stands for the largest class.
    pub pages: u32,
}

impl Demand {
    /// What it takes to cover all that is left of `cursor` with MRs no larger than `largest`.
    pub(crate) fn of(mut cursor: Cursor<'_>, largest: Shape) -> Result<Self> {
        let mut demand = Self { count: 0, pages: 0 };
        while cursor.left() != 0 {
            let piece = cursor.take(largest, MAX_LEN, |_| Ok(()))?;
            demand.count = demand.count.checked_add(1).ok_or(E2BIG)?;
            demand.pages = demand.pages.max(piece.pages);
        }
        Ok(demand)
    }
}

/// One or more MRs that cover no memory. Dropping them, in any context, puts them back.
pub struct MrSet(Option<Lease>);

impl MrSet {
    #[inline]
    pub(super) const fn empty() -> Self {
        Self(None)
    }

    /// How many MRs there are.
    pub fn count(&self) -> usize {
        self.iter().count()
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Lease> {
        core::iter::successors(self.0.as_ref(), |mr| mr.next())
    }

    #[inline]
    pub(super) fn first_mut(&mut self) -> Option<&mut Lease> {
        self.0.as_mut()
    }

    /// The first MR, which keeps the others linked behind it.
    #[inline]
    pub(crate) fn into_first(mut self) -> Option<Lease> {
        self.0.take()
    }

    /// Fails with `EINVAL` unless there is exactly one MR.
    pub(crate) fn only_mut(&mut self) -> Result<&mut Lease> {
        self.first_mut()
            .filter(|mr| mr.next().is_none())
            .ok_or(EINVAL)
    }

    #[inline]
    pub(crate) fn is_on_iwarp(&self) -> bool {
        self.0
            .as_ref()
            .is_some_and(|mr| mr.commons().domain.adapter.is_iwarp())
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Lease> {
        let mut first = self.0.take()?;
        // The place is empty, so there is nothing to drop.
        core::mem::forget(core::mem::replace(&mut self.0, first.next_mut().take()));
        Some(first)
    }

    /// Adds the MRs that `next` gives to an empty set, in order, until it has no more or fails.
    #[inline]
    fn fill(&mut self, mut next: impl FnMut() -> Result<Option<Lease>>) -> Result {
        let mut end = &mut self.0;
        while let Some(mr) = next()? {
            end = end.insert(mr).next_mut();
        }
        Ok(())
    }

    pub(super) fn from_batch(mut batch: EntryBatch<MrStock>) -> Result<Self> {
        let mut set = Self::empty();
        set.fill(|| Ok(batch.next().map(Lease)))?;
        Ok(set)
    }
}

/// The set that starts with this MR.
impl From<Lease> for MrSet {
    #[inline]
    fn from(first: Lease) -> Self {
        Self(Some(first))
    }
}

impl Drop for MrSet {
    #[inline]
    fn drop(&mut self) {
        match self.0.take() {
            Some(first) if !first.is_alone_and_idle() => give_all_back(first),
            usual => drop(usual),
        }
    }
}

/// One at a time: dropping the first would recurse once for each MR.
#[inline(never)]
fn give_all_back(first: Lease) {
    let mut next = Some(first);
    while let Some(mut mr) = next {
        next = mr.next_mut().take();
        mr.give_back();
    }
}

/// A get fails with `E2BIG` for more pages than the largest class has, `EINVAL` for a count that
/// the pool can never give, and `ENODEV` once the pool is torn down.
impl FastRegPool {
    /// What it takes to map `memory` with `options`, whole. Any context.
    ///
    /// Fails with `EINVAL` if the range is empty or ends past the memory.
    pub fn demand(&self, memory: &impl Memory, options: impl Into<MapOptions>) -> Result<Demand> {
        Demand::of(options.into().cursor(memory)?, self.0.largest_shape())
    }

    /// Gets one MR for at least `pages` pages, or with 0 one of the largest class. Any context.
    ///
    /// Fails with `EAGAIN` if the pool is empty. It then grows in the background, up to its `max`.
    /// Also fails with `E2BIG` past [`FastRegPool::max_pages`], and with `ENODEV`.
    #[inline]
    pub fn get(&self, pages: u32) -> Result<MrSet> {
        self.0.get(pages).map(MrSet::from)
    }

    /// Like [`FastRegPool::get`], for all the MRs of `demand` or none.
    ///
    /// Fails with `EINVAL` for a count that the pool, or this machine's memory, can never give.
    pub fn get_many(&self, demand: Demand) -> Result<MrSet> {
        self.0.get_many(demand)
    }

    /// Like [`FastRegPool::get_many`], but sleeps in line until the MRs are there.
    ///
    /// Fails with `ETIMEDOUT` after `timeout`, `EINTR` on a fatal signal, `ECONNABORTED` if `queue`
    /// is torn down meanwhile, and `EINVAL` if that is of another domain.
    pub fn get_wait(
        &self,
        demand: Demand,
        queue: Option<&Queue>,
        timeout: Option<Delta>,
    ) -> Result<MrSet> {
        let msecs = timeout.map(|time| time.as_millis_ceil().clamp(0, u32::MAX.into()) as u32);
        self.0.get_wait(demand, queue.map(|queue| &*queue.0), msecs)
    }
}

impl FastRegInner {
    pub(crate) fn get_many(&self, demand: Demand) -> Result<MrSet> {
        let free_list = self.shelf_for(demand.pages)?;
        MrSet::from_batch(free_list.get_many(demand.count as usize)?)
    }

    pub(crate) fn get_wait(
        &self,
        demand: Demand,
        queue: Option<&QueueInner>,
        msecs: Option<u32>,
    ) -> Result<MrSet> {
        if queue.is_some_and(|queue| !self.commons().serves(queue)) {
            return Err(EINVAL);
        }
        let still_wanted = || match queue {
            Some(queue) if !queue.node().is_live() => Err(ECONNABORTED),
            _ => Ok(()),
        };
        let free_list = self.shelf_for(demand.pages)?;
        MrSet::from_batch(free_list.get_wait(demand.count as usize, msecs, still_wanted)?)
    }
}
