// SPDX-License-Identifier: GPL-2.0

//! An `rdma_cm_id` with its callback, before and apart from its place in the tree.

use super::{Events, Greeting};
use crate::{
    bindings,
    sys::read_once::ReadOnce,
    verbs::{address::Path, label::Label},
};
use core::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    ptr::null_mut,
};
use kernel::{
    error::{from_err_ptr, from_result},
    prelude::*,
    sync::Arc,
    types::ScopeGuard,
};

/// Takes the connection requests of a listening ID.
pub(crate) trait Request: Send + Sync {
    /// Called under the manager's locks, so it must not destroy the ID. If it wants the request,
    /// it takes it with `take`; otherwise the request is rejected.
    fn offer(&self, take: &mut dyn FnMut() -> Result<RawId>) -> Result;
}

/// What an ID's `context` points to.
struct Context {
    events: Arc<Events>,
    listener: Option<Arc<dyn Request>>,
}

/// Owns an `rdma_cm_id`. Dropping it sleeps, unless [`RawId::destroy`] came first.
///
/// # Invariants
///
/// `id` is null, or a valid ID whose `context` is `context`.
pub(crate) struct RawId {
    id: ReadOnce<*mut bindings::rdma_cm_id>,
    context: Arc<Context>,
}

impl RawId {
    pub(crate) fn new(listener: Option<Arc<dyn Request>>) -> Result<Self> {
        let events = Events::new(Greeting::NONE)?;
        let context = Arc::new(Context { events, listener }, GFP_KERNEL)?;
        // SAFETY: `init_net` is static, and the name and `context` outlive the ID.
        let id = from_err_ptr(unsafe {
            bindings::__rdma_create_kernel_id(
                &raw mut bindings::init_net,
                Some(Self::handle_event),
                Arc::as_ptr(&context).cast_mut().cast(),
                bindings::RDMA_PS_TCP,
                bindings::IB_QPT_RC,
                Label::get(),
            )
        })?;
        let id = ReadOnce::new(id);
        Ok(Self { id, context })
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::rdma_cm_id {
        self.id.get()
    }

    pub(in crate::verbs) fn events(&self) -> &Events {
        &self.context.events
    }

    /// Never a reference, since the manager changes the ID at any time.
    fn get(&self) -> Option<*mut bindings::rdma_cm_id> {
        Some(self.as_raw()).filter(|id| !id.is_null())
    }

    /// Called once the ID has a route, and before it is destroyed.
    pub(super) fn device(&self) -> *mut bindings::ib_device {
        // SAFETY: The ID is valid, and the field is settled.
        self.get().map_or(null_mut(), |id| unsafe { (*id).device })
    }

    /// Called like [`RawId::device`].
    pub(super) fn peer(&self) -> Option<SocketAddr> {
        // SAFETY: The ID is valid.
        let storage = unsafe { &raw const (*self.get()?).route.addr.dst_addr };
        // SAFETY: A `sockaddr_storage` is large and aligned enough, and any bytes are valid.
        unsafe { storage.cast::<SocketAddress>().read() }.decode()
    }

    /// `None` on iWARP, which has no path records.
    pub(super) fn path(&self) -> Option<Path> {
        let id = self.get()?;
        // SAFETY: The ID is valid, and these fields are settled once it has a route.
        let (port, raw, source) = unsafe {
            let route = &raw const (*id).route;
            (
                (*id).port_num,
                (*route).path_rec,
                (*route).addr.dev_addr.sgid_attr,
            )
        };
        // SAFETY: Each is null, or is held by the ID until it is destroyed.
        let (record, source) = unsafe { (raw.as_ref()?, source.as_ref()?) };
        Some(Path {
            port,
            source_gid_index: source.index.try_into().ok()?,
            // SAFETY: Any bytes are a GID.
            gid: Some(unsafe { record.dgid.raw }.into()),
            // SAFETY: The record is valid, and is only read.
            lid: unsafe { bindings::ibal_helper_path_dlid(raw) },
            service_level: record.sl,
        })
    }

    /// Holds off the ID's callback until the result is dropped. The ID must not be destroyed.
    pub(super) fn lock_handler(&self) -> impl Sized + '_ {
        // SAFETY: The ID is valid.
        unsafe { bindings::rdma_lock_handler(self.as_raw()) };
        // SAFETY: The ID is still valid, and this task holds the lock.
        ScopeGuard::new(|| unsafe { bindings::rdma_unlock_handler(self.as_raw()) })
    }

    /// Disconnects or rejects, and waits for the ID's callback.
    ///
    /// # Safety
    ///
    /// The ID has no QP, and from now on only `events` and `drop` are called.
    pub(crate) unsafe fn destroy(&self) {
        if let Some(id) = self.get() {
            self.id.set(null_mut());
            // SAFETY: By the invariant and this function's contract.
            unsafe { bindings::rdma_destroy_id(id) };
        }
    }

    /// # Safety
    ///
    /// The connection manager calls this for an ID of ours, or for a request to one that listens.
    unsafe extern "C" fn handle_event(
        id: *mut bindings::rdma_cm_id,
        event: *mut bindings::rdma_cm_event,
    ) -> c_int {
        // SAFETY: Both are valid for the call. A request comes with its listener's context, and
        // destroying an ID waits for the calls that use its context.
        let (context, event) = unsafe { (&*(*id).context.cast::<Context>(), &*event) };
        let events = &context.events;
        match event.event {
            bindings::RDMA_CM_EVENT_CONNECT_REQUEST => {
                // SAFETY: `id` is the request's new ID, and `event` is valid.
                return from_result(|| unsafe { Self::offer(context, id, event) }.map(|()| 0));
            }
            bindings::RDMA_CM_EVENT_ADDR_RESOLVED => events.address.complete_all(),
            bindings::RDMA_CM_EVENT_ROUTE_RESOLVED => events.route.complete_all(),
            bindings::RDMA_CM_EVENT_ESTABLISHED => {
                // SAFETY: `event` is a valid connection event.
                let greeting = unsafe { greeting_in(event) };
                if greeting.len != 0 {
                    events.progress.lock().greeting = greeting;
                }
                events.established.complete_all();
            }
            bindings::RDMA_CM_EVENT_ADDR_ERROR
            | bindings::RDMA_CM_EVENT_ROUTE_ERROR
            | bindings::RDMA_CM_EVENT_UNREACHABLE => events.fail(EHOSTUNREACH),
            bindings::RDMA_CM_EVENT_REJECTED => events.fail(ECONNREFUSED),
            bindings::RDMA_CM_EVENT_CONNECT_ERROR => events.fail(ECONNABORTED),
            bindings::RDMA_CM_EVENT_DISCONNECTED => events.fail(ECONNRESET),
            bindings::RDMA_CM_EVENT_DEVICE_REMOVAL => events.fail(ENODEV),
            _ => {}
        }
        0
    }

    /// On an error the manager keeps `id`, and destroys it.
    ///
    /// # Safety
    ///
    /// Called from the callback for `event`, which asks for a connection on the new `id`.
    unsafe fn offer(
        listening: &Context,
        id: *mut bindings::rdma_cm_id,
        event: &bindings::rdma_cm_event,
    ) -> Result {
        let mut unclaimed = Some(id);
        let outcome = listening.listener.as_ref().ok_or(EINVAL)?.offer(&mut || {
            // SAFETY: `event` is a valid connection event.
            let events = Events::new(unsafe { greeting_in(event) })?;
            let listener = None;
            let context = Arc::new(Context { events, listener }, GFP_KERNEL)?;
            let id = unclaimed.take().ok_or(EINVAL)?;
            // SAFETY: The callback may change its ID's context, and no other runs meanwhile.
            unsafe { (*id).context = Arc::as_ptr(&context).cast_mut().cast() };
            // INVARIANT: The context was just set, and returning 0 makes the ID ours.
            let id = ReadOnce::new(id);
            Ok(Self { id, context })
        });
        unclaimed.map_or(Ok(()), |_| outcome.and(Err(ECONNREFUSED)))
    }
}

impl Drop for RawId {
    fn drop(&mut self) {
        // SAFETY: An ID with a QP is in the tree, whose release has destroyed it already.
        unsafe { self.destroy() };
    }
}

/// # Safety
///
/// `event` is a connection request or an establishment, during its callback.
unsafe fn greeting_in(event: &bindings::rdma_cm_event) -> Greeting {
    // SAFETY: These events carry the `conn` member.
    let conn = unsafe { &event.param.conn };
    let mut greeting = Greeting {
        responder_resources: conn.responder_resources,
        initiator_depth: conn.initiator_depth,
        ..Greeting::NONE
    };
    if !conn.private_data.is_null() {
        greeting.len = conn.private_data_len;
        let (from, to) = (conn.private_data.cast(), greeting.data.as_mut_ptr());
        // SAFETY: The event has that many bytes, and `data` holds any 8-bit length.
        unsafe { to.copy_from_nonoverlapping(from, greeting.len.into()) };
    }
    greeting
}

/// A `sockaddr_in` or `sockaddr_in6`, with the fields in network order where C has them so.
#[repr(C)]
pub(crate) struct SocketAddress {
    family: u16,
    port: [u8; 2],
    /// The IPv4 address, or IPv6's flow label.
    v4: [u8; 4],
    v6: [u8; 16],
    scope: u32,
}

impl SocketAddress {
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

impl From<SocketAddr> for SocketAddress {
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
