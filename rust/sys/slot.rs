// SPDX-License-Identifier: GPL-2.0

//! An atomic pointer through which ownership changes hands.

use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Full},
};

/// An atomic pointer whose plain read is inlined, which that of [`Atomic`] is not.
#[repr(transparent)]
pub(crate) struct Slot(Atomic<*mut c_void>);

// SAFETY: It is only an address, and all accesses to it are atomic.
unsafe impl Send for Slot {}
// SAFETY: As above.
unsafe impl Sync for Slot {}

impl Slot {
    pub(crate) const fn new(value: *mut c_void) -> Self {
        Self(Atomic::new(value))
    }

    /// `READ_ONCE()`.
    #[inline]
    pub(crate) fn peek(&self) -> *mut c_void {
        // SAFETY: The pointer is valid and aligned, and the kernel's memory model makes a volatile
        // read of a word atomic.
        unsafe { self.0.as_ptr().read_volatile() }
    }

    /// Stores `new` if the slot holds `expected`, and then returns what it held. Success is fully
    /// ordered.
    #[inline]
    pub(crate) fn replace(&self, expected: *mut c_void, new: *mut c_void) -> Option<*mut c_void> {
        self.0.cmpxchg(expected, new, Full).ok()
    }

    /// Stores `new` and returns what the slot held, fully ordered.
    pub(crate) fn swap(&self, new: *mut c_void) -> *mut c_void {
        self.0.xchg(new, Full)
    }
}
