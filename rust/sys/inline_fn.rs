// SPDX-License-Identifier: GPL-2.0

//! [`InlineFn`]: storage for a completion closure, so that posting does not allocate.

use core::mem::MaybeUninit;
use kernel::prelude::*;

type Trampoline<A> = unsafe fn(*const u64, &A, &dyn Fn());

/// Holds one `FnOnce(&A)` of up to `WORDS` 64-bit words. A closure that is never run is leaked.
///
/// # Invariants
///
/// If `call` is set, `buf` holds the closure that it was instantiated for.
pub(crate) struct InlineFn<A, const WORDS: usize = 24> {
    call: Option<Trampoline<A>>,
    buf: MaybeUninit<[u64; WORDS]>,
}

impl<A, const WORDS: usize> InlineFn<A, WORDS> {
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
        unsafe fn call<A, F: FnOnce(&A)>(buf: *const u64, arg: &A, release: &dyn Fn()) {
            // SAFETY: `buf` holds an `F`, and nothing reads it again.
            let function = unsafe { buf.cast::<F>().read() };
            release();
            function(arg);
        }

        const {
            assert!(
                size_of::<F>() <= size_of::<[u64; WORDS]>() && align_of::<F>() <= align_of::<u64>(),
                "this completion closure captures too much; put its state in an Arc or a KBox"
            )
        };
        // SAFETY: The size and alignment fit, as asserted above.
        unsafe { self.buf.as_mut_ptr().cast::<F>().write(function) };
        // INVARIANT: The closure was just stored.
        self.call = Some(call::<A, F>);
    }

    /// Moves the closure out, for a caller that knows its type and so can inline it.
    ///
    /// # Safety
    ///
    /// The last [`InlineFn::put`] stored an `F`, which has not been taken or run.
    #[inline]
    pub(crate) unsafe fn take<F>(&mut self) -> F {
        self.call = None;
        // SAFETY: `buf` holds an `F`, and without `call` nothing reads it again.
        unsafe { self.buf.as_ptr().cast::<F>().read() }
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
            Some(call) => unsafe { call((&raw const (*this).buf).cast(), arg, release) },
            None => release(),
        }
    }
}
