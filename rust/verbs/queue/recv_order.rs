// SPDX-License-Identifier: GPL-2.0

//! A lower bound on the age of the messages that a queue has yet to report.
//!
//! A receive completion says which rkey the peer invalidated, but not when, and it can wait in its
//! CQ for any length of time. Since rkeys repeat, it may be about an earlier registration.
//! [`RecvOrder`] keeps a [`Timestamp`] after which all unreported messages were executed. Earlier
//! completions raise that bound, because a QP executes and completes messages in order.

use crate::sys::InlineAtomic;
use kernel::sync::atomic::{Atomic, Full};

/// A value of a global logical clock, which each read advances. The default precedes all others.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timestamp(u64);

impl Timestamp {
    /// Reads the clock. Any context. This writes a shared cache line, so do not call it per I/O.
    pub(crate) fn now() -> Self {
        static CLOCK: Atomic<u64> = Atomic::new(1);
        Self(CLOCK.fetch_add(1, Full))
    }
}

/// What is known of the order in which a queue's completions are reported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CompletionOrder {
    Unordered,
    /// Receives are reported in the order in which they completed.
    ReceivesInOrder,
    /// They also share a CQ with the send queue, and keep their place among its completions.
    AllInOrder,
}

/// # Invariants
///
/// Every message that is reported from now on was executed after `executed_after`, and completed
/// after `completed_after`.
pub(crate) struct RecvOrder {
    order: CompletionOrder,
    /// When the queue was created or lent.
    pub(crate) created: Timestamp,
    executed_after: InlineAtomic<u64>,
    completed_after: InlineAtomic<u64>,
}

impl RecvOrder {
    /// For a QP that is about to be created on one of ibal's CQs, and so has received nothing.
    pub(super) fn for_ibal_qp() -> Self {
        let this = Self::for_ulp_qp(CompletionOrder::AllInOrder);
        this.executed_after.set(this.created.0);
        this
    }

    /// For a QP that may have received messages already.
    pub(super) fn for_ulp_qp(order: CompletionOrder) -> Self {
        Self {
            order,
            created: Timestamp::now(),
            executed_after: InlineAtomic::new(0),
            completed_after: InlineAtomic::new(0),
        }
    }

    /// Every message that is reported from now on was executed after this time.
    #[inline]
    pub(crate) fn executed_after(&self) -> Timestamp {
        Timestamp(self.executed_after.read_acquire())
    }

    /// Every message that is reported from now on completed after this time. That does not bound
    /// when it was executed, which a device may do long before it completes it.
    #[inline]
    pub(crate) fn completed_after(&self) -> Timestamp {
        Timestamp(self.completed_after.read_acquire())
    }

    /// # Safety
    ///
    /// A receive that completed after `time` must have been reported.
    pub(crate) unsafe fn receive_completed_after(&self, time: Timestamp) {
        if self.order != CompletionOrder::Unordered {
            raise(&self.executed_after, time);
        }
    }

    /// Whether [`RecvOrder::send_completed_after`] has any effect.
    pub(crate) fn shares_cq_with_sends(&self) -> bool {
        self.order == CompletionOrder::AllInOrder
    }

    /// # Safety
    ///
    /// The completion of a send-queue request that was posted after `time` must have been handled.
    pub(crate) unsafe fn send_completed_after(&self, time: Timestamp) {
        if self.shares_cq_with_sends() {
            raise(&self.completed_after, time);
        }
    }
}

/// Raises the bound of a [`RecvOrder`] by counting, for receives that have a CQ of their own.
///
/// Only so many completions can wait in a CQ and in the batch that is being handled. Once more than
/// that have been reported, the last of them is newer than the start of the count.
pub(crate) struct RecvCounter {
    capacity: u32,
    left: InlineAtomic<u32>,
    started: InlineAtomic<u64>,
}

impl RecvCounter {
    pub(crate) fn new(cq_entries: u32) -> Self {
        Self {
            // A driver may round its ring up to a power of two. The core polls 16 at a time.
            capacity: cq_entries.saturating_mul(2).saturating_add(16),
            left: InlineAtomic::new(0),
            started: InlineAtomic::new(0),
        }
    }

    /// # Safety
    ///
    /// The caller is the core's handler of a receive on that CQ, for the queue that has `order`. It
    /// calls this at most once.
    pub(crate) unsafe fn count(&self, order: &RecvOrder) {
        let Some(left) = self.left.read().checked_sub(1) else {
            self.started.set(Timestamp::now().0);
            return self.left.set(self.capacity.saturating_add(1));
        };
        self.left.set(left);
        if left == 0 {
            // SAFETY: This receive was not yet in the CQ when the count started.
            unsafe { order.receive_completed_after(Timestamp(self.started.read())) };
        }
    }
}

/// A race may leave the lower of two values, which is still a bound.
fn raise(bound: &InlineAtomic<u64>, time: Timestamp) {
    if bound.read() < time.0 {
        bound.set_release(time.0);
    }
}
