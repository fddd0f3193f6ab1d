// SPDX-License-Identifier: GPL-2.0

//! Keeps a ULP's [`Memory`] alive for as long as any [`Umem`] has its pages.
//!
//! The `Umem` holds the memory as an opaque `Arc`. If registration fails, the ULP gets the memory
//! back through [`OwnedMemory::into_inner`].

use super::Umem;
use crate::verbs::Memory;
use kernel::{
    prelude::*,
    sync::{Arc, UniqueArc},
    types::NotThreadSafe,
};

struct SharedMemory<M>(Option<M>);

// SAFETY: Only the single `OwnedMemory`, which is not `Sync`, accesses the value. The other
// references are only dropped, and `M` is `Send`.
unsafe impl<M: Send> Sync for SharedMemory<M> {}

impl<M> Unpin for SharedMemory<M> {}

pub(crate) struct OwnedMemory<M>(Arc<SharedMemory<M>>, NotThreadSafe);

impl<M: Memory> OwnedMemory<M> {
    /// Gives `memory` back if the allocation fails.
    pub(crate) fn new(memory: M) -> Result<Self, M> {
        let Ok(uninit) = UniqueArc::new_uninit(GFP_KERNEL) else {
            return Err(memory);
        };
        let shared = uninit.write(SharedMemory(Some(memory)));
        Ok(Self(shared.into(), NotThreadSafe))
    }

    /// Fails as [`Umem::from_source`] does.
    pub(crate) fn umem(&self, max_pages: u32) -> Result<Arc<Umem>> {
        let source = self.0 .0.as_ref().ok_or(EINVAL)?.source();
        let len = source.len();
        // SAFETY: The `Umem` holds the memory, and `into_inner` returns it only once every `Umem`
        // is dropped. Only ibal can make a DMA-mapped source, and none of its `Memory` types does.
        unsafe { Umem::from_source(source, 0, len, max_pages, Some(self.0.clone())) }
    }

    /// The memory, unless a [`Umem`] still holds it.
    pub(crate) fn into_inner(self) -> Option<M> {
        Arc::into_unique_or_drop(self.0)?.0.take()
    }
}
