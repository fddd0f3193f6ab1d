// SPDX-License-Identifier: GPL-2.0

//! Module lifetime: [`ModulePin`] keeps ibal loaded, and [`UnloadNotifier`] reports other unloads.

use crate::bindings;
use kernel::{error::to_result, prelude::*, types::Opaque};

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
/// and its code is still mapped.
#[repr(C)]
#[pin_data(PinnedDrop)]
pub(crate) struct UnloadNotifier {
    #[pin]
    block: Opaque<bindings::notifier_block>,
    going: fn(ModuleId),
}

// SAFETY: Any thread may unregister a notifier.
unsafe impl Send for UnloadNotifier {}
// SAFETY: There are no methods on `&self`.
unsafe impl Sync for UnloadNotifier {}

impl UnloadNotifier {
    pub(crate) fn register(going: fn(ModuleId)) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            going,
            block <- Opaque::try_ffi_init(|slot: *mut bindings::notifier_block| {
                let block = bindings::notifier_block {
                    notifier_call: Some(Self::notify),
                    ..pin_init::zeroed()
                };
                // SAFETY: `slot` is valid for writes.
                unsafe { slot.write(block) };
                // SAFETY: The block is pinned, `going` is set, and `drop` unregisters it.
                to_result(unsafe { bindings::register_module_notifier(slot) })
            }),
        })
    }

    /// # Safety
    ///
    /// `block` is that of a registered `UnloadNotifier`.
    unsafe extern "C" fn notify(
        block: *mut bindings::notifier_block,
        state: c_ulong,
        module: *mut c_void,
    ) -> c_int {
        if state == bindings::module_state_MODULE_STATE_GOING as c_ulong {
            // SAFETY: `block` is the first field of a live, `repr(C)` `Self`.
            let going = unsafe { (*block.cast::<Self>()).going };
            going(ModuleId::of(module.cast()));
        }
        bindings::NOTIFY_DONE as c_int
    }
}

#[pinned_drop]
impl PinnedDrop for UnloadNotifier {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The block is registered.
        unsafe { bindings::unregister_module_notifier(self.block.get()) };
    }
}
