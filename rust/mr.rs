// SPDX-License-Identifier: GPL-2.0

//! Memory registration: one core, and five front ends on it.
//!
//! The core:
//!
//! - [`access`]: the access flags.
//! - [`cursor`]: splits memory into the parts that one MR each can cover.
//! - [`umem`]: pinned user pages, or kernel pages.
//! - [`reg`]: one MR and its current key. Every MR is deregistered there.
//! - [`reg_qp`]: the QP that posts registrations for callers that have none.
//! - [`umem_reg`]: a `Umem` that stays registered, by `ib_reg_user_mr()` or fast registration.
//! - [`slots`]: the keyed cache engine. The other engine is the free list in [`crate::pool`].
//! - [`transfers`]: the RDMA reads and writes in flight on a region or a lease.
//! - [`extent`] and [`failed`]: result types that several front ends return.
//!
//! The front ends, none of which imports another:
//!
//! | Module       | Objects                          | Who posts `IB_WR_REG_MR` | Engine     |
//! | ------------ | -------------------------------- | ------------------------ | ---------- |
//! | [`fast_reg`] | a pool of MRs, one for each I/O  | the I/O's own queue      | free list  |
//! | [`drop_in`]  | the `ib_mr_pool` calls           | the ULP                  | free list  |
//! | [`fmr`]      | FMRs and FMR pools               | `RegQp`                  | slots      |
//! | [`region`]   | long-lived registrations         | `RegQp`, or nobody       | none       |
//! | [`cache`]    | the registration cache           | `RegQp`, or nobody       | slots      |
//!
//! "Nobody" is for an MR from `ib_reg_user_mr()`, which needs no work request. [`queue`] is above
//! the front ends, with the methods of [`Queue`](crate::Queue) that take their memory.
//!
//! A [`Domain`](crate::Domain) is a PD. Objects and their *active references* are described in
//! [`crate::object`]. A key is *revoked* once it has been invalidated, or its MR deregistered.
//!
//! Two rules hold in all but the drop-in, whose ULP tracks its own MRs:
//!
//! - Memory is unmapped and handed back only once its remote key is revoked, unless a C ULP has
//!   asked for lazy remote keys.
//! - After a failed or flushed work request, an MR's state is unknown. It is replaced, not reused.

pub(crate) mod access;
pub(crate) mod cache;
pub(crate) mod cursor;
pub(crate) mod drop_in;
pub(crate) mod extent;
pub(crate) mod failed;
pub(crate) mod fast_reg;
pub(crate) mod fmr;
mod queue;
mod reg;
pub(crate) mod reg_qp;
pub(crate) mod region;
mod slots;
mod transfers;
mod umem;
mod umem_reg;

/// What the crate exports from here.
pub(crate) mod public {
    pub use super::access::Permissions;
    pub use super::cache::{
        builder::CacheBuilder,
        lease::{CacheLease, CacheOwner},
        Cache, CacheRange,
    };
    pub use super::extent::{DmaOrdering, Extent};
    pub use super::failed::Failed;
    pub use super::fast_reg::{
        builder::FastRegBuilder,
        exposed::Exposed,
        options::{Access, Demand, MapOptions},
        set::{Mapped, MrSet},
        waiter::MrWaiter,
        FastRegPool,
    };
    pub use super::fmr::{
        builder::FmrBuilder,
        pages::FmrPages,
        pool::{builder::FmrPoolBuilder, FmrLease, FmrPool},
        Fmr, FmrMapping,
    };
    pub use super::region::{builder::RegionBuilder, Region};
    pub use super::transfers::Registered;
}
