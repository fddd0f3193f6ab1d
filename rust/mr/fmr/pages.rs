// SPDX-License-Identifier: GPL-2.0

//! [`FmrPages`]: the memory that safe Rust maps with an FMR.
//!
//! Each key to the pages holds a [`PagesDmaRef`]. The first reference DMA-maps the pages, and the
//! last one unmaps them. All keys share that one DMA mapping, because two mappings of the same
//! bytes would not stay coherent, for example through bounce buffers.

use crate::{
    mr::{reg::DmaMapped, umem::Umem},
    sys::{leak_on_purpose, log_err, reclaim, AddrRange, LargeVec, PagePtr},
    verbs::{Adapter, Buffer, Dma},
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

/// [`Dma::sync_for_cpu`] or [`Dma::sync_for_device`].
type DmaSyncFn = unsafe fn(Dma, u64, u32);

/// The DMA mapping of an [`FmrPages`].
///
/// # Invariants
///
/// While `adapter` is set, `addresses` are mappings from [`Dma::map_persistent`] of the first pages
/// on that adapter, which is not released unless `leaked` is set.
#[derive(Default)]
struct PagesDmaMap {
    adapter: Option<Arc<Adapter>>,
    addresses: LargeVec<u64>,
    /// The number of [`PagesDmaRef`]s, leaked ones included.
    refs: usize,
    /// A key to the pages could not be revoked.
    leaked: bool,
}

impl PagesDmaMap {
    /// Called when there is no reference.
    fn unmap(&mut self, page_size: u32) {
        let Some(adapter) = self.adapter.take() else {
            return;
        };
        let dma = Dma::of(&adapter);
        while let Some(address) = self.addresses.pop() {
            // SAFETY: The page is mapped on `adapter`. Without a `PagesDmaRef` no key leads to it,
            // and no Rust reference to its bytes is ever made.
            unsafe {
                dma.sync_for_cpu(address, page_size);
                dma.unmap_persistent(address, page_size);
            }
        }
    }
}

#[pin_data]
struct FmrPagesInner {
    /// One buffer for each page. No Rust reference to their bytes is ever made.
    pages: Arc<LargeVec<Buffer>>,
    /// The same memory, for copying in and out.
    umem: Arc<Umem>,
    page_size: u32,
    #[pin]
    dma_map: Mutex<PagesDmaMap>,
}

/// Pages for FMRs to map, which start zeroed. Clones share the same pages.
///
/// A peer can access the pages whenever a key to them is valid, so the CPU only copies bytes in and
/// out. The pages are freed once the last clone is dropped and the last key is revoked.
///
/// Dropping works in any context but NMI. [`FmrPages::new`], [`FmrPages::read`] and
/// [`FmrPages::write`] sleep.
///
/// # Examples
///
/// Copy bytes in and out, across a page boundary:
///
/// ```
/// use kernel::page::PAGE_SIZE;
///
/// let pages = FmrPages::new(2, PAGE_SIZE as u32)?;
/// pages.write(PAGE_SIZE - 2, b"ping")?;
///
/// let mut bytes = [0xff; 5];
/// pages.read(PAGE_SIZE - 2, &mut bytes)?;
/// assert_eq!(&bytes, b"ping\0");
/// assert_eq!(pages.write(pages.size(), b"!"), Err(ERANGE));
/// ```
#[derive(Clone)]
pub struct FmrPages(Arc<FmrPagesInner>);

impl FmrPages {
    /// Allocates `count` pages of `page_size` bytes, a power of two from `PAGE_SIZE` to 1 MiB.
    ///
    /// Fails with `EINVAL` for another page size or no pages, with `E2BIG` for more than
    /// [`Buffer::MAX_PAGED`] bytes in all, or with `ENOMEM`.
    pub fn new(count: usize, page_size: u32) -> Result<Self> {
        let size = page_size as usize;
        let in_range = (PAGE_SIZE..=Buffer::MAX_CONTIGUOUS).contains(&size);
        if count == 0 || !size.is_power_of_two() || !in_range {
            return Err(log_err!(
                EINVAL,
                "there cannot be {count} pages of {page_size} bytes"
            ));
        }
        let bytes = count.saturating_mul(size);
        if bytes > Buffer::MAX_PAGED {
            return Err(E2BIG);
        }
        reclaim::check_mem_available(bytes)?;
        let mut pages = LargeVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            // `kmalloc` aligns a power of two to its size.
            pages.push_within_capacity(Buffer::new(size)?)?;
        }
        let pages = Arc::new(pages, GFP_KERNEL)?;
        let mut iter = (0..bytes).step_by(PAGE_SIZE).map(|offset| {
            let page = pages.get(offset >> size.trailing_zeros()).ok_or(ERANGE)?;
            PagePtr::at_virtual(page.start().addr() + (offset & (size - 1)))
        });
        let range = AddrRange::new(0, bytes)?;
        // SAFETY: The `Umem` owns a share of the buffers, and no Rust reference to their bytes is
        // ever made.
        let umem = unsafe { Umem::from_pages(range, u32::MAX, &mut iter, Some(pages.clone())) }?;
        let mut dma_map = PagesDmaMap::default();
        dma_map.addresses.reserve(count, GFP_KERNEL)?;
        let inner = pin_init!(FmrPagesInner {
            pages,
            umem,
            page_size,
            dma_map <- new_mutex!(dma_map, "ibal::FmrPages"),
        });
        Arc::pin_init(inner, GFP_KERNEL).map(Self)
    }

    /// Returns the total size in bytes.
    pub fn size(&self) -> usize {
        self.count() * self.0.page_size as usize
    }

    /// Fills `into` with the bytes at `offset`.
    ///
    /// Fails with `ERANGE` if the range goes past the end, or with `ENOTRECOVERABLE` if a key to
    /// the pages could not be revoked.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result {
        let dma_map = self.0.dma_map.lock();
        self.sync(&dma_map, offset, into.len(), Dma::sync_for_cpu)?;
        self.0.umem.read(offset, into)
    }

    /// Copies `from` into the pages at `offset`. Fails like [`FmrPages::read`].
    pub fn write(&self, offset: usize, from: &[u8]) -> Result {
        let dma_map = self.0.dma_map.lock();
        self.sync(&dma_map, offset, from.len(), Dma::sync_for_cpu)?;
        self.0.umem.write(offset, from)?;
        self.sync(&dma_map, offset, from.len(), Dma::sync_for_device)
    }

    /// Checks a range and, if the pages are DMA-mapped, syncs each page's part of it.
    fn sync(&self, dma_map: &PagesDmaMap, offset: usize, len: usize, sync: DmaSyncFn) -> Result {
        let end = offset.saturating_add(len);
        if end > self.size() {
            return Err(ERANGE);
        }
        if dma_map.leaked {
            return Err(ENOTRECOVERABLE);
        }
        let Some(adapter) = &dma_map.adapter else {
            return Ok(());
        };
        let (size, mut at) = (self.0.page_size as usize, offset);
        while at < end {
            let page = dma_map
                .addresses
                .get(at >> size.trailing_zeros())
                .ok_or(ERANGE)?;
            let part = (size - (at & (size - 1))).min(end - at);
            // SAFETY: The part is within a page that is mapped on `adapter`, which is not released
            // since `leaked` is clear. No Rust reference to its bytes is ever made.
            unsafe {
                sync(
                    Dma::of(adapter),
                    page + (at & (size - 1)) as u64,
                    part as u32,
                )
            };
            at += part;
        }
        Ok(())
    }

    pub(super) fn count(&self) -> usize {
        self.0.pages.len()
    }

    pub(super) fn page_size(&self) -> u32 {
        self.0.page_size
    }

    /// The same for all clones, and different for other pages while these exist.
    #[inline]
    pub(super) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Takes a reference on the DMA mapping, which the first one creates. Sleeps.
    ///
    /// Fails with `EXDEV` if the pages are mapped on another adapter.
    ///
    /// # Safety
    ///
    /// `adapter` must not be released until the result is dropped or leaked.
    pub(super) unsafe fn dma_map(&self, adapter: &Arc<Adapter>) -> Result<PagesDmaRef> {
        let mut dma_map = self.0.dma_map.lock();
        match &dma_map.adapter {
            _ if dma_map.leaked => return Err(ENOTRECOVERABLE),
            Some(current) if !Arc::ptr_eq(current, adapter) => return Err(EXDEV),
            Some(_) => {}
            None => {
                // INVARIANT: `addresses` is empty, and gets each mapping as it is made.
                dma_map.adapter = Some(adapter.clone());
                let (dma, size) = (Dma::of(adapter), self.0.page_size);
                let result = self.0.pages.iter().try_for_each(|page| -> Result {
                    // SAFETY: The page is from `kmalloc`. It and the adapter outlast every
                    // `PagesDmaRef`, and the last of those unmaps it.
                    let (address, _) = unsafe { dma.map_persistent(page.start(), size) }?;
                    Ok(dma_map.addresses.push_within_capacity(address)?)
                });
                result.inspect_err(|_| dma_map.unmap(size))?;
            }
        }
        dma_map.refs += 1;
        Ok(PagesDmaRef(self.0.clone()))
    }
}

/// Keeps an [`FmrPages`] allocated and DMA-mapped for one key. Dropping it sleeps.
pub(super) struct PagesDmaRef(Arc<FmrPagesInner>);

impl PagesDmaRef {
    #[inline]
    pub(super) fn is_for(&self, pages: &FmrPages) -> bool {
        Arc::ptr_eq(&self.0, &pages.0)
    }

    /// Calls `visit` with the DMA address of each page. Sleeps.
    pub(super) fn with_addresses(&self, visit: impl FnOnce(&[u64]) -> Result) -> Result {
        visit(&self.0.dma_map.lock().addresses)
    }
}

impl DmaMapped for PagesDmaRef {
    fn leak(self) {
        self.0.dma_map.lock().leaked = true;
        leak_on_purpose(self.0.clone());
        core::mem::forget(self);
    }
}

impl Drop for PagesDmaRef {
    fn drop(&mut self) {
        let mut dma_map = self.0.dma_map.lock();
        dma_map.refs -= 1;
        if dma_map.refs == 0 {
            dma_map.unmap(self.0.page_size);
        }
    }
}
