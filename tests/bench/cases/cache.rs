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
    timed!(c"rust/cache_hit_lazy", Cached, hit_lazy),
    timed!(c"rust/cache_hit_remote", Cached, hit_remote),
    timed!(c"rust/cache_hit_part", Cached, hit_part),
    timed!(c"rust/cache_miss", Cached, miss),
    timed!(c"rust/cache_miss_remote", Cached, miss_remote),
    Loop::END,
];

const SIZE: usize = 64 * 1024;
const STARTS: usize = 64 << 20;

const COVERING: u64 = 1;
const REMOTE: u64 = 2;
const LAZY: u64 = 4;

struct Cached {
    owner: CacheOwner,
    area: UserMapping,
    ranges: u32,
    stride: usize,
    /// The generator's state, or the last range, between runs.
    position: Atomic<u32>,
}

impl Fixture for Cached {
    fn new(_: &Client, device: &Device, [ranges, entries, huge, options]: Args) -> Result<Self> {
        let domain = Domain::new(device)?;
        let cache = Cache::builder(&domain)
            .max_entries(entries as u32)
            .covering(options & COVERING != 0)
            .lazy_remote(options & LAZY != 0);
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
        match options & REMOTE {
            0 => this.in_turn::<0>(ranges),
            _ => this.in_turn::<REMOTE>(ranges),
        }
        .map(|()| this)
    }
}

impl Cached {
    /// The lease is dropped, unless that would leave a part of its cost to the background.
    #[inline]
    fn touch<const OPTIONS: u64>(&self, index: u32, len: usize) -> Result {
        let offset = (index as usize).wrapping_mul(self.stride);
        let range = CacheRange::user(self.area.at(offset), len);
        match OPTIONS {
            0 => self.owner.lease(range, Permissions::LOCAL_WRITE).map(drop),
            REMOTE => self
                .owner
                .lease(range, Permissions::REMOTE_WRITE)?
                .release(),
            _ => self.owner.lease(range, Permissions::REMOTE_WRITE).map(drop),
        }
    }

    #[inline(always)]
    fn at_random<const OPTIONS: u64>(&self, count: u64, len: usize) -> Result {
        let mut random = self.position.load(Relaxed);
        for _ in 0..count {
            random = random.wrapping_mul(1664525).wrapping_add(1013904223);
            self.touch::<OPTIONS>(
                ((u64::from(random) * u64::from(self.ranges)) >> 32) as u32,
                len,
            )?;
        }
        self.position.store(random, Relaxed);
        Ok(())
    }

    fn hit(&self, _: &Thread, count: u64) -> Result {
        self.at_random::<0>(count, SIZE)
    }

    fn hit_lazy(&self, _: &Thread, count: u64) -> Result {
        self.at_random::<{ REMOTE | LAZY }>(count, SIZE)
    }

    fn hit_remote(&self, _: &Thread, count: u64) -> Result {
        self.at_random::<REMOTE>(count, SIZE)
    }

    fn hit_part(&self, _: &Thread, count: u64) -> Result {
        self.at_random::<0>(count, SIZE - 1)
    }

    fn in_turn<const OPTIONS: u64>(&self, count: u64) -> Result {
        let mut next = self.position.load(Relaxed);
        for _ in 0..count {
            next = (next + 1).checked_rem(self.ranges).ok_or(EINVAL)?;
            self.touch::<OPTIONS>(next, SIZE)?;
        }
        self.position.store(next, Relaxed);
        Ok(())
    }

    fn miss(&self, _: &Thread, count: u64) -> Result {
        self.in_turn::<0>(count)
    }

    fn miss_remote(&self, _: &Thread, count: u64) -> Result {
        self.in_turn::<REMOTE>(count)
    }
}
