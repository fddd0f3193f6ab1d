// SPDX-License-Identifier: GPL-2.0

//! Gets that wait: asleep, or with a callback. Entries are handed to the waiter itself, so no
//! wake-up is lost or stolen.

use super::{queue::Request, EntryBatch, FreeList, Pool, PoolOps, Waiter};
use crate::sys::{callback::Callback, completion::Timeout, context};
use kernel::{prelude::*, sync::Arc};
use pin_init::stack_pin_init;

impl<S: PoolOps> Request<S> {
    /// What came of a request that has left the queue. Not under the pool's lock.
    fn outcome(self) -> Option<Result<EntryBatch<S>>> {
        Some(self.answer?.map(EntryBatch))
    }
}

impl<S: PoolOps> Waiter<S> {
    /// Gets `count` entries from `free_list`, or else queues for them and returns `None`. Any context.
    ///
    /// `callback` then runs once, on a thread of its own, when [`Waiter::collect`] has the entries or an
    /// error. It must not stop the pool. It is dropped unless this returns `None`.
    /// A waiter with a request that was neither collected nor cancelled gives `EBUSY`.
    pub(crate) fn get_or_call(
        self: Pin<&Self>,
        free_list: &Arc<FreeList<S>>,
        count: usize,
        callback: Callback,
    ) -> Result<Option<EntryBatch<S>>> {
        self.get_or_join(free_list, count, Some(callback))
    }

    fn get_or_join(
        self: Pin<&Self>,
        free_list: &Arc<FreeList<S>>,
        count: usize,
        callback: Option<Callback>,
    ) -> Result<Option<EntryBatch<S>>> {
        if count == 0 || !Arc::ptr_eq(&self.pool, free_list.pool()) {
            return Err(EINVAL);
        }
        let mut state = self.pool.state.lock();
        // SAFETY: It is the queue of our pool.
        if unsafe { state.queue.request(&self) }.is_some() {
            return Err(EBUSY);
        }
        if let Some(taken) = state.request(free_list, count)? {
            return Ok(Some(EntryBatch(taken)));
        }
        let request = Request {
            free_list: free_list.clone(),
            count,
            callback,
            answer: None,
        };
        // SAFETY: It is the queue of our pool, and we have no request.
        unsafe { state.queue.join(self, request) };
        state.serve();
        Ok(None)
    }

    /// Takes the answer, if there is one yet. A callback that has not started then never runs.
    pub(crate) fn collect(&self) -> Option<Result<EntryBatch<S>>> {
        let mut state = self.pool.state.lock();
        // SAFETY: It is the queue of our pool.
        unsafe { state.queue.request(self) }?.answer.as_ref()?;
        // SAFETY: As above.
        let request = unsafe { state.queue.leave(self) };
        drop(state);
        request?.outcome()
    }

    /// Withdraws the request, and puts back any entries that it was given. Any context.
    ///
    /// Returns whether that kept a callback from running. If not, one may still be running: see
    /// [`Waiter::flush`].
    pub(crate) fn cancel(&self) -> bool {
        let mut state = self.pool.state.lock();
        // SAFETY: It is the queue of our pool.
        let Some(request) = (unsafe { state.queue.leave(self) }) else {
            return false;
        };
        state.serve();
        drop(state);
        let prevented = request.callback.is_some();
        drop(request.outcome());
        prevented
    }

    /// Waits for this waiter's callback, if that is running. Sleeps; not from the callback.
    pub(crate) fn flush(&self) {
        let mut state = self.pool.state.lock();
        while self.calling.as_ref().is_some_and(|calling| calling.get()) {
            self.pool.called.wait(&mut state);
        }
    }
}

impl<S: PoolOps> FreeList<S> {
    /// Gets `count` entries, sleeping until all are there, for `timeout_msecs` if that is given.
    ///
    /// Fails with `ETIMEDOUT`, with `EINTR` on a fatal signal, with `ENODEV` once closed, or with
    /// the error of `still_wanted`, which is asked before sleeping and after [`Pool::interrupt`].
    pub(crate) fn get_wait(
        self: &Arc<Self>,
        count: usize,
        timeout_msecs: Option<u32>,
        still_wanted: impl Fn() -> Result,
    ) -> Result<EntryBatch<S>> {
        context::may_wait()?;
        if let Some(batch) = self.get_cached(count) {
            return Ok(batch);
        }
        stack_pin_init!(let waiter = Waiter::sleeping(self.pool().clone()));
        let waiter = waiter.into_ref();
        if let Some(batch) = waiter.get_or_join(self, count, None)? {
            return Ok(batch);
        }
        let mut timeout = Timeout::new(timeout_msecs);
        loop {
            still_wanted()?;
            let woken = waiter.event.wait_killable(&mut timeout);
            if let Some(outcome) = waiter.collect() {
                return outcome;
            }
            woken?;
        }
    }
}

impl<S: PoolOps> Pool<S> {
    /// Makes each sleeping get ask its `still_wanted` again. Any context.
    pub(crate) fn interrupt(&self) {
        self.state.lock().queue.rouse();
    }

    /// The herald's job.
    pub(super) fn run_callbacks(&self) {
        self.state.lock().expire_retry(self);
        loop {
            let mut state = self.state.lock();
            let Some((callback, calling)) = state.queue.pop_due() else {
                return;
            };
            // This one may sleep, so the others get another thread.
            if state.queue.has_due() {
                self.callback_work.schedule();
            }
            drop(state);
            callback.call();
            let _ledger = self.state.lock();
            calling.set(false);
            self.called.notify_all();
        }
    }
}
