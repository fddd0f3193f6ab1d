// SPDX-License-Identifier: GPL-2.0

//! User memory. The tests in C watch the pins, which both languages share.

use super::{user_mapping::UserMapping, *};
use ibal::UserMemory;
use kernel::{
    bindings,
    error::to_result,
    iov::{IovIterDest, IovIterSource},
    uaccess::UserSlice,
};

/// More than one MR holds.
const BYTES: usize = 5 * 4096 + 17;

fn map(rig: &Rig<'_>, memory: UserMemory<'_>, access: Access) -> Result<Mapped<()>> {
    let demand = rig.pool.demand_user(memory, access)?;
    ensure!(demand == Demand { count: 2, pages: 4 });
    // A bounce buffer can part the first and the last page from the others.
    let mrs = rig
        .pool
        .get_wait(Demand { count: 3, ..demand }, None, None)?;
    mrs.map_user(memory, access)
}

#[kunit_tests(ibal_fast_reg_user)]
mod tests {
    use super::*;

    #[test]
    fn bytes_go_from_one_user_buffer_to_another() -> Result {
        // SAFETY: A KUnit case runs in a thread of its own.
        to_result(unsafe { bindings::kunit_attach_mm() })?;
        on_each_device(|rig| {
            let (link, memory) = (rig.link()?, UserMapping::new(16 * 4096, false)?);
            let (from, into) = (100, 8 * 4096 + 100);
            let sent = pattern(BYTES, 6)?;
            UserSlice::new(memory.at(from), BYTES)
                .writer()
                .write_slice(&sent)?;
            let mut source = memory.iter(from, BYTES, bindings::ITER_SOURCE)?;
            let mut dest = memory.iter(into, BYTES, bindings::ITER_DEST)?;
            // SAFETY: The iterators are valid, have these directions, and are not used otherwise.
            let (source, dest) = unsafe {
                (
                    IovIterSource::from_raw(&mut source),
                    IovIterDest::from_raw(&mut dest),
                )
            };
            let (source, dest) = (source.try_into()?, dest.try_into()?);
            ensure!(map(rig, source, Access::PeerWrite).err() == Some(EINVAL));

            // One MR covers all of a contiguous buffer.
            let roomy = FastRegPool::builder(&rig.domain).min(1).build()?;
            let relay = roomy
                .get(0)?
                .map(Buffer::new(BYTES)?, Access::PeerReadWrite)?;
            let (relay, remotes) = rig.expose_mapped(&link, relay)?;
            let remote = remotes[0].0;
            let mapped = map(rig, source, Access::WriteFrom)?;
            wait(|done| {
                Ok(link
                    .peer
                    .write_from(mapped, remote, move |end| done.post(end))?)
            })??;
            let mapped = map(rig, dest, Access::ReadInto)?;
            wait(|done| {
                Ok(link
                    .peer
                    .read_into(mapped, remote, move |end| done.post(end))?)
            })??;
            finish(relay)?;

            let mut arrived = Buffer::new(BYTES)?;
            UserSlice::new(memory.at(into), BYTES)
                .reader()
                .read_slice(&mut arrived)?;
            ensure!(*arrived == *sent);
            Ok(())
        })
    }
}
