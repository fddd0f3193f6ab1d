// SPDX-License-Identifier: GPL-2.0

//! Memory shrinkers.

use core::ptr::NonNull;
use kernel::{bindings, prelude::*, sync::Arc};

/// `SHRINK_STOP`.
const STOP: c_ulong = c_ulong::MAX;

/// A cache that can give memory back. Both calls run inside reclaim, so they must neither
/// allocate nor wait for anything that does.
pub(crate) trait Shrink: Send + Sync + 'static {
    /// Roughly how many objects could go.
    fn count(&self) -> usize;

    /// Lets up to `count` objects go, and returns how many.
    fn scan(&self, count: usize) -> usize;
}

/// A registered shrinker. Dropping it sleeps until its calls have ended.
///
/// # Invariants
///
/// `raw` is a registered shrinker whose private data points to the target.
pub(crate) struct Shrinker<T: Shrink> {
    raw: NonNull<bindings::shrinker>,
    _target: Arc<T>,
}

// SAFETY: Any thread may free a shrinker, and `T` is `Send` and `Sync`.
unsafe impl<T: Shrink> Send for Shrinker<T> {}

impl<T: Shrink> Shrinker<T> {
    pub(crate) fn register(name: &CStr, target: Arc<T>) -> Result<Self> {
        // SAFETY: The format takes one string, and `name` is one.
        let raw = unsafe { bindings::shrinker_alloc(0, c"%s".as_char_ptr(), name.as_char_ptr()) };
        let raw = NonNull::new(raw).ok_or(ENOMEM)?;
        let shrinker = raw.as_ptr();
        // SAFETY: The shrinker is ours alone until it is registered, and then complete.
        unsafe {
            (*shrinker).count_objects = Some(Self::count);
            (*shrinker).scan_objects = Some(Self::scan);
            (*shrinker).private_data = Arc::as_ptr(&target).cast_mut().cast();
            bindings::shrinker_register(shrinker);
        }
        // INVARIANT: Set up just above.
        Ok(Self {
            raw,
            _target: target,
        })
    }

    /// # Safety
    ///
    /// `shrinker` is that of a live `Shrinker<T>`.
    unsafe extern "C" fn count(
        shrinker: *mut bindings::shrinker,
        _control: *mut bindings::shrink_control,
    ) -> c_ulong {
        // SAFETY: By the type's invariant.
        unsafe { &*(*shrinker).private_data.cast::<T>() }.count()
    }

    /// # Safety
    ///
    /// `shrinker` is that of a live `Shrinker<T>`, and `control` is valid.
    unsafe extern "C" fn scan(
        shrinker: *mut bindings::shrinker,
        control: *mut bindings::shrink_control,
    ) -> c_ulong {
        // SAFETY: By the type's invariant.
        let target = unsafe { &*(*shrinker).private_data.cast::<T>() };
        // SAFETY: By this function's contract.
        match target.scan(unsafe { (*control).nr_to_scan }) {
            0 => STOP,
            count => count,
        }
    }
}

impl<T: Shrink> Drop for Shrinker<T> {
    fn drop(&mut self) {
        // SAFETY: It is registered, and the target outlives this call, which ends all others.
        unsafe { bindings::shrinker_free(self.raw.as_ptr()) };
    }
}
