// SPDX-License-Identifier: GPL-2.0

//! [`FlagsLock`], a `spin_lock_irqsave()` lock for hot paths.
//!
//! It takes fewer instructions than the kernel crate's `SpinLockIrq`, which counts its nesting.

use crate::bindings;
use kernel::{
    prelude::*,
    sync::lock::{spinlock::SpinLockBackend, Backend, Guard, Lock},
};

// In this configuration `spinlock_t` is a raw spinlock, so the C helpers can be skipped.
#[cfg(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_PREEMPT_RT)))]
use bindings::{_raw_spin_lock_irqsave as acquire, _raw_spin_unlock_irqrestore as release};
#[cfg(not(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_PREEMPT_RT))))]
use bindings::{
    ibal_helper_spin_lock_irqsave as acquire, ibal_helper_spin_unlock_irqrestore as release,
};

/// A spinlock whose guard restores the interrupt state that it found.
///
/// Its guards must therefore nest strictly with those of other locks that disable interrupts.
pub(crate) type FlagsLock<T> = Lock<T, FlagsBackend>;
pub(crate) type FlagsGuard<'a, T> = Guard<'a, T, FlagsBackend>;

pub(crate) struct FlagsBackend;

// SAFETY: The spinlock gives mutual exclusion, and `relock` is the default, which calls `lock`.
unsafe impl Backend for FlagsBackend {
    type State = bindings::spinlock_t;
    type GuardState = c_ulong;

    unsafe fn init(
        lock: *mut Self::State,
        name: *const c_char,
        key: *mut bindings::lock_class_key,
    ) {
        // SAFETY: `lock` is a `spinlock_t` that is valid for writes, and `name` and `key` stay
        // valid indefinitely, as `Backend::init` requires.
        unsafe { SpinLockBackend::init(lock, name, key) }
    }

    #[inline]
    unsafe fn lock(lock: *mut Self::State) -> c_ulong {
        // SAFETY: The caller passes an initialised lock.
        unsafe { acquire(lock.cast()) }
    }

    /// Always fails, which a trylock may. ibal does not use it.
    unsafe fn try_lock(_lock: *mut Self::State) -> Option<c_ulong> {
        None
    }

    #[inline]
    unsafe fn unlock(lock: *mut Self::State, flags: &c_ulong) {
        // SAFETY: The caller holds the lock, and `flags` came from taking it.
        unsafe { release(lock.cast(), *flags) }
    }

    #[inline]
    unsafe fn assert_is_held(lock: *mut Self::State) {
        if cfg!(CONFIG_LOCKDEP) {
            // SAFETY: `lock` is a `spinlock_t` that `SpinLockBackend::init` initialised.
            unsafe { SpinLockBackend::assert_is_held(lock) }
        }
    }
}
