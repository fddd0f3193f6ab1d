// SPDX-License-Identifier: GPL-2.0

//! The C API of MAD pools, pool keys and elements: `rdma/ibal_mad.h`.
//!
//! A `struct ibal_mad *` is a [`Mad`] that [`give_mad`] has leaked. [`borrow_mad`] borrows it for
//! one call, and [`take_mad`] takes it back. Both check the element's magic word, which catches
//! most uses after a put, and a put from the middle of a chain.

use super::{borrow, check_prototypes, errno, export, is_pointer, try_borrow};
use crate::{
    bindings::{self, ibal_mad, ibal_mad_info, ibal_mad_pool, ibal_pool_key},
    mad::{
        element::{Mad, MadInfo, SgeKind},
        key::PoolKeyInner,
        pool::{MadPoolAttr, MadPoolInner},
    },
    object::Resource,
    sys::log_err,
    verbs::{ClientInner, DomainInner, Refused, Sge, WorkCompletion},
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

/// The magic word of an element that C owns.
const OWNED: u32 = 0x1ba1_3ad0;
/// The magic word of an element that is owned by its predecessor in a chain.
const CHAINED: u32 = OWNED + 1;

/// The `context` argument of a ULP's MAD callback.
pub(super) struct MadContext(pub(super) *mut c_void);

// SAFETY: ibal never dereferences the pointer, and any thread may pass it to the callback.
unsafe impl Send for MadContext {}
// SAFETY: A shared reference only lets a thread copy the pointer, which any thread may hold.
unsafe impl Sync for MadContext {}

impl MadContext {
    /// A closure that used the field would capture only that, and would not be `Send`.
    pub(super) fn get(&self) -> *mut c_void {
        self.0
    }
}

#[cold]
fn misused(how: &str) -> Error {
    log_err!(EINVAL, "a MAD element {}", how)
}

/// Borrows the caller's element for the length of a call.
///
/// # Safety
///
/// `mad` must be null, an error pointer, or an element that nothing else uses during the borrow.
#[inline]
pub(super) unsafe fn borrow_mad(mad: *const ibal_mad) -> Result<ManuallyDrop<Mad>> {
    let raw = NonNull::new(mad.cast_mut()).filter(|_| is_pointer(mad));
    let raw = raw.ok_or_else(|| misused("is null"))?;
    // SAFETY: `raw` is an element from `give_mad` that nothing else uses, and `ManuallyDrop` keeps
    // this alias from putting it.
    let mut mad = ManuallyDrop::new(unsafe { Mad::from_raw(raw.cast()) });
    match *mad.magic() {
        OWNED | CHAINED => Ok(mad),
        _ => Err(misused("is no longer the caller's")),
    }
}

/// Takes over the caller's element, with all that is chained behind it.
///
/// # Safety
///
/// `mad` must be null, an error pointer, or an element that nothing else uses. On success, the
/// caller must not use the pointer again.
#[inline]
pub(super) unsafe fn take_mad(mad: *mut ibal_mad) -> Result<Mad> {
    // SAFETY: `mad` is null, an error pointer, or an element that nothing else uses.
    let mut mad = unsafe { borrow_mad(mad) }?;
    if *mad.magic() != OWNED {
        return Err(misused("was taken from the middle of a chain"));
    }
    *mad.magic() = 0;
    Ok(ManuallyDrop::into_inner(mad))
}

/// Fails with `EBUSY` while the ULP may have the element posted.
fn check_completed(mad: &Mad) -> Result {
    if mad.is_sge_out() {
        let why = "a MAD element is with the device until ibal_mad_complete()";
        return Err(log_err!(EBUSY, "{}", why));
    }
    Ok(())
}

/// Takes over the caller's element for `send`, and gives it back if `send` refuses it.
///
/// # Safety
///
/// The same as for [`take_mad`].
pub(super) unsafe fn send_mad<T>(
    mad: *mut ibal_mad,
    send: impl FnOnce(Mad) -> Result<T, Refused<Mad>>,
) -> Result<T> {
    // SAFETY: Nothing else uses the element, and this borrow ends with the statement.
    check_completed(&*unsafe { borrow_mad(mad) }?)?;
    // SAFETY: Nothing else uses the element, and the caller gives it up unless this fails.
    send(unsafe { take_mad(mad) }?).map_err(|refused| {
        give_mad(refused.memory);
        refused.error
    })
}

/// Gives C the ownership of `mad`.
#[inline]
pub(super) fn give_mad(mut mad: Mad) -> *mut ibal_mad {
    *mad.magic() = OWNED;
    ManuallyDrop::new(mad).as_raw().cast()
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_pool_create(
    client: *mut bindings::ibal_client,
    attr: *const bindings::ibal_mad_pool_attr,
) -> *mut ibal_mad_pool {
    export(|| {
        // SAFETY: The caller holds the handle during the call, and `attr` is null or valid.
        let (client, attr) = unsafe { (borrow::<ClientInner, _>(client)?, attr.as_ref()) };
        let attr = attr.map(|attr| MadPoolAttr {
            min: attr.min,
            max: attr.max,
            grow: attr.grow,
        });
        MadPoolInner::create(client.node(), attr.unwrap_or_default())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_pool_allocated(pool: *mut ibal_mad_pool) -> c_int {
    // SAFETY: The caller holds the handle during the call.
    let pool = unsafe { borrow::<MadPoolInner, _>(pool) };
    pool.map_or_else(Error::to_errno, |pool| pool.allocated() as c_int)
}

#[no_mangle]
unsafe extern "C" fn ibal_pool_key_create(
    pool: *mut ibal_mad_pool,
    domain: *mut bindings::ibal_domain,
) -> *mut ibal_pool_key {
    export(|| {
        // SAFETY: The caller holds the handle during the call.
        let pool = unsafe { borrow::<MadPoolInner, _>(pool) }?;
        // SAFETY: The caller holds the handle during the call.
        let domain = unsafe { borrow::<DomainInner, _>(domain) }?;
        PoolKeyInner::register(&pool, &domain)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_pool_key_outstanding(key: *mut ibal_pool_key) -> c_int {
    // SAFETY: The caller holds the handle during the call.
    let key = unsafe { borrow::<PoolKeyInner, _>(key) };
    key.map_or_else(Error::to_errno, |key| key.outstanding() as c_int)
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_get(key: *mut ibal_pool_key) -> *mut ibal_mad {
    // SAFETY: The caller holds the handle during the call.
    match unsafe { try_borrow::<PoolKeyInner, _>(key) }.and_then(|key| key.get_cached()) {
        Some(mad) => give_mad(mad),
        // SAFETY: The caller holds the handle during the call.
        None => unsafe { get_slow(key) },
    }
}

/// Out of line, so that the fast path of a get needs no stack frame.
///
/// # Safety
///
/// `key` must be null, an error pointer, or a handle that is held during the call.
#[cold]
#[inline(never)]
unsafe fn get_slow(key: *mut ibal_pool_key) -> *mut ibal_mad {
    // SAFETY: The caller holds the handle during the call.
    let key = unsafe { borrow::<PoolKeyInner, _>(key) };
    key.and_then(|key| key.get())
        .map_or_else(Error::to_ptr, give_mad)
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_get_wait(
    key: *mut ibal_pool_key,
    timeout_ms: c_uint,
) -> *mut ibal_mad {
    // SAFETY: The caller holds the handle during the call.
    let key = unsafe { borrow::<PoolKeyInner, _>(key) };
    let timeout = (timeout_ms != 0).then_some(timeout_ms);
    key.and_then(|key| key.get_wait(timeout))
        .map_or_else(Error::to_ptr, give_mad)
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_put(mad: *mut ibal_mad) {
    let Some(raw) = NonNull::new(mad).filter(|_| is_pointer(mad)) else {
        return;
    };
    // SAFETY: The caller passes an element that nothing else uses. This alias is dropped only if
    // the magic word shows that the caller owns it.
    let mut element = ManuallyDrop::new(unsafe { Mad::from_raw(raw.cast()) });
    if *element.magic() == OWNED && element.is_plain() {
        return drop(ManuallyDrop::into_inner(element));
    }
    // SAFETY: The caller gives up the element, and the alias above is not used again.
    unsafe { put_slow(mad) }
}

/// Out of line, so that the fast path of a put needs no stack frame.
///
/// # Safety
///
/// The same as for [`take_mad`].
#[cold]
#[inline(never)]
unsafe fn put_slow(mad: *mut ibal_mad) {
    // SAFETY: Nothing else uses the element, and the caller gives it up.
    drop(unsafe { take_mad(mad) });
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_data(mad: *mut ibal_mad) -> *mut c_void {
    // SAFETY: The caller passes an element that nothing else uses during the call.
    let mad = unsafe { borrow_mad(mad) };
    mad.map_or(ptr::null_mut(), |mut mad| {
        mad.bytes_mut().as_mut_ptr().cast()
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_grh(mad: *mut ibal_mad) -> *const c_void {
    // SAFETY: The caller passes an element that nothing else uses during the call.
    unsafe { borrow_mad(mad) }.map_or(ptr::null(), |mad| mad.grh().as_ptr().cast())
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_size(mad: *mut ibal_mad) -> usize {
    // SAFETY: The caller passes an element that nothing else uses during the call.
    unsafe { borrow_mad(mad) }.map_or(0, |mad| mad.bytes().len())
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_resize(mad: *mut ibal_mad, size: usize) -> c_int {
    errno(|| {
        // SAFETY: The caller passes an element that nothing else uses during the call.
        let mut mad = unsafe { borrow_mad(mad) }?;
        check_completed(&mad)?;
        mad.resize(size)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_info_of(mad: *mut ibal_mad) -> *mut ibal_mad_info {
    // SAFETY: The caller passes an element that nothing else uses during the call.
    let mad = unsafe { borrow_mad(mad) };
    mad.map_or(ptr::null_mut(), |mut mad| {
        ptr::from_mut(mad.info_mut()).cast()
    })
}

/// # Safety
///
/// `mad` must meet the requirements of [`borrow_mad`] and [`Mad::sge_for_ulp`], and `sge` must be
/// null or valid for writes.
#[inline]
unsafe fn fill_sge(mad: *mut ibal_mad, sge: *mut bindings::ib_sge, kind: SgeKind) -> c_int {
    errno(|| {
        let sge = NonNull::new(sge).ok_or(EINVAL)?;
        // SAFETY: The caller passes an element that nothing else uses during the call.
        let mut mad = unsafe { borrow_mad(mad) }?;
        // SAFETY: The ULP posts the SGE only on a lent queue in the key's domain, and leaves the
        // element alone until the work request has ended.
        let Sge { address, len, lkey } = unsafe { mad.sge_for_ulp(kind) }?;
        let raw = bindings::ib_sge {
            addr: address,
            length: len,
            lkey,
        };
        // SAFETY: `sge` is not null, so it is valid for writes.
        unsafe { sge.write(raw) };
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_send_sge(mad: *mut ibal_mad, sge: *mut bindings::ib_sge) -> c_int {
    // SAFETY: The caller passes its element and a null or writable `sge`. It posts that only on a
    // lent queue in the key's domain, and leaves the element alone until the request has ended.
    unsafe { fill_sge(mad, sge, SgeKind::Send) }
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_recv_sge(mad: *mut ibal_mad, sge: *mut bindings::ib_sge) -> c_int {
    // SAFETY: The caller passes its element and a null or writable `sge`. It posts that only on a
    // lent queue in the key's domain, and leaves the element alone until the request has ended.
    unsafe { fill_sge(mad, sge, SgeKind::Recv) }
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_complete(mad: *mut ibal_mad, wc: *const bindings::ib_wc) -> c_int {
    // SAFETY: The caller passes null or a valid work completion.
    let completion = (!wc.is_null()).then(|| unsafe { WorkCompletion::from_raw(wc) });
    // SAFETY: The caller passes an element that nothing else uses during the call.
    errno(|| unsafe { borrow_mad(mad) }?.complete(completion))
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_chain(mad: *mut ibal_mad, next: *mut ibal_mad) -> c_int {
    errno(|| {
        if mad == next {
            return Err(EINVAL);
        }
        // SAFETY: The caller passes two elements that nothing else uses, and they differ.
        let (mut mad, mut next) = unsafe { (borrow_mad(mad)?, borrow_mad(next)?) };
        if mad.next().is_some() || *next.magic() != OWNED {
            return Err(EBUSY);
        }
        // `mad` can be in the chain of `next` only if it has a predecessor.
        let chained = *mad.magic() == CHAINED;
        let mut rest = core::iter::successors(next.next(), |element| element.next());
        if chained && rest.any(|element| element.as_raw() == mad.as_raw()) {
            return Err(ELOOP);
        }
        *next.magic() = CHAINED;
        *mad.next_mut() = Some(ManuallyDrop::into_inner(next));
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_next(mad: *mut ibal_mad) -> *mut ibal_mad {
    // SAFETY: The caller passes an element that nothing else uses during the call.
    let mad = unsafe { borrow_mad(mad) }.ok();
    mad.and_then(|mad| mad.next().map(Mad::as_raw))
        .map_or(ptr::null_mut(), <*mut c_void>::cast)
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_unchain(mad: *mut ibal_mad) -> *mut ibal_mad {
    // SAFETY: The caller passes an element that nothing else uses during the call.
    let mad = unsafe { borrow_mad(mad) }.ok();
    mad.and_then(|mut mad| mad.next_mut().take())
        .map_or(ptr::null_mut(), give_mad)
}
