// SPDX-License-Identifier: GPL-2.0

//! What the pool sees of an MR: how it is made, taken from its holder, and destroyed.

use super::{
    backlog::Backlog,
    mapping::MrMapping,
    state::{State, DEAD, IDLE, IN_FLIGHT, LEAKED, SEIZED, UNREACHABLE, VALID},
    Registration,
};
use crate::{
    mr::{cursor::Shape, reg::dereg_or_leak},
    object::{Node, Resource},
    pool::{Compatibility, PoolOps},
    sys::{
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
pub(crate) struct Features {
    pub(crate) numa: NumaNode,
    pub(crate) integrity: bool,
    /// Keys with remote rights stay valid until their MR's next registration, too.
    pub(crate) lazy_remote: bool,
}

/// What all MRs of a pool share.
#[pin_data]
pub(crate) struct PoolShared {
    pub(crate) domain: Arc<DomainInner>,
    pub(crate) page_size: u32,
    pub(crate) gaps: bool,
    pub(crate) features: Features,
    /// The pool's ID.
    pub(crate) id: u64,
    #[pin]
    pub(crate) backlog: SpinLockIrq<Backlog>,
    /// Kills keys, and never waits for a ULP.
    pub(crate) revoker: DelayedWork,
    /// Tells the ULP of the revocations that have ended.
    pub(crate) revoked_work: DelayedWork,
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

impl PoolShared {
    pub(crate) fn new(
        id: u64,
        domain: Arc<DomainInner>,
        shape: Shape,
        features: Features,
    ) -> Result<Arc<Self>> {
        let threads = domain.node().owner().threads().callbacks();
        let shared = try_pin_init!(Self {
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
        Arc::pin_init(shared, GFP_KERNEL)
    }

    /// Whether the pool's MRs can be registered on `queue`.
    #[inline]
    pub(crate) fn serves(&self, queue: &QueueInner) -> bool {
        Arc::ptr_eq(&queue.domain, &self.domain)
    }

    pub(crate) fn report(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("revoked", self.revoked.load(Relaxed));
        report("leaked", self.leaked.load(Relaxed));
    }
}

/// A size class.
pub(crate) struct SizeClass {
    pub(crate) shared: Arc<PoolShared>,
    pub(crate) shape: Shape,
    /// The object of the reserve that this is, if it is one.
    pub(crate) reserve: Option<Arc<Node>>,
}

/// # Invariants
///
/// - `raw` is valid, and its domain not released, until `state` is `DEAD`.
/// - `mapping` belongs to the claim on `state`, and once that is seized to `PoolShared::salvage`.
/// - In the phases of `BOUND`, `queue` is the ID of the one queue whose requests may name the MR.
#[repr(C)]
pub(crate) struct MrEntry {
    /// First, since all that C is given starts with a tag.
    pub(crate) tag: ReadOnce<u32>,
    pub(crate) state: State,
    pub(crate) queue: Atomic<u64>,
    pub(crate) raw: RawMr,
    pub(crate) allocated: Timestamp,
    pub(super) mapping: UnsafeCell<MrMapping>,
}

// SAFETY: By the invariant, `mapping` has one user at a time, and it is `Send`.
unsafe impl Sync for MrEntry {}

impl MrEntry {
    /// Leaves the holder nothing but to give the MR up. Returns the queue that has to be stopped
    /// before it can be destroyed, if there is one. Sleeps.
    pub(crate) fn seize(&self, shared: &PoolShared) -> Option<Arc<Node>> {
        let before = self.state.seize();
        if !before.is(IN_FLIGHT) || before.is(DEAD) {
            return None;
        }
        let queue = shared
            .domain
            .node()
            .find_dependent(self.queue.load(Relaxed))?;
        (!queue.has_stopped()).then_some(queue)
    }

    /// Seizes the MR if it is bound to the queue with that ID. Sleeps.
    pub(crate) fn seize_if_bound_to(&self, queue: u64) -> bool {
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
    pub(crate) unsafe fn destroy(&self, shared: &PoolShared) -> Result {
        let _destroying = shared.destroying.lock();
        let _no_io = NoIo::new();
        if !self.state.seize().is(DEAD) {
            // SAFETY: The MR is seized and not dead.
            trace::mr(shared.id, unsafe { self.raw.rkey() }, c"destroyed");
            // SAFETY: The MR is seized and not dead, and no work request names it.
            let _ = unsafe { dereg_or_leak(&self.raw, || self.mark_dead(shared, true)) };
            if !self.state.read().is(DEAD) {
                self.mark_dead(shared, false);
            }
        }
        self.check_not_leaked()
    }

    /// Unmaps the memory, or leaks it if the device `refused` to deregister the MR while a key may
    /// lead there. Returns whether it leaked.
    fn mark_dead(&self, shared: &PoolShared, refused: bool) -> bool {
        // One critical section, so that a holder that gets `EIO` also finds the MR dead.
        let reachable = self.with_seized_mapping(shared, |mapping| {
            let reachable = !self.state.read().is(UNREACHABLE);
            if reachable && refused {
                mapping.leak();
                self.state.mark(DEAD | LEAKED);
            } else {
                mapping.clear();
                self.state.mark(DEAD);
            }
            reachable
        });
        shared.revoked.add(u64::from(reachable), Relaxed);
        shared.leaked.add(u64::from(reachable && refused), Relaxed);
        reachable && refused
    }

    pub(crate) fn check_not_leaked(&self) -> Result {
        (!self.state.read().is(LEAKED)).then_some(()).ok_or(EIO)
    }

    /// Unmaps the memory of an MR in a phase of `from`, which no peer can reach any more, and
    /// makes it idle. Any context. Fails with `EINVAL` in another phase, or like [`MrEntry::destroy`].
    #[inline]
    pub(crate) fn unmap(&self, from: u32, shared: &PoolShared) -> Result {
        match self.state.claim(from) {
            Ok(claim) => {
                // SAFETY: We have the claim.
                unsafe { &mut *self.mapping.get() }.clear();
                claim.end(IDLE);
                Ok(())
            }
            Err(seen) if seen.is(SEIZED) => self.unmap_seized(from, shared),
            Err(_) => Err(EINVAL),
        }
    }

    #[cold]
    fn unmap_seized(&self, from: u32, shared: &PoolShared) -> Result {
        self.with_seized_mapping(shared, |mapping| {
            self.check_not_leaked()?;
            self.state.retreat(from, IDLE).map_err(|_| EINVAL)?;
            mapping.clear();
            Ok(())
        })
    }

    /// Only for an MR that is seized, and `shared` is its pool's.
    fn with_seized_mapping<R>(
        &self,
        shared: &PoolShared,
        action: impl FnOnce(&mut MrMapping) -> R,
    ) -> R {
        let _salvage = shared.salvage.lock();
        // SAFETY: A seized MR cannot be claimed, so this lock alone guards its mapping.
        action(unsafe { &mut *self.mapping.get() })
    }

    /// Seizes and destroys the MR, or else has its queue stopped. Returns whether it is dead.
    /// Sleeps, but not for a ULP.
    pub(crate) fn try_destroy(&self, shared: &PoolShared) -> bool {
        if let Some(queue) = self.seize(shared) {
            queue.stop_async();
            return false;
        }
        // SAFETY: The MR is seized, and no queue that runs has a request for it. A failure is
        // counted, and is reported to the holder.
        let _ = unsafe { self.destroy(shared) };
        true
    }

    /// Whether it is bound to a queue that is on its way out, but has yet to stop.
    pub(crate) fn is_on_stopping_queue(&self, shared: &PoolShared) -> bool {
        let queue = || {
            shared
                .domain
                .node()
                .find_dependent(self.queue.load(Relaxed))
        };
        self.state.read().is(VALID)
            && queue().is_some_and(|queue| !queue.is_live() && !queue.has_stopped())
    }
}

pub(crate) struct MrOps {
    /// The pool's.
    pub(crate) node: Arc<Node>,
}

impl PoolOps for MrOps {
    type Item = MrEntry;
    type Private = Registration;
    type Class = SizeClass;

    fn alloc(&self, class: &SizeClass, flags: Flags) -> impl PinInit<MrEntry, Error> {
        let SizeClass { shared, shape, .. } = class;
        let domain = &shared.domain;
        MrMapping::new(
            &domain.adapter,
            shape.pages,
            shared.features.integrity,
            flags,
            shared.features.numa,
        )
        .and_then(|mapping| {
            // SAFETY: The pool is released before its domain, and retires all MRs then.
            let raw = unsafe {
                match shared.features.integrity {
                    true => RawMr::allocate_integrity(domain, shape.pages),
                    false => RawMr::allocate(domain, shape.pages, shape.gaps),
                }
            }?;
            Ok(MrEntry {
                tag: ReadOnce::new(0),
                state: State::new(),
                queue: Atomic::new(0),
                raw,
                allocated: Timestamp::now(),
                mapping: UnsafeCell::new(mapping),
            })
        })
    }

    fn destroy(&self, mr: &MrEntry, class: &SizeClass) {
        // SAFETY: Either the MR was given back, which no work request outlasts, or the pool has
        // stopped, which seized it and stopped its queue. A failure is logged and counted.
        let _ = unsafe { mr.destroy(&class.shared) };
    }

    fn compatibility(&self, from: &SizeClass, to: &SizeClass) -> Compatibility {
        match from.reserve.is_none() && from.shape.pages >= to.shape.pages {
            true => Compatibility::AsIs,
            false => Compatibility::No,
        }
    }

    fn callback_threads(&self) -> &'static ThreadPool {
        self.node.owner().threads().callbacks()
    }

    fn drained(&self, free_list: Option<&SizeClass>) {
        if let Some(node) = free_list.map_or(Some(&self.node), |class| class.reserve.as_ref()) {
            node.destroy_async();
        }
    }
}
