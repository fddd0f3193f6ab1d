// SPDX-License-Identifier: GPL-2.0

//! Both ends of a connection through `rdma_cm`.

use crate::{into, rig::*, Outcomes};
use core::net::SocketAddr;

/// An address of the link's own.
fn local_address(rig: &Rig, port: u16) -> Result<SocketAddr> {
    Ok((rig.own_ip()?, port).into())
}

fn queue_for(id: &CmId) -> Result<Queue> {
    Queue::builder(&Domain::new(&id.device()?)?)
        .send_depth(2)
        .recv_depth(2)
        .connected(id)
}

#[kunit_tests(ibal_connections)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_talk_and_one_ending_ends_the_other() -> Result {
        let rig = Rig::new()?;
        let (address, accepted) = (local_address(&rig, 7201)?, Mailbox::new()?);
        let post = accepted.clone();
        let listener = Listener::bind(&rig.client, address, move |request| {
            let (queue, mut greeting) = (queue_for(&request)?, [0; 5]);
            request.peer_data(&mut greeting);
            queue.accept(b"welcome")?;
            post.post((queue, greeting));
            Ok(())
        })?;
        assert_eq!(
            Listener::bind(&rig.client, address, |_| Ok(())).err(),
            Some(EADDRINUSE)
        );

        let id = CmId::resolve(&rig.client, address)?;
        let (active, outcomes) = (queue_for(&id)?, Outcomes::new()?);
        assert_eq!(queue_for(&id).err(), Some(EISCONN));
        // The connection manager chooses these two.
        let (path, mut loopback) = (id.path()?, rig.path()?);
        (loopback.flow_label, loopback.rate) = (path.flow_label, path.rate);
        assert_eq!(path, loopback);
        assert_eq!(
            active
                .send(Buffer::new(1)?, into(&outcomes))
                .map_err(Error::from),
            Err(ENOTCONN)
        );
        assert_eq!(active.accept(&[]), Err(EINVAL));
        assert_eq!(active.connect(&[0; 256]), Err(EMSGSIZE));
        active.connect(b"hello")?;
        let ((passive, greeting), mut answer) = (accepted.take()?, [0; 7]);
        id.peer_data(&mut answer);
        assert_eq!((&greeting, &answer), (b"hello", b"welcome"));

        listener.destroy();
        assert!(carries(&active, &passive, b"there")? && carries(&passive, &active, b"and back")?);
        passive.recv(Buffer::new(8)?, into(&outcomes))?;
        // The ID's handle remains, and must not keep the connection.
        active.destroy();
        assert_eq!(outcomes.take()?.0, Err(ECANCELED));
        assert!(eventually(|| !passive.is_live()));
        Ok(())
    }

    #[test]
    fn a_request_that_is_dropped_or_has_no_listener_is_refused() -> Result {
        let rig = Rig::new()?;
        let _listener = Listener::bind(&rig.client, local_address(&rig, 7202)?, |_| Ok(()))?;
        for port in [7202, 7203] {
            let queue = queue_for(&CmId::resolve(&rig.client, local_address(&rig, port)?)?)?;
            // Its flush comes ahead of the refusal, and must not hide it.
            let outcomes = Outcomes::new()?;
            queue.recv(Buffer::new(8)?, into(&outcomes))?;
            assert_eq!(queue.connect(&[]), Err(ECONNREFUSED));
            assert_eq!(outcomes.take()?.0, Err(ECANCELED));
            assert!(eventually(|| !queue.is_live()));
        }
        Ok(())
    }

    #[test]
    fn an_address_is_free_once_its_listener_is_released() -> Result {
        let (rig, other) = (Rig::new()?, Rig::new()?);
        let address = local_address(&rig, 7205)?;
        let bind = |client| Listener::bind(client, address, |_| Ok(()));
        let destroyed = bind(&rig.client)?;
        destroyed.destroy();
        let _closed = Listener::bind(&other.client, address, |_| Ok(()))?;
        assert_eq!(bind(&rig.client).err(), Some(EADDRINUSE));
        other.client.close();
        bind(&rig.client).map(drop)
    }

    #[test]
    fn closing_the_client_wakes_a_connect_that_gets_no_answer() -> Result {
        let rig = Rig::new()?;
        let (address, held) = (local_address(&rig, 7204)?, Mailbox::new()?);
        let hold = held.clone();
        let server = Rig::new()?;
        let _listener = Listener::bind(&server.client, address, move |request| {
            hold.post(request);
            Ok(())
        })?;
        let queue = queue_for(&CmId::resolve(&rig.client, address)?)?;
        let outcome = spawn(move || queue.connect(&[]))?;
        let _request = held.take()?;
        rig.client.close();
        assert_eq!(outcome.take()?, Err(ENODEV));
        Ok(())
    }
}
