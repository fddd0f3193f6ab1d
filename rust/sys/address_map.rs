// SPDX-License-Identifier: GPL-2.0

//! A map from addresses to objects, whose lookups take no lock and write nothing.
//!
//! Keys sit in the table itself and no part of the table moves, so only the objects need RCU. A key
//! whose bucket is full goes to the next level, which is four times as large.

use super::atomic_ptr::AtomicPtr;
use core::{
    alloc::Layout,
    marker::PhantomData,
    ptr::{null_mut, NonNull},
};
use kernel::{
    alloc::{allocator::KVmalloc, flags::__GFP_ZERO, Allocator, NumaNode},
    prelude::*,
    sync::Arc,
};

const LEVELS: usize = 8;
/// The first level is one page.
const FIRST_BITS: usize = 6;

/// Null in both words when vacant. The key is set first and cleared last.
struct Pair {
    key: AtomicPtr,
    value: AtomicPtr,
}

/// One cache line.
type Bucket = [Pair; 4];

const fn bits(level: usize) -> usize {
    FIRST_BITS + 2 * level
}

fn layout(level: usize) -> Result<Layout> {
    Layout::array::<Bucket>(1 << bits(level)).map_err(|_| ENOMEM)
}

/// Waits for the lookups that are under way, in microseconds rather than milliseconds. Sleeps.
pub(crate) fn synchronize_expedited() {
    // SAFETY: The function has no preconditions.
    unsafe { crate::bindings::synchronize_rcu_expedited() }
}

/// A key may have several objects.
///
/// # Invariants
///
/// - A level is null, or owns `1 << bits(level)` buckets from `KVmalloc`.
/// - A value is null, or owns a raw `Arc<T>`.
pub(crate) struct AddressMap<T> {
    levels: [AtomicPtr; LEVELS],
    _values: PhantomData<Arc<T>>,
}

impl<T> AddressMap<T> {
    pub(crate) const fn new() -> Self {
        Self {
            levels: [const { AtomicPtr::new(null_mut()) }; LEVELS],
            _values: PhantomData,
        }
    }

    #[inline]
    fn bucket(&self, level: usize, key: NonNull<c_void>) -> Option<&Bucket> {
        // 2^64 over the golden ratio, which spreads evenly spaced addresses well.
        const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
        let buckets = NonNull::new(self.levels.get(level)?.read())?.cast::<Bucket>();
        let index = (key.addr().get() as u64).wrapping_mul(SPREAD) >> (64 - bits(level));
        // SAFETY: The index has as many bits as the level, which lasts until `free`.
        Some(unsafe { buckets.add(index as usize).as_ref() })
    }

    /// The first answer that `ask` gives for a pair with `key`.
    #[inline]
    fn search<'a, R>(
        &'a self,
        key: NonNull<c_void>,
        mut ask: impl FnMut(&'a Pair) -> Option<R>,
    ) -> Option<R> {
        for level in 0..LEVELS {
            for pair in self.bucket(level, key)? {
                if pair.key.read() == key.as_ptr() {
                    if let Some(answer) = ask(pair) {
                        return Some(answer);
                    }
                }
            }
        }
        None
    }

    /// The first answer that `ask` gives for an object under `key`. Any context.
    ///
    /// A pair can change keys meanwhile, so `ask` may also be shown an object of another key.
    ///
    /// # Safety
    ///
    /// Called in an RCU read section. Whoever removes an object keeps it for a grace period.
    #[inline]
    pub(crate) unsafe fn find_map<R>(
        &self,
        key: NonNull<c_void>,
        mut ask: impl FnMut(&T) -> Option<R>,
    ) -> Option<R> {
        self.search(key, |pair| {
            // SAFETY: The pair had a reference to the object within this read section.
            ask(unsafe { pair.value.read().cast::<T>().as_ref() }?)
        })
    }

    /// Sleeps.
    pub(crate) fn insert(&self, key: NonNull<c_void>, value: Arc<T>) -> Result {
        let claim = |pair: &&Pair| pair.key.cmpxchg(null_mut(), key.as_ptr()).is_some();
        for level in 0..LEVELS {
            self.provide(level)?;
            if let Some(pair) = self.bucket(level, key).into_iter().flatten().find(claim) {
                // INVARIANT: The value owns the reference.
                pair.value.xchg(Arc::into_raw(value).cast_mut().cast());
                return Ok(());
            }
        }
        Err(ENOSPC)
    }

    /// Takes out an object that [`AddressMap::find_map`] would show, and that is `wanted`.
    ///
    /// # Safety
    ///
    /// As for [`AddressMap::find_map`].
    pub(crate) unsafe fn remove_if(
        &self,
        key: NonNull<c_void>,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<Arc<T>> {
        self.search(key, |pair| {
            let value = NonNull::new(pair.value.read())?;
            // SAFETY: The pair had a reference to the object within this read section.
            wanted(unsafe { value.cast().as_ref() }).then_some(())?;
            pair.value.cmpxchg(value.as_ptr(), null_mut())?;
            pair.key.xchg(null_mut());
            // SAFETY: The value owned this reference, and the exchange made it ours.
            Some(unsafe { Arc::from_raw(value.as_ptr().cast_const().cast()) })
        })
    }

    fn provide(&self, level: usize) -> Result {
        let slot = self.levels.get(level).ok_or(ENOSPC)?;
        if slot.read().is_null() {
            let layout = layout(level)?;
            let buckets = KVmalloc::alloc(layout, GFP_KERNEL | __GFP_ZERO, NumaNode::NO_NODE)?;
            // INVARIANT: Zeroes are vacant pairs.
            if slot.cmpxchg(null_mut(), buckets.as_ptr().cast()).is_none() {
                // SAFETY: Another thread was first, so the allocation is still ours.
                unsafe { KVmalloc::free(buckets.cast(), layout) };
            }
        }
        Ok(())
    }

    /// Frees the table, and forgets any objects in it. Sleeps.
    ///
    /// # Safety
    ///
    /// No other call runs meanwhile.
    pub(crate) unsafe fn free(&self) {
        for (level, slot) in self.levels.iter().enumerate() {
            if let (Some(buckets), Ok(layout)) =
                (NonNull::new(slot.xchg(null_mut())), layout(level))
            {
                // SAFETY: The level owned this allocation, and nobody is looking at it.
                unsafe { KVmalloc::free(buckets.cast(), layout) };
            }
        }
    }
}
