// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use crate::{rig::*, *};

type Arrivals = Mailbox<(Result<Received>, Buffer)>;

/// An SRQ with `posted` of its four receives, and two connections that take from it.
struct Fixture {
    links: [Link; 2],
    srq: Srq,
    arrivals: Arrivals,
}

impl Fixture {
    fn new(rig: &Rig, posted: usize) -> Result<Self> {
        let cq = Cq::new(&rig.device, 4 + 2 * 4, Poll::Workqueue)?;
        let srq = Srq::new(&rig.domain, &cq, 4, 1)?;
        let link = || rig.link(rig.queue().send_depth(4).srq(&srq), &rig.domain);
        let this = Self {
            links: [link()?, link()?],
            srq,
            arrivals: Mailbox::new()?,
        };
        (0..posted).try_for_each(|_| this.post_receive())?;
        Ok(this)
    }

    fn post_receive(&self) -> Result {
        let post = self.arrivals.sender();
        Ok(self.srq.recv(Buffer::new(8)?, move |received, buffer| {
            post((received, buffer))
        })?)
    }

    /// Whether `bytes` from the peer of `link` arrive, and are put down to its queue.
    fn carries(&self, link: usize, bytes: &[u8]) -> Result<bool> {
        let Link { ours, peer } = &self.links[link];
        post(peer, wr::send(buffer_of(bytes)?))?;
        let (received, buffer) = self.arrivals.take()?;
        Ok(received?.queue_number() == ours.number() && *buffer == *bytes)
    }
}

#[kunit_tests(ibal_srqs)]
mod tests {
    use super::*;

    #[test]
    fn queues_share_the_receives_and_each_message_names_its_queue() -> Result {
        on_rxe_and_siw(|rig| {
            let fx = Fixture::new(rig, 4)?;
            ensure!(fx.post_receive() == Err(EAGAIN));
            for round in 0..6 {
                ensure!(fx.carries(round % 2, &[round as u8; 5])?);
                fx.post_receive()?;
            }
            ensure!(receive(&fx.links[0].ours, 8).err() == Some(ENOSPC));
            Ok(())
        })
    }

    #[test]
    fn a_queue_that_ends_leaves_the_receives_to_the_others() -> Result {
        on_rxe_and_siw(|rig| {
            let fx = Fixture::new(rig, 2)?;
            fx.links[0].ours.destroy();
            ensure!(fx.arrivals.count() == 0 && fx.srq.is_live());
            ensure!(fx.carries(1, b"one")? && fx.carries(1, b"two")?);
            Ok(())
        })
    }

    #[test]
    fn a_message_that_is_too_long_ends_only_its_queue() -> Result {
        on_rxe_and_siw(|rig| {
            let fx = Fixture::new(rig, 2)?;
            let released = release_of(&fx.links[0].ours)?;
            fx.links[0].peer.send(Buffer::new(9)?, |_, _| ())?;
            released.take()?;
            ensure!(fx.arrivals.take()?.0.is_err() && fx.srq.is_live());
            // An old rxe can deliver the message again, to the other receive.
            if env().old_rxe && rig.is_rxe() && fx.arrivals.try_take().is_some() {
                fx.post_receive()?;
            }
            ensure!(fx.carries(1, b"fine")?);
            Ok(())
        })
    }

    #[test]
    fn its_teardown_ends_its_queues_and_cancels_its_receives() -> Result {
        on_rxe_and_siw(|rig| {
            let fx = Fixture::new(rig, 3)?;
            ensure!(fx.srq.try_destroy() == Err(EBUSY));
            fx.srq.destroy();
            ensure!(fx
                .links
                .iter()
                .all(|it| it.ours.end_reason() == Some(EndReason::Destroyed)));
            ensure!(fx.arrivals.count() == 3 && fx.post_receive() == Err(ENODEV));
            for _ in 0..3 {
                ensure!(fx.arrivals.take()?.0.err() == Some(ECANCELED));
            }
            Ok(())
        })
    }

    #[test]
    fn a_remote_invalidation_counts_for_the_queue_that_took_it() -> Result {
        on_rxe_and_siw(|rig| {
            let fx = Fixture::new(rig, 1)?;
            let Link { ours, peer } = &fx.links[1];
            let (mut exposed, remote) = expose(rig, ours, Storage::new(8)?)?;
            post(peer, wr::send(Buffer::new(8)?).invalidate(remote.rkey))?;
            let received = fx.arrivals.take()?.0?;
            ensure!(received.invalidated() == Some(remote.rkey));
            exposed.note(&received)?;
            finish(exposed).map(drop)
        })
    }

    #[test]
    fn its_own_callback_cannot_wait_for_its_teardown() -> Result {
        let rig = Rig::new()?;
        let (fx, (done, tried)) = (Fixture::new(&rig, 0)?, Pending::new()?);
        let (srq, released) = (fx.srq.clone(), release_of(&fx.srq)?);
        fx.srq.recv(Buffer::new(8)?, move |_, _| {
            srq.destroy();
            done.keep(srq.is_live());
        })?;
        fx.links[0].peer.send(Buffer::new(8)?, |_, _| ())?;
        assert_eq!(tried.wait(limit()), Ok(false));
        released.take()
    }

    #[test]
    fn bad_settings_are_refused() -> Result {
        let (rig, stranger) = (Rig::new()?, Rig::new()?);
        let new_cq = |rig: &Rig| Cq::new(&rig.device, 8, Poll::Workqueue);
        let (cq, other_cq) = (new_cq(&rig)?, new_cq(&rig)?);
        let new = |cq, depth, sges| Srq::new(&rig.domain, cq, depth, sges);
        for (depth, sges) in [(0, 1), (u32::MAX, 1), (1, 0), (1, 17)] {
            assert_eq!(new(&cq, depth, sges).err(), Some(EINVAL));
        }
        let foreign_cq = new_cq(&stranger)?;
        assert_eq!(new(&foreign_cq, 1, 1).err(), Some(EINVAL));
        assert_eq!(new(&cq, 9, 1).err(), Some(ENOSPC));
        let (srq, other_domain) = (new(&cq, 2, 1)?, Domain::new(&rig.device)?);
        let builder = || rig.queue().srq(&srq);
        assert_eq!(builder().cq(&other_cq).loopback(PORT).err(), Some(EINVAL));
        assert_eq!(builder().datagram(PORT, QKEY).err(), Some(EINVAL));
        assert_eq!(
            Queue::builder(&other_domain).srq(&srq).loopback(PORT).err(),
            Some(EINVAL)
        );
        on_devices(&[MOCK_IOMMU], &|rig| {
            ensure!(Srq::new(&rig.domain, &new_cq(rig)?, 1, 1).err() == Some(EOPNOTSUPP));
            Ok(())
        })
    }
}
