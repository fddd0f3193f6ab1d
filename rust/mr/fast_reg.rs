// SPDX-License-Identifier: GPL-2.0

//! Fast-registration pools: MRs that each I/O registers on its own queue, with `IB_WR_REG_MR`.
//!
//! An I/O gets one or more MRs, maps its memory into them, and binds them to a queue. The
//! registrations are posted ahead of the I/O's own work requests. When the I/O is over, the keys
//! are invalidated, the memory is unmapped, and the MRs go back. If anything fails, the keys are
//! revoked by deregistering the MRs instead, and the pool allocates new ones. Here, as in the API,
//! to *revoke* an MR always means that.
//!
//! From the bottom up:
//!
//! | Module        | Type           | What it is                                                  |
//! | ------------- | -------------- | ----------------------------------------------------------- |
//! | [`mr`]        | `Mr`           | one MR and its state machine; start at [`mr::state`]        |
//! | [`chain`]     | `MrChain`      | the MRs of one I/O, and its steps; C's `struct ibal_mr *`   |
//! | [`inner`]     | `FastRegInner` | the pool or reserve: free lists, gets, revocation, teardown |
//! | [`conn`]      | `Conn`, `Io`   | for C: a pool on a ULP's QP, and the requests that use it   |
//! | [`set`]       | `MrSet`        | for Rust: a chain that is idle, and then `Mapped`           |
//! | [`exposed`]   | `Exposed`      | for Rust: a chain that a peer can access                    |
//! | [`io_status`] | `IoStatus`     | for Rust: what becomes of the MRs and memory in the end     |
//!
//! [`builder`] creates a pool, [`options`] has the arguments of a mapping, and [`waiter`] gets MRs
//! through a callback. A C ULP drives an `MrChain` through `capi::mr`, and posts the work requests
//! itself, or leaves both to a `Conn`. For a Rust ULP, [`queue`](super::queue) and
//! [`crate::wr`] post them.
//!
//! # Invariants
//!
//! - Memory is unmapped only once no peer can access it. If the device refuses to deregister an MR
//!   whose key may be valid, the memory is leaked. Only a C ULP can opt out, with `lazy_remote`.
//! - No MR is deregistered while a work request that names it can run: its queue is stopped first.
//! - An MR records the queue that it is bound to, and a queue only counts its MRs: a list would
//!   take a lock for each I/O. So closing an idle queue costs nothing here, but closing one that
//!   still has MRs scans the pool.
//!
//! Lock order: `Pool::resize_lock`, `PoolShared::destroy_lock`, `PoolShared::mapping_lock`. Nothing
//! but a work item's lock is taken under `PoolShared::revoke_queue`, and only the driver's under
//! `PoolShared::spare_table`.

pub(crate) mod builder;
pub(crate) mod chain;
pub(crate) mod conn;
pub(crate) mod exposed;
mod inner;
pub(crate) mod io_status;
pub(crate) mod mr;
pub(crate) mod options;
pub(crate) mod set;
pub(crate) mod waiter;

pub(crate) use inner::FastRegInner;

use crate::{
    object::{impl_destroy, Handle},
    sys::msecs,
    verbs::{Domain, Memory, Queue, Refused, UserMemory},
};
use builder::FastRegBuilder;
use kernel::{
    prelude::*,
    time::{Delta, Instant, Monotonic},
};
use options::{Demand, MapOptions};
use set::{Mapped, MrSet};

/// A pool of fast-registration MRs, shared by all the queues of one [`Domain`].
///
/// An I/O gets an [`MrSet`], maps its memory into that, and passes the resulting [`Mapped`] to a
/// [`Queue`]. The MRs return to the pool by themselves, and the memory comes back once no device
/// can access it.
///
/// After the last handle is dropped, the pool lives until all its MRs are back. Destroying it
/// revokes the MRs that are out, and stops the queues on which they have work requests.
///
/// # Examples
///
/// Write a buffer to the peer, and read it back into another:
///
/// ```
/// # let (domain, queue, timeout) = (&rig.domain, loopback(rig)?, limit());
/// # let (_region, remote) = peer_memory(rig, &[0; 5])?;
/// let pool = FastRegPool::builder(domain).build()?;
///
/// let data = Buffer::try_from(b"hello".as_slice())?;
/// let source = pool.map_wait(data, Access::WriteFrom, Some(&queue), timeout)?;
/// let (promise, written) = Pending::new()?;
/// queue.write_from(source, remote, |data| promise.keep(data))?;
/// let data = written.wait(timeout)??;
///
/// // `get` and `map` do not sleep.
/// let sink = pool.get(1)?.map(Buffer::new(5)?, Access::ReadInto)?;
/// let (promise, read) = Pending::new()?;
/// queue.read_into(sink, remote, |copy| promise.keep(copy))?;
/// assert_eq!(*read.wait(timeout)??, *data);
/// ```
#[derive(Clone)]
pub struct FastRegPool(pub(crate) Handle<FastRegInner>);

impl_destroy!(FastRegPool);

impl FastRegPool {
    /// The most send-queue slots that one MR takes in one I/O, including its RDMA read or write.
    pub const SLOTS_PER_MR: u32 = 3;

    /// Returns a builder for a pool in `domain`. The default is 16 to 1,024 MRs of 256 pages each.
    pub fn builder(domain: &Domain) -> FastRegBuilder<'_> {
        FastRegBuilder::new(domain.0.arc())
    }

    /// Reserves `count` MRs of the largest size class, typically for one queue. Sleeps.
    ///
    /// The result is a pool that gives out those MRs first, and then borrows from this pool. Nobody
    /// else can get them, and they are in addition to this pool's `max`. Destroying the reserve
    /// revokes its own MRs, but not those that it has borrowed.
    ///
    /// Fails with `EINVAL` if `count` is 0 or above 2^24, or if this pool is a reserve itself, and
    /// with `ENOMEM` or `ENODEV`.
    pub fn reserve(&self, count: u32) -> Result<Self> {
        self.0.create_reserve(count).map(Self)
    }

    /// The number of pages in an MR of the largest size class, after applying the device's limit.
    pub fn max_pages(&self) -> u32 {
        self.0.geometry().pages
    }

    /// The size of an MR's pages, in bytes.
    pub fn page_size(&self) -> u32 {
        self.0.geometry().page_size
    }

    /// Whether one MR can map fragments with gaps between them (`IB_MR_TYPE_SG_GAPS`).
    pub fn has_sg_gaps(&self) -> bool {
        self.0.geometry().gaps
    }

    /// Computes the MRs needed to map the whole range of `memory` that `options` selects. Any
    /// context.
    ///
    /// Fails with `EINVAL` if the range is empty or ends past the memory.
    pub fn demand(&self, memory: &impl Memory, options: impl Into<MapOptions>) -> Result<Demand> {
        let options = options.into();
        self.0.demand(memory.source(), options.offset, options.len)
    }

    /// Like [`FastRegPool::demand`], for [`MrSet::map_user`].
    ///
    /// This does not pin the pages and assumes that they are scattered, so it may overestimate.
    pub fn demand_user(
        &self,
        memory: UserMemory<'_>,
        options: impl Into<MapOptions>,
    ) -> Result<Demand> {
        let options = options.into();
        self.0.demand_user(memory, options.offset, options.len)
    }

    /// Gets one MR that holds at least `pages` pages, or for 0 one of the largest class. Any
    /// context.
    ///
    /// Fails with `EAGAIN` if the pool is empty, or if it is the waiters' turn. An empty pool grows
    /// in the background, up to its `max`. Fails with `E2BIG` for more than
    /// [`FastRegPool::max_pages`], and with `ENODEV` once the pool is torn down.
    #[inline]
    pub fn get(&self, pages: u32) -> Result<MrSet> {
        self.0.get(pages).map(|mr| MrSet(mr.into()))
    }

    /// Like [`FastRegPool::get`], but gets all the MRs of `demand`, or none.
    ///
    /// Also fails with `EINVAL` for a count that the pool, or this machine's memory, can never
    /// supply.
    pub fn get_many(&self, demand: Demand) -> Result<MrSet> {
        self.0.get_many(demand).map(MrSet)
    }

    /// Like [`FastRegPool::get_many`], but sleeps until the MRs are available. Waiters are served
    /// in order.
    ///
    /// Fails with `ETIMEDOUT` after `timeout`, `EINTR` on a fatal signal, `ECONNABORTED` if `queue`
    /// is torn down meanwhile, and `EINVAL` if `queue` belongs to another domain.
    pub fn get_wait(
        &self,
        demand: Demand,
        queue: Option<&Queue>,
        timeout: Option<Delta>,
    ) -> Result<MrSet> {
        let queue = queue.map(|queue| &*queue.0);
        Ok(MrSet(self.0.get_wait(demand, queue, timeout.map(msecs))?))
    }

    /// Gets the MRs that `memory` needs, and maps it. Sleeps.
    ///
    /// This combines [`FastRegPool::demand`], [`FastRegPool::get_wait`] and [`MrSet::map`], and has
    /// the errors of each. If bounce buffers add gaps, it gets more MRs than the demand says.
    pub fn map_wait<M: Memory>(
        &self,
        memory: M,
        options: impl Into<MapOptions>,
        queue: Option<&Queue>,
        timeout: Option<Delta>,
    ) -> Result<Mapped<M>, Refused<M>> {
        let options = options.into();
        let start = Instant::<Monotonic>::now();
        let mut time_left = timeout;
        let mrs = self.demand(&memory, options).and_then(|mut demand| loop {
            let mut mrs = self.get_wait(demand, queue, time_left)?.0;
            let (source, params) = (memory.source(), options.prefix().params(mrs.is_on_iwarp()));
            let rest = || source.len().saturating_sub(options.offset);
            let total = options.len.unwrap_or_else(rest);
            // SAFETY: `Mapped` takes the memory, and gives it up only after the MRs are unmapped.
            // If they do not get that far, they are dropped first, which unmaps them.
            let mapped = unsafe { mrs.map(source, options.range(), params) }?;
            if mapped == total || options.prefix {
                return Ok(mrs);
            }
            // Put these back before asking for more: two callers that each kept some could
            // deadlock.
            drop(mrs);
            demand.count = demand.count.checked_add(1).ok_or(E2BIG)?;
            time_left = timeout.map(|timeout| timeout.max(Delta::ZERO) - start.elapsed());
        });
        match mrs {
            Ok(mrs) => Ok(Mapped::new(mrs, options.access, memory)),
            Err(error) => Err(Refused::new(error, memory)),
        }
    }
}
