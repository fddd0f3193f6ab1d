// SPDX-License-Identifier: GPL-2.0

//! Memory that has moved into MRs, and is not yet registered.

use super::{
    lease::Lease,
    options::{Access, MapOptions, Rights},
    set::MrSet,
};
use crate::{
    mr::cursor::Cursor,
    sys::log::explain,
    verbs::{
        mr::Memory,
        queue::{QueueInner, Refused},
    },
};
use kernel::prelude::*;

/// MRs that are mapped and not bound. Dropping them unmaps them and puts them back.
pub(super) struct Unposted(pub(super) MrSet);

impl Unposted {
    /// Spreads `cursor` over as many of `idle` as it takes.
    ///
    /// # Safety
    ///
    /// As for [`Lease::map`].
    unsafe fn map(mut idle: MrSet, mut cursor: Cursor<'_>, options: &MapOptions) -> Result<Self> {
        let mut mapped = Self(MrSet::empty());
        mapped.0.fill(|| {
            let Some(mut mr) = (cursor.left() != 0).then(|| idle.pop()).flatten() else {
                return Ok(None);
            };
            let rights = Rights::of(options.access, mr.commons().domain.adapter.is_iwarp());
            // SAFETY: By this function's contract.
            unsafe { mr.map(&mut cursor, rights) }?;
            Ok(Some(mr))
        })?;
        if cursor.left() != 0 && !options.prefix {
            let why = "memory is too long, or has too many gaps, for the MRs that are to map it";
            return Err(explain(E2BIG, fmt!("{}", why)));
        }
        Ok(mapped)
    }

    /// Binds all of the MRs to `queue`, or none.
    #[inline]
    pub(super) fn bind(&self, queue: &QueueInner) -> Result {
        let bound = self.0.iter().try_for_each(|mr| mr.bind(queue));
        bound.inspect_err(|_| self.0.iter().for_each(Lease::unbind))
    }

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
        self,
        memory: M,
        options: impl Into<MapOptions>,
    ) -> Result<Mapped<M>, Refused<M>> {
        let options = options.into();
        let mapped = options.cursor(&memory).and_then(|cursor| {
            // SAFETY: `Mapped` owns the memory, and gives it up only once the MRs have let go.
            unsafe { Unposted::map(self, cursor, &options) }
        });
        match mapped {
            Ok(mrs) => Ok(Mapped {
                mrs,
                access: options.access,
                memory,
            }),
            Err(error) => Err(Refused::new(error, memory)),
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
