// SPDX-License-Identifier: GPL-2.0

//! Tests of the pool engine. It is private to ibal, so this module builds a copy of its own.

#[allow(dead_code, unused_imports, unused_macros, unreachable_pub)]
#[path = "../../../rust"]
mod copy {
    pub(crate) mod bindings;
    pub(crate) mod pool;
    pub(crate) mod sys;
}
mod fixture;
#[path = "../common/rig/base.rs"]
mod rig;
mod sharing;
mod sizing;
mod turns;

use copy::{bindings, pool, sys};
use rig::*;

test_module!(
    "ibal_pool_rust_kunit",
    "Tests of ibal's pool engine",
    sys::work::Workqueues = workqueues()
);

fn workqueues() -> Result<sys::work::Workqueues> {
    // SAFETY: This is the copy's only call. KUnit runs the suites after it, while they exist.
    unsafe { sys::work::Workqueues::new() }
}
