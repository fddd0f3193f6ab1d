// SPDX-License-Identifier: GPL-2.0

//! An FMR pool as a tree object: making it, mapping, and its shrinker.

mod release;

use super::state::{Claim, FmrPoolState};
use crate::{
    mr::fmr::{
        builder::FmrBuilder,
        mr::{AsyncOps, FmrMr, FmrMrOwner, FmrShared, OpResult},
        request::MapRequest,
        RawFmrLease,
    },
    object::{Handle, Kind, Node, NodeBuilder, Resource},
    sys::{
        active_ref::ActiveGuard,
        reclaim::{self, Budget},
        shrinker::{Shrink, Shrinker},
        work::{DelayedWork, Workqueue},
    },
    verbs::kinds,
};
use kernel::{
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_condvar, new_mutex, new_spinlock_irq, Arc, CondVar, Mutex, SpinLockIrq,
    },
};

pub(super) type OnFlush = Arc<dyn Fn() + Send + Sync>;

#[derive(Clone, Copy)]
pub(super) struct Sizing {
    pub(super) size: u32,
    pub(super) min: u32,
    pub(super) watermark: u32,
    pub(super) max_age_msecs: u32,
    pub(super) cache: bool,
    /// A key outlives its release. Otherwise there is no cache, and no slot is ever dirty.
    pub(super) lazy: bool,
}

#[pin_data]
pub(crate) struct FmrPoolInner {
    node: Arc<Node>,
    shared: Arc<FmrShared>,
    sizing: Sizing,
    #[pin]
    state: SpinLockIrq<FmrPoolState>,
    #[pin]
    batch_ended: CondVar,
    /// Held while the teardown destroys the MRs.
    #[pin]
    releasing: Mutex<()>,
    #[pin]
    shrinker: Mutex<Option<Shrinker<Self>>>,
    /// How many windows the shrinker has asked for.
    unwanted: Atomic<usize>,
    flushes: Atomic<u64>,
    flush_work: DelayedWork,
    /// Runs the ULP's callback, which must not hold up the age limit.
    callback_work: DelayedWork,
}

impl FmrPoolInner {
    pub(super) fn create(
        fmr: FmrBuilder<'_>,
        sizing: Sizing,
        on_flush: Option<OnFlush>,
    ) -> Result<Handle<Self>> {
        let (shared, queue) = fmr.into_shared()?;
        reclaim::check_mem_available(shared.bytes(sizing.min as usize))?;
        let state = FmrPoolState::new(sizing.size, sizing.watermark, sizing.cache)?;
        let shared = &shared;
        let init = |node| {
            try_pin_init!(FmrPoolInner {
                node,
                shared: shared.clone(),
                sizing,
                state <- new_spinlock_irq!(state, "ibal::FmrPool::ledger"),
                batch_ended <- new_condvar!(),
                releasing <- new_mutex!((), "ibal::FmrPool::releasing"),
                shrinker <- new_mutex!(None, "ibal::FmrPool::shrinker"),
                unwanted: Atomic::new(0),
                flushes: Atomic::new(0),
                flush_work: DelayedWork::new(Workqueue::Upkeep)?,
                callback_work: DelayedWork::on(shared.domain.node().owner().threads().callbacks())?,
            })
        };
        let place = NodeBuilder::under(shared.domain.node()).using(queue.node());
        place.create(init, |pool| {
            pool.fill()?;
            pool.shared.start_work(&pool.node)?;
            pool.flush_work
                .start(pool, FmrPoolInner::flush_in_background)?;
            if let Some(callback) = on_flush {
                pool.callback_work
                    .start(&(pool.node.clone(), callback), |(node, flushed)| {
                        node.callback(&**flushed)
                    })?;
            }
            let shrinker = Shrinker::register(c"ibal-fmr", pool.clone())?;
            *pool.shrinker.lock() = Some(shrinker);
            Ok(())
        })
    }

    /// Makes the reserve of a new pool.
    fn fill(&self) -> Result {
        let budget = Budget::new(self.shared.bytes(self.sizing.min as usize));
        for _ in 0..self.sizing.min {
            budget.check()?;
            // SAFETY: The window joins the ledger, which `release` empties.
            let mr = unsafe { FmrMr::new(&self.shared) }?;
            let index = self.state.lock().reserve().ok_or(EINVAL)?;
            self.state.lock().put_back(index, Some(mr));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn map(self: &Arc<Self>, request: MapRequest<'_>) -> Result<RawFmrLease> {
        match self.look_up(request)? {
            Some(grant) => Ok(grant),
            None => self.miss(request),
        }
    }

    /// Any context. `done` is called just if this succeeds, and on a hit before it returns.
    #[inline]
    pub(crate) fn map_async(
        self: &Arc<Self>,
        request: MapRequest<'_>,
        done: impl FnOnce(Result<RawFmrLease>) + Send + 'static,
    ) -> Result {
        if let Some(grant) = self.look_up(request)? {
            done(Ok(grant));
            return Ok(());
        }
        let (mut mr, guard) = self.prepare_miss(request)?;
        mr.op.set_callback(|outcome| done(RawFmrLease::of(outcome)));
        self.start(mr, guard);
        Ok(())
    }

    #[inline(always)]
    fn look_up(&self, request: MapRequest<'_>) -> Result<Option<RawFmrLease>> {
        let mut state = self.state.lock();
        if state.closed {
            return Err(ENODEV);
        }
        Ok(state.hit(request))
    }

    #[inline(never)]
    fn miss(self: &Arc<Self>, request: MapRequest<'_>) -> Result<RawFmrLease> {
        self.node.may_wait()?;
        let _guard = self.node.enter()?;
        let mut mr = self.claim_for(request, true)?;
        // The window keeps the outcome.
        let _ = mr.run();
        RawFmrLease::of(&self.put_back(mr))
    }

    #[inline(never)]
    fn prepare_miss(
        self: &Arc<Self>,
        request: MapRequest<'_>,
    ) -> Result<(KBox<FmrMr>, ActiveGuard<'_>)> {
        let (_guard, guard) = (self.node.enter()?, self.shared.ops.enter()?);
        Ok((self.claim_for(request, false)?, guard))
    }

    #[inline(never)]
    fn start(self: &Arc<Self>, mr: KBox<FmrMr>, guard: ActiveGuard<'_>) {
        AsyncOps::start(mr, self.clone(), guard);
    }

    /// Takes a window, and gives it the goal of mapping `request`. Called inside the gate.
    fn claim_for(
        self: &Arc<Self>,
        request: MapRequest<'_>,
        can_sleep: bool,
    ) -> Result<KBox<FmrMr>> {
        self.shared.check(request)?;
        self.state.lock().misses += 1;
        let (index, mut mr) = self.claim(can_sleep)?;
        (mr.op.slot, mr.op.busy) = (index, true);
        mr.op.hash = request.hash();
        // The key of a dirty window dies even if the mapping fails.
        mr.want_unmap();
        mr.outcome = mr.want_map(request);
        Ok(mr)
    }

    /// Takes a clean window, or makes one, or else has a dirty one's key killed.
    fn claim(self: &Arc<Self>, can_sleep: bool) -> Result<(u32, KBox<FmrMr>)> {
        let mut cannot_grow = None;
        loop {
            let mut state = self.state.lock();
            let claim = state.claim(cannot_grow.is_none());
            if matches!(claim, Claim::AfterFlush) && !can_sleep {
                let mut mr = state.take_dirty().ok_or(EAGAIN)?;
                state.busy += 1;
                mr.op.batch = Some(self.begin_batch(&mut state));
                return Ok((mr.op.slot, mr));
            }
            drop(state);
            match claim {
                Claim::Slot(index, Some(mr)) => return Ok((index, mr)),
                // SAFETY: The window joins the ledger, which `release` empties.
                Claim::Slot(index, None) => match unsafe { self.grow(can_sleep) } {
                    Ok(mr) => return Ok((index, mr)),
                    Err(error) => {
                        self.state.lock().unclaim(index, None);
                        cannot_grow = Some(error);
                    }
                },
                Claim::AfterFlush => self.flush_and_wait(),
                Claim::Nothing => return Err(cannot_grow.unwrap_or(EAGAIN)),
                Claim::Closed => return Err(ENODEV),
            }
        }
    }

    /// Makes the window of a claimed slot, if memory can stand more of them above the reserve.
    ///
    /// # Safety
    ///
    /// As for [`FmrMr::new`].
    unsafe fn grow(&self, can_sleep: bool) -> Result<KBox<FmrMr>> {
        let others = self.state.lock().allocated() - 1;
        let above = others.saturating_sub(self.sizing.min as usize);
        reclaim::check_mem_growth(self.shared.bytes(above))?;
        match can_sleep {
            // SAFETY: The caller keeps the domain for the window.
            true => unsafe { FmrMr::new(&self.shared) },
            // SAFETY: The caller keeps the domain for the window, and so for its later MR.
            false => unsafe { FmrMr::without_mr(&self.shared, GFP_ATOMIC) },
        }
    }

    /// The lock is gone when this returns, which a guard in a loop's condition would not be.
    fn with_state<R>(&self, action: impl FnOnce(&mut FmrPoolState) -> R) -> R {
        action(&mut self.state.lock())
    }
}

impl FmrMrOwner for FmrPoolInner {
    fn put_back(&self, mr: KBox<FmrMr>) -> OpResult {
        let (index, outcome) = (mr.op.slot, mr.outcome);
        let mut state = self.state.lock();
        if let Some(mapping) = mr.mapping() {
            return Ok(state.publish(mr, mapping));
        }
        if mr.op.busy && outcome.is_ok() {
            // Its batch has ended before it was free for whoever got `EAGAIN`.
            self.callback_work.schedule();
        }
        state.busy -= usize::from(mr.op.busy);
        state.put_back(index, Some(mr));
        if outcome == Err(ENOMEM) && state.dirty() != 0 {
            // The next try can then do without a new MR.
            self.flush_work.schedule();
        }
        state.check_leaked(index).and(outcome).map(|()| None)
    }

    fn leave_batch(&self, batch: u64) {
        if self.with_state(|state| state.batches.leave(batch)) {
            self.batch_ended.notify_all();
            self.callback_work.schedule();
            if self.unwanted.load(Relaxed) != 0 {
                self.flush_work.schedule();
            }
        }
    }
}

impl Shrink for FmrPoolInner {
    fn count(&self) -> usize {
        let state = self.state.lock();
        let kept = state.busy.max(self.sizing.min as usize);
        // A dirty window within the reserve still has pages to let go of.
        let spare = state.allocated().saturating_sub(kept).max(state.dirty());
        spare.saturating_sub(self.unwanted.load(Relaxed))
    }

    fn scan(&self, count: usize) -> usize {
        let count = count.min(self.count());
        if count != 0 {
            self.unwanted.add(count, Relaxed);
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
        // The gate would also count the flusher, which is no use by the ULP.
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
        self.shared.queue.run_lent();
        self.shared.ops.close(|| self.destroy_mrs());
        // Last, so that no key waits for `flushed`.
        self.callback_work.stop();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizing = self.sizing;
        write!(f, " min={} size={}", sizing.min, sizing.size)?;
        write!(f, " watermark={}", sizing.watermark)?;
        write!(f, " max_age_ms={}", sizing.max_age_msecs)?;
        write!(f, " cache={}", u8::from(sizing.cache))?;
        write!(f, " lazy={}", u8::from(sizing.lazy))?;
        self.shared.describe(f)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let figures = self.with_state(|state| {
            [
                ("allocated", state.allocated() as u64),
                ("out", state.busy as u64),
                ("dirty", state.dirty() as u64),
                ("hits", state.hits),
                ("misses", state.misses),
            ]
        });
        for (name, value) in &figures {
            report(name, *value);
        }
        report("flushes", self.flushes.load(Relaxed));
        self.shared.report(report);
    }
}
