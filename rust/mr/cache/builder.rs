// SPDX-License-Identifier: GPL-2.0

//! The attributes of a cache.

use super::{
    state::{CacheLimits, CacheState},
    Cache, CacheInner, Tools,
};
use crate::{
    mr::reg_qp::{RegQp, Supplied},
    object::{NodeBuilder, Resource},
    sys::{
        flags_lock::FlagsLock,
        log::log_err,
        pin_caches,
        read_once::ReadOnce,
        reclaim,
        shrinker::Shrinker,
        work::{DelayedWork, Workqueue},
    },
    verbs::{domain::DomainInner, queue::Queue},
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    static_lock_class,
    sync::{new_condvar, new_mutex, new_spinlock_irq, Arc},
};

const DEFAULTS: CacheLimits = CacheLimits {
    entries: 1024,
    bytes: 256 << 20,
    covering: false,
    lazy_remote: false,
};
const MAX_ENTRIES: u32 = 1 << 20;

/// The settings for a new [`Cache`].
#[must_use]
pub struct CacheBuilder<'a> {
    domain: &'a Arc<DomainInner>,
    limits: CacheLimits,
    pub(crate) supplied: Option<Supplied>,
}

impl<'a> CacheBuilder<'a> {
    pub(crate) fn new(domain: &'a Arc<DomainInner>) -> Self {
        Self {
            domain,
            limits: DEFAULTS,
            supplied: None,
        }
    }

    /// The most entries, leased and stale ones included: 1 to 1,048,576.
    pub fn max_entries(mut self, entries: u32) -> Self {
        self.limits.entries = entries;
        self
    }

    /// The most bytes that they pin. Each counts its whole pages, even those that others have too.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.limits.bytes = bytes;
        self
    }

    /// Lets any entry with remote permissions serve a request for fewer bytes, or for fewer remote
    /// permissions. A lease's key may then open more to a peer than was asked.
    pub fn covering(mut self, covering: bool) -> Self {
        self.limits.covering = covering;
        self
    }

    /// Lets a remote key outlive its release, until its entry leaves or its owner is torn down. A
    /// remote hit is then as cheap as a local one.
    ///
    /// Until then a peer can reach memory that was released. No other owner gets the key.
    pub fn lazy_remote(mut self, lazy_remote: bool) -> Self {
        self.limits.lazy_remote = lazy_remote;
        self
    }

    /// Uses `queue` for fast registrations, as [`FmrBuilder::queue`](crate::FmrBuilder::queue) does.
    pub fn queue(self, queue: &Queue) -> Self {
        let supplied = Some(Supplied::own(queue));
        Self { supplied, ..self }
    }

    /// Makes the cache. Sleeps. Fails with `EINVAL`, `ENOMEM` or `ENODEV`.
    pub fn build(self) -> Result<Cache> {
        let (domain, limits) = (self.domain, self.limits);
        if !(1..=MAX_ENTRIES).contains(&limits.entries) || limits.bytes < PAGE_SIZE {
            return Err(log_err!(
                EINVAL,
                "a cache has 1 to {MAX_ENTRIES} entries, and room for at least one page"
            ));
        }
        reclaim::check_mem_available(limits.entries as usize * CacheState::SLOT_BYTES)?;
        let supplied = self.supplied.map(|queue| RegQp::get(domain, Some(queue)));
        let tools = Tools {
            shrinker: None,
            queue: supplied.transpose()?,
        };
        // Unpinning waits for page locks, which the other lanes must not do.
        let (state, reaper) = (
            CacheState::new(limits)?,
            DelayedWork::new(Workqueue::Background)?,
        );
        let init = |node| {
            try_pin_init!(CacheInner {
                node,
                domain: domain.clone(),
                limits,
                reaper,
                dereg_work: DelayedWork::new(Workqueue::Teardown)?,
                user_dereg_work: DelayedWork::new(Workqueue::Background)?,
                leaked: ReadOnce::new(false),
                state <- FlagsLock::new(state, c"ibal::Cache", static_lock_class!()),
                key_changed <- new_condvar!("ibal::Cache::key_changed"),
                reaping <- new_mutex!((), "ibal::Cache::reaping"),
                tools <- new_spinlock_irq!(tools, "ibal::Cache::tools"),
            })
        };
        let cache = NodeBuilder::under(domain.node()).create(init, |cache| {
            let supplied = cache.tools.lock().queue.clone();
            if let Some(queue) = supplied {
                cache.node.share_pollers(queue.node())?;
            }
            cache.reaper.start(cache, |cache| cache.reap())?;
            cache
                .dereg_work
                .start(cache, |cache| cache.destroy_all_queued(false))?;
            cache
                .user_dereg_work
                .start(cache, |cache| cache.destroy_all_queued(true))?;
            let shrinker = Shrinker::register(c"ibal-cache", cache.clone())?;
            cache.tools.lock().shrinker = Some(shrinker);
            pin_caches::add(cache.node.id(), cache.clone())
        });
        cache.map(Cache)
    }
}
