// SPDX-License-Identifier: GPL-2.0

//! FMRs from safe Rust, on the device under test and on both mock devices.

mod callbacks;
mod flush_batches;
#[path = "../common/rig.rs"]
mod rig;
mod unusual;

use kernel::page::PAGE_SIZE;
use rig::*;

test_module!("ibal_fmr_rust_kunit", "Tests of ibal's FMRs from Rust");

const ADDRESS: u64 = 0x70_0000_0000;

fn writable(domain: &Domain) -> FmrBuilder<'_> {
    let fmr = Fmr::builder(domain).max_pages(4);
    fmr.local_write().remote_read().remote_write()
}

fn pages_of(count: usize, fill: u8) -> Result<FmrPages> {
    let pages = FmrPages::new(count, PAGE_SIZE as u32)?;
    pages.write(0, &KVec::from_elem(fill, pages.size(), GFP_KERNEL)?)?;
    Ok(pages)
}

/// A loopback queue is also the responder, so its refusal can flush the request before the NAK.
fn as_refusal(error: Error) -> Error {
    if error == ECANCELED {
        return EACCES;
    }
    error
}

/// A refusal ends its queue.
struct Peer(Queue);

impl Peer {
    fn new(rig: &Rig) -> Result<Self> {
        rig.loopback().map(Self)
    }

    fn read(&self, from: Remote, len: usize) -> Result<Buffer> {
        rdma_read(&self.0, from, len).map_err(as_refusal)
    }

    fn write(&self, into: Remote, bytes: &[u8]) -> Result {
        rdma_write(&self.0, into, bytes).map_err(as_refusal)
    }
}

fn first_byte(rig: &Rig, remote: Remote) -> Result<u8> {
    Ok(Peer::new(rig)?.read(remote, 1)?[0])
}

fn at(remote: Remote, offset: usize) -> Remote {
    let address = remote.address + offset as u64;
    Remote { address, ..remote }
}

/// The CPU and a peer write at random through two keys, and each must see what the other did.
fn bytes_follow_a_model(rig: &Rig) -> Result {
    let (pages, peer) = (pages_of(3, 0)?, Peer::new(rig)?);
    let fmrs = [
        writable(&rig.domain).build()?,
        writable(&rig.domain).max_maps(2).build()?,
    ];
    let mut keys = [fmrs[0].map(&pages, 0)?, fmrs[1].map(&pages, ADDRESS)?];
    let mut model = KVec::from_elem(0, pages.size(), GFP_KERNEL)?;
    let (mut seen, mut random) = (KVec::from_elem(0, pages.size(), GFP_KERNEL)?, Random(5));
    for round in 1..=24 {
        let (offset, which) = (random.below(model.len()), random.below(2));
        let end = offset + 1 + random.below(model.len() - offset);
        model[offset..end].fill(round);
        match random.below(2) {
            0 => pages.write(offset, &model[offset..end])?,
            _ => peer.write(at(keys[which].remote(), offset), &model[offset..end])?,
        }
        ensure!(*peer.read(keys[1 - which].remote(), model.len())? == *model);
        pages.read(0, &mut seen)?;
        ensure!(seen == model);
        keys[which] = fmrs[which].map(&pages, ADDRESS * u64::from(round))?;
    }
    peer.write(keys[0].remote(), b"last")?;
    Fmr::unmap_all(&fmrs)?;
    pages.read(0, &mut seen[..4])?;
    ensure!(seen[..4] == *b"last");
    ensure!(keys
        .iter()
        .all(|key| first_byte(rig, key.remote()) == Err(EACCES)));
    Ok(())
}

fn rights_are_exact(rig: &Rig) -> Result {
    let pages = pages_of(1, 7)?;
    let closed = Fmr::builder(&rig.domain).build()?;
    let readable = Fmr::builder(&rig.domain).remote_read().build()?;
    ensure!(first_byte(rig, closed.map(&pages, 0)?.remote()) == Err(EACCES));
    let remote = readable.map(&pages, 0)?.remote();
    ensure!(Peer::new(rig)?.write(remote, &[1]) == Err(EACCES));
    ensure!(first_byte(rig, at(remote, PAGE_SIZE)) == Err(EACCES));
    ensure!(first_byte(rig, remote) == Ok(7));
    closed.unmap()
}

/// KASAN and DMA debugging watch the pages that only the pool still has.
fn the_pool_keeps_pages(rig: &Rig) -> Result {
    let flushes = Arc::new(Counter::new(), GFP_KERNEL)?;
    let count = flushes.clone();
    let pool = FmrPool::builder(writable(&rig.domain))
        .size(8)
        .min(1)
        .cache(true);
    let pool = pool.max_age_msecs(NEVER_MS);
    let pool = pool.on_flush(move || _ = count.bump()).build()?;
    let released = pool.map(&pages_of(2, 9)?, ADDRESS)?.remote();
    let held = pool.map(&pages_of(2, 4)?, ADDRESS)?;
    ensure!(first_byte(rig, released) == Ok(9) && flushes.get() == 0);
    pool.flush()?;
    ensure!(first_byte(rig, released) == Err(EACCES));
    ensure!(eventually(|| flushes.get() == 1));

    let (remote, gone) = (held.remote(), release_of(&pool)?);
    drop(pool);
    ensure!(first_byte(rig, remote) == Ok(4) && gone.count() == 0);
    drop(held);
    gone.take()?;
    ensure!(first_byte(rig, remote) == Err(EACCES));
    Ok(())
}

/// Random maps, releases and flushes, against a model of which keys are alive.
fn the_cache_follows_a_model(rig: &Rig) -> Result {
    const SIZE: usize = 6;
    const SETS: usize = 10;
    let pool = FmrPool::builder(writable(&rig.domain).max_maps(5)).size(SIZE as u32);
    let pool = pool.cache(true).dirty_watermark(u32::MAX);
    let pool = pool.max_age_msecs(NEVER_MS).build()?;
    let (peer, mut sets, mut random) = (Peer::new(rig)?, KVec::new(), Random(11));
    for set in 0..SETS {
        sets.push(pages_of(1, set as u8)?, GFP_KERNEL)?;
    }
    let (mut alive, mut dead) = ([None::<Remote>; SETS], KVec::new());
    let mut leases = KVec::<(usize, FmrLease)>::new();
    for _ in 0..300 {
        let (set, action) = (random.below(SETS), random.below(16));
        let full = alive.iter().flatten().count() == SIZE;
        if action == 0 || (action >= 8 && full && alive[set].is_none()) {
            for (set, key) in alive.iter_mut().enumerate() {
                if let Some(key) = key.take_if(|_| leases.iter().all(|lease| lease.0 != set)) {
                    dead.push(key, GFP_KERNEL)?;
                }
            }
        }
        match action {
            0 => pool.flush()?,
            1..8 => drop(leases.remove(random.below(leases.len().max(1)))),
            _ if alive[set].is_none() && alive.iter().flatten().count() == SIZE => {
                ensure!(pool.map(&sets[set], ADDRESS).err() == Some(EAGAIN));
            }
            _ => {
                let lease = pool.map(&sets[set], ADDRESS)?;
                ensure!(*alive[set].get_or_insert(lease.remote()) == lease.remote());
                ensure!(!dead.contains(&lease.remote()));
                ensure!(peer.read(lease.remote(), 1)?[0] == set as u8);
                leases.push((set, lease), GFP_KERNEL)?;
            }
        }
    }
    ensure!(dead.len() > 10);
    let mut last_dead = dead.iter().rev().take(4);
    ensure!(last_dead.all(|&key| first_byte(rig, key) == Err(EACCES)));
    Ok(())
}

/// With an FMR for each thread, no map may fail until the domain goes, under load.
fn threads_never_stall(rig: &Rig) -> Result {
    const THREADS: usize = 3;
    let pool = FmrPool::builder(writable(&rig.domain).max_maps(7)).size(THREADS as u32);
    let pool = pool
        .cache(true)
        .dirty_watermark(2)
        .max_age_msecs(1)
        .build()?;
    let sets = [
        pages_of(1, 0)?,
        pages_of(1, 1)?,
        pages_of(1, 2)?,
        pages_of(1, 3)?,
    ];
    let peers = [Peer::new(rig)?, Peer::new(rig)?, Peer::new(rig)?];
    let (domain, ready) = (rig.domain.clone(), Counter::new());
    in_parallel(THREADS, move |thread| {
        let (peer, mut random) = (&peers[thread], Random(thread as u64));
        let checked = (0..40).try_for_each(|_| {
            let set = random.below(sets.len());
            let lease = pool.map(&sets[set], ADDRESS)?;
            ensure!(peer.read(lease.remote(), 1)?[0] == set as u8);
            Ok(())
        });
        if ready.bump() == THREADS {
            domain.destroy();
        }
        loop {
            if let Err(error) = pool.map(&sets[random.below(sets.len())], ADDRESS) {
                ensure!(error == ENODEV || !domain.is_live());
                return checked;
            }
            sleep_ms(random.below(2) as i64);
        }
    })
}

fn a_supplied_queue_serves(rig: &Rig) -> Result {
    let (queue, pages) = (rig.loopback()?, pages_of(1, 3)?);
    let pool = FmrPool::builder(writable(&rig.domain).queue(&queue)).min(1);
    let pool = pool.max_age_msecs(NEVER_MS).build()?;
    let mut keys = KVec::new();
    // More than the queue is deep.
    for _ in 0..5 {
        keys.push(pool.map(&pages, ADDRESS)?.remote(), GFP_KERNEL)?;
    }
    let held = pool.map(&pages, ADDRESS)?;
    pool.flush()?;
    ensure!(keys.iter().all(|&key| first_byte(rig, key) == Err(EACCES)));
    queue.destroy();
    let remote = held.remote();
    ensure!(pool.map(&pages, ADDRESS).err() == Some(ENODEV) && first_byte(rig, remote) == Ok(3));
    drop(held);
    pool.flush()?;
    ensure!(first_byte(rig, remote) == Err(EACCES));
    Ok(())
}

#[kunit_tests(ibal_fmr_rust)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_and_a_peer_see_the_same_bytes() -> Result {
        on_device_and_mocks(bytes_follow_a_model)
    }

    #[test]
    fn a_key_has_only_its_rights_and_its_range() -> Result {
        on_device_and_mocks(rights_are_exact)
    }

    #[test]
    fn pages_outlast_their_key_and_a_lease_holds_its_pool() -> Result {
        on_device_and_mocks(the_pool_keeps_pages)
    }

    #[test]
    fn a_hit_is_a_key_that_is_alive() -> Result {
        on_device_and_mocks(the_cache_follows_a_model)
    }

    #[test]
    fn threads_share_a_small_pool_until_its_domain_goes() -> Result {
        on_device_and_mocks(threads_never_stall)
    }

    #[test]
    fn a_supplied_queue_serves_until_it_ends() -> Result {
        on_device_and_mocks(a_supplied_queue_serves)
    }

    #[test]
    fn bad_input_is_refused() -> Result {
        let rig = Rig::new()?;
        let (here, fmr) = (&rig.domain, writable(&rig.domain).build()?);
        let (pages, size) = (pages_of(1, 0)?, PAGE_SIZE as u32);
        assert_eq!(FmrPages::new(0, size).err(), Some(EINVAL));
        assert_eq!(FmrPages::new(1, 3 * size).err(), Some(EINVAL));
        assert_eq!(FmrPages::new(usize::MAX, size).err(), Some(E2BIG));
        assert_eq!(pages.write(PAGE_SIZE, &[0]), Err(ERANGE));
        assert_eq!(pages.read(usize::MAX, &mut [0]), Err(ERANGE));
        assert_eq!(fmr.map(&pages_of(5, 0)?, 0), Err(E2BIG));
        assert_eq!(fmr.map(&FmrPages::new(1, 2 * size)?, 0), Err(EINVAL));
        assert_eq!(fmr.map(&pages, 1), Err(EINVAL));
        assert_eq!(
            Fmr::builder(here).remote_write().build().err(),
            Some(EINVAL)
        );

        let Some(device) = find_device(&rig.client, MOCK_BOUNCE) else {
            skip(c"needs a mock device");
            return Ok(());
        };
        let there = Domain::new(&device)?;
        let (other, foreign) = (
            writable(&there).build()?,
            Queue::builder(&there).loopback(PORT)?,
        );
        assert_eq!(writable(here).queue(&foreign).build().err(), Some(EINVAL));
        fmr.map(&pages, 0)?;
        assert_eq!(other.map(&pages, 0), Err(EXDEV));
        fmr.unmap()?;
        other.map(&pages, 0)?;
        rig.client.close();
        assert_eq!(other.unmap(), Err(ENODEV));
        pages.write(0, &[1])
    }
}
