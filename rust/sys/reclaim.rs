// SPDX-License-Identifier: GPL-2.0

//! Allocating without harm to memory reclaim.

use crate::bindings;
use kernel::{page::PAGE_SIZE, prelude::*, types::NotThreadSafe};

/// While it lives, this thread's allocations start no I/O, which might wait for this very thread.
#[must_use]
pub(crate) struct NoIo(c_uint, NotThreadSafe);

impl NoIo {
    pub(crate) fn enter() -> Self {
        // SAFETY: It only sets a flag of the current task.
        let flags = unsafe { bindings::ibal_helper_memalloc_noio_save() };
        Self(flags, NotThreadSafe)
    }
}

impl Drop for NoIo {
    fn drop(&mut self) {
        // SAFETY: The flags were saved on this thread.
        unsafe { bindings::ibal_helper_memalloc_noio_restore(self.0) };
    }
}

/// Whether `bytes` is at most half of the available memory, and so far from the OOM killer.
pub(crate) fn can_spare(bytes: usize) -> bool {
    // SAFETY: It only reads counters.
    let pages = unsafe { kernel::bindings::si_mem_available() };
    bytes / PAGE_SIZE <= usize::try_from(pages).unwrap_or(0) / 2
}

/// Fails with `ENOMEM` for a large allocation that might wake the OOM killer. A small one is left
/// to the allocator, since reclaim may depend on it.
pub(crate) fn afford(bytes: usize) -> Result {
    const SMALL: usize = 1 << 20;
    (bytes <= SMALL || can_spare(bytes))
        .then_some(())
        .ok_or(ENOMEM)
}
