// SPDX-License-Identifier: GPL-2.0

//! What entries are looked up by: an address space, a range, and access flags.

use crate::{
    mr::access::Permissions,
    sys::{random, AddrRange, MmId},
};
use kernel::prelude::*;

/// A request as the caller made it. Only valid ones are cached, so an exact hit needs no check.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct RawRequest {
    pub(super) mm: MmId,
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) access: u32,
}

/// A [`RawRequest`] that is valid.
#[derive(Clone, Copy)]
pub(super) struct LeaseRequest {
    pub(super) mm: MmId,
    pub(super) range: AddrRange,
    pub(super) permissions: Permissions,
}

impl LeaseRequest {
    /// Fails with `EINVAL`, `ENODATA` or `EOVERFLOW`.
    #[inline]
    pub(super) fn new(raw: RawRequest) -> Result<Self> {
        Ok(Self {
            mm: raw.mm,
            permissions: Permissions::checked(raw.access)?,
            range: AddrRange::new(raw.start, raw.len)?,
        })
    }

    #[inline(always)]
    pub(super) fn raw(&self) -> RawRequest {
        RawRequest {
            mm: self.mm,
            start: self.range.start(),
            len: self.range.size(),
            access: self.permissions.flags(),
        }
    }
}

/// Two odd multipliers. They are secret, so that a process cannot pick addresses that collide.
pub(super) struct RequestHasher([u64; 2]);

impl RequestHasher {
    pub(super) fn new() -> Self {
        let random = || u64::from(random::next_u32());
        Self(core::array::from_fn(|_| (random() << 32) | random() | 1))
    }

    #[inline(always)]
    pub(super) fn hash(&self, request: RawRequest) -> u32 {
        let [first, second] = self.0;
        let address = (request.start as u64).wrapping_add(request.mm.bits());
        let rest = ((request.len as u64) << 3).wrapping_add(request.access.into());
        // With only one multiplication, evenly spaced addresses cluster for some multipliers.
        let mixed = address.wrapping_mul(first).swap_bytes() ^ rest;
        (mixed.wrapping_mul(second) >> 32) as u32
    }
}
