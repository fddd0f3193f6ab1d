// SPDX-License-Identifier: GPL-2.0

//! Making an FMR pool.

use super::{api::FmrPool, FmrPoolInner, Ledger, Sizing};
use crate::{
    mr::fmr::{async_ops::AsyncOps, builder::FmrBuilder, window::Window},
    object::{NodeBuilder, Resource},
    sys::{
        log::log_err,
        reclaim::{self, Budget},
        shrinker::Shrinker,
        work::{DelayedWork, Workqueue},
    },
    verbs::mr::{REMOTE_READ, REMOTE_WRITE},
};
use kernel::{
    prelude::*,
    sync::{atomic::Atomic, new_condvar, new_mutex, new_spinlock_irq, Arc},
};

const DEFAULT_SIZE: u32 = 256;
const MAX_SIZE: u32 = 1 << 16;
const DEFAULT_MIN: u32 = 16;
const DEFAULT_AGE_MSECS: u32 = 1000;
const MAX_AGE_MSECS: u32 = 3_600_000;

/// The settings for a new [`FmrPool`].
#[must_use]
pub struct FmrPoolBuilder<'a> {
    fmr: FmrBuilder<'a>,
    size: u32,
    min: Option<u32>,
    watermark: Option<u32>,
    max_age_msecs: Option<u32>,
    cache: bool,
    on_flush: Option<Result<Arc<dyn Fn() + Send + Sync>>>,
}

impl FmrPool {
    /// Starts on a pool of up to 256 FMRs like `fmr`, whose remote keys die with their leases.
    pub fn builder(fmr: FmrBuilder<'_>) -> FmrPoolBuilder<'_> {
        FmrPoolBuilder {
            fmr,
            size: DEFAULT_SIZE,
            min: None,
            watermark: None,
            max_age_msecs: None,
            cache: false,
            on_flush: None,
        }
    }
}

impl FmrPoolBuilder<'_> {
    /// The most FMRs that the pool has, up to 65,536.
    pub fn size(self, size: u32) -> Self {
        Self { size, ..self }
    }

    /// How many are made at once, and kept under memory pressure; by default up to 16.
    pub fn min(self, min: u32) -> Self {
        let min = Some(min);
        Self { min, ..self }
    }

    /// Makes the pool lazy, and starts a flush at that many released keys, which may pass the size.
    ///
    /// By default a lazy pool flushes at a quarter of its size.
    pub fn dirty_watermark(self, watermark: u32) -> Self {
        let watermark = Some(watermark);
        Self { watermark, ..self }
    }

    /// Makes the pool lazy, and starts a flush that long after a release at the latest.
    ///
    /// It is an hour at most, and for a lazy pool 1,000 by default.
    pub fn max_age_msecs(self, max_age_msecs: u32) -> Self {
        let max_age_msecs = Some(max_age_msecs);
        Self {
            max_age_msecs,
            ..self
        }
    }

    /// Whether mapping the same pages at the same address again shares a key that still works.
    ///
    /// A cache makes the pool lazy.
    pub fn cache(self, cache: bool) -> Self {
        Self { cache, ..self }
    }

    /// Has `flushed` called in a callback thread after a batch of keys has died. Sleeps.
    ///
    /// One call may stand for several batches. It may sleep, and use the pool.
    pub fn on_flush(self, flushed: impl Fn() + Send + Sync + 'static) -> Self {
        let on_flush = Some(match Arc::new(flushed, GFP_KERNEL) {
            Ok(callback) => Ok(callback as Arc<dyn Fn() + Send + Sync>),
            Err(error) => Err(error.into()),
        });
        Self { on_flush, ..self }
    }

    /// Makes the pool and its `min` FMRs. Sleeps. Fails like [`FmrBuilder::build`].
    pub fn build(self) -> Result<FmrPool> {
        let sizing = self.sizing()?;
        let on_flush = self.on_flush.transpose()?;
        let (setup, queue) = self.fmr.into_setup()?;
        reclaim::check_mem_available(setup.bytes(sizing.min as usize))?;
        let ledger = Ledger::new(sizing.size, sizing.watermark, sizing.cache)?;
        let setup = &setup;
        let init = |node| {
            try_pin_init!(FmrPoolInner {
                node,
                setup: setup.clone(),
                sizing,
                ledger <- new_spinlock_irq!(ledger, "ibal::FmrPool::ledger"),
                batch_ended <- new_condvar!(),
                releasing <- new_mutex!((), "ibal::FmrPool::releasing"),
                shrinker <- new_mutex!(None, "ibal::FmrPool::shrinker"),
                unwanted: Atomic::new(0),
                flushes: Atomic::new(0),
                flusher: DelayedWork::new(Workqueue::Upkeep)?,
                herald: DelayedWork::on(setup.domain.node().owner().threads().callbacks())?,
            })
        };
        let place = NodeBuilder::under(setup.domain.node()).using(queue.node());
        let pool = place.create(init, |pool| {
            pool.fill()?;
            AsyncOps::open(&pool.setup, &pool.node)?;
            pool.flusher
                .start(pool, FmrPoolInner::flush_in_background)?;
            if let Some(callback) = on_flush {
                pool.herald
                    .start(&(pool.node.clone(), callback), |(node, flushed)| {
                        node.callback(&**flushed)
                    })?;
            }
            let shrinker = Shrinker::register(c"ibal-fmr", pool.clone())?;
            *pool.shrinker.lock() = Some(shrinker);
            Ok(())
        });
        pool.map(FmrPool)
    }

    fn sizing(&self) -> Result<Sizing> {
        let (size, age) = (self.size, self.max_age_msecs.unwrap_or(DEFAULT_AGE_MSECS));
        let min = self.min.unwrap_or(DEFAULT_MIN.min(size));
        if !(1..=MAX_SIZE).contains(&size) || min > size {
            return Err(log_err!(
                EINVAL,
                "a pool cannot have from {min} to {size} FMRs"
            ));
        }
        if !(1..=MAX_AGE_MSECS).contains(&age) {
            return Err(log_err!(
                EINVAL,
                "an age limit is 1 to {MAX_AGE_MSECS} ms, not {age}"
            ));
        }
        if self.watermark == Some(0) {
            return Err(log_err!(EINVAL, "a dirty watermark is at least 1"));
        }
        let asked = self.cache || self.watermark.is_some() || self.max_age_msecs.is_some();
        Ok(Sizing {
            size,
            min,
            watermark: self.watermark.unwrap_or(size.div_ceil(4)),
            max_age_msecs: age,
            cache: self.cache,
            lazy: asked || self.fmr.access & (REMOTE_READ | REMOTE_WRITE) == 0,
        })
    }
}

impl FmrPoolInner {
    /// Makes the reserve of a new pool.
    fn fill(&self) -> Result {
        let budget = Budget::new(self.setup.bytes(self.sizing.min as usize));
        for _ in 0..self.sizing.min {
            budget.check()?;
            // SAFETY: The window joins the ledger, which `release` empties.
            let window = unsafe { Window::new(&self.setup) }?;
            let spare = self.ledger.lock().furnish(window);
            drop(spare);
        }
        Ok(())
    }
}
