// SPDX-License-Identifier: GPL-2.0

//! FMRs from safe Rust, on rxe and on both devices of the mock provider.

#[path = "../common/rig.rs"]
mod rig;

use ibal::{
    Buffer, Client, Destroy, Domain, Fmr, FmrBuilder, FmrLease, FmrPages, FmrPool, Object, Queue,
    Remote,
};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};
use rig::{eventually, in_parallel, Counter, Mailbox, Random};

module! {
    type: FmrTest,
    name: "ibal_fmr_rust_kunit",
    description: "Tests of ibal's FMRs from Rust",
    license: "GPL",
}

struct FmrTest;

impl kernel::Module for FmrTest {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}

const ADDRESS: u64 = 0x70_0000_0000;
const AN_HOUR_MSECS: u32 = 3_600_000;

/// KUnit's own assertions cannot be used outside a test's body.
macro_rules! ensure {
    ($condition:expr) => {
        if !$condition {
            pr_err!("line {}: {}\n", line!(), stringify!($condition));
            return Err(EBADMSG);
        }
    };
}

mod unusual;

fn open() -> Result<Client> {
    Client::open(kernel::module::this_module::<FmrTest>(), c"fmr_rust", ())
}

/// Whether `test` holds in a domain on each of the three devices.
fn on_each_device(test: impl Fn(&Domain) -> Result) -> Result<bool> {
    let (client, mut passed) = (open()?, 0);
    for device in client.devices() {
        match test(&Domain::new(&device)?) {
            Ok(()) => passed += 1,
            Err(error) => pr_err!("on {}: {:?}\n", device, error),
        }
    }
    client.close();
    Ok(passed == 3)
}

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
    fn new(domain: &Domain) -> Result<Self> {
        let queue = Queue::builder(domain).send_depth(2).recv_depth(1);
        queue.loopback(1).map(Self)
    }

    fn read(&self, from: Remote, len: usize) -> Result<Buffer> {
        let outcomes = Mailbox::new()?;
        let post = outcomes.clone();
        let done = move |outcome: Result, buffer| post.post(outcome.map(|()| buffer));
        self.0.read(Buffer::new(len)?, from, done)?;
        outcomes.take()?.map_err(as_refusal)
    }

    fn write(&self, into: Remote, bytes: &[u8]) -> Result {
        let (outcomes, mut buffer) = (Mailbox::new()?, Buffer::new(bytes.len())?);
        let post = outcomes.clone();
        buffer.copy_from_slice(bytes);
        let done = move |outcome, _| post.post(outcome);
        self.0.write(buffer, into, done)?;
        outcomes.take()?.map_err(as_refusal)
    }
}

fn first_byte(domain: &Domain, remote: Remote) -> Result<u8> {
    Ok(Peer::new(domain)?.read(remote, 1)?[0])
}

fn at(remote: Remote, offset: usize) -> Remote {
    let address = remote.address + offset as u64;
    Remote { address, ..remote }
}

/// The CPU and a peer write at random through two keys, and each must see what the other did.
fn bytes_follow_a_model(domain: &Domain) -> Result {
    let (pages, peer) = (pages_of(3, 0)?, Peer::new(domain)?);
    let fmrs = [
        writable(domain).build()?,
        writable(domain).max_maps(2).build()?,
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
        .all(|key| first_byte(domain, key.remote()) == Err(EACCES)));
    Ok(())
}

fn rights_are_exact(domain: &Domain) -> Result {
    let pages = pages_of(1, 7)?;
    let (closed, readable) = (Fmr::builder(domain), Fmr::builder(domain).remote_read());
    let (closed, readable) = (closed.build()?, readable.build()?);
    ensure!(first_byte(domain, closed.map(&pages, 0)?.remote()) == Err(EACCES));
    let remote = readable.map(&pages, 0)?.remote();
    ensure!(Peer::new(domain)?.write(remote, &[1]) == Err(EACCES));
    ensure!(first_byte(domain, at(remote, PAGE_SIZE)) == Err(EACCES));
    ensure!(first_byte(domain, remote) == Ok(7));
    closed.unmap()
}

/// KASAN and DMA debugging watch the pages that only the pool still has.
fn the_pool_keeps_pages(domain: &Domain) -> Result {
    let flushes = Arc::new(Counter::new(), GFP_KERNEL)?;
    let count = flushes.clone();
    let pool = FmrPool::builder(writable(domain))
        .size(8)
        .min(1)
        .cache(true);
    let pool = pool.max_age_msecs(AN_HOUR_MSECS);
    let pool = pool.on_flush(move || _ = count.bump()).build()?;
    let released = pool.map(&pages_of(2, 9)?, ADDRESS)?.remote();
    let held = pool.map(&pages_of(2, 4)?, ADDRESS)?;
    ensure!(first_byte(domain, released) == Ok(9) && flushes.get() == 0);
    pool.flush()?;
    ensure!(first_byte(domain, released) == Err(EACCES));
    ensure!(eventually(|| flushes.get() == 1));

    let (remote, gone) = (held.remote(), Mailbox::new()?);
    let post = gone.clone();
    pool.when_released(move || post.post(()))?;
    drop(pool);
    ensure!(first_byte(domain, remote) == Ok(4) && gone.count() == 0);
    drop(held);
    gone.take()?;
    ensure!(first_byte(domain, remote) == Err(EACCES));
    Ok(())
}

/// Random maps, releases and flushes, against a model of which keys are alive.
fn the_cache_follows_a_model(domain: &Domain) -> Result {
    const SIZE: usize = 6;
    const SETS: usize = 10;
    let pool = FmrPool::builder(writable(domain).max_maps(5)).size(SIZE as u32);
    let pool = pool.cache(true).dirty_watermark(u32::MAX);
    let pool = pool.max_age_msecs(AN_HOUR_MSECS).build()?;
    let (peer, mut sets, mut random) = (Peer::new(domain)?, KVec::new(), Random(11));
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
    ensure!(last_dead.all(|&key| first_byte(domain, key) == Err(EACCES)));
    Ok(())
}

/// With an FMR for each thread, no map may fail until the domain goes, under load.
fn threads_never_stall(domain: &Domain) -> Result {
    const THREADS: usize = 3;
    let pool = FmrPool::builder(writable(domain).max_maps(7)).size(THREADS as u32);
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
    let (domain, outcomes, ready) = (domain.clone(), Mailbox::new()?, Counter::new());
    let post = outcomes.clone();
    let work = move |thread: usize| -> Result {
        let (peer, mut random) = (Peer::new(&domain)?, Random(thread as u64));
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
            rig::sleep_ms(random.below(2) as i64);
        }
    };
    in_parallel(THREADS, move |thread| post.post(work(thread)))?;
    (0..THREADS).try_for_each(|_| outcomes.take()?)
}

fn a_supplied_queue_serves(domain: &Domain) -> Result {
    let (queue, pages) = (Peer::new(domain)?.0, pages_of(1, 3)?);
    let pool = FmrPool::builder(writable(domain).queue(&queue)).min(1);
    let pool = pool.max_age_msecs(AN_HOUR_MSECS).build()?;
    let mut keys = KVec::new();
    // More than the queue is deep.
    for _ in 0..5 {
        keys.push(pool.map(&pages, ADDRESS)?.remote(), GFP_KERNEL)?;
    }
    let held = pool.map(&pages, ADDRESS)?;
    pool.flush()?;
    ensure!(keys
        .iter()
        .all(|&key| first_byte(domain, key) == Err(EACCES)));
    queue.destroy();
    let remote = held.remote();
    ensure!(pool.map(&pages, ADDRESS).err() == Some(ENODEV) && first_byte(domain, remote) == Ok(3));
    drop(held);
    pool.flush()?;
    ensure!(first_byte(domain, remote) == Err(EACCES));
    Ok(())
}

#[kunit_tests(ibal_fmr_rust)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_and_a_peer_see_the_same_bytes() -> Result {
        assert!(on_each_device(bytes_follow_a_model)?);
        Ok(())
    }

    #[test]
    fn a_key_has_only_its_rights_and_its_range() -> Result {
        assert!(on_each_device(rights_are_exact)?);
        Ok(())
    }

    #[test]
    fn pages_outlast_their_key_and_a_lease_holds_its_pool() -> Result {
        assert!(on_each_device(the_pool_keeps_pages)?);
        Ok(())
    }

    #[test]
    fn a_hit_is_a_key_that_is_alive() -> Result {
        assert!(on_each_device(the_cache_follows_a_model)?);
        Ok(())
    }

    #[test]
    fn threads_share_a_small_pool_until_its_domain_goes() -> Result {
        assert!(on_each_device(threads_never_stall)?);
        Ok(())
    }

    #[test]
    fn a_supplied_queue_serves_until_it_ends() -> Result {
        assert!(on_each_device(a_supplied_queue_serves)?);
        Ok(())
    }

    #[test]
    fn bad_input_is_refused() -> Result {
        let client = open()?;
        let mut devices = client.devices();
        let here = Domain::new(&devices.next().ok_or(ENODEV)?)?;
        let there = Domain::new(&devices.next().ok_or(ENODEV)?)?;
        let (fmr, other) = (writable(&here).build()?, writable(&there).build()?);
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
            Fmr::builder(&here).remote_write().build().err(),
            Some(EINVAL)
        );
        let foreign = Peer::new(&there)?.0;
        assert_eq!(writable(&here).queue(&foreign).build().err(), Some(EINVAL));

        fmr.map(&pages, 0)?;
        assert_eq!(other.map(&pages, 0), Err(EXDEV));
        fmr.unmap()?;
        other.map(&pages, 0)?;
        drop(devices);
        client.close();
        assert_eq!(other.unmap(), Err(ENODEV));
        pages.write(0, &[1])
    }
}
