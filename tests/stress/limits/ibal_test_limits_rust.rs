// SPDX-License-Identifier: GPL-2.0

//! Sizes that a caller in Rust can give, and that must be refused. It loads only if all are, and
//! is for a machine with less than 512 MiB.

#[path = "../../modules/common/rig.rs"]
mod rig;

use kernel::{page::PAGE_SIZE, uaccess::UserPtr};
use rig::*;

// It keeps the rig, for the script to see that nothing else is in the tree.
test_module!(
    "ibal_test_limits_rust",
    "Absurd sizes, for ibal's tests",
    Rig = run()
);

const PAGE: u32 = PAGE_SIZE as u32;

/// Tries each `errno: call;`, logs the wrong answers, and fails if there are any.
macro_rules! refused {
    ($($errno:ident: $call:expr;)*) => {{
        let mut verdict = Ok(());
        $(
            let answer = $call.err().map(Error::from);
            if answer != Some($errno) {
                pr_err!("limits: {} gives {:?}\n", stringify!($call), answer);
                verdict = Err(EBADMSG);
            }
        )*
        verdict
    }};
}

fn memory() -> Result {
    let pages = FmrPages::new(1, PAGE)?;
    refused! {
        E2BIG: Buffer::new(usize::MAX);
        E2BIG: Buffer::new(Buffer::MAX_CONTIGUOUS + 1);
        E2BIG: Buffer::paged(usize::MAX);
        ENOMEM: Buffer::paged(Buffer::MAX_PAGED);
        EMSGSIZE: Buffer::new(1)?.set_len(usize::MAX);
        E2BIG: FmrPages::new(usize::MAX, PAGE);
        E2BIG: FmrPages::new(1 << 44, 1 << 20);
        EINVAL: FmrPages::new(1, 1 << 31);
        ENOMEM: FmrPages::new(1024, 1 << 20);
        ERANGE: pages.read(usize::MAX, &mut [0; 2]);
        ERANGE: pages.write(usize::MAX, &[0; 2]);
    }
}

fn queues(device: &Device, domain: &Domain) -> Result {
    let cq = Cq::new(device, 256, Poll::Workqueue)?;
    let queue = || Queue::builder(domain);
    refused! {
        EINVAL: Cq::new(device, u32::MAX, Poll::Workqueue);
        EINVAL: queue().send_depth(u32::MAX).loopback(1);
        EINVAL: queue().recv_depth(u32::MAX).datagram(1, 0);
        EINVAL: queue().send_depth(1 << 20).recv_depth(1 << 20).loopback(1);
        ENOSPC: queue().cq(&cq).send_depth(1 << 20).recv_depth(1 << 20).loopback(1);
    }
}

fn mads(client: &Client, device: &Device, domain: &Domain) -> Result {
    let pool = || MadPool::builder(client);
    let key = PoolKey::new(&pool().max(u32::MAX).build()?, domain)?;
    let endpoint = || MadEndpoint::builder(&key, 1, 0);
    let agent = || MadAgent::builder(device, 1, &key, 0x32).oui(1);
    refused! {
        EINVAL: pool().min(u32::MAX).build();
        ENOMEM: pool().min(1 << 24).build();
        ENOMEM: pool().max(1 << 24).grow(u32::MAX).build();
        EMSGSIZE: key.get()?.resize(usize::MAX);
        EINVAL: endpoint().send_depth(u32::MAX).open(|_, _| ());
        EINVAL: endpoint().recv_depth(u32::MAX).open(|_, _| ());
        EINVAL: agent().max_sends(u32::MAX).build();
        EINVAL: agent().max_transfers(u32::MAX).build();
        EINVAL: agent().max_size(usize::MAX).build();
        ENOMEM: agent().max_transfers(1024).max_size(Mad::MAX_SIZE).build();
    }
}

fn fast_reg(domain: &Domain) -> Result {
    let builder = || FastRegPool::builder(domain);
    let pool = builder().min(1).max(u32::MAX).build()?;
    let many = |count| Demand { count, pages: 1 };
    let options = MapOptions::from(Access::PeerRead);
    refused! {
        EINVAL: builder().min(u32::MAX).build();
        EINVAL: builder().page_size(1 << 31).build();
        ENOMEM: builder().min(40_000).max_pages(u32::MAX).build();
        EINVAL: pool.reserve(u32::MAX);
        ENOMEM: pool.reserve(1 << 23);
        E2BIG: pool.get(u32::MAX);
        EINVAL: pool.get_many(many(u32::MAX));
        EINVAL: pool.get_many(many(1 << 23));
        EINVAL: pool.get_wait(many(1 << 23), None, None);
        EINVAL: MrWaiter::new(&pool, |_| ())?.get(many(1 << 23));
        EINVAL: pool.get(1)?.map(Buffer::new(1)?, options.size(usize::MAX));
        EINVAL: pool.map_wait(Buffer::new(1)?, options.offset(usize::MAX), None, None);
    }
}

fn lasting(domain: &Domain) -> Result {
    let fmr = || Fmr::builder(domain);
    let pool = || FmrPool::builder(fmr());
    let owner = CacheOwner::new(&Cache::builder(domain).max_bytes(usize::MAX).build()?)?;
    let (start, rights) = (UserPtr::from_addr(PAGE_SIZE), Permissions::LOCAL_WRITE);
    let region = Region::builder(domain, rights).kernel(Buffer::new(1)?)?;
    refused! {
        EINVAL: fmr().max_pages(u32::MAX).build();
        EINVAL: fmr().max_maps(u32::MAX).build();
        EINVAL: pool().size(u32::MAX).build();
        EINVAL: pool().min(u32::MAX).build();
        ENOMEM: pool().size(1 << 16).min(1 << 16).build();
        EINVAL: Cache::builder(domain).max_entries(u32::MAX).build();
        ENOMEM: Cache::builder(domain).max_entries(1 << 20).build();
        E2BIG: owner.lease(CacheRange::user(start, 1 << 40), rights);
        EOVERFLOW: owner.lease(CacheRange::user(start, usize::MAX), rights);
        E2BIG: Region::builder(domain, rights).user(start, 1 << 40);
        EOVERFLOW: Region::builder(domain, rights).user(start, usize::MAX);
        ERANGE: region.read(usize::MAX, &mut [0; 2]);
        ERANGE: region.write(usize::MAX, &[0; 2]);
    }
}

fn run() -> Result<Rig> {
    let rig = Rig::open(c"test_limits", env().device())?;
    memory()
        .and(queues(&rig.device, &rig.domain))
        .and(mads(&rig.client, &rig.device, &rig.domain))
        .and(fast_reg(&rig.domain))
        .and(lasting(&rig.domain))
        .map(|()| rig)
}
