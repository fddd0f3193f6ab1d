// SPDX-License-Identifier: GPL-2.0

//! Posting MADs to one peer.

use super::{Frame, MadPeer, Source, Wire};
use crate::{bindings, sys::log::explain, verbs::Hardware};
use core::ptr::null_mut;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// `ib_mad` queues sends without limit, so what a peer can provoke needs one here.
const MAX_NOTICES: u32 = 256;
const HEADER_BYTES: c_int = 24;
const BASE_VERSION: u8 = 1;

/// An address handle on a [`Wire`]. Dropping it sleeps.
///
/// # Invariants
///
/// It owns a detached pass of `wire.users`.
pub(crate) struct Route {
    wire: Arc<Wire>,
    ah: Hardware<bindings::ib_ah>,
    pub(crate) peer: MadPeer,
}

impl Route {
    /// Sleeps; on RoCE, while it resolves the peer.
    pub(crate) fn new(wire: &Arc<Wire>, peer: &MadPeer) -> Result<Arc<Self>> {
        if peer.path.port != wire.port || !(1..1 << 24).contains(&peer.queue) {
            let why = "a MAD's peer needs the agent's port, and a queue from 1 to 0xffffff";
            return Err(explain(EINVAL, fmt!("{}", why)));
        }
        let mut attr = peer.path.to_raw(&wire.adapter)?;
        // SAFETY: `attr` is valid, and has its type.
        unsafe { bindings::ibal_helper_rdma_ah_set_path_bits(&mut attr, peer.path_bits) };
        wire.users.enter()?.detach();
        let route = Self {
            wire: wire.clone(),
            ah: Hardware::new(),
            peer: *peer,
        };
        // SAFETY: The agent, its QP and that PD are valid inside the gate.
        route.ah.set(unsafe {
            bindings::rdma_create_user_ah((*(*wire.agent.get()).qp).pd, &mut attr, null_mut())
        })?;
        Ok(Arc::new(route, GFP_KERNEL)?)
    }

    /// What [`Arrival::source`](super::Arrival::source) gives for the peer's MADs.
    pub(crate) fn source(&self) -> Source {
        self.wire.source(self.peer.path.gid, self.peer.path.lid)
    }

    /// `ib_mad` looks for our GID in a response's GRH, which over IPv4 holds an IP header.
    pub(crate) fn can_listen(&self) -> bool {
        !matches!(self.source(), Source::Gid(gid) if gid.to_ipv4_mapped().is_some())
    }

    /// Sends `frame`. Unless this fails, [`Sink::sent`](super::Sink::sent) follows once.
    pub(crate) fn post(self: &Arc<Self>, frame: &Frame, cookie: u64) -> Result {
        self.submit(frame, Some(cookie), 0).map(drop)
    }

    /// As [`Route::post`], and lets one response with the frame's transaction ID through.
    ///
    /// `ib_mad` drops any other response, unless it is an RMPP packet. `sent` follows only when
    /// the response has come or the result is dropped.
    pub(crate) fn post_and_listen(
        self: &Arc<Self>,
        frame: &Frame,
        cookie: u64,
    ) -> Result<Listening> {
        self.submit(frame, Some(cookie), c_int::MAX).map(Listening)
    }

    /// Sends a frame whose loss the protocol makes up for, if there is room.
    pub(crate) fn notify(self: &Arc<Self>, frame: &Frame) {
        let notices = &self.wire.notices;
        if notices.fetch_add(1, Relaxed) >= MAX_NOTICES || self.submit(frame, None, 0).is_err() {
            notices.fetch_sub(1, Relaxed);
        }
    }

    fn submit(
        self: &Arc<Self>,
        frame: &Frame,
        cookie: Option<u64>,
        timeout_msecs: c_int,
    ) -> Result<Arc<Packet>> {
        let packet = Packet {
            buffer: Hardware::new(),
            route: self.clone(),
            cookie,
        };
        let packet = Arc::new(packet, GFP_KERNEL)?;
        // SAFETY: The agent is registered while a route exists.
        packet.buffer.set(unsafe {
            bindings::ib_create_send_mad(
                self.wire.agent.get(),
                self.peer.queue,
                self.peer.pkey_index,
                0,
                HEADER_BYTES,
                size_of::<Frame>() as c_int - HEADER_BYTES,
                bindings::GFP_KERNEL,
                BASE_VERSION,
            )
        })?;
        let (buffer, context) = (packet.buffer.get(), Arc::into_raw(packet.clone()));
        // SAFETY: The buffer is new, and has room for a frame. `context` keeps it and the address
        // handle until the send handler.
        let posted = to_result(unsafe {
            (*buffer).mad.cast::<Frame>().write(*frame);
            (*buffer).ah = self.ah.get();
            (*buffer).timeout_ms = timeout_msecs;
            (*buffer).context[0] = context.cast_mut().cast();
            bindings::ib_post_send_mad(buffer, null_mut())
        });
        // SAFETY: After a failure no handler runs, so the reference is still ours.
        posted.inspect_err(|_| drop(unsafe { Arc::from_raw(context) }))?;
        Ok(packet)
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        if let Some(ah) = self.ah.made() {
            let flags = bindings::RDMA_DESTROY_AH_SLEEPABLE;
            // SAFETY: The handle is ours, and every packet that names it holds the route.
            let destroyed = unsafe { bindings::rdma_destroy_ah_user(ah, flags, null_mut()) };
            if let Err(error) = to_result(destroyed) {
                explain(error, fmt!("a MAD agent leaks an address handle"));
            }
        }
        // SAFETY: By the invariant.
        drop(unsafe { self.wire.users.reattach() });
    }
}

/// A send buffer. While it is posted, its first context word owns a reference.
struct Packet {
    buffer: Hardware<bindings::ib_mad_send_buf>,
    route: Arc<Route>,
    cookie: Option<u64>,
}

impl Drop for Packet {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.made() {
            // SAFETY: The buffer is ours, and is not posted.
            unsafe { bindings::ib_free_send_mad(buffer) };
        }
    }
}

/// A posted frame that lets one response through, until this is dropped.
pub(crate) struct Listening(Arc<Packet>);

impl Drop for Listening {
    fn drop(&mut self) {
        // SAFETY: The buffer and its agent are valid. One that has completed is left alone.
        unsafe { bindings::ib_modify_mad(self.0.buffer.get(), 0) };
    }
}

/// # Safety
///
/// `buffer` is null, or is that of a packet whose send handler has not run.
pub(super) unsafe fn cookie_of(buffer: *mut bindings::ib_mad_send_buf) -> Option<u64> {
    if buffer.is_null() {
        return None;
    }
    // SAFETY: The context word still owns its reference.
    unsafe { (*(*buffer).context[0].cast::<Packet>()).cookie }
}

/// # Safety
///
/// `ib_mad` calls this as the send handler of a [`Wire`].
pub(super) unsafe extern "C" fn sent(
    _agent: *mut bindings::ib_mad_agent,
    wc: *mut bindings::ib_mad_send_wc,
) {
    // SAFETY: `wc` is valid, and the handler runs once for each posted packet.
    let (status, packet) = unsafe {
        let context = (*(*wc).send_buf).context[0];
        ((*wc).status, Arc::<Packet>::from_raw(context.cast()))
    };
    let wire = &packet.route.wire;
    let status = match status {
        bindings::IB_WC_SUCCESS => Ok(()),
        bindings::IB_WC_RESP_TIMEOUT_ERR => Err(ETIMEDOUT),
        _ => Err(EIO),
    };
    match packet.cookie {
        Some(cookie) => wire.sink.sent(cookie, status),
        None => _ = wire.notices.fetch_sub(1, Relaxed),
    }
}
