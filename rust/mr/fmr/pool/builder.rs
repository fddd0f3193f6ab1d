// SPDX-License-Identifier: GPL-2.0

//! Making an FMR pool.

use super::{
    inner::{FmrPoolInner, OnFlush, Sizing},
    FmrPool,
};
use crate::{
    mr::fmr::builder::FmrBuilder,
    sys::log::log_err,
    verbs::mr::{REMOTE_READ, REMOTE_WRITE},
};
use kernel::{prelude::*, sync::Arc};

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
    on_flush: Option<Result<OnFlush>>,
}

impl<'a> FmrPoolBuilder<'a> {
    pub(super) fn new(fmr: FmrBuilder<'a>) -> Self {
        Self {
            fmr,
            size: DEFAULT_SIZE,
            min: None,
            watermark: None,
            max_age_msecs: None,
            cache: false,
            on_flush: None,
        }
    }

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
            Ok(callback) => Ok(callback as OnFlush),
            Err(error) => Err(error.into()),
        });
        Self { on_flush, ..self }
    }

    /// Makes the pool and its `min` FMRs. Sleeps. Fails like [`FmrBuilder::build`].
    pub fn build(self) -> Result<FmrPool> {
        let sizing = self.sizing()?;
        FmrPoolInner::create(self.fmr, sizing, self.on_flush.transpose()?).map(FmrPool)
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
