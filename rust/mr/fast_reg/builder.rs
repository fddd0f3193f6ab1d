// SPDX-License-Identifier: GPL-2.0

//! [`FastRegBuilder`]: checks a pool's settings against the device, and creates the pool.
//!
//! The C API fills the same builder from a `struct ibal_fast_reg_attr`.

use super::{
    inner::FastRegInner,
    mr::{MrKind, MrOps, PoolShared, SizeClass},
    FastRegPool,
};
use crate::{
    mr::cursor::MrGeometry,
    object::{Node, NodeBuilder, Resource},
    pool::{Pool, PoolLimits},
    sys::{log_err, TIMEOUTS},
    verbs::{node_possible, DomainInner, MrCaps, SgTable},
};
use kernel::{alloc::NumaNode, page::PAGE_SIZE, prelude::*, sync::Arc, types::ScopeGuard};
use pin_init::pin_init_scope;

const DEFAULT_MIN: u32 = 16;
const DEFAULT_MAX: u32 = 1024;
const DEFAULT_PAGES: u32 = 256;
/// The number of MRs by which an empty pool grows.
const GROW_BATCH: usize = 16;
/// Keeps an MR's I/O addresses within the 4 GiB range that each mapping gets.
const MAX_PAGE_SIZE: u32 = 1 << 30;
const MAX_SMALL_CLASSES: usize = 3;

/// The settings for a new [`FastRegPool`].
///
/// # Examples
///
/// A pool of exactly two MRs, with 32 pages each:
///
/// ```
/// # let domain = &rig.domain;
/// let builder = FastRegPool::builder(domain).min(2).max(2);
/// let pool = builder.max_pages(32).build()?;
/// assert_eq!(pool.get(33).err(), Some(E2BIG));
///
/// let _first = pool.get(32)?;
/// let _second = pool.get(32)?;
/// assert_eq!(pool.get(32).err(), Some(EAGAIN));
/// ```
#[must_use]
pub struct FastRegBuilder<'a> {
    domain: &'a Arc<DomainInner>,
    min: Option<u32>,
    max: Option<u32>,
    max_pages: u32,
    /// The pages in an MR of each smaller class, or 0 for none.
    small_classes: [u32; MAX_SMALL_CLASSES],
    /// `size_class` was called with 0, or too often. `build` reports that.
    bad_class: bool,
    page_size: Option<u32>,
    numa_node: Option<NumaNode>,
    gaps: bool,
    integrity: bool,
    lazy_remote: bool,
    dma_mapped: bool,
    per_cpu: bool,
}

impl<'a> FastRegBuilder<'a> {
    pub(crate) fn new(domain: &'a Arc<DomainInner>) -> Self {
        Self {
            domain,
            min: None,
            max: None,
            max_pages: DEFAULT_PAGES,
            small_classes: [0; MAX_SMALL_CLASSES],
            bad_class: false,
            page_size: None,
            numa_node: None,
            gaps: false,
            integrity: false,
            lazy_remote: false,
            dma_mapped: false,
            per_cpu: true,
        }
    }

    /// Sets the number of MRs of the largest class that the pool keeps even under memory pressure.
    ///
    /// The default is 16, or `max` if that is less.
    pub fn min(self, min: u32) -> Self {
        let min = Some(min);
        Self { min, ..self }
    }

    /// Sets the limit on the number of MRs, of all size classes together. Reserves are extra.
    ///
    /// The default is 1,024, or `min` if that is more. It is capped at 2^24.
    pub fn max(self, max: u32) -> Self {
        let max = Some(max);
        Self { max, ..self }
    }

    /// Sets the number of pages in an MR of the largest class.
    ///
    /// The default is 256. If the device's limit is lower, the pool uses that.
    pub fn max_pages(self, max_pages: u32) -> Self {
        Self { max_pages, ..self }
    }

    /// Adds a size class of MRs with `pages` pages, so that small I/Os do not tie up large MRs.
    ///
    /// Up to three can be added. One that is not smaller than the largest class is ignored.
    pub fn size_class(mut self, pages: u32) -> Self {
        match self.small_classes.iter_mut().find(|class| **class == 0) {
            Some(class) if pages != 0 => *class = pages,
            _ => self.bad_class = true,
        }
        self
    }

    /// Sets the size of an MR's pages. Only the first and last page of an MR may be partly used.
    ///
    /// The default, `PAGE_SIZE`, also works on a device with only smaller ones.
    pub fn page_size(self, page_size: u32) -> Self {
        let page_size = Some(page_size);
        Self { page_size, ..self }
    }

    /// Sets the NUMA node for the MRs' scatterlists. The default is the device's node.
    pub fn numa_node(self, node: NumaNode) -> Self {
        let numa_node = Some(node);
        Self { numa_node, ..self }
    }

    /// Uses `IB_MR_TYPE_SG_GAPS` MRs, if the device supports them.
    ///
    /// They can map fragments with gaps between them, but are slower.
    pub fn sg_gaps(self, gaps: bool) -> Self {
        Self { gaps, ..self }
    }

    /// Uses integrity MRs, which generate and check T10 protection information.
    ///
    /// Only [`MrSet::map_integrity`](crate::MrSet::map_integrity) can map them.
    pub fn integrity(self, integrity: bool) -> Self {
        Self { integrity, ..self }
    }

    /// Defers the invalidation of keys with remote access too.
    ///
    /// # Safety
    ///
    /// With `true`, the pool must not be given to safe code: memory returns to its owner while a
    /// peer can still access it.
    pub(crate) unsafe fn lazy_remote(mut self, lazy_remote: bool) -> Self {
        self.lazy_remote = lazy_remote;
        self
    }

    /// Makes a pool only for lists that the ULP has DMA-mapped, whose MRs need no scatterlists.
    pub(crate) fn dma_mapped(self, dma_mapped: bool) -> Self {
        Self { dma_mapped, ..self }
    }

    /// Makes a pool for one queue, whose CPUs share one cache of free MRs.
    pub(crate) fn for_one_queue(mut self) -> Self {
        self.per_cpu = false;
        self
    }

    /// Creates the pool, and allocates its `min` MRs. Sleeps.
    ///
    /// Fails with `EINVAL` for an invalid size or limit, a page size that the device does not
    /// support, or a NUMA node that does not exist. Fails with `EOPNOTSUPP` if the device has no
    /// MRs of the kind asked for, and with `ENOMEM` or `ENODEV`.
    pub fn build(self) -> Result<FastRegPool> {
        let caps = MrCaps::for_reuse(self.domain)?;
        let geometry = self.geometry(&caps)?;
        let limits = self.limits(geometry)?;
        if !self.numa_node.is_none_or(node_possible) {
            return Err(log_err!(EINVAL, "this machine has no such NUMA node"));
        }
        let new =
            |node| self.new_inner(node, geometry, limits, self.numa_node.unwrap_or(caps.node));
        // Create the free lists after the object is allocated, because only `release` can undo
        // that.
        let init = |node| pin_init_scope(move || Ok(new(node)));
        let pool = NodeBuilder::under(self.domain.node()).create(init, FastRegInner::start);
        pool.map(FastRegPool)
    }

    fn geometry(&self, caps: &MrCaps) -> Result<MrGeometry> {
        if self.max_pages == 0 || self.bad_class {
            return Err(log_err!(
                EINVAL,
                "an MR has at least one page, and a pool at most three small classes"
            ));
        }
        let page_size = self.page_size.unwrap_or(PAGE_SIZE as u32);
        let mr_page_size = caps.mr_page_size(page_size)?;
        if page_size > MAX_PAGE_SIZE {
            return Err(log_err!(EINVAL, "a page has at most {MAX_PAGE_SIZE} bytes"));
        }
        let limit = match self.integrity {
            true => caps.integrity_pages >> (page_size.ilog2() - mr_page_size.ilog2()),
            false => caps.pages_of(page_size)?,
        };
        if limit == 0 {
            return Err(log_err!(EOPNOTSUPP, "the device has no such MRs"));
        }
        let (pages, gaps) = (self.max_pages.min(limit), self.gaps && caps.gaps);
        let mut geometry = MrGeometry::new(pages, page_size, gaps);
        let quirks = self.domain.adapter.quirks()?;
        if self.lazy_remote && (quirks.must_invalidate || quirks.reg_replaces_key) {
            return Err(log_err!(
                EOPNOTSUPP,
                "the driver cannot defer an invalidation"
            ));
        }
        geometry.mr_page_size = mr_page_size;
        geometry.keeps_iova = quirks.keeps_iova;
        if !gaps && quirks.has_large_pages {
            let larger = 2 * u64::from(MAX_PAGE_SIZE - page_size);
            geometry.large_page_sizes = (caps.page_sizes & larger) as u32;
        }
        Ok(geometry)
    }

    fn limits(&self, geometry: MrGeometry) -> Result<PoolLimits> {
        let max = self.max.unwrap_or(DEFAULT_MAX.max(self.min.unwrap_or(0)));
        let min = self.min.unwrap_or(DEFAULT_MIN.min(max));
        if max == 0 || min > max {
            return Err(log_err!(
                EINVAL,
                "a pool cannot have from {min} to {max} MRs"
            ));
        }
        let tables = 1 + usize::from(self.integrity);
        let pages = (geometry.pages as usize).saturating_mul(tables);
        Ok(PoolLimits {
            min: min as usize,
            max: max as usize,
            grow: GROW_BATCH,
            extra_bytes: SgTable::bytes_with_mr(pages),
            idle_msecs: TIMEOUTS.idle.msecs(),
            per_cpu: self.per_cpu,
        })
    }

    /// The caller holds an active reference to the domain.
    fn new_inner(
        &self,
        node: Arc<Node>,
        geometry: MrGeometry,
        limits: PoolLimits,
        numa_node: NumaNode,
    ) -> Result<FastRegInner> {
        let (domain, id) = (self.domain.clone(), node.id());
        let quirks = domain.adapter.quirks()?;
        let kind = MrKind {
            numa_node,
            integrity: self.integrity,
            lazy_remote: self.lazy_remote,
            must_invalidate: quirks.must_invalidate,
            reg_replaces_key: quirks.reg_replaces_key,
            dma_mapped: self.dma_mapped,
        };
        let shared = PoolShared::new(domain, id, kind, geometry)?;
        let class = |pages| SizeClass {
            shared: shared.clone(),
            geometry: MrGeometry {
                large_page_sizes: geometry.large_page_sizes,
                mr_page_size: geometry.mr_page_size,
                keeps_iova: geometry.keeps_iova,
                ..MrGeometry::new(pages, geometry.page_size, geometry.gaps)
            },
            reserve: None,
        };
        let pool = Pool::new(MrOps { node: node.clone() }, limits)?;
        let pool = ScopeGuard::new_with_data(pool, |pool| pool.release());
        let largest = pool.add_free_list(class(geometry.pages), limits.min)?;

        // Add the smaller classes in descending order, without duplicates.
        let sizes = self.small_classes.into_iter();
        let mut smaller = KVec::new();
        let mut above = geometry.pages;
        while let Some(pages) = sizes.clone().filter(|size| (1..above).contains(size)).max() {
            smaller.push(pool.add_free_list(class(pages), 0)?, GFP_KERNEL)?;
            above = pages;
        }
        pool.dismiss();
        Ok(FastRegInner {
            node,
            largest,
            max_small_pages: smaller
                .first()
                .map_or(0, |list| list.class().geometry.pages),
            smaller,
        })
    }
}
