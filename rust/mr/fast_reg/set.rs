// SPDX-License-Identifier: GPL-2.0

//! The states of an I/O as types, up to its registration: an [`MrSet`] becomes [`Mapped`].

use super::{
    chain::{MappedChain, MrChain},
    options::{Access, MapOptions},
};
use crate::verbs::{
    mr::{Integrity, Memory, UserMemory},
    queue::Refused,
    wr::Remote,
};
use kernel::prelude::*;

type MapResult<M> = Result<Mapped<M>, Refused<M>>;

/// One or more MRs that cover no memory. Dropping them, in any context, puts them back.
pub struct MrSet(pub(super) MrChain);

impl MrSet {
    /// How many MRs there are.
    pub fn count(&self) -> usize {
        self.0.count()
    }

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
            unsafe { self.0.cover(cursor, options.params(self.0.is_on_iwarp())) }
        });
        match mapped {
            Ok(_) => Ok(Mapped {
                mrs: MappedChain(self.0),
                access: options.access,
                memory,
            }),
            Err(error) => Err(Refused::new(error, memory)),
        }
    }

    /// Like [`MrSet::map`], for memory of the calling process. Sleeps.
    ///
    /// Its pages are pinned, as for direct I/O, until no device can reach them. It also fails with
    /// `EFAULT`, and with `EINVAL` if the access would write to an iterator that is a source.
    pub fn map_user(
        mut self,
        memory: UserMemory<'_>,
        options: impl Into<MapOptions>,
    ) -> Result<Mapped<()>> {
        let options = options.into();
        let params = options.params(self.0.is_on_iwarp());
        self.0
            .cover_user(memory, options.offset, options.len, params)?;
        Ok(Mapped {
            mrs: MappedChain(self.0),
            access: options.access,
            memory: (),
        })
    }

    /// Like [`MrSet::map`], for one MR of a pool with [`integrity`](crate::FastRegBuilder::integrity).
    ///
    /// `data` is whole blocks. `protection` has 8 bytes for each, and is given exactly if
    /// `integrity` has a memory side; otherwise this fails with `EINVAL`. The mapping's size is
    /// that on the wire, and the device picks its address. If a check fails, the memory comes back
    /// in a [`Failed`](crate::Failed) with `EILSEQ`.
    pub fn map_integrity<D: Memory, P: Memory>(
        mut self,
        data: D,
        protection: Option<P>,
        access: Access,
        integrity: Integrity,
    ) -> MapResult<(D, Option<P>)> {
        let permissions = MapOptions::from(access)
            .params(self.0.is_on_iwarp())
            .permissions;
        let mapped = self.0.only_mut().and_then(|mr| {
            let tuples = protection.as_ref().map(Memory::source);
            // SAFETY: `Mapped` owns the memory, and gives it up only once the MR has let go.
            unsafe { mr.map_protected(data.source(), tuples, integrity, permissions) }
        });
        let memory = (data, protection);
        match mapped {
            Ok(()) => Ok(Mapped {
                mrs: MappedChain(self.0),
                access,
                memory,
            }),
            Err(error) => Err(Refused::new(error, memory)),
        }
    }
}

/// Memory that is DMA-mapped into MRs, ready for a [`Queue`](crate::Queue) of their domain.
///
/// Dropping it, in any context, puts the MRs back and drops the memory.
pub struct Mapped<M> {
    /// Dropped before the memory.
    pub(crate) mrs: MappedChain,
    pub(crate) access: Access,
    pub(crate) memory: M,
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

    /// What the peer needs to reach the memory: an address and key, and a length, for each MR.
    pub fn remotes(&self) -> impl Iterator<Item = (Remote, u32)> + '_ {
        self.mrs.0.iter().map(|mr| mr.remote())
    }
}
