// SPDX-License-Identifier: GPL-2.0

//! Integrity MRs, on the mock provider, which makes and checks protection information in memory.

use super::*;
use ibal::{Dif, DifField, Failed, Integrity};

const BLOCK: usize = 512;
const BLOCKS: usize = 16;

type Both = (Buffer, Option<Buffer>);

fn checks(first_block: u32) -> Integrity {
    let dif = Dif::default().app_tag(0xab00, 0xff00);
    Integrity::new(BLOCK as u16)
        .memory(dif.ref_tag(first_block, true))
        .check(DifField::Guard)
        .check(DifField::AppTag)
        .check(DifField::RefTag)
}

/// Gives `test` a pool of one integrity MR, on the two devices that have such.
fn on_each_mock(test: impl Fn(&Rig<'_>, &FastRegPool) -> Result) -> Result {
    let capable = rig::Counter::new();
    on_each_device(|rig| {
        let builder = FastRegPool::builder(&rig.domain).min(1).max(1).max_pages(2);
        match builder.integrity(true).build() {
            Err(EOPNOTSUPP) => {
                ensure!(link(rig).err() == Some(EOPNOTSUPP));
                Ok(())
            }
            pool => test(rig, &pool?).map(|()| _ = capable.bump()),
        }
    })?;
    ensure!(capable.get() == 2);
    Ok(())
}

fn link(rig: &Rig<'_>) -> Result<Link> {
    let ours = Queue::builder(&rig.domain).integrity(true).loopback(1)?;
    let peer = ours.clone();
    Ok(Link { ours, peer })
}

fn map(pool: &FastRegPool, memory: Both, access: Access, how: Integrity) -> Result<Mapped<Both>> {
    let mr = pool.get_wait(Demand { count: 1, pages: 0 }, None, None)?;
    Ok(mr.map_integrity(memory.0, memory.1, access, how)?)
}

/// Reads a pattern from the peer, and has the device protect it from block 70 on.
fn protected_pattern(rig: &Rig<'_>, link: &Link, pool: &FastRegPool) -> Result<Both> {
    let (source, remotes) = rig.expose(link, pattern(BLOCKS * BLOCK, 3)?, Access::PeerRead)?;
    let empty = (
        Buffer::paged(BLOCKS * BLOCK)?,
        Some(Buffer::new(BLOCKS * 8)?),
    );
    let sink = map(pool, empty, Access::ReadInto, checks(70))?;
    let from = remotes[0].0;
    let memory = wait(|done| {
        Ok(link
            .ours
            .read_into(sink, from, move |read| done.post(read))?)
    })??;
    finish(source).map(|_| memory)
}

/// Lets the peer read `memory`, and perhaps invalidate its key.
fn serve(
    rig: &Rig<'_>,
    link: &Link,
    mapped: Mapped<Both>,
    peer_invalidates: bool,
) -> Result<Exposed<Both>> {
    let (mut exposed, remotes) = rig.expose_mapped(link, mapped)?;
    ensure!(rig.peer_reads(link, remotes[0])?.len() == BLOCKS * BLOCK);
    let rkey = peer_invalidates.then_some(remotes[0].0.rkey);
    exposed.note(&rig.peer_replies(link, rkey)?)?;
    Ok(exposed)
}

fn failure(exposed: Exposed<Both>) -> Result<Failed<Both>> {
    let outcome = wait(|done| Ok(exposed.finish(move |outcome| done.post(outcome))?))?;
    outcome.err().ok_or(EPROTO)
}

#[kunit_tests(ibal_fast_reg_integrity)]
mod tests {
    use super::*;

    #[test]
    fn protection_is_made_on_the_way_in_and_passes_on_the_way_out() -> Result {
        on_each_mock(|rig, pool| {
            let link = link(rig)?;
            let memory = protected_pattern(rig, &link, pool)?;
            ensure!(*memory.0 == *pattern(BLOCKS * BLOCK, 3)?);
            let tuples = memory.1.as_deref().ok_or(EPROTO)?;
            ensure!(tuples[2..8] == [0xab, 0, 0, 0, 0, 70]);
            ensure!(tuples[BLOCKS * 8 - 1] == 70 + BLOCKS as u8 - 1);
            let mapped = map(pool, memory, Access::PeerRead, checks(70))?;
            finish(serve(rig, &link, mapped, false)?).map(drop)
        })
    }

    #[test]
    fn a_failed_check_is_an_error_after_either_invalidation() -> Result {
        on_each_mock(|rig, pool| {
            let link = link(rig)?;
            let memory = protected_pattern(rig, &link, pool)?;
            let mapped = map(pool, memory, Access::PeerRead, checks(71))?;
            let failed = failure(serve(rig, &link, mapped, false)?)?;
            let found = failed.mismatch.ok_or(EPROTO)?;
            ensure!(failed.error == EILSEQ && found.field == DifField::RefTag);
            ensure!((found.expected, found.actual) == (71, 70));

            let mut memory = failed.memory.ok_or(EPROTO)?;
            memory.0[9 * BLOCK] ^= 1;
            let mapped = map(pool, memory, Access::PeerRead, checks(70))?;
            let failed = failure(serve(rig, &link, mapped, true)?)?;
            let found = failed.mismatch.ok_or(EPROTO)?;
            ensure!(found.field == DifField::Guard && found.offset == 9 * BLOCK as u64);
            ensure!(failed.memory.is_some() && link.ours.is_live());
            Ok(())
        })
    }

    #[test]
    fn a_failure_that_nobody_read_does_not_pass_to_the_next_io() -> Result {
        on_each_mock(|rig, pool| {
            let link = link(rig)?;
            let memory = protected_pattern(rig, &link, pool)?;
            let mapped = map(pool, memory, Access::PeerRead, checks(71))?;
            // The peer has killed the key, so the revocation keeps the MR.
            let memory = serve(rig, &link, mapped, true)?.revoke()?;
            let mapped = map(pool, memory, Access::PeerRead, checks(70))?;
            finish(serve(rig, &link, mapped, false)?).map(drop)
        })
    }

    #[test]
    fn a_plain_queue_refuses_an_integrity_mr() -> Result {
        on_each_mock(|rig, pool| {
            let refused = protected_pattern(rig, &rig.link()?, pool);
            ensure!(refused.err() == Some(EINVAL));
            Ok(())
        })
    }

    #[test]
    fn sizes_must_fit_and_the_wire_counts_its_protection() -> Result {
        on_each_mock(|rig, pool| {
            let size = |pool, data, tuples: Option<usize>, how| {
                let memory = (Buffer::paged(data)?, tuples.map(Buffer::new).transpose()?);
                map(pool, memory, Access::PeerRead, how).map(|mapped| mapped.size())
            };
            let on_wire = |block| Integrity::new(block).wire(Dif::default());
            ensure!(size(pool, 1024, None, on_wire(512)) == Ok(1040));
            ensure!(size(pool, 1024, Some(16), checks(0)) == Ok(1024));
            ensure!(size(pool, 1024, Some(8), checks(0)) == Err(EINVAL));
            ensure!(size(pool, 1024, None, checks(0)) == Err(EINVAL));
            ensure!(size(pool, 1024, Some(16), on_wire(512)) == Err(EINVAL));
            ensure!(size(pool, 1000, None, on_wire(512)) == Err(EINVAL));
            ensure!(size(pool, 1024, None, on_wire(0)) == Err(EINVAL));
            ensure!(size(pool, 1024, None, Integrity::new(512)) == Err(EINVAL));
            ensure!(size(pool, 3 * 4096, None, on_wire(512)) == Err(E2BIG));
            ensure!(size(&rig.pool, 1024, None, on_wire(512)) == Err(EINVAL));
            let plain = pool.get(0)?.map(Buffer::new(8)?, Access::PeerRead);
            ensure!(plain.err().map(|refused| refused.error) == Some(EINVAL));
            Ok(())
        })
    }
}
