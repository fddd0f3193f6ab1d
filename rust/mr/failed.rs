// SPDX-License-Identifier: GPL-2.0

//! [`Failed`]: the error of an operation that took ownership of memory, and returns it.

use crate::verbs::Mismatch;
use kernel::{fmt, prelude::*};

/// An operation on mapped memory that was started, and did not succeed.
///
/// # Examples
///
/// The peer refuses a read with a bad key. That ends the connection, and the buffer comes back:
///
/// ```
/// # let (pool, queue, timeout) = (mr_pool(rig)?, loopback(rig)?, limit());
/// let (address, rkey) = (0, 0xdead00);
/// let sink = pool.get(1)?.map(Buffer::new(512)?, Access::ReadInto)?;
/// let (promise, read) = Pending::new()?;
/// queue.read_into(sink, Remote { address, rkey }, |data| promise.keep(data))?;
///
/// let failed = read.wait(timeout)?.err().ok_or(EINVAL)?;
/// assert_eq!(failed.memory.map(|buffer| buffer.len()), Some(512));
/// ```
#[non_exhaustive]
pub struct Failed<M> {
    /// The cause. `ECANCELED` means that the queue had failed or was torn down.
    pub error: Error,
    /// The memory, which no device can access any more.
    ///
    /// It is `None` in two cases. If the device failed to deregister its MRs, the memory is leaked.
    /// After `EDEADLK`, it is dropped in the background once its keys are revoked.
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
