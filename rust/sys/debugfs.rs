// SPDX-License-Identifier: GPL-2.0

//! Read-only debugfs files that keep this module loaded while they are open.
//!
//! [`Directory::new`] creates a directory for a sequence of [`SeqItem`]s, and [`Directory::with`]
//! adds a `seq_file` that prints each of them.
//!
//! The kernel crate's debugfs files set no `owner`, so closing one after `rmmod` would use freed
//! `file_operations`. They also render the whole file at once, and again each time that it outgrows
//! the buffer.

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
pub(crate) trait SeqItem: Send + Sync + 'static {
    /// The item after this one, even if this one has left the sequence.
    fn next(&self) -> Option<Arc<Self>>;
}

/// The name and contents of one file.
pub(crate) trait SeqShow<T>: 'static {
    const NAME: &'static CStr;

    /// Writes the lines of one item, if it has any.
    fn show(item: &T, f: &mut fmt::Formatter<'_>) -> fmt::Result;
}

/// A directory whose files list the items after `head`. Dropping it waits for reads in progress.
///
/// # Invariants
///
/// `dentry` came from `debugfs_create_dir`, and each file in it has `head` as its data.
pub(crate) struct Directory<T> {
    dentry: *mut bindings::dentry,
    head: Arc<T>,
}

// SAFETY: Any thread may remove the directory, and `T` is shared through an `Arc`.
unsafe impl<T: Send + Sync> Send for Directory<T> {}
// SAFETY: There are no methods on `&self`.
unsafe impl<T: Send + Sync> Sync for Directory<T> {}

impl<T: SeqItem> Directory<T> {
    /// As is usual with debugfs, a failure only leaves the files out.
    pub(crate) fn new(name: &CStr, head: Arc<T>) -> Self {
        // SAFETY: `name` is a C string, which is copied.
        let dentry = unsafe { bindings::ibal_helper_debugfs_create_dir(name.as_char_ptr()) };
        Self { dentry, head }
    }

    pub(crate) fn with<R: SeqShow<T>>(self) -> Self {
        let name = R::NAME.as_char_ptr();
        let data = Arc::as_ptr(&self.head).cast_mut().cast();
        let fops = SeqOps::<T, R>::FILE_OPS;
        // SAFETY: `name` is a C string. `fops` is static and expects a `T` as the data, which
        // `head` keeps allocated until the directory is removed.
        unsafe { bindings::ibal_helper_debugfs_create_file(name, self.dentry, data, fops) };
        self
    }
}

impl<T> Drop for Directory<T> {
    fn drop(&mut self) {
        // SAFETY: `dentry` is from `debugfs_create_dir()`. The call ignores an error pointer.
        unsafe { bindings::ibal_helper_debugfs_remove(self.dentry) };
    }
}

/// The operations of a file. A value of this type displays one item.
///
/// An open file's `seq_file::private` is null, or owns the item at the reader's position.
struct SeqOps<'a, T, R>(&'a T, PhantomData<R>);

impl<T: SeqItem, R: SeqShow<T>> SeqOps<'_, T, R> {
    const FILE_OPS: &'static bindings::file_operations = &bindings::file_operations {
        owner: kernel::module::this_module::<crate::LocalModule>().as_ptr(),
        open: Some(Self::open),
        read: Some(bindings::seq_read),
        llseek: Some(bindings::seq_lseek),
        release: Some(Self::release),
        ..pin_init::zeroed()
    };

    const SEQ_OPS: &'static bindings::seq_operations = &bindings::seq_operations {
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
        unsafe { bindings::seq_open(file, Self::SEQ_OPS) }
    }

    /// # Safety
    ///
    /// `file` is from `open`, and is being closed.
    unsafe extern "C" fn release(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: `seq_open` stored the `seq_file` there, and nobody reads it any more.
        unsafe { Self::set_cursor((*file).private_data.cast(), None) };
        // SAFETY: `file` is from `seq_open`.
        unsafe { bindings::seq_release(inode, file) }
    }

    /// Makes `item` the one at the reader's position, and returns its cursor.
    ///
    /// # Safety
    ///
    /// `seq` is from `open`, and the caller has exclusive access to it.
    unsafe fn set_cursor(seq: *mut bindings::seq_file, item: Option<Arc<T>>) -> *mut c_void {
        let cursor = item.map_or(null_mut(), Arc::into_foreign);
        // SAFETY: `seq` is valid, and the caller has exclusive access to it.
        let old = unsafe { (&raw mut (*seq).private).replace(cursor) };
        // SAFETY: `old` is null, or came from `into_foreign` above.
        drop(unsafe { Arc::<T>::try_from_foreign(old) });
        cursor
    }

    /// # Safety
    ///
    /// `seq` is from `open`, and is being read, which debugfs allows only until the removal.
    unsafe extern "C" fn start(seq: *mut bindings::seq_file, index: *mut i64) -> *mut c_void {
        // `seq_file` either resumes where it stopped, or restarts at 0.
        // SAFETY: Both pointers are valid during a read.
        let (index, cursor) = unsafe { (*index, (*seq).private) };
        if index != 0 {
            return cursor;
        }
        // SAFETY: The inode's data is the directory's `head`, which is not yet removed.
        let head = unsafe { &*(*(*(*seq).file).f_inode).i_private.cast::<T>() };
        // SAFETY: A read holds the `seq_file`'s lock.
        unsafe { Self::set_cursor(seq, head.next()) }
    }

    /// # Safety
    ///
    /// `seq` is from `open`, and is being read. `cursor` is not null, and is what `start` or `next`
    /// last returned for it.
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
        unsafe { Self::set_cursor(seq, next) }
    }

    extern "C" fn stop(_: *mut bindings::seq_file, _: *mut c_void) {}

    /// # Safety
    ///
    /// The requirements of [`Self::next`] apply.
    unsafe extern "C" fn show(seq: *mut bindings::seq_file, cursor: *mut c_void) -> c_int {
        // SAFETY: `seq` owns the item behind `cursor`.
        let item = unsafe { Arc::<T>::borrow(cursor) };
        // SAFETY: A read holds the `seq_file`'s lock.
        let seq = unsafe { SeqFile::from_raw(seq) };
        let lines = SeqOps::<T, R>(&item, PhantomData);
        seq_print!(seq, "{}", lines);
        0
    }
}

impl<T, R: SeqShow<T>> fmt::Display for SeqOps<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        R::show(self.0, f)
    }
}
