// SPDX-License-Identifier: GPL-2.0

//! The registration cache.
//!
//! An *entry* is a registered range: its pinned pages, DMA mapping and MR. It lives in a slot of
//! [`CacheState`]. An *owner*, such as a connection, takes *leases* on entries. An entry without
//! remote access serves all owners at once. One with remote access serves one owner at a time, and
//! each gets a new rkey. To *revoke* an rkey is to invalidate it, or else to deregister its MR.
//!
//! - **A hit** ([`owner`]) finds the slot, counts the lease, and takes the slot off the LRU list,
//!   all under the spinlock. If the entry's last rkey was revoked, it sleeps to register a new one.
//! - **A miss** ([`miss`]) reserves a slot, and evicts entries if there is no room. Without the
//!   lock, it inserts an MMU notifier and registers the memory. The owner then publishes the slot.
//! - **A release** (`owner::release`) undoes the count, and a slot without users goes back on the
//!   LRU list. An owner's last release of an rkey revokes it first ([`revoke`], `state::keys`).
//! - **An eviction** ([`evict`]) has two steps, as have a flush and an MMU notifier's callback.
//!   [`CacheState::remove`] makes the slot unfindable, in any context. Once its last user has gone
//!   the slot is *unused*, and a thread that may sleep destroys the entry and frees the slot.
//!
//! Lock order: `destroy_lock`, a tree node's spinlock, `state`. MMU notifiers and the shrinker take
//! only `state`, under which nothing is allocated, registered or deregistered.

pub(crate) mod builder;
mod entry;
mod evict;
pub(crate) mod lease;
mod lease_counts;
mod miss;
pub(crate) mod owner;
mod request;
mod revoke;
pub(crate) mod state;

use crate::{
    object::{impl_destroy, Handle, Kind, Node, Resource},
    sys::{pin_caches, DelayedWork, FlagsLock, MmId},
    verbs::{kinds, Domain, DomainInner},
};
use builder::CacheBuilder;
use kernel::{
    fmt,
    prelude::*,
    sync::{Arc, CondVar, Mutex},
    uaccess::UserPtr,
};
use request::RawRequest;
use state::{CacheLimits, CacheState};

/// A range of user or kernel virtual addresses, for a [`Cache`].
#[derive(Clone, Copy)]
pub struct CacheRange {
    start: usize,
    len: usize,
    user: bool,
}

impl CacheRange {
    /// User memory. The addresses are those of the process that later passes the range to a cache.
    #[inline]
    pub fn user(start: UserPtr, len: usize) -> Self {
        let (start, user) = (start.as_const_ptr().addr(), true);
        Self { start, len, user }
    }

    /// Kernel memory, in the linear map or from `vmalloc`.
    ///
    /// # Safety
    ///
    /// Once the range is leased, its bytes must stay allocated, and no Rust reference may cover
    /// them. That lasts until every lease on any of them is dropped, and a later [`Cache::flush`]
    /// of them has succeeded or failed with `ENODEV`.
    #[inline]
    pub unsafe fn kernel(start: *mut u8, len: usize) -> Self {
        let (start, user) = (start.addr(), false);
        Self { start, len, user }
    }

    /// Fails with `ESRCH` for user memory in a kernel thread.
    #[inline]
    fn request(self, access: u32) -> Result<RawRequest> {
        let Self { start, len, user } = self;
        Ok(RawRequest {
            mm: if user { MmId::current()? } else { MmId::KERNEL },
            start,
            len,
            access,
        })
    }
}

#[pin_data]
pub(crate) struct CacheInner {
    node: Arc<Node>,
    domain: Arc<DomainInner>,
    limits: CacheLimits,
    /// Destroys unused entries. Unpinning waits for page locks, so writeback must not wait for it.
    destroy_work: DelayedWork,
    /// Deregisters fast-registration MRs for callers that cannot sleep. Writeback may wait for it.
    dereg_work: DelayedWork,
    /// The same for user MRs, whose driver unpins the pages too, and so waits for page locks.
    user_dereg_work: DelayedWork,
    #[pin]
    state: FlagsLock<CacheState>,
    /// Signalled when a revocation ends, or needs its MR deregistered.
    #[pin]
    key_changed: CondVar,
    /// Held from taking an unused entry until its slot is free.
    #[pin]
    destroy_lock: Mutex<()>,
}

impl Resource for CacheInner {
    fn kind() -> Kind {
        kinds::CACHE
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn release(&self) {
        let mut state = self.state.lock();
        let (shrinker, reg_qp) = (state.shrinker.take(), state.reg_qp.take());
        drop(state);
        drop((shrinker, reg_qp));
        self.destroy_work.stop();
        self.dereg_work.stop();
        self.user_dereg_work.stop();
        // The owners are released, so no entry is leased.
        self.evict(usize::MAX);
        pin_caches::remove(self.node.id());
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " max_entries={}", self.limits.entries)?;
        write!(f, " max_bytes={}", self.limits.bytes)?;
        write!(f, " covering={}", u8::from(self.limits.covering))?;
        write!(f, " lazy_remote={}", u8::from(self.limits.lazy_remote))
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let counters = self.state.lock().counters();
        for (name, value) in counters {
            report(name, value);
        }
    }
}

/// A cache of memory registrations in one domain, which [`CacheOwner`](crate::CacheOwner)s lease.
///
/// After its release, memory stays pinned and DMA-mapped until its entry is evicted or flushed, or
/// its process changes the mapping. Keys without remote permissions are shared by all owners. An
/// rkey belongs to one owner, and is revoked when that owner releases its last lease on it.
///
/// # Examples
///
/// A process does I/O twice from the `len` bytes at `start`, which are registered only once:
///
/// ```
/// # let (domain, (_mapping, start, len)) = (&rig.domain, user_memory(b"hello")?);
/// let cache = Cache::builder(domain).max_entries(64).build()?;
/// let owner = CacheOwner::new(&cache)?;
/// let range = CacheRange::user(start, len);
///
/// let miss = owner.lease(range, Permissions::LOCAL_READ)?;
/// let lkey = miss.extent().lkey;
/// drop(miss);
///
/// let hit = owner.lease(range, Permissions::LOCAL_READ)?;
/// assert_eq!(hit.extent().lkey, lkey);
/// drop(hit);
///
/// assert_eq!(cache.flush(range), Ok(1));
/// ```
#[derive(Clone)]
pub struct Cache(pub(crate) Handle<CacheInner>);

impl_destroy!(Cache);

impl Cache {
    /// Returns a builder for a cache in `domain`. The default limits are 1,024 entries and 256 MiB.
    pub fn builder(domain: &Domain) -> CacheBuilder<'_> {
        CacheBuilder::new(domain.0.arc())
    }

    /// Removes every entry that overlaps `range`, and returns their number. Sleeps.
    ///
    /// On return, no removed entry has a valid key unless it is still leased. That holds even if
    /// the call fails with `ENODEV` because the cache is being torn down.
    ///
    /// Fails with `ENODATA` for an empty range, `EOVERFLOW` for one that wraps, and `ESRCH` for
    /// user memory in a kernel thread. Fails with `ENOTRECOVERABLE` if the device has ever refused
    /// to revoke a key of this cache.
    pub fn flush(&self, range: CacheRange) -> Result<usize> {
        self.0.flush(range)
    }
}
