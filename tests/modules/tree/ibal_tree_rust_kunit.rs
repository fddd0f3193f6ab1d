// SPDX-License-Identifier: GPL-2.0

//! Tests of the object tree, on a copy of its private code.

#[path = "../../../rust"]
#[allow(dead_code, unused_imports, unused_macros, unreachable_pub)]
mod ibal_source {
    pub(crate) mod bindings;
    pub(crate) mod object;
    pub(crate) mod sys;
}
mod probe;
mod random;
#[path = "../common/rig.rs"]
mod rig;
mod rules;

use ibal_source::{bindings, object, sys};
use kernel::prelude::*;

module! {
    type: TreeTest,
    name: "ibal_tree_rust_kunit",
    description: "Tests of ibal's object tree",
    license: "GPL",
}

struct TreeTest {
    _lanes: sys::work::Lanes,
}

impl kernel::Module for TreeTest {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        // SAFETY: This copy's only call. The suites run after it, while the module is loaded.
        let _lanes = unsafe { sys::work::Lanes::new() }?;
        Ok(Self { _lanes })
    }
}
