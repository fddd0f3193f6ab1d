// SPDX-License-Identifier: GPL-2.0

//! A fast-registration pool or reserve as a tree object: its free lists, and gets from them.

mod revoke;

use super::{
    chain::MrChain,
    mr::{Mr, MrOps, PoolShared, SizeClass},
    options::Demand,
};
use crate::{
    mr::cursor::{Cursor, Shape},
    object::{Handle, Kind, Node, NodeBuilder, Resource},
    pool::{FreeList, Pool, PoolStats},
    verbs::{
        kinds,
        mr::{Source, UserMemory},
        observer::QueueObserver,
        queue::QueueInner,
    },
};
use kernel::{fmt, prelude::*, sync::Arc};

/// The free lists, one for each size class. A reserve has its own one, on its pool's engine.
pub(super) struct FreeLists {
    pub(super) engine: Arc<Pool<MrOps>>,
    pub(super) largest: Arc<FreeList<MrOps>>,
    /// Largest first.
    pub(super) smaller: KVec<Arc<FreeList<MrOps>>>,
    /// The pages of the first of those, or 0.
    pub(super) largest_small: u32,
}

#[pin_data]
pub(crate) struct FastRegInner {
    pub(super) node: Arc<Node>,
    pub(super) free_lists: FreeLists,
}

impl FastRegInner {
    pub(crate) fn shared(&self) -> &PoolShared {
        &self.free_lists.largest.class().shared
    }

    /// The smallest class that holds `pages`; 0 stands for the largest.
    #[inline]
    pub(super) fn free_list_for(&self, pages: u32) -> Result<&Arc<FreeList<MrOps>>> {
        let FreeLists {
            largest, smaller, ..
        } = &self.free_lists;
        if pages == 0 {
            return Ok(largest);
        }
        let holds = |free_list: &&Arc<FreeList<MrOps>>| pages <= free_list.class().shape.pages;
        let found = smaller.iter().rev().find(holds);
        found.or_else(|| Some(largest).filter(holds)).ok_or(E2BIG)
    }

    /// The usual get: an MR of the largest class, from this CPU's cache.
    #[inline]
    pub(crate) fn get_cached(&self, pages: u32) -> Option<Mr> {
        let FreeLists {
            largest,
            largest_small,
            ..
        } = &self.free_lists;
        let wanted =
            pages.wrapping_sub(1) >= *largest_small && pages <= largest.class().shape.pages;
        wanted.then(|| largest.get_fast())?.map(Mr)
    }

    #[inline]
    pub(crate) fn get(&self, pages: u32) -> Result<Mr> {
        match self.get_cached(pages) {
            Some(mr) => Ok(mr),
            None => self.get_any(pages),
        }
    }

    #[cold]
    fn get_any(&self, pages: u32) -> Result<Mr> {
        self.free_list_for(pages)?.get().map(Mr)
    }

    pub(crate) fn stats(&self) -> PoolStats {
        self.reserve().map_or_else(
            || self.free_lists.engine.stats(),
            |free_list| free_list.stats(),
        )
    }

    pub(crate) fn max_pages(&self) -> u32 {
        self.largest_shape().pages
    }

    pub(crate) fn largest_shape(&self) -> Shape {
        self.free_lists.largest.class().shape
    }

    /// The one shelf, if this is a reserve.
    fn reserve(&self) -> Option<&Arc<FreeList<MrOps>>> {
        Some(&self.free_lists.largest).filter(|free_list| free_list.class().reserve.is_some())
    }

    pub(crate) fn create_reserve(&self, count: u32) -> Result<Handle<Self>> {
        if count == 0 || self.reserve().is_some() {
            return Err(EINVAL);
        }
        let FreeLists {
            engine, largest, ..
        } = &self.free_lists;
        let free_lists = |node| {
            let class = SizeClass {
                shared: largest.class().shared.clone(),
                shape: self.largest_shape(),
                reserve: Some(node),
            };
            Ok::<_, Error>(FreeLists {
                engine: engine.clone(),
                largest: engine.add_free_list(class, count as usize, Some(largest))?,
                smaller: KVec::new(),
                largest_small: 0,
            })
        };
        let init = |node: Arc<Node>| {
            try_pin_init!(Self {
                node,
                // Last, since only `release` can undo it.
                free_lists: free_lists(node.clone())?,
            })
        };
        NodeBuilder::under(&self.node).create(init, |_| Ok(()))
    }

    pub(crate) fn get_many(&self, demand: Demand) -> Result<MrChain> {
        let free_list = self.free_list_for(demand.pages)?;
        Ok(MrChain::from_batch(
            free_list.get_many(demand.count as usize)?,
        ))
    }

    pub(crate) fn get_wait(
        &self,
        demand: Demand,
        queue: Option<&QueueInner>,
        msecs: Option<u32>,
    ) -> Result<MrChain> {
        if queue.is_some_and(|queue| !self.shared().serves(queue)) {
            return Err(EINVAL);
        }
        let still_wanted = || match queue {
            Some(queue) if !queue.node().is_live() => Err(ECONNABORTED),
            _ => Ok(()),
        };
        let free_list = self.free_list_for(demand.pages)?;
        Ok(MrChain::from_batch(free_list.get_wait(
            demand.count as usize,
            msecs,
            still_wanted,
        )?))
    }

    /// Pins nothing, and so takes no two pages to be neighbours.
    pub(crate) fn demand_user(
        &self,
        memory: UserMemory<'_>,
        offset: usize,
        len: Option<usize>,
    ) -> Result<Demand> {
        // SAFETY: It is only measured.
        let outline = unsafe { Source::outline(memory) };
        Demand::of(Cursor::new(outline, offset, len)?, self.largest_shape())
    }
}

impl QueueObserver for FastRegInner {
    fn queue_closed(&self) {
        self.free_lists.engine.interrupt();
    }

    fn queue_stopped(&self) {
        self.shared().resume_revocations();
    }

    unsafe fn queue_released(&self, queue: u64) {
        // SAFETY: The contracts are the same.
        unsafe { revoke::destroy_bound_to(&self.free_lists.engine, queue) };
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
        self.reserve().map_or_else(
            || self.free_lists.engine.close_when_idle(),
            |free_list| free_list.close_when_idle(),
        )
    }

    fn try_close(&self) -> bool {
        self.reserve().map_or_else(
            || self.free_lists.engine.try_close(),
            |free_list| free_list.try_close(),
        )
    }

    fn refuse(&self) {
        self.reserve().map_or_else(
            || self.free_lists.engine.refuse(),
            |free_list| free_list.refuse(),
        );
    }

    fn stop(&self) {
        let engine = &self.free_lists.engine;
        match self.reserve() {
            // Searching a large pool for each reserve would make its teardown quadratic.
            Some(free_list) if free_list.try_close() => {}
            Some(free_list) => self.seize_all(|class| core::ptr::eq(class, free_list.class())),
            None => {
                engine.stop();
                self.seize_all(|_| true);
            }
        }
    }

    fn stalled(&self) {
        self.shared().revoke_closed_classes();
    }

    fn release(&self) {
        if let Some(free_list) = self.reserve() {
            return free_list.release();
        }
        self.free_lists.engine.release();
        self.shared().domain.observers.remove(self.node.id());
        self.shared().close_backlog();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let FreeLists {
            engine, smaller, ..
        } = &self.free_lists;
        let (limits, stats, shape) = (engine.limits(), self.stats(), self.largest_shape());
        match self.reserve() {
            Some(_) => f.write_str(" reserve=1")?,
            None => write!(f, " min={} max={}", limits.min, limits.max)?,
        }
        write!(f, " allocated={} out={}", stats.allocated, stats.out)?;
        write!(f, " page_size={} pages={}", shape.page_size, shape.pages)?;
        smaller
            .iter()
            .try_for_each(|free_list| write!(f, ",{}", free_list.class().shape.pages))
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.stats().report(report);
        if self.reserve().is_none() {
            self.shared().report(report);
        }
    }
}
