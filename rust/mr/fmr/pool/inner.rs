// SPDX-License-Identifier: GPL-2.0

//! The tree object behind an FMR pool: creation, mapping, the shrinker and the teardown.
//!
//! A cache hit takes only the `state` lock. A miss takes an active reference, moves an FMR out of
//! its slot, maps it without the lock, and puts it back. [`release`] has the other direction.

mod release;

use super::state::FmrPoolState;
use crate::{
    mr::fmr::{
        builder::FmrBuilder,
        mr::{AsyncOps, FmrMr, FmrMrOwner, FmrShared, OpCallback, OpResult},
        request::MapRequest,
        RawFmrLease,
    },
    object::{Handle, Kind, Node, NodeBuilder, Resource},
    sys::{reclaim, DelayedWork, MemBudget, Shrink, Shrinker, Workqueue},
    verbs::kinds,
};
use kernel::{
    fmt,
    prelude::*,
    sync::{new_condvar, new_mutex, new_spinlock_irq, Arc, CondVar, Mutex, SpinLockIrq},
};

pub(super) type FlushCallback = Arc<dyn Fn() + Send + Sync>;

/// A pool's settings, checked and with the defaults filled in.
#[derive(Clone, Copy)]
pub(super) struct FmrPoolAttr {
    pub(super) size: u32,
    pub(super) min: u32,
    pub(super) watermark: u32,
    pub(super) max_age_msecs: u32,
    pub(super) cache: bool,
    /// A key stays valid after its release. Otherwise there is no cache, and no FMR is ever dirty.
    pub(super) lazy: bool,
}

#[pin_data]
pub(crate) struct FmrPoolInner {
    node: Arc<Node>,
    shared: Arc<FmrShared>,
    attr: FmrPoolAttr,
    #[pin]
    state: SpinLockIrq<FmrPoolState>,
    #[pin]
    batch_ended: CondVar,
    /// Held while the teardown deregisters the MRs, so that a release can wait for that.
    #[pin]
    releasing: Mutex<()>,
    #[pin]
    shrinker: Mutex<Option<Shrinker<Self>>>,
    flush_work: DelayedWork,
    /// Calls the ULP's `flushed`, apart from `flush_work` so that it cannot delay a flush.
    callback_work: DelayedWork,
}

impl FmrPoolInner {
    pub(super) fn create(
        fmr: FmrBuilder<'_>,
        attr: FmrPoolAttr,
        on_flush: Option<FlushCallback>,
    ) -> Result<Handle<Self>> {
        let (shared, reg_qp) = fmr.into_shared()?;
        reclaim::check_mem_available(shared.bytes(attr.min as usize))?;
        let state = FmrPoolState::new(attr.size)?;
        let shared = &shared;
        let init = |node| {
            try_pin_init!(FmrPoolInner {
                node,
                shared: shared.clone(),
                attr,
                state <- new_spinlock_irq!(state, "ibal::FmrPool::state"),
                batch_ended <- new_condvar!(),
                releasing <- new_mutex!((), "ibal::FmrPool::releasing"),
                shrinker <- new_mutex!(None, "ibal::FmrPool::shrinker"),
                flush_work: DelayedWork::new(Workqueue::Upkeep)?,
                callback_work: DelayedWork::on(shared.domain.node().owner().threads().callbacks())?,
            })
        };
        let builder = NodeBuilder::under(shared.domain.node()).using(reg_qp.node());
        builder.create(init, |pool| {
            pool.alloc_min()?;
            pool.shared.start_work(&pool.node)?;
            pool.flush_work.start(pool, Self::run_flush_work)?;
            if let Some(flushed) = on_flush {
                let (work, target) = (&pool.callback_work, (pool.node.clone(), flushed));
                work.start(&target, |(node, flushed)| node.run_callback(&**flushed))?;
            }
            let shrinker = Shrinker::register(c"ibal-fmr", pool.clone())?;
            *pool.shrinker.lock() = Some(shrinker);
            Ok(())
        })
    }

    /// Allocates the first `min` FMRs.
    fn alloc_min(&self) -> Result {
        let budget = MemBudget::new(self.shared.bytes(self.attr.min as usize));
        for _ in 0..self.attr.min {
            budget.check()?;
            let index = self.state.lock().reserve().ok_or(EINVAL)?;
            let mr = self.alloc(index, true)?;
            self.state.lock().put_back(mr);
        }
        Ok(())
    }

    /// Allocates the FMR of a reserved slot, or else frees the slot.
    ///
    /// Called with an active reference, or while the pool is created.
    fn alloc(&self, index: u32, can_sleep: bool) -> Result<KBox<FmrMr>> {
        let others = self.state.lock().allocated() - 1;
        let above_min = others.saturating_sub(self.attr.min as usize);
        let mut mr = reclaim::check_mem_growth(self.shared.bytes(above_min))
            // SAFETY: The pool is released before its domain. `Resource::release` waits for the
            // FMR's operations, and then deregisters its MR.
            .and_then(|()| unsafe { FmrMr::new(&self.shared, can_sleep) })
            .inspect_err(|_| self.state.lock().unreserve(index))?;
        mr.op.slot = index;
        mr.op.busy = true;
        Ok(mr)
    }

    #[inline]
    pub(crate) fn map(self: &Arc<Self>, request: MapRequest<'_>) -> Result<RawFmrLease> {
        match self.lookup(request)? {
            Some(lease) => Ok(lease),
            None => self.miss(request),
        }
    }

    /// Any context. `done` is called if and only if this succeeds, and on a hit before it returns.
    #[inline]
    pub(crate) fn map_async(
        self: &Arc<Self>,
        request: MapRequest<'_>,
        done: impl FnOnce(Result<RawFmrLease>) + Send + 'static,
    ) -> Result {
        if let Some(lease) = self.lookup(request)? {
            done(Ok(lease));
            return Ok(());
        }
        let done = |result: &OpResult| done(RawFmrLease::from_result(result));
        self.miss_async(request, &mut Some(done))
    }

    #[inline(always)]
    fn lookup(&self, request: MapRequest<'_>) -> Result<Option<RawFmrLease>> {
        let mut state = self.state.lock();
        if state.closed {
            return Err(ENODEV);
        }
        Ok(state.lookup(request))
    }

    #[inline(never)]
    fn miss(self: &Arc<Self>, request: MapRequest<'_>) -> Result<RawFmrLease> {
        self.node.check_may_wait()?;
        let _active = self.node.enter()?;
        let mut mr = self.prepare(request, true)?;
        // `put_back` returns the error.
        let _ = mr.run();
        RawFmrLease::from_result(&self.put_back(mr))
    }

    #[inline(never)]
    fn miss_async(self: &Arc<Self>, request: MapRequest<'_>, done: &mut dyn OpCallback) -> Result {
        let (active, guard) = (self.node.enter()?, self.shared.ops.enter()?);
        let mut mr = self.prepare(request, false)?;
        drop(active);
        done.attach(&mut mr);
        AsyncOps::start(mr, self.clone(), guard, None);
        Ok(())
    }

    /// Gets an FMR, and prepares it to map `request`. Called with an active reference.
    fn prepare(self: &Arc<Self>, request: MapRequest<'_>, can_sleep: bool) -> Result<KBox<FmrMr>> {
        self.shared.check(request)?;
        self.state.lock().misses += 1;
        let mut mr = self.get_mr(can_sleep)?;
        mr.op.hash = self.attr.cache.then(|| request.hash());
        // If the FMR is dirty, its old key must be revoked even if the map fails.
        mr.prepare_unmap();
        mr.result = mr.prepare_map(request);
        Ok(mr)
    }

    /// Takes a clean FMR, or else allocates one. Failing that, it flushes the pool and tries again
    /// or, if it cannot sleep, takes a dirty FMR.
    fn get_mr(self: &Arc<Self>, can_sleep: bool) -> Result<KBox<FmrMr>> {
        let mut alloc_error = None;
        loop {
            let mut state = self.state.lock();
            if state.closed {
                return Err(ENODEV);
            }
            if let Some(mr) = state.take_clean(true) {
                return Ok(mr);
            }
            if let Some(index) = alloc_error.is_none().then(|| state.reserve()).flatten() {
                drop(state);
                match self.alloc(index, can_sleep) {
                    Ok(mr) => return Ok(mr),
                    Err(error) => alloc_error = Some(error),
                }
            } else if state.allocated() <= state.busy {
                return Err(alloc_error.unwrap_or(EAGAIN));
            } else if can_sleep {
                drop(state);
                self.flush_and_wait();
            } else {
                let mut mr = state.take_dirty(true).ok_or(EAGAIN)?;
                mr.op.batch = Some(state.batches.begin_flush());
                return Ok(mr);
            }
        }
    }

    /// Calls `action` under the lock. A guard in the condition of a `while let` would be held for
    /// the whole body.
    fn with_state<R>(&self, action: impl FnOnce(&mut FmrPoolState) -> R) -> R {
        action(&mut self.state.lock())
    }
}

impl FmrMrOwner for FmrPoolInner {
    fn put_back(&self, mr: KBox<FmrMr>) -> OpResult {
        let (index, result) = (mr.op.slot, mr.result);
        let mut state = self.state.lock();
        if mr.is_mapped() {
            return Ok(state.publish(mr));
        }
        if mr.op.busy && result.is_ok() {
            // A release with a callback frees its FMR only after its batch has ended. Call
            // `flushed` again for a ULP that got `EAGAIN` in between.
            self.callback_work.schedule();
        }
        state.put_back(mr);
        if result == Err(ENOMEM) && state.dirty() != 0 {
            // Make the dirty FMRs clean, so that the ULP's next try needs no new MR.
            self.flush_work.schedule();
        }
        state.check_leaked(index).and(result).map(|()| None)
    }

    fn leave_batch(&self, batch: u64) {
        if self.with_state(|state| state.batches.leave(batch)) {
            self.batch_ended.notify_all();
            self.callback_work.schedule();
            if self.with_state(|state| state.nr_to_free != 0) {
                self.flush_work.schedule();
            }
        }
    }
}

impl Shrink for FmrPoolInner {
    fn count(&self) -> usize {
        let state = self.state.lock();
        let kept = state.busy.max(self.attr.min as usize);
        // Dirty FMRs count even within `min`, since a flush drops their pages.
        let freeable = state.allocated().saturating_sub(kept).max(state.dirty());
        freeable.saturating_sub(state.nr_to_free)
    }

    fn scan(&self, count: usize) -> usize {
        let count = count.min(self.count());
        if count != 0 {
            self.state.lock().nr_to_free += count;
            self.flush_work.schedule();
        }
        count
    }
}

impl Resource for FmrPoolInner {
    fn kind() -> Kind {
        kinds::FMR_POOL
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn try_close(&self) -> bool {
        let mut state = self.state.lock();
        // Active references would also count the flush work, which must not cause `EBUSY`.
        state.closed = state.busy == 0;
        state.closed
    }

    fn refuse(&self) {
        self.state.lock().closed = true;
    }

    fn stop(&self) {
        let shrinker = self.shrinker.lock().take();
        drop(shrinker);
        self.flush_work.stop();
    }

    fn release(&self) {
        self.shared.close(|| self.dereg_mrs());
        // This waits for `flushed`, which may sleep, so it comes after the keys are revoked.
        self.callback_work.stop();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let attr = self.attr;
        write!(f, " min={} size={}", attr.min, attr.size)?;
        write!(f, " watermark={}", attr.watermark)?;
        write!(f, " max_age_ms={}", attr.max_age_msecs)?;
        write!(f, " cache={}", u8::from(attr.cache))?;
        write!(f, " lazy={}", u8::from(attr.lazy))?;
        self.shared.describe(f)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let state = self.state.lock();
        let counters = [
            ("allocated", state.allocated() as u64),
            ("out", state.busy as u64),
            ("dirty", state.dirty() as u64),
            ("hits", state.hits),
            ("misses", state.misses),
            ("flushes", state.batches.flushes),
        ];
        drop(state);
        for &(name, value) in &counters {
            report(name, value);
        }
        self.shared.counters(report);
    }
}
