// SPDX-License-Identifier: GPL-2.0

//! A one-shot callback into a ULP, from either language.

use core::mem::MaybeUninit;
use kernel::prelude::*;

/// A function to call at most once. Dropping it uncalled releases what it captured.
pub(crate) struct Callback(Target);

enum Target {
    C(unsafe extern "C" fn(*mut c_void), *mut c_void),
    CWithStatus(unsafe extern "C" fn(*mut c_void, c_int), *mut c_void),
    Rust(KBox<dyn Once>),
}

// SAFETY: `from_c` requires, and `new` has the bound, that any thread may make the call.
unsafe impl Send for Callback {}
// SAFETY: There are no methods on `&self`.
unsafe impl Sync for Callback {}

trait Once: Send {
    fn call(&mut self, status: Result);
}

impl<F: FnOnce(Result) + Send> Once for Option<F> {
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

    /// For a caller that must know of a failed allocation before it makes the closure.
    pub(crate) fn in_place<F: FnOnce(Result) + Send + 'static>(
        place: KBox<MaybeUninit<Option<F>>>,
        function: F,
    ) -> Self {
        Self(Target::Rust(place.write(Some(function))))
    }

    /// # Safety
    ///
    /// As for [`Callback::from_c`], with 0 or a negative errno as the second argument.
    pub(crate) unsafe fn from_c_with_status(
        function: unsafe extern "C" fn(*mut c_void, c_int),
        context: *mut c_void,
    ) -> Self {
        Self(Target::CWithStatus(function, context))
    }

    /// # Safety
    ///
    /// While the callback exists, any thread may call `function(context)` once.
    pub(crate) unsafe fn from_c(
        function: unsafe extern "C" fn(*mut c_void),
        context: *mut c_void,
    ) -> Self {
        Self(Target::C(function, context))
    }

    pub(crate) fn call(self) {
        self.call_with(Ok(()));
    }

    /// A function that takes no status ignores it.
    pub(crate) fn call_with(self, status: Result) {
        let errno = status.map_or_else(Error::to_errno, |()| 0);
        match self.0 {
            // SAFETY: The caller of `from_c` allowed this one call.
            Target::C(function, context) => unsafe { function(context) },
            // SAFETY: As did the caller of `from_c_with_status`.
            Target::CWithStatus(function, context) => unsafe { function(context, errno) },
            Target::Rust(mut function) => function.call(status),
        }
    }
}
