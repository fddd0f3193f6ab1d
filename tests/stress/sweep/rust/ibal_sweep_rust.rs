// SPDX-License-Identifier: GPL-2.0

//! Sweeps the Rust API when it is loaded.

mod data_path;
mod fast_reg;
mod fmr;
mod lasting;
mod mad;
mod mr_sets;
#[path = "../../../modules/common/rig.rs"]
mod rig;
mod sweeper;
mod tree;
mod verbs;

use rig::*;

test_module!(
    "ibal_sweep_rust",
    "The fault sweep of ibal's Rust API",
    () = sweep_all()
);

fn sweep_all() -> Result {
    tree::sweep_all();
    verbs::sweep_all();
    data_path::sweep_all();
    mad::sweep_all();
    mr_sets::sweep_all();
    fast_reg::sweep_all();
    fmr::sweep_all();
    lasting::sweep_all();
    Ok(())
}
