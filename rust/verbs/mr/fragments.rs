// SPDX-License-Identifier: GPL-2.0

//! Walks over the kernel's lists of pages, without a call into C for each entry.
//!
//! [`SgIter`] reads a scatterlist, and [`BvecIter`] the vector behind an `iov_iter`. Each can give
//! its entries as [`PageFragment`]s.

use super::PhysRange;
use crate::{bindings, sys::page_to_phys};
use kernel::page::PAGE_SIZE;

pub(super) const SG_CHAIN: usize = bindings::SG_CHAIN as usize;
pub(super) const SG_END: usize = bindings::SG_END as usize;
pub(super) const SG_FLAGS: usize = SG_CHAIN | SG_END;

/// Physically contiguous bytes, which start `offset` bytes after the start of `page`.
///
/// # Invariants
///
/// `page` points to a `struct page`.
#[derive(Clone, Copy)]
pub(super) struct PageFragment {
    pub(super) page: *mut bindings::page,
    pub(super) offset: u32,
    pub(super) len: u32,
}

impl From<PageFragment> for PhysRange {
    #[inline]
    fn from(fragment: PageFragment) -> Self {
        // SAFETY: `page` points to a `struct page`.
        let start = unsafe { page_to_phys(fragment.page) };
        Self {
            address: start.wrapping_add(fragment.offset.into()),
            len: fragment.len as usize,
        }
    }
}

/// `sg_chain_ptr()`, for an entry with this `page_link`.
#[inline]
pub(super) fn chain_ptr(page_link: usize) -> *mut bindings::scatterlist {
    core::ptr::with_exposed_provenance_mut(page_link & !SG_FLAGS)
}

/// The field behind `sg_dma_len()`.
#[inline]
pub(super) fn dma_len(sg: *mut bindings::scatterlist) -> *mut u32 {
    #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
    const OFFSET: usize = core::mem::offset_of!(bindings::scatterlist, dma_length);
    #[cfg(not(CONFIG_NEED_SG_DMA_LENGTH))]
    const OFFSET: usize = core::mem::offset_of!(bindings::scatterlist, length);
    sg.wrapping_byte_add(OFFSET).cast()
}

/// The first `left` entries of a scatterlist, or fewer if it ends.
///
/// # Invariants
///
/// Unless `left` is 0, `next` is an entry or a chain link of a list that is valid and unchanged.
#[derive(Clone, Copy)]
pub(super) struct SgIter {
    pub(super) next: *mut bindings::scatterlist,
    pub(super) left: u32,
}

impl SgIter {
    /// `sg_next()`. Returns the entry, and its `page_link` without the flags.
    #[inline(always)]
    fn advance(&mut self) -> Option<(*mut bindings::scatterlist, usize)> {
        self.left = self.left.checked_sub(1)?;
        let mut entry = self.next;
        // SAFETY: `left` was not 0, so `entry` is valid.
        let mut link = unsafe { (*entry).page_link };
        if link & SG_FLAGS != 0 {
            crate::sys::cold_path();
            if link & SG_CHAIN != 0 {
                entry = chain_ptr(link);
                // SAFETY: A chain link points to an entry of the same list.
                link = unsafe { (*entry).page_link };
            }
            if link & SG_END != 0 {
                self.left = 0;
            }
            link &= !SG_FLAGS;
        }
        // INVARIANT: Every entry but the last is followed by another, or by a link.
        self.next = entry.wrapping_add(1);
        Some((entry, link))
    }

    /// The pages of the next entry.
    ///
    /// # Safety
    ///
    /// The entries have pages.
    #[inline(always)]
    pub(super) unsafe fn next_pages(&mut self) -> Option<PageFragment> {
        let (entry, link) = self.advance()?;
        // SAFETY: `entry` is valid.
        let (offset, len) = unsafe { ((*entry).offset, (*entry).length) };
        let page = core::ptr::with_exposed_provenance_mut(link);
        // INVARIANT: The entry has a page.
        Some(PageFragment { page, offset, len })
    }

    /// # Safety
    ///
    /// The entries have pages.
    #[inline]
    pub(super) unsafe fn into_pages(self) -> SgPages {
        SgPages(self)
    }

    /// The DMA address and length of the next entry.
    #[inline(always)]
    pub(super) fn next_dma(&mut self) -> Option<PhysRange> {
        let (entry, _) = self.advance()?;
        // SAFETY: `entry` is valid.
        let (address, len) = unsafe { ((*entry).dma_address, *dma_len(entry) as usize) };
        Some(PhysRange { address, len })
    }
}

/// # Invariants
///
/// The entries have pages.
pub(super) struct SgPages(SgIter);

impl Iterator for SgPages {
    type Item = PageFragment;

    #[inline(always)]
    fn next(&mut self) -> Option<PageFragment> {
        // SAFETY: The entries have pages.
        unsafe { self.0.next_pages() }
    }
}

/// What is left of an `ITER_BVEC`, one page at a time: a folio may be too long to bounce.
///
/// # Invariants
///
/// From `done` bytes into `next`, a valid and unchanged vector has at least `left` bytes.
#[derive(Clone, Copy)]
pub(super) struct BvecIter {
    next: *const bindings::bio_vec,
    done: u32,
    pub(super) left: usize,
}

impl BvecIter {
    /// Returns `None` for another kind of iterator.
    ///
    /// # Safety
    ///
    /// `iter` is valid, and so is its vector, unchanged, while the result is used.
    #[inline]
    pub(super) unsafe fn of(iter: &bindings::iov_iter) -> Option<Self> {
        if u32::from(iter.iter_type) != bindings::iter_type_ITER_BVEC {
            return None;
        }
        // SAFETY: These are the members that an `ITER_BVEC` uses.
        let (next, left) = unsafe {
            let vector = iter.__bindgen_anon_1.__bindgen_anon_1.as_ref();
            (vector.__bindgen_anon_1.bvec, vector.count)
        };
        let done = iter.iov_offset as u32;
        Some(Self { next, done, left })
    }
}

impl Iterator for BvecIter {
    type Item = PageFragment;

    #[inline(always)]
    fn next(&mut self) -> Option<PageFragment> {
        while self.left != 0 {
            // SAFETY: Bytes are left, so `next` is an element of the vector.
            let bvec = unsafe { &*self.next };
            let rest = bvec.bv_len.saturating_sub(self.done) as usize;
            let start = bvec.bv_offset as usize + self.done as usize;
            let offset = start % PAGE_SIZE;
            let len = rest.min(PAGE_SIZE - offset).min(self.left);
            self.left -= len;
            if len == rest {
                (self.next, self.done) = (self.next.wrapping_add(1), 0);
            } else {
                self.done += len as u32;
            }
            if len != 0 {
                // INVARIANT: The `struct page`s of one element are contiguous.
                return Some(PageFragment {
                    page: bvec.bv_page.wrapping_add(start / PAGE_SIZE),
                    offset: offset as u32,
                    len: len as u32,
                });
            }
        }
        None
    }
}
