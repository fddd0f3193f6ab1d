// SPDX-License-Identifier: GPL-2.0

//! The registration cache.
//!
//! An entry is a range's pins, DMA mapping and MR. One without remote rights serves every owner at
//! once. One with them serves one owner at a time, each with a fresh key: see `state::keys`.
//!
//! Lock order: `reaping`, a tree node's spinlock, and then `state`. MMU notifiers and the shrinker
//! take only `state`, under which nothing is allocated, registered or deregistered.

pub(crate) mod builder;
mod entry;
mod holds;
pub(crate) mod lease;
mod miss;
pub(crate) mod owner;
mod query;
mod reap;
mod revoke;
pub(crate) mod state;

use super::reg_qp::RegQp;
use crate::{
    object::{impl_destroy, Handle, Kind, Node, Resource},
    sys::{
        address_space::MmId, flags_lock::FlagsLock, pin_caches, read_once::ReadOnce,
        shrinker::Shrinker, work::DelayedWork,
    },
    verbs::{
        domain::{Domain, DomainInner},
        kinds,
    },
};
use builder::CacheBuilder;
use kernel::{
    fmt,
    prelude::*,
    sync::{Arc, CondVar, Mutex, SpinLockIrq},
    uaccess::UserPtr,
};
use query::LeaseKey;
use state::{CacheLimits, CacheState};

/// Bytes of the calling process or of the kernel, for a [`Cache`].
#[derive(Clone, Copy)]
pub struct CacheRange {
    start: usize,
    len: usize,
    user: bool,
}

impl CacheRange {
    /// Memory of whichever process makes the call that this is given to.
    #[inline]
    pub fn user(start: UserPtr, len: usize) -> Self {
        let (start, user) = (start.as_const_ptr().addr(), true);
        Self { start, len, user }
    }

    /// Linear or `vmalloc` memory.
    ///
    /// # Safety
    ///
    /// Once this is leased, the bytes stay allocated and no reference covers them, until every
    /// lease on any of them is dropped and a later [`Cache::flush`] of them has succeeded, or
    /// given `ENODEV`.
    #[inline]
    pub unsafe fn kernel(start: *mut u8, len: usize) -> Self {
        let (start, user) = (start.addr(), false);
        Self { start, len, user }
    }

    #[inline]
    fn query(self, flags: u32) -> Result<LeaseKey> {
        let space = match self.user {
            true => MmId::current()?,
            false => MmId::KERNEL,
        };
        let (start, len) = (self.start, self.len);
        Ok(LeaseKey {
            space,
            start,
            len,
            flags,
        })
    }
}

/// What the cache lets go of when it is released.
struct Tools {
    shrinker: Option<Shrinker<CacheInner>>,
    /// Made by the first miss that needs it, unless it was supplied.
    queue: Option<Handle<RegQp>>,
}

#[pin_data]
pub(crate) struct CacheInner {
    node: Arc<Node>,
    domain: Arc<DomainInner>,
    limits: CacheLimits,
    reaper: DelayedWork,
    /// Deregisters fast-registration MRs for callers that cannot sleep. Writeback may wait for it.
    dereg_work: DelayedWork,
    /// The same for user MRs, whose driver unpins the pages too, and so waits for page locks.
    user_dereg_work: DelayedWork,
    /// Some key could not be killed.
    leaked: ReadOnce<bool>,
    #[pin]
    state: FlagsLock<CacheState>,
    /// Signalled when a revocation ends, or needs its MR destroyed.
    #[pin]
    key_changed: CondVar,
    /// Held from taking an entry out of the ledger until its key is dead.
    #[pin]
    reaping: Mutex<()>,
    #[pin]
    tools: SpinLockIrq<Tools>,
}

impl Resource for CacheInner {
    fn kind() -> Kind {
        kinds::CACHE
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn release(&self) {
        let mut tools = self.tools.lock();
        let (shrinker, queue) = (tools.shrinker.take(), tools.queue.take());
        drop(tools);
        drop(shrinker);
        drop(queue);
        self.reaper.stop();
        self.dereg_work.stop();
        self.user_dereg_work.stop();
        // The owners are released, so every entry is idle or doomed.
        self.evict(usize::MAX);
        pin_caches::remove(self.node.id());
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits = self.limits;
        write!(
            f,
            " max_entries={} max_bytes={}",
            limits.entries, limits.bytes
        )?;
        write!(f, " covering={}", u8::from(limits.covering))?;
        write!(f, " lazy_remote={}", u8::from(limits.lazy_remote))
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let counters = self.state.lock().counters();
        counters
            .into_iter()
            .for_each(|(name, value)| report(name, value));
    }
}

/// Registrations of one domain, which its [`CacheOwner`](crate::CacheOwner)s lease and share.
///
/// Released memory stays pinned and mapped until it is evicted or flushed, or its process changes
/// the mapping. A remote key belongs to one owner, and dies with that owner's last lease on it.
#[derive(Clone)]
pub struct Cache(pub(crate) Handle<CacheInner>);

impl_destroy!(Cache);

impl Cache {
    /// Starts on a cache in `domain`, for up to 1,024 entries and 256 MiB.
    pub fn builder(domain: &Domain) -> CacheBuilder<'_> {
        CacheBuilder::new(domain.0.arc())
    }

    /// Removes every entry that overlaps `range`, and returns how many those were. Sleeps.
    ///
    /// On return, no removed entry has a working key unless it is still leased. That also
    /// holds with `ENODEV`. Fails with `ENODATA`, `EOVERFLOW` or `ESRCH` for the range, or with
    /// `ENOTRECOVERABLE` if any key of the cache could never be killed.
    pub fn flush(&self, range: CacheRange) -> Result<usize> {
        self.0.flush(range)
    }
}
