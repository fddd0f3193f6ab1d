// SPDX-License-Identifier: GPL-2.0

//! The RDMA access layer for in-kernel upper-layer protocols (ULPs).
//!
//! A ULP opens a [`Client`], which gives it a [`Device`] for each RDMA adapter. On a device it
//! creates a [`Domain`], and in the domain its [`Queue`]s and memory pools. All of these are
//! [`Object`]s in one tree. ibal tears them down, children first, when the ULP drops its handles or
//! the device is removed.

mod bindings;
mod capi;
mod mad;
mod mr;
mod object;
mod pool;
mod sys;
mod verbs;

pub use mad::public::*;
pub use mr::public::*;
pub use object::{Destroy, Object};
pub use sys::promise::{Pending, Promise};
pub use verbs::public::*;

use kernel::prelude::*;
use sys::debugfs::Directory;

module! {
    type: Ibal,
    name: "ibal",
    description: "RDMA access layer for in-kernel protocols",
    license: "GPL",
}

/// The module's global state. The fields are dropped in declaration order.
#[pin_data]
struct Ibal {
    _debugfs: Directory<object::Node>,
    #[pin]
    hotplug: verbs::Hotplug,
    _mr_pools: mr::drop_in::Table,
    _workqueues: sys::work::Workqueues,
}

impl kernel::InPlaceModule for Ibal {
    fn init(_module: &'static ThisModule) -> impl PinInit<Self, Error> {
        // SAFETY: Module init runs once, and finishes before any ULP can be loaded.
        unsafe { mr::region::init() };
        // SAFETY: Module init runs once, and finishes before any ULP can create a cache.
        unsafe { sys::pin_caches::init() };
        try_pin_init!(Self {
            // SAFETY: Module init runs once. The field is initialised first and dropped last.
            _workqueues: unsafe { sys::work::Workqueues::new() }?,
            // SAFETY: ULPs are unloaded before the module that they depend on.
            _mr_pools: unsafe { mr::drop_in::Table::new() },
            // SAFETY: Module init runs once, and finishes before any ULP can open a client.
            hotplug <- unsafe { verbs::Hotplug::register() },
            _debugfs: Directory::new(c"ibal", hotplug.root()?).with::<object::Objects>().with::<object::Stats>(),
        })
    }
}
