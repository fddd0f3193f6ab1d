// SPDX-License-Identifier: GPL-2.0

//! The life cycle in the public Rust API: the [`Object`] and [`Destroy`] traits.
//!
//! A public type wraps a `Handle`, and implements them with `impl_object!` or `impl_destroy!`.

use super::{Node, Owner};
use crate::sys::Callback;
use kernel::{prelude::*, sync::Arc};

/// Wraps a private value in the signatures of [`Sealed`], so that other crates cannot use it.
pub struct Unsealed<T>(pub(crate) T);

/// Keeps other crates from implementing [`Object`].
pub trait Sealed: Sized {
    #[doc(hidden)]
    #[allow(private_interfaces)]
    fn unseal(&self) -> Unsealed<&Arc<Node>>;

    #[doc(hidden)]
    #[allow(private_interfaces)]
    fn find(owner: Unsealed<&Owner>, id: u64) -> Result<Self>;
}

/// A handle to an object in ibal's tree.
///
/// A handle may be dropped in any context but NMI. When an object has no handle left, and no
/// other object uses it, it is torn down asynchronously. It is also torn down with its parent, its
/// client or its device. Its handles then stay valid, and calls on them fail with `ENODEV`.
///
/// # Examples
///
/// Find an object by its ID, and learn when it is gone:
///
/// ```
/// # let (client, device, timeout) = (&rig.client, &rig.device, limit());
/// let domain = Domain::new(device)?;
/// let id = domain.id()?;
/// assert!(client.find::<Domain>(id)?.is_live());
///
/// let (promise, released) = Pending::new()?;
/// domain.when_released(|| promise.keep(()))?;
///
/// // Dropping the last handle starts the teardown.
/// drop(domain);
/// released.wait(timeout)?;
/// assert_eq!(client.find::<Domain>(id).err(), Some(ENOENT));
/// ```
pub trait Object: Sealed {
    /// Whether the object still accepts new work. Any context.
    fn is_live(&self) -> bool {
        self.unseal().0.is_live()
    }

    /// Returns an ID by which [`Client::find`](crate::Client::find) can look the object up. Sleeps.
    ///
    /// The ID is never zero, is never reused, and does not keep the object alive. Every
    /// call returns the same ID.
    fn id(&self) -> Result<u64> {
        self.unseal().0.publish()
    }

    /// Has `done` called once the object's hardware is released, whatever the cause. Any context.
    ///
    /// `done` runs in the task that tears the object down, which may be one of ibal's threads. It
    /// may sleep.
    ///
    /// Fails with `ENODEV` if the hardware is released already, `EALREADY` if the object has such a
    /// callback, or `ENOMEM`.
    fn when_released(&self, done: impl FnOnce() + Send + 'static) -> Result {
        self.unseal().0.when_released(Callback::new(done)?)
    }
}

/// An object that can be torn down while handles to it remain.
///
/// The sleeping forms wait for the callbacks of every object that is torn down, and for the
/// completion handlers of every queue that is stopped. If that would mean waiting for the caller
/// itself, they log a warning and do not wait.
///
/// # Examples
///
/// Destroying a domain takes its queues with it, although they still have handles:
///
/// ```
/// # let (device, port) = (&rig.device, PORT);
/// let domain = Domain::new(device)?;
/// let queue = Queue::builder(&domain).loopback(port)?;
/// assert_eq!(domain.try_destroy(), Err(EBUSY));
///
/// domain.destroy();
/// assert!(!queue.is_live());
/// let sent = queue.send(Buffer::new(8)?, |_, _| ());
/// assert_eq!(sent.map_err(Error::from), Err(ENODEV));
/// ```
pub trait Destroy: Object {
    /// Tears down the object, its children and the objects that use it, and stops the queues that
    /// use its memory. Sleeps until the hardware is released; if that would deadlock, returns and
    /// lets the teardown continue asynchronously.
    fn destroy(&self) {
        let _ = self.unseal().0.destroy_checked();
    }

    /// Starts [`Destroy::destroy`], whose end [`Object::when_released`] reports. Any context.
    fn destroy_async(&self) {
        self.unseal().0.destroy_async();
    }

    /// Like [`Destroy::destroy`], but changes nothing and fails with `EBUSY` if the object is in
    /// use, or with `EDEADLK` if the call would wait for its caller.
    fn try_destroy(&self) -> Result {
        self.unseal().0.try_destroy()
    }
}

/// Implements [`Object`] for a `struct Public(Handle<Inner>)`.
macro_rules! impl_object {
    ($public:ty) => {
        #[allow(private_interfaces)]
        impl $crate::object::Sealed for $public {
            fn unseal(&self) -> $crate::object::Unsealed<&kernel::sync::Arc<$crate::object::Node>> {
                $crate::object::Unsealed($crate::object::Resource::node(&*self.0))
            }

            fn find(
                owner: $crate::object::Unsealed<&$crate::object::Owner>,
                id: u64,
            ) -> kernel::error::Result<Self> {
                owner.0.find(id).map(Self)
            }
        }

        impl $crate::object::Object for $public {}
    };
}
pub(crate) use impl_object;

/// Implements [`Object`] and [`Destroy`] for a `struct Public(Handle<Inner>)`.
macro_rules! impl_destroy {
    ($public:ty) => {
        $crate::object::impl_object!($public);

        impl $crate::object::Destroy for $public {}
    };
}
pub(crate) use impl_destroy;
