// SPDX-License-Identifier: GPL-2.0

//! The free-list engine under every pool. It knows nothing of RDMA.
//!
//! A [`Pool`] has one limit, one lock and one queue of waiters, and any number of [`FreeList`]s,
//! each a free list of interchangeable entries. Its [`PoolOps`] makes and retires the entries.
//!
//! A shelf keeps idle entries in lock-free per-CPU magazines, over a depot under the pool's lock.
//! Whatever needs an exact answer (is it empty, is anything out, who is next) first *seals* the
//! magazines: their entries move to the depot, and every get and put takes the lock until the
//! shelf has been calm for long enough to pay for the next seal.
//!
//! Lock order: `Pool::upkeep`, a tree node's spinlock, `Pool::state`.

mod entry;
mod free_list;
mod lifecycle;
mod magazine;
mod queue;
mod rack;
mod share;
mod state;
mod turn;
mod upkeep;
mod wait;

pub(crate) use entry::{entry_bytes, EntryBatch, EntryGuard, ENTRY_OVERHEAD};
pub(crate) use free_list::FreeList;
pub(crate) use queue::Waiter;

use crate::sys::{
    shrinker::Shrinker,
    work::{threads::ThreadPool, ClientThreads, DelayedWork},
};
use kernel::{
    alloc::Flags,
    prelude::*,
    sync::{CondVar, Mutex, SpinLockIrq},
};
use state::PoolState;

/// What a pool holds, and how it is made.
///
/// The last reference to a stock, label, item or private part can go in any context, so none of
/// their destructors may sleep.
pub(crate) trait PoolOps: Send + Sync + Sized + 'static {
    /// The part of an entry that the pool can reach even while the entry is out.
    type Item: Send + Sync;
    /// The part of an entry that only its holder can reach.
    type Private: Default + Send + Sync;
    /// What the entries of one shelf have in common.
    type Class: Send + Sync;

    /// Whether [`PoolOps::alloc`] sleeps only if its flags allow it. A get that finds the pool empty
    /// then makes an entry on the spot.
    const ALLOCS_ATOMICALLY: bool = false;

    /// Makes an item for the shelf with `class`.
    fn alloc(&self, class: &Self::Class, flags: Flags) -> impl PinInit<Self::Item, Error>;

    /// Frees the hardware of `item`. Called once, where sleeping is allowed. The entry may be out
    /// if its shelf is being released.
    fn destroy(&self, item: &Self::Item, class: &Self::Class);

    /// Whether an idle entry of `from` can serve a get on `to`. Called under the pool's lock.
    /// Shelves are asked in the order in which they were added.
    fn compatibility(&self, _from: &Self::Class, _to: &Self::Class) -> Compatibility {
        Compatibility::No
    }

    /// Converts an idle item for [`Compatibility::Convert`], under the pool's lock. After a failure the item
    /// is retired, with the label `from`.
    fn convert(&self, _item: &Self::Item, _from: &Self::Class, _to: &Self::Class) -> Result {
        Ok(())
    }

    /// Where the waiters' callbacks run.
    fn callback_threads(&self) -> &'static ThreadPool {
        ClientThreads::shared().callbacks()
    }

    /// The last entry came back to an abandoned shelf, or with `None` to the abandoned pool.
    /// Called in any context, without the pool's lock.
    fn drained(&self, _shelf: Option<&Self::Class>) {}
}

/// How an entry of one shelf can serve another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Compatibility {
    /// It cannot. At `max` it may be destroyed to make room.
    No,
    /// It is lent unchanged, and returns to its own shelf.
    AsIs,
    /// It moves for good, through [`PoolOps::convert`].
    Convert,
}

/// The size of a pool.
#[derive(Clone, Copy)]
pub(crate) struct PoolLimits {
    /// Entries that are always kept, on whichever shelf. They are made on the first.
    pub(crate) min: usize,
    /// The most entries that exist at any time.
    pub(crate) max: usize,
    /// The step in which an empty shelf grows.
    pub(crate) grow: usize,
    /// Roughly what an entry costs outside the pool, to refuse sizes that cannot fit in memory.
    pub(crate) extra_bytes: usize,
    /// Entries above the reserve go after about this long unused; 0 leaves them to the shrinker.
    pub(crate) idle_msecs: u32,
    /// One magazine for each CPU, or else one for all, as suits a pool for a single queue.
    pub(crate) per_cpu: bool,
}

/// A snapshot of a pool or a shelf. It is exact while no get or put runs.
#[derive(Clone, Copy, Default)]
pub(crate) struct PoolStats {
    /// Entries that are idle or out.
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
    /// Names each figure, for `ibal/stats`.
    pub(crate) fn report(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("allocated", self.allocated as u64);
        report("out", self.out as u64);
        report("gets", self.gets);
        report("misses", self.misses);
        report("discards", self.discards);
    }
}

/// A bounded set of entries. Its owner must end it with [`Pool::release`].
#[pin_data]
pub(crate) struct Pool<S: PoolOps> {
    ops: S,
    limits: PoolLimits,
    #[pin]
    state: SpinLockIrq<PoolState<S>>,
    /// Signalled when no entry is being made.
    #[pin]
    made: CondVar,
    /// Held to add or release a shelf and to retire entries. Nothing under it starts I/O.
    #[pin]
    upkeep: Mutex<()>,
    /// Signalled when a waiter's callback has returned.
    #[pin]
    called: CondVar,
    #[pin]
    shrinker: Mutex<Option<Shrinker<Self>>>,
    /// Makes and retires entries.
    resize_work: DelayedWork,
    /// Runs callbacks, which must not wait behind an allocation or each other. It also ends
    /// a turn that is not taken.
    callback_work: DelayedWork,
    /// Looks for entries that have gone unused.
    idle_work: DelayedWork,
}

impl<S: PoolOps> Pool<S> {
    pub(crate) fn limits(&self) -> &PoolLimits {
        &self.limits
    }

    /// The figures of all shelves together, released ones included.
    pub(crate) fn stats(&self) -> PoolStats {
        self.state.lock().stats()
    }
}
