// SPDX-License-Identifier: GPL-2.0

//! What the test modules in Rust share. Each includes this file as `rig`, and imports all of it.
//!
//! A module with its own copy of ibal's code includes just `rig/base.rs`.

#![allow(dead_code, unused_imports)]

#[path = "rig/base.rs"]
mod base;
#[path = "rig/devices.rs"]
mod devices;
#[path = "rig/user_mapping.rs"]
mod user_mapping;

pub(crate) use {base::*, devices::*, ibal::*, user_mapping::*};
