// SPDX-License-Identifier: GPL-2.0

//! One MR, its current key, and the memory that the key leads to.
//!
//! FMRs, regions and cache entries are each a [`Reg`]. It builds the `IB_WR_REG_MR` for each new
//! key, and its owner posts that through a [`RegQp`](super::reg_qp::RegQp). Only the low byte of a
//! key is ours to choose, so the MR is replaced before a key that a peer has seen could come back.
//!
//! Every MR that ibal allocates, in any front end, ends in [`dereg_or_leak`]. If the device refuses
//! to deregister it while a key may be valid, the memory is never unmapped or freed.

use super::access::Permissions;
use crate::{
    sys::{log::log_err, random, reclaim::NoIo},
    verbs::{
        domain::DomainInner,
        mr::{MrKeys, RawMr, SgTable},
        wr::SendWr,
    },
};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// Deregisters `mr`. Sleeps.
///
/// If the device refuses, `leak_if_reachable` leaks the memory that a valid key may still lead to,
/// and returns whether there was any. The call then fails with `ENOTRECOVERABLE`.
///
/// # Safety
///
/// `mr` is not used again, and no work request that names it can still be posted or run.
pub(crate) unsafe fn dereg_or_leak(mr: &RawMr, leak_if_reachable: impl FnOnce() -> bool) -> Result {
    // SAFETY: This is the last use of `mr`, and no work request names it.
    let Err(error) = (unsafe { mr.destroy() }) else {
        return Ok(());
    };
    if leak_if_reachable() {
        log_err!(error, "a key cannot be killed, so its memory stays");
        return Err(ENOTRECOVERABLE);
    }
    log_err!(error, "an MR cannot be destroyed");
    Ok(())
}

/// Memory that is DMA-mapped for a [`Reg`]. Dropping it unmaps it.
pub(crate) trait DmaMapped {
    /// Leaves the memory allocated and mapped for good.
    fn leak(self);
}

/// Dropping it leaks an MR that it still has, and the memory too if the key may be valid.
///
/// # Invariants
///
/// - `mr` is a valid MR, which only this value deregisters.
/// - While `valid` is set, `memory` holds the pages that a key of `mr` may lead to.
pub(crate) struct Reg<M: DmaMapped> {
    mr: Option<RawMr>,
    memory: Option<M>,
    /// How many more keys `mr` may have.
    keys_left: u16,
    /// The low byte of the last key.
    key: u8,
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
        Self {
            mr: Some(mr),
            memory: Some(memory),
            keys_left: 0,
            key: 0,
            valid: true,
            is_user_mr: true,
        }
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

    /// Unmaps the memory, unless a key may still lead to it.
    pub(crate) fn release_memory(&mut self) {
        if !self.valid {
            self.memory = None;
        }
    }

    /// Allocates an MR for `pages` pages and `keys` keys, and deregisters the old one. Sleeps.
    ///
    /// Changes nothing if the allocation fails. After the error of [`Reg::dereg`], the new MR is in
    /// place.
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
        // The index may still be that of an earlier MR, whose keys should not come back in order.
        self.key = random::next_u32() as u8;
        deregistered
    }

    /// Gives the MR the `size` bytes of `table`, and returns the first one's offset in its page.
    ///
    /// # Safety
    ///
    /// The key is not valid, and no work request that names the MR is queued.
    pub(crate) unsafe fn map_sg(&self, table: &SgTable, page_size: u32, size: u64) -> Result<u32> {
        let mr = self.mr.as_ref().ok_or(ENOMEM)?;
        // SAFETY: The MR is valid and ours alone, and no work request names it.
        let (taken, offset) = unsafe { mr.map_sg(table, page_size) }?;
        if taken != size {
            return Err(log_err!(EIO, "an MR took {taken} of {size} bytes"));
        }
        Ok(offset)
    }

    /// Takes the next key, which counts as valid from now on, and returns the work request that
    /// registers it at `iova`. With `memory`, the key leads to that instead of the present memory.
    ///
    /// # Safety
    ///
    /// The last key is not valid, and no work request that names the MR is queued. The memory keeps
    /// the pages of the last [`Reg::map_sg`].
    pub(crate) unsafe fn next_key(
        &mut self,
        iova: u64,
        permissions: Permissions,
        memory: Option<M>,
    ) -> Result<(MrKeys, SendWr)> {
        let mr = self.mr.as_ref().ok_or(ENOMEM)?;
        self.key = self.key.wrapping_add(1);
        self.keys_left = self.keys_left.saturating_sub(1);
        // SAFETY: The MR is valid and ours alone, and no work request names it.
        let keys = unsafe { mr.set_iova_and_key(iova, self.key) };
        // INVARIANT: The memory has the MR's pages.
        self.memory = memory.or_else(|| self.memory.take());
        self.valid = true;
        Ok((keys, mr.register(keys, permissions.flags())))
    }

    /// # Safety
    ///
    /// The device has completed our own invalidation of the current key.
    pub(crate) unsafe fn set_invalidated(&mut self) {
        self.valid = false;
    }

    /// Deregisters the MR, which kills its key in any state, and keeps the memory. Sleeps.
    ///
    /// If the device refuses and the key may be valid, this leaks the memory, adds 1 to `leaked`,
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
        // Writeback may be waiting for the key to die.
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
