// SPDX-License-Identifier: GPL-2.0

//! `<rdma/ibal_fast_reg.h>`: fast-registration pools, and getting and putting their MRs.
//!
//! A `struct ibal_mr *` points to the type tag of an MR's pool entry. A set is an [`MrChain`], and
//! C holds it by its first MR. The tag is `MR_TAG` only while C owns the set, which catches most
//! double puts. An MR from `ibal_mr_next()` has `MR_MEMBER_TAG`, so it cannot be used as a set.

use super::{
    borrow, check_prototypes, errno, export, is_pointer, not_a, tag_of, try_borrow, OrDefault,
};
use crate::{
    bindings::{self, ibal_fast_reg_attr, ibal_fast_reg_info, ibal_fast_reg_pool, ibal_mr},
    mr::fast_reg::{
        builder::FastRegBuilder, chain::MrChain, mr::Mr, options::Demand, waiter::MrWaiterInner,
        FastRegInner, FastRegPool,
    },
    pool::EntryGuard,
    sys::{cold_path, log_err, ReadOnce},
    verbs::{kinds, DomainInner, QueueInner},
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

/// Passes the ownership of a set to C, or returns an error pointer.
#[inline]
fn export_set(set: Result<MrChain>) -> *mut ibal_mr {
    match set.and_then(|set| set.into_first().ok_or(EINVAL)) {
        Ok(first) => {
            first.entry().tag.set(kinds::MR_TAG);
            first.0.into_raw().as_ptr().cast()
        }
        Err(error) => error.to_ptr(),
    }
}

/// Returns a pointer to an MR that is not the first of its set. The set still owns the MR.
pub(super) fn export_member(mr: &Mr) -> *mut ibal_mr {
    mr.entry().tag.set(kinds::MR_MEMBER_TAG);
    mr.0.as_raw().cast()
}

/// Borrows any MR of the caller's set, for the duration of a call.
///
/// # Safety
///
/// `mr` must be null, an error pointer, or a pointer from ibal that stays valid during the borrow.
#[inline]
pub(super) unsafe fn borrow_member(mr: *const ibal_mr) -> Result<ManuallyDrop<Mr>> {
    // SAFETY: Every pointer that ibal gives to C points to a tag.
    let tag = unsafe { tag_of(mr) };
    if !matches!(tag, Some(kinds::MR_TAG | kinds::MR_MEMBER_TAG)) {
        return Err(not_a(c"MR that is out"));
    }
    // SAFETY: Only an MR that C holds has one of these tags, and `ManuallyDrop` keeps the guard
    // from putting it back.
    let guard = unsafe { EntryGuard::from_raw(NonNull::new_unchecked(mr.cast_mut().cast())) };
    Ok(ManuallyDrop::new(Mr(guard)))
}

/// Borrows the caller's set, for the duration of a call that leaves its first MR in place.
///
/// # Safety
///
/// `set` must be null, an error pointer, or a pointer from ibal that stays valid during the borrow.
/// Nothing else may use the set meanwhile.
#[inline]
pub(super) unsafe fn borrow_set(set: *const ibal_mr) -> Result<ManuallyDrop<MrChain>> {
    // SAFETY: Every pointer that ibal gives to C points to a tag.
    if unsafe { tag_of(set) } != Some(kinds::MR_TAG) {
        return Err(not_a(c"set of MRs that is out"));
    }
    // SAFETY: `set` is a pointer from ibal, and stays valid during the borrow.
    let first = ManuallyDrop::into_inner(unsafe { borrow_member(set) }?);
    Ok(ManuallyDrop::new(first.into()))
}

/// Borrows the caller's set if it has one MR, for a fast path. Logs nothing.
///
/// # Safety
///
/// `set` must meet the requirements of [`borrow_set`].
#[inline(always)]
pub(super) unsafe fn borrow_single(set: *const ibal_mr) -> Option<ManuallyDrop<Mr>> {
    // SAFETY: Every pointer that ibal gives to C points to a tag.
    unsafe { tag_of(set) }.filter(|tag| *tag == kinds::MR_TAG)?;
    // SAFETY: `set` is a pointer from ibal, and stays valid during the borrow.
    let first = unsafe { borrow_member(set) }.ok()?;
    if first.next().is_some() {
        cold_path();
        return None;
    }
    Some(first)
}

/// Takes the ownership of a set back from C.
///
/// # Safety
///
/// `set` must meet the requirements of [`borrow_set`]. On success, C must not use it again unless
/// it is exported again.
#[inline]
pub(super) unsafe fn take_set(set: *const ibal_mr) -> Result<MrChain> {
    // SAFETY: `set` is null, an error pointer or a valid pointer from ibal, and nothing else uses
    // it.
    let set = ManuallyDrop::into_inner(unsafe { borrow_set(set) }?);
    set.iter().for_each(|mr| mr.entry().tag.set(0));
    Ok(set)
}

pub(super) fn configure<'a>(
    mut builder: FastRegBuilder<'a>,
    attr: &ibal_fast_reg_attr,
) -> Result<FastRegBuilder<'a>> {
    const FLAGS: u32 = bindings::IBAL_FAST_REG_SG_GAPS
        | bindings::IBAL_FAST_REG_NUMA_NODE
        | bindings::IBAL_FAST_REG_INTEGRITY
        | bindings::IBAL_FAST_REG_DMA_MAPPED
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
    let has = |flag| attr.flags & flag != 0;
    if has(bindings::IBAL_FAST_REG_NUMA_NODE) {
        builder = builder.numa_node(match attr.numa_node {
            bindings::NUMA_NO_NODE => NumaNode::NO_NODE,
            node => NumaNode::new(node)?,
        });
    }
    // SAFETY: The pool is given only to C, and the header states the risk.
    let builder = unsafe { builder.lazy_remote(has(bindings::IBAL_FAST_REG_UNSAFE_LAZY_REMOTE)) };
    // C has no call that DMA-maps memory for an integrity MR.
    let dma_mapped = has(bindings::IBAL_FAST_REG_DMA_MAPPED | bindings::IBAL_FAST_REG_INTEGRITY);
    Ok(builder
        .dma_mapped(dma_mapped)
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
        let (geometry, stats) = (pool.geometry(), pool.stats());
        let value = ibal_fast_reg_info {
            max_pages: geometry.pages,
            page_size: geometry.page_size,
            slots_per_mr: FastRegPool::SLOTS_PER_MR,
            // A registration and an invalidation.
            remote_slots_per_mr: 2,
            sg_gaps: geometry.gaps,
            allocated: stats.allocated as u32,
            out: stats.out as u32,
        };
        // SAFETY: The caller passes null or a pointer that is valid for writes.
        unsafe { NonNull::new(info).ok_or(EINVAL)?.write(value) };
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
    match unsafe { try_borrow::<FastRegInner, _>(pool) }.and_then(|pool| pool.get_fast(pages)) {
        Some(mr) => export_set(Ok(mr.into())),
        // SAFETY: The caller passes a handle.
        None => unsafe { get_slow(pool, pages) },
    }
}

/// Out of line, so that the fast path of `ibal_mr_get()` needs no stack frame.
///
/// # Safety
///
/// `pool` must meet the requirement of [`borrow`].
#[cold]
#[inline(never)]
unsafe fn get_slow(pool: *mut ibal_fast_reg_pool, pages: u32) -> *mut ibal_mr {
    // SAFETY: `pool` is null, an error pointer, or a handle that stays valid during the call.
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
        let queue = queue.as_ref().map(|queue| &***queue);
        let timeout = (timeout_ms != 0).then_some(timeout_ms);
        pool.get_wait(Demand { count, pages }, queue, timeout)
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
        let available = available.ok_or(EINVAL)?;
        // Unlike a raw pointer, this is `Send` and `Sync`.
        let context = ReadOnce::new(context);
        // SAFETY: The caller lets any thread call `available` with `context` until the waiter is
        // released, and the waiter drops the handler before that.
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
    let set = waiter.and_then(|waiter| waiter.arc().get(Demand { count, pages }));
    set.transpose().map_or(core::ptr::null_mut(), export_set)
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_put(set: *mut ibal_mr) -> c_int {
    // SAFETY: The caller passes a set, and gives it up.
    if let Some(mr) = unsafe { take_single_idle(set) } {
        drop(mr);
        return 0;
    }
    // SAFETY: The caller passes a set and gives it up, and `take_single_idle` has not taken it.
    unsafe { put_slow(set) }
}

/// The fast path of `ibal_mr_put()`: takes the set only if it is one idle MR.
///
/// # Safety
///
/// `set` must meet the requirements of [`take_set`].
#[inline]
unsafe fn take_single_idle(set: *mut ibal_mr) -> Option<Mr> {
    // SAFETY: `set` is null, an error pointer or a valid pointer from ibal, and nothing else uses
    // it.
    let first = unsafe { borrow_single(set) }.filter(|mr| mr.is_single_and_idle())?;
    first.entry().tag.set(0);
    Some(ManuallyDrop::into_inner(first))
}

/// # Safety
///
/// `set` must meet the requirements of [`take_set`].
#[inline(never)]
unsafe fn put_slow(set: *mut ibal_mr) -> c_int {
    if !is_pointer(set) {
        return 0;
    }
    errno(|| {
        // SAFETY: The caller gives up the set. If the put is refused, it is exported again.
        unsafe { take_set(set) }?.put().unwrap_or_else(|set| {
            export_set(Ok(set));
            Err(log_err!(EBUSY, "an MR is put while its key may be valid"))
        })
    })
}
