// SPDX-License-Identifier: GPL-2.0

//! What the manual's Rust examples take for granted. The suite `doc` compiles them in here.

#![allow(dead_code, unused_variables)]

use ibal::*;
use kernel::prelude::*;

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
