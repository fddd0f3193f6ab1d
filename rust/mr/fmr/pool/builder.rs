// SPDX-License-Identifier: GPL-2.0

//! [`FmrPoolBuilder`]: checks a pool's settings, fills in the defaults, and decides if it is lazy.

use super::{
    inner::{FlushCallback, FmrPoolAttr, FmrPoolInner},
    FmrPool,
};
use crate::{
    mr::fmr::builder::FmrBuilder,
    sys::log_err,
    verbs::{REMOTE_READ, REMOTE_WRITE},
};
use kernel::{prelude::*, sync::Arc};

const DEFAULT_SIZE: u32 = 256;
const MAX_SIZE: u32 = 1 << 16;
const DEFAULT_MIN: u32 = 16;
const DEFAULT_AGE_MSECS: u32 = 1000;
const MAX_AGE_MSECS: u32 = 3_600_000;

/// The settings for a new [`FmrPool`].
///
/// # Examples
///
/// With a cache, mappings of the same pages at the same address share a key:
///
/// ```
/// # let domain = &rig.domain;
/// use kernel::page::PAGE_SIZE;
///
/// let fmr = Fmr::builder(domain).max_pages(4).remote_read();
/// let pool = FmrPool::builder(fmr).size(8).cache(true).build()?;
/// let pages = FmrPages::new(4, PAGE_SIZE as u32)?;
///
/// let first = pool.map(&pages, 0x10_0000)?;
/// let second = pool.map(&pages, 0x10_0000)?;
/// assert_eq!(first.remote(), second.remote());
///
/// // The pool is lazy, so the key works until the next flush.
/// drop((first, second));
/// pool.flush()?;
/// ```
#[must_use]
pub struct FmrPoolBuilder<'a> {
    fmr: FmrBuilder<'a>,
    size: u32,
    min: Option<u32>,
    watermark: Option<u32>,
    max_age_msecs: Option<u32>,
    cache: bool,
    on_flush: Option<Result<FlushCallback>>,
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

    /// Sets the maximum number of FMRs, up to 65,536. The default is 256.
    pub fn size(self, size: u32) -> Self {
        Self { size, ..self }
    }

    /// Sets how many FMRs are allocated at the start, and kept under memory pressure.
    ///
    /// The default is 16, or the size if that is lower.
    pub fn min(self, min: u32) -> Self {
        let min = Some(min);
        Self { min, ..self }
    }

    /// Makes the pool lazy, and sets the number of released keys that starts a flush.
    ///
    /// It may exceed the size. The default for a lazy pool is a quarter of the size.
    pub fn dirty_watermark(self, watermark: u32) -> Self {
        let watermark = Some(watermark);
        Self { watermark, ..self }
    }

    /// Makes the pool lazy, and sets the longest time from a release to the start of a flush.
    ///
    /// The maximum is one hour. The default for a lazy pool is 1,000 ms.
    pub fn max_age_msecs(mut self, max_age_msecs: u32) -> Self {
        self.max_age_msecs = Some(max_age_msecs);
        self
    }

    /// Enables the cache, which makes the pool lazy.
    ///
    /// Mapping the same pages at the same address again then reuses their key, if it is still
    /// valid, and posts no work request.
    pub fn cache(self, cache: bool) -> Self {
        Self { cache, ..self }
    }

    /// Sets a callback for when a batch of keys has been revoked. Sleeps.
    ///
    /// `flushed` runs in a callback thread, and may sleep and use the pool. One call may cover
    /// several batches.
    pub fn on_flush(self, flushed: impl Fn() + Send + Sync + 'static) -> Self {
        let flushed = Arc::new(flushed, GFP_KERNEL).map_err(Error::from);
        let on_flush = Some(flushed.map(|flushed| flushed as FlushCallback));
        Self { on_flush, ..self }
    }

    /// Creates the pool and its first `min` FMRs. Sleeps. Fails like [`FmrBuilder::build`].
    pub fn build(self) -> Result<FmrPool> {
        let attr = self.check()?;
        FmrPoolInner::create(self.fmr, attr, self.on_flush.transpose()?).map(FmrPool)
    }

    fn check(&self) -> Result<FmrPoolAttr> {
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
        let wants_lazy = self.cache || self.watermark.is_some() || self.max_age_msecs.is_some();
        Ok(FmrPoolAttr {
            size,
            min,
            watermark: self.watermark.unwrap_or(size.div_ceil(4)),
            max_age_msecs: age,
            cache: self.cache,
            lazy: wants_lazy || self.fmr.access & (REMOTE_READ | REMOTE_WRITE) == 0,
        })
    }
}
