// SPDX-License-Identifier: GPL-2.0

//! Fast-registration pools.
//!
//! An MR records the queue that it is bound to, but no queue lists its MRs: I/O touches only the
//! MR's own [`state`] word, and the rare teardown searches the pool instead.
//!
//! Lock order: the engine's `upkeep`, `Commons::destroying`, `Commons::salvage`.

pub(crate) mod builder;
pub(crate) mod lease;
pub(crate) mod mapped;
pub(crate) mod options;
pub(crate) mod set;
mod state;
pub(crate) mod stock;
pub(crate) mod transfer;

use crate::{
    object::{impl_destroy, Handle, Kind, Node, Resource},
    pool::{Pool, Shelf, Stats},
    verbs::{kinds, watch::Watcher},
};
use kernel::{fmt, prelude::*, sync::Arc};
use lease::Lease;
use stock::{Commons, MrStock};

/// How many queues one pass over the pool finds to stop.
const QUEUES_PER_PASS: usize = 16;

/// The free lists, one for each size class.
struct Shelves {
    engine: Arc<Pool<MrStock>>,
    largest: Arc<Shelf<MrStock>>,
    /// Largest first.
    smaller: KVec<Arc<Shelf<MrStock>>>,
}

#[pin_data]
pub(crate) struct FastRegInner {
    node: Arc<Node>,
    shelves: Shelves,
}

impl FastRegInner {
    pub(crate) fn commons(&self) -> &Commons {
        &self.shelves.largest.label().commons
    }

    /// The smallest class that holds `pages`; 0 stands for the largest.
    #[inline]
    fn shelf_for(&self, pages: u32) -> Result<&Arc<Shelf<MrStock>>> {
        let Shelves {
            largest, smaller, ..
        } = &self.shelves;
        if pages == 0 {
            return Ok(largest);
        }
        let holds = |shelf: &&Arc<Shelf<MrStock>>| pages <= shelf.label().shape.pages;
        let found = smaller.iter().rev().find(holds);
        found.or_else(|| Some(largest).filter(holds)).ok_or(E2BIG)
    }

    #[inline]
    pub(crate) fn get(&self, pages: u32) -> Result<Lease> {
        self.shelf_for(pages)?.get().map(Lease)
    }

    pub(crate) fn stats(&self) -> Stats {
        self.shelves.engine.stats()
    }

    pub(crate) fn max_pages(&self) -> u32 {
        self.shelves.largest.label().shape.pages
    }

    /// Takes every MR from its holder, and stops the queues on which one may still be named.
    fn seize_all(&self) {
        loop {
            let mut queues = [const { None::<Arc<Node>> }; QUEUES_PER_PASS];
            self.shelves.engine.for_each(|mr, class| {
                let Some(queue) = mr.seize(&class.commons) else {
                    return;
                };
                let place = queues
                    .iter_mut()
                    .find(|place| place.as_ref().is_none_or(|node| Arc::ptr_eq(node, &queue)));
                if let Some(place) = place {
                    *place = Some(queue);
                }
            });
            // Stopping runs a ULP's callbacks, so it is not done under the engine's lock.
            let stopped = queues.iter().flatten().map(|queue| queue.stop()).count();
            if stopped < QUEUES_PER_PASS {
                return;
            }
        }
    }
}

impl Watcher for FastRegInner {
    fn queue_closed(&self) {
        self.shelves.engine.interrupt();
    }
}

impl Resource for FastRegInner {
    fn kind() -> Kind {
        kinds::FAST_REG_POOL
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn abandon(&self) -> bool {
        self.shelves.engine.abandon()
    }

    fn try_close(&self) -> bool {
        self.shelves.engine.try_close()
    }

    fn refuse(&self) {
        self.shelves.engine.refuse();
    }

    fn stop(&self) {
        self.commons().domain.watchers.remove(self.node.id());
        self.shelves.engine.stop();
        self.seize_all();
    }

    fn release(&self) {
        self.shelves.engine.release();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shelves {
            engine,
            largest,
            smaller,
        } = &self.shelves;
        let (limits, stats, shape) = (engine.limits(), engine.stats(), largest.label().shape);
        write!(f, " min={} max={}", limits.min, limits.max)?;
        write!(f, " allocated={} out={}", stats.allocated, stats.out)?;
        write!(f, " page_size={} pages={}", shape.page_size, shape.pages)?;
        smaller
            .iter()
            .try_for_each(|shelf| write!(f, ",{}", shelf.label().shape.pages))
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.shelves.engine.stats().report(report);
        self.commons().report(report);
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
