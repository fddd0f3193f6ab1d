// SPDX-License-Identifier: GPL-2.0

//! A server for rdma-core's `rping -c`, on a fast-registration pool.
//!
//! In each ping the client advertises a source, which the server reads, and then a sink, to which
//! the server writes the same bytes. After each transfer the server tells the client to go on.

#![forbid(unsafe_code)]

use core::net::Ipv6Addr;
use ibal::{
    Access, Buffer, Client, ClientOps, CmId, Device, Domain, FastRegPool, Listener, Mapped, Queue,
    Remote,
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

module! {
    type: Rping,
    name: "ibal_rping",
    description: "rping server on ibal",
    license: "GPL",
}

const PORT: u16 = 7174;
const MAX_PING: usize = 64 * 1024;
/// An address, a key and a length, all big-endian.
const MESSAGE_LEN: usize = 16;

/// Unloading closes the client, which ends every connection.
struct Rping {
    _listener: Listener,
    _client: Client,
}

impl kernel::Module for Rping {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let pools = Pools(Arc::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?);
        let client = Client::open(module, c"ibal_rping", pools.clone())?;
        let address = (Ipv6Addr::UNSPECIFIED, PORT).into();
        Ok(Self {
            _listener: Listener::bind(&client, address, move |id| Session::accept(&id, &pools))?,
            _client: client,
        })
    }
}

/// The domain and the pool that a device's connections share.
#[derive(Clone)]
struct Pools(Arc<Mutex<KVec<(Device, Domain, FastRegPool)>>>);

impl Pools {
    fn on(&self, device: Device) -> Result<(Domain, FastRegPool)> {
        let mut pools = self.0.lock();
        if let Some((_, domain, pool)) = pools.iter().find(|known| known.0 == device) {
            return Ok((domain.clone(), pool.clone()));
        }
        let domain = Domain::new(&device)?;
        let pool = FastRegPool::builder(&domain)
            .max_pages(MAX_PING.div_ceil(PAGE_SIZE) as u32)
            .size_class(1)
            .build()?;
        pools.push((device, domain.clone(), pool.clone()), GFP_KERNEL)?;
        Ok((domain, pool))
    }
}

impl ClientOps for Pools {
    fn remove(&self, device: &Device) {
        self.0.lock().retain(|known| known.0 != *device);
    }
}

/// One connection. Each step hands it to the next, and a step that fails drops it, which
/// disconnects.
struct Session {
    queue: Queue,
    pool: FastRegPool,
}

/// What the server does with the memory that the client advertises next.
type Step = fn(Session, Mapped<Buffer>, Remote) -> Result;

impl Session {
    fn accept(id: &CmId, pools: &Pools) -> Result {
        let (domain, pool) = pools.on(id.device()?)?;
        let queue = Queue::builder(&domain).connected(id)?;
        let session = Self {
            queue: queue.clone(),
            pool,
        };
        session.expect(Buffer::paged(MAX_PING)?, Access::ReadInto, Self::read)?;
        queue.accept(&[])
    }

    /// Waits for an advertisement, maps as much of `data` as that names, and takes `step`.
    fn expect(self, mut data: Buffer, access: Access, step: Step) -> Result {
        let queue = self.queue.clone();
        let message = Buffer::new(MESSAGE_LEN)?;
        Ok(queue.recv(message, move |received, message| {
            report(|| {
                received?;
                let (remote, len) = parse(&message).ok_or(EPROTO)?;
                data.set_len(len)?;
                let demand = self.pool.demand(&data, access)?;
                let mrs = self.pool.get_wait(demand, Some(&self.queue), None)?;
                step(self, mrs.map(data, access)?, remote)
            })
        })?)
    }

    fn read(self, data: Mapped<Buffer>, source: Remote) -> Result {
        let queue = self.queue.clone();
        Ok(queue.read_into(data, source, |data| {
            report(|| self.go_on(data?, Access::WriteFrom, Self::write))
        })?)
    }

    fn write(self, data: Mapped<Buffer>, sink: Remote) -> Result {
        let queue = self.queue.clone();
        Ok(queue.write_from(data, sink, |data| {
            report(|| self.go_on(data?, Access::ReadInto, Self::read))
        })?)
    }

    fn go_on(self, data: Buffer, access: Access, step: Step) -> Result {
        let queue = self.queue.clone();
        let message = Buffer::new(MESSAGE_LEN)?;
        self.expect(data, access, step)?;
        Ok(queue.send(message, |_, _| ())?)
    }
}

fn parse(message: &[u8]) -> Option<(Remote, usize)> {
    let (address, rest) = message.split_first_chunk()?;
    let (rkey, len) = rest.split_first_chunk()?;
    let remote = Remote {
        address: u64::from_be_bytes(*address),
        rkey: u32::from_be_bytes(*rkey),
    };
    Some((remote, u32::from_be_bytes(len.try_into().ok()?) as usize))
}

/// Logs a step's failure, unless it only means that the connection has ended.
fn report(step: impl FnOnce() -> Result) {
    match step() {
        Ok(()) | Err(ECANCELED | ECONNABORTED | ENODEV) => {}
        Err(error) => pr_warn!("a connection failed: {:?}\n", error),
    }
}
