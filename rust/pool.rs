// SPDX-License-Identifier: GPL-2.0

//! The free-list engine under the MAD and MR pools. It knows nothing of RDMA.
//!
//! A [`Pool`] has one size limit, one spinlock and one wait queue. It contains any number of
//! [`FreeList`]s, each with entries of one class, such as one MR size or one PD. The pool's user
//! implements [`PoolOps`] to allocate and destroy the entries.
//!
//! [`FreeList::get`] returns an [`EntryGuard`], and dropping that puts the entry back. An entry is
//! *out* from the get to the put, and *free* otherwise. [`FreeList::get_wait`] and [`PoolWaiter`]
//! wait for entries. [`resize`] grows and shrinks the pool in the background.
//!
//! # Magazines and the depot
//!
//! As in Bonwick's magazine allocator, a free list keeps its free entries in lockless per-CPU
//! magazines, backed by a depot under the pool's spinlock.
//!
//! Some operations need an exact count: is the list empty, is any entry out, can a waiter be
//! served? They first *disable* the magazines, which moves all free entries to the depot and sends
//! every get and put through the spinlock. The magazines are enabled again after enough locked
//! operations to amortise that, and never while a waiter could use a put.
//!
//! # Reserves
//!
//! A *reserve* is a free list of fixed size, whose entries no other list can use. When it runs out,
//! it borrows from the *shared* lists. A pool has a few shared lists and any number of reserves, so
//! only closing the pool, its statistics and [`Pool::for_each`] visit all reserves.
//!
//! # Invariants
//!
//! - The shared lists have at most `max` entries, including those that are being allocated or
//!   destroyed. The same goes for a reserve and its size.
//! - A get never fails because the free entries are in another CPU's magazine.
//! - An entry keeps its free list and pool allocated, so a put is valid even after the release.
//!
//! # Lock order
//!
//! 1. `Pool::resize_lock`, a mutex.
//! 2. The spinlock of the `object::Node` that owns the pool.
//! 3. `Pool::state`, an IRQ-safe spinlock.

mod entry;
mod free_list;
mod magazine;
mod resize;
mod state;
mod waiter;

pub(crate) use entry::{entry_bytes, EntryBatch, EntryGuard, ENTRY_OVERHEAD};
pub(crate) use waiter::PoolWaiter;

use crate::sys::{
    log_err, reclaim, ClientThreads, DelayedWork, LargeVec, Shrinker, ThreadPool, Workqueue,
};
use kernel::{
    alloc::Flags,
    prelude::*,
    sync::{
        atomic::Relaxed, new_condvar, new_mutex, new_spinlock_irq, Arc, CondVar, Mutex, SpinLockIrq,
    },
    task::might_sleep,
};
use magazine::Magazines;
use state::{FreeListState, PoolPhase, PoolState, Reserves, Stack};

/// The upper limit of `max`. It keeps all sums of entry counts far from overflow.
const MAX_ENTRIES: usize = 1 << 24;

/// Defines the entries of a pool, and how they are allocated and destroyed.
///
/// The implementing type and its associated types may be dropped in any context, so their
/// destructors must not sleep.
pub(crate) trait PoolOps: Send + Sync + Sized + 'static {
    /// The part of an entry that the pool can access even while the entry is out.
    type Item: Send + Sync;
    /// The part of an entry that only its holder can access.
    type Private: Default + Send + Sync;
    /// What the entries of one free list have in common.
    type Class: Send + Sync;

    /// Whether [`PoolOps::alloc`] sleeps only if its flags allow it. If so, a get that finds the
    /// pool empty allocates an entry itself.
    const ALLOCS_ATOMICALLY: bool = false;

    /// Initialises an item for the free list of `class`.
    fn alloc(&self, class: &Self::Class, flags: Flags) -> impl PinInit<Self::Item, Error>;

    /// Adjusts the default private part of an entry whose `item` was just initialised.
    fn init_private(_item: &Self::Item, _private: &mut Self::Private) {}

    /// Frees the hardware resources of `item`. Called once, and may sleep. The entry may be out if
    /// its free list is being released.
    fn destroy(&self, item: &Self::Item, class: &Self::Class);

    /// Whether a free entry of `from` can satisfy a get on `to`. Called under the pool's spinlock,
    /// for the free lists in the order of their indices.
    fn compatibility(&self, _from: &Self::Class, _to: &Self::Class) -> Compatibility {
        Compatibility::No
    }

    /// Converts a free item for [`Compatibility::Convert`], under the pool's spinlock. On failure
    /// the item is destroyed as one of class `from`.
    fn convert(&self, _item: &Self::Item, _from: &Self::Class, _to: &Self::Class) -> Result {
        Ok(())
    }

    /// The threads that run the waiters' callbacks.
    fn callback_threads(&self) -> &'static ThreadPool {
        ClientThreads::shared().callbacks()
    }

    /// The last entry was put after `close_when_idle()` of the free list of `class`, or with `None`
    /// of the pool. Called in any context, without the pool's spinlock.
    fn drained(&self, _class: Option<&Self::Class>) {}
}

/// Whether an entry of one free list can satisfy a get on another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Compatibility {
    /// It cannot. When the pool is at `max`, it may be destroyed to make room for one that can.
    No,
    /// It is borrowed unchanged, and is put back on its own free list.
    AsIs,
    /// It moves to the other free list, through [`PoolOps::convert`].
    Convert,
}

/// The sizing parameters of a pool.
#[derive(Clone, Copy)]
pub(crate) struct PoolLimits {
    /// The pool never shrinks below this many entries. They are allocated on its first free list.
    pub(crate) min: usize,
    /// The most entries that the shared lists have at any time.
    pub(crate) max: usize,
    /// An empty free list grows by a multiple of this.
    pub(crate) grow: usize,
    /// An estimate of the memory that an item owns elsewhere, for rejecting sizes that cannot fit.
    pub(crate) extra_bytes: usize,
    /// Entries above the minimum are freed after about this long unused. With 0, only the shrinker
    /// frees them.
    pub(crate) idle_msecs: u32,
    /// Whether each CPU has a magazine. A pool for a single queue is better off with one for all.
    pub(crate) per_cpu: bool,
}

impl PoolLimits {
    /// Estimates the memory that `count` entries take.
    fn bytes<S: PoolOps>(&self, count: usize) -> usize {
        count.saturating_mul(entry_bytes::<S>().saturating_add(self.extra_bytes))
    }
}

/// The statistics of a pool or a free list. They are exact unless a get or put is running.
#[derive(Clone, Copy, Default)]
pub(crate) struct PoolStats {
    /// Entries that are free or out.
    pub(crate) allocated: usize,
    /// Entries that are out.
    pub(crate) out: usize,
    /// Entries handed out so far. Gets that interrupt each other may count as one.
    pub(crate) gets: u64,
    /// Gets that found too few entries.
    pub(crate) misses: u64,
    /// Entries that their holders discarded.
    pub(crate) discards: u64,
}

impl PoolStats {
    /// Reports each value by name, for `ibal/stats`.
    pub(crate) fn report(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("allocated", self.allocated as u64);
        report("out", self.out as u64);
        report("gets", self.gets);
        report("misses", self.misses);
        report("discards", self.discards);
    }

    fn add_counters(&mut self, other: &Self) {
        self.gets = self.gets.wrapping_add(other.gets);
        self.misses += other.misses;
        self.discards += other.discards;
    }
}

/// The entries of one class in a [`Pool`]. Its methods are in [`free_list`].
///
/// This is the lockless part. The rest is the pool's [`FreeListState`] at `index`.
pub(crate) struct FreeList<S: PoolOps> {
    magazines: Magazines<S>,
    class: S::Class,
    pool: Arc<Pool<S>>,
    index: usize,
    /// The index of the shared list that grows when this one runs out. Only a reserve has another
    /// than its own.
    grows_on: usize,
}

/// A bounded set of entries on one or more [`FreeList`]s. The owner must call [`Pool::release`].
#[pin_data]
pub(crate) struct Pool<S: PoolOps> {
    ops: S,
    limits: PoolLimits,
    #[pin]
    state: SpinLockIrq<PoolState<S>>,
    /// Signalled when `state.nr_allocating` falls to zero.
    #[pin]
    allocs_done: CondVar,
    /// Serialises destroying entries, and adding and releasing free lists: see
    /// [`Pool::lock_resize`].
    #[pin]
    resize_lock: Mutex<()>,
    /// Signalled when a waiter's callback has returned.
    #[pin]
    callback_done: CondVar,
    #[pin]
    shrinker: Mutex<Option<Shrinker<Self>>>,
    /// Runs [`Pool::resize`].
    resize_work: DelayedWork,
    /// Runs [`Pool::run_callbacks`]. A callback must not wait for an allocation or for another
    /// callback, so this is separate, parallel work.
    callback_work: DelayedWork,
    /// Runs [`Pool::scan_idle`], if idle entries time out.
    idle_work: Option<DelayedWork>,
}

impl<S: PoolOps> Pool<S> {
    /// Creates a pool without free lists. Adding the first one allocates `min` entries. Sleeps.
    ///
    /// `max` is cut down to 2^24. Fails with `EINVAL` if it or `grow` is 0, or `min` is above it.
    pub(crate) fn new(ops: S, mut limits: PoolLimits) -> Result<Arc<Self>> {
        limits.max = limits.max.min(MAX_ENTRIES);
        let PoolLimits { min, max, grow, .. } = limits;
        if max == 0 || min > max || grow == 0 {
            return Err(log_err!(
                EINVAL,
                "a pool cannot have from {min} to {max} entries"
            ));
        }
        limits.grow = limits.grow.min(limits.max);
        reclaim::check_mem_available(limits.bytes::<S>(limits.min.max(limits.grow)))?;

        let threads = ops.callback_threads();
        let pool = try_pin_init!(Self {
            ops,
            limits,
            state <- new_spinlock_irq!(PoolState::new(), "ibal::Pool::state"),
            allocs_done <- new_condvar!("ibal::Pool::allocs_done"),
            resize_lock <- new_mutex!((), "ibal::Pool::resize_lock"),
            callback_done <- new_condvar!("ibal::Pool::callback_done"),
            shrinker <- new_mutex!(None, "ibal::Pool::shrinker"),
            resize_work: DelayedWork::new(Workqueue::Upkeep)?,
            callback_work: DelayedWork::parallel(threads)?,
            idle_work: (limits.idle_msecs > 0)
                .then(|| DelayedWork::new(Workqueue::Upkeep))
                .transpose()?,
        });
        let pool = Arc::pin_init(pool, GFP_KERNEL)?;
        pool.start().inspect_err(|_| pool.release())?;
        Ok(pool)
    }

    fn start(self: &Arc<Self>) -> Result {
        self.resize_work.start(self, |pool| pool.resize())?;
        self.callback_work
            .start(self, |pool| pool.run_callbacks())?;
        if let Some(work) = &self.idle_work {
            work.start(self, |pool| pool.scan_idle())?;
        }
        if self.limits.min < self.limits.max {
            let shrinker = Shrinker::register(c"ibal-pool", self.clone())?;
            *self.shrinker.lock() = Some(shrinker);
        }
        Ok(())
    }

    pub(crate) fn limits(&self) -> &PoolLimits {
        &self.limits
    }

    /// The totals over all free lists, including released ones.
    pub(crate) fn stats(&self) -> PoolStats {
        self.state.lock().stats()
    }

    /// Adds a shared free list, and allocates `min` entries for it. Sleeps.
    ///
    /// Shrinking and eviction leave the list that many, free or out; conversion for another list
    /// does not. They count towards the pool's own `min`.
    ///
    /// Fails with `EINVAL` if the minimums of all shared lists would exceed `max`, and with `EBUSY`
    /// if the entries that would have to be destroyed to make room are out.
    pub(crate) fn add_free_list(
        self: &Arc<Self>,
        class: S::Class,
        min: usize,
    ) -> Result<Arc<FreeList<S>>> {
        self.add_list(class, min, None)
    }

    /// Adds a shared list, or with `grows_on` a reserve.
    fn add_list(
        self: &Arc<Self>,
        class: S::Class,
        min: usize,
        grows_on: Option<usize>,
    ) -> Result<Arc<FreeList<S>>> {
        let resize_guard = self.lock_resize();
        let (index, most) = match grows_on {
            Some(_) => (self.unused_reserve_index(min)?, min),
            None => (self.unused_index(min)?, self.limits.max),
        };
        reclaim::check_mem_available(self.limits.bytes::<S>(min))?;
        let free_list = FreeList {
            magazines: Magazines::new(&self.limits, most)?,
            class,
            pool: self.clone(),
            index,
            grows_on: grows_on.unwrap_or(index),
        };
        let free_list = Arc::new(free_list, GFP_KERNEL)?;

        let mut state = self.state.lock();
        if state.phase != PoolPhase::Open {
            return Err(ENODEV);
        }
        if free_list.is_reserve() {
            state.reserves.pop(Stack::Unused);
        }
        *state.slot(index).ok_or(EINVAL)? = Some(FreeListState::new(free_list.clone(), min));
        state.serve_waiters();
        drop(state);

        let populated = free_list.populate(min);
        drop(resize_guard);
        populated.inspect_err(|_| free_list.release())?;
        Ok(free_list)
    }

    /// Returns the top of [`Stack::Unused`], growing the table if it is full. The caller holds
    /// `resize_lock`.
    fn unused_reserve_index(&self, count: usize) -> Result<usize> {
        if count > MAX_ENTRIES {
            return Err(log_err!(
                EINVAL,
                "a reserve has at most {MAX_ENTRIES} entries"
            ));
        }
        let state = self.state.lock();
        if let Some(index) = state.reserves.top(Stack::Unused) {
            return Ok(index);
        }
        let indices = state.reserves.indices();
        drop(state);
        let mut slots = Reserves::alloc_slots((2 * indices.len()).max(1))?;
        self.state.lock().reserves.grow(&mut slots);
        Ok(indices.end)
    }

    /// Returns an unused index for a shared list with `min` entries, growing the table if it is
    /// full. The caller holds `resize_lock`.
    fn unused_index(&self, min: usize) -> Result<usize> {
        let mut state = self.state.lock();
        if min > self.limits.max - state.sum_of_mins() {
            return Err(EINVAL);
        }
        if let Some(index) = state.lists.iter().position(Option::is_none) {
            return Ok(index);
        }
        let len = state.lists.len();
        drop(state);

        let new_len = (2 * len).max(1);
        let mut lists = LargeVec::with_capacity(new_len, GFP_KERNEL)?;
        for _ in 0..new_len {
            lists.push(None, GFP_KERNEL)?;
        }
        let mut state = self.state.lock();
        for (new, old) in lists.iter_mut().zip(state.lists.iter_mut()) {
            *new = old.take();
        }
        core::mem::swap(&mut state.lists, &mut lists);
        Ok(len)
    }

    /// Calls `visit` at least once for the item of every entry, free or out. Sleeps.
    ///
    /// It can miss a free entry that is converted meanwhile, but never one that stays out.
    ///
    /// `visit` may sleep, but must not wait for the pool. No item is destroyed during the walk, and
    /// those that are discarded before its end are destroyed by the time that this returns.
    pub(crate) fn for_each(&self, visit: impl FnMut(&S::Item, &S::Class)) {
        let all = |state: &mut PoolState<S>| {
            Iterator::chain(0..state.lists.len(), state.reserves.indices())
        };
        self.for_each_in(all, visit);
    }

    /// [`Pool::for_each`] for the lists whose `indices` are given under the locks.
    fn for_each_in<I: Iterator<Item = usize>>(
        &self,
        indices: impl FnOnce(&mut PoolState<S>) -> I,
        mut visit: impl FnMut(&S::Item, &S::Class),
    ) {
        let _resize_guard = self.lock_resize();
        let indices = indices(&mut self.state.lock());
        for index in indices {
            let mut state = self.state.lock();
            let Some(list) = state.at(index) else {
                continue;
            };
            let (free_list, len) = (list.free_list.clone(), list.len);
            drop(state);
            for _ in 0..len {
                let next = self.state.lock().at(index).and_then(FreeListState::rotate);
                let Some(entry) = next else { break };
                visit(&entry.item, &free_list.class);
                might_sleep();
            }
        }
        while self.destroy_one() {}
    }

    /// Makes each task in [`FreeList::get_wait`] call its `still_wanted` again. Any context.
    pub(crate) fn wake_waiters(&self) {
        self.state.lock().waiters.wake_all();
    }

    /// Expires an unused handoff, and calls the callbacks of the waiters that have a result.
    fn run_callbacks(&self) {
        self.state.lock().expire_handoff(self);
        loop {
            let mut state = self.state.lock();
            let Some((callback, in_callback)) = state.waiters.pop_callback() else {
                return;
            };
            // This callback may sleep, so the others get another thread.
            if state.waiters.has_callbacks() {
                self.callback_work.schedule();
            }
            drop(state);
            callback.call();
            let _state = self.state.lock();
            in_callback.store(false, Relaxed);
            self.callback_done.notify_all();
        }
    }

    /// Fails all waiters and later gets with `ENODEV`. Any context.
    pub(crate) fn refuse(&self) {
        self.state.lock().close(PoolPhase::Closed);
    }

    /// Like [`Pool::refuse`] if no entry is out. Otherwise returns `false`. Any context.
    pub(crate) fn try_close(&self) -> bool {
        self.close(None)
    }

    /// Like [`Pool::refuse`], and returns whether no entry is out. If one is, [`PoolOps::drained`]
    /// is called after the last put; a later [`Pool::refuse`] cancels that. Any context.
    pub(crate) fn close_when_idle(&self) -> bool {
        self.close(Some(PoolPhase::Draining))
    }

    /// Closes the pool and returns `true` if no entry is out. Otherwise enters `if_busy`, if given.
    fn close(&self, if_busy: Option<PoolPhase>) -> bool {
        let mut state = self.state.lock();
        state.cancel_handoff();
        let idle = state.is_idle();
        match if_busy {
            _ if idle => state.close(PoolPhase::Closed),
            Some(phase) => state.close(phase),
            None => state.serve_waiters(),
        }
        idle
    }

    /// Refuses gets, stops shrinking, and runs the waiters' remaining callbacks. Sleeps.
    pub(crate) fn stop(&self) {
        self.refuse();
        let shrinker = self.shrinker.lock().take();
        drop(shrinker);
        if let Some(work) = &self.idle_work {
            work.stop();
        }
        self.run_callbacks();
        self.callback_work.stop();
        // The first call skips a waiter whose previous callback is still running.
        self.run_callbacks();
    }

    /// Stops the pool, and releases every free list. Sleeps. Calling it again does nothing.
    pub(crate) fn release(&self) {
        self.stop();
        // `stop` leaves this work running, to destroy discarded entries.
        self.resize_work.stop();
        loop {
            let last = self
                .state
                .lock()
                .iter_all()
                .last()
                .map(|l| l.free_list.clone());
            let Some(free_list) = last else { break };
            free_list.release();
        }
        // This also waits for another thread that is still releasing a free list.
        self.flush_discards();
    }
}
