// SPDX-License-Identifier: GPL-2.0

//! Registered memory.

pub(crate) mod cursor;
pub(crate) mod fast_reg;

/// What the crate exports from here.
pub(crate) mod public {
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
}
