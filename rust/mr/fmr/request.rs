// SPDX-License-Identifier: GPL-2.0

//! What an FMR is asked to map.

use super::pages::FmrPages;

#[derive(Clone, Copy)]
pub(super) enum MapPages<'a> {
    Raw(&'a [u64]),
    Owned(&'a FmrPages),
}

/// Pages that may be given to a device, and the I/O address for them.
#[derive(Clone, Copy)]
pub(crate) struct MapRequest<'a> {
    pub(super) pages: MapPages<'a>,
    pub(super) address: u64,
}

impl<'a> MapRequest<'a> {
    #[inline]
    pub(super) fn owned(pages: &'a FmrPages, address: u64) -> Self {
        let pages = MapPages::Owned(pages);
        Self { pages, address }
    }

    /// # Safety
    ///
    /// As for [`Fmr::map_addresses`](super::Fmr::map_addresses).
    #[inline]
    pub(crate) unsafe fn raw(pages: &'a [u64], address: u64) -> Self {
        let pages = MapPages::Raw(pages);
        Self { pages, address }
    }

    /// Equal for equal requests.
    #[inline]
    pub(super) fn hash(&self) -> u32 {
        /// Odd, and 2^64 divided by the golden ratio.
        const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
        let pages = match self.pages {
            MapPages::Raw([first, .., last]) => first ^ last.rotate_left(24),
            MapPages::Raw([only]) => *only,
            MapPages::Raw([]) => 0,
            MapPages::Owned(pages) => pages.identity() as u64,
        };
        // The high bits of the product are the best mixed, and the table uses the low ones.
        (((pages ^ self.address.rotate_right(12)).wrapping_mul(MIXER) >> 32) as u32).swap_bytes()
    }
}
