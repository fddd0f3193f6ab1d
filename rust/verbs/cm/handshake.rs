// SPDX-License-Identifier: GPL-2.0

//! Connecting, accepting and rejecting.
//!
//! Each call checks its arguments first, since `rdma_cm` answers a bad accept by rejecting. It then
//! changes the phase under the ID's handler lock, so the peer's answer finds the new phase.

use super::{context::Phase, CmIdInner};
use crate::{
    bindings,
    sys::{log_err, Timeout, TIMEOUTS},
    verbs::end_reason::EndReason,
};
use core::ptr::null;
use kernel::{error::to_result, prelude::*, sync::atomic::Relaxed};

/// `data` as `rdma_cm` takes it. Fails with `EMSGSIZE` if it is longer than `limit`.
fn private_data(data: &[u8], limit: usize) -> Result<(*const c_void, u8)> {
    let len = data.len();
    match u8::try_from(len) {
        Ok(0) => Ok((null(), 0)),
        Ok(short) if len <= limit => Ok((data.as_ptr().cast(), short)),
        _ => Err(log_err!(
            EMSGSIZE,
            "this private data has at most {limit} bytes, not {len}"
        )),
    }
}

impl CmIdInner {
    /// The parameters for a connect or an accept. The result points into `data`.
    fn conn_param(&self, data: &[u8], limit: usize) -> Result<bindings::rdma_conn_param> {
        let (private_data, private_data_len) = private_data(data, limit)?;
        let (ours, limits) = (&self.options, &self.device.adapter.limits);
        let peer = self.context().peer();
        let resources = ours.responder_resources.min(limits.max_responder_resources);
        let depth = ours.initiator_depth.min(limits.max_initiator_depth);
        Ok(bindings::rdma_conn_param {
            private_data,
            private_data_len,
            responder_resources: resources.min(peer.responder_resources),
            initiator_depth: depth.min(peer.initiator_depth),
            retry_count: ours.retries,
            rnr_retry_count: ours.rnr_retries,
            ..pin_init::zeroed()
        })
    }

    /// Accepts the request, and waits briefly for the connection to be established.
    ///
    /// The caller holds an active reference on the ID's queue, whose teardown therefore has to end
    /// the wait with [`CmIdInner::abort_connect`].
    pub(in crate::verbs) fn accept(&self, data: &[u8]) -> Result {
        let mut conn_param = self.conn_param(data, self.device.adapter.limits.max_accept_data)?;
        let (context, _guard) = (self.context(), self.node.enter()?);
        let lock = self.id.lock_handler();
        context.advance(Phase::Requested, Phase::Connecting)?;
        // SAFETY: The ID is valid while the active reference is held, its handler is locked, and
        // `data` outlives the call.
        to_result(unsafe { bindings::rdma_accept(self.id.as_raw(), &mut conn_param) })
            .inspect_err(|error| context.fail(*error, reason_of(*error)))?;
        drop(lock);

        // The peer drops what arrives before it has handled the reply, and that costs an ACK
        // time-out. The wait is about as long, so a dead peer holds a listener up no longer.
        let mut timeout = Timeout::new(Some(TIMEOUTS.establish.msecs()));
        let _ = context.established.wait_killable(&mut timeout);
        match context.phase() {
            Phase::Established => Ok(()),
            _ => context.check(),
        }
    }

    /// Connects, and waits until the connection is established.
    ///
    /// The caller holds an active reference on the ID's queue, whose teardown therefore has to end
    /// the wait with [`CmIdInner::abort_connect`].
    pub(in crate::verbs) fn connect(&self, data: &[u8]) -> Result {
        let mut conn_param = self.conn_param(data, self.device.adapter.limits.max_connect_data)?;
        let (context, _guard) = (self.context(), self.node.enter()?);
        let lock = self.id.lock_handler();
        context.advance(Phase::Idle, Phase::Connecting)?;
        // SAFETY: The ID is valid while the active reference is held, its handler is locked, and
        // `data` outlives the call.
        to_result(unsafe { bindings::rdma_connect_locked(self.id.as_raw(), &mut conn_param) })
            .inspect_err(|error| context.fail(*error, reason_of(*error)))?;
        drop(lock);
        let msecs = self
            .options
            .connect_msecs
            .unwrap_or(TIMEOUTS.cm_event.msecs());
        context.wait(&context.established, msecs)
    }

    pub(super) fn reject(&self, data: &[u8]) -> Result {
        let (data, len) = private_data(data, self.device.adapter.limits.max_reject_data)?;
        let (context, _guard) = (self.context(), self.node.enter()?);
        let _lock = self.id.lock_handler();
        context.advance(Phase::Requested, Phase::Requested)?;
        context.fail(ECONNREFUSED, EndReason::Rejected);
        let reason = bindings::IB_CM_REJ_CONSUMER_DEFINED as u8;
        // SAFETY: The ID is valid while the active reference is held, and `data` has `len` bytes.
        to_result(unsafe { bindings::rdma_reject(self.id.as_raw(), data, len, reason) })
    }

    /// Wakes whoever waits in a connect or an accept. Any context.
    pub(in crate::verbs) fn abort_connect(&self) {
        if self.committed.load(Relaxed) {
            self.context().abort(ENODEV, None);
        }
    }
}

/// Why a queue ends whose connect or accept has failed at once. iWARP's does so with TCP's errors.
fn reason_of(error: Error) -> EndReason {
    if error == ECONNREFUSED {
        EndReason::Rejected
    } else if error == ECONNRESET {
        EndReason::Disconnected
    } else if [EHOSTUNREACH, ENETUNREACH, ETIMEDOUT].contains(&error) {
        EndReason::Unreachable
    } else {
        EndReason::Fatal
    }
}
