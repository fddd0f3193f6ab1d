// SPDX-License-Identifier: GPL-2.0

//! The `kern_name` under which `rdma resource` lists ibal's PDs, CQs, QPs and CM IDs.
//!
//! Resource tracking stores only a pointer to the name. A resource that the device failed to
//! destroy stays listed after ibal is unloaded, so the name cannot be in the module's own memory.

use crate::sys::{leak_on_purpose, ReadOnce};
use core::ptr::null_mut;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

static NAME: ReadOnce<*mut c_char> = ReadOnce::new(null_mut());
static OUTLIVES_MODULE: Atomic<bool> = Atomic::new(false);

/// Owns the name. It is created before the first object, and dropped after the last.
pub(super) struct KernName(Arc<[u8; 5]>);

impl KernName {
    pub(super) fn new() -> Result<Self> {
        let name = Arc::new(*b"ibal\0", GFP_KERNEL)?;
        NAME.set(name.as_ptr().cast_mut());
        Ok(Self(name))
    }

    /// A C string that outlives every PD, CQ, QP and CM ID that ibal creates.
    pub(super) fn get() -> *const c_char {
        NAME.get()
    }

    /// Keeps the name allocated after the module is unloaded.
    ///
    /// Call it when a PD or a CQ is leaked. That covers leaked QPs and MRs, whose PD is leaked too.
    pub(super) fn leak() {
        OUTLIVES_MODULE.store(true, Relaxed);
    }
}

impl Drop for KernName {
    fn drop(&mut self) {
        if OUTLIVES_MODULE.load(Relaxed) {
            leak_on_purpose(self.0.clone());
        }
    }
}
