// SPDX-License-Identifier: GPL-2.0

//! Protection domains.
//!
//! A domain allocates a PD ([`DomainInner::own`]), borrows one from the ULP
//! ([`DomainInner::lent`]), or is an alias of the one that all clients share on an adapter
//! ([`DomainInner::alias`]). Queues and memory are its children, so they are released before the PD
//! is freed or returned.

use super::{
    adapter::Adapter,
    device::{Device, DeviceInner},
    dma::Dma,
    kinds,
    observer::QueueObservers,
    restrack::KernName,
    IbPtr,
};
use crate::{
    bindings,
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    sys::{log_err, ReadOnce},
};
use kernel::{
    error::to_result,
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// Where a domain's PD comes from.
pub(crate) enum PdOwner {
    Ibal,
    Ulp,
    /// An alias of the adapter's shared domain, which is released after all its aliases.
    Shared(Arc<DomainInner>),
}

/// # Invariants
///
/// `pd` is a PD on `adapter` until the domain is released.
pub(crate) struct DomainInner {
    node: Arc<Node>,
    pub(crate) adapter: Arc<Adapter>,
    /// The domain's device, or the adapter for the shared domain.
    pub(crate) parent: Arc<Node>,
    pub(crate) origin: PdOwner,
    pub(crate) observers: QueueObservers,
    /// Set by [`Domain::forbid_relaxed_ordering`].
    pub(crate) forbids_relaxed: ReadOnce<bool>,
    /// The ID of the domain's shared registration QP. It may be stale.
    pub(crate) reg_qp_id: Atomic<u64>,
    /// The number of region keys that could be neither invalidated nor deregistered.
    pub(crate) leaked: Atomic<u64>,
    pd: IbPtr<bindings::ib_pd>,
    lkey: ReadOnce<u32>,
}

impl DomainInner {
    /// Allocates a PD under `parent`, which is `adapter` or one of its devices.
    fn allocate(parent: &Arc<Node>, adapter: &Arc<Adapter>) -> Result<Handle<Self>> {
        // SAFETY: `create` calls this with an active reference on `parent`, so the device is valid.
        // The name outlives the PD.
        let alloc = || unsafe { bindings::__ib_alloc_pd(adapter.as_raw(), 0, KernName::get()) };
        // SAFETY: The new PD is on `adapter`, and only `release` frees it.
        unsafe { Self::create(parent, adapter, PdOwner::Ibal, alloc) }
    }

    pub(crate) fn own(device: &DeviceInner) -> Result<Handle<Self>> {
        Self::allocate(device.node(), &device.adapter)
    }

    pub(crate) fn alias(device: &DeviceInner) -> Result<Handle<Self>> {
        let adapter = &device.adapter;
        let shared = adapter.shared(adapter.node(), || Self::allocate(adapter.node(), adapter))?;
        let origin = PdOwner::Shared(shared.arc().clone());
        // SAFETY: The alias uses the shared domain, so it is released before that frees the PD.
        unsafe { Self::create(device.node(), adapter, origin, || shared.as_raw_pd()) }
    }

    /// # Safety
    ///
    /// `pd` must be a valid PD until the domain is released.
    pub(crate) unsafe fn lent(
        device: &DeviceInner,
        pd: *mut bindings::ib_pd,
    ) -> Result<Handle<Self>> {
        // SAFETY: The caller keeps `pd` valid.
        if !device.adapter.is(unsafe { (*pd).device }) {
            return Err(log_err!(EINVAL, "the lent PD is on another device"));
        }
        // SAFETY: `pd` is on this adapter, and the caller keeps it valid until the release.
        unsafe { Self::create(device.node(), &device.adapter, PdOwner::Ulp, || pd) }
    }

    /// # Safety
    ///
    /// `get_pd` must return an error pointer, or a PD on `adapter` that is valid until the domain
    /// is released.
    unsafe fn create(
        parent: &Arc<Node>,
        adapter: &Arc<Adapter>,
        origin: PdOwner,
        get_pd: impl FnOnce() -> *mut bindings::ib_pd,
    ) -> Result<Handle<Self>> {
        let shared = match &origin {
            PdOwner::Shared(shared) => Some(shared.node.clone()),
            _ => None,
        };
        let init = |node| {
            Ok(Self {
                node,
                adapter: adapter.clone(),
                parent: parent.clone(),
                origin,
                observers: QueueObservers::new()?,
                forbids_relaxed: ReadOnce::new(false),
                reg_qp_id: Atomic::new(0),
                leaked: Atomic::new(0),
                pd: IbPtr::new(),
                lkey: ReadOnce::new(0),
            })
        };
        let builder = shared
            .iter()
            .fold(NodeBuilder::under(parent), NodeBuilder::using);
        builder.create(init, |domain| {
            domain.pd.set(get_pd())?;
            // SAFETY: `get_pd` returned a valid PD, since `set` rejects error pointers.
            let lkey = unsafe { (*domain.pd.get()).local_dma_lkey };
            domain.lkey.set(lkey);
            Ok(())
        })
    }

    /// The PD. It is valid while an active reference is held on the domain, and for an object below
    /// the domain until that object is released.
    #[inline]
    pub(crate) fn as_raw_pd(&self) -> *mut bindings::ib_pd {
        self.pd.get()
    }

    /// The PD's `local_dma_lkey`, for addresses that were mapped with [`DomainInner::dma`].
    #[inline]
    pub(crate) fn dma_lkey(&self) -> u32 {
        self.lkey.get()
    }

    #[inline]
    pub(crate) fn dma(&self) -> Dma {
        Dma::of(&self.adapter)
    }
}

impl Resource for DomainInner {
    fn kind() -> Kind {
        kinds::DOMAIN
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn release(&self) {
        let (PdOwner::Ibal, Some(pd)) = (&self.origin, self.pd.try_get()) else {
            return;
        };
        // The core would free the PD even under a QP or an MR that the device failed to destroy.
        // SAFETY: The domain allocated `pd`, and has not freed it.
        let freed = match unsafe { bindings::ibal_helper_pd_users(pd) } {
            // SAFETY: The domain owns `pd`, which has no users and is not used again.
            0 => to_result(unsafe { bindings::ib_dealloc_pd_user(pd, core::ptr::null_mut()) }),
            _ => Err(EBUSY),
        };
        if let Err(error) = freed {
            KernName::leak();
            log_err!(error, "{} leaks its PD", &*self.node);
        }
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.origin {
            PdOwner::Ibal => " pd=own",
            PdOwner::Ulp => " pd=lent",
            PdOwner::Shared(_) => " pd=shared",
        })
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let leaked = self.leaked.load(Relaxed);
        if leaked != 0 {
            report("leaked", leaked);
        }
    }
}

/// A protection domain. Its queues can use only the memory keys of the same PD.
///
/// # Examples
///
/// What is made in a domain holds it, so a ULP need not keep the handle:
///
/// ```
/// # let (device, port) = (&rig.device, PORT);
/// let domain = Domain::new(device)?;
/// let queue = Queue::builder(&domain).loopback(port)?;
/// let pool = FastRegPool::builder(&domain).build()?;
///
/// drop(domain);
/// assert!(queue.is_live());
/// assert_eq!(pool.get(1)?.count(), 1);
/// ```
#[derive(Clone)]
pub struct Domain(pub(crate) Handle<DomainInner>);

impl_destroy!(Domain);

impl Domain {
    /// Creates a domain with a new PD. Sleeps.
    pub fn new(device: &Device) -> Result<Self> {
        DomainInner::own(&device.0).map(Self)
    }

    /// Creates an alias of the PD that all of ibal's clients may share on `device`. Sleeps.
    ///
    /// Any peer of any queue in that PD can use any remote key in it.
    pub fn shared(device: &Device) -> Result<Self> {
        DomainInner::alias(&device.0).map(Self)
    }

    /// Makes all later regions and cache entries strongly ordered, even if they ask for relaxed
    /// ordering. If the device cannot guarantee that, they fail with `EOPNOTSUPP`. Any context.
    pub fn forbid_relaxed_ordering(&self) {
        self.0.forbids_relaxed.set(true);
    }
}
