// SPDX-License-Identifier: GPL-2.0

//! Integrity MRs: mapping data with its protection information, and what the checks found.

use super::{
    claim_idle,
    entry::{MrEntry, SizeClass},
    mapping::fill,
    state::IDLE,
    too_few_mrs, Mr,
};
use crate::{
    mr::{
        access::Permissions,
        cursor::{Cursor, Shape, MAX_LEN},
    },
    verbs::mr::{Integrity, IntegrityStatus, Mismatch, Protected, SgTable, Source},
};
use kernel::prelude::*;

impl Mr {
    /// Covers memory that is DMA-mapped already with an idle integrity MR, under a fresh key.
    ///
    /// # Safety
    ///
    /// As for [`Mr::map`].
    pub(crate) unsafe fn map_integrity(
        &mut self,
        memory: &Protected<'_>,
        permissions: Permissions,
    ) -> Result {
        self.load_with(true, permissions, |mr, _, class, _| {
            // SAFETY: The MR is an integrity MR, idle and claimed.
            let (address, len) = unsafe { load(mr, class, memory) }?;
            Ok((address, len.try_into()?))
        })
    }

    /// The same for memory that is ours to DMA-map. The MR's length is that on the wire.
    ///
    /// # Safety
    ///
    /// As for [`Mr::map`].
    pub(crate) unsafe fn map_protected(
        &mut self,
        data: Source<'_>,
        protection: Option<Source<'_>>,
        integrity: Integrity,
        permissions: Permissions,
    ) -> Result {
        let len = integrity.wire_len(data.len, protection.as_ref().map_or(0, |its| its.len))?;
        self.load_with(true, permissions, |mr, mapping, class, _| {
            // The device decides which gaps it can take.
            let shape = Shape {
                gaps: true,
                ..class.shape
            };
            let fill_whole = |list: &mut SgTable, source| {
                let mut cursor = Cursor::new(source, 0, None)?;
                // SAFETY: The list is the MR's, and the caller vouches for the memory.
                unsafe { fill(list, shape, MAX_LEN, &mut cursor, permissions) }?;
                (cursor.left() == 0).then_some(()).ok_or_else(too_few_mrs)
            };
            let tuples = mapping.protection.as_deref_mut().ok_or(EINVAL)?;
            fill_whole(&mut mapping.data, data)?;
            protection.map_or(Ok(()), |source| fill_whole(tuples, source))?;
            let memory = Protected::of(&mapping.data, tuples, integrity);
            // SAFETY: The MR is an integrity MR, idle and claimed.
            Ok((unsafe { load(mr, class, &memory) }?.0, len))
        })
    }

    /// What the checks of an idle integrity MR found during its last registration.
    pub(crate) fn integrity_status(&self) -> Result<IntegrityStatus> {
        let claim = claim_idle(self.entry(), self.0.free_list().class(), true)?;
        // SAFETY: The MR is claimed, so not destroyed.
        let status = unsafe { self.entry().raw.integrity_status() };
        claim.end(IDLE);
        status
    }

    /// The block that failed a check, if this idle MR makes any.
    #[inline]
    pub(crate) fn mismatch(&self) -> Result<Option<Mismatch>> {
        match self.shared().features.integrity {
            true => Ok(Mismatch::of(&self.integrity_status()?)),
            false => Ok(None),
        }
    }
}

/// # Safety
///
/// `mr` is an integrity MR, idle and claimed.
unsafe fn load(mr: &MrEntry, class: &SizeClass, memory: &Protected<'_>) -> Result<(u64, u64)> {
    // A device keeps a failure until it is read, and this I/O must not inherit it.
    // SAFETY: By this function's contract.
    unsafe { mr.raw.integrity_status() }?;
    // SAFETY: By this function's contract.
    unsafe { mr.raw.map_sg_pi(memory, class.shape.page_size) }
}
