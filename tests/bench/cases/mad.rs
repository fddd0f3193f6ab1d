// SPDX-License-Identifier: GPL-2.0

//! MAD buffers from a pool.

use crate::{
    harness::{timed, Loop},
    pool_loops::{Bins, Source},
};
use ibal::{Client, Device, Domain, Mad, MadPool, PoolKey};
use kernel::prelude::*;

pub(crate) const LOOPS: &[Loop] = &[
    timed!(c"rust/mad_get_put", Bins<PoolKey>, get_put),
    timed!(c"rust/mad_burst", Bins<PoolKey>, burst),
    timed!(c"rust/mad_relay", Bins<PoolKey>, relay),
    Loop::END,
];

impl Source for PoolKey {
    type Entry = Mad;

    fn new(client: &Client, device: &Device, entries: u32) -> Result<Self> {
        let pool = MadPool::builder(client).min(entries).max(entries).build()?;
        PoolKey::new(&pool, &Domain::new(device)?)
    }

    #[inline(always)]
    fn get(&self) -> Result<Mad> {
        PoolKey::get(self)
    }
}
