// SPDX-License-Identifier: GPL-2.0

//! Making a pool.

use super::{
    inner::{FastRegInner, FreeLists},
    mr::{Features, MrOps, PoolShared, SizeClass},
    FastRegPool,
};
use crate::{
    mr::cursor::Shape,
    object::{Node, NodeBuilder, Resource},
    pool::{Pool, PoolLimits},
    sys::{log::log_err, timeout::TIMEOUTS},
    verbs::{
        domain::DomainInner,
        mr::{is_possible, MrCaps, SgTable},
    },
};
use kernel::{alloc::NumaNode, prelude::*, sync::Arc, types::ScopeGuard};

const DEFAULT_MIN: u32 = 16;
const DEFAULT_MAX: u32 = 1024;
const DEFAULT_PAGES: u32 = 256;
const GROWTH: usize = 16;
/// Keeps an MR's addresses within the 4 GiB that each registration has to itself.
const MAX_PAGE_SIZE: u32 = 1 << 30;

pub(crate) const SMALL_CLASSES: usize = 3;

/// The settings for a new [`FastRegPool`].
#[must_use]
pub struct FastRegBuilder<'a> {
    domain: &'a Arc<DomainInner>,
    min: Option<u32>,
    max: Option<u32>,
    max_pages: u32,
    /// 0 marks a free place.
    small_classes: [u32; SMALL_CLASSES],
    bad_class: bool,
    page_size: Option<u32>,
    node: Option<NumaNode>,
    gaps: bool,
    integrity: bool,
    lazy_remote: bool,
}

impl<'a> FastRegBuilder<'a> {
    pub(crate) fn new(domain: &'a Arc<DomainInner>) -> Self {
        Self {
            domain,
            min: None,
            max: None,
            max_pages: DEFAULT_PAGES,
            small_classes: [0; SMALL_CLASSES],
            bad_class: false,
            page_size: None,
            node: None,
            gaps: false,
            integrity: false,
            lazy_remote: false,
        }
    }

    /// How many MRs of the largest class the pool always has, whatever the memory pressure.
    pub fn min(self, min: u32) -> Self {
        let min = Some(min);
        Self { min, ..self }
    }

    /// The most MRs that the pool has, of all classes together.
    pub fn max(self, max: u32) -> Self {
        let max = Some(max);
        Self { max, ..self }
    }

    /// The pages in an MR of the largest class. The device may allow fewer.
    pub fn max_pages(self, max_pages: u32) -> Self {
        Self { max_pages, ..self }
    }

    /// Adds a class of MRs with `pages` pages, so that small I/O does not hold large MRs.
    ///
    /// There can be three. One that is not smaller than the largest class is left out.
    pub fn size_class(mut self, pages: u32) -> Self {
        match self.small_classes.iter_mut().find(|place| **place == 0) {
            Some(place) if pages != 0 => *place = pages,
            _ => self.bad_class = true,
        }
        self
    }

    /// The size of an MR's pages, of which only the first and last may be partly used. By default
    /// the CPU's, or the next smaller one that the device has.
    pub fn page_size(self, page_size: u32) -> Self {
        let page_size = Some(page_size);
        Self { page_size, ..self }
    }

    /// The NUMA node for the page lists, if not the device's.
    pub fn numa_node(self, node: NumaNode) -> Self {
        let node = Some(node);
        Self { node, ..self }
    }

    /// Asks for MRs that can cover fragments with gaps, if the device has them. They are slower.
    pub fn sg_gaps(self, gaps: bool) -> Self {
        Self { gaps, ..self }
    }

    /// Makes integrity MRs, which only [`MrSet::map_integrity`](crate::MrSet::map_integrity) maps.
    pub fn integrity(self, integrity: bool) -> Self {
        Self { integrity, ..self }
    }

    /// Defers the invalidation of keys with remote rights too.
    ///
    /// # Safety
    ///
    /// Memory then goes back to its owner while a peer can reach it, so the pool must not be
    /// given to safe code.
    pub(crate) unsafe fn lazy_remote(self, lazy_remote: bool) -> Self {
        Self {
            lazy_remote,
            ..self
        }
    }

    /// Makes the pool and its `min` MRs. Sleeps.
    ///
    /// Fails with `EINVAL` for a size that makes no sense, or a page size or node that is not there,
    /// `EOPNOTSUPP` if it has no such MRs, `ENOMEM` or `ENODEV`.
    pub fn build(self) -> Result<FastRegPool> {
        let device = MrCaps::of(self.domain)?;
        let shape = self.shape(&device)?;
        let limits = self.limits(shape)?;
        if !self.node.is_none_or(is_possible) {
            return Err(log_err!(EINVAL, "this machine has no such NUMA node"));
        }
        let features = Features {
            numa: self.node.unwrap_or(device.node),
            integrity: self.integrity,
            lazy_remote: self.lazy_remote,
        };
        let this = &self;
        let init = |node: Arc<Node>| {
            try_pin_init!(FastRegInner {
                node,
                // Last, since only `release` can undo it.
                free_lists: this.free_lists(node.clone(), shape, limits, features)?,
            })
        };
        let observers = &self.domain.observers;
        NodeBuilder::under(self.domain.node())
            .create(init, |pool| {
                let shared = &pool.free_lists.largest.class().shared;
                shared.revoker.start(pool, |pool| pool.run_revocations())?;
                shared.revoked_work.start(pool, |pool| {
                    pool.node.callback(|| pool.shared().run_callbacks())
                })?;
                observers.add(pool.node.id(), pool.clone())
            })
            .map(FastRegPool)
    }

    fn shape(&self, device: &MrCaps) -> Result<Shape> {
        if self.max_pages == 0 || self.bad_class {
            return Err(log_err!(
                EINVAL,
                "an MR has at least one page, and a pool at most three small classes"
            ));
        }
        let page_size = self.page_size.unwrap_or(device.default_page_size());
        let supported = device.page_sizes & u64::from(page_size) != 0;
        if !page_size.is_power_of_two() || page_size > MAX_PAGE_SIZE || !supported {
            return Err(log_err!(
                EINVAL,
                "the device has no MR page size of {page_size}"
            ));
        }
        let limit = if self.integrity {
            device.integrity_pages
        } else {
            device.pages
        };
        if limit == 0 {
            return Err(log_err!(EOPNOTSUPP, "the device has no integrity MRs"));
        }
        Ok(Shape {
            pages: self.max_pages.min(limit),
            page_size,
            gaps: self.gaps && device.gaps,
        })
    }

    fn limits(&self, shape: Shape) -> Result<PoolLimits> {
        let max = self.max.unwrap_or(DEFAULT_MAX.max(self.min.unwrap_or(0)));
        let min = self.min.unwrap_or(DEFAULT_MIN.min(max));
        if max == 0 || min > max {
            return Err(log_err!(
                EINVAL,
                "a pool cannot have from {min} to {max} MRs"
            ));
        }
        let lists = 1 + usize::from(self.integrity);
        let pages = (shape.pages as usize).saturating_mul(lists);
        Ok(PoolLimits {
            min: min as usize,
            max: max as usize,
            grow: GROWTH,
            extra_bytes: SgTable::bytes_with_mr(pages),
            idle_msecs: TIMEOUTS.idle.msecs(),
            per_cpu: true,
        })
    }

    /// Runs inside the domain's gate.
    fn free_lists(
        &self,
        node: Arc<Node>,
        shape: Shape,
        limits: PoolLimits,
        features: Features,
    ) -> Result<FreeLists> {
        let shared = PoolShared::new(node.id(), self.domain.clone(), shape, features)?;
        let class = |pages| SizeClass {
            shared: shared.clone(),
            shape: Shape { pages, ..shape },
            reserve: None,
        };
        let engine = Pool::new(MrOps { node }, limits)?;
        let engine = ScopeGuard::new_with_data(engine, |engine| engine.release());
        let largest = engine.add_free_list(class(shape.pages), limits.min, None)?;

        let sizes = self.small_classes.into_iter();
        let (mut smaller, mut above) = (KVec::new(), shape.pages);
        while let Some(pages) = sizes.clone().filter(|size| (1..above).contains(size)).max() {
            smaller.push(engine.add_free_list(class(pages), 0, None)?, GFP_KERNEL)?;
            above = pages;
        }
        Ok(FreeLists {
            engine: engine.dismiss(),
            largest,
            largest_small: smaller
                .first()
                .map_or(0, |free_list| free_list.class().shape.pages),
            smaller,
        })
    }
}
