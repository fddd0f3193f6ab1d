// SPDX-License-Identifier: GPL-2.0

//! One agent against another.

use crate::*;

#[kunit_tests(ibal_agent_exchanges)]
mod tests {
    use super::*;

    #[test]
    fn an_echo_service_carries_every_size() -> Result {
        need_ip6!();
        let fx = Fixture::new()?;
        let _server = fx.agent().serve(&[GET, SET], |mad, _| Some(mad))?;
        let client = fx.agent().build()?;
        let mut random = Random(4);
        for size in [256, 257, 472, 473, 7168, 7169, 300 + random.below(30_000)] {
            fx.ask(&client, SET, size, no_retry())?;
            let response = fx.responses.take()??;
            assert!(follows_pattern(&response, size));
            assert_eq!(MadHeader::of(response.bytes())?.method(), 0x81);
            assert_eq!(response.info().remote_qpn, 1);
        }
        assert!(fx.settles());
        Ok(())
    }

    #[test]
    fn a_large_request_gets_a_single_response_without_a_retry() -> Result {
        need_ip6!();
        let fx = Fixture::new()?;
        let shorten = |mut mad: Mad, _: &MadPeer| mad.resize(256).ok().map(|()| mad);
        let _server = fx.agent().serve(&[SET], shorten)?;
        let client = fx.agent().build()?;
        for _ in 0..8 {
            fx.ask(&client, SET, 1000, no_retry())?;
        }
        for _ in 0..8 {
            assert!(follows_pattern(&fx.responses.take()??, 256));
        }
        Ok(())
    }

    #[test]
    fn a_request_is_retried_and_then_times_out() -> Result {
        need_ip6!();
        let fx = Fixture::new()?;
        let (_server, requests) = fx.listener()?;
        let client = fx.agent().build()?;
        fx.ask(&client, GET, 256, retry(20, 2))?;
        assert_eq!(fx.next_error()?, Some(ETIMEDOUT));
        assert!(eventually(|| requests.count() == 3));
        fx.ask(&client, UNSERVED, 1000, retry(20, 2))?;
        assert_eq!(fx.next_error()?, Some(ETIMEDOUT));
        assert_eq!(requests.count(), 3);
        Ok(())
    }

    #[test]
    fn a_retry_can_get_the_response() -> Result {
        need_ip6!();
        let fx = Fixture::new()?;
        let mut lost = false;
        let lose_one = move |mad, _: &MadPeer| core::mem::replace(&mut lost, true).then_some(mad);
        let _server = fx.agent().serve(&[GET], lose_one)?;
        let client = fx.agent().build()?;
        fx.ask(&client, GET, 256, retry_every(50))?;
        assert!(follows_pattern(&fx.responses.take()??, 256));
        Ok(())
    }

    #[test]
    fn a_request_whose_response_was_refused_is_delivered_again() -> Result {
        need_ip6!();
        let fx = Fixture::new()?;
        // The first response is shorter than its headers.
        let mut sizes = [30, 1000].into_iter();
        let _server = fx.agent().serve(&[GET], move |mut mad, _| {
            mad.resize(sizes.next()?).ok().map(|()| mad)
        })?;
        let client = fx.agent().build()?;
        fx.ask(&client, GET, 1000, retry_every(100))?;
        assert!(follows_pattern(&fx.responses.take()??, 1000));
        Ok(())
    }

    #[test]
    fn a_large_request_is_delivered_once_however_often_it_is_retried() -> Result {
        need_ip6!();
        let fx = Fixture::new()?;
        let (server, requests) = fx.listener()?;
        let client = fx.agent().build()?;
        fx.ask(&client, GET, 1000, retry_every(50))?;
        let (mut mad, from) = requests.take()?;
        // The first request is retried while this one runs out of retries.
        fx.ask(&client, UNSERVED, 256, retry(100, 2))?;
        assert_eq!(fx.next_error()?, Some(ETIMEDOUT));
        mad.resize(256)?;
        MadHeader::of_mut(mad.bytes_mut())?.set_method(0x81);
        send(&server, mad, &from)?;
        assert!(follows_pattern(&fx.responses.take()??, 256));
        assert_eq!(requests.count(), 0);

        // The ACKs of its retries do not keep a request alive.
        fx.ask(&client, GET, 1000, retry(50, 2))?;
        assert_eq!(fx.next_error()?, Some(ETIMEDOUT));
        Ok(())
    }

    #[test]
    fn a_delayed_request_outlasts_a_later_one_and_takes_a_late_response() -> Result {
        need_ip6!();
        let fx = Fixture::new()?;
        let (server, requests) = fx.listener()?;
        let client = fx.agent().build()?;
        // It has retries without end, so it is still open however late the delay comes.
        let delayed = fx.ask(&client, GET, 256, retry_every(200))?;
        client.delay(delayed, NEVER)?;
        let (mut mad, from) = requests.take()?;
        // A marker arrives behind all that the client has sent.
        let send_marker = || {
            let mut marker = fx.mad(GET, 256)?;
            MadHeader::of_mut(marker.bytes_mut())?.set_attribute_id(1);
            send(&client, marker, &fx.peer)
        };
        let next_is_marker =
            || Ok::<_, Error>(MadHeader::of(requests.take()?.0.bytes())?.attribute_id() == 1);
        send_marker()?;
        while !next_is_marker()? {}

        // Without the delay, the first request would be repeated before this one times out.
        fx.ask(&client, UNSERVED, 256, retry(220, 0))?;
        assert_eq!(fx.next_error()?, Some(ETIMEDOUT));
        send_marker()?;
        assert!(next_is_marker()?);
        MadHeader::of_mut(mad.bytes_mut())?.set_method(0x81);
        send(&server, mad, &from)?;
        assert_eq!(fx.next_error()?, None);
        assert_eq!(client.delay(delayed, Delta::ZERO), Err(ENOENT));
        Ok(())
    }

    #[test]
    fn a_cancel_that_races_the_response_completes_once() -> Result {
        need_ip6!();
        let fx = Fixture::new()?;
        let server = fx.agent().serve(&[GET], |mad, _| Some(mad))?;
        let client = fx.agent().build()?;
        let mut random = Random(7);
        for round in 0..30 {
            let id = fx.ask(&client, GET, 256 + round % 2 * 600, no_retry())?;
            // Either side may win; the jitter lets both.
            sleep_ms(random.below(12) as i64);
            let expected = client.cancel(id).ok().map(|()| ECANCELED);
            assert_eq!(fx.next_error()?, expected);
        }
        // It still has the responses that nobody has acknowledged.
        drop(server);
        assert!(fx.settles());
        Ok(())
    }

    #[test]
    fn the_response_to_a_cancelled_request_is_given_up() -> Result {
        need_ip6!();
        let _short = Timeout::Response.shorten(1);
        let (fx, arrived, cancelled) = (Fixture::new()?, Mailbox::new()?, Mailbox::new()?);
        let (arrive, cancel) = (arrived.sender(), cancelled.sender());
        let _server = fx.agent().serve(&[GET], move |mad, _| {
            arrive(());
            cancelled.take().ok().map(|()| mad)
        })?;
        let client = fx.agent().build()?;
        let id = fx.ask(&client, GET, 856, no_retry())?;
        arrived.take()?;
        client.cancel(id)?;
        assert_eq!(fx.next_error()?, Some(ECANCELED));
        cancel(());
        assert!(fx.settles());
        Ok(())
    }

    #[test]
    fn open_sends_are_bounded_and_end_with_the_key() -> Result {
        need_ip6!();
        let fx = Fixture::new()?;
        let client = fx.agent().max_sends(2).build()?;
        fx.ask(&client, UNSERVED, 256, no_retry())?;
        fx.ask(&client, UNSERVED, 999, no_retry())?;
        assert_eq!(fx.ask(&client, UNSERVED, 256, no_retry()), Err(EAGAIN));
        assert_eq!(client.try_destroy(), Err(EBUSY));
        let spare = fx.mad(GET, 256)?;
        fx.key.destroy();
        assert_eq!(fx.responses.count(), 2);
        assert_eq!(fx.next_error()?, Some(ENODEV));
        assert_eq!(fx.next_error()?, Some(ENODEV));
        assert_eq!(send(&client, spare, &fx.peer), Err(ENODEV));
        Ok(())
    }

    #[test]
    fn reassembly_stops_at_max_size() -> Result {
        need_ip6!();
        let fx = Fixture::new()?;
        let server = fx.agent().max_size(2000);
        let _server = server.serve(&[GET], |mad, _| Some(mad))?;
        let client = fx.agent().max_size(1000).build()?;
        for (size, error) in [
            (1000, None),
            (1001, Some(EMSGSIZE)),
            (2000, Some(EMSGSIZE)),
            (2001, Some(ECONNABORTED)),
        ] {
            fx.ask(&client, GET, size, no_retry())?;
            assert_eq!(fx.next_error()?, error);
        }
        assert!(fx.settles());
        assert_eq!(client.try_destroy(), Ok(()));
        Ok(())
    }

    #[test]
    fn ipv4_carries_sends_and_refuses_requests() -> Result {
        let Some(core::net::IpAddr::V4(ip4)) = env().ip4() else {
            skip(c"needs an IPv4 address");
            return Ok(());
        };
        let mut fx = Fixture::new()?;
        let (_server, requests) = fx.listener()?;
        let client = fx.agent().build()?;
        fx.peer.path.gid = Some(ip4.to_ipv6_mapped());
        // Only the index of the IPv4 GID gives an address handle.
        let works = (0..=u8::MAX).any(|index| {
            fx.peer.path.source_gid_index = index;
            (fx.mad(GET, 9000)).is_ok_and(|mad| send(&client, mad, &fx.peer).is_ok())
        });
        assert!(works);
        let (mad, from) = requests.take()?;
        assert!(follows_pattern(&mad, 9000));
        assert_eq!(from, fx.peer);
        assert_eq!(fx.ask(&client, GET, 256, no_retry()), Err(EAFNOSUPPORT));
        Ok(())
    }

    #[test]
    fn a_method_is_free_once_its_agent_is_released() -> Result {
        let (fx, other) = (Fixture::new()?, Fixture::new()?);
        let serve = |on: &Fixture| on.agent().oui(fx.oui).serve(&[GET], |_, _| None);
        let destroyed = serve(&fx)?;
        destroyed.destroy();

        // The agent is dropped at the end of the statement.
        let released = release_of(&serve(&fx)?)?;
        released.take()?;

        let _closed = serve(&other)?;
        assert_eq!(serve(&fx).err(), Some(EADDRINUSE));
        drop(other);
        serve(&fx).map(drop)
    }

    #[test]
    fn callbacks_may_flush_ordinary_work() -> Result {
        let (fx, allowed) = (Fixture::new()?, Mailbox::new()?);
        let (served, sent) = (allowed.sender(), allowed.sender());
        let _server = fx.agent().serve(&[GET], move |_, _| {
            served(flush_ordinary_work());
            None
        })?;
        let client = fx.agent().build()?;
        client.send(fx.mad(GET, 256)?, &fx.peer, no_retry(), move |_, _| {
            sent(flush_ordinary_work())
        })?;
        assert!(allowed.take()? && allowed.take()?);
        Ok(())
    }

    #[test]
    fn bad_input_is_refused() -> Result {
        let fx = Fixture::new()?;
        let class = |class| MadAgent::builder(&fx.device, PORT, &fx.key, class);
        for bad in [
            class(0x01),
            class(0x50),
            class(CLASS),
            class(0x09).oui(fx.oui),
            fx.agent().oui(1 << 24),
            fx.agent().version(0x83),
            fx.agent().max_sends(1025),
            fx.agent().max_size(Mad::MAX_SIZE + 1),
            MadAgent::builder(&fx.device, 9, &fx.key, 0x09),
        ] {
            assert_eq!(bad.build().err(), Some(EINVAL));
        }
        let serve = |methods: &[u8]| fx.agent().serve(methods, |_, _| None);
        assert_eq!(serve(&[]).err(), Some(EINVAL));
        assert_eq!(serve(&[0x81]).err(), Some(EINVAL));
        let agent = serve(&[SET])?;
        assert_eq!(serve(&[GET, SET]).err(), Some(EADDRINUSE));

        assert_eq!(fx.ask(&agent, GET, 39, no_retry()), Err(EINVAL));
        assert_eq!(fx.ask(&agent, 0x81, 256, no_retry()), Err(EINVAL));
        assert_eq!(send(&agent, fx.mad(0x81, 300)?, &fx.peer), Err(EINVAL));
        let plain = class(0x09).build()?;
        assert_eq!(fx.ask(&plain, GET, 257, no_retry()), Err(EMSGSIZE));
        assert!(fx.settles());
        Ok(())
    }
}
