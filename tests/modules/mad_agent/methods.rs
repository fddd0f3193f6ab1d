// SPDX-License-Identifier: GPL-2.0

//! What a response's method and status mean.

use crate::*;
use kernel::time::{Instant, Monotonic};

const BUSY: u16 = 1;

/// A server that is busy for its first `count` requests, and the transaction ID of each request.
fn busy_server(fx: &Fixture, count: usize) -> Result<(MadAgent, Mailbox<u64>)> {
    let (tids, mut left) = (Mailbox::new()?, count);
    let post = tids.sender();
    let server = fx.agent().serve(&[GET], move |mut mad, _| {
        let header = MadHeader::of_mut(mad.bytes_mut()).ok()?;
        post(header.transaction_id());
        if left != 0 {
            left -= 1;
            header.set_status(BUSY);
            // Every other one goes by RMPP, if the request did.
            (left % 2 == 0).then(|| mad.resize(256));
        }
        Some(mad)
    })?;
    Ok((server, tids))
}

/// The method and the attribute modifier of an echo of `method`, as a UD queue sees it.
fn answer_to(fx: &Fixture, class: u8, method: u8) -> Result<(u8, u32)> {
    const QP1_QKEY: u32 = 0x8001_0000;
    // ib_cm has the CM's class in version 2.
    let builder = MadAgent::builder(&fx.device, PORT, &fx.key, class).version(3);
    let server = builder.serve(&[method], |mad, _| Some(mad))?;
    let queue = Queue::builder(&fx.domain).datagram(PORT, QP1_QKEY)?;
    let (arrival, mut request) = (receive(&queue, 296)?, Buffer::new(256)?);
    let header = MadHeader::of_mut(&mut request)?.set_base_version(1);
    header
        .set_class(class)
        .set_class_version(3)
        .set_method(method);
    let address = Address::new(&fx.domain, &fx.peer.path)?;
    let to = Destination {
        qkey: QP1_QKEY,
        ..destination(&address, 1)
    };
    queue.send_to(request, &to, |_, _| ())?;
    let response = arrival.wait(limit())??;
    server.destroy();
    let header = MadHeader::of(&response[40..])?;
    Ok((header.method(), header.attribute_modifier()))
}

#[kunit_tests(ibal_agent_methods)]
mod tests {
    use super::*;

    #[test]
    fn each_method_has_the_response_of_the_specification() -> Result {
        let fx = Fixture::new()?;
        for (class, method, response) in [
            (0x03, GET, (0x81, 0)),
            (0x03, SET, (0x81, 0)),
            (0x03, 0x06, (0x86, 0)),
            (0x03, 0x12, (0x92, 0)),
            (0x03, 0x13, (0x92, 0)),
            (0x03, 0x14, (0x94, 0)),
            (0x03, 0x15, (0x95, 0)),
            (0x05, 0x03, (0x03, 1)),
            (0x06, 0x05, (0x07, 0)),
            (0x09, 0x13, (0x93, 0)),
        ] {
            assert_eq!(answer_to(&fx, class, method), Ok(response));
        }
        Ok(())
    }

    #[test]
    fn a_busy_peer_is_asked_anew_after_a_pause() -> Result {
        need_ip6!();
        for size in [256, 1000] {
            let fx = Fixture::new()?;
            let ((_server, tids), client) = (busy_server(&fx, 2)?, fx.agent().build()?);
            let start = Instant::<Monotonic>::now();
            fx.ask(&client, GET, size, Retry::new(NEVER, 2))?;
            let response = fx.responses.take()??;
            assert!(start.elapsed().as_millis() >= 100 + 200);
            assert!(follows_pattern(&response, size));
            let header = MadHeader::of(response.bytes())?;
            let seen = [tids.take()?, tids.take()?, tids.take()?];
            assert!(seen[0] != seen[1] && seen[1] != seen[2] && tids.count() == 0);
            assert_eq!((header.status(), header.transaction_id()), (0, seen[2]));
        }
        Ok(())
    }

    #[test]
    fn the_last_busy_answer_is_the_response() -> Result {
        need_ip6!();
        for (size, retries) in [(256, 0), (256, 2), (1000, 2)] {
            let fx = Fixture::new()?;
            let ((_server, tids), client) = (busy_server(&fx, 9)?, fx.agent().build()?);
            fx.ask(&client, GET, size, Retry::new(NEVER, retries))?;
            assert_eq!(MadHeader::of(fx.responses.take()??.bytes())?.status(), BUSY);
            assert_eq!(tids.count(), 1 + retries as usize);
        }
        Ok(())
    }

    #[test]
    fn a_request_to_a_busy_peer_can_be_cancelled() -> Result {
        need_ip6!();
        let fx = Fixture::new()?;
        let ((_server, tids), client) = (busy_server(&fx, usize::MAX)?, fx.agent().build()?);
        let id = fx.ask(&client, GET, 256, Retry::new(NEVER, u32::MAX))?;
        assert!(eventually(|| tids.count() >= 2));
        client.cancel(id)?;
        assert_eq!(fx.next_error()?, Some(ECANCELED));
        Ok(())
    }
}
