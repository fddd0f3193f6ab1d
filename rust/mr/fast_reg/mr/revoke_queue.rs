// SPDX-License-Identifier: GPL-2.0

//! The asynchronous revocations of one pool.
//!
//! A revocation is for a whole chain of MRs. Its callback and its list link are in the chain's
//! first MR, so queueing one allocates nothing and cannot fail.

use super::{Mr, MrOps};
use crate::pool::EntryBatch;

/// The first MRs of chains, newest first. It must be empty when it is dropped.
#[derive(Default)]
pub(crate) struct RevokeList(EntryBatch<MrOps>);

impl RevokeList {
    pub(crate) fn push(&mut self, first: Mr) {
        self.0.push(first.0);
    }

    pub(crate) fn pop(&mut self) -> Option<Mr> {
        self.0.next().map(Mr)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.len() == 0
    }
}

/// What the pool's `revoke_work` and `revoke_done_work` have left to do.
#[derive(Default)]
pub(crate) struct RevokeQueue {
    /// Chains that wait for `revoke_work`, or for a queue to stop.
    pub(crate) pending: RevokeList,
    /// Chains that no key gives access to any more, and whose callbacks have yet to run.
    pub(crate) completed: RevokeList,
    /// The teardown of the pool or of a reserve has stalled, so `revoke_work` destroys its MRs.
    pub(crate) teardown_stalled: bool,
    /// `revoke_work` is running, and has taken the chains out of `pending`.
    pub(crate) running: bool,
    /// All MRs of the pool are destroyed, so a new revocation completes at once.
    pub(crate) closed: bool,
}
