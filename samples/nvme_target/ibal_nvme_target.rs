// SPDX-License-Identifier: GPL-2.0

//! An NVMe over RDMA target: one subsystem with one namespace in memory, open to any host.
//!
//! ```text
//! cd /sys/kernel/config/ibal_nvme_target
//! echo 64 >size    # MiB
//! echo 1 >enable
//! nvme connect-all -t rdma -a ADDRESS -s 4420
//! ```
//!
//! This file has the settings. They are not in a directory of their own, since that would pin the
//! module. `connection.rs` has all the RDMA, and is the part to copy.

#![forbid(unsafe_code)]

mod admin;
mod connection;
mod spec;
mod subsystem;

use connection::Connection;
use core::net::{Ipv6Addr, SocketAddr};
use ibal::{Client, Listener, Object};
use kernel::{
    configfs::{self, configfs_attrs, AttributeOperations},
    fmt::Write,
    page::PAGE_SIZE,
    prelude::*,
    str::{kstrtobool_bytes, CString, Formatter},
    sync::{new_mutex, Mutex},
};
use spec::{is_nqn, DISCOVERY_NQN, PORT};
use subsystem::{Namespace, Subsystem};

module! {
    type: TargetModule,
    name: "ibal_nvme_target",
    description: "ibal sample: an NVMe over RDMA target",
    license: "GPL",
}

#[pin_data]
struct TargetModule {
    #[pin]
    _files: configfs::Subsystem<Target>,
}

#[pin_data]
struct Target {
    module: &'static ThisModule,
    #[pin]
    config: Mutex<Config>,
}

struct Config {
    nqn: CString,
    address: SocketAddr,
    max_queues: u16,
    namespace: Option<Namespace>,
    port: Option<(Listener, Client)>,
}

impl kernel::InPlaceModule for TargetModule {
    fn init(module: &'static ThisModule) -> impl PinInit<Self, Error> {
        let files = configfs_attrs! {
            container: configfs::Subsystem<Target>,
            data: Target,
            attributes: [enable: 0, size: 1, nqn: 2, address: 3, max_queues: 4],
        };
        let target = try_pin_init!(Target {
            module,
            config <- new_mutex!(Config {
                nqn: c"nqn.2026-01.invalid.ibal:memory".try_into()?,
                address: (Ipv6Addr::UNSPECIFIED, PORT).into(),
                max_queues: 256,
                namespace: None,
                port: None,
            }),
        });
        try_pin_init!(Self {
            _files <- configfs::Subsystem::new(c"ibal_nvme_target", files, target),
        })
    }
}

const ENABLE: u64 = 0;
const SIZE: u64 = 1;
const NQN: u64 = 2;
const ADDRESS: u64 = 3;

#[vtable]
impl<const ID: u64> AttributeOperations<ID> for Target {
    type Data = Self;

    fn show(this: &Self, page: &mut [u8; PAGE_SIZE]) -> Result<usize> {
        let (config, mut page) = (this.config.lock(), Formatter::new(page));
        match ID {
            ENABLE => writeln!(page, "{}", u8::from(config.is_enabled())),
            SIZE => writeln!(page, "{}", config.size() >> 20),
            NQN => writeln!(page, "{}", config.nqn.to_str()?),
            ADDRESS => writeln!(page, "{}", config.address),
            _ => writeln!(page, "{}", config.max_queues),
        }?;
        Ok(page.bytes_written())
    }

    fn store(this: &Self, page: &[u8]) -> Result {
        let text = core::str::from_utf8(page.trim_ascii()).ok();
        let (text, mut config) = (require(text, "a setting is UTF-8")?, this.config.lock());
        match ID {
            ENABLE => {
                let enable = kstrtobool_bytes(text.as_bytes()).ok();
                config.set_enabled(require(enable, "enable is 0 or 1")?, this.module)?;
            }
            _ if config.is_enabled() => return Err(EBUSY),
            SIZE => {
                let mib = text.parse::<usize>().ok();
                let size = mib.and_then(|mib| mib.checked_mul(1 << 20));
                let size = require(size, "size is a number of MiB")?;
                if size != config.size() {
                    config.namespace = (size != 0).then(|| Namespace::new(size)).transpose()?;
                }
            }
            NQN => {
                let is_valid = is_nqn(text.as_bytes()) && text.as_bytes() != DISCOVERY_NQN;
                let rule = "nqn starts with \"nqn.\", has up to 223 bytes, and is not discovery's";
                require(is_valid.then_some(()), rule)?;
                config.nqn = CString::try_from_fmt(fmt!("{text}"))?;
            }
            ADDRESS => {
                let with_port = |_| text.parse().map(|ip| SocketAddr::new(ip, PORT));
                let address = text.parse().or_else(with_port).ok();
                let address = address.filter(|address| address.port() != 0);
                config.address = require(address, "address is IP, IPV4:PORT or [IPV6]:PORT")?;
            }
            _ => {
                let count = text.parse().ok().filter(|count| *count >= 2);
                config.max_queues = require(count, "max_queues is 2 to 65535")?;
            }
        }
        Ok(())
    }
}

/// Logs `rule` if there is no value, since `EINVAL` alone would not say why.
fn require<T>(value: Option<T>, rule: &str) -> Result<T> {
    value.ok_or(EINVAL).inspect_err(|_| pr_err!("{rule}\n"))
}

impl Config {
    fn size(&self) -> usize {
        self.namespace.as_ref().map_or(0, |it| it.data.len())
    }

    /// A listener on a device's own address ends with that device.
    fn is_enabled(&self) -> bool {
        matches!(&self.port, Some((listener, _)) if listener.is_live())
    }

    fn set_enabled(&mut self, enable: bool, module: &'static ThisModule) -> Result {
        if enable && self.is_enabled() {
            return Ok(());
        }
        if let Some((_listener, client)) = self.port.take() {
            client.close();
        }
        if enable {
            let namespace = require(self.namespace.clone(), "set size before enable")?;
            let subsystem = Subsystem::new(&self.nqn, namespace, self.max_queues)?;
            let client = Client::open(module, c"ibal_nvme_target", ())?;
            let accept = move |id| Connection::accept(&id, &subsystem);
            self.port = Some((Listener::bind(&client, self.address, accept)?, client));
        }
        Ok(())
    }
}
