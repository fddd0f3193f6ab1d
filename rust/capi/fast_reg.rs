// SPDX-License-Identifier: GPL-2.0

//! Fast-registration pools, and getting and putting their MRs.

use super::{borrow, check_prototypes, errno, export, not_a, tag_of, try_borrow, OrDefault};
use crate::{
    bindings::{self, ibal_fast_reg_attr, ibal_fast_reg_info, ibal_fast_reg_pool, ibal_mr},
    mr::fast_reg::{
        builder::FastRegBuilder, chain::MrChain, mr::Mr, options::Demand, waiter::MrWaiterInner,
        FastRegInner, FastRegPool,
    },
    pool::EntryGuard,
    sys::{log::log_err, read_once::ReadOnce},
    verbs::{domain::DomainInner, kinds, queue::QueueInner},
};
use core::{mem::ManuallyDrop, ptr::NonNull};
use kernel::{alloc::NumaNode, prelude::*, sync::Arc};

check_prototypes!(
    ibal_fast_reg_pool_create,
    ibal_fast_reg_pool_query,
    ibal_fast_reg_reserve,
    ibal_mr_get,
    ibal_mr_get_many,
    ibal_mr_get_wait,
    ibal_mr_waiter_create,
    ibal_mr_get_or_call,
    ibal_mr_put,
);

/// Gives C a set, by its first MR. That has its tag only until the set is given up, which catches
/// most second puts.
#[inline]
fn export_set(set: Result<MrChain>) -> *mut ibal_mr {
    match set.and_then(|set| set.into_first().ok_or(EINVAL)) {
        Ok(first) => {
            first.0.item().tag.set(kinds::MR_TAG);
            first.0.into_raw().as_ptr().cast()
        }
        Err(error) => error.to_ptr(),
    }
}

/// Shows C an MR that is further down a set.
pub(super) fn export_member(mr: &Mr) -> *mut ibal_mr {
    mr.0.item().tag.set(kinds::MR_MEMBER_TAG);
    mr.0.as_raw().cast()
}

/// Borrows any MR of the caller's set for the length of a call.
///
/// # Safety
///
/// As for [`borrow`].
#[inline]
pub(super) unsafe fn borrow_member(mr: *const ibal_mr) -> Result<ManuallyDrop<Mr>> {
    // SAFETY: All that ibal gives to C starts with a tag.
    let tag = unsafe { tag_of(mr) };
    if !matches!(tag, Some(kinds::MR_TAG | kinds::MR_MEMBER_TAG)) {
        return Err(not_a(c"MR that is out"));
    }
    // SAFETY: Only MRs have these tags, and the result is not dropped by itself.
    let held = unsafe { EntryGuard::from_raw(NonNull::new_unchecked(mr.cast_mut().cast())) };
    Ok(ManuallyDrop::new(Mr(held)))
}

/// Borrows the caller's set for the length of a call, which must leave its first MR in it.
///
/// # Safety
///
/// As for [`borrow`], and nothing else uses the set during the borrow.
#[inline]
pub(super) unsafe fn borrow_set(set: *const ibal_mr) -> Result<ManuallyDrop<MrChain>> {
    // SAFETY: All that ibal gives to C starts with a tag.
    if unsafe { tag_of(set) } != Some(kinds::MR_TAG) {
        return Err(not_a(c"set of MRs that is out"));
    }
    // SAFETY: By this function's contract.
    let first = ManuallyDrop::into_inner(unsafe { borrow_member(set) }?);
    Ok(ManuallyDrop::new(first.into()))
}

/// # Safety
///
/// As for [`borrow_set`]; on success the caller no longer has the set.
#[inline]
pub(super) unsafe fn take_set(set: *const ibal_mr) -> Result<MrChain> {
    // SAFETY: By this function's contract.
    let set = ManuallyDrop::into_inner(unsafe { borrow_set(set) }?);
    set.iter().for_each(|mr| mr.0.item().tag.set(0));
    Ok(set)
}

fn configure<'a>(
    mut builder: FastRegBuilder<'a>,
    attr: &ibal_fast_reg_attr,
) -> Result<FastRegBuilder<'a>> {
    const FLAGS: u32 = bindings::IBAL_FAST_REG_SG_GAPS
        | bindings::IBAL_FAST_REG_NUMA_NODE
        | bindings::IBAL_FAST_REG_INTEGRITY
        | bindings::IBAL_FAST_REG_UNSAFE_LAZY_REMOTE;
    if attr.flags & !FLAGS != 0 {
        return Err(log_err!(EINVAL, "unknown flags {:#x}", attr.flags));
    }
    builder = builder
        .or_default(attr.min, FastRegBuilder::min)
        .or_default(attr.max, FastRegBuilder::max)
        .or_default(attr.max_pages, FastRegBuilder::max_pages)
        .or_default(attr.page_size, FastRegBuilder::page_size);
    for pages in attr.size_classes {
        builder = builder.or_default(pages, FastRegBuilder::size_class);
    }
    if attr.flags & bindings::IBAL_FAST_REG_NUMA_NODE != 0 {
        builder = builder.numa_node(match attr.numa_node {
            bindings::NUMA_NO_NODE => NumaNode::NO_NODE,
            node => NumaNode::new(node)?,
        });
    }
    let has = |flag| attr.flags & flag != 0;
    // SAFETY: The pool goes to C, whose header states the risk.
    let builder = unsafe { builder.lazy_remote(has(bindings::IBAL_FAST_REG_UNSAFE_LAZY_REMOTE)) };
    Ok(builder
        .integrity(has(bindings::IBAL_FAST_REG_INTEGRITY))
        .sg_gaps(has(bindings::IBAL_FAST_REG_SG_GAPS)))
}

#[no_mangle]
unsafe extern "C" fn ibal_fast_reg_pool_create(
    domain: *mut bindings::ibal_domain,
    attr: *const ibal_fast_reg_attr,
) -> *mut ibal_fast_reg_pool {
    export(|| {
        // SAFETY: The caller passes a handle, and null or valid attributes.
        let (domain, attr) = unsafe { (borrow::<DomainInner, _>(domain)?, attr.as_ref()) };
        let defaults = pin_init::zeroed();
        let builder = FastRegBuilder::new(domain.arc());
        Ok(configure(builder, attr.unwrap_or(&defaults))?.build()?.0)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fast_reg_pool_query(
    pool: *mut ibal_fast_reg_pool,
    info: *mut ibal_fast_reg_info,
) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a handle.
        let pool = unsafe { borrow::<FastRegInner, _>(pool) }?;
        let (shared, stats) = (pool.shared(), pool.stats());
        let found = ibal_fast_reg_info {
            max_pages: pool.max_pages(),
            page_size: shared.page_size,
            slots_per_mr: FastRegPool::SLOTS_PER_MR,
            sg_gaps: shared.gaps,
            allocated: stats.allocated as u32,
            out: stats.out as u32,
        };
        // SAFETY: The caller passes null or a place for the answer.
        unsafe { NonNull::new(info).ok_or(EINVAL)?.write(found) };
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_fast_reg_reserve(
    pool: *mut ibal_fast_reg_pool,
    count: u32,
) -> *mut ibal_fast_reg_pool {
    // SAFETY: The caller passes a handle.
    export(|| unsafe { borrow::<FastRegInner, _>(pool) }?.create_reserve(count))
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_get(pool: *mut ibal_fast_reg_pool, pages: u32) -> *mut ibal_mr {
    // SAFETY: The caller passes a handle.
    match unsafe { try_borrow::<FastRegInner, _>(pool) }.and_then(|pool| pool.get_cached(pages)) {
        Some(mr) => export_set(Ok(mr.into())),
        // SAFETY: As above.
        None => unsafe { get_any(pool, pages) },
    }
}

/// Out of line, so that the usual get needs no stack frame.
///
/// # Safety
///
/// As for [`borrow`].
#[cold]
#[inline(never)]
unsafe fn get_any(pool: *mut ibal_fast_reg_pool, pages: u32) -> *mut ibal_mr {
    // SAFETY: By this function's contract.
    let pool = unsafe { borrow::<FastRegInner, _>(pool) };
    export_set(pool.and_then(|pool| pool.get(pages)).map(MrChain::from))
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_get_many(
    pool: *mut ibal_fast_reg_pool,
    pages: u32,
    count: u32,
) -> *mut ibal_mr {
    // SAFETY: The caller passes a handle.
    let pool = unsafe { borrow::<FastRegInner, _>(pool) };
    export_set(pool.and_then(|pool| pool.get_many(Demand { count, pages })))
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_get_wait(
    pool: *mut ibal_fast_reg_pool,
    pages: u32,
    count: u32,
    queue: *mut bindings::ibal_queue,
    timeout_ms: c_uint,
) -> *mut ibal_mr {
    let get = || {
        // SAFETY: The caller passes a handle.
        let pool = unsafe { borrow::<FastRegInner, _>(pool) }?;
        // SAFETY: The caller passes null or a handle.
        let borrow_queue = || unsafe { borrow::<QueueInner, _>(queue) };
        let queue = (!queue.is_null()).then(borrow_queue).transpose()?;
        let timeout = (timeout_ms != 0).then_some(timeout_ms);
        pool.get_wait(
            Demand { count, pages },
            queue.as_ref().map(|queue| &***queue),
            timeout,
        )
    };
    export_set(get())
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_waiter_create(
    pool: *mut ibal_fast_reg_pool,
    available: Option<unsafe extern "C" fn(*mut c_void, *mut ibal_mr)>,
    context: *mut c_void,
) -> *mut bindings::ibal_mr_waiter {
    export(|| {
        // SAFETY: The caller passes a handle.
        let pool = unsafe { borrow::<FastRegInner, _>(pool) }?;
        let (available, context) = (available.ok_or(EINVAL)?, ReadOnce::new(context));
        // SAFETY: The header lets any thread make this call until the waiter is released.
        let handler = move |mrs| unsafe { available(context.get(), export_set(mrs)) };
        MrWaiterInner::create(&pool, Arc::new(handler, GFP_KERNEL)?)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_get_or_call(
    waiter: *mut bindings::ibal_mr_waiter,
    pages: u32,
    count: u32,
) -> *mut ibal_mr {
    // SAFETY: The caller passes a handle.
    let waiter = unsafe { borrow::<MrWaiterInner, _>(waiter) };
    let now = waiter.and_then(|waiter| waiter.arc().get(Demand { count, pages }));
    now.transpose().map_or(core::ptr::null_mut(), export_set)
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_put(set: *mut ibal_mr) -> c_int {
    // SAFETY: The caller passes a set, and gives it up.
    if let Some(mr) = unsafe { take_single_idle(set) } {
        drop(mr);
        return 0;
    }
    // SAFETY: As above.
    unsafe { put_any(set) }
}

/// The usual put: one MR, which needs nothing done to it.
///
/// # Safety
///
/// As for [`take_set`].
#[inline]
unsafe fn take_single_idle(set: *mut ibal_mr) -> Option<Mr> {
    // SAFETY: By this function's contract.
    unsafe { tag_of(set) }.filter(|tag| *tag == kinds::MR_TAG)?;
    // SAFETY: By this function's contract.
    let first = unsafe { borrow_member(set) }.ok()?;
    first.is_alone_and_idle().then(|| {
        first.0.item().tag.set(0);
        ManuallyDrop::into_inner(first)
    })
}

/// # Safety
///
/// As for [`take_set`].
#[inline(never)]
unsafe fn put_any(set: *mut ibal_mr) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a set, and gives it up unless that is refused.
        unsafe { take_set(set) }?.put().unwrap_or_else(|set| {
            export_set(Ok(set));
            Err(log_err!(EBUSY, "an MR is put while its key may be valid"))
        })
    })
}
