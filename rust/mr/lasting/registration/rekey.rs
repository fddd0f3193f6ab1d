// SPDX-License-Identifier: GPL-2.0

//! Giving a DMA mapping a key, and later a fresh one, by fast registration.
//!
//! Only the low byte of a key is ours to choose. So an MR is replaced after 256 keys, before one
//! that a peer has seen could work again.

use super::{Registration, Target};
use crate::{
    mr::reg_qp::RegQp,
    object::Resource,
    sys::{log::log_err, random},
    verbs::mr::RawMr,
};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};

const KEYS_PER_MR: u16 = 256;

impl Target<'_> {
    /// Gives `made` a fresh key, and for kernel memory a fresh I/O address. Sleeps.
    ///
    /// After a failure its MR's state is unknown, so that must be destroyed.
    ///
    /// # Safety
    ///
    /// `made` is of this target's domain and permissions. Its last key is invalidated, and no work
    /// request that names it can still run.
    pub(crate) unsafe fn rekey(&self, made: &mut Registration, queue: &Arc<RegQp>) -> Result {
        let _guard = self.domain.node().enter()?;
        made.extent.address = made.backing().ok_or(EINVAL)?.fresh_address();
        // SAFETY: The MR is invalid and unused, and we are inside the domain's gate.
        unsafe { self.register_next_key(made, queue, 0) }
    }

    /// # Safety
    ///
    /// Called inside the domain's gate. `made` has no MR, or is as for [`Target::rekey`].
    pub(super) unsafe fn register_next_key(
        &self,
        made: &mut Registration,
        queue: &Arc<RegQp>,
        retries: u32,
    ) -> Result {
        let mut key = (made.extent.rkey as u8).wrapping_add(1);
        if made.keys_left == 0 {
            // SAFETY: No work request names the old MR.
            unsafe { self.replace_mr(made) }?;
            // A device may give a new MR the number of an old one.
            key = random::next_u32() as u8;
        }
        made.keys_left = made.keys_left.saturating_sub(1);
        let mr = made.mr.as_ref().ok_or(EINVAL)?;
        // SAFETY: `&mut` makes the MR ours, and no work request names it.
        let keys = unsafe { mr.set_iova_and_key(made.extent.address, key) };
        (made.extent.lkey, made.extent.rkey, made.valid) = (keys.lkey, keys.rkey, true);
        // SAFETY: The MR is of the queue's domain, and `made` keeps it during the call.
        unsafe { queue.run(mr.register(keys, self.permissions.flags()), retries) }
    }

    /// Gives `made` a new MR that has its pages and no key yet.
    ///
    /// # Safety
    ///
    /// No work request that names the old MR can still be posted or run.
    unsafe fn replace_mr(&self, made: &mut Registration) -> Result {
        let range = made.backing().ok_or(EINVAL)?.range();
        // Made while the old one exists, so that the two cannot have the same number.
        // SAFETY: By the target's invariant, `made` ends before the domain is released.
        let fresh = unsafe { RawMr::allocate(self.domain, range.pages() as u32, false) }?;
        // SAFETY: The caller vouches for the work requests.
        let destroyed = unsafe { made.destroy_mr(self.domain) };
        let mr = made.mr.insert(fresh);
        destroyed?;
        let list = made.mapping.as_ref().ok_or(EINVAL)?.list();
        // SAFETY: The MR is new.
        let (taken, offset) = unsafe { mr.map_sg(list, PAGE_SIZE as u32) }?;
        if taken != range.size() as u64 {
            return Err(log_err!(EIO, "an MR took only {taken} bytes"));
        }
        // The device goes by the I/O address's offset in its page, which is the CPU's.
        if offset as usize != range.offset() {
            return Err(log_err!(
                EOPNOTSUPP,
                "the IOMMU maps the memory at another offset in its page"
            ));
        }
        made.keys_left = KEYS_PER_MR;
        Ok(())
    }
}
