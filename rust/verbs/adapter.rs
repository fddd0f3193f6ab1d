// SPDX-License-Identifier: GPL-2.0

//! ibal's own object for an `ib_device`, and what all clients share on it.

use super::{
    device::{DeviceInner, Event},
    kinds, IbPtr,
};
use crate::{
    bindings,
    object::{Handle, Kind, Node, NodeBuilder, Resource},
    sys::{log::Escaped, read_once::ReadOnce},
};
use core::ops::RangeInclusive;
use kernel::{
    container_of, fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, new_spinlock_irq, Arc, Mutex, SpinLockIrq,
    },
    types::Opaque,
};

/// A copy of a device's name, which prints as one word whatever the administrator chose.
#[derive(Clone, Copy)]
pub(crate) struct DeviceName([u8; 64]);

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Escaped(self.0.split(|&byte| byte == 0).next().unwrap_or(&[])).fmt(f)
    }
}

/// # Invariants
///
/// `device` is a registered `ib_device` until the adapter is released, and so for as long as the
/// gate of any object below it is held, or that object is being stopped or released.
#[pin_data]
pub(crate) struct Adapter {
    node: Arc<Node>,
    device: IbPtr<bindings::ib_device>,
    ports: RangeInclusive<u32>,
    iwarp: bool,
    /// Set under the root's mutex, after which no client is paired with the adapter.
    pub(super) leaving: ReadOnce<bool>,
    /// QPs that the device would not destroy, and the operations that it kept with them.
    leaked_queues: Atomic<u64>,
    leaked_operations: Atomic<u64>,
    #[pin]
    name: SpinLockIrq<DeviceName>,
    #[pin]
    events: Opaque<bindings::ib_event_handler>,
    #[pin]
    sharing: Mutex<()>,
}

// SAFETY: `events` belongs to the RDMA core, which locks it, and is not tied to a thread.
unsafe impl Send for Adapter {}
// SAFETY: As for `Send`.
unsafe impl Sync for Adapter {}

impl Adapter {
    /// # Safety
    ///
    /// `device` stays registered until the adapter is released.
    pub(super) unsafe fn create(
        root: &Arc<Node>,
        device: *mut bindings::ib_device,
    ) -> Result<Handle<Self>> {
        // SAFETY: `device` is valid.
        let ports = unsafe {
            bindings::ibal_helper_rdma_start_port(device)
                ..=bindings::ibal_helper_rdma_end_port(device)
        };
        // SAFETY: `device` is valid, and has that port.
        let iwarp = unsafe { bindings::ibal_helper_rdma_protocol_iwarp(device, *ports.start()) };
        let events = bindings::ib_event_handler {
            device,
            handler: Some(Self::dispatch),
            ..pin_init::zeroed()
        };
        let init = |node| {
            try_pin_init!(Self {
                node,
                device: IbPtr::new(),
                ports,
                iwarp,
                leaving: ReadOnce::new(false),
                leaked_queues: Atomic::new(0),
                leaked_operations: Atomic::new(0),
                name <- new_spinlock_irq!(DeviceName([0; 64])),
                events: Opaque::new(events),
                sharing <- new_mutex!(()),
            })
        };
        NodeBuilder::under(root).create(init, |adapter| {
            adapter.device.set(device)?;
            adapter.refresh_name();
            // SAFETY: The handler is pinned and names a valid device. `stop` unregisters it.
            unsafe { bindings::ib_register_event_handler(adapter.events.get()) };
            Ok(())
        })
    }

    /// Valid as the type's invariant says.
    #[inline]
    pub(crate) fn as_raw(&self) -> *mut bindings::ib_device {
        self.device.get()
    }

    pub(crate) fn is(&self, device: *mut bindings::ib_device) -> bool {
        self.as_raw() == device
    }

    pub(crate) fn name(&self) -> DeviceName {
        *self.name.lock()
    }

    pub(crate) fn ports(&self) -> RangeInclusive<u32> {
        self.ports.clone()
    }

    pub(crate) fn is_iwarp(&self) -> bool {
        self.iwarp
    }

    pub(crate) fn check_port(&self, port: u32) -> Result {
        self.ports.contains(&port).then_some(()).ok_or(EINVAL)
    }

    pub(super) fn count_leaked_queue(&self, operations: u64) {
        self.leaked_operations.add(operations, Relaxed);
        self.leaked_queues.add(1, Relaxed);
    }

    pub(super) fn refresh_name(&self) {
        if let Ok(_guard) = self.node.enter() {
            // SAFETY: The device is valid inside the gate, and the core renames it only before
            // the calls that lead here.
            *self.name.lock() = DeviceName(unsafe { (*self.as_raw()).name });
        }
    }

    /// The one `T` of ibal's own that is directly below `above`; `create` makes it if there is
    /// none. It lasts while somebody holds it. `create` must not call this again.
    pub(crate) fn shared<T: Resource>(
        &self,
        above: &Node,
        create: impl FnOnce() -> Result<Handle<T>>,
    ) -> Result<Handle<T>> {
        let _one_at_a_time = self.sharing.lock();
        let ours = |found: &Handle<T>| Arc::ptr_eq(found.node().owner(), self.node.owner());
        above.live_dependents().find(ours).map_or_else(create, Ok)
    }

    /// # Safety
    ///
    /// `handler` is the registered `events` of an `Adapter`, and `event` is valid.
    unsafe extern "C" fn dispatch(
        handler: *mut bindings::ib_event_handler,
        event: *mut bindings::ib_event,
    ) {
        // SAFETY: By this function's contract; unregistering waits for this call.
        let adapter = unsafe { &*container_of!(Opaque::cast_from(handler), Self, events) };
        // SAFETY: `event` is valid.
        let kind = unsafe { (*event).event };
        // SAFETY: `event` is valid, and this is called only for port events, which set the field.
        let port = || unsafe { (*event).element.port_num };
        let event = match kind {
            bindings::IB_EVENT_DEVICE_FATAL => Event::Fatal,
            bindings::IB_EVENT_PORT_ACTIVE => Event::PortUp(port()),
            bindings::IB_EVENT_PORT_ERR => Event::PortDown(port()),
            bindings::IB_EVENT_LID_CHANGE
            | bindings::IB_EVENT_PKEY_CHANGE
            | bindings::IB_EVENT_SM_CHANGE
            | bindings::IB_EVENT_CLIENT_REREGISTER
            | bindings::IB_EVENT_GID_CHANGE => Event::PortChanged(port()),
            _ => return,
        };
        for device in adapter.node.live_dependents::<DeviceInner>() {
            device.report(event);
        }
    }
}

impl Resource for Adapter {
    fn kind() -> Kind {
        kinds::ADAPTER
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn stop(&self) {
        if self.device.made().is_some() {
            // SAFETY: `create` registered the handler when it set `device`.
            unsafe { bindings::ib_unregister_event_handler(self.events.get()) };
        }
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_fmt(fmt!(" name={}", self.name()))
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let queues = self.leaked_queues.load(Relaxed);
        if queues != 0 {
            report("leaked_queues", queues);
            report("leaked_operations", self.leaked_operations.load(Relaxed));
        }
    }
}
