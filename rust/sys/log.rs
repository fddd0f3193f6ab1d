// SPDX-License-Identifier: GPL-2.0

//! Logging: `log_err!` for rate-limited warnings, and [`Escaped`] for untrusted text.

use crate::bindings;
use kernel::{fmt, prelude::*};

/// Logs a rate-limited warning, and evaluates to `$error`. Use it if the errno alone is ambiguous.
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
        for &byte in self.0 {
            if byte.is_ascii_graphic() && !b"\\=".contains(&byte) {
                write!(f, "{}", char::from(byte))?;
            } else {
                write!(f, "\\x{byte:02x}")?;
            }
        }
        Ok(())
    }
}
