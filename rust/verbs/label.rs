// SPDX-License-Identifier: GPL-2.0

//! The name under which `rdma resource` lists what ibal makes.
//!
//! The RDMA core keeps only a pointer to it. What a device would not give up stays listed after
//! ibal is unloaded, so the name cannot be in the module's own memory.

use crate::sys::{memory::leak_on_purpose, read_once::ReadOnce};
use core::ptr::null_mut;
use kernel::{prelude::*, sync::Arc};

static TEXT: ReadOnce<*mut c_char> = ReadOnce::new(null_mut());
static OUTLIVES_MODULE: ReadOnce<bool> = ReadOnce::new(false);

/// Owns the name. It is made before any object, and dropped after the last.
pub(super) struct Label(Arc<[u8; 5]>);

impl Label {
    pub(super) fn new() -> Result<Self> {
        let text = Arc::new(*b"ibal\0", GFP_KERNEL)?;
        TEXT.set(text.as_ptr().cast_mut());
        Ok(Self(text))
    }

    /// A C string that lasts for as long as any PD, CQ, QP or CM ID of ibal's.
    pub(super) fn get() -> *const c_char {
        TEXT.get()
    }

    /// For a PD or a CQ that is leaked, as they are under every leaked QP or MR with the name.
    pub(super) fn keep_for_good() {
        OUTLIVES_MODULE.set(true);
    }
}

impl Drop for Label {
    fn drop(&mut self) {
        if OUTLIVES_MODULE.get() {
            leak_on_purpose(self.0.clone());
        }
    }
}
