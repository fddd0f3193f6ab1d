// SPDX-License-Identifier: GPL-2.0

//! Ranges of virtual addresses.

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
fn refusal(len: usize) -> Error {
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
            return Err(refusal(len));
        }
        // INVARIANT: Checked above.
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

    #[inline]
    pub(crate) fn last(self) -> usize {
        self.start + (self.len - 1)
    }

    pub(crate) fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.last() <= self.last()
    }

    /// How far into its page the first byte is.
    pub(crate) fn offset(self) -> usize {
        self.start % PAGE_SIZE
    }

    /// How many pages the bytes touch.
    pub(crate) fn pages(self) -> usize {
        (self.offset() + self.len).div_ceil(PAGE_SIZE)
    }

    /// The same with the whole of each page.
    pub(crate) fn whole_pages(self) -> Self {
        // INVARIANT: The last page is the same.
        Self {
            start: self.start - self.offset(),
            len: self.pages() * PAGE_SIZE,
        }
    }
}
