// SPDX-License-Identifier: GPL-2.0

//! Keeps a ULP's [`Memory`] for as long as any registration leads to it.

use super::Umem;
use crate::verbs::mr::Memory;
use kernel::{
    prelude::*,
    sync::{Arc, UniqueArc},
};

struct MemoryCell<M>(Option<M>);

// SAFETY: Only the one `OwnedMemory` looks inside, and that is not `Sync`. The others only drop it.
unsafe impl<M: Send> Sync for MemoryCell<M> {}

impl<M> Unpin for MemoryCell<M> {}

pub(crate) struct OwnedMemory<M>(Arc<MemoryCell<M>>, kernel::types::NotThreadSafe);

impl<M: Memory> OwnedMemory<M> {
    /// Gives `memory` back if the allocation fails.
    pub(crate) fn new(memory: M) -> Result<Self, M> {
        let Ok(place) = UniqueArc::new_uninit(GFP_KERNEL) else {
            return Err(memory);
        };
        let cell = place.write(MemoryCell(Some(memory)));
        Ok(Self(cell.into(), kernel::types::NotThreadSafe))
    }

    /// Fails as [`Umem::from_source`] does.
    pub(crate) fn umem(&self, max_pages: u32) -> Result<Arc<Umem>> {
        let source = self.0 .0.as_ref().ok_or(EINVAL)?.source();
        let len = source.len;
        // SAFETY: The backing keeps the memory, which `into_inner` gives out only once it has gone.
        // Only ibal itself can make a source that is DMA-mapped, and does not as a `Memory`.
        unsafe { Umem::from_source(source, 0, len, max_pages, Some(self.0.clone())) }
    }

    /// The memory, unless a backing still has it.
    pub(crate) fn into_inner(self) -> Option<M> {
        Arc::into_unique_or_drop(self.0)?.0.take()
    }
}
