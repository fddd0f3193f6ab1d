// SPDX-License-Identifier: GPL-2.0

//! ibal's own time-outs.
//!
//! They are variables so that a test can decide whether one passes, whatever the machine's load.
//! The symbol is not part of the API; `tests/modules/common/env.h` mirrors its layout.

use kernel::sync::atomic::{Atomic, Relaxed};

#[repr(transparent)]
pub(crate) struct Tunable(Atomic<u32>);

impl Tunable {
    const fn from_msecs(msecs: u32) -> Self {
        Self(Atomic::new(msecs))
    }

    pub(crate) fn msecs(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

#[repr(C)]
pub(crate) struct Timeouts {
    /// Until a teardown logs what holds it up.
    pub(crate) stuck: Tunable,
    /// Until other threads go on with a teardown that makes no progress.
    pub(crate) stall: Tunable,
    /// For a client's `add`, after which a device's registration goes on without it.
    pub(crate) add: Tunable,
    /// For a device to flush a QP, which is then destroyed to the same effect.
    pub(crate) flush: Tunable,
    /// For `rdma_cm` to resolve an address, and again for the route.
    pub(crate) resolve: Tunable,
    /// For any event from `rdma_cm`, which reports its own time-outs well before this.
    pub(crate) cm_event: Tunable,
    /// How long an RMPP transfer may stall, and how long a complete one still answers repeated
    /// segments. `ib_mad` as a sender repeats after 2 s.
    pub(crate) reassembly: Tunable,
    /// How long a forced teardown lets transfers go on before it stops their queues.
    pub(crate) grace: Tunable,
    /// For a chain of registrations to find room in the send queue, and again to complete.
    pub(crate) registration: Tunable,
    /// Until a fast-registration pool frees MRs that nobody has used. Read when a pool is made.
    pub(crate) idle: Tunable,
    /// Until an agent stops sending an RMPP response again that is not acknowledged.
    pub(crate) response: Tunable,
    /// Until a loopback QP resends. It loses nothing, and a read that is resent only because the
    /// machine is slow can arrive after its key is gone, which fails the QP.
    pub(crate) ack: Tunable,
}

#[export_name = "ibal_timeouts"]
pub(crate) static TIMEOUTS: Timeouts = Timeouts {
    stuck: Tunable::from_msecs(10_000),
    stall: Tunable::from_msecs(20),
    add: Tunable::from_msecs(1_000),
    flush: Tunable::from_msecs(2_000),
    resolve: Tunable::from_msecs(5_000),
    cm_event: Tunable::from_msecs(120_000),
    reassembly: Tunable::from_msecs(5_000),
    grace: Tunable::from_msecs(1_000),
    registration: Tunable::from_msecs(10_000),
    idle: Tunable::from_msecs(10_000),
    response: Tunable::from_msecs(4_000),
    ack: Tunable::from_msecs(4_295),
};
