// SPDX-License-Identifier: GPL-2.0

//! The arguments of a map, in one form for FMRs and pools, and for safe and raw pages.

use super::pages::FmrPages;

#[derive(Clone, Copy)]
pub(super) enum MapPages<'a> {
    /// The DMA address of each page.
    Raw(&'a [u64]),
    Owned(&'a FmrPages),
}

/// The pages to map, and the I/O address to map them at.
///
/// Making one from raw addresses is `unsafe`, so the functions that map it need not be.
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
    /// Until the key that maps them is revoked, the pages must stay DMA-mapped on the FMR's device,
    /// and no Rust reference to their bytes may conflict with the FMR's access rights.
    #[inline]
    pub(crate) unsafe fn raw(pages: &'a [u64], address: u64) -> Self {
        let pages = MapPages::Raw(pages);
        Self { pages, address }
    }

    /// The hash for a pool's cache. It skips the middle of a list, to cost the same for any length.
    #[inline]
    pub(super) fn hash(&self) -> u32 {
        /// 2^64 divided by the golden ratio, rounded to an odd number.
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let pages = match self.pages {
            MapPages::Raw([first, .., last]) => first ^ last.rotate_left(24),
            MapPages::Raw([only]) => *only,
            MapPages::Raw([]) => 0,
            MapPages::Owned(pages) => pages.id() as u64,
        };
        let product = (pages ^ self.address.rotate_right(12)).wrapping_mul(GOLDEN_RATIO);
        // The high bits of the product are the best mixed, and the table uses the low ones.
        ((product >> 32) as u32).swap_bytes()
    }
}
