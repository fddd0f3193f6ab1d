// SPDX-License-Identifier: GPL-2.0

//! A ULP's registration with ibal.
//!
//! [`Client::open`] creates a [`Device`] for each adapter, and calls [`ClientOps::add`] for it.
//! Closing the client calls [`ClientOps::remove`], and then tears down everything below it. The
//! `ClientOps` is dropped before the close returns.

pub(crate) mod device;

use super::{
    adapter::{Adapter, Event},
    kinds,
    root::{root, ROOT},
};
use crate::{
    bindings,
    object::{Handle, Kind, Node, NodeBuilder, Object, Owner, Resource, Unsealed},
    sys::ModuleId,
};
use device::{Device, DeviceInner};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_spinlock_irq, Arc, SpinLockIrq,
    },
};

/// The callbacks of a [`Client`].
///
/// They may sleep, and may create and destroy objects.
///
/// `add` runs in the task that opens the client, and `remove` in the task that closes it or removes
/// the device. Either may run in one of ibal's shared threads instead; `event` always does. Calls
/// for different devices may overlap.
///
/// # Examples
///
/// Count the devices as they come and go:
///
/// ```
/// # let module = this_module();
/// use kernel::sync::atomic::{Atomic, Relaxed};
///
/// static DEVICES: Atomic<usize> = Atomic::new(0);
/// struct MyUlp;
///
/// impl ClientOps for MyUlp {
///     fn add(&self, _device: &Device) {
///         DEVICES.fetch_add(1, Relaxed);
///     }
///
///     fn remove(&self, _device: &Device) {
///         DEVICES.fetch_sub(1, Relaxed);
///     }
/// }
///
/// let client = Client::open(module, c"my_ulp", MyUlp)?;
/// assert_eq!(DEVICES.load(Relaxed), client.devices().count());
/// client.close();
/// assert_eq!(DEVICES.load(Relaxed), 0);
/// ```
pub trait ClientOps: Send + Sync + 'static {
    /// Called when a device is added, and for each existing device when the client is opened.
    fn add(&self, _device: &Device) {}

    /// Called for a device that was passed to `add`, when it is removed or the client is closed.
    ///
    /// The device's objects still work. Those that remain are torn down when this returns.
    fn remove(&self, _device: &Device) {}

    /// Reports an asynchronous event. It may overlap the device's `add`, but never its `remove`.
    fn event(&self, _device: &Device, _event: Event) {}
}

/// For a ULP that needs no callbacks.
impl ClientOps for () {}

#[pin_data]
pub(crate) struct ClientInner {
    node: Arc<Node>,
    /// ibal has opened it for a module, which has no handle: see [`ClientInner::of_module`].
    implicit: Atomic<bool>,
    #[pin]
    ops: SpinLockIrq<Option<Arc<dyn ClientOps>>>,
}

impl ClientInner {
    pub(crate) fn open(
        module: ModuleId,
        name: &CStr,
        ops: Arc<dyn ClientOps>,
    ) -> Result<Handle<Self>> {
        let owner = Owner::new(name, Some(module))?;
        // On failure this is the last reference, so that the ULP's destructor runs with no lock
        // held.
        let _ops = ops.clone();
        let init = |node| {
            try_pin_init!(Self {
                node,
                implicit: Atomic::new(false),
                ops <- new_spinlock_irq!(Some(ops)),
            })
        };
        let guard = ROOT.lock();
        let root = guard.as_ref().ok_or(ENODEV)?;
        let builder = NodeBuilder::under(root).owned_by(owner);
        let client = builder.create(init, |_| Ok(()))?;
        let created = root
            .live_dependents::<Adapter>()
            .filter(|adapter| !adapter.removing.load(Relaxed))
            .try_for_each(|adapter| DeviceInner::create(&client, &adapter));
        drop(guard);
        created.inspect_err(|_| client.node.destroy())?;
        for device in client.node.dependents_of::<DeviceInner>() {
            device.add();
        }
        Ok(client)
    }

    /// The client for the connections of `module`, which lasts until that is unloaded. Sleeps.
    ///
    /// Two first calls may each open one, which costs only its threads.
    pub(crate) fn of_module(module: ModuleId, name: &CStr) -> Result<Handle<Self>> {
        let is_its = |client: &Handle<Self>| {
            client.implicit.load(Relaxed) && client.node.owner().module() == Some(module)
        };
        if let Some(client) = root().ok_or(ENODEV)?.live_dependents().find(is_its) {
            return Ok(client);
        }
        let client = Self::open(module, name, Arc::new((), GFP_KERNEL)?)?;
        client.implicit.store(true, Relaxed);
        client.node.make_persistent();
        Ok(client)
    }

    /// Drop the result before the device that it is used for has stopped. Otherwise the ULP's
    /// destructor could run after the client is closed.
    fn ops(&self) -> Option<Arc<dyn ClientOps>> {
        self.ops.lock().clone()
    }

    pub(crate) fn device_for(&self, raw: *mut bindings::ib_device) -> Result<Handle<DeviceInner>> {
        self.node
            .live_dependents::<DeviceInner>()
            .find(|device| device.adapter.is(raw))
            .ok_or(ENODEV)
    }
}

impl Resource for ClientInner {
    fn kind() -> Kind {
        kinds::CLIENT
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn pre_remove(&self) {
        DeviceInner::remove_all(&self.node);
    }

    fn release(&self) {
        let ops = self.ops.lock().take();
        drop(ops);
    }
}

/// A ULP's registration with ibal, and the ancestor of all the objects that the ULP creates.
///
/// Dropping a client closes it in the background. Unloading the ULP's module waits for that, and
/// also closes any client that was leaked.
///
/// # Examples
///
/// `module` is the argument of the ULP's `Module::init`.
///
/// ```
/// # let module = this_module();
/// let client = Client::open(module, c"my_ulp", ())?;
/// let device = client.devices().next().ok_or(ENODEV)?;
/// let domain = Domain::new(&device)?;
///
/// // This releases the PD. The handles stay valid.
/// client.close();
/// assert!(!domain.is_live());
/// assert_eq!(Domain::new(&device).err(), Some(ENODEV));
/// ```
pub struct Client(pub(crate) Handle<ClientInner>);

impl Client {
    /// Opens a client, and calls `ops.add` for each device before it returns. Sleeps.
    ///
    /// `module` must hold the code of every callback that is given to the client or its objects.
    /// `name` is up to 63 letters, digits, `_`, `-`, `.` and `:`, or the call fails with
    /// `ENAMETOOLONG` or `EINVAL`.
    pub fn open(module: &'static ThisModule, name: &CStr, ops: impl ClientOps) -> Result<Self> {
        let ops = Arc::new(ops, GFP_KERNEL)?;
        ClientInner::open(ModuleId::of(module.as_ptr()), name, ops).map(Self)
    }

    /// The client's current devices, in no particular order.
    pub fn devices(&self) -> impl Iterator<Item = Device> + '_ {
        self.0.node.live_dependents().map(Device)
    }

    /// Looks up one of the client's live objects by the ID from [`Object::id`]. Any context.
    ///
    /// Fails with `ENOENT` if the ID is stale, is another client's, or is not that of a `T`.
    pub fn find<T: Object>(&self, id: u64) -> Result<T> {
        T::find(Unsealed(self.0.node.owner()), id)
    }

    /// Tears down all of the client's objects. No callback runs after this returns.
    ///
    /// Sleeps, and waits for callbacks. If called from one of them, it logs a warning and closes
    /// the client in the background, as a drop does.
    pub fn close(self) {
        let _ = self.0.node.destroy_checked();
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.0.node.destroy_async();
    }
}
