// SPDX-License-Identifier: GPL-2.0

//! A client's view of an adapter.

use super::{adapter::Adapter, client::ClientInner, kinds};
use crate::{
    object::{impl_object, Handle, Kind, Node, Place, Resource},
    sys::{gate::Gate, hint::Hint},
};
use core::ops::RangeInclusive;
use kernel::{
    fmt,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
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

/// What the client has been told of the device.
#[derive(PartialEq, Eq)]
enum Told {
    Nothing,
    Added,
    Removed,
}

#[pin_data]
pub(crate) struct DeviceInner {
    node: Arc<Node>,
    pub(crate) client: Arc<ClientInner>,
    pub(crate) adapter: Arc<Adapter>,
    /// Held across `add` and `remove`, so that whoever comes second waits for the callback.
    #[pin]
    told: Mutex<Told>,
    announced: Hint<bool>,
    /// Held across `event`.
    #[pin]
    events: Gate,
}

impl DeviceInner {
    /// Makes the device that `client` sees `adapter` as, unless one of them is going away.
    pub(super) fn pair(client: &Handle<ClientInner>, adapter: &Handle<Adapter>) -> Result {
        let init = |node| {
            try_pin_init!(Self {
                node,
                client: client.arc().clone(),
                adapter: adapter.arc().clone(),
                told <- new_mutex!(Told::Nothing),
                announced: Hint::new(false),
                events <- Gate::new(),
            })
        };
        let place = Place::under(client.node()).using(adapter.node());
        match place.create(init, |_| Ok(())) {
            Ok(device) => device.node.keep(),
            Err(error) if error == ENODEV => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub(super) fn announce(this: Handle<Self>) {
        let device = Device(this);
        let mut told = device.0.told.lock();
        if *told == Told::Nothing {
            *told = Told::Added;
            device.0.announced.set(true);
            if let Some(ops) = device.0.client.ops() {
                ops.add(&device);
            }
        }
    }

    pub(super) fn report(this: Handle<Self>, event: Event) {
        let device = Device(this);
        let Ok(_pass) = device.0.events.enter() else {
            return;
        };
        if let Some(ops) = device.0.client.ops().filter(|_| device.0.announced.get()) {
            ops.event(&device, event);
        }
    }

    /// Tells the clients that the devices below `above` are going, and waits for their answers.
    pub(super) fn withdraw_all(above: &Node) {
        for device in above.below_of::<Self>() {
            device.events.drain();
            let mut told = device.told.lock();
            if core::mem::replace(&mut *told, Told::Removed) != Told::Added {
                continue;
            }
            if let (Some(ops), Some(handle)) = (device.client.ops(), device.node.handle()) {
                ops.remove(&Device(handle));
            }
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
