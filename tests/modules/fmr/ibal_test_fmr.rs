// SPDX-License-Identifier: GPL-2.0

//! Checks FMRs on iWARP as it loads, and then keeps a pool on rxe for `fmr.sh` to look at.

#[path = "../common/connection.rs"]
mod connection;
#[path = "../common/rig.rs"]
mod rig;

use core::net::{Ipv4Addr, SocketAddr};
use ibal::{
    Buffer, Client, Destroy, Domain, Fmr, FmrLease, FmrPages, FmrPool, Object, Path, Queue, Remote,
};
use kernel::{page::PAGE_SIZE, prelude::*};
use rig::eventually;

module! {
    type: FmrTest,
    name: "ibal_test_fmr",
    description: "Test ULP for ibal's FMRs",
    license: "GPL",
    params: {
        siw_ip4: u32 {
            default: 0,
            description: "The address of a siw link, as a number",
        },
    },
}

const PORT: u16 = 7210;
const AN_HOUR_MSECS: u32 = 3_600_000;

struct FmrTest {
    _lease: FmrLease,
    _client: Client,
}

fn expect(holds: bool, what: &str) -> Result {
    pr_info!("{}: {}\n", what, if holds { "yes" } else { "NO" });
    holds.then_some(()).ok_or(EBADMSG)
}

fn write(from: &Queue, into: Remote, byte: u8) -> Result {
    let mut buffer = Buffer::new(1)?;
    buffer[0] = byte;
    Ok(from.write(buffer, into, |_, _| ())?)
}

fn holds(pages: &FmrPages, byte: u8) -> bool {
    let mut first = [0];
    pages.read(0, &mut first).is_ok() && first == [byte]
}

fn check_iwarp(client: &Client, address: SocketAddr) -> Result {
    let [(domain, queue), (_, peer)] = connection::connect(client, address)?;
    let fmr = || Fmr::builder(&domain).local_write().remote_write();
    let errors = (fmr().build().err(), FmrPool::builder(fmr()).build().err());
    expect(
        errors == (Some(EOPNOTSUPP), Some(EOPNOTSUPP)),
        "iWARP needs a queue",
    )?;

    let pool = FmrPool::builder(fmr().queue(&queue)).min(1);
    let pool = pool.max_age_msecs(AN_HOUR_MSECS).build()?;
    let pages = FmrPages::new(2, PAGE_SIZE as u32)?;
    let remote = pool.map(&pages, 1 << 40)?.remote();
    write(&peer, remote, 1)?;
    expect(eventually(|| holds(&pages, 1)), "a write arrives")?;
    pool.flush()?;
    expect(queue.is_live(), "a flush keeps the connection")?;
    write(&peer, remote, 2)?;
    let refused = eventually(|| !queue.is_live()) && holds(&pages, 1);
    // `fmr.sh` would find its counters until a background teardown had ended.
    pool.destroy();
    expect(refused, "a dead key is refused")
}

impl kernel::Module for FmrTest {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = Client::open(module, c"test_fmr", ())?;
        let siw = Ipv4Addr::from(module_parameters::siw_ip4.value());
        check_iwarp(&client, (siw, PORT).into())?;

        let rxe = client
            .devices()
            .find(|device| Path::loopback(device, 1).is_ok());
        let domain = Domain::new(&rxe.ok_or(ENODEV)?)?;
        let pool = FmrPool::builder(Fmr::builder(&domain)).min(2).cache(true);
        let pool = pool.max_age_msecs(AN_HOUR_MSECS).build()?;
        let pages = FmrPages::new(1, PAGE_SIZE as u32)?;
        for index in 0..5 {
            pool.map(&pages, index << 32)?;
        }
        Ok(Self {
            _lease: pool.map(&pages, 0)?,
            _client: client,
        })
    }
}
