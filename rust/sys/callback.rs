// SPDX-License-Identifier: GPL-2.0

//! A one-shot callback into a ULP, from either language.

use kernel::prelude::*;

/// A function to call at most once. Dropping it uncalled releases what it captured.
pub(crate) struct Callback(Target);

enum Target {
    C(unsafe extern "C" fn(*mut c_void), *mut c_void),
    Rust(KBox<dyn Once>),
}

// SAFETY: `from_c` requires, and `new` has the bound, that any thread may make the call.
unsafe impl Send for Callback {}

trait Once: Send {
    fn call(&mut self);
}

impl<F: FnOnce() + Send> Once for Option<F> {
    fn call(&mut self) {
        if let Some(function) = self.take() {
            function();
        }
    }
}

impl Callback {
    /// Any context; fails with `ENOMEM`.
    pub(crate) fn new(function: impl FnOnce() + Send + 'static) -> Result<Self> {
        Ok(Self(Target::Rust(KBox::new(Some(function), GFP_ATOMIC)?)))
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
        match self.0 {
            // SAFETY: The caller of `from_c` allowed this one call.
            Target::C(function, context) => unsafe { function(context) },
            Target::Rust(mut function) => function.call(),
        }
    }
}
