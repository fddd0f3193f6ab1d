// SPDX-License-Identifier: GPL-2.0

//! What each option does to the QPs, and which values are refused.

use crate::{shim::*, *};
use core::net::{Ipv4Addr, Ipv6Addr};

/// The attributes of the active side's QP, and of the passive side's.
fn attrs_of(rig: &Rig, pair: &Pair) -> Result<[QpAttr; 2]> {
    let query = |end: &End| query_qp(&rig.device, end.queue.number());
    Ok([query(&pair.active)?, query(&pair.passive)?])
}

#[kunit_tests(ibal_cm_options)]
mod tests {
    use super::*;

    #[test]
    fn by_default_a_send_waits_briefly_and_often_for_a_late_receive() -> Result {
        let rig = Rig::new()?;
        let (pair, limits) = (connected(&rig)?, rig.device.limits());
        for attr in attrs_of(&rig, &pair)? {
            assert_eq!((attr.rnr_timer, attr.rnr_retries, attr.retries), (12, 7, 6));
            let depth = limits
                .max_initiator_depth
                .min(limits.max_responder_resources);
            assert_eq!(attr.initiator_depth, depth);
        }
        let (promise, sent) = Pending::new()?;
        let message = buffer_of(b"early")?;
        pair.active
            .queue
            .send(message, |sent, _| promise.keep(sent))?;
        sleep_ms(20);
        let arrival = receive(&pair.passive.queue, 8)?;
        assert_eq!(&*arrival.wait(limit())??, b"early");
        sent.wait(limit())?
    }

    #[test]
    fn each_option_reaches_the_qp_that_it_is_for() -> Result {
        let rig = Rig::new()?;
        let passive = defaults(&rig)
            .ack_timeout(Delta::from_secs(8))
            .rnr_timer(Delta::from_millis(1))
            .rnr_retries(5)
            .initiator_depth(16)
            .responder_resources(2);
        let active = defaults(&rig)
            .tos(0x68)
            .ack_timeout(Delta::from_secs(4))
            .retries(3)
            .rnr_timer(Delta::from_micros(30))
            .rnr_retries(4)
            .initiator_depth(8)
            .responder_resources(4);
        let pair = Server::new(passive, any_port(&rig)?)?.connect(active)?;
        let active = QpAttr {
            ready_to_send: true,
            traffic_class: 0x68,
            ack_timeout: 20,
            retries: 3,
            rnr_timer: 3,
            rnr_retries: 5,
            initiator_depth: 2,
            responder_resources: 4,
        };
        let passive = QpAttr {
            ack_timeout: 21,
            rnr_timer: 14,
            rnr_retries: 4,
            initiator_depth: 4,
            responder_resources: 2,
            ..active
        };
        assert_eq!(attrs_of(&rig, &pair)?, [active, passive]);
        Ok(())
    }

    #[test]
    fn a_connection_to_its_own_address_has_the_loopback_ack_timeout() -> Result {
        let rig = Rig::new()?;
        let pair = Server::new(defaults(&rig), any_port(&rig)?)?.connect(defaults(&rig))?;
        // The hour that `ibal_test_env` sets, rounded down. The path would give 17.
        let timeouts = attrs_of(&rig, &pair)?.map(|attr| attr.ack_timeout);
        assert_eq!(timeouts, [29, 29]);
        Ok(())
    }

    #[test]
    fn the_rnr_timer_is_rounded_up_at_both_ends_of_its_range() -> Result {
        let rig = Rig::new()?;
        let server = Server::new(defaults(&rig), any_port(&rig)?)?;
        for (micros, code) in [(1, 1), (11, 2), (491_520, 31), (491_521, 0), (655_360, 0)] {
            let pair = server.connect(defaults(&rig).rnr_timer(Delta::from_micros(micros)))?;
            assert_eq!(attrs_of(&rig, &pair)?[0].rnr_timer, code);
        }
        Ok(())
    }

    #[test]
    fn a_connection_with_every_option_works_on_both_transports() -> Result {
        on_both_transports(|rig| {
            let net = NetNamespace::current()?;
            let options = || {
                let builder = defaults(rig).net(&net).tos(0x20).ack_timeout(NEVER);
                let builder = builder.rnr_timer(Delta::from_millis(5)).rnr_retries(6);
                builder.initiator_depth(2).responder_resources(2)
            };
            let source = (ip_of(rig)?, fresh_port()).into();
            let active = || options().source(source).retries(7);
            let server = Server::new(options().backlog(4096), any_port(rig)?)?;
            let pair = server.connect(active().resolve_timeout(NEVER).connect_timeout(NEVER))?;
            ensure!(pair.active.id.local_addr() == source && pair.passive.id.peer_addr() == source);
            ensure!(attrs_of(rig, &pair)?
                .iter()
                .all(|attr| attr.initiator_depth == 2));
            ensure!(pair.talks()?);
            ensure!(server.connect(active()).err() == Some(EADDRINUSE));
            Ok(())
        })
    }

    #[test]
    fn without_rnr_retries_a_send_that_finds_no_receive_ends_the_queue() -> Result {
        let rig = Rig::new()?;
        let server = Server::new(defaults(&rig).rnr_retries(0), any_port(&rig)?)?;
        let Pair { active, passive } = server.connect(defaults(&rig))?;
        let message = buffer_of(b"early")?;
        let sent = wait(|done| active.queue.send(message, |sent, _| done.keep(sent)))?;
        let error = sent.err().ok_or(EINVAL)?;
        assert_eq!(end_of(&active.queue), Some(EndReason::WorkRequest(error)));
        assert_eq!(end_of(&passive.queue), Some(EndReason::Disconnected));
        Ok(())
    }

    #[test]
    fn a_read_from_a_peer_that_serves_none_is_refused() -> Result {
        let rig = Rig::new()?;
        let (address, rkey) = (0, 0xdead00);
        let from = Remote { address, rkey };
        for (of_server, of_client) in [(0, 1), (1, 0)] {
            let server = defaults(&rig).responder_resources(of_server);
            let server = Server::new(server, any_port(&rig)?)?;
            let pair = server.connect(defaults(&rig).responder_resources(of_client))?;
            let End { queue, .. } = if of_server == 0 {
                &pair.active
            } else {
                &pair.passive
            };
            assert_eq!(rdma_read(queue, from, 8).err(), Some(EOPNOTSUPP));
            let added = queue.post(wr::fetch_add(Buffer::new(8)?, from, 1), |_, _| ());
            assert_eq!(added.map_err(Error::from), Err(EOPNOTSUPP));
            assert!(pair.talks()?);
        }
        Ok(())
    }

    #[test]
    fn a_connect_that_gets_no_answer_times_out() -> Result {
        on_both_transports(|rig| {
            let (listener, _requests) = listen_by_hand(rig)?;
            let impatient = defaults(rig).connect_timeout(Delta::from_millis(100));
            let end = End::new(impatient.resolve(listener.local_addr())?)?;
            ensure!(end.queue.connect(&[]) == Err(ETIMEDOUT));
            ensure!(end_of(&end.queue) == Some(EndReason::Unreachable));
            Ok(())
        })
    }

    #[test]
    fn an_address_that_nobody_has_is_unreachable() -> Result {
        // The script turns ARP on for siw's dummy interface, where nothing answers.
        let rig = Rig::open(c"test", env().siw_device())?;
        let IpAddr::V4(own) = ip_of(&rig)? else {
            return Err(EAFNOSUPPORT);
        };
        let nobody = (Ipv4Addr::from_bits(own.to_bits() + 1), 7).into();
        let impatient = defaults(&rig).resolve_timeout(Delta::from_millis(10));
        assert_eq!(impatient.resolve(nobody).err(), Some(EHOSTUNREACH));
        let from_nobody = defaults(&rig).source(nobody).resolve(any_port(&rig)?);
        assert_eq!(from_nobody.err(), Some(EADDRNOTAVAIL));
        Ok(())
    }

    #[test]
    fn options_out_of_range_or_for_the_other_side_are_refused() -> Result {
        let rig = Rig::new()?;
        let (address, new) = (any_port(&rig)?, || defaults(&rig));
        let resolve = |options: CmBuilder<'_>| options.resolve(address).err();
        let listen = |options: CmBuilder<'_>| options.listen(address, |_| Ok(())).err();
        let out_of_range: [fn(CmBuilder<'_>) -> CmBuilder<'_>; 11] = [
            |it| it.resolve_timeout(Delta::ZERO),
            |it| it.connect_timeout(Delta::from_secs(-1)),
            |it| it.ack_timeout(Delta::ZERO),
            |it| it.ack_timeout(Delta::from_secs(8797)),
            |it| it.retries(8),
            |it| it.rnr_timer(Delta::ZERO),
            |it| it.rnr_timer(Delta::from_micros(655_361)),
            |it| it.rnr_retries(8),
            |it| it.initiator_depth(0),
            |it| it.backlog(0),
            |it| it.backlog(4097),
        ];
        for set in out_of_range {
            assert_eq!([resolve(set(new())), listen(set(new()))], [Some(EINVAL); 2]);
        }
        assert_eq!(resolve(new().backlog(1)), Some(EINVAL));
        let other_family = (Ipv6Addr::UNSPECIFIED, 0).into();
        assert_eq!(resolve(new().source(other_family)), Some(EINVAL));
        assert_eq!(listen(new().source(address)), Some(EINVAL));
        assert_eq!(listen(new().retries(1)), Some(EINVAL));
        assert_eq!(listen(new().resolve_timeout(NEVER)), Some(EINVAL));
        assert_eq!(listen(new().connect_timeout(NEVER)), Some(EINVAL));
        assert_eq!([resolve(new()), listen(new())], [None; 2]);
        Ok(())
    }
}
