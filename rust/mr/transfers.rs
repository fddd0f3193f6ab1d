// SPDX-License-Identifier: GPL-2.0

//! Tracks the RDMA reads and writes in flight on a region, or on the leases of one cache owner.
//!
//! [`Queue`](crate::Queue)'s methods get a [`RegisteredView`] of the memory, and bracket each work
//! request with [`Transfers::begin`] and [`Transfers::end`]. The object's teardown calls
//! [`Transfers::drain`] before it revokes any key.

use super::{access::Permissions, extent::Extent};
use crate::{
    object::{AnyHandle, Node, Unsealed},
    sys::{ActiveRef, TIMEOUTS},
    verbs::{stop_queues, DomainInner},
};
use core::iter::successors;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

/// The transfers that use the keys of one object.
///
/// # Invariants
///
/// Each transfer holds one detached reference on `active`, and is counted in `queues`.
#[pin_data]
pub(crate) struct Transfers {
    #[pin]
    active: ActiveRef,
    #[pin]
    state: SpinLockIrq<TransferState>,
}

#[derive(Default)]
struct TransferState {
    /// Each queue that has transfers in flight, and how many.
    queues: KVec<(Arc<Node>, usize)>,
    /// Held while there are any, so that dropping the last other handle stops no queue.
    object: Option<AnyHandle>,
}

impl Transfers {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            active <- ActiveRef::new(),
            state <- new_spinlock_irq!(TransferState::default(), "ibal::Transfers"),
        })
    }

    /// Counts a transfer of `object`'s memory on `queue`. Any context.
    ///
    /// Fails with `ENODEV` or `ENOMEM`.
    pub(super) fn begin(&self, object: &Node, queue: &Arc<Node>) -> Result {
        // Declared first: if it is not needed, it must be dropped after the lock is released.
        let mut handle = Some(object.any_handle().ok_or(ENODEV)?);
        let TransferState { queues, object } = &mut *self.state.lock();
        let guard = self.active.enter()?;
        match queues.iter_mut().find(|(it, _)| Arc::ptr_eq(it, queue)) {
            Some((_, count)) => *count += 1,
            None => queues.push((queue.clone(), 1), GFP_ATOMIC)?,
        }
        *object = object.take().or_else(|| handle.take());
        guard.detach();
        Ok(())
    }

    /// # Safety
    ///
    /// Each call pairs with its own successful [`Transfers::begin`] for the queue with this ID.
    pub(super) unsafe fn end(&self, queue: u64) {
        let _handle = {
            let TransferState { queues, object } = &mut *self.state.lock();
            queues.retain(|(it, count)| {
                *count -= usize::from(it.id() == queue);
                *count != 0
            });
            object.take_if(|_| queues.is_empty())
        };
        // SAFETY: The matching `begin` detached one reference, which nothing else takes back.
        drop(unsafe { self.active.reattach() });
    }

    /// Refuses new transfers, and returns `true`, if none is in flight.
    pub(crate) fn try_close(&self) -> bool {
        self.active.try_close()
    }

    /// Refuses new transfers, and waits for those in flight. After a grace time it stops their
    /// queues instead. Sleeps.
    pub(crate) fn drain(&self) {
        if self.active.drain_for(TIMEOUTS.grace.msecs()) {
            return;
        }
        let next = |queue: &Arc<Node>| self.next_queue(queue.id());
        let queues = || successors(self.next_queue(0), next);
        stop_queues(&|visit| queues().for_each(visit), || ());
    }

    /// The queue with the lowest ID above `after`. Going by ID lets a scan drop the lock.
    fn next_queue(&self, after: u64) -> Option<Arc<Node>> {
        let state = self.state.lock();
        let later = state.queues.iter().filter(|(it, _)| it.id() > after);
        Some(later.min_by_key(|(it, _)| it.id())?.0.clone())
    }
}

/// What a transfer needs from a region or a lease.
///
/// # Invariants
///
/// The keys are valid in `domain` until [`Transfers::drain`] returns, or the region or lease that
/// this came from is dropped.
pub(crate) struct RegisteredView<'a> {
    pub(crate) node: &'a Node,
    pub(crate) domain: &'a Arc<DomainInner>,
    pub(crate) transfers: &'a Transfers,
    pub(crate) extent: Extent,
    pub(crate) permissions: Permissions,
}

/// Keeps other crates from implementing [`Registered`].
pub trait SealedView {
    #[doc(hidden)]
    #[allow(private_interfaces)]
    fn view(&self) -> Unsealed<RegisteredView<'_>>;
}

/// A [`Region`](crate::Region) or a [`CacheLease`](crate::CacheLease).
///
/// # Examples
///
/// Read from the peer into a part of a region. A lease would serve as well.
///
/// ```
/// # let (domain, queue, timeout) = (&rig.domain, loopback(rig)?, limit());
/// # let (_region, remote) = peer_memory(rig, b"world")?;
/// let memory = Buffer::try_from(b"hello, .....".as_slice())?;
/// let region = Region::builder(domain, Permissions::LOCAL_WRITE).kernel(memory)?;
///
/// let (promise, read) = Pending::new()?;
/// queue.read_registered(region, 7..12, remote, |result, region| {
///     promise.keep(result.map(|()| region))
/// })?;
///
/// let mut bytes = [0; 12];
/// read.wait(timeout)??.read(0, &mut bytes)?;
/// assert_eq!(&bytes, b"hello, world");
/// ```
pub trait Registered: SealedView + Send + 'static {}
