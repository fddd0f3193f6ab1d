// SPDX-License-Identifier: GPL-2.0

//! What callbacks may do where they run.

use crate::rig::*;
use core::net::SocketAddr;

#[kunit_tests(ibal_contexts)]
mod tests {
    use super::*;

    #[test]
    fn a_completion_may_flush_ordinary_work() -> Result {
        let rig = Rig::new()?;
        let (queue, allowed) = (rig.loopback()?, Mailbox::new()?);
        let post = allowed.sender();
        queue.recv(Buffer::new(8)?, move |_, _| post(flush_ordinary_work()))?;
        queue.send(Buffer::new(8)?, |_, _| ())?;
        assert!(allowed.take()?);
        Ok(())
    }

    #[test]
    fn a_listener_and_its_destructor_may_flush_ordinary_work() -> Result {
        let (rig, allowed) = (Rig::new()?, Mailbox::new()?);
        let address: SocketAddr = (rig.own_ip()?, fresh_port()).into();
        let (called, dropped) = (allowed.sender(), allowed.sender());
        let owned = kernel::types::ScopeGuard::new(move || dropped(flush_ordinary_work()));
        let listener = Listener::bind(&rig.client, address, move |_| {
            let _owned = &owned;
            called(flush_ordinary_work());
            Ok(())
        })?;
        let id = CmId::resolve(&rig.client, address)?;
        let queue = Queue::builder(&Domain::new(&id.device()?)?).connected(&id)?;
        assert_eq!(queue.connect(&[]), Err(ECONNREFUSED));
        listener.destroy_async();
        assert!(allowed.take()? && allowed.take()?);
        Ok(())
    }
}
