// SPDX-License-Identifier: GPL-2.0

//! Whether a remote invalidation is about an MR's present registration.
//!
//! A device lets any peer in the PD invalidate the key that an MR holds, even a second time, and
//! refuses every other key. An MR has only 256 keys, so a report that names the present one may be
//! left over from an earlier registration. It is trusted only if the MR has not held that key since
//! the queue's horizon (see [`RecvOrder`]), and so can have been given it by nothing but the
//! present registration. Any other report leaves the key to a local invalidation.
//!
//! A queue with traffic keeps its horizon close behind its MRs, since a trusted report is itself
//! newer than its registration. One that fell behind catches up after two local invalidations.

use crate::{
    sys::random,
    verbs::queue::{QueueInner, RecvOrder, Timestamp},
};
use kernel::sync::Arc;

/// An age, in mappings, at which the key may have come round. Ages stop there.
const TOO_OLD: u8 = u8::MAX;
/// The least number of mappings between two checkpoints: half of the keys.
const INTERVAL: u8 = 128;

/// Which keys an MR has held, and what follows for its present binding.
///
/// A *checkpoint* is a time and an age. Since that time, the device has held only the key of the
/// mapping that many ago, and those of later ones. The first is the MR's allocation.
#[derive(Default)]
pub(super) struct KeyHistory {
    /// Counts the mappings. Its low byte is the key.
    serial: u32,
    started: bool,
    older_age: u8,
    newer_age: u8,
    older_time: Timestamp,
    newer_time: Timestamp,
    /// A remote invalidation of the key, on the binding's queue, is about this binding.
    trusted: bool,
    /// The binding's next completion comes after this: a receive, or once `distrusted` is set, the
    /// local invalidation. It is the default if that is no news to the queue.
    completes_after: Timestamp,
    /// The queue of a report that was not trusted.
    distrusted: Option<Arc<QueueInner>>,
}

impl KeyHistory {
    /// Numbers a new mapping. `first_rkey` gives the key with which the MR was allocated.
    #[inline]
    pub(super) fn next_serial(&mut self, first_rkey: impl FnOnce() -> u32) -> u32 {
        if !self.started {
            self.start(first_rkey());
        }
        self.older_age = self.older_age.saturating_add(1);
        self.newer_age = self.newer_age.saturating_add(1);
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    /// Starts at random, so that keys and I/O addresses differ from those of an earlier MR with
    /// the same index.
    #[cold]
    fn start(&mut self, rkey: u32) {
        let random = random::next_u32();
        let skipped = random as u8 % INTERVAL;
        self.serial = ((random & !0xff) | (rkey & 0xff)).wrapping_add(skipped.into());
        (self.started, self.older_age, self.newer_age) = (true, skipped, skipped);
    }

    /// Decides about the reports to come, before a key with remote rights is posted to `queue`.
    ///
    /// Until the MR was `allocated`, another one may have had any of its keys.
    #[inline]
    pub(super) fn bind_remote(&mut self, allocated: Timestamp, queue: &RecvOrder) {
        let horizon = queue.horizon();
        let rules_out_key = |age, time| age != TOO_OLD && time <= horizon;
        self.trusted = allocated <= horizon.max(queue.created)
            && (rules_out_key(self.older_age, self.older_time)
                || rules_out_key(self.newer_age, self.newer_time));
        let time = match self.trusted {
            true => self.newer_time.max(allocated),
            false => queue.drained(),
        };
        self.completes_after = Some(time)
            .filter(|time| *time > horizon)
            .unwrap_or_default();
    }

    /// Takes a report, and returns whether the key is dead.
    ///
    /// # Safety
    ///
    /// `queue` is that of the last [`KeyHistory::bind_remote`], and received a message that
    /// invalidated the key. Unless its reports are unordered, the receive's handler started after
    /// that call. No local invalidation is posted yet.
    #[inline]
    pub(super) unsafe fn remote_invalidated(&mut self, queue: &Arc<QueueInner>) -> bool {
        if self.distrusted.is_some() {
            return false;
        }
        if self.completes_after != Timestamp::default() {
            // SAFETY: A trusted message followed the registration, which followed the checkpoint.
            // Any other was handled after the binding read the time to which the CQ was drained.
            unsafe {
                queue
                    .recv_order
                    .receive_completed_after(self.completes_after)
            };
        }
        if !self.trusted && queue.recv_order.follows_sends() {
            (self.distrusted, self.completes_after) = (Some(queue.clone()), Timestamp::now());
        }
        self.trusted
    }

    /// Forgets the reports of an earlier binding, which was undone.
    #[inline]
    pub(super) fn forget_reports(&mut self) {
        self.distrusted = None;
    }

    /// Ends the binding.
    ///
    /// # Safety
    ///
    /// The registration has run. If the key is `dead` after a report that was not trusted, the
    /// completion of its local invalidation has been handled.
    #[inline]
    pub(super) unsafe fn settle(&mut self, dead: bool) {
        if let Some(queue) = self.distrusted.take().filter(|_| dead) {
            // SAFETY: The local invalidation was posted after the report.
            unsafe { queue.recv_order.send_completed_after(self.completes_after) };
        }
        if self.newer_age >= INTERVAL {
            (self.older_age, self.older_time) = (self.newer_age, self.newer_time);
            (self.newer_age, self.newer_time) = (0, Timestamp::now());
        }
    }
}
