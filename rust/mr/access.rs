// SPDX-License-Identifier: GPL-2.0

//! Access flags. Every MR that ibal registers gets them from a [`Permissions`], which is always a
//! combination that devices accept.

use crate::{sys::log_err, verbs};
use core::ops::BitOr;
use kernel::{dma::DataDirection, prelude::*};

const LOCAL_WRITE: u8 = verbs::LOCAL_WRITE as u8;
const REMOTE_WRITE: u8 = verbs::REMOTE_WRITE as u8;
const REMOTE_READ: u8 = verbs::REMOTE_READ as u8;
const REMOTE_ATOMIC: u8 = verbs::REMOTE_ATOMIC as u8;

/// The access flags of registered memory. Combine them with `|`.
///
/// # Examples
///
/// Register a buffer that peers may read and write:
///
/// ```
/// # let domain = &rig.domain;
/// let permissions = Permissions::REMOTE_READ | Permissions::REMOTE_WRITE;
/// // Remote write includes local write, as the IBTA specification requires.
/// assert_eq!(permissions | Permissions::LOCAL_WRITE, permissions);
///
/// let region = Region::builder(domain, permissions).kernel(Buffer::new(512)?)?;
/// assert_eq!(region.extent().size, 512);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permissions(u8);

impl Permissions {
    /// The device may read it for local work requests, as it always may.
    pub const LOCAL_READ: Self = Self(0);
    /// The device may write it for local work requests.
    pub const LOCAL_WRITE: Self = Self(LOCAL_WRITE);
    /// Peers may read it.
    pub const REMOTE_READ: Self = Self(REMOTE_READ);
    /// Peers may write it. This includes [`Permissions::LOCAL_WRITE`].
    pub const REMOTE_WRITE: Self = Self(LOCAL_WRITE | REMOTE_WRITE);
    /// Peers may use atomic operations on it. This includes [`Permissions::LOCAL_WRITE`], and only
    /// a [`Region`](crate::Region) can have it.
    pub const REMOTE_ATOMIC: Self = Self(LOCAL_WRITE | REMOTE_ATOMIC);

    /// Every value that any MR may have. Each comes before its supersets.
    pub(crate) const ALL: [Self; 6] = [
        Self::LOCAL_READ,
        Self::LOCAL_WRITE,
        Self::REMOTE_READ,
        Self(LOCAL_WRITE | REMOTE_READ),
        Self::REMOTE_WRITE,
        Self(LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ),
    ];

    /// From a caller's `ib_access_flags`, if they are valid.
    #[inline]
    pub(crate) fn new(flags: u32) -> Option<Self> {
        Self::ALL
            .into_iter()
            .any(|valid| valid.flags() == flags)
            .then_some(Self(flags as u8))
    }

    /// Like [`Permissions::new`], but fails with `EINVAL`.
    #[inline]
    pub(crate) fn checked(flags: u32) -> Result<Self> {
        Self::new(flags).ok_or_else(|| invalid(flags))
    }

    /// Like [`Permissions::checked`], for a region.
    pub(crate) fn checked_with_atomic(flags: u32) -> Result<Self> {
        let atomic = Self::REMOTE_ATOMIC.flags();
        if flags & atomic != atomic {
            return Self::checked(flags);
        }
        Ok(Self::checked(flags & !verbs::REMOTE_ATOMIC)? | Self::REMOTE_ATOMIC)
    }

    /// As `ib_access_flags`.
    #[inline]
    pub(crate) fn flags(self) -> u32 {
        self.0.into()
    }

    #[inline]
    pub(crate) fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    #[inline]
    pub(crate) fn writes(self) -> bool {
        self.contains(Self::LOCAL_WRITE)
    }

    /// Whether a peer can use the key.
    #[inline]
    pub(crate) fn is_remote(self) -> bool {
        self.0 & (REMOTE_READ | REMOTE_WRITE | REMOTE_ATOMIC) != 0
    }

    /// The direction of a DMA mapping that serves one I/O.
    #[inline]
    pub(crate) fn dma_direction(self) -> DataDirection {
        match (self.writes(), self.contains(Self::REMOTE_READ)) {
            (false, _) => DataDirection::ToDevice,
            (true, false) => DataDirection::FromDevice,
            (true, true) => DataDirection::Bidirectional,
        }
    }
}

#[cold]
fn invalid(flags: u32) -> Error {
    let why = "are not for this kind of MR, or lack local write";
    log_err!(EINVAL, "the access flags {flags:#x} {}", why)
}

impl BitOr for Permissions {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
