// SPDX-License-Identifier: GPL-2.0

//! The root of the tree, and the `ib_client` that pairs every client with every adapter.
//!
//! `ROOT` is held while an adapter or a client is added and paired, so that each pair is made once.
//! No ULP callback runs under it.

use super::{adapter::Adapter, client::ClientInner, device::DeviceInner, kinds, label::Label};
use crate::{
    bindings,
    object::{Handle, Kind, Node, NodeBuilder, Owner, Resource},
    sys::{
        module::{ModuleId, UnloadNotifier},
        timeout::TIMEOUTS,
        watchdog::with_watchdog,
    },
};
use kernel::{
    error::{from_result, to_result},
    prelude::*,
    sync::{global_lock, Arc},
    types::Opaque,
};

const NAME: &CStr = c"ibal";

global_lock! {
    // SAFETY: `Tree::new` initialises it before any other use.
    unsafe(uninit) static ROOT: Mutex<Option<Arc<Node>>> = None;
}

struct Root(Arc<Node>);

impl Resource for Root {
    fn kind() -> Kind {
        kinds::ROOT
    }

    fn node(&self) -> &Arc<Node> {
        &self.0
    }
}

/// Owns the root, and publishes it in `ROOT`.
struct Tree(Handle<Root>);

impl Tree {
    /// # Safety
    ///
    /// Called once, before anything else uses `ROOT`.
    unsafe fn new() -> Result<Self> {
        // SAFETY: By this function's contract.
        unsafe { ROOT.init() };
        let place = NodeBuilder::root(Owner::new(NAME, None)?);
        let root = place.create(|node| Ok(Root(node)), |_| Ok(()))?;
        *ROOT.lock() = Some(root.0.clone());
        Ok(Self(root))
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        *ROOT.lock() = None;
        self.0.node().destroy();
    }
}

/// ibal's registration with the RDMA core. The fields drop in this order.
#[pin_data(PinnedDrop)]
pub(crate) struct Hotplug {
    #[pin]
    client: Opaque<bindings::ib_client>,
    #[pin]
    _unloads: UnloadNotifier,
    tree: Tree,
    _label: Label,
}

// SAFETY: Any thread may unregister an `ib_client`.
unsafe impl Send for Hotplug {}
// SAFETY: No method on `&self` touches `client`.
unsafe impl Sync for Hotplug {}

impl Hotplug {
    /// # Safety
    ///
    /// The initialiser runs once in the module's life, before any client is opened.
    pub(crate) unsafe fn register() -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            _label: Label::new()?,
            // SAFETY: By this function's contract.
            tree: unsafe { Tree::new() }?,
            _unloads <- UnloadNotifier::register(close_clients_of),
            client <- Opaque::try_ffi_init(|slot: *mut bindings::ib_client| {
                let client = bindings::ib_client {
                    name: NAME.as_char_ptr(),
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
        Ok(self.tree.0.node().clone())
    }
}

#[pinned_drop]
impl PinnedDrop for Hotplug {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The client is registered.
        unsafe { bindings::ib_unregister_client(self.client.get()) };
    }
}

/// Makes a client under the root with `create`, and gives it a device for each adapter.
pub(super) fn add_client(
    create: impl FnOnce(&Arc<Node>) -> Result<Handle<ClientInner>>,
) -> Result<Handle<ClientInner>> {
    let guard = ROOT.lock();
    let root = guard.as_ref().ok_or(ENODEV)?;
    let client = create(root)?;
    let paired = root
        .live_dependents::<Adapter>()
        .filter(|adapter| !adapter.leaving.get())
        .try_for_each(|adapter| DeviceInner::pair(&client, &adapter));
    drop(guard);
    paired.inspect_err(|_| client.node().destroy())?;
    DeviceInner::announce_each(client.node());
    Ok(client)
}

fn add_adapter(create: impl FnOnce(&Arc<Node>) -> Result<Handle<Adapter>>) -> Result {
    let guard = ROOT.lock();
    let root = guard.as_ref().ok_or(ENODEV)?;
    let adapter = create(root)?;
    adapter.node().keep();
    for client in root.live_dependents::<ClientInner>() {
        // One client's loss is no reason to deny the device to the others.
        if let Err(error) = DeviceInner::pair(&client, &adapter) {
            pr_warn!(
                "{} cannot use {}: {:?}\n",
                &**client.node(),
                adapter.name(),
                error
            );
        }
    }
    drop(guard);
    DeviceInner::announce_to_all(adapter.node());
    Ok(())
}

/// The root of the tree, while the module is loaded. Sleeps.
pub(crate) fn root() -> Option<Arc<Node>> {
    ROOT.lock().clone()
}

fn close_clients_of(module: ModuleId) {
    let Some(root) = root() else { return };
    let clients = || {
        root.dependents()
            .filter(|node| node.owner().module() == Some(module))
    };
    if clients().next().is_some() {
        with_watchdog(
            TIMEOUTS.stall.msecs(),
            &|| clients().for_each(|client| client.destroy_async()),
            || clients().for_each(|client| client.destroy()),
        );
    }
}

fn adapter_of(device: *mut bindings::ib_device) -> Option<Arc<Adapter>> {
    root()?
        .dependents_of::<Adapter>()
        .find(|adapter| adapter.is(device))
}

/// # Safety
///
/// The RDMA core calls this as `ib_client::add`.
unsafe extern "C" fn add_device(device: *mut bindings::ib_device) -> c_int {
    from_result(|| {
        // SAFETY: The core keeps `device` valid until `remove_device` has destroyed the adapter.
        add_adapter(|root| unsafe { Adapter::create(root, device) })
            .inspect_err(|error| pr_warn!("cannot take on an RDMA device: {:?}\n", error))?;
        Ok(0)
    })
}

extern "C" fn remove_device(device: *mut bindings::ib_device, _data: *mut c_void) {
    let Some(adapter) = adapter_of(device) else {
        return;
    };
    let pairing = ROOT.lock();
    adapter.leaving.set(true);
    drop(pairing);
    // The clients' objects need a live adapter, and must work until each client has been told.
    let node = adapter.node();
    node.watched(|| DeviceInner::withdraw_all(node));
    node.destroy();
}

extern "C" fn rename_device(device: *mut bindings::ib_device, _data: *mut c_void) {
    if let Some(adapter) = adapter_of(device) {
        adapter.refresh_name();
    }
}
