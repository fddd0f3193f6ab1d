// SPDX-License-Identifier: GPL-2.0

//! An owned `rdma_cm_id`, and the glue that passes its events to an [`EventHandler`].
//!
//! A [`RawCmId`] is not a tree object: an ID has no device, and so no parent, until its address is
//! resolved.

use super::sockaddr::SockAddr;
use crate::{
    bindings,
    sys::ReadOnce,
    verbs::{
        address::{Path, MAX_FLOW_LABEL},
        netns::NetNamespace,
        port::net_of_gid,
        restrack::KernName,
    },
};
use core::{net::SocketAddr, ptr::null_mut};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
    types::ScopeGuard,
};

/// The default of `iw_cm`.
const MIN_CM_BACKLOG: u16 = 256;

/// A copy of the peer's `rdma_conn_param`, from its request, its reply or its rejection.
#[derive(Clone, Copy)]
pub(crate) struct PeerParam {
    data: [u8; u8::MAX as usize],
    len: u8,
    /// The most that the peer allows this side, which the CM has swapped into our point of view.
    pub(super) responder_resources: u8,
    pub(super) initiator_depth: u8,
}

impl PeerParam {
    pub(super) const NONE: Self = Self {
        data: [0; u8::MAX as usize],
        len: 0,
        responder_resources: u8::MAX,
        initiator_depth: u8::MAX,
    };

    pub(super) fn data(&self) -> &[u8] {
        &self.data[..self.len.into()]
    }
}

/// An event whose handler is running.
///
/// # Invariants
///
/// The CM is calling the handler of `id` with `raw`, for as long as this exists.
pub(crate) struct CmEvent<'a> {
    id: *mut bindings::rdma_cm_id,
    raw: &'a bindings::rdma_cm_event,
}

impl CmEvent<'_> {
    pub(crate) fn kind(&self) -> bindings::rdma_cm_event_type {
        self.raw.event
    }

    /// A negative errno. For a rejection on InfiniBand, an `enum ib_cm_rej_reason` instead.
    pub(super) fn status(&self) -> c_int {
        self.raw.status
    }

    pub(crate) fn peer_param(&self) -> PeerParam {
        // SAFETY: The events of an RC ID carry the `conn` member, which is zeroed if unused.
        let conn = unsafe { &self.raw.param.conn };
        let mut param = PeerParam {
            responder_resources: conn.responder_resources,
            initiator_depth: conn.initiator_depth,
            ..PeerParam::NONE
        };
        if !conn.private_data.is_null() {
            param.len = conn.private_data_len;
            let (from, to) = (conn.private_data.cast(), param.data.as_mut_ptr());
            // SAFETY: The event has that many bytes, and `data` holds any 8-bit length.
            unsafe { to.copy_from_nonoverlapping(from, param.len.into()) };
        }
        param
    }

    /// Takes ownership of the new ID of a connection request, whose events then go to `handler`.
    ///
    /// # Safety
    ///
    /// The event must have been passed to [`EventHandler::connect_request`], which must succeed,
    /// and must not drop the result.
    pub(crate) unsafe fn adopt<H: EventHandler>(self, handler: Arc<H>) -> RawCmId<H> {
        // SAFETY: A handler may change these fields of its ID, and no other handler of the new ID
        // is running.
        unsafe {
            (*self.id).context = Arc::as_ptr(&handler).cast_mut().cast();
            (*self.id).event_handler = Some(RawCmId::<H>::handle_event);
        }
        // INVARIANT: The fields were just set, and the handler's success passes ownership of `id`.
        let id = ReadOnce::new(self.id);
        RawCmId { id, handler }
    }
}

/// Receives the events of an ID, one at a time. It may sleep, but must not wait for a ULP.
pub(crate) trait EventHandler: Send + Sync + 'static {
    /// Any event but a connection request.
    fn event(&self, _event: CmEvent<'_>) {}

    /// Calls [`CmEvent::adopt`], or fails, and then the CM destroys the request's ID.
    fn connect_request(&self, _request: CmEvent<'_>) -> Result {
        Err(EINVAL)
    }
}

/// For an ID that is only bound.
impl EventHandler for () {}

/// The device, port and interface that an ID is bound to, only for comparing.
#[derive(PartialEq, Eq)]
pub(crate) struct Binding(usize, u32, c_int);

/// Owns an `rdma_cm_id`. Dropping it sleeps, unless [`RawCmId::destroy`] was called first.
///
/// # Invariants
///
/// `id` is null, or a valid ID whose `context` points to `handler` and whose `event_handler` is
/// [`RawCmId::handle_event`]. No other method is called once it is null.
pub(crate) struct RawCmId<H: EventHandler> {
    id: ReadOnce<*mut bindings::rdma_cm_id>,
    pub(crate) handler: Arc<H>,
}

// The CM points to the handler, which does not move with this.
impl<H: EventHandler> Unpin for RawCmId<H> {}

impl<H: EventHandler> RawCmId<H> {
    pub(crate) fn new(net: &NetNamespace, tos: Option<u8>, handler: Arc<H>) -> Result<Self> {
        // SAFETY: The ID takes its own reference on `net`. The name and `handler` outlive the ID.
        let id = from_err_ptr(unsafe {
            bindings::__rdma_create_kernel_id(
                net.as_raw(),
                Some(Self::handle_event),
                Arc::as_ptr(&handler).cast_mut().cast(),
                bindings::RDMA_PS_TCP,
                bindings::IB_QPT_RC,
                KernName::get(),
            )
        })?;
        if let Some(tos) = tos {
            // SAFETY: `id` was just created.
            unsafe { bindings::rdma_set_service_type(id, tos.into()) };
        }
        let id = ReadOnce::new(id);
        Ok(Self { id, handler })
    }

    /// The CM changes the ID concurrently, so make no reference to it.
    pub(super) fn as_raw(&self) -> *mut bindings::rdma_cm_id {
        self.id.get()
    }

    /// Binds to `address`, for that address family alone.
    pub(crate) fn bind(&self, address: SocketAddr) -> Result {
        // SAFETY: The ID is valid.
        to_result(unsafe { bindings::rdma_set_afonly(self.as_raw(), 1) })?;
        let mut address = SockAddr::from(address);
        // SAFETY: The ID is valid, and the socket address outlives the call.
        to_result(unsafe { bindings::rdma_bind_addr(self.as_raw(), address.as_raw()) })
    }

    /// The handler enforces a smaller `backlog` itself. On iWARP this one also bounds the events in
    /// flight, and siw frees a listener's memory too early when a request finds no room for one.
    pub(crate) fn listen(&self, backlog: u16) -> Result {
        let backlog = backlog.max(MIN_CM_BACKLOG);
        // SAFETY: The ID is valid.
        to_result(unsafe { bindings::rdma_listen(self.as_raw(), backlog.into()) })
    }

    pub(super) fn resolve_addr(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        msecs: u32,
    ) -> Result {
        let (mut source, mut peer) = (source.map(SockAddr::from), SockAddr::from(peer));
        let source = source.as_mut().map_or(null_mut(), SockAddr::as_raw);
        // SAFETY: The ID is valid, the socket addresses outlive the call, and the source may be
        // null.
        to_result(unsafe {
            bindings::rdma_resolve_addr(self.as_raw(), source, peer.as_raw(), msecs as c_ulong)
        })
    }

    pub(super) fn resolve_route(&self, msecs: u32) -> Result {
        // SAFETY: The ID is valid.
        to_result(unsafe { bindings::rdma_resolve_route(self.as_raw(), msecs as c_ulong) })
    }

    pub(super) fn set_ack_timeout(&self, timeout: u8) -> Result {
        // SAFETY: The ID is valid.
        to_result(unsafe { bindings::rdma_set_ack_timeout(self.as_raw(), timeout) })
    }

    /// Sets what the CM gives the QP on its way to RTS. iWARP has neither timer.
    pub(super) fn set_timers(&self, ack_timeout: Option<u8>, rnr_timer: u8) -> Result {
        if let Some(timeout) = ack_timeout {
            self.set_ack_timeout(timeout)?;
        }
        // SAFETY: The ID is valid, and is for an RC QP.
        to_result(unsafe { bindings::rdma_set_min_rnr_timer(self.as_raw(), rnr_timer) })
    }

    /// The ID's device. Call this only after the route is resolved.
    pub(super) fn device(&self) -> *mut bindings::ib_device {
        // SAFETY: The ID is valid, and its device does not change once it has a route.
        unsafe { (*self.as_raw()).device }
    }

    /// Call this only after [`RawCmId::bind`].
    pub(crate) fn binding(&self) -> Binding {
        let id = self.as_raw();
        // SAFETY: The ID is valid, and these fields do not change once it is bound.
        let (device, port) = unsafe { ((*id).device, (*id).port_num) };
        // SAFETY: The ID is valid, and its interface does not change once it is bound.
        let interface = unsafe { (*id).route.addr.dev_addr.bound_dev_if };
        Binding(device.addr(), port, interface)
    }

    /// Call this only once the ID is bound or resolved, and before it connects.
    pub(crate) fn local_addr(&self) -> Result<SocketAddr> {
        // SAFETY: The ID is valid.
        let storage = unsafe { &raw const (*self.as_raw()).route.addr.src_addr };
        // SAFETY: A `sockaddr_storage` has the size and alignment for a `SockAddr`, for which any
        // bytes are valid.
        unsafe { storage.cast::<SockAddr>().read() }.decode()
    }

    /// Call this only once the ID is resolved, and before it connects.
    pub(super) fn peer_addr(&self) -> Result<SocketAddr> {
        // SAFETY: The ID is valid.
        let storage = unsafe { &raw const (*self.as_raw()).route.addr.dst_addr };
        // SAFETY: A `sockaddr_storage` has the size and alignment for a `SockAddr`, for which any
        // bytes are valid.
        unsafe { storage.cast::<SockAddr>().read() }.decode()
    }

    /// Whether the ID is on `port`, a RoCE port, whose GID table no longer has the ID's source.
    pub(super) fn has_lost_gid(&self, port: u32) -> bool {
        let id = self.as_raw();
        // SAFETY: The ID is valid, and these fields do not change once it has a route.
        let (own_port, gid) = unsafe { ((*id).port_num, (*id).route.addr.dev_addr.sgid_attr) };
        // SAFETY: The ID holds a reference on its source GID entry until it is destroyed.
        own_port == port && !gid.is_null() && unsafe { net_of_gid(gid) }.is_none()
    }

    /// `None` on iWARP, which has no path records.
    pub(super) fn path(&self) -> Option<Path> {
        let id = self.as_raw();
        // SAFETY: `id` is valid, and these fields do not change once it has a route.
        let (port, raw) = unsafe { ((*id).port_num, (*id).route.path_rec) };
        // SAFETY: `id` is valid, and holds its path record until it is destroyed.
        let record = unsafe { raw.as_ref() }?;
        // SAFETY: `id` is valid, and holds its source GID entry until it is destroyed.
        let source = unsafe { (*id).route.addr.dev_addr.sgid_attr.as_ref() }?;
        Some(Path {
            port,
            source_gid_index: source.index.try_into().ok()?,
            // SAFETY: Any 16 bytes are a valid GID.
            gid: Some(unsafe { record.dgid.raw }.into()),
            // SAFETY: `raw` is the ID's path record, which the helper only reads.
            lid: unsafe { bindings::ibal_helper_path_dlid(raw) },
            service_level: record.sl,
            traffic_class: record.traffic_class,
            flow_label: u32::from_be(record.flow_label) & MAX_FLOW_LABEL,
            rate: record.rate,
        })
    }

    /// Blocks the ID's event handler until the result is dropped.
    pub(super) fn lock_handler(&self) -> impl Sized + '_ {
        // SAFETY: The ID is valid.
        unsafe { bindings::rdma_lock_handler(self.as_raw()) };
        // SAFETY: The ID is still valid, and this task holds the lock.
        ScopeGuard::new(|| unsafe { bindings::rdma_unlock_handler(self.as_raw()) })
    }

    /// Destroys the ID, which disconnects or rejects, and waits for its event handler.
    ///
    /// # Safety
    ///
    /// The ID must have no QP. No other method may be running, or be called later, except this one.
    pub(super) unsafe fn destroy(&self) {
        let id = self.as_raw();
        if !id.is_null() {
            self.id.set(null_mut());
            // SAFETY: `id` is valid and has no QP, and nothing else is using it.
            unsafe { bindings::rdma_destroy_id(id) };
        }
    }

    /// Fails only for a connection request, so an ID that ibal owns is destroyed only by ibal.
    ///
    /// # Safety
    ///
    /// Must be called only by the CM, for the ID of a `RawCmId<H>` or a connection request to one.
    unsafe extern "C" fn handle_event(
        id: *mut bindings::rdma_cm_id,
        event: *mut bindings::rdma_cm_event,
    ) -> c_int {
        // SAFETY: The CM keeps `id` and `event` valid during the call. A new request inherits its
        // listener's context, and `rdma_destroy_id` waits for the handlers that use an ID's
        // context.
        let (handler, raw) = unsafe { (&*(*id).context.cast::<H>(), &*event) };
        // INVARIANT: The methods cannot keep the event, which borrows `raw`.
        let event = CmEvent { id, raw };
        if event.kind() == bindings::RDMA_CM_EVENT_CONNECT_REQUEST {
            let adopted = handler.connect_request(event);
            return adopted.map_or_else(Error::to_errno, |()| 0);
        }
        handler.event(event);
        0
    }
}

impl<H: EventHandler> Drop for RawCmId<H> {
    fn drop(&mut self) {
        // SAFETY: Only an ID in the tree can have a QP, and its `release` has destroyed it already.
        // `self` is borrowed mutably, and is not used again.
        unsafe { self.destroy() };
    }
}
