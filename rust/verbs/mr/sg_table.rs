// SPDX-License-Identifier: GPL-2.0

//! The scatterlist behind one MR, and its DMA mapping.
//!
//! An [`SgTable`] is allocated with its MR, and refilled for each I/O. A [`CoherentSgTable`] is
//! mapped once, for memory that stays registered.

use super::{
    fragments::{chain_ptr, dma_len, PageFragment, SgIter, SG_CHAIN, SG_END, SG_FLAGS},
    DmaList, MappedSg, PhysRange, RawMr,
};
use crate::{
    bindings,
    sys::{cold_path, kvfree_atomic, log_err, phys_to_page, KVmallocAtomicFree},
    verbs::{adapter::Adapter, dma::Dma},
};
use core::{alloc::Layout, mem::ManuallyDrop, num::NonZeroUsize, ptr::NonNull};
use kernel::{
    alloc::{Allocator, Flags, NumaNode},
    dma::DataDirection,
    page::PAGE_SIZE,
    prelude::*,
};

/// The size of the next chunk of a list for `capacity` entries, of which `left` have none yet, and
/// how many then remain. All chunks but the last end in a chain link.
///
/// One allocation would be rounded up to a power of two, which nearly doubles that of 257 entries.
/// So this splits off a power of two at a time, until rounding wastes at most a sixteenth.
const fn next_chunk(left: usize, capacity: usize) -> (usize, usize) {
    let waste = left.next_power_of_two() - left;
    if waste <= 1 || waste <= capacity / 16 {
        return (left, 0);
    }
    let below = 1 << left.ilog2();
    (below, left - (below - 1))
}

fn chunk_lens(capacity: usize) -> impl Iterator<Item = usize> {
    let mut left = capacity;
    core::iter::from_fn(move || {
        let len;
        (len, left) = next_chunk(NonZeroUsize::new(left)?.get(), capacity);
        Some(len)
    })
}

// Links and rounding take at most a tenth of a list's memory, or four entries of a short one.
const _: () = {
    let mut capacity = 1;
    while capacity <= 4096 {
        let (mut left, mut allocated) = (capacity, 0);
        while left != 0 {
            let (len, rest) = next_chunk(left, capacity);
            (left, allocated) = (rest, allocated + len.next_power_of_two());
        }
        assert!(allocated - capacity <= allocated / 10 || allocated - capacity <= 4);
        capacity += 1;
    }
};

/// The fragments that an MR covers, copied or borrowed, and their DMA mapping.
///
/// It may be dropped in any context. That does not unmap it: see [`SgTable::clear`].
///
/// # Invariants
///
/// - `entries` owns an initialised scatterlist of `capacity` entries, in [`chunk_lens`] chunks.
/// - `list` is `entries`, or a ULP's list that stays valid and unchanged until the table is cleared.
/// - The first `len` entries of `list` have pages, and the first `mapped` have DMA addresses.
///   Neither count is above `capacity`.
/// - If both are non-zero, this table DMA-mapped the `len` entries on `device` in `direction`: with
///   `dma_map_page()` if `as_page` is set, and else as a list. Otherwise `tail` follows the last
///   entry that is in use.
pub(crate) struct SgTable {
    entries: NonNull<bindings::scatterlist>,
    list: *mut bindings::scatterlist,
    tail: *mut bindings::scatterlist,
    device: *mut bindings::ib_device,
    capacity: u32,
    len: u32,
    mapped: u32,
    direction: DataDirection,
    as_page: bool,
    /// There is an IOMMU, behind which `dma_map_page()` costs more than a list of one entry.
    translated: bool,
}

// SAFETY: Neither the list nor the DMA API is tied to a thread.
unsafe impl Send for SgTable {}

/// Sets the entry at `tail`, or behind the chain link there, and returns the new tail.
///
/// # Safety
///
/// `tail` is an entry or a chain link of a list that the caller may write.
#[inline]
unsafe fn set_entry(
    mut tail: *mut bindings::scatterlist,
    fragment: PageFragment,
) -> *mut bindings::scatterlist {
    let mut link = fragment.page.expose_provenance();
    // SAFETY: `tail` is valid, and so is the entry that a link points to.
    let entry = unsafe {
        if (*tail).page_link & SG_FLAGS != 0 {
            cold_path();
            if (*tail).page_link & SG_CHAIN != 0 {
                tail = chain_ptr((*tail).page_link);
            }
            link |= (*tail).page_link & SG_END;
        }
        &mut *tail
    };
    (entry.page_link, entry.offset, entry.length) = (link, fragment.offset, fragment.len);
    // An IOMMU marks a list that it bounced, and never takes the mark off.
    #[cfg(CONFIG_NEED_SG_DMA_FLAGS)]
    {
        entry.dma_flags = 0;
    }
    tail.wrapping_add(1)
}

impl SgTable {
    /// An estimate of the memory for a table of `pages` entries, together with its MR.
    pub(crate) fn bytes_with_mr(pages: usize) -> usize {
        let list = pages.saturating_mul(size_of::<bindings::scatterlist>());
        list.saturating_add(RawMr::bytes(pages))
    }

    pub(crate) fn new(
        adapter: &Adapter,
        capacity: u32,
        flags: Flags,
        node: NumaNode,
    ) -> Result<Self> {
        if capacity > c_int::MAX as u32 {
            return Err(EINVAL);
        }
        let alloc_chunk = |len: usize| {
            let layout = Layout::array::<bindings::scatterlist>(len).map_err(|_| ENOMEM)?;
            let chunk = KVmallocAtomicFree::alloc(layout, flags, node)?.cast();
            // SAFETY: The allocation has room for `len` entries, which is not 0.
            unsafe { bindings::sg_init_table(chunk.as_ptr(), len as u32) };
            Ok::<_, Error>(chunk)
        };
        let mut lens = chunk_lens(capacity as usize);
        let mut len = lens.next().ok_or(EINVAL)?;
        let mut chunk = alloc_chunk(len)?;
        // INVARIANT: The list is empty. If a chunk cannot be added, it is only dropped.
        let table = Self {
            entries: chunk,
            list: chunk.as_ptr(),
            tail: chunk.as_ptr(),
            device: adapter.as_raw(),
            capacity,
            len: 0,
            mapped: 0,
            direction: DataDirection::None,
            as_page: false,
            // SAFETY: Tables are made only for objects under the adapter, so it is not released.
            translated: unsafe { Dma::of(adapter).is_translated() },
        };
        for next_len in lens {
            let next = alloc_chunk(next_len)?;
            let link = next.as_ptr().expose_provenance() | SG_CHAIN;
            // SAFETY: `chunk` has `len` initialised entries, and is ours alone.
            unsafe { chunk.add(len - 1).as_mut() }.page_link = link;
            (chunk, len) = (next, next_len);
        }
        Ok(table)
    }

    /// Whether the table has a DMA mapping of its own to undo.
    #[inline]
    pub(crate) fn has_pages(&self) -> bool {
        self.len != 0
    }

    /// Appends to a list that is not mapped. Fails with `E2BIG` if it is full.
    ///
    /// # Safety
    ///
    /// `fragment` is a physical range of memory with `struct page`s, shorter than 4 GiB.
    #[inline]
    pub(crate) unsafe fn push(&mut self, fragment: PhysRange) -> Result {
        if self.len == self.capacity || self.mapped != 0 {
            return Err(E2BIG);
        }
        let fragment = PageFragment {
            // SAFETY: The fragment has `struct page`s.
            page: unsafe { phys_to_page(fragment.address) },
            offset: (fragment.address as usize % PAGE_SIZE) as u32,
            len: fragment.len as u32,
        };
        // SAFETY: The list is not full, so there is an entry at `tail` or behind it.
        self.tail = unsafe { set_entry(self.tail, fragment) };
        self.len += 1;
        Ok(())
    }

    /// Fills an empty table from `first` and then `rest`, in one pass, up to `limit` bytes. Returns
    /// the number of bytes, or `None` if the fragments are not fit for one MR as they are: one is
    /// empty, two meet at an offset with a bit of `gap_mask`, or they are too many.
    #[inline(always)]
    pub(super) fn fill(
        &mut self,
        first: PageFragment,
        mut rest: impl Iterator<Item = PageFragment>,
        limit: u32,
        gap_mask: u32,
    ) -> Option<u32> {
        if self.len | self.mapped != 0 {
            return None;
        }
        let (mut tail, mut room) = (self.entries.as_ptr(), self.capacity);
        let (mut fragment, mut left, mut gaps) = (first, limit, 0);
        loop {
            // One test finds both an empty fragment and the one that reaches the limit.
            if fragment.len.wrapping_sub(1) >= left.wrapping_sub(1) {
                if fragment.len == 0 {
                    return None;
                }
                fragment.len = core::mem::take(&mut left);
                // SAFETY: `room` is not 0, so there is an entry at `tail` or behind it.
                tail = unsafe { set_entry(tail, fragment) };
                break;
            }
            // SAFETY: `room` is not 0, so there is an entry at `tail` or behind it.
            tail = unsafe { set_entry(tail, fragment) };
            left = left.wrapping_sub(fragment.len);
            let Some(next) = rest.next() else { break };
            gaps |= fragment.offset.wrapping_add(fragment.len) | next.offset;
            (fragment, room) = (next, room.wrapping_sub(1));
            if room == 0 {
                return None;
            }
        }
        if gaps & gap_mask != 0 {
            return None;
        }
        // INVARIANT: That many entries were just set.
        (self.tail, self.len) = (tail, self.capacity.wrapping_sub(room).wrapping_add(1));
        Some(limit.wrapping_sub(left))
    }

    /// Like [`SgTable::fill`], but uses all of `list` in place, if it has less than `limit` bytes.
    ///
    /// # Safety
    ///
    /// The entries have pages. Nobody else accesses them until the table is cleared, and nothing is
    /// appended meanwhile.
    #[inline(always)]
    pub(super) unsafe fn borrow(&mut self, list: SgIter, limit: u32, gap_mask: u32) -> Option<u32> {
        if self.len | self.mapped != 0 || list.left > self.capacity {
            return None;
        }
        let mut rest = list;
        // SAFETY: The entries have pages.
        let mut fragment = unsafe { rest.next_pages() }?;
        let (mut total, mut gaps) = (0u64, 0);
        for _ in 1..list.left {
            // SAFETY: The entries have pages.
            let next = unsafe { rest.next_pages() }.filter(|_| fragment.len != 0)?;
            gaps |= fragment.offset.wrapping_add(fragment.len) | next.offset;
            (total, fragment) = (total.wrapping_add(fragment.len.into()), next);
        }
        let total = u32::try_from(total.wrapping_add(fragment.len.into())).ok()?;
        if fragment.len == 0 || total >= limit || gaps & gap_mask != 0 {
            return None;
        }
        // INVARIANT: The list has that many entries, and outlives its use here.
        (self.list, self.len) = (list.next, list.left);
        Some(total)
    }

    /// Appends a range that the ULP has DMA-mapped, and will unmap, to a list that has only such
    /// ranges. Fails with `E2BIG` if it is full.
    #[inline]
    pub(crate) fn push_mapped(&mut self, fragment: PhysRange) -> Result {
        if self.mapped == self.capacity || self.len != 0 {
            return Err(E2BIG);
        }
        let mut entry = self.tail;
        // SAFETY: The list is not full, so there is an entry at `tail` or behind it.
        unsafe {
            if (*entry).page_link & SG_CHAIN != 0 {
                entry = chain_ptr((*entry).page_link);
            }
            (*entry).dma_address = fragment.address as bindings::dma_addr_t;
            *dma_len(entry) = fragment.len as u32;
        }
        self.tail = entry.wrapping_add(1);
        self.mapped += 1;
        Ok(())
    }

    /// DMA-maps the fragments. Any context. Fails with `EINVAL` or `ENOMEM`.
    ///
    /// # Safety
    ///
    /// The adapter is not released, and the fragments stay allocated, until the list is cleared.
    #[inline(always)]
    pub(crate) unsafe fn map(&mut self, direction: DataDirection) -> Result {
        if self.len == 0 || self.mapped != 0 {
            return Err(EINVAL);
        }
        let (entries, len) = (self.list, self.len as c_int);
        // SAFETY: The first entry is valid, and has pages.
        let first = unsafe { &mut *entries };
        let page = core::ptr::with_exposed_provenance_mut(first.page_link & !SG_FLAGS);
        // One fragment is cheaper without the list calls, but only those take peer-to-peer memory.
        // SAFETY: `page` points to a `struct page`.
        let is_ram = || !unsafe { bindings::ibal_helper_is_zone_device_page(page) };
        self.as_page = len == 1 && !self.translated && is_ram();
        let mapped = if self.as_page {
            let (dma, offset) = (Dma(self.device), first.offset as usize);
            // SAFETY: The device and the fragment stay valid until `clear`, which unmaps it.
            let mapping = unsafe { dma.map_page(page, offset, first.length, direction) }?;
            first.dma_address = ManuallyDrop::new(mapping).address() as bindings::dma_addr_t;
            // SAFETY: The field is in the first entry.
            unsafe { *dma_len(first) = first.length };
            1
        } else {
            // SAFETY: The device is valid, and the first `len` entries have allocated pages.
            unsafe {
                bindings::ibal_helper_ib_dma_map_sg(self.device, entries, len, direction as c_int)
            }
        };
        if mapped <= 0 {
            return Err(ENOMEM);
        }
        // INVARIANT: The mapping was just made.
        self.mapped = mapped as u32;
        self.direction = direction;
        Ok(())
    }

    /// The entries that have DMA addresses. An IOMMU can make them fewer than the fragments.
    #[inline]
    pub(super) fn mapped(&self) -> MappedSg {
        (self.list, self.mapped as c_int)
    }

    /// The same entries, to walk.
    #[inline]
    pub(crate) fn dma_list(&self) -> DmaList<'_> {
        let (next, left) = (self.list, self.mapped);
        // SAFETY: That many entries have DMA addresses, and the table stays borrowed.
        unsafe { DmaList::new(SgIter { next, left }) }
    }

    /// Unmaps and empties the list. Any context.
    #[inline]
    pub(crate) fn clear(&mut self) {
        // SAFETY: While the table is mapped, the caller of `map` keeps the device valid.
        if self.mapped != 0 && self.len != 0 && unsafe { Dma(self.device).needs_unmap() } {
            // SAFETY: Both counts are non-zero, so `map` has mapped the table.
            unsafe { self.unmap() };
        }
        self.leak();
    }

    /// # Safety
    ///
    /// [`SgTable::map`] has mapped the table, and the caller empties it next.
    #[inline(never)]
    unsafe fn unmap(&mut self) {
        let (device, entries, direction) = (self.device, self.list, self.direction as c_int);
        if self.as_page {
            // SAFETY: The first entry is valid, and `map` gave it this DMA address.
            let (address, len) = unsafe { ((*entries).dma_address, (*entries).length as usize) };
            // SAFETY: `map` mapped that range in `direction`, and its caller keeps the device valid.
            unsafe { bindings::ibal_helper_ib_dma_unmap_single(device, address, len, direction) };
        } else {
            let len = self.len as c_int;
            // SAFETY: `map` mapped these `len` entries in `direction`, and its caller keeps the
            // device valid. The DMA API wants the count that it was given, not the one it returned.
            unsafe { bindings::ibal_helper_ib_dma_unmap_sg(device, entries, len, direction) };
        }
    }

    /// Empties the list without unmapping it, so the memory stays DMA-mapped permanently.
    #[inline]
    pub(crate) fn leak(&mut self) {
        (self.list, self.tail) = (self.entries.as_ptr(), self.entries.as_ptr());
        (self.len, self.mapped) = (0, 0);
    }
}

impl Drop for SgTable {
    fn drop(&mut self) {
        let mut chunk = self.entries.as_ptr();
        for len in chunk_lens(self.capacity as usize) {
            // SAFETY: The chunk has `len` initialised entries.
            let link = unsafe { (*chunk.add(len - 1)).page_link };
            // SAFETY: It is a non-empty allocation from `KVmalloc`, and this is its last use.
            unsafe { kvfree_atomic(NonNull::new_unchecked(chunk.cast())) };
            if link & SG_CHAIN == 0 {
                break;
            }
            chunk = chain_ptr(link);
        }
    }
}

const COHERENT: c_ulong = bindings::DMA_ATTR_REQUIRE_COHERENT as c_ulong;

/// A mapping that needs no DMA sync, and so has no bounce buffer. Dropping it unmaps it.
///
/// # Invariants
///
/// The table is empty, or mapped with `COHERENT` on an adapter that is not released.
pub(crate) struct CoherentSgTable(SgTable);

impl CoherentSgTable {
    /// DMA-maps `table`. Fails with `EOPNOTSUPP`, or with `EINVAL` if it is empty or mapped.
    ///
    /// # Safety
    ///
    /// The adapter is not released, and the fragments stay allocated, until the result is dropped.
    pub(crate) unsafe fn map(mut table: SgTable, direction: DataDirection) -> Result<Self> {
        if table.len == 0 || table.mapped != 0 {
            return Err(EINVAL);
        }
        let (device, sg, len) = (table.device, table.entries.as_ptr(), table.len as c_int);
        let dir = direction as c_int;
        // SAFETY: The device is valid, and the first `len` entries have allocated pages.
        let mapped =
            unsafe { bindings::ibal_helper_ib_dma_map_sg_attrs(device, sg, len, dir, COHERENT) };
        if mapped <= 0 {
            let why = "the device cannot map it, or only through a bounce buffer or a cache flush";
            return Err(log_err!(
                EOPNOTSUPP,
                "memory cannot stay registered: {}",
                why
            ));
        }
        // INVARIANT: The mapping was just made.
        table.mapped = mapped as u32;
        table.direction = direction;
        Ok(Self(table))
    }

    pub(crate) fn table(&self) -> &SgTable {
        &self.0
    }

    /// Frees the table without unmapping it, so the memory stays DMA-mapped permanently.
    pub(crate) fn leak(mut self) {
        self.0.leak();
    }
}

impl Drop for CoherentSgTable {
    fn drop(&mut self) {
        let (device, sg, len) = (self.0.device, self.0.entries.as_ptr(), self.0.len as c_int);
        let dir = self.0.direction as c_int;
        if self.0.mapped != 0 {
            // SAFETY: `map` made this mapping with these arguments, and the device is still valid.
            unsafe { bindings::ibal_helper_ib_dma_unmap_sg_attrs(device, sg, len, dir, COHERENT) }
        }
    }
}
