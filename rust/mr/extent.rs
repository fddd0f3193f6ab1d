// SPDX-License-Identifier: GPL-2.0

//! [`Extent`]: the address, size, keys and DMA ordering of a region or a cache lease.

use crate::verbs::Remote;

/// Whether a device's accesses to registered memory take effect in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum DmaOrdering {
    /// They take effect in order.
    Strong = 1,
    /// Relaxed ordering, as requested. Only a completion shows that the data is in place.
    Relaxed,
    /// The driver chooses, and does not report its choice. Treat it as relaxed.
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

/// The address, size and keys that a work request needs for registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// The I/O address of the first byte: its user address, or for kernel memory a random one.
    pub address: u64,
    /// The number of bytes.
    pub size: u64,
    /// The local key.
    pub lkey: u32,
    /// The remote key. If a peer invalidates it, both keys stop working. Destroying the region or
    /// releasing the lease still succeeds.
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

    /// The address and remote key of the first byte, for a peer.
    pub fn remote(&self) -> Remote {
        let (address, rkey) = (self.address, self.rkey);
        Remote { address, rkey }
    }
}
