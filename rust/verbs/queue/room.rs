// SPDX-License-Identifier: GPL-2.0

//! Send-queue slots that are taken now and used later.

use super::{PostGuard, QueueInner};
use kernel::{
    prelude::*,
    sync::{atomic::Full, Arc},
};

/// Slots that no operation has yet. Unlike a [`PostGuard`], they do not keep the queue from stopping.
///
/// # Invariants
///
/// `requests` were taken from the send side of `queue`, which is ibal's own.
pub(crate) struct SqReservation {
    queue: Arc<QueueInner>,
    requests: u32,
}

impl SqReservation {
    pub(crate) fn queue(&self) -> &Arc<QueueInner> {
        &self.queue
    }
}

impl Drop for SqReservation {
    fn drop(&mut self) {
        if let Ok(own) = self.queue.ibal_qp() {
            own.ring.return_send_room(self.requests);
        }
    }
}

/// A [`PostGuard`] that has no room yet.
pub(crate) struct Entry<'a>(PostGuard<'a, true>);

impl QueueInner {
    /// Like [`QueueInner::reserve_send`], and also takes `later` slots, or nothing.
    pub(crate) fn reserve_send_and_more(
        self: &Arc<Self>,
        now: u32,
        later: u32,
    ) -> Result<(PostGuard<'_, true>, SqReservation)> {
        let mut ticket = self.reserve_send(now.checked_add(later).ok_or(ENOSPC)?)?;
        ticket.reservation.requests = now;
        // INVARIANT: The reservation has just given these up.
        let room = SqReservation {
            queue: self.clone(),
            requests: later,
        };
        Ok((ticket, room))
    }

    /// Fails only with `ENODEV`, on a queue that has given out a [`SqReservation`].
    pub(crate) fn enter_to_send(&self) -> Result<Entry<'_>> {
        let (own, guard) = (self.ibal_qp()?, self.node.enter()?);
        let reservation = own.ring.reserve_no_room()?;
        Ok(Entry(PostGuard {
            queue: self,
            own,
            reservation,
            _guard: guard,
        }))
    }
}

impl<'a> Entry<'a> {
    /// # Safety
    ///
    /// `room` is of the same queue, and is not empty.
    pub(crate) unsafe fn spend(mut self, mut room: SqReservation) -> PostGuard<'a, true> {
        self.0.reservation.requests = core::mem::take(&mut room.requests);
        self.0
    }
}

impl PostGuard<'_, true> {
    /// Starts an epoch: a receive that is handled from now on belongs to it, or to a later one.
    pub(crate) fn next_epoch(&self) -> u64 {
        self.own.ring.epoch.fetch_add(1, Full).wrapping_add(1)
    }
}
