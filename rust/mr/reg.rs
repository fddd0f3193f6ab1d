// SPDX-License-Identifier: GPL-2.0

//! One MR, its current key, and the memory that the key gives access to.
//!
//! Each FMR, region and cache entry has a [`Reg`]. For a fast registration, its owner calls
//! [`Reg::replace_mr`] if it [`Reg::is_spent`], then [`Reg::map_sg`] and [`Reg::next_key`], and
//! posts the resulting `IB_WR_REG_MR` through a [`RegQp`](super::reg_qp::RegQp). A consumer chooses
//! only the low byte of a key, so the MR is replaced before it would repeat one.
//!
//! ibal deregisters MRs, of any front end, only through [`dereg_or_leak`]. If the device fails
//! to deregister one while a key may be valid, the memory is never unmapped or freed.

use super::access::Permissions;
use crate::{
    sys::{log_err, random, NoIo},
    verbs::{DomainInner, MrKeys, RawMr, SendWr, SgTable},
};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// Deregisters `mr`. Sleeps.
///
/// If that fails, `leak_memory` is called. It must leak any memory that a key may still give access
/// to, and return whether a key may be valid. If so, this fails with `ENOTRECOVERABLE`.
///
/// # Safety
///
/// `mr` is allocated, and is not used again. No work request that names it can still be posted or
/// run.
pub(crate) unsafe fn dereg_or_leak(mr: &RawMr, leak_memory: impl FnOnce() -> bool) -> Result {
    // SAFETY: This is the last use of `mr`, and no work request names it.
    let Err(error) = (unsafe { mr.destroy() }) else {
        return Ok(());
    };
    if leak_memory() {
        log_err!(
            error,
            "an MR cannot be deregistered, so its memory is leaked"
        );
        return Err(ENOTRECOVERABLE);
    }
    log_err!(error, "an MR cannot be deregistered");
    Ok(())
}

/// Memory that is DMA-mapped for a [`Reg`]. Dropping it unmaps it.
pub(crate) trait DmaMapped {
    /// Leaves the memory allocated and DMA-mapped permanently.
    fn leak(self);
}

/// An MR and its memory. Call [`Reg::dereg`] before dropping it: a drop leaks the MR, and the
/// memory too if the key may be valid.
///
/// # Invariants
///
/// - `mr` is allocated, and only this value uses or deregisters it.
/// - While `valid` is set, `memory` holds the pages that a key of `mr` gives access to.
pub(crate) struct Reg<M: DmaMapped> {
    mr: Option<RawMr>,
    memory: Option<M>,
    /// How many more keys `mr` may have.
    keys_left: u16,
    /// The low byte of the last key.
    key: u8,
    /// The key may be valid on the device.
    valid: bool,
    is_user_mr: bool,
}

impl<M: DmaMapped> Reg<M> {
    /// Has no MR until [`Reg::replace_mr`].
    pub(crate) fn new(memory: Option<M>) -> Self {
        Self {
            mr: None,
            memory,
            keys_left: 0,
            key: 0,
            valid: false,
            is_user_mr: false,
        }
    }

    /// Takes over an MR from `ib_reg_user_mr`, whose one key is valid.
    pub(crate) fn from_user_mr(mr: RawMr, memory: M) -> Self {
        let mut reg = Self::new(Some(memory));
        reg.mr = Some(mr);
        reg.valid = true;
        reg.is_user_mr = true;
        reg
    }

    pub(crate) fn has_mr(&self) -> bool {
        self.mr.is_some()
    }

    /// Whether the MR is from `ib_reg_user_mr`. No work request can invalidate its key.
    pub(crate) fn is_user_mr(&self) -> bool {
        self.is_user_mr
    }

    /// Whether the next key needs a new MR.
    pub(crate) fn is_spent(&self) -> bool {
        self.keys_left == 0
    }

    #[inline]
    pub(crate) fn memory(&self) -> Option<&M> {
        self.memory.as_ref()
    }

    /// Unmaps the memory, unless the key may be valid.
    pub(crate) fn release_memory(&mut self) {
        if !self.valid {
            self.memory = None;
        }
    }

    /// Allocates an MR for `pages` pages and `keys` keys, and deregisters the old one. Sleeps.
    ///
    /// Changes nothing if the allocation fails. If it fails as [`Reg::dereg`] does, the new MR is
    /// in place all the same.
    ///
    /// # Safety
    ///
    /// No work request that names the old MR can still be posted or run. `domain` is not released
    /// until the new one is deregistered.
    pub(crate) unsafe fn replace_mr(
        &mut self,
        domain: &DomainInner,
        pages: u32,
        keys: u16,
        leaked: &Atomic<u64>,
    ) -> Result {
        // While the old MR exists, the device cannot give the new one the same index.
        // SAFETY: `domain` outlasts the new MR.
        let new = unsafe { RawMr::allocate(domain, pages, false) }?;
        // SAFETY: No work request names the old MR.
        let deregistered = unsafe { self.dereg(leaked) };
        self.mr = Some(new);
        self.keys_left = keys;
        // An earlier MR may have had this index. A random start makes an early repeat unlikely.
        self.key = random::next_u32() as u8;
        deregistered
    }

    /// Maps the `size` bytes of `table` into the MR. Returns the I/O address that the driver has
    /// given the first. Fails with `EMSGSIZE` if the MR takes only some.
    ///
    /// # Safety
    ///
    /// The key is not valid, and no work request that names the MR is queued.
    pub(crate) unsafe fn map_sg(&self, table: &SgTable, page_size: u32, size: u64) -> Result<u64> {
        let mr = self.mr.as_ref().ok_or(ENOMEM)?;
        // SAFETY: The MR is allocated and ours alone, and no work request names it.
        let (taken, _) = unsafe { mr.map_sg(table, page_size) }?;
        if taken != size {
            return Err(EMSGSIZE);
        }
        // SAFETY: The MR is allocated and ours alone.
        Ok(unsafe { mr.iova() })
    }

    /// Takes the next key, and returns the work request that registers it at `iova`. The key counts
    /// as valid from here on. `memory`, if given, replaces the current memory.
    ///
    /// # Safety
    ///
    /// The last key is not valid, and no work request that names the MR is queued. The pages of
    /// the last [`Reg::map_sg`] stay DMA-mapped until the key is revoked: the memory holds them, or
    /// else the caller does.
    pub(crate) unsafe fn next_key(
        &mut self,
        iova: u64,
        permissions: Permissions,
        memory: Option<M>,
    ) -> Result<(MrKeys, SendWr)> {
        let mr = self.mr.as_ref().ok_or(ENOMEM)?;
        self.key = self.key.wrapping_add(1);
        self.keys_left = self.keys_left.saturating_sub(1);
        // SAFETY: The MR is allocated and ours alone, and no work request names it.
        let keys = unsafe { mr.set_iova_and_key(iova, self.key) };
        // INVARIANT: The memory has the MR's pages.
        self.memory = memory.or_else(|| self.memory.take());
        self.valid = true;
        Ok((keys, mr.register(keys, permissions.flags())))
    }

    /// Records that the key is invalid.
    ///
    /// # Safety
    ///
    /// The device has completed our own invalidation of the current key.
    pub(crate) unsafe fn set_invalidated(&mut self) {
        self.valid = false;
    }

    /// Deregisters the MR, which revokes its key in any state, and keeps the memory. Sleeps.
    ///
    /// If that fails and the key may be valid, this leaks the memory, adds 1 to `leaked`,
    /// and fails with `ENOTRECOVERABLE`.
    ///
    /// # Safety
    ///
    /// No work request that names the MR can still be posted or run.
    pub(crate) unsafe fn dereg(&mut self, leaked: &Atomic<u64>) -> Result {
        let Some(mr) = self.mr.take() else {
            return Ok(());
        };
        self.keys_left = 0;
        // Writeback may be waiting for this revocation, so the driver must not start I/O.
        let _no_io = (!self.is_user_mr).then(NoIo::new);
        // SAFETY: `take` made this the last use of the MR, and no work request names it.
        let deregistered = unsafe { dereg_or_leak(&mr, || self.leak_if_valid()) };
        self.valid = false;
        deregistered.inspect_err(|_| leaked.add(1, Relaxed))
    }

    fn leak_if_valid(&mut self) -> bool {
        if let Some(memory) = self.memory.take_if(|_| self.valid) {
            memory.leak();
        }
        self.valid
    }
}

impl<M: DmaMapped> Drop for Reg<M> {
    fn drop(&mut self) {
        self.leak_if_valid();
    }
}
