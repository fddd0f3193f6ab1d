// SPDX-License-Identifier: GPL-2.0

//! A page list that the CPU and the device both use for long, and so must never be bounced.

use super::SgTable;
use crate::{bindings, sys::log::log_err};
use kernel::{dma::DataDirection, prelude::*};

const ATTRS: c_ulong = bindings::DMA_ATTR_REQUIRE_COHERENT as c_ulong;

/// Unmaps when it is dropped.
///
/// # Invariants
///
/// The list is empty or mapped with `ATTRS`, and its adapter is not released.
pub(crate) struct CoherentSgTable(SgTable);

impl CoherentSgTable {
    /// Maps the fragments of `list`, which is not mapped. Fails with `EOPNOTSUPP`.
    ///
    /// # Safety
    ///
    /// The adapter is not released, and the fragments stay allocated, until the result is dropped.
    pub(crate) unsafe fn map(mut list: SgTable, direction: DataDirection) -> Result<Self> {
        if list.len == 0 || list.mapped != 0 {
            return Err(EINVAL);
        }
        let (entries, len, way) = (list.entries.as_ptr(), list.len as c_int, direction as c_int);
        // SAFETY: By the list's invariant and this function's contract.
        let mapped = unsafe {
            bindings::ibal_helper_ib_dma_map_sg_attrs(list.device, entries, len, way, ATTRS)
        };
        if mapped <= 0 {
            let why = "the device cannot map it, or only through a bounce buffer or a cache flush";
            return Err(log_err!(EOPNOTSUPP, "lasting memory is refused: {}", why));
        }
        // INVARIANT: The mapping was just made.
        (list.mapped, list.direction) = (mapped as u32, direction);
        Ok(Self(list))
    }

    pub(crate) fn list(&self) -> &SgTable {
        &self.0
    }

    /// Leaves the memory mapped for good.
    pub(crate) fn leak(mut self) {
        self.0.leak();
    }
}

impl Drop for CoherentSgTable {
    fn drop(&mut self) {
        let list = &self.0;
        if list.mapped == 0 {
            return;
        }
        let (entries, len) = (list.entries.as_ptr(), list.len as c_int);
        let way = list.direction as c_int;
        // SAFETY: By the invariant.
        unsafe {
            bindings::ibal_helper_ib_dma_unmap_sg_attrs(list.device, entries, len, way, ATTRS)
        }
    }
}
