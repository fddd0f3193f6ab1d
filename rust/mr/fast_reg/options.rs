// SPDX-License-Identifier: GPL-2.0

//! What a mapping is for, and which bytes it covers.

use crate::{
    mr::{
        access::Permissions,
        cursor::{Cursor, Shape, MAX_LEN},
    },
    verbs::mr::Memory,
};
use kernel::prelude::*;

/// What mapped memory is for. Its MRs get the rights for that and no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// For [`Queue::write_from`](crate::Queue::write_from).
    WriteFrom,
    /// For [`Queue::read_into`](crate::Queue::read_into). On iWARP that takes remote write.
    ReadInto,
    /// For [`Queue::send_exposing`](crate::Queue::send_exposing): the peer may read it.
    PeerRead,
    /// The same, and the peer may write it.
    PeerWrite,
    /// The same, and the peer may do both.
    PeerReadWrite,
}

impl Access {
    #[inline]
    fn permissions(self, iwarp: bool) -> Permissions {
        match self {
            Self::WriteFrom => Permissions::LOCAL_READ,
            Self::ReadInto if !iwarp => Permissions::LOCAL_WRITE,
            Self::ReadInto | Self::PeerWrite => Permissions::REMOTE_WRITE,
            Self::PeerRead => Permissions::REMOTE_READ,
            Self::PeerReadWrite => Permissions::REMOTE_READ | Permissions::REMOTE_WRITE,
        }
    }

    pub(crate) fn is_for_peers(self) -> bool {
        !matches!(self, Self::WriteFrom | Self::ReadInto)
    }
}

/// How to spread memory over a set of MRs.
#[derive(Clone, Copy)]
pub(crate) struct MapParams {
    pub(crate) permissions: Permissions,
    /// Covering only the front of the memory is no error.
    pub(crate) prefix: bool,
    /// The I/O address of the first byte, if ibal is not to choose it.
    pub(crate) address: Option<u64>,
}

/// How to map memory. An [`Access`] converts to the options for all of the memory.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MapOptions {
    pub(super) access: Access,
    pub(super) offset: usize,
    pub(super) len: Option<usize>,
    prefix: bool,
    address: Option<u64>,
}

impl From<Access> for MapOptions {
    #[inline]
    fn from(access: Access) -> Self {
        Self {
            access,
            offset: 0,
            len: None,
            prefix: false,
            address: None,
        }
    }
}

impl MapOptions {
    /// Leaves out the first `offset` bytes.
    #[inline]
    pub fn offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// Maps `size` bytes, rather than all up to the end.
    #[inline]
    pub fn size(self, size: usize) -> Self {
        let len = Some(size);
        Self { len, ..self }
    }

    /// Maps as much as the MRs can cover, rather than refusing what does not fit.
    /// [`Mapped::size`](crate::Mapped::size) tells how much that was.
    #[inline]
    pub fn prefix(self) -> Self {
        let prefix = true;
        Self { prefix, ..self }
    }

    /// Registers the memory at this I/O address, which must be as far into an MR page as the first
    /// byte is. A stale key then works again if its 8 bits come round with the same address.
    #[inline]
    pub fn address(self, address: u64) -> Self {
        let address = Some(address);
        Self { address, ..self }
    }

    #[inline]
    pub(super) fn params(&self, iwarp: bool) -> MapParams {
        MapParams {
            permissions: self.access.permissions(iwarp),
            prefix: self.prefix,
            address: self.address,
        }
    }

    #[inline]
    pub(super) fn cursor<'a>(&self, memory: &'a impl Memory) -> Result<Cursor<'a>> {
        Cursor::new(memory.source(), self.offset, self.len)
    }
}

/// How many MRs an I/O needs, and how large.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// How many MRs.
    pub count: u32,
    /// The pages that each must hold; 0 stands for the largest class.
    pub pages: u32,
}

impl Demand {
    /// What it takes to cover all that is left of `cursor` with MRs no larger than `largest`.
    pub(crate) fn of(mut cursor: Cursor<'_>, largest: Shape) -> Result<Self> {
        let mut demand = Self { count: 0, pages: 0 };
        while cursor.left() != 0 {
            let piece = cursor.take(largest, MAX_LEN, |_| Ok(()))?;
            demand.count = demand.count.checked_add(1).ok_or(E2BIG)?;
            demand.pages = demand.pages.max(piece.pages);
        }
        Ok(demand)
    }
}
