// SPDX-License-Identifier: GPL-2.0

//! `<rdma/ibal_conn.h>`: the request API.
//!
//! A `struct ibal_conn *` points to a [`Conn`], and a `struct ibal_io` is an [`Io`].

use super::{
    check_prototypes, count_or_errno, errno,
    fast_reg::configure,
    is_pointer,
    mr::{integrity_memory, map_params, map_range, map_source, MapSource},
    not_a, tag_of,
};
use crate::{
    bindings::{self, ibal_conn, ibal_io, ibal_mr_desc, ibal_mr_map_attr},
    mr::{
        access::Permissions,
        fast_reg::{
            conn::{io::Io, Conn},
            mr::MrDesc,
            options::MapParams,
        },
    },
    sys::{cold_path, log_err, ModuleId},
    verbs::{kinds, ClientInner, ConnQp, Source, UlpWrs, WorkCompletion},
};
use core::{mem::MaybeUninit, ptr::NonNull};
use kernel::prelude::*;

check_prototypes!(
    ibal_conn_open_for,
    ibal_conn_stop,
    ibal_conn_close,
    ibal_io_map,
    ibal_io_map_integrity,
    ibal_io_send,
    ibal_io_finish,
    ibal_io_cancel,
    ibal_io_release,
);

static_assert!(size_of::<Io>() <= size_of::<ibal_io>());
static_assert!(align_of::<Io>() <= align_of::<ibal_io>());

/// # Safety
///
/// `conn` must be null, an error pointer, or a pointer from ibal that is valid for `'a`.
#[inline(always)]
unsafe fn borrow_conn<'a>(conn: *mut ibal_conn) -> Result<&'a Conn> {
    // SAFETY: Everything that ibal gives to C starts with a tag.
    if unsafe { tag_of(conn) } != Some(kinds::CONN.tag) {
        return Err(not_a(c"connection"));
    }
    // SAFETY: Of the objects with this tag, C gets only the `Conn`.
    Ok(unsafe { &*conn.cast() })
}

/// # Safety
///
/// `io` must be null, or be valid for `'a`, and have been zeroed and since changed only by ibal.
#[inline(always)]
unsafe fn borrow_io<'a>(io: *mut ibal_io) -> Result<&'a Io> {
    // SAFETY: An `Io` fits, all zeroes is an idle one, and all its fields are cells.
    unsafe { io.cast::<Io>().as_ref() }.ok_or(EINVAL)
}

#[no_mangle]
unsafe extern "C" fn ibal_conn_open_for(
    module: *mut bindings::module,
    name: *const c_char,
    qp: *mut bindings::ib_qp,
    attr: *const bindings::ibal_conn_attr,
) -> *mut ibal_conn {
    const FLAGS: u32 = bindings::IBAL_FAST_REG_SG_GAPS | bindings::IBAL_FAST_REG_DMA_MAPPED;
    let open = || {
        // SAFETY: The caller passes null or valid attributes.
        let attr = unsafe { attr.as_ref() }.filter(|_| is_pointer(qp) && !name.is_null());
        let attr = *attr.ok_or(EINVAL)?;
        if attr.flags & !FLAGS != 0 {
            return Err(log_err!(
                EINVAL,
                "a connection has bad flags {:#x}",
                attr.flags
            ));
        }
        let pool_attr = bindings::ibal_fast_reg_attr {
            min: attr.min_mrs,
            max: attr.max_mrs,
            max_pages: attr.max_pages,
            page_size: attr.page_size,
            flags: attr.flags,
            ..pin_init::zeroed()
        };
        // SAFETY: The ULP keeps the QP, and allows the callbacks, until it has closed the
        // connection. `name` is a C string.
        let (qp, name) = unsafe { (ConnQp::new(qp, attr)?, CStr::from_char_ptr(name)) };
        let client = ClientInner::of_module(ModuleId::of(module), name)?;
        Conn::open(&client, qp, |builder| configure(builder, &pool_attr))
    };
    open().map_or_else(Error::to_ptr, |conn| conn.as_ptr().cast())
}

#[no_mangle]
unsafe extern "C" fn ibal_conn_stop(conn: *mut ibal_conn) -> c_int {
    if !is_pointer(conn) {
        return 0;
    }
    // SAFETY: The caller passes a connection that it has not closed.
    errno(|| unsafe { borrow_conn(conn) }?.stop_for_ulp())
}

#[no_mangle]
unsafe extern "C" fn ibal_conn_close(conn: *mut ibal_conn) -> c_int {
    // SAFETY: The caller passes a connection that it has not closed.
    let errno = unsafe { ibal_conn_stop(conn) };
    if errno == 0 && is_pointer(conn) {
        // SAFETY: It is a connection, and the caller gives up its reference.
        unsafe { Conn::put(conn.cast()) };
    }
    errno
}

#[no_mangle]
unsafe extern "C" fn ibal_io_map(
    conn: *mut ibal_conn,
    io: *mut ibal_io,
    attr: *const ibal_mr_map_attr,
    descs: *mut ibal_mr_desc,
    max: c_uint,
) -> c_int {
    count_or_errno(
        #[inline(always)]
        || {
            // SAFETY: The caller passes a connection, a request, and null or valid attributes.
            let (conn, io, attr) = unsafe { (borrow_conn(conn)?, borrow_io(io)?, attr.as_ref()) };
            let attr = attr
                .filter(|_| !descs.is_null() && max != 0)
                .ok_or(EINVAL)?;
            // SAFETY: The caller passes `max` elements for our use alone, which are `MrDesc`s.
            let descs = unsafe { core::slice::from_raw_parts_mut(descs.cast(), max as usize) };
            let others = attr.pages.addr() | attr.iter.addr() | attr.offset | attr.length;
            let permissions = Permissions::new(attr.access).filter(|_| others == 0);
            let whole = match (permissions, attr.sg.is_null(), attr.flags) {
                // SAFETY: The caller passes a valid list that is DMA-mapped.
                (Some(permissions), false, bindings::IBAL_MR_DMA_MAPPED) => unsafe {
                    map_list(
                        conn,
                        io,
                        &Source::mapped_scatterlist(attr.sg, attr.count),
                        permissions,
                    )
                },
                // SAFETY: The caller lends a list with pages until the request has ended, which
                // unmaps it. All of it is mapped.
                (Some(permissions), false, 0) => unsafe {
                    map_list(
                        conn,
                        io,
                        &Source::lent_scatterlist(attr.sg, attr.count),
                        permissions,
                    )
                },
                // SAFETY: These are the caller's arguments.
                _ => return unsafe { map_slow(conn, io, attr, descs, true) },
            };
            match whole {
                // SAFETY: These are the caller's arguments.
                Err(error) if error == E2BIG => unsafe { map_slow(conn, io, attr, descs, false) },
                whole => describe_one(whole?, descs),
            }
        },
    )
}

/// # Safety
///
/// `io` and the memory must meet the requirements of `ibal_io_map()`.
#[inline(always)]
unsafe fn map_list(
    conn: &Conn,
    io: &Io,
    list: &Source<'_>,
    permissions: Permissions,
) -> Result<MrDesc> {
    let params = MapParams {
        permissions,
        prefix: false,
        address: None,
    };
    // SAFETY: The caller alone uses the request, and keeps the memory until that has ended.
    unsafe { conn.try_map(io, list, (0, None), params) }
}

#[inline(always)]
fn describe_one(desc: MrDesc, descs: &mut [MaybeUninit<MrDesc>]) -> Result<u32> {
    descs.first_mut().ok_or(EINVAL)?.write(desc);
    Ok(1)
}

/// # Safety
///
/// The arguments must meet the requirements of `ibal_io_map()`.
#[inline(never)]
unsafe fn map_slow(
    conn: &Conn,
    io: &Io,
    attr: &ibal_mr_map_attr,
    descs: &mut [MaybeUninit<MrDesc>],
    try_whole: bool,
) -> Result<u32> {
    let (params, range) = (map_params(attr, || conn.is_on_iwarp())?, map_range(attr));
    // SAFETY: The caller passes a valid list or iterator, and keeps it during the call.
    let source = unsafe { map_source(attr) }?;
    if let (true, MapSource::Kernel(source)) = (try_whole, &source) {
        // SAFETY: The caller alone uses the request, and keeps the memory until that has ended.
        match unsafe { conn.try_map(io, source, range, params) } {
            Err(error) if error == E2BIG => cold_path(),
            whole => return describe_one(whole?, descs),
        }
    }
    let demand = source.demand(conn.pool(), range);
    // The shortcut also fails if this CPU has no MR at hand.
    let fits = demand.as_ref().is_ok_and(|demand| demand.count == 1);
    // SAFETY: The caller keeps the memory allocated, and does not access it, until the request has
    // ended, which unmaps the MRs.
    let map = |mrs: &mut _| unsafe { source.map(mrs, range, params, fits) };
    // SAFETY: The caller alone uses the request.
    unsafe { conn.map(io, (demand, params), descs, map) }
}

#[no_mangle]
unsafe extern "C" fn ibal_io_map_integrity(
    conn: *mut ibal_conn,
    io: *mut ibal_io,
    attr: *const bindings::ibal_mr_integrity_attr,
    desc: *mut ibal_mr_desc,
    status: *mut bindings::ib_mr_status,
) -> c_int {
    errno(|| {
        // SAFETY: The caller passes a connection, a request, and null or valid attributes.
        let (conn, io, attr) = unsafe { (borrow_conn(conn)?, borrow_io(io)?, attr.as_ref()) };
        let (desc, status) = NonNull::new(desc).zip(NonNull::new(status)).ok_or(EINVAL)?;
        // SAFETY: The caller passes lists with that many DMA-mapped entries.
        let (memory, permissions) = unsafe { integrity_memory(attr.ok_or(EINVAL)?) }?;
        // SAFETY: The caller alone uses the request. It keeps `status` and the mapped memory until
        // that has ended.
        let value = unsafe { conn.map_integrity(io, &memory, permissions, status) }?;
        // SAFETY: The caller passes a pointer that is valid for writes.
        unsafe { desc.cast().write(value) };
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_io_send(
    conn: *mut ibal_conn,
    io: *mut ibal_io,
    wr: *mut bindings::ib_send_wr,
) -> c_int {
    errno(
        #[inline(always)]
        || {
            // SAFETY: The caller passes a connection, and null or a chain for our use alone.
            let (conn, wrs) = unsafe { (borrow_conn(conn)?, UlpWrs::new(wr)) };
            // SAFETY: The caller passes null or a request.
            match unsafe { borrow_io(io) } {
                // SAFETY: The caller alone uses the request, and answers for its own chain.
                Ok(io) => unsafe { conn.send(io, wrs) },
                // SAFETY: The caller answers for its own chain.
                Err(_) => unsafe { conn.send_alone(wrs) },
            }
        },
    )
}

#[no_mangle]
unsafe extern "C" fn ibal_io_finish(
    conn: *mut ibal_conn,
    io: *mut ibal_io,
    reply: *const bindings::ib_wc,
) -> c_int {
    count_or_errno(
        #[inline(always)]
        || {
            // SAFETY: The caller passes a connection and a request.
            let (conn, io) = unsafe { (borrow_conn(conn)?, borrow_io(io)?) };
            // SAFETY: The caller passes null or a valid work completion.
            let reply = (!reply.is_null()).then(|| unsafe { WorkCompletion::from_raw(reply) });
            // SAFETY: The caller passes a completion only within its handler.
            unsafe { conn.finish(io, reply) }
        },
    )
}

#[no_mangle]
unsafe extern "C" fn ibal_io_cancel(io: *mut ibal_io) -> c_int {
    // SAFETY: The caller passes null or a request.
    errno(|| unsafe { borrow_io(io) }?.cancel())
}

#[no_mangle]
unsafe extern "C" fn ibal_io_release(io: *mut ibal_io) -> c_int {
    // SAFETY: The caller passes null or a request.
    errno(|| unsafe { borrow_io(io) }?.release())
}
