// SPDX-License-Identifier: GPL-2.0

//! The benchmark's loops in Rust, which `ibal_bench` times.

mod cases {
    pub(crate) mod cache;
    pub(crate) mod exposed;
    pub(crate) mod fmr;
    pub(crate) mod io;
    pub(crate) mod mad;
    pub(crate) mod message;
    pub(crate) mod mr;
    pub(crate) mod tree;
}
mod harness;
mod pool_loops;
#[path = "../modules/common/rig/user_mapping.rs"]
mod user_mapping;

use harness::{Area, Registration};
use kernel::prelude::*;

static AREAS: &[Area] = &[
    Area::new(cases::io::LOOPS),
    Area::new(cases::cache::LOOPS),
    Area::new(cases::exposed::LOOPS),
    Area::new(cases::fmr::LOOPS),
    Area::new(cases::mad::LOOPS),
    Area::new(cases::message::LOOPS),
    Area::new(cases::mr::LOOPS),
    Area::new(cases::tree::LOOPS),
    // The C side looks for this.
    Area::END,
];

module! {
    type: Bench,
    name: "ibal_bench_rust",
    description: "ibal's benchmark: the loops in Rust",
    license: "GPL",
}

struct Bench {
    _loops: Registration,
}

impl kernel::Module for Bench {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let _loops = Registration::new(AREAS)?;
        Ok(Self { _loops })
    }
}
