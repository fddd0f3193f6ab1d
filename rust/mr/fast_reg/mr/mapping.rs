// SPDX-License-Identifier: GPL-2.0

//! The memory behind one MR: its DMA mappings, and its pins.

use crate::{
    mr::{
        access::Permissions,
        cursor::{Cursor, Shape, MAX_LEN},
    },
    sys::memory::leak_on_purpose,
    verbs::{
        adapter::Adapter,
        mr::{IoPins, RawMr, SgTable},
    },
};
use kernel::{
    alloc::{Flags, NumaNode},
    prelude::*,
    sync::Arc,
};

pub(super) struct MrMapping {
    pub(super) data: SgTable,
    /// Only an integrity MR has it.
    pub(super) protection: Option<KBox<SgTable>>,
    /// Shared by the MRs that cover one range of user memory.
    pins: Option<Arc<IoPins>>,
}

impl MrMapping {
    pub(super) fn new(
        adapter: &Adapter,
        pages: u32,
        integrity: bool,
        flags: Flags,
        numa: NumaNode,
    ) -> Result<Self> {
        let table = || SgTable::new(adapter, pages, flags, numa);
        let protection = || -> Result<_> { Ok(KBox::new(table()?, flags)?) };
        Ok(Self {
            data: table()?,
            protection: integrity.then(protection).transpose()?,
            pins: None,
        })
    }

    /// Unmaps the memory, and then lets go of it. Any context.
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
        self.pins.take().into_iter().for_each(leak_on_purpose);
    }

    /// Maps as much from the front of `cursor` as `mr` takes. Returns its length, and the offset
    /// of the first byte in its page. After an error, this is to be cleared.
    ///
    /// # Safety
    ///
    /// As for [`fill`], and `mr` is idle and claimed.
    #[inline]
    pub(super) unsafe fn load(
        &mut self,
        mr: &RawMr,
        shape: Shape,
        cursor: &mut Cursor<'_>,
        permissions: Permissions,
    ) -> Result<(u32, u32)> {
        self.pins = cursor.pins().cloned();
        let start = cursor.clone();
        let mut limit = MAX_LEN;
        loop {
            // SAFETY: By this function's contract.
            let len = unsafe { fill(&mut self.data, shape, limit, cursor, permissions) }?;
            // SAFETY: The MR is claimed, so not destroyed, and no request names an idle one.
            let (loaded, offset) = unsafe { mr.map_sg(&self.data, shape.page_size) }?;
            if loaded == u64::from(len) {
                return Ok((len, offset));
            }
            // Bounce buffers can add gaps. Bytes that the MR does not cover must not stay mapped,
            // since the unmapping would overwrite them.
            let shorter = u32::try_from(loaded).ok();
            limit = shorter.filter(|less| (1..len).contains(less)).ok_or(EIO)?;
            self.data.clear();
            *cursor = start.clone();
        }
    }
}

/// Moves up to `limit` bytes from `cursor` to an empty `list`, DMA-mapped. Returns how many.
///
/// # Safety
///
/// `list` is an MR's. The memory stays allocated, and no reference to it is made, until the list
/// is cleared.
#[inline]
pub(super) unsafe fn fill(
    list: &mut SgTable,
    shape: Shape,
    limit: u32,
    cursor: &mut Cursor<'_>,
    permissions: Permissions,
) -> Result<u32> {
    let mapped = cursor.is_mapped();
    let piece = cursor.take(shape, limit, |fragment| match mapped {
        true => list.push_mapped(fragment),
        // SAFETY: Such fragments have pages, and these are no longer than `limit`.
        false => unsafe { list.push(fragment) },
    })?;
    if !mapped {
        // SAFETY: The domain outlasts the MR, whose destruction clears the list, and the caller
        // vouches for the memory.
        unsafe { list.map(permissions.dma_direction()) }?;
    }
    Ok(piece.len)
}
