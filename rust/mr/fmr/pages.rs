// SPDX-License-Identifier: GPL-2.0

//! Pages that any number of keys may lead to, and that outlast them all.

use crate::{
    sys::{
        log::log_err,
        memory::{copy_shared, leak_on_purpose, LargeVec},
        reclaim,
    },
    verbs::{adapter::Adapter, buffer::Buffer, dma::Dma},
};
use core::ops::Range;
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
    pages: LargeVec<Buffer>,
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
        let mapped = Mapped {
            adapter: None,
            addresses: LargeVec::with_capacity(count, GFP_KERNEL)?,
            loans: 0,
            forfeited: false,
        };
        let shared = pin_init!(Shared {
            pages,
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
        self.access(offset, into.len(), false, |bytes, part| {
            if let Some(into) = into.get_mut(part) {
                // SAFETY: As many bytes are valid at `bytes`, and no slice covers those.
                unsafe { copy_shared(into.as_mut_ptr(), bytes, into.len()) };
            }
        })
    }

    /// Copies bytes in, from `offset` on. Fails with `ERANGE` past the end.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result {
        self.access(offset, from.len(), true, |bytes, part| {
            if let Some(from) = from.get(part) {
                // SAFETY: As many bytes are valid at `bytes`, and no slice covers those.
                unsafe { copy_shared(bytes, from.as_ptr(), from.len()) };
            }
        })
    }

    /// Gives `copy` each page's share of a range, and which part of the range that is.
    fn access(
        &self,
        offset: usize,
        len: usize,
        writes: bool,
        mut copy: impl FnMut(*mut u8, Range<usize>),
    ) -> Result {
        if offset.checked_add(len).is_none_or(|end| end > self.size()) {
            return Err(ERANGE);
        }
        let mapped = self.0.mapped.lock();
        if mapped.forfeited {
            return Err(ENOTRECOVERABLE);
        }
        let (size, mut done) = (self.0.page_size as usize, 0);
        while done < len {
            let at = offset + done;
            let (index, skip) = (at >> size.trailing_zeros(), at & (size - 1));
            let step = (size - skip).min(len - done);
            let page = self.0.pages.get(index).ok_or(ERANGE)?;
            let device = mapped.adapter.as_deref().zip(mapped.addresses.get(index));
            let device = device.map(|(adapter, page)| (Dma::of(adapter), page + skip as u64));
            if let Some((dma, address)) = device {
                // SAFETY: By the invariant the range is mapped, and it has no references.
                unsafe { dma.sync_for_cpu(address, step as u32) };
            }
            copy(page.start().wrapping_add(skip), done..done + step);
            if let Some((dma, address)) = device.filter(|_| writes) {
                // SAFETY: By the invariant the range is mapped.
                unsafe { dma.sync_for_device(address, step as u32) };
            }
            done += step;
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

    /// Leaves the pages to a key that cannot be killed.
    pub(super) fn forfeit(self) {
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
