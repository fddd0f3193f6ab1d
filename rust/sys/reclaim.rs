// SPDX-License-Identifier: GPL-2.0

//! Allocating without harm to memory reclaim.

use crate::bindings;
use kernel::{page::PAGE_SIZE, prelude::*, types::NotThreadSafe};

/// While it lives, this thread's allocations start no I/O, which might wait for this very thread.
#[must_use]
pub(crate) struct NoIo(c_uint, NotThreadSafe);

impl NoIo {
    pub(crate) fn new() -> Self {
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

/// So little is left to the allocator, since reclaim itself may depend on it.
const SMALL: usize = 1 << 20;

/// The bytes that can be had without swapping. Any context.
fn available() -> usize {
    // SAFETY: It only reads counters.
    let pages = unsafe { kernel::bindings::si_mem_available() };
    usize::try_from(pages).map_or(0, |pages| pages.saturating_mul(PAGE_SIZE))
}

pub(crate) fn total_pages() -> usize {
    // SAFETY: It only reads a counter.
    unsafe { bindings::ibal_helper_totalram_pages() }
}

/// Whether [`check_mem_available`] could grant `bytes` on this machine, if nothing else used memory.
pub(crate) fn fits_in_ram(bytes: usize) -> bool {
    bytes / PAGE_SIZE <= total_pages() / 2
}

/// Fails with `ENOMEM` for more than half of the available memory, which keeps the OOM killer far.
pub(crate) fn check_mem_available(bytes: usize) -> Result {
    (bytes <= SMALL || bytes <= available() / 2)
        .then_some(())
        .ok_or(ENOMEM)
}

/// Fails with `ENOMEM` once something that grows in steps has `taken` more than it leaves, and so
/// at the same half as [`check_mem_available`]. An estimate that is too low still leaves some. Any context.
pub(crate) fn check_mem_growth(taken: usize) -> Result {
    (taken <= SMALL || taken <= available())
        .then_some(())
        .ok_or(ENOMEM)
}

/// Watches the memory during a long call whose real cost is not known beforehand.
pub(crate) struct Budget {
    /// What was available at the start; 0 for a call that is too small to watch.
    before: usize,
}

impl Budget {
    /// For a call that may take about `bytes`.
    pub(crate) fn new(bytes: usize) -> Self {
        let before = if bytes > SMALL { available() } else { 0 };
        Self { before }
    }

    /// Fails with `ENOMEM` once half of the memory has gone.
    pub(crate) fn check(&self) -> Result {
        match self.before {
            0 => Ok(()),
            before => check_mem_growth(before.saturating_sub(available())),
        }
    }
}
