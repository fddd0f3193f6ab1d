// SPDX-License-Identifier: GPL-2.0

//! Fast-registration pools, and getting and putting their MRs.

use super::{borrow, check_prototypes, errno, export, not_a, tag_of};
use crate::{
    bindings::{self, ibal_fast_reg_attr, ibal_fast_reg_info, ibal_fast_reg_pool, ibal_mr},
    mr::fast_reg::{builder::FastRegBuilder, lease::Lease, FastRegInner},
    pool::Held,
    sys::log::explain,
    verbs::{domain::DomainInner, kinds},
};
use core::{mem::ManuallyDrop, ptr::NonNull};
use kernel::{alloc::NumaNode, prelude::*};

check_prototypes!(
    ibal_fast_reg_pool_create,
    ibal_fast_reg_pool_query,
    ibal_mr_get,
    ibal_mr_put,
);

/// Gives an MR to C. It has its tag only until it is put, which catches most second puts.
#[inline]
fn export_mr(mr: Lease) -> *mut ibal_mr {
    mr.0.item().tag.set(kinds::MR_TAG);
    mr.0.into_item().as_ptr().cast()
}

/// Borrows the caller's MR for the length of a call.
///
/// # Safety
///
/// As for [`borrow`].
#[inline]
unsafe fn borrow_mr(mr: *const ibal_mr) -> Result<ManuallyDrop<Lease>> {
    // SAFETY: All that ibal gives to C starts with a tag.
    if unsafe { tag_of(mr) } != Some(kinds::MR_TAG) {
        return Err(not_a(c"MR that is out"));
    }
    // SAFETY: Only what `export_mr` returned has this tag, and the result is not dropped by itself.
    let held = unsafe { Held::from_item(NonNull::new_unchecked(mr.cast_mut().cast())) };
    Ok(ManuallyDrop::new(Lease(held)))
}

fn configure<'a>(
    mut builder: FastRegBuilder<'a>,
    attr: &ibal_fast_reg_attr,
) -> Result<FastRegBuilder<'a>> {
    const FLAGS: u32 = bindings::IBAL_FAST_REG_SG_GAPS | bindings::IBAL_FAST_REG_NUMA_NODE;
    if attr.flags & !FLAGS != 0 {
        return Err(explain(EINVAL, fmt!("unknown flags {:#x}", attr.flags)));
    }
    type Setter<'a> = fn(FastRegBuilder<'a>, u32) -> FastRegBuilder<'a>;
    let sizes: [(u32, Setter<'a>); 4] = [
        (attr.min, FastRegBuilder::min),
        (attr.max, FastRegBuilder::max),
        (attr.max_pages, FastRegBuilder::max_pages),
        (attr.page_size, FastRegBuilder::page_size),
    ];
    for (value, set) in sizes.into_iter().filter(|(value, _)| *value != 0) {
        builder = set(builder, value);
    }
    for pages in attr.size_classes.into_iter().filter(|pages| *pages != 0) {
        builder = builder.size_class(pages);
    }
    if attr.flags & bindings::IBAL_FAST_REG_NUMA_NODE != 0 {
        builder = builder.numa_node(match attr.numa_node {
            bindings::NUMA_NO_NODE => NumaNode::NO_NODE,
            node => NumaNode::new(node)?,
        });
    }
    Ok(builder.sg_gaps(attr.flags & bindings::IBAL_FAST_REG_SG_GAPS != 0))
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
        let (commons, stats) = (pool.commons(), pool.stats());
        let found = ibal_fast_reg_info {
            max_pages: pool.max_pages(),
            page_size: commons.page_size,
            sg_gaps: commons.gaps,
            allocated: stats.allocated as u32,
            out: stats.out as u32,
        };
        // SAFETY: The caller passes null or a place for the answer.
        unsafe { NonNull::new(info).ok_or(EINVAL)?.write(found) };
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_get(pool: *mut ibal_fast_reg_pool, pages: u32) -> *mut ibal_mr {
    // SAFETY: The caller passes a handle.
    let mr = unsafe { borrow::<FastRegInner, _>(pool) }.and_then(|pool| pool.get(pages));
    mr.map_or_else(Error::to_ptr, export_mr)
}

#[no_mangle]
unsafe extern "C" fn ibal_mr_put(mr: *mut ibal_mr) -> c_int {
    errno(|| {
        // SAFETY: The caller passes an MR, and gives it up.
        let mr = ManuallyDrop::into_inner(unsafe { borrow_mr(mr) }?);
        mr.0.item().tag.set(0);
        Ok(())
    })
}
