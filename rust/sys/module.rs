// SPDX-License-Identifier: GPL-2.0

//! Module lifetime: [`ModulePin`] keeps ibal loaded, and [`OnUnload`] reports other unloads.

use super::notifier::NotifierOps;
use crate::bindings;
use kernel::prelude::*;

/// A reference to ibal's own module.
pub(crate) struct ModulePin(());

impl ModulePin {
    pub(crate) fn new() -> Self {
        // SAFETY: The module is loaded, since its code is running on behalf of a dependent.
        unsafe { bindings::ibal_helper_module_get() };
        Self(())
    }
}

impl Drop for ModulePin {
    fn drop(&mut self) {
        // SAFETY: This pairs with the get in `new`. The code that drops a pin runs for a
        // dependent module or on one of our workqueues, and unloading waits for both.
        unsafe { bindings::ibal_helper_module_put() }
    }
}

/// Identifies a module without holding a reference to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ModuleId(usize);

impl ModuleId {
    pub(crate) fn of(module: *const bindings::module) -> Self {
        Self(module.addr())
    }
}

/// Calls a function at `MODULE_STATE_GOING`: a module has run its exit function or failed its init,
/// and its code is still mapped. It is for [`Chain::Module`](super::Chain::Module).
pub(crate) struct OnUnload(pub(crate) fn(ModuleId));

impl NotifierOps for OnUnload {
    fn notify(&self, state: c_ulong, module: *mut c_void) {
        if state == bindings::module_state_MODULE_STATE_GOING as c_ulong {
            self.0(ModuleId::of(module.cast()));
        }
    }
}
