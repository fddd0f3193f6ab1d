// SPDX-License-Identifier: GPL-2.0

//! Management datagrams (MADs): pools of buffers, and two ways to send and receive them.
//!
//! - A [`MadPool`](pool::MadPool) is a bounded supply of buffers, independent of any device.
//! - A [`PoolKey`](key::PoolKey) registers a pool with a PD, and hands out its buffers, mapped for
//!   that device. Each is a [`Mad`](element::Mad), which the API calls an *element*.
//! - A [`MadEndpoint`](endpoint::MadEndpoint) posts elements on its own UD QP, without copying.
//! - A [`MadAgent`](agent::MadAgent) uses QP1 through `ib_mad`, and adds retries and RMPP.
//! - [`sa`] has views of what the subnet administrator sends.
//!
//! A pool has one free list of unmapped elements, and one for each key. An element stays mapped for
//! the key that last used it, so in the steady state get and put do not call the DMA API.

pub(crate) mod agent;
pub(crate) mod element;
pub(crate) mod endpoint;
mod header;
pub(crate) mod key;
pub(crate) mod pool;
mod rmpp;
pub(crate) mod sa;

/// What the crate exports from here.
pub(crate) mod public {
    pub use super::agent::{MadAgent, MadAgentBuilder, Retry, SendId};
    pub use super::element::{Mad, MadInfo};
    pub use super::endpoint::{MadEndpoint, MadEndpointBuilder};
    pub use super::header::{MadHeader, RmppHeader, VendorHeader};
    pub use super::key::PoolKey;
    pub use super::pool::{MadPool, MadPoolBuilder};
    pub use super::sa::{NodeRecord, PathRecord, SaHeader};
}

use crate::verbs::{MadBytes, MAD_BYTES};

/// Copies as many bytes as the shorter slice has.
fn copy_prefix(to: &mut [u8], from: &[u8]) {
    let len = to.len().min(from.len());
    to[..len].copy_from_slice(&from[..len]);
}

/// Returns `bytes`, cut or padded with zeroes to the size of one MAD.
fn zero_padded(bytes: &[u8]) -> MadBytes {
    let mut mad = [0; MAD_BYTES];
    copy_prefix(&mut mad, bytes);
    mad
}
