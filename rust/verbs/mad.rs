// SPDX-License-Identifier: GPL-2.0

//! Single MADs on QP1, through `ib_mad`, with its retries and its RMPP left off.

mod arrival;
mod lookup;
mod packet;
mod route;

pub use arrival::MadPeer;
pub(crate) use arrival::{Arrival, Source};
pub(crate) use packet::Listening;
pub(crate) use route::Route;

use super::{adapter::Adapter, IbPtr};
use crate::{
    bindings,
    sys::{active_ref::ActiveRef, log::log_err},
};
use core::ptr::null_mut;
use kernel::{
    prelude::*,
    sync::{atomic::Atomic, new_mutex, Arc, Mutex},
};
use lookup::Lookup;

/// One MAD as it is on the wire.
pub(crate) type Frame = [u8; 256];

/// Hears from `ib_mad`. Both calls may sleep, but hold up the port's other agents.
pub(crate) trait Sink: Send + Sync {
    fn received(&self, arrival: &Arrival<'_>);

    /// `ib_mad` has finished with a frame that was posted with `cookie`.
    fn sent(&self, cookie: u64, status: Result);
}

/// The MADs that an agent deals in.
#[derive(Clone, Copy)]
pub(crate) struct Class {
    pub(crate) number: u8,
    pub(crate) version: u8,
    pub(crate) oui: u32,
    /// A bit for each method whose requests come to the agent.
    pub(crate) methods: u128,
}

impl Class {
    fn to_raw(self) -> bindings::ib_mad_reg_req {
        let [_, oui @ ..] = self.oui.to_be_bytes();
        let mut raw = bindings::ib_mad_reg_req {
            mgmt_class: self.number,
            mgmt_class_version: self.version,
            oui,
            ..pin_init::zeroed()
        };
        let mut methods = self.methods;
        for word in &mut raw.method_mask {
            *word = methods as c_ulong;
            methods >>= c_ulong::BITS;
        }
        raw
    }
}

/// An `ib_mad` agent.
///
/// # Invariants
///
/// `agent` is registered, and `adapter` not released, until `users` has drained.
#[pin_data]
pub(crate) struct Wire {
    agent: IbPtr<bindings::ib_mad_agent>,
    adapter: Arc<Adapter>,
    port: u32,
    roce: bool,
    sink: Arc<dyn Sink>,
    /// Each [`Route`] is inside.
    #[pin]
    users: ActiveRef,
    /// Frames from [`Route::notify`] that have not completed.
    notices: Atomic<u32>,
    #[pin]
    lookups: Mutex<KVVec<Lookup>>,
}

/// Keeps a [`Wire`] registered. Dropping it sleeps until the routes are gone and the sink is quiet.
pub(crate) struct Registration {
    pub(crate) wire: Arc<Wire>,
    /// The top half of the transaction IDs whose responses come to this agent.
    pub(crate) tid_prefix: u32,
}

impl Registration {
    /// `class` has been checked, so that `EINVAL` from `ib_mad` can only mean a method in use.
    ///
    /// # Safety
    ///
    /// The result is dropped before `adapter` is released, which has not happened yet.
    pub(crate) unsafe fn new(
        adapter: &Arc<Adapter>,
        port: u32,
        class: Class,
        sink: Arc<dyn Sink>,
    ) -> Result<Self> {
        adapter.check_port(port)?;
        let device = adapter.as_raw();
        // SAFETY: The device is valid, and has that port.
        if !unsafe { bindings::ibal_helper_rdma_cap_ib_mad(device, port) } {
            let name = adapter.name();
            return Err(log_err!(
                EOPNOTSUPP,
                "port {} of {} has no MADs",
                port,
                name
            ));
        }
        let roce = adapter.is_roce(port);
        let wire = pin_init!(Wire {
            agent: IbPtr::new(),
            adapter: adapter.clone(),
            port,
            roce,
            sink,
            users <- ActiveRef::new(),
            notices: Atomic::new(0),
            lookups <- new_mutex!(KVVec::new(), "ibal::MadAgent::lookups"),
        });
        let wire = Arc::pin_init(wire, GFP_KERNEL)?;
        let mut raw = class.to_raw();
        let request = match class.methods {
            0 => null_mut(),
            _ => &raw mut raw,
        };
        // With RMPP version 0, as with `IB_MAD_USER_RMPP`, segments reach the handler one by one.
        // SAFETY: The device and the request are valid, and `wire` outlives the registration.
        let agent = unsafe {
            bindings::ib_register_mad_agent(
                device,
                port,
                bindings::IB_QPT_GSI,
                request,
                0,
                Some(packet::sent),
                Some(arrival::received),
                Arc::as_ptr(&wire).cast_mut().cast(),
                0,
            )
        };
        let in_use = |error| if error == EINVAL { EADDRINUSE } else { error };
        wire.agent.set(agent).map_err(in_use)?;
        // SAFETY: The agent is registered.
        let tid_prefix = unsafe { (*agent).hi_tid };
        Ok(Self { wire, tid_prefix })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.wire.cancel_lookups();
        self.wire.users.drain();
        // SAFETY: The agent is registered, and with the routes all its buffers are gone.
        unsafe { bindings::ib_unregister_mad_agent(self.wire.agent.get()) };
    }
}
