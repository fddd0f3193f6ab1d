// SPDX-License-Identifier: GPL-2.0

//! The tree object for an `ib_device`.
//!
//! There is one [`Adapter`] for each device, whatever the number of clients. It answers port
//! queries, receives asynchronous events, and is the parent of the objects that clients share.

use super::{
    kinds,
    limits::{Limits, Transport},
    quirks::DriverQuirks,
    IbPtr,
};
use crate::{
    bindings,
    object::{Handle, Kind, Node, NodeBuilder, Resource},
    sys::{Escaped, ReadOnce},
};
use core::ops::RangeInclusive;
use kernel::{
    container_of,
    error::{from_err_ptr, to_result},
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed, Release},
        new_mutex, Arc, Mutex,
    },
    types::Opaque,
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
    /// The device has failed as a whole. The client's queues on it end when the callback returns.
    Fatal,
}

/// What the layers above an adapter do about its events. Both may sleep.
pub(crate) struct EventOps {
    /// Called with the adapter for each event. It must not wait for a ULP.
    pub(super) dispatch: fn(&Adapter, Event),
    /// Called with the node of a client's device, once that client has heard of [`Event::Fatal`].
    pub(super) fail_device: fn(&Node),
}

/// A copy of a device's name. It is escaped when printed, since the administrator can choose it.
#[derive(Clone, Copy)]
pub(crate) struct DeviceName([u8; 64]);

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Escaped(self.0.split(|&byte| byte == 0).next().unwrap_or(&[])).fmt(f)
    }
}

/// # Invariants
///
/// `device` is a registered `ib_device` until the adapter is released. So it is valid while an
/// active reference is held on the adapter or on an object below it, and while such an object is
/// being stopped or released.
#[pin_data]
pub(crate) struct Adapter {
    node: Arc<Node>,
    device: IbPtr<bindings::ib_device>,
    ports: RangeInclusive<u32>,
    pub(crate) transport: Transport,
    pub(crate) limits: Limits,
    pub(super) event_ops: &'static EventOps,
    /// Set under the root's mutex when removal starts. New clients then skip the adapter.
    pub(super) removing: Atomic<bool>,
    /// Counts the events, for those who cache what a port reports.
    pub(super) events: Atomic<u64>,
    /// The QPs that the device failed to destroy, and the operations that were leaked with them.
    leaked_queues: Atomic<u64>,
    leaked_operations: Atomic<u64>,
    /// It has no lock, since `printk()` formats it with interrupts off even on `PREEMPT_RT`. A reader
    /// that races with a rename may get a mix of the two names.
    name: [ReadOnce<u8>; 64],
    #[pin]
    event_handler: Opaque<bindings::ib_event_handler>,
    /// Serialises [`Adapter::shared`].
    #[pin]
    shared_lock: Mutex<()>,
}

// SAFETY: Any thread may unregister `event_handler`, and the other fields are `Send`.
unsafe impl Send for Adapter {}
// SAFETY: Only the RDMA core accesses `event_handler`, under its own lock. The other fields are
// `Sync`.
unsafe impl Sync for Adapter {}

impl Adapter {
    /// # Safety
    ///
    /// `device` must stay registered until the adapter is released.
    pub(super) unsafe fn create(
        root: &Arc<Node>,
        device: *mut bindings::ib_device,
        event_ops: &'static EventOps,
    ) -> Result<Handle<Self>> {
        // SAFETY: `device` is registered.
        let ports = unsafe {
            bindings::ibal_helper_rdma_start_port(device)
                ..=bindings::ibal_helper_rdma_end_port(device)
        };
        // SAFETY: `device` is registered, and the port is its first.
        let iwarp = unsafe { bindings::ibal_helper_rdma_protocol_iwarp(device, *ports.start()) };
        let transport = match iwarp {
            true => Transport::Iwarp,
            false => Transport::InfiniBand,
        };
        // SAFETY: `device` is registered, so these fields no longer change.
        let (attrs, vectors) = unsafe { (&(*device).attrs, (*device).num_comp_vectors) };
        // SAFETY: `device` is registered.
        let quirks = unsafe { DriverQuirks::of(device) };
        let limits = Limits::new(attrs, &quirks, vectors.try_into()?, transport);
        let event_handler = bindings::ib_event_handler {
            device,
            handler: Some(Self::handle_event),
            ..pin_init::zeroed()
        };
        let init = |node| {
            try_pin_init!(Self {
                node,
                device: IbPtr::new(),
                ports, transport, limits, event_ops,
                removing: Atomic::new(false),
                events: Atomic::new(0),
                leaked_queues: Atomic::new(0),
                leaked_operations: Atomic::new(0),
                name: core::array::from_fn(|_| ReadOnce::new(0)),
                event_handler: Opaque::new(event_handler),
                shared_lock <- new_mutex!(()),
            })
        };
        NodeBuilder::under(root).create(init, |adapter| {
            adapter.device.set(device)?;
            adapter.refresh_name();
            // SAFETY: The handler is pinned and names a valid device. `stop` unregisters it.
            unsafe { bindings::ib_register_event_handler(adapter.event_handler.get()) };
            Ok(())
        })
    }

    /// The `ib_device`, which is valid until the adapter is released.
    #[inline]
    pub(crate) fn as_raw(&self) -> *mut bindings::ib_device {
        self.device.get()
    }

    pub(crate) fn is(&self, device: *mut bindings::ib_device) -> bool {
        self.as_raw() == device
    }

    pub(crate) fn name(&self) -> DeviceName {
        DeviceName(self.name.each_ref().map(ReadOnce::get))
    }

    pub(crate) fn ports(&self) -> RangeInclusive<u32> {
        self.ports.clone()
    }

    /// Fails with `ENODEV`.
    pub(crate) fn quirks(&self) -> Result<DriverQuirks> {
        let (_guard, device) = (self.node.enter()?, self.as_raw());
        // SAFETY: The device is valid while the active reference is held.
        Ok(unsafe { DriverQuirks::of(device) })
    }

    pub(crate) fn is_iwarp(&self) -> bool {
        self.transport == Transport::Iwarp
    }

    pub(crate) fn check_port(&self, port: u32) -> Result {
        if !self.ports.contains(&port) {
            return Err(EINVAL);
        }
        Ok(())
    }

    /// Sleeps.
    pub(crate) fn query_port(&self, port: u32) -> Result<bindings::ib_port_attr> {
        let _guard = self.node().enter()?;
        let mut attr = pin_init::zeroed();
        // SAFETY: The device is valid while the active reference is held. The core checks `port`.
        to_result(unsafe { bindings::ib_query_port(self.as_raw(), port, &mut attr) })?;
        Ok(attr)
    }

    /// Calls `read` with an entry of a port's GID table, which is valid for that call.
    pub(super) fn with_gid_entry<T>(
        &self,
        port: u32,
        index: u8,
        read: impl FnOnce(*const bindings::ib_gid_attr) -> Result<T>,
    ) -> Result<T> {
        let _guard = self.node().enter()?;
        // SAFETY: The device is valid while the active reference is held. The core checks `port`
        // and `index`.
        let entry = unsafe { bindings::rdma_get_gid_attr(self.as_raw(), port, index.into()) };
        let value = read(from_err_ptr(entry.cast_mut())?);
        // SAFETY: `entry` is the reference that `rdma_get_gid_attr` returned, and is not used
        // again.
        unsafe { bindings::rdma_put_gid_attr(entry) };
        value
    }

    /// Whether `port` has any of the `RDMA_CORE_CAP_*` in `caps`. Fails with `EINVAL` or `ENODEV`.
    pub(super) fn port_has(&self, port: u32, caps: u32) -> Result<bool> {
        self.check_port(port)?;
        let _guard = self.node().enter()?;
        // SAFETY: The device is valid while the active reference is held, and `port` was checked.
        Ok(unsafe { bindings::ibal_helper_port_caps(self.as_raw(), port) } & caps != 0)
    }

    pub(super) fn is_roce(&self, port: u32) -> Result<bool> {
        use bindings::{RDMA_CORE_CAP_PROT_ROCE, RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP};
        self.port_has(
            port,
            RDMA_CORE_CAP_PROT_ROCE | RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP,
        )
    }

    /// Whether every path from `port` needs a GID: on RoCE, and on some virtual functions.
    pub(crate) fn needs_grh(&self, port: u32) -> Result<bool> {
        Ok(self.is_roce(port)? || self.port_has(port, bindings::RDMA_CORE_CAP_IB_GRH_REQUIRED)?)
    }

    pub(super) fn count_leaked_queue(&self, operations: u64) {
        self.leaked_operations.add(operations, Relaxed);
        self.leaked_queues.add(1, Relaxed);
    }

    pub(super) fn refresh_name(&self) {
        if let Ok(_guard) = self.node.enter() {
            // SAFETY: The device is valid while the active reference is held. This runs in the
            // `add` and `rename` callbacks, during which the core does not change the name.
            let name = unsafe { (*self.as_raw()).name };
            self.name
                .iter()
                .zip(name)
                .for_each(|(to, byte)| to.set(byte));
        }
    }

    /// Returns the `T` directly below `parent` that belongs to ibal rather than to a client, or
    /// calls `create` if there is none. The object lives for as long as somebody holds it.
    ///
    /// `create` runs under a mutex, and must not call this function.
    pub(crate) fn shared<T: Resource>(
        &self,
        parent: &Node,
        create: impl FnOnce() -> Result<Handle<T>>,
    ) -> Result<Handle<T>> {
        let _guard = self.shared_lock.lock();
        let is_ibal = |found: &Handle<T>| Arc::ptr_eq(found.node().owner(), self.node.owner());
        parent
            .live_dependents()
            .find(is_ibal)
            .map_or_else(create, Ok)
    }

    /// # Safety
    ///
    /// `handler` must be the registered `event_handler` of an `Adapter`, and `event` must be valid.
    unsafe extern "C" fn handle_event(
        handler: *mut bindings::ib_event_handler,
        event: *mut bindings::ib_event,
    ) {
        // SAFETY: `handler` is embedded in an adapter, whose `stop` waits for this call when it
        // unregisters the handler.
        let adapter = unsafe { &*container_of!(Opaque::cast_from(handler), Self, event_handler) };
        // SAFETY: The core keeps `event` valid during the call.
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
            // A change of speed, which ibal does not report. QPs and CQs have their own handlers.
            _ => return,
        };
        adapter.events.fetch_add(1, Release);
        (adapter.event_ops.dispatch)(adapter, event);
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
        if self.device.try_get().is_some() {
            // SAFETY: `create` registered the handler when it set `device`.
            unsafe { bindings::ib_unregister_event_handler(self.event_handler.get()) };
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
