// SPDX-License-Identifier: GPL-2.0

//! Tests of the object tree, on a copy of its private code.

#[path = "../../../rust"]
#[allow(dead_code, unused_imports, unused_macros, unreachable_pub)]
mod ibal_source {
    pub(crate) mod bindings;
    pub(crate) mod object;
    pub(crate) mod sys;
}
mod jobs;
mod probe;
mod random;
#[path = "../common/rig/base.rs"]
mod rig;
mod rules;

use ibal_source::{bindings, object, sys};
use rig::*;

test_module!(
    "ibal_tree_rust_kunit",
    "Tests of ibal's object tree",
    sys::work::Workqueues = workqueues()
);

fn workqueues() -> Result<sys::work::Workqueues> {
    // SAFETY: This is the copy's only call. KUnit runs the suites after it, while they exist.
    unsafe { sys::work::Workqueues::new() }
}
