// SPDX-License-Identifier: GPL-2.0

//! More constants for `kernel::error::code`. Needless from Linux 7.3.

use core::num::NonZeroI32;
use kernel::{bindings, error::Error};

/// `Error` has no public constructor for constants.
const fn error(errno: u32) -> Error {
    assert!(errno != 0 && errno <= bindings::MAX_ERRNO);
    // SAFETY: An `Error` has one field, a `NonZeroI32` that is a negative errno. `transmute`
    // checks that the sizes agree.
    unsafe { core::mem::transmute::<Option<NonZeroI32>, Error>(NonZeroI32::new(-(errno as i32))) }
}

macro_rules! declare {
    ($($name:ident)*) => {
        $(pub const $name: Error = error(bindings::$name);)*

        /// By name, so that they take the place of those that the kernel has too.
        macro_rules! import {
            () => {
                pub use crate::errnos::{$($name),*};
            };
        }
        pub(crate) use import;
    };
}

declare! {
    EADDRINUSE EADDRNOTAVAIL EAFNOSUPPORT EALREADY EBADMSG ECANCELED ECONNABORTED ECONNREFUSED
    ECONNRESET EDEADLK EDQUOT EHOSTUNREACH EILSEQ EINPROGRESS EISCONN ELOOP EMSGSIZE ENAMETOOLONG
    ENETDOWN ENETUNREACH ENODATA ENOKEY ENOTCONN ENOTRECOVERABLE EOPNOTSUPP EPROTO EREMOTEIO ESTALE
}
