// SPDX-License-Identifier: GPL-2.0

//! Requests of the SA class, of which `ib_mad` has only a few on the wire at a time.

use crate::*;

const SA: u8 = 0x03;
const REPORT: u8 = 0x06;
/// Above the limit for any size of `ib_mad`'s receive queue.
const MAX_SENDS: u32 = 300;

/// Attribute IDs, by which the server tells the MADs apart.
const FILLER: u16 = 1;
const MARKER: u16 = 2;
const SUBJECT: u16 = 3;

struct Sa {
    client: MadAgent,
    server: MadAgent,
    requests: Mailbox<(Mad, MadPeer)>,
    fx: Fixture,
}

impl Sa {
    /// A client that serves `Report` has the smallest limit, 16 by default.
    fn new() -> Result<Self> {
        let (fx, requests) = (Fixture::new()?, Mailbox::new()?);
        let agent = || MadAgent::builder(&fx.device, PORT, &fx.key, SA).max_sends(MAX_SENDS);
        let post = requests.sender();
        let server = agent().serve(&[GET], move |mad, from| {
            post((mad, *from));
            None
        })?;
        let client = agent().serve(&[REPORT], |_, _| None)?;
        Ok(Self {
            client,
            server,
            requests,
            fx,
        })
    }

    fn mad(&self, attribute: u16, size: usize) -> Result<Mad> {
        let mut mad = self.fx.mad(GET, size)?;
        MadHeader::of_mut(mad.bytes_mut())?.set_attribute_id(attribute);
        Ok(mad)
    }

    fn ask(&self, size: usize, retry: Retry) -> Result<SendId> {
        let (mad, post) = (self.mad(SUBJECT, size)?, self.fx.responses.sender());
        let done = move |response, _| post(response);
        Ok(self.client.request(mad, &self.fx.peer, retry, done)?)
    }

    fn next_request(&self) -> Result<(u16, Mad, MadPeer)> {
        let (mad, from) = self.requests.take()?;
        Ok((MadHeader::of(mad.bytes())?.attribute_id(), mad, from))
    }

    /// Counts the requests with `attribute` that have left. A marker does not queue behind them.
    fn count_sent(&self, attribute: u16) -> Result<usize> {
        send(&self.client, self.mad(MARKER, 256)?, &self.fx.peer)?;
        let mut count = 0;
        loop {
            match self.next_request()?.0 {
                MARKER => return Ok(count),
                its => count += usize::from(its == attribute),
            }
        }
    }

    fn filler(&self, retry: Retry) -> Result<SendId> {
        let mad = self.mad(FILLER, 256)?;
        Ok(self.client.request(mad, &self.fx.peer, retry, |_, _| ())?)
    }

    /// Puts requests that never end on the wire, up to the limit.
    fn fill(&self) -> Result<KVec<SendId>> {
        let mut fillers = KVec::new();
        loop {
            let id = self.filler(no_retry())?;
            if self.count_sent(FILLER)? == 0 {
                return self.client.cancel(id).map(|()| fillers);
            }
            fillers.push(id, GFP_KERNEL)?;
        }
    }

    /// Returns after a later request, of another agent, has timed out.
    fn outwait(&self, msecs: i64) -> Result {
        let other = self.fx.agent().build()?;
        self.fx.ask(&other, UNSERVED, 256, retry(msecs, 0))?;
        ensure!(self.fx.next_error()? == Some(ETIMEDOUT) && self.fx.responses.count() == 0);
        Ok(())
    }

    fn answer(&self, mut mad: Mad, to: &MadPeer) -> Result {
        mad.resize(256)?;
        MadHeader::of_mut(mad.bytes_mut())?.set_method(0x81);
        send(&self.server, mad, to)
    }
}

#[kunit_tests(ibal_agent_flow_control)]
mod tests {
    use super::*;

    #[test]
    fn a_queued_request_neither_times_out_nor_retries() -> Result {
        need_ip6!();
        let sa = Sa::new()?;
        let fillers = sa.fill()?;
        sa.ask(256, retry(20, 2))?;
        let large = sa.ask(1000, retry(20, 2))?;
        sa.outwait(300)?;
        assert_eq!(sa.count_sent(SUBJECT)?, 0);
        sa.client.cancel(large)?;
        assert_eq!(sa.fx.next_error()?, Some(ECANCELED));

        sa.client.cancel(fillers[0])?;
        assert_eq!(sa.fx.next_error()?, Some(ETIMEDOUT));
        assert_eq!(sa.count_sent(SUBJECT)?, 3);
        Ok(())
    }

    #[test]
    fn a_retry_waits_its_turn() -> Result {
        need_ip6!();
        let sa = Sa::new()?;
        sa.client.cancel(sa.fill()?[0])?;
        sa.ask(256, retry_every(20))?;
        // It gets the only slot at the next time-out, and keeps it.
        let last = sa.filler(no_retry())?;
        while sa.next_request()?.0 != FILLER {}
        sa.outwait(200)?;
        assert_eq!(sa.count_sent(SUBJECT)?, 0);

        sa.client.cancel(last)?;
        let (_, mad, from) = sa.next_request()?;
        sa.answer(mad, &from)?;
        // That response is lost if it falls between two tries.
        while sa.fx.responses.count() == 0 {
            ensure!(eventually(
                || sa.requests.count() + sa.fx.responses.count() != 0
            ));
            if let Some((mad, from)) = sa.requests.try_take() {
                sa.answer(mad, &from)?;
            }
        }
        assert_eq!(sa.fx.next_error()?, None);
        Ok(())
    }

    #[test]
    fn a_burst_above_the_limit_is_answered_in_full() -> Result {
        need_ip6!();
        let sa = Sa::new()?;
        for index in 0..48 {
            sa.ask(if index % 8 == 0 { 1000 } else { 256 }, no_retry())?;
        }
        for _ in 0..48 {
            let (_, mad, from) = sa.next_request()?;
            sa.answer(mad, &from)?;
            assert_eq!(sa.fx.next_error()?, None);
        }
        Ok(())
    }

    #[test]
    fn a_queued_request_can_be_delayed() -> Result {
        need_ip6!();
        let sa = Sa::new()?;
        let fillers = sa.fill()?;
        let delayed = sa.ask(256, retry(20, 0))?;
        sa.client.delay(delayed, NEVER)?;
        sa.client.cancel(fillers[0])?;
        let (_, mad, from) = sa.next_request()?;
        sa.outwait(200)?;
        sa.answer(mad, &from)?;
        assert_eq!(sa.fx.next_error()?, None);
        Ok(())
    }
}
