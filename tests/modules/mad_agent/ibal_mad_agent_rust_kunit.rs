// SPDX-License-Identifier: GPL-2.0

//! Tests of MAD agents, as a ULP in safe Rust. They need the guest's rxe link.

mod exchanges;
#[path = "../common/rig.rs"]
mod rig;
mod scripted;

use ibal::{
    Client, Device, Domain, Mad, MadAgent, MadAgentBuilder, MadHeader, MadPeer, MadPool, Path,
    PoolKey, Retry, SendId,
};
use kernel::{prelude::*, time::Delta};
use rig::{eventually, Counter, Mailbox};

module! {
    type: AgentTest,
    name: "ibal_mad_agent_rust_kunit",
    description: "Tests of ibal's MAD agents",
    license: "GPL",
}

struct AgentTest;

impl kernel::Module for AgentTest {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}

const PORT: u32 = 1;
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

fn patient() -> Retry {
    retry(600_000, 0)
}

fn pattern(index: usize) -> u8 {
    (index % 251 + index / 251) as u8
}

fn follows_pattern(mad: &Mad, size: usize) -> bool {
    let mut data = mad.bytes().iter().skip(HEADERS).enumerate();
    mad.bytes().len() == size && data.all(|(index, &byte)| byte == pattern(index))
}

struct Rig {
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
impl Drop for Rig {
    fn drop(&mut self) {
        if let Some(client) = self.client.take() {
            client.close();
        }
    }
}

impl Rig {
    fn new() -> Result<Self> {
        static RIGS: Counter = Counter::new();
        let module = kernel::module::this_module::<AgentTest>();
        let client = Client::open(module, c"agent_test", ())?;
        let with_path = |device| Some((Path::loopback(&device, PORT).ok()?, device));
        let found = client.devices().filter_map(with_path).last();
        let (path, device) = found.ok_or(ENODEV)?;
        let domain = Domain::new(&device)?;
        Ok(Self {
            responses: Mailbox::new()?,
            key: PoolKey::new(&MadPool::builder(&client).build()?, &domain)?,
            domain,
            device,
            peer: MadPeer::new(path),
            oui: FIRST_OUI + RIGS.bump() as u32,
            client: Some(client),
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
