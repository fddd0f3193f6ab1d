// SPDX-License-Identifier: GPL-2.0

//! The attributes of an FMR, alone or in a pool.

use super::{
    mr::{AsyncOps, FmrMr, FmrShared},
    Fmr, FmrInner,
};
use crate::{
    mr::{
        access::Permissions,
        cursor::MAX_LEN,
        reg_qp::{RegQp, Supplied},
    },
    object::{Handle, NodeBuilder, Resource},
    sys::log::log_err,
    verbs::{
        domain::DomainInner,
        mr::{DriverQuirks, MrCaps, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE},
        queue::Queue,
    },
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{atomic::Atomic, new_spinlock_irq, Arc},
};

const DEFAULT_PAGES: u32 = 64;
/// A key has eight bits that change, so one more mapping could repeat the MR's first key.
const MAX_MAPS: u32 = 255;

/// The settings for a new [`Fmr`], or for those of an [`FmrPool`](crate::FmrPool).
#[must_use]
pub struct FmrBuilder<'a> {
    domain: &'a Arc<DomainInner>,
    max_pages: Option<u32>,
    page_size: u32,
    max_maps: u32,
    pub(crate) access: u32,
    pub(crate) supplied: Option<Supplied>,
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

    /// The most pages in one mapping, which can have up to 2 GiB.
    pub fn max_pages(self, max_pages: u32) -> Self {
        let max_pages = Some(max_pages);
        Self { max_pages, ..self }
    }

    /// The size of those pages.
    pub fn page_size(self, page_size: u32) -> Self {
        Self { page_size, ..self }
    }

    /// How many mappings an MR serves before it is replaced: 1 to 255, which is the default.
    pub fn max_maps(self, max_maps: u32) -> Self {
        Self { max_maps, ..self }
    }

    /// Lets the device write to the pages.
    pub fn local_write(mut self) -> Self {
        self.access |= LOCAL_WRITE;
        self
    }

    /// Lets peers read the pages.
    pub fn remote_read(mut self) -> Self {
        self.access |= REMOTE_READ;
        self
    }

    /// Lets peers write to the pages. It needs [`FmrBuilder::local_write`].
    pub fn remote_write(mut self) -> Self {
        self.access |= REMOTE_WRITE;
        self
    }

    /// Registers through a connected `queue` of the same domain, as iWARP requires.
    ///
    /// The queue is not held. Once it has ended, mapping fails and unmapping still works. Calls
    /// that sleep wait for its completions, so a callback of its CQ gets `EDEADLK` from them.
    pub fn queue(mut self, queue: &Queue) -> Self {
        self.supplied = Some(Supplied::own(queue));
        self
    }

    /// Makes the FMR. Sleeps.
    ///
    /// Fails with `EINVAL` for a setting that makes no sense or is beyond the device, `EOPNOTSUPP`
    /// without fast registration or on iWARP without a queue, `ENOMEM` or `ENODEV`.
    pub fn build(self) -> Result<Fmr> {
        let (shared, queue) = self.into_shared()?;
        let shared = &shared;
        let init = |node| {
            try_pin_init!(FmrInner {
                node,
                shared: shared.clone(),
                mr <- new_spinlock_irq!(None, "ibal::Fmr"),
            })
        };
        let place = NodeBuilder::under(shared.domain.node()).using(queue.node());
        let fmr = place.create(init, |fmr| {
            fmr.shared.start_work(&fmr.node)?;
            // SAFETY: `release` drops the window, and comes before the domain's.
            let mr = unsafe { FmrMr::new(&fmr.shared) }?;
            *fmr.mr.lock() = Some(mr);
            Ok(())
        });
        fmr.map(Fmr)
    }

    /// The handle keeps the queue until an object has been placed to use it.
    pub(super) fn into_shared(self) -> Result<(Arc<FmrShared>, Handle<RegQp>)> {
        let max_pages = self.check(&MrCaps::of(self.domain)?)?;
        let permissions = Permissions::checked(self.access)?;
        // rxe allocates when it maps pages that are larger than the CPU's.
        let map_sleeps =
            DriverQuirks::of(self.domain)?.map_sleeps || self.page_size as usize > PAGE_SIZE;
        let queue = RegQp::get(self.domain, self.supplied)?;
        let shared = FmrShared {
            domain: self.domain.clone(),
            queue: queue.arc().clone(),
            max_pages,
            page_size: self.page_size,
            map_sleeps,
            permissions,
            max_maps: self.max_maps,
            maps: Atomic::new(0),
            replaced: Atomic::new(0),
            leaked: Atomic::new(0),
            ops: AsyncOps::new(self.domain.node().owner())?,
        };
        Ok((Arc::new(shared, GFP_KERNEL)?, queue))
    }

    /// Returns the pages in an MR.
    fn check(&self, device: &MrCaps) -> Result<u32> {
        let (size, maps) = (self.page_size, self.max_maps);
        if !size.is_power_of_two() || device.page_sizes & u64::from(size) == 0 {
            return Err(log_err!(EINVAL, "the device has no MR page size of {size}"));
        }
        let limit = device.pages.min(MAX_LEN >> size.trailing_zeros());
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
