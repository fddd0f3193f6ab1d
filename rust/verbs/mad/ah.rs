// SPDX-License-Identifier: GPL-2.0

//! The address handle of one peer, through which an agent posts MADs.
//!
//! [`MadAh::new`] resolves the peer at once, and [`MadAh::deferred`] in the background. Either way,
//! the MADs of one `MadAh` reach `ib_mad` in the order in which they were posted.

mod lookup;
mod send_buf;

pub(super) use lookup::AhLookup;
pub(crate) use send_buf::PendingRequest;
pub(super) use send_buf::{send_handler, send_id_of};

use super::{MadBytes, MadPeer, PortAddr, RawMadAgent};
use crate::{bindings, sys::log_err, verbs::IbPtr};
use core::ptr::null_mut;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc,
    },
};
use send_buf::MadSendBuf;

/// `ib_mad` queues sends without limit, so those that a peer can provoke are limited here.
const MAX_UNTRACKED: u32 = 256;

/// A peer of a [`RawMadAgent`], and the address handle for it. Dropping it sleeps.
///
/// # Invariants
///
/// It owns a detached active reference of `agent.users`.
pub(crate) struct MadAh {
    agent: Arc<RawMadAgent>,
    raw: IbPtr<bindings::ib_ah>,
    /// Set once `raw` exists and no MAD is still waiting for it.
    resolved: Atomic<bool>,
    pub(crate) peer: MadPeer,
}

impl MadAh {
    /// Resolves `peer` and creates the address handle. Sleeps, on RoCE for up to a second.
    pub(crate) fn new(agent: &Arc<RawMadAgent>, peer: &MadPeer) -> Result<Arc<Self>> {
        let ah = Self::unresolved(agent, peer)?;
        ah.create_raw()?;
        ah.resolved.store(true, Release);
        Ok(ah)
    }

    /// Like [`MadAh::new`], but the first MAD that is posted starts a lookup in the background.
    ///
    /// If the lookup fails, the MADs that waited for it complete with its error.
    pub(crate) fn deferred(agent: &Arc<RawMadAgent>, peer: &MadPeer) -> Result<Arc<Self>> {
        let pending = agent.find_lookup(peer);
        pending.map_or_else(|| Self::unresolved(agent, peer), Ok)
    }

    fn unresolved(agent: &Arc<RawMadAgent>, peer: &MadPeer) -> Result<Arc<Self>> {
        if peer.path.port != agent.port || !(1..1 << 24).contains(&peer.queue) {
            let why = "a MAD's peer needs the agent's port, and a queue from 1 to 0xffffff";
            return Err(log_err!(EINVAL, "{}", why));
        }
        agent.users.enter()?.detach();
        // INVARIANT: The reference that was just detached is this one's.
        let ah = Self {
            agent: agent.clone(),
            raw: IbPtr::new(),
            resolved: Atomic::new(false),
            peer: *peer,
        };
        Ok(Arc::new(ah, GFP_KERNEL)?)
    }

    /// Called by one thread at a time, and not again after it has succeeded.
    fn create_raw(&self) -> Result {
        let mut attr = self.peer.path.to_raw(&self.agent.adapter)?;
        // SAFETY: `attr` is initialised, including the type that the helper switches on.
        unsafe { bindings::ibal_helper_rdma_ah_set_path_bits(&mut attr, self.peer.path_bits) };
        // SAFETY: Our active reference keeps the agent registered, so its QP and PD are valid.
        self.raw.set(unsafe {
            bindings::rdma_create_user_ah((*(*self.agent.raw.get()).qp).pd, &mut attr, null_mut())
        })
    }

    /// Fails unless `ib_mad` can match the peer's responses to requests.
    pub(crate) fn check_can_request(&self) -> Result {
        // It looks for our GID in a response's GRH, which over IPv4 holds an IP header instead.
        let addr = self.agent.addr_of(&self.peer);
        if matches!(addr, PortAddr::Gid(gid) if gid.to_ipv4_mapped().is_some()) {
            let why = "ib_mad drops responses over IPv4: a request needs an IPv6 GID";
            return Err(log_err!(EAFNOSUPPORT, "{}", why));
        }
        if !self.driver_repeats_source() {
            let why = "ib_mad would drop the response: the driver's query_ah is missing or wrong";
            return Err(log_err!(EOPNOTSUPP, "{}", why));
        }
        Ok(())
    }

    /// Whether `query_ah` gives our own end of the path, which `ib_mad` looks for in a response.
    ///
    /// qedr, mana and pvrdma lack the verb, mlx5 omits the path bits, and mlx4 renumbers GIDs.
    fn driver_repeats_source(&self) -> bool {
        let mut attr: bindings::rdma_ah_attr = pin_init::zeroed();
        // SAFETY: We created the AH, and destroy it only in our drop.
        let query = |ah| unsafe { bindings::rdma_query_ah(ah, &mut attr) } == 0;
        if !self.raw.try_get().is_some_and(query) {
            return false;
        }
        let MadPeer {
            path, path_bits, ..
        } = self.peer;
        if path.gid.is_none() {
            // SAFETY: `attr` is initialised.
            return unsafe { bindings::ibal_helper_rdma_ah_get_path_bits(&attr) } == path_bits;
        }
        // SAFETY: `with_gid_entry` passes a valid entry, and any 16 bytes are a valid GID.
        let read = |entry: *const bindings::ib_gid_attr| Ok(unsafe { (*entry).gid.raw });
        let gid = |index| self.agent.adapter.with_gid_entry(path.port, index, read);
        gid(attr.grh.sgid_index) == gid(path.source_gid_index)
    }

    /// Sends `mad`. On success, [`send_done`](super::MadHandlers::send_done) is called once.
    pub(crate) fn post(self: &Arc<Self>, mad: &MadBytes, send_id: u64) -> Result {
        self.submit(mad, Some(send_id), 0).map(drop)
    }

    /// Like [`MadAh::post`], and has `ib_mad` accept one response with the transaction ID of `mad`.
    ///
    /// `ib_mad` drops any other response, unless it is an RMPP packet. `send_done` is called only
    /// when the response has come, the result is dropped, or `timeout_msecs` have passed since
    /// `mad` went on the wire. `self` must come from [`MadAh::new`].
    pub(crate) fn post_request(
        self: &Arc<Self>,
        mad: &MadBytes,
        send_id: u64,
        timeout_msecs: u32,
    ) -> Result<PendingRequest> {
        let buf = self.submit(mad, Some(send_id), timeout_msecs)?;
        Ok(PendingRequest(buf))
    }

    /// Sends a MAD whose loss the protocol tolerates, such as an ACK. Nothing reports the outcome.
    pub(crate) fn post_untracked(self: &Arc<Self>, mad: &MadBytes) {
        let mut limit = MAX_UNTRACKED;
        if !self.resolved.load(Acquire) {
            // Peers that cannot be resolved must leave room for the others' ACKs.
            limit /= 2;
        }
        let untracked = &self.agent.untracked;
        if untracked.fetch_add(1, Relaxed) >= limit || self.submit(mad, None, 0).is_err() {
            untracked.fetch_sub(1, Relaxed);
        }
    }

    fn submit(
        self: &Arc<Self>,
        mad: &MadBytes,
        send_id: Option<u64>,
        timeout_msecs: u32,
    ) -> Result<Arc<MadSendBuf>> {
        let buf = MadSendBuf::new(self, mad, send_id, timeout_msecs)?;
        if self.resolved.load(Acquire) {
            buf.post()?;
        } else {
            self.agent.post_when_resolved(&buf)?;
        }
        Ok(buf)
    }
}

impl Drop for MadAh {
    fn drop(&mut self) {
        if let Some(raw) = self.raw.try_get() {
            let flags = bindings::RDMA_DESTROY_AH_SLEEPABLE;
            // SAFETY: We created `raw`. Every send buffer holds its `MadAh`, so none still uses it.
            let destroyed = unsafe { bindings::rdma_destroy_ah_user(raw, flags, null_mut()) };
            if let Err(error) = to_result(destroyed) {
                log_err!(error, "a MAD agent leaks an address handle");
            }
        }
        // SAFETY: `unresolved` detached one reference for `self`, and only this drop takes it back.
        drop(unsafe { self.agent.users.reattach() });
    }
}
