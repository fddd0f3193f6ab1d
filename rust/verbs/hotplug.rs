// SPDX-License-Identifier: GPL-2.0

//! ibal's `ib_client`, which adds and removes adapters, and its module notifier, which closes the
//! clients that an unloading ULP left open.
//!
//! [`Hotplug::register`] is the entry point, called at module load.

use super::{
    adapter::Adapter,
    client::ClientInner,
    device::DeviceInner,
    device_events::EVENT_OPS,
    restrack::KernName,
    root::{root, RootOwner, ROOT},
};
use crate::{
    bindings,
    object::{Node, Resource},
    sys::{with_watchdog, Chain, ModuleId, Notifier, OnUnload, TIMEOUTS},
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
    types::Opaque,
};

/// ibal's registration with the RDMA core. The fields are dropped in declaration order.
#[pin_data(PinnedDrop)]
pub(crate) struct Hotplug {
    #[pin]
    client: Opaque<bindings::ib_client>,
    #[pin]
    _unload_notifier: Notifier<OnUnload>,
    _root: RootOwner,
    _name: KernName,
}

// SAFETY: Any thread may unregister an `ib_client`.
unsafe impl Send for Hotplug {}
// SAFETY: No method on `&self` touches `client`.
unsafe impl Sync for Hotplug {}

impl Hotplug {
    /// # Safety
    ///
    /// The initialiser must run only once, before any client is opened.
    pub(crate) unsafe fn register() -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            _name: KernName::new()?,
            // SAFETY: This initialiser runs once, before any client or adapter can use `ROOT`.
            _root: unsafe { RootOwner::new() }?,
            _unload_notifier <- Notifier::register(Chain::Module, OnUnload(close_clients_of)),
            client <- Opaque::try_ffi_init(|slot: *mut bindings::ib_client| {
                let client = bindings::ib_client {
                    name: c"ibal".as_char_ptr(),
                    add: Some(add_device),
                    remove: Some(remove_device),
                    rename: Some(rename_device),
                    ..pin_init::zeroed()
                };
                // SAFETY: `slot` is valid for writes.
                unsafe { slot.write(client) };
                // SAFETY: The client is pinned, and `drop` unregisters it.
                to_result(unsafe { bindings::ib_register_client(slot) })
            }),
        })
    }

    pub(crate) fn root(&self) -> Result<Arc<Node>> {
        root().ok_or(ENODEV)
    }
}

#[pinned_drop]
impl PinnedDrop for Hotplug {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: `register` registered the client, or else `self` would not exist.
        unsafe { bindings::ib_unregister_client(self.client.get()) };
    }
}

/// # Safety
///
/// `device` must stay registered until [`remove_device`] has returned for it.
unsafe fn add_adapter(device: *mut bindings::ib_device) -> Result {
    let guard = ROOT.lock();
    let root = guard.as_ref().ok_or(ENODEV)?;
    // SAFETY: `device` stays registered until `remove_device` has destroyed the adapter.
    let adapter = unsafe { Adapter::create(root, device, &EVENT_OPS) }?;
    adapter.node().make_persistent();
    for client in root.live_dependents::<ClientInner>() {
        // A failure for one client does not keep the device from the others.
        if let Err(error) = DeviceInner::create(&client, &adapter) {
            let client = &**client.node();
            pr_warn!("{} cannot use {}: {:?}\n", client, adapter.name(), error);
        }
    }
    drop(guard);
    DeviceInner::add_all(adapter.node());
    Ok(())
}

fn close_clients_of(module: ModuleId) {
    let Some(root) = root() else { return };
    let clients = || {
        root.dependents()
            .filter(|node| node.owner().module() == Some(module))
    };
    if clients().next().is_some() {
        let close = || clients().for_each(|client| client.destroy());
        // If one client stalls, the others are closed in the background.
        let stalled = || clients().for_each(|client| client.destroy_async());
        with_watchdog(TIMEOUTS.stall.msecs(), &stalled, close);
    }
}

fn adapter_of(device: *mut bindings::ib_device) -> Option<Arc<Adapter>> {
    root()?
        .dependents_of::<Adapter>()
        .find(|adapter| adapter.is(device))
}

/// # Safety
///
/// Must be called only by the RDMA core, as `ib_client::add`.
unsafe extern "C" fn add_device(device: *mut bindings::ib_device) -> c_int {
    // SAFETY: After a successful `add`, the core calls `remove` before it unregisters `device`.
    unsafe { add_adapter(device) }
        .inspect_err(|error| pr_warn!("cannot take on an RDMA device: {:?}\n", error))
        .map_or_else(Error::to_errno, |()| 0)
}

extern "C" fn remove_device(device: *mut bindings::ib_device, _data: *mut c_void) {
    let Some(adapter) = adapter_of(device) else {
        return;
    };
    let guard = ROOT.lock();
    adapter.removing.store(true, Relaxed);
    drop(guard);
    // Call each client's `remove` first, while the adapter and the objects on it still work.
    let node = adapter.node();
    node.with_stuck_watchdog(|| DeviceInner::remove_all(node));
    node.destroy();
}

extern "C" fn rename_device(device: *mut bindings::ib_device, _data: *mut c_void) {
    if let Some(adapter) = adapter_of(device) {
        adapter.refresh_name();
    }
}
