// SPDX-License-Identifier: GPL-2.0

//! The [`Kind`] of every object type. They are listed in one place because tags must be unique.
//!
//! A C handle points to its tag, which is how the C API checks the type of a handle.

use crate::{bindings, object::Kind};
use kernel::prelude::*;

/// Mixed into each tag, so that a stray pointer is unlikely to look like a handle.
const MAGIC: u32 = 0x1ba1_0000;
/// Types that C never sees are numbered from here.
const INTERNAL: u32 = 0x100;

const fn kind(number: u32, name: &'static CStr) -> Kind {
    Kind {
        tag: tag(number),
        name,
        independent: false,
    }
}

const fn independent(number: u32, name: &'static CStr) -> Kind {
    Kind {
        independent: true,
        ..kind(number, name)
    }
}

/// The tag for an `enum ibal_type`.
pub(crate) const fn tag(number: u32) -> u32 {
    MAGIC ^ number
}

/// Whether `tag` is that of a type that C has handles for.
pub(crate) const fn is_c_handle(tag: u32) -> bool {
    matches!(tag ^ MAGIC, 1..INTERNAL)
}

pub(crate) const CLIENT: Kind = kind(bindings::IBAL_TYPE_CLIENT, c"client");
pub(crate) const DEVICE: Kind = independent(bindings::IBAL_TYPE_DEVICE, c"device");
pub(crate) const DOMAIN: Kind = independent(bindings::IBAL_TYPE_DOMAIN, c"domain");
pub(crate) const QUEUE: Kind = independent(bindings::IBAL_TYPE_QUEUE, c"queue");
pub(crate) const MAD_POOL: Kind = independent(bindings::IBAL_TYPE_MAD_POOL, c"mad_pool");
pub(crate) const POOL_KEY: Kind = independent(bindings::IBAL_TYPE_POOL_KEY, c"pool_key");
pub(crate) const ADDRESS: Kind = kind(bindings::IBAL_TYPE_ADDRESS, c"address");
pub(crate) const MAD_ENDPOINT: Kind =
    independent(bindings::IBAL_TYPE_MAD_ENDPOINT, c"mad_endpoint");
pub(crate) const MAD_AGENT: Kind = independent(bindings::IBAL_TYPE_MAD_AGENT, c"mad_agent");
pub(crate) const FAST_REG_POOL: Kind = kind(bindings::IBAL_TYPE_FAST_REG_POOL, c"fast_reg_pool");
pub(crate) const MR_WAITER: Kind = independent(bindings::IBAL_TYPE_MR_WAITER, c"mr_waiter");
pub(crate) const FMR: Kind = kind(bindings::IBAL_TYPE_FMR, c"fmr");
pub(crate) const FMR_POOL: Kind = kind(bindings::IBAL_TYPE_FMR_POOL, c"fmr_pool");
pub(crate) const REGION: Kind = kind(bindings::IBAL_TYPE_REGION, c"region");
pub(crate) const CACHE: Kind = kind(bindings::IBAL_TYPE_CACHE, c"cache");
pub(crate) const CACHE_OWNER: Kind = kind(bindings::IBAL_TYPE_CACHE_OWNER, c"cache_owner");

/// The tags of the MRs that C holds, which are not tree objects: the first MR of a set, and the
/// rest.
pub(crate) const MR_TAG: u32 = tag(INTERNAL + 16);
pub(crate) const MR_MEMBER_TAG: u32 = tag(INTERNAL + 17);

pub(crate) const ROOT: Kind = kind(INTERNAL + 1, c"root");
pub(crate) const ADAPTER: Kind = kind(INTERNAL + 2, c"adapter");
pub(crate) const CQ: Kind = independent(INTERNAL + 3, c"cq");
pub(crate) const CM_ID: Kind = independent(INTERNAL + 4, c"cm_id");
pub(crate) const LISTENER: Kind = independent(INTERNAL + 5, c"listener");
pub(crate) const SRQ: Kind = independent(INTERNAL + 6, c"srq");
pub(crate) const MESSAGE_POOL: Kind = kind(INTERNAL + 7, c"message_pool");
pub(crate) const REG_QP: Kind = kind(INTERNAL + 20, c"private_queue");
/// C holds a connection by this tag too, but not as a handle.
pub(crate) const CONN: Kind = independent(INTERNAL + 21, c"conn");
pub(crate) const MR_POOL: Kind = kind(INTERNAL + 40, c"mr_pool");
