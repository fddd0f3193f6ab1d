// SPDX-License-Identifier: GPL-2.0

//! Regions.

use super::{
    borrow, check_prototypes, errno, export,
    fmr::{list, supplied},
};
use crate::{
    bindings::{self, ibal_client, ibal_domain, ibal_extent, ibal_region, ibal_region_attr},
    mr::{
        access::Permissions,
        extent::{DmaOrdering, Extent},
        region::{builder::RegionBuilder, lkeys, Region, RegionInner},
    },
    object::Resource,
    sys::log::log_err,
    verbs::{client::ClientInner, domain::DomainInner, mr::Source},
};
use core::ptr::NonNull;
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

/// # Safety
///
/// `domain` is a handle, and `attr` is null or as its header describes.
unsafe fn create(
    domain: *mut ibal_domain,
    attr: *const ibal_region_attr,
    register: impl FnOnce(RegionBuilder<'_>) -> Result<Region>,
) -> *mut ibal_region {
    export(|| {
        // SAFETY: By this function's contract.
        let (domain, attr) = unsafe { (borrow::<DomainInner, _>(domain)?, attr.as_ref()) };
        let defaults = pin_init::zeroed();
        let attr = attr.unwrap_or(&defaults);
        let mut builder = RegionBuilder::new(domain.arc(), Permissions::checked(attr.access)?);
        builder.relaxed = attr.relaxed;
        // SAFETY: By this function's contract.
        builder.supplied = unsafe { supplied(&attr.via) }?;
        if !attr.cookie.is_null() || attr.cookie_len != 0 || attr.join_only {
            if attr.cookie_len > bindings::IBAL_MAX_COOKIE as usize {
                return Err(ENAMETOOLONG);
            }
            // SAFETY: The cookie has that many bytes.
            let cookie = unsafe { list(attr.cookie.cast::<u8>(), attr.cookie_len as u32) }?;
            builder = match attr.join_only {
                true => builder.join(cookie),
                false => builder.share(cookie, Permissions::checked(attr.cookie_access)?),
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
    // SAFETY: The caller passes a handle and attributes, and keeps the memory.
    unsafe {
        create(domain, attr, |builder| {
            builder.virtual_range(start.addr(), length)
        })
    }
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
        // SAFETY: The caller passes that many pointers.
        if unsafe { list(pages, count) }?
            .iter()
            .any(|page| page.is_null())
        {
            return Err(log_err!(EINVAL, "a page is null"));
        }
        // SAFETY: They are pages, which the caller keeps.
        unsafe { builder.source(Source::page_list(pages, count), offset, length) }
    };
    // SAFETY: The caller passes a handle and attributes.
    unsafe { create(domain, attr, register) }
}

#[no_mangle]
unsafe extern "C" fn ibal_region_user(
    domain: *mut ibal_domain,
    start: *mut c_void,
    length: usize,
    attr: *const ibal_region_attr,
) -> *mut ibal_region {
    // SAFETY: The caller passes a handle and attributes.
    unsafe {
        create(domain, attr, |builder| {
            builder.user(UserPtr::from_ptr(start), length)
        })
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_region_again(
    domain: *mut ibal_domain,
    original: *mut ibal_region,
    attr: *const ibal_region_attr,
) -> *mut ibal_region {
    let register = |builder: RegionBuilder<'_>| {
        // SAFETY: The caller passes a handle.
        let original = unsafe { borrow::<RegionInner, _>(original) }?;
        builder.again(&Region((*original).clone()))
    };
    // SAFETY: The caller passes a handle and attributes.
    unsafe { create(domain, attr, register) }
}

#[no_mangle]
unsafe extern "C" fn ibal_region_query(
    region: *mut ibal_region,
    extent: *mut ibal_extent,
) -> c_int {
    errno(|| {
        let place = NonNull::new(extent).ok_or(EINVAL)?;
        // SAFETY: The caller passes a handle.
        let region = unsafe { borrow::<RegionInner, _>(region) }?;
        region.status()?;
        // SAFETY: The caller passes a place for the answer.
        unsafe { place.write(export_extent(region.extent)) };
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
        // SAFETY: The caller passes a handle.
        let client = unsafe { borrow::<ClientInner, _>(client) }?;
        lkeys::next_with_lkey(client.node(), lkey, after).ok_or(ENOENT)
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_domain_forbid_relaxed(domain: *mut ibal_domain) -> c_int {
    // SAFETY: The caller passes a handle.
    let domain = unsafe { borrow::<DomainInner, _>(domain) };
    errno(|| domain.map(|domain| domain.forbids_relaxed.set(true)))
}
