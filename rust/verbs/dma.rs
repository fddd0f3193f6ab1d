// SPDX-License-Identifier: GPL-2.0

//! Streaming DMA mappings of contiguous kernel memory.
//!
//! [`Dma::map`] maps a range for one transfer, and returns a guard that unmaps it.
//! [`Dma::map_persistent`] creates a persistent, bidirectional mapping, which the caller
//! synchronises around each transfer and unmaps itself.

use super::adapter::Adapter;
use crate::{bindings, sys::phys_to_page};
use kernel::{dma::DataDirection, page::PAGE_SIZE, prelude::*};

/// An adapter's `ib_device`, for DMA mapping. It holds no reference, so its methods are `unsafe`.
#[derive(Clone, Copy)]
pub(crate) struct Dma(pub(super) *mut bindings::ib_device);

// SAFETY: The pointer is used only for the DMA API, which any thread may call.
unsafe impl Send for Dma {}
// SAFETY: The pointer never changes, and DMA API calls on one device may run concurrently.
unsafe impl Sync for Dma {}

/// One contiguous range, mapped until this is dropped.
///
/// # Invariants
///
/// The fields describe a mapping from `ib_dma_map_single` or `ib_dma_map_page`, which are
/// undone alike. Its adapter is not released.
pub(crate) struct DmaMapping {
    dma: Dma,
    address: u64,
    len: u32,
    direction: DataDirection,
}

impl Dma {
    #[inline]
    pub(crate) fn of(adapter: &Adapter) -> Self {
        Self(adapter.as_raw())
    }

    /// Maps `len` bytes at `start`. Any context. Fails with `ENOMEM`.
    ///
    /// # Safety
    ///
    /// Until the result is dropped, the adapter must not be released, and the range must stay
    /// allocated in the kernel's linear map.
    #[inline]
    pub(crate) unsafe fn map(
        self,
        start: *mut u8,
        len: u32,
        direction: DataDirection,
    ) -> Result<DmaMapping> {
        let (size, dir) = (len as usize, direction as c_int);
        // SAFETY: The adapter is not released, and the range is allocated in the linear map.
        let address =
            unsafe { bindings::ibal_helper_ib_dma_map_single(self.0, start.cast(), size, dir) };
        // SAFETY: The adapter is not released, and that is the result of the mapping.
        unsafe { self.check(address, len, direction) }
    }

    /// Like [`Dma::map`], for memory that need not be in the linear map.
    ///
    /// # Safety
    ///
    /// Until the result is dropped, the adapter must not be released, and the range must stay
    /// allocated. It must have `struct page`s, and be shorter than 4 GiB.
    #[inline]
    pub(crate) unsafe fn map_physical(
        self,
        address: u64,
        len: u32,
        direction: DataDirection,
    ) -> Result<DmaMapping> {
        let offset = address as usize % PAGE_SIZE;
        // SAFETY: The adapter is not released, and the range is allocated and has `struct page`s.
        unsafe { self.map_page(phys_to_page(address), offset, len, direction) }
    }

    /// Like [`Dma::map_physical`], for the range that starts `offset` bytes after `page` does.
    ///
    /// # Safety
    ///
    /// The range must meet the requirements of [`Dma::map_physical`].
    #[inline(always)]
    pub(super) unsafe fn map_page(
        self,
        page: *mut bindings::page,
        offset: usize,
        len: u32,
        direction: DataDirection,
    ) -> Result<DmaMapping> {
        let (size, dir) = (len as usize, direction as c_int);
        // SAFETY: The adapter is not released, and the range is allocated and has `struct page`s.
        let address =
            unsafe { bindings::ibal_helper_ib_dma_map_page(self.0, page, offset, size, dir) };
        // SAFETY: The adapter is not released, and that is the result of the mapping.
        unsafe { self.check(address, len, direction) }
    }

    /// # Safety
    ///
    /// `address` must be what a mapping call returned for these arguments, on a live adapter.
    #[inline]
    unsafe fn check(self, address: u64, len: u32, direction: DataDirection) -> Result<DmaMapping> {
        // SAFETY: The adapter is not released.
        if unsafe { bindings::ibal_helper_ib_dma_mapping_error(self.0, address) } != 0 {
            return Err(ENOMEM);
        }
        // INVARIANT: The mapping was just made.
        Ok(DmaMapping {
            dma: self,
            address,
            len,
            direction,
        })
    }

    /// The `struct device` that does the DMA, or `None` if the provider uses virtual addresses.
    ///
    /// # Safety
    ///
    /// The adapter must not be released.
    #[inline]
    unsafe fn device(self) -> Option<*mut bindings::device> {
        // SAFETY: The `ib_device` is valid, since the adapter is not released.
        Some(unsafe { (*self.0).dma_device }).filter(|device| !device.is_null())
    }

    /// Whether the device's DMA goes through an IOMMU's page tables.
    ///
    /// # Safety
    ///
    /// The adapter must not be released.
    pub(super) unsafe fn is_translated(self) -> bool {
        // SAFETY: The adapter is not released, so its DMA device is valid.
        unsafe {
            self.device()
                .is_some_and(|device| bindings::ibal_helper_use_dma_iommu(device))
        }
    }

    /// Whether the mappings that were made so far have anything to undo. With direct, coherent DMA
    /// they have not.
    ///
    /// # Safety
    ///
    /// The adapter must not be released.
    #[inline]
    pub(super) unsafe fn needs_unmap(self) -> bool {
        // SAFETY: The adapter is not released, so its DMA device is valid.
        unsafe {
            self.device()
                .is_some_and(|device| bindings::ibal_helper_dma_need_unmap(device))
        }
    }

    /// Creates a persistent mapping. Returns its address, and whether it needs the `sync_*` calls.
    ///
    /// # Safety
    ///
    /// Until [`Dma::unmap_persistent`], the adapter must not be released, and the range must stay
    /// allocated in the kernel's linear map.
    pub(crate) unsafe fn map_persistent(self, start: *mut u8, len: u32) -> Result<(u64, bool)> {
        // SAFETY: The guard is never dropped, and the caller keeps the adapter and the range until
        // it unmaps.
        let mapping = unsafe { self.map(start, len, DataDirection::Bidirectional) }?;
        let address = core::mem::ManuallyDrop::new(mapping).address();
        // SAFETY: The adapter is not released, and the address is mapped for its device.
        let needs_sync = unsafe {
            self.device()
                .is_some_and(|device| bindings::ibal_helper_dma_need_sync(device, address))
        };
        Ok((address, needs_sync))
    }

    /// Makes the CPU's writes visible to the device.
    ///
    /// # Safety
    ///
    /// The range must be within a live mapping from [`Dma::map_persistent`] on this adapter.
    pub(crate) unsafe fn sync_for_device(self, address: u64, len: u32) {
        let (len, dir) = (len as usize, DataDirection::Bidirectional as c_int);
        // SAFETY: The range is mapped bidirectionally, so the adapter is not released.
        unsafe { bindings::ibal_helper_ib_dma_sync_single_for_device(self.0, address, len, dir) }
    }

    /// Makes the device's writes visible to the CPU.
    ///
    /// # Safety
    ///
    /// The range must be within a live mapping from [`Dma::map_persistent`] on this adapter, and no
    /// reference to its bytes may exist.
    pub(crate) unsafe fn sync_for_cpu(self, address: u64, len: u32) {
        let (len, dir) = (len as usize, DataDirection::Bidirectional as c_int);
        // SAFETY: The range is mapped bidirectionally, so the adapter is not released. No reference
        // sees the bytes change.
        unsafe { bindings::ibal_helper_ib_dma_sync_single_for_cpu(self.0, address, len, dir) }
    }

    /// Unmaps without a sync for the CPU, so that a stale bounce buffer cannot overwrite the bytes.
    ///
    /// # Safety
    ///
    /// The range must be a live mapping from [`Dma::map_persistent`] on this adapter, and the
    /// device must have finished with it.
    pub(crate) unsafe fn unmap_persistent(self, address: u64, len: u32) {
        // SAFETY: The adapter is not released while it has a mapping.
        let Some(device) = (unsafe { self.device() }) else {
            return;
        };
        let (len, dir) = (len as usize, DataDirection::Bidirectional as c_int);
        let attrs = bindings::DMA_ATTR_SKIP_CPU_SYNC as c_ulong;
        // SAFETY: The range is a bidirectional mapping for `device`, which has finished with it.
        unsafe { bindings::ibal_helper_dma_unmap_single_attrs(device, address, len, dir, attrs) }
    }
}

impl DmaMapping {
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    #[inline]
    pub(crate) fn size(&self) -> u32 {
        self.len
    }
}

impl Drop for DmaMapping {
    #[inline]
    fn drop(&mut self) {
        let (len, dir) = (self.len as usize, self.direction as c_int);
        // SAFETY: The fields are those that `map` used, and the adapter is not released.
        unsafe {
            if self.dma.needs_unmap() {
                bindings::ibal_helper_ib_dma_unmap_single(self.dma.0, self.address, len, dir);
            }
        }
    }
}
