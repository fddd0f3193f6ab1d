// SPDX-License-Identifier: GPL-2.0

//! Checks the end of a cache's remote keys as it loads, with the memory of the loading process.

#[path = "../common/rig.rs"]
mod rig;

use kernel::page::PAGE_SIZE;
use rig::*;

test_module! {
    "ibal_test_leases", "Test ULP for the release of ibal's cache leases", () = run(),
    params: {
        siw: bool {
            default: false,
            description: "Use the siw link in place of the device under test",
        },
    },
}

const BYTE: u8 = 7;

/// An owner, and two pages that start with [`BYTE`].
struct Fixture {
    cache: Cache,
    owner: CacheOwner,
    memory: UserMapping,
}

impl Fixture {
    fn new(builder: CacheBuilder<'_>) -> Result<Self> {
        let (cache, memory) = (builder.build()?, UserMapping::new(2 * PAGE_SIZE, false)?);
        memory.store(0, BYTE)?;
        memory.store(PAGE_SIZE, BYTE)?;
        Ok(Self {
            owner: CacheOwner::new(&cache)?,
            cache,
            memory,
        })
    }

    fn range(&self, page: usize) -> CacheRange {
        CacheRange::user(self.memory.at(page * PAGE_SIZE), PAGE_SIZE)
    }

    fn lease(&self, page: usize) -> Result<(CacheLease, Remote)> {
        let lease = self
            .owner
            .lease(self.range(page), Permissions::REMOTE_READ)?;
        let remote = lease.extent().remote();
        Ok((lease, remote))
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.cache.destroy();
    }
}

/// Whether a peer can read [`BYTE`] through the key, over a new connection.
fn works(rig: &Rig, from: Remote) -> Result<bool> {
    let domain = match rig.is_siw() {
        true => Domain::new(&rig.device)?,
        false => rig.domain.clone(),
    };
    let link = rig.link(Queue::builder(&domain), &rig.domain)?;
    let memory = UserMapping::new(PAGE_SIZE, false)?;
    let sink = Region::builder(&domain, Permissions::REMOTE_WRITE).user(memory.at(0), 1)?;
    let read = wait(|done| {
        let finish = |read, _| done.keep(read);
        link.ours.read_registered(sink.clone(), 0..1, from, finish)
    })?;
    sink.destroy();
    link.ours.destroy();
    Ok(read.is_ok() && memory.load(0)? == BYTE)
}

fn start_release(lease: CacheLease) -> Result<Mailbox<Result>> {
    let released = Mailbox::new()?;
    lease.release_async(released.sender());
    Ok(released)
}

/// `keeps_pins` tells whether the memory can be fast-registered.
fn each_way_to_release(rig: &Rig, builder: CacheBuilder<'_>, keeps_pins: bool) -> Result {
    let fx = Fixture::new(builder.max_entries(1))?;
    let (lease, first) = fx.lease(0)?;
    ensure!(works(rig, first)?);
    ensure!(start_release(fx.lease(0)?.0)?.try_take() == Some(Ok(())));
    ensure!(lease.release() == Ok(()) && pinned_pages() == i64::from(keeps_pins));
    ensure!(!works(rig, first)?);

    let (lease, second) = fx.lease(0)?;
    ensure!(second != first && works(rig, second)?);
    ensure!(start_release(lease)?.take()? == Ok(()) && !works(rig, second)?);

    // The one entry is not leased while its key dies, so the next lease waits for it.
    let mut dropped = second;
    for round in 0..20 {
        dropped = fx.lease(round / 2 % 2)?.1;
    }
    ensure!(eventually(|| works(rig, dropped) == Ok(false)));
    drop(fx.lease(0)?);
    fx.cache.flush(fx.range(0))?;
    ensure!(pinned_pages() == 0);
    Ok(())
}

fn lazy(rig: &Rig) -> Result {
    let fx = Fixture::new(Cache::builder(&rig.domain).lazy_remote(true))?;
    let (lease, remote) = fx.lease(0)?;
    ensure!(start_release(lease)?.try_take() == Some(Ok(())) && works(rig, remote)?);
    fx.owner.destroy();
    ensure!(!works(rig, remote)?);
    Ok(())
}

/// Keys still die once the supplied queue has ended, and user memory can still be leased.
fn supplied_queue_ends(rig: &Rig, queue: &Queue) -> Result {
    let fx = Fixture::new(Cache::builder(&rig.domain).queue(queue))?;
    let (lease, remote) = fx.lease(0)?;
    fx.lease(1)?.0.release()?;
    queue.destroy();
    ensure!(start_release(lease)?.take()? == Ok(()) && !works(rig, remote)?);
    let (lease, remote) = fx.lease(1)?;
    ensure!(works(rig, remote)? && lease.release() == Ok(()) && !works(rig, remote)?);
    Ok(())
}

/// The invalidations wait behind a send that finds no receive.
fn memory_outlasts_invalidation(rig: &Rig) -> Result {
    let queue = rig.queue().send_depth(8).loopback(PORT)?;
    let fx = Fixture::new(Cache::builder(&rig.domain).queue(&queue))?;
    let ((dropped, _), (released, _)) = (fx.lease(0)?, fx.lease(1)?);
    queue.send(Buffer::new(1)?, |_, _| ())?;
    drop(dropped);
    let released = start_release(released)?;
    fx.memory.renew()?;
    // The doomed entries end in their order, so this one goes after any that went too early.
    let local = fx.owner.lease(fx.range(0), Permissions::LOCAL_READ)?;
    fx.memory.renew()?;
    drop(local);
    ensure!(eventually(|| pinned_pages() <= 2) && pinned_pages() == 2 && released.count() == 0);
    queue.recv(Buffer::new(1)?, |_, _| ())?;
    ensure!(released.take()? == Ok(()) && eventually(|| pinned_pages() == 0));
    Ok(())
}

/// A callback that sleeps holds up no revocation, and no other owner's callback.
fn slow_callback(rig: &Rig) -> Result {
    let fx = Fixture::new(Cache::builder(&rig.domain))?;
    let (steps, (go, gate)) = (Mailbox::new()?, Pending::<()>::new()?);
    let (first, second, last) = (steps.sender(), steps.sender(), steps.sender());
    fx.lease(0)?.0.release_async(move |_| {
        first(1);
        let _ = gate.wait(limit());
        first(2);
    });
    ensure!(steps.take()? == 1);
    let (lease, remote) = fx.lease(0)?;
    lease.release_async(move |_| second(3));
    let other = CacheOwner::new(&fx.cache)?;
    let lease = other.lease(fx.range(0), Permissions::REMOTE_READ)?;
    ensure!(start_release(lease)?.take()? == Ok(()) && !works(rig, remote)?);

    fx.owner.when_released(move || last(4))?;
    fx.owner.destroy_async();
    go.keep(());
    ensure!([steps.take()?, steps.take()?, steps.take()?] == [2, 3, 4]);
    Ok(())
}

/// The teardown is held up in the owner, before it comes to the entries.
fn flush_of_closing_cache(rig: &Rig) -> Result {
    let fx = Fixture::new(Cache::builder(&rig.domain))?;
    let (go, gate) = Pending::<()>::new()?;
    drop(fx.owner.lease(fx.range(0), Permissions::LOCAL_READ)?);
    fx.owner.when_released(move || _ = gate.wait(limit()))?;
    fx.cache.destroy_async();
    let (flushed, pinned) = (fx.cache.flush(fx.range(0)), pinned_pages());
    go.keep(());
    ensure!(flushed == Err(ENODEV) && pinned == 0);
    Ok(())
}

fn run() -> Result {
    let device = match module_parameters::siw.value() {
        true => env().siw_device(),
        false => env().device(),
    };
    let rig = Rig::open(c"test_leases", device)?;
    let builder = || Cache::builder(&rig.domain);
    let link = rig.link(Queue::builder(&rig.domain), &Domain::new(&rig.device)?)?;
    each_way_to_release(&rig, builder(), !rig.is_siw())?;
    each_way_to_release(&rig, builder().queue(&link.ours), true)?;
    supplied_queue_ends(&rig, &link.ours)?;
    lazy(&rig)?;
    if !rig.is_siw() {
        memory_outlasts_invalidation(&rig)?;
        slow_callback(&rig)?;
        flush_of_closing_cache(&rig)?;
    }
    rig.client.close();
    Ok(())
}
