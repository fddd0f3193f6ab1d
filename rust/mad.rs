// SPDX-License-Identifier: GPL-2.0

//! Management datagrams: pools, the keys that register them with domains, and their elements.
//!
//! A pool has one shelf of unmapped elements, and one for each key. An element stays mapped for
//! the key that last used it, so the steady state makes no call to the DMA API.

pub(crate) mod agent;
pub(crate) mod element;
pub(crate) mod endpoint;
mod header;
pub(crate) mod key;
pub(crate) mod pool;
mod rmpp;
mod storage;

/// What the crate exports from here.
pub(crate) mod public {
    pub use super::agent::{MadAgent, MadAgentBuilder, Retry, SendId};
    pub use super::element::{Mad, MadInfo};
    pub use super::endpoint::{MadEndpoint, MadEndpointBuilder};
    pub use super::header::{MadHeader, RmppHeader, VendorHeader};
    pub use super::key::PoolKey;
    pub use super::pool::{MadPool, MadPoolBuilder};
}
