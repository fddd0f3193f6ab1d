// SPDX-License-Identifier: GPL-2.0

//! Raw memory: large allocations that may be freed in any context but NMI, which `vfree` may not
//! be, and memory that a device can still reach.

use super::reclaim;
use crate::bindings;
use core::{alloc::Layout, ptr::NonNull};
use kernel::{
    alloc::{
        allocator::{KVmalloc, Kmalloc},
        AllocError, Allocator, Flags, NumaNode,
    },
    prelude::*,
    sync::Arc,
    types::ForeignOwnable,
};

/// A deferred `vfree` keeps its list link in the memory itself.
pub(crate) const MIN_VMALLOC: usize = size_of::<*const ()>();

/// # Safety
///
/// `start` is a non-empty allocation from `Kmalloc` or `KVmalloc`, or one of at least
/// [`MIN_VMALLOC`] bytes from `Vmalloc`, and is given up.
pub(crate) unsafe fn kvfree_atomic(start: NonNull<u8>) {
    // SAFETY: By this function's contract.
    unsafe { bindings::kvfree_atomic(start.as_ptr().cast()) }
}

/// Never frees `value`, and has kmemleak report neither it nor what it points to.
pub(crate) fn leak_on_purpose<T: 'static>(value: Arc<T>) {
    // SAFETY: The call only looks the address up, which is the start of the allocation.
    unsafe { bindings::ibal_helper_kmemleak_not_leak(value.into_foreign()) }
}

/// `KVmalloc`, with a `free` that does not sleep. It refuses what [`reclaim::check_mem_available`] does.
pub(crate) struct KVmallocAtomicFree;

/// A vector of any size that may be dropped anywhere.
pub(crate) type LargeVec<T> = Vec<T, KVmallocAtomicFree>;

// SAFETY: `KVmalloc` does the allocating, and `kvfree_atomic` frees whatever that returns.
unsafe impl Allocator for KVmallocAtomicFree {
    const MIN_ALIGN: usize = KVmalloc::MIN_ALIGN;

    unsafe fn realloc(
        ptr: Option<NonNull<u8>>,
        layout: Layout,
        old_layout: Layout,
        flags: Flags,
        nid: NumaNode,
    ) -> Result<NonNull<[u8]>, AllocError> {
        reclaim::check_mem_available(layout.size()).map_err(|_| AllocError)?;
        let flags = flags | __GFP_NOWARN;
        // `kvmalloc` falls back on `vmalloc`, which crashes in a hard interrupt.
        if ptr.is_none() && flags.contains(GFP_ATOMIC) {
            // SAFETY: There is no old allocation. `KVmalloc` also handles those of `Kmalloc`.
            return unsafe { Kmalloc::realloc(None, layout, old_layout, flags, nid) };
        }
        // SAFETY: The contracts are the same, and `ptr` came from `KVmalloc`.
        unsafe { KVmalloc::realloc(ptr, layout, old_layout, flags, nid) }
    }

    unsafe fn free(ptr: NonNull<u8>, layout: Layout) {
        if layout.size() != 0 {
            // SAFETY: The allocation is non-empty and from `KVmalloc`, and the caller gives it up.
            unsafe { kvfree_atomic(ptr) }
        }
    }
}

/// Copies bytes that a device may be using.
///
/// # Safety
///
/// Both ranges are allocated, they do not overlap, and no reference to `to` is in use.
pub(crate) unsafe fn copy_shared(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: By this function's contract.
    unsafe { bindings::ibal_helper_copy_shared_bytes(to.cast(), from.cast(), len) }
}
