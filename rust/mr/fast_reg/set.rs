// SPDX-License-Identifier: GPL-2.0

//! The Rust types for an I/O before its registration: an idle [`MrSet`] becomes [`Mapped`].
//!
//! Mapping takes the memory by value, so safe code cannot touch or free it while it is mapped.

use super::{
    chain::MrChain,
    options::{Access, MapOptions},
};
use crate::verbs::{Integrity, Memory, Refused, Remote, UserMemory};
use kernel::prelude::*;

/// One or more idle MRs from a [`FastRegPool`](crate::FastRegPool), for one I/O.
///
/// Dropping the set, in any context, puts them back.
///
/// # Examples
///
/// The MRs of this `pool` have four pages each, so ten pages take three of them:
///
/// ```
/// # let pool = mr_pool(rig)?;
/// use kernel::page::PAGE_SIZE;
///
/// let data = Buffer::paged(10 * PAGE_SIZE)?;
/// let mrs = pool.get_many(pool.demand(&data, Access::PeerRead)?)?;
/// assert_eq!(mrs.count(), 3);
///
/// let mapped = mrs.map(data, Access::PeerRead)?;
/// assert_eq!(mapped.size(), 10 * PAGE_SIZE);
/// ```
pub struct MrSet(pub(super) MrChain);

impl MrSet {
    /// The number of MRs.
    pub fn count(&self) -> usize {
        self.0.count() as usize
    }

    /// DMA-maps `memory` into the MRs, in order, and puts back those that are left over. Any
    /// context.
    ///
    /// Fails with `E2BIG` if the MRs cannot hold the memory, `EINVAL` if the range is empty or ends
    /// past the memory, `ENOMEM` if DMA mapping fails, and `ENODEV` once the pool is torn down.
    /// After a failure, all the MRs are back in the pool.
    #[inline(always)]
    pub fn map<M: Memory>(
        mut self,
        memory: M,
        options: impl Into<MapOptions>,
    ) -> Result<Mapped<M>, Refused<M>> {
        let options = options.into();
        let params = options.params(self.0.is_on_iwarp());
        // SAFETY: `Mapped` takes the memory, and gives it up only after the MRs are unmapped.
        let result = unsafe { self.0.map(memory.source(), options.range(), params) };
        match result {
            Ok(_) => Ok(Mapped::new(self.0, options.access, memory)),
            Err(error) => Err(Refused::new(error, memory)),
        }
    }

    /// Like [`MrSet::map`], for memory of the calling process. Sleeps.
    ///
    /// The pages are pinned, as for direct I/O, until no device can access them. This also fails
    /// with `EFAULT`, and with `EINVAL` if the access would write to an `ITER_SOURCE` iterator.
    pub fn map_user(
        mut self,
        memory: UserMemory<'_>,
        options: impl Into<MapOptions>,
    ) -> Result<Mapped<()>> {
        let options = options.into();
        let params = options.params(self.0.is_on_iwarp());
        self.0
            .map_user(memory, options.offset, options.len, params)?;
        Ok(Mapped::new(self.0, options.access, ()))
    }

    /// Like [`MrSet::map`], for a set of one [integrity](crate::FastRegBuilder::integrity) MR.
    ///
    /// `data` must be a whole number of blocks. `protection` must have 8 bytes for each block, and
    /// must be given if and only if `integrity` has a memory side. Otherwise this fails with
    /// `EINVAL`.
    ///
    /// The size of the mapping is its size on the wire, and the device chooses its I/O address. If
    /// a check fails during the I/O, the memory comes back in a [`Failed`](crate::Failed) with
    /// `EILSEQ`.
    #[allow(clippy::type_complexity)]
    pub fn map_integrity<D: Memory, P: Memory>(
        mut self,
        data: D,
        protection: Option<P>,
        access: Access,
        integrity: Integrity,
    ) -> Result<Mapped<(D, Option<P>)>, Refused<(D, Option<P>)>> {
        let permissions = access.permissions(self.0.is_on_iwarp());
        let result = self.0.single_mut().and_then(|mr| {
            let protection = protection.as_ref().map(Memory::source);
            // SAFETY: `Mapped` takes the memory, and gives it up only after the MR is unmapped.
            unsafe { mr.map_integrity(data.source(), protection, integrity, permissions) }
        });
        match result {
            Ok(()) => Ok(Mapped::new(self.0, access, (data, protection))),
            Err(error) => Err(Refused::new(error, (data, protection))),
        }
    }
}

/// Memory that is DMA-mapped into MRs, ready to be registered on a [`Queue`](crate::Queue) of their
/// domain. Its [`Access`] says which of the queue's methods takes it.
///
/// Dropping it, in any context, unmaps the memory, puts the MRs back, and then drops the memory.
///
/// # Examples
///
/// List the segments for a request, and take the memory back if that is never sent:
///
/// ```
/// # let (pool, timeout) = (mr_pool(rig)?, limit());
/// let mapped = pool.map_wait(Buffer::paged(20_000)?, Access::PeerWrite, None, timeout)?;
///
/// let mut total = 0;
/// for (remote, len) in mapped.remotes() {
///     pr_debug!("{} bytes under the rkey {:#x}\n", len, remote.rkey);
///     total += len;
/// }
/// assert_eq!(total, 20_000);
///
/// let buffer = mapped.cancel();
/// assert_eq!(buffer.len(), 20_000);
/// ```
pub struct Mapped<M> {
    /// Declared before `memory`, so that the memory is unmapped before it is dropped.
    pub(crate) mrs: MrChain,
    pub(crate) access: Access,
    pub(crate) memory: M,
}

impl<M> Mapped<M> {
    #[inline]
    pub(super) fn new(mrs: MrChain, access: Access, memory: M) -> Self {
        Self {
            mrs,
            access,
            memory,
        }
    }

    /// The number of bytes that are mapped.
    pub fn size(&self) -> usize {
        self.mrs.iter().map(|mr| mr.sge().len as usize).sum()
    }

    /// Unmaps the memory and returns it, and puts the MRs back. Any context.
    pub fn cancel(self) -> M {
        drop(self.mrs);
        self.memory
    }

    /// What a peer needs to access the memory: the I/O address and rkey, and the length, of each
    /// MR.
    pub fn remotes(&self) -> impl Iterator<Item = (Remote, u32)> + '_ {
        self.mrs.iter().map(|mr| {
            let (address, rkey) = (mr.sge().address, mr.rkey());
            (Remote { address, rkey }, mr.sge().len)
        })
    }
}
