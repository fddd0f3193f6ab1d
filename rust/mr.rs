// SPDX-License-Identifier: GPL-2.0

//! Registered memory.

pub(crate) mod cache;
pub(crate) mod cursor;
pub(crate) mod drop_in;
pub(crate) mod fast_reg;
pub(crate) mod fmr;
pub(crate) mod lasting;
pub(crate) mod reg_qp;
pub(crate) mod region;

/// What the crate exports from here.
pub(crate) mod public {
    pub use super::cache::{
        builder::CacheBuilder,
        lease::{CacheLease, CacheOwner},
        Cache, CacheRange,
    };
    pub use super::fast_reg::{
        builder::FastRegBuilder,
        exposed::Exposed,
        mapped::Mapped,
        options::{Access, MapOptions},
        set::{Demand, MrSet},
        transfer::Failed,
        waiter::MrWaiter,
        FastRegPool,
    };
    pub use super::fmr::{
        builder::FmrBuilder,
        pages::FmrPages,
        pool::{
            api::{FmrLease, FmrPool},
            builder::FmrPoolBuilder,
        },
        Fmr, FmrMapping,
    };
    pub use super::lasting::{
        terms::{DmaOrdering, Extent, Permissions},
        transfer::Registered,
    };
    pub use super::region::{builder::RegionBuilder, Region};
}
