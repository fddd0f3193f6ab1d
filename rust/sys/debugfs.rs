// SPDX-License-Identifier: GPL-2.0

//! Read-only debugfs files that keep this module loaded while they are open.
//!
//! The kernel crate's name no owner, so closing one after `rmmod` would read freed operations. They
//! also render a whole file at once, and again each time that it outgrows its buffer.

use crate::bindings;
use core::{marker::PhantomData, ptr::null_mut};
use kernel::{
    fmt,
    prelude::*,
    seq_file::{seq_print, SeqFile},
    sync::Arc,
    types::ForeignOwnable,
};

/// An item in a sequence that may change while it is read.
pub(crate) trait Item: Send + Sync + 'static {
    /// The item after this one, even if this one has left the sequence.
    fn next(&self) -> Option<Arc<Self>>;
}

/// The text of one file.
pub(crate) trait Report<T>: 'static {
    const NAME: &'static CStr;

    /// Writes the lines of one item, if it has any.
    fn write(item: &T, f: &mut fmt::Formatter<'_>) -> fmt::Result;
}

/// A directory of reports on the items that follow `source`. Dropping it waits for reads in progress.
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

impl<T: Item> Directory<T> {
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

/// An open file. Its `seq_file::private` is null, or owns the item at the reader's position.
struct File<'a, T, R>(&'a T, PhantomData<R>);

impl<T: Item, R: Report<T>> File<'_, T, R> {
    const OPERATIONS: &'static bindings::file_operations = &bindings::file_operations {
        owner: kernel::module::this_module::<crate::LocalModule>().as_ptr(),
        open: Some(Self::open),
        read: Some(bindings::seq_read),
        llseek: Some(bindings::seq_lseek),
        release: Some(Self::release),
        ..pin_init::zeroed()
    };

    const SEQUENCE: &'static bindings::seq_operations = &bindings::seq_operations {
        start: Some(Self::start),
        next: Some(Self::next),
        stop: Some(Self::stop),
        show: Some(Self::show),
    };

    /// # Safety
    ///
    /// `file` is being opened, and is in a `Directory<T>`.
    unsafe extern "C" fn open(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: `file` is valid, and the operations are static.
        unsafe { bindings::seq_open(file, Self::SEQUENCE) }
    }

    /// # Safety
    ///
    /// `file` is from `open`, and is being closed.
    unsafe extern "C" fn release(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: `seq_open` stored the `seq_file` there, and nobody reads it any more.
        unsafe { Self::move_to((*file).private_data.cast(), None) };
        // SAFETY: `file` is from `seq_open`.
        unsafe { bindings::seq_release(inode, file) }
    }

    /// Makes `item` the one at the reader's position, and returns its cursor.
    ///
    /// # Safety
    ///
    /// `seq` is from `open`, and the caller has it to itself.
    unsafe fn move_to(seq: *mut bindings::seq_file, item: Option<Arc<T>>) -> *mut c_void {
        let cursor = item.map_or(null_mut(), Arc::into_foreign);
        // SAFETY: The caller has `seq` to itself.
        let old = unsafe { (&raw mut (*seq).private).replace(cursor) };
        // SAFETY: `old` is null, or came from `into_foreign` above.
        drop(unsafe { Arc::<T>::try_from_foreign(old) });
        cursor
    }

    /// # Safety
    ///
    /// `seq` is from `open`, and is being read, which debugfs allows only until the removal.
    unsafe extern "C" fn start(seq: *mut bindings::seq_file, index: *mut i64) -> *mut c_void {
        // `seq_file` either goes on where it stopped, or begins again at 0.
        // SAFETY: Both pointers are valid during a read.
        let (index, cursor) = unsafe { (*index, (*seq).private) };
        if index != 0 {
            return cursor;
        }
        // SAFETY: The inode's data is the directory's `source`, which is not yet removed.
        let source = unsafe { &*(*(*(*seq).file).f_inode).i_private.cast::<T>() };
        // SAFETY: A read holds the `seq_file`'s lock.
        unsafe { Self::move_to(seq, source.next()) }
    }

    /// # Safety
    ///
    /// As for `start`, and `cursor` is what that or this function last returned, and not null.
    unsafe extern "C" fn next(
        seq: *mut bindings::seq_file,
        cursor: *mut c_void,
        index: *mut i64,
    ) -> *mut c_void {
        // SAFETY: `seq` owns the item behind `cursor`.
        let next = T::next(&*unsafe { Arc::<T>::borrow(cursor) });
        // SAFETY: `index` is valid during a read.
        unsafe { *index = (*index).wrapping_add(1) };
        // SAFETY: A read holds the `seq_file`'s lock.
        unsafe { Self::move_to(seq, next) }
    }

    extern "C" fn stop(_: *mut bindings::seq_file, _: *mut c_void) {}

    /// # Safety
    ///
    /// As for `next`.
    unsafe extern "C" fn show(seq: *mut bindings::seq_file, cursor: *mut c_void) -> c_int {
        // SAFETY: `seq` owns the item behind `cursor`.
        let item = unsafe { Arc::<T>::borrow(cursor) };
        // SAFETY: A read holds the `seq_file`'s lock.
        let seq = unsafe { SeqFile::from_raw(seq) };
        let lines = File::<T, R>(&item, PhantomData);
        seq_print!(seq, "{}", lines);
        0
    }
}

impl<T, R: Report<T>> fmt::Display for File<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        R::write(self.0, f)
    }
}
