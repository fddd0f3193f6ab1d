// SPDX-License-Identifier: GPL-2.0

//! How old the messages that a queue has yet to report can be.
//!
//! A receive completion says which key the peer invalidated, but not when, and it can wait in its
//! CQ for any time. [`RecvOrder`] keeps a lower bound on that moment, as a [`Timestamp`]. It rises
//! by what earlier completions showed: a QP executes messages in order, and so completes them.

use kernel::sync::atomic::{Acquire, Atomic, Full, Relaxed, Release};

/// A reading of a logical clock, which every reading advances. The default precedes them all.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timestamp(u64);

impl Timestamp {
    /// Any context. It writes a shared cache line, so it is not for every I/O.
    pub(crate) fn now() -> Self {
        static CLOCK: Atomic<u64> = Atomic::new(1);
        Self(CLOCK.fetch_add(1, Full))
    }
}

/// What is known of the order in which a queue's completions are reported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reports {
    Unordered,
    /// Receives are reported in the order in which they completed.
    ReceivesInOrder,
    /// They also share a CQ with the send queue, and keep their place among its completions.
    AllInOrder,
}

/// # Invariants
///
/// - A message that is reported from now on was executed after `horizon`.
/// - It completed after `drained`.
pub(crate) struct RecvOrder {
    reports: Reports,
    /// When the queue was made or lent.
    pub(crate) created: Timestamp,
    horizon: Atomic<u64>,
    drained: Atomic<u64>,
}

impl RecvOrder {
    /// For a QP that is yet to be made, on a CQ of ibal's.
    pub(super) fn of_own_qp() -> Self {
        let this = Self::of_lent_qp(Reports::AllInOrder);
        this.horizon.store(this.created.0, Relaxed);
        this
    }

    /// For a QP that may have received messages already.
    pub(super) fn of_lent_qp(reports: Reports) -> Self {
        Self {
            reports,
            created: Timestamp::now(),
            horizon: Atomic::new(0),
            drained: Atomic::new(0),
        }
    }

    #[inline]
    pub(crate) fn horizon(&self) -> Timestamp {
        Timestamp(self.horizon.load(Acquire))
    }

    /// This is no horizon yet: a device may have executed one message long before it completed.
    pub(crate) fn drained(&self) -> Timestamp {
        Timestamp(self.drained.load(Acquire))
    }

    /// # Safety
    ///
    /// A receive has been reported that completed after `time`.
    pub(crate) unsafe fn receive_completed_after(&self, time: Timestamp) {
        if self.reports != Reports::Unordered {
            raise(&self.horizon, time);
        }
    }

    /// Whether [`RecvOrder::send_completed_after`] has any effect.
    pub(crate) fn follows_sends(&self) -> bool {
        self.reports == Reports::AllInOrder
    }

    /// # Safety
    ///
    /// The completion of a send-queue request that was posted after `time` has been handled.
    pub(crate) unsafe fn send_completed_after(&self, time: Timestamp) {
        if self.follows_sends() {
            raise(&self.drained, time);
        }
    }
}

/// A race may leave the lower of two values, which is still a bound.
fn raise(bound: &Atomic<u64>, time: Timestamp) {
    if bound.load(Relaxed) < time.0 {
        bound.store(time.0, Release);
    }
}
