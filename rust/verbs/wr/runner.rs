// SPDX-License-Identifier: GPL-2.0

//! Chains that a ULP posts and waits for on our behalf.

use super::SendWr;
use crate::{bindings, sys::read_once::ReadOnce};
use kernel::prelude::*;

type RunChain = unsafe extern "C" fn(
    *mut c_void,
    *mut bindings::ib_send_wr,
    *mut bindings::ib_send_wr,
) -> c_int;

/// The way of a ULP in C to run work requests on a QP that it has lent.
pub(crate) struct UlpPoster {
    run: RunChain,
    context: ReadOnce<*mut c_void>,
}

impl UlpPoster {
    /// # Safety
    ///
    /// Inside the gate of the lent queue, any thread may call `run(context, first, last)`. That
    /// returns only once none of those requests can still run, with 0 only if all succeeded.
    pub(crate) unsafe fn new(run: RunChain, context: *mut c_void) -> Self {
        let context = ReadOnce::new(context);
        Self { run, context }
    }

    /// # Safety
    ///
    /// Called inside the gate of the lent queue. What `chain` names is valid.
    pub(crate) unsafe fn run(&self, chain: &mut [SendWr]) -> Result {
        let first = SendWr::link(chain, None);
        let mut last = first;
        // SAFETY: The links were just made, and lead to requests of `chain`.
        while let Some(next) = unsafe { last.as_ref() }.map(|request| request.next) {
            if next.is_null() {
                // SAFETY: By the contracts of this function and of `new`.
                let errno = unsafe { (self.run)(self.context.get(), first, last) };
                return (errno == 0).then_some(()).ok_or(EIO);
            }
            last = next;
        }
        Ok(())
    }
}
