// SPDX-License-Identifier: GPL-2.0

//! The per-CPU magazines of a free list: the lockless fast path of get and put.
//!
//! A magazine is an array of slots, used as a stack by [`Magazines::pop`] and [`Magazines::push`].
//! An entry changes owner by a single `cmpxchg()` on a slot, so neither disables preemption or
//! interrupts. The stack's `top` is only a hint. A race can make it wrong, which sends an operation
//! to the locked path, where [`Magazines::rebalance`] corrects it.
//!
//! A permanently [`DISABLED`] guard slot at each end takes the place of bounds checks:
//!
//! ```text
//! | top | gets | guard | slot 0 | ... | slot depth - 1 | guard |
//! ```

use super::{
    entry::{EntryStack, OwnedEntry},
    PoolLimits, PoolOps,
};
use crate::sys::{cpu, AtomicPtr, LargeVec, ReadOnce};
use core::{
    hint::assert_unchecked,
    marker::PhantomData,
    ptr::{self, NonNull},
};
use kernel::{cpu::nr_cpu_ids, prelude::*};

const MAX_DEPTH: usize = 64;

const EMPTY: *mut c_void = ptr::null_mut();
/// Neither empty nor an entry, so both get and put fail on it.
const DISABLED: *mut c_void = ptr::without_provenance_mut(1);

/// The unit of allocation, which avoids false sharing. Some CPUs prefetch 64-byte cache lines in
/// pairs, and some have 128-byte lines.
#[repr(align(128))]
struct CacheBlock {
    _bytes: [u8; 128],
}

/// The start of a magazine. Its slots and the upper guard follow.
#[repr(C)]
struct MagazineHeader {
    /// The slots below this one are probably full, and the others empty.
    top: ReadOnce<*mut AtomicPtr>,
    gets: ReadOnce<usize>,
    guard: AtomicPtr,
}

/// All the magazines of one free list.
///
/// # Invariants
///
/// - The capacity of `blocks` holds `count` initialised magazines of `depth` slots, `stride` bytes
///   apart. There is one for each possible CPU, or else one for all and `stride` is 0.
/// - The `top` of each points to one of its slots or to its upper guard.
/// - Both guards are `DISABLED`. Each slot is `EMPTY`, `DISABLED`, or owns a raw `OwnedEntry<S>`.
pub(super) struct Magazines<S: PoolOps> {
    blocks: LargeVec<CacheBlock>,
    stride: usize,
    count: usize,
    depth: usize,
    _entries: PhantomData<fn(S) -> S>,
}

impl<S: PoolOps> Magazines<S> {
    /// Creates empty magazines for a free list of up to `entries`. Per-CPU magazines together hold
    /// at most half of that, or one entry each.
    pub(super) fn new(limits: &PoolLimits, entries: usize) -> Result<Self> {
        let (count, depth) = if limits.per_cpu {
            let cpus = nr_cpu_ids() as usize;
            (cpus, entries.checked_div(2 * cpus).unwrap_or(0))
        } else {
            (1, entries)
        };
        let depth = depth.clamp(1, MAX_DEPTH);
        let bytes = size_of::<MagazineHeader>() + (depth + 1) * size_of::<AtomicPtr>();
        let blocks_each = bytes.div_ceil(size_of::<CacheBlock>());
        let mut blocks = LargeVec::<CacheBlock>::with_capacity(count * blocks_each, GFP_KERNEL)?;
        for index in 0..count {
            // SAFETY: The capacity has `blocks_each` blocks for this magazine. They are large
            // enough for the header, `depth` slots and the upper guard, and are aligned for them.
            unsafe {
                let header: *mut MagazineHeader =
                    blocks.as_mut_ptr().add(index * blocks_each).cast();
                let first = header.add(1).cast::<AtomicPtr>();
                header.write(MagazineHeader {
                    top: ReadOnce::new(first),
                    gets: ReadOnce::new(0),
                    guard: AtomicPtr::new(DISABLED),
                });
                (0..depth).for_each(|slot| first.add(slot).write(AtomicPtr::new(EMPTY)));
                first.add(depth).write(AtomicPtr::new(DISABLED));
            }
        }
        // INVARIANT: The magazines were just initialised.
        Ok(Self {
            blocks,
            stride: usize::from(limits.per_cpu) * blocks_each * size_of::<CacheBlock>(),
            count,
            depth,
            _entries: PhantomData,
        })
    }

    /// # Safety
    ///
    /// `index` is below `count`, or is a possible CPU.
    #[inline]
    unsafe fn at(&self, index: usize) -> Magazine<'_> {
        let offset = index.wrapping_mul(self.stride);
        // SAFETY: Either `stride` is 0, or there is a magazine for each possible CPU. So `offset`
        // is that of a magazine in `blocks`.
        let header = unsafe { self.blocks.as_ptr().byte_add(offset) }.cast();
        let depth = &self.depth;
        Magazine { header, depth }
    }

    /// This CPU's magazine. The caller may be on another CPU by the time it uses it.
    #[inline]
    fn local(&self) -> Magazine<'_> {
        // SAFETY: A running CPU is a possible one.
        unsafe { self.at(cpu::current_hint()) }
    }

    fn all(&self) -> impl Iterator<Item = Magazine<'_>> {
        // SAFETY: The index is below `count`.
        (0..self.count).map(|index| unsafe { self.at(index) })
    }

    fn slots(&self) -> impl Iterator<Item = &AtomicPtr> {
        self.all().flat_map(Magazine::slots)
    }

    /// Stores `entry` in `slot` if that is empty, and otherwise hands it back.
    #[inline]
    fn try_store(slot: &AtomicPtr, entry: OwnedEntry<S>) -> Result<(), OwnedEntry<S>> {
        let raw = entry.into_raw();
        // INVARIANT: On success the slot owns the entry.
        match slot.cmpxchg(EMPTY, raw) {
            Ok(_) => Ok(()),
            // SAFETY: `raw` is from `into_raw`, and the slot did not take it.
            Err(_) => Err(unsafe { OwnedEntry::from_raw(raw) }),
        }
    }

    /// Takes an entry from this CPU's magazine.
    #[inline(always)]
    pub(super) fn pop(&self) -> Option<OwnedEntry<S>> {
        let raw = self.local().pop()?;
        // SAFETY: The slot owned this entry, and the exchange transferred it to us. That is fully
        // ordered, so we see what the last holder wrote. An entry that left the slot and came back
        // meanwhile is as good as any other.
        Some(unsafe { OwnedEntry::from_raw(raw.as_ptr()) })
    }

    /// Puts `entry` in this CPU's magazine of its own free list, or hands it back.
    #[inline]
    pub(super) fn push(entry: OwnedEntry<S>) -> Result<(), OwnedEntry<S>> {
        // Move `top` first: once the slot is filled, another CPU may free the magazine.
        let slot = entry.free_list().magazines.local().advance_top();
        let Some(slot) = slot.map(ptr::from_ref) else {
            return Err(entry);
        };
        // SAFETY: The entry keeps its free list allocated until the exchange gives it away, and
        // that is the last access.
        Self::try_store(unsafe { &*slot }, entry)
    }

    /// Uses `depot` to make this CPU's magazine half full, plus one entry after a put.
    pub(super) fn rebalance(&self, depot: &mut EntryStack<S>, after_put: bool) {
        let magazine = self.local();
        let slots = magazine.slots();
        let target = slots.len() / 2 + usize::from(after_put);
        for raw in slots.iter().skip(target).filter_map(take) {
            // SAFETY: The slot owned this entry, and the exchange transferred it to us.
            depot.push(unsafe { OwnedEntry::from_raw(raw.as_ptr()) });
        }
        let mut len = 0;
        for (index, slot) in slots.iter().take(target).enumerate() {
            if slot.read() == EMPTY {
                let Some(entry) = depot.pop() else { continue };
                if let Err(entry) = Self::try_store(slot, entry) {
                    depot.push(entry);
                }
            }
            len = index + 1;
        }
        magazine.set_len(len);
    }

    /// Moves every entry to `depot`, and makes `pop` and `push` fail until `enable`.
    pub(super) fn disable(&self, depot: &mut EntryStack<S>) {
        for slot in self.slots() {
            let raw = slot.xchg(DISABLED);
            if is_entry(raw) {
                // SAFETY: The slot owned this entry, and the exchange transferred it to us.
                depot.push(unsafe { OwnedEntry::from_raw(raw) });
            }
        }
    }

    pub(super) fn enable(&self) {
        self.all().for_each(|magazine| magazine.set_len(0));
        for slot in self.slots() {
            let _ = slot.cmpxchg(DISABLED, EMPTY);
        }
    }

    pub(super) fn slot_count(&self) -> usize {
        self.count * self.depth
    }

    /// Counts the entries by reading every slot.
    pub(super) fn count(&self) -> usize {
        let mut count = 0;
        for slot in self.slots() {
            count += usize::from(is_entry(slot.read()));
        }
        count
    }

    /// Estimates the number of entries with one read for each CPU. Only valid while enabled.
    pub(super) fn estimate(&self) -> usize {
        self.all().map(Magazine::len).sum()
    }

    /// Estimates the number of entries in this CPU's magazine.
    pub(super) fn local_estimate(&self) -> usize {
        self.local().len()
    }

    /// The number of gets that the magazines have satisfied.
    pub(super) fn gets(&self) -> u64 {
        let each = self.all().map(|one| one.header().gets.get() as u64);
        each.fold(0, u64::wrapping_add)
    }
}

/// One magazine.
///
/// # Invariants
///
/// `header` starts a magazine of the [`Magazines`] that `depth` is borrowed from.
#[derive(Clone, Copy)]
struct Magazine<'a> {
    header: *const MagazineHeader,
    depth: &'a usize,
}

impl<'a> Magazine<'a> {
    #[inline]
    fn header(self) -> &'a MagazineHeader {
        // SAFETY: The header is initialised, and its `Magazines` is borrowed for `'a`.
        unsafe { &*self.header }
    }

    fn first(self) -> *mut AtomicPtr {
        self.header.wrapping_add(1).cast_mut().cast()
    }

    fn slots(self) -> &'a [AtomicPtr] {
        // SAFETY: `depth` initialised slots follow the header, and are borrowed for `'a`.
        unsafe { core::slice::from_raw_parts(self.first(), *self.depth) }
    }

    /// Takes the entry from the slot below `top`, if there is one.
    #[inline]
    fn pop(self) -> Option<NonNull<c_void>> {
        let header = self.header();
        // SAFETY: `top` is at least the first slot, which the lower guard precedes.
        let below = unsafe { header.top.get().sub(1) };
        // SAFETY: `below` is a slot or the lower guard, and so an initialised `AtomicPtr`.
        let taken = take(unsafe { &*below })?;
        // INVARIANT: `below` is a slot, since `take` fails on the guard.
        header.top.set(below);
        header.gets.set(header.gets.get().wrapping_add(1));
        Some(taken)
    }

    /// If the slot at `top` looks empty, moves `top` past it and returns it for the caller to fill.
    #[inline]
    fn advance_top(self) -> Option<&'a AtomicPtr> {
        let top = self.header().top.get();
        // SAFETY: `top` is a slot or the upper guard, and so an initialised `AtomicPtr`.
        let slot = unsafe {
            assert_unchecked(!top.is_null());
            &*top
        };
        if slot.read() != EMPTY {
            return None;
        }
        // INVARIANT: `top` was a slot, since the guard is never empty.
        self.header().top.set(top.wrapping_add(1));
        Some(slot)
    }

    /// The number of slots below `top`.
    fn len(self) -> usize {
        (self.header().top.get().addr() - self.first().addr()) / size_of::<AtomicPtr>()
    }

    fn set_len(self, len: usize) {
        // INVARIANT: `top` is at most the upper guard.
        let top = self.first().wrapping_add(len.min(*self.depth));
        self.header().top.set(top);
    }
}

#[inline]
fn is_entry(value: *mut c_void) -> bool {
    value.addr() > DISABLED.addr()
}

/// Empties `slot` if it has an entry, and returns the entry.
#[inline]
fn take(slot: &AtomicPtr) -> Option<NonNull<c_void>> {
    let seen = slot.read();
    if !is_entry(seen) {
        return None;
    }
    let old = slot.cmpxchg(seen, EMPTY).ok()?;
    // SAFETY: `old` equals `seen`, which is an entry. Without this, the compiler tests it again.
    unsafe { assert_unchecked(!old.is_null()) };
    NonNull::new(old)
}
