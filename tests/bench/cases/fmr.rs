// SPDX-License-Identifier: GPL-2.0

//! A hit in an FMR pool's cache, and its release.

use crate::harness::{timed, Args, Fixture, Loop, Thread};
use ibal::{Client, Device, Domain, Fmr, FmrPages, FmrPool};
use kernel::{page::PAGE_SIZE, prelude::*};

pub(crate) const LOOPS: &[Loop] = &[timed!(c"rust/fmr_hit", Cached, hit), Loop::END];

const PAGES: usize = 64 * 1024 / PAGE_SIZE;
const ADDRESS: u64 = 1 << 32;
/// Keeps the age limit out of the samples.
const AN_HOUR_MSECS: u32 = 3_600_000;

struct Cached {
    pool: FmrPool,
    pages: FmrPages,
    rkey: u32,
}

impl Fixture for Cached {
    fn new(_: &Client, device: &Device, _: Args) -> Result<Self> {
        let domain = Domain::new(device)?;
        let fmr = Fmr::builder(&domain).local_write().remote_write();
        let pool = FmrPool::builder(fmr).cache(true);
        let pool = pool.max_age_msecs(AN_HOUR_MSECS).build()?;
        let pages = FmrPages::new(PAGES, PAGE_SIZE as u32)?;
        let rkey = pool.map(&pages, ADDRESS)?.rkey;
        Ok(Self { pool, pages, rkey })
    }
}

impl Cached {
    fn hit(&self, _: &Thread, count: u64) -> Result {
        for _ in 0..count {
            if self.pool.map(&self.pages, ADDRESS)?.rkey != self.rkey {
                return Err(ESTALE);
            }
        }
        Ok(())
    }
}
