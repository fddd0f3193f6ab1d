// SPDX-License-Identifier: GPL-2.0

//! `ib_mad`'s send buffers, from their creation to the send handler.

use super::{Frame, Route};
use crate::{bindings, verbs::IbPtr};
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
const BASE_VERSION: u8 = 1;

/// `ib_mad` takes its time-outs as an `int`.
fn clamp_timeout(msecs: u32) -> u32 {
    msecs.min(c_int::MAX as u32)
}

/// A send buffer. While it is posted, its first context word owns a reference.
pub(super) struct Packet {
    buffer: IbPtr<bindings::ib_mad_send_buf>,
    route: Arc<Route>,
    /// `None` for a frame from [`Route::notify`].
    cookie: Option<u64>,
    /// Zero, unless it has completed with an error.
    errno: Atomic<c_int>,
}

impl Packet {
    /// With a `timeout_msecs` above zero, `ib_mad` keeps the packet for that long to match a
    /// response.
    pub(super) fn new(
        route: &Arc<Route>,
        frame: &Frame,
        cookie: Option<u64>,
        timeout_msecs: u32,
    ) -> Result<Arc<Self>> {
        let packet = Self {
            buffer: IbPtr::new(),
            route: route.clone(),
            cookie,
            errno: Atomic::new(0),
        };
        let packet = Arc::new(packet, GFP_KERNEL)?;
        // SAFETY: The agent is registered while a route exists.
        packet.buffer.set(unsafe {
            bindings::ib_create_send_mad(
                route.wire.agent.get(),
                route.peer.queue,
                route.peer.pkey_index,
                0,
                HEADER_BYTES,
                size_of::<Frame>() as c_int - HEADER_BYTES,
                bindings::GFP_KERNEL,
                BASE_VERSION,
            )
        })?;
        let buffer = packet.buffer.get();
        // SAFETY: The buffer is new, and has room for a frame.
        unsafe {
            (*buffer).mad.cast::<Frame>().write(*frame);
            (*buffer).timeout_ms = clamp_timeout(timeout_msecs) as c_int;
        }
        Ok(packet)
    }

    pub(super) fn route(&self) -> &Arc<Route> {
        &self.route
    }

    /// Hands the packet to `ib_mad`. Called once; unless it fails, [`Packet::complete`] follows.
    pub(super) fn post(self: &Arc<Self>) -> Result {
        let ah = self.route.ah.made().ok_or(EHOSTUNREACH)?;
        let (buffer, context) = (self.buffer.get(), Arc::into_raw(self.clone()));
        // SAFETY: The buffer is not posted yet. `context` keeps it and the address handle until the
        // send handler.
        let posted = to_result(unsafe {
            (*buffer).ah = ah;
            (*buffer).context[0] = context.cast_mut().cast();
            bindings::ib_post_send_mad(buffer, null_mut())
        });
        // SAFETY: After a failure no handler runs, so the reference is still ours.
        posted.inspect_err(|_| drop(unsafe { Arc::from_raw(context) }))
    }

    pub(super) fn complete(&self, status: Result) {
        let wire = &self.route.wire;
        if let Err(error) = status {
            self.errno.store(error.to_errno(), Relaxed);
        }
        match self.cookie {
            Some(cookie) => wire.sink.sent(cookie, status),
            None => _ = wire.notices.fetch_sub(1, Relaxed),
        }
    }
}

impl Drop for Packet {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.made() {
            // SAFETY: The buffer is ours, and is not posted.
            unsafe { bindings::ib_free_send_mad(buffer) };
        }
    }
}

/// A posted frame that lets one response through, until it times out or this is dropped.
pub(crate) struct Listening(pub(super) Arc<Packet>);

impl Listening {
    /// Why `ib_mad` has given the frame up, if it has.
    pub(crate) fn error(&self) -> Option<Error> {
        to_result(self.0.errno.load(Relaxed)).err()
    }

    /// Restarts the time-out with `msecs`, or cancels the frame with 0.
    ///
    /// Fails if `ib_mad` has finished with the frame, though the sink may not have heard of it yet.
    pub(crate) fn set_timeout(&self, msecs: u32) -> Result {
        // SAFETY: The buffer and its agent are valid. One that has completed is left alone.
        to_result(unsafe { bindings::ib_modify_mad(self.0.buffer.get(), clamp_timeout(msecs)) })
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = self.set_timeout(0);
    }
}

/// # Safety
///
/// `buffer` is null, or is that of a packet whose send handler has not run.
pub(super) unsafe fn cookie_of(buffer: *mut bindings::ib_mad_send_buf) -> Option<u64> {
    if buffer.is_null() {
        return None;
    }
    // SAFETY: The context word still owns its reference.
    unsafe { (*(*buffer).context[0].cast::<Packet>()).cookie }
}

/// # Safety
///
/// `ib_mad` calls this as the send handler of a [`Wire`](super::Wire).
pub(super) unsafe extern "C" fn sent(
    _agent: *mut bindings::ib_mad_agent,
    wc: *mut bindings::ib_mad_send_wc,
) {
    // SAFETY: `wc` is valid, and the handler runs once for each posted packet.
    let (status, packet) = unsafe {
        let context = (*(*wc).send_buf).context[0];
        ((*wc).status, Arc::<Packet>::from_raw(context.cast()))
    };
    packet.complete(match status {
        bindings::IB_WC_SUCCESS => Ok(()),
        bindings::IB_WC_RESP_TIMEOUT_ERR => Err(ETIMEDOUT),
        _ => Err(EIO),
    });
}
