// SPDX-License-Identifier: GPL-2.0

//! Pooled records, in which an agent tracks its sends and reassemblies.

use crate::pool::{EntryGuard, FreeList, Pool, PoolLimits, PoolOps};
use core::{
    marker::PhantomData,
    mem::{ManuallyDrop, MaybeUninit},
    ops::{Deref, DerefMut},
};
use kernel::{alloc::Flags, prelude::*, sync::Arc};

const GROW: usize = 4;

struct Slots<T>(PhantomData<T>);

/// Filled only while a [`Record`] has it.
struct Slot<T>(MaybeUninit<T>);

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self(MaybeUninit::uninit())
    }
}

impl<T: Send + Sync + 'static> PoolOps for Slots<T> {
    type Item = ();
    type Private = Slot<T>;
    type Class = ();

    const ALLOCS_ATOMICALLY: bool = true;

    fn alloc(&self, _label: &(), _flags: Flags) -> impl PinInit<(), Error> {
        Ok(())
    }

    fn destroy(&self, _item: &(), _label: &()) {}
}

/// A bounded pool of records. Dropping it sleeps; records that are out stay valid.
pub(super) struct Records<T: Send + Sync + 'static>(Arc<FreeList<Slots<T>>>);

impl<T: Send + Sync + 'static> Records<T> {
    pub(super) fn new(max: usize) -> Result<Self> {
        let limits = PoolLimits {
            min: 1,
            max,
            grow: GROW,
            extra_bytes: 0,
            idle_msecs: 0,
            per_cpu: false,
        };
        let pool = Pool::new(Slots(PhantomData), limits)?;
        let free_list = pool.add_free_list((), 0, None);
        free_list.map(Self).inspect_err(|_| pool.release())
    }

    /// Fails with `EAGAIN` if all are out.
    pub(super) fn reserve(&self) -> Result<Blank<T>> {
        self.0.get().map(Blank)
    }

    /// How many are out.
    pub(super) fn out(&self) -> usize {
        self.0.stats().out
    }
}

impl<T: Send + Sync + 'static> Drop for Records<T> {
    fn drop(&mut self) {
        self.0.pool().release();
    }
}

/// A record that is yet to be filled.
pub(super) struct Blank<T: Send + Sync + 'static>(EntryGuard<Slots<T>>);

impl<T: Send + Sync + 'static> Blank<T> {
    pub(super) fn fill(mut self, value: T) -> Record<T> {
        self.0.parts().1 .0.write(value);
        // INVARIANT: The slot was just filled.
        Record(self.0)
    }
}

/// A `T` in an entry, which holds its pool and returns to it when dropped.
///
/// # Invariants
///
/// The entry's slot is filled.
pub(super) struct Record<T: Send + Sync + 'static>(EntryGuard<Slots<T>>);

impl<T: Send + Sync + 'static> Record<T> {
    /// Returns the entry to its pool.
    pub(super) fn into_inner(self) -> T {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is neither used nor dropped afterwards.
        let held = unsafe { core::ptr::read(&this.0) };
        // SAFETY: The slot is filled, and nothing reads it again before it is refilled.
        unsafe { held.private().0.assume_init_read() }
    }
}

impl<T: Send + Sync + 'static> Deref for Record<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: By the invariant.
        unsafe { self.0.private().0.assume_init_ref() }
    }
}

impl<T: Send + Sync + 'static> DerefMut for Record<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: By the invariant.
        unsafe { self.0.parts().1 .0.assume_init_mut() }
    }
}

impl<T: Send + Sync + 'static> Drop for Record<T> {
    fn drop(&mut self) {
        // SAFETY: The slot is filled, and nothing reads it again before it is refilled.
        unsafe { self.0.parts().1 .0.assume_init_drop() };
    }
}
