// SPDX-License-Identifier: GPL-2.0

//! [`InlineFn`]: storage for a completion closure, so that posting does not allocate.

use core::mem::MaybeUninit;
use kernel::prelude::*;

type FnBuf = MaybeUninit<[u64; 24]>;
type Trampoline<A> = unsafe fn(*const FnBuf, &A, &dyn Fn());

/// Holds one `FnOnce(&A)` of up to 192 bytes. A closure that is never run is leaked.
///
/// # Invariants
///
/// If `call` is set, `buf` holds the closure that it was instantiated for.
pub(crate) struct InlineFn<A> {
    call: Option<Trampoline<A>>,
    buf: FnBuf,
}

impl<A> InlineFn<A> {
    pub(crate) const fn empty() -> Self {
        Self {
            call: None,
            buf: MaybeUninit::uninit(),
        }
    }

    /// Stores `function`. One that is too large fails to compile.
    #[inline]
    pub(crate) fn put<F: FnOnce(&A) + Send + 'static>(&mut self, function: F) {
        /// # Safety
        ///
        /// `buf` holds an `F`, which the caller gives up.
        unsafe fn call<A, F: FnOnce(&A)>(buf: *const FnBuf, arg: &A, release: &dyn Fn()) {
            // SAFETY: `buf` holds an `F`, and nothing reads it again.
            let function = unsafe { buf.cast::<F>().read() };
            release();
            function(arg);
        }

        const {
            assert!(
                size_of::<F>() <= size_of::<FnBuf>() && align_of::<F>() <= align_of::<FnBuf>(),
                "this completion closure captures too much; put its state in an Arc or a KBox"
            )
        };
        // SAFETY: The size and alignment fit, as asserted above.
        unsafe { self.buf.as_mut_ptr().cast::<F>().write(function) };
        // INVARIANT: The closure was just stored.
        self.call = Some(call::<A, F>);
    }

    /// Moves the closure out, calls `release` to let the storage be reused, then calls the closure.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to `this` until `release` is called.
    #[inline]
    pub(crate) unsafe fn run(this: *mut Self, arg: &A, release: &dyn Fn()) {
        // SAFETY: The caller has exclusive access.
        match unsafe { (*this).call.take() } {
            // SAFETY: `call` was set, so `buf` holds its closure. `take` made this the only call.
            Some(call) => unsafe { call(&raw const (*this).buf, arg, release) },
            None => release(),
        }
    }
}
