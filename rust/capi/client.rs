// SPDX-License-Identifier: GPL-2.0

//! Clients and devices.

use super::{borrow, check_prototypes, export, is_pointer};
use crate::{
    bindings,
    object::Resource,
    sys::module::ModuleId,
    verbs::{
        client::{ClientInner, ClientOps},
        device::{Device, Event},
    },
};
use core::mem::ManuallyDrop;
use kernel::{prelude::*, sync::Arc};

check_prototypes!(ibal_client_open_for, ibal_client_close, ibal_device_get);

/// # Invariants
///
/// Any thread may call the callbacks with `context`, until the client is closed.
struct Callbacks(bindings::ibal_client_attr);

// SAFETY: By the invariant.
unsafe impl Send for Callbacks {}
// SAFETY: By the invariant.
unsafe impl Sync for Callbacks {}

fn lend(device: &Device) -> (*mut bindings::ibal_device, *mut bindings::ib_device) {
    (
        device.0.as_raw().cast_mut().cast(),
        device.0.adapter.as_raw(),
    )
}

impl ClientOps for Callbacks {
    fn add(&self, device: &Device) {
        if let Some(add) = self.0.add {
            let (handle, raw) = lend(device);
            // SAFETY: By the invariant. The device's teardown waits for this call.
            unsafe { add(self.0.context, handle, raw) };
        }
    }

    fn remove(&self, device: &Device) {
        if let Some(remove) = self.0.remove {
            let (handle, raw) = lend(device);
            // SAFETY: By the invariant. The device's teardown waits for this call.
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
        if let Some(report) = self.0.event {
            // SAFETY: By the invariant. The device's teardown waits for this call.
            unsafe { report(self.0.context, lend(device).0, event, port) };
        }
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_client_open_for(
    module: *mut bindings::module,
    attr: *const bindings::ibal_client_attr,
) -> *mut bindings::ibal_client {
    export(|| {
        // SAFETY: The caller passes null or valid attributes.
        let attr = *unsafe { attr.as_ref() }
            .filter(|attr| !attr.name.is_null())
            .ok_or(EINVAL)?;
        // SAFETY: The name is a C string, valid for the call.
        let name = unsafe { CStr::from_char_ptr(attr.name) };
        // INVARIANT: The header asks this of the callbacks.
        let ops = Arc::new(Callbacks(attr), GFP_KERNEL)?;
        ClientInner::open(ModuleId::of(module), name, ops)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_client_close(client: *mut bindings::ibal_client) {
    if !is_pointer(client) {
        return;
    }
    // SAFETY: The caller passes a handle, and gives it up.
    if let Ok(client) = unsafe { borrow::<ClientInner, _>(client) } {
        // A deadlock is logged, and the closing then goes on in the background.
        let _ = ManuallyDrop::into_inner(client).node().destroy_checked();
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_device_get(
    client: *mut bindings::ibal_client,
    device: *mut bindings::ib_device,
) -> *mut bindings::ibal_device {
    export(|| {
        // SAFETY: The caller passes a handle.
        let client = unsafe { borrow::<ClientInner, _>(client) }?;
        if !is_pointer(device) {
            return Err(EINVAL);
        }
        client.device_for(device)
    })
}
