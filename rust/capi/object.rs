// SPDX-License-Identifier: GPL-2.0

//! The C calls that take a handle of any type, which `ibal_core.h` declares.

use super::{borrow, check_prototypes, errno, is_pointer, not_a, tag_of};
use crate::{
    bindings,
    object::{AnyHandle, Node, Resource},
    sys::{log_err, Callback},
    verbs::{kinds, ClientInner},
};
use core::mem::ManuallyDrop;
use kernel::prelude::*;

check_prototypes!(
    ibal_get,
    ibal_put,
    ibal_is_live,
    ibal_destroy,
    ibal_try_destroy,
    ibal_destroy_async,
    ibal_when_released,
    ibal_id,
    ibal_find,
);

/// Like [`borrow`], for an object of any type.
///
/// # Safety
///
/// `object` must meet the requirements of [`borrow`].
unsafe fn borrow_any(object: *const c_void) -> Result<ManuallyDrop<AnyHandle>> {
    // SAFETY: Everything that ibal gives to C starts with a tag.
    if !unsafe { tag_of(object) }.is_some_and(kinds::is_c_handle) {
        return Err(not_a(c"object"));
    }
    // SAFETY: Only handles have these tags. The result is not dropped unless the caller gives up
    // its handle.
    unsafe { AnyHandle::from_any_raw(object.cast::<Node>()) }
        .map(ManuallyDrop::new)
        .ok_or(EINVAL)
}

/// Like [`borrow_any`], but fails with `EPERM` for an object that a ULP may not destroy.
///
/// # Safety
///
/// `object` must meet the requirements of [`borrow`].
unsafe fn borrow_destroyable(object: *const c_void) -> Result<ManuallyDrop<AnyHandle>> {
    // SAFETY: `object` is null, an error pointer, or a pointer from ibal that outlives the result.
    let handle = unsafe { borrow_any(object) }?;
    if [kinds::DEVICE.tag, kinds::ADDRESS.tag].contains(&handle.node().tag()) {
        let node = &**handle.node();
        return Err(log_err!(EPERM, "{} is not the caller's to destroy", node));
    }
    Ok(handle)
}

#[no_mangle]
unsafe extern "C" fn ibal_get(object: *mut c_void) -> *mut c_void {
    // SAFETY: The caller holds `object` during the call.
    let handle = unsafe { borrow_any(object) };
    handle.map_or_else(Error::to_ptr, |handle| {
        AnyHandle::clone(&handle).into_raw().cast_mut().cast()
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_put(object: *mut c_void) {
    if is_pointer(object) {
        // SAFETY: The caller owns the handle `object`, and gives it up.
        drop(unsafe { borrow_any(object) }.map(ManuallyDrop::into_inner));
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_is_live(object: *const c_void) -> bool {
    // SAFETY: The caller holds `object` during the call.
    unsafe { borrow_any(object) }.is_ok_and(|handle| handle.node().is_live())
}

#[no_mangle]
unsafe extern "C" fn ibal_destroy(object: *mut c_void) -> c_int {
    // SAFETY: The caller holds `object` during the call.
    let handle = unsafe { borrow_destroyable(object) };
    errno(|| handle?.node().destroy_checked())
}

#[no_mangle]
unsafe extern "C" fn ibal_try_destroy(object: *mut c_void) -> c_int {
    // SAFETY: The caller holds `object` during the call.
    errno(|| unsafe { borrow_destroyable(object) }?.node().try_destroy())
}

#[no_mangle]
unsafe extern "C" fn ibal_destroy_async(object: *mut c_void) -> c_int {
    // SAFETY: The caller holds `object` during the call.
    errno(|| unsafe { borrow_destroyable(object) }.map(|handle| handle.node().destroy_async()))
}

#[no_mangle]
unsafe extern "C" fn ibal_when_released(
    object: *mut c_void,
    done: Option<unsafe extern "C" fn(*mut c_void)>,
    context: *mut c_void,
) -> c_int {
    errno(|| {
        // SAFETY: The caller holds `object` during the call.
        let handle = unsafe { borrow_any(object) }?;
        // SAFETY: The ULP allows one call of `done(context)` from any thread, and the object is
        // released before its client is closed.
        let release_cb = unsafe { Callback::from_c(done.ok_or(EINVAL)?, context) };
        handle.node().when_released(release_cb)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_id(object: *mut c_void, id: *mut u64) -> c_int {
    errno(|| {
        // SAFETY: The caller holds `object` during the call, and `id` is null or writable.
        let (handle, id) = unsafe { (borrow_any(object)?, id.as_mut().ok_or(EINVAL)?) };
        *id = handle.node().publish()?;
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_find(
    client: *mut bindings::ibal_client,
    kind: bindings::ibal_type,
    id: u64,
) -> *mut c_void {
    // SAFETY: The caller holds `client` during the call.
    let found = unsafe { borrow::<ClientInner, _>(client) }.and_then(|client| {
        let node = client.node().owner().published(id)?;
        let wanted = kinds::is_c_handle(node.tag()) && node.tag() == kinds::tag(kind);
        wanted.then(|| node.any_handle()).flatten().ok_or(ENOENT)
    });
    found.map_or_else(Error::to_ptr, |handle| handle.into_raw().cast_mut().cast())
}
