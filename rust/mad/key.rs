// SPDX-License-Identifier: GPL-2.0

//! Pool keys: a MAD pool's registration with a PD.
//!
//! [`PoolKeyInner::register`] gives the key its own free list in the pool, with elements mapped for
//! the PD's device. The key's lkey is the PD's local DMA lkey. That cannot be revoked, so every
//! queue on which an element may be posted is stopped before the element is unmapped.

use super::{
    element::{KeyMapping, Mad, MadPoolOps},
    pool::{MadPool, MadPoolAttr, MadPoolInner, ReceiveQuota},
};
use crate::{
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    pool::FreeList,
    sys::log_err,
    verbs::{kinds, stop_queues, Domain, DomainInner, PdOwner, QueueInner},
};
use kernel::{
    fmt,
    prelude::*,
    sync::{
        barrier::{smp_mb, Full},
        Arc,
    },
    time::Delta,
};

pub(crate) struct PoolKeyInner {
    node: Arc<Node>,
    pub(super) free_list: Arc<FreeList<MadPoolOps>>,
    domain: Arc<Node>,
    lkey: u32,
    pub(super) receives: Arc<ReceiveQuota>,
}

impl PoolKeyInner {
    pub(crate) fn register(pool: &MadPoolInner, domain: &DomainInner) -> Result<Handle<Self>> {
        if !Arc::ptr_eq(pool.node().owner(), domain.node().owner()) {
            let why = "the pool and the domain belong to different clients";
            return Err(log_err!(EINVAL, "{}", why));
        }
        let global = match &domain.origin {
            PdOwner::Shared(shared) => Some(Self::global(shared)?),
            _ => None,
        };
        Self::create(pool, domain, global.as_deref())
    }

    /// Returns the adapter's one key on its `shared` domain, creating it if nobody holds it.
    fn global(shared: &DomainInner) -> Result<Handle<Self>> {
        let adapter = &shared.adapter;
        let pool = adapter.shared(adapter.node(), || {
            MadPoolInner::create(adapter.node(), MadPoolAttr::default())
        })?;
        adapter.shared(shared.node(), || Self::create(&pool, shared, None))
    }

    fn create(
        pool: &MadPoolInner,
        domain: &DomainInner,
        global: Option<&Self>,
    ) -> Result<Handle<Self>> {
        let lkey = global.map_or(domain.dma_lkey(), |global| global.lkey);
        let add_free_list = |node| {
            // SAFETY: The binding is used only for this key's free list. `release` releases that,
            // and a key is released before its adapter.
            let binding = unsafe { KeyMapping::new(node, domain.dma(), lkey) }?;
            pool.elements.add_free_list(Some(binding), 0)
        };
        // Add the free list last and in place, so that any later failure runs `release`.
        let init = |key: Arc<Node>| {
            try_init!(Self {
                node: key.clone(),
                domain: domain.node().clone(),
                lkey,
                receives: pool.receives.clone(),
                free_list: add_free_list(key)?,
            })
        };
        let mut builder = NodeBuilder::under(domain.node()).using(pool.node());
        if let Some(global) = global {
            builder = builder.using(global.node());
        }
        builder.create(init, |_| Ok(()))
    }

    #[inline]
    pub(crate) fn get(&self) -> Result<Mad> {
        self.free_list.get().map(Mad::new)
    }

    /// The fast path of a get: takes an element from this CPU's cache.
    #[inline]
    pub(crate) fn get_cached(&self) -> Option<Mad> {
        self.free_list.get_fast().map(Mad::new)
    }

    pub(crate) fn get_wait(&self, timeout_msecs: Option<u32>) -> Result<Mad> {
        let mut one = self.free_list.get_wait(1, timeout_msecs, || Ok(()))?;
        one.next().map(Mad::new).ok_or(EAGAIN)
    }

    pub(crate) fn outstanding(&self) -> usize {
        self.free_list.stats().out
    }

    pub(super) fn domain(&self) -> Result<Arc<DomainInner>> {
        self.domain.downcast().ok_or(ENODEV)
    }

    /// Whether the ULP may have posted one of the elements itself. The key is no longer live.
    fn has_sge_out(&self) -> bool {
        // Pairs with the barrier in `Mad::sge_for_ulp`.
        smp_mb(Full);
        let mut found = false;
        self.free_list.pool().for_each(|buffer, binding| {
            let is_ours = |binding: &Arc<KeyMapping>| Arc::ptr_eq(&binding.node, &self.node);
            found |= buffer.is_sge_out() && binding.as_ref().is_some_and(is_ours);
        });
        found
    }
}

impl Resource for PoolKeyInner {
    fn kind() -> Kind {
        kinds::POOL_KEY
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn last_put(&self) -> bool {
        self.free_list.close_when_idle()
    }

    fn try_close(&self) -> bool {
        self.free_list.try_close()
    }

    fn refuse(&self) {
        self.free_list.refuse();
    }

    fn stop(&self) {
        // The lkey cannot be revoked. ibal posts elements only through the key's endpoints, which
        // have stopped already, but the ULP does not say which of its queues it posts an SGE on.
        let is_lent = |queue: &Arc<QueueInner>| queue.ibal_qp().is_err();
        let lent = || self.domain.dependents_of().filter(is_lent);
        if !self.free_list.try_close() && lent().next().is_some() && self.has_sge_out() {
            stop_queues(
                &|visit| lent().for_each(|queue| visit(queue.node().clone())),
                || (),
            );
        }
    }

    fn release(&self) {
        self.free_list.release();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " lkey={:#x} out={}", self.lkey, self.outstanding())
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.free_list.stats().report(report);
    }
}

/// A [`MadPool`]'s registration with a [`Domain`], which hands out its elements.
///
/// The key holds the pool and the domain, and is torn down before either. Its elements hold the
/// key. If it is destroyed while some are out, they are unmapped, but can still be read and
/// dropped. Its endpoints and agents are destroyed with it; no [`Queue`](crate::Queue) is stopped.
///
/// # Examples
///
/// Get the only element of a pool, and put it back:
///
/// ```
/// # let (client, domain) = (&rig.client, &rig.domain);
/// let pool = MadPool::builder(client).min(1).max(1).build()?;
/// let key = PoolKey::new(&pool, domain)?;
///
/// let mad = key.get()?;
/// assert_eq!(key.outstanding(), 1);
/// assert_eq!(key.get().err(), Some(EAGAIN));
///
/// drop(mad);
/// assert_eq!(key.outstanding(), 0);
/// ```
#[derive(Clone)]
pub struct PoolKey(pub(crate) Handle<PoolKeyInner>);

impl_destroy!(PoolKey);

impl PoolKey {
    /// Registers `pool` with `domain`. Sleeps.
    ///
    /// Fails with `ENODEV`, `ENOMEM`, or `EINVAL` if the two belong to different clients.
    pub fn new(pool: &MadPool, domain: &Domain) -> Result<Self> {
        PoolKeyInner::register(&pool.0, &domain.0).map(Self)
    }

    /// Gets an element without waiting. Any context but NMI.
    ///
    /// Fails with `EAGAIN` if the pool is empty and cannot grow now, `ENOMEM` if the element
    /// cannot be mapped, or `ENODEV`.
    #[inline]
    pub fn get(&self) -> Result<Mad> {
        self.0.get()
    }

    /// Gets an element, and sleeps for one if the pool is empty. Waiters are served in order.
    ///
    /// Fails with `ETIMEDOUT`, `EINTR` on a fatal signal, or `ENOMEM` or `ENODEV` as for `get`.
    pub fn get_wait(&self, timeout: Option<Delta>) -> Result<Mad> {
        let msecs = |timeout: Delta| timeout.as_millis().clamp(0, i32::MAX.into()) as u32;
        self.0.get_wait(timeout.map(msecs))
    }

    /// Returns how many of the key's elements are out; none once it is destroyed. Any context.
    pub fn outstanding(&self) -> usize {
        self.0.outstanding()
    }
}
