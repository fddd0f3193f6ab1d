// SPDX-License-Identifier: GPL-2.0

//! Integrity MRs: mapping data with its protection information, and what the checks found.

use super::{
    backing::fill,
    lease::{claim_idle, Lease},
    mapped::{too_few_mrs, Mapped, Unposted},
    options::{Access, MapOptions, Rights},
    set::MrSet,
    state::IDLE,
    stock::{Class, Mr},
};
use crate::{
    mr::cursor::{Cursor, Shape, MAX_LEN},
    verbs::{
        mr::{Integrity, IntegrityStatus, Memory, Mismatch, Protected, SgTable, Source},
        queue::Refused,
    },
};
use kernel::prelude::*;

impl Lease {
    /// Covers memory that is DMA-mapped already with an idle integrity MR, under a fresh key.
    ///
    /// # Safety
    ///
    /// As for [`Lease::map`].
    pub(crate) unsafe fn map_integrity(
        &mut self,
        memory: &Protected<'_>,
        rights: Rights,
    ) -> Result {
        self.load_with(true, rights, |mr, _, class, _| {
            // SAFETY: The MR is an integrity MR, idle and claimed.
            let (address, len) = unsafe { load(mr, class, memory) }?;
            Ok((address, len.try_into()?))
        })
    }

    /// The same for memory that is ours to DMA-map. The MR's length is that on the wire.
    ///
    /// # Safety
    ///
    /// As for [`Lease::map`].
    unsafe fn map_protected(
        &mut self,
        data: Source<'_>,
        protection: Option<Source<'_>>,
        integrity: Integrity,
        rights: Rights,
    ) -> Result {
        let len = integrity.wire_len(data.len, protection.as_ref().map_or(0, |its| its.len))?;
        self.load_with(true, rights, |mr, backing, class, _| {
            // The device decides which gaps it can take.
            let shape = Shape {
                gaps: true,
                ..class.shape
            };
            let fill_whole = |list: &mut SgTable, source| {
                let mut cursor = Cursor::new(source, 0, None)?;
                // SAFETY: The list is the MR's, and the caller vouches for the memory.
                unsafe { fill(list, shape, MAX_LEN, &mut cursor, rights) }?;
                (cursor.left() == 0).then_some(()).ok_or_else(too_few_mrs)
            };
            let tuples = backing.protection.as_deref_mut().ok_or(EINVAL)?;
            fill_whole(&mut backing.data, data)?;
            protection.map_or(Ok(()), |source| fill_whole(tuples, source))?;
            let memory = Protected::of(&backing.data, tuples, integrity);
            // SAFETY: The MR is an integrity MR, idle and claimed.
            Ok((unsafe { load(mr, class, &memory) }?.0, len))
        })
    }

    /// What the checks of an idle integrity MR found during its last registration.
    pub(crate) fn integrity_status(&self) -> Result<IntegrityStatus> {
        let claim = claim_idle(self.mr(), self.0.free_list().class(), true)?;
        // SAFETY: The MR is claimed, so not destroyed.
        let status = unsafe { self.mr().raw.integrity_status() };
        claim.end(IDLE);
        status
    }

    /// The block that failed a check, if this idle MR makes any.
    #[inline]
    pub(super) fn mismatch(&self) -> Result<Option<Mismatch>> {
        match self.commons().features.integrity {
            true => Ok(Mismatch::of(&self.integrity_status()?)),
            false => Ok(None),
        }
    }
}

/// # Safety
///
/// `mr` is an integrity MR, idle and claimed.
unsafe fn load(mr: &Mr, class: &Class, memory: &Protected<'_>) -> Result<(u64, u64)> {
    // A device keeps a failure until it is read, and this I/O must not inherit it.
    // SAFETY: By this function's contract.
    unsafe { mr.raw.integrity_status() }?;
    // SAFETY: By this function's contract.
    unsafe { mr.raw.map_sg_pi(memory, class.shape.page_size) }
}

type MapResult<M> = Result<Mapped<M>, Refused<M>>;

impl MrSet {
    /// Like [`MrSet::map`], for one MR of a pool with [`integrity`](crate::FastRegBuilder::integrity).
    ///
    /// `data` is whole blocks. `protection` has 8 bytes for each, and is given exactly if
    /// `integrity` has a memory side; otherwise this fails with `EINVAL`. The mapping's size is
    /// that on the wire, and the device picks its address. If a check fails, the memory comes back
    /// in a [`Failed`](crate::Failed) with `EILSEQ`.
    pub fn map_integrity<D: Memory, P: Memory>(
        mut self,
        data: D,
        protection: Option<P>,
        access: Access,
        integrity: Integrity,
    ) -> MapResult<(D, Option<P>)> {
        let rights = MapOptions::from(access).plan(self.is_on_iwarp()).rights;
        let mapped = self.only_mut().and_then(|mr| {
            let tuples = protection.as_ref().map(Memory::source);
            // SAFETY: `Mapped` owns the memory, and gives it up only once the MR has let go.
            unsafe { mr.map_protected(data.source(), tuples, integrity, rights) }
        });
        let memory = (data, protection);
        match mapped {
            Ok(()) => Ok(Mapped {
                mrs: Unposted(self),
                access,
                memory,
            }),
            Err(error) => Err(Refused::new(error, memory)),
        }
    }
}
