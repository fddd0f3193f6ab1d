// SPDX-License-Identifier: GPL-2.0

//! One agent against another.

use crate::{rig::*, *};
use core::net::Ipv4Addr;
use ibal::{Destroy, Object};

/// The address that `scripts/vm` gives the rxe link.
const GUEST_IP4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// Sends `mad`, and waits for the outcome.
fn send(agent: &MadAgent, mad: Mad, to: &MadPeer) -> Result {
    let outcomes = Mailbox::new()?;
    let inbox = outcomes.clone();
    agent.send(mad, to, Retry::default(), move |sent, _| inbox.post(sent))?;
    outcomes.take()?
}

#[kunit_tests(ibal_agent_exchanges)]
mod tests {
    use super::*;

    #[test]
    fn an_echo_service_carries_every_size() -> Result {
        let rig = Rig::new()?;
        let _server = rig.agent().serve(&[GET, SET], |mad, _| Some(mad))?;
        let client = rig.agent().build()?;
        let mut random = Random(4);
        for size in [256, 257, 472, 473, 7168, 7169, 300 + random.below(30_000)] {
            rig.ask(&client, SET, size, retry(5000, 1))?;
            let response = rig.responses.take()??;
            assert!(follows_pattern(&response, size));
            assert_eq!(MadHeader::of(response.bytes())?.method(), 0x81);
            assert_eq!(response.info().remote_qpn, 1);
        }
        assert!(rig.settles());
        Ok(())
    }

    #[test]
    fn a_large_request_gets_a_single_response_without_a_retry() -> Result {
        let rig = Rig::new()?;
        let shorten = |mut mad: Mad, _: &MadPeer| mad.resize(256).ok().map(|()| mad);
        let _server = rig.agent().serve(&[SET], shorten)?;
        let client = rig.agent().build()?;
        for _ in 0..8 {
            rig.ask(&client, SET, 1000, patient())?;
        }
        for _ in 0..8 {
            assert!(follows_pattern(&rig.responses.take()??, 256));
        }
        Ok(())
    }

    #[test]
    fn a_request_is_retried_and_then_times_out() -> Result {
        let rig = Rig::new()?;
        let (_server, requests) = rig.listener()?;
        let client = rig.agent().build()?;
        rig.ask(&client, GET, 256, retry(20, 2))?;
        assert_eq!(rig.next_error()?, Some(ETIMEDOUT));
        assert!(eventually(|| requests.count() == 3));
        rig.ask(&client, UNSERVED, 1000, retry(20, 2))?;
        assert_eq!(rig.next_error()?, Some(ETIMEDOUT));
        assert_eq!(requests.count(), 3);
        Ok(())
    }

    #[test]
    fn a_retry_can_get_the_response() -> Result {
        let rig = Rig::new()?;
        let mut lost = false;
        let lose_one = move |mad, _: &MadPeer| core::mem::replace(&mut lost, true).then_some(mad);
        let _server = rig.agent().serve(&[GET], lose_one)?;
        let client = rig.agent().build()?;
        rig.ask(&client, GET, 256, retry(50, 400))?;
        assert!(follows_pattern(&rig.responses.take()??, 256));
        Ok(())
    }

    #[test]
    fn a_delayed_request_outlasts_a_later_one_and_takes_a_late_response() -> Result {
        let rig = Rig::new()?;
        let (server, requests) = rig.listener()?;
        let client = rig.agent().build()?;
        let delayed = rig.ask(&client, GET, 256, retry(1000, 0))?;
        client.delay(delayed, Delta::from_secs(600))?;
        rig.ask(&client, UNSERVED, 256, retry(1100, 0))?;
        assert_eq!(rig.next_error()?, Some(ETIMEDOUT));
        let (mut mad, from) = requests.take()?;
        MadHeader::of_mut(mad.bytes_mut())?.set_method(0x81);
        send(&server, mad, &from)?;
        assert_eq!(rig.next_error()?, None);
        assert_eq!(client.delay(delayed, Delta::ZERO), Err(ENOENT));
        Ok(())
    }

    #[test]
    fn a_cancel_that_races_the_response_completes_once() -> Result {
        let rig = Rig::new()?;
        let _server = rig.agent().serve(&[GET], |mad, _| Some(mad))?;
        let client = rig.agent().build()?;
        let mut random = Random(7);
        for round in 0..30 {
            let id = rig.ask(&client, GET, 256 + round % 2 * 600, patient())?;
            sleep_ms(random.below(12) as i64);
            let expected = client.cancel(id).ok().map(|()| ECANCELED);
            assert_eq!(rig.next_error()?, expected);
        }
        assert!(rig.settles());
        Ok(())
    }

    #[test]
    fn open_sends_are_bounded_and_end_with_the_key() -> Result {
        let rig = Rig::new()?;
        let client = rig.agent().max_sends(2).build()?;
        rig.ask(&client, UNSERVED, 256, patient())?;
        rig.ask(&client, UNSERVED, 999, patient())?;
        assert_eq!(rig.ask(&client, UNSERVED, 256, patient()), Err(EAGAIN));
        assert_eq!(client.try_destroy(), Err(EBUSY));
        let spare = rig.mad(GET, 256)?;
        rig.key.destroy();
        assert_eq!(rig.responses.count(), 2);
        assert_eq!(rig.next_error()?, Some(ENODEV));
        assert_eq!(rig.next_error()?, Some(ENODEV));
        assert_eq!(send(&client, spare, &rig.peer), Err(ENODEV));
        Ok(())
    }

    #[test]
    fn reassembly_stops_at_max_size() -> Result {
        let rig = Rig::new()?;
        let server = rig.agent().max_size(2000);
        let _server = server.serve(&[GET], |mad, _| Some(mad))?;
        let client = rig.agent().max_size(1000).build()?;
        for (size, error) in [
            (1000, None),
            (1001, Some(EMSGSIZE)),
            (2000, Some(EMSGSIZE)),
            (2001, Some(ECONNABORTED)),
        ] {
            rig.ask(&client, GET, size, patient())?;
            assert_eq!(rig.next_error()?, error);
        }
        assert!(rig.settles());
        assert_eq!(client.try_destroy(), Ok(()));
        Ok(())
    }

    #[test]
    fn ipv4_carries_sends_and_refuses_requests() -> Result {
        let mut rig = Rig::new()?;
        let (_server, requests) = rig.listener()?;
        let client = rig.agent().build()?;
        rig.peer.path.gid = Some(GUEST_IP4.to_ipv6_mapped());
        // Only the index of the IPv4 GID gives an address handle.
        let works = (0..8).any(|index| {
            rig.peer.path.source_gid_index = index;
            (rig.mad(GET, 9000)).is_ok_and(|mad| send(&client, mad, &rig.peer).is_ok())
        });
        assert!(works);
        let (mad, from) = requests.take()?;
        assert!(follows_pattern(&mad, 9000));
        assert_eq!(from, rig.peer);
        assert_eq!(rig.ask(&client, GET, 256, patient()), Err(EAFNOSUPPORT));
        Ok(())
    }

    #[test]
    fn a_method_is_free_once_its_agent_is_released() -> Result {
        let (rig, other, gone) = (Rig::new()?, Rig::new()?, Mailbox::new()?);
        let serve = |on: &Rig| on.agent().oui(rig.oui).serve(&[GET], |_, _| None);
        let destroyed = serve(&rig)?;
        destroyed.destroy();

        let (dropped, post) = (serve(&rig)?, gone.clone());
        dropped.when_released(move || post.post(()))?;
        drop(dropped);
        gone.take()?;

        let _closed = serve(&other)?;
        assert_eq!(serve(&rig).err(), Some(EADDRINUSE));
        drop(other);
        serve(&rig).map(drop)
    }

    #[test]
    fn bad_input_is_refused() -> Result {
        let rig = Rig::new()?;
        let class = |class| MadAgent::builder(&rig.device, PORT, &rig.key, class);
        for bad in [
            class(0x01),
            class(0x50),
            class(CLASS),
            class(0x09).oui(rig.oui),
            rig.agent().oui(1 << 24),
            rig.agent().version(0x83),
            rig.agent().max_sends(1025),
            rig.agent().max_size(Mad::MAX_SIZE + 1),
            MadAgent::builder(&rig.device, 9, &rig.key, 0x09),
        ] {
            assert_eq!(bad.build().err(), Some(EINVAL));
        }
        let serve = |methods: &[u8]| rig.agent().serve(methods, |_, _| None);
        assert_eq!(serve(&[]).err(), Some(EINVAL));
        assert_eq!(serve(&[0x81]).err(), Some(EINVAL));
        let agent = serve(&[SET])?;
        assert_eq!(serve(&[GET, SET]).err(), Some(EADDRINUSE));

        assert_eq!(rig.ask(&agent, GET, 39, patient()), Err(EINVAL));
        assert_eq!(rig.ask(&agent, 0x81, 256, patient()), Err(EINVAL));
        assert_eq!(send(&agent, rig.mad(0x81, 300)?, &rig.peer), Err(EINVAL));
        let plain = class(0x09).build()?;
        assert_eq!(rig.ask(&plain, GET, 257, patient()), Err(EMSGSIZE));
        assert!(rig.settles());
        Ok(())
    }
}
