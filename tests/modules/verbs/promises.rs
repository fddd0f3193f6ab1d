// SPDX-License-Identifier: GPL-2.0

//! Sleeping for a callback's value.

use crate::rig::*;

#[kunit_tests(ibal_promises)]
mod tests {
    use super::*;

    #[test]
    fn a_completion_wakes_the_waiter_with_its_value() -> Result {
        let rig = Rig::new()?;
        let (queue, (promise, arrival)) = (rig.loopback()?, Pending::new()?);
        queue.recv(Buffer::new(8)?, |_, buffer| promise.keep(buffer))?;
        queue.send(b"kept".as_slice().try_into()?, |_, _| ())?;
        assert_eq!(&*arrival.wait(limit())?, b"kept");
        Ok(())
    }

    #[test]
    fn a_refused_operation_cancels_the_wait() -> Result {
        let rig = Rig::new()?;
        let (queue, (promise, arrival)) = (rig.loopback()?, Pending::new()?);
        queue.destroy();
        assert!(queue
            .recv(Buffer::new(8)?, |_, _| promise.keep(()))
            .is_err());
        assert_eq!(arrival.wait(limit()), Err(ECANCELED));
        Ok(())
    }

    #[test]
    fn a_value_that_comes_too_late_is_dropped() -> Result {
        let (witness, dropped) = Pending::<()>::new()?;
        let (promise, late) = Pending::new()?;
        assert_eq!(
            late.wait(Some(Delta::from_millis(1))).err(),
            Some(ETIMEDOUT)
        );
        promise.keep(witness);
        assert_eq!(dropped.wait(limit()), Err(ECANCELED));
        Ok(())
    }
}
