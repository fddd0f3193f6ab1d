// SPDX-License-Identifier: GPL-2.0

//! A device's limits and its ports, and that each limit is where it says.

use crate::*;
use core::net::Ipv6Addr;

fn limit_mock_messages(bytes: u32) {
    // SAFETY: That is the function's type.
    unsafe {
        with_mock(c"ibal_mock_limit_messages", |set: extern "C" fn(u32)| {
            set(bytes)
        })
    };
}

#[kunit_tests(ibal_device_attrs)]
mod tests {
    use super::*;

    #[test]
    fn an_infiniband_device_tells_what_its_driver_does() -> Result {
        on_devices(&[MOCK_BOUNCE], &|rig| {
            let limits = rig.device.limits();
            ensure!(rig.device.transport() == Transport::InfiniBand);
            ensure!((limits.max_queue_depth, limits.max_cq_entries) == (1024, 4096));
            ensure!((limits.max_mr_pages, limits.comp_vectors) == (256, 1));
            ensure!((limits.max_initiator_depth, limits.max_responder_resources) == (1, 1));

            let port = rig.device.query_port(PORT)?;
            ensure!((port.state, port.link_layer) == (PortState::Active, LinkLayer::InfiniBand));
            ensure!((port.mtu, port.lid) == (4096, 7));
            ensure!(*port.pkeys == [0xffff, 0x8001, 0]);
            let address = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 7);
            ensure!(matches!(*port.gids, [gid] if gid.index == 0 && gid.address == address));
            ensure!(port.gids.iter().all(|gid| gid.in_init_net && !gid.roce_v2));
            Ok(())
        })
    }

    #[test]
    fn rxe_and_siw_tell_their_transports_and_addresses() -> Result {
        on_both_transports(|rig| {
            let (limits, port) = (rig.device.limits(), rig.device.query_port(PORT)?);
            ensure!(port.state == PortState::Active && port.max_message_size != 0);
            ensure!(limits.max_send_sges > 1 && limits.max_recv_sges > 1);
            ensure!(limits.comp_vectors != 0 && limits.max_srq_depth != 0);
            ensure!(limits.atomics != rig.is_siw() && port.pkeys.is_empty() == rig.is_siw());
            ensure!((rig.device.transport() == Transport::Iwarp) == rig.is_siw());
            if rig.is_siw() || rig.is_rxe() {
                ensure!((port.link_layer, port.lid) == (LinkLayer::Ethernet, 0));
            }
            if rig.is_rxe() {
                let path = CmId::resolve(&rig.client, any_port(rig)?)?.path()?;
                let source = port
                    .gids
                    .iter()
                    .find(|gid| gid.index == path.source_gid_index);
                let source = source.ok_or(ENOENT)?;
                ensure!(source.address.to_canonical() == ip_of(rig)? && source.roce_v2);
            }
            Ok(())
        })
    }

    #[test]
    fn a_port_that_is_not_there_is_an_error_and_the_limits_stay() -> Result {
        let Rig { device, client, .. } = Rig::new()?;
        for port in [0, device.ports().end() + 1, u32::MAX] {
            assert_eq!(device.query_port(port).err(), Some(EINVAL));
        }
        let limits = device.limits();
        client.close();
        assert_eq!(device.query_port(PORT).err(), Some(ENODEV));
        assert_eq!(device.limits(), limits);
        Ok(())
    }

    #[test]
    fn queues_and_cqs_are_as_deep_as_the_limits_say() -> Result {
        on_devices(&[MOCK_BOUNCE], &|rig| {
            let limits = rig.device.limits();
            let (depth, entries) = (limits.max_queue_depth, limits.max_cq_entries);
            rig.queue()
                .send_depth(depth)
                .recv_depth(depth)
                .loopback(PORT)?;
            ensure!(rig.queue().send_depth(depth + 1).loopback(PORT).err() == Some(EINVAL));
            ensure!(rig.queue().recv_depth(depth + 1).loopback(PORT).err() == Some(EINVAL));
            Cq::new(&rig.device, entries, Poll::Workqueue)?;
            ensure!(Cq::new(&rig.device, entries + 1, Poll::Workqueue).err() == Some(EINVAL));
            Ok(())
        })
    }

    #[test]
    fn a_message_past_the_ports_limit_is_refused_and_loses_nothing() -> Result {
        on_devices(&[MOCK_BOUNCE], &|rig| {
            ensure!(rig.device.query_port(PORT)?.max_message_size == 1 << 31);
            limit_mock_messages(1000);
            let (port, queue) = (rig.device.query_port(PORT), rig.loopback());
            limit_mock_messages(0);
            ensure!(port?.max_message_size == 1000);

            let (queue, remote) = (
                queue?,
                Remote {
                    address: 0,
                    rkey: 0,
                },
            );
            for refused in [
                queue.send(filled(1001, 1)?, |_, _| ()),
                queue.write(filled(1001, 1)?, remote, |_, _| ()),
                queue.read(filled(1001, 1)?, remote, |_, _| ()),
            ] {
                ensure!(refused.is_err_and(|it| it.error == EMSGSIZE && it.memory.len() == 1001));
            }
            ensure!(carries(&queue, &queue, &filled(1000, 2)?)?);
            Ok(())
        })
    }

    #[test]
    fn a_datagram_has_at_most_the_mtu_and_a_longer_one_loses_nothing() -> Result {
        on_devices(&[env().device(), MOCK_BOUNCE], &|rig| {
            let mtu = rig.device.query_port(PORT)?.mtu as usize;
            let queue = rig.queue().datagram(PORT, QKEY)?;
            let address = Address::new(&rig.domain, &rig.path()?)?;
            let to = destination(&address, queue.number());
            let refused = queue.send_to(filled(mtu + 1, 1)?, &to, |_, _| ()).err();
            ensure!(refused.is_some_and(|it| it.error == EMSGSIZE && it.memory.len() == mtu + 1));

            let arrival = receive(&queue, 40 + mtu)?;
            queue.send_to(filled(mtu, 2)?, &to, |_, _| ())?;
            ensure!(arrival.wait(limit())??.len() == 40 + mtu);
            Ok(())
        })
    }
}
