// SPDX-License-Identifier: GPL-2.0

//! The memory that one MR maps: its DMA-mapped scatterlists, and the pins of user pages.
//!
//! There are three ways to map, from the cheapest up:
//!
//! - [`map_dma_list`] gives the driver a list that the ULP has DMA-mapped, as it is.
//! - [`MrMapping::map_whole`] copies memory that fits one MR in one pass, and DMA-maps the copy.
//! - [`map_part`] takes as much as fits from any memory.
//!
//! The first two fail with `E2BIG` wherever they cannot be sure of the same result as the third.
//! [`MrMapping::clear`] or [`MrMapping::leak`] empties a mapping. The scatterlists are allocated
//! with the MR, so that kernel memory can be mapped in any context.

use crate::{
    mr::{
        access::Permissions,
        cursor::{Cursor, MrGeometry, MAX_LEN},
    },
    sys::leak_on_purpose,
    verbs::{DmaList, IoPins, RawMr, SgTable, Source},
};
use kernel::{prelude::*, sync::Arc};

/// What an MR has mapped: the number of bytes, and the offset of the first in its page.
#[derive(Clone, Copy)]
pub(super) struct MrExtent {
    pub(super) len: u32,
    pub(super) offset: u32,
}

impl MrExtent {
    /// Checks what a driver has mapped. It may hold more pages than it was asked to.
    #[inline]
    fn checked(
        (len, offset): (u64, u32),
        expected: Option<usize>,
        geometry: &MrGeometry,
    ) -> Result<Self> {
        // `offset` may be that in a larger page.
        let start = offset & geometry.page_size.wrapping_sub(1);
        let fits = len.wrapping_sub(1) < geometry.max_end.saturating_sub(start).into();
        if !fits || expected.is_some_and(|expected| expected as u64 != len) {
            return Err(E2BIG);
        }
        let len = len as u32;
        Ok(Self { len, offset })
    }
}

/// # Invariants
///
/// Outside a call that maps, `protection` and `pins` are empty unless `data` has pages.
pub(super) struct MrMapping {
    pub(super) data: SgTable,
    /// The protection information of an integrity MR.
    pub(super) protection: Option<KBox<SgTable>>,
    /// Shared by all the MRs that map one range of user memory.
    pub(super) pins: Option<Arc<IoPins>>,
}

impl MrMapping {
    pub(super) fn new(data: SgTable) -> Self {
        Self {
            data,
            protection: None,
            pins: None,
        }
    }

    /// Unmaps the memory, and then drops the pins. Any context.
    #[inline(never)]
    pub(super) fn clear(&mut self) {
        self.data.clear();
        if self.protection.is_some() || self.pins.is_some() {
            self.clear_protection_and_pins();
        }
    }

    /// Out of line, so that [`MrMapping::clear`] has few registers to save.
    #[inline(never)]
    fn clear_protection_and_pins(&mut self) {
        if let Some(protection) = &mut self.protection {
            protection.clear();
        }
        self.pins = None;
    }

    /// Leaves the memory mapped and pinned for good.
    pub(super) fn leak(&mut self) {
        self.data.leak();
        if let Some(protection) = &mut self.protection {
            protection.leak();
        }
        if let Some(pins) = self.pins.take() {
            leak_on_purpose(pins);
        }
    }

    /// Maps `len` bytes of `source` from `offset` on, or all the rest, into `mr`. After an error,
    /// the caller must clear the mapping.
    ///
    /// # Safety
    ///
    /// `self` must be the mapping of `mr`, which must be idle and locked. The memory must stay
    /// allocated, with no reference to it, until the mapping is cleared.
    #[inline(always)]
    pub(super) unsafe fn map_whole(
        &mut self,
        mr: &RawMr,
        geometry: &MrGeometry,
        source: &Source<'_>,
        (offset, len): (usize, Option<usize>),
        permissions: Permissions,
        large_pages: bool,
    ) -> Result<MrExtent> {
        let too_long = geometry.max_end.wrapping_add(1);
        let limit = len.map_or(too_long, |len| len.min(too_long as usize).max(1) as u32);
        let copied = source.copy_to(&mut self.data, offset, limit, geometry.gap_mask);
        let copied = copied.ok_or(E2BIG)? as usize;
        if copied == too_long as usize || len.is_some_and(|len| len != copied) {
            return Err(E2BIG);
        }
        // SAFETY: The MR is destroyed, which empties the table, before its domain and adapter are
        // released. The memory stays allocated until the table is cleared.
        unsafe { self.data.map(permissions.dma_direction()) }?;
        let page_size = page_size(geometry, self.data.dma_list(), large_pages);
        // SAFETY: The MR is locked, so it is allocated and ours alone. No work request names an
        // idle MR.
        let mapped = unsafe { mr.map_sg(&self.data, page_size) }?;
        MrExtent::checked(mapped, Some(copied), geometry)
    }
}

/// Maps all of `list`, which must have `len` bytes if that is given, into `mr`.
///
/// # Safety
///
/// `mr` must be idle and locked.
#[inline(always)]
pub(super) unsafe fn map_dma_list(
    mr: &RawMr,
    geometry: &MrGeometry,
    list: DmaList<'_>,
    len: Option<usize>,
    large_pages: bool,
) -> Result<MrExtent> {
    if list.count().wrapping_sub(1) >= geometry.pages {
        return Err(E2BIG);
    }
    // SAFETY: The MR is locked, so it is allocated and ours alone. No work request names an idle
    // MR.
    let mapped = unsafe { mr.map_all(list, page_size(geometry, list, large_pages)) }?;
    MrExtent::checked(mapped, len, geometry)
}

/// `large_pages` is false if the ULP chooses the I/O address, which it aligns to the pool's pages.
#[inline(always)]
fn page_size(geometry: &MrGeometry, list: DmaList<'_>, large_pages: bool) -> u32 {
    if large_pages {
        geometry.page_size_for(list)
    } else {
        geometry.mr_page_size
    }
}

/// Copies as much from the front of `cursor` as `mr` can hold to the empty `table`, and maps that.
/// After an error, the caller must clear the table.
///
/// # Safety
///
/// `mr` must be idle and locked. Unless the memory is DMA-mapped already, `table` must be in the
/// MR's mapping, and the memory must stay allocated, with no reference to it, until that is
/// cleared.
pub(super) unsafe fn map_part(
    mr: &RawMr,
    geometry: MrGeometry,
    table: &mut SgTable,
    cursor: &mut Cursor<'_>,
    permissions: Permissions,
) -> Result<MrExtent> {
    let start = cursor.clone();
    let mut limit = MAX_LEN;
    loop {
        // SAFETY: If this DMA-maps the memory, the table is an MR's, and the memory outlives it.
        let len = unsafe { dma_map(table, geometry, limit, cursor, permissions) }?;
        // SAFETY: The MR is locked, so it is allocated and ours alone. No work request names an
        // idle MR.
        let (mapped, offset) = unsafe { mr.map_sg(table, geometry.mr_page_size) }?;
        if mapped == u64::from(len) {
            return Ok(MrExtent { len, offset });
        }
        // Bounce buffers can add gaps, at which the MR ends early. Start again with that length:
        // bytes past it must not stay DMA-mapped, because the unmap would overwrite them.
        let shorter = u32::try_from(mapped).ok();
        limit = shorter.filter(|less| (1..len).contains(less)).ok_or(EIO)?;
        table.clear();
        *cursor = start.clone();
    }
}

/// Moves up to `limit` bytes from `cursor` into the empty `table`, and DMA-maps them unless they
/// are mapped already. Returns the number of bytes.
///
/// # Safety
///
/// Unless the memory is DMA-mapped already, `table` must belong to an [`MrMapping`], and the memory
/// must stay allocated, with no reference to it, until the table is cleared.
pub(super) unsafe fn dma_map(
    table: &mut SgTable,
    geometry: MrGeometry,
    limit: u32,
    cursor: &mut Cursor<'_>,
    permissions: Permissions,
) -> Result<u32> {
    let mapped = cursor.is_mapped();
    let piece = cursor.take(geometry, limit, |range| {
        if mapped {
            return table.push_mapped(range);
        }
        // SAFETY: A source that is not DMA-mapped yields physical ranges with `struct page`s, and
        // this one is at most `limit` bytes long.
        unsafe { table.push(range) }
    })?;
    if !mapped {
        // SAFETY: The MR is destroyed, which empties the table, before its domain and adapter are
        // released. The memory stays allocated until the table is cleared.
        unsafe { table.map(permissions.dma_direction()) }?;
    }
    Ok(piece.len)
}
