// SPDX-License-Identifier: GPL-2.0

//! Integrity MRs, which generate and check T10 protection information.
//!
//! They have the same states as other MRs, but their own calls to map memory, and a status to read
//! once they are idle again. The device chooses their I/O address.

use super::{mapping::dma_map, state::INTEGRITY, too_few_mrs, IoAddress, Mr};
use crate::{
    mr::{
        access::Permissions,
        cursor::{Cursor, MrGeometry, MAX_LEN},
    },
    verbs::{Integrity, IntegrityStatus, Mismatch, PiSgLists, RawMr, SgTable, Source},
};
use kernel::prelude::*;

impl Mr {
    /// Maps scatterlists that are DMA-mapped already into an idle integrity MR, under a new key.
    ///
    /// # Safety
    ///
    /// The memory must stay DMA-mapped, and must meet the requirement of [`Mr::map`].
    pub(crate) unsafe fn map_integrity_sg(
        &mut self,
        memory: &PiSgLists<'_>,
        permissions: Permissions,
    ) -> Result {
        self.map_with(true, permissions, |raw, _, class| {
            // SAFETY: `map_with` has locked the MR, and checked that it is an idle integrity MR.
            let (address, len) = unsafe { map_sg_pi(raw, class.geometry, memory) }?;
            Ok((IoAddress::Fixed(address), len.try_into()?))
        })
        .map(drop)
    }

    /// Like [`Mr::map_integrity_sg`], but also DMA-maps the memory. The MR's length is the length
    /// on the wire.
    ///
    /// # Safety
    ///
    /// `data` and `protection` must meet the requirement of [`Mr::map`].
    pub(crate) unsafe fn map_integrity(
        &mut self,
        data: Source<'_>,
        protection: Option<Source<'_>>,
        integrity: Integrity,
        permissions: Permissions,
    ) -> Result {
        let len = integrity.wire_len(data.len(), protection.as_ref().map_or(0, Source::len))?;
        self.map_with(true, permissions, |raw, mapping, class| {
            let (mapping, geometry) = (mapping.ok_or(EINVAL)?, class.geometry);
            // Leave it to the driver to refuse the gaps that it cannot handle.
            let geometry = MrGeometry {
                mr_page_size: geometry.mr_page_size,
                ..MrGeometry::new(geometry.pages, geometry.page_size, true)
            };
            let dma_map_all = |table: &mut SgTable, source| {
                let mut cursor = Cursor::new(source, 0, None)?;
                // SAFETY: The table is this MR's, and the memory outlives the mapping.
                unsafe { dma_map(table, geometry, MAX_LEN, &mut cursor, permissions) }?;
                if cursor.left() != 0 {
                    return Err(too_few_mrs());
                }
                Ok(())
            };
            let pi_table = mapping.protection.as_deref_mut().ok_or(EINVAL)?;
            dma_map_all(&mut mapping.data, data)?;
            protection.map_or(Ok(()), |source| dma_map_all(pi_table, source))?;
            let memory = PiSgLists::of(&mapping.data, pi_table, integrity);
            // SAFETY: `map_with` has locked the MR, and checked that it is an idle integrity MR.
            let (address, _) = unsafe { map_sg_pi(raw, geometry, &memory) }?;
            Ok((IoAddress::Fixed(address), len))
        })
        .map(drop)
    }

    /// `ib_check_mr_status()` for the last registration of an idle integrity MR.
    pub(crate) fn integrity_status(&self) -> Result<IntegrityStatus> {
        let guard = self.entry().lock_idle(true)?;
        // SAFETY: The MR is locked, so it is allocated and ours alone.
        let status = unsafe { self.entry().raw.integrity_status() };
        guard.restore();
        status
    }

    /// The block that failed a check, if this idle MR is an integrity MR.
    #[inline]
    pub(crate) fn mismatch(&self) -> Result<Option<Mismatch>> {
        if !self.state().is(INTEGRITY) {
            return Ok(None);
        }
        Ok(Mismatch::of(&self.integrity_status()?))
    }
}

/// Calls `ib_map_mr_sg_pi()`, and returns the I/O address and the length.
///
/// # Safety
///
/// `raw` must be an integrity MR that is idle and locked.
unsafe fn map_sg_pi(
    raw: &RawMr,
    geometry: MrGeometry,
    memory: &PiSgLists<'_>,
) -> Result<(u64, u64)> {
    // A device keeps a failed check until it is read, and this I/O must not inherit it.
    // SAFETY: The MR is locked, so it is allocated and ours alone.
    unsafe { raw.integrity_status() }?;
    // SAFETY: It is a locked integrity MR, and no work request names an idle MR.
    unsafe { raw.map_sg_pi(memory, geometry.mr_page_size) }
}
