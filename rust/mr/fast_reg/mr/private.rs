// SPDX-License-Identifier: GPL-2.0

//! [`MrPrivate`]: what only an MR's holder knows of its key, its address and its last I/O.

use super::{
    entry::MrEntry,
    history::KeyHistory,
    mapping::MrExtent,
    shared::SizeClass,
    state::{MrStateGuard, MAPPED},
    Mr,
};
use crate::{
    mr::access::Permissions,
    sys::{cold_path, log_err, Callback, ReadOnce},
    verbs::{MrKeys, QueueInner, WorkCompletion},
};
use core::mem::ManuallyDrop;
use kernel::prelude::*;

/// A key that is still valid, because its invalidation was deferred. Each has the key's low byte.
#[derive(Clone, Copy)]
pub(super) enum Deferred {
    None,
    Local(u8),
    /// Only a `lazy_remote` pool has these.
    Remote(u8),
}

impl Deferred {
    #[inline]
    pub(super) fn low_byte(self) -> Option<u8> {
        match self {
            Self::None => None,
            Self::Local(byte) | Self::Remote(byte) => Some(byte),
        }
    }
}

/// The I/O address of a new mapping.
#[derive(Clone, Copy)]
pub(super) enum IoAddress {
    Fixed(u64),
    /// An address that the MR has not had before. `offset` is that of the first byte in its page.
    New {
        offset: u32,
    },
    /// The address that the driver has chosen. With `replaces_key`, the registration needs no
    /// deferred invalidation.
    Driver {
        replaces_key: bool,
    },
}

impl IoAddress {
    /// Checks the `address` that the ULP has chosen for `extent`, if any.
    #[inline(always)]
    pub(super) fn new(address: Option<u64>, extent: MrExtent, class: &SizeClass) -> Result<Self> {
        let (MrExtent { len, offset }, geometry) = (extent, &class.geometry);
        if geometry.keeps_iova {
            cold_path();
            if address.is_some() {
                return Err(log_err!(EOPNOTSUPP, "the driver chooses I/O addresses"));
            }
            let replaces_key = class.shared.kind.reg_replaces_key;
            return Ok(Self::Driver { replaces_key });
        }
        let Some(address) = address else {
            return Ok(Self::New { offset });
        };
        let aligned =
            geometry.gaps || address as u32 & geometry.mr_page_size.wrapping_sub(1) == offset;
        if !aligned || address.checked_add(len.into()).is_none() {
            let why = "wraps, or is not as far into its page as the memory is";
            return Err(log_err!(EINVAL, "the I/O address {address:#x} {}", why));
        }
        Ok(Self::Fixed(address))
    }
}

/// What work requests and peers need to access an MR's memory: a `struct ibal_mr_desc`.
#[repr(C)]
pub(crate) struct MrDesc {
    pub(crate) address: u64,
    pub(crate) length: u32,
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
    pub(crate) id: u32,
}

/// How a chain's I/O will end. Only that of its first MR counts.
enum Awaited {
    /// The address of the `ib_cqe` of the invalidations on a lent queue, or 0 if the ULP sets a
    /// `wr_id` of its own.
    Cqe(usize),
    /// The callback of an asynchronous revocation, which takes it out again before the MR is put.
    Revocation(ManuallyDrop<Callback>),
}

/// The part of an MR that only its holder accesses. It persists from one I/O to the next.
pub(crate) struct MrPrivate {
    /// The next MR of the same I/O.
    pub(crate) next: Option<Mr>,
    /// This field and the next three describe the last mapping.
    pub(super) address: u64,
    pub(super) len: u32,
    pub(super) keys: MrKeys,
    pub(super) permissions: Permissions,
    pub(super) history: KeyHistory,
    pub(super) deferred: Deferred,
    /// The current binding has been in the phase `VALID`.
    pub(super) was_valid: ReadOnce<bool>,
    /// The `ib_mr`'s restrack ID, which can be read here even during a revocation.
    pub(super) id: u32,
    awaited: Awaited,
}

impl Default for MrPrivate {
    fn default() -> Self {
        Self {
            next: None,
            address: 0,
            len: 0,
            keys: MrKeys::default(),
            permissions: Permissions::LOCAL_READ,
            history: KeyHistory::default(),
            deferred: Deferred::None,
            was_valid: ReadOnce::new(false),
            id: 0,
            awaited: Awaited::Cqe(0),
        }
    }
}

impl MrPrivate {
    /// Describes the last mapping.
    #[inline]
    pub(super) fn desc(&self) -> MrDesc {
        MrDesc {
            address: self.address,
            length: self.len,
            lkey: self.keys.lkey,
            rkey: self.keys.rkey,
            id: self.id,
        }
    }

    #[inline]
    pub(crate) fn set_expected_cqe(&mut self, cqe: usize) {
        self.awaited = Awaited::Cqe(cqe);
    }

    #[inline]
    pub(crate) fn expected_cqe(&self) -> usize {
        match self.awaited {
            Awaited::Cqe(cqe) => cqe,
            Awaited::Revocation(_) => usize::MAX,
        }
    }

    pub(crate) fn set_revoke_done(&mut self, done: Callback) {
        self.awaited = Awaited::Revocation(ManuallyDrop::new(done));
    }

    pub(crate) fn has_revoke_done(&self) -> bool {
        matches!(self.awaited, Awaited::Revocation(_))
    }

    pub(crate) fn take_revoke_done(&mut self) -> Option<Callback> {
        match core::mem::replace(&mut self.awaited, Awaited::Cqe(0)) {
            Awaited::Cqe(_) => None,
            Awaited::Revocation(done) => Some(ManuallyDrop::into_inner(done)),
        }
    }

    /// Unlocks `entry`: with the next key if it has been `mapped`, and otherwise idle again.
    #[inline(always)]
    pub(super) fn end_map(
        &mut self,
        entry: &MrEntry,
        guard: MrStateGuard<'_>,
        mapped: Result<(IoAddress, u32)>,
    ) -> Result {
        let (address, len) = match mapped {
            Ok(mapped) => mapped,
            Err(error) => return Err(entry.fail_map(guard, error)),
        };
        self.len = len;
        let mut sequence = self.history.next_sequence();
        // After 255 cancelled mappings, the next key would be the one that is still valid.
        if self.deferred.low_byte() == Some(sequence as u8) {
            cold_path();
            sequence = self.history.next_sequence();
        }
        self.address = match address {
            IoAddress::Fixed(address) => address,
            // Keys repeat after 256 mappings, but this address only after 2^32.
            IoAddress::New { offset } => (u64::from(sequence) << 32) | u64::from(offset),
            IoAddress::Driver { replaces_key } => {
                if replaces_key {
                    self.deferred = Deferred::None;
                }
                // SAFETY: The MR is locked, so it is allocated and ours alone.
                unsafe { entry.raw.iova() }
            }
        };
        // SAFETY: The MR is locked, so it is allocated and ours alone. No work request names an
        // idle MR.
        self.keys = unsafe { entry.raw.set_iova_and_key(self.address, sequence as u8) };
        guard.unlock(MAPPED);
        Ok(())
    }

    /// Ends the binding to `queue`. Returns `false` instead if `wc` is from another QP.
    ///
    /// # Safety
    ///
    /// Unless it returns `false`, the requirements of [`Mr::complete`] apply.
    #[inline(always)]
    pub(super) unsafe fn end_binding(
        &mut self,
        queue: &QueueInner,
        defer: bool,
        wc: Option<&WorkCompletion>,
    ) -> bool {
        if wc.is_some_and(|wc| !queue.is_source_of(wc)) {
            return false;
        }
        // SAFETY: The registration has run. The caller knows that any local invalidation has
        // succeeded, so it has handled that completion.
        unsafe { self.history.complete(!defer, &queue.recv_order) };
        self.deferred = match (defer, self.permissions.is_remote()) {
            (false, _) => Deferred::None,
            (true, false) => Deferred::Local(self.keys.rkey as u8),
            (true, true) => Deferred::Remote(self.keys.rkey as u8),
        };
        true
    }
}
