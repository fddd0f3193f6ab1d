// SPDX-License-Identifier: GPL-2.0

//! `READ_ONCE` and `WRITE_ONCE`, inlined.

use kernel::types::Opaque;

/// A type that fits one machine word, and that a single access reads or writes whole.
pub(crate) trait Word: Copy {}

impl Word for bool {}
impl Word for u8 {}
impl Word for u32 {}
impl Word for usize {}
impl<T> Word for *mut T {}

/// A shared value that orders nothing.
///
/// The kernel crate's `Atomic` calls into C even for a relaxed load, which a hot path cannot afford.
#[repr(transparent)]
pub(crate) struct ReadOnce<T>(Opaque<T>);

// SAFETY: A `Word` is plain data, and the cell never follows a pointer.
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
