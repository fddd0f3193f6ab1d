// SPDX-License-Identifier: GPL-2.0

//! The life of a set of MRs on a lent queue: map, register, invalidate, revoke.

use super::{
    borrow, check_prototypes, errno,
    fast_reg::{borrow_member, borrow_set, export_member, take_set},
};
use crate::{
    bindings::{self, ibal_mr, ibal_mr_map_attr, ibal_wr},
    mr::{
        access::Permissions,
        cursor::Cursor,
        fast_reg::{
            options::{Demand, MapParams},
            FastRegInner,
        },
    },
    object::Resource,
    sys::{callback::Callback, log::log_err},
    verbs::{
        mr::{Protected, Source, UserMemory, REMOTE_WRITE},
        queue::QueueInner,
        wr::{BadWrs, UlpWrChain, WorkCompletion},
    },
};
use core::ptr::{null_mut, NonNull};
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
    ibal_mr_complete,
    ibal_mr_revoke,
    ibal_mr_revoke_async,
);

/// What a mapping is of.
enum Given<'a> {
    Kernel(Source<'a>),
    User(UserMemory<'a>),
}

/// # Safety
///
/// What `attr` points to is as the header describes, for as long as `attr` is borrowed.
#[inline]
unsafe fn given(attr: &ibal_mr_map_attr) -> Result<Given<'_>> {
    const FLAGS: u32 = bindings::IBAL_MR_PREFIX
        | bindings::IBAL_MR_DMA_MAPPED
        | bindings::IBAL_MR_ADDRESS
        | bindings::IBAL_MR_READ_SINK;
    let (known, mapped) = (
        attr.flags & !FLAGS == 0,
        attr.flags & bindings::IBAL_MR_DMA_MAPPED != 0,
    );
    let set = (
        !attr.sg.is_null(),
        !attr.pages.is_null(),
        !attr.iter.is_null(),
    );
    // SAFETY: By this function's contract.
    Ok(Given::Kernel(unsafe {
        match (known, mapped, set) {
            (true, true, (true, false, false)) => Source::mapped_scatterlist(attr.sg, attr.count),
            (true, false, (true, false, false)) => Source::scatterlist(attr.sg, attr.count),
            (true, false, (false, true, false)) => Source::page_list(attr.pages, attr.count),
            (true, false, (false, false, true)) => match UserMemory::of(&*attr.iter) {
                Some(memory) => return Ok(Given::User(memory)),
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

/// The offset, and the length unless it is all the rest.
#[inline]
fn range(attr: &ibal_mr_map_attr) -> (usize, Option<usize>) {
    (attr.offset, Some(attr.length).filter(|len| *len != 0))
}

/// Gives C a count, or a negative errno.
#[inline]
fn count_or_errno(call: impl FnOnce() -> Result<u32>) -> c_int {
    call().map_or_else(Error::to_errno, |count| count as c_int)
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
        let (offset, len) = range(attr);
        // SAFETY: The caller passes valid memory.
        let demand = match unsafe { given(attr) }? {
            Given::Kernel(source) => {
                Demand::of(Cursor::new(source, offset, len)?, pool.largest_shape())
            }
            Given::User(memory) => pool.demand_user(memory, offset, len),
        }?;
        // SAFETY: The caller passes null or a place for the answer.
        unsafe { NonNull::new(pages).ok_or(EINVAL)?.write(demand.pages) };
        Ok(demand.count.min(c_int::MAX as u32))
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_map(set: *mut ibal_mr, attr: *const ibal_mr_map_attr) -> isize {
    let map = || {
        // SAFETY: The caller passes a set, and null or valid attributes.
        let (mut set, attr) = unsafe { (borrow_set(set)?, attr.as_ref().ok_or(EINVAL)?) };
        let has = |flag| attr.flags & flag != 0;
        let sink_needs_key = has(bindings::IBAL_MR_READ_SINK) && set.is_on_iwarp();
        let params = MapParams {
            permissions: Permissions::checked(
                attr.access | (u32::from(sink_needs_key) * REMOTE_WRITE),
            )?,
            prefix: has(bindings::IBAL_MR_PREFIX),
            address: has(bindings::IBAL_MR_ADDRESS).then_some(attr.address),
        };
        let (offset, len) = range(attr);
        // SAFETY: The caller passes valid memory.
        match unsafe { given(attr) }? {
            // SAFETY: The header has the caller keep the memory, and keep off it, until the MRs
            // are idle.
            Given::Kernel(source) => unsafe {
                set.cover(Cursor::new(source, offset, len)?, params)
            },
            Given::User(memory) => set.cover_user(memory, offset, len, params),
        }
    };
    map().map_or_else(|error: Error| error.to_errno() as isize, |len| len as isize)
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_map_integrity(
    mr: *mut ibal_mr,
    attr: *const bindings::ibal_mr_integrity_attr,
) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a set, and null or valid attributes.
        let (mut set, attr) = unsafe { (borrow_set(mr)?, attr.as_ref().ok_or(EINVAL)?) };
        // SAFETY: As above.
        let checks = unsafe { attr.sig_attrs.as_ref() }.ok_or(EINVAL)?;
        let data = (attr.data, attr.data_count.try_into()?);
        let protection = (attr.protection, attr.protection_count.try_into()?);
        if data.0.is_null() || data.1 == 0 || (protection.0.is_null() && protection.1 != 0) {
            return Err(EINVAL);
        }
        let permissions = Permissions::checked(attr.access)?;
        let mr = set.only_mut()?;
        // SAFETY: The header has the caller keep the lists mapped until the MR is idle.
        unsafe { mr.map_integrity(&Protected::new(data, protection, *checks), permissions) }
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
        let found = unsafe { borrow_set(mr) }?.only_mut()?.integrity_status()?;
        // SAFETY: The caller passes a place for the answer.
        unsafe { status.write(found) };
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_describe(
    mr: *mut ibal_mr,
    desc: *mut bindings::ibal_mr_desc,
) -> c_int {
    errno(|| {
        // SAFETY: The caller passes an MR of a set.
        let mr = unsafe { borrow_member(mr) }?;
        let now = mr.mapping().ok_or(EINVAL)?;
        let found = bindings::ibal_mr_desc {
            address: now.address,
            length: now.len,
            lkey: now.keys.lkey,
            rkey: now.keys.rkey,
        };
        // SAFETY: The caller passes null or a place for the answer.
        unsafe { NonNull::new(desc).ok_or(EINVAL)?.write(found) };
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
    count_or_errno(|| {
        // SAFETY: The caller passes a set and a handle.
        let (mut set, queue) = unsafe { (borrow_set(set)?, borrow::<QueueInner, _>(queue)?) };
        // SAFETY: The caller passes room for that many requests.
        let mut chain = unsafe { UlpWrChain::new(wrs, capacity, set.registration_count()) }?;
        if !queue.node().is_live() {
            return Err(ENODEV);
        }
        set.bind(&queue)?;
        set.registrations(|request| chain.push(&request));
        Ok(chain.continue_with(next))
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_registered(set: *mut ibal_mr) -> c_int {
    // SAFETY: The caller passes a set, and the header asks the rest of it.
    errno(|| unsafe { borrow_set(set).map(|set| set.registered()) })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_post_failed(
    set: *mut ibal_mr,
    bad_wr: *const bindings::ib_send_wr,
) -> c_int {
    // SAFETY: The caller passes a set, and null or the rest of a chain.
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
        // SAFETY: The caller reports what the device told it, from the receive's handler if it has
        // promised that. It can match a message to a set only once that is bound.
        unsafe { set.remote_invalidated(queue.arc(), rkey) }
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_invalidate(
    set: *mut ibal_mr,
    wrs: *mut ibal_wr,
    capacity: c_uint,
    cqe: *mut bindings::ib_cqe,
) -> c_int {
    count_or_errno(|| {
        // SAFETY: The caller passes a set.
        let mut set = unsafe { borrow_set(set) }?;
        // SAFETY: The caller passes room for that many requests.
        let mut chain = unsafe { UlpWrChain::new(wrs, capacity, set.invalidations()) }?;
        set.begin_invalidating()?;
        set.await_invalidation(cqe.addr());
        // A device may otherwise run the chain ahead of a read into the set.
        let mut fence = set.is_writable();
        set.invalidation_requests(|request| {
            chain.push(&request.fenced(core::mem::take(&mut fence)))
        });
        Ok(chain.signal(cqe))
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_complete(set: *mut ibal_mr, wc: *const bindings::ib_wc) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a set.
        let mut set = unsafe { borrow_set(set) }?;
        // SAFETY: The caller passes null or a valid work completion.
        set.check_completion((!wc.is_null()).then(|| unsafe { WorkCompletion::from_raw(wc) }))?;
        // SAFETY: The caller reports that the last request that names the set has succeeded.
        unsafe { set.settle() }
    })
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
        // SAFETY: The caller allows the one call, until its client is closed.
        let done = unsafe { Callback::from_c_with_status(done.ok_or(EINVAL)?, context) };
        // SAFETY: The caller passes a set, and gives it up.
        unsafe { take_set(set) }?.revoke_then(Some(done));
        Ok(())
    })
}
