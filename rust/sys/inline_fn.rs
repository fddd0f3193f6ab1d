// SPDX-License-Identifier: GPL-2.0

//! A place for a closure that needs no allocation.

use core::mem::MaybeUninit;
use kernel::prelude::*;

type Storage = MaybeUninit<[u64; 24]>;
type Call<A> = unsafe fn(*const Storage, &A, &dyn Fn());

/// Holds one `FnOnce(&A)` of up to 192 bytes. A closure that is never taken is leaked.
///
/// # Invariants
///
/// If `call` is set, `storage` holds the closure that it was instantiated for.
pub(crate) struct InlineFn<A> {
    call: Option<Call<A>>,
    storage: Storage,
}

impl<A> InlineFn<A> {
    pub(crate) const fn empty() -> Self {
        Self {
            call: None,
            storage: MaybeUninit::uninit(),
        }
    }

    #[inline]
    pub(crate) fn put<F: FnOnce(&A) + Send + 'static>(&mut self, function: F) {
        /// # Safety
        ///
        /// `storage` holds an `F`, which this call takes.
        unsafe fn call<A, F: FnOnce(&A)>(storage: *const Storage, arg: &A, vacated: &dyn Fn()) {
            // SAFETY: By this function's contract.
            let function = unsafe { storage.cast::<F>().read() };
            vacated();
            function(arg);
        }

        const {
            assert!(
                size_of::<F>() <= size_of::<Storage>() && align_of::<F>() <= align_of::<Storage>(),
                "this completion closure captures too much; put its state in an Arc or a KBox"
            )
        };
        // SAFETY: The size and alignment fit, as asserted above.
        unsafe { self.storage.as_mut_ptr().cast::<F>().write(function) };
        // INVARIANT: The closure was just stored.
        self.call = Some(call::<A, F>);
    }

    /// Moves the closure out, calls `vacated`, and then calls the closure.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to `this` until `vacated` is called.
    #[inline]
    pub(crate) unsafe fn run(this: *mut Self, arg: &A, vacated: &dyn Fn()) {
        // SAFETY: The caller has exclusive access.
        match unsafe { (*this).call.take() } {
            // SAFETY: By the invariant; `take` made this the only call.
            Some(call) => unsafe { call(&raw const (*this).storage, arg, vacated) },
            None => vacated(),
        }
    }
}
