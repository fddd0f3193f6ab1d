// SPDX-License-Identifier: GPL-2.0

//! Message pools, and sends and receives of several parts, with inline and immediate data.

use crate::{rig::*, *};

fn pool(rig: &Rig, size: usize, count: u32) -> Result<MessagePool> {
    MessagePool::builder(&rig.domain, size)
        .min(count)
        .max(count)
        .build()
}

/// A queue that takes three parts each way.
fn link(rig: &Rig, max_inline: u32) -> Result<Link> {
    let ours = rig.queue().send_depth(8).send_sges(3).recv_sges(3);
    rig.link(ours.max_inline(max_inline), &rig.domain)
}

#[kunit_tests(ibal_messages)]
mod tests {
    use super::*;

    /// Behind a bounce buffer, a missing sync would deliver an earlier round's bytes.
    #[test]
    fn two_messages_carry_one_round_after_another() -> Result {
        on_all_devices(|rig| {
            let (Link { ours, peer }, pool) =
                (rig.link(rig.queue(), &rig.domain)?, pool(rig, 300, 2)?);
            for (fill, len) in [(1, 300), (2, 7), (3, 0), (4, 299)] {
                let (bytes, arrival) = (&[fill; 300][..len], expect(&peer, pool.get()?)?);
                ensure!(*post(&ours, wr::send(message_of(&pool, bytes)?))? == *bytes);
                let (received, inbox) = arrival.wait(limit())?;
                ensure!(received?.immediate().is_none() && *inbox == *bytes);
            }
            Ok(())
        })
    }

    #[test]
    fn a_message_shows_nothing_of_its_last_holder() -> Result {
        let rig = Rig::new()?;
        let pool = pool(&rig, 8, 1)?;
        drop(message_of(&pool, b"a secret")?);
        let mut message = pool.get()?;
        assert_eq!((message.len(), message.capacity()), (0, 8));
        message.extend_from_slice(b"ab")?;
        assert_eq!(message.extend_from_slice(&[1; 7]), Err(EMSGSIZE));
        message.set_len(1)?;
        message.set_len(8)?;
        assert_eq!(&*message, b"a\0\0\0\0\0\0\0");
        assert_eq!(message.set_len(usize::MAX), Err(EMSGSIZE));
        Ok(())
    }

    #[test]
    fn a_pool_grows_in_a_softirq_up_to_its_limit() -> Result {
        let rig = Rig::new()?;
        let pool = MessagePool::builder(&rig.domain, 64).max(2).build()?;
        let cq = Cq::new(&rig.device, 4, Poll::Softirq)?;
        let (queue, in_softirq) = (rig.queue().cq(&cq).loopback(PORT)?, pool.clone());
        let (done, got) = Pending::new()?;
        queue.recv(Buffer::new(8)?, move |_, _| done.keep(in_softirq.get()))?;
        queue.send(Buffer::new(8)?, |_, _| ())?;
        let (first, _second) = (got.wait(limit())??, pool.get_wait(limit())?);
        assert_eq!(pool.get().err(), Some(EAGAIN));
        assert_eq!(
            pool.get_wait(Some(Delta::from_millis(1))).err(),
            Some(ETIMEDOUT)
        );
        let waiter = spawn(move || pool.get_wait(limit()).map(drop))?;
        drop(first);
        waiter.take()?
    }

    #[test]
    fn a_pool_lives_until_its_last_message_is_back() -> Result {
        on_device_and_mocks(|rig| {
            let (queue, pool) = (rig.loopback()?, pool(rig, 8, 1)?);
            let (released, message) = (release_of(&pool)?, message_of(&pool, b"last")?);
            drop(pool);
            let arrival = receive(&queue, 8)?;
            let message = post(&queue, wr::send(message))?;
            ensure!(*arrival.wait(limit())?? == *b"last" && released.count() == 0);
            drop(message);
            released.take()
        })
    }

    #[test]
    fn messages_outlive_their_domain() -> Result {
        on_device_and_mocks(|rig| {
            let (queue, pool) = (rig.loopback()?, pool(rig, 8, 2)?);
            let (arrival, mut held) = (expect(&queue, pool.get()?)?, message_of(&pool, b"held")?);
            rig.domain.destroy();
            ensure!(arrival.wait(limit())?.0.err() == Some(ECANCELED));
            ensure!(pool.get().err() == Some(ENODEV));
            held.extend_from_slice(b"!")?;
            let refused = queue.post(wr::send(held), |_, _| ()).err().ok_or(EIO)?;
            ensure!(refused.error == ENODEV && *refused.memory == *b"held!");
            Ok(())
        })
    }

    #[test]
    fn a_pool_that_is_dropped_during_its_domains_teardown_outlasts_the_queues() -> Result {
        let rig = Rig::new()?;
        let (pool, queue) = (pool(&rig, 8, 1)?, rig.loopback()?);
        let (message, released) = (pool.get()?, release_of(&pool)?);
        let ((done, early), seen) = (Pending::new()?, released.clone());
        queue.recv(message, move |_, _message| {
            drop(pool);
            // Time for a teardown of the pool that does not wait for this queue.
            sleep_ms(200);
            done.keep(seen.count());
        })?;
        rig.domain.destroy();
        ensure!(early.wait(limit()) == Ok(0));
        released.take()
    }

    #[test]
    fn parts_are_gathered_and_scattered() -> Result {
        on_rxe_and_siw(|rig| {
            let (Link { ours, peer }, pool) = (link(rig, 0)?, pool(rig, 4, 4)?);
            let arrival = receive(&peer, 16)?;
            let tail = storage_of(b"..efg")?.slice(2..5)?;
            post(
                &ours,
                wr::send((message_of(&pool, b"ab")?, (buffer_of(b"cd")?, tail))),
            )?;
            ensure!(*arrival.wait(limit())?? == *b"abcdefg");

            let arrival = expect(&ours, (pool.get()?, (Buffer::new(2)?, pool.get()?)))?;
            post(&peer, wr::send(buffer_of(b"12345")?))?;
            let (received, (first, (second, third))) = arrival.wait(limit())?;
            ensure!(received.is_ok() && *first == *b"1234" && *second == *b"5" && third.is_empty());
            Ok(())
        })
    }

    #[test]
    fn messages_arrive_on_both_sides_of_the_inline_limit() -> Result {
        on_rxe_and_siw(|rig| {
            let (Link { ours, peer }, pool) = (link(rig, 16)?, pool(rig, 32, 2)?);
            let bytes = b"0123456789abcdefghijklmnopqrstuv";
            for (split, len) in [(0, 1), (16, 16), (5, 16), (5, 17), (0, 32)] {
                let (head, tail) = bytes[..len].split_at(split);
                let (arrival, parts) = (
                    receive(&peer, 40)?,
                    (message_of(&pool, head)?, message_of(&pool, tail)?),
                );
                post(&ours, wr::send(parts))?;
                ensure!(*arrival.wait(limit())?? == bytes[..len]);
            }
            // siw fails the QP if such a send is inline.
            let (arrival, (_exposed, remote)) =
                (receive(&peer, 8)?, expose(rig, &peer, Storage::new(8)?)?);
            post(
                &ours,
                wr::send(message_of(&pool, b"reply")?).invalidate(remote.rkey),
            )?;
            ensure!(*arrival.wait(limit())?? == *b"reply");
            Ok(())
        })
    }

    #[test]
    fn immediate_data_comes_with_a_send_and_with_a_write() -> Result {
        on_rxe_and_siw(|rig| {
            let Link { ours, peer } = link(rig, 0)?;
            let send = wr::send(buffer_of(b"send")?).immediate(0x0102_0304);
            if rig.is_siw() {
                ensure!(refusal(&ours, send) == Some(EOPNOTSUPP));
                ensure!(
                    refusal(&ours, wr::write(Buffer::new(8)?, BAD_KEY).immediate(1))
                        == Some(EOPNOTSUPP)
                );
                return carries(&ours, &peer, b"unharmed").map(drop);
            }
            let arrival = expect(&peer, Buffer::new(8)?)?;
            post(&ours, send)?;
            let (received, inbox) = arrival.wait(limit())?;
            ensure!(received?.immediate() == Some(0x0102_0304) && *inbox == *b"send");

            // The write is longer than the receive, and puts nothing in it.
            let (exposed, remote) = expose(rig, &peer, Storage::new(16)?)?;
            let arrival = expect(&peer, Buffer::new(8)?)?;
            post(&ours, wr::write(filled(16, 9)?, remote).immediate(5))?;
            let (received, inbox) = arrival.wait(limit())?;
            ensure!(received?.immediate() == Some(5) && inbox.is_empty());
            ensure!(*bytes_of(&finish(exposed)?)? == [9; 16]);
            Ok(())
        })
    }

    #[test]
    fn a_datagram_is_one_packet_at_most() -> Result {
        on_device_and_mocks(|rig| {
            let (queue, pool) = (rig.queue().datagram(PORT, QKEY)?, pool(rig, 4097, 2)?);
            let address = Address::new(&rig.domain, &rig.path()?)?;
            let (to, arrival) = (
                destination(&address, queue.number()),
                expect(&queue, pool.get()?)?,
            );
            let mut message = pool.get()?;
            message.set_len(4097)?;
            ensure!(refusal(&queue, wr::send_to(message, &to)) == Some(EMSGSIZE));
            post(&queue, wr::send_to(message_of(&pool, b"short")?, &to))?;
            ensure!(arrival.wait(limit())?.1.get(40..) == Some(&b"short"[..]));
            Ok(())
        })
    }

    #[test]
    fn bad_messages_are_refused_and_cost_no_slot() -> Result {
        on_device_and_mocks(|rig| {
            let (queue, ours) = (rig.loopback()?, pool(rig, 8, 2)?);
            let foreign = MessagePool::builder(&Domain::new(&rig.device)?, 8).build()?;
            let pair = || Ok::<_, Error>((message_of(&ours, b"a")?, message_of(&ours, b"b")?));
            for _ in 0..3 {
                ensure!(refusal(&queue, wr::send(foreign.get_wait(limit())?)) == Some(EINVAL));
                ensure!(expect(&queue, foreign.get_wait(limit())?).err() == Some(EINVAL));
                ensure!(refusal(&queue, wr::send(pair()?)) == Some(E2BIG));
                ensure!(expect(&queue, pair()?).err() == Some(E2BIG));
                let chain = (
                    wr::send(Buffer::new(8)?),
                    wr::send(foreign.get_wait(limit())?),
                );
                ensure!(refusal(&queue, chain) == Some(EINVAL));
            }
            ensure!(carries(&queue, &queue, b"still fine")?);
            Ok(())
        })
    }

    #[test]
    fn bad_sizes_are_refused() -> Result {
        let rig = Rig::new()?;
        let builder = |size| MessagePool::builder(&rig.domain, size);
        for bad in [
            builder(0),
            builder(usize::MAX),
            builder(8).max(0),
            builder(8).min(3).max(2),
        ] {
            assert_eq!(bad.build().err(), Some(EINVAL));
        }
        assert_eq!(builder(1 << 20).min(1 << 24).build().err(), Some(ENOMEM));
        for sges in [0, 17, u32::MAX] {
            assert_eq!(
                rig.queue().send_sges(sges).loopback(PORT).err(),
                Some(EINVAL)
            );
            assert_eq!(
                rig.queue().recv_sges(sges).loopback(PORT).err(),
                Some(EINVAL)
            );
        }
        assert_eq!(
            rig.queue().max_inline(u32::MAX).loopback(PORT).err(),
            Some(EINVAL)
        );
        Ok(())
    }
}
