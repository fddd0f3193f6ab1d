// SPDX-License-Identifier: GPL-2.0

//! Finds the cached slots that can serve a request.
//!
//! A hash table has each by its exact request. An interval tree for each address space and set of
//! permissions has it by its range, so that no search steps over entries that cannot serve.

use crate::{
    mr::lasting::terms::Permissions,
    sys::{
        address_space::SpaceId,
        intervals::{self, Intervals},
        random,
        span::Span,
        table::Table,
    },
};
use kernel::prelude::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Request {
    pub(super) space: SpaceId,
    pub(super) span: Span,
    pub(super) permissions: Permissions,
}

/// An address space, and the flags of a set of permissions.
type Tree = (SpaceId, u32);
pub(super) type Seed = intervals::Seed<Tree>;

pub(super) struct Index {
    /// Each value is a slot's number plus one.
    exact: Table,
    ranges: Intervals<Tree>,
    /// Odd and secret, so that a process cannot pick addresses that collide.
    mixers: [u64; 2],
}

impl Index {
    pub(super) fn new(slots: usize) -> Result<Self> {
        let mixer = |_| (u64::from(random::next_u32()) << 32) | u64::from(random::next_u32()) | 1;
        Ok(Self {
            // The spare room keeps the runs short.
            exact: Table::new(slots.saturating_mul(2))?,
            ranges: Intervals::new(slots)?,
            mixers: core::array::from_fn(mixer),
        })
    }

    #[inline(always)]
    fn hash(&self, request: &Request) -> u32 {
        let ([first, second], span) = (self.mixers, request.span);
        let place = (span.start() as u64).wrapping_add(request.space.bits());
        let shape = ((span.size() as u64) << 3).wrapping_add(request.permissions.flags().into());
        // One multiplication leaves evenly spaced addresses in runs for some of the mixers.
        let mixed = place.wrapping_mul(first).swap_bytes() ^ shape;
        (mixed.wrapping_mul(second) >> 32) as u32
    }

    pub(super) fn insert(&mut self, slot: u32, request: &Request, seed: Seed) {
        let place = self.exact.find(self.hash(request), |_| false);
        // The table has room for every slot.
        self.exact.set(place, slot + 1);
        let (tree, span) = ((request.space, request.permissions.flags()), request.span);
        self.ranges
            .insert(slot, tree, span.start(), span.last(), seed);
    }

    pub(super) fn remove(&mut self, slot: u32, request: &Request) {
        let spot = self
            .exact
            .find(self.hash(request), |value| value == slot + 1);
        self.exact.remove(spot);
        self.ranges.remove(slot);
    }

    /// A slot with the hash of `request` that `wanted` accepts.
    #[inline(always)]
    pub(super) fn exact(
        &self,
        request: &Request,
        mut wanted: impl FnMut(u32) -> bool,
    ) -> Option<u32> {
        let spot = self
            .exact
            .find(self.hash(request), |value| wanted(value - 1));
        spot.value.checked_sub(1)
    }

    /// The slots that have the range of `request`, and permissions that `suit`.
    pub(super) fn covering<'a>(
        &'a self,
        request: &'a Request,
        suit: impl Fn(Permissions) -> bool + 'a,
    ) -> impl Iterator<Item = u32> + 'a {
        let (first, last) = (request.span.start(), request.span.last());
        let trees = Permissions::ALL.into_iter().filter(move |&has| suit(has));
        trees.flat_map(move |has| {
            self.ranges
                .covering((request.space, has.flags()), first, last)
        })
    }

    pub(super) fn overlapping(
        &self,
        space: SpaceId,
        first: usize,
        last: usize,
    ) -> impl Iterator<Item = u32> + '_ {
        let trees = Permissions::ALL.into_iter();
        trees.flat_map(move |has| self.ranges.overlapping((space, has.flags()), first, last))
    }
}
