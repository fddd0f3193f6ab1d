// SPDX-License-Identifier: GPL-2.0

//! The C calls for clients and devices, which `ibal_core.h` declares.

use super::{borrow, check_prototypes, export, is_pointer};
use crate::{
    bindings,
    object::Resource,
    sys::ModuleId,
    verbs::{ClientInner, ClientOps, Device, Event},
};
use core::mem::ManuallyDrop;
use kernel::{prelude::*, sync::Arc};

check_prototypes!(ibal_client_open_for, ibal_client_close, ibal_device_get);

/// The [`ClientOps`] of a C ULP.
///
/// # Invariants
///
/// Any thread may call the callbacks with `context`, until the client is closed.
struct CClientOps(bindings::ibal_client_attr);

// SAFETY: `context` is only passed to the callbacks, which any thread may call. `name` is not used
// after the open.
unsafe impl Send for CClientOps {}
// SAFETY: The attributes never change, and the ULP allows its callbacks to run concurrently.
unsafe impl Sync for CClientOps {}

fn to_c(device: &Device) -> (*mut bindings::ibal_device, *mut bindings::ib_device) {
    (
        device.0.as_raw().cast_mut().cast(),
        device.0.adapter.as_raw(),
    )
}

impl ClientOps for CClientOps {
    fn add(&self, device: &Device) {
        if let Some(add) = self.0.add {
            let (handle, raw) = to_c(device);
            // SAFETY: The ULP allows the call until its client is closed. That waits for this call,
            // as does the device's teardown, so the device stays valid.
            unsafe { add(self.0.context, handle, raw) };
        }
    }

    fn remove(&self, device: &Device) {
        if let Some(remove) = self.0.remove {
            let (handle, raw) = to_c(device);
            // SAFETY: The ULP allows the call until its client is closed. That waits for this call,
            // as does the device's teardown, so the device stays valid.
            unsafe { remove(self.0.context, handle, raw) };
        }
    }

    fn event(&self, device: &Device, event: Event) {
        let (event, port) = match event {
            Event::PortUp(port) => (bindings::IBAL_EVENT_PORT_UP, port),
            Event::PortDown(port) => (bindings::IBAL_EVENT_PORT_DOWN, port),
            Event::PortChanged(port) => (bindings::IBAL_EVENT_PORT_CHANGED, port),
            Event::Fatal => (bindings::IBAL_EVENT_FATAL, 0),
        };
        if let Some(callback) = self.0.event {
            // SAFETY: The ULP allows the call until its client is closed. That waits for this call,
            // as does the device's teardown, so the device stays valid.
            unsafe { callback(self.0.context, to_c(device).0, event, port) };
        }
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_client_open_for(
    module: *mut bindings::module,
    attr: *const bindings::ibal_client_attr,
) -> *mut bindings::ibal_client {
    export(|| {
        // SAFETY: `attr` is null, or valid during the call.
        let attr = *unsafe { attr.as_ref() }
            .filter(|attr| !attr.name.is_null())
            .ok_or(EINVAL)?;
        // SAFETY: `name` is not null, so it is a C string that is valid during the call.
        let name = unsafe { CStr::from_char_ptr(attr.name) };
        // INVARIANT: `ibal_client_attr` requires callbacks that any thread may call.
        let ops = Arc::new(CClientOps(attr), GFP_KERNEL)?;
        ClientInner::open(ModuleId::of(module), name, ops)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_client_close(client: *mut bindings::ibal_client) {
    if !is_pointer(client) {
        return;
    }
    // SAFETY: The caller owns the handle `client`, and gives it up.
    if let Ok(client) = unsafe { borrow::<ClientInner, _>(client) } {
        // On `EDEADLK`, which is logged, the close continues in the background.
        let _ = ManuallyDrop::into_inner(client).node().destroy_checked();
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_device_get(
    client: *mut bindings::ibal_client,
    device: *mut bindings::ib_device,
) -> *mut bindings::ibal_device {
    export(|| {
        // SAFETY: The caller holds `client` during the call.
        let client = unsafe { borrow::<ClientInner, _>(client) }?;
        if !is_pointer(device) {
            return Err(EINVAL);
        }
        client.device_for(device)
    })
}
