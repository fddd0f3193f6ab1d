// SPDX-License-Identifier: GPL-2.0

//! Making an entry, and the room for it.

use super::{
    index::{Request, Seed},
    ledger::Revocations,
    revoke::Invalidation,
    CacheInner,
};
use crate::{
    mr::{
        lasting::{
            backing::Backing,
            registration::{Registration, Target, ATTEMPTS},
            terms::Extent,
        },
        reg_qp::RegQp,
    },
    object::Handle,
    sys::{
        address_space::{check_mapped, IntervalNotifier, IntervalOps, MmId},
        pinning::{check_allowance, check_pinnable},
        reclaim,
    },
};
use kernel::{prelude::*, sync::Arc};

/// Tells a slot that its user memory has changed.
struct Lookout {
    cache: Arc<CacheInner>,
    slot: u32,
}

impl IntervalOps for Lookout {
    fn changed(&self) {
        let mut ledger = self.cache.ledger.lock();
        if ledger.remove(self.slot) {
            ledger.counts.invalidations += 1;
            self.cache.wake_reaper(ledger);
        }
    }
}

/// What a slot has outside the cache's lock. It must be given to [`CacheInner::end`].
pub(super) struct Entry {
    /// `None` while a thread gives it a fresh key, or destroys its MR.
    pub(super) registration: Option<Registration>,
    /// The user pages of a fast registration, for the entries of other owners to share.
    pub(super) pins: Option<Arc<Backing>>,
    /// `None` while it is submitted, and if no release invalidates the key.
    pub(super) invalidation: Option<KBox<Invalidation>>,
    watch: Option<IntervalNotifier<Lookout>>,
}

impl Entry {
    pub(super) fn extent(&self) -> Extent {
        let registration = self.registration.as_ref();
        registration.map_or(Extent::EMPTY, |registration| registration.extent)
    }

    pub(super) fn is_pinned_by_provider(&self) -> bool {
        let registration = self.registration.as_ref();
        registration.is_some_and(Registration::is_pinned_by_provider)
    }
}

/// A reserved slot with its entry, ready to be published.
pub(super) struct Made {
    pub(super) slot: u32,
    pub(super) entry: Entry,
    pub(super) seed: Seed,
}

/// Whether evicting another `batch` of entries could make `error` go away.
fn is_shortage(error: Error, batch: u32) -> bool {
    // rxe gives `EINVAL` for the lack of one MR. Others give it for what they will never take.
    [ENOMEM, ENOSPC, EAGAIN, EBUSY].contains(&error) || (error == EINVAL && batch == 1)
}

/// Keeps a bad address from evicting entries. `evicted` counts those that `request` has cost.
///
/// Only a pin finds every bad user address. That is too dear for the one eviction of a usual miss.
fn check_address(request: &Request, evicted: usize) -> Result {
    let (range, write) = (request.range, request.permissions.writes());
    match (request.space, evicted) {
        (MmId::KERNEL, 0) => Backing::kernel_frames(range).try_for_each(|frame| frame.map(drop)),
        (MmId::KERNEL, _) | (_, 2..) => Ok(()),
        (_, 0) => check_mapped(range, write),
        (_, 1) => check_pinnable(range, write),
    }
}

impl CacheInner {
    /// Registers `request`, and evicts what stands in the way. Sleeps.
    ///
    /// # Safety
    ///
    /// Called inside the cache's gate. The result is published or ended before that is left.
    pub(super) unsafe fn make(this: &Arc<Self>, request: &Request) -> Result<Made> {
        this.check(request)?;
        let (mut batch, mut attempts) = (1u32, 1);
        loop {
            let (seed, slot) = (Seed::new()?, this.reserve(request)?);
            // SAFETY: By this function's contract.
            match unsafe { Self::register(this, slot, request) } {
                Ok(entry) if attempts < ATTEMPTS && this.ledger.lock().is_spoilt(slot) => {
                    attempts += 1;
                    // SAFETY: Nobody has seen the keys.
                    unsafe { this.end(slot, entry) };
                }
                Ok(entry) => return Ok(Made { slot, entry, seed }),
                Err(error) => {
                    this.ledger.lock().free(slot);
                    if !is_shortage(error, batch) || !this.evict(batch as usize) {
                        return Err(error);
                    }
                    batch = batch.checked_mul(2).ok_or(error)?;
                }
            }
        }
    }

    /// Refuses what no eviction could make room for.
    fn check(&self, request: &Request) -> Result {
        let range = request.range;
        if range.whole_pages().size() > self.limits.bytes {
            return Err(E2BIG);
        }
        if request.space == MmId::KERNEL {
            let fits = range.pages() <= Target::max_pages(&self.domain)? as usize;
            return fits.then_some(()).ok_or(E2BIG);
        }
        Target::check_user_size(&self.domain, range)?;
        check_allowance(range.pages() as i64)
    }

    /// Fails with `ENOSPC` if leases fill the cache.
    fn reserve(&self, request: &Request) -> Result<u32> {
        let mut turn = 0usize;
        loop {
            if let Some(slot) = self.ledger.lock().reserve(request) {
                return Ok(slot);
            }
            check_address(request, turn)?;
            turn = turn.saturating_add(1);
            // The verdict is one step, in which nobody is ending an entry. Between two steps,
            // others could take the room that an ending has made, and leave idle entries in it.
            let (mut slot, mut revoking) = (None, None);
            let made_room = self.reap_one(|ledger| {
                slot = ledger.reserve(request);
                revoking = ledger.oldest_revocation(Revocations::All, u64::MAX);
                if slot.is_none() {
                    ledger.doom_one();
                }
            });
            if slot.is_some() || (!made_room && revoking.is_none()) {
                return slot.ok_or(ENOSPC);
            }
            if !made_room {
                self.wait_for_revocations(Revocations::All);
            }
        }
    }

    /// # Safety
    ///
    /// As for [`CacheInner::make`].
    unsafe fn register(this: &Arc<Self>, slot: u32, request: &Request) -> Result<Entry> {
        let overhead = this.ledger.lock().overhead();
        reclaim::check_mem_growth(overhead)?;
        // SAFETY: The cache ends all its entries when it is released, before the domain is.
        let target = unsafe { Target::new(&this.domain, request.permissions, false) }?;
        let (range, revokes) = (request.range, this.limits.revokes(request.permissions));
        let invalidation = revokes.then(|| Invalidation::new(this, slot)).transpose()?;
        let (watch, registration) = if request.space == MmId::KERNEL {
            // SAFETY: A kernel range comes from `CacheRange::kernel`, whose contract covers this.
            let backing = unsafe { Backing::kernel(range, u32::MAX) }?;
            (None, target.register(&backing, &mut || this.queue())?)
        } else {
            let cache = this.clone();
            let watch = IntervalNotifier::new(range, Lookout { cache, slot })?;
            (Some(watch), this.register_user(&target, request)?)
        };
        Ok(Entry {
            pins: registration.backing().filter(|_| watch.is_some()).cloned(),
            registration: Some(registration),
            invalidation,
            watch,
        })
    }

    /// Registers whatever the calling process has now. The caller is watching the range already.
    fn register_user(&self, target: &Target<'_>, request: &Request) -> Result<Registration> {
        let (range, permissions) = (request.range, request.permissions);
        let pin = || {
            // An entry that is still cached has seen no change, and our watch sees any later one.
            let shared = self.ledger.lock().pins_for(request);
            shared.map_or_else(|| Backing::user(range, permissions.writes()), Ok)
        };
        if !target.provider_pins() {
            return target.by_queue(&pin()?, &mut || self.queue());
        }
        // Only a fast registration can lose its key and keep its pages. Without a queue that works,
        // the provider's own MR still serves until the release.
        let has_queue = || !self.domain.adapter.is_iwarp() || self.tools.lock().queue.is_some();
        if self.limits.revokes(permissions) && target.can_fast_register(range) && has_queue() {
            match target.by_queue(&pin()?, &mut || self.queue()) {
                Err(error) if error != ENOMEM && error != ENOTRECOVERABLE => {}
                outcome => return outcome,
            }
        }
        target.by_provider(range)
    }

    pub(super) fn queue(&self) -> Result<Handle<RegQp>> {
        if let Some(queue) = self.tools.lock().queue.clone() {
            return Ok(queue);
        }
        let queue = RegQp::get(&self.domain, None)?;
        let rival = self.tools.lock().queue.replace(queue.clone());
        drop(rival);
        Ok(queue)
    }

    /// Kills the keys of a slot that is reserved or away, and frees it. Sleeps.
    ///
    /// # Safety
    ///
    /// As for [`Registration::end`].
    pub(super) unsafe fn end(&self, slot: u32, entry: Entry) {
        drop(entry.watch);
        // SAFETY: The caller vouches for the work requests.
        let end = |registration: Registration| unsafe { registration.end(&self.domain) };
        if entry.registration.map_or(Ok(()), end).is_err() {
            self.leaked.set(true);
        }
        drop((entry.pins, entry.invalidation));
        let mut ledger = self.ledger.lock();
        ledger.free(slot);
        ledger.counts.ended += 1;
    }
}
