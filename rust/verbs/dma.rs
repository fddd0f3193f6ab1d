// SPDX-License-Identifier: GPL-2.0

//! DMA mappings for an adapter.

mod lasting;

use super::adapter::Adapter;
use crate::bindings;
use kernel::{dma::DataDirection, prelude::*};

/// An adapter's DMA device. It does not keep the adapter, so using it is `unsafe`.
#[derive(Clone, Copy)]
pub(crate) struct Dma(*mut bindings::ib_device);

// SAFETY: The DMA API may be called from any thread.
unsafe impl Send for Dma {}
// SAFETY: As for `Send`.
unsafe impl Sync for Dma {}

/// One contiguous range, mapped until this is dropped.
///
/// # Invariants
///
/// The fields describe a mapping from `ib_dma_map_single`, whose adapter is not released.
pub(crate) struct Mapping {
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

    /// Any context. Fails with `ENOMEM`.
    ///
    /// # Safety
    ///
    /// The adapter is not released, and the range at `start` stays allocated in the kernel's
    /// linear map, until the result is dropped.
    #[inline]
    pub(crate) unsafe fn map(
        self,
        start: *mut u8,
        len: u32,
        direction: DataDirection,
    ) -> Result<Mapping> {
        // SAFETY: By this function's contract.
        let address = unsafe {
            bindings::ibal_helper_ib_dma_map_single(
                self.0,
                start.cast(),
                len as usize,
                direction as c_int,
            )
        };
        // SAFETY: The device is valid.
        if unsafe { bindings::ibal_helper_ib_dma_mapping_error(self.0, address) } != 0 {
            return Err(ENOMEM);
        }
        // INVARIANT: The mapping was just made.
        Ok(Mapping {
            dma: self,
            address,
            len,
            direction,
        })
    }
}

impl Mapping {
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Mapping {
    #[inline]
    fn drop(&mut self) {
        let (len, direction) = (self.len as usize, self.direction as c_int);
        // SAFETY: By the invariant.
        unsafe {
            bindings::ibal_helper_ib_dma_unmap_single(self.dma.0, self.address, len, direction)
        }
    }
}
