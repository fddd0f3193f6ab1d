// SPDX-License-Identifier: GPL-2.0

//! The end of an I/O on one of ibal's own queues: what becomes of its MRs and its memory.

use super::{chain::MrChain, mr::Mr};
use crate::{
    mr::failed::Failed,
    verbs::{mr::Mismatch, wr::WorkCompletion},
};
use kernel::prelude::*;

/// How an operation ended, before its memory is added.
pub(crate) struct Outcome {
    pub(super) status: Result,
    /// A device may still reach the memory.
    pub(super) leaks: bool,
    mismatch: Option<Mismatch>,
}

impl Outcome {
    #[inline]
    fn new(status: Result, leaks: bool) -> Self {
        Self {
            status,
            leaks,
            mismatch: None,
        }
    }

    pub(super) fn of_revocation(status: Result) -> Self {
        Self::new(status, status.is_err())
    }

    /// For MRs that are all idle already.
    pub(super) fn of_idle(mrs: MrChain) -> Self {
        let mut outcome = Self::new(Ok(()), false);
        mrs.iter().for_each(|mr| outcome.add_checks(mr));
        outcome
    }

    /// Turns a success into a failure if the checks of the idle `mr` failed, or cannot be read.
    #[inline]
    fn add_checks(&mut self, mr: &Mr) {
        match self.status.and_then(|()| mr.mismatch()) {
            Ok(None) => {}
            Ok(mismatch) => (self.status, self.mismatch) = (Err(EILSEQ), mismatch),
            Err(error) => self.status = Err(error),
        }
    }

    #[inline]
    pub(crate) fn with<M>(self, memory: M) -> Result<M, Failed<M>> {
        match self.status.is_ok() && !self.leaks {
            true => Ok(memory),
            false => Err(self.failure(memory)),
        }
    }

    pub(crate) fn failure<M>(self, memory: M) -> Failed<M> {
        let memory = core::mem::ManuallyDrop::new(memory);
        Failed {
            error: self.status.err().unwrap_or(EIO),
            memory: (!self.leaks).then(|| core::mem::ManuallyDrop::into_inner(memory)),
            mismatch: self.mismatch,
        }
    }
}

/// Gives the MRs back, or has them replaced.
///
/// # Safety
///
/// `completion` is that of the last request that names the MRs, and the keys for which
/// `stays_valid` is false are dead if it succeeded. If it is a failure, the caller may sleep.
pub(crate) unsafe fn end(
    mut mrs: MrChain,
    completion: &WorkCompletion,
    stays_valid: impl Fn(&Mr) -> bool,
) -> Outcome {
    let status = completion.status();
    let mut outcome = Outcome::new(status, false);
    while let Some(mut mr) = mrs.pop() {
        let released = match status {
            // The peer has invalidated this one.
            _ if mr.mapping().is_none() => Ok(()),
            // SAFETY: By this function's contract.
            Ok(()) => unsafe { mr.settle(stays_valid(&mr)) },
            Err(_) => {
                // SAFETY: The last request that names the MR has completed.
                outcome.leaks |= unsafe { mr.scrap() }.is_err();
                continue;
            }
        };
        outcome.leaks |= released.is_err();
        outcome.add_checks(&mr);
        mr.give_back();
    }
    outcome
}
