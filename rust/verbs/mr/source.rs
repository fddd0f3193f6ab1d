// SPDX-License-Identifier: GPL-2.0

//! The kinds of memory that an MR can cover, each read as a series of fragments.

use super::{user::IterCopy, IoPins, PhysRange, UserMemory};
use crate::{bindings, sys::log::log_err, verbs::buffer::Buffer};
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
pub unsafe trait Memory: Send + 'static {
    /// Where the bytes are.
    fn source(&self) -> Source<'_>;
}

// SAFETY: A buffer owns its bytes, which are on the heap.
unsafe impl Memory for Buffer {
    #[inline]
    fn source(&self) -> Source<'_> {
        let (next, left) = (self.start(), self.size() as usize);
        // INVARIANT: The buffer is borrowed, and is from the allocator that the variant needs.
        let rest = match self.is_contiguous() {
            true => Rest::Linear { next, left },
            false => Rest::Vmalloc { next, left },
        };
        Source::new(rest, left)
    }
}

// SAFETY: The vector owns its pages, and a page's bytes are reached only through a `Page`.
unsafe impl Memory for KVec<Page> {
    fn source(&self) -> Source<'_> {
        static_assert!(size_of::<Page>() == size_of::<*mut bindings::page>());
        // A `KVec` cannot reach 2^32 pointers.
        let count = self.len() as u32;
        // SAFETY: A `Page` is a valid page pointer, and has no room for anything else.
        unsafe { Source::page_list(self.as_ptr().cast(), count) }
    }
}

/// A description of some [`Memory`].
#[derive(Clone)]
pub struct Source<'a> {
    pub(crate) walk: SourceIter<'a>,
    pub(crate) len: usize,
}

impl Source<'_> {
    #[inline]
    fn new(rest: Rest, len: usize) -> Self {
        let walk = SourceIter(rest, core::marker::PhantomData);
        Self { walk, len }
    }
}

/// For implementations of [`Memory`] on top of the kernel's C types.
impl<'a> Source<'a> {
    /// The first `count` entries of a scatterlist that is not DMA-mapped.
    ///
    /// # Safety
    ///
    /// The list has that many entries with pages, and is valid and unchanged for `'a`.
    pub unsafe fn scatterlist(list: *mut bindings::scatterlist, count: u32) -> Self {
        Self::measured(Rest::Scattered {
            next: list,
            left: count,
            mapped: false,
        })
    }

    /// The first `count` DMA entries of a scatterlist.
    ///
    /// # Safety
    ///
    /// As for [`Source::scatterlist`], with entries that are mapped for the device in question.
    pub(crate) unsafe fn mapped_scatterlist(list: *mut bindings::scatterlist, count: u32) -> Self {
        Self::measured(Rest::Scattered {
            next: list,
            left: count,
            mapped: true,
        })
    }

    /// `count` whole pages.
    ///
    /// # Safety
    ///
    /// `pages` is that many pointers to pages, and is valid and unchanged for `'a`.
    pub unsafe fn page_list(pages: *const *mut bindings::page, count: u32) -> Self {
        Self::new(
            Rest::Pages {
                next: pages,
                left: count,
            },
            (count as usize).saturating_mul(PAGE_SIZE),
        )
    }

    /// All that is left of `iter`, which is not advanced.
    ///
    /// Fails with `EINVAL` for user memory, which [`MrSet::map_user`](crate::MrSet::map_user) takes.
    ///
    /// # Safety
    ///
    /// `iter`, and the vector or queue behind it, is valid and unchanged for `'a`.
    pub unsafe fn iov_iter(iter: &'a bindings::iov_iter) -> Result<Self> {
        // SAFETY: By this function's contract.
        if unsafe { UserMemory::of(iter) }.is_some() {
            return Err(log_err!(EINVAL, "user memory has to be pinned"));
        }
        let iter = IterCopy::of(iter);
        let len = iter.len();
        Ok(Self::new(Rest::Iter(iter), len))
    }

    pub(crate) fn pinned(pins: &'a Arc<IoPins>) -> Self {
        Self::measured(Rest::Pinned { pins, next: 0 })
    }

    /// Fragments as long as those that pinning would give, and as far into their pages.
    ///
    /// # Safety
    ///
    /// The source is only measured: its addresses lead nowhere.
    pub(crate) unsafe fn outline(memory: UserMemory<'a>) -> Self {
        let iter = memory.iter();
        let len = iter.len();
        Self::new(Rest::Outline(iter), len)
    }

    fn measured(rest: Rest) -> Self {
        let mut source = Self::new(rest, 0);
        source.len = source
            .walk
            .clone()
            .fold(0, |len, next| len.saturating_add(next.len));
        source
    }
}

#[derive(Clone)]
enum Rest {
    Scattered {
        next: *mut bindings::scatterlist,
        left: u32,
        mapped: bool,
    },
    Pages {
        next: *const *mut bindings::page,
        left: u32,
    },
    Iter(IterCopy),
    Outline(IterCopy),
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
/// What is left to read is valid for `'a`, and is DMA-mapped, an outline, or memory with
/// `struct page`s.
#[derive(Clone)]
pub(crate) struct SourceIter<'a>(Rest, core::marker::PhantomData<&'a ()>);

impl SourceIter<'_> {
    /// Whether the fragments are DMA addresses.
    #[inline]
    pub(crate) fn is_mapped(&self) -> bool {
        matches!(self.0, Rest::Scattered { mapped: true, .. })
    }

    /// What keeps the fragments in place, if they are user memory.
    #[inline]
    pub(crate) fn pins(&self) -> Option<&Arc<IoPins>> {
        match self.0 {
            // SAFETY: By the invariant.
            Rest::Pinned { pins, .. } => Some(unsafe { &*pins }),
            _ => None,
        }
    }
}

/// # Safety
///
/// `entry` is valid, and has a DMA address if `mapped` and a page otherwise.
unsafe fn read_entry(entry: *mut bindings::scatterlist, mapped: bool) -> PhysRange {
    // SAFETY: By this function's contract.
    let (address, len) = unsafe {
        match mapped {
            true => (
                (*entry).dma_address,
                bindings::ibal_helper_sg_dma_len(entry),
            ),
            false => (bindings::ibal_helper_sg_phys(entry), (*entry).length),
        }
    };
    PhysRange {
        address,
        len: len as usize,
    }
}

/// Takes what `iter` has in its next page.
///
/// # Safety
///
/// `iter` is valid and not of user memory, so that no page is pinned.
unsafe fn read_iter(iter: &mut bindings::iov_iter) -> Option<PhysRange> {
    let (mut page, mut offset) = (core::ptr::null_mut(), 0);
    let mut pages = &raw mut page;
    // SAFETY: By this function's contract, and there is room for the one page.
    let len =
        unsafe { bindings::iov_iter_extract_pages(iter, &mut pages, PAGE_SIZE, 1, 0, &mut offset) };
    let len = usize::try_from(len).ok().filter(|len| *len != 0)?;
    // SAFETY: A page was extracted.
    let address = unsafe { bindings::ibal_helper_page_to_phys(page) }.wrapping_add(offset as u64);
    Some(PhysRange { address, len })
}

/// Skips what `iter` has in its next page.
///
/// # Safety
///
/// `iter` is valid, and of user memory.
unsafe fn outline_next(iter: &mut IterCopy) -> Option<PhysRange> {
    let left = iter.len();
    // SAFETY: The iterator is valid, and over user memory.
    let (start, len) = unsafe { iter.next_user_segment(|start| PAGE_SIZE - start % PAGE_SIZE) }?;
    // `left` differs for each fragment, so that no two seem to meet.
    let address = ((left as u64) << u32::BITS) | (start % PAGE_SIZE) as u64;
    Some(PhysRange { address, len })
}

impl Iterator for SourceIter<'_> {
    type Item = PhysRange;

    #[inline]
    fn next(&mut self) -> Option<PhysRange> {
        match &mut self.0 {
            Rest::Scattered { left: 0, .. } | Rest::Pages { left: 0, .. } => None,
            Rest::Scattered { next, left, mapped } => {
                let entry = Some(*next).filter(|entry| !entry.is_null())?;
                // SAFETY: By the invariant, the entry is valid.
                *next = unsafe { bindings::ibal_helper_sg_next(entry) };
                *left -= 1;
                // SAFETY: As above.
                Some(unsafe { read_entry(entry, *mapped) })
            }
            Rest::Pages { next, left } => {
                // SAFETY: By the invariant, there is another page.
                let address = unsafe { bindings::ibal_helper_page_to_phys(**next) };
                (*next, *left) = (next.wrapping_add(1), *left - 1);
                Some(PhysRange {
                    address,
                    len: PAGE_SIZE,
                })
            }
            // SAFETY: It is a copy of a valid iterator over kernel memory.
            Rest::Iter(iter) => unsafe { read_iter(&mut iter.0) },
            // SAFETY: It is a copy of a valid iterator over user memory.
            Rest::Outline(iter) => unsafe { outline_next(iter) },
            Rest::Pinned { pins, next } => {
                // SAFETY: By the invariant.
                let fragment = *unsafe { &**pins }.ranges.get(*next)?;
                *next += 1;
                Some(fragment)
            }
            Rest::Linear { left: 0, .. } | Rest::Vmalloc { left: 0, .. } => None,
            Rest::Linear { next, left } => Some(PhysRange {
                // SAFETY: The address is in the linear map.
                address: unsafe { bindings::ibal_helper_virt_to_phys(next.cast()) },
                len: core::mem::take(left),
            }),
            Rest::Vmalloc { next, left } => {
                // SAFETY: The address is in a live `vmalloc` area.
                let address = unsafe { bindings::ibal_helper_vmalloc_to_phys(next.cast()) };
                let len = (PAGE_SIZE - next.addr() % PAGE_SIZE).min(*left);
                (*next, *left) = (next.wrapping_add(len), *left - len);
                Some(PhysRange { address, len })
            }
        }
    }
}
