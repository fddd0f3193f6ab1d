// SPDX-License-Identifier: GPL-2.0

//! MAD pools, pool keys and elements.

use super::{borrow, check_prototypes, errno, export, is_pointer, try_borrow};
use crate::{
    bindings::{self, ibal_mad, ibal_mad_info, ibal_mad_pool, ibal_pool_key},
    mad::{
        element::{Mad, MadInfo},
        key::PoolKeyInner,
        pool::{MadPoolInner, Sizing},
    },
    object::Resource,
    sys::log::log_err,
    verbs::{
        client::ClientInner,
        domain::DomainInner,
        wr::{Sge, WorkCompletion},
    },
};
use core::{
    mem::{offset_of, ManuallyDrop},
    ptr::{self, NonNull},
};
use kernel::prelude::*;

check_prototypes!(
    ibal_mad_pool_create,
    ibal_mad_pool_allocated,
    ibal_pool_key_create,
    ibal_pool_key_outstanding,
    ibal_mad_get,
    ibal_mad_get_wait,
    ibal_mad_put,
    ibal_mad_data,
    ibal_mad_grh,
    ibal_mad_size,
    ibal_mad_resize,
    ibal_mad_info_of,
    ibal_mad_send_sge,
    ibal_mad_recv_sge,
    ibal_mad_complete,
    ibal_mad_chain,
    ibal_mad_next,
    ibal_mad_unchain,
);

macro_rules! check_info_layout {
    ($($field:ident),*) => {
        static_assert!(size_of::<MadInfo>() == size_of::<ibal_mad_info>());
        $(static_assert!(offset_of!(MadInfo, $field) == offset_of!(ibal_mad_info, $field));)*
    };
}
check_info_layout!(
    context,
    status,
    remote_qpn,
    remote_qkey,
    remote_lid,
    received,
    pkey_index,
    service_level,
    path_bits,
    has_grh
);
static_assert!(bindings::IBAL_MAD_MAX_SIZE as usize == Mad::MAX_SIZE);

/// The mark of an element that C owns.
const OWNED: u32 = 0x1ba1_3ad0;
/// The mark of an element that the one before it in a chain owns.
const CHAINED: u32 = OWNED + 1;

#[cold]
fn misused(how: &str) -> Error {
    log_err!(EINVAL, "a MAD element {}", how)
}

/// Borrows the caller's element for the length of a call.
///
/// # Safety
///
/// `mad` is null, an error pointer, or an element that nobody else uses during the borrow.
#[inline]
pub(super) unsafe fn element(mad: *const ibal_mad) -> Result<ManuallyDrop<Mad>> {
    let raw = NonNull::new(mad.cast_mut()).filter(|_| is_pointer(mad));
    let raw = raw.ok_or_else(|| misused("is null"))?;
    // SAFETY: By this function's contract, and the result is not dropped by itself.
    let mut mad = ManuallyDrop::new(unsafe { Mad::from_raw(raw.cast()) });
    match *mad.mark() {
        OWNED | CHAINED => Ok(mad),
        _ => Err(misused("is no longer the caller's")),
    }
}

/// Takes over the caller's element, with all that is chained behind it.
///
/// # Safety
///
/// As for [`element`]; on success the caller no longer has it.
#[inline]
pub(super) unsafe fn take(mad: *mut ibal_mad) -> Result<Mad> {
    // SAFETY: By this function's contract.
    let mut mad = unsafe { element(mad) }?;
    if *mad.mark() != OWNED {
        return Err(misused("was taken from the middle of a chain"));
    }
    *mad.mark() = 0;
    Ok(ManuallyDrop::into_inner(mad))
}

/// Fails with `EBUSY` while a work request of the ULP's may name the element.
fn check_completed(mad: &Mad) -> Result {
    if mad.is_sge_out() {
        return Err(log_err!(
            EBUSY,
            "a MAD element is with the device until ibal_mad_complete()"
        ));
    }
    Ok(())
}

/// As [`take`], for an element that ibal is to send.
///
/// # Safety
///
/// As for [`take`].
pub(super) unsafe fn take_to_send(mad: *mut ibal_mad) -> Result<Mad> {
    // SAFETY: Nobody else uses the element, and this borrow ends with the statement.
    check_completed(&*unsafe { element(mad) }?)?;
    // SAFETY: The caller gives the element up.
    unsafe { take(mad) }
}

#[inline]
pub(super) fn give(mut mad: Mad) -> *mut ibal_mad {
    *mad.mark() = OWNED;
    ManuallyDrop::new(mad).as_raw().cast()
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_pool_create(
    client: *mut bindings::ibal_client,
    attr: *const bindings::ibal_mad_pool_attr,
) -> *mut ibal_mad_pool {
    export(|| {
        // SAFETY: The caller passes a handle, and null or valid attributes.
        let (client, attr) = unsafe { (borrow::<ClientInner, _>(client)?, attr.as_ref()) };
        let sizing = attr.map(|attr| Sizing {
            min: attr.min,
            max: attr.max,
            grow: attr.grow,
        });
        MadPoolInner::create(client.node(), sizing.unwrap_or_default())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_pool_allocated(pool: *mut ibal_mad_pool) -> c_int {
    // SAFETY: The caller passes a handle.
    let pool = unsafe { borrow::<MadPoolInner, _>(pool) };
    pool.map_or_else(Error::to_errno, |pool| pool.allocated() as c_int)
}

#[no_mangle]
unsafe extern "C" fn ibal_pool_key_create(
    pool: *mut ibal_mad_pool,
    domain: *mut bindings::ibal_domain,
) -> *mut ibal_pool_key {
    export(|| {
        // SAFETY: The caller passes a handle.
        let pool = unsafe { borrow::<MadPoolInner, _>(pool) }?;
        // SAFETY: The caller passes a handle.
        let domain = unsafe { borrow::<DomainInner, _>(domain) }?;
        PoolKeyInner::register(&pool, &domain)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_pool_key_outstanding(key: *mut ibal_pool_key) -> c_int {
    // SAFETY: The caller passes a handle.
    let key = unsafe { borrow::<PoolKeyInner, _>(key) };
    key.map_or_else(Error::to_errno, |key| key.outstanding() as c_int)
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_get(key: *mut ibal_pool_key) -> *mut ibal_mad {
    // SAFETY: The caller passes a handle.
    match unsafe { try_borrow::<PoolKeyInner, _>(key) }.and_then(|key| key.get_cached()) {
        Some(mad) => give(mad),
        // SAFETY: As above.
        None => unsafe { get_any(key) },
    }
}

/// Out of line, so that the usual get needs no stack frame.
///
/// # Safety
///
/// As for [`borrow`].
#[cold]
#[inline(never)]
unsafe fn get_any(key: *mut ibal_pool_key) -> *mut ibal_mad {
    // SAFETY: By this function's contract.
    let key = unsafe { borrow::<PoolKeyInner, _>(key) };
    key.and_then(|key| key.get())
        .map_or_else(Error::to_ptr, give)
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_get_wait(
    key: *mut ibal_pool_key,
    timeout_ms: c_uint,
) -> *mut ibal_mad {
    // SAFETY: The caller passes a handle.
    let key = unsafe { borrow::<PoolKeyInner, _>(key) };
    let timeout = (timeout_ms != 0).then_some(timeout_ms);
    key.and_then(|key| key.get_wait(timeout))
        .map_or_else(Error::to_ptr, give)
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_put(mad: *mut ibal_mad) {
    let Some(raw) = NonNull::new(mad).filter(|_| is_pointer(mad)) else {
        return;
    };
    // SAFETY: The caller passes an element. It is dropped only if it has the mark.
    let mut element = ManuallyDrop::new(unsafe { Mad::from_raw(raw.cast()) });
    if *element.mark() == OWNED && element.is_plain() {
        return drop(ManuallyDrop::into_inner(element));
    }
    // SAFETY: The caller passes an element, and gives it up.
    unsafe { put_any(mad) }
}

/// # Safety
///
/// As for [`take`].
#[cold]
#[inline(never)]
unsafe fn put_any(mad: *mut ibal_mad) {
    // SAFETY: By this function's contract.
    drop(unsafe { take(mad) });
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_data(mad: *mut ibal_mad) -> *mut c_void {
    // SAFETY: The caller passes an element.
    let mad = unsafe { element(mad) };
    mad.map_or(ptr::null_mut(), |mut mad| {
        mad.bytes_mut().as_mut_ptr().cast()
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_grh(mad: *mut ibal_mad) -> *const c_void {
    // SAFETY: The caller passes an element.
    unsafe { element(mad) }.map_or(ptr::null(), |mad| mad.grh().as_ptr().cast())
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_size(mad: *mut ibal_mad) -> usize {
    // SAFETY: The caller passes an element.
    unsafe { element(mad) }.map_or(0, |mad| mad.bytes().len())
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_resize(mad: *mut ibal_mad, size: usize) -> c_int {
    errno(|| {
        // SAFETY: The caller passes an element.
        let mut mad = unsafe { element(mad) }?;
        check_completed(&mad)?;
        mad.resize(size)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_info_of(mad: *mut ibal_mad) -> *mut ibal_mad_info {
    // SAFETY: The caller passes an element.
    let mad = unsafe { element(mad) };
    mad.map_or(ptr::null_mut(), |mut mad| {
        ptr::from_mut(mad.info_mut()).cast()
    })
}

/// # Safety
///
/// As for [`element`] and for `segment`; `sge` is null or valid for writes.
#[inline]
unsafe fn fill_sge(
    mad: *mut ibal_mad,
    sge: *mut bindings::ib_sge,
    segment: unsafe fn(&mut Mad) -> Result<Sge>,
) -> c_int {
    errno(|| {
        let sge = NonNull::new(sge).ok_or(EINVAL)?;
        // SAFETY: By this function's contract.
        let mut mad = unsafe { element(mad) }?;
        // SAFETY: The ULP posts it only on a lent queue in the key's domain, and keeps the element.
        let Sge { address, len, lkey } = mad.sge_for_ulp(|mad| unsafe { segment(mad) })?;
        let raw = bindings::ib_sge {
            addr: address,
            length: len,
            lkey,
        };
        // SAFETY: By this function's contract.
        unsafe { sge.write(raw) };
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_send_sge(mad: *mut ibal_mad, sge: *mut bindings::ib_sge) -> c_int {
    // SAFETY: The header asks the same of the caller.
    unsafe { fill_sge(mad, sge, Mad::send_segment) }
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_recv_sge(mad: *mut ibal_mad, sge: *mut bindings::ib_sge) -> c_int {
    // SAFETY: The header asks the same of the caller.
    unsafe { fill_sge(mad, sge, Mad::receive_segment) }
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_complete(mad: *mut ibal_mad, wc: *const bindings::ib_wc) -> c_int {
    // SAFETY: The caller passes null or a valid work completion.
    let completion = (!wc.is_null()).then(|| unsafe { WorkCompletion::from_raw(wc) });
    // SAFETY: The caller passes an element.
    errno(|| unsafe { element(mad) }?.complete(completion))
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_chain(mad: *mut ibal_mad, next: *mut ibal_mad) -> c_int {
    errno(|| {
        if mad == next {
            return Err(EINVAL);
        }
        // SAFETY: The caller passes two elements, and they differ.
        let (mut mad, mut next) = unsafe { (element(mad)?, element(next)?) };
        if mad.next().is_some() || *next.mark() != OWNED {
            return Err(EBUSY);
        }
        // Only an element with one before it can be further down the chain of `next`.
        let chained = *mad.mark() == CHAINED;
        let mut rest = core::iter::successors(next.next(), |element| element.next());
        if chained && rest.any(|element| element.as_raw() == mad.as_raw()) {
            return Err(ELOOP);
        }
        *next.mark() = CHAINED;
        *mad.next_mut() = Some(ManuallyDrop::into_inner(next));
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_next(mad: *mut ibal_mad) -> *mut ibal_mad {
    // SAFETY: The caller passes an element.
    let mad = unsafe { element(mad) }.ok();
    mad.and_then(|mad| mad.next().map(Mad::as_raw))
        .map_or(ptr::null_mut(), <*mut c_void>::cast)
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_unchain(mad: *mut ibal_mad) -> *mut ibal_mad {
    // SAFETY: The caller passes an element.
    let mad = unsafe { element(mad) }.ok();
    mad.and_then(|mut mad| mad.next_mut().take())
        .map_or(ptr::null_mut(), give)
}
