// SPDX-License-Identifier: GPL-2.0

//! Posting MADs to one peer.

use super::{packet::Packet, Frame, Listening, MadPeer, Source, Wire};
use crate::{bindings, sys::log::log_err, verbs::IbPtr};
use core::ptr::null_mut;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc,
    },
};

/// `ib_mad` queues sends without limit, so what a peer can provoke needs one here.
const MAX_NOTICES: u32 = 256;
/// Peers that cannot be resolved must leave room for the others' ACKs.
const MAX_UNRESOLVED_NOTICES: u32 = MAX_NOTICES / 2;

/// A peer of a [`Wire`], and the address handle for it. Dropping it sleeps.
///
/// # Invariants
///
/// It owns a detached pass of `wire.users`.
pub(crate) struct Route {
    pub(super) wire: Arc<Wire>,
    pub(super) ah: IbPtr<bindings::ib_ah>,
    /// The address handle exists, and no packet still waits for it.
    resolved: Atomic<bool>,
    pub(crate) peer: MadPeer,
}

impl Route {
    /// Sleeps; on RoCE for up to a second, while it resolves the peer.
    pub(crate) fn new(wire: &Arc<Wire>, peer: &MadPeer) -> Result<Arc<Self>> {
        let route = Self::unresolved(wire, peer)?;
        route.create_ah()?;
        route.set_resolved();
        Ok(route)
    }

    /// Does not wait for the peer: the first frame starts a lookup in the background.
    ///
    /// If that fails, the frames complete with its error.
    pub(crate) fn deferred(wire: &Arc<Wire>, peer: &MadPeer) -> Result<Arc<Self>> {
        let pending = wire.pending_route(peer);
        pending.map_or_else(|| Self::unresolved(wire, peer), Ok)
    }

    fn unresolved(wire: &Arc<Wire>, peer: &MadPeer) -> Result<Arc<Self>> {
        if peer.path.port != wire.port || !(1..1 << 24).contains(&peer.queue) {
            return Err(log_err!(
                EINVAL,
                "a MAD's peer needs the agent's port, and a queue from 1 to 0xffffff"
            ));
        }
        wire.users.enter()?.detach();
        let route = Self {
            wire: wire.clone(),
            ah: IbPtr::new(),
            resolved: Atomic::new(false),
            peer: *peer,
        };
        Ok(Arc::new(route, GFP_KERNEL)?)
    }

    /// Called by one thread at a time, until it has succeeded.
    pub(super) fn create_ah(&self) -> Result {
        let mut attr = self.peer.path.to_raw(&self.wire.adapter)?;
        // SAFETY: `attr` is valid, and has its type.
        unsafe { bindings::ibal_helper_rdma_ah_set_path_bits(&mut attr, self.peer.path_bits) };
        // SAFETY: The agent, its QP and that PD are valid inside the gate.
        self.ah.set(unsafe {
            bindings::rdma_create_user_ah((*(*self.wire.agent.get()).qp).pd, &mut attr, null_mut())
        })
    }

    pub(super) fn is_resolved(&self) -> bool {
        self.resolved.load(Acquire)
    }

    pub(super) fn set_resolved(&self) {
        self.resolved.store(true, Release);
    }

    /// What [`Arrival::source`](super::Arrival::source) gives for the peer's MADs.
    pub(crate) fn source(&self) -> Source {
        self.wire.source_of(&self.peer)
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
    /// the response has come, the result is dropped, or `timeout_msecs` have passed since the frame
    /// went on the wire. The route must be from [`Route::new`].
    pub(crate) fn post_and_listen(
        self: &Arc<Self>,
        frame: &Frame,
        cookie: u64,
        timeout_msecs: u32,
    ) -> Result<Listening> {
        self.submit(frame, Some(cookie), timeout_msecs)
            .map(Listening)
    }

    /// Sends a frame whose loss the protocol makes up for, if there is room.
    pub(crate) fn notify(self: &Arc<Self>, frame: &Frame) {
        let limit = match self.is_resolved() {
            true => MAX_NOTICES,
            false => MAX_UNRESOLVED_NOTICES,
        };
        let notices = &self.wire.notices;
        if notices.fetch_add(1, Relaxed) >= limit || self.submit(frame, None, 0).is_err() {
            notices.fetch_sub(1, Relaxed);
        }
    }

    fn submit(
        self: &Arc<Self>,
        frame: &Frame,
        cookie: Option<u64>,
        timeout_msecs: u32,
    ) -> Result<Arc<Packet>> {
        let packet = Packet::new(self, frame, cookie, timeout_msecs)?;
        match self.is_resolved() {
            true => packet.post()?,
            false => self.wire.post_when_resolved(&packet)?,
        }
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
                log_err!(error, "a MAD agent leaks an address handle");
            }
        }
        // SAFETY: By the invariant.
        drop(unsafe { self.wire.users.reattach() });
    }
}
