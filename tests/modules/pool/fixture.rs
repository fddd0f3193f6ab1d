// SPDX-License-Identifier: GPL-2.0

//! A stock that counts what happens to its items, and helpers to drive a pool of it.

use crate::{
    pool::{Batch, Fit, Held, Limits, Pool, Shelf, Stock, Waiter},
    rig::*,
    sys::callback::Callback,
};
use kernel::alloc::Flags;

#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) made: Counter,
    pub(crate) retired: Counter,
    pub(crate) freed: Counter,
    pub(crate) refitted: Counter,
    pub(crate) drained: Counter,
    pub(crate) called: Counter,
    /// Broken promises: too many items, one retired twice or never, one held twice.
    pub(crate) faults: Counter,
    /// While it is not zero, making and refitting fail.
    pub(crate) failing: Counter,
    existing: Counter,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Label {
    /// Lends to smaller classes and to reserves.
    Class(u8),
    /// Lends to nobody.
    Reserve,
    /// Converts to any other key.
    Key(u8),
}

pub(crate) struct Item {
    tally: Arc<Tally>,
    pub(crate) retired: Counter,
    pub(crate) holders: Counter,
}

impl Drop for Item {
    fn drop(&mut self) {
        self.tally.freed.bump();
        if self.retired.get() != 1 {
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
        tally.made.bump();
        if tally.existing.bump() > self.max {
            tally.faults.bump();
        }
        Ok(Item {
            tally,
            retired: Counter::default(),
            holders: Counter::default(),
        })
    }
}

impl<const ATOMIC: bool> Stock for Counted<ATOMIC> {
    type Item = Item;
    type Private = ();
    type Label = Label;

    const MAKES_ATOMICALLY: bool = ATOMIC;

    fn make(&self, _label: &Label, _flags: Flags) -> impl PinInit<Item, Error> {
        pin_init::pin_init_scope(|| Ok(self.item()))
    }

    fn retire(&self, item: &Item, _label: &Label) {
        kernel::task::might_sleep();
        item.retired.bump();
        self.tally.existing.lower();
        self.tally.retired.bump();
    }

    fn fit(&self, from: &Label, to: &Label) -> Fit {
        match (from, to) {
            (Label::Class(from), Label::Class(to)) if from > to => Fit::AsIs,
            (Label::Class(_), Label::Reserve) => Fit::AsIs,
            (Label::Key(_), Label::Key(_)) => Fit::Refit,
            _ => Fit::No,
        }
    }

    fn refit(&self, _item: &Item, _from: &Label, _to: &Label) -> Result {
        if self.tally.failing.get() != 0 {
            return Err(EIO);
        }
        self.tally.refitted.bump();
        Ok(())
    }

    fn drained(&self, _shelf: Option<&Label>) {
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

pub(crate) fn limits(min: usize, max: usize, grow: usize) -> Limits {
    Limits {
        min,
        max,
        grow,
        extra_bytes: 0,
        idle_msecs: 0,
        per_cpu: true,
    }
}

impl<const ATOMIC: bool> Fixture<ATOMIC> {
    pub(crate) fn new(limits: Limits) -> Result<Self> {
        let tally = Arc::new(Tally::default(), GFP_KERNEL)?;
        let stock = Counted {
            tally: tally.clone(),
            max: limits.max,
        };
        let pool = Pool::new(stock, limits)?;
        Ok(Self { pool, tally })
    }

    pub(crate) fn shelf(&self, label: Label, floor: usize) -> Result<Arc<Shelf<Counted<ATOMIC>>>> {
        self.pool.add_shelf(label, floor, None)
    }

    pub(crate) fn waiter(&self) -> Result<Pin<KBox<Waiter<Counted<ATOMIC>>>>> {
        KBox::pin_init(Waiter::new(self.pool.clone()), GFP_KERNEL)
    }

    /// A callback that counts in `called`.
    pub(crate) fn callback(&self) -> Result<Callback> {
        let tally = self.tally.clone();
        Callback::new(move || {
            tally.called.bump();
        })
    }

    /// Releases the pool, and returns whether every item was retired once and freed.
    pub(crate) fn ends_clean(&self) -> bool {
        self.pool.release();
        let tally = &self.tally;
        tally.faults.get() == 0
            && tally.retired.get() == tally.made.get()
            && tally.freed.get() == tally.made.get()
    }
}

impl<const ATOMIC: bool> Drop for Fixture<ATOMIC> {
    fn drop(&mut self) {
        self.pool.release();
    }
}

pub(crate) fn wait_for<S: Stock>(shelf: &Arc<Shelf<S>>, count: usize) -> Result<Batch<S>> {
    shelf.get_wait(count, Some(limit_ms()), || Ok(()))
}

/// Gets until the shelf refuses.
pub(crate) fn exhaust<S: Stock>(shelf: &Arc<Shelf<S>>) -> Result<KVVec<Held<S>>> {
    let mut all = KVVec::new();
    loop {
        match shelf.get() {
            Ok(held) => all.push(held, GFP_KERNEL)?,
            Err(error) if error == EAGAIN => return Ok(all),
            Err(error) => return Err(error),
        }
    }
}
