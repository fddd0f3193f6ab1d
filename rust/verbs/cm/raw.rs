// SPDX-License-Identifier: GPL-2.0

//! An owned `rdma_cm_id`, and its event handler.
//!
//! A [`RawCmId`] is not a tree object: an ID has no device, and so no parent, until its address is
//! resolved. The handler records events in the ID's [`CmContext`], and puts the connection requests
//! of a listening ID on its [`AcceptQueue`].

use super::{CmContext, ConnParam};
use crate::{
    bindings,
    sys::{log_err, DelayedWork, ReadOnce, Workqueue},
    verbs::{address::Path, restrack::KernName},
};
use core::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    ptr::null_mut,
};
use kernel::{
    error::from_err_ptr,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
    types::ScopeGuard,
};

/// The most connection requests that may wait for a listener's handler. Further ones are rejected.
pub(crate) const BACKLOG: usize = 128;

/// Passes connection requests from the CM event handler to a work item, so that the ULP's handler
/// runs without the CM's locks.
#[pin_data]
pub(crate) struct AcceptQueue {
    /// Oldest first. It has a capacity of [`BACKLOG`], and never grows.
    #[pin]
    requests: Mutex<KVec<RawCmId>>,
    /// Scheduled for each new request.
    pub(crate) work: DelayedWork,
}

impl AcceptQueue {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let requests = KVec::with_capacity(BACKLOG, GFP_KERNEL)?;
        let queue = try_pin_init!(Self {
            requests <- new_mutex!(requests),
            work: DelayedWork::new(Workqueue::Callbacks)?,
        });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    pub(crate) fn pop(&self) -> Option<RawCmId> {
        self.requests.lock().remove(0).ok()
    }
}

/// Owns an `rdma_cm_id`. Dropping it sleeps, unless [`RawCmId::destroy`] was called first.
///
/// # Invariants
///
/// `id` is null, or a valid ID whose `context` points to `self.context`.
pub(crate) struct RawCmId {
    id: ReadOnce<*mut bindings::rdma_cm_id>,
    pub(in crate::verbs) context: Arc<CmContext>,
}

impl RawCmId {
    /// Creates an ID. One that is to listen needs an `accept_queue`.
    pub(crate) fn new(accept_queue: Option<Arc<AcceptQueue>>) -> Result<Self> {
        let context = CmContext::new(ConnParam::NONE, accept_queue)?;
        // SAFETY: `init_net` is static, and the name and `context` outlive the ID.
        let id = from_err_ptr(unsafe {
            bindings::__rdma_create_kernel_id(
                &raw mut bindings::init_net,
                Some(Self::handle_event),
                Arc::as_ptr(&context).cast_mut().cast(),
                bindings::RDMA_PS_TCP,
                bindings::IB_QPT_RC,
                KernName::get(),
            )
        })?;
        let id = ReadOnce::new(id);
        Ok(Self { id, context })
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::rdma_cm_id {
        self.id.get()
    }

    /// The ID, unless it is destroyed. The CM changes it concurrently, so make no reference to it.
    fn get(&self) -> Option<*mut bindings::rdma_cm_id> {
        Some(self.as_raw()).filter(|id| !id.is_null())
    }

    /// The ID's device. Call this only after the route is resolved.
    pub(super) fn device(&self) -> *mut bindings::ib_device {
        // SAFETY: A non-null `id` is valid, and its device does not change once it has a route.
        self.get().map_or(null_mut(), |id| unsafe { (*id).device })
    }

    /// The peer's address. Call this only after the route is resolved.
    pub(super) fn peer(&self) -> Option<SocketAddr> {
        // SAFETY: `get` returns only a valid ID.
        let storage = unsafe { &raw const (*self.get()?).route.addr.dst_addr };
        // SAFETY: A `sockaddr_storage` has the size and alignment for a `SockAddr`, for which any
        // bytes are valid.
        unsafe { storage.cast::<SockAddr>().read() }.decode()
    }

    /// `None` on iWARP, which has no path records.
    pub(super) fn path(&self) -> Option<Path> {
        let id = self.get()?;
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
        })
    }

    /// Blocks the ID's event handler until the result is dropped. The ID must not be destroyed.
    pub(super) fn lock_handler(&self) -> impl Sized + '_ {
        // SAFETY: The ID is not destroyed, so it is valid.
        unsafe { bindings::rdma_lock_handler(self.as_raw()) };
        // SAFETY: The ID is still valid, and this task holds the lock.
        ScopeGuard::new(|| unsafe { bindings::rdma_unlock_handler(self.as_raw()) })
    }

    /// Destroys the ID, which disconnects or rejects, and waits for its event handler.
    ///
    /// # Safety
    ///
    /// The ID must have no QP. No other method may be running, or be called later, except this one.
    pub(crate) unsafe fn destroy(&self) {
        if let Some(id) = self.get() {
            self.id.set(null_mut());
            // SAFETY: `id` is valid and has no QP, and nothing else is using it.
            unsafe { bindings::rdma_destroy_id(id) };
        }
    }

    /// # Safety
    ///
    /// Must be called only by the CM, for an ID from [`RawCmId::new`] or a connection request to
    /// one.
    unsafe extern "C" fn handle_event(
        id: *mut bindings::rdma_cm_id,
        event: *mut bindings::rdma_cm_event,
    ) -> c_int {
        // SAFETY: The CM keeps `id` and `event` valid during the call. A new request inherits its
        // listener's context, and `rdma_destroy_id` waits for the handlers that use an ID's
        // context.
        let (context, event) = unsafe { (&*(*id).context.cast::<CmContext>(), &*event) };
        match event.event {
            bindings::RDMA_CM_EVENT_CONNECT_REQUEST => {
                let queue = context.accept_queue.as_ref().ok_or(EINVAL);
                // SAFETY: This is the handler of a connection request, and `id` is its new ID.
                let queued = queue.and_then(|queue| unsafe { Self::enqueue(queue, id, event) });
                return queued.map_or_else(Error::to_errno, |()| 0);
            }
            bindings::RDMA_CM_EVENT_ADDR_RESOLVED => context.addr_resolved.complete_all(),
            bindings::RDMA_CM_EVENT_ROUTE_RESOLVED => context.route_resolved.complete_all(),
            bindings::RDMA_CM_EVENT_ESTABLISHED => {
                // SAFETY: `event` is `RDMA_CM_EVENT_ESTABLISHED`, and its handler is running.
                let param = unsafe { conn_param_of(event) };
                if param.len != 0 {
                    context.state.lock().param = param;
                }
                context.established.complete_all();
            }
            bindings::RDMA_CM_EVENT_ADDR_ERROR
            | bindings::RDMA_CM_EVENT_ROUTE_ERROR
            | bindings::RDMA_CM_EVENT_UNREACHABLE => context.fail(EHOSTUNREACH),
            bindings::RDMA_CM_EVENT_REJECTED => context.fail(ECONNREFUSED),
            bindings::RDMA_CM_EVENT_CONNECT_ERROR => context.fail(ECONNABORTED),
            bindings::RDMA_CM_EVENT_DISCONNECTED => context.fail(ECONNRESET),
            bindings::RDMA_CM_EVENT_DEVICE_REMOVAL => context.fail(ENODEV),
            _ => {}
        }
        0
    }

    /// Takes ownership of `id`, and appends it to `queue`. On failure the CM rejects the request
    /// and destroys `id`.
    ///
    /// # Safety
    ///
    /// Must be called from the handler of `event`, which is a connection request on the new `id`.
    unsafe fn enqueue(
        queue: &AcceptQueue,
        id: *mut bindings::rdma_cm_id,
        event: &bindings::rdma_cm_event,
    ) -> Result {
        let mut requests = queue.requests.lock();
        if requests.len() >= BACKLOG {
            return Err(log_err!(EBUSY, "a listener's backlog is full"));
        }
        // SAFETY: `event` is a connection request, and its handler is running.
        let context = CmContext::new(unsafe { conn_param_of(event) }, None)?;
        // SAFETY: A handler may change its ID's context, and no other handler of `id` is running.
        unsafe { (*id).context = Arc::as_ptr(&context).cast_mut().cast() };
        // INVARIANT: The context was just set, and the handler's success passes ownership of `id`.
        let id = ReadOnce::new(id);
        // This cannot fail: the capacity is `BACKLOG`.
        let _ = requests.push_within_capacity(Self { id, context });
        queue.work.schedule();
        Ok(())
    }
}

impl Drop for RawCmId {
    fn drop(&mut self) {
        // SAFETY: Only an ID in the tree can have a QP, and its `release` has destroyed it already.
        // `self` is borrowed mutably, and is not used again.
        unsafe { self.destroy() };
    }
}

/// # Safety
///
/// `event` must be a connection request or `RDMA_CM_EVENT_ESTABLISHED`, whose handler is running.
unsafe fn conn_param_of(event: &bindings::rdma_cm_event) -> ConnParam {
    // SAFETY: These events carry the `conn` member.
    let conn = unsafe { &event.param.conn };
    let mut param = ConnParam {
        responder_resources: conn.responder_resources,
        initiator_depth: conn.initiator_depth,
        ..ConnParam::NONE
    };
    if !conn.private_data.is_null() {
        param.len = conn.private_data_len;
        let (from, to) = (conn.private_data.cast(), param.data.as_mut_ptr());
        // SAFETY: The event has that many bytes, and `data` holds any 8-bit length.
        unsafe { to.copy_from_nonoverlapping(from, param.len.into()) };
    }
    param
}

/// A `sockaddr_in` or a `sockaddr_in6`. The port and the addresses are in network byte order.
#[repr(C)]
pub(crate) struct SockAddr {
    family: u16,
    port: [u8; 2],
    /// The IPv4 address, or IPv6's flow label.
    v4: [u8; 4],
    v6: [u8; 16],
    scope: u32,
}

impl SockAddr {
    pub(crate) fn as_raw(&mut self) -> *mut bindings::sockaddr {
        core::ptr::from_mut(self).cast()
    }

    fn decode(&self) -> Option<SocketAddr> {
        let port = u16::from_be_bytes(self.port);
        match self.family.into() {
            bindings::AF_INET => Some((Ipv4Addr::from(self.v4), port).into()),
            bindings::AF_INET6 => Some((Ipv6Addr::from(self.v6), port).into()),
            _ => None,
        }
    }
}

impl From<SocketAddr> for SockAddr {
    fn from(address: SocketAddr) -> Self {
        let (family, v4, v6, scope) = match address {
            SocketAddr::V4(v4) => (bindings::AF_INET, v4.ip().octets(), [0; 16], 0),
            SocketAddr::V6(v6) => (bindings::AF_INET6, [0; 4], v6.ip().octets(), v6.scope_id()),
        };
        Self {
            family: family as u16,
            port: address.port().to_be_bytes(),
            v4,
            v6,
            scope,
        }
    }
}
