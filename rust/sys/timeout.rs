// SPDX-License-Identifier: GPL-2.0

//! ibal's internal time-outs, in [`TIMEOUTS`].
//!
//! They are variables so that a test can make one expire, or not, whatever the machine's load.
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
    /// Until a teardown logs the objects that block it.
    pub(crate) stuck: Tunable,
    /// Until a teardown that makes no progress continues in parallel on other threads.
    pub(crate) stall: Tunable,
    /// For a client's `add`, after which the device's registration stops waiting for it.
    pub(crate) add: Tunable,
    /// For a device to flush a QP, after which the QP is destroyed instead.
    pub(crate) flush: Tunable,
    /// For `rdma_cm` to resolve an address, and again for the route.
    pub(crate) resolve: Tunable,
    /// For any event from `rdma_cm`, which reports its own time-outs well before this.
    pub(crate) cm_event: Tunable,
    /// How long an RMPP transfer may stall, and how long a complete one still answers repeated
    /// segments. `ib_mad` as a sender repeats after 2 s.
    pub(crate) reassembly: Tunable,
    /// How long a forced teardown waits for transfers before it stops their queues.
    pub(crate) grace: Tunable,
    /// For a chain of registrations to get send-queue slots, and again to complete.
    pub(crate) registration: Tunable,
    /// Until a fast-registration pool frees unused MRs. Read when a pool is created.
    pub(crate) idle: Tunable,
    /// Until an agent stops resending an unacknowledged RMPP response.
    pub(crate) response: Tunable,
    /// The ACK time-out of a loopback QP, and of a connection from an address to itself. It is long
    /// because loopback loses no packets, and a read that is retransmitted on a slow machine can
    /// arrive after its key is gone, failing the QP.
    ack: Tunable,
    /// For the peer to confirm an accepted connection, after which the accept returns anyway.
    pub(crate) establish: Tunable,
}

impl Timeouts {
    /// `ack` in the encoding of `ib_qp_attr::timeout`: 4.096 us * 2^n.
    pub(crate) fn loopback_ack(&self) -> u8 {
        let units = u64::from(self.ack.msecs()) * 1_000_000 / 4096;
        units.clamp(2, 1 << 31).ilog2() as u8
    }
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
    establish: Tunable::from_msecs(500),
};
