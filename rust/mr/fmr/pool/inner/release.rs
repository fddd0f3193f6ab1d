// SPDX-License-Identifier: GPL-2.0

//! How a pool's keys die: with their release, with a flush, or with the pool.

use super::FmrPoolInner;
use crate::mr::{
    fmr::{
        mr::{AsyncOps, FmrMr, FmrMrOwner, OpState},
        pool::state::{Due, FmrPoolState},
    },
    reg_qp::RegBatch,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// The releases fail with `EINVAL`, and change nothing, if no such mapping is leased.
impl FmrPoolInner {
    /// Sleeps until the key is dead, unless the pool is lazy. After `EDEADLK` it dies in the
    /// background.
    #[inline]
    pub(crate) fn release_grant(self: &Arc<Self>, slot: u32, serial: u64) -> Result {
        match self.sizing.lazy {
            true => self.release_lazily(slot, serial),
            false => self.release_and_wait(slot, serial),
        }
    }

    /// Any context. `done` is called just if this succeeds, and before it returns if there is
    /// nothing to wait for.
    #[inline]
    pub(crate) fn release_async(
        self: &Arc<Self>,
        slot: u32,
        serial: u64,
        done: impl FnOnce(Result) + Send + 'static,
    ) -> Result {
        if self.sizing.lazy {
            return self.release_lazily(slot, serial).map(|()| done(Ok(())));
        }
        let mut done = Some(done);
        let mut attach = |op: &mut OpState| {
            if let Some(done) = done.take() {
                op.set_callback(|outcome| done(outcome.map(drop)));
            }
        };
        let ended = self.start_release(slot, serial, Some(&mut attach))?;
        if let (Some(outcome), Some(done)) = (ended, done) {
            done(outcome);
        }
        Ok(())
    }

    /// Any context. The key dies in the background.
    #[inline]
    pub(crate) fn drop_grant(self: &Arc<Self>, slot: u32, serial: u64) -> Result {
        match self.sizing.lazy {
            true => self.release_lazily(slot, serial),
            false => self.start_release(slot, serial, None).map(drop),
        }
    }

    #[inline(always)]
    fn release_lazily(&self, slot: u32, serial: u64) -> Result {
        let due = self.state.lock().release(slot, serial)?;
        match due {
            Due::Never => {}
            Due::AtAgeLimit => self.flush_work.schedule_in(self.sizing.max_age_msecs),
            Due::Now => self.flush_work.schedule(),
        }
        Ok(())
    }

    #[inline(never)]
    fn release_and_wait(self: &Arc<Self>, slot: u32, serial: u64) -> Result {
        if let Err(error) = self.node.may_wait() {
            return self.drop_grant(slot, serial).and(Err(error));
        }
        let Ok(_guard) = self.shared.ops.enter() else {
            let _releasing = self.releasing.lock();
            let mut mr = self.with_state(|state| state.take_leased(slot, serial))?;
            mr.outcome = mr.retire();
            return self.put_back(mr).map(drop);
        };
        let (mut mr, batch) = self.begin_release(slot, serial, false)?;
        let outcome = mr.run();
        let _ = self.put_back(mr);
        self.leave_batch(batch);
        outcome
    }

    /// Returns the outcome if the pool is gone, and otherwise lets `attach` set a callback.
    #[inline(never)]
    fn start_release(
        self: &Arc<Self>,
        slot: u32,
        serial: u64,
        attach: Option<&mut dyn FnMut(&mut OpState)>,
    ) -> Result<Option<Result>> {
        if let Ok(guard) = self.shared.ops.enter() {
            let (mut mr, batch) = self.begin_release(slot, serial, attach.is_some())?;
            mr.op.batch = Some(batch);
            if let Some(attach) = attach {
                attach(&mut mr.op);
            }
            self.start(mr, guard);
            return Ok(None);
        }
        // The teardown is destroying the MRs, or has.
        let Some(attach) = attach else {
            return Ok(None);
        };
        let mut state = self.state.lock();
        let mut mr = state.take_leased(slot, serial)?;
        if state.released {
            state.unclaim(slot, Some(mr));
            return Ok(Some(state.check_leaked(slot)));
        }
        attach(&mut mr.op);
        self.shared.ops.unmap_late(mr, self.clone());
        Ok(None)
    }

    /// A map that finds no FMR waits for those that are not `busy`. One that is to be called back
    /// stays so, since the map may come from the callback before it.
    fn begin_release(&self, slot: u32, serial: u64, busy: bool) -> Result<(KBox<FmrMr>, u64)> {
        let mut state = self.state.lock();
        let mut mr = state.take_leased(slot, serial)?;
        state.busy -= usize::from(!busy);
        mr.op.busy = busy;
        mr.want_unmap();
        Ok((mr, self.begin_batch(&mut state)))
    }

    pub(super) fn begin_batch(&self, state: &mut FmrPoolState) -> u64 {
        self.flushes.add(1, Relaxed);
        state.batches.join()
    }

    pub(crate) fn flush(self: &Arc<Self>) -> Result {
        self.node.may_wait()?;
        let flushed = self.node.enter().map(|_guard| self.flush_and_wait());
        self.shared.check_leaks().and(flushed)
    }

    /// Also waits for the keys that others have begun to kill. Called inside the gate.
    pub(super) fn flush_and_wait(self: &Arc<Self>) {
        self.start_flush();
        let newest = self.with_state(|state| state.batches.newest());
        self.shared.queue.run_lent();
        let mut state = self.state.lock();
        while !state.batches.has_ended(newest) {
            self.batch_ended.wait(&mut state);
        }
    }

    /// Submits the invalidations of the dirty slots. Called inside the gate.
    fn start_flush(self: &Arc<Self>) {
        let begin =
            |state: &mut FmrPoolState| (state.dirty() != 0).then(|| self.begin_batch(state));
        let Some(batch) = self.with_state(begin) else {
            return;
        };
        let next = |state: &mut FmrPoolState| {
            let guard = self.shared.ops.enter().ok()?;
            let mut mr = state.take_dirty()?;
            mr.op.batch = Some(state.batches.join_same(batch));
            Some((mr, guard))
        };
        let mut requests = RegBatch::new();
        // These slots do not come back meanwhile, so this ends however fast others release.
        while let Some((mr, guard)) = self.with_state(next) {
            AsyncOps::start_unmap(mr, self.clone(), guard, &mut requests);
        }
        self.shared.queue.submit_all(requests);
        self.leave_batch(batch);
    }

    /// Frees what the shrinker has asked for. The end of a batch brings this back for the rest.
    fn free_unwanted(&self) {
        let next = |state: &mut FmrPoolState| {
            if self.unwanted.load(Relaxed) == 0 {
                return None;
            }
            let mr = state.take_surplus(self.sizing.min as usize);
            if mr.is_some() {
                self.unwanted.fetch_sub(1, Relaxed);
            } else if state.batches.is_idle() || state.allocated() <= self.sizing.min as usize {
                self.unwanted.store(0, Relaxed);
            }
            mr
        };
        while let Some(mr) = self.with_state(next) {
            drop(mr);
        }
    }

    pub(super) fn destroy_mrs(&self) {
        let _releasing = self.releasing.lock();
        for index in 0..self.sizing.size {
            let Some(mut reg) = self.with_state(|state| state.take_reg(index)) else {
                continue;
            };
            // SAFETY: An MR that is in its slot has no request queued.
            if unsafe { reg.dereg(&self.shared.leaked) }.is_err() {
                self.state.lock().set_leaked(index);
            }
        }
        self.state.lock().released = true;
    }

    /// It only submits requests, so it waits neither for the device nor for a lent queue's `run`.
    pub(super) fn flush_in_background(pool: &Arc<Self>) {
        let Ok(_guard) = pool.node.enter() else {
            return;
        };
        pool.state.lock().due = Due::Never;
        pool.start_flush();
        pool.free_unwanted();
    }
}
