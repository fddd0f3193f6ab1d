// SPDX-License-Identifier: GPL-2.0

//! [`Handle`]: a counted reference to an object.
//!
//! A Rust ULP has one inside each public type. A C ULP has one as a pointer to the [`Node`], from
//! [`Handle::into_raw`].

use super::{Node, Resource};
use core::{mem::ManuallyDrop, ops::Deref};
use kernel::sync::{atomic::Relaxed, Arc};

/// A reference to an object. Dropping the last one starts an asynchronous teardown.
///
/// # Invariants
///
/// A handle owns one count in its node's `refs`, and one reference to the resource's `Arc`.
pub(crate) struct Handle<T: Resource + ?Sized>(Arc<T>);

/// A handle whose type is not known.
pub(crate) type AnyHandle = Handle<dyn Resource>;

impl<T: Resource + ?Sized> Handle<T> {
    /// Takes over a count in `refs` that the caller owns.
    pub(super) fn new(resource: Arc<T>) -> Self {
        Self(resource)
    }

    /// The resource's `Arc`. A clone of it keeps only the memory, and does not delay a teardown.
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
    /// `node` came from `into_raw` or `as_raw` of a handle of any type. The result takes that
    /// handle's place, so only one of them may be dropped.
    pub(crate) unsafe fn from_any_raw(node: *const Node) -> Option<Self> {
        // SAFETY: The handle's `Arc` keeps the resource allocated, and the resource keeps the node.
        let resource = unsafe { &*node }.dyn_resource_ptr.copy()?;
        // SAFETY: It is the address of the resource, and the result takes over the handle's `Arc`.
        Some(Self(unsafe { Arc::from_raw(resource.0) }))
    }
}

impl<T: Resource> Handle<T> {
    /// # Safety
    ///
    /// `node` came from `into_raw` or `as_raw` of a `Handle<T>`. The result takes that handle's
    /// place, so only one of them may be dropped.
    #[inline]
    pub(crate) unsafe fn from_raw(node: *const Node) -> Self {
        // SAFETY: The handle's `Arc<T>` keeps the resource allocated, and the resource keeps the
        // node. `resource_ptr` is the address of that `T`, and the result takes over the `Arc`.
        Self(unsafe { Arc::from_raw((*node).resource_ptr.get().cast()) })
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
        self.node().refs.add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl<T: Resource + ?Sized> Drop for Handle<T> {
    fn drop(&mut self) {
        self.node().put();
    }
}
