// SPDX-License-Identifier: GPL-2.0

//! Reads and writes of scattered memory, storage, and chains.

use crate::{rig::*, *};
use kernel::page::PAGE_SIZE;

const MIB: usize = 1 << 20;

fn random_bytes(len: usize, random: &mut Random) -> Result<Buffer> {
    let mut bytes = Buffer::paged(len)?;
    // A prime, so that no two pages are alike.
    let period: [u8; 251] = core::array::from_fn(|_| random.below(256) as u8);
    for chunk in bytes.chunks_mut(period.len()) {
        chunk.copy_from_slice(&period[..chunk.len()]);
    }
    Ok(bytes)
}

fn link(rig: &Rig, transfers: u32, max_len: usize) -> Result<Link> {
    rig.link(
        rig.queue().send_depth(6).transfers(transfers, max_len),
        &rig.domain,
    )
}

/// The mock's doorbells, completions and MRs so far.
fn mock_counts() -> Result<[u32; 3]> {
    let mut counts = [0; 3];
    let read = |read: extern "C" fn(&mut [u32; 3])| read(&mut counts);
    // SAFETY: `mock.h` declares the function with this type.
    unsafe { with_mock(c"ibal_mock_counts", read) }.ok_or(ENODEV)?;
    Ok(counts)
}

/// Reads the peer's `len` bytes to `offset` of some storage, and writes other bytes back from it.
fn round_trip(
    rig: &Rig,
    link: &Link,
    (offset, len): (usize, usize),
    random: &mut Random,
) -> Result {
    let (theirs, ours) = (random_bytes(len, random)?, random_bytes(len, random)?);
    let (exposed, remote) = expose(rig, &link.peer, storage_of(&theirs)?)?;
    let disk = Storage::new(offset + len + 1)?;
    let slice = post(
        &link.ours,
        wr::read(disk.slice(offset..offset + len)?, remote),
    )?;
    let all = bytes_of(&disk)?;
    ensure!(all[offset..][..len] == *theirs);
    ensure!(all[..offset].iter().all(|&byte| byte == 0) && all[offset + len] == 0);

    // On iWARP, only a later read or message shows that a write has been placed.
    slice.write(0, &ours)?;
    let arrival = receive(&link.peer, 1)?;
    post(
        &link.ours,
        (wr::write(slice, remote), wr::send(Buffer::new(1)?)),
    )?;
    arrival.wait(limit())??;
    ensure!(*bytes_of(&finish(exposed)?)? == *ours);
    Ok(())
}

#[kunit_tests(ibal_transfers)]
mod tests {
    use super::*;

    #[test]
    fn slices_of_any_offset_and_length_move_exactly_their_bytes() -> Result {
        on_all_devices(|rig| {
            let (link, mut random) = (link(rig, 1, MIB)?, Random(19));
            let page = PAGE_SIZE;
            for shape in [(0, 1), (0, page), (page - 1, 2), (1, page), (page - 1, MIB)] {
                round_trip(rig, &link, shape, &mut random)?;
            }
            for _ in 0..3 {
                let shape = (random.below(2 * page), 1 + random.below(160 << 10));
                round_trip(rig, &link, shape, &mut random)?;
            }
            Ok(())
        })
    }

    #[test]
    fn a_paged_buffer_needs_no_mr_of_the_ulps() -> Result {
        on_all_devices(|rig| {
            let (Link { ours, peer }, len) = (link(rig, 1, 3 * PAGE_SIZE)?, 3 * PAGE_SIZE);
            let (_exposed, remote) = expose(rig, &peer, Storage::new(len)?)?;
            let data = post(&ours, wr::write(random_bytes(len, &mut Random(1))?, remote))?;
            ensure!(*post(&ours, wr::read(Buffer::paged(len)?, remote))? == *data);
            Ok(())
        })
    }

    #[test]
    fn siw_has_copied_what_a_chain_gives_back() -> Result {
        let (rig, len) = (Rig::open(c"test", env().siw_device())?, 4 * PAGE_SIZE);
        let cq = Cq::new(&rig.device, 64, Poll::Direct)?;
        let link = rig.link(rig.queue().cq(&cq).transfers(1, len), &rig.domain)?;
        let (exposed, remote) = expose(&rig, &link.peer, Storage::new(len)?)?;
        let (arrival, mut data) = (receive(&link.peer, 1)?, Buffer::paged(len)?);
        data.fill(1);
        let (chain, ended) = (
            (wr::write(data, remote), wr::send(Buffer::new(1)?)),
            Mailbox::new()?,
        );
        let post = ended.sender();
        link.ours.post(chain, move |result, (mut data, _)| {
            data.fill(2);
            post(result);
        })?;
        let mut completions = 0;
        assert!(eventually(|| {
            completions += cq.poll(8).unwrap_or(0);
            ended.count() != 0
        }));
        // Loopback TCP seldom holds data for long. siw copies it for a request that completes.
        assert_eq!((ended.take()?, completions), (Ok(()), 2));
        arrival.wait(limit())??;
        assert!(bytes_of(&finish(exposed)?)?.iter().all(|&byte| byte == 1));
        Ok(())
    }

    #[test]
    fn a_write_and_its_reply_take_one_doorbell_one_completion_and_no_mr() -> Result {
        on_devices(&[MOCK_BOUNCE, MOCK_IOMMU], &|rig| {
            let [.., no_mrs] = mock_counts()?;
            let (queue, data) = (
                link(rig, 1, 8 * PAGE_SIZE)?.ours,
                Storage::new(8 * PAGE_SIZE)?,
            );
            ensure!(mock_counts()?[2] <= no_mrs);
            let (_exposed, remote) = expose(rig, &queue, Storage::new(data.len())?)?;
            let (arrival, [doorbells, completions, _]) = (receive(&queue, 8)?, mock_counts()?);
            post(&queue, (wr::write(data, remote), wr::send(Buffer::new(8)?)))?;
            arrival.wait(limit())??;
            // The second completion is the receive's.
            ensure!(mock_counts()?[..2] == [doorbells + 1, completions + 2]);
            Ok(())
        })
    }

    #[test]
    fn a_request_after_a_read_sees_its_bytes() -> Result {
        on_rxe_and_siw(|rig| {
            let (Link { ours, peer }, len) = (link(rig, 1, 16 * PAGE_SIZE)?, 16 * PAGE_SIZE);
            let theirs = random_bytes(len, &mut Random(2))?;
            let (_exposed, remote) = expose(rig, &peer, storage_of(&theirs)?)?;
            let (disk, arrival) = (Storage::new(len)?, receive(&peer, 8)?);
            let last = disk.slice(len - 8..len)?;
            post(&ours, (wr::read(disk, remote), wr::send(last)))?;
            ensure!(*arrival.wait(limit())?? == theirs[len - 8..]);
            Ok(())
        })
    }

    #[test]
    fn reads_chain_behind_each_other() -> Result {
        on_rxe_and_siw(|rig| {
            let Link { ours, peer } = link(rig, 2, 8)?;
            let (_exposed, remote) = expose(rig, &peer, storage_of(b"contents")?)?;
            let read = |len| Buffer::new(len).map(|sink| wr::read(sink, remote));
            let (first, second) = post(&ours, (read(3)?, read(8)?))?;
            ensure!(*first == *b"con" && *second == *b"contents");
            Ok(())
        })
    }

    /// Not on rxe, where a QP that refuses its own request may flush it before it sees the NAK.
    /// With no receive for it, the send is repeated, while the next read is outstanding.
    #[test]
    fn a_request_after_a_read_can_be_resent() -> Result {
        let rig = Rig::new()?;
        let queue = rig.queue().send_depth(4).loopback(PORT)?;
        let region = Region::builder(&rig.domain, Permissions::REMOTE_READ);
        let region = region.kernel(buffer_of(b"resent")?)?;
        let (from, results) = (region.extent().remote(), Mailbox::new()?);
        for _ in 0..2 {
            let chain = (wr::read(Buffer::new(6)?, from), wr::send(Buffer::new(1)?));
            let post = results.sender();
            queue.post(chain, move |result, (read, _)| post(result.map(|()| read)))?;
        }
        let other = rig.loopback()?;
        for _ in 0..2 {
            // This gives the first queue its turns.
            assert!((0..20).all(|_| carries(&other, &other, b"turn") == Ok(true)));
            queue.recv(Buffer::new(1)?, |_, _| ())?;
            assert_eq!(&*results.take()??, b"resent");
        }
        Ok(())
    }

    #[test]
    fn a_chain_reports_the_request_that_failed() -> Result {
        on_devices(&[MOCK_BOUNCE, MOCK_IOMMU], &|rig| {
            let (queue, data) = (
                link(rig, 1, 2 * PAGE_SIZE)?.ours,
                Storage::new(2 * PAGE_SIZE)?,
            );
            let arrival = receive(&queue, 8)?;
            let (result, (data, reply)) = run(
                &queue,
                (wr::write(data, BAD_KEY), wr::send(buffer_of(b"ok")?)),
            )?;
            ensure!(result == Err(EACCES) && data.len() == 2 * PAGE_SIZE && *reply == *b"ok");
            ensure!(queue.end_reason() == Some(EndReason::WorkRequest(EACCES)));
            ensure!(arrival.wait(limit())?.is_err());
            Ok(())
        })
    }

    #[test]
    fn storage_outlives_a_failed_read_and_its_domain() -> Result {
        on_all_devices(|rig| {
            let (link, bytes) = (
                link(rig, 1, 2 * PAGE_SIZE)?,
                random_bytes(3 * PAGE_SIZE, &mut Random(3))?,
            );
            let disk = storage_of(&bytes)?;
            let (result, _) = run(&link.ours, wr::read(disk.slice(1..2 * PAGE_SIZE)?, BAD_KEY))?;
            rig.domain.destroy();
            ensure!(result.is_err() && *bytes_of(&disk)? == *bytes);
            Ok(())
        })
    }

    /// Nothing completes on a polled CQ until the test says so.
    #[test]
    fn transfers_are_bounded_and_come_back() -> Result {
        on_device_and_mocks(|rig| {
            let (len, builder) = (
                2 * PAGE_SIZE,
                rig.queue().send_depth(1).transfers(2, 2 * PAGE_SIZE),
            );
            let cq = Cq::new(&rig.device, builder.cq_entries()?, Poll::Direct)?;
            let (queue, peer) = (builder.cq(&cq).loopback(PORT)?, link(rig, 1, 1)?.peer);
            let ((_exposed, remote), ends) =
                (expose(rig, &peer, Storage::new(len)?)?, Mailbox::new()?);
            let disk = Storage::new(len + 1)?;
            let write = |len| Ok::<_, Error>(wr::write(disk.slice(0..len)?, remote));
            for _ in 0..2 {
                ensure!(refusal(&queue, write(len + 1)?) == Some(E2BIG));
                for len in [len, len, 1] {
                    let end = ends.sender();
                    queue.post(write(len)?, move |result, _| end(result))?;
                }
                ensure!(refusal(&queue, write(len)?) == Some(EAGAIN));
                ensure!(refusal(&queue, write(1)?) == Some(EAGAIN));
                ensure!(eventually(|| cq.poll(8).is_err() || ends.count() == 3));
                (0..3).try_for_each(|_| ends.take()?)?;
            }
            Ok(())
        })
    }

    #[test]
    fn a_queue_without_transfers_refuses_what_needs_one() -> Result {
        on_all_devices(|rig| {
            let Link { ours, peer } = rig.link(rig.queue(), &rig.domain)?;
            let scattered = || Storage::new(2 * PAGE_SIZE);
            let for_read = if rig.is_siw() { EOPNOTSUPP } else { EINVAL };
            ensure!(refusal(&ours, wr::write(scattered()?, BAD_KEY)) == Some(EINVAL));
            ensure!(refusal(&ours, wr::read(scattered()?, BAD_KEY)) == Some(for_read));
            let send = || Buffer::new(8).map(wr::send);
            ensure!(refusal(&ours, (send()?, (send()?, send()?))) == Some(ENOSPC));
            ensure!(carries(&ours, &peer, b"still fine")?);
            Ok(())
        })
    }

    #[test]
    fn a_refused_chain_leaves_its_mrs_ready_for_another() -> Result {
        on_all_devices(|rig| {
            let Link { ours, peer } = link(rig, 1, PAGE_SIZE)?;
            let pool = FastRegPool::builder(&rig.domain).min(1).max(1).build()?;
            let mapped = pool.map_wait(Storage::new(8)?, Access::PeerWrite, None, limit())?;
            let (_exposed, remote) = expose(rig, &peer, storage_of(b"contents")?)?;
            let too_long = wr::write(Storage::new(2 * PAGE_SIZE)?, remote);
            let chain = (
                (wr::expose(mapped), wr::read(Buffer::new(8)?, remote)),
                too_long,
            );
            let refused = ours.post(chain, |_, _| ()).err().ok_or(EIO)?;
            ensure!(refused.error == E2BIG);
            let ((mapped, sink), _) = refused.memory;
            let (exposed, sink) = post(&ours, (wr::expose(mapped), wr::read(sink, remote)))?;
            ensure!(*sink == *b"contents");
            finish(exposed?).map(drop)
        })
    }

    #[test]
    fn bad_sizes_are_refused() -> Result {
        let rig = Rig::new()?;
        for (count, len) in [(0, 1), (1, 0), (1, usize::MAX), (u32::MAX, MIB)] {
            assert_eq!(
                rig.queue().transfers(count, len).loopback(PORT).err(),
                Some(EINVAL)
            );
        }
        assert_eq!(Storage::new(0).err(), Some(EINVAL));
        assert_eq!(Storage::new(usize::MAX).err(), Some(ENOMEM));
        let slice = Storage::new(PAGE_SIZE)?.slice(8..16)?;
        for (start, end) in [(0, 9), (9, 9), (2, 1), (usize::MAX, usize::MAX)] {
            assert_eq!(slice.slice(start..end).err(), Some(ERANGE));
        }
        assert!(slice.slice(8..8)?.is_empty());
        assert_eq!(slice.read(1, &mut [0; 8]), Err(ERANGE));
        assert_eq!(slice.write(usize::MAX, &[0; 2]), Err(ERANGE));
        Ok(())
    }
}
