// SPDX-License-Identifier: GPL-2.0

//! Who is running. The addresses only tell tasks and work items apart.

use super::{cpu, log::log_err};
use crate::bindings;
use kernel::{prelude::*, task::might_sleep};

#[inline]
pub(crate) fn task() -> usize {
    cpu::current_task().addr()
}

/// The work item that the caller runs, or 0.
pub(crate) fn work() -> usize {
    // SAFETY: It only reads the current task's state.
    unsafe { bindings::current_work() }.addr()
}

/// Fails with `EDEADLK` in a hard or soft interrupt, such as a handler of a softirq CQ.
pub(crate) fn may_wait() -> Result {
    // SAFETY: It only reads the preemption count.
    if !unsafe { bindings::ibal_helper_in_task() } {
        return Err(log_err!(EDEADLK, "an interrupt cannot wait"));
    }
    might_sleep();
    Ok(())
}
