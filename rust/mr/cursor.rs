// SPDX-License-Identifier: GPL-2.0

//! Cutting memory into the pieces that one MR each can cover.

use crate::{
    sys::log::log_err,
    verbs::mr::{IoPins, PhysRange, Source, SourceIter},
};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};

/// The most bytes in one MR, which is the most that one work request can move.
pub(crate) const MAX_LEN: u32 = 1 << 31;

/// What one MR can cover.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// Pages, or with `gaps` fragments.
    pub(crate) pages: u32,
    /// A power of two.
    pub(crate) page_size: u32,
    /// Fragments may begin and end anywhere.
    pub(crate) gaps: bool,
}

/// What [`Cursor::take`] took.
pub(crate) struct Piece {
    pub(crate) len: u32,
    pub(crate) pages: u32,
}

/// A range of a [`Source`] that is used up from the front.
#[derive(Clone)]
pub(crate) struct Cursor<'a> {
    walk: SourceIter<'a>,
    /// What remains of the fragment that was read last.
    current: PhysRange,
    left: usize,
}

impl<'a> Cursor<'a> {
    /// Starts `offset` bytes in, for `len` bytes or else to the end. `EINVAL` if that is empty or
    /// is not all there.
    #[inline]
    pub(crate) fn new(source: Source<'a>, offset: usize, len: Option<usize>) -> Result<Self> {
        let rest = source.len.saturating_sub(offset);
        let left = len.unwrap_or(rest);
        if left == 0 || left > rest {
            return Err(out_of_range());
        }
        let mut cursor = Self {
            walk: source.walk,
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
        self.walk.is_mapped()
    }

    /// What a mapping has to keep, if this is user memory.
    #[inline]
    pub(crate) fn pins(&self) -> Option<&Arc<IoPins>> {
        self.walk.pins()
    }

    /// The next fragment that is not empty. It may reach past the range.
    #[inline]
    fn peek(&mut self) -> Result<PhysRange> {
        while self.current.len == 0 {
            self.current = self.walk.next().ok_or_else(out_of_range)?;
        }
        Ok(self.current)
    }

    /// `len` is within both the range and the fragment from [`Cursor::peek`].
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

    /// Takes as much as one MR of `shape` can cover, up to `limit` bytes, and gives `emit` at most
    /// `shape.pages` fragments for it.
    #[inline]
    pub(crate) fn take(
        &mut self,
        shape: Shape,
        limit: u32,
        mut emit: impl FnMut(PhysRange) -> Result,
    ) -> Result<Piece> {
        let shift = shape.page_size.trailing_zeros() % u32::BITS;
        let mask = (1u64 << shift) - 1;
        let limit = self.left.min(limit as usize);
        let (mut open, mut taken) = (PhysRange::default(), 0);
        let mut room = u64::from(shape.pages);
        while taken < limit {
            let mut next = self.peek()?;
            next.len = next.len.min(limit - taken);
            // Fragments that meet inside a page become one: an IOMMU would map them apart.
            let joins = open.end() & mask != 0 && open.end() == next.address;
            // The page, or the fragment, that it goes on in has been counted already.
            let pages = room + u64::from(joins);
            if pages == 0 {
                break;
            }
            if shape.gaps {
                room = pages - 1;
            } else {
                let offset = next.address & mask;
                if taken != 0 && !joins && (open.end() & mask != 0 || offset != 0) {
                    break;
                }
                let len = (next.len as u64).min((pages << shift) - offset);
                room = pages - ((offset + len + mask) >> shift);
                next.len = len as usize;
            }
            if joins {
                open.len += next.len;
            } else {
                if taken != 0 {
                    emit(open)?;
                }
                open = next;
            }
            self.advance(next.len);
            taken += next.len;
        }
        if taken != 0 {
            emit(open)?;
        }
        Ok(Piece {
            len: taken as u32,
            pages: shape.pages - room as u32,
        })
    }
}

#[cold]
fn out_of_range() -> Error {
    log_err!(EINVAL, "a range to map is empty, or ends past its memory")
}
