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
    timed!(c"rust/cache_hit_waiting", Cached, hit_waiting),
    timed!(c"rust/cache_hit_part", Cached, hit_part),
    timed!(c"rust/cache_miss", Cached, miss),
    timed!(c"rust/cache_miss_waiting", Cached, miss_waiting),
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
    permissions: Permissions,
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
            permissions: match options & REMOTE {
                0 => Permissions::LOCAL_WRITE,
                _ => Permissions::REMOTE_WRITE,
            },
            ranges: ranges as u32,
            stride: STARTS / (ranges as usize).next_power_of_two(),
            position: Atomic::new(0),
        };
        for page in 0..(STARTS + SIZE) / PAGE_SIZE {
            this.area.store(page * PAGE_SIZE, 0)?;
        }
        this.in_turn::<true>(ranges).map(|()| this)
    }
}

impl Cached {
    /// `WAIT` releases the lease explicitly, as C does. Otherwise it is dropped.
    #[inline]
    fn touch<const WAIT: bool>(&self, index: u32, len: usize) -> Result {
        let offset = (index as usize).wrapping_mul(self.stride);
        let range = CacheRange::user(self.area.at(offset), len);
        let lease = self.owner.lease(range, self.permissions);
        match WAIT {
            true => lease?.release(),
            false => lease.map(drop),
        }
    }

    #[inline(always)]
    fn at_random<const WAIT: bool>(&self, count: u64, len: usize) -> Result {
        let mut random = self.position.load(Relaxed);
        for _ in 0..count {
            random = random.wrapping_mul(1664525).wrapping_add(1013904223);
            self.touch::<WAIT>(
                ((u64::from(random) * u64::from(self.ranges)) >> 32) as u32,
                len,
            )?;
        }
        self.position.store(random, Relaxed);
        Ok(())
    }

    fn hit(&self, _: &Thread, count: u64) -> Result {
        self.at_random::<false>(count, SIZE)
    }

    fn hit_waiting(&self, _: &Thread, count: u64) -> Result {
        self.at_random::<true>(count, SIZE)
    }

    fn hit_part(&self, _: &Thread, count: u64) -> Result {
        self.at_random::<false>(count, SIZE - 1)
    }

    fn in_turn<const WAIT: bool>(&self, count: u64) -> Result {
        let mut next = self.position.load(Relaxed);
        for _ in 0..count {
            next = (next + 1).checked_rem(self.ranges).ok_or(EINVAL)?;
            self.touch::<WAIT>(next, SIZE)?;
        }
        self.position.store(next, Relaxed);
        Ok(())
    }

    fn miss(&self, _: &Thread, count: u64) -> Result {
        self.in_turn::<false>(count)
    }

    fn miss_waiting(&self, _: &Thread, count: u64) -> Result {
        self.in_turn::<true>(count)
    }
}
