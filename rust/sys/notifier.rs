// SPDX-License-Identifier: GPL-2.0

//! [`Notifier`]: a callback on one of the kernel's notifier chains.

use crate::bindings;
use kernel::{error::to_result, prelude::*, types::Opaque};

type ChainFn = unsafe extern "C" fn(*mut bindings::notifier_block) -> c_int;

#[derive(Clone, Copy)]
pub(crate) enum Chain {
    Module,
    Ipv4Address,
    /// Its callbacks must not sleep.
    Ipv6Address,
}

impl Chain {
    /// The functions that register a block, and unregister it.
    fn functions(self) -> (ChainFn, ChainFn) {
        use bindings::*;
        match self {
            Self::Module => (register_module_notifier, unregister_module_notifier),
            Self::Ipv4Address => (register_inetaddr_notifier, unregister_inetaddr_notifier),
            Self::Ipv6Address => (register_inet6addr_notifier, unregister_inet6addr_notifier),
        }
    }
}

pub(crate) trait NotifierOps: Send + Sync {
    /// The chain defines both arguments.
    fn notify(&self, action: c_ulong, data: *mut c_void);
}

/// Dropping it sleeps, and waits for the callback.
///
/// # Invariants
///
/// `block` is registered on `chain`.
#[repr(C)]
#[pin_data(PinnedDrop)]
pub(crate) struct Notifier<T: NotifierOps> {
    #[pin]
    block: Opaque<bindings::notifier_block>,
    chain: Chain,
    ops: T,
}

// SAFETY: Any thread may unregister a notifier, and `T` is `Send`.
unsafe impl<T: NotifierOps> Send for Notifier<T> {}
// SAFETY: There are no methods on `&self`.
unsafe impl<T: NotifierOps> Sync for Notifier<T> {}

impl<T: NotifierOps> Notifier<T> {
    pub(crate) fn register(chain: Chain, ops: T) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            chain,
            ops,
            block <- Opaque::try_ffi_init(|slot: *mut bindings::notifier_block| {
                let block = bindings::notifier_block {
                    notifier_call: Some(Self::notify),
                    ..pin_init::zeroed()
                };
                // SAFETY: `slot` is valid for writes.
                unsafe { slot.write(block) };
                let (register, _) = chain.functions();
                // SAFETY: The block is pinned, `ops` is set, and `drop` unregisters it.
                to_result(unsafe { register(slot) })
            }),
        })
    }

    /// # Safety
    ///
    /// `block` is that of a registered `Notifier<T>`.
    unsafe extern "C" fn notify(
        block: *mut bindings::notifier_block,
        action: c_ulong,
        data: *mut c_void,
    ) -> c_int {
        // SAFETY: `block` is the first field of a live, `repr(C)` `Self`.
        unsafe { &(*block.cast::<Self>()).ops }.notify(action, data);
        bindings::NOTIFY_DONE as c_int
    }
}

#[pinned_drop]
impl<T: NotifierOps> PinnedDrop for Notifier<T> {
    fn drop(self: Pin<&mut Self>) {
        let (_, unregister) = self.chain.functions();
        // SAFETY: The block is registered on that chain.
        unsafe { unregister(self.block.get()) };
    }
}
