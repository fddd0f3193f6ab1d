// SPDX-License-Identifier: GPL-2.0

//! Agents on QP1.

use super::{
    borrow, check_prototypes, errno, export, is_pointer,
    mad::{give, take, take_to_send},
};
use crate::{
    bindings::{self, ibal_mad, ibal_mad_agent, ibal_mad_peer, ibal_mad_send_attr},
    mad::{
        agent::{AgentInner, Handler, Outcome, Purpose, Retry, Settings},
        element::Mad,
        key::PoolKeyInner,
    },
    verbs::{
        address::Path,
        device::DeviceInner,
        mad::{Class, MadPeer},
    },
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

/// The word that a C callback is given.
struct Context(*mut c_void);

// SAFETY: It is only passed to callbacks, which the header lets any thread call.
unsafe impl Send for Context {}

impl Context {
    fn get(&self) -> *mut c_void {
        self.0
    }
}

fn peer_to_c(peer: &MadPeer) -> ibal_mad_peer {
    ibal_mad_peer {
        gid: peer.path.gid.unwrap_or(Ipv6Addr::UNSPECIFIED).octets(),
        lid: peer.path.lid,
        qpn: peer.queue,
        pkey_index: peer.pkey_index,
        source_gid_index: peer.path.source_gid_index,
        service_level: peer.path.service_level,
        path_bits: peer.path_bits,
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
        },
        queue: peer.qpn.max(1),
        pkey_index: peer.pkey_index,
        path_bits: peer.path_bits,
    }
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_agent_create(
    device: *mut bindings::ibal_device,
    key: *mut bindings::ibal_pool_key,
    attr: *const bindings::ibal_mad_agent_attr,
) -> *mut ibal_mad_agent {
    export(|| {
        // SAFETY: The caller passes a handle.
        let device = unsafe { borrow::<DeviceInner, _>(device) }?;
        // SAFETY: The caller passes a handle, and null or valid attributes.
        let (key, attr) = unsafe { (borrow::<PoolKeyInner, _>(key)?, attr.as_ref()) };
        let attr = attr.ok_or(EINVAL)?;
        let settings = Settings {
            port: attr.port,
            class: Class {
                number: attr.mgmt_class,
                version: attr.class_version,
                oui: attr.oui,
                methods: (u128::from(attr.methods[1]) << 64) | u128::from(attr.methods[0]),
            },
            max_sends: attr.max_sends as usize,
            max_transfers: attr.max_transfers as usize,
            max_size: attr.max_size as usize,
        };
        let mut handler: Option<Handler> = None;
        if let Some(receive) = attr.receive {
            let context = Context(attr.context);
            let call = move |request: Mad, from: &MadPeer| {
                // SAFETY: The caller allows such calls until the agent has stopped.
                let response = unsafe { receive(context.get(), give(request), &peer_to_c(from)) };
                // SAFETY: The callback gives up the element that it returns.
                is_pointer(response).then(|| unsafe { take(response) }.ok())?
            };
            handler = Some(KBox::new(call, GFP_KERNEL)?);
        }
        AgentInner::create(&device, key.arc(), settings, handler)
    })
}

/// # Safety
///
/// As the header says for `ibal_mad_agent_send`.
unsafe fn send(
    agent: *mut ibal_mad_agent,
    mad: *mut ibal_mad,
    attr: *const ibal_mad_send_attr,
    purpose: Purpose,
) -> i64 {
    let start = || -> Result<u64> {
        // SAFETY: The caller passes a handle, and null or valid attributes.
        let (agent, attr) = unsafe { (borrow::<AgentInner, _>(agent)?, attr.as_ref()) };
        let attr = attr.ok_or(EINVAL)?;
        let to = peer_from_c(&attr.to, agent.port());
        let retry = Retry::new(Delta::from_millis(attr.timeout_ms.into()), attr.retries);
        let (done, context) = (attr.done, Context(attr.context));
        let done = move |outcome: Outcome, mad: Mad| {
            let Some(done) = done else { return };
            let status = mad.info().status;
            let response = outcome.ok().flatten().map_or(null_mut(), give);
            // SAFETY: The caller allows this one call.
            unsafe { done(context.get(), status, give(mad), response) };
        };
        // SAFETY: The caller gives up an element, and gets it back after a refusal.
        let sent = agent.send(unsafe { take_to_send(mad) }?, &to, retry, purpose, done);
        sent.map_err(|refused| {
            give(refused.memory);
            refused.error
        })
    };
    start().map_or_else(|error| error.to_errno().into(), |id| id as i64)
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_agent_send(
    agent: *mut ibal_mad_agent,
    mad: *mut ibal_mad,
    attr: *const ibal_mad_send_attr,
) -> i64 {
    // SAFETY: The contracts are the same.
    unsafe { send(agent, mad, attr, Purpose::Send) }
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_agent_request(
    agent: *mut ibal_mad_agent,
    mad: *mut ibal_mad,
    attr: *const ibal_mad_send_attr,
) -> i64 {
    // SAFETY: The contracts are the same.
    unsafe { send(agent, mad, attr, Purpose::Request) }
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_agent_cancel(agent: *mut ibal_mad_agent, id: i64) -> c_int {
    // SAFETY: The caller passes a handle.
    errno(|| unsafe { borrow::<AgentInner, _>(agent) }?.cancel(id as u64))
}

#[no_mangle]
unsafe extern "C" fn ibal_mad_agent_delay(
    agent: *mut ibal_mad_agent,
    id: i64,
    extra_ms: u32,
) -> c_int {
    // SAFETY: The caller passes a handle.
    errno(|| unsafe { borrow::<AgentInner, _>(agent) }?.delay(id as u64, extra_ms))
}
