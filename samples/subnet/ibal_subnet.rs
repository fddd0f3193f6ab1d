// SPDX-License-Identifier: GPL-2.0

//! Shows the InfiniBand subnet of each port, as its subnet administrator (SA) knows it.
//!
//! Each read of a file in `/sys/kernel/debug/ibal_subnet` asks the fabric anew:
//!
//! - `nodes` has a line for each port of each node;
//! - `paths` has one for each path that starts at a port of this machine;
//! - `counters` has the counters of each node's port, from its performance agent.

#![forbid(unsafe_code)]

mod query;

use core::net::Ipv6Addr;
use ibal::{Client, LinkLayer, NodeRecord, PathRecord};
use kernel::{debugfs::Scope, fmt, prelude::*};
use query::Port;

module! {
    type: SubnetModule,
    name: "ibal_subnet",
    description: "ibal sample: the nodes, paths and counters of an InfiniBand subnet",
    license: "GPL",
    params: {
        timeout_ms: u32 {
            default: 500,
            description: "How long to wait before asking again (default: 500)",
        },
        retries: u32 {
            default: 9,
            description: "How often to ask again (default: 9)",
        },
    },
}

struct SubnetModule {
    _files: Pin<KBox<Scope<Client>>>,
}

impl kernel::Module for SubnetModule {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = Client::open(module, c"ibal_subnet", ())?;
        let files = Scope::dir(client, c"ibal_subnet", |client, dir| {
            dir.read_callback_file(c"nodes", client, &|it, f| show(it, f, nodes));
            dir.read_callback_file(c"paths", client, &|it, f| show(it, f, paths));
            dir.read_callback_file(c"counters", client, &|it, f| show(it, f, counters));
        });
        let _files = KBox::pin_init(files, GFP_KERNEL)?;
        Ok(Self { _files })
    }
}

type List = fn(&Port, &mut fmt::Formatter<'_>) -> Result;

fn show(client: &Client, f: &mut fmt::Formatter<'_>, list: List) -> fmt::Result {
    for device in client.devices() {
        for number in device.ports() {
            let attr = device.query_port(number);
            let Ok(attr) = attr else { continue };
            if attr.link_layer != LinkLayer::InfiniBand {
                continue;
            }
            f.write_fmt(fmt!("{} port {}: ", device, number))?;
            writeln!(
                f,
                "lid={} sm_lid={} sm_sl={}",
                attr.lid, attr.sm_lid, attr.sm_sl
            )?;
            if let Err(error) = Port::open(&device, number).and_then(|port| list(&port, f)) {
                writeln!(f, "  errno={}", -error.to_errno())?;
            }
        }
    }
    Ok(())
}

fn nodes(port: &Port, f: &mut fmt::Formatter<'_>) -> Result {
    for node in NodeRecord::table(port.nodes()?.bytes())? {
        let (lid, kind, guid) = (node.lid(), node.node_type(), node.port_guid());
        let text = node.description().escape_ascii();
        writeln!(f, "  lid={lid} type={kind} guid={guid:#018x} \"{text}\"")?;
    }
    Ok(())
}

fn paths(port: &Port, f: &mut fmt::Formatter<'_>) -> Result {
    for path in PathRecord::table(port.paths(None)?.bytes())? {
        let (slid, dlid, dgid) = (path.slid(), path.dlid(), Ipv6Addr::from_bits(path.dgid()));
        write!(
            f,
            "  slid={slid} dlid={dlid} dgid={dgid} pkey={:#06x}",
            path.pkey()
        )?;
        let (sl, mtu, rate) = (path.service_level(), path.mtu(), path.rate());
        writeln!(f, " sl={sl} mtu={mtu} rate={rate}")?;
    }
    Ok(())
}

/// The name, offset and size of some fields of PortCounters. Data is counted in words of 4 bytes.
const COUNTERS: [(&str, usize, usize); 6] = [
    ("xmit_discards", 14, 2),
    ("rcv_constraint_errors", 17, 1),
    ("xmit_data", 24, 4),
    ("rcv_data", 28, 4),
    ("xmit_packets", 32, 4),
    ("rcv_packets", 36, 4),
];

fn counters(port: &Port, f: &mut fmt::Formatter<'_>) -> Result {
    for node in NodeRecord::table(port.nodes()?.bytes())? {
        write!(f, "  lid={}", node.lid())?;
        match port.counters(node) {
            Err(error) => write!(f, " errno={}", -error.to_errno())?,
            Ok(data) => {
                for (name, offset, size) in COUNTERS {
                    let bytes = data.iter().skip(offset).take(size);
                    let value = bytes.fold(0, |value, &byte| value << 8 | u32::from(byte));
                    write!(f, " {name}={value}")?;
                }
            }
        }
        writeln!(f)?;
    }
    Ok(())
}
