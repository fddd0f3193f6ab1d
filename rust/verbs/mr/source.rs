// SPDX-License-Identifier: GPL-2.0

//! The kinds of memory that an MR can cover.
//!
//! A [`Source`] describes a scatterlist, a page array, an `iov_iter`, pinned user pages or a kernel
//! buffer. [`SourceIter`] reads any of them as a series of fragments, each physically contiguous.

use super::{user::IovIterCopy, IoPins, PhysRange, UserMemory};
use crate::{bindings, sys::log_err, verbs::buffer::Buffer};
use core::{marker::PhantomData, ptr::NonNull};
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
        Source::new(pos, left)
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
    pub(crate) len: usize,
}

/// The public constructors are for implementations of [`Memory`] on the kernel's C types.
impl<'a> Source<'a> {
    #[inline]
    fn new(pos: SourcePos, len: usize) -> Self {
        let iter = SourceIter(pos, PhantomData);
        Self { iter, len }
    }

    /// The first `count` entries of a scatterlist that is not DMA-mapped.
    ///
    /// # Safety
    ///
    /// The list has that many entries with pages, and is valid and unchanged for `'a`.
    pub unsafe fn scatterlist(list: *mut bindings::scatterlist, count: u32) -> Self {
        Self::from_sg(list, count, false)
    }

    /// The first `count` DMA entries of a scatterlist.
    ///
    /// # Safety
    ///
    /// The list has that many entries that are DMA-mapped for the device that will use them, and is
    /// valid and unchanged for `'a`.
    pub(crate) unsafe fn mapped_scatterlist(list: *mut bindings::scatterlist, count: u32) -> Self {
        Self::from_sg(list, count, true)
    }

    #[inline]
    fn from_sg(next: *mut bindings::scatterlist, left: u32, mapped: bool) -> Self {
        Self::with_computed_len(SourcePos::Sg { next, left, mapped })
    }

    /// `count` whole pages.
    ///
    /// # Safety
    ///
    /// `pages` is that many pointers to pages, and is valid and unchanged for `'a`.
    pub unsafe fn page_list(pages: *const *mut bindings::page, count: u32) -> Self {
        let (next, left) = (pages, count);
        let len = (count as usize).saturating_mul(PAGE_SIZE);
        Self::new(SourcePos::Pages { next, left }, len)
    }

    /// All that is left of `iter`, which is not advanced.
    ///
    /// Fails with `EINVAL` for user memory: use [`MrSet::map_user`](crate::MrSet::map_user).
    ///
    /// # Safety
    ///
    /// `iter`, and the vector or queue behind it, is valid and unchanged for `'a`.
    pub unsafe fn iov_iter(iter: &'a bindings::iov_iter) -> Result<Self> {
        // SAFETY: `iter` and its vector are valid and unchanged for `'a`.
        if unsafe { UserMemory::of(iter) }.is_some() {
            return Err(log_err!(EINVAL, "user memory has to be pinned"));
        }
        let iter = IovIterCopy::of(iter);
        let len = iter.len();
        Ok(Self::new(SourcePos::Iter(iter), len))
    }

    pub(crate) fn pinned(pins: &'a Arc<IoPins>) -> Self {
        Self::with_computed_len(SourcePos::Pinned { pins, next: 0 })
    }

    /// The lengths and page offsets of the fragments that pinning `memory` would give.
    ///
    /// # Safety
    ///
    /// The result is used only to count fragments, and is never mapped: its addresses are made up.
    pub(crate) unsafe fn user_layout(memory: UserMemory<'a>) -> Self {
        let iter = IovIterCopy::of(memory.0);
        let len = iter.len();
        Self::new(SourcePos::UserLayout(iter), len)
    }

    fn with_computed_len(pos: SourcePos) -> Self {
        let mut source = Self::new(pos, 0);
        let iter = source.iter.clone();
        source.len = iter.fold(0, |len, next| len.saturating_add(next.len));
        source
    }
}

/// What a [`SourceIter`] has left to read.
#[derive(Clone)]
enum SourcePos {
    Sg {
        next: *mut bindings::scatterlist,
        left: u32,
        mapped: bool,
    },
    Pages {
        next: *const *mut bindings::page,
        left: u32,
    },
    /// Over kernel memory.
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
        matches!(self.0, SourcePos::Sg { mapped: true, .. })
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

/// # Safety
///
/// `sg` is valid, and has a DMA address if `mapped` and a page otherwise.
unsafe fn sg_fragment(sg: *mut bindings::scatterlist, mapped: bool) -> PhysRange {
    let (address, len) = if mapped {
        // SAFETY: `sg` is valid, and has a DMA address.
        unsafe { ((*sg).dma_address, bindings::ibal_helper_sg_dma_len(sg)) }
    } else {
        // SAFETY: `sg` is valid, and has a page.
        unsafe { (bindings::ibal_helper_sg_phys(sg), (*sg).length) }
    };
    let len = len as usize;
    PhysRange { address, len }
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
    let address = unsafe { bindings::ibal_helper_page_to_phys(page) }.wrapping_add(offset as u64);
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
            SourcePos::Sg { left: 0, .. } | SourcePos::Pages { left: 0, .. } => None,
            SourcePos::Sg { next, left, mapped } => {
                let entry = NonNull::new(*next)?.as_ptr();
                // SAFETY: `left` is not 0, so `entry` is a valid entry of the list.
                *next = unsafe { bindings::ibal_helper_sg_next(entry) };
                *left -= 1;
                // SAFETY: `entry` is valid, and `mapped` tells which kind of list it is in.
                Some(unsafe { sg_fragment(entry, *mapped) })
            }
            SourcePos::Pages { next, left } => {
                // SAFETY: `left` is not 0, so `next` points to a valid page pointer.
                let address = unsafe { bindings::ibal_helper_page_to_phys(**next) };
                let len = PAGE_SIZE;
                (*next, *left) = (next.wrapping_add(1), *left - 1);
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
            SourcePos::Linear { next, left } => Some(PhysRange {
                // SAFETY: The address is in the linear map.
                address: unsafe { bindings::ibal_helper_virt_to_phys(next.cast()) },
                len: core::mem::take(left),
            }),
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
