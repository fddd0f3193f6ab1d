// SPDX-License-Identifier: GPL-2.0

//! What a mapping is for, and which bytes it covers.

use crate::{
    mr::cursor::Cursor,
    verbs::mr::{Memory, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE},
};
use kernel::{dma::DataDirection, prelude::*};

/// What mapped memory is for. Its MRs get the rights for that and no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// For [`Queue::write_from`](crate::Queue::write_from).
    WriteFrom,
    /// For [`Queue::read_into`](crate::Queue::read_into). On iWARP that takes remote write.
    ReadInto,
}

/// How an MR is registered and DMA-mapped.
#[derive(Clone, Copy)]
pub(crate) struct Rights {
    /// `ib_access_flags`.
    pub(super) flags: u32,
    pub(super) direction: DataDirection,
}

impl Rights {
    #[inline]
    pub(super) fn of(access: Access, iwarp: bool) -> Self {
        let (flags, direction) = match access {
            Access::WriteFrom => (0, DataDirection::ToDevice),
            Access::ReadInto if iwarp => (LOCAL_WRITE | REMOTE_WRITE, DataDirection::FromDevice),
            Access::ReadInto => (LOCAL_WRITE, DataDirection::FromDevice),
        };
        Self { flags, direction }
    }
}

/// Whether a peer can use a key with these `ib_access_flags`.
#[inline]
pub(super) fn is_remote(flags: u32) -> bool {
    flags & (REMOTE_READ | REMOTE_WRITE) != 0
}

/// How to map memory. An [`Access`] converts to the options for all of the memory.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MapOptions {
    pub(super) access: Access,
    offset: usize,
    len: Option<usize>,
    pub(super) prefix: bool,
}

impl From<Access> for MapOptions {
    #[inline]
    fn from(access: Access) -> Self {
        Self {
            access,
            offset: 0,
            len: None,
            prefix: false,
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

    #[inline]
    pub(super) fn cursor<'a>(&self, memory: &'a impl Memory) -> Result<Cursor<'a>> {
        Cursor::new(memory.source(), self.offset, self.len)
    }
}
