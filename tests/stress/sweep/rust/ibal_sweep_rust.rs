// SPDX-License-Identifier: GPL-2.0

//! Sweeps the Rust API when it is loaded.

#[path = "../../../modules/common/rig.rs"]
mod rig;
#[macro_use]
mod sweeper;
mod fast_reg;
mod fmr;
mod lasting;
mod mad;
mod mr_sets;
mod tree;
#[path = "../../../modules/common/user_mapping.rs"]
mod user_mapping;
mod verbs;

use kernel::prelude::*;

module! {
    type: Sweep,
    name: "ibal_sweep_rust",
    description: "The fault sweep of ibal's Rust API",
    license: "GPL",
}

struct Sweep;

impl kernel::Module for Sweep {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        tree::sweep_all();
        verbs::sweep_all();
        mad::sweep_all();
        mr_sets::sweep_all();
        fast_reg::sweep_all();
        fmr::sweep_all();
        lasting::sweep_all();
        Ok(Self)
    }
}
