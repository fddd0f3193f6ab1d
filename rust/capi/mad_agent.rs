// SPDX-License-Identifier: GPL-2.0

//! The C API of agents on QP1: `rdma/ibal_mad_agent.h`.
//!
//! Each C callback is wrapped in a closure, which gives it the elements that it is to own.

use super::{
    borrow, check_prototypes, errno, export, is_pointer,
    mad::{give_mad, send_mad, take_mad, MadContext},
};
use crate::{
    bindings::{self, ibal_mad, ibal_mad_agent, ibal_mad_peer, ibal_mad_send_attr},
    mad::{
        agent::{AgentAttr, AgentInner, RequestHandler, Retry, SendKind, SendResult},
        element::Mad,
        key::PoolKeyInner,
    },
    verbs::{DeviceInner, MadPeer, MgmtClass, Path},
};
use core::{net::Ipv6Addr, ptr::null_mut};
use kernel::{prelude::*, time::Delta};

check_prototypes!(
    ibal_mad_agent_create,
    ibal_mad_agent_send,
    ibal_mad_agent_request,
    ibal_mad_agent_cancel,
    ibal_mad_agent_delay,
);

pub(super) fn peer_to_c(peer: &MadPeer) -> ibal_mad_peer {
    ibal_mad_peer {
        gid: peer.path.gid.unwrap_or(Ipv6Addr::UNSPECIFIED).octets(),
        lid: peer.path.lid,
        qpn: peer.queue,
        pkey_index: peer.pkey_index,
        source_gid_index: peer.path.source_gid_index,
        service_level: peer.path.service_level,
        path_bits: peer.path_bits,
        traffic_class: peer.path.traffic_class,
        rate: peer.path.rate,
        follows_sm: peer.follows_sm,
        flow_label: peer.path.flow_label,
    }
}

fn peer_from_c(peer: &ibal_mad_peer, port: u32) -> MadPeer {
    MadPeer {
        path: Path {
            port,
            source_gid_index: peer.source_gid_index,
            gid: Some(Ipv6Addr::from(peer.gid)).filter(|gid| !gid.is_unspecified()),
            lid: peer.lid,
            service_level: peer.service_level,
            traffic_class: peer.traffic_class,
            flow_label: peer.flow_label,
            rate: peer.rate,
        },
        queue: peer.qpn.max(1),
        pkey_index: peer.pkey_index,
        path_bits: peer.path_bits,
        follows_sm: peer.follows_sm,
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_agent_create(
    device: *mut bindings::ibal_device,
    key: *mut bindings::ibal_pool_key,
    attr: *const bindings::ibal_mad_agent_attr,
) -> *mut ibal_mad_agent {
    export(|| {
        // SAFETY: The caller holds the handle during the call.
        let device = unsafe { borrow::<DeviceInner, _>(device) }?;
        // SAFETY: The caller holds the handle during the call, and `attr` is null or valid.
        let (key, attr) = unsafe { (borrow::<PoolKeyInner, _>(key)?, attr.as_ref()) };
        let attr = attr.ok_or(EINVAL)?;
        let agent_attr = AgentAttr {
            port: attr.port,
            class: MgmtClass {
                number: attr.mgmt_class,
                version: attr.class_version,
                oui: attr.oui,
                methods: (u128::from(attr.methods[1]) << 64) | u128::from(attr.methods[0]),
            },
            pkey: attr.pkey,
            max_sends: attr.max_sends as usize,
            max_transfers: attr.max_transfers as usize,
            max_size: attr.max_size as usize,
        };
        let mut handler: Option<RequestHandler> = None;
        if let Some(receive) = attr.receive {
            let context = MadContext(attr.context);
            let call = move |request: Mad, from: &MadPeer| {
                // SAFETY: The ULP keeps `receive` callable with `context` until the agent has
                // stopped, and `stop` drops this closure.
                let response =
                    unsafe { receive(context.get(), give_mad(request), &peer_to_c(from)) };
                // SAFETY: The callback gives up the element that it returns.
                is_pointer(response).then(|| unsafe { take_mad(response) }.ok())?
            };
            handler = Some(KBox::new(call, GFP_KERNEL)?);
        }
        AgentInner::create(&device, key.arc(), agent_attr, handler)
    })
}

/// # Safety
///
/// `agent` must be a handle, `mad` an element that is given up on success, and `attr` null or
/// valid. `attr.done` must stay callable with `attr.context` until it has been called.
unsafe fn send(
    agent: *mut ibal_mad_agent,
    mad: *mut ibal_mad,
    attr: *const ibal_mad_send_attr,
    kind: SendKind,
) -> i64 {
    let start = || -> Result<u64> {
        // SAFETY: The caller holds the handle during the call, and `attr` is null or valid.
        let (agent, attr) = unsafe { (borrow::<AgentInner, _>(agent)?, attr.as_ref()) };
        let attr = attr.ok_or(EINVAL)?;
        let to = peer_from_c(&attr.to, agent.attr.port);
        let retry = Retry::new(Delta::from_millis(attr.timeout_ms.into()), attr.retries);
        let (done, context) = (attr.done, MadContext(attr.context));
        let done = move |result: SendResult, mad: Mad| {
            let Some(done) = done else { return };
            let status = mad.info().status;
            let response = result.ok().flatten().map_or(null_mut(), give_mad);
            // SAFETY: The ULP keeps `done` callable with `context` until this one call.
            unsafe { done(context.get(), status, give_mad(mad), response) };
        };
        // SAFETY: The caller passes an element that nothing else uses, and gives it up on success.
        unsafe { send_mad(mad, |mad| agent.send(mad, &to, retry, kind, done)) }
    };
    start().map_or_else(|error| error.to_errno().into(), |id| id as i64)
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_agent_send(
    agent: *mut ibal_mad_agent,
    mad: *mut ibal_mad,
    attr: *const ibal_mad_send_attr,
) -> i64 {
    // SAFETY: The caller holds `agent`, gives up `mad` on success, and passes null or valid
    // attributes, whose callback stays callable.
    unsafe { send(agent, mad, attr, SendKind::Send) }
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_agent_request(
    agent: *mut ibal_mad_agent,
    mad: *mut ibal_mad,
    attr: *const ibal_mad_send_attr,
) -> i64 {
    // SAFETY: The caller holds `agent`, gives up `mad` on success, and passes null or valid
    // attributes, whose callback stays callable.
    unsafe { send(agent, mad, attr, SendKind::Request) }
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_agent_cancel(agent: *mut ibal_mad_agent, id: i64) -> c_int {
    // SAFETY: The caller holds the handle during the call.
    errno(|| unsafe { borrow::<AgentInner, _>(agent) }?.cancel(id as u64))
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_agent_delay(
    agent: *mut ibal_mad_agent,
    id: i64,
    extra_ms: u32,
) -> c_int {
    // SAFETY: The caller holds the handle during the call.
    errno(|| unsafe { borrow::<AgentInner, _>(agent) }?.delay(id as u64, extra_ms))
}
