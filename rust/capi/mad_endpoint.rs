// SPDX-License-Identifier: GPL-2.0

//! MAD endpoints, and the addresses that they send along.

use super::{
    borrow, check_prototypes, errno, export,
    mad::{element, give, take_to_send},
};
use crate::{
    bindings::{self, ibal_address, ibal_mad, ibal_mad_endpoint},
    mad::{
        element::Mad,
        endpoint::{EndpointInner, MadEndpoint, Receiver, Settings},
        key::PoolKeyInner,
    },
    verbs::{
        address::{Address, AddressInner},
        domain::DomainInner,
    },
};
use core::mem::ManuallyDrop;
use kernel::{prelude::*, sync::Arc};

check_prototypes!(
    ibal_address_create,
    ibal_mad_endpoint_open,
    ibal_mad_endpoint_qpn,
    ibal_mad_endpoint_sender,
    ibal_mad_endpoint_send,
);

/// # Invariants
///
/// Any thread may call `receive` with `context`, until the endpoint is released.
struct Callbacks(bindings::ibal_mad_endpoint_attr);

// SAFETY: By the invariant.
unsafe impl Send for Callbacks {}
// SAFETY: By the invariant.
unsafe impl Sync for Callbacks {}

impl Receiver for Callbacks {
    fn receive(&self, endpoint: &MadEndpoint, mad: Mad) {
        if let Some(receive) = self.0.receive {
            let endpoint = endpoint.0.as_raw().cast_mut().cast();
            // SAFETY: By the invariant. The handle is lent, and the element given.
            unsafe { receive(self.0.context, endpoint, give(mad)) };
        }
    }
}

/// # Safety
///
/// As for [`borrow`].
unsafe fn endpoint(handle: *mut ibal_mad_endpoint) -> Result<ManuallyDrop<MadEndpoint>> {
    // SAFETY: By this function's contract.
    let handle = unsafe { borrow::<EndpointInner, _>(handle) }?;
    Ok(ManuallyDrop::new(MadEndpoint(ManuallyDrop::into_inner(
        handle,
    ))))
}

#[no_mangle]
unsafe extern "C" fn ibal_address_create(
    domain: *mut bindings::ibal_domain,
    attr: *const bindings::rdma_ah_attr,
) -> *mut ibal_address {
    export(|| {
        // SAFETY: The caller passes a handle, and null or valid attributes.
        let (domain, attr) = unsafe { (borrow::<DomainInner, _>(domain)?, attr.as_ref()) };
        // SAFETY: The caller holds the GID entry that the attributes name, if any.
        unsafe { AddressInner::from_raw(domain.arc(), *attr.ok_or(EINVAL)?) }
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_endpoint_open(
    key: *mut bindings::ibal_pool_key,
    attr: *const bindings::ibal_mad_endpoint_attr,
) -> *mut ibal_mad_endpoint {
    export(|| {
        // SAFETY: The caller passes a handle, and null or valid attributes.
        let (key, attr) = unsafe { (borrow::<PoolKeyInner, _>(key)?, attr.as_ref()) };
        let attr = *attr.filter(|attr| attr.receive.is_some()).ok_or(EINVAL)?;
        let settings = Settings {
            port: attr.port,
            qkey: attr.qkey,
            send_depth: attr.send_depth,
            recv_depth: attr.recv_depth,
        };
        // INVARIANT: The header asks this of the callback.
        EndpointInner::open(&key, settings, Arc::new(Callbacks(attr), GFP_KERNEL)?)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_endpoint_qpn(handle: *mut ibal_mad_endpoint) -> c_int {
    // SAFETY: The caller passes a handle.
    unsafe { endpoint(handle) }.map_or_else(Error::to_errno, |endpoint| endpoint.number() as c_int)
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_endpoint_sender(
    handle: *mut ibal_mad_endpoint,
    mad: *mut ibal_mad,
) -> *mut ibal_address {
    export(|| {
        // SAFETY: The caller passes a handle and an element.
        let (endpoint, mad) = unsafe { (endpoint(handle)?, element(mad)?) };
        endpoint.sender_of(&mad).map(|address| address.0)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_endpoint_send(
    handle: *mut ibal_mad_endpoint,
    mad: *mut ibal_mad,
    address: *mut ibal_address,
    done: Option<unsafe extern "C" fn(*mut ibal_mad)>,
) -> c_int {
    errno(|| {
        // SAFETY: The caller passes two handles.
        let (endpoint, address) =
            unsafe { (endpoint(handle)?, borrow::<AddressInner, _>(address)?) };
        let address = ManuallyDrop::new(Address(ManuallyDrop::into_inner(address)));
        let finish = move |_, mad| {
            if let Some(done) = done {
                // SAFETY: The caller allows this one call, which is given the element.
                unsafe { done(give(mad)) };
            }
        };
        // SAFETY: The caller gives the element up, and gets it back if the send is refused.
        let mad = unsafe { take_to_send(mad) }?;
        endpoint.send(mad, &address, finish).map_err(|refused| {
            give(refused.memory);
            refused.error
        })
    })
}
