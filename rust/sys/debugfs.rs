// SPDX-License-Identifier: GPL-2.0

//! Read-only debugfs files that keep this module loaded while they are open.
//!
//! The kernel crate's name no owner, so closing one after `rmmod` would read freed operations.

use crate::bindings;
use core::marker::PhantomData;
use kernel::{
    fmt,
    prelude::*,
    seq_file::{seq_print, SeqFile},
    sync::Arc,
};

/// The text of one file.
pub(crate) trait Report<T>: 'static {
    const NAME: &'static CStr;

    fn write(source: &T, f: &mut fmt::Formatter<'_>) -> fmt::Result;
}

/// A directory of reports on one `T`. Dropping it waits for their readers.
///
/// # Invariants
///
/// `dentry` came from `debugfs_create_dir`, and each file in it has `source` as its data.
pub(crate) struct Directory<T> {
    dentry: *mut bindings::dentry,
    source: Arc<T>,
}

// SAFETY: Any thread may remove the directory, and `T` is shared through an `Arc`.
unsafe impl<T: Send + Sync> Send for Directory<T> {}
// SAFETY: There are no methods on `&self`.
unsafe impl<T: Send + Sync> Sync for Directory<T> {}

impl<T: Sync + 'static> Directory<T> {
    /// As is usual with debugfs, a failure only leaves the files out.
    pub(crate) fn new(name: &CStr, source: Arc<T>) -> Self {
        // SAFETY: `name` is a C string, which is copied.
        let dentry = unsafe { bindings::ibal_helper_debugfs_create_dir(name.as_char_ptr()) };
        Self { dentry, source }
    }

    pub(crate) fn with<R: Report<T>>(self) -> Self {
        let (name, data) = (R::NAME.as_char_ptr(), Arc::as_ptr(&self.source));
        let operations = File::<T, R>::OPERATIONS;
        // SAFETY: The operations are static and take a `T`, which outlives the directory.
        unsafe {
            bindings::ibal_helper_debugfs_create_file(
                name,
                self.dentry,
                data.cast_mut().cast(),
                operations,
            );
        }
        self
    }
}

impl<T> Drop for Directory<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant. The call ignores an error pointer.
        unsafe { bindings::ibal_helper_debugfs_remove(self.dentry) };
    }
}

struct File<'a, T, R>(&'a T, PhantomData<R>);

impl<T: 'static, R: Report<T>> File<'_, T, R> {
    const OPERATIONS: &'static bindings::file_operations = &bindings::file_operations {
        owner: kernel::module::this_module::<crate::LocalModule>().as_ptr(),
        open: Some(Self::open),
        read: Some(bindings::seq_read),
        llseek: Some(bindings::seq_lseek),
        release: Some(bindings::single_release),
        ..pin_init::zeroed()
    };

    /// # Safety
    ///
    /// `file` is being opened on `inode`, which is that of a file in a `Directory<T>`.
    unsafe extern "C" fn open(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: By this function's contract, the data is a `T`, as `show` needs.
        unsafe { bindings::single_open(file, Some(Self::show), (*inode).i_private) }
    }

    /// # Safety
    ///
    /// `seq` is from `open`, and is being read, which debugfs allows only until the removal.
    unsafe extern "C" fn show(seq: *mut bindings::seq_file, _: *mut c_void) -> c_int {
        // SAFETY: By this function's contract.
        let (source, seq) = unsafe { (&*(*seq).private.cast::<T>(), SeqFile::from_raw(seq)) };
        let file = File::<T, R>(source, PhantomData);
        seq_print!(seq, "{}", file);
        0
    }
}

impl<T, R: Report<T>> fmt::Display for File<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        R::write(self.0, f)
    }
}
