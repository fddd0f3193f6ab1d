// SPDX-License-Identifier: GPL-2.0

//! T10 protection information (DIF) for integrity MRs.
//!
//! [`Integrity`] and [`Dif`] build an `ib_sig_attrs`, [`PiSgLists`] pairs that with the memory to
//! map, and [`Mismatch`] reports a failed check.

use super::{MappedSg, SgTable};
use crate::{bindings, sys::log_err};
use core::marker::PhantomData;
use kernel::prelude::*;

/// The size of one block's protection information.
const TUPLE_BYTES: usize = 8;
const SMALLEST_BLOCK: u16 = 512;

/// One of the three fields that protect a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DifField {
    /// The checksum of the block.
    Guard,
    /// The application tag.
    AppTag,
    /// The reference tag.
    RefTag,
}

/// The protection information in memory, or on the wire. By default it has a CRC, and tags of 0.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Dif {
    ip_checksum: bool,
    /// The tag, and the mask of the bits to check.
    app_tag: (u16, u16),
    /// The first tag, and whether it counts up.
    ref_tag: (u32, bool),
    /// For the application tag, and for the reference tag.
    escapes: (bool, bool),
}

impl Dif {
    /// The guard is an IP checksum.
    pub fn ip_checksum(mut self) -> Self {
        self.ip_checksum = true;
        self
    }

    /// The application tag, of which the bits in `mask` are checked.
    pub fn app_tag(self, tag: u16, mask: u16) -> Self {
        let app_tag = (tag, mask);
        Self { app_tag, ..self }
    }

    /// The reference tag of the first block, and whether it `counts` up from there.
    pub fn ref_tag(self, first: u32, counts: bool) -> Self {
        let ref_tag = (first, counts);
        Self { ref_tag, ..self }
    }

    /// Whether a block goes unchecked if all bits of its application tag are set, and whether
    /// those of its reference tag must be set as well.
    pub fn escapes(self, app_tag: bool, ref_tag: bool) -> Self {
        let escapes = (app_tag, ref_tag);
        Self { escapes, ..self }
    }

    fn to_raw(self, block_size: u16) -> bindings::ib_sig_domain {
        let mut domain: bindings::ib_sig_domain = pin_init::zeroed();
        domain.sig_type = bindings::IB_SIG_TYPE_T10_DIF;
        domain.sig.dif = bindings::ib_t10_dif_domain {
            bg_type: if self.ip_checksum {
                bindings::IB_T10DIF_CSUM
            } else {
                bindings::IB_T10DIF_CRC
            },
            pi_interval: block_size,
            bg: 0,
            app_tag: self.app_tag.0,
            apptag_check_mask: self.app_tag.1,
            ref_tag: self.ref_tag.0,
            ref_remap: self.ref_tag.1,
            app_escape: self.escapes.0,
            ref_escape: self.escapes.1,
        };
        domain
    }
}

/// What an integrity MR generates and checks. If only one of memory and wire has protection
/// information, the device inserts or strips it.
///
/// # Examples
///
/// Have the device add T10 protection information to two blocks as the peer reads them:
///
/// ```
/// # let domain = &mock_domain(rig)?;
/// let builder = FastRegPool::builder(domain).min(1).max(1).max_pages(2);
/// let pool = builder.integrity(true).build()?;
///
/// let first_block = 70;
/// let integrity = Integrity::new(512).wire(Dif::default().ref_tag(first_block, true));
///
/// // The memory has no protection information of its own.
/// let (mr, data) = (pool.get(0)?, Buffer::paged(2 * 512)?);
/// let mapped = mr.map_integrity(data, None::<Buffer>, Access::PeerRead, integrity)?;
/// assert_eq!(mapped.size(), 2 * (512 + 8));
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Integrity {
    block_size: u16,
    memory: Option<Dif>,
    wire: Option<Dif>,
    check_mask: u8,
}

impl Integrity {
    /// Protects each `block_size` bytes, a power of two from 512 up. Call [`Integrity::memory`],
    /// [`Integrity::wire`] or both on the result.
    pub fn new(block_size: u16) -> Self {
        Self {
            block_size,
            memory: None,
            wire: None,
            check_mask: 0,
        }
    }

    /// The memory has protection information, in a buffer separate from the data.
    pub fn memory(self, dif: Dif) -> Self {
        let memory = Some(dif);
        Self { memory, ..self }
    }

    /// On the wire, protection information follows each block.
    pub fn wire(self, dif: Dif) -> Self {
        let wire = Some(dif);
        Self { wire, ..self }
    }

    /// Checks `field` too. By default nothing is checked.
    pub fn check(mut self, field: DifField) -> Self {
        self.check_mask |= match field {
            DifField::Guard => bindings::IBAL_SIG_CHECK_GUARD,
            DifField::AppTag => bindings::IBAL_SIG_CHECK_APPTAG,
            DifField::RefTag => bindings::IBAL_SIG_CHECK_REFTAG,
        } as u8;
        self
    }

    /// The bytes on the wire for memory of these sizes. Fails with `EINVAL` if they do not match
    /// the settings, or with `E2BIG`.
    pub(crate) fn wire_len(&self, data: usize, protection: usize) -> Result<u32> {
        let size = self.block_size;
        let has_a_side = self.memory.is_some() || self.wire.is_some();
        if !size.is_power_of_two() || size < SMALLEST_BLOCK || !has_a_side {
            let why = "integrity needs a possible block size, and a side with protection";
            return Err(log_err!(EINVAL, "{}", why));
        }
        let blocks = data >> size.trailing_zeros();
        let on = |side: Option<Dif>| side.map_or(0, |_| blocks * TUPLE_BYTES);
        if blocks << size.trailing_zeros() != data || protection != on(self.memory) {
            return Err(log_err!(
                EINVAL,
                "{data} and {protection} bytes are not whole blocks with their protection"
            ));
        }
        u32::try_from(data.saturating_add(on(self.wire))).map_err(|_| E2BIG)
    }

    fn to_raw(self) -> bindings::ib_sig_attrs {
        let side =
            |dif: Option<Dif>| dif.map_or_else(pin_init::zeroed, |dif| dif.to_raw(self.block_size));
        bindings::ib_sig_attrs {
            check_mask: self.check_mask,
            mem: side(self.memory),
            wire: side(self.wire),
            meta_length: 0,
        }
    }
}

/// The arguments of [`RawMr::map_sg_pi`](super::RawMr::map_sg_pi).
///
/// # Invariants
///
/// For `'a`, each list is valid and has that many DMA-mapped entries. `protection` may have none.
pub(crate) struct PiSgLists<'a> {
    pub(super) data: MappedSg,
    pub(super) protection: MappedSg,
    pub(super) attrs: bindings::ib_sig_attrs,
    _lists: PhantomData<&'a SgTable>,
}

impl<'a> PiSgLists<'a> {
    /// # Safety
    ///
    /// For `'a`, each list is valid and has that many DMA-mapped entries.
    pub(crate) unsafe fn new(
        data: MappedSg,
        protection: MappedSg,
        attrs: bindings::ib_sig_attrs,
    ) -> Self {
        Self {
            data,
            protection,
            attrs,
            _lists: PhantomData,
        }
    }

    pub(crate) fn of(data: &'a SgTable, protection: &'a SgTable, integrity: Integrity) -> Self {
        // SAFETY: The tables are borrowed for `'a`, and `mapped` counts their DMA-mapped entries.
        unsafe { Self::new(data.mapped(), protection.mapped(), integrity.to_raw()) }
    }
}

/// The result of an integrity MR's checks.
pub(crate) type IntegrityStatus = bindings::ib_mr_status;

/// A block that failed a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatch {
    /// The field that was wrong.
    pub field: DifField,
    /// What the device expected there.
    pub expected: u32,
    /// What it found.
    pub actual: u32,
    /// The offset in the transfer, in bytes as the device counts them.
    pub offset: u64,
}

impl Mismatch {
    pub(crate) fn of(status: &IntegrityStatus) -> Option<Self> {
        let found = &status.sig_err;
        (status.fail_status & bindings::IB_MR_CHECK_SIG_STATUS != 0).then_some(Self {
            field: match found.err_type {
                bindings::IB_SIG_BAD_APPTAG => DifField::AppTag,
                bindings::IB_SIG_BAD_REFTAG => DifField::RefTag,
                _ => DifField::Guard,
            },
            expected: found.expected,
            actual: found.actual,
            offset: found.sig_err_offset,
        })
    }
}
