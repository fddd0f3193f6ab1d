// SPDX-License-Identifier: GPL-2.0

//! Pages that any number of keys may lead to, and that outlast them all.

use crate::{
    mr::{reg::DmaMapped, umem::Umem},
    sys::{
        addr_range::AddrRange,
        log::log_err,
        memory::{leak_on_purpose, LargeVec},
        page::PagePtr,
        reclaim,
    },
    verbs::{adapter::Adapter, buffer::Buffer, dma::Dma},
};

use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

/// One DMA mapping serves all keys, since two of the same bytes would not stay coherent.
///
/// # Invariants
///
/// While `adapter` is set, `addresses` are lasting mappings of the first pages on it, and it is
/// not released unless `forfeited` is set.
struct Mapped {
    adapter: Option<Arc<Adapter>>,
    addresses: LargeVec<u64>,
    loans: usize,
    forfeited: bool,
}

#[pin_data]
struct Shared {
    /// No reference to their bytes is ever made.
    pages: Arc<LargeVec<Buffer>>,
    /// The same bytes, to copy through.
    umem: Arc<Umem>,
    page_size: u32,
    #[pin]
    mapped: Mutex<Mapped>,
}

/// Zeroed pages for FMRs to map. Clones share them.
///
/// A peer may reach them whenever a key is alive, so their bytes are only copied in and out. They
/// are freed once the last clone is gone and the last key is dead. A clone may be dropped in any
/// context but NMI; the other calls sleep.
#[derive(Clone)]
pub struct FmrPages(Arc<Shared>);

impl FmrPages {
    /// Allocates `count` pages of `page_size`, a power of two from the CPU's page size to 1 MiB.
    ///
    /// Fails with `EINVAL`, `E2BIG` past [`Buffer::MAX_PAGED`] bytes, or `ENOMEM`.
    pub fn new(count: usize, page_size: u32) -> Result<Self> {
        let size = page_size as usize;
        let possible =
            size.is_power_of_two() && (PAGE_SIZE..=Buffer::MAX_CONTIGUOUS).contains(&size);
        if count == 0 || !possible {
            return Err(log_err!(
                EINVAL,
                "there cannot be {count} pages of {page_size} bytes"
            ));
        }
        match count.saturating_mul(size) {
            bytes if bytes > Buffer::MAX_PAGED => return Err(E2BIG),
            bytes => reclaim::check_mem_available(bytes)?,
        }
        let mut pages = LargeVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            // The allocator aligns a power of two to its size.
            pages.push_within_capacity(Buffer::new(size)?)?;
        }
        let pages = Arc::new(pages, GFP_KERNEL)?;
        let address = |at: usize| Some(pages.get(at / size)?.start().addr() + at % size);
        let mut each = (0..count * size)
            .step_by(PAGE_SIZE)
            .map(|at| PagePtr::at_virtual(address(at).ok_or(ERANGE)?));
        let range = AddrRange::new(0, count * size)?;
        // SAFETY: The `Umem` keeps the buffers, and nothing ever makes a reference to their bytes.
        let umem = unsafe { Umem::from_pages(range, u32::MAX, &mut each, Some(pages.clone())) }?;
        let mapped = Mapped {
            adapter: None,
            addresses: LargeVec::with_capacity(count, GFP_KERNEL)?,
            loans: 0,
            forfeited: false,
        };
        let shared = pin_init!(Shared {
            pages,
            umem,
            page_size,
            mapped <- new_mutex!(mapped, "ibal::FmrPages"),
        });
        Arc::pin_init(shared, GFP_KERNEL).map(Self)
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.count() * self.0.page_size as usize
    }

    /// Copies bytes out, from `offset` on. Fails with `ERANGE` past the end.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result {
        let mapped = self.0.mapped.lock();
        self.sync(&mapped, offset, into.len(), Dma::sync_for_cpu)?;
        self.0.umem.read(offset, into)
    }

    /// Copies bytes in, from `offset` on. Fails with `ERANGE` past the end.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result {
        let mapped = self.0.mapped.lock();
        self.sync(&mapped, offset, from.len(), Dma::sync_for_cpu)?;
        self.0.umem.write(offset, from)?;
        self.sync(&mapped, offset, from.len(), Dma::sync_for_device)
    }

    /// Calls one of the two DMA syncs on a range, if the pages are mapped.
    fn sync(
        &self,
        mapped: &Mapped,
        offset: usize,
        len: usize,
        sync: unsafe fn(Dma, u64, u32),
    ) -> Result {
        let end = offset
            .checked_add(len)
            .filter(|&end| end <= self.size())
            .ok_or(ERANGE)?;
        if mapped.forfeited {
            return Err(ENOTRECOVERABLE);
        }
        let Some(adapter) = &mapped.adapter else {
            return Ok(());
        };
        let (size, mut at) = (self.0.page_size as usize, offset);
        while at < end {
            let page = mapped.addresses.get(at / size).ok_or(ERANGE)?;
            let step = (size - at % size).min(end - at);
            // SAFETY: The page is mapped on `adapter`, and its bytes have no references.
            unsafe { sync(Dma::of(adapter), page + (at % size) as u64, step as u32) };
            at += step;
        }
        Ok(())
    }

    pub(super) fn count(&self) -> usize {
        self.0.pages.len()
    }

    pub(super) fn page_size(&self) -> u32 {
        self.0.page_size
    }

    #[inline]
    pub(super) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// DMA-maps the pages, unless they are. Fails with `EXDEV` if that is on another adapter.
    ///
    /// # Safety
    ///
    /// `adapter` is not released until the loan is dropped or forfeited.
    pub(super) unsafe fn lend(&self, adapter: &Arc<Adapter>) -> Result<Loan> {
        let mut mapped = self.0.mapped.lock();
        match &mapped.adapter {
            _ if mapped.forfeited => return Err(ENOTRECOVERABLE),
            Some(present) if !Arc::ptr_eq(present, adapter) => return Err(EXDEV),
            Some(_) => {}
            None => {
                mapped.adapter = Some(adapter.clone());
                let (dma, size) = (Dma::of(adapter), self.0.page_size);
                let all = self.0.pages.iter().try_for_each(|page| -> Result {
                    // SAFETY: The page is contiguous, and a loan keeps it and the adapter.
                    let (address, _) = unsafe { dma.map_lasting(page.start(), size) }?;
                    Ok(mapped.addresses.push_within_capacity(address)?)
                });
                all.inspect_err(|_| mapped.unmap(size))?;
            }
        }
        mapped.loans += 1;
        Ok(Loan(self.clone()))
    }
}

impl Mapped {
    /// Called when no loan is left.
    fn unmap(&mut self, page_size: u32) {
        let Some(adapter) = self.adapter.take() else {
            return;
        };
        let dma = Dma::of(&adapter);
        while let Some(address) = self.addresses.pop() {
            // SAFETY: By the invariant the page is mapped, and without a loan no key leads to it.
            unsafe {
                dma.sync_for_cpu(address, page_size);
                dma.unmap_lasting(address, page_size);
            }
        }
    }
}

/// Keeps pages allocated and DMA-mapped for one key. Dropping it sleeps.
pub(super) struct Loan(FmrPages);

impl Loan {
    #[inline]
    pub(super) fn is_of(&self, pages: &FmrPages) -> bool {
        self.0.identity() == pages.identity()
    }

    pub(super) fn with_addresses(&self, visit: impl FnOnce(&[u64]) -> Result) -> Result {
        visit(&self.0 .0.mapped.lock().addresses)
    }
}

impl DmaMapped for Loan {
    fn leak(self) {
        self.0 .0.mapped.lock().forfeited = true;
        leak_on_purpose(self.0 .0.clone());
        core::mem::forget(self);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut mapped = self.0 .0.mapped.lock();
        mapped.loans -= 1;
        if mapped.loans == 0 {
            mapped.unmap(self.0.page_size());
        }
    }
}
