// SPDX-License-Identifier: GPL-2.0

//! A one-shot channel from a callback to a sleeping task.
//!
//! [`Pending::new`] creates both ends. The callback calls [`Promise::keep`], and the task
//! [`Pending::wait`]. Dropping the promise wakes the task, with or without a value.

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
struct PromiseInner<T> {
    #[pin]
    value: SpinLockIrq<Option<T>>,
    #[pin]
    done: Completion,
}

/// Not generic and not inlined: otherwise each ULP would have its own copy of the class's name, and
/// lockdep rejects one key with several name pointers.
#[inline(never)]
fn lock_class() -> (&'static CStr, Pin<&'static LockClassKey>) {
    (c"ibal::Pending", kernel::static_lock_class!())
}

/// The sending end of a [`Pending`], for a callback. It may be dropped in any context but NMI.
pub struct Promise<T>(Arc<PromiseInner<T>>);

/// A value that a callback will supply, for code that prefers to sleep until then.
///
/// ```ignore
/// let (promise, arrival) = Pending::new()?;
/// queue.recv(buffer, |received, buffer| promise.keep(received.map(|_| buffer)))?;
/// let message = arrival.wait(None)??;
/// ```
#[must_use]
pub struct Pending<T>(Arc<PromiseInner<T>>);

impl<T: Unpin> Promise<T> {
    /// Sends `value`, or drops it if the [`Pending`] is gone. Any context.
    pub fn keep(self, value: T) {
        *self.0.value.lock() = Some(value);
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        self.0.done.complete();
    }
}

impl<T: Unpin> Pending<T> {
    /// Creates both ends. Sleeps.
    pub fn new() -> Result<(Promise<T>, Self)> {
        let (name, class) = lock_class();
        let inner = pin_init!(PromiseInner {
            value <- SpinLockIrq::new(None, name, class),
            done <- Completion::new(),
        });
        let inner = Arc::pin_init(inner, GFP_KERNEL)?;
        Ok((Promise(inner.clone()), Self(inner)))
    }

    /// Waits for the value. A failed wait does not cancel the operation, which keeps its memory.
    ///
    /// Fails with `ETIMEDOUT`, `EINTR` on a fatal signal, or `ECANCELED` if the promise was
    /// dropped. A callback must not wait for another of the same CQ or agent: they run in sequence.
    pub fn wait(self, timeout: Option<Delta>) -> Result<T> {
        context::may_wait()?;
        let mut timeout = Timeout::new(timeout.map(msecs));
        self.0.done.wait_killable(&mut timeout)?;
        self.0.value.lock().take().ok_or(ECANCELED)
    }
}
