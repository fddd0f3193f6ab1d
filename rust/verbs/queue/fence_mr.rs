// SPDX-License-Identifier: GPL-2.0

//! [`FenceMr`]: a fence for rxe, on which `IB_SEND_FENCE` can hang a QP.
//!
//! rxe runs an `IB_WR_LOCAL_INV` only once every earlier request has completed, and accepts it for
//! an MR that is not registered. So a chain gets one after a read, in place of the fence. The ULP
//! sees none of that: its send queue and its CQ have hidden room for as many requests again.

use crate::{
    sys::log_err,
    verbs::{domain::DomainInner, mr::RawMr, wr::SendWr},
};
use kernel::prelude::*;

/// An MR that is never registered. Dropping it leaks it.
pub(super) struct FenceMr {
    mr: RawMr,
    key: u32,
}

impl FenceMr {
    /// Sleeps.
    ///
    /// # Safety
    ///
    /// `domain` must not be released until the MR is destroyed.
    pub(super) unsafe fn new(domain: &DomainInner) -> Result<Self> {
        // SAFETY: The domain outlives the MR.
        let mr = unsafe { RawMr::allocate(domain, 1, false) }?;
        // SAFETY: The MR is new, so it is valid and nobody changes its keys.
        let key = unsafe { mr.rkey() };
        Ok(Self { mr, key })
    }

    /// A request that keeps those behind it waiting for those ahead of it.
    #[inline]
    pub(super) fn request(&self) -> SendWr {
        SendWr::invalidate(self.key)
    }

    /// Sleeps.
    ///
    /// # Safety
    ///
    /// Must be called only once, after the QP that got its requests is destroyed.
    pub(super) unsafe fn destroy(&self) {
        // SAFETY: The MR is valid, and no work request names it any more.
        if let Err(error) = unsafe { self.mr.destroy() } {
            log_err!(error, "an MR cannot be deregistered");
        }
    }
}
