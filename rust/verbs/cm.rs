// SPDX-License-Identifier: GPL-2.0

//! Connections, through `rdma_cm`.
//!
//! A [`CmId`] comes from [`CmId::resolve`] on the active side, and from a listener on the passive
//! side. It gets one queue, which then calls [`CmIdInner::connect`] or [`CmIdInner::accept`]. An
//! error or a disconnect tears the ID down, and the queue with it.
//!
//! The CM event handler never runs ULP code. It returns an error only to reject a connection
//! request, so an ID that ibal owns is destroyed only by ibal.

mod raw;

pub(super) use raw::{AcceptQueue, RawCmId, SockAddr, BACKLOG};

use super::{
    address::Path,
    client::{Client, ClientInner},
    device::{Device, DeviceInner},
    end_reason::EndReason,
    kinds,
};
use crate::{
    bindings,
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    sys::{Completion, Timeout, TIMEOUTS},
};
use core::{
    net::SocketAddr,
    ptr::{null, null_mut},
};
use kernel::{
    error::to_result,
    fmt,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        new_spinlock_irq, Arc, SpinLockIrq,
    },
};

/// One below the maximum: rxe treats 7 as infinite, and would never report a dead peer.
const RETRIES: u8 = 6;
/// Infinite: a peer that has no receive posted is still alive.
const RNR_RETRIES: u8 = 7;

/// A copy of the peer's `rdma_conn_param`, from its connection request or its reply.
#[derive(Clone, Copy)]
struct ConnParam {
    data: [u8; u8::MAX as usize],
    len: u8,
    responder_resources: u8,
    initiator_depth: u8,
}

impl ConnParam {
    const NONE: Self = Self {
        data: [0; u8::MAX as usize],
        len: 0,
        responder_resources: u8::MAX,
        initiator_depth: u8::MAX,
    };
}

struct CmState {
    /// The first error, which ends the connection.
    error: Option<Error>,
    param: ConnParam,
    /// The object that an error tears down. There is none yet during address and route resolution.
    node: Option<Arc<Node>>,
}

/// What `rdma_cm_id::context` points to: the events reported so far. An error wakes all waiters.
#[pin_data]
pub(super) struct CmContext {
    #[pin]
    state: SpinLockIrq<CmState>,
    #[pin]
    addr_resolved: Completion,
    #[pin]
    route_resolved: Completion,
    #[pin]
    established: Completion,
    /// Set for a listening ID.
    accept_queue: Option<Arc<AcceptQueue>>,
}

impl CmContext {
    fn new(param: ConnParam, accept_queue: Option<Arc<AcceptQueue>>) -> Result<Arc<Self>> {
        let context = pin_init!(Self {
            state <- new_spinlock_irq!(CmState { error: None, param, node: None }),
            addr_resolved <- Completion::new(),
            route_resolved <- Completion::new(),
            established <- Completion::new(),
            accept_queue,
        });
        Arc::pin_init(context, GFP_KERNEL)
    }

    fn set_error(&self, error: Error) {
        self.state.lock().error.get_or_insert(error);
        self.addr_resolved.complete_all();
        self.route_resolved.complete_all();
        self.established.complete_all();
    }

    fn fail(&self, error: Error) {
        self.set_error(error);
        let node = self.state.lock().node.clone();
        if let Some(node) = node {
            node.destroy_async();
        }
    }

    /// Sets the object that an error tears down. Fails if there has been an error already.
    pub(super) fn set_node(&self, node: &Arc<Node>) -> Result {
        let mut state = self.state.lock();
        state.node = Some(node.clone());
        state.error.map_or(Ok(()), Err)
    }

    fn wait(&self, completion: &Completion) -> Result {
        completion
            .wait_killable(&mut Timeout::new(Some(TIMEOUTS.cm_event.msecs())))
            .inspect_err(|error| self.fail(*error))?;
        self.state.lock().error.map_or(Ok(()), Err)
    }
}

pub(crate) struct CmIdInner {
    node: Arc<Node>,
    device: Arc<DeviceInner>,
    id: RawCmId,
    passive: bool,
    peer: Option<SocketAddr>,
    has_qp: Atomic<bool>,
    /// The ID's queue was created successfully, so destroying its QP tears down the ID too.
    pub(super) committed: Atomic<bool>,
    /// Protected by the ID's handler lock.
    accepted: Atomic<bool>,
}

impl CmIdInner {
    /// Creates the tree object for `id`, which must be bound to a device.
    pub(super) fn create(client: &ClientInner, id: RawCmId, passive: bool) -> Result<Handle<Self>> {
        let device = client.device_for(id.device())?;
        let init = |node| {
            Ok(Self {
                node,
                device: device.arc().clone(),
                peer: id.peer(),
                id,
                passive,
                has_qp: Atomic::new(false),
                committed: Atomic::new(false),
                accepted: Atomic::new(false),
            })
        };
        NodeBuilder::under(device.node()).create(init, |this| this.id.context.set_node(&this.node))
    }

    /// Creates the ID's only QP. Call [`CmIdInner::destroy_qp`] before the ID is released.
    ///
    /// # Safety
    ///
    /// The caller must hold an active reference on the ID. `pd` and the CQs in `attr` must be
    /// valid, and outlive the QP.
    pub(super) unsafe fn create_qp(
        &self,
        pd: *mut bindings::ib_pd,
        attr: &mut bindings::ib_qp_init_attr,
    ) -> Result<*mut bindings::ib_qp> {
        if self.has_qp.xchg(true, Acquire) {
            return Err(EISCONN);
        }
        // SAFETY: The ID is valid while the caller's active reference is held, and has no QP. `pd`
        // and the CQs outlive the QP.
        to_result(unsafe { bindings::rdma_create_qp(self.id.as_raw(), pd, attr) })
            .inspect_err(|_| self.has_qp.store(false, Release))?;
        // SAFETY: The ID is valid, and only this thread has set its QP.
        Ok(unsafe { (*self.id.as_raw()).qp })
    }

    /// The parameters for a connect or an accept. The result points into `data`.
    fn conn_param(&self, data: &[u8]) -> Result<bindings::rdma_conn_param> {
        let _guard = self.node.enter()?;
        // SAFETY: The device is valid while the active reference is held.
        let attrs = unsafe { &(*self.device.adapter.as_raw()).attrs };
        let param = self.id.context.state.lock().param;
        let within = |asked: u8, limit: u32| asked.min(limit.try_into().unwrap_or(u8::MAX));
        Ok(bindings::rdma_conn_param {
            private_data: data.first().map_or(null(), |_| data.as_ptr().cast()),
            private_data_len: data.len().try_into().map_err(|_| EMSGSIZE)?,
            responder_resources: within(param.responder_resources, attrs.max_qp_rd_atom),
            initiator_depth: within(param.initiator_depth, attrs.max_qp_init_rd_atom),
            retry_count: RETRIES,
            rnr_retry_count: RNR_RETRIES,
            ..pin_init::zeroed()
        })
    }

    /// Accepts the request, and calls `before_accept` just before the reply is sent.
    ///
    /// The caller holds an active reference on the ID's queue.
    pub(super) fn accept(&self, data: &[u8], before_accept: impl FnOnce()) -> Result {
        let mut conn_param = self.conn_param(data)?;
        let _guard = self.node.enter()?;
        let _lock = self.id.lock_handler();
        if !self.passive || self.accepted.xchg(true, Relaxed) {
            return Err(EINVAL);
        }
        before_accept();
        // SAFETY: The ID is valid while the active reference is held, its handler is locked, and
        // `data` outlives the call.
        to_result(unsafe { bindings::rdma_accept(self.id.as_raw(), &mut conn_param) })
            .inspect_err(|error| self.id.context.fail(*error))
    }

    /// Connects, and waits until the connection is established.
    ///
    /// The caller holds an active reference on the ID's queue, whose teardown therefore has to end
    /// the wait with [`CmIdInner::abort_connect`].
    pub(super) fn connect(&self, data: &[u8]) -> Result {
        let mut conn_param = self.conn_param(data)?;
        let guard = self.node.enter()?;
        // SAFETY: The ID is valid while the active reference is held, and `data` outlives the call.
        // `rdma_connect` checks that the route is resolved and the ID is not connecting already.
        to_result(unsafe { bindings::rdma_connect(self.id.as_raw(), &mut conn_param) })?;
        drop(guard);
        self.id.context.wait(&self.id.context.established)
    }

    /// Wakes whoever waits in [`CmIdInner::connect`]. Any context.
    pub(super) fn abort_connect(&self) {
        if self.committed.load(Relaxed) {
            self.id.context.set_error(ENODEV);
        }
    }

    /// Why the connection has ended, if the CM has reported that. Any context.
    pub(super) fn end_reason(&self) -> Option<EndReason> {
        match self.id.context.state.lock().error? {
            ECONNRESET => Some(EndReason::Disconnected),
            ECONNREFUSED => Some(EndReason::Rejected),
            EHOSTUNREACH | ECONNABORTED | ETIMEDOUT => Some(EndReason::Unreachable),
            _ => None,
        }
    }

    /// Tells the CM that the QP has received a message. Any context.
    pub(super) fn notify_established(&self) {
        if let Ok(_guard) = self.node.enter() {
            // SAFETY: The ID is valid while the active reference is held.
            unsafe { bindings::rdma_notify(self.id.as_raw(), bindings::IB_EVENT_COMM_EST) };
        }
    }

    /// Destroys the QP from [`CmIdInner::create_qp`], and ends the connection. If the queue's
    /// creation failed instead, the ID can be given another queue.
    ///
    /// # Safety
    ///
    /// The ID must not be released, `qp` must be its QP, and the active references on that queue
    /// must have drained.
    pub(super) unsafe fn destroy_qp(&self, qp: *mut bindings::ib_qp) -> Result {
        // `rdma_destroy_qp` would not report a failure, after which the device may still access the
        // memory of the QP's work requests.
        let handler = self.id.lock_handler();
        // SAFETY: The ID is not released. The CM uses `qp` only under the handler lock, and in
        // calls that are made with an active reference on the queue.
        unsafe { (*self.id.as_raw()).qp = null_mut() };
        drop(handler);
        // SAFETY: Neither the CM nor the drained queue uses `qp` again.
        let destroyed = unsafe { bindings::ib_destroy_qp_user(qp, null_mut()) };
        if self.committed.load(Relaxed) {
            self.node.destroy_async();
        } else {
            self.has_qp.store(false, Release);
        }
        to_result(destroyed)
    }
}

impl Resource for CmIdInner {
    fn kind() -> Kind {
        kinds::CM_ID
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn release(&self) {
        // SAFETY: The ID's queue has destroyed its QP. Every other call on `id` is made with an
        // active reference, and those have drained.
        unsafe { self.id.destroy() };
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.peer.map_or(Ok(()), |peer| write!(f, " peer={peer}"))
    }
}

/// One end of a connection: a request from a [`Listener`](crate::Listener), or a resolved address.
///
/// [`QueueBuilder::connected`](crate::QueueBuilder::connected) creates its only queue. A request
/// that is torn down without being accepted is rejected.
///
/// # Examples
///
/// Connect to the socket address `server`, and exchange private data with it:
///
/// ```
/// # let (client, (_listener, server)) = (&rig.client, listen(rig)?);
/// let id = CmId::resolve(client, server)?;
/// let domain = Domain::new(&id.device()?)?;
/// let queue = Queue::builder(&domain).connected(&id)?;
/// queue.connect(b"hello")?;
///
/// let mut answer = [0; 7];
/// assert_eq!(id.peer_data(&mut answer), 7);
/// assert_eq!(&answer, b"welcome");
/// ```
#[derive(Clone)]
pub struct CmId(pub(crate) Handle<CmIdInner>);

impl_destroy!(CmId);

impl CmId {
    /// Resolves the address of `peer`, and the route to it. Sleeps, killably.
    ///
    /// Fails with `EHOSTUNREACH` or another errno of the network stack, or `ENODEV`.
    pub fn resolve(client: &Client, peer: SocketAddr) -> Result<Self> {
        let id = RawCmId::new(None)?;
        let (raw, context) = (id.as_raw(), &id.context);
        let mut peer = SockAddr::from(peer);
        let (source, timeout) = (null_mut(), TIMEOUTS.resolve.msecs() as c_ulong);
        // SAFETY: `id` owns `raw`, `peer` is a valid socket address, and the source may be null.
        to_result(unsafe { bindings::rdma_resolve_addr(raw, source, peer.as_raw(), timeout) })?;
        context.wait(&context.addr_resolved)?;
        // SAFETY: `id` owns `raw`.
        to_result(unsafe { bindings::rdma_resolve_route(raw, timeout) })?;
        context.wait(&context.route_resolved)?;
        CmIdInner::create(&client.0, id, false).map(Self)
    }

    /// The device to create the connection's domain on. Fails with `ENODEV` once it is gone.
    pub fn device(&self) -> Result<Device> {
        self.0.device.node().handle().map(Device).ok_or(ENODEV)
    }

    /// The path to the peer's port, for datagrams and MADs. Fails with `EOPNOTSUPP` on iWARP.
    pub fn path(&self) -> Result<Path> {
        let _guard = self.0.node.enter()?;
        self.0.id.path().ok_or(EOPNOTSUPP)
    }

    /// Copies the private data of the peer's request or reply, and returns the length copied.
    ///
    /// InfiniBand and RoCE pad that data with zeros.
    pub fn peer_data(&self, into: &mut [u8]) -> usize {
        let param = self.0.id.context.state.lock().param;
        let len = into.len().min(param.len.into());
        into[..len].copy_from_slice(&param.data[..len]);
        len
    }
}
