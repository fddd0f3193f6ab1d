// SPDX-License-Identifier: GPL-2.0

//! Fast-registration pools.
//!
//! An MR records the queue that it is bound to, but no queue lists its MRs: I/O touches only the
//! MR's own [`state`] word, and the rare teardown searches the pool instead.
//!
//! Lock order: the engine's `upkeep`, `Commons::destroying`, `Commons::salvage`.

mod backing;
mod bound;
pub(crate) mod builder;
pub(crate) mod exposed;
mod history;
mod integrity;
pub(crate) mod lease;
pub(crate) mod mapped;
pub(crate) mod options;
mod revoke;
pub(crate) mod set;
mod state;
pub(crate) mod stock;
pub(crate) mod transfer;
mod user;
pub(crate) mod waiter;

use crate::{
    mr::cursor::Shape,
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    pool::{FreeList, Pool, PoolStats},
    verbs::{kinds, observer::QueueObserver},
};
use kernel::{fmt, prelude::*, sync::Arc};
use lease::Lease;
use stock::{Class, Commons, MrStock};

/// The free lists, one for each size class. A reserve has its own one, on its pool's engine.
struct Shelves {
    engine: Arc<Pool<MrStock>>,
    largest: Arc<FreeList<MrStock>>,
    /// Largest first.
    smaller: KVec<Arc<FreeList<MrStock>>>,
    /// The pages of the first of those, or 0.
    largest_small: u32,
}

#[pin_data]
pub(crate) struct FastRegInner {
    node: Arc<Node>,
    shelves: Shelves,
}

impl FastRegInner {
    pub(crate) fn commons(&self) -> &Commons {
        &self.shelves.largest.class().commons
    }

    /// The smallest class that holds `pages`; 0 stands for the largest.
    #[inline]
    fn shelf_for(&self, pages: u32) -> Result<&Arc<FreeList<MrStock>>> {
        let Shelves {
            largest, smaller, ..
        } = &self.shelves;
        if pages == 0 {
            return Ok(largest);
        }
        let holds = |free_list: &&Arc<FreeList<MrStock>>| pages <= free_list.class().shape.pages;
        let found = smaller.iter().rev().find(holds);
        found.or_else(|| Some(largest).filter(holds)).ok_or(E2BIG)
    }

    /// The usual get: an MR of the largest class, from this CPU's cache.
    #[inline]
    pub(crate) fn get_cached(&self, pages: u32) -> Option<Lease> {
        let Shelves {
            largest,
            largest_small,
            ..
        } = &self.shelves;
        let wanted =
            pages.wrapping_sub(1) >= *largest_small && pages <= largest.class().shape.pages;
        wanted.then(|| largest.get_fast())?.map(Lease)
    }

    #[inline]
    pub(crate) fn get(&self, pages: u32) -> Result<Lease> {
        match self.get_cached(pages) {
            Some(mr) => Ok(mr),
            None => self.get_any(pages),
        }
    }

    #[cold]
    fn get_any(&self, pages: u32) -> Result<Lease> {
        self.shelf_for(pages)?.get().map(Lease)
    }

    pub(crate) fn stats(&self) -> PoolStats {
        self.reserve().map_or_else(
            || self.shelves.engine.stats(),
            |free_list| free_list.stats(),
        )
    }

    pub(crate) fn max_pages(&self) -> u32 {
        self.largest_shape().pages
    }

    pub(crate) fn largest_shape(&self) -> Shape {
        self.shelves.largest.class().shape
    }

    /// The one shelf, if this is a reserve.
    fn reserve(&self) -> Option<&Arc<FreeList<MrStock>>> {
        Some(&self.shelves.largest).filter(|free_list| free_list.class().reserve.is_some())
    }

    pub(crate) fn create_reserve(&self, count: u32) -> Result<Handle<Self>> {
        if count == 0 || self.reserve().is_some() {
            return Err(EINVAL);
        }
        let Shelves {
            engine, largest, ..
        } = &self.shelves;
        let shelves = |node| {
            let class = Class {
                commons: largest.class().commons.clone(),
                shape: self.largest_shape(),
                reserve: Some(node),
            };
            Ok::<_, Error>(Shelves {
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
                shelves: shelves(node.clone())?,
            })
        };
        NodeBuilder::under(&self.node).create(init, |_| Ok(()))
    }
}

impl QueueObserver for FastRegInner {
    fn queue_closed(&self) {
        self.shelves.engine.interrupt();
    }

    fn queue_stopped(&self) {
        self.commons().resume_revocations();
    }

    unsafe fn queue_released(&self, queue: u64) {
        // SAFETY: The contracts are the same.
        unsafe { revoke::destroy_bound_to(&self.shelves.engine, queue) };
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
            || self.shelves.engine.close_when_idle(),
            |free_list| free_list.close_when_idle(),
        )
    }

    fn try_close(&self) -> bool {
        self.reserve().map_or_else(
            || self.shelves.engine.try_close(),
            |free_list| free_list.try_close(),
        )
    }

    fn refuse(&self) {
        self.reserve().map_or_else(
            || self.shelves.engine.refuse(),
            |free_list| free_list.refuse(),
        );
    }

    fn stop(&self) {
        let engine = &self.shelves.engine;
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
        self.commons().revoke_closed_classes();
    }

    fn release(&self) {
        if let Some(free_list) = self.reserve() {
            return free_list.release();
        }
        self.shelves.engine.release();
        self.commons().domain.observers.remove(self.node.id());
        self.commons().close_backlog();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shelves {
            engine, smaller, ..
        } = &self.shelves;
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
            self.commons().report(report);
        }
    }
}

/// A pool of MRs that any queue of its domain can register with a work request.
///
/// An I/O gets an [`MrSet`](crate::MrSet), maps its memory into that, and gives the
/// [`Mapped`](crate::Mapped) result to a [`Queue`](crate::Queue). The MRs return to the pool by
/// themselves, and the memory comes back once no device can reach it.
///
/// When the last handle goes, the pool waits for the MRs that are out. Destroying it revokes them,
/// and stops the queues on which they have work requests.
#[derive(Clone)]
pub struct FastRegPool(pub(crate) Handle<FastRegInner>);

impl_destroy!(FastRegPool);

impl FastRegPool {
    /// The most send-queue slots that one MR takes in one I/O, its RDMA read or write included.
    pub const SLOTS_PER_MR: u32 = 3;

    /// Sets `count` MRs of the largest class aside, for one queue's use. Sleeps.
    ///
    /// The result is a pool that gives those first and then borrows from this one, and that nobody
    /// else can drain. They count towards `max`. Destroying it revokes only them, not what it has
    /// borrowed.
    ///
    /// Fails with `EINVAL` if the reserves and `min` would pass `max` or this is a reserve itself,
    /// `EBUSY` if too many MRs are out, `ENOMEM` or `ENODEV`.
    pub fn reserve(&self, count: u32) -> Result<Self> {
        self.0.create_reserve(count).map(Self)
    }

    /// The pages in an MR of the largest class, after the device's limit.
    pub fn max_pages(&self) -> u32 {
        self.0.max_pages()
    }

    /// The size of those pages.
    pub fn page_size(&self) -> u32 {
        self.0.commons().page_size
    }

    /// Whether one MR can cover fragments with gaps between them.
    pub fn has_sg_gaps(&self) -> bool {
        self.0.commons().gaps
    }
}
