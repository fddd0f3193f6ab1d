// SPDX-License-Identifier: GPL-2.0

//! A `Scope` whose names are `c""` literals. Needless from Linux 6.19.

pub use kernel::debugfs::*;

use crate::str::older;
use core::{ffi::CStr, fmt};
use kernel::prelude::{pin_data, PinInit};
use pin_init::pin_init;

#[pin_data]
pub struct Scope<T> {
    #[pin]
    older: kernel::debugfs::Scope<T>,
}

impl<'a, T: 'a> Scope<T> {
    pub fn dir(
        data: impl PinInit<T> + 'a,
        name: &'a CStr,
        init: impl for<'data, 'dir> FnOnce(&'data T, &ScopedDir<'data, 'dir>) + 'a,
    ) -> impl PinInit<Self> + 'a {
        let scope =
            kernel::debugfs::Scope::dir(data, older(name), |data, dir| init(data, &ScopedDir(dir)));
        pin_init!(Self { older <- scope })
    }
}

pub struct ScopedDir<'data, 'dir>(&'dir kernel::debugfs::ScopedDir<'data, 'dir>);

impl<'data> ScopedDir<'data, '_> {
    pub fn read_callback_file<T, F>(&self, name: &CStr, data: &'data T, show: &'static F)
    where
        T: Send + Sync + 'static,
        F: Fn(&T, &mut fmt::Formatter<'_>) -> fmt::Result + Send + Sync,
    {
        self.0.read_callback_file(older(name), data, show);
    }
}
