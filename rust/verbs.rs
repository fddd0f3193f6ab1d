// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers around the RDMA core, each an object in the tree.

pub(crate) mod adapter;
pub(crate) mod address;
pub(crate) mod arrival;
pub(crate) mod buffer;
pub(crate) mod client;
pub(crate) mod cm;
pub(crate) mod cq;
pub(crate) mod device;
pub(crate) mod dma;
pub(crate) mod domain;
mod hotplug;
pub(crate) mod inflight;
pub(crate) mod kinds;
mod label;
pub(crate) mod listener;
pub(crate) mod mad;
pub(crate) mod mr;
pub(crate) mod observer;
pub(crate) mod queue;
pub(crate) mod wr;

pub(crate) use hotplug::{root, Hotplug};

/// What the crate exports from here.
pub(crate) mod public {
    pub use super::address::{Address, Destination, Path};
    pub use super::buffer::Buffer;
    pub use super::client::{Client, ClientOps};
    pub use super::cm::CmId;
    pub use super::cq::{Cq, Poll};
    pub use super::device::{Device, Event};
    pub use super::domain::Domain;
    pub use super::listener::Listener;
    pub use super::mad::MadPeer;
    pub use super::mr::{Dif, DifField, Integrity, Memory, Mismatch, Source, UserMemory};
    pub use super::queue::{Queue, QueueBuilder, Received, Refused};
    pub use super::wr::Remote;
}

use crate::sys::read_once::ReadOnce;
use core::ptr::null_mut;
use kernel::{error::from_err_ptr, prelude::*};

/// A pointer to an object of the RDMA core, set when that has been made.
///
/// It is never cleared: the gate of the tree object that it sits in says whether it is valid.
pub(crate) struct IbPtr<T>(ReadOnce<*mut T>);

impl<T> IbPtr<T> {
    pub(crate) const fn new() -> Self {
        Self(ReadOnce::new(null_mut()))
    }

    /// Stores what a verb returned, unless that is an error pointer. Linking the object into the
    /// tree, which comes after, publishes it.
    pub(crate) fn set(&self, made: *mut T) -> Result {
        self.0.set(from_err_ptr(made)?);
        self.made().map(drop).ok_or(EINVAL)
    }

    /// The pointer, or `None` if creation failed before it was set.
    pub(crate) fn made(&self) -> Option<*mut T> {
        Some(self.get()).filter(|made| !made.is_null())
    }

    /// The pointer. It is null only in an object whose creation failed, which has no handle.
    #[inline]
    pub(crate) fn get(&self) -> *mut T {
        self.0.get()
    }
}
