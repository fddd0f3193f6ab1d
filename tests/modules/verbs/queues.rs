// SPDX-License-Identifier: GPL-2.0

//! Moving bytes, and refusing bad input.

use crate::{into, rig::*, Outcomes};

/// ibal refuses an allocation of more than half of the memory.
fn half_of_memory() -> usize {
    let mut info = kernel::bindings::sysinfo::default();
    // SAFETY: `info` is valid for writes.
    unsafe { kernel::bindings::si_meminfo(&mut info) };
    info.totalram / 2 * kernel::page::PAGE_SIZE
}

#[kunit_tests(ibal_queues)]
mod tests {
    use super::*;

    #[test]
    fn a_reliable_queue_carries_bytes_in_both_poll_contexts() -> Result {
        let rig = Rig::new()?;
        for poll in [Poll::Workqueue, Poll::Softirq] {
            let cq = Cq::new(&rig.device, 4, poll)?;
            let queue = rig.queue().cq(&cq).loopback(PORT)?;
            // More messages than slots, so that the ring wraps.
            for round in 1..=5 {
                let message = &[round; 300][..usize::from(round) * 60];
                assert!(carries(&queue, &queue, message)?);
            }
        }
        Ok(())
    }

    #[test]
    fn a_datagram_follows_its_routing_header() -> Result {
        let rig = Rig::new()?;
        let [from, to] = [(); 2].map(|()| Queue::builder(&rig.domain).datagram(PORT, QKEY));
        let (from, to) = (from?, to?);
        let address = Address::new(&rig.domain, &rig.path()?)?;
        let (sent, received) = (Outcomes::new()?, Outcomes::new()?);
        to.recv(Buffer::new(100)?, into(&received))?;
        let destination = destination(&address, to.number());
        from.send_to(buffer_of(b"datagram")?, &destination, into(&sent))?;
        drop(address);
        assert_eq!(sent.take()?.0, Ok(()));
        let (outcome, buffer) = received.take()?;
        assert_eq!((outcome, &buffer[40..]), (Ok(()), &b"datagram"[..]));
        Ok(())
    }

    #[test]
    fn a_full_queue_hands_the_buffer_back() -> Result {
        let rig = Rig::new()?;
        let (queue, outcomes) = (rig.loopback()?, Outcomes::new()?);
        queue.recv(Buffer::new(8)?, into(&outcomes))?;
        queue.recv(Buffer::new(8)?, into(&outcomes))?;
        let refused = queue
            .recv(buffer_of(b"mine")?, into(&outcomes))
            .err()
            .ok_or(EIO)?;
        assert_eq!((refused.error, &*refused.memory), (EAGAIN, &b"mine"[..]));
        Ok(())
    }

    #[test]
    fn a_bad_key_fails_the_operation_and_flushes_the_rest() -> Result {
        let rig = Rig::new()?;
        let (queue, written, received) = (rig.loopback()?, Outcomes::new()?, Outcomes::new()?);
        queue.recv(Buffer::new(8)?, into(&received))?;
        let (address, rkey) = (0, 0xdead00);
        queue.write(buffer_of(b"x")?, Remote { address, rkey }, into(&written))?;
        assert!(written.take()?.0.is_err());
        assert!(received.take()?.0.is_err());
        Ok(())
    }

    #[test]
    fn bad_operations_are_refused_and_cost_no_slot() -> Result {
        let rig = Rig::new()?;
        let (reliable, outcomes) = (rig.loopback()?, Outcomes::new()?);
        let datagram = Queue::builder(&rig.domain).datagram(PORT, QKEY)?;
        let path = rig.path()?;
        let ours = Address::new(&rig.domain, &path)?;
        let foreign = Address::new(&Domain::new(&rig.device)?, &path)?;
        let to = |address| destination(address, 1);
        for _ in 0..3 {
            for refused in [
                reliable.send(Buffer::paged(2 * kernel::page::PAGE_SIZE)?, into(&outcomes)),
                reliable.recv(Buffer::paged(8)?, into(&outcomes)),
                reliable.send_to(Buffer::new(8)?, &to(&ours), into(&outcomes)),
                datagram.send(Buffer::new(8)?, into(&outcomes)),
                datagram.send_to(Buffer::new(8)?, &to(&foreign), into(&outcomes)),
            ] {
                assert_eq!(refused.map_err(Error::from), Err(EINVAL));
            }
        }
        assert_eq!(
            (reliable.accept(&[]), reliable.connect(&[])),
            (Err(EINVAL), Err(EINVAL))
        );
        assert_eq!(outcomes.count(), 0);
        assert!(carries(&reliable, &reliable, b"still fine")?);
        Ok(())
    }

    #[test]
    fn bad_sizes_are_refused() -> Result {
        let (rig, stranger) = (Rig::new()?, Rig::new()?);
        let builder = || Queue::builder(&rig.domain);
        for depth in [0, u32::MAX] {
            assert_eq!(
                builder().send_depth(depth).loopback(PORT).err(),
                Some(EINVAL)
            );
            assert_eq!(
                builder().recv_depth(depth).datagram(PORT, QKEY).err(),
                Some(EINVAL)
            );
            assert_eq!(
                Cq::new(&rig.device, depth, Poll::Softirq).err(),
                Some(EINVAL)
            );
        }
        assert_eq!(builder().loopback(9).err(), Some(EINVAL));
        assert_eq!(builder().datagram(0, QKEY).err(), Some(EINVAL));
        let foreign = Cq::new(&stranger.device, 200, Poll::Softirq)?;
        assert_eq!(builder().cq(&foreign).loopback(PORT).err(), Some(EINVAL));
        assert_eq!(Buffer::new(0).err(), Some(EINVAL));
        assert_eq!(Buffer::new(Buffer::MAX_CONTIGUOUS + 1).err(), Some(E2BIG));
        assert_eq!(Buffer::paged(usize::MAX).err(), Some(E2BIG));
        if Buffer::MAX_PAGED > half_of_memory() {
            assert_eq!(Buffer::paged(Buffer::MAX_PAGED).err(), Some(ENOMEM));
        } else {
            skip(c"needs a machine too small for the largest buffer");
        }
        assert_eq!(Buffer::new(8)?.set_len(9), Err(EMSGSIZE));
        Ok(())
    }
}
