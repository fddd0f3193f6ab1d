// SPDX-License-Identifier: GPL-2.0

//! [`Storage`]: shared pages that a target serves its data from.

use super::mr::{Memory, Source};
use crate::sys::{copy_shared, page_parts, reclaim, LargeVec, PagePtr};
use core::ops::Range;
use kernel::{
    page::{Page, PAGE_SIZE},
    prelude::*,
    sync::Arc,
};

/// Zero-initialised pages that belong to no device, and that many operations can use at once.
///
/// A clone or a [slice](Storage::slice) refers to the same pages, which are freed with the last
/// one, in any context but NMI. Each is a [`Memory`], and is DMA-mapped only while an operation has
/// it. So the data outlives any queue, and the removal of any device.
///
/// A device may be using the bytes at any time, so they can only be copied in and out. Where
/// accesses overlap and one of them writes, each byte has the old value or one of the new ones.
/// That goes for two requests of one chain too, which a bounce buffer copies at the same time.
/// Without coherent DMA, accesses overlap if they share a cache line.
///
/// # Examples
///
/// Fill a part of the storage from the peer's memory, with no copy in between:
///
/// ```
/// # let (queue, timeout) = (loopback(rig)?, limit());
/// # let (_region, remote) = peer_memory(rig, b"world")?;
/// let disk = Storage::new(1 << 20)?;
/// disk.write(0, b"hello, .....")?;
///
/// let (promise, read) = Pending::new()?;
/// queue.post(wr::read(disk.slice(7..12)?, remote), |result, _| promise.keep(result))?;
/// read.wait(timeout)??;
///
/// let mut bytes = [0; 12];
/// disk.read(0, &mut bytes)?;
/// assert_eq!(&bytes, b"hello, world");
/// ```
#[derive(Clone)]
pub struct Storage {
    pages: Arc<LargeVec<Page>>,
    /// `start + len` is within `pages`.
    start: usize,
    len: usize,
}

impl Storage {
    /// Allocates `len` bytes, one page at a time. Sleeps.
    ///
    /// Fails with `EINVAL` for 0, or with `ENOMEM`, at once if that would take half of the
    /// available memory.
    pub fn new(len: usize) -> Result<Self> {
        if len == 0 {
            return Err(EINVAL);
        }
        reclaim::check_mem_available(len)?;
        let count = len.div_ceil(PAGE_SIZE);
        let mut pages = LargeVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            let page = Page::alloc_page(GFP_KERNEL | __GFP_ZERO | __GFP_NOWARN)?;
            pages.push(page, GFP_KERNEL)?;
        }
        Ok(Self {
            pages: Arc::new(pages, GFP_KERNEL)?,
            start: 0,
            len,
        })
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether this is a slice of no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes in `range`. Any context. Fails with `ERANGE` unless they are within `self`.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        let len = range.end.checked_sub(range.start).ok_or(ERANGE)?;
        Ok(Self {
            start: self.position(range.start, len)?,
            pages: self.pages.clone(),
            len,
        })
    }

    /// Copies the bytes at `offset` to `into`. Any context. Fails with `ERANGE`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result {
        let to = into.as_mut_ptr();
        self.for_each_part(offset, into.len(), |bytes, part| {
            // SAFETY: `part` is within `into`, which is borrowed, and as long as `bytes`.
            unsafe { copy_shared(to.add(part.start), bytes, part.len()) }
        })
    }

    /// Copies `from` to the bytes at `offset`. Any context. Fails with `ERANGE`.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result {
        self.for_each_part(offset, from.len(), |bytes, part| {
            // SAFETY: `part` is within `from`, and as long as `bytes`, to which no reference exists.
            unsafe { copy_shared(bytes, from.as_ptr().add(part.start), part.len()) }
        })
    }

    /// Where the `len` bytes at `offset` start in `pages`.
    #[inline]
    fn position(&self, offset: usize, len: usize) -> Result<usize> {
        if offset > self.len || len > self.len - offset {
            return Err(ERANGE);
        }
        Ok(self.start + offset)
    }

    /// Calls `visit` for each page of a range, with its bytes and their place in the range.
    fn for_each_part(
        &self,
        offset: usize,
        len: usize,
        visit: impl Fn(*mut u8, Range<usize>),
    ) -> Result {
        let pages = PagePtr::slice_of(&self.pages);
        for (page, offset, part) in page_parts(pages, self.position(offset, len)?, len) {
            // SAFETY: `self` keeps the page allocated.
            unsafe { page.with_mapped(|bytes| visit(bytes.wrapping_add(offset), part)) };
        }
        Ok(())
    }
}

// SAFETY: The value keeps its pages allocated, and no reference to their bytes is ever made.
unsafe impl Memory for Storage {
    #[inline]
    fn source(&self) -> Source<'_> {
        Source::page_range(PagePtr::slice_of(&self.pages), self.start, self.len)
    }
}
