// SPDX-License-Identifier: GPL-2.0

//! The connection requests that wait for a listener's handler, which runs without the CM's locks.

use crate::{
    bindings,
    object::Node,
    sys::{log_err, DelayedWork, Workqueue},
    verbs::cm::{CmContext, CmEvent, EventHandler, RawCmId},
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

/// The event handler of a listener's IDs.
#[pin_data]
pub(super) struct Backlog {
    listener: Arc<Node>,
    limit: usize,
    /// Oldest first. It has room for `limit`, and never grows.
    #[pin]
    requests: Mutex<KVec<RawCmId<CmContext>>>,
    /// Scheduled for each new request.
    pub(super) deliver_work: DelayedWork,
    /// Scheduled when a waiting request fails. Its ID would hold up the removal of its device, so
    /// it cannot wait for the ULP's handler.
    pub(super) reap_work: DelayedWork,
    /// Scheduled when the listener's address may have moved.
    pub(super) rebind_work: DelayedWork,
}

impl Backlog {
    pub(super) fn new(listener: Arc<Node>, limit: usize) -> Result<Arc<Self>> {
        let requests = KVec::with_capacity(limit, GFP_KERNEL)?;
        let backlog = try_pin_init!(Self {
            listener,
            limit,
            requests <- new_mutex!(requests),
            deliver_work: DelayedWork::new(Workqueue::Callbacks)?,
            reap_work: DelayedWork::new(Workqueue::Background)?,
            rebind_work: DelayedWork::new(Workqueue::Background)?,
        });
        Arc::pin_init(backlog, GFP_KERNEL)
    }

    pub(super) fn pop(&self) -> Option<RawCmId<CmContext>> {
        self.requests.lock().remove(0).ok()
    }

    /// Destroys the requests that have failed.
    pub(super) fn reap(&self) {
        // Drop each outside the lock: that waits for the ID's handler, which may want the lock.
        let take_failed = || {
            let mut requests = self.requests.lock();
            let at = requests.iter().position(|id| id.handler.check().is_err())?;
            requests.remove(at).ok()
        };
        while take_failed().is_some() {}
    }
}

impl EventHandler for Backlog {
    fn event(&self, event: CmEvent<'_>) {
        match event.kind() {
            bindings::RDMA_CM_EVENT_DEVICE_REMOVAL => self.listener.destroy_async(),
            bindings::RDMA_CM_EVENT_ADDR_CHANGE => self.rebind_work.schedule(),
            // The others are about connections.
            _ => {}
        }
    }

    fn connect_request(&self, request: CmEvent<'_>) -> Result {
        let mut requests = self.requests.lock();
        if requests.len() >= self.limit {
            // For any other errno, `ib_cm` rejects the request instead of letting the peer retry.
            return Err(log_err!(ENOMEM, "{}: the backlog is full", &*self.listener));
        }
        let context = CmContext::for_request(request.peer_param(), self.reap_work.clone())?;
        // SAFETY: This is `connect_request`, which now succeeds. There is room for the ID, so it is
        // not dropped.
        let _ = requests.push_within_capacity(unsafe { request.adopt(context) });
        self.deliver_work.schedule();
        Ok(())
    }
}
