// SPDX-License-Identifier: GPL-2.0

//! `ib_mad`'s send buffers, from their creation to the send handler.

use super::MadAh;
use crate::{
    bindings,
    verbs::{
        mad::{MadBytes, BASE_VERSION, MAD_BYTES},
        IbPtr,
    },
};
use core::ptr::null_mut;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

const HEADER_BYTES: c_int = 24;

/// `ib_mad` takes its timeouts as an `int`.
fn clamp_timeout(msecs: u32) -> u32 {
    msecs.min(c_int::MAX as u32)
}

/// A `struct ib_mad_send_buf` with one MAD.
///
/// # Invariants
///
/// From a successful post until the send handler, `raw.context[0]` owns an `Arc` of this.
pub(super) struct MadSendBuf {
    raw: IbPtr<bindings::ib_mad_send_buf>,
    pub(super) ah: Arc<MadAh>,
    /// `None` for a MAD from [`MadAh::post_untracked`].
    send_id: Option<u64>,
    /// Zero, unless the send has completed with an error.
    errno: Atomic<c_int>,
}

impl MadSendBuf {
    /// With a `timeout_msecs` above zero, `ib_mad` keeps the buffer that long to match a response.
    pub(super) fn new(
        ah: &Arc<MadAh>,
        mad: &MadBytes,
        send_id: Option<u64>,
        timeout_msecs: u32,
    ) -> Result<Arc<Self>> {
        let buf = Self {
            raw: IbPtr::new(),
            ah: ah.clone(),
            send_id,
            errno: Atomic::new(0),
        };
        let buf = Arc::new(buf, GFP_KERNEL)?;
        // SAFETY: `ah` holds an active reference, which keeps the agent registered.
        buf.raw.set(unsafe {
            bindings::ib_create_send_mad(
                ah.agent.raw.get(),
                ah.peer.queue,
                ah.peer.pkey_index,
                0,
                HEADER_BYTES,
                MAD_BYTES as c_int - HEADER_BYTES,
                bindings::GFP_KERNEL,
                BASE_VERSION,
            )
        })?;
        let raw = buf.raw.get();
        // SAFETY: `raw` was just created with room for `MAD_BYTES`, and nothing else has it yet.
        unsafe {
            (*raw).mad.cast::<MadBytes>().write(*mad);
            (*raw).timeout_ms = clamp_timeout(timeout_msecs) as c_int;
        }
        Ok(buf)
    }

    /// Posts the buffer. Call it once; on success, the send handler runs [`MadSendBuf::complete`].
    pub(super) fn post(self: &Arc<Self>) -> Result {
        let ah = self.ah.raw.try_get().ok_or(EHOSTUNREACH)?;
        let raw = self.raw.get();
        let context = Arc::into_raw(self.clone());
        // SAFETY: `raw` is not posted yet, so we may write to it. `context` keeps it and `ah` alive
        // until the send handler.
        let posted = to_result(unsafe {
            (*raw).ah = ah;
            (*raw).context[0] = context.cast_mut().cast();
            bindings::ib_post_send_mad(raw, null_mut())
        });
        // SAFETY: After a failed post no handler runs, so the reference in `context` is still ours.
        posted.inspect_err(|_| drop(unsafe { Arc::from_raw(context) }))
    }

    pub(super) fn complete(&self, status: Result) {
        let agent = &self.ah.agent;
        if let Err(error) = status {
            self.errno.store(error.to_errno(), Relaxed);
        }
        match self.send_id {
            Some(send_id) => agent.handlers.send_done(send_id, status),
            None => _ = agent.untracked.fetch_sub(1, Relaxed),
        }
    }
}

impl Drop for MadSendBuf {
    fn drop(&mut self) {
        if let Some(raw) = self.raw.try_get() {
            // SAFETY: We created `raw`. A posted buffer holds a reference, so it is not posted.
            unsafe { bindings::ib_free_send_mad(raw) };
        }
    }
}

/// A posted MAD for which `ib_mad` accepts one response, until it times out or this is dropped.
pub(crate) struct PendingRequest(pub(super) Arc<MadSendBuf>);

impl PendingRequest {
    /// Returns the error with which `ib_mad` has completed the request, if any.
    pub(crate) fn error(&self) -> Option<Error> {
        to_result(self.0.errno.load(Relaxed)).err()
    }

    /// Restarts the timeout with `msecs`, or cancels the request with 0.
    ///
    /// Fails if `ib_mad` has finished with the request, even if the send handler has not run yet.
    pub(crate) fn set_timeout(&self, msecs: u32) -> Result {
        // SAFETY: `self.0` keeps the buffer allocated and its agent registered. `ib_modify_mad`
        // does not change a buffer that has completed.
        to_result(unsafe { bindings::ib_modify_mad(self.0.raw.get(), clamp_timeout(msecs)) })
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        let _ = self.set_timeout(0);
    }
}

/// Returns the ID that `raw` was posted with.
///
/// # Safety
///
/// `raw` must be null, or the buffer of a posted [`MadSendBuf`] whose send handler has not run.
pub(crate) unsafe fn send_id_of(raw: *mut bindings::ib_mad_send_buf) -> Option<u64> {
    if raw.is_null() {
        return None;
    }
    // SAFETY: Until the send handler, `context[0]` owns a reference to the `MadSendBuf`.
    unsafe { (*(*raw).context[0].cast::<MadSendBuf>()).send_id }
}

/// # Safety
///
/// Only `ib_mad` may call this, once for each [`MadSendBuf`] that was posted.
pub(crate) unsafe extern "C" fn send_handler(
    _agent: *mut bindings::ib_mad_agent,
    wc: *mut bindings::ib_mad_send_wc,
) {
    // SAFETY: `wc` and its buffer are valid during the call. `post` left a reference in
    // `context[0]`, and this is the only call that takes it.
    let (status, buf) = unsafe {
        let context = (*(*wc).send_buf).context[0];
        ((*wc).status, Arc::<MadSendBuf>::from_raw(context.cast()))
    };
    buf.complete(match status {
        bindings::IB_WC_SUCCESS => Ok(()),
        bindings::IB_WC_RESP_TIMEOUT_ERR => Err(ETIMEDOUT),
        _ => Err(EIO),
    });
}
