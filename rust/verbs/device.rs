// SPDX-License-Identifier: GPL-2.0

//! A client's view of an adapter.

use super::{
    adapter::Adapter,
    client::{ClientInner, ClientOps},
    kinds,
};
use crate::{
    object::{impl_object, Handle, Kind, Node, NodeBuilder, Resource},
    sys::{
        completion::msecs,
        completion::Completion,
        read_once::ReadOnce,
        timeout::TIMEOUTS,
        watchdog::with_watchdog,
        work::{DelayedWork, Workqueue},
    },
};
use core::ops::RangeInclusive;
use kernel::{
    fmt,
    prelude::*,
    sync::{new_condvar, new_mutex, Arc, CondVar, Mutex},
    time::{Instant, Monotonic},
};

/// Something that happened to a device. The number is the port's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The port can carry traffic.
    PortUp(u32),
    /// The port cannot carry traffic.
    PortDown(u32),
    /// The port's addresses, partition keys or subnet manager changed.
    PortChanged(u32),
    /// The device has failed as a whole.
    Fatal,
}

/// Events that may wait for a client, beyond one of each. After that, repeated ones are dropped.
const SPARE_EVENTS: usize = 32;

/// What the client has been told of the device.
#[derive(PartialEq, Eq)]
enum Told {
    Nothing,
    /// `add` or `remove` is running. No lock is held meanwhile, so it may open another client.
    Busy,
    Added,
    Removed,
}

#[pin_data]
pub(crate) struct DeviceInner {
    node: Arc<Node>,
    pub(crate) client: Arc<ClientInner>,
    pub(crate) adapter: Arc<Adapter>,
    #[pin]
    told: Mutex<Told>,
    /// Signalled when `told` is no longer [`Told::Busy`].
    #[pin]
    answered: CondVar,
    announced: ReadOnce<bool>,
    /// `add` has returned, or will never be called.
    #[pin]
    added: Completion,
    leaving: ReadOnce<bool>,
    hotplug_work: DelayedWork,
    /// Oldest first. It never grows past its capacity.
    #[pin]
    events: Mutex<KVec<Event>>,
    event_work: DelayedWork,
}

impl DeviceInner {
    /// Makes the device that `client` sees `adapter` as, unless one of them is going away.
    pub(super) fn pair(client: &Handle<ClientInner>, adapter: &Handle<Adapter>) -> Result {
        let different_events = 3 * adapter.ports().count() + 1;
        let events = KVec::with_capacity(different_events + SPARE_EVENTS, GFP_KERNEL)?;
        let init = |node| {
            try_pin_init!(Self {
                node,
                client: client.arc().clone(),
                adapter: adapter.arc().clone(),
                told <- new_mutex!(Told::Nothing),
                answered <- new_condvar!(),
                announced: ReadOnce::new(false),
                added <- Completion::new(),
                leaving: ReadOnce::new(false),
                hotplug_work: DelayedWork::new(Workqueue::Callbacks)?,
                events <- new_mutex!(events),
                event_work: DelayedWork::new(Workqueue::Callbacks)?,
            })
        };
        let place = NodeBuilder::under(client.node()).using(adapter.node());
        let start = |device: &Arc<Self>| {
            device
                .event_work
                .start(device, |device| device.deliver_event())?;
            device
                .hotplug_work
                .start(device, |device| device.add_or_remove())
        };
        match place.create(init, start) {
            Ok(device) => device.node.keep(),
            Err(error) if error == ENODEV => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Calls `add` for each device of a new client.
    pub(super) fn announce_each(client: &Node) {
        client
            .dependents_of::<Self>()
            .for_each(|device| device.announce());
    }

    /// Has `add` called for each client of a new adapter, and waits a while for their answers.
    ///
    /// Until this returns, the RDMA core holds a lock that every other device's removal needs.
    pub(super) fn announce_to_all(adapter: &Node) {
        for device in adapter.dependents_of::<Self>() {
            device.hotplug_work.schedule();
        }
        let start = Instant::<Monotonic>::now();
        let left = || TIMEOUTS.add.msecs().saturating_sub(msecs(start.elapsed()));
        let answers = |device: Arc<Self>| device.added.wait_timeout(left());
        adapter.dependents_of::<Self>().all(answers);
    }

    /// Tells the clients that the devices below `above` are going, and waits for their answers.
    ///
    /// If one is slow to answer, the others are told and torn down meanwhile.
    pub(super) fn withdraw_all(above: &Node) {
        let stalled = || {
            for device in above.dependents_of::<Self>() {
                device.leaving.set(true);
                device.hotplug_work.schedule();
            }
        };
        with_watchdog(TIMEOUTS.stall.msecs(), &stalled, || {
            above
                .dependents_of::<Self>()
                .for_each(|device| device.withdraw());
        });
    }

    fn announce(&self) {
        self.advance(|told| match told {
            Told::Nothing => {
                self.announced.set(true);
                self.tell(|ops, device| ops.add(device));
                Told::Added
            }
            told => told,
        });
        self.added.complete_all();
    }

    fn withdraw(&self) {
        self.event_work.stop();
        self.advance(|told| {
            if told == Told::Added {
                self.tell(|ops, device| ops.remove(device));
            }
            Told::Removed
        });
    }

    /// Has `step` change what the client was told, after any other step has returned.
    fn advance(&self, step: impl FnOnce(Told) -> Told) {
        let mut told = self.told.lock();
        while *told == Told::Busy {
            self.answered.wait(&mut told);
        }
        let before = core::mem::replace(&mut *told, Told::Busy);
        drop(told);
        let after = step(before);
        *self.told.lock() = after;
        self.answered.notify_all();
    }

    fn tell(&self, call: impl FnOnce(&dyn ClientOps, &Device)) {
        if let (Some(ops), Some(handle)) = (self.client.ops(), self.node.handle()) {
            self.node.callback(move || call(&*ops, &Device(handle)));
        }
    }

    /// Has the client told of `event`. The RDMA core's other handlers do not wait for that.
    pub(super) fn report(&self, event: Event) {
        if !self.announced.get() {
            return;
        }
        let mut events = self.events.lock();
        if events.len() == events.capacity() {
            // There is room for every different event, so one of these comes again later.
            let repeated = |(at, old): (usize, &Event)| {
                *old == event || events.iter().skip(at + 1).any(|later| later == old)
            };
            let oldest = events.iter().enumerate().position(repeated);
            let _ = events.remove(oldest.unwrap_or(0));
        }
        let _ = events.push_within_capacity(event);
        self.event_work.schedule();
    }

    /// Calls `add` for a new adapter, or `remove` beside another that is slow.
    fn add_or_remove(&self) {
        if !self.leaving.get() {
            return self.announce();
        }
        self.withdraw();
        self.node.destroy_async();
    }

    fn deliver_event(&self) {
        let Ok(event) = self.events.lock().remove(0) else {
            return;
        };
        self.event_work.schedule();
        self.tell(|ops, device| ops.event(device, event));
    }
}

impl Resource for DeviceInner {
    fn kind() -> Kind {
        kinds::DEVICE
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn stop(&self) {
        self.event_work.stop();
        self.hotplug_work.stop();
        self.added.complete_all();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.adapter.describe(f)
    }
}

/// An RDMA device, as one client sees it. It goes with the device or the client.
#[derive(Clone)]
pub struct Device(pub(crate) Handle<DeviceInner>);

impl_object!(Device);

impl Device {
    /// The numbers of the device's ports.
    pub fn ports(&self) -> RangeInclusive<u32> {
        self.0.adapter.ports()
    }
}

/// Prints the device's name.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.adapter.name().fmt(f)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.0.arc(), other.0.arc())
    }
}

impl Eq for Device {}
