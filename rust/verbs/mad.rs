// SPDX-License-Identifier: GPL-2.0

//! A wrapper around `ib_mad`, to send and receive single MADs on QP1.
//!
//! [`MadRegistration::new`] registers an agent, MADs are posted through a [`MadAh`], and
//! [`MadHandlers`] gets the completions. `ib_mad`'s own retries and RMPP are not used.
//!
//! Each send buffer holds its `MadAh`, and each `MadAh` holds an active reference to its agent. So
//! an agent is unregistered only after all its buffers and address handles are freed.

mod ah;
mod class;
mod peer;
mod recv;

pub(crate) use ah::{MadAh, PendingRequest};
pub(crate) use class::MgmtClass;
pub use peer::MadPeer;
pub(crate) use peer::PortAddr;
pub(crate) use recv::RecvWc;

use super::{adapter::Adapter, IbPtr};
use crate::{
    bindings,
    sys::{log_err, ActiveRef},
};
use core::ptr::null_mut;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic},
        new_mutex, Arc, Mutex,
    },
};

pub(crate) const GRH_BYTES: usize = 40;
pub(crate) const MAD_BYTES: usize = 256;
pub(crate) const BASE_VERSION: u8 = 1;
/// The bit of a method that marks a response.
pub(crate) const METHOD_RESP: u8 = 0x80;

/// One MAD as it is on the wire.
pub(crate) type MadBytes = [u8; MAD_BYTES];

/// An agent's completion handlers. Both may sleep, but that delays the port's other agents.
pub(crate) trait MadHandlers: Send + Sync {
    fn recv_done(&self, wc: &RecvWc<'_>);

    /// Called once for each MAD that was posted with `send_id`.
    fn send_done(&self, send_id: u64, status: Result);
}

/// A `struct ib_mad_agent`.
///
/// # Invariants
///
/// `raw` is registered, and `adapter` is not released, until `users` has drained.
#[pin_data]
pub(crate) struct RawMadAgent {
    raw: IbPtr<bindings::ib_mad_agent>,
    adapter: Arc<Adapter>,
    port: u32,
    /// The partition that the agent is confined to.
    pkey: Option<u16>,
    is_roce: bool,
    /// What a receive's length lacks of the room for the GRH.
    missing_len: u32,
    handlers: Arc<dyn MadHandlers>,
    /// Each [`MadAh`] holds an active reference.
    #[pin]
    users: ActiveRef,
    /// How many MADs from [`MadAh::post_untracked`] have not completed.
    untracked: Atomic<u32>,
    /// The port's SA, if it had one after that many of the adapter's events.
    #[pin]
    sa: Mutex<Option<(u64, Option<MadPeer>)>>,
    #[pin]
    lookups: Mutex<KVVec<ah::AhLookup>>,
}

impl RawMadAgent {
    /// Returns what [`RecvWc::src_addr`] gives for MADs from `peer`.
    pub(crate) fn addr_of(&self, peer: &MadPeer) -> PortAddr {
        PortAddr::new(self.is_roce, peer.path.gid, peer.path.lid)
    }

    /// Asks the driver once after each event: that is a firmware command, and `ib_mad` may be
    /// waiting with a burst of time-outs.
    fn sa(&self) -> Option<MadPeer> {
        let (mut cache, events) = (self.sa.lock(), self.adapter.events.load(Acquire));
        if cache.is_none_or(|(seen, _)| seen != events) {
            *cache = match MadPeer::sa_on(&self.adapter, self.port) {
                sa @ (Ok(_) | Err(ENETDOWN)) => Some((events, sa.ok())),
                Err(_) => None,
            };
        }
        cache.and_then(|(_, sa)| sa)
    }

    /// Returns `peer` with the SM's address and the partition's index as they are now. Sleeps.
    ///
    /// While the port has no SM, the last address stays.
    pub(crate) fn refresh(&self, peer: &MadPeer) -> Result<MadPeer> {
        let follows = peer.follows_sm && peer.path.port == self.port;
        let mut fresh = follows.then(|| self.sa()).flatten().unwrap_or(*peer);
        if let Some(pkey) = self.pkey {
            fresh.pkey_index = self.adapter.require_pkey(self.port, pkey)?;
        }
        Ok(fresh)
    }
}

/// Keeps a [`RawMadAgent`] registered.
///
/// Dropping it sleeps until every [`MadAh`] is gone and no handler is running.
pub(crate) struct MadRegistration {
    pub(crate) agent: Arc<RawMadAgent>,
    /// The upper half of the transaction IDs whose responses `ib_mad` routes to this agent.
    hi_tid: u32,
}

impl MadRegistration {
    /// Returns the transaction ID of the agent's request number `serial`.
    pub(crate) fn tid(&self, serial: u64) -> u64 {
        (u64::from(self.hi_tid) << 32) | u64::from(serial as u32)
    }

    /// Registers an agent on QP1 of `port`. Sleeps.
    ///
    /// Call [`MgmtClass::check`] first: `EINVAL` from `ib_mad` is taken to mean a method in use.
    ///
    /// # Safety
    ///
    /// `adapter` must not be released until the result has been dropped.
    pub(crate) unsafe fn new(
        adapter: &Arc<Adapter>,
        port: u32,
        class: MgmtClass,
        pkey: Option<u16>,
        handlers: Arc<dyn MadHandlers>,
    ) -> Result<Self> {
        let device = adapter.as_raw();
        if !adapter.port_has(port, bindings::RDMA_CORE_CAP_IB_MAD)? {
            let name = adapter.name();
            return Err(log_err!(
                EOPNOTSUPP,
                "port {} of {} has no MADs",
                port,
                name
            ));
        }
        if let Some(pkey) = pkey {
            adapter.require_pkey(port, pkey)?;
        }
        let is_roce = adapter.is_roce(port)?;
        let missing_len = GRH_BYTES as u32 * u32::from(adapter.quirks()?.mad_len_lacks_grh);
        let agent = pin_init!(RawMadAgent {
            raw: IbPtr::new(),
            adapter: adapter.clone(),
            port,
            pkey,
            is_roce,
            missing_len,
            handlers,
            users <- ActiveRef::new(),
            untracked: Atomic::new(0),
            sa <- new_mutex!(None, "ibal::MadAgent::sa"),
            lookups <- new_mutex!(KVVec::new(), "ibal::MadAgent::lookups"),
        });
        let agent = Arc::pin_init(agent, GFP_KERNEL)?;
        let mut reg_req = class.to_raw();
        let reg_req = match class.methods {
            0 => null_mut(),
            _ => &raw mut reg_req,
        };
        // With RMPP version 0, as with `IB_MAD_USER_RMPP`, segments reach the handler one by one.
        // SAFETY: `device` is valid, and `reg_req` is null or points to a local. The context is a
        // `RawMadAgent`, as the handlers expect, and `Self` holds it until it is unregistered.
        let raw = unsafe {
            bindings::ib_register_mad_agent(
                device,
                port,
                bindings::IB_QPT_GSI,
                reg_req,
                0,
                Some(ah::send_handler),
                Some(recv::recv_handler),
                Arc::as_ptr(&agent).cast_mut().cast(),
                0,
            )
        };
        let in_use = |error| if error == EINVAL { EADDRINUSE } else { error };
        agent.raw.set(raw).map_err(in_use)?;
        // SAFETY: `set` succeeded, so `raw` points to a registered agent.
        let hi_tid = unsafe { (*raw).hi_tid };
        Ok(Self { agent, hi_tid })
    }
}

impl Drop for MadRegistration {
    fn drop(&mut self) {
        self.agent.cancel_lookups();
        self.agent.users.drain();
        // SAFETY: Only this drop unregisters the agent. No `MadAh` is left, so no send buffer is.
        unsafe { bindings::ib_unregister_mad_agent(self.agent.raw.get()) };
    }
}
