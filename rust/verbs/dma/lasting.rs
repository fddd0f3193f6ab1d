// SPDX-License-Identifier: GPL-2.0

//! Two-way mappings that outlast many transfers, and are synchronised for each.

use super::Dma;
use crate::bindings;
use kernel::{dma::DataDirection, prelude::*};

const BOTH_WAYS: DataDirection = DataDirection::Bidirectional;

impl Dma {
    /// The device that does the DMA, or `None` if addresses are merely virtual.
    ///
    /// # Safety
    ///
    /// The adapter is not released.
    unsafe fn device(self) -> Option<*mut bindings::device> {
        // SAFETY: By this function's contract.
        Some(unsafe { (*self.0).dma_device }).filter(|device| !device.is_null())
    }

    /// Maps a range, and returns its address and whether it needs the two `sync` calls.
    ///
    /// # Safety
    ///
    /// As for [`Dma::map`], until [`Dma::unmap_lasting`].
    pub(crate) unsafe fn map_lasting(self, start: *mut u8, len: u32) -> Result<(u64, bool)> {
        // SAFETY: By this function's contract.
        let mapping = core::mem::ManuallyDrop::new(unsafe { self.map(start, len, BOTH_WAYS) }?);
        let address = mapping.address();
        // SAFETY: The adapter is not released, and the address is mapped for its device.
        let needs_sync = unsafe {
            self.device()
                .is_some_and(|device| bindings::ibal_helper_dma_need_sync(device, address))
        };
        Ok((address, needs_sync))
    }

    /// Lets the device see what the CPU wrote.
    ///
    /// # Safety
    ///
    /// The range is a present mapping from [`Dma::map_lasting`] on this adapter.
    pub(crate) unsafe fn sync_for_device(self, address: u64, len: u32) {
        let (len, way) = (len as usize, BOTH_WAYS as c_int);
        // SAFETY: By this function's contract.
        unsafe { bindings::ibal_helper_ib_dma_sync_single_for_device(self.0, address, len, way) }
    }

    /// Lets the CPU see what the device wrote.
    ///
    /// # Safety
    ///
    /// As for [`Dma::sync_for_device`], and no reference to the bytes exists.
    pub(crate) unsafe fn sync_for_cpu(self, address: u64, len: u32) {
        let (len, way) = (len as usize, BOTH_WAYS as c_int);
        // SAFETY: By this function's contract.
        unsafe { bindings::ibal_helper_ib_dma_sync_single_for_cpu(self.0, address, len, way) }
    }

    /// Unmaps without touching the bytes, which a stale bounce buffer would otherwise overwrite.
    ///
    /// # Safety
    ///
    /// As for [`Dma::sync_for_device`], and the device has finished with the range.
    pub(crate) unsafe fn unmap_lasting(self, address: u64, len: u32) {
        // SAFETY: The adapter of a present mapping is not released.
        let Some(device) = (unsafe { self.device() }) else {
            return;
        };
        let (len, way) = (len as usize, BOTH_WAYS as c_int);
        let attrs = bindings::DMA_ATTR_SKIP_CPU_SYNC as c_ulong;
        // SAFETY: By this function's contract.
        unsafe { bindings::ibal_helper_dma_unmap_single_attrs(device, address, len, way, attrs) }
    }
}
