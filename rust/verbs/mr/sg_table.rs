// SPDX-License-Identifier: GPL-2.0

//! The scatterlist behind one MR, and its DMA mapping.
//!
//! An [`SgTable`] is allocated with its MR, and refilled for each I/O. A [`CoherentSgTable`] is
//! mapped once, for memory that stays registered.

use super::{PhysRange, RawMr};
use crate::{
    bindings,
    sys::{kvfree_atomic, log_err, KVmallocAtomicFree},
    verbs::adapter::Adapter,
};
use core::{alloc::Layout, ptr::NonNull};
use kernel::{
    alloc::{Allocator, Flags, NumaNode},
    dma::DataDirection,
    prelude::*,
};

/// A copy of the fragments that an MR covers, and their DMA mapping.
///
/// It may be dropped in any context. That does not unmap it: see [`SgTable::clear`].
///
/// # Invariants
///
/// - `entries` owns an initialised scatterlist of `capacity` entries.
/// - The first `len` entries have pages, and the first `mapped` have DMA addresses. Neither count
///   is above `capacity`.
/// - If both are non-zero, this table DMA-mapped the `len` entries on `device` in `direction`.
pub(crate) struct SgTable {
    entries: NonNull<bindings::scatterlist>,
    device: *mut bindings::ib_device,
    capacity: u32,
    len: u32,
    mapped: u32,
    direction: DataDirection,
}

// SAFETY: Neither the list nor the DMA API is tied to a thread.
unsafe impl Send for SgTable {}

impl SgTable {
    /// An estimate of the memory for a table of `pages` entries, together with its MR.
    pub(crate) fn bytes_with_mr(pages: usize) -> usize {
        let list = pages.saturating_mul(size_of::<bindings::scatterlist>());
        list.saturating_add(RawMr::bytes(pages))
    }

    pub(crate) fn new(
        adapter: &Adapter,
        capacity: u32,
        flags: Flags,
        node: NumaNode,
    ) -> Result<Self> {
        if !(1..=c_int::MAX as u32).contains(&capacity) {
            return Err(EINVAL);
        }
        let layout =
            Layout::array::<bindings::scatterlist>(capacity as usize).map_err(|_| ENOMEM)?;
        let entries = KVmallocAtomicFree::alloc(layout, flags, node)?.cast();
        // SAFETY: The allocation has room for `capacity` entries, which is not 0.
        unsafe { bindings::sg_init_table(entries.as_ptr(), capacity) };
        // INVARIANT: The list is initialised and empty.
        Ok(Self {
            entries,
            device: adapter.as_raw(),
            capacity,
            len: 0,
            mapped: 0,
            direction: DataDirection::None,
        })
    }

    /// Appends to a list that is not mapped. Fails with `E2BIG` if it is full.
    ///
    /// # Safety
    ///
    /// `fragment` is a physical range of memory with `struct page`s, shorter than 4 GiB.
    #[inline]
    pub(crate) unsafe fn push(&mut self, fragment: PhysRange) -> Result {
        if self.len == self.capacity || self.mapped != 0 {
            return Err(E2BIG);
        }
        // SAFETY: The index is within the capacity.
        let entry = unsafe { self.entries.add(self.len as usize) }.as_ptr();
        // SAFETY: The entry is initialised. The fragment has `struct page`s, and its length fits.
        unsafe { bindings::ibal_helper_sg_set_phys(entry, fragment.address, fragment.len as u32) };
        self.len += 1;
        Ok(())
    }

    /// Appends a range that the ULP has DMA-mapped, and will unmap, to a list that has only such
    /// ranges. Fails with `E2BIG` if it is full.
    #[inline]
    pub(crate) fn push_mapped(&mut self, fragment: PhysRange) -> Result {
        if self.mapped == self.capacity || self.len != 0 {
            return Err(E2BIG);
        }
        // SAFETY: The index is within the capacity.
        let entry = unsafe { self.entries.add(self.mapped as usize) }.as_ptr();
        // SAFETY: The entry is initialised.
        unsafe {
            (*entry).dma_address = fragment.address as bindings::dma_addr_t;
            bindings::ibal_helper_sg_set_dma_len(entry, fragment.len as u32);
        }
        self.mapped += 1;
        Ok(())
    }

    /// DMA-maps the fragments. Any context. Fails with `EINVAL` or `ENOMEM`.
    ///
    /// # Safety
    ///
    /// The adapter is not released, and the fragments stay allocated, until the list is cleared.
    #[inline]
    pub(crate) unsafe fn map(&mut self, direction: DataDirection) -> Result {
        if self.len == 0 || self.mapped != 0 {
            return Err(EINVAL);
        }
        let (entries, len) = (self.entries.as_ptr(), self.len as c_int);
        // SAFETY: The device is valid, and the first `len` entries have allocated pages.
        let mapped = unsafe {
            bindings::ibal_helper_ib_dma_map_sg(self.device, entries, len, direction as c_int)
        };
        if mapped <= 0 {
            return Err(ENOMEM);
        }
        // INVARIANT: The mapping was just made.
        self.mapped = mapped as u32;
        self.direction = direction;
        Ok(())
    }

    /// The entries that have DMA addresses. An IOMMU can make them fewer than the fragments.
    #[inline]
    pub(super) fn mapped(&self) -> (*mut bindings::scatterlist, c_int) {
        (self.entries.as_ptr(), self.mapped as c_int)
    }

    /// Unmaps and empties the list. Any context.
    #[inline]
    pub(crate) fn clear(&mut self) {
        if self.mapped != 0 && self.len != 0 {
            let (entries, len) = (self.entries.as_ptr(), self.len as c_int);
            let direction = self.direction as c_int;
            // SAFETY: `map` mapped these `len` entries in `direction`, and its caller keeps the
            // device valid. The DMA API wants the count that it was given, not the one it returned.
            unsafe { bindings::ibal_helper_ib_dma_unmap_sg(self.device, entries, len, direction) };
        }
        self.leak();
    }

    /// Empties the list without unmapping it, so the memory stays DMA-mapped permanently.
    #[inline]
    pub(crate) fn leak(&mut self) {
        (self.len, self.mapped) = (0, 0);
    }
}

impl Drop for SgTable {
    fn drop(&mut self) {
        // SAFETY: `entries` is a non-empty allocation from `KVmalloc`, and this is its last use.
        unsafe { kvfree_atomic(self.entries.cast()) }
    }
}

const COHERENT: c_ulong = bindings::DMA_ATTR_REQUIRE_COHERENT as c_ulong;

/// A mapping that needs no DMA sync, and so has no bounce buffer. Dropping it unmaps it.
///
/// # Invariants
///
/// The table is empty, or mapped with `COHERENT` on an adapter that is not released.
pub(crate) struct CoherentSgTable(SgTable);

impl CoherentSgTable {
    /// DMA-maps `table`. Fails with `EOPNOTSUPP`, or with `EINVAL` if it is empty or mapped.
    ///
    /// # Safety
    ///
    /// The adapter is not released, and the fragments stay allocated, until the result is dropped.
    pub(crate) unsafe fn map(mut table: SgTable, direction: DataDirection) -> Result<Self> {
        if table.len == 0 || table.mapped != 0 {
            return Err(EINVAL);
        }
        let (device, sg, len) = (table.device, table.entries.as_ptr(), table.len as c_int);
        let dir = direction as c_int;
        // SAFETY: The device is valid, and the first `len` entries have allocated pages.
        let mapped =
            unsafe { bindings::ibal_helper_ib_dma_map_sg_attrs(device, sg, len, dir, COHERENT) };
        if mapped <= 0 {
            let why = "the device cannot map it, or only through a bounce buffer or a cache flush";
            return Err(log_err!(
                EOPNOTSUPP,
                "memory cannot stay registered: {}",
                why
            ));
        }
        // INVARIANT: The mapping was just made.
        table.mapped = mapped as u32;
        table.direction = direction;
        Ok(Self(table))
    }

    pub(crate) fn table(&self) -> &SgTable {
        &self.0
    }

    /// Frees the table without unmapping it, so the memory stays DMA-mapped permanently.
    pub(crate) fn leak(mut self) {
        self.0.leak();
    }
}

impl Drop for CoherentSgTable {
    fn drop(&mut self) {
        let (device, sg, len) = (self.0.device, self.0.entries.as_ptr(), self.0.len as c_int);
        let dir = self.0.direction as c_int;
        if self.0.mapped != 0 {
            // SAFETY: `map` made this mapping with these arguments, and the device is still valid.
            unsafe { bindings::ibal_helper_ib_dma_unmap_sg_attrs(device, sg, len, dir, COHERENT) }
        }
    }
}
