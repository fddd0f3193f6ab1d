// SPDX-License-Identifier: GPL-2.0

//! The crate `kernel` of an older Linux, with what ibal and its samples use of the newest.
//!
//! Where the kernel lacks something that is listed in the file `features`, the build passes this
//! crate to rustc under the name `kernel`. All other source is written for the newest kernel.

#![allow(missing_docs, reason = "the newest kernel documents these items")]

pub use kernel::*;

#[cfg(lacks_atomics)]
mod atomic;
#[cfg(all(lacks_core_cstr, CONFIG_CONFIGFS_FS))]
pub mod configfs;
#[cfg(lacks_shared_cursor)]
pub mod cursor;
#[cfg(lacks_core_cstr)]
pub mod debugfs;
#[cfg(lacks_errnos)]
mod errnos;
#[cfg(lacks_spin_lock_irq)]
pub mod interrupt;
#[cfg(lacks_this_module)]
pub mod module;
#[cfg(lacks_set_once)]
mod set_once;
#[cfg(lacks_core_cstr)]
pub mod str;
#[cfg(lacks_zerocopy)]
mod zerocopy;

#[cfg(lacks_zerocopy)]
pub use self::zerocopy::*;

pub mod bindings {
    pub use kernel::bindings::*;

    #[cfg(lacks_dfl_long_wq)]
    pub use kernel::bindings::system_dfl_wq as system_dfl_long_wq;

    /// No module can tell. The kernel's own warning reports a wrong flush.
    ///
    /// # Safety
    ///
    /// There is no precondition, as for the function in C.
    #[cfg(lacks_wq_mem_reclaim)]
    pub unsafe fn current_is_workqueue_mem_reclaim() -> bool {
        false
    }

    #[cfg(lacks_kvfree_atomic)]
    extern "C" {
        #[link_name = "ibal_helper_kvfree_atomic"]
        pub fn kvfree_atomic(start: *const kernel::ffi::c_void);
    }
}

pub mod error {
    pub use kernel::error::*;

    pub mod code {
        pub use kernel::error::code::*;
        #[cfg(lacks_errnos)]
        crate::errnos::import!();
    }
}

pub mod prelude {
    pub use kernel::prelude::*;
    #[cfg(lacks_errnos)]
    crate::errnos::import!();

    #[cfg(lacks_const_assert)]
    pub use crate::const_assert;
    #[cfg(lacks_shared_cursor)]
    pub use crate::cursor::SharedCursors as _;
    #[cfg(lacks_this_module)]
    pub use crate::module_with_params as module;
    #[cfg(lacks_data_offset)]
    pub use crate::DataOffset as _;
    #[cfg(lacks_millis_ceil)]
    pub use crate::MillisCeil as _;
    #[cfg(lacks_vec_zeroed)]
    pub use crate::VecZeroed as _;
    #[cfg(lacks_zerocopy)]
    pub use crate::{FromBytes, IntoBytes};
    #[cfg(lacks_core_cstr)]
    pub use {
        crate::fmt_with_cstr as fmt,
        crate::str::{AnyArgument as _, CStrExt as _},
        core::ffi::CStr,
        kernel::c_str,
    };
}

pub mod sync {
    pub use kernel::sync::*;

    #[cfg(lacks_set_once)]
    pub use crate::set_once::SetOnce;
    #[cfg(lacks_spin_lock_irq)]
    pub use crate::{
        interrupt::{SpinLockIrq, SpinLockIrqGuard},
        new_spinlock_irq,
    };

    #[cfg(lacks_atomics)]
    pub mod atomic {
        pub use crate::atomic::{Atomic, AtomicType};
        pub use kernel::sync::atomic::*;
    }

    #[cfg(lacks_barrier_ordering)]
    pub mod barrier {
        pub use kernel::sync::{atomic::Full, barrier::*};

        pub struct Read;

        pub trait Ordering {
            const BARRIER: fn();
        }

        impl Ordering for Full {
            const BARRIER: fn() = kernel::sync::barrier::smp_mb;
        }

        impl Ordering for Read {
            const BARRIER: fn() = kernel::sync::barrier::smp_rmb;
        }

        #[inline]
        pub fn smp_mb<T: Ordering>(_: T) {
            T::BARRIER();
        }
    }

    #[cfg(lacks_synchronize_rcu)]
    pub mod rcu {
        pub use kernel::sync::rcu::*;

        pub fn synchronize_rcu() {
            // SAFETY: The function has no precondition.
            unsafe { kernel::bindings::synchronize_rcu() }
        }
    }
}

#[cfg(lacks_const_assert)]
#[macro_export]
macro_rules! const_assert {
    ($($condition:tt)*) => {
        const { ::core::assert!($($condition)*) }
    };
}

#[cfg(lacks_data_offset)]
pub trait DataOffset {
    const DATA_OFFSET: usize;
}

/// The value follows a `refcount_t`, in a `repr(C)` structure.
#[cfg(lacks_data_offset)]
impl<T> DataOffset for kernel::sync::Arc<T> {
    const DATA_OFFSET: usize =
        size_of::<kernel::sync::Refcount>().next_multiple_of(align_of::<T>());
}

#[cfg(lacks_millis_ceil)]
pub trait MillisCeil: Copy {
    fn as_millis_ceil(self) -> i64;
}

#[cfg(lacks_millis_ceil)]
impl MillisCeil for kernel::time::Delta {
    fn as_millis_ceil(self) -> i64 {
        let (nanos, unit) = (self.as_nanos(), kernel::time::NSEC_PER_MSEC);
        nanos / unit + i64::from(nanos % unit > 0)
    }
}

#[cfg(lacks_vec_zeroed)]
pub trait VecZeroed: Sized {
    fn zeroed(len: usize, flags: alloc::Flags) -> Result<Self, alloc::AllocError>;
}

#[cfg(lacks_vec_zeroed)]
impl<A: alloc::Allocator> VecZeroed for alloc::Vec<u8, A> {
    fn zeroed(len: usize, flags: alloc::Flags) -> Result<Self, alloc::AllocError> {
        let mut bytes = Self::with_capacity(len, flags | alloc::flags::__GFP_ZERO)?;
        // SAFETY: There is room for `len` bytes, which the allocator has zeroed.
        unsafe { bytes.inc_len(len) };
        Ok(bytes)
    }
}
