// SPDX-License-Identifier: GPL-2.0

//! What a device's asynchronous events do to the objects on it, beside being reported to clients.
//!
//! A port that goes down ends nothing: it may be back before the transport runs out of retries.

use super::{
    adapter::{Adapter, Event, EventOps},
    client::ClientInner,
    cm::CmIdInner,
    device::DeviceInner,
    domain::DomainInner,
    listener::ListenerInner,
    queue::QueueInner,
};
use crate::object::{Node, Resource};

pub(super) static EVENT_OPS: EventOps = EventOps {
    dispatch,
    fail_device,
};

fn dispatch(adapter: &Adapter, event: Event) {
    if let Event::PortChanged(port) = event {
        for device in adapter.node().dependents_of::<DeviceInner>() {
            check_listeners(&device.client);
            if adapter.is_roce(port) == Ok(true) {
                let ids = device.node().dependents_of::<CmIdInner>();
                ids.for_each(|id| id.check_source(port));
            } else {
                for_each_queue(device.node(), QueueInner::check_partition);
            }
        }
    }
    DeviceInner::dispatch_event(adapter.node(), event);
}

/// An address may have left this port, or come to it from another device.
fn check_listeners(client: &ClientInner) {
    let listeners = client.node().dependents_of::<ListenerInner>();
    listeners.for_each(|listener| listener.ports_changed());
}

/// An idle queue would otherwise stay live, since no completion tells it.
fn fail_device(device: &Node) {
    for_each_queue(device, QueueInner::device_failed);
}

fn for_each_queue(device: &Node, visit: fn(&QueueInner)) {
    for domain in device.dependents_of::<DomainInner>() {
        let queues = domain.node().dependents_of::<QueueInner>();
        queues.for_each(|queue| visit(&queue));
    }
}
