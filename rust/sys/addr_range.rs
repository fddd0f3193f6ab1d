// SPDX-License-Identifier: GPL-2.0

//! [`AddrRange`]: a range of virtual addresses, checked once so that its arithmetic cannot wrap.

use kernel::{page::PAGE_SIZE, prelude::*};

/// # Invariants
///
/// `len` is not 0, and the end of the last page fits a `usize`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct AddrRange {
    start: usize,
    len: usize,
}

#[cold]
#[inline(never)]
fn range_error(len: usize) -> Error {
    if len == 0 {
        ENODATA
    } else {
        EOVERFLOW
    }
}

impl AddrRange {
    /// Fails with `ENODATA` for no bytes, and with `EOVERFLOW` if the addresses wrap.
    #[inline]
    pub(crate) fn new(start: usize, len: usize) -> Result<Self> {
        const END: usize = usize::MAX - (PAGE_SIZE - 1);
        let end = start.wrapping_add(len);
        if end <= start || end > END {
            return Err(range_error(len));
        }
        // INVARIANT: `start < end <= END`, and `END` is page-aligned.
        Ok(Self { start, len })
    }

    #[inline]
    pub(crate) fn start(self) -> usize {
        self.start
    }

    #[inline]
    pub(crate) fn size(self) -> usize {
        self.len
    }

    /// The address of the last byte.
    #[inline]
    pub(crate) fn last(self) -> usize {
        self.start + (self.len - 1)
    }

    pub(crate) fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.last() <= self.last()
    }

    /// The offset of the first byte in its page.
    pub(crate) fn offset(self) -> usize {
        self.start % PAGE_SIZE
    }

    /// How many pages the bytes touch.
    pub(crate) fn pages(self) -> usize {
        (self.offset() + self.len).div_ceil(PAGE_SIZE)
    }

    /// The range rounded out to page boundaries.
    pub(crate) fn whole_pages(self) -> Self {
        // INVARIANT: The last page is the same.
        Self {
            start: self.start - self.offset(),
            len: self.pages() * PAGE_SIZE,
        }
    }
}
