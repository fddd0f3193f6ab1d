// SPDX-License-Identifier: GPL-2.0

//! What a QP needs before it can be drained.

use crate::{
    bindings,
    sys::{log_err, TIMEOUTS},
    verbs::DriverQuirks,
};
use kernel::{
    error::to_result,
    prelude::*,
    time::{delay::fsleep, Delta, Instant, Monotonic},
};

/// Fails unless `ib_drain_qp` works on `qp`: it posts an RDMA write in the error state, and has the
/// core poll for it. `what` names the QP in the log.
///
/// # Safety
///
/// `qp` is valid.
pub(crate) unsafe fn check_can_drain(qp: *mut bindings::ib_qp, what: &str) -> Result {
    // SAFETY: `qp` is valid.
    let (kind, cqs) = unsafe { ((*qp).qp_type, [(*qp).send_cq, (*qp).recv_cq]) };
    // SAFETY: The CQs of a valid QP are valid. Only `ib_alloc_cq` sets `wc`, which never changes.
    let polled_by_core = |cq: *mut bindings::ib_cq| !cq.is_null() && !unsafe { (*cq).wc }.is_null();
    if kind != bindings::IB_QPT_RC || !cqs.into_iter().all(polled_by_core) {
        return Err(log_err!(
            EINVAL,
            "{} must be RC, on CQs from ib_alloc_cq",
            what
        ));
    }
    // SAFETY: `qp` is valid.
    if !unsafe { DriverQuirks::of_qp(qp) }.drains_qps {
        return Err(log_err!(EOPNOTSUPP, "the driver cannot drain {}", what));
    }
    Ok(())
}

/// Moves `qp` to the error state. Sleeps, if need be until the driver allows that.
///
/// # Safety
///
/// `qp` is valid.
pub(super) unsafe fn move_to_error(qp: *mut bindings::ib_qp) -> Result {
    // SAFETY: `qp` is valid.
    let may_delay = unsafe { DriverQuirks::of_qp(qp) }.delays_error_state;
    let start = Instant::<Monotonic>::now();
    loop {
        let mut attr: bindings::ib_qp_attr = pin_init::zeroed();
        attr.qp_state = bindings::IB_QPS_ERR;
        let mask = bindings::IB_QP_STATE as c_int;
        // SAFETY: `qp` is valid.
        let result = to_result(unsafe { bindings::ib_modify_qp(qp, &mut attr, mask) });
        let is_late = start.elapsed().as_millis() > TIMEOUTS.flush.msecs().into();
        if result != Err(EINVAL) || !may_delay || is_late {
            return result;
        }
        fsleep(Delta::from_millis(10));
    }
}

/// Returns `qp`, for the core to drain. That would give up at a refusal of the error state. Sleeps.
///
/// # Safety
///
/// `qp` is valid.
pub(crate) unsafe fn prepare_drain(qp: *mut bindings::ib_qp) -> *mut bindings::ib_qp {
    // SAFETY: `qp` is valid.
    if unsafe { DriverQuirks::of_qp(qp) }.delays_error_state {
        // SAFETY: `qp` is valid. The core tries again, and warns of a failure.
        let _ = unsafe { move_to_error(qp) };
    }
    qp
}
