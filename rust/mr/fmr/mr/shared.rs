// SPDX-License-Identifier: GPL-2.0

//! What a single FMR, or all FMRs of a pool, have in common: attributes, QP and counters.
//!
//! [`FmrShared::check`] validates every map request against the attributes.

use super::{async_ops::AsyncOps, FmrMr};
use crate::{
    mr::{
        access::Permissions,
        fmr::request::{MapPages, MapRequest},
        reg_qp::RegQp,
    },
    object::Node,
    sys::log_err,
    verbs::{DomainInner, SgTable},
};
use kernel::{
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

pub(crate) struct FmrShared {
    pub(crate) domain: Arc<DomainInner>,
    pub(crate) reg_qp: Arc<RegQp>,
    pub(crate) max_pages: u32,
    pub(crate) page_size: u32,
    /// `page_size`, or a smaller one if the device lacks that.
    pub(crate) mr_page_size: u32,
    /// The driver's `ib_map_mr_sg` may sleep for this page size.
    pub(crate) map_sleeps: bool,
    pub(crate) permissions: Permissions,
    pub(crate) max_maps: u32,
    /// Successful registrations.
    pub(crate) maps: Atomic<u64>,
    /// MRs that had used up their keys, or whose work request failed.
    pub(crate) replaced: Atomic<u64>,
    /// Keys that could not be revoked.
    pub(crate) leaked: Atomic<u64>,
    pub(crate) ops: Pin<KBox<AsyncOps>>,
}

impl FmrShared {
    /// Enables the work items of the asynchronous operations, until [`FmrShared::close`].
    pub(crate) fn start_work(self: &Arc<Self>, node: &Arc<Node>) -> Result {
        let (ops, target) = (&self.ops, (self.clone(), node.clone()));
        ops.step_work.start(self, |this| this.ops.run_deferred())?;
        ops.callback_work.start(&target, |(this, node)| {
            node.run_callback(|| this.ops.run_callback())
        })
    }

    /// Ends all operations, for the owner's release. See [`AsyncOps::close`]. Sleeps.
    pub(crate) fn close(&self, dereg_mrs: impl FnOnce()) {
        // Requests on a lent queue might otherwise wait for this very thread.
        self.reg_qp.run_lent();
        self.ops.close(dereg_mrs);
    }

    /// The length of an MR's page list.
    pub(crate) fn mr_pages(&self) -> u32 {
        // The builder has checked that this is within the device's limit.
        self.max_pages << (self.page_size.trailing_zeros() - self.mr_page_size.trailing_zeros())
    }

    /// An estimate of the memory that `count` FMRs take.
    pub(crate) fn bytes(&self, count: usize) -> usize {
        let pages = self.max_pages as usize;
        let own = size_of::<FmrMr>() + pages * size_of::<u64>();
        count.saturating_mul(own.saturating_add(SgTable::bytes_with_mr(self.mr_pages() as usize)))
    }

    /// Checks that an FMR can map `request`, and returns its size in bytes.
    pub(crate) fn check(&self, request: MapRequest<'_>) -> Result<u64> {
        let (count, page_size) = match request.pages {
            MapPages::Raw(addresses) => (addresses.len(), self.page_size),
            MapPages::Owned(pages) => (pages.count(), pages.page_size()),
        };
        if count > self.max_pages as usize {
            return Err(E2BIG);
        }
        if count == 0 || page_size != self.page_size {
            return Err(log_err!(
                EINVAL,
                "an FMR maps at least one page, of its own page size"
            ));
        }
        let size = count as u64 * u64::from(page_size);
        if request.address.checked_add(size).is_none() {
            return Err(log_err!(EINVAL, "an FMR's addresses wrap"));
        }
        self.check_aligned(&[request.address])?;
        if let MapPages::Raw(addresses) = request.pages {
            self.check_aligned(addresses)?;
        }
        Ok(size)
    }

    pub(crate) fn check_aligned(&self, addresses: &[u64]) -> Result {
        let size = self.page_size;
        let mask = u64::from(size.wrapping_sub(1));
        if addresses.iter().any(|address| address & mask != 0) {
            return Err(log_err!(
                EINVAL,
                "an FMR's addresses must be multiples of {size}"
            ));
        }
        Ok(())
    }

    /// Fails with `ENOTRECOVERABLE` if any key could not be revoked, even by the teardown.
    pub(crate) fn check_leaks(&self) -> Result {
        match self.leaked.load(Relaxed) {
            0 => Ok(()),
            _ => Err(ENOTRECOVERABLE),
        }
    }

    pub(crate) fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " page_size={} pages={}", self.page_size, self.max_pages)?;
        write!(f, " access={:#x}", self.permissions.flags())?;
        write!(f, " max_maps={}", self.max_maps)
    }

    pub(crate) fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("maps", self.maps.load(Relaxed));
        report("replaced", self.replaced.load(Relaxed));
        report("leaked", self.leaked.load(Relaxed));
    }
}
