// SPDX-License-Identifier: GPL-2.0

//! The C API. It only translates: `include/rdma/` has the contracts, and the logic is elsewhere.
//!
//! Every entry point is `unsafe`, and its caller must keep to the kernel-doc of its declaration.
//! In short, a pointer is null or valid, and a handle has not been put.

#![allow(clippy::missing_safety_doc)]

mod cache;
mod client;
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

use crate::{
    object::{Handle, Node, Resource},
    sys::log::log_err,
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
    match cfg!(CONFIG_X86_64) && !cfg!(CONFIG_UML) {
        // The kernel's addresses are negative there, so one comparison does.
        true => (pointer.addr() as isize) < -(MAX_ERRNO as isize),
        false => pointer.addr().wrapping_add(MAX_ERRNO) > MAX_ERRNO,
    }
}

/// The tag that `handle` starts with, if it is not null or an error pointer.
///
/// # Safety
///
/// `handle` is null, an error pointer, or points to at least four aligned, readable bytes.
#[inline]
unsafe fn tag_of<C>(handle: *const C) -> Option<u32> {
    // SAFETY: By this function's contract.
    is_pointer(handle).then(|| unsafe { *handle.cast() })
}

#[cold]
fn not_a(kind: &CStr) -> Error {
    log_err!(EINVAL, "a handle is null or is no {}", kind)
}

/// Borrows the caller's handle for the length of a call.
///
/// # Safety
///
/// `handle` is null, an error pointer, or something of ibal's that stays valid during the borrow.
#[inline]
unsafe fn borrow<T: Resource, C>(handle: *const C) -> Result<ManuallyDrop<Handle<T>>> {
    // SAFETY: The contracts are the same.
    unsafe { try_borrow(handle) }.ok_or_else(|| not_a(T::kind().name))
}

/// [`borrow`] without the log line, for a fast path.
///
/// # Safety
///
/// As for [`borrow`].
#[inline]
unsafe fn try_borrow<T: Resource, C>(handle: *const C) -> Option<ManuallyDrop<Handle<T>>> {
    // SAFETY: All that ibal gives to C starts with a tag.
    unsafe { tag_of(handle) }.filter(|tag| *tag == T::kind().tag)?;
    // SAFETY: Only a `Handle<T>` has this tag, and the result is never dropped.
    Some(ManuallyDrop::new(unsafe {
        Handle::from_raw(handle.cast::<Node>())
    }))
}

/// For builders that are filled from C's attributes, in which zero stands for the default.
trait OrDefault: Sized {
    /// Applies `set`, unless `value` is zero.
    fn or_default<T: Default + PartialEq>(self, value: T, set: fn(Self, T) -> Self) -> Self {
        match value == T::default() {
            true => self,
            false => set(self, value),
        }
    }
}

impl<B> OrDefault for B {}

/// Gives C the handle that `create` makes, or its error as an error pointer.
fn export<T: Resource, C>(create: impl FnOnce() -> Result<Handle<T>>) -> *mut C {
    create().map_or_else(Error::to_ptr, |handle| handle.into_raw().cast_mut().cast())
}

/// Gives C the outcome of `call` as 0 or a negative errno.
#[inline]
fn errno(call: impl FnOnce() -> Result) -> c_int {
    call().map_or_else(Error::to_errno, |()| 0)
}
