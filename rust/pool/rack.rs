// SPDX-License-Identifier: GPL-2.0

//! The memory of a shelf's magazines, laid out so that a get or put needs no bounds check.

use super::PoolLimits;
use crate::sys::{atomic_ptr::AtomicPtr, cpu, memory::LargeVec, read_once::ReadOnce};
use core::{
    hint::assert_unchecked,
    ptr::{self, NonNull},
};
use kernel::{cpu::nr_cpu_ids, prelude::*};

const MAX_SLOTS: usize = 64;

pub(super) const EMPTY: *mut c_void = ptr::null_mut();
/// Neither empty nor an entry, so both get and put fail on it.
pub(super) const SEALED: *mut c_void = ptr::without_provenance_mut(1);

/// No two CPUs share one. Some fetch 64-byte lines in pairs, and some have lines this long.
#[repr(align(128))]
struct Block {
    _bytes: [u8; 128],
}

/// A magazine is this, then its slots, and then one more that is always `SEALED`.
#[repr(C)]
struct Head {
    /// The slots below this one are probably full, and the others empty.
    top: ReadOnce<*mut AtomicPtr>,
    gets: ReadOnce<usize>,
    /// Always `SEALED`.
    floor: AtomicPtr,
}

/// # Invariants
///
/// The capacity of `blocks` holds `count` initialised magazines of `depth` slots, `stride` bytes
/// apart. There is one for each possible CPU, or else one for all and `stride` is 0. The `top` of
/// each points to one of its slots, or just past them.
pub(super) struct PerCpuMagazines {
    blocks: LargeVec<Block>,
    stride: usize,
    count: usize,
    depth: usize,
}

impl PerCpuMagazines {
    /// Makes empty magazines that together hold at most half of `entries`, or one entry each.
    pub(super) fn new(limits: &PoolLimits, entries: usize) -> Result<Self> {
        let (count, depth) = match (limits.per_cpu, nr_cpu_ids() as usize) {
            (true, cpus) => (cpus, entries.checked_div(2 * cpus).unwrap_or(0)),
            (false, _) => (1, entries),
        };
        let depth = depth.clamp(1, MAX_SLOTS);
        let bytes = size_of::<Head>() + (depth + 1) * size_of::<AtomicPtr>();
        let each = bytes.div_ceil(size_of::<Block>());
        let mut blocks = LargeVec::<Block>::with_capacity(count * each, GFP_KERNEL)?;
        for index in 0..count {
            let head = blocks
                .as_mut_ptr()
                .wrapping_add(index * each)
                .cast::<Head>();
            let first = head.wrapping_add(1).cast::<AtomicPtr>();
            let (top, gets, floor) = (
                ReadOnce::new(first),
                ReadOnce::new(0),
                AtomicPtr::new(SEALED),
            );
            // SAFETY: The magazine's blocks have room for all of this, and are aligned for it.
            unsafe {
                head.write(Head { top, gets, floor });
                (0..depth).for_each(|slot| first.add(slot).write(AtomicPtr::new(EMPTY)));
                first.add(depth).write(AtomicPtr::new(SEALED));
            }
        }
        // INVARIANT: The magazines were just initialised.
        Ok(Self {
            blocks,
            stride: usize::from(limits.per_cpu) * each * size_of::<Block>(),
            count,
            depth,
        })
    }

    /// # Safety
    ///
    /// `index` is below `count`, or is a possible CPU.
    #[inline]
    unsafe fn at(&self, index: usize) -> Magazine<'_> {
        let offset = index.wrapping_mul(self.stride);
        // SAFETY: By the invariant, a magazine starts there.
        let head = unsafe { self.blocks.as_ptr().byte_add(offset) }.cast();
        Magazine { head, rack: self }
    }

    /// This CPU's. The caller may be on another by the time it uses that.
    #[inline]
    pub(super) fn local(&self) -> Magazine<'_> {
        // SAFETY: A CPU that runs is possible.
        unsafe { self.at(cpu::current_hint()) }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Magazine<'_>> {
        // SAFETY: The index is below `count`.
        (0..self.count).map(|index| unsafe { self.at(index) })
    }

    pub(super) fn slot_count(&self) -> usize {
        self.count * self.depth
    }
}

/// # Invariants
///
/// `head` starts a magazine of `rack`.
#[derive(Clone, Copy)]
pub(super) struct Magazine<'a> {
    head: *const Head,
    rack: &'a PerCpuMagazines,
}

impl<'a> Magazine<'a> {
    #[inline]
    fn head(self) -> &'a Head {
        // SAFETY: By the invariant.
        unsafe { &*self.head }
    }

    fn first(self) -> *mut AtomicPtr {
        self.head.wrapping_add(1).cast_mut().cast()
    }

    pub(super) fn slots(self) -> &'a [AtomicPtr] {
        // SAFETY: By the invariants, that many slots follow the head.
        unsafe { core::slice::from_raw_parts(self.first(), self.rack.depth) }
    }

    /// Empties the slot below the top, and returns what it held unless that is `EMPTY` or `SEALED`.
    #[inline]
    pub(super) fn pop(self) -> Option<NonNull<c_void>> {
        let head = self.head();
        // SAFETY: By the invariants, there is a slot or the floor below `top`.
        let below = unsafe { head.top.get().sub(1) };
        // SAFETY: As above.
        let taken = take(unsafe { &*below })?;
        // INVARIANT: Nothing can be taken from the floor.
        head.top.set(below);
        head.gets.set(head.gets.get().wrapping_add(1));
        Some(taken)
    }

    /// Moves the top past its slot, if that seems empty, for the caller to fill.
    #[inline]
    pub(super) fn advance(self) -> Option<&'a AtomicPtr> {
        let top = self.head().top.get();
        // SAFETY: By the invariants, it is a slot or the sealed one past them.
        let slot = unsafe {
            assert_unchecked(!top.is_null());
            &*top
        };
        if slot.read() != EMPTY {
            return None;
        }
        // INVARIANT: The one past the slots is never empty.
        self.head().top.set(top.wrapping_add(1));
        Some(slot)
    }

    /// How many slots, from the first, are probably full.
    pub(super) fn height(self) -> usize {
        (self.head().top.get().addr() - self.first().addr()) / size_of::<AtomicPtr>()
    }

    pub(super) fn set_height(self, height: usize) {
        // INVARIANT: It is at most just past the slots.
        let top = self.first().wrapping_add(height.min(self.rack.depth));
        self.head().top.set(top);
    }

    pub(super) fn gets(self) -> usize {
        self.head().gets.get()
    }
}

#[inline]
pub(super) fn is_entry(value: *mut c_void) -> bool {
    value.addr() > SEALED.addr()
}

/// Empties `slot` if it has an entry, and returns that.
#[inline]
pub(super) fn take(slot: &AtomicPtr) -> Option<NonNull<c_void>> {
    let seen = slot.read();
    if !is_entry(seen) {
        return None;
    }
    let held = slot.cmpxchg(seen, EMPTY)?;
    // SAFETY: It equals `seen`. The compiler would test it again.
    unsafe { assert_unchecked(!held.is_null()) };
    NonNull::new(held)
}
