// SPDX-License-Identifier: GPL-2.0

//! Storage for completion closures, so that posting does not allocate.

use core::mem::MaybeUninit;
use kernel::prelude::*;

/// Room for a closure of up to `WORDS` 64-bit words. Its user has to remember the closure's type.
pub(crate) struct ClosureBuf<const WORDS: usize>(MaybeUninit<[u64; WORDS]>);

impl<const WORDS: usize> ClosureBuf<WORDS> {
    pub(crate) const fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    /// Stores `function`, and leaks any earlier one. One that is too large fails to compile.
    #[inline(always)]
    pub(crate) fn write<F: Send + 'static>(&mut self, function: F) {
        const {
            assert!(
                size_of::<F>() <= size_of::<[u64; WORDS]>() && align_of::<F>() <= align_of::<u64>(),
                "this completion closure captures too much; put its state in an Arc or a KBox"
            )
        };
        // SAFETY: The size and alignment fit, as asserted above.
        unsafe { self.0.as_mut_ptr().cast::<F>().write(function) };
    }

    /// # Safety
    ///
    /// The last [`ClosureBuf::write`] stored an `F`, which has not been read.
    #[inline(always)]
    pub(crate) unsafe fn read<F>(&self) -> F {
        // SAFETY: The buffer holds an `F`, and this is the only call to take it.
        unsafe { self.0.as_ptr().cast::<F>().read() }
    }
}

type Buf = ClosureBuf<24>;

/// Holds one `FnOnce(&A)`. A closure that is never run is leaked.
///
/// # Invariants
///
/// If `call` is set, `buf` holds the closure that it was instantiated for.
pub(crate) struct InlineFn<A> {
    call: Option<unsafe fn(&Buf, &A)>,
    buf: Buf,
}

impl<A> InlineFn<A> {
    pub(crate) const fn empty() -> Self {
        Self {
            call: None,
            buf: Buf::new(),
        }
    }

    #[inline]
    pub(crate) fn put<F: FnOnce(&A) + Send + 'static>(&mut self, function: F) {
        /// # Safety
        ///
        /// `buf` holds an `F`, which the caller gives up.
        unsafe fn call<A, F: FnOnce(&A)>(buf: &Buf, arg: &A) {
            // SAFETY: `buf` holds an `F`, and nothing reads it again.
            unsafe { buf.read::<F>()(arg) }
        }

        self.buf.write(function);
        // INVARIANT: The closure was just stored.
        self.call = Some(call::<A, F>);
    }

    /// Calls the closure, if there still is one.
    #[inline]
    pub(crate) fn run(&mut self, arg: &A) {
        if let Some(call) = self.call.take() {
            // SAFETY: `call` was set, so `buf` holds its closure. `take` made this the only call.
            unsafe { call(&self.buf, arg) }
        }
    }
}
