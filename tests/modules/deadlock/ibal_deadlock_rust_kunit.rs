// SPDX-License-Identifier: GPL-2.0

//! Waiting calls from callbacks, in safe Rust.

#[path = "../common/rig.rs"]
mod rig;

use rig::*;

test_module!(
    "ibal_deadlock_rust_kunit",
    "Tests of ibal's waiting calls from callbacks, in Rust"
);

/// What `call` returns from a completion closure of `queue`.
fn from_closure<T: Unpin + Send + 'static>(
    queue: &Queue,
    call: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (_arrival, message) = (receive(queue, 8)?, Buffer::new(1)?);
    wait(|done| queue.send(message, |_, _| done.keep(call())))
}

#[kunit_tests(ibal_rust_deadlock)]
mod tests {
    use super::*;

    #[test]
    fn a_closure_destroys_its_queue_in_the_background() -> Result {
        let rig = Rig::new()?;
        for poll in [Poll::Workqueue, Poll::Softirq] {
            let cq = Cq::new(&rig.device, 256, poll)?;
            let queue = rig.queue().cq(&cq).loopback(PORT)?;
            let (gone, own) = (release_of(&queue)?, queue.clone());
            let tried = from_closure(&queue, move || (own.try_destroy(), own.is_live()))?;
            ensure!(tried == (Err(EDEADLK), true));
            let own = queue.clone();
            from_closure(&queue, move || own.destroy())?;
            gone.take()?;
        }
        Ok(())
    }

    #[test]
    fn a_closure_waits_for_a_queue_on_another_cq() -> Result {
        let rig = Rig::new()?;
        let (queue, other) = (rig.loopback()?, rig.loopback()?);
        let gone = release_of(&other)?;
        let released = from_closure(&queue, move || {
            other.destroy();
            gone.count()
        })?;
        ensure!(released == 1 && queue.is_live());
        Ok(())
    }

    #[test]
    fn a_closure_closes_its_client_in_the_background() -> Result {
        let rig = Rig::new()?;
        let (queue, gone) = (rig.loopback()?, release_of(&rig.domain)?);
        let client = rig.client;
        from_closure(&queue, move || client.close())?;
        gone.take()
    }

    #[test]
    fn a_handler_destroys_its_listener_in_the_background() -> Result {
        let rig = Rig::new()?;
        let (address, own) = ((rig.own_ip()?, fresh_port()).into(), Mailbox::new()?);
        let handed = own.clone();
        let listener = Listener::bind(&rig.client, address, move |_| {
            handed.take().map(|own: Listener| own.destroy())?;
            Err(ECONNREFUSED)
        })?;
        let gone = release_of(&listener)?;
        own.post(listener.clone());
        let id = CmId::resolve(&rig.client, address)?;
        ensure!(rig.queue().connected(&id)?.connect(&[]).is_err());
        gone.take()
    }
}
