// SPDX-License-Identifier: GPL-2.0

//! What a lease is asked for: the key of the cache.

use crate::{
    mr::access::Permissions,
    sys::{addr_range::AddrRange, address_space::MmId, random},
};
use kernel::prelude::*;

/// What a caller asked for, unchecked. A hit proves it valid, since only requests are cached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct LeaseKey {
    pub(super) space: MmId,
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) flags: u32,
}

/// A valid [`LeaseKey`].
#[derive(Clone, Copy)]
pub(super) struct LeaseRequest {
    pub(super) space: MmId,
    pub(super) range: AddrRange,
    pub(super) permissions: Permissions,
}

impl LeaseRequest {
    #[inline]
    pub(super) fn new(query: LeaseKey) -> Result<Self> {
        Ok(Self {
            space: query.space,
            permissions: Permissions::checked(query.flags)?,
            range: AddrRange::new(query.start, query.len)?,
        })
    }

    #[inline(always)]
    pub(super) fn query(&self) -> LeaseKey {
        LeaseKey {
            space: self.space,
            start: self.range.start(),
            len: self.range.size(),
            flags: self.permissions.flags(),
        }
    }
}

/// Multipliers that are odd and secret, so that a process cannot pick addresses that collide.
pub(super) struct KeyHasher([u64; 2]);

impl KeyHasher {
    pub(super) fn new() -> Self {
        let multiplier =
            |_| (u64::from(random::next_u32()) << 32) | u64::from(random::next_u32()) | 1;
        Self(core::array::from_fn(multiplier))
    }

    #[inline(always)]
    pub(super) fn hash(&self, query: LeaseKey) -> u32 {
        let [first, second] = self.0;
        let place = (query.start as u64).wrapping_add(query.space.bits());
        let shape = ((query.len as u64) << 3).wrapping_add(query.flags.into());
        // One multiplication leaves evenly spaced addresses in runs for some of the multipliers.
        let mixed = place.wrapping_mul(first).swap_bytes() ^ shape;
        (mixed.wrapping_mul(second) >> 32) as u32
    }
}
