// SPDX-License-Identifier: GPL-2.0

//! The sizes that a QP was created with, and the checks of those that a ULP asks for.

use crate::{sys::log_err, verbs::wr::MAX_SGES};
use kernel::prelude::*;

/// Fails with `EINVAL`, and logs `what` it was, unless `value` is from 1 to `limit`.
pub(super) fn check_size(what: &str, value: u32, limit: u32) -> Result {
    if !(1..=limit).contains(&value) {
        return Err(log_err!(EINVAL, "{} is 1 to {limit}, not {value}", what));
    }
    Ok(())
}

/// Like [`check_size`], for the parts of a send or a receive.
pub(super) fn check_sges(what: &str, value: u32, limit: u32) -> Result {
    check_size(what, value, limit.min(MAX_SGES as u32))
}

/// What the work requests of one QP may have.
#[derive(Clone, Copy)]
pub(crate) struct QpCaps {
    /// The work requests on the send queue, including those that belong to transfers.
    pub(super) sq_size: u32,
    /// More room on the send queue, if it needs a `FenceMr`.
    pub(super) fence_wrs: u32,
    /// Every request completes, and not only the last of its chain.
    pub(super) signal_all: bool,
    pub(crate) send_sges: u32,
    pub(crate) read_sges: u32,
    /// 0 with an SRQ.
    pub(crate) recv_sges: u32,
    // Copies of the adapter's, for posts.
    pub(crate) iwarp: bool,
    pub(crate) has_invalidation: bool,
    pub(crate) empty_reads: bool,
}
