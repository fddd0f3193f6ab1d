// SPDX-License-Identifier: GPL-2.0

//! Waiting for entries: [`PoolWaiter`], and the pool's [`WaitQueue`] of them.
//!
//! A waiter either sleeps ([`FreeList::get_wait`]) or has a callback ([`PoolWaiter::get_or_call`]).
//! The pool stores the entries in the waiter before it wakes it, so no other get can take them
//! first.
//!
//! The queue is intrusive, so that waiting does not allocate. It does not use the kernel crate's
//! `List`, which cannot hold an item that lives on a stack.

use super::{entry::EntryStack, EntryBatch, FreeList, Pool, PoolOps};
use crate::sys::{Callback, Completion};
use core::{cell::UnsafeCell, ptr::NonNull};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// Waits for entries of one pool, for one request at a time. Dropping it cancels the request.
///
/// # Invariants
///
/// A waiter is on the `waiting` list of its pool while it has a request without a result, on the
/// `callbacks` list while it has one with both a result and a callback, and on no list otherwise.
/// While it waits on a reserve, it is also on that reserve's list.
#[pin_data(PinnedDrop)]
pub(crate) struct PoolWaiter<S: PoolOps> {
    pool: Arc<Pool<S>>,
    /// Protected by the pool's spinlock.
    node: UnsafeCell<WaiterNode<S>>,
    /// Set, under the pool's spinlock, while this waiter's callback runs. It is allocated
    /// separately because the waiter may be dropped meanwhile. A sleeping waiter has none.
    in_callback: Option<Arc<Atomic<bool>>>,
    #[pin]
    pub(super) wakeup: Completion,
}

// SAFETY: `node` holds `Send` values, and links that are followed only under the pool's spinlock.
unsafe impl<S: PoolOps> Send for PoolWaiter<S> {}
// SAFETY: `node` is accessed only under the pool's spinlock, and the other fields are `Sync`.
unsafe impl<S: PoolOps> Sync for PoolWaiter<S> {}

pub(super) type WaiterPtr<S> = NonNull<PoolWaiter<S>>;

/// The index of the links for the `waiting` or the `callbacks` list.
const POOL: usize = 0;
/// The index of the links for a reserve's list.
const RESERVE: usize = 1;

struct WaiterNode<S: PoolOps> {
    prev: [Option<WaiterPtr<S>>; 2],
    next: [Option<WaiterPtr<S>>; 2],
    request: Option<WaitRequest<S>>,
}

struct WaitRequest<S: PoolOps> {
    free_list: Arc<FreeList<S>>,
    count: usize,
    callback: Option<Callback>,
    result: Option<Result<EntryStack<S>>>,
}

impl<S: PoolOps> WaitRequest<S> {
    /// Must not be called under the pool's spinlock, since it drops the callback.
    fn into_result(self) -> Option<Result<EntryBatch<S>>> {
        Some(self.result?.map(EntryBatch))
    }
}

/// # Safety
///
/// During `'a`, `waiter` is valid, its pool's spinlock is held, and no other reference to its node
/// is used.
unsafe fn node<'a, S: PoolOps>(waiter: WaiterPtr<S>) -> &'a mut WaiterNode<S> {
    // SAFETY: `waiter` is valid, and the spinlock excludes other threads from its node.
    unsafe { &mut *UnsafeCell::raw_get(&raw const (*waiter.as_ptr()).node) }
}

impl<S: PoolOps> PoolWaiter<S> {
    /// Creates a waiter for [`PoolWaiter::get_or_call`]. Sleeps.
    pub(crate) fn new(pool: Arc<Pool<S>>) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            pool,
            in_callback: Some(Arc::new(Atomic::new(false), GFP_KERNEL)?),
            node: UnsafeCell::new(WaiterNode { prev: [None; 2], next: [None; 2], request: None }),
            wakeup <- Completion::new(),
        })
    }

    /// Creates a waiter that only sleeps. Does not allocate.
    pub(super) fn sleeping(pool: Arc<Pool<S>>) -> impl PinInit<Self> {
        pin_init!(Self {
            pool,
            in_callback: None,
            node: UnsafeCell::new(WaiterNode { prev: [None; 2], next: [None; 2], request: None }),
            wakeup <- Completion::new(),
        })
    }

    /// Gets `count` entries from `free_list`, or queues a request and returns `None`. Any context.
    ///
    /// In that case `callback` runs once, on a callback thread, when [`PoolWaiter::take_result`]
    /// has the entries or an error. It must not stop the pool. In any other case it is dropped.
    ///
    /// Fails with `EBUSY` if the previous request was neither collected nor cancelled.
    pub(crate) fn get_or_call(
        self: Pin<&Self>,
        free_list: &Arc<FreeList<S>>,
        count: usize,
        callback: Callback,
    ) -> Result<Option<EntryBatch<S>>> {
        self.get_or_enqueue(free_list, count, Some(callback))
    }

    pub(super) fn get_or_enqueue(
        self: Pin<&Self>,
        free_list: &Arc<FreeList<S>>,
        count: usize,
        callback: Option<Callback>,
    ) -> Result<Option<EntryBatch<S>>> {
        if count == 0 || !Arc::ptr_eq(&self.pool, &free_list.pool) {
            return Err(EINVAL);
        }
        let this = NonNull::from(self.get_ref());
        let mut state = self.pool.state.lock();
        // SAFETY: The pool's spinlock is held, and the reference ends with the condition.
        if unsafe { node(this) }.request.is_some() {
            return Err(EBUSY);
        }
        if let Some(taken) = state.try_get(free_list, count)? {
            return Ok(Some(EntryBatch(taken)));
        }
        // SAFETY: The pool's spinlock is held, and the reference ends with the statement.
        unsafe { node(this) }.request = Some(WaitRequest {
            free_list: free_list.clone(),
            count,
            callback,
            result: None,
        });
        // SAFETY: The waiter had no request, so it is on no list. It is pinned, and its destructor
        // removes it.
        unsafe { state.waiters.waiting.push(this) };
        // SAFETY: The waiter has just joined that list.
        unsafe { state.waiter_joined(this, free_list) };
        state.serve_waiters();
        Ok(None)
    }

    /// Takes the request's result, if it has one yet. A callback that has not started never runs.
    pub(crate) fn take_result(&self) -> Option<Result<EntryBatch<S>>> {
        let mut state = self.pool.state.lock();
        // SAFETY: The pool's spinlock is held, and the reference ends with the statement.
        unsafe { node(self.into()) }
            .request
            .as_ref()?
            .result
            .as_ref()?;
        // SAFETY: `state` is that of this waiter's pool.
        let request = unsafe { state.waiters.remove(self) };
        drop(state);
        request?.into_result()
    }

    /// Cancels the request, and puts back any entries that it has received. Any context.
    ///
    /// Returns whether that kept a callback from running. If not, one may still be running: see
    /// [`PoolWaiter::flush`].
    pub(crate) fn cancel(&self) -> bool {
        let mut state = self.pool.state.lock();
        // SAFETY: `state` is that of this waiter's pool.
        let Some(request) = (unsafe { state.waiters.remove(self) }) else {
            return false;
        };
        if request.result.is_none() {
            // SAFETY: The waiter was on the waiting list, and so is counted.
            unsafe { state.waiter_left(self.into(), &request.free_list) };
        }
        state.serve_waiters();
        drop(state);
        let prevented = request.callback.is_some();
        drop(request.into_result());
        prevented
    }

    /// Waits until this waiter's callback is not running. Must not be called from the callback.
    pub(crate) fn flush(&self) {
        let mut state = self.pool.state.lock();
        while self.in_callback.as_ref().is_some_and(|f| f.load(Relaxed)) {
            self.pool.callback_done.wait(&mut state);
        }
    }
}

#[pinned_drop]
impl<S: PoolOps> PinnedDrop for PoolWaiter<S> {
    fn drop(self: Pin<&mut Self>) {
        self.cancel();
    }
}

/// A doubly linked FIFO list of waiters, through their links at index `L`.
///
/// # Invariants
///
/// The list is under a pool's spinlock, and its waiters are that pool's. They are pinned, and valid
/// while they are linked, since a waiter's destructor takes the lock and unlinks it.
pub(super) struct WaiterList<S: PoolOps, const L: usize> {
    first: Option<WaiterPtr<S>>,
    last: Option<WaiterPtr<S>>,
}

/// The waiters on one reserve.
pub(super) type ReserveWaiters<S> = WaiterList<S, RESERVE>;

// SAFETY: It points only to waiters, which are `Sync`.
unsafe impl<S: PoolOps, const L: usize> Send for WaiterList<S, L> {}

impl<S: PoolOps, const L: usize> WaiterList<S, L> {
    pub(super) const EMPTY: Self = Self {
        first: None,
        last: None,
    };

    pub(super) fn first(&self) -> Option<WaiterPtr<S>> {
        self.first
    }

    /// # Safety
    ///
    /// `waiter` is a valid, pinned waiter of this pool, and these links of it are unused.
    pub(super) unsafe fn push(&mut self, waiter: WaiterPtr<S>) {
        let prev = self.last.replace(waiter);
        // SAFETY: `waiter` is valid, and `&mut self` shows that its pool's spinlock is held.
        let new = unsafe { node(waiter) };
        new.prev[L] = prev;
        new.next[L] = None;
        match prev {
            // SAFETY: `prev` is on this list, and so is valid and not `waiter`.
            Some(prev) => unsafe { node(prev) }.next[L] = Some(waiter),
            None => self.first = Some(waiter),
        }
    }

    /// # Safety
    ///
    /// `waiter` is on this list.
    pub(super) unsafe fn remove(&mut self, waiter: WaiterPtr<S>) {
        // SAFETY: `waiter` is on this list, and `&mut self` shows that the spinlock is held.
        let old = unsafe { node(waiter) };
        let (prev, next) = (old.prev[L], old.next[L]);
        match prev {
            // SAFETY: `prev` is on this list too.
            Some(prev) => unsafe { node(prev) }.next[L] = next,
            None => self.first = next,
        }
        match next {
            // SAFETY: `next` is on this list too.
            Some(next) => unsafe { node(next) }.prev[L] = prev,
            None => self.last = prev,
        }
    }
}

/// The waiters of a pool. It is part of the pool's state, so a borrow shows that the lock is held.
pub(super) struct WaitQueue<S: PoolOps> {
    /// The waiters that have no result yet.
    waiting: WaiterList<S, POOL>,
    /// The waiters that have a result, and whose callback has not started.
    callbacks: WaiterList<S, POOL>,
    /// A waiter was cancelled, and its holds have yet to be cleared.
    stale_holds: bool,
}

impl<S: PoolOps> WaitQueue<S> {
    pub(super) fn new() -> Self {
        Self {
            waiting: WaiterList::EMPTY,
            callbacks: WaiterList::EMPTY,
            stale_holds: false,
        }
    }

    pub(super) fn has_waiting(&self) -> bool {
        self.waiting.first.is_some()
    }

    pub(super) fn has_callbacks(&self) -> bool {
        self.callbacks.first.is_some()
    }

    /// Whether there are waiters to serve or holds to clear. The caller must then do so.
    pub(super) fn take_needs_service(&mut self) -> bool {
        core::mem::take(&mut self.stale_holds) || self.has_waiting()
    }

    pub(super) fn first(&self) -> Option<WaiterPtr<S>> {
        self.waiting.first
    }

    /// The index of the shared list that has to grow for the first waiter.
    pub(super) fn first_grows_on(&mut self) -> Option<usize> {
        // SAFETY: The waiter is linked, and so valid while the spinlock is held.
        let request = unsafe { node(self.waiting.first?) }.request.as_ref()?;
        Some(request.free_list.grows_on)
    }

    /// Returns the free list and the count that `waiter` asked for, and the waiter after it.
    ///
    /// # Safety
    ///
    /// `waiter` is on this queue's `waiting` list.
    pub(super) unsafe fn peek(
        &mut self,
        waiter: WaiterPtr<S>,
    ) -> (Arc<FreeList<S>>, usize, Option<WaiterPtr<S>>) {
        // SAFETY: The waiter is linked, and so valid while the spinlock is held.
        let node = unsafe { node(waiter) };
        // SAFETY: A linked waiter has a request.
        let request = unsafe { node.request.as_ref().unwrap_unchecked() };
        (request.free_list.clone(), request.count, node.next[POOL])
    }

    /// Gives `waiter` its result, and wakes it or schedules its callback.
    ///
    /// # Safety
    ///
    /// `waiter` is on this queue's `waiting` list.
    pub(super) unsafe fn complete(&mut self, waiter: WaiterPtr<S>, result: Result<EntryStack<S>>) {
        // SAFETY: `waiter` is on the `waiting` list.
        unsafe { self.waiting.remove(waiter) };
        // SAFETY: The waiter stays valid, since its destructor takes the spinlock, which is held.
        let (this, node) = unsafe { (waiter.as_ref(), node(waiter)) };
        let Some(request) = &mut node.request else {
            return;
        };
        request.result = Some(result);
        if request.callback.is_some() {
            // SAFETY: The waiter is valid and pinned, and was just unlinked.
            unsafe { self.callbacks.push(waiter) };
            this.pool.callback_work.schedule();
        } else {
            this.wakeup.complete();
        }
    }

    /// Wakes every sleeping waiter, without a result.
    pub(super) fn wake_all(&mut self) {
        let mut cursor = self.waiting.first;
        while let Some(waiter) = cursor {
            // SAFETY: The waiter is linked, and so valid while the spinlock is held.
            let (this, node) = unsafe { (waiter.as_ref(), node(waiter)) };
            this.wakeup.complete();
            cursor = node.next[POOL];
        }
    }

    /// Takes the next callback to run, and sets and returns its waiter's `in_callback`. Skips a
    /// waiter whose previous callback is still running.
    pub(super) fn pop_callback(&mut self) -> Option<(Callback, Arc<Atomic<bool>>)> {
        let mut cursor = self.callbacks.first;
        while let Some(waiter) = cursor {
            // SAFETY: The waiter is linked, and so valid while the spinlock is held.
            let (this, node) = unsafe { (waiter.as_ref(), node(waiter)) };
            cursor = node.next[POOL];
            if let Some(in_callback) = this.in_callback.as_ref().filter(|f| !f.load(Relaxed)) {
                let callback = node.request.as_mut()?.callback.take()?;
                // SAFETY: The waiter was reached through the `callbacks` list.
                unsafe { self.callbacks.remove(waiter) };
                in_callback.store(true, Relaxed);
                return Some((callback, in_callback.clone()));
            }
        }
        None
    }

    /// Unlinks `waiter`, and takes its request, with or without a result.
    ///
    /// # Safety
    ///
    /// This is the queue of the waiter's pool.
    unsafe fn remove(&mut self, waiter: &PoolWaiter<S>) -> Option<WaitRequest<S>> {
        let waiter = NonNull::from(waiter);
        // SAFETY: `waiter` is borrowed, and `&mut self` shows that its pool's spinlock is held.
        let request = unsafe { node(waiter) }.request.take()?;
        if request.result.is_none() {
            // SAFETY: A waiter whose request has no result is on the `waiting` list.
            unsafe { self.waiting.remove(waiter) };
            self.stale_holds = true;
        } else if request.callback.is_some() {
            // SAFETY: With both a result and a callback, the waiter is on the `callbacks` list.
            unsafe { self.callbacks.remove(waiter) };
        }
        Some(request)
    }
}
