// SPDX-License-Identifier: GPL-2.0

//! The queue of waiters. It is intrusive, so that waiting allocates nothing; the kernel crate's
//! list cannot hold a node that lives on a stack.

use super::{entry::Stack, FreeList, Pool, PoolOps};
use crate::sys::{callback::Callback, completion::Completion, read_once::ReadOnce};
use core::{cell::UnsafeCell, ptr::NonNull};
use kernel::{prelude::*, sync::Arc};

/// A place in a pool's queue, for one request at a time. Dropping it cancels the request.
#[pin_data(PinnedDrop)]
pub(crate) struct Waiter<S: PoolOps> {
    pub(super) pool: Arc<Pool<S>>,
    /// Guarded by the lock of `pool`.
    node: UnsafeCell<Node<S>>,
    /// Set, under the pool's lock, while a callback of this waiter runs. It is apart because the
    /// waiter may be dropped meanwhile. A waiter that only sleeps has none.
    pub(super) calling: Option<Arc<ReadOnce<bool>>>,
    #[pin]
    pub(super) event: Completion,
}

// SAFETY: `node` holds only `Send` values and links, and is reached under the pool's lock.
unsafe impl<S: PoolOps> Send for Waiter<S> {}
// SAFETY: As above.
unsafe impl<S: PoolOps> Sync for Waiter<S> {}

pub(super) type Place<S> = NonNull<Waiter<S>>;

struct Node<S: PoolOps> {
    previous: Option<Place<S>>,
    next: Option<Place<S>>,
    request: Option<Request<S>>,
}

impl<S: PoolOps> Node<S> {
    const UNLINKED: Self = Self {
        previous: None,
        next: None,
        request: None,
    };
}

/// What a waiter asked for. It is on the `waiting` line until it has an answer, and then on the
/// `due` line for as long as it has a callback.
pub(super) struct Request<S: PoolOps> {
    pub(super) free_list: Arc<FreeList<S>>,
    pub(super) count: usize,
    pub(super) callback: Option<Callback>,
    pub(super) answer: Option<Result<Stack<S>>>,
}

impl<S: PoolOps> Waiter<S> {
    /// A waiter for [`Waiter::get_or_call`]. Sleeps.
    pub(crate) fn new(pool: Arc<Pool<S>>) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            pool,
            calling: Some(Arc::new(ReadOnce::new(false), GFP_KERNEL)?),
            node: UnsafeCell::new(Node::UNLINKED),
            event <- Completion::new(),
        })
    }

    /// A waiter that only sleeps, and so allocates nothing.
    pub(super) fn sleeping(pool: Arc<Pool<S>>) -> impl PinInit<Self> {
        pin_init!(Self {
            pool,
            calling: None,
            node: UnsafeCell::new(Node::UNLINKED),
            event <- Completion::new(),
        })
    }
}

#[pinned_drop]
impl<S: PoolOps> PinnedDrop for Waiter<S> {
    fn drop(self: Pin<&mut Self>) {
        self.cancel();
    }
}

/// # Safety
///
/// The waiter is alive, its pool is locked, and no other reference to its node is in use.
unsafe fn node<'a, S: PoolOps>(place: Place<S>) -> &'a mut Node<S> {
    // SAFETY: By this function's contract.
    unsafe { &mut *UnsafeCell::raw_get(&raw const (*place.as_ptr()).node) }
}

/// # Invariants
///
/// It is under a pool's lock, and links live, pinned waiters of that pool.
struct Line<S: PoolOps> {
    first: Option<Place<S>>,
    last: Option<Place<S>>,
}

impl<S: PoolOps> Line<S> {
    const EMPTY: Self = Self {
        first: None,
        last: None,
    };

    /// # Safety
    ///
    /// `place` is a live, pinned waiter of this pool, and on no line.
    unsafe fn push(&mut self, place: Place<S>) {
        let previous = self.last.replace(place);
        // SAFETY: By this function's contract.
        let new = unsafe { node(place) };
        (new.previous, new.next) = (previous, None);
        match previous {
            // SAFETY: It is another waiter on this line.
            Some(previous) => unsafe { node(previous) }.next = Some(place),
            None => self.first = Some(place),
        }
    }

    /// # Safety
    ///
    /// `place` is on this line.
    unsafe fn remove(&mut self, place: Place<S>) {
        // SAFETY: It is on this line.
        let &mut Node { previous, next, .. } = unsafe { node(place) };
        match previous {
            // SAFETY: So are its neighbours.
            Some(previous) => unsafe { node(previous) }.next = next,
            None => self.first = next,
        }
        match next {
            // SAFETY: As above.
            Some(next) => unsafe { node(next) }.previous = previous,
            None => self.last = previous,
        }
    }
}

/// A pool's waiters, under its lock.
pub(super) struct Queue<S: PoolOps> {
    waiting: Line<S>,
    due: Line<S>,
    /// A waiter left unanswered, and its claims have yet to be dropped.
    stale_claims: bool,
}

// SAFETY: It points only to waiters, which are `Sync`.
unsafe impl<S: PoolOps> Send for Queue<S> {}

impl<S: PoolOps> Queue<S> {
    pub(super) fn new() -> Self {
        Self {
            waiting: Line::EMPTY,
            due: Line::EMPTY,
            stale_claims: false,
        }
    }

    pub(super) fn has_waiting(&self) -> bool {
        self.waiting.first.is_some()
    }

    /// Whether there are waiters to serve or claims to drop, which the caller then does.
    pub(super) fn take_attention(&mut self) -> bool {
        core::mem::take(&mut self.stale_claims) || self.has_waiting()
    }

    pub(super) fn first(&self) -> Option<Place<S>> {
        self.waiting.first
    }

    /// The index of the shelf that the first waiter asked.
    pub(super) fn first_shelf(&mut self) -> Option<usize> {
        // SAFETY: It is on the line.
        let request = unsafe { node(self.waiting.first?) }.request.as_ref()?;
        Some(request.free_list.index)
    }

    /// What the waiter at `place` asked for, and who is next.
    ///
    /// # Safety
    ///
    /// `place` is waiting in this queue.
    pub(super) unsafe fn read(
        &mut self,
        place: Place<S>,
    ) -> (Arc<FreeList<S>>, usize, Option<Place<S>>) {
        // SAFETY: It is on the line.
        let node = unsafe { node(place) };
        // SAFETY: A waiter joins a line with a request, and gives that up only on leaving.
        let request = unsafe { node.request.as_ref().unwrap_unchecked() };
        (request.free_list.clone(), request.count, node.next)
    }

    /// Ends the wait of `place`, and wakes it or has its callback run.
    ///
    /// # Safety
    ///
    /// `place` is waiting in this queue.
    pub(super) unsafe fn answer(&mut self, place: Place<S>, answer: Result<Stack<S>>) {
        // SAFETY: It is on that line.
        unsafe { self.waiting.remove(place) };
        // SAFETY: It cannot be dropped without the lock that we hold.
        let (waiter, node) = unsafe { (place.as_ref(), node(place)) };
        let Some(request) = &mut node.request else {
            return;
        };
        request.answer = Some(answer);
        if request.callback.is_some() {
            // SAFETY: It has just left the other line.
            unsafe { self.due.push(place) };
            waiter.pool.callback_work.schedule();
        } else {
            waiter.event.complete();
        }
    }

    /// Wakes every sleeping waiter, without an answer.
    pub(super) fn rouse(&mut self) {
        let mut cursor = self.waiting.first;
        while let Some(place) = cursor {
            // SAFETY: It is on the line.
            let (waiter, node) = unsafe { (place.as_ref(), node(place)) };
            waiter.event.complete();
            cursor = node.next;
        }
    }

    pub(super) fn has_due(&self) -> bool {
        self.due.first.is_some()
    }

    /// The next callback to run, and its waiter's `calling`, which this sets. A waiter's callbacks
    /// never overlap.
    pub(super) fn pop_due(&mut self) -> Option<(Callback, Arc<ReadOnce<bool>>)> {
        let mut cursor = self.due.first;
        while let Some(place) = cursor {
            // SAFETY: It is on the line, and cannot be dropped without the lock that we hold.
            let (waiter, due) = unsafe { (place.as_ref(), node(place)) };
            cursor = due.next;
            let Some(calling) = waiter.calling.as_ref().filter(|calling| !calling.get()) else {
                continue;
            };
            let callback = due.request.as_mut()?.callback.take()?;
            // SAFETY: It is on that line.
            unsafe { self.due.remove(place) };
            calling.set(true);
            return Some((callback, calling.clone()));
        }
        None
    }

    /// The request that `waiter` has made, if any.
    ///
    /// # Safety
    ///
    /// This is the queue of the waiter's pool.
    pub(super) unsafe fn request<'a>(
        &'a mut self,
        waiter: &'a Waiter<S>,
    ) -> Option<&'a Request<S>> {
        // SAFETY: The borrow of the queue keeps the pool locked and all nodes unborrowed.
        unsafe { node(waiter.into()) }.request.as_ref()
    }

    /// Queues an unanswered `request`.
    ///
    /// # Safety
    ///
    /// This is the queue of the waiter's pool, and the waiter has no request.
    pub(super) unsafe fn join(&mut self, waiter: Pin<&Waiter<S>>, request: Request<S>) {
        let place = NonNull::from(waiter.get_ref());
        // SAFETY: The borrow of the queue keeps the pool locked and all nodes unborrowed.
        unsafe { node(place) }.request = Some(request);
        // SAFETY: Without a request it was on no line. It is pinned, and leaves when dropped.
        unsafe { self.waiting.push(place) };
    }

    /// Takes back the request of `waiter`, answered or not.
    ///
    /// # Safety
    ///
    /// This is the queue of the waiter's pool.
    pub(super) unsafe fn leave(&mut self, waiter: &Waiter<S>) -> Option<Request<S>> {
        let place = NonNull::from(waiter);
        // SAFETY: The borrow of the queue keeps the pool locked and all nodes unborrowed.
        let request = unsafe { node(place) }.request.take()?;
        if request.answer.is_none() {
            // SAFETY: An unanswered request is on this line.
            unsafe { self.waiting.remove(place) };
            self.stale_claims = true;
        } else if request.callback.is_some() {
            // SAFETY: An answered request with a callback is on this line.
            unsafe { self.due.remove(place) };
        }
        Some(request)
    }
}
