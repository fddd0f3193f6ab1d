// SPDX-License-Identifier: GPL-2.0

//! RDMA reads and writes of regions and leases, on ibal's own queues.

use super::{access::Permissions, extent::Extent};
use crate::{
    object::{AnyHandle, Node, Unsealed},
    sys::{active_ref::ActiveRef, timeout::TIMEOUTS},
    verbs::{domain::DomainInner, inflight::stop_queues},
};

use core::iter::successors;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

/// The transfers that use the keys of one object.
#[pin_data]
pub(crate) struct Transfers {
    #[pin]
    active: ActiveRef,
    #[pin]
    under_way: SpinLockIrq<UnderWay>,
}

#[derive(Default)]
struct UnderWay {
    /// Each queue that has any, with their number.
    queues: KVec<(Arc<Node>, usize)>,
    /// Holds the object while there are any, so that only a forced teardown stops a queue.
    object: Option<AnyHandle>,
}

impl Transfers {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            active <- ActiveRef::new(),
            under_way <- new_spinlock_irq!(UnderWay::default(), "ibal::Transfers"),
        })
    }

    pub(super) fn begin(&self, object: &Node, queue: &Arc<Node>) -> Result {
        // If it is not needed, it is dropped after the lock.
        let mut handle = Some(object.any_handle().ok_or(ENODEV)?);
        let UnderWay { queues, object } = &mut *self.under_way.lock();
        let guard = self.active.enter()?;
        match queues
            .iter_mut()
            .find(|(known, _)| Arc::ptr_eq(known, queue))
        {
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
            let UnderWay { queues, object } = &mut *self.under_way.lock();
            queues.retain(|(known, count)| {
                *count -= usize::from(known.id() == queue);
                *count != 0
            });
            object.take_if(|_| queues.is_empty())
        };
        // SAFETY: By this function's contract.
        drop(unsafe { self.active.reattach() });
    }

    /// Shuts out new transfers if there are none.
    pub(crate) fn try_close(&self) -> bool {
        self.active.try_close()
    }

    /// Returns once no transfer can begin, and each has ended or its queue has stopped. Sleeps.
    pub(crate) fn settle(&self) {
        if self.active.drain_for(TIMEOUTS.grace.msecs()) {
            return;
        }
        let next = |queue: &Arc<Node>| self.next_queue(queue.id());
        stop_queues(
            &|visit| successors(self.next_queue(0), next).for_each(visit),
            || (),
        );
    }

    fn next_queue(&self, after: u64) -> Option<Arc<Node>> {
        let queues = &self.under_way.lock().queues;
        let later = queues
            .iter()
            .map(|(queue, _)| queue)
            .filter(|queue| queue.id() > after);
        later.min_by_key(|queue| queue.id()).cloned()
    }
}

/// What a transfer needs to know of registered memory.
///
/// # Invariants
///
/// The keys work in `domain` until `transfers` has settled, or the value that gave this is dropped.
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
pub trait Registered: SealedView + Send + 'static {}
