// SPDX-License-Identifier: GPL-2.0

//! [`FmrBuilder`]: checks the attributes of an FMR against the device, and creates the FMR.
//!
//! A pool takes the checked attributes with [`FmrBuilder::into_shared`].

use super::{
    mr::{AsyncOps, FmrMr, FmrShared},
    Fmr, FmrInner,
};
use crate::{
    mr::{
        access::Permissions,
        cursor::MAX_LEN,
        reg_qp::{RegQp, SuppliedQueue},
    },
    object::{Handle, NodeBuilder, Resource},
    sys::log_err,
    verbs::{DomainInner, MrCaps, Queue, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE},
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{atomic::Atomic, new_spinlock_irq, Arc},
};

const DEFAULT_PAGES: u32 = 64;
/// Only the low eight bits of a key change, so more mappings could repeat a key of the MR.
const MAX_MAPS: u32 = 255;

/// The settings for a new [`Fmr`], or for the FMRs of an [`FmrPool`](crate::FmrPool).
#[must_use]
pub struct FmrBuilder<'a> {
    domain: &'a Arc<DomainInner>,
    max_pages: Option<u32>,
    page_size: u32,
    max_maps: u32,
    pub(crate) access: u32,
    pub(crate) supplied: Option<SuppliedQueue>,
}

impl<'a> FmrBuilder<'a> {
    pub(crate) fn new(domain: &'a Arc<DomainInner>) -> Self {
        Self {
            domain,
            max_pages: None,
            page_size: PAGE_SIZE as u32,
            max_maps: MAX_MAPS,
            access: 0,
            supplied: None,
        }
    }

    /// Sets the maximum number of pages in one mapping, within the device's limit and 2 GiB.
    ///
    /// The default is 64, or that limit if it is lower.
    pub fn max_pages(self, max_pages: u32) -> Self {
        let max_pages = Some(max_pages);
        Self { max_pages, ..self }
    }

    /// Sets the page size, which the device must support. The default, `PAGE_SIZE`, also works on a
    /// device that has only smaller pages.
    pub fn page_size(self, page_size: u32) -> Self {
        Self { page_size, ..self }
    }

    /// Sets how many times an MR is mapped before it is replaced, from 1 to the default of 255.
    pub fn max_maps(self, max_maps: u32) -> Self {
        Self { max_maps, ..self }
    }

    /// Allows local writes to the pages, such as receives and RDMA reads.
    pub fn local_write(mut self) -> Self {
        self.access |= LOCAL_WRITE;
        self
    }

    /// Allows peers to read the pages.
    pub fn remote_read(mut self) -> Self {
        self.access |= REMOTE_READ;
        self
    }

    /// Allows peers to write to the pages. This requires [`FmrBuilder::local_write`].
    pub fn remote_write(mut self) -> Self {
        self.access |= REMOTE_WRITE;
        self
    }

    /// Posts the work requests on `queue` instead of ibal's loopback QP. iWARP requires this.
    ///
    /// The queue must be connected and in the same domain. The FMR does not keep it alive: after
    /// its teardown, mapping fails and unmapping still works. The methods that sleep wait for the
    /// queue's completions, so they fail with `EDEADLK` in a callback of its CQ.
    pub fn queue(mut self, queue: &Queue) -> Self {
        self.supplied = Some(SuppliedQueue::from_queue(queue));
        self
    }

    /// Creates the FMR. Sleeps.
    ///
    /// Fails with:
    ///
    /// - `EINVAL` if a setting is invalid or exceeds the device's limits.
    /// - `EOPNOTSUPP` if the device has no fast registration that an FMR can use, or is iWARP and
    ///   no queue is set.
    /// - `ENOMEM` or `ENODEV`.
    pub fn build(self) -> Result<Fmr> {
        let (shared, reg_qp) = self.into_shared()?;
        let shared = &shared;
        let init = |node| {
            try_pin_init!(FmrInner {
                node,
                shared: shared.clone(),
                mr <- new_spinlock_irq!(None, "ibal::Fmr"),
            })
        };
        let builder = NodeBuilder::under(shared.domain.node()).using(reg_qp.node());
        let fmr = builder.create(init, |fmr| {
            fmr.shared.start_work(&fmr.node)?;
            // SAFETY: The FMR is released before its domain. `Resource::release` waits for its
            // operation, and then drops `mr`.
            let mr = unsafe { FmrMr::new(&fmr.shared, true) }?;
            *fmr.mr.lock() = Some(mr);
            Ok(())
        });
        fmr.map(Fmr)
    }

    /// Checks the attributes, and gets the QP. The caller keeps the handle until its new object
    /// holds the QP.
    pub(super) fn into_shared(self) -> Result<(Arc<FmrShared>, Handle<RegQp>)> {
        let caps = MrCaps::for_reuse(self.domain)?;
        if self.domain.adapter.quirks()?.keeps_iova {
            let why = "the driver chooses I/O addresses, which an FMR's ULP must do";
            return Err(log_err!(EOPNOTSUPP, "{}", why));
        }
        let (max_pages, mr_page_size) = (self.check(&caps)?, caps.mr_page_size(self.page_size)?);
        let permissions = Permissions::checked(self.access)?;
        // rxe allocates when it maps pages that are larger than the CPU's.
        let map_sleeps = self.page_size as usize > PAGE_SIZE;
        let reg_qp = RegQp::get(self.domain, self.supplied)?;
        let shared = FmrShared {
            domain: self.domain.clone(),
            reg_qp: reg_qp.arc().clone(),
            max_pages,
            page_size: self.page_size,
            mr_page_size,
            map_sleeps,
            permissions,
            max_maps: self.max_maps,
            maps: Atomic::new(0),
            replaced: Atomic::new(0),
            leaked: Atomic::new(0),
            ops: AsyncOps::new(self.domain.node().owner())?,
        };
        Ok((Arc::new(shared, GFP_KERNEL)?, reg_qp))
    }

    /// Checks the sizes against the device's limits, and returns the number of pages in an MR.
    fn check(&self, device: &MrCaps) -> Result<u32> {
        let (size, maps) = (self.page_size, self.max_maps);
        let limit = device.pages_of(size)?.min(MAX_LEN >> size.trailing_zeros());
        let pages = self.max_pages.unwrap_or(DEFAULT_PAGES.min(limit));
        if !(1..=limit).contains(&pages) {
            return Err(log_err!(
                EINVAL,
                "an FMR has 1 to {limit} pages, not {pages}"
            ));
        }
        if !(1..=MAX_MAPS).contains(&maps) {
            return Err(log_err!(
                EINVAL,
                "an FMR maps 1 to {MAX_MAPS} times, not {maps}"
            ));
        }
        Ok(pages)
    }
}
