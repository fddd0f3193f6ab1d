// SPDX-License-Identifier: GPL-2.0

//! The scatterlist behind one MR.

mod coherent;

pub(crate) use coherent::CoherentSgTable;

use super::PhysRange;
use crate::{
    bindings,
    sys::memory::{kvfree_atomic, KVmallocAtomicFree},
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
/// Dropping it, in any context, leaks a mapping that it still has.
///
/// # Invariants
///
/// `entries` owns an initialised scatterlist of `capacity` entries, and neither count is above that. If
/// neither `len` nor `mapped` is 0, the first `len` were DMA-mapped on `device` in `direction`, into `mapped`.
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
    /// About what a list of `pages` entries takes, together with the MR that it is for.
    pub(crate) fn bytes_with_mr(pages: usize) -> usize {
        let list = pages.saturating_mul(size_of::<bindings::scatterlist>());
        list.saturating_add(super::RawMr::bytes(pages))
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
        // SAFETY: There is room for that many entries.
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
        // SAFETY: The entry is initialised, and the caller vouches for the fragment.
        unsafe { bindings::ibal_helper_sg_set_phys(entry, fragment.address, fragment.len as u32) };
        self.len += 1;
        Ok(())
    }

    /// Appends a range of DMA addresses, which its owner mapped and will unmap, to a list that has
    /// only such ranges. Fails with `E2BIG` if it is full.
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
        // SAFETY: By the invariant and this function's contract.
        let mapped = unsafe {
            bindings::ibal_helper_ib_dma_map_sg(self.device, entries, len, direction as c_int)
        };
        if mapped <= 0 {
            return Err(ENOMEM);
        }
        // INVARIANT: The mapping was just made.
        (self.mapped, self.direction) = (mapped as u32, direction);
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
            // SAFETY: By the invariant, and the caller of `map` keeps the adapter. The DMA API
            // wants the count that it was given, not the one that it returned.
            unsafe { bindings::ibal_helper_ib_dma_unmap_sg(self.device, entries, len, direction) };
        }
        self.leak();
    }

    /// Empties the list, and leaves its memory mapped for good.
    #[inline]
    pub(crate) fn leak(&mut self) {
        (self.len, self.mapped) = (0, 0);
    }
}

impl Drop for SgTable {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the list owns a non-empty allocation from `KVmalloc`.
        unsafe { kvfree_atomic(self.entries.cast()) }
    }
}
