// SPDX-License-Identifier: GPL-2.0

//! RDMA reads and writes of regions and leases, on ibal's own queues.

use super::terms::{Extent, Permissions};
use crate::{
    mr::cursor::MAX_LEN,
    object::{AnyHandle, Node, Resource, Unsealed},
    sys::{active_ref::ActiveRef, log::log_err, timeout::TIMEOUTS},
    verbs::{
        domain::DomainInner,
        queue::{Queue, Refused},
        wr::{Remote, SendWr, Sge, WorkCompletion},
    },
};
use core::ops::Range;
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

    fn begin(&self, object: &Node, queue: &Arc<Node>) -> Result {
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
    unsafe fn end(&self, queue: u64) {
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
        Node::stop_each(|| {
            core::iter::successors(self.next_queue(0), |queue| self.next_queue(queue.id()))
        });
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
pub(crate) struct Access<'a> {
    pub(crate) node: &'a Node,
    pub(crate) domain: &'a Arc<DomainInner>,
    pub(crate) transfers: &'a Transfers,
    pub(crate) extent: Extent,
    pub(crate) permissions: Permissions,
}

/// Keeps other crates from implementing [`Registered`].
pub trait Sealed {
    #[doc(hidden)]
    #[allow(private_interfaces)]
    fn access(&self) -> Unsealed<Access<'_>>;
}

/// A [`Region`](crate::Region) or a [`CacheLease`](crate::CacheLease).
pub trait Registered: Sealed + Send + 'static {}

/// These work in any context, on a reliable queue of the memory's domain, and take one slot of it.
///
/// They refuse another queue with `EINVAL`, a `part` that is not within the memory with `ERANGE`,
/// more than 2 GiB with `EMSGSIZE`, and memory that is torn down with `ENODEV`. The first use of a
/// region or an owner on a further queue may allocate, and so give `ENOMEM`.
impl Queue {
    /// Writes `part` of `memory` to the peer's memory.
    pub fn write_registered<M: Registered>(
        &self,
        memory: M,
        part: Range<u64>,
        into: Remote,
        done: impl FnOnce(Result, M) + Send + 'static,
    ) -> Result<(), Refused<M>> {
        let request = |from| SendWr::write(from, into);
        self.transfer_registered(memory, part, Permissions::LOCAL_READ, request, done)
    }

    /// Fills `part` of `memory` from the peer's memory.
    ///
    /// Gives `EACCES` without [`Permissions::LOCAL_WRITE`], or on iWARP without
    /// [`Permissions::REMOTE_WRITE`].
    pub fn read_registered<M: Registered>(
        &self,
        memory: M,
        part: Range<u64>,
        from: Remote,
        done: impl FnOnce(Result, M) + Send + 'static,
    ) -> Result<(), Refused<M>> {
        let needed = match self.0.domain.adapter.is_iwarp() {
            true => Permissions::REMOTE_WRITE,
            false => Permissions::LOCAL_WRITE,
        };
        self.transfer_registered(memory, part, needed, |into| SendWr::read(into, from), done)
    }

    /// `request` makes a read or a write of the segment that it is given.
    fn transfer_registered<M: Registered>(
        &self,
        memory: M,
        part: Range<u64>,
        needed: Permissions,
        request: impl FnOnce(Sge) -> SendWr,
        done: impl FnOnce(Result, M) + Send + 'static,
    ) -> Result<(), Refused<M>> {
        let access = memory.access().0;
        let begun = self.segment(&access, part, needed).and_then(|segment| {
            let ticket = self.0.reserve_send(1)?;
            access.transfers.begin(access.node, self.0.node())?;
            Ok((ticket, segment))
        });
        let (ticket, segment) = match begun {
            Ok(begun) => begun,
            Err(error) => return Err(Refused::new(error, memory)),
        };
        let queue = self.0.node().id();
        let complete = move |completion: &WorkCompletion| {
            // SAFETY: The transfer began above, and this is its one completion.
            unsafe { memory.access().0.transfers.end(queue) };
            done(completion.status(), memory);
        };
        // SAFETY: The queue is reliable. By the invariant of `Access`, the key works while the
        // closure has the memory and the transfer has not ended.
        unsafe { ticket.post(&mut [request(segment)], complete) };
        Ok(())
    }

    fn segment(&self, access: &Access<'_>, part: Range<u64>, needed: Permissions) -> Result<Sge> {
        self.check_kind(false)?;
        if !Arc::ptr_eq(access.domain, &self.0.domain) {
            return Err(log_err!(EINVAL, "the memory is of another domain"));
        }
        access.node.is_live().then_some(()).ok_or(ENODEV)?;
        access
            .permissions
            .contains(needed)
            .then_some(())
            .ok_or(EACCES)?;
        let len = part.end.checked_sub(part.start);
        let len = len
            .filter(|_| part.end <= access.extent.size)
            .ok_or(ERANGE)?;
        Ok(Sge {
            address: access.extent.address.wrapping_add(part.start),
            len: u32::try_from(len)
                .ok()
                .filter(|&len| len <= MAX_LEN)
                .ok_or(EMSGSIZE)?,
            lkey: access.extent.lkey,
        })
    }
}
