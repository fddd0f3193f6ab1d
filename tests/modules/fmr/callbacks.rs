// SPDX-License-Identifier: GPL-2.0

//! Leases whose keys die with them, and the calls with a callback.

use super::*;

fn is_dead(rig: &Rig, remote: Remote) -> bool {
    first_byte(rig, remote) == Err(EACCES)
}

/// Only the pool has the pages, which KASAN and DMA debugging watch.
fn each_end_kills_the_key(rig: &Rig) -> Result {
    let (ends, released) = (Mailbox::new()?, Mailbox::new()?);
    let post = ends.sender();
    let pool = FmrPool::builder(writable(&rig.domain)).size(1);
    let pool = pool.on_flush(move || post(())).build()?;
    let lease = || {
        let lease = pool.map(&pages_of(1, 6)?, ADDRESS)?;
        ensure!(first_byte(rig, lease.remote()) == Ok(6));
        Ok::<_, Error>((lease.remote(), lease))
    };

    let (remote, dropped) = lease()?;
    drop(dropped);
    ends.take()?;
    ensure!(is_dead(rig, remote));

    let (remote, waited_for) = lease()?;
    waited_for.release()?;
    ensure!(is_dead(rig, remote));

    let (remote, called_back) = lease()?;
    called_back.release_async(released.sender());
    released.take()??;
    ensure!(is_dead(rig, remote));

    // A map and a flush each wait for the invalidation that a drop began.
    for _ in 0..8 {
        pool.map(&pages_of(1, 0)?, ADDRESS)?;
    }
    let remote = lease()?.0;
    pool.flush()?;
    ensure!(is_dead(rig, remote));
    Ok(())
}

fn an_fmr_calls_back(rig: &Rig) -> Result {
    let fmr = writable(&rig.domain).build()?;
    let map = |fill| {
        let pages = pages_of(1, fill)?;
        wait(|done| fmr.map_async(&pages, ADDRESS, |mapping| done.keep(mapping)))?
    };
    let (first, second) = (map(1)?.remote(), map(2)?.remote());
    ensure!(is_dead(rig, first) && first_byte(rig, second) == Ok(2));
    ensure!(fmr.map_async(&pages_of(5, 0)?, 0, drop) == Err(E2BIG));

    // The FMR is free again by the time of the callback, which may sleep.
    let (again, pages) = (fmr.clone(), pages_of(1, 3)?);
    let remap = move |unmapped: Result| unmapped.and_then(|()| again.map(&pages, ADDRESS));
    let third = wait(|done| fmr.unmap_async(move |unmapped| done.keep(remap(unmapped))))??;
    ensure!(is_dead(rig, second) && first_byte(rig, third.remote()) == Ok(3));
    Ok(())
}

/// The queue has two slots.
fn a_burst_waits_for_room(rig: &Rig) -> Result {
    const BURST: usize = 9;
    let (queue, pages, leases) = (rig.loopback()?, pages_of(1, 4)?, Mailbox::new()?);
    let pool = FmrPool::builder(writable(&rig.domain).queue(&queue));
    let (pool, mut held) = (pool.min(BURST as u32).build()?, KVec::new());
    for _ in 0..BURST {
        pool.map_async(&pages, ADDRESS, leases.sender())?;
    }
    for _ in 0..BURST {
        held.push(leases.take()??, GFP_KERNEL)?;
    }
    let (peer, last) = (Peer::new(rig)?, held[BURST - 1].remote());
    for lease in &held {
        ensure!(peer.read(lease.remote(), 1)?[0] == 4);
    }
    drop(held);
    pool.flush()?;
    ensure!(is_dead(rig, last) && queue.is_live());
    Ok(())
}

#[derive(Default)]
struct Tally {
    started: Counter,
    called: Counter,
    wrong: Counter,
}

/// Ends a lease in the way that `choice` picks.
fn end(lease: FmrLease, choice: usize, tally: &Arc<Tally>) {
    let counts = tally.clone();
    let count = move |outcome: Result| {
        _ = outcome.inspect_err(|_| _ = counts.wrong.bump());
        counts.called.bump();
    };
    match choice {
        0 => return drop(lease),
        _ => tally.started.bump(),
    };
    match choice {
        1 => count(lease.release()),
        _ => lease.release_async(count),
    }
}

/// Threads map and release in every way, also from callbacks, while the pool is torn down.
fn each_call_is_answered_once(rig: &Rig, seed: u64) -> Result {
    let pool = FmrPool::builder(writable(&rig.domain).max_maps(3));
    let (pool, pages) = (pool.size(6).min(1).build()?, pages_of(1, 0)?);
    let tally = Arc::new(Tally::default(), GFP_KERNEL)?;
    let (counts, domain) = (tally.clone(), rig.domain.clone());
    in_parallel(3, move |thread| {
        if thread == 0 {
            ensure!(eventually(|| counts.called.get() >= 30));
            pool.destroy_async();
            if seed % 2 == 0 {
                domain.destroy_async();
            }
            pool.destroy();
            return Ok(());
        }
        let mut random = Random(seed * 3 + thread as u64);
        loop {
            let (choice, mine) = (random.below(3), counts.clone());
            let mapped = move |lease: Result<FmrLease>| {
                match lease {
                    Ok(lease) => end(lease, choice, &mine),
                    Err(error) if error == ENODEV => {}
                    Err(_) => _ = mine.wrong.bump(),
                }
                mine.called.bump();
            };
            let started = match random.below(2) {
                0 => pool.map_async(&pages, ADDRESS, mapped),
                _ => pool.map(&pages, ADDRESS).map(|lease| mapped(Ok(lease))),
            };
            match started {
                Ok(()) => _ = counts.started.bump(),
                Err(error) if error == EAGAIN => sleep_ms(1),
                Err(error) if error == ENODEV => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    })?;
    ensure!(tally.started.get() == tally.called.get() && tally.wrong.get() == 0);
    Ok(())
}

#[kunit_tests(ibal_fmr_rust_callbacks)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_key_dies_with_its_lease() -> Result {
        on_device_and_mocks(each_end_kills_the_key)
    }

    #[test]
    fn an_fmr_maps_and_unmaps_with_a_callback() -> Result {
        on_device_and_mocks(an_fmr_calls_back)
    }

    #[test]
    fn requests_outnumber_a_supplied_queues_slots() -> Result {
        on_device_and_mocks(a_burst_waits_for_room)
    }

    #[test]
    fn a_teardown_loses_no_callback() -> Result {
        (0..4).try_for_each(|seed| {
            let test = |rig: &Rig| each_call_is_answered_once(rig, seed);
            on_devices(&[env().device(), MOCK_IOMMU], &test)
        })
    }
}
