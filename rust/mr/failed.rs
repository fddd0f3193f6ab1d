// SPDX-License-Identifier: GPL-2.0

//! The error of an operation that took memory, and gives it back.

use crate::verbs::mr::Mismatch;
use kernel::{fmt, prelude::*};

/// An operation on mapped memory that was started, and did not succeed.
#[non_exhaustive]
pub struct Failed<M> {
    /// Why. `ECANCELED` means that the queue had failed or was torn down.
    pub error: Error,
    /// The memory, which no device can reach any more. It is missing, and stays allocated for good,
    /// only if the device refused even to destroy its MRs. After `EDEADLK` it is missing too, and is
    /// dropped once its keys are dead.
    pub memory: Option<M>,
    /// With `EILSEQ`, the block that failed an integrity check. The queue is not affected by that.
    pub mismatch: Option<Mismatch>,
}

impl<M> Failed<M> {
    pub(crate) fn new(error: Error, memory: Option<M>) -> Self {
        Self {
            error,
            memory,
            mismatch: None,
        }
    }
}

impl<M> From<Failed<M>> for Error {
    fn from(failed: Failed<M>) -> Self {
        failed.error
    }
}

impl<M> fmt::Debug for Failed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}
