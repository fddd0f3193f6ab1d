// SPDX-License-Identifier: GPL-2.0

//! Gets that wait: asleep, or with a callback. Entries are handed to the waiter itself, so no
//! wake-up is lost or stolen.

use super::{queue::Request, Batch, Pool, Shelf, Stock, Waiter};
use crate::sys::{callback::Callback, context, event::Patience};
use kernel::{prelude::*, sync::Arc};
use pin_init::stack_pin_init;

impl<S: Stock> Request<S> {
    /// What came of a request that has left the queue. Not under the pool's lock.
    fn outcome(self) -> Option<Result<Batch<S>>> {
        Some(self.answer?.map(Batch))
    }
}

impl<S: Stock> Waiter<S> {
    /// Gets `count` entries from `shelf`, or else queues for them and returns `None`. Any context.
    ///
    /// `callback` then runs once, on a thread of its own, when [`Waiter::collect`] has the entries or an
    /// error. It must not stop the pool. It is dropped unless this returns `None`.
    /// A waiter with a request that was neither collected nor cancelled gives `EBUSY`.
    pub(crate) fn get_or_call(
        self: Pin<&Self>,
        shelf: &Arc<Shelf<S>>,
        count: usize,
        callback: Callback,
    ) -> Result<Option<Batch<S>>> {
        self.get_or_join(shelf, count, Some(callback))
    }

    fn get_or_join(
        self: Pin<&Self>,
        shelf: &Arc<Shelf<S>>,
        count: usize,
        callback: Option<Callback>,
    ) -> Result<Option<Batch<S>>> {
        if count == 0 || !Arc::ptr_eq(&self.pool, shelf.pool()) {
            return Err(EINVAL);
        }
        let mut ledger = self.pool.ledger.lock();
        // SAFETY: It is the queue of our pool.
        if unsafe { ledger.queue.request(&self) }.is_some() {
            return Err(EBUSY);
        }
        if let Some(taken) = ledger.request(shelf, count)? {
            return Ok(Some(Batch(taken)));
        }
        let request = Request {
            shelf: shelf.clone(),
            count,
            callback,
            answer: None,
        };
        // SAFETY: It is the queue of our pool, and we have no request.
        unsafe { ledger.queue.join(self, request) };
        ledger.serve();
        Ok(None)
    }

    /// Takes the answer, if there is one yet. A callback that has not started then never runs.
    pub(crate) fn collect(&self) -> Option<Result<Batch<S>>> {
        let mut ledger = self.pool.ledger.lock();
        // SAFETY: It is the queue of our pool.
        unsafe { ledger.queue.request(self) }?.answer.as_ref()?;
        // SAFETY: As above.
        let request = unsafe { ledger.queue.leave(self) };
        drop(ledger);
        request?.outcome()
    }

    /// Withdraws the request, and puts back any entries that it was given. Any context.
    ///
    /// Returns whether that kept a callback from running. If not, one may still be running: see
    /// [`Waiter::flush`].
    pub(crate) fn cancel(&self) -> bool {
        let mut ledger = self.pool.ledger.lock();
        // SAFETY: It is the queue of our pool.
        let Some(request) = (unsafe { ledger.queue.leave(self) }) else {
            return false;
        };
        ledger.serve();
        drop(ledger);
        let prevented = request.callback.is_some();
        drop(request.outcome());
        prevented
    }

    /// Waits for this waiter's callback, if that is running. Sleeps; not from the callback.
    pub(crate) fn flush(&self) {
        let mut ledger = self.pool.ledger.lock();
        while self.calling.as_ref().is_some_and(|calling| calling.get()) {
            self.pool.called.wait(&mut ledger);
        }
    }
}

impl<S: Stock> Shelf<S> {
    /// Gets `count` entries, sleeping until all are there, for `timeout_msecs` if that is given.
    ///
    /// Fails with `ETIMEDOUT`, with `EINTR` on a fatal signal, with `ENODEV` once closed, or with
    /// the error of `still_wanted`, which is asked before sleeping and after [`Pool::interrupt`].
    pub(crate) fn get_wait(
        self: &Arc<Self>,
        count: usize,
        timeout_msecs: Option<u32>,
        still_wanted: impl Fn() -> Result,
    ) -> Result<Batch<S>> {
        context::may_wait()?;
        if let Some(batch) = self.get_cached(count) {
            return Ok(batch);
        }
        stack_pin_init!(let waiter = Waiter::sleeping(self.pool().clone()));
        let waiter = waiter.into_ref();
        if let Some(batch) = waiter.get_or_join(self, count, None)? {
            return Ok(batch);
        }
        let mut patience = Patience::new(timeout_msecs);
        loop {
            still_wanted()?;
            let woken = waiter.event.wait_killable(&mut patience);
            if let Some(outcome) = waiter.collect() {
                return outcome;
            }
            woken?;
        }
    }
}

impl<S: Stock> Pool<S> {
    /// Makes each sleeping get ask its `still_wanted` again. Any context.
    pub(crate) fn interrupt(&self) {
        self.ledger.lock().queue.rouse();
    }

    /// The herald's job.
    pub(super) fn run_callbacks(&self) {
        self.ledger.lock().expire_retry(self);
        loop {
            let mut ledger = self.ledger.lock();
            let Some((callback, calling)) = ledger.queue.pop_due() else {
                return;
            };
            // This one may sleep, so the others get another thread.
            if ledger.queue.has_due() {
                self.herald.schedule();
            }
            drop(ledger);
            callback.call();
            let _ledger = self.ledger.lock();
            calling.set(false);
            self.called.notify_all();
        }
    }
}
