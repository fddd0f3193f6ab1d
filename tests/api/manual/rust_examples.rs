// SPDX-License-Identifier: GPL-2.0

//! What the manual's Rust examples take for granted. The suite `doc` compiles them in here.

#![allow(dead_code, unused_variables)]

use core::net::SocketAddr;
use ibal::*;
use kernel::{prelude::*, time::Delta, uaccess::UserPtr};

module! {
    type: Examples,
    name: "rust_examples",
    description: "The Rust examples of ibal's manual",
    license: "GPL",
}

struct Examples;

impl kernel::Module for Examples {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}

fn tell_peer(_remote: Remote) {}
fn finish(_outcome: Result) {}

fn readme(module: &'static ThisModule, server: SocketAddr, remote: Remote) -> Result {
    include!("README-1.rs");
    Ok(())
}

fn cache(domain: Domain, queue: Queue, start: UserPtr, len: usize, remote: Remote) -> Result {
    include!("cache-1.rs");
    Ok(())
}

fn data_path(domain: Domain, id: CmId, status: [u8; 16], remote: Remote) -> Result {
    let (offset, len) = (0, 4096);
    include!("data-path-1.rs");
    Ok(())
}

fn integrity(pool: FastRegPool, data: Buffer, tuples: Buffer, first_block: u32) -> Result {
    include!("fast-reg-2.rs");
    Ok(())
}

fn fmr(domain: Domain, mut header: [u8; 16]) -> Result {
    include!("fmr-1.rs");
    Ok(())
}

fn mad_agent(device: Device, port: u32, key: PoolKey, path: Path) -> Result {
    const OUI: u32 = 1;
    const GET: u8 = 1;
    include!("mad-agent-1.rs");
    Ok(())
}

fn management(device: Device, port: u32, key: PoolKey, slid: u16, dlid: u16) -> Result {
    include!("management-1.rs");
    Ok(())
}

fn queues(queue: Queue, buffer: Buffer) -> Result {
    include!("queues-1.rs");
    Ok(())
}

fn regions(domain: Domain, queue: Queue, start: UserPtr, len: usize, remote: Remote) -> Result {
    let mut header = [0; 16];
    include!("regions-1.rs");
    Ok(())
}
