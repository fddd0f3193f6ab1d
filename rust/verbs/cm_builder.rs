// SPDX-License-Identifier: GPL-2.0

//! [`CmBuilder`], which checks the options of a connection or a listener, and encodes them.

use super::{
    client::Client,
    cm::{CmId, CmIdInner, CmOptions},
    listener::{Listener, ListenerInner},
    netns::NetNamespace,
};
use crate::sys::{log_err, msecs};
use core::net::SocketAddr;
use kernel::{prelude::*, sync::Arc, time::Delta};

/// The retry counts have three bits.
const MAX_RETRIES: u8 = 7;
const MAX_BACKLOG: u16 = 4096;

/// The smallest local ACK time-out, 4.096 us * 2^n, that is at least `timeout`. 0 is infinite.
fn encode_ack_timeout(timeout: Delta) -> Option<u8> {
    let nanos = Some(timeout.as_nanos()).filter(|&nanos| nanos > 0)?;
    (1..32).find(|exponent| 4096 << exponent >= nanos)
}

/// The smallest `enum ib_rnr_timeout` that is at least `timer`.
fn encode_rnr_timer(timer: Delta) -> Option<u8> {
    let nanos = Some(timer.as_nanos()).filter(|&nanos| nanos > 0)?;
    // From 20 us on, the values double with every second code. The longest wraps round to 0.
    let value = |code: u8| match code {
        1 => 10_000,
        _ if code & 1 == 0 => 10_000 << (code / 2),
        _ => 15_000 << (code / 2),
    };
    let code = (1..=32).find(|&code| value(code) >= nanos)?;
    Some(code % 32)
}

fn encode_timeout(timeout: Delta) -> Option<u32> {
    Some(msecs(timeout)).filter(|&msecs| msecs != 0)
}

/// The options of a connection, or of a listener and all its connections.
///
/// [`resolve`](Self::resolve) and [`listen`](Self::listen) fail with `EINVAL`, and log why, if an
/// option is out of range or is for the other one of them. iWARP leaves retransmission to TCP, and
/// ignores the ACK time-out, the RNR timer and both retry counts.
///
/// # Examples
///
/// Listen on a free port, and connect to it with DSCP 26 and a deadline:
///
/// ```
/// # let (client, domain, ip) = (&rig.client, rig.domain.clone(), rig.own_ip()?);
/// # let (add_connection, deadline) = (callback()?.0, NEVER);
/// let server = CmId::builder(client).backlog(1024).responder_resources(4);
/// let listener = server.listen((ip, 0).into(), move |request| {
///     let queue = Queue::builder(&domain).connected(&request)?;
///     queue.accept(&[]).map(|()| add_connection(queue))
/// })?;
///
/// let id = CmId::builder(client)
///     .tos(26 << 2)
///     .connect_timeout(deadline)
///     .resolve(listener.local_addr())?;
/// let queue = Queue::builder(&Domain::new(&id.device()?)?).connected(&id)?;
/// assert_eq!(queue.connect(&[]), Ok(()));
/// ```
#[must_use]
pub struct CmBuilder<'a> {
    client: &'a Client,
    net: Option<&'a NetNamespace>,
    options: CmOptions,
    /// Why [`CmBuilder::resolve`] fails, and why [`CmBuilder::listen`] does.
    resolve_error: Option<&'static str>,
    listen_error: Option<&'static str>,
}

impl CmId {
    /// Returns a builder, for a connection or a listener with options.
    pub fn builder(client: &Client) -> CmBuilder<'_> {
        CmBuilder {
            client,
            net: None,
            options: CmOptions::DEFAULT,
            resolve_error: None,
            listen_error: None,
        }
    }
}

impl<'a> CmBuilder<'a> {
    fn require(mut self, valid: bool, rule: &'static str) -> Self {
        if !valid {
            (self.resolve_error, self.listen_error) = (Some(rule), Some(rule));
        }
        self
    }

    /// The network namespace of the addresses. The default is the initial one.
    pub fn net(mut self, net: &'a NetNamespace) -> Self {
        self.net = Some(net);
        self
    }

    /// The local address to connect from, whose port may be 0. By default the route decides. Not
    /// for a listener.
    pub fn source(mut self, source: SocketAddr) -> Self {
        self.options.source = Some(source);
        self.listen_error = Some("a listener has no source address");
        self
    }

    /// The IP type of service, or InfiniBand's QoS class. The default is the port's.
    ///
    /// On InfiniBand and RoCE, the side that connects chooses for both.
    pub fn tos(mut self, tos: u8) -> Self {
        self.options.tos = Some(tos);
        self
    }

    /// The time for resolving the address, and again the route. The default is 5 seconds. Not for
    /// a listener.
    pub fn resolve_timeout(mut self, timeout: Delta) -> Self {
        self.options.resolve_msecs = encode_timeout(timeout);
        self.listen_error = Some("a listener has no resolve time-out");
        let valid = self.options.resolve_msecs.is_some();
        self.require(valid, "a resolve time-out must be positive")
    }

    /// How long [`Queue::connect`](crate::Queue::connect) waits for the peer, unless the transport
    /// gives up first. The default is 120 seconds. Not for a listener.
    pub fn connect_timeout(mut self, timeout: Delta) -> Self {
        self.options.connect_msecs = encode_timeout(timeout);
        self.listen_error = Some("a listener has no connect time-out");
        let valid = self.options.connect_msecs.is_some();
        self.require(valid, "a connect time-out must be positive")
    }

    /// How long this side waits for an acknowledgement before it retransmits, rounded up to
    /// 4.096 us times a power of two. The default comes from the path, and is 537 ms on RoCE. A
    /// connection from an address to itself loses no packets, and waits 4.3 s.
    pub fn ack_timeout(mut self, timeout: Delta) -> Self {
        self.options.ack_timeout = encode_ack_timeout(timeout);
        let valid = self.options.ack_timeout.is_some();
        self.require(valid, "an ACK time-out is positive, and at most 8796 s")
    }

    /// How often either side retransmits before its queue fails: 0 to 7, by default 6. rxe treats 7
    /// as infinite. Not for a listener.
    pub fn retries(mut self, retries: u8) -> Self {
        self.options.retries = retries;
        self.listen_error = Some("the side that connects sets the retries");
        self.require(retries <= MAX_RETRIES, "there are 0 to 7 retries")
    }

    /// How long the peer waits before it repeats a send that found no receive on this side. It is
    /// rounded up to one of 32 values from 0.01 to 655.36 ms, and is 0.64 ms by default.
    pub fn rnr_timer(mut self, timer: Delta) -> Self {
        let code = encode_rnr_timer(timer);
        self.options.rnr_timer = code.unwrap_or_default();
        self.require(
            code.is_some(),
            "an RNR timer is positive, and at most 655.36 ms",
        )
    }

    /// How often the peer repeats such a send before its queue fails: 0 to 6, or by default 7,
    /// which is infinite.
    pub fn rnr_retries(mut self, retries: u8) -> Self {
        self.options.rnr_retries = retries;
        self.require(retries <= MAX_RETRIES, "there are 0 to 7 RNR retries")
    }

    /// The most RDMA reads and atomics that this side has outstanding; more wait in the send queue.
    /// It is at least 1. The device and the peer may lower it, and by default only they do.
    pub fn initiator_depth(mut self, depth: u8) -> Self {
        self.options.initiator_depth = depth;
        self.require(depth != 0, "the initiator depth is at least 1")
    }

    /// The most RDMA reads and atomics that this side serves at once, which may be none. The
    /// device and the peer may lower it, and by default only they do.
    pub fn responder_resources(mut self, resources: u8) -> Self {
        self.options.responder_resources = resources;
        self
    }

    /// How many requests may wait for a listener's handler: 1 to 4096, by default 128. Only for a
    /// listener.
    ///
    /// On InfiniBand and RoCE, the peer repeats a request that finds no room. iWARP rejects it.
    pub fn backlog(mut self, backlog: u16) -> Self {
        self.options.backlog = backlog;
        self.resolve_error = Some("only a listener has a backlog");
        self.require(
            (1..=MAX_BACKLOG).contains(&backlog),
            "a backlog is 1 to 4096",
        )
    }

    /// [`CmId::resolve`] with these options.
    ///
    /// Also fails with `EADDRNOTAVAIL`, `EADDRINUSE` or `ENODEV` if it cannot bind to the source.
    pub fn resolve(self, peer: SocketAddr) -> Result<CmId> {
        let source = self.options.source.unwrap_or(peer);
        let same_family = source.is_ipv4() == peer.is_ipv4();
        let this = self.require(
            same_family,
            "the source and the peer differ in address family",
        );
        let net = this.check(this.resolve_error)?;
        CmIdInner::resolve(&this.client.0, &net, this.options, peer).map(CmId)
    }

    /// [`Listener::bind`] with these options.
    pub fn listen(
        self,
        address: SocketAddr,
        handler: impl Fn(CmId) -> Result + Send + Sync + 'static,
    ) -> Result<Listener> {
        let net = self.check(self.listen_error)?;
        let (client, handler) = (self.client.0.arc(), Arc::new(handler, GFP_KERNEL)?);
        ListenerInner::create(client, net, self.options, address, handler).map(Listener)
    }

    /// Fails if there is an `error`, and otherwise returns the namespace to use.
    fn check(&self, error: Option<&str>) -> Result<NetNamespace> {
        match error {
            Some(rule) => Err(log_err!(EINVAL, "{rule}")),
            None => Ok(self.net.cloned().unwrap_or_else(NetNamespace::initial)),
        }
    }
}
