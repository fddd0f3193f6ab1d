// SPDX-License-Identifier: GPL-2.0

//! Hits and misses in a registration cache, as `cache.c` describes them.

use crate::{
    harness::{timed, Args, Fixture, Loop, Thread},
    user_mapping::UserMapping,
};
use ibal::{Cache, CacheOwner, CacheRange, Client, Device, Domain, Permissions};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

pub(crate) const LOOPS: &[Loop] = &[
    timed!(c"rust/cache_hit", Cached, hit),
    timed!(c"rust/cache_hit_part", Cached, hit_part),
    timed!(c"rust/cache_miss", Cached, miss),
    Loop::END,
];

const SIZE: usize = 64 * 1024;
const STARTS: usize = 64 << 20;

struct Cached {
    owner: CacheOwner,
    area: UserMapping,
    ranges: u32,
    stride: usize,
    /// The generator's state, or the last range, between runs.
    position: Atomic<u32>,
}

impl Fixture for Cached {
    fn new(_: &Client, device: &Device, [ranges, entries, huge, covering]: Args) -> Result<Self> {
        let domain = Domain::new(device)?;
        let cache = Cache::builder(&domain)
            .max_entries(entries as u32)
            .covering(covering != 0);
        let this = Self {
            owner: CacheOwner::new(&cache.max_bytes(usize::MAX).build()?)?,
            area: UserMapping::new(STARTS + SIZE, huge != 0)?,
            ranges: ranges as u32,
            stride: STARTS / (ranges as usize).next_power_of_two(),
            position: Atomic::new(0),
        };
        for page in 0..(STARTS + SIZE) / PAGE_SIZE {
            this.area.store(page * PAGE_SIZE, 0)?;
        }
        this.in_turn(ranges).map(|()| this)
    }
}

impl Cached {
    #[inline]
    fn touch(&self, index: u32, len: usize) -> Result {
        let offset = (index as usize).wrapping_mul(self.stride);
        let range = CacheRange::user(self.area.at(offset), len);
        self.owner.lease(range, Permissions::REMOTE_WRITE).map(drop)
    }

    #[inline(always)]
    fn at_random(&self, count: u64, len: usize) -> Result {
        let mut random = self.position.load(Relaxed);
        for _ in 0..count {
            random = random.wrapping_mul(1664525).wrapping_add(1013904223);
            self.touch(
                ((u64::from(random) * u64::from(self.ranges)) >> 32) as u32,
                len,
            )?;
        }
        self.position.store(random, Relaxed);
        Ok(())
    }

    fn hit(&self, _: &Thread, count: u64) -> Result {
        self.at_random(count, SIZE)
    }

    fn hit_part(&self, _: &Thread, count: u64) -> Result {
        self.at_random(count, SIZE - 1)
    }

    fn in_turn(&self, count: u64) -> Result {
        let mut next = self.position.load(Relaxed);
        for _ in 0..count {
            next = (next + 1).checked_rem(self.ranges).ok_or(EINVAL)?;
            self.touch(next, SIZE)?;
        }
        self.position.store(next, Relaxed);
        Ok(())
    }

    fn miss(&self, _: &Thread, count: u64) -> Result {
        self.in_turn(count)
    }
}
