// SPDX-License-Identifier: GPL-2.0

//! What a released ULP in Rust may depend on. Add to it, and never change or remove a pin.
//!
//! While it is loaded it has one object of each type, for the names in debugfs.

// A pin spells its item out, whether or not that is the shortest way.
#![allow(clippy::type_complexity, clippy::needless_lifetimes)]

#[macro_use]
mod pins;

mod data_path;
mod mad;
mod mr;
mod sa;
mod verbs;

/// All the names in the pins.
mod names {
    pub(crate) use core::{
        fmt::Debug,
        net::{Ipv6Addr, SocketAddr},
        ops::{BitOr, Deref, DerefMut, Range, RangeInclusive},
    };
    pub(crate) use ibal::{wr::*, *};
    pub(crate) use kernel::{
        alloc::NumaNode,
        bindings::{iov_iter, page, scatterlist},
        fmt::Display,
        iov::{IovIterDest, IovIterSource},
        page::Page,
        prelude::*,
        time::Delta,
        uaccess::UserPtr,
    };
}

use core::net::Ipv4Addr;
use names::*;

module! {
    type: Consumer,
    name: "ibal_compat_rust",
    description: "Uses all of ibal's Rust API",
    license: "GPL",
    params: {
        ip4: u32 {
            default: 0,
            description: "The address of an rxe link, as a number",
        },
    },
}

// A limit may be raised, and a ULP sizes its queues by the slots.
static_assert!(Buffer::MAX_CONTIGUOUS >= 1 << 20 && Buffer::MAX_PAGED >= 1 << 30);
static_assert!(Mad::MAX_SIZE >= 1 << 24);
static_assert!(FastRegPool::SLOTS_PER_MR <= 3);

const PORT: u16 = 7310;

struct Consumer {
    _objects: KBox<dyn Send + Sync>,
    _client: Client,
}

impl kernel::Module for Consumer {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = Client::open(module, c"compat_rust", ())?;
        let address = (Ipv4Addr::from(module_parameters::ip4.value()), PORT).into();
        let id = CmId::resolve(&client, address)?;
        let device = id.device()?;
        let domain = Domain::new(&device)?;
        let key = PoolKey::new(&MadPool::builder(&client).build()?, &domain)?;
        let pool = FastRegPool::builder(&domain).build()?;
        let cq = Cq::new(&device, 1, Poll::Workqueue)?;
        let objects = (
            MessagePool::builder(&domain, 1).build()?,
            Srq::new(&domain, &cq, 1, 1)?,
            Listener::bind(&client, address, |_| Err(ECONNREFUSED))?,
            Queue::builder(&domain).connected(&id)?,
            Address::new(&domain, &Path::loopback(&device, 1)?)?,
            MadEndpoint::builder(&key, 1, 0).open(|_, _| ())?,
            MadAgent::builder(&device, 1, &key, 0x32).oui(1).build()?,
            MrWaiter::new(&pool.reserve(1)?, |_| ())?,
            Fmr::builder(&domain).build()?,
            FmrPool::builder(Fmr::builder(&domain)).build()?,
            Region::builder(&domain, Permissions::LOCAL_READ).kernel(Buffer::new(1)?)?,
            CacheOwner::new(&Cache::builder(&domain).build()?)?,
        );
        Ok(Self {
            _objects: KBox::new(objects, GFP_KERNEL)?,
            _client: client,
        })
    }
}
