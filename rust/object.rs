// SPDX-License-Identifier: GPL-2.0

//! The object tree: one life cycle for everything that ibal makes. It knows nothing of RDMA.
//!
//! An object is a [`Resource`] with a [`Node`]. The node links it to its parent, and to other
//! objects that it uses, and all of those outlive it. [`Handle`]s and linked objects *hold* it:
//! when the last hold goes, it is torn down. Its memory is counted apart, by `Arc`.
//!
//! # Lock order
//!
//! A node's lock is an IRQ-safe spinlock, and two are never held at once. It is taken before the
//! ID table's lock and before any lock that [`Resource::refuse`] or [`Resource::try_close`] takes,
//! so a [`Handle`] must not be dropped under one of those.

mod background;
mod create;
mod deadlock;
mod handle;
mod inspect;
mod node;
mod owner;
mod public;
mod teardown;

pub(crate) use create::NodeBuilder;
pub(crate) use handle::{AnyHandle, Handle};
pub(crate) use inspect::{Objects, Stats};
pub(crate) use node::Node;
pub(crate) use owner::Owner;
pub(crate) use public::{impl_destroy, impl_object, Sealed, Unsealed};
pub use public::{Destroy, Object};

use kernel::{fmt, prelude::*, sync::Arc};

/// A type of object.
#[derive(Clone, Copy)]
pub(crate) struct Kind {
    /// Tells the type of a C handle. No two types share a tag.
    pub(crate) tag: u32,
    pub(crate) name: &'static CStr,
    /// It may be released while the other objects of a teardown have yet to stop. Memory may not
    /// be, since any queue of its domain could still name it.
    pub(crate) independent: bool,
}

/// What an object does at each step of its life. The steps are listed in their order.
///
/// `stop` and `release` run exactly once, also after a failed [`NodeBuilder::create`], so they must cope
/// with hardware that was never made. They drop every ULP callback that the object has. The final
/// `drop` may come in any context, and must not sleep.
pub(crate) trait Resource: Send + Sync + 'static {
    fn kind() -> Kind
    where
        Self: Sized;

    fn node(&self) -> &Arc<Node>;

    /// The last hold went. Returns whether to tear the object down now; if not, it calls
    /// [`Node::destroy_async`] itself when it falls idle. Any context.
    fn last_put(&self) -> bool {
        true
    }

    /// Shuts out new work and returns `true` if there is none, or else changes nothing. Called
    /// under the node's lock.
    fn try_close(&self) -> bool {
        true
    }

    /// Shuts out new work, and wakes sleepers. Called under the node's lock.
    fn refuse(&self) {}

    /// Called on the object that a teardown starts from, while those below it still work. Racing
    /// teardowns each call it.
    fn pre_remove(&self) {}

    /// Ends all use of the hardware. The gate has drained, and everything below has stopped.
    fn stop(&self) {}

    /// The object has stopped, and [`Node::has_stopped`] says so.
    fn stopped(&self) {}

    /// A teardown that covers the object is held up before its release. Starts, in the background,
    /// whatever need not wait. Never waits for a ULP.
    fn stalled(&self) {}

    /// Gives up the hardware. Everything below is released.
    fn release(&self) {}

    /// Adds ` key=value` words to the object's line in `ibal/objects`, in any state.
    fn describe(&self, _f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }

    /// Reports the counters for `ibal/stats`, in any state.
    fn counters(&self, _report: &mut dyn FnMut(&'static str, u64)) {}
}
