// SPDX-License-Identifier: GPL-2.0

//! MAD pools: the object in the tree that owns a [`Pool`] of elements, and its Rust API.
//!
//! A pool belongs to a client, not to a device. Elements are taken only through its keys, each of
//! which adds a free list. The pool's own free list has the elements that are not mapped yet.

use super::element::MadPoolOps;
use crate::{
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    pool::{Pool, PoolLimits},
    verbs::{kinds, Client, Device},
};
use kernel::{
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

const DEFAULT_MAX: usize = 4096;
const DEFAULT_GROW: usize = 16;

/// The size of a pool, in elements. Zero selects a default.
#[derive(Clone, Copy, Default)]
pub(crate) struct MadPoolAttr {
    pub(crate) min: u32,
    pub(crate) max: u32,
    pub(crate) grow: u32,
}

impl MadPoolAttr {
    fn limits(self) -> PoolLimits {
        let or = |value: u32, default| if value == 0 { default } else { value as usize };
        let min = self.min as usize;
        PoolLimits {
            min,
            max: or(self.max, DEFAULT_MAX.max(min)),
            grow: or(self.grow, DEFAULT_GROW),
            extra_bytes: 0,
            idle_msecs: 0,
            per_cpu: true,
        }
    }
}

/// Counts the receives that a pool's endpoints have posted, so that one element is left to send.
pub(super) struct ReceiveQuota {
    posted: Atomic<usize>,
    limit: usize,
}

impl ReceiveQuota {
    /// Counts one more receive, if that is within the limit or `force` is set.
    pub(super) fn charge(&self, force: bool) -> bool {
        let fits = self.posted.fetch_add(1, Relaxed) < self.limit || force;
        if !fits {
            self.uncharge();
        }
        fits
    }

    pub(super) fn uncharge(&self) {
        self.posted.fetch_sub(1, Relaxed);
    }
}

pub(crate) struct MadPoolInner {
    node: Arc<Node>,
    pub(super) receives: Arc<ReceiveQuota>,
    pub(super) elements: Arc<Pool<MadPoolOps>>,
}

impl MadPoolInner {
    /// Creates a pool under a client, or ibal's own under an adapter.
    pub(crate) fn create(parent: &Arc<Node>, attr: MadPoolAttr) -> Result<Handle<Self>> {
        let limits = attr.limits();
        let quota = ReceiveQuota {
            posted: Atomic::new(0),
            limit: limits.max.saturating_sub(1),
        };
        // Create the `Pool` last and in place, so that any later failure runs `release`.
        let init = |node| {
            try_init!(Self {
                node,
                receives: Arc::new(quota, GFP_KERNEL)?,
                elements: Pool::new(MadPoolOps, limits)?,
            })
        };
        NodeBuilder::under(parent)
            .create(init, |pool| pool.elements.add_free_list(None, 0).map(drop))
    }

    pub(crate) fn allocated(&self) -> usize {
        self.elements.stats().allocated
    }
}

impl Resource for MadPoolInner {
    fn kind() -> Kind {
        kinds::MAD_POOL
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn try_close(&self) -> bool {
        self.elements.try_close()
    }

    fn refuse(&self) {
        self.elements.refuse();
    }

    fn stop(&self) {
        self.elements.stop();
    }

    fn release(&self) {
        self.elements.release();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let PoolLimits { min, max, grow, .. } = self.elements.limits();
        write!(f, " min={min} max={max} grow={grow}")
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.elements.stats().report(report);
    }
}

/// A bounded supply of [`Mad`](crate::Mad)s, independent of any device.
///
/// Get elements through a [`PoolKey`](crate::PoolKey). Destroying the pool destroys its keys.
///
/// # Examples
///
/// One pool serves any number of domains, through a key for each:
///
/// ```
/// # let (client, domain) = (&rig.client, &rig.domain);
/// let pool = MadPool::builder(client).min(8).max(64).build()?;
/// assert_eq!(pool.allocated(), 8);
///
/// let key = PoolKey::new(&pool, domain)?;
/// assert_eq!(key.get()?.bytes().len(), 256);
///
/// pool.destroy();
/// assert_eq!(key.get().err(), Some(ENODEV));
/// ```
#[derive(Clone)]
pub struct MadPool(pub(crate) Handle<MadPoolInner>);

impl_destroy!(MadPool);

impl MadPool {
    /// Returns a builder for a pool of `client`.
    pub fn builder(client: &Client) -> MadPoolBuilder<'_> {
        MadPoolBuilder::new(client.0.node())
    }

    /// Like [`MadPool::builder`], for the client of `device`. Use it in
    /// [`ClientOps::add`](crate::ClientOps::add), which can run before there is a [`Client`].
    pub fn builder_for(device: &Device) -> MadPoolBuilder<'_> {
        MadPoolBuilder::new(device.0.client.node())
    }

    /// Returns how many elements exist, free or out. Any context.
    pub fn allocated(&self) -> usize {
        self.0.allocated()
    }
}

/// The size of a new [`MadPool`]. Zero selects a default.
#[must_use]
pub struct MadPoolBuilder<'a> {
    client: &'a Arc<Node>,
    attr: MadPoolAttr,
}

impl<'a> MadPoolBuilder<'a> {
    fn new(client: &'a Arc<Node>) -> Self {
        let attr = MadPoolAttr::default();
        Self { client, attr }
    }

    /// How many elements are allocated up front, and kept from the shrinker. 0 by default.
    pub fn min(mut self, min: u32) -> Self {
        self.attr.min = min;
        self
    }

    /// The limit on allocated elements. By default 4096, or `min` if greater. It is capped at
    /// 2^24.
    pub fn max(mut self, max: u32) -> Self {
        self.attr.max = max;
        self
    }

    /// How many elements are added when the pool runs empty. 16 by default.
    pub fn grow(mut self, grow: u32) -> Self {
        self.attr.grow = grow;
        self
    }

    /// Creates the pool. Sleeps.
    ///
    /// Fails with `EINVAL` if `min` is above `max` or 2^24, with `ENODEV`, or with
    /// `ENOMEM`, at once if `min` or `grow` would take half of the available memory.
    pub fn build(self) -> Result<MadPool> {
        MadPoolInner::create(self.client, self.attr).map(MadPool)
    }
}
