// SPDX-License-Identifier: GPL-2.0

//! The pages behind a region, a cache entry or [`FmrPages`](crate::FmrPages), like the core's
//! `ib_umem`: pinned user memory, or kernel memory that is kept allocated.
//!
//! Several registrations may share one [`Umem`]. A device can access its bytes at any time, so they
//! are only copied, with [`Umem::read`] and [`Umem::write`].

mod owned;

pub(crate) use owned::OwnedMemory;

use super::cursor::Cursor;
use crate::{
    sys::{copy_shared, log_err, page_parts, random, AddrRange, LargeVec, PagePtr, UserPages},
    verbs::Source,
};
use core::ops::Range;
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};

/// The Rust value that owns kernel pages, if one does.
type PageOwner = Option<Arc<dyn Send + Sync>>;

enum UmemPages {
    Kernel {
        pages: LargeVec<PagePtr>,
        _owner: PageOwner,
    },
    User(UserPages),
}

/// A range of bytes, and the pages that hold them. Dropping it sleeps if it is user memory.
///
/// # Invariants
///
/// There is one page for each that `range` touches. All are allocated, and no Rust reference covers
/// the bytes of `range` in them.
pub(crate) struct Umem {
    /// The I/O addresses: the user addresses, or random ones for kernel memory.
    range: AddrRange,
    pages: UmemPages,
}

impl Umem {
    /// Pins `range` of the calling process, as [`UserPages::pin`] does.
    pub(crate) fn user(range: AddrRange, write: bool) -> Result<Arc<Self>> {
        let pages = UmemPages::User(UserPages::pin(range, write)?);
        Ok(Arc::new(Self { range, pages }, GFP_KERNEL)?)
    }

    /// Linear or `vmalloc` memory. Fails with `EFAULT`, or with `E2BIG` past `max_pages`.
    ///
    /// # Safety
    ///
    /// The bytes stay allocated, without a Rust reference to them, until the result is dropped.
    pub(crate) unsafe fn kernel(range: AddrRange, max_pages: u32) -> Result<Arc<Self>> {
        // SAFETY: These are the pages of `range`, which outlast the result and have no reference.
        unsafe { Self::from_pages(range, max_pages, &mut PagePtr::of_range(range), None) }
    }

    /// `len` bytes of `source` from offset `skip`. Fails with `ERANGE` past its end, `EINVAL` if a
    /// fragment other than the first starts, or other than the last ends, within a page, or `E2BIG`
    /// past `max_pages`.
    ///
    /// # Safety
    ///
    /// `source` is not DMA-mapped. Its bytes stay allocated, without a Rust reference to them,
    /// until the result, which holds `owner`, is dropped.
    pub(crate) unsafe fn from_source(
        source: Source<'_>,
        skip: usize,
        len: usize,
        max_pages: u32,
        owner: PageOwner,
    ) -> Result<Arc<Self>> {
        if AddrRange::new(skip, len)?.last() >= source.len() {
            return Err(ERANGE);
        }
        let mut cursor = Cursor::new(source, skip, Some(len))?;
        let first = cursor.clone().next_in_page().ok_or(ERANGE)?;
        let range = AddrRange::new(first.address as usize % PAGE_SIZE, len)?;
        // The page offset at which the next part must start. `None` if no part may follow.
        let mut offset = Some(range.offset());
        let mut pages = core::iter::from_fn(|| cursor.next_in_page()).map(|part| {
            if offset != Some(part.address as usize % PAGE_SIZE) {
                return Err(log_err!(EINVAL, "a region's memory has a gap"));
            }
            offset = (part.end() as usize % PAGE_SIZE == 0).then_some(0);
            // SAFETY: A source that is not DMA-mapped has memory with `struct page`s.
            unsafe { PagePtr::at_physical(part.address) }
        });
        // SAFETY: These are the source's pages, which outlast the result and have no reference.
        unsafe { Self::from_pages(range, max_pages, &mut pages, owner) }
    }

    /// Kernel pages, with the offset and the size of `range`. Fails with `E2BIG` past `max_pages`.
    ///
    /// # Safety
    ///
    /// The pages stay allocated, without a Rust reference to those bytes of them, until the
    /// result, which holds `owner`, is dropped.
    pub(crate) unsafe fn from_pages(
        range: AddrRange,
        max_pages: u32,
        source_pages: &mut dyn Iterator<Item = Result<PagePtr>>,
        owner: PageOwner,
    ) -> Result<Arc<Self>> {
        if range.pages() > max_pages as usize {
            return Err(E2BIG);
        }
        let mut pages = LargeVec::with_capacity(range.pages(), GFP_KERNEL)?;
        for page in source_pages {
            pages.push_within_capacity(page?)?;
        }
        if pages.len() != range.pages() {
            return Err(ERANGE);
        }
        let range = AddrRange::new(random_iova(range), range.size())?;
        let pages = UmemPages::Kernel {
            pages,
            _owner: owner,
        };
        // INVARIANT: The count was checked above, and the caller keeps the pages.
        Ok(Arc::new(Self { range, pages }, GFP_KERNEL)?)
    }

    pub(crate) fn range(&self) -> AddrRange {
        self.range
    }

    /// The I/O address for a new key. Kernel memory gets a new random one each time.
    pub(crate) fn next_iova(&self) -> u64 {
        match self.pages {
            UmemPages::Kernel { .. } => random_iova(self.range) as u64,
            UmemPages::User(_) => self.range.start() as u64,
        }
    }

    pub(crate) fn pages(&self) -> &[PagePtr] {
        match &self.pages {
            UmemPages::Kernel { pages, .. } => pages,
            UmemPages::User(pinned) => pinned.pages(),
        }
    }

    pub(crate) fn user_pages(&self) -> Option<&UserPages> {
        match &self.pages {
            UmemPages::Kernel { .. } => None,
            UmemPages::User(pinned) => Some(pinned),
        }
    }

    /// Fails with `EACCES` for user memory that was pinned only for reading.
    pub(crate) fn check_writable(&self) -> Result {
        match self.user_pages() {
            Some(pages) if !pages.is_writable() => Err(EACCES),
            _ => Ok(()),
        }
    }

    /// [`page_parts`] for `len` bytes from `offset`. Fails with `ERANGE` past the end.
    pub(crate) fn parts(
        &self,
        offset: usize,
        len: usize,
    ) -> Result<impl Iterator<Item = (PagePtr, usize, Range<usize>)> + '_> {
        if offset.checked_add(len).ok_or(ERANGE)? > self.range.size() {
            return Err(ERANGE);
        }
        Ok(page_parts(self.pages(), self.range.offset() + offset, len))
    }

    pub(crate) fn read(&self, offset: usize, into: &mut [u8]) -> Result {
        for (page, offset, part) in self.parts(offset, into.len())? {
            let (into, len) = (into.as_mut_ptr().wrapping_add(part.start), part.len());
            // SAFETY: The page is allocated, and `part` is within both it and the slice. No
            // reference covers those bytes of the page, so the slice does not overlap them.
            unsafe { page.with_mapped(|bytes| copy_shared(into, bytes.add(offset), len)) };
        }
        Ok(())
    }

    pub(crate) fn write(&self, offset: usize, from: &[u8]) -> Result {
        self.check_writable()?;
        for (page, offset, part) in self.parts(offset, from.len())? {
            let (from, len) = (from.as_ptr().wrapping_add(part.start), part.len());
            // SAFETY: The page is allocated, and `part` is within both it and the slice. No
            // reference covers those bytes of the page.
            unsafe { page.with_mapped(|bytes| copy_shared(bytes.add(offset), from, len)) };
        }
        Ok(())
    }
}

/// A random I/O address with the page offset of `range`. It hides kernel addresses from peers, and
/// makes a stale remote address useless even if its key is reused.
fn random_iova(range: AddrRange) -> usize {
    let base = (random::next_u32() as usize).wrapping_mul(PAGE_SIZE) & (usize::MAX >> 1);
    base + range.offset()
}
