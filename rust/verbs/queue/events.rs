// SPDX-License-Identifier: GPL-2.0

//! The asynchronous events of a QP that ibal owns.

use super::inner::QueueInner;
use crate::{
    bindings,
    sys::log_err,
    verbs::{end_reason::EndReason, wr_tracker::WrTracker},
};
use kernel::prelude::*;

/// The QP's `event_handler`. Providers call it in any context.
///
/// # Safety
///
/// `event` must be valid, and `context` must be the QP's [`WrTracker`].
pub(super) unsafe extern "C" fn handle_event(event: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: `event` is valid, and the tracker outlives its QP.
    let (kind, tracker) = unsafe { ((*event).event, &*context.cast::<WrTracker>()) };
    match kind {
        bindings::IB_EVENT_QP_FATAL
        | bindings::IB_EVENT_QP_REQ_ERR
        | bindings::IB_EVENT_QP_ACCESS_ERR => {
            if tracker.end(EndReason::Fatal) {
                // SAFETY: The function returns a static string for any event.
                let why = unsafe { CStr::from_char_ptr(bindings::ib_event_msg(kind)) };
                log_err!(EIO, "{} ends: {}", &*tracker.queue, why);
            }
        }
        bindings::IB_EVENT_QP_LAST_WQE_REACHED => tracker.last_wqe.complete_all(),
        // The peer's first message has overtaken the last one of the handshake, which may be lost.
        bindings::IB_EVENT_COMM_EST => {
            let queue = tracker.queue.downcast::<QueueInner>();
            let own = queue.as_ref().and_then(|queue| queue.ibal_qp().ok());
            if let Some(cm) = own.and_then(|own| own.transport.cm_id()) {
                cm.notify_established();
            }
        }
        // ibal neither sets an alternate path nor drains a live send queue.
        _ => {}
    }
}

impl QueueInner {
    /// Ends the queue if its P_Key index, which cannot change in RTS, now means another partition.
    pub(in crate::verbs) fn check_partition(&self) {
        let Ok(own) = self.ibal_qp() else { return };
        let adapter = &self.domain.adapter;
        if own
            .partition
            .is_some_and(|it| adapter.is_partition(it.port, it.index, it.pkey) == Ok(false))
        {
            own.tracker.end(EndReason::AddressChanged);
        }
    }

    /// Ends the queue, unless its QP is a ULP's, because the whole device has failed.
    pub(in crate::verbs) fn device_failed(&self) {
        if let Ok(own) = self.ibal_qp() {
            own.tracker.end(EndReason::Fatal);
        }
    }
}
