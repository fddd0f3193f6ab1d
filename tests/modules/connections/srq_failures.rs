// SPDX-License-Identifier: GPL-2.0

//! What ends an SRQ, and what must not.

use crate::{shim::*, *};

/// An SRQ with one receive posted, and two queues on it.
struct Fixture {
    links: [Link; 2],
    srq: Srq,
    arrivals: Mailbox<Result>,
}

impl Fixture {
    fn new(rig: &Rig) -> Result<Self> {
        let cq = Cq::new(&rig.device, 16, Poll::Workqueue)?;
        let srq = Srq::new(&rig.domain, &cq, 2, 1)?;
        let link = || rig.link(rig.queue().srq(&srq), &rig.domain);
        let this = Self {
            links: [link()?, link()?],
            srq,
            arrivals: Mailbox::new()?,
        };
        this.post_receive().map(|()| this)
    }

    fn post_receive(&self) -> Result {
        let post = self.arrivals.sender();
        let done = move |received: Result<Received>, _| post(received.map(drop));
        Ok(self.srq.recv(Buffer::new(8)?, done)?)
    }

    fn check_works(&self) -> Result {
        self.links[1].peer.send(Buffer::new(8)?, |_, _| ())?;
        self.arrivals.take()??;
        ensure!(self.srq.is_live());
        Ok(())
    }

    /// The SRQ has ended its last queue, and gives back its `receives`.
    fn check_failed(&self, receives: usize) -> Result {
        ensure!(end_of(&self.links[1].ours) == Some(EndReason::Fatal));
        for _ in 0..receives {
            ensure!(self.arrivals.take()? == Err(ECANCELED));
        }
        ensure!(self.post_receive() == Err(ENODEV));
        Ok(())
    }
}

#[kunit_tests(ibal_srq_failures)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_that_never_connects_leaves_it_working() -> Result {
        on_both_transports(|rig| {
            let (fx, (listener, _requests)) = (Fixture::new(rig)?, listen_by_hand(rig)?);
            let id = CmId::resolve(&rig.client, listener.local_addr())?;
            rig.queue().srq(&fx.srq).connected(&id)?.destroy();
            fx.check_works()
        })
    }

    #[test]
    fn so_does_one_that_is_rejected() -> Result {
        on_both_transports(|rig| {
            let reject = |request: CmId| request.reject(&[]);
            let listener = Listener::bind(&rig.client, any_port(rig)?, reject)?;
            let (fx, id) = (
                Fixture::new(rig)?,
                CmId::resolve(&rig.client, listener.local_addr())?,
            );
            let queue = rig.queue().srq(&fx.srq).connected(&id)?;
            ensure!(queue.connect(&[]) == Err(ECONNREFUSED));
            queue.destroy();
            fx.check_works()
        })
    }

    #[test]
    fn an_error_event_ends_it_and_a_limit_event_does_not() -> Result {
        on_both_transports(|rig| {
            let fx = Fixture::new(rig)?;
            qp_event(&rig.device, &fx.links[0].ours, c"SRQ_LIMIT_REACHED")?;
            fx.check_works()?;
            fx.post_receive()?;
            qp_event(&rig.device, &fx.links[0].ours, c"SRQ_ERR")?;
            fx.check_failed(1)
        })
    }

    #[test]
    fn a_failed_post_ends_it_and_loses_no_buffer() -> Result {
        on_both_transports(|rig| {
            let fx = Fixture::new(rig)?;
            fail_srq_post(&rig.device)?;
            fx.post_receive()?;
            fx.check_failed(2)
        })
    }

    #[test]
    fn a_qp_that_does_not_drain_ends_it() -> Result {
        let rig = Rig::new()?;
        let fx = Fixture::new(&rig)?;
        mute_qp(&rig.device, &fx.links[0].ours)?;
        let _short = Timeout::Flush.shorten(10);
        fx.links[0].ours.destroy();
        fx.check_failed(1)
    }
}
