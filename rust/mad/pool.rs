// SPDX-License-Identifier: GPL-2.0

//! MAD pools.

use super::storage::Elements;
use crate::{
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    pool::{Pool, PoolLimits},
    verbs::{client::Client, device::Device, kinds},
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

/// The size of a pool, with zero for a default.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sizing {
    pub(crate) min: u32,
    pub(crate) max: u32,
    pub(crate) grow: u32,
}

impl Sizing {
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

/// Counts the receives that a pool's endpoints have posted, so that they leave an element to send.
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
    pub(super) elements: Arc<Pool<Elements>>,
}

impl MadPoolInner {
    /// Makes a pool under a client, or ibal's own under an adapter.
    pub(crate) fn create(parent: &Arc<Node>, sizing: Sizing) -> Result<Handle<Self>> {
        let limits = sizing.limits();
        let quota = ReceiveQuota {
            posted: Atomic::new(0),
            limit: limits.max.saturating_sub(1),
        };
        // The engine is made last and in place, so that nothing can fail without releasing it.
        let init = |node| {
            try_init!(Self {
                node,
                receives: Arc::new(quota, GFP_KERNEL)?,
                elements: Pool::new(Elements, limits)?,
            })
        };
        NodeBuilder::under(parent).create(init, |pool| {
            pool.elements.add_free_list(None, 0, None).map(drop)
        })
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
/// Elements are got through a [`PoolKey`](crate::PoolKey). Destroying the pool destroys its keys.
#[derive(Clone)]
pub struct MadPool(pub(crate) Handle<MadPoolInner>);

impl_destroy!(MadPool);

impl MadPool {
    /// Starts to describe a pool of `client`.
    pub fn builder(client: &Client) -> MadPoolBuilder<'_> {
        MadPoolBuilder::new(client.0.node())
    }

    /// The same for the client that sees `device`, for use in
    /// [`ClientOps::add`](crate::ClientOps::add), which can run before there is a [`Client`].
    pub fn builder_for(device: &Device) -> MadPoolBuilder<'_> {
        MadPoolBuilder::new(device.0.client.node())
    }

    /// How many elements exist, idle or out. Any context.
    pub fn allocated(&self) -> usize {
        self.0.allocated()
    }
}

/// The size of a [`MadPool`] that is yet to be made. Zero selects a default.
#[must_use]
pub struct MadPoolBuilder<'a> {
    client: &'a Arc<Node>,
    sizing: Sizing,
}

impl<'a> MadPoolBuilder<'a> {
    fn new(client: &'a Arc<Node>) -> Self {
        let sizing = Sizing::default();
        Self { client, sizing }
    }

    /// The elements that are made at once, and that the shrinker leaves. None by default.
    pub fn min(mut self, min: u32) -> Self {
        self.sizing.min = min;
        self
    }

    /// The most elements that exist at a time, up to 2^24. By default 4096, or `min` if greater.
    pub fn max(mut self, max: u32) -> Self {
        self.sizing.max = max;
        self
    }

    /// How many elements are added when the pool runs empty. 16 by default.
    pub fn grow(mut self, grow: u32) -> Self {
        self.sizing.grow = grow;
        self
    }

    /// Makes the pool. Sleeps.
    ///
    /// Fails with `EINVAL` if `min` is above `max` or `max` above 2^24, with `ENODEV`, or with
    /// `ENOMEM`, which comes at once if `min` or `grow` would take half of the available memory.
    pub fn build(self) -> Result<MadPool> {
        MadPoolInner::create(self.client, self.sizing).map(MadPool)
    }
}
