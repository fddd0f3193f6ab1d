// SPDX-License-Identifier: GPL-2.0

//! Operations on keys that work when the call returns: FMRs, their pool, regions and the cache.

use crate::*;
use core::ptr::copy_nonoverlapping;
use kernel::page::PAGE_SIZE;

const IOVA: u64 = 1 << 30;
const BYTES: usize = 2 * PAGE_SIZE;

fn all_rights() -> Permissions {
    Permissions::REMOTE_READ | Permissions::REMOTE_WRITE
}

/// A cache, and the memory that is leased from it.
struct Leasing {
    cache: Cache,
    owner: CacheOwner,
    /// The bytes of `_memory`, to which no reference is made.
    start: *mut u8,
    _memory: Buffer,
}

/// The memory goes only after the cache.
impl Drop for Leasing {
    fn drop(&mut self) {
        self.cache.destroy();
    }
}

pub(crate) struct Objects {
    fmr: Fmr,
    fmrs: FmrPool,
    pages: FmrPages,
    leasing: Option<Leasing>,
    /// On iWARP, which has no loopback QP, the link whose near end registers.
    via: Option<Link>,
}

/// Has a builder register through `via`, if there is one.
macro_rules! through {
    ($builder:expr, $via:expr) => {
        match &$via {
            Some(link) => $builder.queue(&link.ours),
            None => $builder,
        }
    };
}

impl Objects {
    pub(crate) fn new(domain: &Domain, provider: Provider, via: Option<Link>) -> Result<Self> {
        let fmr = || {
            let fmr = through!(Fmr::builder(domain), via).max_pages(2).max_maps(4);
            fmr.local_write().remote_read().remote_write()
        };
        let leasing = || -> Result<_> {
            let cache = through!(Cache::builder(domain), via).build()?;
            let mut memory = Buffer::new(BYTES)?;
            Ok(Leasing {
                owner: CacheOwner::new(&cache)?,
                cache,
                start: memory.as_mut_ptr(),
                _memory: memory,
            })
        };
        Ok(Self {
            fmr: fmr().build()?,
            fmrs: FmrPool::builder(fmr()).size(2).build()?,
            pages: FmrPages::new(2, PAGE_SIZE as u32)?,
            leasing: (provider.can_do(c"lease transfer").then(leasing)).transpose()?,
            via,
        })
    }
}

/// Picks a range across the boundary of two pages. Returns its offset, and bytes for it.
fn pick(session: &mut Session<'_>) -> Result<(usize, Buffer)> {
    let head = 1 + session.random.below(EDGE);
    let len = head + 1 + session.random.below(EDGE);
    Ok((PAGE_SIZE - head, session.random_bytes(len)?))
}

fn at(mut remote: Remote, offset: usize) -> Remote {
    remote.address += offset as u64;
    remote
}

/// Checks a transfer each way between the peer and the session's pages, which `remote` names.
fn transfer_pages(session: &mut Session<'_>, remote: Remote) -> Result {
    let (offset, mut bytes) = pick(session)?;
    session.lasting.pages.write(offset, &bytes)?;
    let written = session.exchange(at(remote, offset), &bytes)?;
    session.lasting.pages.read(offset, &mut bytes)?;
    ensure!(*bytes == *written);
    Ok(())
}

pub(crate) fn fmr(session: &mut Session<'_>) -> Result<bool> {
    let Objects { fmr, pages, .. } = &session.lasting;
    let remote = fmr.map(pages, IOVA)?.remote();
    transfer_pages(session, remote)?;
    session.lasting.fmr.unmap()?;
    session.expect_dead(remote).map(|()| true)
}

pub(crate) fn fmr_async(session: &mut Session<'_>) -> Result<bool> {
    let Objects { fmr, pages, .. } = &session.lasting;
    let remote = wait(|done| fmr.map_async(pages, IOVA, |it| done.keep(it)))??.remote();
    transfer_pages(session, remote)?;
    wait(|done| session.lasting.fmr.unmap_async(|it| done.keep(it)))??;
    session.expect_dead(remote).map(|()| true)
}

/// Half of the leases are dropped, whose keys are dead after a flush.
pub(crate) fn fmr_pool(session: &mut Session<'_>) -> Result<bool> {
    let Objects { fmrs, pages, .. } = &session.lasting;
    let lease = fmrs.map(pages, IOVA)?;
    let remote = lease.remote();
    transfer_pages(session, remote)?;
    if session.random.below(2) == 0 {
        lease.release()?;
    } else {
        drop(lease);
        session.lasting.fmrs.flush()?;
    }
    session.expect_dead(remote).map(|()| true)
}

/// Waits for the callback of a release that cannot be refused.
fn wait_for_release(start: impl FnOnce(Promise<Result>)) -> Result {
    let (promise, released) = Pending::new()?;
    start(promise);
    released.wait(limit())?
}

pub(crate) fn fmr_pool_async(session: &mut Session<'_>) -> Result<bool> {
    let Objects { fmrs, pages, .. } = &session.lasting;
    let lease = wait(|done| fmrs.map_async(pages, IOVA, |it| done.keep(it)))??;
    let remote = lease.remote();
    transfer_pages(session, remote)?;
    wait_for_release(|done| lease.release_async(|it| done.keep(it)))?;
    session.expect_dead(remote).map(|()| true)
}

pub(crate) fn region(session: &mut Session<'_>) -> Result<bool> {
    let builder = Region::builder(&session.domain, all_rights());
    let region = through!(builder, session.lasting.via).kernel(Buffer::new(BYTES)?)?;
    let ((offset, mut bytes), remote) = (pick(session)?, region.extent().remote());
    region.write(offset, &bytes)?;
    let written = session.exchange(at(remote, offset), &bytes)?;
    region.read(offset, &mut bytes)?;
    ensure!(*bytes == *written);
    region.destroy();
    session.expect_dead(remote).map(|()| true)
}

/// Leases the session's memory, and checks a transfer each way.
fn lease_and_transfer(session: &mut Session<'_>) -> Result<(CacheLease, Remote)> {
    let (offset, mut bytes) = pick(session)?;
    let Leasing { owner, start, .. } = session.lasting.leasing.as_ref().ok_or(EINVAL)?;
    let place = start.wrapping_add(offset);
    // SAFETY: `Leasing` keeps the bytes until the cache is released, and makes no reference.
    let lease = owner.lease(unsafe { CacheRange::kernel(*start, BYTES) }, all_rights())?;
    let remote = lease.extent().remote();
    // SAFETY: The range is within the memory, and the peer has no transfer under way.
    unsafe { copy_nonoverlapping(bytes.as_ptr(), place, bytes.len()) };
    let written = session.exchange(at(remote, offset), &bytes)?;
    // SAFETY: The range is within the memory, and the peer's transfers have completed.
    unsafe { copy_nonoverlapping(place, bytes.as_mut_ptr(), bytes.len()) };
    ensure!(*bytes == *written);
    Ok((lease, remote))
}

pub(crate) fn lease(session: &mut Session<'_>) -> Result<bool> {
    let (lease, remote) = lease_and_transfer(session)?;
    lease.release()?;
    session.expect_dead(remote).map(|()| true)
}

pub(crate) fn lease_async(session: &mut Session<'_>) -> Result<bool> {
    let (lease, remote) = lease_and_transfer(session)?;
    wait_for_release(|done| lease.release_async(|it| done.keep(it)))?;
    session.expect_dead(remote).map(|()| true)
}
