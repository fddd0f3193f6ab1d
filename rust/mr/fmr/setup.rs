// SPDX-License-Identifier: GPL-2.0

//! The attributes of an FMR or a pool, and the mappings that they allow.

use super::{async_ops::AsyncOps, pages::FmrPages, window::Window};
use crate::{
    mr::reg_qp::RegQp,
    sys::log::log_err,
    verbs::{domain::DomainInner, mr::SgTable},
};
use kernel::{
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// What the windows of one FMR or pool share.
pub(super) struct Setup {
    pub(super) domain: Arc<DomainInner>,
    pub(super) queue: Arc<RegQp>,
    pub(super) max_pages: u32,
    pub(super) page_size: u32,
    /// The driver may sleep when it maps such pages.
    pub(super) map_sleeps: bool,
    /// `ib_access_flags`.
    pub(super) access: u32,
    pub(super) max_maps: u32,
    pub(super) maps: Atomic<u64>,
    /// MRs that were spent, or whose state a failure left unknown.
    pub(super) replaced: Atomic<u64>,
    /// Keys that nothing could kill.
    pub(super) leaked: Atomic<u64>,
    pub(super) ops: Pin<KBox<AsyncOps>>,
}

impl Setup {
    /// About what that many windows take.
    pub(super) fn bytes(&self, windows: usize) -> usize {
        let pages = self.max_pages as usize;
        let own = size_of::<Window>() + pages * size_of::<u64>();
        windows.saturating_mul(own.saturating_add(SgTable::bytes_with_mr(pages)))
    }

    /// Returns the size of the mapping.
    pub(super) fn check(&self, request: Request<'_>) -> Result<u64> {
        let (count, page_size) = match request.pages {
            Pages::Raw(addresses) => (addresses.len(), self.page_size),
            Pages::Owned(pages) => (pages.count(), pages.page_size()),
        };
        if count > self.max_pages as usize {
            return Err(E2BIG);
        }
        if count == 0 || page_size != self.page_size {
            return Err(log_err!(
                EINVAL,
                "an FMR maps at least one page, of its own page size"
            ));
        }
        let size = count as u64 * u64::from(page_size);
        if request.address.checked_add(size).is_none() {
            return Err(log_err!(EINVAL, "an FMR's addresses wrap"));
        }
        self.check_aligned(&[request.address])?;
        if let Pages::Raw(addresses) = request.pages {
            self.check_aligned(addresses)?;
        }
        Ok(size)
    }

    pub(super) fn check_aligned(&self, addresses: &[u64]) -> Result {
        let size = self.page_size;
        let mask = u64::from(size.wrapping_sub(1));
        if addresses.iter().any(|address| address & mask != 0) {
            return Err(log_err!(
                EINVAL,
                "an FMR's addresses must be multiples of {size}"
            ));
        }
        Ok(())
    }

    /// Fails with `ENOTRECOVERABLE` if any key could not be killed, a teardown's included.
    pub(super) fn check_leaks(&self) -> Result {
        match self.leaked.load(Relaxed) {
            0 => Ok(()),
            _ => Err(ENOTRECOVERABLE),
        }
    }

    pub(super) fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " page_size={} pages={}", self.page_size, self.max_pages)?;
        write!(f, " access={:#x} max_maps={}", self.access, self.max_maps)
    }

    pub(super) fn report(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("maps", self.maps.load(Relaxed));
        report("replaced", self.replaced.load(Relaxed));
        report("leaked", self.leaked.load(Relaxed));
    }
}

#[derive(Clone, Copy)]
pub(super) enum Pages<'a> {
    Raw(&'a [u64]),
    Owned(&'a FmrPages),
}

/// Pages that may be given to a device, and the I/O address for them.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(super) pages: Pages<'a>,
    pub(super) address: u64,
}

impl<'a> Request<'a> {
    #[inline]
    pub(super) fn owned(pages: &'a FmrPages, address: u64) -> Self {
        let pages = Pages::Owned(pages);
        Self { pages, address }
    }

    /// # Safety
    ///
    /// As for [`Fmr::map_addresses`](super::Fmr::map_addresses).
    #[inline]
    pub(crate) unsafe fn raw(pages: &'a [u64], address: u64) -> Self {
        let pages = Pages::Raw(pages);
        Self { pages, address }
    }

    /// Equal for equal requests. Its high bits are the best mixed.
    #[inline]
    pub(super) fn hash(&self) -> u64 {
        /// Odd, and 2^64 divided by the golden ratio.
        const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
        let pages = match self.pages {
            Pages::Raw([first, .., last]) => first ^ last.rotate_left(24),
            Pages::Raw([only]) => *only,
            Pages::Raw([]) => 0,
            Pages::Owned(pages) => pages.identity() as u64,
        };
        (pages ^ self.address.rotate_right(12)).wrapping_mul(MIXER)
    }
}
