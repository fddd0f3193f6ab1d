// SPDX-License-Identifier: GPL-2.0

//! Establishing a queue's connection. The work is done by its [`CmId`](crate::CmId).

use super::Queue;
use kernel::prelude::*;

impl Queue {
    /// Accepts the connection request that the queue was created for. Post receives first. Sleeps.
    ///
    /// `data` is the private data for the peer. Fails with `EINVAL` if the queue was not created
    /// for a request.
    pub fn accept(&self, data: &[u8]) -> Result {
        let (own, _guard) = (self.0.ibal_qp()?, self.0.node.enter()?);
        let cm = own.transport.cm_id().ok_or(EINVAL)?;
        // The peer's first message can complete, and be answered, before the accept returns.
        cm.accept(data, || own.tracker.can_send.set(true))
    }

    /// Connects to the address that the queue's [`CmId`](crate::CmId) resolved. Sleeps, killably,
    /// until the peer replies.
    ///
    /// `data` is the private data for the peer. Fails with `ECONNREFUSED`, `EHOSTUNREACH` or
    /// `ETIMEDOUT`, which tear the queue down, or with `EINVAL` if the ID is not a resolved one.
    pub fn connect(&self, data: &[u8]) -> Result {
        let (own, _guard) = (self.0.ibal_qp()?, self.0.node.enter()?);
        own.transport.cm_id().ok_or(EINVAL)?.connect(data)?;
        own.tracker.can_send.set(true);
        Ok(())
    }
}
