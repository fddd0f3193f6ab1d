// SPDX-License-Identifier: GPL-2.0

//! Memory shrinkers: implement [`Shrink`], and keep the result of [`Shrinker::register`].

use core::ptr::NonNull;
use kernel::{bindings, prelude::*, sync::Arc};

/// `SHRINK_STOP`.
const STOP: c_ulong = c_ulong::MAX;

/// A cache that can give memory back. Both calls run inside reclaim, so they must neither
/// allocate nor wait for anything that does.
pub(crate) trait Shrink: Send + Sync + 'static {
    /// Estimates how many objects could be freed.
    fn count(&self) -> usize;

    /// Frees up to `count` objects, or queues them to be freed, and returns how many.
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
        // SAFETY: Nothing else can reach the shrinker until the last line registers it.
        unsafe {
            (*shrinker).count_objects = Some(Self::count);
            (*shrinker).scan_objects = Some(Self::scan);
            (*shrinker).private_data = Arc::as_ptr(&target).cast_mut().cast();
            bindings::shrinker_register(shrinker);
        }
        // INVARIANT: The shrinker was just registered with `target` as its private data.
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
        // SAFETY: `private_data` points to the target, which outlives the registration.
        unsafe { &*(*shrinker).private_data.cast::<T>() }.count()
    }

    /// # Safety
    ///
    /// `shrinker` is that of a live `Shrinker<T>`, and `control` is valid.
    unsafe extern "C" fn scan(
        shrinker: *mut bindings::shrinker,
        control: *mut bindings::shrink_control,
    ) -> c_ulong {
        // SAFETY: `private_data` points to the target, which outlives the registration.
        let target = unsafe { &*(*shrinker).private_data.cast::<T>() };
        // SAFETY: `control` is valid for the duration of the call.
        match target.scan(unsafe { (*control).nr_to_scan }) {
            0 => STOP,
            count => count,
        }
    }
}

impl<T: Shrink> Drop for Shrinker<T> {
    fn drop(&mut self) {
        // SAFETY: `raw` is registered. This waits for callbacks before the target is dropped.
        unsafe { bindings::shrinker_free(self.raw.as_ptr()) };
    }
}
