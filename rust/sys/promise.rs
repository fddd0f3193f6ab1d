// SPDX-License-Identifier: GPL-2.0

//! One value on its way from a callback to a task that sleeps for it.

use super::{
    completion::{msecs, Completion, Timeout},
    context,
};
use kernel::{
    prelude::*,
    sync::{Arc, LockClassKey, SpinLockIrq},
    time::Delta,
};

#[pin_data]
struct Shared<T> {
    #[pin]
    value: SpinLockIrq<Option<T>>,
    #[pin]
    settled: Completion,
}

/// Generic code is compiled into each ULP, which would give the one class a name in each of them.
/// lockdep rejects that.
#[inline(never)]
fn lock_class() -> (&'static CStr, Pin<&'static LockClassKey>) {
    (c"ibal::Pending", kernel::static_lock_class!())
}

/// The end of a [`Pending`] that moves into a callback. It may be dropped in any context but NMI.
pub struct Promise<T>(Arc<Shared<T>>);

/// A value that a callback is yet to give, for code that would rather sleep than be called back.
///
/// ```ignore
/// let (promise, arrival) = Pending::new()?;
/// queue.recv(buffer, |received, buffer| promise.keep(received.map(|_| buffer)))?;
/// let message = arrival.wait(None)??;
/// ```
#[must_use]
pub struct Pending<T>(Arc<Shared<T>>);

impl<T: Unpin> Promise<T> {
    /// Hands `value` over, or drops it if nobody waits any more. Any context.
    pub fn keep(self, value: T) {
        *self.0.value.lock() = Some(value);
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        self.0.settled.complete();
    }
}

impl<T: Unpin> Pending<T> {
    /// Makes both ends. Sleeps.
    pub fn new() -> Result<(Promise<T>, Self)> {
        let (name, class) = lock_class();
        let shared = pin_init!(Shared {
            value <- SpinLockIrq::new(None, name, class),
            settled <- Completion::new(),
        });
        let shared = Arc::pin_init(shared, GFP_KERNEL)?;
        Ok((Promise(shared.clone()), Self(shared)))
    }

    /// Sleeps for the value. Giving up does not end the operation, which keeps its memory.
    ///
    /// Fails with `ETIMEDOUT`, `EINTR` on a fatal signal, or `ECANCELED` if the promise was dropped.
    /// A callback must not wait for another of the same CQ or agent, since those never overlap.
    pub fn wait(self, timeout: Option<Delta>) -> Result<T> {
        context::may_wait()?;
        let mut timeout = Timeout::new(timeout.map(msecs));
        self.0.settled.wait_killable(&mut timeout)?;
        self.0.value.lock().take().ok_or(ECANCELED)
    }
}
