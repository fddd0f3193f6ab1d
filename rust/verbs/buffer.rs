// SPDX-License-Identifier: GPL-2.0

//! Memory that can move into an operation, and come back with its completion.

use crate::sys::{
    memory::{kvfree_atomic, MIN_VMALLOC},
    reclaim,
};
use core::{
    alloc::Layout,
    ops::{Deref, DerefMut},
    ptr::NonNull,
};
use kernel::{
    alloc::{
        allocator::{Kmalloc, Vmalloc},
        Allocator, NumaNode,
    },
    prelude::*,
};

/// Bytes that a device can be given. They start as zeros.
///
/// A buffer belongs to no device: it is DMA-mapped only while an operation has it. It may be
/// dropped in any context but NMI.
///
/// # Invariants
///
/// `start` owns `capacity` initialised bytes, from `Kmalloc` if `contiguous` and else from
/// `Vmalloc`. The allocation has at least `MIN_VMALLOC` bytes, and `len <= capacity`.
pub struct Buffer {
    start: NonNull<u8>,
    len: u32,
    capacity: u32,
    contiguous: bool,
}

// SAFETY: A buffer owns plain bytes.
unsafe impl Send for Buffer {}
// SAFETY: `&Buffer` only reads them.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// The limit of [`Buffer::new`].
    pub const MAX_CONTIGUOUS: usize = 1 << 20;
    /// The limit of [`Buffer::paged`].
    pub const MAX_PAGED: usize = 1 << 30;

    /// Allocates contiguous bytes, which every operation takes. Sleeps.
    ///
    /// Fails with `EINVAL` for 0, `E2BIG` past the limit, or `ENOMEM`.
    pub fn new(len: usize) -> Result<Self> {
        Self::allocate(len, true)
    }

    /// Allocates scattered pages, which a device reaches only through an MR. Sleeps.
    ///
    /// Fails with `EINVAL` for 0, `E2BIG` past the limit, or `ENOMEM`.
    pub fn paged(len: usize) -> Result<Self> {
        Self::allocate(len, false)
    }

    fn allocate(len: usize, contiguous: bool) -> Result<Self> {
        let flags = GFP_KERNEL | __GFP_ZERO | __GFP_NOWARN;
        let layout = Layout::array::<u8>(len.max(MIN_VMALLOC)).map_err(|_| E2BIG)?;
        let bytes = match (len, contiguous) {
            (0, _) => return Err(EINVAL),
            (..=Self::MAX_CONTIGUOUS, true) => Kmalloc::alloc(layout, flags, NumaNode::NO_NODE)?,
            (..=Self::MAX_PAGED, false) => {
                reclaim::check_mem_available(len)?;
                Vmalloc::alloc(layout, flags, NumaNode::NO_NODE)?
            }
            _ => return Err(E2BIG),
        };
        // INVARIANT: The bytes were just allocated and zeroed. Both limits fit 32 bits.
        Ok(Self {
            start: bytes.cast(),
            len: len as u32,
            capacity: len as u32,
            contiguous,
        })
    }

    /// The length that the buffer was made with.
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Sets how many bytes the slice shows and an operation moves, without changing any.
    ///
    /// Fails with `EMSGSIZE` past the capacity.
    pub fn set_len(&mut self, len: usize) -> Result {
        if len > self.capacity() {
            return Err(EMSGSIZE);
        }
        self.len = len as u32;
        Ok(())
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.contiguous
    }

    /// The first byte, without making a reference to memory that a device may be using.
    pub(crate) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The length, likewise without a reference to the bytes.
    pub(crate) fn size(&self) -> u32 {
        self.len
    }
}

/// Copies the bytes into a contiguous buffer. Sleeps, and fails like [`Buffer::new`].
impl TryFrom<&[u8]> for Buffer {
    type Error = Error;

    fn try_from(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::new(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: By the invariant.
        unsafe { core::slice::from_raw_parts(self.start(), self.len as usize) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: By the invariant, and `self` is borrowed exclusively.
        unsafe { core::slice::from_raw_parts_mut(self.start(), self.len as usize) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the buffer owns an allocation from one of those allocators.
        unsafe { kvfree_atomic(self.start) }
    }
}
