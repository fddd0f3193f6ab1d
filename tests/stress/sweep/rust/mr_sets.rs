// SPDX-License-Identifier: GPL-2.0

//! Stories of fast-registration pools: getting MRs, and mapping memory with them.

use crate::{rig::*, sweeper::*};
use kernel::{bindings, iov::IovIterDest, page::PAGE_SIZE};

/// Two MRs' worth.
pub(crate) const BYTES: usize = 2 * PAGE_SIZE;
const TWO: Demand = Demand { count: 2, pages: 0 };

pub(crate) fn sweep_all() {
    sweep(c"rust_pools", c"mock_iommu", pools);
    sweep(c"rust_growth", c"mock_iommu", growth);
    sweep(c"rust_mapping", BOTH_MOCKS, mapping);
}

pub(crate) fn pool(rig: &Rig, min: u32, max: u32) -> Result<FastRegPool> {
    FastRegPool::builder(&rig.domain)
        .min(min)
        .max(max)
        .max_pages(1)
        .build()
}

fn pools(rig: &Rig) -> Result {
    let faults = c"memory alloc_mr";
    let pool = swept(c"FastRegBuilder::build", faults, || pool(rig, 1, 4))?;
    let reserve = swept(c"FastRegPool::reserve", faults, || pool.reserve(2))?;
    swept(c"FastRegPool::get_many", c"none", || reserve.get_many(TWO))?;
    swept(c"FastRegPool::get", c"none", || reserve.get(0))?;
    // No failure has cost the pool any of its room.
    reserve.destroy();
    pool.get_wait(Demand { count: 4, pages: 0 }, None, limit())
        .map(drop)
}

/// Each get takes more than its pool has, and so waits for the growth.
fn growth(rig: &Rig) -> Result {
    let (faults, pool, other) = (c"background alloc_mr", pool(rig, 1, 2)?, pool(rig, 1, 2)?);
    let set = swept(c"FastRegPool::get_wait", faults, || {
        pool.get_wait(TWO, None, limit())
    })?;
    ensure!(set.count() == 2);
    let granted = Mailbox::new()?;
    let waiter = swept(c"MrWaiter::new", c"memory", || {
        let granted = granted.clone();
        MrWaiter::new(&other, move |set| granted.post(set))
    })?;
    let set = swept(c"MrWaiter::get", faults, || {
        waiter.get(TWO)?.map_or_else(|| granted.take()?, Ok)
    })?;
    ensure!(set.count() == 2);
    Ok(())
}

fn mapping(rig: &Rig) -> Result {
    let (pool, access) = (pool(rig, 2, 2)?, Access::PeerReadWrite);
    let mrs = || pool.get_wait(TWO, None, limit());
    let bytes = filled(BYTES, FILL)?;
    ensure!(
        swept(c"FastRegPool::demand", c"none", || pool
            .demand(&bytes, access))?
        .count
            == 2
    );
    let prepare = || Ok((mrs()?, filled(BYTES, FILL)?));
    let mapped = swept_after(c"MrSet::map", c"dma_map map_mr", prepare, |(mrs, bytes)| {
        mrs.map(bytes, access)
    })?;
    ensure!(mapped.size() == BYTES && is_filled(&mapped.cancel()));

    let user = UserMapping::new(BYTES, false)?;
    user.store(0, FILL)?;
    user.store(PAGE_SIZE, FILL)?;
    let mut iter = user.iter(0, BYTES, bindings::ITER_DEST)?;
    // SAFETY: The iterator is valid, has that direction, and is not used otherwise.
    let memory = UserMemory::try_from(unsafe { IovIterDest::from_raw(&mut iter) })?;
    let demand = swept(c"FastRegPool::demand_user", c"none", || {
        pool.demand_user(memory, access)
    })?;
    ensure!(demand.count == 2);
    let faults = c"memory dma_map map_mr";
    let mapped = swept_after(c"MrSet::map_user", faults, mrs, |mrs| {
        mrs.map_user(memory, access)
    })?;
    ensure!(mapped.size() == BYTES);
    Ok(())
}
