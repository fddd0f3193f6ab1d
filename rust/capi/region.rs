// SPDX-License-Identifier: GPL-2.0

//! `rdma/ibal_region.h`: regions. Each call that creates one goes through [`create`].

use super::{
    borrow, check_prototypes, errno, export,
    fmr::{slice_from_c, supplied_queue},
};
use crate::{
    bindings::{self, ibal_client, ibal_domain, ibal_extent, ibal_region, ibal_region_attr},
    mr::{
        access::Permissions,
        extent::{DmaOrdering, Extent},
        region::{builder::RegionBuilder, lkeys, Region, RegionInner},
    },
    object::Resource,
    sys::log_err,
    verbs::{ClientInner, DomainInner, Source},
};
use core::ptr::{null_mut, NonNull};
use kernel::{prelude::*, uaccess::UserPtr};

check_prototypes!(
    ibal_region_kernel,
    ibal_region_pages,
    ibal_region_user,
    ibal_region_again,
    ibal_region_query,
    ibal_region_find_lkey,
    ibal_domain_forbid_relaxed,
);

#[inline]
pub(super) fn export_extent(extent: Extent) -> ibal_extent {
    ibal_extent {
        iova: extent.address,
        length: extent.size,
        lkey: extent.lkey,
        rkey: extent.rkey,
        ordering: match extent.ordering {
            DmaOrdering::Strong => bindings::IBAL_ORDERING_STRONG,
            DmaOrdering::Relaxed => bindings::IBAL_ORDERING_RELAXED,
            DmaOrdering::DeviceDefined => bindings::IBAL_ORDERING_DEVICE,
        },
    }
}

/// Fills a builder from `attr`, and has `register` create the region.
///
/// # Safety
///
/// `domain` is a handle. `attr` is null or valid, and so are the cookie and the queue in it.
unsafe fn create(
    domain: *mut ibal_domain,
    attr: *const ibal_region_attr,
    register: impl FnOnce(RegionBuilder<'_>) -> Result<Region>,
) -> *mut ibal_region {
    export(|| {
        // SAFETY: `domain` is a handle that the caller holds during the call.
        let domain = unsafe { borrow::<DomainInner, _>(domain) }?;
        let defaults = pin_init::zeroed();
        // SAFETY: `attr` is null, or valid during the call.
        let attr = unsafe { attr.as_ref() }.unwrap_or(&defaults);
        let mut builder =
            RegionBuilder::new(domain.arc(), Permissions::checked_with_atomic(attr.access)?);
        builder.relaxed = attr.relaxed;
        // SAFETY: `via` is zeroed, or has a queue handle and a `run` that keeps to the header.
        builder.supplied = unsafe { supplied_queue(&attr.via) }?;
        if !attr.cookie.is_null() || attr.cookie_len != 0 || attr.join_only {
            if attr.cookie_len > bindings::IBAL_MAX_COOKIE as usize {
                return Err(ENAMETOOLONG);
            }
            // SAFETY: `cookie` is null, or points to `cookie_len` bytes.
            let cookie = unsafe { slice_from_c(attr.cookie.cast::<u8>(), attr.cookie_len as u32) }?;
            builder = if attr.join_only {
                builder.join(cookie)
            } else {
                builder.share(
                    cookie,
                    Permissions::checked_with_atomic(attr.cookie_access)?,
                )
            };
        }
        Ok(register(builder)?.0)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_region_kernel(
    domain: *mut ibal_domain,
    start: *mut c_void,
    length: usize,
    attr: *const ibal_region_attr,
) -> *mut ibal_region {
    // SAFETY: The caller passes a handle and valid attributes, and keeps the memory allocated until
    // this region and all that are made from it are released.
    unsafe { create(domain, attr, |it| it.virtual_range(start.addr(), length)) }
}

#[no_mangle]
unsafe extern "C" fn ibal_region_pages(
    domain: *mut ibal_domain,
    pages: *const *mut bindings::page,
    count: u32,
    offset: usize,
    length: usize,
    attr: *const ibal_region_attr,
) -> *mut ibal_region {
    let register = |builder: RegionBuilder<'_>| {
        // SAFETY: `pages` is null, or points to `count` pointers.
        if unsafe { slice_from_c(pages, count) }?.contains(&null_mut()) {
            return Err(log_err!(EINVAL, "a page is null"));
        }
        // SAFETY: The pointers are to pages, which the caller keeps allocated until this region and
        // all that are made from it are released. A page list is not DMA-mapped.
        unsafe { builder.source(Source::page_list(pages, count), offset, length) }
    };
    // SAFETY: The caller passes a handle and valid attributes.
    unsafe { create(domain, attr, register) }
}

#[no_mangle]
unsafe extern "C" fn ibal_region_user(
    domain: *mut ibal_domain,
    start: *mut c_void,
    length: usize,
    attr: *const ibal_region_attr,
) -> *mut ibal_region {
    // SAFETY: The caller passes a handle and valid attributes.
    unsafe { create(domain, attr, |it| it.user(UserPtr::from_ptr(start), length)) }
}

#[no_mangle]
unsafe extern "C" fn ibal_region_again(
    domain: *mut ibal_domain,
    original: *mut ibal_region,
    attr: *const ibal_region_attr,
) -> *mut ibal_region {
    let register = |builder: RegionBuilder<'_>| {
        // SAFETY: The caller holds this handle during the call.
        let original = unsafe { borrow::<RegionInner, _>(original) }?;
        builder.again(&Region((*original).clone()))
    };
    // SAFETY: The caller passes a handle and valid attributes.
    unsafe { create(domain, attr, register) }
}

#[no_mangle]
unsafe extern "C" fn ibal_region_query(
    region: *mut ibal_region,
    extent: *mut ibal_extent,
) -> c_int {
    errno(|| {
        let extent = NonNull::new(extent).ok_or(EINVAL)?;
        // SAFETY: The caller holds this handle during the call.
        let region = unsafe { borrow::<RegionInner, _>(region) }?;
        region.status()?;
        // SAFETY: `extent` is not null, so the caller has made it valid for writes.
        unsafe { extent.write(export_extent(region.extent)) };
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_region_find_lkey(
    client: *mut ibal_client,
    lkey: u32,
    after: u64,
) -> *mut ibal_region {
    export(|| {
        // SAFETY: The caller holds this handle during the call.
        let client = unsafe { borrow::<ClientInner, _>(client) }?;
        lkeys::next_with_lkey(client.node(), lkey, after).ok_or(ENOENT)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_domain_forbid_relaxed(domain: *mut ibal_domain) -> c_int {
    // SAFETY: The caller holds this handle during the call.
    let domain = unsafe { borrow::<DomainInner, _>(domain) };
    errno(|| domain.map(|domain| domain.forbids_relaxed.set(true)))
}
