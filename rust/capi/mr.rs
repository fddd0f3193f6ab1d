// SPDX-License-Identifier: GPL-2.0

//! `<rdma/ibal_mr.h>`: mapping, registering, invalidating and revoking a set of MRs.
//!
//! Each call translates its arguments for a step of
//! [`MrChain`]. The ULP posts the work requests on its own QP
//! and reports their completions. ibal checks what it can, and otherwise trusts those reports.
//!
//! The calls of a usual I/O first try a shortcut for a set of one MR. Everything else, errors
//! included, is in a `_slow` function that is out of line, so that the shortcut saves few
//! registers.

use super::{
    borrow, check_prototypes, count_or_errno, errno,
    fast_reg::{borrow_member, borrow_set, borrow_single, export_member, take_set},
    try_borrow,
};
use crate::{
    bindings::{self, ibal_mr, ibal_mr_desc, ibal_mr_map_attr, ibal_wr},
    mr::{
        access::Permissions,
        fast_reg::{
            chain::MrChain,
            mr::{Mr, MrDesc},
            options::{Demand, MapParams},
            FastRegInner,
        },
    },
    object::Resource,
    sys::{cold_path, log_err, Callback},
    verbs::{
        BadWrs, PiSgLists, QueueInner, Source, UlpWrChain, UlpWrs, UserMemory, WorkCompletion,
        REMOTE_WRITE,
    },
};
use core::{
    mem::{offset_of, ManuallyDrop},
    ptr::{null_mut, NonNull},
};
use kernel::prelude::*;

check_prototypes!(
    ibal_mr_demand,
    ibal_mr_map,
    ibal_mr_map_integrity,
    ibal_mr_integrity_status,
    ibal_mr_describe,
    ibal_mr_next,
    ibal_mr_register,
    ibal_mr_registered,
    ibal_mr_post_failed,
    ibal_mr_remote_invalidated,
    ibal_mr_invalidate,
    ibal_mr_invalidate_chain,
    ibal_mr_complete,
    ibal_mr_revoke,
    ibal_mr_revoke_async,
);

/// The memory that a `struct ibal_mr_map_attr` describes.
pub(super) enum MapSource<'a> {
    Kernel(Source<'a>),
    User(UserMemory<'a>),
}

impl MapSource<'_> {
    pub(super) fn demand(
        &self,
        pool: &FastRegInner,
        (offset, len): (usize, Option<usize>),
    ) -> Result<Demand> {
        match self {
            Self::Kernel(source) => pool.demand(source.clone(), offset, len),
            Self::User(memory) => pool.demand_user(*memory, offset, len),
        }
    }

    /// Without `try_whole`, the caller knows that the memory does not fit one MR as it is.
    ///
    /// # Safety
    ///
    /// Kernel memory must meet the requirement of [`MrChain::map`].
    #[inline(always)]
    pub(super) unsafe fn map(
        &self,
        mrs: &mut MrChain,
        range: (usize, Option<usize>),
        params: MapParams,
        try_whole: bool,
    ) -> Result<usize> {
        match self {
            // SAFETY: The memory stays allocated and unreferenced for as long as the MRs map it.
            Self::Kernel(source) if try_whole => unsafe { mrs.map(source.clone(), range, params) },
            // SAFETY: The memory stays allocated and unreferenced for as long as the MRs map it.
            Self::Kernel(source) => unsafe { mrs.map_in_parts(source.clone(), range, params) },
            Self::User(memory) => mrs.map_user(*memory, range.0, range.1, params),
        }
    }
}

static_assert!(size_of::<MrDesc>() == size_of::<ibal_mr_desc>());
static_assert!(offset_of!(MrDesc, lkey) == offset_of!(ibal_mr_desc, lkey));
static_assert!(offset_of!(MrDesc, rkey) == offset_of!(ibal_mr_desc, rkey));
static_assert!(offset_of!(MrDesc, id) == offset_of!(ibal_mr_desc, id));

/// Checks the flags of `attr`, and returns its memory.
///
/// # Safety
///
/// Each of `sg`, `pages` and `iter` must be null, or be valid and unchanged while `attr` is
/// borrowed. A list must have `count` entries, which must be DMA-mapped if the flags say so.
#[inline(always)]
pub(super) unsafe fn map_source(attr: &ibal_mr_map_attr) -> Result<MapSource<'_>> {
    const FLAGS: u32 = bindings::IBAL_MR_PREFIX
        | bindings::IBAL_MR_DMA_MAPPED
        | bindings::IBAL_MR_ADDRESS
        | bindings::IBAL_MR_READ_SINK;
    let flags_known = attr.flags & !FLAGS == 0;
    let dma_mapped = attr.flags & bindings::IBAL_MR_DMA_MAPPED != 0;
    let has_sg = !attr.sg.is_null();
    let has_pages = !attr.pages.is_null();
    let has_iter = !attr.iter.is_null();
    // SAFETY: Each arm uses the one pointer that is not null. That is valid while `attr` is
    // borrowed, and a list has `count` entries of the kind that `dma_mapped` says.
    Ok(MapSource::Kernel(unsafe {
        match (flags_known, dma_mapped, (has_sg, has_pages, has_iter)) {
            (true, true, (true, false, false)) => Source::mapped_scatterlist(attr.sg, attr.count),
            (true, false, (true, false, false)) => Source::scatterlist(attr.sg, attr.count),
            (true, false, (false, true, false)) => Source::page_list(attr.pages, attr.count),
            (true, false, (false, false, true)) => match UserMemory::of(&*attr.iter) {
                Some(memory) => return Ok(MapSource::User(memory)),
                None => Source::iov_iter(&*attr.iter)?,
            },
            _ => {
                return Err(log_err!(
                    EINVAL,
                    "a mapping has bad flags, or not one source"
                ))
            }
        }
    }))
}

/// The offset, and the length unless the mapping goes to the end of the memory.
#[inline]
pub(super) fn map_range(attr: &ibal_mr_map_attr) -> (usize, Option<usize>) {
    (attr.offset, Some(attr.length).filter(|len| *len != 0))
}

/// The access and the options of a mapping.
#[inline(always)]
pub(super) fn map_params(
    attr: &ibal_mr_map_attr,
    is_iwarp: impl Fn() -> bool,
) -> Result<MapParams> {
    let has = |flag| attr.flags & flag != 0;
    let iwarp_sink = has(bindings::IBAL_MR_READ_SINK) && is_iwarp();
    let sink_access = if iwarp_sink { REMOTE_WRITE } else { 0 };
    Ok(MapParams {
        permissions: Permissions::checked(attr.access | sink_access)?,
        prefix: has(bindings::IBAL_MR_PREFIX),
        address: has(bindings::IBAL_MR_ADDRESS).then_some(attr.address),
    })
}

/// Checks `attr`, and returns its memory and access.
///
/// # Safety
///
/// Each pointer must be null or valid. The lists must have that many DMA-mapped entries, and be
/// unchanged while `attr` is borrowed.
pub(super) unsafe fn integrity_memory(
    attr: &bindings::ibal_mr_integrity_attr,
) -> Result<(PiSgLists<'_>, Permissions)> {
    // SAFETY: The pointer is null or valid.
    let sig_attrs = unsafe { attr.sig_attrs.as_ref() }.ok_or(EINVAL)?;
    let data = (attr.data, attr.data_count.try_into()?);
    let protection = (attr.protection, attr.protection_count.try_into()?);
    if data.0.is_null() || data.1 == 0 || (protection.0.is_null() && protection.1 != 0) {
        return Err(EINVAL);
    }
    // SAFETY: The lists have that many DMA-mapped entries.
    let lists = unsafe { PiSgLists::new(data, protection, *sig_attrs) };
    Ok((lists, Permissions::checked(attr.access)?))
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_demand(
    pool: *mut bindings::ibal_fast_reg_pool,
    attr: *const ibal_mr_map_attr,
    pages: *mut u32,
) -> c_int {
    count_or_errno(|| {
        // SAFETY: The caller passes a handle, and null or valid attributes.
        let (pool, attr) = unsafe { (borrow::<FastRegInner, _>(pool)?, attr.as_ref()) };
        let attr = attr.ok_or(EINVAL)?;
        // SAFETY: The caller passes a valid list or iterator, and keeps it during the call.
        let demand = unsafe { map_source(attr) }?.demand(&pool, map_range(attr))?;
        // SAFETY: The caller passes null or a pointer that is valid for writes.
        unsafe { NonNull::new(pages).ok_or(EINVAL)?.write(demand.pages) };
        Ok(demand.count.min(c_int::MAX as u32))
    })
}

#[inline]
fn len_or_errno(result: Result<usize>) -> isize {
    result.map_or_else(|error| error.to_errno() as isize, |len| len as isize)
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_map(set: *mut ibal_mr, attr: *const ibal_mr_map_attr) -> isize {
    // SAFETY: The caller passes a set, and null or valid attributes.
    let single = unsafe {
        attr.as_ref()
            .and_then(|attr| Some((borrow_single(set)?, attr)))
    };
    if let Some((mr, attr)) = single {
        let others = attr.pages.addr() | attr.iter.addr() | attr.offset | attr.length;
        if others == 0 && !attr.sg.is_null() {
            if attr.flags == bindings::IBAL_MR_DMA_MAPPED {
                // SAFETY: These are the caller's arguments, and `attr` has only a mapped list.
                return unsafe { map_list::<true>(mr, attr) };
            }
            if attr.flags == 0 {
                // SAFETY: These are the caller's arguments, and `attr` has only a list.
                return unsafe { map_list::<false>(mr, attr) };
            }
        }
    }
    cold_path();
    // SAFETY: The caller passes a set, and null or valid attributes.
    unsafe { map_slow(set, attr, true) }
}

/// # Safety
///
/// `mr` and `attr` must meet the requirements of `ibal_mr_map()`. `attr` must have a list, no
/// range, and no flag but `IBAL_MR_DMA_MAPPED` if `MAPPED` is set.
#[inline(never)]
unsafe fn map_list<const MAPPED: bool>(mut mr: ManuallyDrop<Mr>, attr: &ibal_mr_map_attr) -> isize {
    let source = if MAPPED {
        // SAFETY: The caller passes a valid list that is DMA-mapped.
        unsafe { Source::mapped_scatterlist(attr.sg, attr.count) }
    } else {
        // SAFETY: The caller passes a valid list with pages.
        unsafe { Source::scatterlist(attr.sg, attr.count) }
    };
    if let Some(permissions) = Permissions::new(attr.access) {
        // SAFETY: The caller keeps the memory allocated, and does not access it, until the set is
        // idle, put or revoked.
        match unsafe { mr.map_whole(&source, (0, None), permissions, None) } {
            Ok(len) => return len as isize,
            Err(error) if error != E2BIG => return error.to_errno() as isize,
            Err(_) => {}
        }
    }
    cold_path();
    // SAFETY: These are the caller's set and attributes.
    unsafe { map_slow(mr.0.as_raw().cast(), attr, false) }
}

/// # Safety
///
/// `set` and `attr` must meet the requirements of `ibal_mr_map()`.
#[inline(never)]
unsafe fn map_slow(set: *mut ibal_mr, attr: *const ibal_mr_map_attr, try_whole: bool) -> isize {
    let map = || {
        // SAFETY: The caller passes a set, and null or valid attributes.
        let (mut set, attr) = unsafe { (borrow_set(set)?, attr.as_ref().ok_or(EINVAL)?) };
        let (params, range) = (map_params(attr, || set.is_on_iwarp())?, map_range(attr));
        // SAFETY: The caller passes a valid list or iterator, and keeps it during the call. It
        // keeps the memory allocated, and does not access it, until the set is idle, put or revoked.
        unsafe { map_source(attr)?.map(&mut set, range, params, try_whole) }
    };
    len_or_errno(map())
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_map_integrity(
    mr: *mut ibal_mr,
    attr: *const bindings::ibal_mr_integrity_attr,
) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a set, and null or valid attributes.
        let (mut set, attr) = unsafe { (borrow_set(mr)?, attr.as_ref().ok_or(EINVAL)?) };
        // SAFETY: The caller passes lists with that many DMA-mapped entries.
        let (memory, permissions) = unsafe { integrity_memory(attr) }?;
        // SAFETY: The caller keeps the lists mapped, and does not access the memory, until the MR
        // is idle.
        unsafe { set.single_mut()?.map_integrity_sg(&memory, permissions) }
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_integrity_status(
    mr: *mut ibal_mr,
    status: *mut bindings::ib_mr_status,
) -> c_int {
    errno(|| {
        let status = NonNull::new(status).ok_or(EINVAL)?;
        // SAFETY: The caller passes a set.
        let value = unsafe { borrow_set(mr) }?
            .single_mut()?
            .integrity_status()?;
        // SAFETY: The caller passes a pointer that is valid for writes.
        unsafe { status.write(value) };
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_describe(mr: *mut ibal_mr, desc: *mut ibal_mr_desc) -> c_int {
    errno(|| {
        // SAFETY: The caller passes an MR of a set.
        let mr = unsafe { borrow_member(mr) }?;
        if mr.is_idle() {
            return Err(EINVAL);
        }
        // SAFETY: The caller passes null or a pointer that is valid for writes.
        unsafe { NonNull::new(desc).ok_or(EINVAL)?.cast().write(mr.desc()) };
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_next(mr: *mut ibal_mr) -> *mut ibal_mr {
    // SAFETY: The caller passes an MR of a set.
    let mr = unsafe { borrow_member(mr) }.ok();
    mr.and_then(|mr| mr.next().map(export_member))
        .unwrap_or(null_mut())
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_register(
    set: *mut ibal_mr,
    queue: *mut bindings::ibal_queue,
    wrs: *mut ibal_wr,
    capacity: c_uint,
    next: *mut bindings::ib_send_wr,
) -> c_int {
    let fast = || {
        // SAFETY: The caller passes a set and a handle.
        let (mut mr, queue) = unsafe { (borrow_single(set)?, try_borrow::<QueueInner, _>(queue)?) };
        // SAFETY: The caller passes null or an array of `capacity` work requests, for our use
        // alone.
        let mut chain = unsafe { UlpWrChain::for_one(wrs, capacity) }?;
        match mr.try_register(&queue)? {
            Ok(wr) => chain.push(&wr),
            Err(error) => return Some(error.to_errno()),
        }
        Some(chain.continue_with(next) as c_int)
    };
    if let Some(count) = fast() {
        return count;
    }
    cold_path();
    // SAFETY: These are the caller's arguments.
    unsafe { register_slow(set, queue, wrs, capacity, next) }
}

/// # Safety
///
/// The arguments must meet the requirements of `ibal_mr_register()`.
#[inline(never)]
unsafe fn register_slow(
    set: *mut ibal_mr,
    queue: *mut bindings::ibal_queue,
    wrs: *mut ibal_wr,
    capacity: c_uint,
    next: *mut bindings::ib_send_wr,
) -> c_int {
    count_or_errno(|| {
        // SAFETY: The caller passes a set and a handle.
        let (mut set, queue) = unsafe { (borrow_set(set)?, borrow::<QueueInner, _>(queue)?) };
        // SAFETY: The caller passes null or an array of `capacity` work requests, for our use
        // alone.
        let mut chain = unsafe { UlpWrChain::new(wrs, capacity, set.reg_wr_count()) }?;
        if !queue.node().is_live() {
            return Err(ENODEV);
        }
        set.bind(&queue)?;
        set.push_reg_wrs(|wr| chain.push(&wr));
        Ok(chain.continue_with(next))
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_registered(set: *mut ibal_mr) -> c_int {
    // SAFETY: The caller passes a set, and reports that its registrations have succeeded and that
    // only its invalidations will name it.
    errno(|| unsafe { borrow_set(set).map(|set| set.set_registered()) })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_post_failed(
    set: *mut ibal_mr,
    bad_wr: *const bindings::ib_send_wr,
) -> c_int {
    // SAFETY: The caller passes a set, and null or a valid chain of work requests.
    count_or_errno(|| Ok(unsafe { borrow_set(set)?.post_failed(BadWrs::new(bad_wr)?) }))
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_remote_invalidated(
    set: *mut ibal_mr,
    queue: *mut bindings::ibal_queue,
    rkey: u32,
) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a set and a handle.
        let (mut set, queue) = unsafe { (borrow_set(set)?, borrow::<QueueInner, _>(queue)?) };
        // SAFETY: The caller reports an invalidation that `queue` received. With
        // `IBAL_QUEUE_IN_ORDER` it does so from the receive's handler, which can match a message to
        // a set only once the set is bound.
        unsafe { set.remote_invalidated(&queue, rkey) }
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_invalidate(
    set: *mut ibal_mr,
    wrs: *mut ibal_wr,
    capacity: c_uint,
    cqe: *mut bindings::ib_cqe,
) -> c_int {
    let fast = || {
        // SAFETY: The caller passes a set, and null or an array of `capacity` work requests, for
        // our use alone.
        let (mut mr, mut chain) =
            unsafe { (borrow_single(set)?, UlpWrChain::for_one(wrs, capacity)?) };
        chain.push(&mr.try_invalidate(cqe.addr())?);
        Some(chain.signal(cqe) as c_int)
    };
    if let Some(count) = fast() {
        return count;
    }
    cold_path();
    // SAFETY: These are the caller's arguments.
    unsafe { ibal_mr_invalidate_chain(set, wrs, capacity, cqe, null_mut()) }
}

#[no_mangle]
#[inline(never)]
unsafe extern "C" fn ibal_mr_invalidate_chain(
    set: *mut ibal_mr,
    wrs: *mut ibal_wr,
    capacity: c_uint,
    cqe: *mut bindings::ib_cqe,
    next: *mut bindings::ib_send_wr,
) -> c_int {
    count_or_errno(|| {
        // SAFETY: The caller passes a set.
        let mut set = unsafe { borrow_set(set) }?;
        // SAFETY: The caller passes null or an array of `capacity` work requests, for our use
        // alone.
        let mut chain = unsafe { UlpWrChain::new(wrs, capacity, set.inv_wr_count()) }?;
        set.start_invalidate()?;
        set.set_expected_cqe(cqe.addr());
        // Fence the first invalidation, or the device may run it ahead of an RDMA read into the
        // set. All MRs of a set have the same access flags.
        let first = set.iter().next();
        let mut fence = first.is_some_and(|mr| mr.permissions().writes());
        set.push_inv_wrs(|wr| chain.push(&wr.fenced(core::mem::take(&mut fence))));
        // SAFETY: The caller passes null or a valid chain, for our use alone.
        Ok(chain.signal_before(cqe, unsafe { UlpWrs::new(next) }))
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_complete(set: *mut ibal_mr, wc: *const bindings::ib_wc) -> c_int {
    // SAFETY: The caller passes null or a valid work completion.
    let wc = (!wc.is_null()).then(|| unsafe { WorkCompletion::from_raw(wc) });
    // SAFETY: The caller passes a set.
    if let (Some(mut mr), Some(wc)) = (unsafe { borrow_single(set) }, wc) {
        // SAFETY: The caller passes a completion from the device.
        if unsafe { mr.try_complete(wc) } {
            return 0;
        }
    }
    cold_path();
    // SAFETY: These are the caller's arguments.
    unsafe { complete_slow(set, wc) }
}

/// # Safety
///
/// The arguments must meet the requirements of `ibal_mr_complete()`.
#[inline(never)]
unsafe fn complete_slow(set: *mut ibal_mr, wc: Option<&WorkCompletion>) -> c_int {
    // SAFETY: The caller passes a set, and the completion of the last work request that names it.
    errno(|| unsafe { borrow_set(set)?.complete(wc) })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_revoke(set: *mut ibal_mr) -> c_int {
    // SAFETY: The caller passes a set, and gives it up.
    errno(|| unsafe { take_set(set) }?.revoke_checked())
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_revoke_async(
    set: *mut ibal_mr,
    done: Option<unsafe extern "C" fn(*mut c_void, c_int)>,
    context: *mut c_void,
) -> c_int {
    errno(|| {
        // SAFETY: The caller lets any thread call `done` with `context` once, until its client is
        // closed.
        let done = unsafe { Callback::from_c_with_status(done.ok_or(EINVAL)?, context) };
        // SAFETY: The caller passes a set, and gives it up.
        unsafe { take_set(set) }?.revoke_async(Some(done));
        Ok(())
    })
}
