// SPDX-License-Identifier: GPL-2.0

//! Raw bindings: those of the kernel crate, and those that bindgen generates for ibal from
//! `bindings/headers.h`. Only `sys`, `verbs` and `capi` may use them.

#![allow(
    clippy::all,
    clippy::as_underscore,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

pub use kernel::bindings::*;
use kernel::ffi;
use pin_init::{MaybeZeroable, Zeroable};

// SAFETY: A bitfield unit has one field, of type `Storage`, for which all zeroes is valid.
unsafe impl<Storage: Zeroable> Zeroable for __BindgenBitfieldUnit<Storage> {}

include!(env!("IBAL_BINDINGS"));
