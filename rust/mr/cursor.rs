// SPDX-License-Identifier: GPL-2.0

//! Splits memory into the parts that one MR each can cover.
//!
//! A [`Cursor`] walks a range of a [`Source`]. Each [`Cursor::take`] consumes as much as fits in
//! one MR. Unless the MR allows gaps, only its first fragment may start within a page, and only its
//! last may end within one, so an unaligned fragment starts a new MR.

use crate::{
    sys::{cold_path, log_err},
    verbs::{DmaList, IoPins, PhysRange, Source, SourceIter},
};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};

/// The most bytes in one MR, which is the most that one work request can move.
pub(crate) const MAX_LEN: u32 = 1 << 31;

/// The limits of one MR.
#[derive(Clone, Copy)]
pub(crate) struct MrGeometry {
    /// The most pages, or with `gaps` the most fragments.
    pub(crate) pages: u32,
    /// A power of two.
    pub(crate) page_size: u32,
    /// What the driver is given: `page_size`, or a smaller one if the device lacks that.
    pub(crate) mr_page_size: u32,
    /// `IB_MR_TYPE_SG_GAPS`: fragments may begin and end anywhere.
    pub(crate) gaps: bool,
    /// The most bytes from the start of the first page to the end of the memory.
    pub(crate) max_end: u32,
    /// The bits that must be clear in the address at which one fragment ends or the next begins.
    pub(crate) gap_mask: u32,
    /// One bit for each size above `page_size` that a mapping may use instead.
    pub(crate) large_page_sizes: u32,
    /// The driver chooses the I/O address.
    pub(crate) keeps_iova: bool,
}

impl MrGeometry {
    pub(crate) fn new(pages: u32, page_size: u32, gaps: bool) -> Self {
        let bytes = pages.saturating_mul(page_size).min(MAX_LEN);
        Self {
            pages,
            page_size,
            mr_page_size: page_size,
            gaps,
            max_end: if gaps { MAX_LEN } else { bytes },
            gap_mask: if gaps { 0 } else { page_size - 1 },
            large_page_sizes: 0,
            keeps_iova: false,
        }
    }

    /// The length of the driver's list.
    pub(crate) fn mr_pages(&self) -> u32 {
        let shift = self.page_size.trailing_zeros() - self.mr_page_size.trailing_zeros();
        self.pages << if self.gaps { 0 } else { shift }
    }

    /// The page size that maps `list` with the least work. The limits stay those of `page_size`.
    #[inline(always)]
    pub(crate) fn page_size_for(&self, list: DmaList<'_>) -> u32 {
        // A list that starts with a page or two is most likely scattered, and not worth a walk.
        if list.first_len() / 2 <= self.mr_page_size as usize {
            return self.mr_page_size;
        }
        cold_path();
        list.largest_page_size(self.large_page_sizes)
            .unwrap_or(self.mr_page_size)
    }
}

/// The bytes that [`Cursor::take`] consumed, and the page list entries that they need.
pub(crate) struct MrSize {
    pub(crate) len: u32,
    pub(crate) pages: u32,
}

/// A position in a range of a [`Source`].
#[derive(Clone)]
pub(crate) struct Cursor<'a> {
    iter: SourceIter<'a>,
    /// What remains of the fragment that was read last.
    current: PhysRange,
    /// The bytes from here to the end of the range.
    left: usize,
}

impl<'a> Cursor<'a> {
    /// Covers `len` bytes from `offset`, or all up to the end. Fails with `EINVAL` if that range is
    /// empty, or extends past the source.
    #[inline]
    pub(crate) fn new(source: Source<'a>, offset: usize, len: Option<usize>) -> Result<Self> {
        let available = source.len().saturating_sub(offset);
        let left = len.unwrap_or(available);
        if left == 0 || left > available {
            return Err(out_of_range());
        }
        let mut cursor = Self {
            iter: source.iter,
            current: PhysRange::default(),
            left: offset + left,
        };
        while cursor.left > left {
            let skipped = cursor.peek()?.len.min(cursor.left - left);
            cursor.advance(skipped);
        }
        Ok(cursor)
    }

    #[inline]
    pub(crate) fn left(&self) -> usize {
        self.left
    }

    /// Whether the memory is DMA-mapped already.
    #[inline]
    pub(crate) fn is_mapped(&self) -> bool {
        self.iter.is_mapped()
    }

    /// The pins that a mapping must hold, if this is user memory.
    #[inline]
    pub(crate) fn pins(&self) -> Option<&Arc<IoPins>> {
        self.iter.pins()
    }

    /// The next fragment that is not empty. It may reach past the range.
    #[inline]
    fn peek(&mut self) -> Result<PhysRange> {
        while self.current.len == 0 {
            self.current = self.iter.next().ok_or_else(out_of_range)?;
        }
        Ok(self.current)
    }

    /// `len` must be within both the range and the fragment from [`Cursor::peek`].
    #[inline]
    fn advance(&mut self, len: usize) {
        self.current.address = self.current.address.wrapping_add(len as u64);
        self.current.len = self.current.len.wrapping_sub(len);
        self.left = self.left.wrapping_sub(len);
    }

    /// Takes the next bytes that are contiguous and within one of the CPU's pages.
    pub(crate) fn next_in_page(&mut self) -> Option<PhysRange> {
        if self.left == 0 {
            return None;
        }
        let mut part = self.peek().ok()?;
        let in_page = PAGE_SIZE - part.address as usize % PAGE_SIZE;
        part.len = part.len.min(self.left).min(in_page);
        self.advance(part.len);
        Some(part)
    }

    /// Consumes as much as one MR of `geometry` can cover, up to `limit` bytes. Calls `emit` with
    /// each fragment, at most `geometry.pages` times.
    #[inline]
    pub(crate) fn take(
        &mut self,
        geometry: MrGeometry,
        limit: u32,
        mut emit: impl FnMut(PhysRange) -> Result,
    ) -> Result<MrSize> {
        let shift = geometry.page_size.trailing_zeros() % u32::BITS;
        let mask = (1u64 << shift) - 1;
        let limit = self.left.min(limit as usize);
        // The last fragment is held back, since the next may extend it.
        let mut merged = PhysRange::default();
        let mut taken = 0;
        let mut pages_left = u64::from(geometry.pages);
        while taken < limit {
            let mut next = self.peek()?;
            next.len = next.len.min(limit - taken);
            // Merge fragments that are contiguous within a page: an IOMMU would map them apart.
            let merges = merged.end() & mask != 0 && merged.end() == next.address;
            // A merged fragment starts in a page list entry that has been counted already.
            let pages = pages_left + u64::from(merges);
            if pages == 0 {
                break;
            }
            if geometry.gaps {
                pages_left = pages - 1;
            } else {
                let offset = next.address & mask;
                if taken != 0 && !merges && (merged.end() & mask != 0 || offset != 0) {
                    break;
                }
                let len = (next.len as u64).min((pages << shift) - offset);
                pages_left = pages - ((offset + len + mask) >> shift);
                next.len = len as usize;
            }
            if merges {
                merged.len += next.len;
            } else {
                if taken != 0 {
                    emit(merged)?;
                }
                merged = next;
            }
            self.advance(next.len);
            taken += next.len;
        }
        if taken != 0 {
            emit(merged)?;
        }
        Ok(MrSize {
            len: taken as u32,
            pages: geometry.pages - pages_left as u32,
        })
    }
}

#[cold]
fn out_of_range() -> Error {
    log_err!(EINVAL, "a range to map is empty, or ends past its memory")
}
