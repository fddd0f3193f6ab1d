// SPDX-License-Identifier: GPL-2.0

//! Owned memory for I/O.
//!
//! A [`Buffer`] moves into an operation and is returned with its completion, so safe code never has
//! a reference to bytes that a device is using.

use crate::sys::{kvfree_atomic, reclaim, MIN_VMALLOC};
use core::{
    alloc::Layout,
    ops::{Deref, DerefMut},
    ptr::NonNull,
};
use kernel::{
    alloc::{
        allocator::{Kmalloc, Vmalloc},
        Allocator, Flags, NumaNode,
    },
    prelude::*,
};

/// A zero-initialised buffer for I/O.
///
/// A buffer is not tied to a device: it is DMA-mapped only while an operation owns it. It may be
/// dropped in any context but NMI.
///
/// # Invariants
///
/// `start` owns `capacity` initialised bytes, from `Vmalloc` if `PAGED` and otherwise from
/// `Kmalloc`. The allocation has at least `MIN_VMALLOC` bytes, and `len <= capacity`.
///
/// # Examples
///
/// Build a message in place:
///
/// ```
/// let mut buffer = Buffer::new(64)?;
/// buffer[..5].copy_from_slice(b"hello");
///
/// // A send would move only these five bytes.
/// buffer.set_len(5)?;
/// assert_eq!(&*buffer, b"hello");
/// assert_eq!(buffer.capacity(), 64);
/// assert_eq!(buffer.set_len(65), Err(EMSGSIZE));
/// ```
pub struct Buffer {
    start: NonNull<u8>,
    len: u32,
    /// Also has `PAGED`. A flag of its own would take a third word to copy with each operation.
    capacity: u32,
}

/// The bytes are from `Vmalloc`.
const PAGED: u32 = 1 << 31;

// SAFETY: The buffer owns its allocation, which any thread may use and free.
unsafe impl Send for Buffer {}
// SAFETY: `&Buffer` gives only read access to the bytes.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// The largest length for [`Buffer::new`].
    pub const MAX_CONTIGUOUS: usize = 1 << 20;
    /// The largest length for [`Buffer::paged`].
    pub const MAX_PAGED: usize = 1 << 30;

    /// Allocates physically contiguous memory, which every operation accepts. Sleeps.
    ///
    /// Fails with `EINVAL` for 0, `E2BIG` past the limit, or `ENOMEM`.
    pub fn new(len: usize) -> Result<Self> {
        Self::with_flags(len, GFP_KERNEL)
    }

    /// Allocates virtually contiguous pages, which need an MR or a queue with
    /// [`transfers`](crate::QueueBuilder::transfers). Sleeps.
    ///
    /// Fails with `EINVAL` for 0, `E2BIG` past the limit, or `ENOMEM`.
    pub fn paged(len: usize) -> Result<Self> {
        Self::allocate(len, GFP_KERNEL, PAGED)
    }

    /// [`Buffer::new`] for any context that `flags` suit.
    pub(crate) fn with_flags(len: usize, flags: Flags) -> Result<Self> {
        Self::allocate(len, flags, 0)
    }

    /// `paged` is `PAGED` or 0.
    fn allocate(len: usize, flags: Flags, paged: u32) -> Result<Self> {
        let flags = flags | __GFP_ZERO | __GFP_NOWARN;
        let layout = Layout::array::<u8>(len.max(MIN_VMALLOC)).map_err(|_| E2BIG)?;
        let bytes = match (len, paged) {
            (0, _) => return Err(EINVAL),
            (..=Self::MAX_CONTIGUOUS, 0) => Kmalloc::alloc(layout, flags, NumaNode::NO_NODE)?,
            (..=Self::MAX_PAGED, PAGED) => {
                reclaim::check_mem_available(len)?;
                Vmalloc::alloc(layout, flags, NumaNode::NO_NODE)?
            }
            _ => return Err(E2BIG),
        };
        // INVARIANT: The bytes were just allocated and zeroed. Both limits are below `PAGED`.
        Ok(Self {
            start: bytes.cast(),
            len: len as u32,
            capacity: len as u32 | paged,
        })
    }

    /// The length that the buffer was allocated with.
    #[inline]
    pub fn capacity(&self) -> usize {
        (self.capacity & !PAGED) as usize
    }

    /// Sets the length of the slice, which is also what an operation transfers. No byte changes.
    ///
    /// Fails with `EMSGSIZE` past the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result {
        if len > self.capacity() {
            return Err(EMSGSIZE);
        }
        self.len = len as u32;
        Ok(())
    }

    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        self.capacity & PAGED == 0
    }

    /// The address of the first byte. Unlike `as_ptr`, it creates no reference to the bytes, which
    /// a device may be using.
    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The length. Unlike `len`, it creates no reference to the bytes.
    #[inline]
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
        // SAFETY: `start` owns at least `len` initialised bytes, and `self` is borrowed.
        unsafe { core::slice::from_raw_parts(self.start(), self.len as usize) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `start` owns at least `len` initialised bytes, and `self` is borrowed mutably.
        unsafe { core::slice::from_raw_parts_mut(self.start(), self.len as usize) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `start` owns a `Kmalloc` or `Vmalloc` allocation of at least `MIN_VMALLOC` bytes.
        unsafe { kvfree_atomic(self.start) }
    }
}
