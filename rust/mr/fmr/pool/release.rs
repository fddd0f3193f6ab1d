// SPDX-License-Identifier: GPL-2.0

//! How a pool's keys die: with their release, with a flush, or with the pool.

use super::{
    ledger::{Due, Ledger},
    FmrPoolInner,
};
use crate::mr::{
    fmr::{
        async_ops::{AsyncOps, OpState, WindowOwner},
        window::Window,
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
    pub(super) fn drop_grant(self: &Arc<Self>, slot: u32, serial: u64) -> Result {
        match self.sizing.lazy {
            true => self.release_lazily(slot, serial),
            false => self.start_release(slot, serial, None).map(drop),
        }
    }

    #[inline(always)]
    fn release_lazily(&self, slot: u32, serial: u64) -> Result {
        let due = self.ledger.lock().release(slot, serial)?;
        match due {
            Due::Never => {}
            Due::AtAgeLimit => self.flusher.schedule_in(self.sizing.max_age_msecs),
            Due::Now => self.flusher.schedule(),
        }
        Ok(())
    }

    #[inline(never)]
    fn release_and_wait(self: &Arc<Self>, slot: u32, serial: u64) -> Result {
        if let Err(error) = self.node.may_wait() {
            return self.drop_grant(slot, serial).and(Err(error));
        }
        let Ok(_guard) = self.setup.ops.enter() else {
            let _releasing = self.releasing.lock();
            let mut window = self.with_ledger(|ledger| ledger.take_leased(slot, serial))?;
            window.outcome = window.retire();
            return self.put_back(window).map(drop);
        };
        let (mut window, batch) = self.begin_release(slot, serial, false)?;
        let outcome = window.run();
        let _ = self.put_back(window);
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
        if let Ok(guard) = self.setup.ops.enter() {
            let (mut window, batch) = self.begin_release(slot, serial, attach.is_some())?;
            window.op.batch = Some(batch);
            if let Some(attach) = attach {
                attach(&mut window.op);
            }
            self.start(window, guard);
            return Ok(None);
        }
        // The teardown is destroying the MRs, or has.
        let Some(attach) = attach else {
            return Ok(None);
        };
        let mut ledger = self.ledger.lock();
        let mut window = ledger.take_leased(slot, serial)?;
        if ledger.released {
            ledger.unclaim(slot, Some(window));
            return Ok(Some(ledger.check_leaked(slot)));
        }
        attach(&mut window.op);
        self.setup.ops.unmap_late(window, self.clone());
        Ok(None)
    }

    /// A map that finds no FMR waits for those that are not `busy`. One that is to be called back
    /// stays so, since the map may come from the callback before it.
    fn begin_release(&self, slot: u32, serial: u64, busy: bool) -> Result<(KBox<Window>, u64)> {
        let mut ledger = self.ledger.lock();
        let mut window = ledger.take_leased(slot, serial)?;
        ledger.busy -= usize::from(!busy);
        window.op.busy = busy;
        window.want_unmap();
        Ok((window, self.begin_batch(&mut ledger)))
    }

    pub(super) fn begin_batch(&self, ledger: &mut Ledger) -> u64 {
        self.flushes.add(1, Relaxed);
        ledger.batches.join()
    }

    pub(crate) fn flush(self: &Arc<Self>) -> Result {
        self.node.may_wait()?;
        let flushed = self.node.enter().map(|_guard| self.flush_and_wait());
        self.setup.check_leaks().and(flushed)
    }

    /// Also waits for the keys that others have begun to kill. Called inside the gate.
    pub(super) fn flush_and_wait(self: &Arc<Self>) {
        self.start_flush();
        let newest = self.with_ledger(|ledger| ledger.batches.newest());
        self.setup.queue.run_lent();
        let mut ledger = self.ledger.lock();
        while !ledger.batches.has_ended(newest) {
            self.batch_ended.wait(&mut ledger);
        }
    }

    /// Submits the invalidations of the dirty slots. Called inside the gate.
    fn start_flush(self: &Arc<Self>) {
        let begin = |ledger: &mut Ledger| (ledger.dirty() != 0).then(|| self.begin_batch(ledger));
        let Some(batch) = self.with_ledger(begin) else {
            return;
        };
        let next = |ledger: &mut Ledger| {
            let guard = self.setup.ops.enter().ok()?;
            let mut window = ledger.take_dirty()?;
            window.op.batch = Some(ledger.batches.join_same(batch));
            Some((window, guard))
        };
        let mut requests = RegBatch::new();
        // These slots do not come back meanwhile, so this ends however fast others release.
        while let Some((window, guard)) = self.with_ledger(next) {
            AsyncOps::start_unmap(window, self.clone(), guard, &mut requests);
        }
        self.setup.queue.submit_all(requests);
        self.leave_batch(batch);
    }

    /// Frees what the shrinker has asked for. The end of a batch brings this back for the rest.
    fn free_unwanted(&self) {
        let next = |ledger: &mut Ledger| {
            if self.unwanted.load(Relaxed) == 0 {
                return None;
            }
            let window = ledger.take_surplus(self.sizing.min as usize);
            if window.is_some() {
                self.unwanted.fetch_sub(1, Relaxed);
            } else if ledger.batches.is_idle() || ledger.allocated() <= self.sizing.min as usize {
                self.unwanted.store(0, Relaxed);
            }
            window
        };
        while let Some(window) = self.with_ledger(next) {
            drop(window);
        }
    }

    pub(super) fn destroy_mrs(&self) {
        let _releasing = self.releasing.lock();
        for index in 0..self.sizing.size {
            let mr = self.with_ledger(|ledger| ledger.detach_mr(index));
            if mr.is_some_and(|mr| mr.destroy(&self.setup).is_err()) {
                self.ledger.lock().set_leaked(index);
            }
        }
        self.ledger.lock().released = true;
    }

    /// It only submits requests, so it waits neither for the device nor for a lent queue's `run`.
    pub(super) fn flush_in_background(pool: &Arc<Self>) {
        let Ok(_guard) = pool.node.enter() else {
            return;
        };
        pool.ledger.lock().due = Due::Never;
        pool.start_flush();
        pool.free_unwanted();
    }
}
