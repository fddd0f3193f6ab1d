// SPDX-License-Identifier: GPL-2.0

//! The memory that one MR maps: its DMA-mapped scatterlists, and the pins of user pages.
//!
//! [`MrMapping::map_sg`] fills a mapping, and [`MrMapping::clear`] or [`MrMapping::leak`] empties
//! it. The scatterlists are allocated with the MR, so that kernel memory can be mapped in any
//! context.

use crate::{
    mr::{
        access::Permissions,
        cursor::{Cursor, MrGeometry, MAX_LEN},
    },
    sys::leak_on_purpose,
    verbs::{IoPins, RawMr, SgTable},
};
use kernel::{prelude::*, sync::Arc};

pub(super) struct MrMapping {
    pub(super) data: SgTable,
    /// The protection information of an integrity MR.
    pub(super) protection: Option<KBox<SgTable>>,
    /// Shared by all the MRs that map one range of user memory.
    pins: Option<Arc<IoPins>>,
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
    #[inline]
    pub(super) fn clear(&mut self) {
        self.data.clear();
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

    /// DMA-maps as much from the front of `cursor` as `mr` can hold, and calls `ib_map_mr_sg()`.
    ///
    /// Returns the length, and the offset of the first byte in its page. After an error, the caller
    /// must clear the mapping.
    ///
    /// # Safety
    ///
    /// `self` must be the mapping of `mr`, which must be idle and locked. The memory must stay
    /// allocated, with no reference to it, until the mapping is cleared.
    #[inline]
    pub(super) unsafe fn map_sg(
        &mut self,
        mr: &RawMr,
        geometry: MrGeometry,
        cursor: &mut Cursor<'_>,
        permissions: Permissions,
    ) -> Result<(u32, u32)> {
        self.pins = cursor.pins().cloned();
        let start = cursor.clone();
        let mut limit = MAX_LEN;
        loop {
            // SAFETY: `data` is an MR's table, and the memory outlives the mapping.
            let len = unsafe { dma_map(&mut self.data, geometry, limit, cursor, permissions) }?;
            // SAFETY: The MR is locked, so it is valid and ours alone. No work request names an
            // idle MR.
            let (mapped, offset) = unsafe { mr.map_sg(&self.data, geometry.page_size) }?;
            if mapped == u64::from(len) {
                return Ok((len, offset));
            }
            // Bounce buffers can add gaps, at which the MR ends early. Start again with that
            // length: bytes past it must not stay DMA-mapped, because the unmap would overwrite
            // them.
            let shorter = u32::try_from(mapped).ok();
            limit = shorter.filter(|less| (1..len).contains(less)).ok_or(EIO)?;
            self.data.clear();
            *cursor = start.clone();
        }
    }
}

/// Moves up to `limit` bytes from `cursor` into the empty `table`, and DMA-maps them unless they
/// are mapped already. Returns the number of bytes.
///
/// # Safety
///
/// `table` must belong to an [`MrMapping`]. The memory must stay allocated, with no reference to
/// it, until the table is cleared.
#[inline]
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
