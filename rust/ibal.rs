// SPDX-License-Identifier: GPL-2.0

//! The RDMA access layer for in-kernel upper-layer protocols (ULPs).
//!
//! A ULP opens a [`Client`], which gives it a [`Device`] for each RDMA adapter. On a device it
//! creates a [`Domain`], and in the domain its [`Queue`]s and memory pools. All of these are
//! [`Object`]s in one tree. ibal tears them down, children first, when the ULP drops its handles or
//! the device is removed.
//!
//! # Examples
//!
//! A client that connects to `server`, and fetches the bytes at `remote` with an RDMA read:
//!
//! ```
//! # let (module, timeout, (_listener, server)) = (this_module(), limit(), listen(rig)?);
//! # let (_region, remote) = peer_memory(rig, b"hello")?;
//! use ibal::{Access, Buffer, Client, CmId, Domain, FastRegPool, Pending, Queue};
//!
//! let client = Client::open(module, c"my_ulp", ())?;
//! let id = CmId::resolve(&client, server)?;
//! let domain = Domain::new(&id.device()?)?;
//! let pool = FastRegPool::builder(&domain).build()?;
//! let queue = Queue::builder(&domain).connected(&id)?;
//! queue.connect(&[])?;
//!
//! // The buffer moves into the operation, and comes back with its completion.
//! let sink = pool.get(1)?.map(Buffer::new(5)?, Access::ReadInto)?;
//! let (promise, read) = Pending::new()?;
//! queue.read_into(sink, remote, |data| promise.keep(data))?;
//! let data = read.wait(timeout)??;
//! assert_eq!(&*data, b"hello");
//! client.close();
//! ```
//!
//! The other examples start from what such a ULP already has, under the same names: a `client`, a
//! `device` with a `port`, a `domain`, a connected `queue` and a `pool` of MRs. `remote` is memory
//! of the peer's, and `timeout` is an `Option<Delta>`.

mod bindings;
mod capi;
mod mad;
mod message;
mod mr;
mod object;
mod pool;
mod sys;
mod verbs;
pub mod wr;

pub use mad::public::*;
pub use message::{Message, MessagePool, MessagePoolBuilder};
pub use mr::public::*;
pub use object::{Destroy, Object};
pub use sys::promise::{Pending, Promise};
pub use verbs::public::*;

use kernel::prelude::*;
use sys::debugfs::Directory;

module! {
    type: Ibal,
    name: "ibal",
    description: "RDMA access layer for in-kernel protocols",
    license: "GPL",
}

/// The module's global state. The fields are dropped in declaration order.
#[pin_data]
struct Ibal {
    _debugfs: Directory<object::Node>,
    #[pin]
    hotplug: verbs::Hotplug,
    _mr_pools: mr::drop_in::PoolMapGuard,
    _workqueues: sys::work::Workqueues,
}

impl kernel::InPlaceModule for Ibal {
    fn init(_module: &'static ThisModule) -> impl PinInit<Self, Error> {
        sys::page::init();
        // SAFETY: Module init runs once, and finishes before any ULP can be loaded.
        unsafe { mr::region::init() };
        // SAFETY: Module init runs once, and finishes before any ULP can create a cache.
        unsafe { sys::pin_caches::init() };
        try_pin_init!(Self {
            // SAFETY: Module init runs once. The field is initialised first and dropped last.
            _workqueues: unsafe { sys::work::Workqueues::new() }?,
            // SAFETY: ULPs are unloaded before the module that they depend on.
            _mr_pools: unsafe { mr::drop_in::PoolMapGuard::new() },
            // SAFETY: Module init runs once, and finishes before any ULP can open a client.
            hotplug <- unsafe { verbs::Hotplug::register() },
            _debugfs: Directory::new(c"ibal", hotplug.root()?)
                .with::<object::ObjectsFile>()
                .with::<object::StatsFile>(),
        })
    }
}
