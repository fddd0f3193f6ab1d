// SPDX-License-Identifier: GPL-2.0

//! Checks regions and the cache as it loads, with the memory of the process that loads it.

#[path = "../common/connection.rs"]
mod connection;
#[path = "../common/rig.rs"]
mod rig;
#[path = "../common/user_mapping.rs"]
mod user_mapping;

use core::{
    net::{Ipv4Addr, SocketAddr},
    ops::Range,
};
use ibal::{
    Buffer, Cache, CacheOwner, CacheRange, Client, Destroy, DmaOrdering, Domain, Object,
    Permissions, Queue, Region, RegionBuilder, Registered, Remote,
};
use kernel::{
    page::{Page, PAGE_SIZE},
    prelude::*,
};
use rig::{eventually, spawn, Mailbox};
use user_mapping::UserMapping;

module! {
    type: RegionTest,
    name: "ibal_test_regions_rust",
    description: "Test ULP for ibal's regions and cache",
    license: "GPL",
    params: {
        siw_ip4: u32 {
            default: 0,
            description: "The address of a siw link, as a number, to use in place of rxe",
        },
    },
}

const PORT: u16 = 7260;

macro_rules! expect {
    ($condition:expr) => {
        if !$condition {
            pr_err!("line {}: not {}\n", line!(), stringify!($condition));
            return Err(EBADMSG);
        }
    };
}

/// A connection, whose other end has memory that we may read and write.
struct Rig {
    domain: Domain,
    queue: Queue,
    far: Region,
    _peer: Queue,
    iwarp: bool,
}

fn everything() -> Permissions {
    Permissions::REMOTE_READ | Permissions::REMOTE_WRITE
}

fn byte_of(region: &Region, offset: usize) -> Result<u8> {
    let mut byte = [0];
    region.read(offset, &mut byte).map(|()| byte[0])
}

impl Rig {
    fn on_rxe(client: &Client) -> Result<Self> {
        let domain = Domain::new(&client.devices().last().ok_or(ENODEV)?)?;
        let queue = Queue::builder(&domain).loopback(1)?;
        let far = Region::builder(&domain, everything()).kernel(Buffer::new(PAGE_SIZE)?)?;
        let (_peer, iwarp) = (queue.clone(), false);
        Ok(Self {
            domain,
            queue,
            far,
            _peer,
            iwarp,
        })
    }

    fn on_siw(client: &Client, address: SocketAddr) -> Result<Self> {
        let [(domain, queue), (peers_domain, _peer)] = connection::connect(client, address)?;
        let builder = || Region::builder(&peers_domain, everything());
        let refused = builder()
            .kernel(Buffer::new(PAGE_SIZE)?)
            .err()
            .ok_or(EBADMSG)?;
        expect!(refused.error == EOPNOTSUPP);
        let far = builder()
            .queue(&_peer)
            .kernel(refused.memory.ok_or(EBADMSG)?)?;
        Ok(Self {
            domain,
            queue,
            far,
            _peer,
            iwarp: true,
        })
    }

    fn builder(&self, permissions: Permissions) -> RegionBuilder<'_> {
        let builder = Region::builder(&self.domain, permissions);
        match self.iwarp {
            true => builder.queue(&self.queue),
            false => builder,
        }
    }

    fn remote(&self) -> Remote {
        self.far.extent().remote()
    }

    /// Writes `part` to the far memory, and returns the first byte that arrives.
    fn push<M: Registered + Unpin>(&self, memory: M, part: Range<u64>) -> Result<(u8, M)> {
        self.far.write(0, &[0])?;
        let done = Mailbox::new()?;
        let post = done.clone();
        let finish = move |outcome, memory| post.post((outcome, memory));
        self.queue
            .write_registered(memory, part, self.remote(), finish)?;
        let (outcome, memory) = done.take()?;
        outcome?;
        // iWARP completes a write before it has arrived.
        expect!(eventually(|| byte_of(&self.far, 0) != Ok(0)));
        Ok((byte_of(&self.far, 0)?, memory))
    }

    /// Reads `byte` from the far memory to `offset`.
    fn pull<M: Registered>(&self, memory: M, offset: u64, byte: u8) -> Result {
        self.far.write(0, &[byte])?;
        let done = Mailbox::new()?;
        let post = done.clone();
        let finish = move |outcome, _| post.post(outcome);
        self.queue
            .read_registered(memory, offset..offset + 1, self.remote(), finish)?;
        done.take()?
    }
}

fn kernel_memory(rig: &Rig, client: &Client) -> Result {
    let mut pages = KVec::new();
    for _ in 0..2 {
        pages.push(Page::alloc_page(GFP_KERNEL | __GFP_ZERO)?, GFP_KERNEL)?;
    }
    let size = 2 * PAGE_SIZE;
    for region in [
        rig.builder(everything()).kernel(Buffer::new(size)?)?,
        rig.builder(everything()).kernel(Buffer::paged(size)?)?,
        rig.builder(everything()).kernel(pages)?,
    ] {
        let (extent, edge) = (region.extent(), PAGE_SIZE as u64);
        expect!(extent.size == size as u64 && extent.ordering == DmaOrdering::Strong);
        region.write(PAGE_SIZE - 1, &[1, 2])?;
        expect!(rig.push(region.clone(), edge..edge + 9)?.0 == 2);
        rig.pull(region.clone(), edge + 1, 3)?;
        let mut bytes = [0; 4];
        region.read(PAGE_SIZE - 2, &mut bytes)?;
        expect!(bytes == [0, 1, 2, 3]);
        expect!(region.read(size - 3, &mut bytes) == Err(ERANGE));
        expect!(rig.pull(region.clone(), extent.size, 4) == Err(ERANGE));
        expect!(client.find::<Region>(region.id()?)?.extent() == extent);
        expect!(Region::with_lkey(client, extent.lkey)
            .map(|found| found.id())
            .eq([region.id()]));

        let heir = rig.builder(Permissions::LOCAL_READ).again(&region)?;
        region.destroy();
        expect!(byte_of(&region, 0) == Err(ENODEV) && rig.pull(region, 0, 5) == Err(ENODEV));
        expect!(rig.pull(heir.clone(), 0, 5) == Err(EACCES));
        expect!(rig.push(heir, edge + 1..edge + 2)?.0 == 3);
    }
    let refused = rig
        .builder(everything())
        .kernel(Buffer::paged(4 << 20)?)
        .err();
    expect!(refused.is_some_and(|refused| refused.error == E2BIG && refused.memory.is_some()));
    Ok(())
}

fn user_memory(rig: &Rig, stranger: &Client) -> Result {
    let memory = UserMapping::new(2 * PAGE_SIZE, false)?;
    let (start, read_only) = (memory.at(1), Permissions::REMOTE_READ);
    memory.store(PAGE_SIZE, 7)?;
    // No queue is supplied: a provider that pins user memory needs none.
    let builder = Region::builder(&rig.domain, everything()).relaxed();
    let region = builder.share(b"cookie", read_only).user(start, PAGE_SIZE)?;
    expect!(region.extent().ordering == DmaOrdering::Relaxed);
    rig.pull(region.clone(), 0, 8)?;
    expect!(memory.load(1) == Ok(8) && byte_of(&region, PAGE_SIZE - 1) == Ok(7));

    rig.domain.forbid_relaxed_ordering();
    let join = |permissions| rig.builder(permissions).relaxed().join(b"cookie");
    expect!(join(everything()).user(start, PAGE_SIZE).err() == Some(EACCES));
    let joiner = join(read_only).user(start, PAGE_SIZE)?;
    expect!(
        joiner.extent().ordering == DmaOrdering::Strong && joiner.write(0, &[1]) == Err(EACCES)
    );
    memory.renew()?;
    expect!(join(read_only).user(start, PAGE_SIZE).err() == Some(EEXIST));
    expect!(rig.push(join(read_only).again(&region)?, 0..1)?.0 == 8);

    let elsewhere = Domain::new(&stranger.devices().last().ok_or(ENODEV)?)?;
    expect!(Region::builder(&elsewhere, read_only).again(&region).err() == Some(EXDEV));
    let foreign = Region::builder(&elsewhere, read_only).user(start, 1)?;
    expect!(rig.push(foreign, 0..1).err() == Some(EINVAL));

    let (outcome, address) = (Mailbox::new()?, start.as_const_ptr().addr());
    let post = outcome.clone();
    spawn(move || {
        let start = kernel::uaccess::UserPtr::from_addr(address);
        post.post(Region::builder(&elsewhere, read_only).user(start, 1).err());
    })?;
    expect!(outcome.take()? == Some(ESRCH));
    Ok(())
}

fn cache(rig: &Rig) -> Result {
    let mut builder = Cache::builder(&rig.domain)
        .max_entries(2)
        .max_bytes(1 << 20);
    if rig.iwarp {
        builder = builder.queue(&rig.queue);
    }
    let cache = builder.covering(true).build()?;
    let (owner, memory) = (
        CacheOwner::new(&cache)?,
        UserMapping::new(PAGE_SIZE, false)?,
    );
    let range = |offset, len| CacheRange::user(memory.at(offset), len);
    memory.store(9, 1)?;
    let rkey = owner.lease(range(0, 100), everything())?.extent().rkey;
    expect!(owner.find(range(0, 100), everything()).err() == Some(ENOENT));
    let (byte, lease) = rig.push(owner.lease(range(9, 1), Permissions::LOCAL_READ)?, 0..1)?;
    expect!(byte == 1 && lease.extent().rkey == rkey && !lease.is_stale());
    rig.pull(owner.find(range(20, 1), everything())?, 0, 2)?;
    expect!(memory.load(20) == Ok(2));

    memory.renew()?;
    memory.store(9, 3)?;
    expect!(lease.is_stale());
    expect!(
        rig.push(owner.lease(range(9, 1), Permissions::LOCAL_READ)?, 0..1)?
            .0
            == 3
    );
    let (byte, lease) = rig.push(lease, 0..1)?;
    expect!(byte == 1 && cache.flush(range(0, PAGE_SIZE)) == Ok(1));

    let mut buffer = Buffer::new(1)?;
    buffer[0] = 4;
    // SAFETY: The buffer is not touched again, and is dropped only after the cache is released.
    let kernel = unsafe { CacheRange::kernel(buffer.as_mut_ptr(), 1) };
    let pushed = owner
        .lease(kernel, Permissions::LOCAL_READ)
        .and_then(|lease| rig.push(lease, 0..1));
    cache.destroy();
    drop(buffer);
    expect!(pushed?.0 == 4 && rig.push(lease, 0..1).err() == Some(ENODEV));
    Ok(())
}

fn pinned_pages() -> i64 {
    // SAFETY: The module is loaded by a process, and nothing else pins its memory at this moment.
    unsafe {
        (*(*current!().as_ptr()).mm)
            .__bindgen_anon_1
            .pinned_vm
            .counter
    }
}

/// The leases go back while the teardown of their owner releases them too.
fn flush_during_teardown(rig: &Rig) -> Result {
    const LEASES: usize = 1000;
    const FLUSHED: usize = 30;
    let cache = Cache::builder(&rig.domain).build()?;
    let memory = UserMapping::new(PAGE_SIZE, false)?;
    let range = |offset| CacheRange::user(memory.at(offset), 1);
    let mut leases = KVVec::new();
    for _ in 0..20 {
        let owner = CacheOwner::new(&cache)?;
        for offset in 0..LEASES {
            leases.push(
                owner.lease(range(offset), Permissions::LOCAL_READ)?,
                GFP_KERNEL,
            )?;
        }
        drop(owner);
        for offset in (LEASES - FLUSHED..LEASES).rev() {
            let pinned = pinned_pages();
            drop(leases.pop());
            expect!(cache.flush(range(offset)) == Ok(1) && pinned_pages() == pinned - 1);
        }
        leases.clear();
    }
    cache.destroy();
    Ok(())
}

/// The write waits behind a send that finds no receive.
fn transfer_holds_owner(rig: &Rig) -> Result {
    let owner = CacheOwner::new(&Cache::builder(&rig.domain).build()?)?;
    let memory = UserMapping::new(PAGE_SIZE, false)?;
    let lease = || owner.lease(CacheRange::user(memory.at(0), 1), Permissions::LOCAL_READ);
    let (spare, done) = (lease()?, Mailbox::new()?);
    let post = done.clone();
    rig.queue.send(Buffer::new(1)?, |_, _| ())?;
    let finish = move |outcome, _| post.post(outcome);
    rig.queue
        .write_registered(lease()?, 0..1, rig.remote(), finish)?;
    drop(owner);
    expect!(!spare.is_stale());
    rig.queue.recv(Buffer::new(1)?, |_, _| ())?;
    expect!(done.take()? == Ok(()) && spare.is_stale() && rig.queue.is_live());
    Ok(())
}

/// A send that finds no receive holds up the write behind it.
fn stuck_transfer(rig: &Rig) -> Result {
    let region = rig
        .builder(Permissions::LOCAL_READ)
        .kernel(Buffer::new(1)?)?;
    rig.builder(Permissions::LOCAL_READ)
        .again(&region)?
        .destroy();
    expect!(rig.queue.is_live());
    let done = Mailbox::new()?;
    let post = done.clone();
    rig.queue.send(Buffer::new(1)?, |_, _| ())?;
    let finish = move |outcome, _| post.post(outcome);
    rig.queue
        .write_registered(region.clone(), 0..1, rig.remote(), finish)?;
    expect!(region.try_destroy() == Err(EBUSY));
    region.destroy();
    expect!(done.take()? == Err(ECANCELED) && !rig.queue.is_live());
    Ok(())
}

struct RegionTest;

impl kernel::Module for RegionTest {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = Client::open(module, c"test_regions_rust", ())?;
        let rig = match module_parameters::siw_ip4.value() {
            0 => Rig::on_rxe(&client)?,
            address => Rig::on_siw(&client, (Ipv4Addr::from(address), PORT).into())?,
        };
        // First, since the other cases leave pages to be unpinned in the background.
        flush_during_teardown(&rig)?;
        kernel_memory(&rig, &client)?;
        user_memory(&rig, &Client::open(module, c"stranger", ())?)?;
        cache(&rig)?;
        if !rig.iwarp {
            transfer_holds_owner(&rig)?;
            stuck_transfer(&rig)?;
        }
        client.close();
        Ok(Self)
    }
}
