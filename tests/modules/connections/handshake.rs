// SPDX-License-Identifier: GPL-2.0

//! Connecting, accepting and rejecting; addresses, private data and the backlog.

use crate::{shim::*, *};
use core::net::Ipv6Addr;

static DATA: [u8; 256] = {
    let (mut bytes, mut at) = ([0; 256], 0);
    while at < bytes.len() {
        bytes[at] = !(at as u8);
        at += 1;
    }
    bytes
};

/// Whether the peer's data is `expected`, but for padding.
fn has_data(id: &CmId, expected: &[u8]) -> bool {
    let mut data = [0; 256];
    let len = id.peer_data(&mut data);
    let rest = data[..len].strip_prefix(expected);
    rest.is_some_and(|padding| padding.iter().all(|&byte| byte == 0))
}

/// For a test that counts IDs: those of the earlier tests go in the background.
fn rig_without_cm_ids() -> Result<Rig> {
    let rig = Rig::new()?;
    ensure!(eventually(|| cm_ids(&rig.device) == Ok(0)));
    Ok(rig)
}

/// A listener with room for one request, whose handler waits for a value in the first mailbox. The
/// second gets a value for each call.
fn listen_slowly(rig: &Rig) -> Result<(Listener, Mailbox<()>, Mailbox<()>)> {
    let (go, called, keep) = (Mailbox::new()?, Mailbox::new()?, Mailbox::new()?.sender());
    let (gate, call) = (go.clone(), called.sender());
    let listener = defaults(rig)
        .backlog(1)
        .listen(any_port(rig)?, move |request| {
            call(());
            gate.take()?;
            let queue = queue_for(&request)?;
            queue.accept(&[]).map(|()| keep(queue))
        })?;
    Ok((listener, go, called))
}

#[kunit_tests(ibal_cm_handshake)]
mod tests {
    use super::*;

    #[test]
    fn a_rejection_carries_its_reason() -> Result {
        on_both_transports(|rig| {
            let reject = |request: CmId| request.reject(b"no way");
            let listener = Listener::bind(&rig.client, any_port(rig)?, reject)?;
            let End { id, queue } = End::new(CmId::resolve(&rig.client, listener.local_addr())?)?;
            // Its flush comes ahead of the rejection, and must not hide it.
            let arrival = receive(&queue, 8)?;
            ensure!(queue.connect(b"may I") == Err(ECONNREFUSED));
            ensure!(has_data(&id, b"no way"));
            ensure!(end_of(&queue) == Some(EndReason::Rejected));
            ensure!(arrival.wait(limit())?.err() == Some(ECANCELED));
            Ok(())
        })
    }

    #[test]
    fn a_port_without_a_listener_refuses_without_a_reason() -> Result {
        on_both_transports(|rig| {
            let (listener, _) = listen_by_hand(rig)?;
            listener.destroy();
            let (end, outcome) = start_connect(rig, &listener)?;
            ensure!(outcome.take()? == Err(ECONNREFUSED));
            ensure!(end.id.peer_data(&mut [0; 8]) == 0);
            ensure!(end_of(&end.queue) == Some(EndReason::Rejected));
            Ok(())
        })
    }

    #[test]
    fn only_an_unanswered_request_can_be_rejected() -> Result {
        on_both_transports(|rig| {
            let (listener, requests) = listen_by_hand(rig)?;
            let (active, outcome) = start_connect(rig, &listener)?;
            let passive = End::new(requests.take()?)?;
            ensure!(active.id.reject(&[]) == Err(EINVAL));
            ensure!(passive.queue.connect(&[]) == Err(EINVAL));
            passive.queue.accept(&[])?;
            outcome.take()??;
            ensure!(passive.id.reject(&[]) == Err(EINVAL));
            ensure!(passive.queue.accept(&[]) == Err(EINVAL));
            ensure!(active.queue.connect(&[]) == Err(EINVAL));
            ensure!(Pair { active, passive }.talks()?);

            let (_active, outcome) = start_connect(rig, &listener)?;
            let passive = End::new(requests.take()?)?;
            passive.id.reject(&[])?;
            ensure!(passive.id.reject(&[]) == Err(ENODEV));
            ensure!(passive.queue.accept(&[]) == Err(ENODEV));
            ensure!(end_of(&passive.queue) == Some(EndReason::Rejected));
            ensure!(outcome.take()? == Err(ECONNREFUSED));
            Ok(())
        })
    }

    #[test]
    fn private_data_fits_up_to_its_limit_and_more_loses_nothing() -> Result {
        on_both_transports(|rig| {
            let limits = rig.device.limits();
            let (ask, answer) = (limits.max_connect_data, limits.max_accept_data);
            let refuse = limits.max_reject_data;
            let expected = if rig.is_siw() {
                [251; 3]
            } else {
                [56, 196, 148]
            };
            ensure!([ask, answer, refuse] == expected);

            let (listener, requests) = listen_by_hand(rig)?;
            let active = End::new(CmId::resolve(&rig.client, listener.local_addr())?)?;
            ensure!(active.queue.connect(&DATA[..=ask]) == Err(EMSGSIZE));
            let queue = active.queue.clone();
            let outcome = spawn(move || queue.connect(&DATA[..ask]))?;
            let passive = End::new(requests.take()?)?;
            ensure!(passive.id.reject(&DATA[..=refuse]) == Err(EMSGSIZE));
            ensure!(passive.queue.accept(&DATA[..=answer]) == Err(EMSGSIZE));
            passive.queue.accept(&DATA[..answer])?;
            outcome.take()??;
            ensure!(has_data(&passive.id, &DATA[..ask]) && has_data(&active.id, &DATA[..answer]));
            ensure!(Pair { active, passive }.talks()?);

            let (active, outcome) = start_connect(rig, &listener)?;
            requests.take()?.reject(&DATA[..refuse])?;
            ensure!(outcome.take()? == Err(ECONNREFUSED) && has_data(&active.id, &DATA[..refuse]));
            Ok(())
        })
    }

    #[test]
    fn both_ends_agree_on_the_addresses() -> Result {
        on_both_transports(|rig| {
            let server = Server::new(defaults(rig), any_port(rig)?)?;
            let address = server.listener.local_addr();
            ensure!(address.ip() == ip_of(rig)? && address.port() != 0);
            let Pair { active, passive } = server.connect(defaults(rig))?;
            active.queue.destroy();
            ensure!(end_of(&passive.queue) == Some(EndReason::Disconnected));
            ensure!(active.id.peer_addr() == address && passive.id.local_addr() == address);
            let source = active.id.local_addr();
            ensure!(source.ip() == address.ip() && ![0, address.port()].contains(&source.port()));
            ensure!(passive.id.peer_addr() == source);
            Ok(())
        })
    }

    #[test]
    fn port_0_on_both_families_is_one_port() -> Result {
        let rig = Rig::new()?;
        let server = Server::new(defaults(&rig), (Ipv6Addr::UNSPECIFIED, 0).into())?;
        let bound = server.listener.local_addr();
        assert!(bound.ip().is_unspecified() && bound.port() != 0);
        for ip in [env().ip4(), env().ip6(), env().siw_ip4()]
            .into_iter()
            .flatten()
        {
            let address = (ip, bound.port()).into();
            let pair = server.connect_to(defaults(&rig), address)?;
            assert_eq!(pair.passive.id.local_addr(), address);
            assert_eq!(pair.passive.id.peer_addr(), pair.active.id.local_addr());
        }
        Ok(())
    }

    #[test]
    fn the_accepting_side_may_send_first_and_is_answered_at_once() -> Result {
        let rig = Rig::new()?;
        let (listener, requests) = listen_by_hand(&rig)?;
        for _ in 0..10 {
            let (active, outcome) = start_connect(&rig, &listener)?;
            let passive = End::new(requests.take()?)?;
            // This closure may run before the connect has returned.
            let (queue, echoed) = (active.queue.clone(), Mailbox::new()?);
            let post = echoed.sender();
            active.queue.recv(Buffer::new(8)?, move |_, message| {
                post(queue.send(message, |_, _| ()).map_err(Error::from))
            })?;
            let (echo, greeting) = (receive(&passive.queue, 8)?, buffer_of(b"first")?);

            passive.queue.accept(&[])?;
            // A QP that is not yet ready would drop the message.
            assert!(query_qp(&rig.device, active.queue.number())?.ready_to_send);
            passive.queue.send(greeting, |_, _| ())?;
            assert_eq!(echoed.take()?, Ok(()));
            assert_eq!(&*echo.wait(limit())??, b"first");
            assert_eq!(outcome.take()?, Ok(()));
        }
        Ok(())
    }

    #[test]
    fn an_accept_stops_waiting_for_a_slow_peer_and_loses_nothing() -> Result {
        let rig = Rig::new()?;
        let (listener, requests) = listen_by_hand(&rig)?;
        let (active, outcome) = start_connect(&rig, &listener)?;
        let passive = End::new(requests.take()?)?;
        let (queue, _short) = (passive.queue.clone(), Timeout::Establish.shorten(10));

        hold_cm_events(&rig.device, &active.queue, true)?;
        let accepted = spawn(move || queue.accept(&[])).and_then(|it| it.take());
        let peer = query_qp(&rig.device, active.queue.number());
        hold_cm_events(&rig.device, &active.queue, false)?;

        assert_eq!((accepted?, peer?.ready_to_send), (Ok(()), false));
        assert_eq!(outcome.take()?, Ok(()));
        assert!(Pair { active, passive }.talks()?);
        Ok(())
    }

    #[test]
    fn a_full_backlog_makes_the_peer_retry_unless_it_is_iwarp() -> Result {
        on_both_transports(|rig| {
            let (listener, go, called) = listen_slowly(rig)?;
            let first = start_connect(rig, &listener)?;
            called.take()?;
            let dropped = dropped_requests();
            let others = [
                start_connect(rig, &listener)?,
                start_connect(rig, &listener)?,
            ];
            ensure!(eventually(|| dropped_requests() != dropped));
            (0..3).for_each(|_| go.post(()));

            first.1.take()??;
            let outcomes = [others[0].1.take()?, others[1].1.take()?];
            let overflow = if rig.is_siw() {
                Err(ECONNREFUSED)
            } else {
                Ok(())
            };
            ensure!(outcomes == [Ok(()), overflow] || outcomes == [overflow, Ok(())]);
            Ok(())
        })
    }

    #[test]
    fn of_140_peers_of_a_busy_handler_128_wait_and_all_are_answered() -> Result {
        let rig = rig_without_cm_ids()?;
        let (go, called) = (Mailbox::new()?, Mailbox::new()?);
        let (gate, call) = (go.clone(), called.sender());
        let listener = Listener::bind(&rig.client, any_port(&rig)?, move |request| {
            call(());
            // A repeated request that crosses its rejection comes here again.
            eventually(|| gate.count() != 0);
            request.reject(b"seen")
        })?;
        // This is the slow part, so it comes before any request's time-out runs.
        let (mut ends, cq) = (KVec::new(), Cq::new(&rig.device, 4096, Poll::Workqueue)?);
        for _ in 0..140 {
            let id = CmId::resolve(&rig.client, listener.local_addr())?;
            let builder = Queue::builder(&rig.domain).send_depth(1).recv_depth(1);
            let queue = builder.cq(&cq).connected(&id)?;
            ends.push(End { id, queue }, GFP_KERNEL)?;
        }
        let (before, dropped) = (cm_ids(&rig.device)?, dropped_requests());
        let mut peers = KVec::new();
        for end in ends {
            let queue = end.queue.clone();
            peers.push((end, spawn(move || queue.connect(&[]))?), GFP_KERNEL)?;
            if peers.len() == 1 {
                called.take()?;
            } else if peers.len() == 1 + 128 {
                assert!(eventually(|| cm_ids(&rig.device) == Ok(before + 129)));
                assert_eq!(dropped_requests(), dropped);
            }
        }
        assert!(eventually(|| dropped_requests() != dropped));
        go.post(());
        for (end, outcome) in &peers {
            assert_eq!(outcome.take()?, Err(ECONNREFUSED));
            assert!(has_data(&end.id, b"seen"));
        }
        Ok(())
    }

    #[test]
    fn a_request_that_its_peer_gives_up_leaves_the_backlog() -> Result {
        let rig = rig_without_cm_ids()?;
        let (listener, go, called) = listen_slowly(&rig)?;
        let first = start_connect(&rig, &listener)?;
        called.take()?;
        let before = cm_ids(&rig.device)?;
        let (second, outcome) = start_connect(&rig, &listener)?;
        assert!(eventually(|| cm_ids(&rig.device) == Ok(before + 2)));
        second.id.destroy();
        assert_eq!(outcome.take()?, Err(ENODEV));
        assert!(eventually(|| cm_ids(&rig.device) == Ok(before)));

        go.post(());
        assert_eq!(first.1.take()?, Ok(()));
        listener.destroy();
        assert_eq!(called.count(), 0);
        rig.client.close();
        Ok(())
    }
}
