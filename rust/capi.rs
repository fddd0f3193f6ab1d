// SPDX-License-Identifier: GPL-2.0

//! The C API.
//!
//! These modules only translate between C and Rust. The headers in `include/rdma/` document each
//! call, and the logic is in the layers below.
//!
//! A C handle is a pointer to an object's [`Node`], which starts with a type tag. [`export()`]
//! gives a handle to C, [`borrow`] checks and borrows one, and [`errno`] converts a result.
//!
//! Every entry point is `unsafe`, and its safety requirements are the kernel-doc of its
//! declaration. In short, each pointer must be null or valid, and a handle must not have been put.

#![allow(clippy::missing_safety_doc)]

mod cache;
mod client;
mod conn;
mod domain;
mod fast_reg;
mod fmr;
mod mad;
mod mad_agent;
mod mad_endpoint;
mod mr;
mod mr_pool;
mod object;
mod region;
mod sa;

use crate::{
    object::{Handle, Node, Resource},
    sys::log_err,
};
use core::mem::ManuallyDrop;
use kernel::prelude::*;

/// Fails the build unless each function has the type that its header declares.
macro_rules! check_prototypes {
    ($($function:ident),* $(,)?) => {
        $(const _: () = {
            let _ = [$crate::bindings::$function, $function];
        };)*
    };
}
use check_prototypes;

/// Whether `pointer` is neither null nor an error pointer.
#[inline]
fn is_pointer<C>(pointer: *const C) -> bool {
    const MAX_ERRNO: usize = 4095;
    if cfg!(CONFIG_X86_64) && !cfg!(CONFIG_UML) {
        // Kernel addresses are negative on x86-64, so one comparison is enough.
        return (pointer.addr() as isize) < -(MAX_ERRNO as isize);
    }
    pointer.addr().wrapping_add(MAX_ERRNO) > MAX_ERRNO
}

/// The tag that `handle` starts with, or `None` if it is null or an error pointer.
///
/// # Safety
///
/// `handle` must be null, an error pointer, or point to at least four aligned, readable bytes.
#[inline]
unsafe fn tag_of<C>(handle: *const C) -> Option<u32> {
    // SAFETY: `handle` is neither null nor an error pointer, so it points to a readable `u32`.
    is_pointer(handle).then(|| unsafe { *handle.cast() })
}

#[cold]
fn not_a(kind: &CStr) -> Error {
    log_err!(EINVAL, "a handle is null or is no {}", kind)
}

/// Borrows the caller's handle for the duration of a call. Fails with `EINVAL` unless it is a `T`.
///
/// # Safety
///
/// `handle` must be null, an error pointer, or a pointer of any type that ibal gave to C and that
/// stays valid while the result is used.
#[inline]
unsafe fn borrow<T: Resource, C>(handle: *const C) -> Result<ManuallyDrop<Handle<T>>> {
    // SAFETY: `handle` is null, an error pointer, or a pointer from ibal that outlives the result.
    unsafe { try_borrow(handle) }.ok_or_else(|| not_a(T::kind().name))
}

/// [`borrow`] without the log line, for a fast path.
///
/// # Safety
///
/// `handle` must meet the requirements of [`borrow`].
#[inline]
unsafe fn try_borrow<T: Resource, C>(handle: *const C) -> Option<ManuallyDrop<Handle<T>>> {
    // SAFETY: Everything that ibal gives to C starts with a tag.
    unsafe { tag_of(handle) }.filter(|tag| *tag == T::kind().tag)?;
    // SAFETY: Only a `Handle<T>` has this tag. The result is not dropped unless the caller gives up
    // its handle.
    Some(ManuallyDrop::new(unsafe {
        Handle::from_raw(handle.cast::<Node>())
    }))
}

/// For filling a builder from a C attribute structure, in which zero selects the default.
trait OrDefault: Sized {
    /// Applies `set`, unless `value` is zero.
    fn or_default<T: Default + PartialEq>(self, value: T, set: fn(Self, T) -> Self) -> Self {
        if value == T::default() {
            return self;
        }
        set(self, value)
    }
}

impl<B> OrDefault for B {}

/// Returns the handle from `create` to C, or its error as an error pointer.
fn export<T: Resource, C>(create: impl FnOnce() -> Result<Handle<T>>) -> *mut C {
    create().map_or_else(Error::to_ptr, |handle| handle.into_raw().cast_mut().cast())
}

/// Returns the result of `call` to C, as a count or a negative errno.
#[inline(always)]
fn count_or_errno(call: impl FnOnce() -> Result<u32>) -> c_int {
    call().map_or_else(Error::to_errno, |count| count as c_int)
}

/// Returns the result of `call` to C, as 0 or a negative errno.
#[inline(always)]
fn errno(call: impl FnOnce() -> Result) -> c_int {
    call().map_or_else(Error::to_errno, |()| 0)
}
