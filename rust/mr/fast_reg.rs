// SPDX-License-Identifier: GPL-2.0

//! Fast-registration pools.
//!
//! An MR records the queue that it is bound to, but no queue lists its MRs: I/O touches only the
//! MR's own [`state`](mr::state) word, and the rare teardown searches the pool instead.
//!
//! Lock order: the engine's `upkeep`, `PoolShared::destroying`, `PoolShared::salvage`.

pub(crate) mod builder;
pub(crate) mod chain;
pub(crate) mod exposed;
mod inner;
pub(crate) mod mr;
pub(crate) mod options;
pub(crate) mod outcome;
pub(crate) mod set;
pub(crate) mod waiter;

pub(crate) use inner::FastRegInner;

use crate::{
    object::{impl_destroy, Handle},
    sys::completion::msecs,
    verbs::{
        domain::Domain,
        mr::{Memory, UserMemory},
        queue::{Queue, Refused},
    },
};
use builder::FastRegBuilder;
use chain::MappedChain;
use kernel::{
    prelude::*,
    time::{Delta, Instant, Monotonic},
};
use options::{Demand, MapOptions};
use set::{Mapped, MrSet};

/// A pool of MRs that any queue of its domain can register with a work request.
///
/// An I/O gets an [`MrSet`], maps its memory into that, and gives the
/// [`Mapped`] result to a [`Queue`]. The MRs return to the pool by
/// themselves, and the memory comes back once no device can reach it.
///
/// When the last handle goes, the pool waits for the MRs that are out. Destroying it revokes them,
/// and stops the queues on which they have work requests.
#[derive(Clone)]
pub struct FastRegPool(pub(crate) Handle<FastRegInner>);

impl_destroy!(FastRegPool);

/// A get fails with `E2BIG` for more pages than the largest class has, `EINVAL` for a count that
/// the pool can never give, and `ENODEV` once the pool is torn down.
impl FastRegPool {
    /// Starts on a pool in `domain`, of 16 to 1,024 MRs with 256 pages each.
    pub fn builder(domain: &Domain) -> FastRegBuilder<'_> {
        FastRegBuilder::new(domain.0.arc())
    }

    /// The most send-queue slots that one MR takes in one I/O, its RDMA read or write included.
    pub const SLOTS_PER_MR: u32 = 3;

    /// Sets `count` MRs of the largest class aside, for one queue's use. Sleeps.
    ///
    /// The result is a pool that gives those first and then borrows from this one, and that nobody
    /// else can drain. They count towards `max`. Destroying it revokes only them, not what it has
    /// borrowed.
    ///
    /// Fails with `EINVAL` if the reserves and `min` would pass `max` or this is a reserve itself,
    /// `EBUSY` if too many MRs are out, `ENOMEM` or `ENODEV`.
    pub fn reserve(&self, count: u32) -> Result<Self> {
        self.0.create_reserve(count).map(Self)
    }

    /// The pages in an MR of the largest class, after the device's limit.
    pub fn max_pages(&self) -> u32 {
        self.0.max_pages()
    }

    /// The size of those pages.
    pub fn page_size(&self) -> u32 {
        self.0.shared().page_size
    }

    /// Whether one MR can cover fragments with gaps between them.
    pub fn has_sg_gaps(&self) -> bool {
        self.0.shared().gaps
    }

    /// What it takes to map `memory` with `options`, whole. Any context.
    ///
    /// Fails with `EINVAL` if the range is empty or ends past the memory.
    pub fn demand(&self, memory: &impl Memory, options: impl Into<MapOptions>) -> Result<Demand> {
        Demand::of(options.into().cursor(memory)?, self.0.largest_shape())
    }

    /// Gets one MR for at least `pages` pages, or with 0 one of the largest class. Any context.
    ///
    /// Fails with `EAGAIN` if the pool is empty. It then grows in the background, up to its `max`.
    /// Also fails with `E2BIG` past [`FastRegPool::max_pages`], and with `ENODEV`.
    #[inline]
    pub fn get(&self, pages: u32) -> Result<MrSet> {
        self.0.get(pages).map(|mr| MrSet(mr.into()))
    }

    /// Like [`FastRegPool::get`], for all the MRs of `demand` or none.
    ///
    /// Fails with `EINVAL` for a count that the pool, or this machine's memory, can never give.
    pub fn get_many(&self, demand: Demand) -> Result<MrSet> {
        self.0.get_many(demand).map(MrSet)
    }

    /// Like [`FastRegPool::get_many`], but sleeps in line until the MRs are there.
    ///
    /// Fails with `ETIMEDOUT` after `timeout`, `EINTR` on a fatal signal, `ECONNABORTED` if `queue`
    /// is torn down meanwhile, and `EINVAL` if that is of another domain.
    pub fn get_wait(
        &self,
        demand: Demand,
        queue: Option<&Queue>,
        timeout: Option<Delta>,
    ) -> Result<MrSet> {
        let queue = queue.map(|queue| &*queue.0);
        self.0
            .get_wait(demand, queue, timeout.map(msecs))
            .map(MrSet)
    }

    /// Like [`FastRegPool::demand`], for [`MrSet::map_user`]. It may ask for more than that needs.
    pub fn demand_user(
        &self,
        memory: UserMemory<'_>,
        options: impl Into<MapOptions>,
    ) -> Result<Demand> {
        let options = options.into();
        self.0.demand_user(memory, options.offset, options.len)
    }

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
    /// As for [`MrChain::cover`](chain::MrChain::cover).
    unsafe fn cover_wait(
        &self,
        memory: &impl Memory,
        options: MapOptions,
        queue: Option<&Queue>,
        timeout: Option<Delta>,
    ) -> Result<MappedChain> {
        let start = Instant::<Monotonic>::now();
        let (mut demand, mut patience) = (self.demand(memory, options)?, timeout);
        loop {
            let mut mrs = self.get_wait(demand, queue, patience)?.0;
            let (cursor, mut params) = (options.cursor(memory)?, options.params(mrs.is_on_iwarp()));
            let total = cursor.left();
            let prefix_will_do = core::mem::replace(&mut params.prefix, true);
            // SAFETY: The contracts are the same.
            let covered = unsafe { mrs.cover(cursor, params) }?;
            let mrs = MappedChain(mrs);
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
