// SPDX-License-Identifier: GPL-2.0

//! What each type of object implements: [`Resource`], the operations that the tree calls.

use super::Node;
use kernel::{fmt, prelude::*, sync::Arc};

/// Describes a type of object.
#[derive(Clone, Copy)]
pub(crate) struct Kind {
    /// Identifies the type of a C handle. Each type has its own.
    pub(crate) tag: u32,
    pub(crate) name: &'static CStr,
    /// The object may be released while others in the same teardown have yet to stop. This is false
    /// for memory, since work requests on any queue of its domain could still refer to it.
    pub(crate) independent: bool,
}

/// The type-specific part of an object. The teardown operations are listed in calling order.
///
/// `stop` and `release` run exactly once, also after a failed
/// [`NodeBuilder::create`](super::NodeBuilder::create), so they must handle hardware that was never
/// allocated. Between them they drop all of the object's ULP callbacks. The final `drop` may run in
/// any context, and must not sleep.
pub(crate) trait Resource: Send + Sync + 'static {
    fn kind() -> Kind
    where
        Self: Sized;

    fn node(&self) -> &Arc<Node>;

    /// The last handle or dependent is gone. Returns whether to tear the object down now. If not,
    /// the object calls [`Node::destroy_async`] itself when it becomes idle. Any context.
    fn last_put(&self) -> bool {
        true
    }

    /// If the object is idle, refuses new work and returns `true`. Otherwise changes nothing.
    /// Called under the node's lock.
    fn try_close(&self) -> bool {
        true
    }

    /// Refuses new work, and wakes sleepers. Called under the node's lock.
    fn refuse(&self) {}

    /// Called on the object that a teardown starts from, while its dependents still work.
    /// Concurrent teardowns each call it.
    fn pre_remove(&self) {}

    /// Ends all use of the hardware. No active reference remains, and all dependents have stopped.
    fn stop(&self) {}

    /// Called after `stop`, once [`Node::has_stopped`] is true.
    fn stopped(&self) {}

    /// A teardown that includes the object has stalled before releasing it. Starts, asynchronously,
    /// whatever does not have to wait. Must not wait for a ULP.
    fn stalled(&self) {}

    /// Frees the hardware resources. All dependents are released.
    fn release(&self) {}

    /// Appends ` key=value` pairs to the object's line in `ibal/objects`. Called in any phase.
    fn describe(&self, _f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }

    /// Reports the counters for `ibal/stats`. Called in any phase.
    fn counters(&self, _report: &mut dyn FnMut(&'static str, u64)) {}
}
