// SPDX-License-Identifier: GPL-2.0

//! FMR pools: release is lazy, and keys die in batches.
//!
//! The common pool engine hands out interchangeable entries, and grows in the background. Here
//! most idle entries are still mapped and are found by their pages, so the pool has its own ledger.

pub(crate) mod builder;
mod ledger;

pub(crate) use ledger::Grant;

use super::{
    pages::FmrPages,
    window::{Request, Setup, Window},
    FmrMapping,
};
use crate::{
    object::{impl_destroy, Handle, Kind, Node, Resource},
    sys::{
        memory::AnyVec,
        reclaim,
        shrinker::{Shrink, Shrinker},
        work::{Job, Run},
    },
    verbs::kinds,
};
use core::ops::Deref;
use kernel::{
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex, SpinLockIrq,
    },
};
use ledger::{Claim, Due, Ledger};

#[derive(Clone, Copy)]
struct Sizing {
    size: u32,
    min: u32,
    watermark: u32,
    max_age_msecs: u32,
    cache: bool,
}

/// Has room for every slot.
type Batch = AnyVec<(u32, KBox<Window>)>;

#[pin_data]
pub(crate) struct FmrPoolInner {
    node: Arc<Node>,
    setup: Arc<Setup>,
    sizing: Sizing,
    #[pin]
    ledger: SpinLockIrq<Ledger>,
    /// Held for all of a flush, so that the next one also waits for this one's keys.
    #[pin]
    batch: Mutex<Batch>,
    #[pin]
    shrinker: Mutex<Option<Shrinker<Self>>>,
    /// How many windows the shrinker has asked for.
    unwanted: Atomic<usize>,
    flushes: Atomic<u64>,
    flusher: Job,
    /// Runs the ULP's callback, which must not hold up the age limit.
    herald: Job,
}

impl FmrPoolInner {
    #[inline]
    pub(crate) fn map(&self, request: Request<'_>) -> Result<Grant> {
        let hit = {
            let mut ledger = self.ledger.lock();
            if ledger.closed {
                return Err(ENODEV);
            }
            ledger.hit(request)
        };
        hit.map_or_else(|| self.miss(request), Ok)
    }

    #[inline(never)]
    fn miss(&self, request: Request<'_>) -> Result<Grant> {
        let _pass = self.node.enter()?;
        self.setup.check(request)?;
        self.ledger.lock().misses += 1;
        let (index, mut window) = self.claim()?;
        match window.map(request) {
            Ok(mapping) => Ok(self.ledger.lock().publish(index, window, request, mapping)),
            Err(error) => {
                self.ledger.lock().unclaim(index, Some(window));
                Err(error)
            }
        }
    }

    /// Takes a clean window, or makes one, or flushes for one. Called inside the gate.
    fn claim(&self) -> Result<(u32, KBox<Window>)> {
        let mut cannot_grow = None;
        loop {
            let claim = self.ledger.lock().claim(cannot_grow.is_none());
            match claim {
                Claim::Slot(index, Some(window)) => return Ok((index, window)),
                // SAFETY: The window joins the ledger within the gate, and `release` empties that.
                Claim::Slot(index, None) => match unsafe { self.grow() } {
                    Ok(window) => return Ok((index, window)),
                    Err(error) => {
                        self.ledger.lock().unclaim(index, None);
                        cannot_grow = Some(error);
                    }
                },
                Claim::AfterFlush => self.flush_dirty(&mut self.batch.lock()),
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
    unsafe fn grow(&self) -> Result<KBox<Window>> {
        let others = self.ledger.lock().allocated() - 1;
        let above = others.saturating_sub(self.sizing.min as usize);
        reclaim::afford_more(self.setup.bytes(above))?;
        // SAFETY: The contracts are the same.
        unsafe { Window::new(&self.setup) }
    }

    /// Any context. Fails with `EINVAL` if no such mapping is leased.
    #[inline]
    pub(crate) fn release_grant(&self, slot: u32, serial: u64) -> Result {
        let due = self.ledger.lock().release(slot, serial)?;
        match due {
            Due::Never => {}
            Due::AtAgeLimit => self.flusher.schedule_in(self.sizing.max_age_msecs),
            Due::Now => self.flusher.schedule(),
        }
        Ok(())
    }

    pub(crate) fn flush(&self) -> Result {
        let _pass = self.node.enter()?;
        self.flush_dirty(&mut self.batch.lock());
        match self.setup.leaked.load(Relaxed) {
            0 => Ok(()),
            _ => Err(ENOTRECOVERABLE),
        }
    }

    /// Called inside the gate.
    fn flush_dirty(&self, batch: &mut Batch) {
        // No slot comes back meanwhile, so this ends however fast others release.
        while let Some(dirty) = self.with_ledger(Ledger::take_dirty) {
            let _ = batch.push_within_capacity(dirty);
        }
        if batch.is_empty() {
            return;
        }
        // A key that survives is counted, which is what `flush` reports.
        let _ = Window::unmap_all(batch, |(_, window)| Some(window));
        while let Some((index, window)) = batch.pop() {
            self.ledger.lock().shelve(index, Some(window));
        }
        self.flushes.add(1, Relaxed);
        self.herald.schedule();
    }

    /// The lock is gone when this returns, which a guard in a loop's condition would not be.
    fn with_ledger<R>(&self, action: impl FnOnce(&mut Ledger) -> R) -> R {
        action(&mut self.ledger.lock())
    }
}

impl Run for FmrPoolInner {
    fn run(&self) {
        let Ok(_pass) = self.node.enter() else {
            return;
        };
        let mut batch = self.batch.lock();
        self.ledger.lock().due = Due::Never;
        self.flush_dirty(&mut batch);
        let min = self.sizing.min as usize;
        for _ in 0..self.unwanted.xchg(0, Relaxed) {
            let Some((index, window)) = self.with_ledger(|ledger| ledger.take_surplus(min)) else {
                return;
            };
            drop(window);
            self.ledger.lock().shelve(index, None);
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
        self.herald.stop();
    }

    fn release(&self) {
        for index in 0..self.sizing.size {
            drop(self.with_ledger(|ledger| ledger.take_window(index)));
        }
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizing = self.sizing;
        write!(f, " min={} size={}", sizing.min, sizing.size)?;
        write!(f, " watermark={}", sizing.watermark)?;
        write!(f, " max_age_ms={}", sizing.max_age_msecs)?;
        write!(f, " cache={}", u8::from(sizing.cache))?;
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

/// FMRs whose keys are killed lazily, in batches, and that can be found again by their pages.
///
/// **A released key still works**, until the dirty watermark or the age limit is reached, the pool
/// runs out or is torn down, or [`FmrPool::flush`] is called. The pool keeps the pages that long.
#[derive(Clone)]
pub struct FmrPool(pub(crate) Handle<FmrPoolInner>);

impl_destroy!(FmrPool);

impl FmrPool {
    /// Maps `pages` at `address`, or with a cache shares the mapping that they have there. Sleeps.
    ///
    /// Fails like [`Fmr::map`](crate::Fmr::map), or with `EAGAIN` while every FMR is leased.
    #[inline]
    pub fn map(&self, pages: &FmrPages, address: u64) -> Result<FmrLease> {
        self.lease(Request::owned(pages, address))
    }

    /// Like [`FmrPool::map`], for the DMA addresses of pages.
    ///
    /// # Safety
    ///
    /// As for [`Fmr::map_addresses`](crate::Fmr::map_addresses). The key outlives the lease.
    #[inline]
    pub unsafe fn map_addresses(&self, pages: &[u64], address: u64) -> Result<FmrLease> {
        // SAFETY: By this function's contract.
        self.lease(unsafe { Request::raw(pages, address) })
    }

    #[inline]
    fn lease(&self, request: Request<'_>) -> Result<FmrLease> {
        let grant = self.0.map(request)?;
        let pool = self.0.clone();
        Ok(FmrLease { pool, grant })
    }

    /// Kills every key that has no lease left. Sleeps.
    ///
    /// Fails with `ENODEV`, or with `ENOTRECOVERABLE` if any key of the pool could never be killed.
    pub fn flush(&self) -> Result {
        self.0.flush()
    }
}

/// One use of a pool's mapping. It holds the pool, and may be dropped in any context but NMI.
pub struct FmrLease {
    pool: Handle<FmrPoolInner>,
    grant: Grant,
}

impl Deref for FmrLease {
    type Target = FmrMapping;

    #[inline]
    fn deref(&self) -> &FmrMapping {
        &self.grant.mapping
    }
}

impl Drop for FmrLease {
    #[inline]
    fn drop(&mut self) {
        // The grant is this pool's, and is released only here.
        let _ = self.pool.release_grant(self.grant.slot, self.grant.serial);
    }
}
