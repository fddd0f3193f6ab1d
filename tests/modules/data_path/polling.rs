// SPDX-License-Identifier: GPL-2.0

//! Polled CQs, and completion vectors.

use crate::rig::*;

#[kunit_tests(ibal_polling)]
mod tests {
    use super::*;

    #[test]
    fn callbacks_run_only_in_a_poll_and_within_its_budget() -> Result {
        on_device_and_mocks(|rig| {
            let cq = Cq::new(&rig.device, 4, Poll::Direct)?;
            let (queue, nested) = (rig.queue().cq(&cq).loopback(PORT)?, Mailbox::new()?);
            let [(first, on_recv), (second, on_send)] =
                [(); 2].map(|()| (cq.clone(), nested.sender()));
            queue.recv(Buffer::new(8)?, move |_, _| on_recv(first.poll(8)))?;
            queue.send(Buffer::new(8)?, move |_, _| on_send(second.poll(8)))?;
            ensure!(cq.poll(0) == Ok(0));
            for polled in 0..2 {
                ensure!(nested.count() == polled);
                ensure!(eventually(|| cq.poll(1) == Ok(1)));
            }
            ensure!(nested.take()? == Ok(0) && nested.take()? == Ok(0));
            Ok(())
        })
    }

    #[test]
    fn a_callback_cannot_wait_for_its_queue() -> Result {
        let rig = Rig::new()?;
        let cq = Cq::new(&rig.device, 4, Poll::Direct)?;
        let (queue, tried) = (rig.queue().cq(&cq).loopback(PORT)?, Mailbox::new()?);
        let (own, post) = (queue.clone(), tried.sender());
        queue.recv(Buffer::new(8)?, move |_, _| post(own.try_destroy()))?;
        queue.send(Buffer::new(8)?, |_, _| ())?;
        ensure!(eventually(|| cq.poll(4).is_err() || tried.count() != 0));
        ensure!(tried.take()? == Err(EDEADLK));
        Ok(())
    }

    #[test]
    fn a_teardown_polls_for_its_own_flushes() -> Result {
        crate::on_all_devices(|rig| {
            // It has room for one queue, and gets that back only from one that was drained.
            let cq = Cq::new(&rig.device, 4, Poll::Direct)?;
            for _ in 0..2 {
                let link = rig.link(rig.queue().cq(&cq), &rig.domain)?;
                let arrival = receive(&link.ours, 8)?;
                link.ours.destroy();
                ensure!(arrival.wait(Some(Delta::ZERO))?.err() == Some(ECANCELED));
            }
            cq.destroy();
            ensure!(cq.poll(1) == Err(ENODEV));
            Ok(())
        })
    }

    #[test]
    fn a_teardown_outwaits_a_neighbours_sleeping_callback() -> Result {
        let rig = Rig::open(c"test", MOCK_IOMMU)?;
        let cq = Cq::new(&rig.device, 8, Poll::Workqueue)?;
        let new_queue = || rig.queue().cq(&cq).loopback(PORT);
        let (slow, other) = (new_queue()?, new_queue()?);
        let (asleep, go) = (Mailbox::new()?, Mailbox::new()?);
        let (post, gate) = (asleep.sender(), go.clone());
        slow.recv(Buffer::new(8)?, move |_, _| {
            post(());
            let _ = gate.take();
        })?;
        slow.send(Buffer::new(8)?, |_, _| ())?;
        asleep.take()?;

        let (arrival, short) = (receive(&other, 8)?, Timeout::Flush.shorten(10));
        let destroyed = spawn(move || other.destroy())?;
        sleep_ms(200);
        drop(short);
        go.post(());
        destroyed.take()?;
        assert_eq!(arrival.wait(limit())?.err(), Some(ECANCELED));
        // Only a queue that was drained gives its entries back.
        new_queue().map(drop)
    }

    #[test]
    fn any_number_picks_a_completion_vector() -> Result {
        on_device_and_mocks(|rig| {
            for vector in [0, 1, u32::MAX] {
                let cq = Cq::with_vector(&rig.device, 4, Poll::Softirq, vector)?;
                let queue = rig.queue().cq(&cq).loopback(PORT)?;
                ensure!(carries(&queue, &queue, b"vector")? && cq.poll(1) == Err(EINVAL));
            }
            Ok(())
        })
    }
}
