// SPDX-License-Identifier: GPL-2.0

//! The calls of `ibal_test_events.c`. Events go by the names of their enumerators.

use crate::rig::*;
use kernel::{error::to_result, str::CString};

/// `struct ibal_test_qp`: what `ib_query_qp` reports, in its encodings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct QpAttr {
    pub(crate) ready_to_send: bool,
    pub(crate) traffic_class: u8,
    pub(crate) ack_timeout: u8,
    pub(crate) retries: u8,
    pub(crate) rnr_timer: u8,
    pub(crate) rnr_retries: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) responder_resources: u8,
}

extern "C" {
    fn ibal_test_cm_event(device: *const c_char, qpn: u32, name: *const c_char) -> c_int;
    fn ibal_test_hold_cm_events(device: *const c_char, qpn: u32, hold: bool) -> c_int;
    fn ibal_test_mute_qp(device: *const c_char, qpn: u32) -> c_int;
    fn ibal_test_fail_srq_post(device: *const c_char) -> c_int;
    fn ibal_test_qp_event(device: *const c_char, qpn: u32, name: *const c_char) -> c_int;
    fn ibal_test_port_event(device: *const c_char, name: *const c_char) -> c_int;
    fn ibal_test_query_qp(device: *const c_char, qpn: u32, out: *mut QpAttr) -> c_int;
    fn ibal_test_cm_ids(device: *const c_char) -> c_int;
    fn ibal_test_dropped_requests() -> c_int;
}

fn name_of(device: &Device) -> Result<CString> {
    CString::try_from_fmt(fmt!("{}", device))
}

pub(crate) fn cm_event(device: &Device, queue: &Queue, event: &CStr) -> Result {
    let (device, qpn) = (name_of(device)?, queue.number());
    // SAFETY: Both are C strings.
    to_result(unsafe { ibal_test_cm_event(device.as_char_ptr(), qpn, event.as_char_ptr()) })
}

pub(crate) fn hold_cm_events(device: &Device, queue: &Queue, hold: bool) -> Result {
    let (device, qpn) = (name_of(device)?, queue.number());
    // SAFETY: `device` is a C string.
    to_result(unsafe { ibal_test_hold_cm_events(device.as_char_ptr(), qpn, hold) })
}

pub(crate) fn mute_qp(device: &Device, queue: &Queue) -> Result {
    let (device, qpn) = (name_of(device)?, queue.number());
    // SAFETY: `device` is a C string.
    to_result(unsafe { ibal_test_mute_qp(device.as_char_ptr(), qpn) })
}

pub(crate) fn fail_srq_post(device: &Device) -> Result {
    let device = name_of(device)?;
    // SAFETY: `device` is a C string.
    to_result(unsafe { ibal_test_fail_srq_post(device.as_char_ptr()) })
}

pub(crate) fn qp_event(device: &Device, queue: &Queue, event: &CStr) -> Result {
    let (device, qpn) = (name_of(device)?, queue.number());
    // SAFETY: Both are C strings.
    to_result(unsafe { ibal_test_qp_event(device.as_char_ptr(), qpn, event.as_char_ptr()) })
}

pub(crate) fn port_event(device: &Device, event: &CStr) -> Result {
    let device = name_of(device)?;
    // SAFETY: Both are C strings.
    to_result(unsafe { ibal_test_port_event(device.as_char_ptr(), event.as_char_ptr()) })
}

pub(crate) fn query_qp(device: &Device, qpn: u32) -> Result<QpAttr> {
    let (device, mut attr) = (name_of(device)?, QpAttr::default());
    // SAFETY: `device` is a C string, and `attr` is valid for writes.
    to_result(unsafe { ibal_test_query_qp(device.as_char_ptr(), qpn, &mut attr) })?;
    Ok(attr)
}

pub(crate) fn cm_ids(device: &Device) -> Result<u32> {
    let device = name_of(device)?;
    // SAFETY: `device` is a C string.
    Ok(unsafe { ibal_test_cm_ids(device.as_char_ptr()) }.try_into()?)
}

pub(crate) fn dropped_requests() -> c_int {
    // SAFETY: It only reads a counter.
    unsafe { ibal_test_dropped_requests() }
}
