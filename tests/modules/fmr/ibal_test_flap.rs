// SPDX-License-Identifier: GPL-2.0

//! Registers in every way as it loads, and again as it unloads. `fmr-flap.sh` flaps the link between.

#[path = "../common/rig.rs"]
mod rig;

use kernel::page::PAGE_SIZE;
use rig::*;

test_module!(
    "ibal_test_flap",
    "Test ULP for registering across a link flap",
    Users = Users::new()
);

const FILL: u8 = 0x5a;
const READABLE: Permissions = Permissions::REMOTE_READ;

/// Each has a domain, and so a QP, to itself: the first to use a dead one replaces it.
struct Users {
    fresh: (Fmr, Domain),
    mapped: (Fmr, Remote, Domain),
    regions: (Region, Domain),
    cache: (CacheOwner, Domain),
    pages: FmrPages,
    _rig: Rig,
    cached: Buffer,
}

fn works(domain: &Domain, remote: Remote) -> Result<bool> {
    let peer = Queue::builder(domain).loopback(PORT)?;
    Ok(rdma_read(&peer, remote, 1).is_ok_and(|bytes| bytes[0] == FILL))
}

fn region(domain: &Domain) -> Result<Region> {
    Ok(Region::builder(domain, READABLE).kernel(filled(PAGE_SIZE, FILL)?)?)
}

impl Users {
    fn new() -> Result<Self> {
        let rig = Rig::open(c"test_flap", c"rxe_flap")?;
        let domain = || Domain::new(&rig.device);
        let (fresh, mapped, regions, cache) = (domain()?, domain()?, domain()?, domain()?);
        let pages = FmrPages::new(1, PAGE_SIZE as u32)?;
        pages.write(0, &[FILL])?;
        let fmr = Fmr::builder(&mapped).remote_read().build()?;
        let remote = fmr.map(&pages, 0)?.remote();
        let users = Self {
            fresh: (Fmr::builder(&fresh).remote_read().build()?, fresh),
            mapped: (fmr, remote, mapped),
            regions: (region(&regions)?, regions),
            cache: (CacheOwner::new(&Cache::builder(&cache).build()?)?, cache),
            cached: filled(2 * PAGE_SIZE, FILL)?,
            pages,
            _rig: rig,
        };
        users.lease(0)?;
        Ok(users)
    }

    fn lease(&self, page: usize) -> Result {
        let start = self.cached[page * PAGE_SIZE..].as_ptr().cast_mut();
        // SAFETY: The key only reads `cached`, which is freed after the client is closed.
        let range = unsafe { CacheRange::kernel(start, PAGE_SIZE) };
        let lease = self.cache.0.lease(range, READABLE)?;
        ensure!(works(&self.cache.1, lease.extent().remote())?);
        Ok(())
    }

    fn map(&self) -> Result {
        let (fmr, domain) = &self.fresh;
        ensure!(works(domain, fmr.map(&self.pages, 0)?.remote())?);
        Ok(())
    }

    fn unmap(&self) -> Result {
        let (fmr, remote, domain) = &self.mapped;
        ensure!(works(domain, *remote)?);
        fmr.unmap()?;
        ensure!(!works(domain, *remote)?);
        Ok(())
    }

    fn register(&self) -> Result {
        let (domain, made) = (&self.regions.1, region(&self.regions.1)?);
        ensure!(works(domain, made.extent().remote())?);
        Ok(())
    }
}

impl Drop for Users {
    fn drop(&mut self) {
        pr_info!("map: {:?}\n", self.map());
        pr_info!("unmap: {:?}\n", self.unmap());
        pr_info!("region: {:?}\n", self.register());
        pr_info!("lease: {:?}\n", self.lease(1));
    }
}
