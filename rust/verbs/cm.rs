// SPDX-License-Identifier: GPL-2.0

//! Connections, through `rdma_cm`.
//!
//! No ULP code runs in the connection manager's callbacks, and none of them asks the manager to
//! destroy an ID: only the tree does that.

mod raw;

pub(super) use raw::{RawId, Request, SocketAddress};

use super::{
    address::Path,
    client::{Client, ClientInner},
    device::{Device, DeviceInner},
    kinds,
};
use crate::{
    bindings,
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    sys::{
        completion::{Completion, Timeout},
        read_once::ReadOnce,
        timeout::TIMEOUTS,
    },
};
use core::net::SocketAddr;
use kernel::{
    error::to_result,
    fmt,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        new_spinlock_irq, Arc, SpinLockIrq,
    },
};

/// One below the most, which rxe takes as "for ever", and so never reports a dead peer.
const RETRIES: u8 = 6;
/// For ever: a peer that has no receive posted is alive.
const RNR_RETRIES: u8 = 7;

/// What the peer said when it asked for, or agreed to, the connection.
#[derive(Clone, Copy)]
pub(super) struct Greeting {
    data: [u8; u8::MAX as usize],
    len: u8,
    responder_resources: u8,
    initiator_depth: u8,
}

impl Greeting {
    const NONE: Self = Self {
        data: [0; u8::MAX as usize],
        len: 0,
        responder_resources: u8::MAX,
        initiator_depth: u8::MAX,
    };
}

struct Progress {
    /// The first thing that went wrong, which ends the connection.
    failure: Option<Error>,
    greeting: Greeting,
    /// The object to tear down then. Resolving comes before there is one.
    node: Option<Arc<Node>>,
}

/// What the connection manager has reported on one ID. A failure sets every latch.
#[pin_data]
pub(super) struct Events {
    #[pin]
    progress: SpinLockIrq<Progress>,
    #[pin]
    address: Completion,
    #[pin]
    route: Completion,
    #[pin]
    established: Completion,
}

impl Events {
    pub(super) fn new(greeting: Greeting) -> Result<Arc<Self>> {
        let events = pin_init!(Self {
            progress <- new_spinlock_irq!(Progress { failure: None, greeting, node: None }),
            address <- Completion::new(),
            route <- Completion::new(),
            established <- Completion::new(),
        });
        Arc::pin_init(events, GFP_KERNEL)
    }

    fn record(&self, error: Error) {
        self.progress.lock().failure.get_or_insert(error);
        [&self.address, &self.route, &self.established].map(Completion::complete_all);
    }

    fn fail(&self, error: Error) {
        self.record(error);
        let node = self.progress.lock().node.clone();
        if let Some(node) = node {
            node.destroy_async();
        }
    }

    /// Has a failure tear `node` down, or returns the one that came already.
    pub(super) fn watch(&self, node: &Arc<Node>) -> Result {
        let mut progress = self.progress.lock();
        progress.node = Some(node.clone());
        progress.failure.map_or(Ok(()), Err)
    }

    fn wait(&self, completion: &Completion) -> Result {
        completion
            .wait_killable(&mut Timeout::new(Some(TIMEOUTS.cm_event.msecs())))
            .inspect_err(|error| self.fail(*error))?;
        self.progress.lock().failure.map_or(Ok(()), Err)
    }
}

pub(crate) struct CmIdInner {
    node: Arc<Node>,
    device: Arc<DeviceInner>,
    id: RawId,
    passive: bool,
    peer: Option<SocketAddr>,
    has_queue: Atomic<bool>,
    /// The ULP has been given the queue, whose end is then the ID's too.
    pub(super) spent: ReadOnce<bool>,
    answered: ReadOnce<bool>,
}

impl CmIdInner {
    /// Puts `id`, which is bound to a device, into the tree.
    pub(super) fn adopt(client: &ClientInner, id: RawId, passive: bool) -> Result<Handle<Self>> {
        let device = client.device_for(id.device())?;
        let init = |node| {
            Ok(Self {
                node,
                device: device.arc().clone(),
                peer: id.peer(),
                id,
                passive,
                has_queue: Atomic::new(false),
                spent: ReadOnce::new(false),
                answered: ReadOnce::new(false),
            })
        };
        NodeBuilder::under(device.node()).create(init, |this| this.id.events().watch(&this.node))
    }

    /// Valid until the object is released.
    fn as_raw(&self) -> *mut bindings::rdma_cm_id {
        self.id.as_raw()
    }

    /// Makes the ID's one QP, for [`CmIdInner::destroy_qp`] to destroy before the release.
    ///
    /// # Safety
    ///
    /// Called inside the ID's gate, with a valid `pd` and valid CQs in `attr` that outlive the QP.
    pub(super) unsafe fn create_qp(
        &self,
        pd: *mut bindings::ib_pd,
        attr: &mut bindings::ib_qp_init_attr,
    ) -> Result<*mut bindings::ib_qp> {
        if self.has_queue.xchg(true, Acquire) {
            return Err(EISCONN);
        }
        // SAFETY: By this function's contract; the ID has no QP yet.
        to_result(unsafe { bindings::rdma_create_qp(self.as_raw(), pd, attr) })
            .inspect_err(|_| self.has_queue.store(false, Release))?;
        // SAFETY: The ID is valid, and only this thread has set its QP.
        Ok(unsafe { (*self.as_raw()).qp })
    }

    /// The result points into `data`.
    fn parameters(&self, data: &[u8]) -> Result<bindings::rdma_conn_param> {
        let _guard = self.node.enter()?;
        // SAFETY: The device is valid inside the gate.
        let attrs = unsafe { &(*self.device.adapter.as_raw()).attrs };
        let greeting = self.id.events().progress.lock().greeting;
        let within =
            |asked: u8, limit: u32| u8::try_from(limit).map_or(asked, |limit| limit.min(asked));
        Ok(bindings::rdma_conn_param {
            private_data: if data.is_empty() {
                core::ptr::null()
            } else {
                data.as_ptr().cast()
            },
            private_data_len: data.len().try_into().map_err(|_| EMSGSIZE)?,
            responder_resources: within(greeting.responder_resources, attrs.max_qp_rd_atom),
            initiator_depth: within(greeting.initiator_depth, attrs.max_qp_init_rd_atom),
            retry_count: RETRIES,
            rnr_retry_count: RNR_RETRIES,
            ..pin_init::zeroed()
        })
    }

    /// Called inside the gate of the ID's queue. Calls `accepting` just before the peer is told.
    pub(super) fn accept(&self, data: &[u8], accepting: impl FnOnce()) -> Result {
        let mut parameters = self.parameters(data)?;
        let _guard = self.node.enter()?;
        let _lock = self.id.lock_handler();
        if !self.passive || self.answered.get() {
            return Err(EINVAL);
        }
        self.answered.set(true);
        accepting();
        // SAFETY: The ID is valid inside the gate, its handler is locked, and `data` is borrowed.
        to_result(unsafe { bindings::rdma_accept(self.as_raw(), &mut parameters) })
            .inspect_err(|error| self.id.events().fail(*error))
    }

    /// Called inside the gate of the ID's queue, whose refusal calls [`CmIdInner::abort_connect`].
    pub(super) fn connect(&self, data: &[u8]) -> Result {
        let mut parameters = self.parameters(data)?;
        let guard = self.node.enter()?;
        // SAFETY: The ID is valid inside the gate, and `data` is borrowed. The call checks that
        // the ID is resolved and not connecting already.
        to_result(unsafe { bindings::rdma_connect(self.as_raw(), &mut parameters) })?;
        drop(guard);
        let events = self.id.events();
        events.wait(&events.established)
    }

    /// Wakes whoever waits in [`CmIdInner::connect`]. Any context.
    pub(super) fn abort_connect(&self) {
        if self.spent.get() {
            self.id.events().record(ENODEV);
        }
    }

    /// Destroys the QP that [`CmIdInner::create_qp`] made, and with it ends the connection. The
    /// QP of a queue that could not be finished leaves the ID free for another.
    ///
    /// # Safety
    ///
    /// The ID is not released, `qp` is its QP, and the gate of that queue has drained.
    pub(super) unsafe fn destroy_qp(&self, qp: *mut bindings::ib_qp) -> Result {
        // `rdma_destroy_qp` would hide a failure, after which the device keeps the QP's memory.
        let handler = self.id.lock_handler();
        // SAFETY: The ID is valid. The manager uses its QP only under that lock, and in the calls
        // that are made inside the queue's gate.
        unsafe { (*self.as_raw()).qp = core::ptr::null_mut() };
        drop(handler);
        // SAFETY: The QP is now ours alone, and is not used again.
        let destroyed = unsafe { bindings::ib_destroy_qp_user(qp, core::ptr::null_mut()) };
        match self.spent.get() {
            true => self.node.destroy_async(),
            false => self.has_queue.store(false, Release),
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
        // SAFETY: The gate has drained, and the queue has destroyed its QP.
        unsafe { self.id.destroy() };
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.peer.map_or(Ok(()), |peer| write!(f, " peer={peer}"))
    }
}

/// One end of a connection: a request from a [`Listener`](crate::Listener), or a resolved address.
///
/// [`QueueBuilder::connected`](crate::QueueBuilder::connected) gives it its one queue. A request
/// that goes without being accepted is rejected.
#[derive(Clone)]
pub struct CmId(pub(crate) Handle<CmIdInner>);

impl_destroy!(CmId);

impl CmId {
    /// Finds the device and the route that lead to `peer`. Sleeps, killably.
    ///
    /// Fails with `EHOSTUNREACH` or another errno of the network stack, or `ENODEV`.
    pub fn resolve(client: &Client, peer: SocketAddr) -> Result<Self> {
        let id = RawId::new(None)?;
        let (raw, events) = (id.as_raw(), id.events());
        let mut peer = SocketAddress::from(peer);
        let (source, timeout) = (core::ptr::null_mut(), TIMEOUTS.resolve.msecs() as c_ulong);
        // SAFETY: The ID is valid, and so is the address.
        to_result(unsafe { bindings::rdma_resolve_addr(raw, source, peer.as_raw(), timeout) })?;
        events.wait(&events.address)?;
        // SAFETY: The ID is valid.
        to_result(unsafe { bindings::rdma_resolve_route(raw, timeout) })?;
        events.wait(&events.route)?;
        CmIdInner::adopt(&client.0, id, false).map(Self)
    }

    /// The device to make the connection's domain on. Fails with `ENODEV` once that is gone.
    pub fn device(&self) -> Result<Device> {
        self.0.device.node().handle().map(Device).ok_or(ENODEV)
    }

    /// The way to the peer's port, for datagrams and MADs. Fails with `EOPNOTSUPP` on iWARP.
    pub fn path(&self) -> Result<Path> {
        let _guard = self.0.node.enter()?;
        self.0.id.path().ok_or(EOPNOTSUPP)
    }

    /// Copies what the peer sent with its request or its answer, and returns the length copied.
    ///
    /// InfiniBand and RoCE pad that data with zeros.
    pub fn peer_data(&self, into: &mut [u8]) -> usize {
        let greeting = self.0.id.events().progress.lock().greeting;
        let data = greeting.data.iter().take(greeting.len.into());
        into.iter_mut()
            .zip(data)
            .map(|(to, from)| *to = *from)
            .count()
    }
}
