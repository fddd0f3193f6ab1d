// SPDX-License-Identifier: GPL-2.0

//! What the pool sees of an MR: how it is made, taken from its holder, and destroyed.

use super::{
    backing::Backing,
    lease::Registration,
    revoke::Backlog,
    state::{State, DEAD, IDLE, IN_FLIGHT, LEAKED, SEIZED, UNREACHABLE},
};
use crate::{
    mr::cursor::Shape,
    object::{Node, Resource},
    pool::{Compatibility, PoolOps},
    sys::{
        log::log_err,
        read_once::ReadOnce,
        reclaim::NoIo,
        threads::ThreadPool,
        trace,
        work::{DelayedWork, Workqueue},
    },
    verbs::{
        domain::DomainInner,
        mr::RawMr,
        queue::{QueueInner, Timestamp},
    },
};
use core::cell::UnsafeCell;
use kernel::{
    alloc::{Flags, NumaNode},
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, new_spinlock_irq, Arc, Mutex, SpinLockIrq,
    },
};

/// What a pool's MRs are like, beside their size.
#[derive(Clone, Copy)]
pub(super) struct Features {
    pub(super) numa: NumaNode,
    pub(super) integrity: bool,
    /// Keys with remote rights stay valid until their MR's next registration, too.
    pub(super) lazy_remote: bool,
}

/// What all MRs of a pool share.
#[pin_data]
pub(crate) struct Commons {
    pub(super) domain: Arc<DomainInner>,
    pub(crate) page_size: u32,
    pub(crate) gaps: bool,
    pub(super) features: Features,
    /// The pool's ID.
    pub(super) id: u64,
    #[pin]
    pub(super) backlog: SpinLockIrq<Backlog>,
    /// Kills keys, and never waits for a ULP.
    pub(super) revoker: DelayedWork,
    /// Tells the ULP of the revocations that have ended.
    pub(super) revoked_work: DelayedWork,
    /// Held to destroy an MR, so that a second revoker waits for the first.
    #[pin]
    destroying: Mutex<()>,
    /// Guards the page lists of seized MRs.
    #[pin]
    salvage: SpinLockIrq<()>,
    /// MRs that were destroyed while a key might have led to their memory.
    revoked: Atomic<u64>,
    /// Those whose memory could not be given back.
    leaked: Atomic<u64>,
}

impl Commons {
    pub(super) fn new(
        id: u64,
        domain: Arc<DomainInner>,
        shape: Shape,
        features: Features,
    ) -> Result<Arc<Self>> {
        let threads = domain.node().owner().threads().callbacks();
        let commons = try_pin_init!(Self {
            domain,
            page_size: shape.page_size,
            gaps: shape.gaps,
            features,
            id,
            backlog <- new_spinlock_irq!(Backlog::default(), "ibal::FastRegPool::backlog"),
            revoker: DelayedWork::new(Workqueue::Teardown)?,
            revoked_work: DelayedWork::parallel(threads)?,
            destroying <- new_mutex!((), "ibal::FastRegPool::destroying"),
            salvage <- new_spinlock_irq!((), "ibal::FastRegPool::salvage"),
            revoked: Atomic::new(0),
            leaked: Atomic::new(0),
        });
        Arc::pin_init(commons, GFP_KERNEL)
    }

    /// Whether the pool's MRs can be registered on `queue`.
    #[inline]
    pub(super) fn serves(&self, queue: &QueueInner) -> bool {
        Arc::ptr_eq(&queue.domain, &self.domain)
    }

    pub(super) fn report(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("revoked", self.revoked.load(Relaxed));
        report("leaked", self.leaked.load(Relaxed));
    }
}

/// A size class.
pub(crate) struct Class {
    pub(super) commons: Arc<Commons>,
    pub(super) shape: Shape,
    /// The object of the reserve that this is, if it is one.
    pub(super) reserve: Option<Arc<Node>>,
}

/// # Invariants
///
/// - `raw` is valid, and its domain not released, until `state` is `DEAD`.
/// - `backing` belongs to the claim on `state`, and once that is seized to `Commons::salvage`.
/// - In the phases of `BOUND`, `queue` is the ID of the one queue whose requests may name the MR.
#[repr(C)]
pub(crate) struct Mr {
    /// First, since all that C is given starts with a tag.
    pub(crate) tag: ReadOnce<u32>,
    pub(super) state: State,
    pub(super) queue: Atomic<u64>,
    pub(super) raw: RawMr,
    pub(super) allocated: Timestamp,
    pub(super) backing: UnsafeCell<Backing>,
}

// SAFETY: By the invariant, `backing` has one user at a time, and it is `Send`.
unsafe impl Sync for Mr {}

impl Mr {
    /// Leaves the holder nothing but to give the MR up. Returns the queue that has to be stopped
    /// before it can be destroyed, if there is one. Sleeps.
    pub(super) fn seize(&self, commons: &Commons) -> Option<Arc<Node>> {
        let before = self.state.seize();
        if !before.is(IN_FLIGHT) || before.is(DEAD) {
            return None;
        }
        let queue = commons
            .domain
            .node()
            .find_dependent(self.queue.load(Relaxed))?;
        (!queue.has_stopped()).then_some(queue)
    }

    /// Seizes the MR if it is bound to the queue with that ID. Sleeps.
    pub(super) fn seize_if_bound_to(&self, queue: u64) -> bool {
        self.state
            .seize_bound_if(|| self.queue.load(Relaxed) == queue)
    }

    /// Kills the MR's key and unmaps its memory, or waits for whoever does. Sleeps.
    ///
    /// Fails with `EIO` if the key may live on. The memory must then never be used again.
    ///
    /// # Safety
    ///
    /// No work request that names the MR can still run, and the caller has seized or holds it.
    pub(super) unsafe fn destroy(&self, commons: &Commons) -> Result {
        let _destroying = commons.destroying.lock();
        let _no_io = NoIo::new();
        if !self.state.seize().is(DEAD) {
            // SAFETY: The MR is seized and not dead.
            trace::mr(commons.id, unsafe { self.raw.rkey() }, c"destroyed");
            // SAFETY: The MR is seized and not dead, and the caller vouches for the queue.
            let destroyed = unsafe { self.raw.destroy() }
                .map_err(|error| log_err!(error, "an MR cannot be destroyed"));

            let salvage = commons.salvage.lock();
            // SAFETY: The MR is seized, and we hold the lock.
            let backing = unsafe { &mut *self.backing.get() };
            let reachable = !self.state.peek().is(UNREACHABLE);
            let leaks = reachable && destroyed.is_err();
            match leaks {
                true => backing.leak(),
                false => backing.clear(),
            }
            self.state.mark(if leaks { DEAD | LEAKED } else { DEAD });
            drop(salvage);
            commons.revoked.add(u64::from(reachable), Relaxed);
            commons.leaked.add(u64::from(leaks), Relaxed);
        }
        self.check_not_leaked()
    }

    pub(super) fn check_not_leaked(&self) -> Result {
        (!self.state.peek().is(LEAKED)).then_some(()).ok_or(EIO)
    }

    /// Unmaps the memory of an MR in a phase of `from`, which no peer can reach any more, and
    /// makes it idle. Any context. Fails with `EINVAL` in another phase, or like [`Mr::destroy`].
    #[inline]
    pub(super) fn unmap(&self, from: u32, commons: &Commons) -> Result {
        match self.state.claim(from) {
            Ok(claim) => {
                // SAFETY: We have the claim.
                unsafe { &mut *self.backing.get() }.clear();
                claim.end(IDLE);
                Ok(())
            }
            Err(seen) if seen.is(SEIZED) => self.unmap_seized(from, commons),
            Err(_) => Err(EINVAL),
        }
    }

    #[cold]
    fn unmap_seized(&self, from: u32, commons: &Commons) -> Result {
        let _salvage = commons.salvage.lock();
        self.check_not_leaked()?;
        self.state.retreat(from, IDLE).map_err(|_| EINVAL)?;
        // SAFETY: The MR is seized, and we hold the lock.
        unsafe { &mut *self.backing.get() }.clear();
        Ok(())
    }
}

pub(crate) struct MrStock {
    /// The pool's.
    pub(super) node: Arc<Node>,
}

impl PoolOps for MrStock {
    type Item = Mr;
    type Private = Registration;
    type Class = Class;

    fn alloc(&self, class: &Class, flags: Flags) -> impl PinInit<Mr, Error> {
        let Class { commons, shape, .. } = class;
        let domain = &commons.domain;
        Backing::new(class, flags).and_then(|backing| {
            // SAFETY: The pool is released before its domain, and retires all MRs then.
            let raw = unsafe {
                match commons.features.integrity {
                    true => RawMr::allocate_integrity(domain, shape.pages),
                    false => RawMr::allocate(domain, shape.pages, shape.gaps),
                }
            }?;
            Ok(Mr {
                tag: ReadOnce::new(0),
                state: State::new(),
                queue: Atomic::new(0),
                raw,
                allocated: Timestamp::now(),
                backing: UnsafeCell::new(backing),
            })
        })
    }

    fn destroy(&self, mr: &Mr, class: &Class) {
        // SAFETY: Either the MR was given back, which no work request outlasts, or the pool has
        // stopped, which seized it and stopped its queue. A failure is logged and counted.
        let _ = unsafe { mr.destroy(&class.commons) };
    }

    fn compatibility(&self, from: &Class, to: &Class) -> Compatibility {
        match from.reserve.is_none() && from.shape.pages >= to.shape.pages {
            true => Compatibility::AsIs,
            false => Compatibility::No,
        }
    }

    fn callback_threads(&self) -> &'static ThreadPool {
        self.node.owner().threads().callbacks()
    }

    fn drained(&self, free_list: Option<&Class>) {
        if let Some(node) = free_list.map_or(Some(&self.node), |class| class.reserve.as_ref()) {
            node.destroy_async();
        }
    }
}
