// SPDX-License-Identifier: GPL-2.0

//! The C API of MAD endpoints and their address handles: `rdma/ibal_mad_endpoint.h`.
//!
//! Each C callback is wrapped in a closure, which gives it the element that it is to own.

use super::{
    borrow, check_prototypes, errno, export,
    mad::{borrow_mad, give_mad, send_mad, MadContext},
};
use crate::{
    bindings::{self, ibal_address, ibal_mad, ibal_mad_endpoint},
    mad::{
        endpoint::{EndpointAttr, EndpointInner, MadEndpoint},
        key::PoolKeyInner,
    },
    verbs::{Address, AddressInner, DomainInner},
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

/// Borrows the caller's handle as a [`MadEndpoint`].
///
/// # Safety
///
/// `handle` must be null, an error pointer, or a handle that is held during the borrow.
unsafe fn endpoint(handle: *mut ibal_mad_endpoint) -> Result<ManuallyDrop<MadEndpoint>> {
    // SAFETY: The caller holds `handle` during the borrow, and the result is never dropped.
    let handle = unsafe { borrow::<EndpointInner, _>(handle) }?;
    let endpoint = MadEndpoint(ManuallyDrop::into_inner(handle));
    Ok(ManuallyDrop::new(endpoint))
}

#[no_mangle]
unsafe extern "C" fn ibal_address_create(
    domain: *mut bindings::ibal_domain,
    attr: *const bindings::rdma_ah_attr,
) -> *mut ibal_address {
    export(|| {
        // SAFETY: The caller holds the handle during the call, and `attr` is null or valid.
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
        // SAFETY: The caller holds the handle during the call, and `attr` is null or valid.
        let (key, attr) = unsafe { (borrow::<PoolKeyInner, _>(key)?, attr.as_ref()) };
        let attr = attr.ok_or(EINVAL)?;
        let receive = attr.receive.ok_or(EINVAL)?;
        let context = MadContext(attr.context);
        let handler = move |endpoint: &MadEndpoint, mad| {
            let endpoint = endpoint.0.as_raw().cast_mut().cast();
            // SAFETY: The ULP keeps `receive` callable with `context` until the endpoint is
            // released. It borrows the handle, and owns the element.
            unsafe { receive(context.get(), endpoint, give_mad(mad)) };
        };
        let attr = EndpointAttr {
            port: attr.port,
            qkey: attr.qkey,
            pkey: attr.pkey,
            send_depth: attr.send_depth,
            recv_depth: attr.recv_depth,
        };
        EndpointInner::open(&key, attr, Arc::new(handler, GFP_KERNEL)?)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_endpoint_qpn(handle: *mut ibal_mad_endpoint) -> c_int {
    // SAFETY: The caller holds the handle during the call.
    unsafe { endpoint(handle) }.map_or_else(Error::to_errno, |endpoint| endpoint.number() as c_int)
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_endpoint_sender(
    handle: *mut ibal_mad_endpoint,
    mad: *mut ibal_mad,
) -> *mut ibal_address {
    export(|| {
        // SAFETY: The caller holds `handle` during the call, and nothing else uses its element.
        let (endpoint, mad) = unsafe { (endpoint(handle)?, borrow_mad(mad)?) };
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
        // SAFETY: The caller holds both handles during the call.
        let (endpoint, address) =
            unsafe { (endpoint(handle)?, borrow::<AddressInner, _>(address)?) };
        let address = ManuallyDrop::new(Address(ManuallyDrop::into_inner(address)));
        let finish = move |_, mad| {
            if let Some(done) = done {
                // SAFETY: The ULP keeps `done` callable until this one call. It owns the element.
                unsafe { done(give_mad(mad)) };
            }
        };
        // SAFETY: The caller passes an element that nothing else uses, and gives it up on success.
        unsafe { send_mad(mad, |mad| endpoint.send(mad, &address, finish)) }
    })
}
