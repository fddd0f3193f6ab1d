// SPDX-License-Identifier: GPL-2.0

//! `READ_ONCE()` and `WRITE_ONCE()`, inlined.
//!
//! The kernel crate's `Atomic` calls into C even for a relaxed load. Use [`ReadOnce`] instead of it
//! only on hot paths, and for raw pointers.

use kernel::types::Opaque;

/// A type of at most one machine word, whose loads and stores do not tear.
pub(crate) trait Word: Copy {}

impl Word for bool {}
impl Word for u8 {}
impl Word for u32 {}
impl Word for usize {}
impl<T> Word for *mut T {}

/// A shared value whose accesses are atomic but unordered.
#[repr(transparent)]
pub(crate) struct ReadOnce<T>(Opaque<T>);

// SAFETY: A `Word` is plain data, and the cell never dereferences a pointer.
unsafe impl<T: Word> Send for ReadOnce<T> {}
// SAFETY: In the kernel's memory model, volatile accesses to an aligned word may race.
unsafe impl<T: Word> Sync for ReadOnce<T> {}

impl<T: Word> ReadOnce<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Opaque::new(value))
    }

    #[inline]
    pub(crate) fn get(&self) -> T {
        // SAFETY: The value is initialised, and every access to it is volatile.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline]
    pub(crate) fn set(&self, value: T) {
        // SAFETY: The pointer is valid, and every access to it is volatile.
        unsafe { self.0.get().write_volatile(value) }
    }
}
