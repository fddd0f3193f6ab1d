// SPDX-License-Identifier: GPL-2.0

//! Connections, through `rdma_cm`.
//!
//! A [`CmId`] comes from [`CmId::resolve`] on the active side, and from a listener on the passive
//! side. It gets one queue, which then calls [`CmIdInner::connect`] or [`CmIdInner::accept`]. An
//! error or a disconnect tears the ID down, and the queue with it.
//!
//! [`raw`] owns the `rdma_cm_id`, [`context`] handles its events, and [`handshake`] has the calls
//! that send a request, a reply or a rejection.

mod context;
mod handshake;
mod options;
mod raw;
mod sockaddr;

pub(super) use context::CmContext;
use context::Phase;
pub(super) use options::CmOptions;
pub(super) use raw::{CmEvent, EventHandler, RawCmId};

use super::{
    address::Path,
    client::{Client, ClientInner},
    device::{Device, DeviceInner},
    end_reason::EndReason,
    kinds,
    netns::NetNamespace,
};
use crate::{
    bindings,
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    sys::TIMEOUTS,
};
use core::{net::SocketAddr, ptr::null_mut};
use kernel::{
    error::to_result,
    fmt,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc,
    },
};

pub(crate) struct CmIdInner {
    node: Arc<Node>,
    device: Arc<DeviceInner>,
    id: RawCmId<CmContext>,
    options: CmOptions,
    local_addr: SocketAddr,
    peer_addr: SocketAddr,
    has_qp: Atomic<bool>,
    /// The ID's queue was created successfully, so destroying its QP tears down the ID too.
    pub(super) committed: Atomic<bool>,
}

impl CmIdInner {
    pub(super) fn resolve(
        client: &ClientInner,
        net: &NetNamespace,
        options: CmOptions,
        peer: SocketAddr,
    ) -> Result<Handle<Self>> {
        let id = RawCmId::new(net, options.tos, CmContext::for_resolve()?)?;
        // A RoCE route carries the ACK time-out to the peer.
        id.set_timers(options.ack_timeout, options.rnr_timer)?;
        let context = &id.handler;
        let msecs = options.resolve_msecs.unwrap_or(TIMEOUTS.resolve.msecs());
        let backstop = TIMEOUTS.cm_event.msecs().max(msecs.saturating_mul(2));
        id.resolve_addr(options.source, peer, msecs)?;
        context.wait(&context.addr_resolved, backstop)?;
        id.resolve_route(msecs)?;
        context.wait(&context.route_resolved, backstop)?;
        Self::create(client, id, options)
    }

    /// Creates the tree object for a request to a listener that has `options`.
    pub(super) fn for_request(
        client: &ClientInner,
        id: RawCmId<CmContext>,
        options: CmOptions,
    ) -> Result<Handle<Self>> {
        // A request's ID inherits neither timer from the listener's.
        id.set_timers(options.ack_timeout, options.rnr_timer)?;
        Self::create(client, id, options)
    }

    fn create(
        client: &ClientInner,
        id: RawCmId<CmContext>,
        options: CmOptions,
    ) -> Result<Handle<Self>> {
        let device = client.device_for(id.device())?;
        let (local_addr, peer_addr) = (id.local_addr()?, id.peer_addr()?);
        // The route is resolved by now, so this applies to the QP alone, not to the CM or the peer.
        if options.ack_timeout.is_none() && local_addr.ip() == peer_addr.ip() {
            id.set_ack_timeout(TIMEOUTS.loopback_ack())?;
        }
        let init = |node| {
            Ok(Self {
                node,
                device: device.arc().clone(),
                local_addr,
                peer_addr,
                id,
                options,
                has_qp: Atomic::new(false),
                committed: Atomic::new(false),
            })
        };
        NodeBuilder::under(device.node()).create(init, |this| this.context().set_node(&this.node))
    }

    fn context(&self) -> &CmContext {
        &self.id.handler
    }

    /// Why the connection has ended, if the cause lies with the connection. Any context.
    pub(super) fn end_reason(&self) -> Option<EndReason> {
        self.context().end_reason()
    }

    /// Whether this side has sent its request or its reply, from which the peer learns its QP.
    pub(super) fn has_sent_qp_number(&self) -> bool {
        matches!(
            self.context().phase(),
            Phase::Connecting | Phase::Established
        )
    }

    /// It is true until the peer has said otherwise. iWARP drivers do not all report this.
    pub(super) fn peer_serves_reads(&self) -> bool {
        self.context().peer().initiator_depth != 0
    }

    /// Tells the CM that the QP has received a message. Any context.
    pub(super) fn notify_established(&self) {
        if let Ok(_guard) = self.node.enter() {
            // SAFETY: The ID is valid while the active reference is held.
            unsafe { bindings::rdma_notify(self.id.as_raw(), bindings::IB_EVENT_COMM_EST) };
        }
    }

    /// Ends the connection if its source address is gone from `port`, a RoCE port.
    ///
    /// `rdma_cm` reports that only for a bond that changes its MAC address.
    pub(super) fn check_source(&self, port: u32) {
        if self
            .node
            .enter()
            .is_ok_and(|_guard| self.id.has_lost_gid(port))
        {
            self.context()
                .fail(EADDRNOTAVAIL, EndReason::AddressChanged);
        }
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

    /// Has `destroy` destroy the QP from [`CmIdInner::create_qp`], and ends the connection. If the
    /// queue's creation failed instead, the ID can be given another queue.
    ///
    /// # Safety
    ///
    /// The ID must not be released, and the active references on its queue must have drained.
    pub(super) unsafe fn destroy_qp(&self, destroy: impl FnOnce() -> Result) -> Result {
        // `rdma_destroy_qp` would not report a failure, after which the device may still access the
        // memory of the QP's work requests.
        let handler = self.id.lock_handler();
        // SAFETY: The ID is not released. The CM uses its QP only under the handler lock, and in
        // calls that are made with an active reference on the queue.
        unsafe { (*self.id.as_raw()).qp = null_mut() };
        drop(handler);
        let destroyed = destroy();
        if self.committed.load(Relaxed) {
            self.node.destroy_async();
        } else {
            self.has_qp.store(false, Release);
        }
        destroyed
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
        write!(f, " peer={}", self.peer_addr)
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
    /// Resolves the address of `peer`, and the route to it, with the defaults of
    /// [`CmBuilder`](crate::CmBuilder). Sleeps, killably.
    ///
    /// Fails with `EHOSTUNREACH` or another errno of the network stack, or `ENODEV`.
    pub fn resolve(client: &Client, peer: SocketAddr) -> Result<Self> {
        CmIdInner::resolve(
            &client.0,
            &NetNamespace::initial(),
            CmOptions::DEFAULT,
            peer,
        )
        .map(Self)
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

    /// This side's address and port. Any context, also after the connection has ended.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr
    }

    /// The peer's address and port. Any context, also after the connection has ended.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer_addr
    }

    /// Copies the private data of the peer's request, reply or rejection, whichever came last, and
    /// returns the length copied. Any context, also after the connection has ended.
    ///
    /// InfiniBand and RoCE pad that data with zeros.
    pub fn peer_data(&self, into: &mut [u8]) -> usize {
        let peer = self.0.context().peer();
        let len = into.len().min(peer.data().len());
        into[..len].copy_from_slice(&peer.data()[..len]);
        len
    }

    /// Rejects a connection request, and tears down the ID and its queue. Sleeps.
    ///
    /// The peer's connect fails with `ECONNREFUSED`, and it reads `data` with [`CmId::peer_data`].
    ///
    /// Fails, and changes nothing, with `EMSGSIZE` if `data` is longer than
    /// [`Limits::max_reject_data`](crate::Limits::max_reject_data), or `EINVAL` if the ID is not a
    /// request or was accepted. Fails with `ENODEV` once the ID is torn down.
    ///
    /// # Examples
    ///
    /// ```
    /// # let (client, address) = (&rig.client, unused_address(rig)?);
    /// let _listener = Listener::bind(client, address, |request| request.reject(b"full"))?;
    ///
    /// // The peer's side.
    /// let id = CmId::resolve(client, address)?;
    /// let queue = Queue::builder(&Domain::new(&id.device()?)?).connected(&id)?;
    /// assert_eq!(queue.connect(&[]), Err(ECONNREFUSED));
    ///
    /// let mut reason = [0; 4];
    /// id.peer_data(&mut reason);
    /// assert_eq!(&reason, b"full");
    /// ```
    pub fn reject(&self, data: &[u8]) -> Result {
        self.0.reject(data)
    }
}
