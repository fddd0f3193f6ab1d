// SPDX-License-Identifier: GPL-2.0

//! A client's view of an adapter, and the delivery of its [`ClientOps`] callbacks.
//!
//! A device is a child of its client and also uses its adapter, so it is torn down with either.
//! `add` is called at most once, and `remove` exactly once after it. Events are delivered in order,
//! from the start of `add` until just before `remove`.

use super::{ClientInner, ClientOps};
use crate::{
    object::{impl_object, Handle, Kind, Node, NodeBuilder, Resource},
    sys::{msecs, with_watchdog, Completion, DelayedWork, Workqueue, TIMEOUTS},
    verbs::{
        adapter::{Adapter, Event},
        kinds,
        limits::{Limits, Transport},
    },
};
use core::ops::RangeInclusive;
use kernel::{
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_condvar, new_mutex, Arc, CondVar, Mutex,
    },
    time::{Instant, Monotonic},
};

/// The event queue's capacity beyond one of each distinct event. A full queue drops duplicates.
const SPARE_EVENTS: usize = 32;

/// Which of `add` and `remove` have been called.
#[derive(PartialEq, Eq)]
enum HotplugState {
    New,
    /// `add` or `remove` is running. No lock is held meanwhile, so it may open another client.
    InCallback,
    Added,
    Removed,
}

#[pin_data]
pub(crate) struct DeviceInner {
    node: Arc<Node>,
    pub(crate) client: Arc<ClientInner>,
    pub(crate) adapter: Arc<Adapter>,
    #[pin]
    state: Mutex<HotplugState>,
    /// Signalled when `state` leaves [`HotplugState::InCallback`].
    #[pin]
    callback_done: CondVar,
    /// Events are dropped until this is set.
    add_started: Atomic<bool>,
    /// `add` has returned, or will never be called.
    #[pin]
    add_done: Completion,
    /// `hotplug_work` is to call `remove` instead of `add`.
    removing: Atomic<bool>,
    hotplug_work: DelayedWork,
    /// Undelivered events, oldest first. It never grows past its initial capacity.
    #[pin]
    events: Mutex<KVec<Event>>,
    event_work: DelayedWork,
}

impl DeviceInner {
    /// Creates `client`'s device for `adapter`. Does nothing if either is being torn down.
    pub(crate) fn create(client: &Handle<ClientInner>, adapter: &Handle<Adapter>) -> Result {
        let distinct_events = 3 * adapter.ports().count() + 1;
        let events = KVec::with_capacity(distinct_events + SPARE_EVENTS, GFP_KERNEL)?;
        let init = |node| {
            try_pin_init!(Self {
                node,
                client: client.arc().clone(),
                adapter: adapter.arc().clone(),
                state <- new_mutex!(HotplugState::New),
                callback_done <- new_condvar!(),
                add_started: Atomic::new(false),
                add_done <- Completion::new(),
                removing: Atomic::new(false),
                hotplug_work: DelayedWork::new(Workqueue::Callbacks)?,
                events <- new_mutex!(events),
                event_work: DelayedWork::new(Workqueue::Callbacks)?,
            })
        };
        let builder = NodeBuilder::under(client.node()).using(adapter.node());
        let start = |this: &Arc<Self>| {
            this.event_work.start(this, |this| this.deliver_event())?;
            this.hotplug_work.start(this, |this| this.add_or_remove())
        };
        match builder.create(init, start) {
            Ok(device) => device.node.make_persistent(),
            Err(error) if error == ENODEV => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Queues the `add` of each device of a new adapter, and waits for them up to a timeout.
    ///
    /// The wait is bounded because the RDMA core holds a lock meanwhile that the removal of any
    /// other device needs.
    pub(crate) fn add_all(adapter: &Node) {
        for device in adapter.dependents_of::<Self>() {
            device.hotplug_work.schedule();
        }
        let start = Instant::<Monotonic>::now();
        let left = || TIMEOUTS.add.msecs().saturating_sub(msecs(start.elapsed()));
        for device in adapter.dependents_of::<Self>() {
            device.add_done.wait_timeout(left());
        }
    }

    /// Calls `remove` for each device of `parent`, which is a client or an adapter.
    ///
    /// If one call stalls, the other devices are removed and torn down in the background.
    pub(crate) fn remove_all(parent: &Node) {
        let devices = || parent.dependents_of::<Self>();
        let stalled = || {
            for device in devices() {
                device.removing.store(true, Relaxed);
                device.hotplug_work.schedule();
            }
        };
        let remove = || devices().for_each(|device| device.remove());
        with_watchdog(TIMEOUTS.stall.msecs(), &stalled, remove);
    }

    /// Calls the client's `add`, unless that or `remove` has been called.
    pub(super) fn add(&self) {
        self.transition(|state| match state {
            HotplugState::New => {
                self.add_started.store(true, Relaxed);
                self.call_client(|ops, device| ops.add(device));
                HotplugState::Added
            }
            state => state,
        });
        self.add_done.complete_all();
    }

    /// Stops event delivery, and calls the client's `remove` if its `add` was called.
    fn remove(&self) {
        self.event_work.stop();
        self.transition(|state| {
            if state == HotplugState::Added {
                self.call_client(|ops, device| ops.remove(device));
            }
            HotplugState::Removed
        });
    }

    /// Waits for any running transition, and then replaces the state with the result of `step`.
    fn transition(&self, step: impl FnOnce(HotplugState) -> HotplugState) {
        let mut state = self.state.lock();
        while *state == HotplugState::InCallback {
            self.callback_done.wait(&mut state);
        }
        let before = core::mem::replace(&mut *state, HotplugState::InCallback);
        drop(state);
        let after = step(before);
        *self.state.lock() = after;
        self.callback_done.notify_all();
    }

    fn call_client(&self, call: impl FnOnce(&dyn ClientOps, &Device)) {
        if let (Some(ops), Some(handle)) = (self.client.ops(), self.node.handle()) {
            self.node.run_callback(move || call(&*ops, &Device(handle)));
        }
    }

    /// Queues `event` for each device of `adapter`, so that the core does not wait for the clients.
    pub(crate) fn dispatch_event(adapter: &Node, event: Event) {
        for device in adapter.live_dependents::<Self>() {
            device.queue_event(event);
        }
    }

    fn queue_event(&self, event: Event) {
        if !self.add_started.load(Relaxed) {
            return;
        }
        let mut events = self.events.lock();
        if events.len() == events.capacity() {
            // The queue is longer than the number of distinct events, so it has a duplicate.
            let repeated = |(at, old): (usize, &Event)| {
                *old == event || events.iter().skip(at + 1).any(|later| later == old)
            };
            let oldest = events.iter().enumerate().position(repeated);
            let _ = events.remove(oldest.unwrap_or(0));
        }
        let _ = events.push_within_capacity(event);
        self.event_work.schedule();
    }

    /// Calls `add` for a new adapter, or `remove` while another device's `remove` is stalled.
    fn add_or_remove(&self) {
        if !self.removing.load(Relaxed) {
            return self.add();
        }
        self.remove();
        self.node.destroy_async();
    }

    fn deliver_event(&self) {
        let Ok(event) = self.events.lock().remove(0) else {
            return;
        };
        self.event_work.schedule();
        self.call_client(|ops, device| ops.event(device, event));
        if event == Event::Fatal {
            (self.adapter.event_ops.fail_device)(&self.node);
        }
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
        self.add_done.complete_all();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.adapter.describe(f)
    }
}

/// An RDMA device, as one client sees it.
///
/// It is torn down when the device is removed or the client is closed.
///
/// # Examples
///
/// A device displays as its name. Find the one that is called `name`, such as `c"rxe0"`:
///
/// ```
/// # let (client, name) = (&rig.client, env().device());
/// use kernel::str::CString;
///
/// let has_name = |device: &Device| {
///     let its_name = CString::try_from_fmt(fmt!("{}", device));
///     its_name.is_ok_and(|its_name| *its_name == *name)
/// };
/// let device = client.devices().find(has_name).ok_or(ENODEV)?;
/// assert!(device.ports().contains(&1));
/// ```
#[derive(Clone)]
pub struct Device(pub(crate) Handle<DeviceInner>);

impl_object!(Device);

impl Device {
    /// The numbers of the device's ports.
    pub fn ports(&self) -> RangeInclusive<u32> {
        self.0.adapter.ports()
    }

    /// The device's transport protocol.
    pub fn transport(&self) -> Transport {
        self.0.adapter.transport
    }

    /// The device's limits.
    pub fn limits(&self) -> Limits {
        self.0.adapter.limits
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
