// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use super::{
    adapter::Adapter,
    device::{Device, DeviceInner},
    dma::Dma,
    kinds,
    label::Label,
    observer::QueueObservers,
    IbPtr,
};
use crate::{
    bindings,
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    sys::{log::log_err, read_once::ReadOnce},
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
pub(crate) enum Origin {
    Own,
    Lent,
    /// The adapter's shared domain, which the alias holds through the tree.
    Alias(Arc<DomainInner>),
}

/// # Invariants
///
/// `pd` is a PD on `adapter` until the domain is released.
pub(crate) struct DomainInner {
    node: Arc<Node>,
    pub(crate) adapter: Arc<Adapter>,
    /// The device that the domain is under, or the adapter for the shared one.
    pub(crate) parent: Arc<Node>,
    pub(crate) origin: Origin,
    pub(crate) observers: QueueObservers,
    pub(crate) forbids_relaxed: ReadOnce<bool>,
    /// The ID of the private queue that all may share, which may have gone.
    pub(crate) private_queue: Atomic<u64>,
    /// Keys of regions that nothing could kill.
    pub(crate) leaked: Atomic<u64>,
    pd: IbPtr<bindings::ib_pd>,
    lkey: ReadOnce<u32>,
}

impl DomainInner {
    /// Allocates a PD under `parent`, which is `adapter` or one of its devices.
    fn allocate(parent: &Arc<Node>, adapter: &Arc<Adapter>) -> Result<Handle<Self>> {
        // SAFETY: The closure runs inside `parent`'s gate, where the device is valid. The name
        // outlasts the PD, which `release` frees.
        unsafe {
            Self::create(parent, adapter, Origin::Own, || {
                bindings::__ib_alloc_pd(adapter.as_raw(), 0, Label::get())
            })
        }
    }

    pub(crate) fn own(device: &DeviceInner) -> Result<Handle<Self>> {
        Self::allocate(device.node(), &device.adapter)
    }

    pub(crate) fn alias(device: &DeviceInner) -> Result<Handle<Self>> {
        let adapter = &device.adapter;
        let shared = adapter.shared(adapter.node(), || Self::allocate(adapter.node(), adapter))?;
        let origin = Origin::Alias(shared.arc().clone());
        // SAFETY: The alias is released before the shared domain, which it uses.
        unsafe { Self::create(device.node(), adapter, origin, || shared.as_raw_pd()) }
    }

    /// # Safety
    ///
    /// `pd` is a valid PD, and stays so until the domain is released.
    pub(crate) unsafe fn lent(
        device: &DeviceInner,
        pd: *mut bindings::ib_pd,
    ) -> Result<Handle<Self>> {
        // SAFETY: `pd` is valid.
        if !device.adapter.is(unsafe { (*pd).device }) {
            return Err(log_err!(EINVAL, "the lent PD is on another device"));
        }
        // SAFETY: By this function's contract, and the check above.
        unsafe { Self::create(device.node(), &device.adapter, Origin::Lent, || pd) }
    }

    /// # Safety
    ///
    /// `make_pd` returns an error pointer, or a PD on `adapter` that lasts until the release.
    unsafe fn create(
        parent: &Arc<Node>,
        adapter: &Arc<Adapter>,
        origin: Origin,
        make_pd: impl FnOnce() -> *mut bindings::ib_pd,
    ) -> Result<Handle<Self>> {
        let shared = match &origin {
            Origin::Alias(shared) => Some(shared.node.clone()),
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
                private_queue: Atomic::new(0),
                leaked: Atomic::new(0),
                pd: IbPtr::new(),
                lkey: ReadOnce::new(0),
            })
        };
        let place = shared
            .iter()
            .fold(NodeBuilder::under(parent), NodeBuilder::using);
        place.create(init, |domain| {
            domain.pd.set(make_pd())?;
            // SAFETY: The PD is valid.
            let lkey = unsafe { (*domain.pd.get()).local_dma_lkey };
            domain.lkey.set(lkey);
            Ok(())
        })
    }

    /// Valid inside the domain's gate, and for an object below it until that is released.
    #[inline]
    pub(crate) fn as_raw_pd(&self) -> *mut bindings::ib_pd {
        self.pd.get()
    }

    /// The whole-memory, local-only key for addresses from [`DomainInner::dma`].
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
        let (Origin::Own, Some(pd)) = (&self.origin, self.pd.made()) else {
            return;
        };
        // The core would free the PD under a QP or MR that the device would not give up.
        // SAFETY: The PD is valid.
        let freed = match unsafe { bindings::ibal_helper_pd_users(pd) } {
            // SAFETY: The PD is ours, and nothing is left in it.
            0 => to_result(unsafe { bindings::ib_dealloc_pd_user(pd, core::ptr::null_mut()) }),
            _ => Err(EBUSY),
        };
        if let Err(error) = freed {
            Label::keep_for_good();
            log_err!(error, "{} leaks its PD", &*self.node);
        }
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.origin {
            Origin::Own => " pd=own",
            Origin::Lent => " pd=lent",
            Origin::Alias(_) => " pd=shared",
        })
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        match self.leaked.load(Relaxed) {
            0 => {}
            leaked => report("leaked", leaked),
        }
    }
}

/// A protection domain: the queues and memory keys in it work only with each other.
#[derive(Clone)]
pub struct Domain(pub(crate) Handle<DomainInner>);

impl_destroy!(Domain);

impl Domain {
    /// Allocates a PD of its own. Sleeps.
    pub fn new(device: &Device) -> Result<Self> {
        DomainInner::own(&device.0).map(Self)
    }

    /// Makes an alias of the one PD that all of ibal's clients may share on `device`. Sleeps.
    ///
    /// Any peer of any queue in that PD can use any remote key in it.
    pub fn shared(device: &Device) -> Result<Self> {
        DomainInner::alias(&device.0).map(Self)
    }

    /// Makes all later regions and cache entries strongly ordered, whatever they ask for. Where the
    /// device cannot promise that, they fail with `EOPNOTSUPP`. Any context.
    pub fn forbid_relaxed_ordering(&self) {
        self.0.forbids_relaxed.set(true);
    }
}
