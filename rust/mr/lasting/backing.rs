// SPDX-License-Identifier: GPL-2.0

//! The pages behind a lasting registration. Several registrations may share them.

use crate::{
    sys::{
        addr_range::AddrRange,
        log::log_err,
        memory::{copy_shared, LargeVec},
        page::PagePtr,
        pinning::UserPages,
        random,
    },
    verbs::mr::{PhysRange, Source},
};
use core::ops::Range;
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};

/// The Rust value that owns kernel pages, if one does.
pub(super) type Kept = Option<Arc<dyn Send + Sync>>;

enum Pages {
    Kernel {
        frames: LargeVec<PagePtr>,
        _kept: Kept,
    },
    User(UserPages),
}

/// Dropping it sleeps.
///
/// # Invariants
///
/// The frames are as many as `range` touches. They are allocated, and no Rust reference covers the
/// bytes of `range` in them.
pub(crate) struct Backing {
    /// The I/O addresses.
    range: AddrRange,
    pages: Pages,
}

impl Backing {
    /// Pins `range` of the calling process, as [`UserPages::pin`] does.
    pub(crate) fn user(range: AddrRange, write: bool) -> Result<Arc<Self>> {
        Self::new(range, Pages::User(UserPages::pin(range, write)?))
    }

    /// Linear or `vmalloc` memory. Fails with `EFAULT`, or with `E2BIG` past `max_pages`.
    ///
    /// # Safety
    ///
    /// The bytes stay allocated, without a Rust reference to them, until the result is dropped.
    pub(crate) unsafe fn kernel(range: AddrRange, max_pages: u32) -> Result<Arc<Self>> {
        Self::collect(range, max_pages, Self::kernel_frames(range), None)
    }

    /// The pages of `range`, with `EFAULT` for each that is neither linear nor `vmalloc` memory.
    pub(crate) fn kernel_frames(range: AddrRange) -> impl Iterator<Item = Result<PagePtr>> {
        let first = range.whole_pages().start();
        (0..range.pages()).map(move |index| PagePtr::at_virtual(first + index * PAGE_SIZE))
    }

    /// `len` bytes of `source` from `skip` on. Fails with `ERANGE` past its end, `EINVAL` if the
    /// bytes have a gap within a page, or `E2BIG` past `max_pages`.
    ///
    /// # Safety
    ///
    /// As for [`Backing::kernel`], and `source` is not DMA-mapped.
    pub(crate) unsafe fn of_source(
        source: Source<'_>,
        skip: usize,
        len: usize,
        max_pages: u32,
        kept: Kept,
    ) -> Result<Arc<Self>> {
        if AddrRange::new(skip, len)?.last() >= source.len {
            return Err(ERANGE);
        }
        let mut pieces = pieces(source, skip, len).peekable();
        let first = pieces.peek().ok_or(ERANGE)?.address;
        let range = AddrRange::new(first as usize % PAGE_SIZE, len)?;
        let mut due = range.offset();
        let frames = pieces.map(|piece| {
            if piece.address as usize % PAGE_SIZE != due {
                return Err(log_err!(EINVAL, "a region's memory has a gap"));
            }
            // No piece can follow one that ends within its page.
            due = if piece.end() as usize % PAGE_SIZE == 0 {
                0
            } else {
                PAGE_SIZE
            };
            // SAFETY: A source that is not mapped has memory with `struct page`s.
            unsafe { PagePtr::at_physical(piece.address) }
        });
        Self::collect(range, max_pages, frames, kept)
    }

    fn collect(
        range: AddrRange,
        max_pages: u32,
        each: impl Iterator<Item = Result<PagePtr>>,
        _kept: Kept,
    ) -> Result<Arc<Self>> {
        if range.pages() > max_pages as usize {
            return Err(E2BIG);
        }
        let mut frames = LargeVec::with_capacity(range.pages(), GFP_KERNEL)?;
        for frame in each {
            frames.push_within_capacity(frame?)?;
        }
        if frames.len() != range.pages() {
            return Err(ERANGE);
        }
        let range = AddrRange::new(random_address(range), range.size())?;
        Self::new(range, Pages::Kernel { frames, _kept })
    }

    fn new(range: AddrRange, pages: Pages) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { range, pages }, GFP_KERNEL)?)
    }

    pub(crate) fn range(&self) -> AddrRange {
        self.range
    }

    /// The I/O address of the first byte, for a key that follows another.
    pub(crate) fn fresh_address(&self) -> u64 {
        match self.pages {
            Pages::Kernel { .. } => random_address(self.range) as u64,
            Pages::User(_) => self.range.start() as u64,
        }
    }

    pub(crate) fn frames(&self) -> &[PagePtr] {
        match &self.pages {
            Pages::Kernel { frames, .. } => frames,
            Pages::User(pages) => pages.frames(),
        }
    }

    pub(crate) fn user_pages(&self) -> Option<&UserPages> {
        match &self.pages {
            Pages::Kernel { .. } => None,
            Pages::User(pages) => Some(pages),
        }
    }

    /// Fails with `EACCES` for user memory that was pinned only for reading.
    pub(crate) fn check_writable(&self) -> Result {
        let writable = self.user_pages().is_none_or(UserPages::is_writable);
        writable.then_some(()).ok_or(EACCES)
    }

    /// Each page's share of `part`: its frame, the offset in that, and the place within `part`.
    pub(crate) fn shares(
        &self,
        part: Range<usize>,
    ) -> impl Iterator<Item = (PagePtr, usize, Range<usize>)> + '_ {
        let start = self.range.offset() + part.start.min(self.range.size());
        let (mut skip, mut done) = (start % PAGE_SIZE, 0);
        let frames = self.frames().iter().skip(start / PAGE_SIZE);
        frames.map_while(move |&frame| {
            let (offset, from) = (core::mem::take(&mut skip), done);
            done += (PAGE_SIZE - offset).min(part.len() - done);
            (done != from).then_some((frame, offset, from..done))
        })
    }

    fn part(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        let end = offset
            .checked_add(len)
            .filter(|&end| end <= self.range.size());
        Ok(offset..end.ok_or(ERANGE)?)
    }

    pub(crate) fn read(&self, offset: usize, into: &mut [u8]) -> Result {
        for (frame, skip, place) in self.shares(self.part(offset, into.len())?) {
            let into = into.get_mut(place).ok_or(ERANGE)?;
            // SAFETY: By the invariant the page is allocated, and `into` is not in the share.
            unsafe {
                frame.with_bytes(|page| copy_shared(into.as_mut_ptr(), page.add(skip), into.len()));
            }
        }
        Ok(())
    }

    pub(crate) fn write(&self, offset: usize, from: &[u8]) -> Result {
        self.check_writable()?;
        for (frame, skip, place) in self.shares(self.part(offset, from.len())?) {
            let from = from.get(place).ok_or(ERANGE)?;
            // SAFETY: By the invariant the page is allocated, and no reference covers the share.
            unsafe {
                frame.with_bytes(|page| copy_shared(page.add(skip), from.as_ptr(), from.len()));
            }
        }
        Ok(())
    }
}

/// An I/O address for kernel memory at `range`. A peer learns no kernel address from it, and a dead
/// key's address does not come back with the key.
fn random_address(range: AddrRange) -> usize {
    let base = (random::next_u32() as usize).wrapping_mul(PAGE_SIZE) & (usize::MAX >> 1);
    base + range.offset()
}

/// `len` bytes of `source` from `skip` on, cut at the ends of pages.
fn pieces(
    source: Source<'_>,
    mut skip: usize,
    mut len: usize,
) -> impl Iterator<Item = PhysRange> + '_ {
    let (mut walk, mut rest) = (source.walk, PhysRange::default());
    core::iter::from_fn(move || {
        while len != 0 && rest.len <= skip {
            skip -= rest.len;
            rest = walk.next()?;
        }
        let address = rest.address.wrapping_add(skip as u64);
        let step = (PAGE_SIZE - address as usize % PAGE_SIZE).min(rest.len.saturating_sub(skip));
        let step = Some(step.min(len)).filter(|&step| step != 0)?;
        (skip, len) = (skip + step, len - step);
        Some(PhysRange { address, len: step })
    })
}
