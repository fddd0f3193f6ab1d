// SPDX-License-Identifier: GPL-2.0

//! Buffers and failed operations, on the device under test and on both mock devices.

use crate::rig::*;

fn repeat_next_failure(repeat: bool) {
    let name = c"ibal_mock_repeat_next_failure";
    // SAFETY: `mock.h` declares the function with this type, and it only sets a flag.
    unsafe { with_mock(name, |set: extern "C" fn(bool)| set(repeat)) };
}

#[kunit_tests(ibal_rust_dma)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_mapped_for_the_length_of_its_operation() -> Result {
        on_device_and_mocks(|rig| {
            let (queue, (done, arrival)) = (rig.loopback()?, Pending::new()?);
            queue.recv(filled(9000, 1)?, |got, buffer| {
                done.keep(got.map(|_| buffer))
            })?;
            queue.send(filled(5000, 2)?, |_, _| ())?;
            let mut buffer = arrival.wait(limit())??;
            ensure!(buffer.len() == 5000 && buffer.iter().all(|&byte| byte == 2));
            buffer.set_len(9000)?;
            ensure!(buffer[5000..].iter().all(|&byte| byte == 1));
            Ok(())
        })
    }

    /// KASAN is the judge of the second completion. The CQ has room for one queue, and gets it
    /// back only if ibal's flush time-out does not pass, which `ibal_test_env` sees to.
    #[test]
    fn a_failure_that_completes_twice_ends_once_and_costs_no_cq_room() -> Result {
        on_device_and_mocks(|rig| {
            let (cq, ends) = (Cq::new(&rig.device, 8, Poll::Workqueue)?, Mailbox::new()?);
            let (address, rkey) = (0, 0);
            for _ in 0..2 {
                let queue = rig.queue().cq(&cq).send_depth(4).recv_depth(4);
                let (queue, post) = (queue.loopback(PORT)?, ends.sender());
                repeat_next_failure(true);
                queue.read(Buffer::new(64)?, Remote { address, rkey }, move |end, _| {
                    post(end)
                })?;
                let end = ends.take();
                repeat_next_failure(false);
                queue.destroy();
                ensure!(end?.is_err() && ends.count() == 0);
            }
            Ok(())
        })
    }
}
