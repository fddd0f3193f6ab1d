// SPDX-License-Identifier: GPL-2.0

//! Stories of regions and leases.

use crate::{rig::*, sweeper::*};
use kernel::page::PAGE_SIZE;

const REGISTRATION: &CStr = c"memory alloc_mr map_mr send_wr";

pub(crate) fn sweep_all() {
    sweep(c"rust_regions", c"mock_iommu", regions);
    sweep(c"rust_user_regions", c"mock_iommu", user_regions);
    sweep(c"rust_caches", c"mock_iommu", caches);
    sweep(c"rust_leases", c"mock_iommu", leases);
}

fn all_rights() -> Permissions {
    Permissions::REMOTE_READ | Permissions::REMOTE_WRITE
}

fn regions(rig: &Rig) -> Result {
    let prepare = || Ok((deep_loopback(rig)?, filled(2 * PAGE_SIZE, FILL)?));
    let region = swept_after(
        c"RegionBuilder::kernel",
        REGISTRATION,
        prepare,
        |(queue, memory)| {
            let made = Region::builder(&rig.domain, all_rights())
                .queue(&queue)
                .kernel(memory);
            ensure!(!made.as_ref().is_err_and(|failed| failed.memory.is_none()));
            made.map_err(Error::from)
        },
    )?;
    // The second page is filled from the first, by way of the peer.
    let (remote, part) = (
        region.extent().remote(),
        PAGE_SIZE as u64..PAGE_SIZE as u64 + 64,
    );
    swept(c"Region::write", c"none", || {
        region.write(PAGE_SIZE, &[0; 64])
    })?;
    let prepare = || Ok((deep_loopback(rig)?, Pending::new()?));
    swept_after(
        c"Queue::read_registered",
        c"memory send_wr",
        prepare,
        |(queue, (promise, pending))| {
            queue.read_registered(region.clone(), part.clone(), remote, move |read, _| {
                promise.keep(read)
            })?;
            pending.wait(limit())?
        },
    )?;
    let mut bytes = [0; 64];
    swept(c"Region::read", c"none", || {
        region.read(PAGE_SIZE, &mut bytes)
    })?;
    ensure!(is_filled(&bytes));
    Ok(())
}

fn filled_user_page() -> Result<UserMapping> {
    let user = UserMapping::new(PAGE_SIZE, false)?;
    (0..64).try_for_each(|offset| user.store(offset, FILL))?;
    Ok(user)
}

/// A refused post ends its queue, so each try has a new one.
fn user_regions(rig: &Rig) -> Result {
    let user = filled_user_page()?;
    let builder = |queue: &Queue| Region::builder(&rig.domain, all_rights()).queue(queue);
    let first = swept_after(
        c"RegionBuilder::user",
        REGISTRATION,
        || deep_loopback(rig),
        |queue| builder(&queue).user(user.at(0), PAGE_SIZE),
    )?;
    let second = swept_after(
        c"RegionBuilder::again",
        REGISTRATION,
        || deep_loopback(rig),
        |queue| builder(&queue).again(&first),
    )?;
    ensure!(works(rig, first.extent().remote())? && works(rig, second.extent().remote())?);
    Ok(())
}

fn caches(rig: &Rig) -> Result {
    let user = filled_user_page()?;
    // It holds the private queue, whose making another story has.
    let _region = Region::builder(&rig.domain, all_rights()).kernel(filled(1, FILL)?)?;
    let cache = swept(c"CacheBuilder::build", c"memory", || {
        Cache::builder(&rig.domain).max_entries(1).build()
    })?;
    let owner = swept(c"CacheOwner::new", c"memory", || CacheOwner::new(&cache))?;
    let range = CacheRange::user(user.at(0), PAGE_SIZE);
    let lease = swept(c"CacheOwner::lease", REGISTRATION, || {
        owner.lease(range, all_rights())
    })?;
    let found = swept(c"CacheOwner::find", c"none", || {
        owner.find(range, all_rights())
    })?;
    ensure!(found.extent() == lease.extent() && works(rig, lease.extent().remote())?);
    Ok(())
}

fn leases(rig: &Rig) -> Result {
    let user = UserMapping::new(PAGE_SIZE, false)?;
    user.store(0, FILL)?;
    let cache = Cache::builder(&rig.domain).max_entries(1).build()?;
    let owner = CacheOwner::new(&cache)?;
    let lease = || owner.lease(CacheRange::user(user.at(0), PAGE_SIZE), all_rights());
    let target = lease()?;
    let mut into = target.extent().remote();
    into.address += 64;
    let prepare = || Ok((deep_loopback(rig)?, lease()?, Pending::new()?));
    swept_after(
        c"Queue::write_registered",
        c"memory send_wr",
        prepare,
        |(queue, lease, (promise, pending))| {
            queue.write_registered(lease, 0..1, into, move |written, _| promise.keep(written))?;
            pending.wait(limit())?
        },
    )?;
    ensure!(user.load(64)? == FILL);
    drop(target);
    swept_after(
        c"CacheLease::release",
        c"send_wr",
        lease,
        CacheLease::release,
    )?;
    lease()?.release()?;
    unless_kept(swept(c"Cache::flush", c"dereg_mr", || {
        cache.flush(CacheRange::user(user.at(0), PAGE_SIZE))
    }))
    .map(drop)
}
