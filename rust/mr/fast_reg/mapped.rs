// SPDX-License-Identifier: GPL-2.0

//! Memory that has moved into MRs, and is not yet registered.

use super::{
    options::{Access, MapOptions, Plan},
    set::MrSet,
    FastRegPool,
};
use crate::{
    mr::cursor::Cursor,
    sys::log::log_err,
    verbs::{
        mr::Memory,
        queue::{Queue, Refused},
    },
};
use kernel::{
    prelude::*,
    time::{Delta, Instant, Monotonic},
};

/// MRs that are mapped and not bound. Dropping them unmaps them and puts them back.
pub(super) struct Unposted(pub(super) MrSet);

impl MrSet {
    /// Spreads `cursor` over as many of the idle MRs as it takes, and puts the others back.
    /// Returns the bytes covered. After an error the set is as it was.
    ///
    /// # Safety
    ///
    /// As for [`Lease::map`](super::lease::Lease::map).
    #[inline]
    pub(crate) unsafe fn cover(&mut self, mut cursor: Cursor<'_>, plan: Plan) -> Result<usize> {
        if self.iter().any(|mr| mr.mapping().is_some()) {
            return Err(EINVAL);
        }
        let (total, mut used) = (cursor.left(), 0);
        let mut next = self.first_mut();
        let error = loop {
            let Some(mr) = next else { break EINVAL };
            let address = plan
                .address
                .map(|first| first.wrapping_add((total - cursor.left()) as u64));
            // SAFETY: By this function's contract.
            if let Err(error) = unsafe { mr.map(&mut cursor, plan.rights, address) } {
                break error;
            }
            used += 1;
            match (cursor.left(), mr.next().is_some()) {
                (1.., true) => next = mr.next_mut().as_mut(),
                (1.., false) if !plan.prefix => break too_few_mrs(),
                (left, _) => {
                    drop(mr.next_mut().take().map(MrSet::from));
                    return Ok(total - left);
                }
            }
        };
        for mr in self.iter().take(used) {
            // It fails only in another phase.
            let _ = mr.cancel();
        }
        Err(error)
    }
}

#[cold]
pub(super) fn too_few_mrs() -> Error {
    log_err!(
        E2BIG,
        "memory is too long, or has too many gaps, for the MRs that are to map it"
    )
}

impl Unposted {
    /// Hands over MRs that were bound.
    #[inline]
    pub(super) fn into_bound(mut self) -> MrSet {
        let bound = core::mem::replace(&mut self.0, MrSet::empty());
        core::mem::forget(self);
        bound
    }
}

impl Drop for Unposted {
    fn drop(&mut self) {
        for mr in self.0.iter() {
            // It fails only in another phase.
            let _ = mr.cancel();
        }
    }
}

/// Memory that is DMA-mapped into MRs, ready for a [`Queue`](crate::Queue) of their domain.
///
/// Dropping it, in any context, puts the MRs back and drops the memory.
pub struct Mapped<M> {
    /// Dropped before the memory.
    pub(super) mrs: Unposted,
    pub(super) access: Access,
    pub(super) memory: M,
}

impl MrSet {
    /// Moves `memory` into the MRs, in order. Those that it does not need go back. Any context.
    ///
    /// Fails with `E2BIG` if they cannot cover it, `EINVAL` for a range that is empty or ends past
    /// the memory, `ENOMEM` if DMA mapping fails, and `ENODEV` once the pool is torn down. All of
    /// the MRs go back then.
    #[inline]
    pub fn map<M: Memory>(
        mut self,
        memory: M,
        options: impl Into<MapOptions>,
    ) -> Result<Mapped<M>, Refused<M>> {
        let options = options.into();
        let mapped = options.cursor(&memory).and_then(|cursor| {
            // SAFETY: `Mapped` owns the memory, and gives it up only once the MRs have let go.
            unsafe { self.cover(cursor, options.plan(self.is_on_iwarp())) }
        });
        match mapped {
            Ok(_) => Ok(Mapped {
                mrs: Unposted(self),
                access: options.access,
                memory,
            }),
            Err(error) => Err(Refused::new(error, memory)),
        }
    }
}

impl FastRegPool {
    /// Gets the MRs that `memory` needs and maps it: [`FastRegPool::demand`],
    /// [`FastRegPool::get_wait`] and [`MrSet::map`] in one call, with the errors of each. Sleeps.
    ///
    /// Where bounce buffers add gaps, it gets more MRs than the demand says.
    pub fn map_wait<M: Memory>(
        &self,
        memory: M,
        options: impl Into<MapOptions>,
        queue: Option<&Queue>,
        timeout: Option<Delta>,
    ) -> Result<Mapped<M>, Refused<M>> {
        let options = options.into();
        // SAFETY: `Mapped` owns the memory, and gives it up only once the MRs have let go.
        match unsafe { self.cover_wait(&memory, options, queue, timeout) } {
            Ok(mrs) => Ok(Mapped {
                mrs,
                access: options.access,
                memory,
            }),
            Err(error) => Err(Refused::new(error, memory)),
        }
    }

    /// # Safety
    ///
    /// As for [`MrSet::cover`].
    unsafe fn cover_wait(
        &self,
        memory: &impl Memory,
        options: MapOptions,
        queue: Option<&Queue>,
        timeout: Option<Delta>,
    ) -> Result<Unposted> {
        let start = Instant::<Monotonic>::now();
        let (mut demand, mut patience) = (self.demand(memory, options)?, timeout);
        loop {
            let mut mrs = self.get_wait(demand, queue, patience)?;
            let (cursor, mut plan) = (options.cursor(memory)?, options.plan(mrs.is_on_iwarp()));
            let total = cursor.left();
            let prefix_will_do = core::mem::replace(&mut plan.prefix, true);
            // SAFETY: The contracts are the same.
            let covered = unsafe { mrs.cover(cursor, plan) }?;
            let mrs = Unposted(mrs);
            if covered == total || prefix_will_do {
                return Ok(mrs);
            }
            // These go back first: two callers that each kept some could wait for ever.
            drop(mrs);
            demand.count = demand.count.checked_add(1).ok_or(E2BIG)?;
            patience = timeout.map(|whole| whole.max(Delta::ZERO) - start.elapsed());
        }
    }
}

impl<M> Mapped<M> {
    /// How many bytes are mapped.
    pub fn size(&self) -> usize {
        let lengths = self.mrs.0.iter().map(|mr| mr.registration().len as usize);
        lengths.sum()
    }

    /// Puts the MRs back unused, and returns the memory. Any context.
    pub fn cancel(self) -> M {
        drop(self.mrs);
        self.memory
    }
}
