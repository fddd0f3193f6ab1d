// SPDX-License-Identifier: GPL-2.0

//! Keeping allocations from deadlocking reclaim or invoking the OOM killer.
//!
//! [`NoIo`] is a `memalloc_noio_save()` scope. The checks fail a request that would take more than
//! half of the available memory: [`check_mem_available`] if its size is known in advance, and
//! [`check_mem_growth`] or [`MemBudget`] if it allocates piecemeal.

use crate::bindings;
use kernel::{page::PAGE_SIZE, prelude::*, types::NotThreadSafe};

/// While this exists, the task's allocations start no I/O, which might depend on the task itself.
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
        // SAFETY: `new` saved the flags, on this task since `NoIo` is not `Send`.
        unsafe { bindings::ibal_helper_memalloc_noio_restore(self.0) };
    }
}

/// Requests up to this size always pass the checks, since reclaim itself may depend on them.
const SMALL: usize = 1 << 20;

/// The bytes that can be allocated without swapping. Any context.
fn available() -> usize {
    // SAFETY: It only reads counters.
    let pages = unsafe { kernel::bindings::si_mem_available() };
    usize::try_from(pages).map_or(0, |pages| pages.saturating_mul(PAGE_SIZE))
}

pub(crate) fn total_pages() -> usize {
    // SAFETY: It only reads a counter.
    unsafe { bindings::ibal_helper_totalram_pages() }
}

/// Whether `bytes` would pass [`check_mem_available`] if all of RAM were available.
pub(crate) fn fits_in_ram(bytes: usize) -> bool {
    bytes / PAGE_SIZE <= total_pages() / 2
}

/// Fails with `ENOMEM` if `bytes` is more than half of the available memory.
pub(crate) fn check_mem_available(bytes: usize) -> Result {
    if bytes > SMALL && bytes > available() / 2 {
        return Err(ENOMEM);
    }
    Ok(())
}

/// Fails with `ENOMEM` once a growing object has `taken` more bytes than remain available, which is
/// the same half as in [`check_mem_available`]. If `taken` is an underestimate, some memory still
/// remains. Any context.
pub(crate) fn check_mem_growth(taken: usize) -> Result {
    if taken > SMALL && taken > available() {
        return Err(ENOMEM);
    }
    Ok(())
}

/// Tracks the available memory during a long call whose real cost is not known in advance.
pub(crate) struct MemBudget {
    /// The bytes available at the start, or 0 if the call is too small to track.
    before: usize,
}

impl MemBudget {
    /// Starts tracking a call that is expected to allocate about `bytes`.
    pub(crate) fn new(bytes: usize) -> Self {
        let before = if bytes > SMALL { available() } else { 0 };
        Self { before }
    }

    /// Fails with `ENOMEM` once the available memory has halved.
    pub(crate) fn check(&self) -> Result {
        match self.before {
            0 => Ok(()),
            before => check_mem_growth(before.saturating_sub(available())),
        }
    }
}
