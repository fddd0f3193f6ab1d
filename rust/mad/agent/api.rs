// SPDX-License-Identifier: GPL-2.0

//! Agents as ULPs in Rust see them.

use super::{AgentInner, Handler, Outcome, Purpose, Settings};
use crate::{
    mad::{element::Mad, key::PoolKey},
    object::{impl_destroy, Handle},
    sys::{completion::msecs, timeout::TIMEOUTS},
    verbs::{
        device::Device,
        mad::{Class, MadPeer},
        queue::Refused,
    },
};
use kernel::{prelude::*, time::Delta};

const DEFAULT_TIMEOUT_MSECS: u32 = 1000;

/// How long a send waits for an ACK or a response. By default 1 s, with three retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    pub(super) timeout_msecs: u32,
    pub(super) retries: u32,
}

impl Retry {
    /// Waits for `timeout`, or 1 s if that is zero, and sends again up to `retries` times.
    ///
    /// Both start afresh whenever an RMPP transfer makes progress. The time that a request spends
    /// queued behind others does not count.
    pub fn new(timeout: Delta, retries: u32) -> Self {
        let timeout_msecs = match msecs(timeout) {
            0 => DEFAULT_TIMEOUT_MSECS,
            msecs => msecs,
        };
        Self {
            timeout_msecs,
            retries,
        }
    }

    /// For the response that a handler returns.
    pub(super) fn for_response() -> Self {
        let tries = TIMEOUTS.response.msecs() / DEFAULT_TIMEOUT_MSECS;
        Self::new(Delta::ZERO, tries.saturating_sub(1))
    }
}

impl Default for Retry {
    fn default() -> Self {
        Self::new(Delta::ZERO, 3)
    }
}

/// Names one send of one [`MadAgent`], and never another of that agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendId(u64);

/// Sends and receives the MADs of one management class on QP1 of a port.
///
/// Its callbacks run one at a time, so one must not wait for another. They may sleep and send. The
/// agent's teardown completes every open send with `ENODEV`.
///
/// The callbacks run in a shared thread of ibal's, or in the teardown.
#[derive(Clone)]
pub struct MadAgent(pub(crate) Handle<AgentInner>);

impl_destroy!(MadAgent);

impl MadAgent {
    /// Starts to describe an agent for `class` on `port`, which receives into elements of `key`.
    pub fn builder<'a>(
        device: &'a Device,
        port: u32,
        key: &'a PoolKey,
        class: u8,
    ) -> MadAgentBuilder<'a> {
        let class = Class {
            number: class,
            version: 0,
            oui: 0,
            methods: 0,
        };
        MadAgentBuilder {
            device,
            key,
            settings: Settings {
                port,
                class,
                max_sends: 0,
                max_transfers: 0,
                max_size: 0,
            },
        }
    }

    /// Sends `mad`, which may be of any pool, and expects no response. Sleeps.
    ///
    /// The agent fills in the versions, the class and the OUI. It uses RMPP above 256 bytes, or if
    /// the RMPP header's active flag is set; then it also picks the transaction ID, unless `mad` is
    /// a response. `done` gets `mad` back exactly once: when it has left, or has its last ACK, or
    /// with `ETIMEDOUT`, `ECANCELED`, `ECONNABORTED` from the peer, `EPROTO` or `ENODEV`.
    ///
    /// Refuses with `EAGAIN` at `max_sends`, `EMSGSIZE` if the class has no RMPP, `EALREADY` while
    /// the same RMPP response is under way, `EINVAL`, `ENODEV`, or the error of resolving `to`.
    pub fn send(
        &self,
        mad: Mad,
        to: &MadPeer,
        retry: Retry,
        done: impl FnOnce(Result, Mad) + Send + 'static,
    ) -> Result<SendId, Refused<Mad>> {
        let done = |outcome: Outcome, mad| done(outcome.map(drop), mad);
        self.0.send(mad, to, retry, Purpose::Send, done).map(SendId)
    }

    /// As [`MadAgent::send`], but picks a transaction ID and gives `done` the response too.
    ///
    /// A response above `max_size` gives `EMSGSIZE`. An IPv4 peer is refused with `EAFNOSUPPORT`.
    pub fn request(
        &self,
        mad: Mad,
        to: &MadPeer,
        retry: Retry,
        done: impl FnOnce(Result<Mad>, Mad) + Send + 'static,
    ) -> Result<SendId, Refused<Mad>> {
        let done = |outcome: Outcome, mad| done(outcome.and_then(|got| got.ok_or(EPROTO)), mad);
        self.0
            .send(mad, to, retry, Purpose::Request, done)
            .map(SendId)
    }

    /// Has a send complete with `ECANCELED`, or fails with `ENOENT` if its outcome is settled.
    ///
    /// Sleeps, but does not wait for the callback.
    pub fn cancel(&self, send: SendId) -> Result {
        self.0.cancel(send.0)
    }

    /// Makes a send's present wait longer by `extra`. Sleeps, and fails as `cancel` does.
    ///
    /// In the SA and CM classes, where `ib_mad` times requests, that longer wait starts afresh.
    pub fn delay(&self, send: SendId, extra: Delta) -> Result {
        self.0.delay(send.0, msecs(extra))
    }
}

/// A [`MadAgent`] that is yet to be made. Zero selects a default.
#[must_use]
pub struct MadAgentBuilder<'a> {
    device: &'a Device,
    key: &'a PoolKey,
    settings: Settings,
}

impl MadAgentBuilder<'_> {
    /// The version of the class. 1 by default.
    pub fn version(mut self, version: u8) -> Self {
        self.settings.class.version = version;
        self
    }

    /// The vendor's identifier, which the classes from 0x30 to 0x4f need.
    pub fn oui(mut self, oui: u32) -> Self {
        self.settings.class.oui = oui;
        self
    }

    /// The most sends that are open at a time, responses included, up to 1024. 64 by default.
    pub fn max_sends(mut self, count: u32) -> Self {
        self.settings.max_sends = count as usize;
        self
    }

    /// The most RMPP requests that are reassembled at a time, up to 1024. 8 by default.
    ///
    /// The agent is refused with `ENOMEM` if that many of `max_size` pass half of the memory.
    pub fn max_transfers(mut self, count: u32) -> Self {
        self.settings.max_transfers = count as usize;
        self
    }

    /// The largest element that is reassembled, up to [`Mad::MAX_SIZE`]. 2 MiB by default.
    pub fn max_size(mut self, bytes: usize) -> Self {
        self.settings.max_size = bytes;
        self
    }

    /// Makes an agent that takes no requests. Sleeps.
    ///
    /// Fails with `EOPNOTSUPP` on a port without MADs, `EINVAL`, `ENODEV` or `ENOMEM`.
    pub fn build(self) -> Result<MadAgent> {
        self.finish(None)
    }

    /// Makes an agent that gives `handler` each request with one of `methods`. Sleeps.
    ///
    /// What `handler` returns is sent back, with the request's transaction ID and, unless it has a
    /// response's method, the one that answers the request. To answer later, use
    /// [`MadAgent::send`]. Fails as `build` does, or with `EADDRINUSE` if a method is taken.
    /// A dropped agent keeps its methods for a while; a destroyed one does not.
    pub fn serve(
        mut self,
        methods: &[u8],
        handler: impl FnMut(Mad, &MadPeer) -> Option<Mad> + Send + 'static,
    ) -> Result<MadAgent> {
        for &method in methods {
            self.settings.class.methods |= 1u128.checked_shl(method.into()).ok_or(EINVAL)?;
        }
        self.finish(Some(KBox::new(handler, GFP_KERNEL)?))
    }

    fn finish(self, handler: Option<Handler>) -> Result<MadAgent> {
        AgentInner::create(&self.device.0, self.key.0.arc(), self.settings, handler).map(MadAgent)
    }
}
