// SPDX-License-Identifier: GPL-2.0

//! The arguments of a get and of a mapping.
//!
//! A Rust caller gives [`MapOptions`], and a C caller a `struct ibal_mr_map_attr`. Both become a
//! range of the memory, and [`MapParams`].

use crate::{mr::access::Permissions, sys::log_err};
use kernel::prelude::*;

/// What mapped memory will be used for. Its MRs get the access flags for that, and no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// The source of an RDMA write, for [`Queue::write_from`](crate::Queue::write_from).
    WriteFrom,
    /// The sink of an RDMA read, for [`Queue::read_into`](crate::Queue::read_into). On iWARP, a
    /// sink needs remote write access.
    ReadInto,
    /// The peer may read it, after [`wr::expose`](crate::wr::expose()).
    PeerRead,
    /// The peer may write it, after [`wr::expose`](crate::wr::expose()).
    PeerWrite,
    /// The peer may read and write it, after [`wr::expose`](crate::wr::expose()).
    PeerReadWrite,
}

impl Access {
    #[cold]
    pub(crate) fn wrong() -> Error {
        log_err!(EINVAL, "memory was mapped for another use")
    }

    #[inline]
    pub(crate) fn permissions(self, iwarp: bool) -> Permissions {
        match self {
            Self::WriteFrom => Permissions::LOCAL_READ,
            Self::ReadInto if !iwarp => Permissions::LOCAL_WRITE,
            Self::ReadInto | Self::PeerWrite => Permissions::REMOTE_WRITE,
            Self::PeerRead => Permissions::REMOTE_READ,
            Self::PeerReadWrite => Permissions::REMOTE_READ | Permissions::REMOTE_WRITE,
        }
    }
}

/// How to map memory into a chain of MRs.
#[derive(Clone, Copy)]
pub(crate) struct MapParams {
    pub(crate) permissions: Permissions,
    /// It is not an error if the MRs can hold only the first part of the memory.
    pub(crate) prefix: bool,
    /// The I/O address of the first byte, if the caller chooses it.
    pub(crate) address: Option<u64>,
}

/// Which bytes to map, and how. An [`Access`] converts into the options that map all the memory.
///
/// # Examples
///
/// Map a part of a buffer, and then as much of it as one MR covers:
///
/// ```
/// # let pool = mr_pool(rig)?;
/// let mr_size = pool.max_pages() as usize * pool.page_size() as usize;
/// let data = Buffer::paged(2 * mr_size)?;
///
/// let part = MapOptions::from(Access::PeerRead).offset(512).size(1024);
/// let mapped = pool.get(0)?.map(data, part)?;
/// assert_eq!(mapped.size(), 1024);
///
/// let prefix = MapOptions::from(Access::PeerRead).prefix();
/// let mapped = pool.get(0)?.map(mapped.cancel(), prefix)?;
/// assert_eq!(mapped.size(), mr_size);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MapOptions {
    pub(super) access: Access,
    pub(super) offset: usize,
    pub(super) len: Option<usize>,
    pub(super) prefix: bool,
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
    /// Skips the first `offset` bytes of the memory.
    #[inline]
    pub fn offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// Maps `size` bytes, instead of all up to the end of the memory.
    #[inline]
    pub fn size(self, size: usize) -> Self {
        let len = Some(size);
        Self { len, ..self }
    }

    /// Maps as much as the MRs can hold, instead of failing with `E2BIG`.
    /// [`Mapped::size`](crate::Mapped::size) tells how much that was.
    #[inline]
    pub fn prefix(self) -> Self {
        let prefix = true;
        Self { prefix, ..self }
    }

    /// Registers the memory at this I/O address, which must have the same offset in an MR page as
    /// the first byte.
    ///
    /// By default each mapping gets a new address. With a fixed one, a stale rkey works again when
    /// the MR's 8-bit key wraps around.
    #[inline]
    pub fn address(self, address: u64) -> Self {
        let address = Some(address);
        Self { address, ..self }
    }

    #[inline]
    pub(crate) fn params(&self, iwarp: bool) -> MapParams {
        MapParams {
            permissions: self.access.permissions(iwarp),
            prefix: self.prefix,
            address: self.address,
        }
    }

    #[inline]
    pub(super) fn range(&self) -> (usize, Option<usize>) {
        (self.offset, self.len)
    }
}

/// The number and size of the MRs that an I/O needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// The number of MRs.
    pub count: u32,
    /// The number of pages that each must hold, or 0 for the largest size class.
    pub pages: u32,
}
