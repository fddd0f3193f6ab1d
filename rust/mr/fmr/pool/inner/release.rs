// SPDX-License-Identifier: GPL-2.0

//! Revoking a pool's keys: on release, on a flush, and at the pool's teardown.
//!
//! A release fails with `EINVAL`, and changes nothing, if the pool has no such lease. Otherwise:
//!
//! - In a lazy pool it only marks the FMR as dirty, and schedules the flush work.
//! - In another pool it invalidates the key, as a batch of one that a flush also waits for.
//! - Once the teardown has closed [`AsyncOps`], it cannot post. The MR is deregistered instead, by
//!   the release or by the teardown, and the release reports how that went. One that neither waits
//!   nor has a callback then does nothing, and does not check the lease.

use super::FmrPoolInner;
use crate::mr::{
    fmr::{
        mr::{AsyncOps, FmrMr, FmrMrOwner, OpCallback, OpResult},
        pool::state::{FlushSchedule, FmrPoolState},
        FmrLeaseId,
    },
    reg_qp::RegBatch,
};
use kernel::{prelude::*, sync::Arc};

impl FmrPoolInner {
    /// Sleeps until the key is revoked, unless the pool is lazy. After `EDEADLK` the key is revoked
    /// in the background.
    #[inline]
    pub(crate) fn release_sync(self: &Arc<Self>, id: FmrLeaseId) -> Result {
        if self.attr.lazy {
            return self.release_lazy(id);
        }
        self.release_and_wait(id)
    }

    /// Any context. `done` is called if and only if this succeeds, and before it returns if there
    /// is nothing to wait for.
    #[inline]
    pub(crate) fn release_async(
        self: &Arc<Self>,
        id: FmrLeaseId,
        done: impl FnOnce(Result) + Send + 'static,
    ) -> Result {
        if self.attr.lazy {
            return self.release_lazy(id).map(|()| done(Ok(())));
        }
        let done = |result: &OpResult| done(result.map(drop));
        self.start_release(id, Some(&mut Some(done)))
    }

    /// Any context. The key is revoked in the background.
    #[inline]
    pub(crate) fn release_nowait(self: &Arc<Self>, id: FmrLeaseId) -> Result {
        if self.attr.lazy {
            return self.release_lazy(id);
        }
        self.start_release(id, None)
    }

    #[inline(always)]
    fn release_lazy(&self, id: FmrLeaseId) -> Result {
        let schedule = self.state.lock().release(id, self.attr.watermark)?;
        match schedule {
            FlushSchedule::None => {}
            FlushSchedule::AtAgeLimit => self.flush_work.schedule_in(self.attr.max_age_msecs),
            FlushSchedule::Now => self.flush_work.schedule(),
        }
        Ok(())
    }

    #[inline(never)]
    fn release_and_wait(self: &Arc<Self>, id: FmrLeaseId) -> Result {
        if let Err(error) = self.node.check_may_wait() {
            return self.start_release(id, None).and(Err(error));
        }
        let Ok(_guard) = self.shared.ops.enter() else {
            let _releasing = self.releasing.lock();
            let mut mr = self.state.lock().take_leased(id, true)?;
            mr.result = mr.dereg();
            return self.put_back(mr).map(drop);
        };
        let (mut mr, batch) = self.prepare_release(id, false)?;
        let result = mr.run();
        let _ = self.put_back(mr);
        self.leave_batch(batch);
        result
    }

    #[inline(never)]
    fn start_release(
        self: &Arc<Self>,
        id: FmrLeaseId,
        done: Option<&mut dyn OpCallback>,
    ) -> Result {
        if let Ok(guard) = self.shared.ops.enter() {
            // An FMR with a callback comes back only in a callback thread. It stays busy, because a
            // map from an earlier callback could deadlock if it waited for it.
            let (mut mr, batch) = self.prepare_release(id, done.is_some())?;
            mr.op.batch = Some(batch);
            if let Some(done) = done {
                done.attach(&mut mr);
            }
            AsyncOps::start(mr, self.clone(), guard, None);
            return Ok(());
        }
        // The teardown deregisters the MR anyway, so only a callback needs more.
        let Some(done) = done else {
            return Ok(());
        };
        let mut state = self.state.lock();
        let mut mr = state.take_leased(id, true)?;
        if state.released {
            state.put_back(mr);
            let result = state.check_leaked(id.slot);
            drop(state);
            done.call(result.map(|()| None));
        } else {
            done.attach(&mut mr);
            // The lock keeps `dereg_mrs` from returning.
            self.shared.ops.unmap_late(mr, self.clone());
        }
        Ok(())
    }

    /// Takes a leased FMR, and prepares its unmap. Also returns the batch that it has joined.
    fn prepare_release(&self, id: FmrLeaseId, busy: bool) -> Result<(KBox<FmrMr>, u64)> {
        let mut state = self.state.lock();
        let mut mr = state.take_leased(id, busy)?;
        mr.prepare_unmap();
        Ok((mr, state.batches.begin_flush()))
    }

    pub(crate) fn flush(self: &Arc<Self>) -> Result {
        self.node.check_may_wait()?;
        let result = self.node.enter().map(|_active| self.flush_and_wait());
        self.shared.check_leaks().and(result)
    }

    /// Also waits for invalidations that others have started. Called with an active reference.
    pub(super) fn flush_and_wait(self: &Arc<Self>) {
        self.start_flush();
        let end = self.state.lock().batches.end();
        self.shared.reg_qp.run_lent();
        loop {
            let state = self.state.lock();
            if state.batches.oldest >= end {
                return;
            }
            self.shared.reg_qp.wait(&self.batch_ended, state);
        }
    }

    /// Submits the invalidations of all dirty FMRs. Called with an active reference.
    fn start_flush(self: &Arc<Self>) {
        // The flush is itself a member, so that the batch cannot end while FMRs are joining it.
        let batch = match &mut *self.state.lock() {
            state if state.dirty() == 0 => return,
            state => state.batches.begin_flush(),
        };
        let next = |state: &mut FmrPoolState| {
            let guard = self.shared.ops.enter().ok()?;
            let mut mr = state.take_dirty(false)?;
            mr.op.batch = Some(state.batches.join(batch));
            Some((mr, guard))
        };
        let mut requests = RegBatch::new();
        // No FMR comes back before `submit_all`, so this ends however fast other tasks release.
        while let Some((mut mr, guard)) = self.with_state(next) {
            mr.prepare_unmap();
            AsyncOps::start(mr, self.clone(), guard, Some(&mut requests));
        }
        self.shared.reg_qp.submit_all(requests);
        self.leave_batch(batch);
    }

    /// The function of `flush_work`. It waits neither for completions nor for a lent queue's `run`,
    /// so `leave_batch` schedules it again if the shrinker wants FMRs that are not clean yet.
    pub(super) fn run_flush_work(self: &Arc<Self>) {
        let Ok(_active) = self.node.enter() else {
            return;
        };
        self.state.lock().scheduled = FlushSchedule::None;
        self.start_flush();
        while let Some(mr) = self.with_state(|state| state.take_to_free(self.attr.min as usize)) {
            drop(mr);
        }
    }

    /// Deregisters the MR of every FMR that is in its slot, for the teardown.
    pub(super) fn dereg_mrs(&self) {
        let _releasing = self.releasing.lock();
        for index in 0..self.attr.size {
            let Some(mut reg) = self.with_state(|state| state.take_reg(index)) else {
                continue;
            };
            // SAFETY: No work request names the MR: an FMR is out of its slot while one does.
            if unsafe { reg.dereg(&self.shared.leaked) }.is_err() {
                self.state.lock().set_leaked(index);
            }
        }
        self.state.lock().released = true;
    }
}
