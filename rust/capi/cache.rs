// SPDX-License-Identifier: GPL-2.0

//! The C API of the registration cache. `rdma/ibal_cache.h` has the contracts.

use super::{
    borrow, check_prototypes, errno, export, fmr::supplied_queue, region::export_extent, OrDefault,
};
use crate::{
    bindings::{
        self, ibal_cache, ibal_cache_attr, ibal_cache_owner, ibal_domain, ibal_lease, ibal_space,
    },
    mr::cache::{
        builder::CacheBuilder, owner::CacheOwnerInner, state::RawLease, CacheInner, CacheRange,
    },
    sys::{log_err, InlineFn, ReadOnce},
    verbs::DomainInner,
};
use core::ptr::NonNull;
use kernel::{prelude::*, uaccess::UserPtr};

check_prototypes!(
    ibal_cache_create,
    ibal_cache_flush,
    ibal_cache_owner_create,
    ibal_lease_get,
    ibal_lease_find,
    ibal_lease_is_stale,
    ibal_lease_release,
    ibal_lease_release_async,
);

/// # Safety
///
/// If the range is kernel memory and is leased, it stays allocated until its leases are released
/// and it is flushed.
#[inline]
unsafe fn cache_range(space: ibal_space, start: c_ulong, len: usize) -> Result<CacheRange> {
    match space {
        bindings::IBAL_SPACE_USER => Ok(CacheRange::user(UserPtr::from_addr(start), len)),
        // SAFETY: The memory stays allocated until it is flushed, and no Rust reference covers a C
        // caller's buffer.
        bindings::IBAL_SPACE_KERNEL => Ok(unsafe { CacheRange::kernel(start as *mut u8, len) }),
        _ => Err(log_err!(EINVAL, "an address space is unknown")),
    }
}

/// Returns a closure that stores a lease in `out`. Fails with `EINVAL` if that is null.
///
/// # Safety
///
/// `out` is null, or valid for writes while the closure lives.
#[inline]
unsafe fn lease_writer(out: *mut ibal_lease) -> Result<impl FnOnce(RawLease)> {
    let out = NonNull::new(out).ok_or(EINVAL)?;
    Ok(move |raw: RawLease| {
        let lease = ibal_lease {
            extent: export_extent(raw.extent),
            serial: raw.serial,
            slot: raw.slot,
        };
        // SAFETY: `out` is not null, so it is valid for writes.
        unsafe { out.write(lease) };
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_cache_create(
    domain: *mut ibal_domain,
    attr: *const ibal_cache_attr,
) -> *mut ibal_cache {
    export(|| {
        // SAFETY: `domain` is a handle that outlasts the call, and `attr` is null or readable.
        let (domain, attr) = unsafe { (borrow::<DomainInner, _>(domain)?, attr.as_ref()) };
        let defaults = pin_init::zeroed();
        let attr = attr.unwrap_or(&defaults);
        if attr.flags & !bindings::IBAL_CACHE_UNSAFE_LAZY_REMOTE != 0 {
            return Err(log_err!(EINVAL, "unknown flags {:#x}", attr.flags));
        }
        let mut builder = CacheBuilder::new(domain.arc())
            .or_default(attr.max_entries, CacheBuilder::max_entries)
            .or_default(attr.max_bytes, CacheBuilder::max_bytes)
            .covering(attr.covering)
            .lazy_remote(attr.flags & bindings::IBAL_CACHE_UNSAFE_LAZY_REMOTE != 0);
        // SAFETY: `via.queue` is null or a handle, and `via.run` is null or stays callable with
        // `via.context` while the cache lives.
        builder.supplied = unsafe { supplied_queue(&attr.via) }?;
        Ok(builder.build()?.0)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_cache_flush(
    cache: *mut ibal_cache,
    space: ibal_space,
    start: c_ulong,
    length: usize,
) -> c_int {
    // SAFETY: `cache` is a handle that outlasts the call.
    let removed = unsafe { borrow::<CacheInner, _>(cache) }.and_then(|cache| {
        // SAFETY: A flush does not lease the range.
        cache.flush(unsafe { cache_range(space, start, length) }?)
    });
    removed.map_or_else(Error::to_errno, |n| n.try_into().unwrap_or(c_int::MAX))
}

#[no_mangle]
unsafe extern "C" fn ibal_cache_owner_create(cache: *mut ibal_cache) -> *mut ibal_cache_owner {
    // SAFETY: `cache` is a handle that outlasts the call.
    export(|| CacheOwnerInner::create(unsafe { borrow::<CacheInner, _>(cache) }?.arc()))
}

#[no_mangle]
unsafe extern "C" fn ibal_lease_get(
    owner: *mut ibal_cache_owner,
    space: ibal_space,
    start: c_ulong,
    length: usize,
    access: u32,
    lease: *mut ibal_lease,
) -> c_int {
    errno(|| {
        // SAFETY: `owner` is a handle that outlasts the call.
        let owner = unsafe { borrow::<CacheOwnerInner, _>(owner) }?;
        // SAFETY: `lease` is null or writable.
        let write = unsafe { lease_writer(lease) }?;
        // SAFETY: The caller keeps leased kernel memory allocated until it has flushed it.
        let range = unsafe { cache_range(space, start, length) }?;
        owner.lease(range, access, write)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_lease_find(
    owner: *mut ibal_cache_owner,
    space: ibal_space,
    start: c_ulong,
    length: usize,
    access: u32,
    lease: *mut ibal_lease,
) -> c_int {
    errno(|| {
        // SAFETY: `owner` is a handle that outlasts the call.
        let owner = unsafe { borrow::<CacheOwnerInner, _>(owner) }?;
        // SAFETY: `lease` is null or writable.
        let write = unsafe { lease_writer(lease) }?;
        // SAFETY: The caller keeps leased kernel memory allocated until it has flushed it.
        let range = unsafe { cache_range(space, start, length) }?;
        owner.find(range, access).map(write)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_lease_is_stale(
    owner: *mut ibal_cache_owner,
    lease: *const ibal_lease,
) -> bool {
    // SAFETY: `owner` is a handle that outlasts the call, and `lease` is null or readable.
    match unsafe { (borrow::<CacheOwnerInner, _>(owner), lease.as_ref()) } {
        (Ok(owner), Some(lease)) => owner.is_stale(lease.slot, lease.serial),
        _ => true,
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_lease_release(
    owner: *mut ibal_cache_owner,
    lease: *mut ibal_lease,
) -> c_int {
    errno(|| {
        // SAFETY: `owner` is a handle that outlasts the call, and `lease` is null or ours alone.
        let (owner, lease) = unsafe { (borrow::<CacheOwnerInner, _>(owner)?, lease.as_mut()) };
        let lease = lease.ok_or(EINVAL)?;
        let result = owner.release_sync(lease.slot, lease.serial);
        if result != Err(EINVAL) {
            // A second release must not end another lease on the same entry.
            lease.serial = 0;
        }
        result
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_lease_release_async(
    owner: *mut ibal_cache_owner,
    lease: *mut ibal_lease,
    done: Option<unsafe extern "C" fn(*mut c_void, c_int)>,
    context: *mut c_void,
) -> c_int {
    errno(|| {
        // `done` may put the handle and free the lease before we return. So take a reference to the
        // owner, and clear the lease, beforehand.
        // SAFETY: `owner` is a handle, which stays valid until `done` is called.
        let owner = unsafe { borrow::<CacheOwnerInner, _>(owner) }?;
        let owner = owner.arc().clone();
        let lease = NonNull::new(lease).ok_or(EINVAL)?.as_ptr();
        let done = done.ok_or(EINVAL)?;
        // SAFETY: `lease` is not null, so it is a lease that nobody else accesses.
        let (slot, serial) = unsafe { ((*lease).slot, core::mem::take(&mut (*lease).serial)) };
        // The wrapper makes the pointer `Send`.
        let context = ReadOnce::new(context);
        let mut callback = InlineFn::empty();
        // SAFETY: `done` may be called once with `context` until the owner's teardown ends, and
        // that waits for the call.
        callback.put(move |result: &Result| unsafe { done(context.get(), errno(|| *result)) });
        let result = owner.release_async(slot, serial, &mut callback);
        if result.is_err() {
            // SAFETY: `done` was not called, so the lease has not been freed.
            unsafe { (*lease).serial = serial };
        }
        result
    })
}
