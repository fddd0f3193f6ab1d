// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use super::{adapter::Adapter, device::Device, kinds, label::Label, queue::Ring, IbPtr};
use crate::{
    bindings,
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    sys::{log::log_err, reclaim, work_slots::WorkSlot},
};
use kernel::{
    fmt,
    prelude::*,
    sync::{new_spinlock_irq, rcu, Arc, SpinLockIrq},
};

/// A guess at what a provider keeps for each entry.
const ENTRY_BYTES: usize = 128;

/// Where completion callbacks run. Those of one CQ never overlap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Poll {
    /// On a workqueue of the client's, which also runs when memory is short. A callback may sleep
    /// and flush ordinary work, which delays only this CQ's other callbacks.
    #[default]
    Workqueue,
    /// In a softirq. A callback must not sleep.
    Softirq,
}

struct Room {
    /// Entries that no queue has claimed. Claiming them all beforehand rules out an overflow.
    free: u32,
    /// Rings whose QP was destroyed undrained, and that late completions may still point into.
    parked: Option<Arc<Ring>>,
}

#[pin_data]
pub(crate) struct CqInner {
    node: Arc<Node>,
    pub(super) cq: IbPtr<bindings::ib_cq>,
    pub(super) entries: u32,
    poll: Poll,
    /// Where the CQ is polled, with [`Poll::Workqueue`].
    slot: Option<WorkSlot>,
    #[pin]
    room: SpinLockIrq<Room>,
}

impl CqInner {
    /// `parent` is `adapter` or one of its devices.
    pub(crate) fn create(
        parent: &Arc<Node>,
        adapter: &Adapter,
        entries: u32,
        poll: Poll,
    ) -> Result<Handle<Self>> {
        let slots = parent.owner().threads().completions();
        let (context, slot) = match poll {
            Poll::Workqueue => (bindings::IB_POLL_UNBOUND_WORKQUEUE, Some(slots.reserve()?)),
            Poll::Softirq => (bindings::IB_POLL_SOFTIRQ, None),
        };
        let init = |node| {
            try_pin_init!(Self {
                node,
                cq: IbPtr::new(),
                entries,
                poll,
                slot,
                room <- new_spinlock_irq!(Room { free: *entries, parked: None }),
            })
        };
        NodeBuilder::under(parent).create(init, |this| {
            let device = adapter.as_raw();
            // SAFETY: The device is valid inside `parent`'s gate.
            let limit = unsafe { (*device).attrs.max_cqe };
            if !(1..=limit).contains(&entries) {
                return Err(log_err!(
                    EINVAL,
                    "a CQ has 1 to {limit} entries, not {entries}"
                ));
            }
            reclaim::check_mem_available((entries as usize).saturating_mul(ENTRY_BYTES))?;
            let (private, name) = (core::ptr::null_mut(), Label::get());
            let entries = entries.try_into()?;
            // SAFETY: The device is valid, and the name outlasts the CQ.
            this.cq.set(unsafe {
                bindings::__ib_alloc_cq_any(device, private, entries, context, name)
            })?;
            // On the core's workqueue, sleeping callbacks would hold up every ULP of the machine.
            if let Some(slot) = &this.slot {
                // SAFETY: The CQ is valid, and without a QP nothing queues its work. The workqueue
                // outlives every object.
                unsafe { (*this.cq.get()).comp_wq = slot.workqueue() };
            }
            Ok(())
        })
    }

    pub(super) fn claim(&self, entries: u32) -> Result {
        let mut room = self.room.lock();
        room.free = room.free.checked_sub(entries).ok_or(ENOSPC)?;
        Ok(())
    }

    pub(super) fn unclaim(&self, entries: u32) {
        self.room.lock().free += entries;
    }

    /// Keeps `ring` allocated until the CQ is freed.
    pub(super) fn park(&self, ring: Arc<Ring>) {
        let mut room = self.room.lock();
        *ring.next_parked.lock() = room.parked.take();
        room.parked = Some(ring);
    }

    /// Afterwards no completion of `cq` is handled, even if a leaked QP keeps it allocated.
    ///
    /// # Safety
    ///
    /// `cq` is this object's, and is not used again.
    unsafe fn free(&self, cq: *mut bindings::ib_cq) {
        // SAFETY: The CQ is valid.
        if unsafe { bindings::ibal_helper_cq_users(cq) } == 0 {
            if self.poll == Poll::Softirq {
                // The core's handler arms the CQ after it has given up the polling, which is all
                // that `ib_free_cq` waits for. A grace period outlasts every softirq.
                // SAFETY: The CQ is valid, and is polled in a softirq.
                unsafe { bindings::ibal_helper_disable_cq_softirq(cq) };
                rcu::synchronize_rcu();
                // SAFETY: The polling was just disabled.
                unsafe { bindings::ibal_helper_enable_cq_softirq(cq) };
            }
            // SAFETY: By this function's contract, and no QP uses the CQ.
            return unsafe { bindings::ib_free_cq(cq) };
        }
        match self.poll {
            // SAFETY: The CQ is valid, and is polled by its work item.
            Poll::Workqueue => unsafe { bindings::ibal_helper_disable_cq_work(cq) },
            // SAFETY: The CQ is valid, and is polled in a softirq.
            Poll::Softirq => unsafe { bindings::ibal_helper_disable_cq_softirq(cq) },
        }
        Label::keep_for_good();
        log_err!(EBUSY, "{} leaks its CQ", &*self.node);
    }
}

impl Resource for CqInner {
    fn kind() -> Kind {
        kinds::CQ
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn release(&self) {
        if let Some(cq) = self.cq.made() {
            // SAFETY: The CQ is ours, and the queues that used it are released.
            unsafe { self.free(cq) };
        }
        // One at a time, so that a long chain does not drop recursively.
        let mut parked = self.room.lock().parked.take();
        while let Some(ring) = parked {
            parked = ring.next_parked.lock().take();
        }
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " entries={}", self.entries)
    }
}

/// A completion queue, for queues that are to share one.
#[derive(Clone)]
pub struct Cq(pub(crate) Handle<CqInner>);

impl_destroy!(Cq);

impl Cq {
    /// Sleeps. Each queue on the CQ claims its send and receive depths out of `entries`.
    ///
    /// Fails with `EINVAL` if `entries` is 0 or past the device's limit, `ENOMEM` or `ENODEV`.
    pub fn new(device: &Device, entries: u32, poll: Poll) -> Result<Self> {
        CqInner::create(device.0.node(), &device.0.adapter, entries, poll).map(Self)
    }
}
