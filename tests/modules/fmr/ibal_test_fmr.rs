// SPDX-License-Identifier: GPL-2.0

//! Checks FMRs on siw as it loads, if there is such a link. Then it keeps a pool on the device
//! under test, for `fmr.sh` to look at.

#[path = "../common/rig.rs"]
mod rig;

use kernel::page::PAGE_SIZE;
use rig::*;

test_module!(
    "ibal_test_fmr",
    "Test ULP for ibal's FMRs",
    (FmrLease, Client) = start()
);

fn holds(pages: &FmrPages, byte: u8) -> bool {
    let mut first = [0];
    pages.read(0, &mut first).is_ok() && first == [byte]
}

fn check_iwarp(rig: &Rig) -> Result {
    let Link { ours, peer } = rig.link(Queue::builder(&rig.domain), &Domain::new(&rig.device)?)?;
    let fmr = || Fmr::builder(&rig.domain).local_write().remote_write();
    ensure!(fmr().build().err() == Some(EOPNOTSUPP));
    ensure!(FmrPool::builder(fmr()).build().err() == Some(EOPNOTSUPP));

    let prompt = FmrPool::builder(fmr().queue(&ours)).min(1).build()?;
    let own = FmrPages::new(1, PAGE_SIZE as u32)?;
    let lease = wait(|done| prompt.map_async(&own, 0, |lease| done.keep(lease)))??;
    peer.write(buffer_of(&[3])?, lease.remote(), |_, _| ())?;
    ensure!(eventually(|| holds(&own, 3)));
    let (done, released) = Pending::new()?;
    lease.release_async(|outcome| done.keep(outcome));
    released.wait(limit())??;

    let pool = FmrPool::builder(fmr().queue(&ours)).min(1);
    let pool = pool.max_age_msecs(NEVER_MS).build()?;
    let pages = FmrPages::new(2, PAGE_SIZE as u32)?;
    let remote = pool.map(&pages, 1 << 40)?.remote();
    peer.write(buffer_of(&[1])?, remote, |_, _| ())?;
    ensure!(eventually(|| holds(&pages, 1)));
    pool.flush()?;
    ensure!(ours.is_live());
    peer.write(buffer_of(&[2])?, remote, |_, _| ())?;
    ensure!(eventually(|| !ours.is_live()) && holds(&pages, 1));
    Ok(())
}

fn start() -> Result<(FmrLease, Client)> {
    on_devices(&[env().siw_device()], &check_iwarp)?;

    let rig = Rig::open(c"test_fmr", env().device())?;
    let pool = FmrPool::builder(Fmr::builder(&rig.domain))
        .min(2)
        .cache(true);
    let pool = pool.max_age_msecs(NEVER_MS).build()?;
    let pages = FmrPages::new(1, PAGE_SIZE as u32)?;
    for index in 0..5 {
        pool.map(&pages, index << 32)?;
    }
    Ok((pool.map(&pages, 0)?, rig.client))
}
