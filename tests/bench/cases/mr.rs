// SPDX-License-Identifier: GPL-2.0

//! Idle MRs from a fast-registration pool.

use crate::{
    harness::{timed, Loop},
    pool_loops::{Bins, Source},
};
use ibal::{Client, Device, Domain, FastRegPool, MrSet};
use kernel::prelude::*;

pub(crate) const LOOPS: &[Loop] = &[
    timed!(c"rust/mr_get_put", Bins<FastRegPool>, get_put),
    timed!(c"rust/mr_burst", Bins<FastRegPool>, burst),
    timed!(c"rust/mr_relay", Bins<FastRegPool>, relay),
    Loop::END,
];

const MR_PAGES: u32 = 32;

impl Source for FastRegPool {
    type Entry = MrSet;

    fn new(_: &Client, device: &Device, entries: u32) -> Result<Self> {
        FastRegPool::builder(&Domain::new(device)?)
            .min(entries)
            .max(entries)
            .max_pages(MR_PAGES)
            .build()
    }

    #[inline(always)]
    fn get(&self) -> Result<MrSet> {
        FastRegPool::get(self, MR_PAGES)
    }
}
