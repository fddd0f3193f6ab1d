// SPDX-License-Identifier: GPL-2.0

//! An atomic pointer through which ownership changes hands.

use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Full},
};

/// An atomic pointer whose hot operations are inlined, which those of [`Atomic`] are not.
#[repr(transparent)]
pub(crate) struct AtomicPtr(Atomic<*mut c_void>);

// SAFETY: It is only an address, and all accesses to it are atomic.
unsafe impl Send for AtomicPtr {}
// SAFETY: As above.
unsafe impl Sync for AtomicPtr {}

impl AtomicPtr {
    pub(crate) const fn new(value: *mut c_void) -> Self {
        Self(Atomic::new(value))
    }

    /// `READ_ONCE()`.
    #[inline]
    pub(crate) fn read(&self) -> *mut c_void {
        // SAFETY: The pointer is valid and aligned, and the kernel's memory model makes a volatile
        // read of a word atomic.
        unsafe { self.0.as_ptr().read_volatile() }
    }

    /// `WRITE_ONCE()`.
    #[inline]
    pub(crate) fn set(&self, new: *mut c_void) {
        // SAFETY: The pointer is valid and aligned, and the kernel's memory model makes a volatile
        // write of a word atomic.
        unsafe { self.0.as_ptr().write_volatile(new) }
    }

    /// Stores `new` if the slot holds `expected`, and then returns what it held. Success is fully
    /// ordered.
    #[cfg(any(not(CONFIG_X86_64), CONFIG_KCSAN))]
    #[inline]
    pub(crate) fn cmpxchg(&self, expected: *mut c_void, new: *mut c_void) -> Option<*mut c_void> {
        self.0.cmpxchg(expected, new, Full).ok()
    }

    /// The same, as the instruction itself. Calling out to C for it costs three times as much.
    #[cfg(all(CONFIG_X86_64, not(CONFIG_KCSAN)))]
    #[inline]
    pub(crate) fn cmpxchg(&self, expected: *mut c_void, new: *mut c_void) -> Option<*mut c_void> {
        let held: *mut c_void;
        // SAFETY: The slot is a valid, aligned word. This is the kernel's own `cmpxchg()` on this
        // architecture: a full barrier, and one for the compiler too.
        unsafe {
            core::arch::asm!(
                "lock cmpxchg qword ptr [{slot}], {new}",
                slot = in(reg) self.0.as_ptr(),
                new = in(reg) new,
                inout("rax") expected => held,
                options(nostack),
            );
        }
        (held == expected).then_some(held)
    }

    /// Stores `new` and returns what the slot held, fully ordered.
    pub(crate) fn xchg(&self, new: *mut c_void) -> *mut c_void {
        self.0.xchg(new, Full)
    }
}
