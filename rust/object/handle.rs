// SPDX-License-Identifier: GPL-2.0

//! Counted holds on objects.

use super::{Node, Resource};
use core::{mem::ManuallyDrop, ops::Deref};
use kernel::sync::{atomic::Relaxed, Arc};

/// Holds an object. When the last hold goes, the object is torn down in the background.
///
/// # Invariants
///
/// A handle owns one count in its node's `holds`.
pub(crate) struct Handle<T: Resource + ?Sized>(Arc<T>);

/// A handle whose type is not known.
pub(crate) type AnyHandle = Handle<dyn Resource>;

impl<T: Resource + ?Sized> Handle<T> {
    /// Takes over a hold that the caller owns.
    pub(super) fn adopt(resource: Arc<T>) -> Self {
        Self(resource)
    }

    /// A reference that keeps only the memory.
    pub(crate) fn arc(&self) -> &Arc<T> {
        &self.0
    }

    /// Turns the handle into a pointer that [`Handle::from_raw`] takes back.
    pub(crate) fn into_raw(self) -> *const Node {
        Arc::as_ptr(ManuallyDrop::new(self).node())
    }

    /// The pointer that [`Handle::into_raw`] would give, valid while `self` lives.
    pub(crate) fn as_raw(&self) -> *const Node {
        Arc::as_ptr(self.node())
    }
}

impl AnyHandle {
    /// # Safety
    ///
    /// As for [`Handle::from_raw`], with a handle of any type.
    pub(crate) unsafe fn from_any_raw(node: *const Node) -> Option<Self> {
        // SAFETY: The handle kept its resource's `Arc`, and through it the node.
        unsafe {
            (*node)
                .erased_ptr()
                .map(|resource| Self(Arc::from_raw(resource)))
        }
    }
}

impl<T: Resource> Handle<T> {
    /// # Safety
    ///
    /// `node` came from `into_raw` or `as_raw` of a `Handle<T>`. The result takes that handle's
    /// place, so only one of them may be dropped.
    #[inline]
    pub(crate) unsafe fn from_raw(node: *const Node) -> Self {
        // SAFETY: The handle kept its `Arc<T>`, and through it the node, which has its address.
        Self(unsafe { Arc::from_raw((*node).resource_ptr().cast()) })
    }
}

impl<T: Resource + ?Sized> Deref for Handle<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Resource + ?Sized> Clone for Handle<T> {
    fn clone(&self) -> Self {
        self.node().holds.add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl<T: Resource + ?Sized> Drop for Handle<T> {
    fn drop(&mut self) {
        self.node().drop_hold();
    }
}
