// SPDX-License-Identifier: GPL-2.0

//! The kinds of memory that an MR can cover.
//!
//! A [`Source`] describes a scatterlist, a page array, an `iov_iter`, pinned user pages or a kernel
//! buffer. [`SourceIter`] reads any of them as a series of fragments, each physically contiguous.
//! [`Source::copy_to`] and [`Source::dma_list`] are shortcuts for memory that fits one MR as it is.

use super::{
    fragments::{BvecIter, PageFragment, SgIter},
    user::IovIterCopy,
    DmaList, IoPins, PhysRange, SgTable, UserMemory,
};
use crate::{
    bindings,
    sys::{log_err, page_to_phys, PagePtr},
    verbs::buffer::Buffer,
};
use core::marker::PhantomData;
use kernel::{
    page::{Page, PAGE_SIZE},
    prelude::*,
    sync::Arc,
};

/// Memory that can move into an MR, and come back once no device can reach it.
///
/// # Safety
///
/// The bytes that [`Memory::source`] describes stay allocated and in place for as long as the
/// value exists, wherever it moves. No reference to them can be made except through the value.
///
/// # Examples
///
/// A vector of pages can be mapped, as a `Buffer` can:
///
/// ```
/// # let pool = mr_pool(rig)?;
/// use kernel::page::{Page, PAGE_SIZE};
///
/// let mut pages = KVec::new();
/// for _ in 0..2 {
///     pages.push(Page::alloc_page(GFP_KERNEL | __GFP_ZERO)?, GFP_KERNEL)?;
/// }
/// let mapped = pool.get(2)?.map(pages, Access::PeerWrite)?;
/// assert_eq!(mapped.size(), 2 * PAGE_SIZE);
/// assert_eq!(mapped.cancel().len(), 2);
/// ```
pub unsafe trait Memory: Send + 'static {
    /// Where the bytes are.
    fn source(&self) -> Source<'_>;
}

// SAFETY: A buffer owns its bytes, which are on the heap.
unsafe impl Memory for Buffer {
    #[inline]
    fn source(&self) -> Source<'_> {
        let (next, left) = (self.start(), self.size() as usize);
        // INVARIANT: The buffer is borrowed, and the variant matches its allocator.
        let pos = if self.is_contiguous() {
            SourcePos::Linear { next, left }
        } else {
            SourcePos::Vmalloc { next, left }
        };
        Source::new(pos)
    }
}

// SAFETY: The vector owns its pages, and a page's bytes are reached only through a `Page`.
unsafe impl Memory for KVec<Page> {
    fn source(&self) -> Source<'_> {
        static_assert!(size_of::<Page>() == size_of::<*mut bindings::page>());
        // A `KVec` cannot reach 2^32 pointers.
        let count = self.len() as u32;
        // SAFETY: A `Page` holds a valid page pointer and, by its size, nothing else. The vector
        // stays borrowed.
        unsafe { Source::page_list(self.as_ptr().cast(), count) }
    }
}

/// A description of some [`Memory`].
#[derive(Clone)]
pub struct Source<'a> {
    pub(crate) iter: SourceIter<'a>,
    /// See [`Source::lent_scatterlist`].
    lent: bool,
}

/// The public constructors are for implementations of [`Memory`] on the kernel's C types.
impl<'a> Source<'a> {
    #[inline]
    fn new(pos: SourcePos) -> Self {
        let iter = SourceIter(pos, PhantomData);
        Self { iter, lent: false }
    }

    /// The first `count` entries of a scatterlist that is not DMA-mapped.
    ///
    /// # Safety
    ///
    /// The list has that many entries with pages, and is valid and unchanged for `'a`.
    #[inline]
    pub unsafe fn scatterlist(list: *mut bindings::scatterlist, count: u32) -> Self {
        let left = if list.is_null() { 0 } else { count };
        Self::new(SourcePos::Sg(SgIter { next: list, left }))
    }

    /// Like [`Source::scatterlist`], for a list that may be DMA-mapped in place.
    ///
    /// # Safety
    ///
    /// The list has that many entries with pages. Nobody else accesses it for as long as it is
    /// mapped, and no mapping skips bytes of it.
    #[inline]
    pub(crate) unsafe fn lent_scatterlist(next: *mut bindings::scatterlist, left: u32) -> Self {
        let source = Self::new(SourcePos::Sg(SgIter { next, left }));
        Self {
            lent: true,
            ..source
        }
    }

    /// The first `count` DMA entries of a scatterlist.
    ///
    /// # Safety
    ///
    /// The list has that many entries that are DMA-mapped for the device that will use them, and is
    /// valid and unchanged for `'a`.
    #[inline]
    pub(crate) unsafe fn mapped_scatterlist(next: *mut bindings::scatterlist, left: u32) -> Self {
        Self::new(SourcePos::MappedSg(SgIter { next, left }))
    }

    /// `count` whole pages.
    ///
    /// # Safety
    ///
    /// `pages` is that many pointers to pages, and is valid and unchanged for `'a`.
    #[inline]
    pub unsafe fn page_list(pages: *const *mut bindings::page, count: u32) -> Self {
        let (next, left) = (pages, count);
        Self::new(SourcePos::Pages { next, left })
    }

    /// `len` bytes of `pages`, from `start` on.
    #[inline]
    pub(crate) fn page_range(pages: &'a [PagePtr], start: usize, len: usize) -> Self {
        let left = len.min((pages.len() * PAGE_SIZE).saturating_sub(start));
        // INVARIANT: The pages are borrowed, and hold `left` bytes from there on.
        Self::new(SourcePos::PageRange {
            next: pages.as_ptr().wrapping_add(start / PAGE_SIZE),
            offset: (start % PAGE_SIZE) as u32,
            left,
        })
    }

    /// The start and length, if this is one range of the linear map.
    #[inline(always)]
    pub(crate) fn as_linear(&self) -> Option<(*mut u8, usize)> {
        match self.iter.0 {
            SourcePos::Linear { next, left } => Some((next, left)),
            _ => None,
        }
    }

    /// All that is left of `iter`, which is not advanced.
    ///
    /// Fails with `EINVAL` for user memory: use [`MrSet::map_user`](crate::MrSet::map_user).
    ///
    /// # Safety
    ///
    /// `iter`, and the vector or queue behind it, is valid and unchanged for `'a`.
    #[inline]
    pub unsafe fn iov_iter(iter: &'a bindings::iov_iter) -> Result<Self> {
        // SAFETY: `iter` and its vector are valid and unchanged for `'a`.
        if unsafe { UserMemory::of(iter) }.is_some() {
            return Err(log_err!(EINVAL, "user memory has to be pinned"));
        }
        // SAFETY: `iter` and its vector are valid and unchanged for `'a`.
        Ok(Self::new(match unsafe { BvecIter::of(iter) } {
            Some(bvecs) => SourcePos::Bvec(bvecs),
            None => SourcePos::Iter(IovIterCopy::of(iter)),
        }))
    }

    pub(crate) fn pinned(pins: &'a Arc<IoPins>) -> Self {
        Self::new(SourcePos::Pinned { pins, next: 0 })
    }

    /// The lengths and page offsets of the fragments that pinning `memory` would give.
    ///
    /// # Safety
    ///
    /// The result is used only to count fragments, and is never mapped: its addresses are made up.
    pub(crate) unsafe fn user_layout(memory: UserMemory<'a>) -> Self {
        Self::new(SourcePos::UserLayout(IovIterCopy::of(memory.0)))
    }

    /// The number of bytes. This walks a scatterlist.
    pub(crate) fn len(&self) -> usize {
        match &self.iter.0 {
            SourcePos::Pages { left, .. } => (*left as usize).saturating_mul(PAGE_SIZE),
            SourcePos::Bvec(bvecs) => bvecs.left,
            SourcePos::Iter(iter) | SourcePos::UserLayout(iter) => iter.len(),
            SourcePos::PageRange { left, .. }
            | SourcePos::Linear { left, .. }
            | SourcePos::Vmalloc { left, .. } => *left,
            SourcePos::Sg(_) | SourcePos::MappedSg(_) | SourcePos::Pinned { .. } => {
                let fragments = self.iter.clone();
                fragments.fold(0, |len, next| len.saturating_add(next.len))
            }
        }
    }

    /// The ULP's own list, if this is a DMA-mapped scatterlist.
    #[inline(always)]
    pub(crate) fn dma_list(&self) -> Option<DmaList<'a>> {
        match self.iter.0 {
            // SAFETY: The list has that many DMA-mapped entries, and is valid for `'a`.
            SourcePos::MappedSg(list) => Some(unsafe { DmaList::new(list) }),
            _ => None,
        }
    }

    /// Copies the description of up to `limit` bytes from `offset` on to the empty `table`, as
    /// [`SgTable::fill`] does. Also returns `None` for the rarer kinds of memory, and for an offset
    /// that only a walk could find.
    #[inline(always)]
    pub(crate) fn copy_to(
        &self,
        table: &mut SgTable,
        offset: usize,
        limit: u32,
        gap_mask: u32,
    ) -> Option<u32> {
        let skip = |fragment: PageFragment, bytes: usize| {
            let bytes = u32::try_from(bytes).ok()?;
            Some(PageFragment {
                page: fragment.page,
                offset: fragment.offset.checked_add(bytes)?,
                len: fragment.len.checked_sub(bytes)?,
            })
        };
        match self.iter.0 {
            // SAFETY: The entries have pages, and are lent until the table is cleared. The caller
            // only maps a table that it has filled here.
            SourcePos::Sg(list) if self.lent => unsafe { table.borrow(list, limit, gap_mask) },
            SourcePos::Sg(mut list) => {
                // SAFETY: The entries of a list that is not DMA-mapped have pages.
                let first = skip(unsafe { list.next_pages() }?, offset)?;
                if list.left == 0 {
                    return table.fill(first, core::iter::empty(), limit, gap_mask);
                }
                // SAFETY: The entries of a list that is not DMA-mapped have pages.
                table.fill(first, unsafe { list.into_pages() }, limit, gap_mask)
            }
            SourcePos::Pages {
                next,
                left: left @ 1..,
            } => {
                // SAFETY: The array has that many page pointers, and is unchanged while borrowed.
                let pages = unsafe { core::slice::from_raw_parts(next, left as usize) };
                let mut pages = pages.get(offset / PAGE_SIZE..)?.iter().map(whole_page);
                let first = skip(pages.next()?, offset % PAGE_SIZE)?;
                table.fill(first, pages, limit, gap_mask)
            }
            SourcePos::Bvec(mut bvecs) => {
                let first = skip(bvecs.next()?, offset)?;
                table.fill(first, bvecs, limit, gap_mask)
            }
            SourcePos::Linear { next, left } => {
                let len = left.checked_sub(offset).filter(|len| *len != 0)?;
                // SAFETY: The address is within the buffer, which is in the linear map.
                let first = unsafe { linear_fragment(next.wrapping_add(offset), len) };
                table.fill(first, core::iter::empty(), limit, gap_mask)
            }
            _ => None,
        }
    }
}

/// What a [`SourceIter`] has left to read.
#[derive(Clone)]
enum SourcePos {
    Sg(SgIter),
    MappedSg(SgIter),
    Bvec(BvecIter),
    Pages {
        next: *const *mut bindings::page,
        left: u32,
    },
    PageRange {
        next: *const PagePtr,
        offset: u32,
        left: usize,
    },
    /// Over kernel memory, and not an `ITER_BVEC`.
    Iter(IovIterCopy),
    /// Over user memory: see [`Source::user_layout`].
    UserLayout(IovIterCopy),
    Pinned {
        pins: *const Arc<IoPins>,
        next: usize,
    },
    Linear {
        next: *mut u8,
        left: usize,
    },
    Vmalloc {
        next: *mut u8,
        left: usize,
    },
}

/// The fragments of a [`Source`], in order.
///
/// # Invariants
///
/// All that the position points to is valid for `'a`. The fragments are memory with `struct page`s,
/// unless they are DMA-mapped or from [`Source::user_layout`].
#[derive(Clone)]
pub(crate) struct SourceIter<'a>(SourcePos, PhantomData<&'a ()>);

impl SourceIter<'_> {
    /// Whether the fragments are DMA addresses.
    #[inline]
    pub(crate) fn is_mapped(&self) -> bool {
        matches!(self.0, SourcePos::MappedSg(_))
    }

    /// The pins on the fragments, if they are user memory.
    #[inline]
    pub(crate) fn pins(&self) -> Option<&Arc<IoPins>> {
        match self.0 {
            // SAFETY: `Source::pinned` borrowed the `Arc` for as long as this iterator lives.
            SourcePos::Pinned { pins, .. } => Some(unsafe { &*pins }),
            _ => None,
        }
    }
}

#[inline]
fn whole_page(&page: &*mut bindings::page) -> PageFragment {
    let (offset, len) = (0, PAGE_SIZE as u32);
    PageFragment { page, offset, len }
}

/// # Safety
///
/// `start` is in the linear map, and `len` is below 4 GiB.
#[inline]
unsafe fn linear_fragment(start: *mut u8, len: usize) -> PageFragment {
    PageFragment {
        // SAFETY: The address is in the linear map.
        page: unsafe { bindings::ibal_helper_virt_to_page(start.cast()) },
        offset: (start.addr() % PAGE_SIZE) as u32,
        len: len as u32,
    }
}

/// Takes the next bytes of `iter` that are within one page.
///
/// # Safety
///
/// `iter` is valid and not of user memory, so that no page is pinned.
unsafe fn next_kernel_fragment(iter: &mut bindings::iov_iter) -> Option<PhysRange> {
    let (mut page, mut offset) = (core::ptr::null_mut(), 0);
    let mut pages = &raw mut page;
    // SAFETY: `iter` is valid, and `pages` has room for one page. Kernel pages get no pin.
    let len =
        unsafe { bindings::iov_iter_extract_pages(iter, &mut pages, PAGE_SIZE, 1, 0, &mut offset) };
    let len = usize::try_from(len).ok().filter(|len| *len != 0)?;
    // SAFETY: The length is positive, so `page` is a valid page pointer.
    let address = unsafe { page_to_phys(page) }.wrapping_add(offset as u64);
    Some(PhysRange { address, len })
}

/// Skips the next bytes of `iter` that are within one page, and makes up a fragment for them.
///
/// # Safety
///
/// `iter` is valid, and of user memory.
unsafe fn next_user_layout(iter: &mut IovIterCopy) -> Option<PhysRange> {
    let left = iter.len();
    // SAFETY: The iterator is valid, and over user memory.
    let (start, len) = unsafe { iter.next_user_segment(|start| PAGE_SIZE - start % PAGE_SIZE) }?;
    // `left` differs for each fragment, so no two appear to be contiguous.
    let address = ((left as u64) << u32::BITS) | (start % PAGE_SIZE) as u64;
    Some(PhysRange { address, len })
}

impl Iterator for SourceIter<'_> {
    type Item = PhysRange;

    #[inline]
    fn next(&mut self) -> Option<PhysRange> {
        match &mut self.0 {
            // SAFETY: The entries of a list that is not DMA-mapped have pages.
            SourcePos::Sg(list) => unsafe { list.next_pages() }.map(PhysRange::from),
            SourcePos::MappedSg(list) => list.next_dma(),
            SourcePos::Bvec(bvecs) => bvecs.next().map(PhysRange::from),
            SourcePos::Pages { left: 0, .. } => None,
            SourcePos::Pages { next, left } => {
                // SAFETY: `left` is not 0, so `next` points to a valid page pointer.
                let address = unsafe { page_to_phys(**next) };
                let len = PAGE_SIZE;
                (*next, *left) = (next.wrapping_add(1), *left - 1);
                Some(PhysRange { address, len })
            }
            SourcePos::PageRange { left: 0, .. } => None,
            SourcePos::PageRange { next, offset, left } => {
                let offset = core::mem::take(offset);
                // SAFETY: `left` is not 0, so `next` points to a page of the borrowed slice.
                let address = unsafe { **next }.physical().wrapping_add(offset.into());
                let len = PAGE_SIZE.wrapping_sub(offset as usize).min(*left);
                (*next, *left) = (next.wrapping_add(1), left.wrapping_sub(len));
                Some(PhysRange { address, len })
            }
            // SAFETY: It is a copy of a valid iterator over kernel memory.
            SourcePos::Iter(iter) => unsafe { next_kernel_fragment(&mut iter.0) },
            // SAFETY: It is a copy of a valid iterator over user memory.
            SourcePos::UserLayout(iter) => unsafe { next_user_layout(iter) },
            SourcePos::Pinned { pins, next } => {
                // SAFETY: `Source::pinned` borrowed the `Arc` for as long as this iterator lives.
                let fragment = *unsafe { &**pins }.ranges.get(*next)?;
                *next += 1;
                Some(fragment)
            }
            SourcePos::Linear { left: 0, .. } | SourcePos::Vmalloc { left: 0, .. } => None,
            SourcePos::Linear { next, left } => {
                // SAFETY: This is a buffer in the linear map, whose length has 32 bits.
                Some(unsafe { linear_fragment(*next, core::mem::take(left)) }.into())
            }
            SourcePos::Vmalloc { next, left } => {
                // SAFETY: The address is in a live `vmalloc` area.
                let address = unsafe { bindings::ibal_helper_vmalloc_to_phys(next.cast()) };
                let len = (PAGE_SIZE - next.addr() % PAGE_SIZE).min(*left);
                (*next, *left) = (next.wrapping_add(len), *left - len);
                Some(PhysRange { address, len })
            }
        }
    }
}
