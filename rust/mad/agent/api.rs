// SPDX-License-Identifier: GPL-2.0

//! The Rust API of agents: [`MadAgent`] and its builder, thin wrappers around [`AgentInner`].

use super::{AgentAttr, AgentInner, RequestHandler, Retry, SendKind, SendResult};
use crate::{
    mad::{element::Mad, key::PoolKey},
    object::{impl_destroy, Handle},
    sys::msecs,
    verbs::{Device, MadPeer, Refused},
};
use kernel::{prelude::*, time::Delta};

/// Identifies one send of a [`MadAgent`]. The agent never reuses it.
///
/// # Examples
///
/// Cancel a request of `agent` that `peer` does not answer:
///
/// ```
/// # let (key, peer, timeout) = (rig.pool_key()?, MadPeer::new(rig.path()?), limit());
/// # let agent = MadAgent::builder(&rig.device, PORT, &key, 0x33).oui(0x02_ba14).build()?;
/// use kernel::time::Delta;
///
/// let mut request = key.get_wait(timeout)?;
/// MadHeader::of_mut(request.bytes_mut())?.set_method(0x10);
///
/// let retry = Retry::new(Delta::from_secs(600), 0);
/// let (promise, answer) = Pending::new()?;
/// let id = agent.request(request, &peer, retry, |response, _| promise.keep(response))?;
///
/// agent.cancel(id)?;
/// assert_eq!(answer.wait(timeout)?.err(), Some(ECANCELED));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendId(u64);

/// Sends and receives the MADs of one management class on QP1 of a port.
///
/// Its callbacks run one at a time, so one must not wait for another. They may sleep and send. The
/// agent's teardown completes every outstanding send with `ENODEV`.
///
/// The callbacks run in a shared thread of ibal's, or in the teardown.
///
/// # Examples
///
/// An echo service in a vendor class, and a request to it. `key` is a pool key, and `retry` is a
/// `Retry`.
///
/// ```
/// # let (device, port, key) = (&rig.device, PORT, rig.pool_key()?);
/// # let (retry, timeout) = (no_retry(), limit());
/// const GET: u8 = 0x01;
/// const GET_RESPONSE: u8 = 0x81;
///
/// let builder = || MadAgent::builder(device, port, &key, 0x33).oui(0x02_ba13);
/// let _server = builder().serve(&[GET], |request, _from| Some(request))?;
/// let client = builder().build()?;
///
/// let mut request = key.get_wait(timeout)?;
/// MadHeader::of_mut(request.bytes_mut())?.set_method(GET);
/// let to = MadPeer::new(Path::loopback(device, port)?);
/// let (promise, answer) = Pending::new()?;
/// client.request(request, &to, retry, |response, _| promise.keep(response))?;
///
/// let response = answer.wait(timeout)??;
/// assert_eq!(MadHeader::of(response.bytes())?.method(), GET_RESPONSE);
/// ```
#[derive(Clone)]
pub struct MadAgent(pub(crate) Handle<AgentInner>);

impl_destroy!(MadAgent);

impl MadAgent {
    /// Returns a builder for an agent of `class` on `port`, which receives into elements of `key`.
    pub fn builder<'a>(
        device: &'a Device,
        port: u32,
        key: &'a PoolKey,
        class: u8,
    ) -> MadAgentBuilder<'a> {
        let mut attr = AgentAttr {
            port,
            ..Default::default()
        };
        attr.class.number = class;
        MadAgentBuilder { device, key, attr }
    }

    /// Sends `mad`, which may be of any pool, and expects no response. Sleeps.
    ///
    /// The agent fills in the versions, the class and the OUI. It uses RMPP above 256 bytes, or if
    /// the RMPP header's active flag is set; then it also picks the transaction ID, unless `mad` is
    /// a response. `done` gets `mad` back exactly once: when it has been sent, or with RMPP fully
    /// acknowledged; or with `ETIMEDOUT`, `ECANCELED`, `ECONNABORTED` from the peer, `EPROTO`,
    /// `ENODEV`, or the error of posting.
    ///
    /// Refuses with `EAGAIN` at `max_sends`, `EMSGSIZE` if the class has no RMPP, `EALREADY` while
    /// the same RMPP response is being sent, `EINVAL`, `ENODEV`, `ENOMEM`, or the error of
    /// resolving `to`.
    pub fn send(
        &self,
        mad: Mad,
        to: &MadPeer,
        retry: Retry,
        done: impl FnOnce(Result, Mad) + Send + 'static,
    ) -> Result<SendId, Refused<Mad>> {
        let done = |result: SendResult, mad| done(result.map(drop), mad);
        let id = self.0.send(mad, to, retry, SendKind::Send, done)?;
        Ok(SendId(id))
    }

    /// Like [`MadAgent::send`], but picks a transaction ID and gives `done` the response too.
    ///
    /// A response above `max_size` gives `EMSGSIZE`. An IPv4 peer is refused with `EAFNOSUPPORT`,
    /// and one whose address the driver cannot query with `EOPNOTSUPP`: `ib_mad` would drop the
    /// response.
    pub fn request(
        &self,
        mad: Mad,
        to: &MadPeer,
        retry: Retry,
        done: impl FnOnce(Result<Mad>, Mad) + Send + 'static,
    ) -> Result<SendId, Refused<Mad>> {
        let done = |result: SendResult, mad| done(result.and_then(|got| got.ok_or(EPROTO)), mad);
        let id = self.0.send(mad, to, retry, SendKind::Request, done)?;
        Ok(SendId(id))
    }

    /// Makes a send complete with `ECANCELED`. Fails with `ENOENT` if it already has its result.
    ///
    /// Sleeps, but does not wait for the callback.
    pub fn cancel(&self, send: SendId) -> Result {
        self.0.cancel(send.0)
    }

    /// Extends a send's current wait by `extra`. Sleeps, and fails as `cancel` does.
    ///
    /// In the SA and CM classes, where `ib_mad` times requests, the extended wait starts again.
    pub fn delay(&self, send: SendId, extra: Delta) -> Result {
        self.0.delay(send.0, msecs(extra))
    }
}

/// The attributes of a new [`MadAgent`]. Zero selects a default.
#[must_use]
pub struct MadAgentBuilder<'a> {
    device: &'a Device,
    key: &'a PoolKey,
    attr: AgentAttr,
}

impl MadAgentBuilder<'_> {
    /// The version of the class. 1 by default.
    pub fn version(mut self, version: u8) -> Self {
        self.attr.class.version = version;
        self
    }

    /// The vendor's identifier, which the classes from 0x30 to 0x4f need.
    pub fn oui(mut self, oui: u32) -> Self {
        self.attr.class.oui = oui;
        self
    }

    /// Confines the agent to the partition of `pkey`: it sends there, whatever a peer's
    /// `pkey_index`, and drops the MADs of any other. By default it is in all of the port's.
    ///
    /// While the port is no member, creation and sends fail with `ENOENT`. `ib_mad` gives each
    /// method to one agent of a port, even if their partitions differ.
    pub fn pkey(mut self, pkey: u16) -> Self {
        self.attr.pkey = pkey;
        self
    }

    /// The limit on outstanding sends, responses included, up to 1024. 64 by default.
    pub fn max_sends(mut self, count: u32) -> Self {
        self.attr.max_sends = count as usize;
        self
    }

    /// The limit on RMPP requests in reassembly, up to 1024. 8 by default.
    ///
    /// The agent is refused with `ENOMEM` if `count` times `max_size` exceeds half of the memory.
    pub fn max_transfers(mut self, count: u32) -> Self {
        self.attr.max_transfers = count as usize;
        self
    }

    /// The largest element that is reassembled, up to [`Mad::MAX_SIZE`]. 2 MiB by default.
    pub fn max_size(mut self, bytes: usize) -> Self {
        self.attr.max_size = bytes;
        self
    }

    /// Creates an agent that receives no requests. Sleeps.
    ///
    /// Fails with `EOPNOTSUPP` on a port without MADs, `EINVAL`, `ENODEV` or `ENOMEM`.
    pub fn build(self) -> Result<MadAgent> {
        self.finish(None)
    }

    /// Creates an agent that gives `handler` each request with one of `methods`. Sleeps.
    ///
    /// What `handler` returns is sent back with the request's transaction ID. Unless it already has
    /// a response method, it gets the one that answers the request. To answer later, use
    /// [`MadAgent::send`].
    ///
    /// Fails as `build` does, or with `EADDRINUSE` if a method is taken. A dropped agent keeps its
    /// methods until its teardown has run in the background; a destroyed one has released them.
    pub fn serve(
        mut self,
        methods: &[u8],
        handler: impl FnMut(Mad, &MadPeer) -> Option<Mad> + Send + 'static,
    ) -> Result<MadAgent> {
        for &method in methods {
            self.attr.class.methods |= 1u128.checked_shl(method.into()).ok_or(EINVAL)?;
        }
        self.finish(Some(KBox::new(handler, GFP_KERNEL)?))
    }

    fn finish(self, handler: Option<RequestHandler>) -> Result<MadAgent> {
        AgentInner::create(&self.device.0, self.key.0.arc(), self.attr, handler).map(MadAgent)
    }
}
