// SPDX-License-Identifier: GPL-2.0

//! The C API of InfiniBand management: `rdma/ibal_sa.h`.

use super::{
    borrow, check_prototypes, count_or_errno, errno, mad::borrow_mad, mad_agent::peer_to_c,
};
use crate::{
    bindings::{self, ibal_device, ibal_mad_peer},
    mad::sa::{find_records, PathRecord},
    object::Resource,
    verbs::{Device, DeviceInner, MadPeer},
};
use core::mem::{ManuallyDrop, MaybeUninit};
use kernel::prelude::*;

check_prototypes!(
    ibal_device_query_port,
    ibal_device_find_pkey,
    ibal_sa_peer,
    ibal_sa_table,
    ibal_sa_path_peer,
);

/// Borrows the caller's handle as a [`Device`].
///
/// # Safety
///
/// `handle` must be null, an error pointer, or a handle that is held during the borrow.
unsafe fn device(handle: *mut ibal_device) -> Result<ManuallyDrop<Device>> {
    // SAFETY: The caller holds `handle` during the borrow, and the result is never dropped.
    let handle = unsafe { borrow::<DeviceInner, _>(handle) }?;
    Ok(ManuallyDrop::new(Device(ManuallyDrop::into_inner(handle))))
}

/// Borrows a place for a result. Fails with `EINVAL` if it is null.
///
/// # Safety
///
/// `place` must be null, or valid for writes and not otherwise used during `'a`.
unsafe fn output<'a, T>(place: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: `place` is null or ours to write, and a `MaybeUninit` may hold anything.
    unsafe { place.cast::<MaybeUninit<T>>().as_mut() }.ok_or(EINVAL)
}

#[no_mangle]
unsafe extern "C" fn ibal_device_query_port(
    handle: *mut ibal_device,
    port: u32,
    attr: *mut bindings::ib_port_attr,
) -> c_int {
    errno(|| {
        // SAFETY: The caller holds the handle during the call, and `attr` is null or writable.
        let (device, attr) = unsafe { (device(handle)?, output(attr)?) };
        let _guard = device.0.node().enter()?;
        attr.write(device.0.adapter.query_port(port)?);
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_device_find_pkey(
    handle: *mut ibal_device,
    port: u32,
    pkey: u16,
) -> c_int {
    // SAFETY: The caller holds the handle during the call.
    count_or_errno(|| Ok(unsafe { device(handle) }?.find_pkey(port, pkey)?.into()))
}

#[no_mangle]
unsafe extern "C" fn ibal_sa_peer(
    handle: *mut ibal_device,
    port: u32,
    peer: *mut ibal_mad_peer,
) -> c_int {
    errno(|| {
        // SAFETY: The caller holds the handle during the call, and `peer` is null or writable.
        let (device, peer) = unsafe { (device(handle)?, output(peer)?) };
        peer.write(peer_to_c(&MadPeer::sa(&device, port)?));
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_sa_table(
    mad: *mut bindings::ibal_mad,
    attr_id: u16,
    size: usize,
    stride: *mut usize,
) -> c_int {
    count_or_errno(|| {
        // SAFETY: Nothing else uses the caller's element, and `stride` is null or writable.
        let (mad, stride) = unsafe { (borrow_mad(mad)?, output(stride)?) };
        let (data, distance) = find_records(mad.bytes(), attr_id, size)?;
        stride.write(distance);
        let after_first = data.len().checked_sub(size);
        let others = after_first.and_then(|rest| rest.checked_div(distance));
        Ok(others.map_or(0, |others| others + 1).try_into()?)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_sa_path_peer(
    handle: *mut ibal_device,
    port: u32,
    record: *const c_void,
    peer: *mut ibal_mad_peer,
) -> c_int {
    errno(|| {
        // SAFETY: The caller holds the handle during the call, and `peer` is null or writable.
        let (device, peer) = unsafe { (device(handle)?, output(peer)?) };
        // SAFETY: `record` is null or has the 64 bytes of a `PathRecord`, which needs no alignment.
        let record = unsafe { record.cast::<PathRecord>().as_ref() }.ok_or(EINVAL)?;
        peer.write(peer_to_c(&MadPeer::for_path(&device, port, record)?));
        Ok(())
    })
}
