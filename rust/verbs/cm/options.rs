// SPDX-License-Identifier: GPL-2.0

//! The settings of a connection, in the units of `rdma_cm`, and their defaults.

use core::net::SocketAddr;

/// What a [`CmBuilder`](crate::CmBuilder) has checked and encoded. Its methods describe the fields.
#[derive(Clone, Copy)]
pub(crate) struct CmOptions {
    pub(crate) source: Option<SocketAddr>,
    pub(crate) tos: Option<u8>,
    pub(crate) resolve_msecs: Option<u32>,
    pub(crate) connect_msecs: Option<u32>,
    /// 4.096 us * 2^n.
    pub(crate) ack_timeout: Option<u8>,
    pub(crate) retries: u8,
    /// An `enum ib_rnr_timeout`.
    pub(crate) rnr_timer: u8,
    pub(crate) rnr_retries: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) responder_resources: u8,
    pub(crate) backlog: u16,
}

impl CmOptions {
    pub(crate) const DEFAULT: Self = Self {
        source: None,
        tos: None,
        resolve_msecs: None,
        connect_msecs: None,
        ack_timeout: None,
        // One below the maximum: rxe treats 7 as infinite, and would never report a dead peer.
        retries: 6,
        // 0.64 ms. The CM's own default is the longest there is, 655 ms.
        rnr_timer: 12,
        // Infinite: a peer that has no receive posted is still alive.
        rnr_retries: 7,
        initiator_depth: u8::MAX,
        responder_resources: u8::MAX,
        backlog: 128,
    };
}
