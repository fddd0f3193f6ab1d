// SPDX-License-Identifier: GPL-2.0

//! What a mapping is for, and which bytes it covers.

use crate::{
    mr::cursor::Cursor,
    sys::log::log_err,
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
    /// For [`Queue::send_exposing`](crate::Queue::send_exposing): the peer may read it.
    PeerRead,
    /// The same, and the peer may write it.
    PeerWrite,
    /// The same, and the peer may do both.
    PeerReadWrite,
}

impl Access {
    pub(super) fn is_for_peers(self) -> bool {
        !matches!(self, Self::WriteFrom | Self::ReadInto)
    }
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
    fn of(access: Access, iwarp: bool) -> Self {
        Self::from_flags(match access {
            Access::WriteFrom => 0,
            Access::ReadInto if !iwarp => LOCAL_WRITE,
            Access::ReadInto | Access::PeerWrite => LOCAL_WRITE | REMOTE_WRITE,
            Access::PeerRead => REMOTE_READ,
            Access::PeerReadWrite => LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ,
        })
    }

    /// The rights for a caller's `ib_access_flags`, with those of an iWARP read's `sink` if asked.
    #[inline]
    pub(crate) fn checked(flags: u32, sink: bool) -> Result<Self> {
        let wanted = if sink { flags | REMOTE_WRITE } else { flags };
        let unknown = flags & !(LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ) != 0;
        if unknown || wanted & (LOCAL_WRITE | REMOTE_WRITE) == REMOTE_WRITE {
            return Err(log_err!(
                EINVAL,
                "the rights {flags:#x} are unknown, or have remote write without local write"
            ));
        }
        Ok(Self::from_flags(wanted))
    }

    pub(super) fn lets_device_write(self) -> bool {
        self.flags & LOCAL_WRITE != 0
    }

    #[inline]
    fn from_flags(flags: u32) -> Self {
        let direction = match (flags & LOCAL_WRITE != 0, flags & REMOTE_READ != 0) {
            (false, _) => DataDirection::ToDevice,
            (true, false) => DataDirection::FromDevice,
            (true, true) => DataDirection::Bidirectional,
        };
        Self { flags, direction }
    }
}

/// How to spread memory over a set of MRs.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(crate) rights: Rights,
    /// Covering only the front of the memory is no error.
    pub(crate) prefix: bool,
    /// The I/O address of the first byte, if ibal is not to choose it.
    pub(crate) address: Option<u64>,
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
    pub(super) fn plan(&self, iwarp: bool) -> Plan {
        Plan {
            rights: Rights::of(self.access, iwarp),
            prefix: self.prefix,
            address: self.address,
        }
    }

    #[inline]
    pub(super) fn cursor<'a>(&self, memory: &'a impl Memory) -> Result<Cursor<'a>> {
        Cursor::new(memory.source(), self.offset, self.len)
    }
}
