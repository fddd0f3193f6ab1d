// SPDX-License-Identifier: GPL-2.0

//! A pool or a reserve as an object in the tree: its free lists, gets, and teardown.
//!
//! A pool has one free list for each size class, all in one [`Pool`]. A reserve is a child object
//! with one more free list in its parent's `Pool`. It shares the parent's [`PoolShared`], and its
//! teardown affects only its own free list.

mod revoke;

use super::{
    chain::MrChain,
    mr::{Mr, MrOps, PoolShared, SizeClass},
    options::Demand,
};
use crate::{
    mr::cursor::{Cursor, MrGeometry, MAX_LEN},
    object::{Handle, Kind, Node, NodeBuilder, Resource},
    pool::{FreeList, Pool, PoolStats},
    verbs::{kinds, QueueInner, Source, UserMemory},
};
use kernel::{fmt, prelude::*, sync::Arc};
use pin_init::pin_init_scope;

/// The object behind a [`FastRegPool`](super::FastRegPool) or a `struct ibal_fast_reg_pool`.
pub(crate) struct FastRegInner {
    pub(super) node: Arc<Node>,
    /// The free list of the largest class. A reserve has no other.
    pub(super) largest: Arc<FreeList<MrOps>>,
    /// The free lists of the other classes, largest first.
    pub(super) smaller: KVec<Arc<FreeList<MrOps>>>,
    /// The pages in an MR of the first of those, or 0. Cached for [`FastRegInner::get_fast`].
    pub(super) max_small_pages: u32,
}

impl FastRegInner {
    /// Enables a new pool's work items, and subscribes it to the events of its domain's queues.
    pub(super) fn start(self: &Arc<Self>) -> Result {
        let shared = self.shared();
        let run_callbacks =
            |this: &Arc<Self>| this.node.run_callback(|| this.run_revoke_callbacks());
        shared
            .revoke_work
            .start(self, |this| this.run_revocations())?;
        shared.revoke_done_work.start(self, run_callbacks)?;
        shared.domain.observers.add(self.node.id(), self.clone())
    }

    pub(crate) fn create_reserve(&self, count: u32) -> Result<Handle<Self>> {
        if count == 0 || self.reserve().is_some() {
            return Err(EINVAL);
        }
        let new = |node: Arc<Node>| {
            let class = SizeClass {
                shared: self.shared().clone(),
                geometry: self.geometry(),
                reserve: Some(node.clone()),
            };
            Ok(Self {
                node,
                largest: self.largest.add_reserve(class, count as usize)?,
                smaller: KVec::new(),
                max_small_pages: 0,
            })
        };
        // Add the free list after the object is allocated, because only `release` can remove it.
        let init = |node| pin_init_scope(move || Ok(new(node)));
        NodeBuilder::under(&self.node).create(init, |_| Ok(()))
    }

    pub(super) fn pool(&self) -> &Arc<Pool<MrOps>> {
        self.largest.pool()
    }

    fn shared(&self) -> &Arc<PoolShared> {
        &self.largest.class().shared
    }

    /// What an MR of the largest class can hold.
    #[inline]
    pub(crate) fn geometry(&self) -> MrGeometry {
        self.largest.class().geometry
    }

    /// The only free list, if this is a reserve.
    pub(super) fn reserve(&self) -> Option<&Arc<FreeList<MrOps>>> {
        Some(&self.largest).filter(|list| list.is_reserve())
    }

    pub(crate) fn stats(&self) -> PoolStats {
        match self.reserve() {
            Some(list) => list.stats(),
            None => self.pool().stats(),
        }
    }

    /// The MRs that it takes to map a range of `source`.
    pub(crate) fn demand(
        &self,
        source: Source<'_>,
        offset: usize,
        len: Option<usize>,
    ) -> Result<Demand> {
        let mut cursor = Cursor::new(source, offset, len)?;
        let mut demand = Demand { count: 0, pages: 0 };
        while cursor.left() != 0 {
            let piece = cursor.take(self.geometry(), MAX_LEN, |_| Ok(()))?;
            demand.count = demand.count.checked_add(1).ok_or(E2BIG)?;
            demand.pages = demand.pages.max(piece.pages);
        }
        Ok(demand)
    }

    /// Pins nothing, and so assumes that no two pages are physically contiguous.
    pub(crate) fn demand_user(
        &self,
        memory: UserMemory<'_>,
        offset: usize,
        len: Option<usize>,
    ) -> Result<Demand> {
        // SAFETY: `demand` only measures the source, and maps none of its addresses.
        self.demand(unsafe { Source::user_layout(memory) }, offset, len)
    }

    /// The free list of the smallest class that holds `pages`, or for 0 of the largest.
    #[inline]
    pub(super) fn free_list_for(&self, pages: u32) -> Result<&Arc<FreeList<MrOps>>> {
        if pages == 0 {
            return Ok(&self.largest);
        }
        let fits = |list: &&Arc<FreeList<MrOps>>| pages <= list.class().geometry.pages;
        let small = self.smaller.iter().rev().find(fits);
        small.or(Some(&self.largest).filter(fits)).ok_or(E2BIG)
    }

    /// The fast path of a get: an MR of the largest class, from this CPU's cache.
    #[inline(always)]
    pub(crate) fn get_fast(&self, pages: u32) -> Option<Mr> {
        // 0 wraps around, and so also selects the largest class.
        let fits = pages.wrapping_sub(1) >= self.max_small_pages && pages <= self.geometry().pages;
        if !fits {
            return None;
        }
        self.largest.get_fast().map(Mr)
    }

    #[inline]
    pub(crate) fn get(&self, pages: u32) -> Result<Mr> {
        match self.get_fast(pages) {
            Some(mr) => Ok(mr),
            None => self.get_slow(pages),
        }
    }

    #[cold]
    fn get_slow(&self, pages: u32) -> Result<Mr> {
        self.free_list_for(pages)?.get().map(Mr)
    }

    pub(crate) fn get_many(&self, demand: Demand) -> Result<MrChain> {
        let list = self.free_list_for(demand.pages)?;
        Ok(MrChain::from_batch(list.get_many(demand.count as usize)?))
    }

    pub(crate) fn get_wait(
        &self,
        demand: Demand,
        queue: Option<&QueueInner>,
        msecs: Option<u32>,
    ) -> Result<MrChain> {
        if queue.is_some_and(|queue| !self.shared().has_domain_of(queue)) {
            return Err(EINVAL);
        }
        let check_queue = || match queue {
            Some(queue) if !queue.node().is_live() => Err(ECONNABORTED),
            _ => Ok(()),
        };
        let list = self.free_list_for(demand.pages)?;
        let batch = list.get_wait(demand.count as usize, msecs, check_queue)?;
        Ok(MrChain::from_batch(batch))
    }
}

impl Resource for FastRegInner {
    fn kind() -> Kind {
        kinds::FAST_REG_POOL
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn last_put(&self) -> bool {
        match self.reserve() {
            Some(list) => list.close_when_idle(),
            None => self.pool().close_when_idle(),
        }
    }

    fn try_close(&self) -> bool {
        match self.reserve() {
            Some(list) => list.try_close(),
            None => self.pool().try_close(),
        }
    }

    fn refuse(&self) {
        match self.reserve() {
            Some(list) => list.refuse(),
            None => self.pool().refuse(),
        }
    }

    fn stop(&self) {
        match self.reserve() {
            Some(list) if list.try_close() => {}
            Some(_) => self.start_revoke_all(),
            None => {
                self.pool().stop();
                self.start_revoke_all();
            }
        }
    }

    fn stalled(&self) {
        self.teardown_stalled();
    }

    fn release(&self) {
        if let Some(list) = self.reserve() {
            return list.release();
        }
        self.pool().release();
        self.shared().domain.observers.remove(self.node.id());
        self.close_revoke_queue();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (limits, stats, geometry) = (self.pool().limits(), self.stats(), self.geometry());
        match self.reserve() {
            Some(_) => f.write_str(" reserve=1")?,
            None => write!(f, " min={} max={}", limits.min, limits.max)?,
        }
        write!(f, " allocated={} out={}", stats.allocated, stats.out)?;
        write!(
            f,
            " page_size={} pages={}",
            geometry.page_size, geometry.pages
        )?;
        let mut smaller = self.smaller.iter();
        smaller.try_for_each(|list| write!(f, ",{}", list.class().geometry.pages))
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.stats().report(report);
        if self.reserve().is_none() {
            self.shared().report(report);
        }
    }
}
