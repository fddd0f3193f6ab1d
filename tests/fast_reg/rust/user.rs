// SPDX-License-Identifier: GPL-2.0

//! User memory. The tests in C watch the pins, which both languages share.

use super::*;
use ibal::UserMemory;
use kernel::{
    bindings,
    error::to_result,
    iov::{IovIterDest, IovIterSource},
    uaccess::{UserPtr, UserSlice},
};

/// More than one MR holds.
const BYTES: usize = 5 * 4096 + 17;
/// `PROT_READ | PROT_WRITE`, and `MAP_PRIVATE | MAP_ANONYMOUS`.
const MAPPING: (usize, usize) = (0x3, 0x22);

/// Gives the test's thread a process's memory, which goes with it.
fn user_bytes() -> Result<UserPtr> {
    // SAFETY: A KUnit case runs in a thread of its own.
    to_result(unsafe { bindings::kunit_attach_mm() })?;
    let (rights, flags) = MAPPING;
    // SAFETY: The thread has an address space, and the mapping has no file.
    let start = unsafe { bindings::vm_mmap(core::ptr::null_mut(), 0, 2 * BYTES, rights, flags, 0) };
    ensure!(isize::try_from(start).is_ok());
    Ok(UserPtr::from_addr(start + 100))
}

fn iter_over(bytes: UserPtr, direction: u32) -> Result<bindings::iov_iter> {
    let mut iter = bindings::iov_iter::default();
    // SAFETY: It checks the range, and initialises `iter`.
    to_result(unsafe {
        bindings::import_ubuf(direction as c_int, bytes.as_mut_ptr(), BYTES, &mut iter)
    })?;
    Ok(iter)
}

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
        on_each_device(|rig| {
            let (link, from, into) = (rig.link()?, user_bytes()?, user_bytes()?);
            let sent = pattern(BYTES, 6)?;
            UserSlice::new(from, BYTES).writer().write_slice(&sent)?;
            let mut source = iter_over(from, bindings::ITER_SOURCE)?;
            let mut dest = iter_over(into, bindings::ITER_DEST)?;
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
            UserSlice::new(into, BYTES)
                .reader()
                .read_slice(&mut arrived)?;
            ensure!(*arrived == *sent);
            Ok(())
        })
    }
}
