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
    sys::{cold_path, random},
    verbs::{RecvOrder, Timestamp},
};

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
    newer_age: u8,
    /// How much older the older sample is.
    older_by: u8,
    /// A remote invalidation of this binding was not trusted, and `completed_after` is when.
    distrusted: bool,
    older_time: Timestamp,
    newer_time: Timestamp,
    /// The two bounds of the queue's [`RecvOrder`], as they were when the MR was bound.
    executed_after: Timestamp,
    completed_after: Timestamp,
}

impl KeyHistory {
    /// For an MR that was allocated with `rkey`. It starts at random, so that keys and I/O
    /// addresses differ from those of an earlier MR with the same index.
    pub(super) fn new(rkey: u32) -> Self {
        let random = random::next_u32();
        let skipped = random as u8 % SAMPLE_INTERVAL;
        Self {
            sequence: ((random & !0xff) | (rkey & 0xff)).wrapping_add(skipped.into()),
            newer_age: skipped,
            ..Self::default()
        }
    }

    /// Returns the sequence number for a new mapping.
    #[inline]
    pub(super) fn next_sequence(&mut self) -> u32 {
        self.newer_age = self.newer_age.saturating_add(1);
        self.sequence = self.sequence.wrapping_add(1);
        self.sequence
    }

    /// Whether [`KeyHistory::complete`] may have something to do.
    #[inline]
    pub(super) fn has_work(&self) -> bool {
        self.distrusted || self.newer_age >= SAMPLE_INTERVAL
    }

    /// Call this before a registration is posted to the queue that has `order`.
    #[inline]
    pub(super) fn bind(&mut self, order: &RecvOrder) {
        self.distrusted = false;
        self.executed_after = order.executed_after();
        self.completed_after = order.completed_after();
    }

    /// Records a remote invalidation, and returns whether the key is certain to be invalid.
    ///
    /// Before the MR was `allocated`, another MR may have had any of its keys.
    ///
    /// # Safety
    ///
    /// - [`KeyHistory::bind`] must have been called for this binding, with `order`.
    /// - That queue must have received a message that invalidated the key. If it reports its
    ///   receives in order, the receive's handler must have started after that call.
    /// - No local invalidation may have been posted yet.
    #[inline]
    pub(super) unsafe fn remote_invalidated(
        &mut self,
        allocated: Timestamp,
        order: &RecvOrder,
    ) -> bool {
        if self.distrusted {
            return false;
        }
        let executed_after = self.executed_after;
        let older_age = self.newer_age.saturating_add(self.older_by);
        let key_is_new = |age, time| age != MAX_AGE && time <= executed_after;
        let trusted = allocated <= executed_after.max(order.created)
            && (key_is_new(older_age, self.older_time)
                || key_is_new(self.newer_age, self.newer_time));
        let completed_after = if trusted {
            self.newer_time.max(allocated)
        } else {
            self.completed_after
        };
        if completed_after > executed_after {
            // SAFETY: This receive completed after that time. If it is trusted, it followed the
            // registration, which was posted after the time was read. Otherwise the time is the
            // queue's `completed_after` from before the receive was handled.
            unsafe { order.receive_completed_after(completed_after) };
        }
        if !trusted && order.shares_cq_with_sends() {
            (self.distrusted, self.completed_after) = (true, Timestamp::now());
        }
        trusted
    }

    /// Ends the binding to the queue that has `order`, and takes a new sample if one is due.
    ///
    /// # Safety
    ///
    /// The registration must have run. If the key is `invalidated` after a remote invalidation that
    /// was not trusted, the completion of its local invalidation must have been handled.
    #[inline]
    pub(super) unsafe fn complete(&mut self, invalidated: bool, order: &RecvOrder) {
        if self.distrusted && invalidated {
            cold_path();
            // SAFETY: The local invalidation was posted after `remote_invalidated` read this time,
            // and its completion has been handled.
            unsafe { order.send_completed_after(self.completed_after) };
        }
        if self.newer_age >= SAMPLE_INTERVAL {
            self.sample();
        }
    }

    #[cold]
    #[inline(never)]
    fn sample(&mut self) {
        (self.older_by, self.older_time) = (self.newer_age, self.newer_time);
        (self.newer_age, self.newer_time) = (0, Timestamp::now());
    }
}
