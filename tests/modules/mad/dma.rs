// SPDX-License-Identifier: GPL-2.0

//! Buffers and MAD endpoints from Rust, on rxe and on both devices of the mock provider.

use crate::rig::Mailbox;
use ibal::{
    Address, Buffer, Client, Cq, Destination, Destroy, Device, Domain, MadEndpoint, MadHeader,
    MadPool, Path, Poll, PoolKey, Queue, Remote,
};
use kernel::prelude::*;

extern "C" {
    fn ibal_mock_repeat_next_failure(repeat: bool);
}

const QKEY: u32 = 0x1234;

/// Whether `test` holds on each of the three devices.
fn on_each_device(test: impl Fn(&Client, &Device) -> Result<bool>) -> Result<bool> {
    let client = Client::open(
        kernel::module::this_module::<crate::MadTest>(),
        c"dma_test",
        (),
    )?;
    let mut passed = 0;
    for device in client.devices() {
        match test(&client, &device) {
            Ok(true) => passed += 1,
            outcome => pr_err!("on {}: {:?}\n", device, outcome),
        }
    }
    client.close();
    Ok(passed == 3)
}

fn filled(len: usize, fill: u8) -> Result<Buffer> {
    let mut buffer = Buffer::new(len)?;
    buffer.fill(fill);
    Ok(buffer)
}

#[kunit_tests(ibal_rust_dma)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_mapped_for_the_length_of_its_operation() -> Result {
        assert!(on_each_device(|_, device| {
            let queue = Queue::builder(&Domain::new(device)?).loopback(1)?;
            let inbox = Mailbox::new()?;
            let post = inbox.clone();
            queue.recv(filled(9000, 1)?, move |outcome, buffer| {
                post.post(outcome.map(|_| buffer))
            })?;
            queue.send(filled(5000, 2)?, |_, _| ())?;
            let mut buffer = inbox.take()??;
            let message_arrived = buffer.len() == 5000 && buffer.iter().all(|&byte| byte == 2);
            buffer.set_len(9000)?;
            Ok(message_arrived && buffer[5000..].iter().all(|&byte| byte == 1))
        })?);
        Ok(())
    }

    /// KASAN is the judge of the second completion.
    #[test]
    fn a_failure_that_completes_twice_ends_once_and_costs_no_cq_room() -> Result {
        assert!(on_each_device(|_, device| {
            let (domain, cq) = (Domain::new(device)?, Cq::new(device, 8, Poll::Workqueue)?);
            let (ends, nowhere) = (
                Mailbox::new()?,
                Remote {
                    address: 0,
                    rkey: 0,
                },
            );
            for _ in 0..2 {
                let queue = Queue::builder(&domain).cq(&cq).send_depth(4).recv_depth(4);
                let (queue, post) = (queue.loopback(1)?, ends.clone());
                // SAFETY: It only sets a flag.
                unsafe { ibal_mock_repeat_next_failure(true) };
                queue.read(filled(64, 0)?, nowhere, move |end, _| post.post(end))?;
                let failed = ends.take()?.is_err();
                // SAFETY: As above.
                unsafe { ibal_mock_repeat_next_failure(false) };
                queue.destroy();
                if !failed || ends.count() != 0 {
                    return Ok(false);
                }
            }
            Ok(true)
        })?);
        Ok(())
    }

    #[test]
    fn an_endpoint_drops_bad_datagrams_and_answers_good_ones() -> Result {
        assert!(on_each_device(|client, device| {
            let domain = Domain::shared(device)?;
            let key = PoolKey::new(&MadPool::builder(client).build()?, &domain)?;
            let echo =
                MadEndpoint::builder(&key, 1, QKEY)
                    .recv_depth(4)
                    .open(|endpoint, mut mad| {
                        mad.info_mut().remote_qkey = QKEY;
                        if let Ok(sender) = endpoint.sender_of(&mad) {
                            let _ = endpoint.send(mad, &sender, |_, _| ());
                        }
                    })?;

            let peer = Queue::builder(&domain).datagram(1, QKEY)?;
            let answers = Mailbox::new()?;
            let post = answers.clone();
            peer.recv(Buffer::new(296)?, move |outcome, buffer| {
                post.post(outcome.map(|_| buffer))
            })?;
            let address = Address::new(&domain, &Path::loopback(device, 1)?)?;
            let to = Destination {
                address: &address,
                queue: echo.number(),
                qkey: QKEY,
            };
            // Short, of the wrong version, and then right.
            for (len, version, id) in [(24, 1, 1), (256, 9, 2), (256, 1, 3)] {
                let mut datagram = Buffer::new(len)?;
                MadHeader::of_mut(&mut datagram)?
                    .set_base_version(version)
                    .set_transaction_id(id);
                peer.send_to(datagram, &to, |_, _| ())?;
            }
            let first_answer = MadHeader::of(&answers.take()??[40..])?.transaction_id();
            Ok(first_answer == 3)
        })?);
        Ok(())
    }
}
