// SPDX-License-Identifier: GPL-2.0

//! Rate-limited log lines, and text from outside made safe to print.

use crate::bindings;
use kernel::{fmt, prelude::*};

/// Logs a rate-limited warning, and evaluates to `$error`. For errnos that do not name their cause.
macro_rules! log_err {
($error:expr, $($why:tt)+) => {
$crate::sys::log::warn_ratelimited($error, kernel::prelude::fmt!($($why)+))
};
}
pub(crate) use log_err;

#[cold]
pub(crate) fn warn_ratelimited(error: Error, why: fmt::Arguments<'_>) -> Error {
    // SAFETY: The helper has no preconditions.
    if unsafe { bindings::ibal_helper_ratelimit() } != 0 {
        pr_warn!("{} ({:?})\n", why, error);
    }
    error
}

/// Prints bytes as one word: all but visible ASCII, and `\` and `=` too, appear as `\xNN`.
pub(crate) struct Escaped<'a>(pub(crate) &'a [u8]);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|&byte| {
            if byte.is_ascii_graphic() && !b"\\=".contains(&byte) {
                write!(f, "{}", char::from(byte))
            } else {
                write!(f, "\\x{byte:02x}")
            }
        })
    }
}
