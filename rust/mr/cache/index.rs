// SPDX-License-Identifier: GPL-2.0

//! Finds the cached slots that can serve a request.
//!
//! A hash table has each by its exact request. An interval tree for each address space and set of
//! permissions has it by its range, so that no search steps over entries that cannot serve.

use crate::{
    mr::lasting::terms::Permissions,
    sys::{
        addr_range::AddrRange,
        address_space::MmId,
        hash_table::HashTable,
        intervals::{self, IntervalTrees},
        random,
    },
};
use kernel::prelude::*;

/// What a caller asked for, unchecked. A hit proves it valid, since only requests are cached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Query {
    pub(super) space: MmId,
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) flags: u32,
}

/// A valid [`Query`].
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) space: MmId,
    pub(super) range: AddrRange,
    pub(super) permissions: Permissions,
}

impl Request {
    #[inline]
    pub(super) fn new(query: Query) -> Result<Self> {
        Ok(Self {
            space: query.space,
            permissions: Permissions::checked(query.flags)?,
            range: AddrRange::new(query.start, query.len)?,
        })
    }

    #[inline(always)]
    pub(super) fn query(&self) -> Query {
        Query {
            space: self.space,
            start: self.range.start(),
            len: self.range.size(),
            flags: self.permissions.flags(),
        }
    }
}

/// An address space, and the flags of a set of permissions.
type Tree = (MmId, u32);
pub(super) type Seed = intervals::Seed<Tree>;

pub(super) struct Index {
    /// Each value is a slot's number plus one.
    exact: HashTable,
    ranges: IntervalTrees<Tree>,
    /// Odd and secret, so that a process cannot pick addresses that collide.
    mixers: [u64; 2],
}

impl Index {
    pub(super) fn new(slots: usize) -> Result<Self> {
        let mixer = |_| (u64::from(random::next_u32()) << 32) | u64::from(random::next_u32()) | 1;
        Ok(Self {
            // The spare room keeps the runs short.
            exact: HashTable::new(slots.saturating_mul(2))?,
            ranges: IntervalTrees::new(slots)?,
            mixers: core::array::from_fn(mixer),
        })
    }

    #[inline(always)]
    fn hash(&self, query: Query) -> u32 {
        let [first, second] = self.mixers;
        let place = (query.start as u64).wrapping_add(query.space.bits());
        let shape = ((query.len as u64) << 3).wrapping_add(query.flags.into());
        // One multiplication leaves evenly spaced addresses in runs for some of the mixers.
        let mixed = place.wrapping_mul(first).swap_bytes() ^ shape;
        (mixed.wrapping_mul(second) >> 32) as u32
    }

    pub(super) fn insert(&mut self, slot: u32, request: &Request, seed: Seed) {
        let place = self.exact.find(self.hash(request.query()), |_| false);
        // The table has room for every slot.
        self.exact.set(place, slot + 1);
        let (tree, range) = ((request.space, request.permissions.flags()), request.range);
        self.ranges
            .insert(slot, tree, range.start(), range.last(), seed);
    }

    pub(super) fn remove(&mut self, slot: u32, request: &Request) {
        let probe = self
            .exact
            .find(self.hash(request.query()), |value| value == slot + 1);
        self.exact.remove(probe);
        self.ranges.remove(slot);
    }

    /// A slot with the hash of `query` that `wanted` accepts.
    #[inline(always)]
    pub(super) fn exact(&self, query: Query, mut wanted: impl FnMut(u32) -> bool) -> Option<u32> {
        let probe = self.exact.find(self.hash(query), |value| wanted(value - 1));
        probe.value.checked_sub(1)
    }

    /// The slots that have the range of `request`, and just these `permissions`.
    pub(super) fn covering(
        &self,
        request: &Request,
        permissions: Permissions,
    ) -> impl Iterator<Item = u32> + '_ {
        let (tree, range) = ((request.space, permissions.flags()), request.range);
        self.ranges.covering(tree, range.start(), range.last())
    }

    pub(super) fn overlapping(
        &self,
        space: MmId,
        first: usize,
        last: usize,
    ) -> impl Iterator<Item = u32> + '_ {
        let trees = Permissions::ALL.into_iter();
        trees.flat_map(move |has| self.ranges.overlapping((space, has.flags()), first, last))
    }
}
