// SPDX-License-Identifier: GPL-2.0

//! A ULP's registration with ibal.

use super::{
    device::{Device, DeviceInner, Event},
    hotplug, kinds,
};
use crate::{
    bindings,
    object::{Handle, Kind, Node, NodeBuilder, Object, Owner, Resource, Unsealed},
    sys::module::ModuleId,
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

/// What a [`Client`] is told.
///
/// The callbacks may sleep, and may make and destroy objects.
///
/// `add` runs in the task that opens the client, and `remove` in the task that closes it or removes
/// the device. Either may run in a shared thread of ibal's instead, as `event` always does. Calls
/// for different devices may overlap.
pub trait ClientOps: Send + Sync + 'static {
    /// A device is there: it has just arrived, or the client is just being opened.
    fn add(&self, _device: &Device) {}

    /// A device that `add` announced is being removed, or the client closed. Its objects still
    /// work, and whatever remains of them is torn down when this returns.
    fn remove(&self, _device: &Device) {}

    /// Something happened to a device. This may overlap the device's `add`, but never its `remove`.
    fn event(&self, _device: &Device, _event: Event) {}
}

/// For a ULP that needs no callbacks.
impl ClientOps for () {}

#[pin_data]
pub(crate) struct ClientInner {
    node: Arc<Node>,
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
        // After a failure this reference is the last, so that the ULP's destructor runs under no lock.
        let _ops = ops.clone();
        let init = |node| try_pin_init!(Self { node, ops <- new_spinlock_irq!(Some(ops)) });
        hotplug::add_client(|root| {
            NodeBuilder::under(root)
                .owned_by(owner)
                .create(init, |_| Ok(()))
        })
    }

    /// The result must be dropped before the device that it is called for has stopped, so that
    /// the ULP's destructor cannot run after the close.
    pub(super) fn ops(&self) -> Option<Arc<dyn ClientOps>> {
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
        DeviceInner::withdraw_all(&self.node);
    }

    fn release(&self) {
        let ops = self.ops.lock().take();
        drop(ops);
    }
}

/// A ULP's registration with ibal, and the top of all that it makes.
///
/// Dropping a client closes it in the background. Its module's unloading waits for that, and
/// closes a client that was leaked.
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

    /// The devices that are there now, in no promised order.
    pub fn devices(&self) -> impl Iterator<Item = Device> + '_ {
        self.0.node.live_dependents().map(Device)
    }

    /// The live object that this client gave `id` with [`Object::id`]. Any context.
    ///
    /// Fails with `ENOENT` if the ID is stale, is another client's, or is not that of a `T`.
    pub fn find<T: Object>(&self, id: u64) -> Result<T> {
        T::find(Unsealed(self.0.node.owner()), id)
    }

    /// Releases all that the client made. No callback runs after this returns.
    ///
    /// Sleeps, and waits for callbacks. From one of those it logs the mistake, and does what a drop
    /// does.
    pub fn close(self) {
        let _ = self.0.node.destroy_checked();
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.0.node.destroy_async();
    }
}
