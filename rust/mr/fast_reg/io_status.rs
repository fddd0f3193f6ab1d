// SPDX-License-Identifier: GPL-2.0

//! The end of an I/O on one of ibal's own queues.
//!
//! [`end_io`] disposes of the MRs, and returns an [`IoStatus`]. That decides what the ULP's closure
//! gets: the memory, an error with the memory, or only an error if a key may still be valid.

use super::{chain::MrChain, mr::Mr};
use crate::{
    mr::failed::Failed,
    verbs::{Mismatch, WorkCompletion},
};
use core::mem::ManuallyDrop;
use kernel::prelude::*;

/// How an I/O ended.
pub(crate) struct IoStatus {
    result: Result,
    /// A device may still access the memory, so it must not be freed or reused.
    leaked: bool,
    mismatch: Option<Mismatch>,
}

impl IoStatus {
    #[inline]
    fn new(result: Result, leaked: bool) -> Self {
        Self {
            result,
            leaked,
            mismatch: None,
        }
    }

    /// For an I/O that was ended by a revocation with this result.
    pub(super) fn revoked(result: Result) -> Self {
        Self::new(result, result.is_err())
    }

    /// For an I/O whose MRs are all idle already. Puts them back.
    pub(super) fn from_idle(mrs: MrChain) -> Self {
        let mut status = Self::new(Ok(()), false);
        mrs.iter().for_each(|mr| status.check_integrity(mr));
        status
    }

    /// Turns a success into a failure if the idle `mr` failed a check, or its status cannot be
    /// read.
    #[inline(always)]
    fn check_integrity(&mut self, mr: &Mr) {
        match self.result.and_then(|()| mr.mismatch()) {
            Ok(None) => {}
            Ok(mismatch) => (self.result, self.mismatch) = (Err(EILSEQ), mismatch),
            Err(error) => self.result = Err(error),
        }
    }

    #[inline(always)]
    pub(crate) fn into_result<M>(self, memory: M) -> Result<M, Failed<M>> {
        if self.result.is_ok() && !self.leaked {
            return Ok(memory);
        }
        Err(self.into_failed(memory))
    }

    #[cold]
    pub(crate) fn into_failed<M>(self, memory: M) -> Failed<M> {
        let memory = ManuallyDrop::new(memory);
        Failed {
            error: self.result.err().unwrap_or(EIO),
            memory: (!self.leaked).then(|| ManuallyDrop::into_inner(memory)),
            mismatch: self.mismatch,
        }
    }
}

/// Unmaps the MRs and puts them back. If `wc` is a failure, destroys those that are still bound,
/// because their state in the device is unknown.
///
/// # Safety
///
/// - `wc` must be the completion of the last work request that names the MRs.
/// - If it is a success, each key must be invalid, or have no remote access and make `defer` true.
/// - If it is a failure, the caller must be able to sleep.
#[inline(always)]
pub(crate) unsafe fn end_io(
    mut mrs: MrChain,
    wc: &WorkCompletion,
    defer: impl Fn(&Mr) -> bool,
) -> IoStatus {
    if let Err(error) = wc.status() {
        // SAFETY: The last work request that names the MRs has completed, and the caller can sleep.
        return unsafe { end_failed_io(mrs, error) };
    }
    let mut status = IoStatus::new(Ok(()), false);
    while let Some(mut mr) = mrs.pop() {
        // An MR is idle already if the peer has invalidated its key.
        if !mr.is_idle() {
            // SAFETY: The last work request has succeeded, and so have those before it. The key is
            // invalid unless `defer` is true, and then it has no remote access.
            status.leaked |= unsafe { mr.complete(defer(&mr), None) }.is_err();
        }
        status.check_integrity(&mr);
        mr.put();
    }
    status
}

/// Puts back the idle MRs of an I/O that has failed with `error`, and destroys the others. Sleeps.
///
/// # Safety
///
/// No work request that names the MRs can still run, or be posted later.
#[cold]
pub(crate) unsafe fn end_failed_io(mut mrs: MrChain, error: Error) -> IoStatus {
    let mut status = IoStatus::new(Err(error), false);
    while let Some(mr) = mrs.pop() {
        if mr.is_idle() {
            mr.put();
        } else {
            // SAFETY: No work request that names the MR can still run, or be posted later.
            status.leaked |= unsafe { mr.destroy() }.is_err();
        }
    }
    status
}

/// [`end_io`] for the work requests of [`MrChain::push_rdma_wrs`].
///
/// # Safety
///
/// `wc` must be their completion. If it is a failure, the caller must be able to sleep.
#[inline]
pub(crate) unsafe fn end_rdma(mrs: MrChain, wc: &WorkCompletion) -> IoStatus {
    // As in `rdma_rw`, the key of an integrity MR is deferred too: the device has finished its
    // checks when the read or write completes.
    // SAFETY: A key with remote access is that of an iWARP sink, which its read has invalidated.
    unsafe { end_io(mrs, wc, |mr| !mr.permissions().is_remote()) }
}
