// SPDX-License-Identifier: GPL-2.0

//! [`AtomicPtr`]: an atomic pointer for lockless hot paths, such as the pools' magazines.

use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Full},
};

/// An atomic pointer whose hot operations are inlined, which those of [`Atomic`] are not.
#[repr(transparent)]
pub(crate) struct AtomicPtr(Atomic<*mut c_void>);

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

    /// Stores `new` if the value is `expected`, and returns the old value on success. Success is
    /// fully ordered.
    #[cfg(any(not(CONFIG_X86_64), CONFIG_KCSAN))]
    #[inline]
    pub(crate) fn cmpxchg(&self, expected: *mut c_void, new: *mut c_void) -> Option<*mut c_void> {
        self.0.cmpxchg(expected, new, Full).ok()
    }

    /// `cmpxchg()` as inline assembly. Calling into C for it costs three times as much.
    #[cfg(all(CONFIG_X86_64, not(CONFIG_KCSAN)))]
    #[inline]
    pub(crate) fn cmpxchg(&self, expected: *mut c_void, new: *mut c_void) -> Option<*mut c_void> {
        let old: *mut c_void;
        // SAFETY: The slot is a valid, aligned word. This is the kernel's own `cmpxchg()` on this
        // architecture: a full barrier, and one for the compiler too.
        unsafe {
            core::arch::asm!(
                "lock cmpxchg qword ptr [{slot}], {new}",
                slot = in(reg) self.0.as_ptr(),
                new = in(reg) new,
                inout("rax") expected => old,
                options(nostack),
            );
        }
        (old == expected).then_some(old)
    }

    /// Stores `new` and returns the old value, fully ordered.
    pub(crate) fn xchg(&self, new: *mut c_void) -> *mut c_void {
        self.0.xchg(new, Full)
    }
}
