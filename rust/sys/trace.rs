// SPDX-License-Identifier: GPL-2.0

//! ibal's tracepoints, through C helpers: `declare_trace!` covers only the kernel's own.

use crate::bindings;
use kernel::prelude::*;

/// Traces a change in an object's state.
pub(crate) fn object(id: u64, kind: &CStr, owner: &CStr, state: &CStr) {
    let [kind, owner, state] = [kind, owner, state].map(CStr::as_char_ptr);
    // SAFETY: The strings are valid for the call, and the event copies them.
    unsafe { bindings::ibal_helper_trace_object(id, kind, owner, state) }
}

/// `trace_ibal_mr_enabled()`, which spares an I/O the calls of [`mr`].
#[inline]
pub(crate) fn mr_enabled() -> bool {
    #[cfg(CONFIG_TRACEPOINTS)]
    // SAFETY: The tracepoint is static, and the kernel's memory model makes a volatile read of its
    // key's `atomic_t` atomic.
    return unsafe {
        (&raw const bindings::__tracepoint_ibal_mr.key.key.enabled.counter).read_volatile() != 0
    };
    #[cfg(not(CONFIG_TRACEPOINTS))]
    false
}

/// Traces a change in an MR's state.
#[cold]
pub(crate) fn mr(pool: u64, rkey: u32, state: &CStr) {
    // SAFETY: The string is valid for the call, and the event copies it.
    unsafe { bindings::ibal_helper_trace_mr(pool, rkey, state.as_char_ptr()) }
}
