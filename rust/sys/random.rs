// SPDX-License-Identifier: GPL-2.0

//! Random numbers.

use crate::bindings;

/// `get_random_u32()`. Any context.
pub(crate) fn next_u32() -> u32 {
    // SAFETY: The function has no preconditions.
    unsafe { bindings::get_random_u32() }
}
