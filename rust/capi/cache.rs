// SPDX-License-Identifier: GPL-2.0

//! The registration cache.

use super::{
    borrow, check_prototypes, errno, export, fmr::supplied, region::export_extent, OrDefault,
};
use crate::{
    bindings::{
        self, ibal_cache, ibal_cache_attr, ibal_cache_owner, ibal_domain, ibal_lease, ibal_space,
    },
    mr::cache::{
        builder::CacheBuilder, owner::CacheOwnerInner, state::RawLease, CacheInner, CacheRange,
    },
    sys::{inline_fn::InlineFn, log::log_err, read_once::ReadOnce},
    verbs::domain::DomainInner,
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
/// Kernel memory that is leased is kept as the header describes.
#[inline]
unsafe fn range(space: ibal_space, start: c_ulong, len: usize) -> Result<CacheRange> {
    match space {
        bindings::IBAL_SPACE_USER => Ok(CacheRange::user(UserPtr::from_addr(start), len)),
        // SAFETY: By this function's contract.
        bindings::IBAL_SPACE_KERNEL => Ok(unsafe { CacheRange::kernel(start as *mut u8, len) }),
        _ => Err(log_err!(EINVAL, "an address space is unknown")),
    }
}

/// What writes a lease to `place`.
///
/// # Safety
///
/// `place` is null, or valid for writes while the result lives.
#[inline]
unsafe fn delivery(place: *mut ibal_lease) -> Result<impl FnOnce(RawLease)> {
    let place = NonNull::new(place).ok_or(EINVAL)?;
    Ok(move |grant: RawLease| {
        let lease = ibal_lease {
            extent: export_extent(grant.extent),
            serial: grant.serial,
            slot: grant.slot,
        };
        // SAFETY: By this function's contract.
        unsafe { place.write(lease) };
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_cache_create(
    domain: *mut ibal_domain,
    attr: *const ibal_cache_attr,
) -> *mut ibal_cache {
    export(|| {
        // SAFETY: The caller passes a handle, and null or valid attributes.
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
        // SAFETY: As above.
        builder.supplied = unsafe { supplied(&attr.via) }?;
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
    // SAFETY: The caller passes a handle.
    let removed = unsafe { borrow::<CacheInner, _>(cache) }.and_then(|cache| {
        // SAFETY: Nothing is leased.
        cache.flush(unsafe { range(space, start, length) }?)
    });
    removed.map_or_else(Error::to_errno, |count| {
        count.try_into().unwrap_or(c_int::MAX)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_cache_owner_create(cache: *mut ibal_cache) -> *mut ibal_cache_owner {
    // SAFETY: The caller passes a handle.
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
        // SAFETY: The caller passes a handle and a place for the answer, and keeps the memory.
        let (owner, deliver, range) = unsafe {
            (
                borrow::<CacheOwnerInner, _>(owner)?,
                delivery(lease)?,
                range(space, start, length)?,
            )
        };
        owner.lease(range, access, deliver)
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
        // SAFETY: The caller passes a handle and a place for the answer, and keeps the memory.
        let (owner, deliver, range) = unsafe {
            (
                borrow::<CacheOwnerInner, _>(owner)?,
                delivery(lease)?,
                range(space, start, length)?,
            )
        };
        owner.find(range, access).map(deliver)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_lease_is_stale(
    owner: *mut ibal_cache_owner,
    lease: *const ibal_lease,
) -> bool {
    // SAFETY: The caller passes a handle, and null or a lease.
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
        // SAFETY: The caller passes a handle, and null or a lease that nobody else uses.
        let (owner, lease) = unsafe { (borrow::<CacheOwnerInner, _>(owner)?, lease.as_mut()) };
        let lease = lease.ok_or(EINVAL)?;
        let outcome = match owner.give_back(lease.slot, lease.serial) {
            true => Ok(()),
            false => owner.arc().revoke(lease.slot, lease.serial),
        };
        if outcome != Err(EINVAL) {
            // A second release must not end another lease on the same entry.
            lease.serial = 0;
        }
        outcome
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
        // SAFETY: The caller passes a handle.
        let owner = unsafe { borrow::<CacheOwnerInner, _>(owner) }?;
        let (lease, done) = (
            NonNull::new(lease).ok_or(EINVAL)?.as_ptr(),
            done.ok_or(EINVAL)?,
        );
        // `done` may free the lease and put the handle before we return, so we clear the one and
        // take our own reference to the other first.
        // SAFETY: The caller passes a lease that nobody else uses.
        let (slot, serial) = unsafe { ((*lease).slot, core::mem::take(&mut (*lease).serial)) };
        let (owner, context, mut place) = (
            owner.arc().clone(),
            ReadOnce::new(context),
            InlineFn::empty(),
        );
        // SAFETY: The caller allows the one call, which the owner's teardown waits for.
        place.put(move |outcome: &Result| unsafe { done(context.get(), errno(|| *outcome)) });
        owner
            .release_async(slot, serial, &mut place)
            .inspect_err(|_| {
                // SAFETY: `done` is not called, so the lease is still there.
                unsafe { (*lease).serial = serial };
            })
    })
}
