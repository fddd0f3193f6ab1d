// SPDX-License-Identifier: GPL-2.0

//! FMR pools. A release kills the key at once, or in a lazy pool with the next batch.
//!
//! The common pool engine hands out interchangeable entries, and grows in the background. Here
//! idle entries may still be mapped and are found by their pages, so the pool has its own ledger.

pub(crate) mod api;
mod batches;
pub(crate) mod builder;
mod ledger;
mod release;

use super::{
    async_ops::{AsyncOps, Outcome, WindowOwner},
    setup::{Request, Setup},
    window::Window,
    Grant,
};
use crate::{
    object::{Kind, Node, Resource},
    sys::{
        active_ref::ActiveGuard,
        reclaim,
        shrinker::{Shrink, Shrinker},
        work::DelayedWork,
    },
    verbs::kinds,
};
use kernel::{
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, CondVar, Mutex, SpinLockIrq,
    },
};
use ledger::{Claim, Ledger};

#[derive(Clone, Copy)]
struct Sizing {
    size: u32,
    min: u32,
    watermark: u32,
    max_age_msecs: u32,
    cache: bool,
    /// A key outlives its release. Otherwise there is no cache, and no slot is ever dirty.
    lazy: bool,
}

#[pin_data]
pub(crate) struct FmrPoolInner {
    node: Arc<Node>,
    setup: Arc<Setup>,
    sizing: Sizing,
    #[pin]
    ledger: SpinLockIrq<Ledger>,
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
    flusher: DelayedWork,
    /// Runs the ULP's callback, which must not hold up the age limit.
    herald: DelayedWork,
}

impl FmrPoolInner {
    #[inline]
    pub(crate) fn map(self: &Arc<Self>, request: Request<'_>) -> Result<Grant> {
        match self.look_up(request)? {
            Some(grant) => Ok(grant),
            None => self.miss(request),
        }
    }

    /// Any context. `done` is called just if this succeeds, and on a hit before it returns.
    #[inline]
    pub(crate) fn map_async(
        self: &Arc<Self>,
        request: Request<'_>,
        done: impl FnOnce(Result<Grant>) + Send + 'static,
    ) -> Result {
        if let Some(grant) = self.look_up(request)? {
            done(Ok(grant));
            return Ok(());
        }
        let (mut window, guard) = self.prepare_miss(request)?;
        window.op.set_callback(|outcome| done(Grant::of(outcome)));
        self.start(window, guard);
        Ok(())
    }

    #[inline(always)]
    fn look_up(&self, request: Request<'_>) -> Result<Option<Grant>> {
        let mut ledger = self.ledger.lock();
        if ledger.closed {
            return Err(ENODEV);
        }
        Ok(ledger.hit(request))
    }

    #[inline(never)]
    fn miss(self: &Arc<Self>, request: Request<'_>) -> Result<Grant> {
        self.node.may_wait()?;
        let _guard = self.node.enter()?;
        let mut window = self.claim_for(request, true)?;
        // The window keeps the outcome.
        let _ = window.run();
        Grant::of(&self.put_back(window))
    }

    #[inline(never)]
    fn prepare_miss(
        self: &Arc<Self>,
        request: Request<'_>,
    ) -> Result<(KBox<Window>, ActiveGuard<'_>)> {
        let (_guard, guard) = (self.node.enter()?, self.setup.ops.enter()?);
        Ok((self.claim_for(request, false)?, guard))
    }

    #[inline(never)]
    fn start(self: &Arc<Self>, window: KBox<Window>, guard: ActiveGuard<'_>) {
        AsyncOps::start(window, self.clone(), guard);
    }

    /// Takes a window, and gives it the goal of mapping `request`. Called inside the gate.
    fn claim_for(self: &Arc<Self>, request: Request<'_>, can_sleep: bool) -> Result<KBox<Window>> {
        self.setup.check(request)?;
        self.ledger.lock().misses += 1;
        let (index, mut window) = self.claim(can_sleep)?;
        (window.op.slot, window.op.busy) = (index, true);
        window.op.hash = request.hash();
        // The key of a dirty window dies even if the mapping fails.
        window.want_unmap();
        window.outcome = window.want_map(request);
        Ok(window)
    }

    /// Takes a clean window, or makes one, or else has a dirty one's key killed.
    fn claim(self: &Arc<Self>, can_sleep: bool) -> Result<(u32, KBox<Window>)> {
        let mut cannot_grow = None;
        loop {
            let mut ledger = self.ledger.lock();
            let claim = ledger.claim(cannot_grow.is_none());
            if matches!(claim, Claim::AfterFlush) && !can_sleep {
                let mut window = ledger.take_dirty().ok_or(EAGAIN)?;
                ledger.busy += 1;
                window.op.batch = Some(self.begin_batch(&mut ledger));
                return Ok((window.op.slot, window));
            }
            drop(ledger);
            match claim {
                Claim::Slot(index, Some(window)) => return Ok((index, window)),
                // SAFETY: The window joins the ledger, which `release` empties.
                Claim::Slot(index, None) => match unsafe { self.grow(can_sleep) } {
                    Ok(window) => return Ok((index, window)),
                    Err(error) => {
                        self.ledger.lock().unclaim(index, None);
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
    /// As for [`Window::new`].
    unsafe fn grow(&self, can_sleep: bool) -> Result<KBox<Window>> {
        let others = self.ledger.lock().allocated() - 1;
        let above = others.saturating_sub(self.sizing.min as usize);
        reclaim::check_mem_growth(self.setup.bytes(above))?;
        match can_sleep {
            // SAFETY: The caller keeps the domain for the window.
            true => unsafe { Window::new(&self.setup) },
            // SAFETY: The caller keeps the domain for the window, and so for its later MR.
            false => unsafe { Window::without_mr(&self.setup, GFP_ATOMIC) },
        }
    }

    /// The lock is gone when this returns, which a guard in a loop's condition would not be.
    fn with_ledger<R>(&self, action: impl FnOnce(&mut Ledger) -> R) -> R {
        action(&mut self.ledger.lock())
    }
}

impl WindowOwner for FmrPoolInner {
    fn put_back(&self, window: KBox<Window>) -> Outcome {
        let (index, hash, outcome) = (window.op.slot, window.op.hash, window.outcome);
        let mut ledger = self.ledger.lock();
        if let Some(mapping) = window.mapping() {
            return Ok(Some(ledger.publish(index, window, hash, mapping)));
        }
        if window.op.busy && outcome.is_ok() {
            // Its batch has ended before it was free for whoever got `EAGAIN`.
            self.herald.schedule();
        }
        ledger.busy -= usize::from(window.op.busy);
        ledger.shelve(index, Some(window));
        if outcome == Err(ENOMEM) && ledger.dirty() != 0 {
            // The next try can then do without a new MR.
            self.flusher.schedule();
        }
        ledger.check_leaked(index).and(outcome).map(|()| None)
    }

    fn leave_batch(&self, batch: u64) {
        if self.with_ledger(|ledger| ledger.batches.leave(batch)) {
            self.batch_ended.notify_all();
            self.herald.schedule();
            if self.unwanted.load(Relaxed) != 0 {
                self.flusher.schedule();
            }
        }
    }
}

impl Shrink for FmrPoolInner {
    fn count(&self) -> usize {
        let ledger = self.ledger.lock();
        let kept = ledger.busy.max(self.sizing.min as usize);
        // A dirty window within the reserve still has pages to let go of.
        let spare = ledger.allocated().saturating_sub(kept).max(ledger.dirty());
        spare.saturating_sub(self.unwanted.load(Relaxed))
    }

    fn scan(&self, count: usize) -> usize {
        let count = count.min(self.count());
        if count != 0 {
            self.unwanted.add(count, Relaxed);
            self.flusher.schedule();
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
        let mut ledger = self.ledger.lock();
        // The gate would also count the flusher, which is no use by the ULP.
        ledger.closed = ledger.busy == 0;
        ledger.closed
    }

    fn refuse(&self) {
        self.ledger.lock().closed = true;
    }

    fn stop(&self) {
        let shrinker = self.shrinker.lock().take();
        drop(shrinker);
        self.flusher.stop();
    }

    fn release(&self) {
        self.setup.queue.run_lent();
        self.setup.ops.close(|| self.destroy_mrs());
        // Last, so that no key waits for `flushed`.
        self.herald.stop();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizing = self.sizing;
        write!(f, " min={} size={}", sizing.min, sizing.size)?;
        write!(f, " watermark={}", sizing.watermark)?;
        write!(f, " max_age_ms={}", sizing.max_age_msecs)?;
        write!(f, " cache={}", u8::from(sizing.cache))?;
        write!(f, " lazy={}", u8::from(sizing.lazy))?;
        self.setup.describe(f)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let figures = self.with_ledger(|ledger| {
            [
                ("allocated", ledger.allocated() as u64),
                ("out", ledger.busy as u64),
                ("dirty", ledger.dirty() as u64),
                ("hits", ledger.hits),
                ("misses", ledger.misses),
            ]
        });
        for (name, value) in &figures {
            report(name, *value);
        }
        report("flushes", self.flushes.load(Relaxed));
        self.setup.report(report);
    }
}
