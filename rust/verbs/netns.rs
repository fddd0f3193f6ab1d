// SPDX-License-Identifier: GPL-2.0

//! Network namespaces, in which `rdma_cm` looks up addresses and ports.

use crate::bindings;
use kernel::prelude::*;

/// A reference to a network namespace, for [`CmBuilder::net`](crate::CmBuilder::net).
///
/// It keeps the namespace alive, as does each listener and [`CmId`](crate::CmId) in it.
///
/// # Examples
///
/// Serve the container of the task that starts the service:
///
/// ```
/// # let (client, address) = (&rig.client, unused_address(rig)?);
/// let net = NetNamespace::current()?;
/// let listener = CmId::builder(client).net(&net).listen(address, |_| Ok(()))?;
/// assert_eq!(listener.local_addr(), address);
/// ```
// INVARIANT: The pointer is a valid `struct net`, on which this holds a reference.
pub struct NetNamespace(*mut bindings::net);

// SAFETY: Any thread may drop a reference to a namespace.
unsafe impl Send for NetNamespace {}
// SAFETY: A shared `NetNamespace` only changes the atomic reference count.
unsafe impl Sync for NetNamespace {}

impl NetNamespace {
    /// The namespace of the calling task. Fails with `ESRCH` if that is exiting, and has none.
    pub fn current() -> Result<Self> {
        // SAFETY: A task may read its own namespaces without a lock.
        let net = unsafe { bindings::ibal_helper_current_net() };
        if net.is_null() {
            return Err(ESRCH);
        }
        // SAFETY: The task holds a reference on `net`, which only the task itself can drop.
        Ok(unsafe { Self::get(net) })
    }

    pub(super) fn initial() -> Self {
        // SAFETY: `init_net` never loses its first reference.
        unsafe { Self::get(&raw mut bindings::init_net) }
    }

    /// # Safety
    ///
    /// `net` must have a reference for the duration of the call.
    unsafe fn get(net: *mut bindings::net) -> Self {
        // SAFETY: The reference count of `net` is not zero.
        unsafe { bindings::ibal_helper_get_net(net) };
        Self(net)
    }

    pub(super) fn as_raw(&self) -> *mut bindings::net {
        self.0
    }
}

impl Clone for NetNamespace {
    fn clone(&self) -> Self {
        // SAFETY: `self` holds a reference.
        unsafe { Self::get(self.0) }
    }
}

impl Drop for NetNamespace {
    fn drop(&mut self) {
        // SAFETY: `self` holds the reference that this drops.
        unsafe { bindings::ibal_helper_put_net(self.0) };
    }
}
