// SPDX-License-Identifier: GPL-2.0

//! A `PoolOps` that counts what happens to its items, and helpers to drive a pool with it.

use crate::{
    pool::{
        Compatibility, EntryBatch, EntryGuard, FreeList, Pool, PoolLimits, PoolOps, PoolWaiter,
    },
    rig::*,
    sys::callback::Callback,
};
use kernel::alloc::Flags;

#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) allocated: Counter,
    pub(crate) destroyed: Counter,
    pub(crate) freed: Counter,
    pub(crate) converted: Counter,
    pub(crate) drained: Counter,
    pub(crate) called: Counter,
    /// Violations: too many items, one destroyed twice or never, or one with two holders.
    pub(crate) faults: Counter,
    /// While it is not zero, allocating and converting fail.
    pub(crate) failing: Counter,
    existing: Counter,
    reserved: Counter,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Kind {
    /// Lends to smaller classes and to reserves.
    Class(u8),
    /// Lends to nobody.
    Reserve,
    /// Converts to any other key.
    Key(u8),
}

pub(crate) struct Item {
    tally: Arc<Tally>,
    pub(crate) destroyed: Counter,
    pub(crate) holders: Counter,
}

impl Drop for Item {
    fn drop(&mut self) {
        self.tally.freed.bump();
        if self.destroyed.get() != 1 {
            self.tally.faults.bump();
        }
    }
}

pub(crate) struct Counted<const ATOMIC: bool> {
    tally: Arc<Tally>,
    max: usize,
}

impl<const ATOMIC: bool> Counted<ATOMIC> {
    fn item(&self) -> Result<Item> {
        let tally = self.tally.clone();
        if tally.failing.get() != 0 {
            return Err(ENOMEM);
        }
        tally.allocated.bump();
        if tally.existing.bump() > self.max + tally.reserved.get() {
            tally.faults.bump();
        }
        Ok(Item {
            tally,
            destroyed: Counter::default(),
            holders: Counter::default(),
        })
    }
}

impl<const ATOMIC: bool> PoolOps for Counted<ATOMIC> {
    type Item = Item;
    type Private = ();
    type Class = Kind;

    const ALLOCS_ATOMICALLY: bool = ATOMIC;

    fn alloc(&self, _class: &Kind, _flags: Flags) -> impl PinInit<Item, Error> {
        pin_init::pin_init_scope(|| Ok(self.item()))
    }

    fn destroy(&self, item: &Item, _class: &Kind) {
        kernel::task::might_sleep();
        item.destroyed.bump();
        self.tally.existing.lower();
        self.tally.destroyed.bump();
    }

    fn compatibility(&self, from: &Kind, to: &Kind) -> Compatibility {
        match (from, to) {
            (Kind::Class(from), Kind::Class(to)) if from > to => Compatibility::AsIs,
            (Kind::Class(_), Kind::Reserve) => Compatibility::AsIs,
            (Kind::Key(_), Kind::Key(_)) => Compatibility::Convert,
            _ => Compatibility::No,
        }
    }

    fn convert(&self, _item: &Item, _from: &Kind, _to: &Kind) -> Result {
        if self.tally.failing.get() != 0 {
            return Err(EIO);
        }
        self.tally.converted.bump();
        Ok(())
    }

    fn drained(&self, _class: Option<&Kind>) {
        self.tally.drained.bump();
    }
}

/// A pool that grows only in the background.
pub(crate) type Slow = Fixture<false>;
/// A pool that also grows inside a get.
pub(crate) type Quick = Fixture<true>;

pub(crate) struct Fixture<const ATOMIC: bool> {
    pub(crate) pool: Arc<Pool<Counted<ATOMIC>>>,
    pub(crate) tally: Arc<Tally>,
}

pub(crate) fn limits(min: usize, max: usize, grow: usize) -> PoolLimits {
    PoolLimits {
        min,
        max,
        grow,
        extra_bytes: 0,
        idle_msecs: 0,
        per_cpu: true,
    }
}

impl<const ATOMIC: bool> Fixture<ATOMIC> {
    pub(crate) fn new(limits: PoolLimits) -> Result<Self> {
        let tally = Arc::new(Tally::default(), GFP_KERNEL)?;
        let ops = Counted {
            tally: tally.clone(),
            max: limits.max,
        };
        let pool = Pool::new(ops, limits)?;
        Ok(Self { pool, tally })
    }

    pub(crate) fn free_list(
        &self,
        class: Kind,
        min: usize,
    ) -> Result<Arc<FreeList<Counted<ATOMIC>>>> {
        self.pool.add_free_list(class, min)
    }

    /// A reserve's entries are in addition to `max`.
    pub(crate) fn reserve(
        &self,
        shared: &FreeList<Counted<ATOMIC>>,
        count: usize,
    ) -> Result<Arc<FreeList<Counted<ATOMIC>>>> {
        self.tally.reserved.set(self.tally.reserved.get() + count);
        shared.add_reserve(Kind::Reserve, count)
    }

    pub(crate) fn waiter(&self) -> Result<Pin<KBox<PoolWaiter<Counted<ATOMIC>>>>> {
        KBox::pin_init(PoolWaiter::new(self.pool.clone()), GFP_KERNEL)
    }

    /// A callback that counts in `called`.
    pub(crate) fn callback(&self) -> Result<Callback> {
        let tally = self.tally.clone();
        Callback::new(move || {
            tally.called.bump();
        })
    }

    /// Releases the pool, and returns whether every item was destroyed once and freed.
    pub(crate) fn ends_clean(&self) -> bool {
        self.pool.release();
        let tally = &self.tally;
        tally.faults.get() == 0
            && tally.destroyed.get() == tally.allocated.get()
            && tally.freed.get() == tally.allocated.get()
    }
}

impl<const ATOMIC: bool> Drop for Fixture<ATOMIC> {
    fn drop(&mut self) {
        self.pool.release();
    }
}

pub(crate) fn wait_for<S: PoolOps>(
    free_list: &Arc<FreeList<S>>,
    count: usize,
) -> Result<EntryBatch<S>> {
    free_list.get_wait(count, Some(limit_ms()), || Ok(()))
}

/// Gets until the free list gives `EAGAIN`.
pub(crate) fn exhaust<S: PoolOps>(free_list: &Arc<FreeList<S>>) -> Result<KVVec<EntryGuard<S>>> {
    let mut all = KVVec::new();
    loop {
        match free_list.get() {
            Ok(held) => all.push(held, GFP_KERNEL)?,
            Err(error) if error == EAGAIN => return Ok(all),
            Err(error) => return Err(error),
        }
    }
}
