// SPDX-License-Identifier: GPL-2.0

//! Counts a pool's invalidations in batches, so that a flush waits for those that began before it,
//! and not for an endless series of later ones.

/// At most two are under way: the open batch, which new invalidations join, and the one before.
///
/// # Invariants
///
/// `in_open` is 0 if `in_closed` is.
#[derive(Default)]
pub(super) struct Batches {
    open: u64,
    in_open: usize,
    in_closed: usize,
}

impl Batches {
    /// Adds a member to the newest batch, and returns its number.
    pub(super) fn join(&mut self) -> u64 {
        let batch = self.open;
        self.in_open += 1;
        self.rotate();
        batch
    }

    /// Adds a member to a batch that has one.
    pub(super) fn join_same(&mut self, batch: u64) -> u64 {
        *self.members(batch) += 1;
        batch
    }

    /// Returns whether all batches up to this one have now ended.
    pub(super) fn leave(&mut self, batch: u64) -> bool {
        *self.members(batch) -= 1;
        let ended = self.in_closed == 0;
        self.rotate();
        ended
    }

    /// No member that has joined so far is in a later batch than this.
    pub(super) fn newest(&self) -> u64 {
        self.open - u64::from(self.in_open == 0 && self.in_closed != 0)
    }

    pub(super) fn has_ended(&self, batch: u64) -> bool {
        self.is_idle() || batch + 1 < self.open
    }

    pub(super) fn is_idle(&self) -> bool {
        self.in_closed == 0
    }

    fn members(&mut self, batch: u64) -> &mut usize {
        match batch == self.open {
            true => &mut self.in_open,
            false => &mut self.in_closed,
        }
    }

    fn rotate(&mut self) {
        if self.in_closed == 0 && self.in_open != 0 {
            self.in_closed = core::mem::take(&mut self.in_open);
            self.open += 1;
        }
    }
}
