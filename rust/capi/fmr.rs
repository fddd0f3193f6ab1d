// SPDX-License-Identifier: GPL-2.0

//! The entry points of `<rdma/ibal_fmr.h>`: FMRs and FMR pools.
//!
//! [`supplied`] and [`list`] also convert the arguments of regions and caches.

use super::{borrow, check_prototypes, errno, export, OrDefault};
use crate::{
    bindings::{
        ibal_domain, ibal_fmr, ibal_fmr_attr, ibal_fmr_mapping, ibal_fmr_pool, ibal_fmr_pool_attr,
        ibal_supplied_queue,
    },
    mr::{
        fmr::{
            builder::FmrBuilder,
            pool::{builder::FmrPoolBuilder, FmrPool, FmrPoolInner},
            request::MapRequest,
            FmrInner, FmrLeaseId, RawFmrLease,
        },
        reg_qp::SuppliedQueue,
    },
    sys::{log_err, Callback, ReadOnce},
    verbs::{DomainInner, QueueInner, UlpPoster},
};
use core::ptr::NonNull;
use kernel::{prelude::*, sync::Arc};

check_prototypes!(
    ibal_fmr_create,
    ibal_fmr_map,
    ibal_fmr_map_async,
    ibal_fmr_unmap,
    ibal_fmr_unmap_async,
    ibal_fmr_unmap_all,
    ibal_fmr_pool_create,
    ibal_fmr_pool_map,
    ibal_fmr_pool_map_async,
    ibal_fmr_pool_release,
    ibal_fmr_pool_release_async,
    ibal_fmr_pool_flush,
);

/// # Safety
///
/// `attr.via` meets the requirements of [`supplied`].
unsafe fn fmr_builder<'a>(
    domain: &'a Arc<DomainInner>,
    attr: &ibal_fmr_attr,
) -> Result<FmrBuilder<'a>> {
    let mut builder = FmrBuilder::new(domain)
        .or_default(attr.max_pages, FmrBuilder::max_pages)
        .or_default(attr.page_size, FmrBuilder::page_size)
        .or_default(attr.max_maps, FmrBuilder::max_maps);
    builder.access = attr.access;
    // SAFETY: `via.queue` is null or a live handle, and `via.run` behaves as the header requires.
    builder.supplied = unsafe { supplied_queue(&attr.via) }?;
    Ok(builder)
}

/// Converts a `struct ibal_supplied_queue`. Returns `None` if it names no queue and no callback.
///
/// # Safety
///
/// `via.queue` is null, an error pointer or a handle that the caller holds during the call. If
/// `via.run` is set, it meets the requirements of [`UlpPoster::new`] with `via.context`.
pub(super) unsafe fn supplied_queue(via: &ibal_supplied_queue) -> Result<Option<SuppliedQueue>> {
    if via.queue.is_null() && via.run.is_none() {
        return Ok(None);
    }
    // SAFETY: If `via.queue` is a handle, the caller holds it during the call.
    let queue = unsafe { borrow::<QueueInner, _>(via.queue) }?.arc().clone();
    let poster = via.run.map(|run| {
        // SAFETY: Any thread may call `run` while the queue is active. It returns only once the
        // requests can no longer run, and returns 0 only if all succeeded.
        (unsafe { UlpPoster::new(run, via.context) }, via.max_chain)
    });
    Ok(Some(SuppliedQueue { queue, poster }))
}

/// Converts a C array. Fails with `EINVAL` if it is null but not empty.
///
/// # Safety
///
/// `first` is null, or points to `count` values that do not change for `'a`.
#[inline]
pub(super) unsafe fn slice_from_c<'a, T>(first: *const T, count: u32) -> Result<&'a [T]> {
    match (first.is_null(), count) {
        (_, 0) => Ok(&[]),
        (true, _) => Err(log_err!(EINVAL, "a list is null")),
        // SAFETY: `first` is not null, so it points to `count` values that are constant for `'a`.
        (false, _) => Ok(unsafe { core::slice::from_raw_parts(first, count as usize) }),
    }
}

#[inline]
fn export_mapping(lease: RawFmrLease) -> ibal_fmr_mapping {
    ibal_fmr_mapping {
        iova: lease.mapping.address,
        length: lease.mapping.size,
        lkey: lease.mapping.lkey,
        rkey: lease.mapping.rkey,
        serial: lease.id.serial,
        slot: lease.id.slot,
    }
}

type FmrDoneFn = Option<unsafe extern "C" fn(*mut c_void, c_int)>;

/// # Safety
///
/// Any thread may call `done(context, errno)` once.
unsafe fn callback(done: FmrDoneFn, context: *mut c_void) -> Result<impl FnOnce(Result) + Send> {
    // SAFETY: Any thread may call `done(context, errno)` once.
    let callback = unsafe { Callback::from_c_with_status(done.ok_or(EINVAL)?, context) };
    Ok(move |result| callback.call_with(result))
}

/// Like [`callback`], but fills in `mapping` first if the map has succeeded.
///
/// # Safety
///
/// Any thread may call `done(context, errno)` once. Until then, `mapping` is null or valid for
/// writes.
unsafe fn map_callback(
    mapping: *mut ibal_fmr_mapping,
    done: FmrDoneFn,
    context: *mut c_void,
) -> Result<impl FnOnce(Result<RawFmrLease>) + Send> {
    // `ReadOnce` makes the pointer `Send`.
    let out = ReadOnce::new(NonNull::new(mapping).ok_or(EINVAL)?.as_ptr());
    // SAFETY: Any thread may call `done(context, errno)` once.
    let done = unsafe { callback(done, context) }?;
    Ok(move |lease: Result<RawFmrLease>| {
        // SAFETY: `out` is not null, so it is valid for writes until `done` is called.
        done(lease.map(|lease| unsafe { out.get().write(export_mapping(lease)) }));
    })
}

/// Defines the two map functions of an FMR or a pool, which differ only in the handle's type.
macro_rules! define_map {
    ($map:ident, $map_async:ident, $handle:ty, $inner:ty) => {
        #[no_mangle]
        unsafe extern "C" fn $map(
            handle: *mut $handle,
            pages: *const u64,
            count: u32,
            iova: u64,
            mapping: *mut ibal_fmr_mapping,
        ) -> c_int {
            errno(|| {
                let out = NonNull::new(mapping).ok_or(EINVAL)?;
                // SAFETY: The caller holds `handle` during the call.
                let object = unsafe { borrow::<$inner, _>(handle) }?;
                // SAFETY: `pages` is null or has `count` addresses, whose pages the caller keeps
                // DMA-mapped until the key is revoked.
                let request = unsafe { MapRequest::raw(slice_from_c(pages, count)?, iova) };
                let lease = object.arc().map(request)?;
                // SAFETY: `out` is not null, so it is valid for writes.
                unsafe { out.write(export_mapping(lease)) };
                Ok(())
            })
        }

        #[no_mangle]
        unsafe extern "C" fn $map_async(
            handle: *mut $handle,
            pages: *const u64,
            count: u32,
            iova: u64,
            mapping: *mut ibal_fmr_mapping,
            done: FmrDoneFn,
            context: *mut c_void,
        ) -> c_int {
            errno(|| {
                // SAFETY: The caller holds `handle` during the call.
                let object = unsafe { borrow::<$inner, _>(handle) }?;
                // SAFETY: `pages` is null or has `count` addresses, whose pages the caller keeps
                // DMA-mapped until the key is revoked.
                let request = unsafe { MapRequest::raw(slice_from_c(pages, count)?, iova) };
                // SAFETY: Any thread may call `done` once. `mapping` is null or valid until then.
                let done = unsafe { map_callback(mapping, done, context) }?;
                object.arc().map_async(request, done)
            })
        }
    };
}

define_map! { ibal_fmr_map, ibal_fmr_map_async, ibal_fmr, FmrInner }
define_map! { ibal_fmr_pool_map, ibal_fmr_pool_map_async, ibal_fmr_pool, FmrPoolInner }

#[no_mangle]
unsafe extern "C" fn ibal_fmr_create(
    domain: *mut ibal_domain,
    attr: *const ibal_fmr_attr,
) -> *mut ibal_fmr {
    export(|| {
        // SAFETY: The caller holds `domain` during the call, and `attr` is null or valid.
        let (domain, attr) = unsafe { (borrow::<DomainInner, _>(domain)?, attr.as_ref()) };
        let defaults = pin_init::zeroed();
        // SAFETY: `via.queue` is null or a handle that the caller holds, and `via.run` is null or
        // behaves as the header requires.
        let builder = unsafe { fmr_builder(domain.arc(), attr.unwrap_or(&defaults)) }?;
        Ok(builder.build()?.0)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_unmap(fmr: *mut ibal_fmr) -> c_int {
    // SAFETY: The caller holds `fmr` during the call.
    errno(|| unsafe { borrow::<FmrInner, _>(fmr) }?.unmap())
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_unmap_async(
    fmr: *mut ibal_fmr,
    done: FmrDoneFn,
    context: *mut c_void,
) -> c_int {
    errno(|| {
        // SAFETY: The caller holds `fmr` during the call, and any thread may call `done` once.
        let (fmr, done) = unsafe { (borrow::<FmrInner, _>(fmr)?, callback(done, context)?) };
        fmr.arc().unmap_async(done)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_unmap_all(fmrs: *const *mut ibal_fmr, count: u32) -> c_int {
    errno(|| {
        // SAFETY: `fmrs` is null, or has `count` entries that do not change during the call.
        let fmrs = unsafe { slice_from_c(fmrs, count) }?;
        FmrInner::unmap_all(fmrs.iter().map(|&fmr| {
            // SAFETY: The caller holds each handle in the list during the call.
            let fmr = Arc::as_ptr(unsafe { borrow::<FmrInner, _>(fmr) }?.arc());
            // SAFETY: That handle keeps the FMR allocated, and the reference ends with the call.
            Ok(unsafe { &*fmr })
        }))
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_pool_create(
    domain: *mut ibal_domain,
    attr: *const ibal_fmr_pool_attr,
) -> *mut ibal_fmr_pool {
    export(|| {
        // SAFETY: The caller holds `domain` during the call, and `attr` is null or valid.
        let (domain, attr) = unsafe { (borrow::<DomainInner, _>(domain)?, attr.as_ref()) };
        let defaults = pin_init::zeroed();
        let attr = attr.unwrap_or(&defaults);
        // SAFETY: `via.queue` is null or a handle that the caller holds, and `via.run` is null or
        // behaves as the header requires.
        let mut builder = FmrPool::builder(unsafe { fmr_builder(domain.arc(), &attr.fmr) }?)
            .or_default(attr.size, FmrPoolBuilder::size)
            .or_default(attr.min, FmrPoolBuilder::min)
            .or_default(attr.dirty_watermark, FmrPoolBuilder::dirty_watermark)
            .or_default(attr.max_age_ms, FmrPoolBuilder::max_age_msecs);
        if let Some(flushed) = attr.flushed {
            let context = ReadOnce::new(attr.context);
            // SAFETY: Any thread may call `flushed(context)` until the pool is torn down, and the
            // teardown stops the work item that calls it.
            builder = builder.on_flush(move || unsafe { flushed(context.get()) });
        }
        Ok(builder.cache(attr.cache).build()?.0)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_pool_release(
    pool: *mut ibal_fmr_pool,
    mapping: *mut ibal_fmr_mapping,
) -> c_int {
    errno(|| {
        // SAFETY: The caller holds `pool` during the call. `mapping` is null, or is valid and not
        // used by anything else.
        let (pool, mapping) = unsafe { (borrow::<FmrPoolInner, _>(pool)?, mapping.as_mut()) };
        let mapping = mapping.ok_or(EINVAL)?;
        let (slot, serial) = (mapping.slot, mapping.serial);
        let released = pool.arc().release_sync(FmrLeaseId { slot, serial });
        if released != Err(EINVAL) {
            // Leases on a cached mapping share a serial, so a second release would end another's.
            mapping.serial = 0;
        }
        released
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_pool_release_async(
    pool: *mut ibal_fmr_pool,
    mapping: *mut ibal_fmr_mapping,
    done: FmrDoneFn,
    context: *mut c_void,
) -> c_int {
    errno(|| {
        // SAFETY: The caller holds `pool` during the call, and any thread may call `done` once.
        let (pool, done) = unsafe { (borrow::<FmrPoolInner, _>(pool)?, callback(done, context)?) };
        let mapping = NonNull::new(mapping).ok_or(EINVAL)?.as_ptr();
        // Clear the serial first, since `done` may free the mapping.
        // SAFETY: `mapping` is not null, so it is valid, and nothing else uses it.
        let (slot, serial) = unsafe { ((*mapping).slot, core::mem::take(&mut (*mapping).serial)) };
        let started = pool.arc().release_async(FmrLeaseId { slot, serial }, done);
        // SAFETY: After a failure `done` is not called, so `mapping` is still valid.
        started.inspect_err(|_| unsafe { (*mapping).serial = serial })
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_pool_flush(pool: *mut ibal_fmr_pool) -> c_int {
    // SAFETY: The caller holds `pool` during the call.
    errno(|| unsafe { borrow::<FmrPoolInner, _>(pool) }?.arc().flush())
}
