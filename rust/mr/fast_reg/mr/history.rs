// SPDX-License-Identifier: GPL-2.0

//! Deciding whether a remote invalidation applies to an MR's current registration.
//!
//! An InfiniBand or RoCE device lets any peer in the PD invalidate the key that an MR holds, even a
//! second time, and refuses every other key. An MR has only 256 keys, and a receive completion can
//! wait in its CQ for any length of time. So a completion that names the current key may date from
//! an earlier registration with the same key, while the current one is still valid.
//!
//! The queue's [`RecvOrder`] gives a time after which all its unreported messages were executed. A
//! remote invalidation is trusted only if no earlier registration has had the key since that time.
//! Otherwise the key is invalidated locally as well.
//!
//! Each trusted invalidation advances that time, because the message is newer than the
//! registration. So a busy queue keeps up with its MRs, and one that fell behind catches up after
//! two local invalidations.

use crate::{
    sys::random,
    verbs::{QueueInner, RecvOrder, Timestamp},
};
use kernel::sync::Arc;

/// Ages saturate here. After that many mappings, the key may have wrapped around.
const MAX_AGE: u8 = u8::MAX;
/// The least number of mappings between two samples: half of the keys.
const SAMPLE_INTERVAL: u8 = 128;

/// The keys that an MR has had, and what they imply for its current binding.
///
/// Reading the clock for each mapping would write a shared cache line, so this keeps two samples,
/// each a time and an age. Since that time, the device has held only the key from `age` mappings
/// ago, and later ones. The first sample stands for the MR's allocation.
#[derive(Default)]
pub(super) struct KeyHistory {
    /// Counts the mappings. Its low byte is that of the key.
    sequence: u32,
    seeded: bool,
    older_age: u8,
    newer_age: u8,
    older_time: Timestamp,
    newer_time: Timestamp,
    /// A remote invalidation of the key, on the queue that the MR is bound to, is for this binding.
    trusted: bool,
    /// The binding's next completion comes after this time: a receive or, once `untrusted_queue` is
    /// set, the local invalidation. It is the default if the queue has a later bound already.
    completes_after: Timestamp,
    /// The queue that reported a remote invalidation which was not trusted.
    untrusted_queue: Option<Arc<QueueInner>>,
}

impl KeyHistory {
    /// Returns the sequence number for a new mapping. `first_rkey` gives the key that the MR was
    /// allocated with.
    #[inline]
    pub(super) fn next_sequence(&mut self, first_rkey: impl FnOnce() -> u32) -> u32 {
        if !self.seeded {
            self.seed(first_rkey());
        }
        self.older_age = self.older_age.saturating_add(1);
        self.newer_age = self.newer_age.saturating_add(1);
        self.sequence = self.sequence.wrapping_add(1);
        self.sequence
    }

    /// Starts at random, so that keys and I/O addresses differ from those of an earlier MR with
    /// the same index.
    #[cold]
    fn seed(&mut self, rkey: u32) {
        let random = random::next_u32();
        let skipped = random as u8 % SAMPLE_INTERVAL;
        self.sequence = ((random & !0xff) | (rkey & 0xff)).wrapping_add(skipped.into());
        (self.older_age, self.newer_age) = (skipped, skipped);
        self.seeded = true;
    }

    /// Forgets the remote invalidation of an earlier binding that was undone.
    #[inline]
    pub(super) fn start_binding(&mut self) {
        self.untrusted_queue = None;
    }

    /// Decides whether to trust a remote invalidation. Call this before the registration of a key
    /// with remote access is posted to the queue that has `order`.
    ///
    /// Before the MR was `allocated`, another MR may have had any of its keys.
    #[inline]
    pub(super) fn bind_remote(&mut self, allocated: Timestamp, order: &RecvOrder) {
        let executed_after = order.executed_after();
        let key_is_new = |age, time| age != MAX_AGE && time <= executed_after;
        self.trusted = allocated <= executed_after.max(order.created)
            && (key_is_new(self.older_age, self.older_time)
                || key_is_new(self.newer_age, self.newer_time));
        let time = if self.trusted {
            self.newer_time.max(allocated)
        } else {
            order.completed_after()
        };
        self.completes_after = Some(time)
            .filter(|time| *time > executed_after)
            .unwrap_or_default();
    }

    /// Records a remote invalidation, and returns whether the key is certain to be invalid.
    ///
    /// # Safety
    ///
    /// - [`KeyHistory::bind_remote`] must have been called for this binding, with `queue`.
    /// - `queue` must have received a message that invalidated the key. If the queue reports its
    ///   receives in order, the receive's handler must have started after that call.
    /// - No local invalidation may have been posted yet.
    #[inline]
    pub(super) unsafe fn remote_invalidated(&mut self, queue: &Arc<QueueInner>) -> bool {
        if self.untrusted_queue.is_some() {
            return false;
        }
        let order = &queue.recv_order;
        if self.completes_after != Timestamp::default() {
            // SAFETY: This receive completed after `completes_after`. If it is trusted, it followed
            // the registration, which was posted after that time was read. Otherwise that time is
            // the queue's `completed_after` from before the receive was handled.
            unsafe { order.receive_completed_after(self.completes_after) };
        }
        if !self.trusted && order.shares_cq_with_sends() {
            self.untrusted_queue = Some(queue.clone());
            self.completes_after = Timestamp::now();
        }
        self.trusted
    }

    /// Ends the binding, and takes a new sample if one is due.
    ///
    /// # Safety
    ///
    /// The registration must have run. If the key is `invalidated` after a remote invalidation that
    /// was not trusted, the completion of its local invalidation must have been handled.
    #[inline]
    pub(super) unsafe fn complete(&mut self, invalidated: bool) {
        if let Some(queue) = self.untrusted_queue.take().filter(|_| invalidated) {
            // SAFETY: The local invalidation was posted after `remote_invalidated` read this time,
            // and its completion has been handled.
            unsafe { queue.recv_order.send_completed_after(self.completes_after) };
        }
        if self.newer_age >= SAMPLE_INTERVAL {
            (self.older_age, self.older_time) = (self.newer_age, self.newer_time);
            (self.newer_age, self.newer_time) = (0, Timestamp::now());
        }
    }
}
