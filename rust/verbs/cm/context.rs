// SPDX-License-Identifier: GPL-2.0

//! The state of a connection, and what each `rdma_cm` event does to it.
//!
//! ```text
//! Idle -------> Connecting --> Established      the active side
//! Requested --> Connecting --> Established      the passive side
//! ```
//!
//! The first failure, in any phase, wakes all waiters and tears the ID down.

use super::raw::{CmEvent, EventHandler, PeerParam};
use crate::{
    bindings,
    object::Node,
    sys::{Completion, DelayedWork, Timeout},
    verbs::end_reason::EndReason,
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Idle,
    /// The peer's request has no answer yet.
    Requested,
    /// This side has sent its request or its reply.
    Connecting,
    Established,
}

/// Who destroys the ID when it fails.
#[derive(Clone)]
enum IdOwner {
    /// The task that is resolving it.
    Resolver,
    /// This work of the listener in whose backlog it waits.
    Backlog(DelayedWork),
    Tree(Arc<Node>),
}

struct CmState {
    phase: Phase,
    /// The first failure. It has no reason if the queue's teardown came first.
    failure: Option<(Error, Option<EndReason>)>,
    peer: PeerParam,
    owner: IdOwner,
}

impl CmState {
    fn check(&self) -> Result {
        self.failure.map_or(Ok(()), |(error, _)| Err(error))
    }
}

/// The event handler of a connection's ID.
#[pin_data]
pub(crate) struct CmContext {
    #[pin]
    state: SpinLockIrq<CmState>,
    #[pin]
    pub(super) addr_resolved: Completion,
    #[pin]
    pub(super) route_resolved: Completion,
    #[pin]
    pub(super) established: Completion,
}

impl CmContext {
    fn new(phase: Phase, peer: PeerParam, owner: IdOwner) -> Result<Arc<Self>> {
        let context = pin_init!(Self {
            state <- new_spinlock_irq!(CmState { phase, failure: None, peer, owner }),
            addr_resolved <- Completion::new(),
            route_resolved <- Completion::new(),
            established <- Completion::new(),
        });
        Arc::pin_init(context, GFP_KERNEL)
    }

    pub(super) fn for_resolve() -> Result<Arc<Self>> {
        Self::new(Phase::Idle, PeerParam::NONE, IdOwner::Resolver)
    }

    /// `reap_work` is scheduled if the request fails before it is in the tree.
    pub(crate) fn for_request(peer: PeerParam, reap_work: DelayedWork) -> Result<Arc<Self>> {
        Self::new(Phase::Requested, peer, IdOwner::Backlog(reap_work))
    }

    /// Sets the object that a failure tears down. Fails if there has been one already.
    pub(super) fn set_node(&self, node: &Arc<Node>) -> Result {
        let mut state = self.state.lock();
        state.owner = IdOwner::Tree(node.clone());
        state.check()
    }

    /// The error of the first failure, if there has been one.
    pub(crate) fn check(&self) -> Result {
        self.state.lock().check()
    }

    pub(super) fn end_reason(&self) -> Option<EndReason> {
        self.state.lock().failure?.1
    }

    pub(super) fn peer(&self) -> PeerParam {
        self.state.lock().peer
    }

    pub(super) fn phase(&self) -> Phase {
        self.state.lock().phase
    }

    /// Moves from `from` to `to`. Fails with `EINVAL` in another phase, or with the first failure.
    pub(super) fn advance(&self, from: Phase, to: Phase) -> Result {
        let mut state = self.state.lock();
        state.check()?;
        if state.phase != from {
            return Err(EINVAL);
        }
        state.phase = to;
        Ok(())
    }

    /// Records a failure, unless there is one, and wakes all waiters. Any context.
    pub(super) fn abort(&self, error: Error, reason: Option<EndReason>) {
        self.state.lock().failure.get_or_insert((error, reason));
        self.addr_resolved.complete_all();
        self.route_resolved.complete_all();
        self.established.complete_all();
    }

    /// Like [`CmContext::abort`], and also has the ID destroyed.
    pub(super) fn fail(&self, error: Error, reason: EndReason) {
        self.abort(error, Some(reason));
        let owner = self.state.lock().owner.clone();
        match owner {
            IdOwner::Resolver => {}
            IdOwner::Backlog(reap_work) => reap_work.schedule(),
            IdOwner::Tree(node) => node.destroy_async(),
        }
    }

    /// Waits for `step`, one of the completions. A time-out or a fatal signal is a failure.
    pub(super) fn wait(&self, step: &Completion, msecs: u32) -> Result {
        match step.wait_killable(&mut Timeout::new(Some(msecs))) {
            Ok(()) if self.phase() == Phase::Established => return Ok(()),
            Ok(()) => {}
            Err(error) if error == ETIMEDOUT => self.fail(error, EndReason::Unreachable),
            Err(error) => self.fail(error, EndReason::Destroyed),
        }
        self.check()
    }

    fn on_established(&self, peer: PeerParam) {
        let mut state = self.state.lock();
        if state.phase == Phase::Connecting && state.failure.is_none() {
            state.phase = Phase::Established;
            // On the passive side the event has no data, and the request's stays.
            if !peer.data().is_empty() {
                state.peer = peer;
            }
            drop(state);
            self.established.complete_all();
        }
    }

    fn on_rejected(&self, event: &CmEvent<'_>) {
        // Only then has the peer's ULP written the data. `rdma_consumer_reject_data` would miss
        // siw's, whose status is `ECONNRESET`.
        let consumer = bindings::IB_CM_REJ_CONSUMER_DEFINED as c_int;
        let from_ulp = event.status() < 0 || event.status() == consumer;
        let mut state = self.state.lock();
        if from_ulp && state.phase == Phase::Connecting {
            state.peer = event.peer_param();
        }
        drop(state);
        self.fail(ECONNREFUSED, EndReason::Rejected);
    }
}

impl EventHandler for CmContext {
    fn event(&self, event: CmEvent<'_>) {
        let (error, reason) = match event.kind() {
            bindings::RDMA_CM_EVENT_ADDR_RESOLVED => return self.addr_resolved.complete_all(),
            bindings::RDMA_CM_EVENT_ROUTE_RESOLVED => return self.route_resolved.complete_all(),
            bindings::RDMA_CM_EVENT_ESTABLISHED => return self.on_established(event.peer_param()),
            bindings::RDMA_CM_EVENT_REJECTED => return self.on_rejected(&event),
            bindings::RDMA_CM_EVENT_ADDR_ERROR
            | bindings::RDMA_CM_EVENT_ROUTE_ERROR
            | bindings::RDMA_CM_EVENT_UNREACHABLE => (EHOSTUNREACH, EndReason::Unreachable),
            bindings::RDMA_CM_EVENT_CONNECT_ERROR => (ECONNABORTED, EndReason::Fatal),
            bindings::RDMA_CM_EVENT_DISCONNECTED => (ECONNRESET, EndReason::Disconnected),
            bindings::RDMA_CM_EVENT_ADDR_CHANGE => (EADDRNOTAVAIL, EndReason::AddressChanged),
            bindings::RDMA_CM_EVENT_DEVICE_REMOVAL => (ENODEV, EndReason::DeviceRemoved),
            // CONNECT_RESPONSE comes only after the QP is destroyed, and TIMEWAIT_EXIT only after a
            // disconnect. The rest answer calls that ibal does not make.
            _ => return,
        };
        self.fail(error, reason);
    }
}
