// SPDX-License-Identifier: GPL-2.0

//! The sizes that a device allows its QPs, and those that one QP was created with.

use crate::{
    bindings,
    object::Resource,
    sys::log_err,
    verbs::{domain::DomainInner, wr::MAX_SGES},
};
use kernel::prelude::*;

/// The longest message in the InfiniBand specification.
const MAX_MESSAGE: u32 = 1 << 31;

/// A copy of the device attributes that limit a queue.
pub(super) struct QpLimits {
    pub(super) depth: u32,
    pub(super) send_sges: u32,
    pub(super) read_sges: u32,
    pub(super) recv_sges: u32,
    pub(super) srq_sges: u32,
}

impl QpLimits {
    /// Fails with `ENODEV`.
    pub(super) fn of(domain: &DomainInner) -> Result<Self> {
        let _guard = domain.node().enter()?;
        let device = domain.adapter.as_raw();
        // SAFETY: The device is valid while the active reference on the domain is held, and its
        // attributes do not change once it is registered.
        let attrs = unsafe { &(*device).attrs };
        Ok(Self {
            depth: attrs.max_qp_wr,
            send_sges: attrs.max_send_sge.max(1),
            read_sges: attrs.max_sge_rd.max(1),
            recv_sges: attrs.max_recv_sge.max(1),
            srq_sges: attrs.max_srq_sge.max(1),
        })
    }
}

/// Fails with `EINVAL`, and logs `what` it was, unless `value` is from 1 to `limit`.
pub(super) fn check_size(what: &str, value: u32, limit: u32) -> Result {
    if !(1..=limit).contains(&value) {
        return Err(log_err!(EINVAL, "{} is 1 to {limit}, not {value}", what));
    }
    Ok(())
}

/// Like [`check_size`], for the parts of a send or a receive.
pub(super) fn check_sges(what: &str, value: u32, limit: u32) -> Result {
    check_size(what, value, limit.min(MAX_SGES as u32))
}

/// The longest message on `port`, which for a datagram is one packet. Sleeps.
pub(super) fn max_message(domain: &DomainInner, port: u32, datagram: bool) -> Result<u32> {
    let attr = domain.adapter.query_port(port)?;
    Ok(match attr.max_msg_sz {
        // `IB_MTU_256` is 1.
        _ if datagram => 128 << attr.active_mtu.clamp(1, bindings::IB_MTU_4096),
        0 | MAX_MESSAGE.. => MAX_MESSAGE,
        limit => limit,
    })
}

/// What the work requests of one QP may have.
#[derive(Clone, Copy)]
pub(crate) struct QpCaps {
    /// The work requests on the send queue, including those that belong to transfers.
    pub(super) sq_size: u32,
    pub(crate) send_sges: u32,
    pub(crate) read_sges: u32,
    /// 0 with an SRQ.
    pub(crate) recv_sges: u32,
    pub(crate) atomics: bool,
    pub(crate) iwarp: bool,
}
