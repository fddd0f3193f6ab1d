// SPDX-License-Identifier: GPL-2.0

//! `spin_lock_irqsave()`, which is shorter than a `SpinLockIrq` since it counts no nesting.

use crate::bindings;
use kernel::{
    prelude::*,
    sync::lock::{spinlock::SpinLockBackend, Backend, Guard, Lock},
};

// Here a spinlock is a raw one, and the helpers would only jump to these.
#[cfg(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_PREEMPT_RT)))]
use bindings::{_raw_spin_lock_irqsave as take, _raw_spin_unlock_irqrestore as give};
#[cfg(not(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_PREEMPT_RT))))]
use bindings::{ibal_helper_spin_lock_irqsave as take, ibal_helper_spin_unlock_irqrestore as give};

/// A spinlock whose guard restores the interrupt state that it found.
///
/// So its guards must nest strictly with those of other locks that hold interrupts off.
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
        // SAFETY: The contracts and the states are the same.
        unsafe { SpinLockBackend::init(lock, name, key) }
    }

    #[inline]
    unsafe fn lock(lock: *mut Self::State) -> c_ulong {
        // SAFETY: The caller passes an initialised lock.
        unsafe { take(lock.cast()) }
    }

    /// Nothing needs this, and failing is always allowed.
    unsafe fn try_lock(_lock: *mut Self::State) -> Option<c_ulong> {
        None
    }

    #[inline]
    unsafe fn unlock(lock: *mut Self::State, flags: &c_ulong) {
        // SAFETY: The caller holds the lock, and `flags` came from taking it.
        unsafe { give(lock.cast(), *flags) }
    }

    #[inline]
    unsafe fn assert_is_held(lock: *mut Self::State) {
        if cfg!(CONFIG_LOCKDEP) {
            // SAFETY: The contracts and the states are the same.
            unsafe { SpinLockBackend::assert_is_held(lock) }
        }
    }
}
