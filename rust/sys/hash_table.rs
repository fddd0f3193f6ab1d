// SPDX-License-Identifier: GPL-2.0

//! An open-addressing hash table of `u32` values.
//!
//! It allocates only in [`HashTable::new`], so it can be used under a spinlock. The caller computes
//! the hashes and compares the keys: [`HashTable::find`] returns a [`Probe`], which
//! [`HashTable::set`] and [`HashTable::remove`] then take.

use super::memory::LargeVec;
use kernel::prelude::*;

#[derive(Clone, Copy, Default)]
struct HashBucket {
    hash: u32,
    /// 0 in an empty bucket.
    value: u32,
}

/// Maps hashes to values other than 0, by linear probing. A hash may have several values.
///
/// # Invariants
///
/// The number of buckets is a power of two, and at least half of them are empty.
pub(crate) struct HashTable {
    buckets: LargeVec<HashBucket>,
    /// How many more values fit.
    available: usize,
}

/// Where [`HashTable::find`] stopped. It is valid until the table changes.
#[derive(Clone, Copy)]
pub(crate) struct Probe {
    index: usize,
    hash: u32,
    /// The value that was found, or 0.
    pub(crate) value: u32,
}

impl HashTable {
    /// Has room for at least `values`.
    pub(crate) fn new(values: usize) -> Result<Self> {
        let available = values.checked_next_power_of_two().ok_or(E2BIG)?;
        let count = available.checked_mul(2).ok_or(E2BIG)?;
        let buckets = LargeVec::from_elem(HashBucket::default(), count, GFP_KERNEL)?;
        Ok(Self { buckets, available })
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.buckets.len() / 2
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.available == self.capacity()
    }

    #[inline]
    fn wrap(&self, index: usize) -> usize {
        index & self.buckets.len().wrapping_sub(1)
    }

    #[inline]
    fn bucket(&self, index: usize) -> HashBucket {
        self.buckets.get(index).copied().unwrap_or_default()
    }

    /// Finds a value of `hash` that `wanted` accepts, or else the empty bucket for a new one.
    #[inline(always)]
    pub(crate) fn find(&self, hash: u32, mut wanted: impl FnMut(u32) -> bool) -> Probe {
        let mut index = self.wrap(hash as usize);
        loop {
            let HashBucket { hash: found, value } = self.bucket(index);
            if value == 0 || (found == hash && wanted(value)) {
                return Probe { index, hash, value };
            }
            index = self.wrap(index.wrapping_add(1));
        }
    }

    /// Adds or changes the value at `probe`. Returns `false` if the table is too full to add it.
    #[inline]
    pub(crate) fn set(&mut self, probe: Probe, value: u32) -> bool {
        if probe.value == 0 {
            let Some(available) = self.available.checked_sub(1) else {
                return false;
            };
            self.available = available;
        }
        let hash = probe.hash;
        self.store(probe.index, HashBucket { hash, value });
        true
    }

    #[inline]
    fn store(&mut self, index: usize, bucket: HashBucket) {
        if let Some(old) = self.buckets.get_mut(index) {
            *old = bucket;
        }
    }

    /// Removes the value at `probe`, if there is one, and shifts later values back into the gap.
    #[inline]
    pub(crate) fn remove(&mut self, probe: Probe) {
        if probe.value == 0 {
            return;
        }
        let (mut gap, mut index) = (probe.index, probe.index);
        loop {
            index = self.wrap(index.wrapping_add(1));
            let bucket = self.bucket(index);
            if bucket.value == 0 {
                break;
            }
            let displacement = self.wrap(index.wrapping_sub(bucket.hash as usize));
            if displacement >= self.wrap(index.wrapping_sub(gap)) {
                self.store(gap, bucket);
                gap = index;
            }
        }
        self.store(gap, HashBucket::default());
        self.available = self.available.wrapping_add(1);
    }

    /// Removes what is in the bucket at `index`, which may wrap, and returns its hash.
    pub(crate) fn remove_at(&mut self, index: usize) -> Option<u32> {
        let index = self.wrap(index);
        let HashBucket { hash, value } = self.bucket(index);
        self.remove(Probe { index, hash, value });
        (value != 0).then_some(hash)
    }

    /// For each bucket, its hash and value if it is in use.
    pub(crate) fn buckets(&self) -> impl Iterator<Item = Option<(u32, u32)>> + '_ {
        let used = |bucket: &HashBucket| (bucket.value != 0).then_some((bucket.hash, bucket.value));
        self.buckets.iter().map(used)
    }

    /// Rehashes into the buckets of `larger`, which is empty, unless this table is as large.
    ///
    /// `larger` is left with the unused buckets, for the caller to free outside its lock.
    pub(crate) fn grow_into(&mut self, larger: &mut Self) {
        if larger.capacity() > self.capacity() {
            for (hash, value) in self.buckets().flatten() {
                larger.set(larger.find(hash, |_| false), value);
            }
            core::mem::swap(self, larger);
        }
    }
}
