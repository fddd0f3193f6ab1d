// SPDX-License-Identifier: GPL-2.0

//! Keeps a ULP's [`Memory`] for as long as any registration leads to it.

use super::backing::Backing;
use crate::verbs::mr::Memory;
use kernel::{
    prelude::*,
    sync::{Arc, UniqueArc},
};

struct Cell<M>(Option<M>);

// SAFETY: Only the one `Keeper` looks inside, and that is not `Sync`. The others only drop it.
unsafe impl<M: Send> Sync for Cell<M> {}

impl<M> Unpin for Cell<M> {}

pub(crate) struct Keeper<M>(Arc<Cell<M>>, kernel::types::NotThreadSafe);

impl<M: Memory> Keeper<M> {
    /// Gives `memory` back if the allocation fails.
    pub(crate) fn new(memory: M) -> Result<Self, M> {
        let Ok(place) = UniqueArc::new_uninit(GFP_KERNEL) else {
            return Err(memory);
        };
        let cell = place.write(Cell(Some(memory)));
        Ok(Self(cell.into(), kernel::types::NotThreadSafe))
    }

    /// Fails as [`Backing::of_source`] does.
    pub(crate) fn backing(&self, max_pages: u32) -> Result<Arc<Backing>> {
        let source = self.0 .0.as_ref().ok_or(EINVAL)?.source();
        let len = source.len;
        // SAFETY: The backing keeps the memory, which `reclaim` gives out only once it has gone.
        // Only ibal itself can make a source that is DMA-mapped, and does not as a `Memory`.
        unsafe { Backing::of_source(source, 0, len, max_pages, Some(self.0.clone())) }
    }

    /// The memory, unless a backing still has it.
    pub(crate) fn reclaim(self) -> Option<M> {
        Arc::into_unique_or_drop(self.0)?.0.take()
    }
}
