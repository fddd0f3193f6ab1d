// SPDX-License-Identifier: GPL-2.0

//! The kinds of memory that an MR can cover, each read as a series of fragments.

use crate::{bindings, verbs::buffer::Buffer};
use kernel::page::PAGE_SIZE;

/// A run of physical addresses.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fragment {
    pub(crate) address: u64,
    pub(crate) len: usize,
}

impl Fragment {
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.address.wrapping_add(self.len as u64)
    }
}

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

/// A description of some [`Memory`].
#[derive(Clone)]
pub struct Source<'a> {
    pub(crate) walk: Walk<'a>,
    pub(crate) len: usize,
}

impl Source<'_> {
    #[inline]
    fn new(rest: Rest, len: usize) -> Self {
        let walk = Walk(rest, core::marker::PhantomData);
        Self { walk, len }
    }
}

#[derive(Clone)]
enum Rest {
    Linear { next: *mut u8, left: usize },
    Vmalloc { next: *mut u8, left: usize },
}

/// The fragments of a [`Source`], in order.
///
/// # Invariants
///
/// What is left to read is valid for `'a`, and is memory with `struct page`s.
#[derive(Clone)]
pub(crate) struct Walk<'a>(Rest, core::marker::PhantomData<&'a ()>);

impl Iterator for Walk<'_> {
    type Item = Fragment;

    #[inline]
    fn next(&mut self) -> Option<Fragment> {
        match &mut self.0 {
            Rest::Linear { left: 0, .. } | Rest::Vmalloc { left: 0, .. } => None,
            Rest::Linear { next, left } => Some(Fragment {
                // SAFETY: The address is in the linear map.
                address: unsafe { bindings::ibal_helper_virt_to_phys(next.cast()) },
                len: core::mem::take(left),
            }),
            Rest::Vmalloc { next, left } => {
                // SAFETY: The address is in a live `vmalloc` area.
                let address = unsafe { bindings::ibal_helper_vmalloc_to_phys(next.cast()) };
                let len = (PAGE_SIZE - next.addr() % PAGE_SIZE).min(*left);
                (*next, *left) = (next.wrapping_add(len), *left - len);
                Some(Fragment { address, len })
            }
        }
    }
}
