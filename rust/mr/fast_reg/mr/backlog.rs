// SPDX-License-Identifier: GPL-2.0

//! The revocations that a pool has yet to carry out in the background. They are linked through
//! their first MRs, so that starting one allocates nothing.

use super::Mr;
use crate::sys::callback::Callback;

/// Revocations, newest first. They are linked through their first MRs.
#[derive(Default)]
pub(crate) struct RevocationList(Option<Mr>);

impl RevocationList {
    pub(crate) fn push(&mut self, mut first: Mr) {
        first.pending().older = self.0.take();
        self.0 = Some(first);
    }

    pub(crate) fn pop(&mut self) -> Option<Mr> {
        let mut first = self.0.take()?;
        self.0 = first.pending().older.take();
        Some(first)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }
}

/// What the pool's jobs have to do.
#[derive(Default)]
pub(crate) struct Backlog {
    /// For the revoker, or for a queue to stop.
    pub(crate) waiting: RevocationList,
    /// Their keys are dead, and their callbacks are due.
    pub(crate) ended: RevocationList,
    /// The revoker is to destroy the MRs of a teardown that has stalled.
    pub(crate) closed_classes: bool,
    pub(crate) revoking: bool,
    /// Every MR of the pool is dead, so a revocation needs no job.
    pub(crate) closed: bool,
}

/// What a revocation that waits keeps in its first MR.
#[derive(Default)]
pub(crate) struct Revocation {
    pub(crate) done: Option<Callback>,
    older: Option<Mr>,
}
