// SPDX-License-Identifier: GPL-2.0

//! The address, size and keys of a region or a cache lease.

use crate::verbs::wr::Remote;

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
