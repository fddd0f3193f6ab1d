// SPDX-License-Identifier: GPL-2.0

//! Pointers to pages that something else keeps allocated, which the kernel crate's `Page` cannot
//! express: it owns its page.

use super::{addr_range::AddrRange, read_once::ReadOnce};
use crate::bindings;
use core::{ops::Range, ptr::NonNull};
use kernel::{
    page::{Page, PAGE_SHIFT, PAGE_SIZE},
    prelude::*,
};

/// Whether all `struct page`s are in one array, so that a conversion needs no call into C.
const FLAT: bool = cfg!(any(CONFIG_SPARSEMEM_VMEMMAP, CONFIG_FLATMEM));

/// Where that array would have the page at physical address 0.
static PAGE_0: ReadOnce<*mut bindings::page> = ReadOnce::new(core::ptr::null_mut());

/// Must be called before any page is converted.
pub(crate) fn init() {
    if FLAT {
        // SAFETY: With one array, the helper only computes an address.
        PAGE_0.set(unsafe { bindings::ibal_helper_pfn_to_page(0) });
    }
}

/// `page_to_phys()`.
///
/// # Safety
///
/// `page` points to a `struct page`.
#[inline]
pub(crate) unsafe fn page_to_phys(page: *mut bindings::page) -> u64 {
    if !FLAT {
        // SAFETY: `page` points to a `struct page`.
        return unsafe { bindings::ibal_helper_page_to_phys(page) };
    }
    let pfn = page.addr().wrapping_sub(PAGE_0.get().addr()) / size_of::<bindings::page>();
    (pfn as u64) << PAGE_SHIFT
}

/// `phys_to_page()`.
///
/// # Safety
///
/// `address` is a physical address of memory with `struct page`s.
#[inline]
pub(crate) unsafe fn phys_to_page(address: u64) -> *mut bindings::page {
    let pfn = (address >> PAGE_SHIFT) as usize;
    if !FLAT {
        // SAFETY: The frame has a `struct page`.
        return unsafe { bindings::ibal_helper_pfn_to_page(pfn) };
    }
    PAGE_0.get().wrapping_add(pfn)
}

/// A pointer to a `struct page`. It holds no reference, so access to the bytes is `unsafe`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct PagePtr(NonNull<bindings::page>);

// SAFETY: A `struct page` is not tied to a thread.
unsafe impl Send for PagePtr {}
// SAFETY: The safe methods only compute addresses, or read the page's flags atomically.
unsafe impl Sync for PagePtr {}

impl PagePtr {
    /// # Safety
    ///
    /// `address` is a physical address of memory with `struct page`s.
    pub(crate) unsafe fn at_physical(address: u64) -> Result<Self> {
        // SAFETY: `address` has a `struct page`.
        Self::from_raw(unsafe { phys_to_page(address) })
    }

    /// The page at a linear or `vmalloc` address. Fails with `EFAULT` for any other.
    pub(crate) fn at_virtual(address: usize) -> Result<Self> {
        let address = address as *const c_void;
        // SAFETY: The two tests accept any address, and each lookup follows its test.
        Self::from_raw(unsafe {
            if bindings::is_vmalloc_addr(address) {
                bindings::vmalloc_to_page(address)
            } else if bindings::ibal_helper_virt_addr_valid(address) {
                bindings::ibal_helper_virt_to_page(address)
            } else {
                core::ptr::null_mut()
            }
        })
    }

    /// The pages of `range`, with `EFAULT` for each that is neither linear nor `vmalloc` memory.
    pub(crate) fn of_range(range: AddrRange) -> impl Iterator<Item = Result<Self>> {
        let first = range.whole_pages().start();
        (0..range.pages()).map(move |index| Self::at_virtual(first + index * PAGE_SIZE))
    }

    /// The same pages, for as long as they are borrowed.
    #[inline]
    pub(crate) fn slice_of(pages: &[Page]) -> &[Self] {
        static_assert!(size_of::<Page>() == size_of::<PagePtr>());
        // SAFETY: A `Page` holds a non-null page pointer and, by its size, nothing else.
        unsafe { core::slice::from_raw_parts(pages.as_ptr().cast(), pages.len()) }
    }

    pub(crate) fn is_dirty(self) -> bool {
        // SAFETY: It is a `struct page`, and only its folio's flags are read.
        unsafe { bindings::ibal_helper_page_is_dirty(self.0.as_ptr()) }
    }

    fn from_raw(page: *mut bindings::page) -> Result<Self> {
        NonNull::new(page).map(Self).ok_or(EFAULT)
    }

    #[inline]
    pub(crate) fn physical(self) -> u64 {
        // SAFETY: It is a `struct page`, and only its address is used.
        unsafe { page_to_phys(self.0.as_ptr()) }
    }

    /// Maps the page with `kmap_local_page()` for the duration of `visit`.
    ///
    /// # Safety
    ///
    /// The page stays allocated during the call.
    pub(crate) unsafe fn with_mapped(self, visit: impl FnOnce(*mut u8)) {
        // SAFETY: The page stays allocated until it is unmapped below.
        let bytes = unsafe { bindings::kmap_local_page(self.0.as_ptr()) };
        visit(bytes.cast());
        // SAFETY: This is the thread's newest local mapping, and `visit` has finished with it.
        unsafe { bindings::kunmap_local(bytes) };
    }
}

/// Splits the `len` bytes at offset `start` of `pages` at page boundaries.
///
/// Yields each part's page, its offset in that page, and its range within the `len` bytes.
pub(crate) fn page_parts(
    pages: &[PagePtr],
    start: usize,
    len: usize,
) -> impl Iterator<Item = (PagePtr, usize, Range<usize>)> + '_ {
    let (mut skip, mut done) = (start % PAGE_SIZE, 0);
    let pages = pages.iter().skip(start / PAGE_SIZE);
    pages.map_while(move |&page| {
        let (offset, from) = (core::mem::take(&mut skip), done);
        done += (PAGE_SIZE - offset).min(len - done);
        (done != from).then_some((page, offset, from..done))
    })
}
