// SPDX-License-Identifier: GPL-2.0

//! Making and destroying the MR of an FMR.

use super::{pages::Loan, setup::Setup, FmrMapping};
use crate::{
    sys::{log::log_err, random, reclaim::NoIo},
    verbs::mr::RawMr,
};
use kernel::{prelude::*, sync::atomic::Relaxed};

/// An MR, and how much of its life is left.
pub(super) struct Mr {
    pub(super) raw: RawMr,
    pub(super) maps_left: u32,
    pub(super) key: u8,
}

impl Mr {
    /// Its window destroys it.
    pub(super) fn allocate(setup: &Setup) -> Result<Self> {
        let _no_io = NoIo::new();
        Ok(Self {
            // SAFETY: By the window's invariant, it is dropped before the domain is released.
            raw: unsafe { RawMr::allocate(&setup.domain, setup.max_pages, false) }?,
            maps_left: setup.max_maps,
            // A device may give a new MR the number of an old one, whose keys should not return.
            key: random::next_u32() as u8,
        })
    }

    /// # Safety
    ///
    /// No work request that names the MR can still run.
    unsafe fn destroy(self) -> Result {
        let _no_io = NoIo::new();
        // SAFETY: `self` is consumed, and the caller vouches for the requests.
        unsafe { self.raw.destroy() }.map_err(|error| log_err!(error, "an FMR cannot be destroyed"))
    }
}

/// A key that may work, and the pages that must stay for as long.
pub(super) struct Open {
    pub(super) mapping: FmrMapping,
    pub(super) loan: Option<Loan>,
}

/// An MR that has left its window, with the mapping that it may have.
#[must_use]
pub(super) struct DetachedMr(pub(super) Option<Mr>, pub(super) Option<Open>);

impl DetachedMr {
    /// Destroys the MR, and only then lets go of the pages. Sleeps if there is an MR.
    pub(super) fn destroy(self, setup: &Setup) -> Result {
        // SAFETY: An MR leaves its window only while no request names it.
        let destroyed = self.0.map_or(Ok(()), |mr| unsafe { mr.destroy() });
        let (Some(open), Err(_)) = (self.1, destroyed) else {
            return Ok(());
        };
        if let Some(loan) = open.loan {
            loan.forfeit();
        }
        setup.leaked.add(1, Relaxed);
        Err(ENOTRECOVERABLE)
    }
}
