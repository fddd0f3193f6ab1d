// SPDX-License-Identifier: GPL-2.0

//! FMRs and FMR pools.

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
            FmrInner, RawFmrLease,
        },
        reg_qp::Supplied,
    },
    sys::{callback::Callback, log::log_err, read_once::ReadOnce},
    verbs::{domain::DomainInner, queue::QueueInner, wr::UlpPoster},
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
/// `attr` is as its header describes.
unsafe fn configure<'a>(
    domain: &'a Arc<DomainInner>,
    attr: &ibal_fmr_attr,
) -> Result<FmrBuilder<'a>> {
    let mut builder = FmrBuilder::new(domain)
        .or_default(attr.max_pages, FmrBuilder::max_pages)
        .or_default(attr.page_size, FmrBuilder::page_size)
        .or_default(attr.max_maps, FmrBuilder::max_maps);
    builder.access = attr.access;
    // SAFETY: By this function's contract.
    builder.supplied = unsafe { supplied(&attr.via) }?;
    Ok(builder)
}

/// # Safety
///
/// `via` is as its header describes.
pub(super) unsafe fn supplied(via: &ibal_supplied_queue) -> Result<Option<Supplied>> {
    if via.queue.is_null() && via.run.is_none() {
        return Ok(None);
    }
    // SAFETY: The caller passes a handle.
    let queue = unsafe { borrow::<QueueInner, _>(via.queue) }?.arc().clone();
    let runner = via.run.map(|run| {
        // SAFETY: The header asks the same of `run`.
        (unsafe { UlpPoster::new(run, via.context) }, via.max_chain)
    });
    Ok(Some(Supplied { queue, runner }))
}

/// # Safety
///
/// `first` is null, or points to `count` values that do not change for `'a`.
#[inline]
pub(super) unsafe fn list<'a, T>(first: *const T, count: u32) -> Result<&'a [T]> {
    match (first.is_null(), count) {
        (_, 0) => Ok(&[]),
        (true, _) => Err(log_err!(EINVAL, "a list is null")),
        // SAFETY: By this function's contract.
        (false, _) => Ok(unsafe { core::slice::from_raw_parts(first, count as usize) }),
    }
}

#[inline]
fn export_mapping(
    RawFmrLease {
        mapping,
        slot,
        serial,
    }: RawFmrLease,
) -> ibal_fmr_mapping {
    ibal_fmr_mapping {
        iova: mapping.address,
        length: mapping.size,
        lkey: mapping.lkey,
        rkey: mapping.rkey,
        serial,
        slot,
    }
}

type Done = Option<unsafe extern "C" fn(*mut c_void, c_int)>;

/// # Safety
///
/// Any thread may call `done(context, errno)` once.
unsafe fn callback(done: Done, context: *mut c_void) -> Result<impl FnOnce(Result) + Send> {
    // SAFETY: The caller allows that call.
    let callback = unsafe { Callback::from_c_with_status(done.ok_or(EINVAL)?, context) };
    Ok(move |outcome| callback.call_with(outcome))
}

/// # Safety
///
/// As for [`callback`], and until that call `mapping` is null or a place for the answer.
unsafe fn map_callback(
    mapping: *mut ibal_fmr_mapping,
    done: Done,
    context: *mut c_void,
) -> Result<impl FnOnce(Result<RawFmrLease>) + Send> {
    let place = ReadOnce::new(NonNull::new(mapping).ok_or(EINVAL)?.as_ptr());
    // SAFETY: The caller allows the call.
    let done = unsafe { callback(done, context) }?;
    Ok(move |grant: Result<RawFmrLease>| {
        // SAFETY: The place is valid until `done` is called.
        done(grant.map(|grant| unsafe { place.get().write(export_mapping(grant)) }));
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_create(
    domain: *mut ibal_domain,
    attr: *const ibal_fmr_attr,
) -> *mut ibal_fmr {
    export(|| {
        // SAFETY: The caller passes a handle, and null or valid attributes.
        let (domain, attr) = unsafe { (borrow::<DomainInner, _>(domain)?, attr.as_ref()) };
        let defaults = pin_init::zeroed();
        // SAFETY: As above.
        let builder = unsafe { configure(domain.arc(), attr.unwrap_or(&defaults)) }?;
        Ok(builder.build()?.0)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_map(
    fmr: *mut ibal_fmr,
    pages: *const u64,
    count: u32,
    iova: u64,
    mapping: *mut ibal_fmr_mapping,
) -> c_int {
    errno(|| {
        let place = NonNull::new(mapping).ok_or(EINVAL)?;
        // SAFETY: The caller passes a handle.
        let fmr = unsafe { borrow::<FmrInner, _>(fmr) }?;
        // SAFETY: The caller passes that many pages, and keeps them until the key is dead.
        let made = fmr.map(unsafe { MapRequest::raw(list(pages, count)?, iova) })?;
        // SAFETY: The caller passes a place for the answer.
        unsafe { place.write(export_mapping(RawFmrLease::unpooled(made))) };
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_map_async(
    fmr: *mut ibal_fmr,
    pages: *const u64,
    count: u32,
    iova: u64,
    mapping: *mut ibal_fmr_mapping,
    done: Done,
    context: *mut c_void,
) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a handle.
        let fmr = unsafe { borrow::<FmrInner, _>(fmr) }?;
        // SAFETY: The caller passes that many pages, and keeps them until the key is dead.
        let request = unsafe { MapRequest::raw(list(pages, count)?, iova) };
        // SAFETY: The caller keeps `mapping` for `done`, which any thread may call.
        let done = unsafe { map_callback(mapping, done, context) }?;
        fmr.arc().map_async(request, done)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_unmap(fmr: *mut ibal_fmr) -> c_int {
    // SAFETY: The caller passes a handle.
    errno(|| unsafe { borrow::<FmrInner, _>(fmr) }?.unmap())
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_unmap_async(
    fmr: *mut ibal_fmr,
    done: Done,
    context: *mut c_void,
) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a handle, and any thread may call `done`.
        let (fmr, done) = unsafe { (borrow::<FmrInner, _>(fmr)?, callback(done, context)?) };
        fmr.arc().unmap_async(done)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_unmap_all(fmrs: *const *mut ibal_fmr, count: u32) -> c_int {
    errno(|| {
        // SAFETY: The caller passes that many handles.
        let fmrs = unsafe { list(fmrs, count) }?;
        FmrInner::unmap_all(fmrs.iter().map(|&fmr| {
            // SAFETY: Each is a handle.
            let fmr = Arc::as_ptr(unsafe { borrow::<FmrInner, _>(fmr) }?.arc());
            // SAFETY: The caller's handle keeps the FMR for the length of the call.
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
        // SAFETY: The caller passes a handle, and null or valid attributes.
        let (domain, attr) = unsafe { (borrow::<DomainInner, _>(domain)?, attr.as_ref()) };
        let defaults = pin_init::zeroed();
        let attr = attr.unwrap_or(&defaults);
        // SAFETY: As above.
        let mut builder = FmrPool::builder(unsafe { configure(domain.arc(), &attr.fmr) }?)
            .or_default(attr.size, FmrPoolBuilder::size)
            .or_default(attr.min, FmrPoolBuilder::min)
            .or_default(attr.dirty_watermark, FmrPoolBuilder::dirty_watermark)
            .or_default(attr.max_age_ms, FmrPoolBuilder::max_age_msecs);
        if let Some(flushed) = attr.flushed {
            let context = ReadOnce::new(attr.context);
            // SAFETY: The caller allows these calls until the pool is torn down.
            builder = builder.on_flush(move || unsafe { flushed(context.get()) });
        }
        Ok(builder.cache(attr.cache).build()?.0)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_pool_map(
    pool: *mut ibal_fmr_pool,
    pages: *const u64,
    count: u32,
    iova: u64,
    mapping: *mut ibal_fmr_mapping,
) -> c_int {
    errno(|| {
        let place = NonNull::new(mapping).ok_or(EINVAL)?;
        // SAFETY: The caller passes a handle.
        let pool = unsafe { borrow::<FmrPoolInner, _>(pool) }?;
        // SAFETY: The caller passes that many pages, and keeps them until the key is dead.
        let request = unsafe { MapRequest::raw(list(pages, count)?, iova) };
        let grant = pool.arc().map(request)?;
        // SAFETY: The caller passes a place for the answer.
        unsafe { place.write(export_mapping(grant)) };
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_pool_map_async(
    pool: *mut ibal_fmr_pool,
    pages: *const u64,
    count: u32,
    iova: u64,
    mapping: *mut ibal_fmr_mapping,
    done: Done,
    context: *mut c_void,
) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a handle.
        let pool = unsafe { borrow::<FmrPoolInner, _>(pool) }?;
        // SAFETY: The caller passes that many pages, and keeps them until the key is dead.
        let request = unsafe { MapRequest::raw(list(pages, count)?, iova) };
        // SAFETY: The caller keeps `mapping` for `done`, which any thread may call.
        let done = unsafe { map_callback(mapping, done, context) }?;
        pool.arc().map_async(request, done)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_pool_release(
    pool: *mut ibal_fmr_pool,
    mapping: *mut ibal_fmr_mapping,
) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a handle, and null or a mapping that nobody else uses.
        let (pool, mapping) = unsafe { (borrow::<FmrPoolInner, _>(pool)?, mapping.as_mut()) };
        let mapping = mapping.ok_or(EINVAL)?;
        let released = pool.arc().release_grant(mapping.slot, mapping.serial);
        if released != Err(EINVAL) {
            // A second release must not end somebody else's use of a shared mapping.
            mapping.serial = 0;
        }
        released
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_pool_release_async(
    pool: *mut ibal_fmr_pool,
    mapping: *mut ibal_fmr_mapping,
    done: Done,
    context: *mut c_void,
) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a handle, and any thread may call `done`.
        let (pool, done) = unsafe { (borrow::<FmrPoolInner, _>(pool)?, callback(done, context)?) };
        let mapping = NonNull::new(mapping).ok_or(EINVAL)?.as_ptr();
        // SAFETY: Nobody else uses the mapping. It is marked now, since `done` may free it.
        let (slot, serial) = unsafe { ((*mapping).slot, core::mem::take(&mut (*mapping).serial)) };
        let started = pool.arc().release_async(slot, serial, done);
        // SAFETY: After a failure `done` is not called, so the mapping is still there.
        started.inspect_err(|_| unsafe { (*mapping).serial = serial })
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fmr_pool_flush(pool: *mut ibal_fmr_pool) -> c_int {
    // SAFETY: The caller passes a handle.
    errno(|| unsafe { borrow::<FmrPoolInner, _>(pool) }?.arc().flush())
}
