// SPDX-License-Identifier: GPL-2.0

//! The C calls for domains and lent queues, which `ibal_core.h` declares.

use super::{borrow, check_prototypes, errno, export, is_pointer};
use crate::{
    bindings,
    object::Resource,
    verbs::{DeviceInner, DomainInner, QueueInner},
};
use kernel::prelude::*;

check_prototypes!(
    ibal_domain_create,
    ibal_domain_shared,
    ibal_domain_lend,
    ibal_queue_lend,
    ibal_queue_enter,
    ibal_queue_leave,
);

#[no_mangle]
unsafe extern "C" fn ibal_domain_create(
    device: *mut bindings::ibal_device,
) -> *mut bindings::ibal_domain {
    // SAFETY: The caller holds `device` during the call.
    export(|| DomainInner::own(&*unsafe { borrow::<DeviceInner, _>(device) }?))
}

#[no_mangle]
unsafe extern "C" fn ibal_domain_shared(
    device: *mut bindings::ibal_device,
) -> *mut bindings::ibal_domain {
    // SAFETY: The caller holds `device` during the call.
    export(|| DomainInner::alias(&*unsafe { borrow::<DeviceInner, _>(device) }?))
}

#[no_mangle]
unsafe extern "C" fn ibal_domain_lend(
    device: *mut bindings::ibal_device,
    pd: *mut bindings::ib_pd,
) -> *mut bindings::ibal_domain {
    export(|| {
        // SAFETY: The caller holds `device` during the call.
        let device = unsafe { borrow::<DeviceInner, _>(device) }?;
        if !is_pointer(pd) {
            return Err(EINVAL);
        }
        // SAFETY: `pd` is not null or an error pointer, and the ULP keeps it valid until the domain
        // is released.
        unsafe { DomainInner::lent(&device, pd) }
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_queue_lend(
    domain: *mut bindings::ibal_domain,
    attr: *const bindings::ibal_queue_attr,
) -> *mut bindings::ibal_queue {
    export(|| {
        // SAFETY: The caller holds `domain` during the call, and `attr` is null or valid.
        let (domain, attr) = unsafe { (borrow::<DomainInner, _>(domain)?, attr.as_ref()) };
        let attr = attr.filter(|attr| is_pointer(attr.qp)).ok_or(EINVAL)?;
        if attr.flags & !bindings::IBAL_QUEUE_IN_ORDER != 0 {
            return Err(EINVAL);
        }
        // SAFETY: `attr.qp` is not null or an error pointer. `ibal_queue_attr` requires the ULP to
        // keep it valid, to provide a `stop` or allow `ib_drain_qp`, and to honour `flags`.
        unsafe { QueueInner::lend(domain.arc(), attr) }
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_queue_enter(queue: *mut bindings::ibal_queue) -> c_int {
    errno(|| {
        // SAFETY: The caller holds `queue` during the call.
        let queue = unsafe { borrow::<QueueInner, _>(queue) }?;
        queue.node().enter()?.detach();
        queue.node().set_entered(true);
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_queue_leave(queue: *mut bindings::ibal_queue) {
    // SAFETY: The caller holds `queue` during the call.
    if let Ok(queue) = unsafe { borrow::<QueueInner, _>(queue) } {
        queue.node().set_entered(false);
        // SAFETY: The caller's matching `ibal_queue_enter` detached one active reference.
        drop(unsafe { queue.node().active().reattach() });
    }
}
