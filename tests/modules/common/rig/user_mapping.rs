// SPDX-License-Identifier: GPL-2.0

//! Anonymous memory in whichever process a test module happens to run for.

#![allow(dead_code)]

use kernel::{
    bindings,
    error::{from_err_ptr, to_result},
    prelude::*,
    uaccess::{UserPtr, UserSlice},
};

const READ_WRITE: c_ulong = 0x1 | 0x2;
const PRIVATE_ANONYMOUS: c_ulong = 0x2 | 0x20;
const FIXED: c_ulong = 0x10;
/// `MAP_STACK`, whose one effect is to rule out huge pages.
const SMALL_PAGES: c_ulong = 0x2_0000;

/// It must be dropped in the process that made it.
pub(crate) struct UserMapping {
    start: usize,
    len: usize,
}

fn map(start: usize, len: usize, flags: c_ulong) -> Result<usize> {
    let (file, flags) = (core::ptr::null_mut(), flags | PRIVATE_ANONYMOUS);
    // SAFETY: Anonymous memory needs no file, and only user addresses change.
    let mapped = unsafe { bindings::vm_mmap(file, start, len, READ_WRITE, flags, 0) };
    from_err_ptr(mapped as *mut u8).map(|_| mapped)
}

impl UserMapping {
    pub(crate) fn new(len: usize, huge: bool) -> Result<Self> {
        let start = map(0, len, if huge { 0 } else { SMALL_PAGES })?;
        Ok(Self { start, len })
    }

    #[inline]
    pub(crate) fn at(&self, offset: usize) -> UserPtr {
        UserPtr::from_addr(self.start.wrapping_add(offset))
    }

    pub(crate) fn iter(
        &self,
        offset: usize,
        len: usize,
        direction: u32,
    ) -> Result<bindings::iov_iter> {
        let (start, mut iter) = (self.at(offset).as_mut_ptr(), bindings::iov_iter::default());
        // SAFETY: It checks the range, and initialises `iter`.
        to_result(unsafe { bindings::import_ubuf(direction as c_int, start, len, &mut iter) })?;
        Ok(iter)
    }

    /// Puts new pages in place of the old.
    pub(crate) fn renew(&self) -> Result {
        map(self.start, self.len, FIXED).map(drop)
    }

    pub(crate) fn store(&self, offset: usize, byte: u8) -> Result {
        UserSlice::new(self.at(offset), 1).writer().write(&byte)
    }

    pub(crate) fn load(&self, offset: usize) -> Result<u8> {
        UserSlice::new(self.at(offset), 1).reader().read()
    }
}

impl Drop for UserMapping {
    fn drop(&mut self) {
        // SAFETY: Only user addresses change.
        unsafe { bindings::vm_munmap(self.start, self.len) };
    }
}

/// The calling process's `VmPin`.
pub(crate) fn pinned_pages() -> i64 {
    // SAFETY: Test modules are loaded by a process, so there is an `mm`. This only reads a word.
    unsafe {
        (*(*current!().as_ptr()).mm)
            .__bindgen_anon_1
            .pinned_vm
            .counter
    }
}
