// SPDX-License-Identifier: GPL-2.0

//! Both ends of rdma-core's `rping`, on a fast-registration pool.
//!
//! In each ping the client advertises a source, which the server reads, and then a sink, to which
//! the server writes the same bytes. After each transfer the server tells the client to go on.
//!
//! The server listens on port 7174. The client runs for as long as a write such as this lasts, and
//! its failure is the write's:
//!
//! ```text
//! echo ADDRESS:PORT SIZE COUNT >/sys/kernel/config/ibal_rping/ping
//! ```

#![forbid(unsafe_code)]

mod client;
mod server;

use core::net::Ipv6Addr;
use ibal::{Client, ClientOps, Device, Domain, FastRegPool, Listener};
use kernel::{
    configfs::{configfs_attrs, AttributeOperations, Subsystem},
    page::PAGE_SIZE,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use zerocopy::byteorder::big_endian::{U32, U64};

module! {
    type: RpingModule,
    name: "ibal_rping",
    description: "rping server and client on ibal",
    license: "GPL",
}

const PORT: u16 = 7174;
const MAX_PING: usize = 64 * 1024;

/// What the client sends. The server's answers are as long, and mean only "go on".
#[derive(FromBytes, IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct Advert {
    address: U64,
    rkey: U32,
    len: U32,
}

#[pin_data]
struct RpingModule {
    #[pin]
    _files: Subsystem<Rping>,
}

/// Unloading closes the client, which ends every connection.
struct Rping {
    _listener: Listener,
    client: Client,
    pools: Pools,
}

impl kernel::InPlaceModule for RpingModule {
    fn init(module: &'static ThisModule) -> impl PinInit<Self, Error> {
        let files = configfs_attrs! {
            container: Subsystem<Rping>,
            data: Rping,
            attributes: [ping: 0],
        };
        try_pin_init!(Self { _files <- Subsystem::new(c"ibal_rping", files, Rping::new(module)) })
    }
}

impl Rping {
    fn new(module: &'static ThisModule) -> Result<Self> {
        let pools = Pools(Arc::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?);
        let client = Client::open(module, c"ibal_rping", pools.clone())?;
        let (address, shared) = ((Ipv6Addr::UNSPECIFIED, PORT).into(), pools.clone());
        Ok(Self {
            _listener: Listener::bind(&client, address, move |id| server::accept(&id, &shared))?,
            client,
            pools,
        })
    }
}

#[vtable]
impl AttributeOperations<0> for Rping {
    type Data = Self;

    fn show(_: &Self, _: &mut [u8; PAGE_SIZE]) -> Result<usize> {
        Ok(0)
    }

    fn store(this: &Self, line: &[u8]) -> Result {
        let command = client::Command::parse(line).ok_or(EINVAL)?;
        command.run(&this.client, &this.pools)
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
