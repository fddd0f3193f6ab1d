// SPDX-License-Identifier: GPL-2.0

//! Counts a pool's invalidations in flight, in numbered batches.
//!
//! A flush waits for the batches that have members when it starts. Waiting for a single count to
//! reach zero could take for ever, while other tasks keep releasing.

/// At most two batches are in flight. A new flush starts the oldest if there is none, and otherwise
/// joins the next, so the oldest always drains.
///
/// # Invariants
///
/// `in_next` is 0 if `in_oldest` is.
#[derive(Default)]
pub(super) struct FlushBatches {
    /// The number of the oldest batch. All lower numbers have ended.
    pub(super) oldest: u64,
    in_oldest: usize,
    in_next: usize,
    /// The number of calls of [`FlushBatches::begin_flush`], for `ibal/stats`.
    pub(super) flushes: u64,
}

impl FlushBatches {
    /// Adds a flush, or a single invalidation, as a member. Returns the number of its batch.
    pub(super) fn begin_flush(&mut self) -> u64 {
        self.flushes += 1;
        self.join(self.oldest + u64::from(!self.is_idle()))
    }

    /// Adds a member to `batch`, which must not have ended. Returns `batch`.
    pub(super) fn join(&mut self, batch: u64) -> u64 {
        *self.members(batch) += 1;
        batch
    }

    /// Removes a member from `batch`. Returns whether that has ended the oldest batch.
    pub(super) fn leave(&mut self, batch: u64) -> bool {
        *self.members(batch) -= 1;
        let ended = self.in_oldest == 0;
        if ended {
            // INVARIANT: `in_next` becomes 0.
            self.in_oldest = core::mem::take(&mut self.in_next);
            // If all members of the next batch have left first, it ends too: a flush may wait
            // for it, and nobody else would end it.
            self.oldest += if self.is_idle() { 2 } else { 1 };
        }
        ended
    }

    /// A value that `oldest` reaches once all present members have left.
    pub(super) fn end(&self) -> u64 {
        self.oldest + u64::from(self.in_oldest != 0) + u64::from(self.in_next != 0)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.in_oldest == 0
    }

    fn members(&mut self, batch: u64) -> &mut usize {
        if batch == self.oldest {
            return &mut self.in_oldest;
        }
        &mut self.in_next
    }
}
