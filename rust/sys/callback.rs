// SPDX-License-Identifier: GPL-2.0

//! [`Callback`]: a one-shot callback into a ULP, as a Rust closure or a C function and context.

use core::mem::MaybeUninit;
use kernel::prelude::*;

/// A function to call at most once. Dropping it uncalled releases what it captured.
pub(crate) struct Callback(CallbackFn);

enum CallbackFn {
    C(unsafe extern "C" fn(*mut c_void), *mut c_void),
    CWithStatus(unsafe extern "C" fn(*mut c_void, c_int), *mut c_void),
    Rust(KBox<dyn CallOnce>),
}

// SAFETY: A Rust closure is `Send`, and the C constructors require that any thread may call.
unsafe impl Send for Callback {}
// SAFETY: There are no methods on `&self`.
unsafe impl Sync for Callback {}

/// `FnOnce` in a form that can be called through a `KBox<dyn _>`.
trait CallOnce: Send {
    fn call(&mut self, status: Result);
}

impl<F: FnOnce(Result) + Send> CallOnce for Option<F> {
    fn call(&mut self, status: Result) {
        if let Some(function) = self.take() {
            function(status);
        }
    }
}

impl Callback {
    /// Any context; fails with `ENOMEM`.
    pub(crate) fn new(function: impl FnOnce() + Send + 'static) -> Result<Self> {
        Ok(Self::in_place(KBox::new_uninit(GFP_ATOMIC)?, |_| {
            function()
        }))
    }

    /// Uses preallocated `storage`, for a caller that cannot fail once it has built the closure.
    pub(crate) fn in_place<F: FnOnce(Result) + Send + 'static>(
        storage: KBox<MaybeUninit<Option<F>>>,
        function: F,
    ) -> Self {
        Self(CallbackFn::Rust(storage.write(Some(function))))
    }

    /// # Safety
    ///
    /// While the callback exists, any thread may call `function(context, status)` once, where
    /// `status` is 0 or a negative errno.
    pub(crate) unsafe fn from_c_with_status(
        function: unsafe extern "C" fn(*mut c_void, c_int),
        context: *mut c_void,
    ) -> Self {
        Self(CallbackFn::CWithStatus(function, context))
    }

    /// # Safety
    ///
    /// While the callback exists, any thread may call `function(context)` once.
    pub(crate) unsafe fn from_c(
        function: unsafe extern "C" fn(*mut c_void),
        context: *mut c_void,
    ) -> Self {
        Self(CallbackFn::C(function, context))
    }

    pub(crate) fn call(self) {
        self.call_with(Ok(()));
    }

    /// A function that takes no status ignores it.
    pub(crate) fn call_with(self, status: Result) {
        let errno = status.map_or_else(Error::to_errno, |()| 0);
        match self.0 {
            // SAFETY: `from_c` allows one call on any thread, and this consumes the callback.
            CallbackFn::C(function, context) => unsafe { function(context) },
            // SAFETY: `from_c_with_status` allows one call on any thread, and this consumes the
            // callback. `errno` is 0 or negative.
            CallbackFn::CWithStatus(function, context) => unsafe { function(context, errno) },
            CallbackFn::Rust(mut function) => function.call(status),
        }
    }
}
