// SPDX-License-Identifier: GPL-2.0

//! The outcome of every event of `rdma_cm`, a QP, a CQ, a port or a device.

use crate::{shim::*, *};

const HARMLESS_CM_EVENTS: [&CStr; 11] = [
    c"ADDR_RESOLVED",
    c"ROUTE_RESOLVED",
    c"CONNECT_RESPONSE",
    c"ESTABLISHED",
    c"MULTICAST_JOIN",
    c"MULTICAST_ERROR",
    c"TIMEWAIT_EXIT",
    c"ADDRINFO_RESOLVED",
    c"ADDRINFO_ERROR",
    c"USER",
    c"INTERNAL",
];

/// With the error of a connect that the event interrupts.
const FAILING_CM_EVENTS: [(&CStr, Error, EndReason); 8] = [
    (c"ADDR_ERROR", EHOSTUNREACH, EndReason::Unreachable),
    (c"ROUTE_ERROR", EHOSTUNREACH, EndReason::Unreachable),
    (c"UNREACHABLE", EHOSTUNREACH, EndReason::Unreachable),
    (c"CONNECT_ERROR", ECONNABORTED, EndReason::Fatal),
    (c"REJECTED", ECONNREFUSED, EndReason::Rejected),
    (c"DISCONNECTED", ECONNRESET, EndReason::Disconnected),
    (c"ADDR_CHANGE", EADDRNOTAVAIL, EndReason::AddressChanged),
    (c"DEVICE_REMOVAL", ENODEV, EndReason::DeviceRemoved),
];

const HARMLESS_QP_EVENTS: [&CStr; 5] = [
    c"COMM_EST",
    c"SQ_DRAINED",
    c"PATH_MIG",
    c"PATH_MIG_ERR",
    c"QP_LAST_WQE_REACHED",
];
const FAILING_QP_EVENTS: [&CStr; 4] = [c"QP_FATAL", c"QP_REQ_ERR", c"QP_ACCESS_ERR", c"CQ_ERR"];

/// Keeps the events of the device under test.
struct Recorder(Mailbox<Event>);

impl ClientOps for Recorder {
    fn event(&self, device: &Device, event: Event) {
        if is_named(device, env().device()) {
            self.0.post(event);
        }
    }
}

#[kunit_tests(ibal_cm_events)]
mod tests {
    use super::*;

    #[test]
    fn harmless_events_leave_a_connection_working() -> Result {
        on_both_transports(|rig| {
            let pair = connected(rig)?;
            for queue in [&pair.active.queue, &pair.passive.queue] {
                for event in HARMLESS_CM_EVENTS {
                    cm_event(&rig.device, queue, event)?;
                }
                ensure!(cm_event(&rig.device, queue, c"CONNECT_REQUEST") == Err(EINVAL));
                for event in HARMLESS_QP_EVENTS {
                    qp_event(&rig.device, queue, event)?;
                }
            }
            ensure!(pair.talks()?);
            ensure!(pair.active.id.is_live() && pair.active.queue.end_reason().is_none());
            Ok(())
        })
    }

    #[test]
    fn each_other_cm_event_ends_a_connection_with_its_reason() -> Result {
        on_both_transports(|rig| {
            let server = Server::new(defaults(rig), any_port(rig)?)?;
            for (event, _, reason) in FAILING_CM_EVENTS {
                let Pair { active, passive } = server.connect(defaults(rig))?;
                let arrival = receive(&passive.queue, 8)?;
                cm_event(&rig.device, &passive.queue, event)?;
                ensure!(arrival.wait(limit())?.err() == Some(ECANCELED));
                ensure!(end_of(&passive.queue) == Some(reason));
                ensure!(end_of(&active.queue) == Some(EndReason::Disconnected));
            }
            Ok(())
        })
    }

    #[test]
    fn each_of_those_fails_a_connect_with_its_errno() -> Result {
        let rig = Rig::new()?;
        let (listener, requests) = listen_by_hand(&rig)?;
        for (event, error, reason) in FAILING_CM_EVENTS {
            let (active, outcome) = start_connect(&rig, &listener)?;
            let request = requests.take()?;
            cm_event(&rig.device, &active.queue, event)?;
            assert_eq!(outcome.take()?, Err(error));
            assert_eq!(end_of(&active.queue), Some(reason));
            assert!(eventually(|| !request.is_live()));
        }
        Ok(())
    }

    #[test]
    fn an_error_of_the_qp_or_its_cq_ends_an_idle_connection() -> Result {
        on_both_transports(|rig| {
            let server = Server::new(defaults(rig), any_port(rig)?)?;
            for event in FAILING_QP_EVENTS {
                let Pair { active, passive } = server.connect(defaults(rig))?;
                qp_event(&rig.device, &active.queue, event)?;
                ensure!(end_of(&active.queue) == Some(EndReason::Fatal));
                ensure!(end_of(&passive.queue) == Some(EndReason::Disconnected));
            }
            Ok(())
        })
    }

    #[test]
    fn an_error_of_a_cq_ends_its_queues_and_no_other() -> Result {
        on_devices(&[env().device(), MOCK_BOUNCE], &|rig| {
            let cq = Cq::new(&rig.device, 8, Poll::Workqueue)?;
            let first = rig.queue().cq(&cq).loopback(PORT)?;
            let second = rig.queue().cq(&cq).datagram(PORT, QKEY)?;
            let other = rig.loopback()?;
            qp_event(&rig.device, &first, c"CQ_ERR")?;
            ensure!([end_of(&first), end_of(&second)] == [Some(EndReason::Fatal); 2]);
            ensure!(!cq.is_live() && carries(&other, &other, b"alive")?);
            Ok(())
        })
    }

    #[test]
    fn a_write_with_a_bad_key_ends_both_sides() -> Result {
        on_both_transports(|rig| {
            let Pair { active, passive } = connected(rig)?;
            let (address, rkey) = (0, 0xdead00);
            let written = rdma_write(&active.queue, Remote { address, rkey }, b"stray");
            let reasons = [end_of(&active.queue), end_of(&passive.queue)];
            ensure!(reasons
                .iter()
                .all(|it| it.is_some_and(|it| it != EndReason::Destroyed)));
            // iWARP completes a write before the peer has seen it. rxe tells the peer's ULP before
            // it sends the NAK, which the peer's teardown can then suppress.
            ensure!(rig.is_siw() || [Err(EACCES), Err(ECANCELED)].contains(&written));
            let sent = active.queue.send(Buffer::new(8)?, |_, _| ());
            ensure!(sent.map_err(Error::from) == Err(ENODEV));
            Ok(())
        })
    }

    #[test]
    fn a_failed_work_request_is_the_reason_by_the_time_of_its_closure() -> Result {
        on_devices(&[MOCK_BOUNCE], &|rig| {
            let (queue, source) = (rig.loopback()?, Buffer::new(8)?);
            let (own, address, rkey) = (queue.clone(), 0, 0xdead00);
            let seen = wait(|done| {
                queue.write(source, Remote { address, rkey }, move |written, _| {
                    done.keep((written, own.end_reason()))
                })
            })?;
            ensure!(seen == (Err(EACCES), Some(EndReason::WorkRequest(EACCES))));
            Ok(())
        })
    }

    #[test]
    fn the_side_that_leaves_is_destroyed_and_the_other_disconnected() -> Result {
        on_both_transports(|rig| {
            let Pair { active, passive } = connected(rig)?;
            // On iWARP, its flush comes ahead of the disconnect.
            let arrival = receive(&active.queue, 8)?;
            passive.queue.destroy();
            ensure!(passive.queue.end_reason() == Some(EndReason::Destroyed));
            ensure!(arrival.wait(limit())?.err() == Some(ECANCELED));
            ensure!(end_of(&active.queue) == Some(EndReason::Disconnected));
            Ok(())
        })
    }

    #[test]
    fn port_events_reach_the_client_and_end_no_connection() -> Result {
        let (rig, events) = (Rig::new()?, Mailbox::new()?);
        let _client = open_client(c"recorder", Recorder(events.clone()))?;
        let server = Server::new(defaults(&rig), any_port(&rig)?)?;
        let pair = server.connect(defaults(&rig))?;
        // ibal does not report this one, or the first below would not be the first.
        port_event(&rig.device, c"DEVICE_SPEED_CHANGE")?;
        for (name, event) in [
            (c"PORT_ERR", Event::PortDown(PORT)),
            (c"PORT_ACTIVE", Event::PortUp(PORT)),
            (c"LID_CHANGE", Event::PortChanged(PORT)),
            (c"PKEY_CHANGE", Event::PortChanged(PORT)),
            (c"SM_CHANGE", Event::PortChanged(PORT)),
            (c"CLIENT_REREGISTER", Event::PortChanged(PORT)),
        ] {
            port_event(&rig.device, name)?;
            assert_eq!(events.take()?, event);
        }
        assert!(pair.talks()? && server.connect(defaults(&rig))?.talks()?);
        Ok(())
    }

    #[test]
    fn a_fatal_error_of_the_device_ends_its_idle_queues() -> Result {
        let (rig, bystander) = (Rig::open(c"test", env().siw_device())?, Rig::new()?);
        let (pair, other) = (connected(&rig)?, bystander.loopback()?);
        port_event(&rig.device, c"DEVICE_FATAL")?;
        // One end may hear of the other's end first.
        let reasons = [end_of(&pair.active.queue), end_of(&pair.passive.queue)];
        assert!(reasons.contains(&Some(EndReason::Fatal)) && !reasons.contains(&None));
        assert!(carries(&other, &other, b"alive")?);

        on_devices(&[MOCK_BOUNCE], &|rig| {
            let queue = rig.loopback()?;
            port_event(&rig.device, c"DEVICE_FATAL")?;
            ensure!(end_of(&queue) == Some(EndReason::Fatal));
            Ok(())
        })
    }
}
