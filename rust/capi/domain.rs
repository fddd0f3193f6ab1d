// SPDX-License-Identifier: GPL-2.0

//! Domains, and the queues that are lent within them.

use super::{borrow, check_prototypes, errno, export, is_pointer};
use crate::{
    bindings,
    object::Resource,
    verbs::{
        device::DeviceInner,
        domain::DomainInner,
        queue::{QueueInner, UlpQp},
    },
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
    // SAFETY: The caller passes a handle.
    export(|| DomainInner::own(&*unsafe { borrow::<DeviceInner, _>(device) }?))
}

#[no_mangle]
unsafe extern "C" fn ibal_domain_shared(
    device: *mut bindings::ibal_device,
) -> *mut bindings::ibal_domain {
    // SAFETY: The caller passes a handle.
    export(|| DomainInner::alias(&*unsafe { borrow::<DeviceInner, _>(device) }?))
}

#[no_mangle]
unsafe extern "C" fn ibal_domain_lend(
    device: *mut bindings::ibal_device,
    pd: *mut bindings::ib_pd,
) -> *mut bindings::ibal_domain {
    export(|| {
        // SAFETY: The caller passes a handle.
        let device = unsafe { borrow::<DeviceInner, _>(device) }?;
        if !is_pointer(pd) {
            return Err(EINVAL);
        }
        // SAFETY: The caller keeps the PD until the loan has ended.
        unsafe { DomainInner::lent(&device, pd) }
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_queue_lend(
    domain: *mut bindings::ibal_domain,
    attr: *const bindings::ibal_queue_attr,
) -> *mut bindings::ibal_queue {
    export(|| {
        // SAFETY: The caller passes a handle, and null or valid attributes.
        let (domain, attr) = unsafe { (borrow::<DomainInner, _>(domain)?, attr.as_ref()) };
        let attr = attr.filter(|attr| is_pointer(attr.qp)).ok_or(EINVAL)?;
        if attr.flags & !bindings::IBAL_QUEUE_IN_ORDER != 0 {
            return Err(EINVAL);
        }
        let in_order = attr.flags & bindings::IBAL_QUEUE_IN_ORDER != 0;
        // SAFETY: The header asks the same of the caller.
        unsafe { UlpQp::create(domain.arc(), attr.qp, attr.stop, attr.context, in_order) }
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_queue_enter(queue: *mut bindings::ibal_queue) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a handle.
        let queue = unsafe { borrow::<QueueInner, _>(queue) }?;
        queue.node().enter()?.detach();
        queue.node().set_entered(true);
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_queue_leave(queue: *mut bindings::ibal_queue) {
    // SAFETY: The caller passes a handle.
    if let Ok(queue) = unsafe { borrow::<QueueInner, _>(queue) } {
        queue.node().set_entered(false);
        // SAFETY: The caller pairs this with a successful `ibal_queue_enter`.
        drop(unsafe { queue.node().active().reattach() });
    }
}
