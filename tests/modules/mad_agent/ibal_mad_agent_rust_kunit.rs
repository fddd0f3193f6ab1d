// SPDX-License-Identifier: GPL-2.0

//! Tests of MAD agents, as a ULP in safe Rust.

mod exchanges;
mod flow_control;
mod methods;
#[path = "../common/rig.rs"]
mod rig;
mod scripted;

use rig::*;

test_module!("ibal_mad_agent_rust_kunit", "Tests of ibal's MAD agents");

/// Ends a case that makes requests, as skipped, if there is no IPv6 address for the responses.
macro_rules! need_ip6 {
    () => {
        if env().ip6().is_none() {
            skip(c"needs an IPv6 address");
            return Ok(());
        }
    };
}
use need_ip6;

const CLASS: u8 = 0x33;
const FIRST_OUI: u32 = 0x02ba13;
const GET: u8 = 0x01;
const SET: u8 = 0x02;
/// Nobody serves it, and `ib_mad` does not answer it either.
const UNSERVED: u8 = 0x10;
const HEADERS: usize = 40;

fn retry(msecs: i64, retries: u32) -> Retry {
    Retry::new(Delta::from_millis(msecs), retries)
}

fn pattern(index: usize) -> u8 {
    (index % 251 + index / 251) as u8
}

fn follows_pattern(mad: &Mad, size: usize) -> bool {
    let mut data = mad.bytes().iter().skip(HEADERS).enumerate();
    mad.bytes().len() == size && data.all(|(index, &byte)| byte == pattern(index))
}

/// Sends `mad`, and waits for the outcome.
fn send(agent: &MadAgent, mad: Mad, to: &MadPeer) -> Result {
    wait(|done| agent.send(mad, to, no_retry(), |sent, _| done.keep(sent)))?
}

struct Fixture {
    responses: Mailbox<Result<Mad>>,
    key: PoolKey,
    domain: Domain,
    device: Device,
    peer: MadPeer,
    /// Its own, so that a late packet of an earlier case reaches nobody.
    oui: u32,
    client: Option<Client>,
}

/// A dropped client closes in the background, and `ib_mad` has room for only eight OUIs.
impl Drop for Fixture {
    fn drop(&mut self) {
        if let Some(client) = self.client.take() {
            client.close();
        }
    }
}

impl Fixture {
    fn new() -> Result<Self> {
        static MADE: Counter = Counter::new();
        let rig = Rig::new()?;
        Ok(Self {
            responses: Mailbox::new()?,
            key: rig.pool_key()?,
            peer: MadPeer::new(rig.path()?),
            oui: FIRST_OUI + MADE.bump() as u32,
            domain: rig.domain,
            device: rig.device,
            client: Some(rig.client),
        })
    }

    fn agent(&self) -> MadAgentBuilder<'_> {
        MadAgent::builder(&self.device, PORT, &self.key, CLASS).oui(self.oui)
    }

    /// An agent that answers nothing, and the requests that it gets.
    fn listener(&self) -> Result<(MadAgent, Mailbox<(Mad, MadPeer)>)> {
        let requests = Mailbox::new()?;
        let inbox = requests.clone();
        let agent = self.agent().serve(&[GET], move |mad, from| {
            inbox.post((mad, *from));
            None
        })?;
        Ok((agent, requests))
    }

    fn mad(&self, method: u8, size: usize) -> Result<Mad> {
        let mut mad = self.key.get()?;
        MadHeader::of_mut(mad.bytes_mut())?.set_method(method);
        mad.resize(size)?;
        for (index, byte) in mad.bytes_mut().iter_mut().skip(HEADERS).enumerate() {
            *byte = pattern(index);
        }
        Ok(mad)
    }

    /// Starts a request, whose outcome goes to `responses`.
    fn ask(&self, agent: &MadAgent, method: u8, size: usize, retry: Retry) -> Result<SendId> {
        let responses = self.responses.clone();
        let done = move |response, _| responses.post(response);
        Ok(agent.request(self.mad(method, size)?, &self.peer, retry, done)?)
    }

    fn next_error(&self) -> Result<Option<Error>> {
        Ok(self.responses.take()?.err())
    }

    /// Whether every element comes back, and no completion is left over.
    fn settles(&self) -> bool {
        eventually(|| self.key.outstanding() == 0) && self.responses.count() == 0
    }
}
