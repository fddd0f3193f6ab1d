// SPDX-License-Identifier: GPL-2.0

//! DMA-mapping any [`Memory`](crate::Memory) for the local DMA lkey, for one operation.
//!
//! Contiguous memory needs nothing but its mapping. Scattered memory borrows one of the queue's
//! [`Transfers`], as a ULP of `rdma_rw` uses one of its `max_rdma_ctxs`: a scatterlist, SGEs, and
//! the send-queue entries for as many work requests as the longest transfer takes.

use super::caps::QpCaps;
use crate::{
    object::{AnyHandle, Node},
    sys::{log_err, reclaim, LargeVec},
    verbs::{
        dma::DmaMapping,
        domain::DomainInner,
        mr::{MrCaps, PhysRange, SgTable, Source},
        wr::Sge,
    },
};
use core::mem::ManuallyDrop;
use kernel::{
    alloc::NumaNode,
    dma::DataDirection,
    page::PAGE_SIZE,
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

/// The most SGEs in a transfer's work request. More would make every WQE of the QP larger.
const MAX_TRANSFER_SGES: u32 = 32;
/// An invalidation that was deferred, a registration and a read.
const WRS_PER_MR: u32 = 3;

/// The arguments of [`QueueBuilder::transfers`](crate::QueueBuilder::transfers).
#[derive(Clone, Copy)]
pub(crate) struct TransferAttr {
    pub(crate) count: u32,
    pub(crate) max_len: usize,
    /// Creates a pool of so many MRs of so many pages. Those are above this layer.
    pub(crate) create_mrs: fn(&Arc<DomainInner>, u32, u32) -> Result<AnyHandle>,
}

/// What each transfer of a queue gets.
#[derive(Clone, Copy)]
pub(super) struct TransferSizes {
    pub(super) attr: TransferAttr,
    /// The fragments of the longest transfer, if it starts in the middle of a page.
    pages: u32,
    /// The work requests beyond the first, which alone is reserved for each operation.
    pub(super) extra_wrs: u32,
    /// On iWARP, the MRs for a read, and the pages in each.
    mrs: Option<(u32, u32)>,
}

impl TransferSizes {
    /// Also gives `caps` the SGEs that transfers need.
    pub(super) fn new(attr: TransferAttr, domain: &DomainInner, caps: &mut QpCaps) -> Result<Self> {
        let TransferAttr { count, max_len, .. } = attr;
        if count == 0 || !(1..=1 << 31).contains(&max_len) {
            return Err(log_err!(
                EINVAL,
                "a queue cannot have {count} transfers of {max_len} bytes"
            ));
        }
        let pages = (max_len - 1).div_ceil(PAGE_SIZE) as u32 + 1;
        let limits = &domain.adapter.limits;
        let useful = pages.min(limits.max_send_sges).min(MAX_TRANSFER_SGES);
        caps.send_sges = caps.send_sges.max(useful);
        caps.read_sges = caps.send_sges.min(limits.max_read_sges);
        let (wrs, mrs) = if caps.iwarp {
            let mrs = pages.div_ceil(MrCaps::of(domain)?.pages_of(PAGE_SIZE as u32)?.max(1));
            let wrs = pages.div_ceil(caps.send_sges.max(1)).max(WRS_PER_MR * mrs);
            (wrs, Some((mrs, pages.div_ceil(mrs.max(1)))))
        } else {
            (pages.div_ceil(caps.read_sges.max(1)), None)
        };
        Ok(Self {
            attr,
            pages,
            extra_wrs: wrs - 1,
            mrs,
        })
    }

    /// The pool of MRs, if reads need one. Sleeps.
    pub(super) fn create_mrs(&self, domain: &Arc<DomainInner>) -> Result<Option<AnyHandle>> {
        let TransferAttr {
            count, create_mrs, ..
        } = self.attr;
        let create = |(mrs, pages)| create_mrs(domain, count.saturating_mul(mrs), pages);
        self.mrs.map(create).transpose()
    }
}

struct Transfer {
    table: SgTable,
    /// It has room for each entry of `table`.
    sges: LargeVec<Sge>,
}

/// A queue's idle transfers.
#[pin_data]
pub(crate) struct Transfers {
    /// It has room for them all.
    #[pin]
    idle: SpinLockIrq<LargeVec<KBox<Transfer>>>,
    max_len: usize,
    /// On iWARP, the node of the pool of MRs, and how many of those each transfer has.
    mrs: Option<(Arc<Node>, u32)>,
}

impl Transfers {
    /// The caller holds an active reference on `domain`.
    pub(super) fn new(
        domain: &DomainInner,
        sizes: TransferSizes,
        pool: Option<&Arc<Node>>,
    ) -> Result<Arc<Self>> {
        let (count, pages) = (sizes.attr.count as usize, sizes.pages as usize);
        reclaim::check_mem_available(SgTable::bytes_with_mr(pages).saturating_mul(count))?;
        let mut idle = LargeVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            let transfer = Transfer {
                table: SgTable::new(&domain.adapter, sizes.pages, GFP_KERNEL, NumaNode::NO_NODE)?,
                sges: LargeVec::with_capacity(pages, GFP_KERNEL)?,
            };
            idle.push(KBox::new(transfer, GFP_KERNEL)?, GFP_KERNEL)?;
        }
        let transfers = pin_init!(Self {
            idle <- new_spinlock_irq!(idle, "ibal::Transfers::idle"),
            max_len: sizes.attr.max_len,
            mrs: pool.cloned().zip(sizes.mrs.map(|(count, _)| count)),
        });
        Arc::pin_init(transfers, GFP_KERNEL)
    }

    /// Takes a transfer for `len` bytes. Any context. Fails with `E2BIG` or `EAGAIN`.
    pub(crate) fn get(self: &Arc<Self>, len: usize) -> Result<TransferGuard> {
        if len > self.max_len {
            let limit = self.max_len;
            return Err(log_err!(
                E2BIG,
                "the queue's transfers have up to {limit} bytes, not {len}"
            ));
        }
        let transfer = self.idle.lock().pop().ok_or(EAGAIN)?;
        Ok(TransferGuard {
            transfer: ManuallyDrop::new(transfer),
            home: self.clone(),
        })
    }
}

/// A transfer that an operation holds. Dropping it, in any context, unmaps it and puts it back.
pub(crate) struct TransferGuard {
    transfer: ManuallyDrop<KBox<Transfer>>,
    home: Arc<Transfers>,
}

impl TransferGuard {
    /// On iWARP, the node of the pool of MRs, and how many of those this transfer may take.
    pub(crate) fn mrs(&self) -> Option<(&Node, u32)> {
        self.home
            .mrs
            .as_ref()
            .map(|(pool, count)| (&**pool, *count))
    }

    /// # Safety
    ///
    /// As for [`MemoryMapping::new`].
    unsafe fn map(&mut self, source: Source<'_>, direction: DataDirection, lkey: u32) -> Result {
        let Transfer { table, sges } = &mut **self.transfer;
        for fragment in source.iter.filter(|fragment| fragment.len != 0) {
            // SAFETY: The fragments of a `Memory` have `struct page`s, and 32-bit lengths.
            unsafe { table.push(fragment) }
                .map_err(|error| log_err!(error, "memory has too many fragments for a transfer"))?;
        }
        // SAFETY: The adapter and the memory outlive `self`, whose drop clears the table.
        unsafe { table.map(direction) }?;
        for PhysRange { address, len } in table.dma_list().entries() {
            // The whole has at most 2 GiB.
            let len = len as u32;
            match sges.last_mut() {
                Some(last) if last.address.wrapping_add(last.len.into()) == address => {
                    last.len = last.len.wrapping_add(len);
                }
                _ => sges.push_within_capacity(Sge { address, len, lkey })?,
            }
        }
        Ok(())
    }
}

impl Drop for TransferGuard {
    fn drop(&mut self) {
        // SAFETY: The field is not used again.
        let mut transfer = unsafe { ManuallyDrop::take(&mut self.transfer) };
        transfer.table.clear();
        transfer.sges.clear();
        // This cannot fail: the transfer came from there.
        let _ = self.home.idle.lock().push_within_capacity(transfer);
    }
}

/// The DMA mapping of some memory, until this is dropped.
pub(crate) enum MemoryMapping {
    Empty,
    Contiguous(DmaMapping),
    Scattered(TransferGuard),
}

impl MemoryMapping {
    /// Any context. Fails with `EINVAL` for scattered memory without `transfers`, with the errors
    /// of [`Transfers::get`], or with `ENOMEM`.
    ///
    /// # Safety
    ///
    /// `source` must be that of a [`Memory`](crate::Memory). Until the result is dropped, that must
    /// stay allocated and unreferenced, and `domain`'s adapter must not be released.
    #[inline(always)]
    pub(crate) unsafe fn new(
        source: Source<'_>,
        direction: DataDirection,
        domain: &DomainInner,
        transfers: Option<&Arc<Transfers>>,
    ) -> Result<Self> {
        let dma = domain.dma();
        if let Some((start, len @ 1..)) = source.as_linear() {
            // SAFETY: The range is in the linear map, and outlives the result as the adapter does.
            return unsafe { dma.map(start, len as u32, direction) }.map(Self::Contiguous);
        }
        let mut fragments = source.iter.clone();
        match (fragments.next(), fragments.next()) {
            (None | Some(PhysRange { len: 0, .. }), None) => Ok(Self::Empty),
            (Some(PhysRange { address, len }), None) => {
                // SAFETY: The fragment has `struct page`s and a 32-bit length, and outlives the
                // result as the adapter does.
                unsafe { dma.map_physical(address, len as u32, direction) }.map(Self::Contiguous)
            }
            // SAFETY: The memory and the adapter outlive the result.
            _ => unsafe { Self::scattered(source, direction, domain, transfers) },
        }
    }

    /// # Safety
    ///
    /// As for [`MemoryMapping::new`].
    #[inline(never)]
    unsafe fn scattered(
        source: Source<'_>,
        direction: DataDirection,
        domain: &DomainInner,
        transfers: Option<&Arc<Transfers>>,
    ) -> Result<Self> {
        let missing = || log_err!(EINVAL, "scattered memory needs a queue with transfers");
        let mut transfer = transfers.ok_or_else(missing)?.get(source.len())?;
        // SAFETY: The memory and the adapter outlive the result, which owns the transfer.
        unsafe { transfer.map(source, direction, domain.dma_lkey()) }?;
        Ok(Self::Scattered(transfer))
    }

    /// Calls `visit` with the SGEs, of which none is empty. `lkey` is the domain's.
    #[inline(always)]
    pub(crate) fn for_each_sge(&self, lkey: u32, visit: &mut impl FnMut(Sge)) {
        match self {
            Self::Empty => {}
            Self::Contiguous(mapping) => visit(Sge {
                address: mapping.address(),
                len: mapping.size(),
                lkey,
            }),
            Self::Scattered(guard) => guard.transfer.sges.iter().copied().for_each(visit),
        }
    }

    /// The SGEs, if the mapping has a transfer and so may take several work requests.
    #[inline(always)]
    pub(crate) fn transfer_sges(&self) -> Option<&[Sge]> {
        match self {
            Self::Scattered(guard) => Some(&guard.transfer.sges),
            _ => None,
        }
    }
}
