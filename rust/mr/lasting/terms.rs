// SPDX-License-Identifier: GPL-2.0

//! What a lasting registration is asked for, and what it gives.

use crate::{
    mr::fast_reg::options::Rights,
    verbs::{
        mr::{LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE},
        wr::Remote,
    },
};
use core::ops::BitOr;
use kernel::prelude::*;

/// Who may do what with registered memory. Join them with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permissions(u32);

impl Permissions {
    /// The device may read it for local work requests, as it always may.
    pub const LOCAL_READ: Self = Self(0);
    /// The device may write it for local work requests.
    pub const LOCAL_WRITE: Self = Self(LOCAL_WRITE);
    /// Peers may read it.
    pub const REMOTE_READ: Self = Self(REMOTE_READ);
    /// Peers may write it. This includes [`Permissions::LOCAL_WRITE`].
    pub const REMOTE_WRITE: Self = Self(LOCAL_WRITE | REMOTE_WRITE);

    /// Every value, with the smaller ahead of those that contain them.
    pub(crate) const ALL: [Self; 6] = [
        Self::LOCAL_READ,
        Self::LOCAL_WRITE,
        Self::REMOTE_READ,
        Self(LOCAL_WRITE | REMOTE_READ),
        Self::REMOTE_WRITE,
        Self(LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ),
    ];

    /// From a caller's `ib_access_flags`. Fails with `EINVAL`.
    #[inline]
    pub(crate) fn checked(flags: u32) -> Result<Self> {
        Rights::checked(flags, false).map(|_| Self(flags))
    }

    /// As `ib_access_flags`.
    #[inline]
    pub(crate) fn flags(self) -> u32 {
        self.0
    }

    #[inline]
    pub(crate) fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(crate) fn writes(self) -> bool {
        self.contains(Self::LOCAL_WRITE)
    }

    /// The flags that concern peers.
    #[inline]
    pub(crate) fn remote(self) -> u32 {
        self.0 & (REMOTE_READ | REMOTE_WRITE)
    }
}

impl BitOr for Permissions {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Whether a device's accesses to registered memory take effect in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum DmaOrdering {
    /// They do.
    Strong = 1,
    /// They may pass each other, as was asked. Only a completion tells that bytes are in place.
    Relaxed,
    /// The driver decides, and does not tell. Treat it as relaxed.
    DeviceDefined,
}

impl DmaOrdering {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Strong => "strong",
            Self::Relaxed => "relaxed",
            Self::DeviceDefined => "device",
        }
    }
}

/// Registered bytes, as work requests name them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// The I/O address of the first byte: its user address, or for kernel memory a random one.
    pub address: u64,
    /// The number of bytes.
    pub size: u64,
    /// The local key.
    pub lkey: u32,
    /// The remote key. If a peer invalidates it, both keys stop working, and ending the region or
    /// the lease still succeeds.
    pub rkey: u32,
    /// How accesses through the keys are ordered.
    pub ordering: DmaOrdering,
}

impl Extent {
    pub(crate) const EMPTY: Self = Self {
        address: 0,
        size: 0,
        lkey: 0,
        rkey: 0,
        ordering: DmaOrdering::Strong,
    };

    /// What a peer needs to reach the first byte.
    pub fn remote(&self) -> Remote {
        let (address, rkey) = (self.address, self.rkey);
        Remote { address, rkey }
    }
}
